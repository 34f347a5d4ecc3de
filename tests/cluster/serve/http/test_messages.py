"""/v1/messages without tools, through the `anthropic` package. test_agents.py has tools and thinking."""

import re
from dataclasses import replace

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from shardstep import Chat
from shardstep.cluster.serve.common.keys import Keys
from support.clients import anthropic_client, read_events
from support.pools import greedy, serving

HI = {"model": "", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 6}
GREEDY = {"extra_body": {"ignore_eos": True, "temperature": 0}}


@pytest.fixture(scope="module")
def client(service):
    with anthropic_client(service) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def create(request, client):
    def accumulate(**fields):
        with client.messages.stream(**fields) as stream:
            return stream.get_final_message()

    return accumulate if request.param == "streamed" else client.messages.create


def text(content, **fields):
    return {"type": "text", "text": content, **fields}


def test_a_message_is_the_chats_answer_with_its_cache_reads(create, client, pool):
    chat = [{"role": "system", "content": "a\nb"}, {"role": "user", "content": "hi\nc"}]
    expected = pool.submit(chat, greedy(6)).result()
    billing = text("x-anthropic-billing-header: cc_version=2.1; cch=fa690;")
    fields = {
        "model": "",
        "system": [billing, text("a"), text("b", cache_control={"type": "ephemeral"})],
        "messages": [{"role": "user", "content": [text("hi")]}, {"role": "system", "content": "c"}],
    }
    message = create(**fields, max_tokens=6, **GREEDY)
    assert ([block.text for block in message.content], message.stop_reason) == (
        [expected.choices[0].text],
        "max_tokens",
    )
    usage, num_prompt = message.usage, expected.usage.prompt_tokens
    assert usage.cache_read_input_tokens > 0 and usage.input_tokens + usage.cache_read_input_tokens == num_prompt
    assert usage.output_tokens == 6 and client.messages.count_tokens(**fields).input_tokens == num_prompt


def test_the_stop_sequence_that_matched_is_named(create):
    fields = HI | {"max_tokens": 20, "extra_body": {"regex": "one, two, three"}}
    message = create(**fields, stop_sequences=["three", ", tw", "x"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("one", "stop_sequence", ", tw")
    message = create(**fields, stop_sequences=["x"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (
        "one, two, three",
        "end_turn",
        None,
    )


def test_a_last_turn_of_the_assistant_is_continued(create, pool):
    messages = [*HI["messages"], {"role": "assistant", "content": "Well"}]
    expected = pool.submit(Chat(messages, continue_last=True), greedy(6)).result().choices[0].text
    assert create(**HI | {"messages": messages}, **GREEDY).content[0].text == expected


def test_a_stream_has_every_event_in_order_and_both_forms_fit_the_packages_types(http):
    body = HI | {"regex": "héll"}
    events = read_events(http.post("/v1/messages?beta=true", json=body | {"stream": True}))
    pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    assert [*dict.fromkeys(event["type"] for event in events)] == [
        *("message_start", "content_block_start", "content_block_delta"),
        *("content_block_stop", "message_delta", "message_stop"),
    ]
    assert events[0]["message"]["usage"]["input_tokens"] == 19
    assert Message.model_validate(http.post("/v1/messages", json=body).json()).content[0].text == "héll"


def test_structured_output_is_parsed(client):
    class Verdict(pydantic.BaseModel):
        is_true: bool

    assert isinstance(client.messages.parse(**HI | {"max_tokens": 30}, output_format=Verdict).parsed_output, Verdict)


def test_what_claude_code_adds_changes_nothing(client):
    fields = {
        "betas": ["context-management-2025-06-27"],
        "metadata": {"user_id": "a"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "thinking": {"type": "enabled", "budget_tokens": 31999},
        "output_config": {"effort": "high"},
        "tools": [{"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}],
    }
    plain = client.messages.create(**HI, **GREEDY).content[0].text
    assert client.beta.messages.create(**HI, **GREEDY, **fields).content[0].text == plain


def test_a_max_tokens_beyond_the_cache_is_lowered(client, pool, monkeypatch):
    monkeypatch.setattr(pool._driver, "_admitter", replace(pool._driver._admitter, max_cached=25))
    with client.messages.stream(**HI | {"max_tokens": 32000}, **GREEDY) as stream:
        message = stream.get_final_message()
    assert (message.usage.output_tokens, message.stop_reason) == (6, "model_context_window_exceeded")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": [{"role": "user", "content": [{"type": "image", "source": {}}]}]}, "'image' is not supported"),
        ({"messages": [{"role": "user", "content": [{"type": "tool_result"}]}]}, "all its fields"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "the role user or assistant"),
        ({"messages": []}, "one or more messages"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"tools": [{"name": "a"}]}, "input_schema"),
        ({"mcp_servers": [{}]}, "'mcp_servers' is not supported"),
        ({"stop_sequences": 1}, "^stop_sequences must be"),
        ({"thinking": {"type": "enabled", "budget_tokens": -1}}, "^thinking.budget_tokens must be"),
        ({"messages": [{"role": "user", "content": "a" * 300}]}, "^prompt is too long: 317 tokens > 255 maximum"),
    ],
)
def test_a_refusal_has_anthropics_shape_and_names_its_cause(create, fields, cause):
    with pytest.raises(anthropic.BadRequestError) as caught:
        create(**HI, extra_body=fields)
    body = caught.value.body
    assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error") and caught.value.request_id
    assert re.search(cause, body["error"]["message"])


def test_other_faults_have_anthropics_shape_too(create, http):
    with pytest.raises(anthropic.NotFoundError, match=r"no model 'claude'.*not_found_error"):
        create(**HI | {"model": "claude"})
    with pytest.raises(anthropic.APIStatusError, match=r"planted.*api_error|api_error.*planted"):
        create(**HI, extra_body={"processor_args": {"fail": {"message": "planted"}}})
    assert http.post("/v1/messages/batches").json()["error"]["type"] == "not_found_error"


def test_the_key_comes_as_x_api_key(pool):
    with serving(pool, keys=Keys(["key-one"])) as service:
        assert anthropic_client(service, "key-one").messages.create(**HI).role == "assistant"
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            anthropic_client(service, "key-two").messages.create(**HI)
