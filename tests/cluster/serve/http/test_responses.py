"""/v1/responses without tools, through the `openai` package. test_agents.py has tools and reasoning."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from shardstep.cluster.serve.http import answer
from support.clients import openai_client, read_events
from support.pools import SLOW, greedy

GREEDY = {"temperature": 0, "max_output_tokens": 6, "extra_body": {"ignore_eos": True}}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,"}


@pytest.fixture(scope="module")
def api(service):
    with openai_client(service) as client:
        yield client.responses


def test_a_response_is_the_chats_answer_and_says_that_it_is_incomplete(api, pool):
    chat = [("system", "a\nb"), ("user", "hi"), ("assistant", "yo"), ("user", "c\nd")]
    expected = pool.submit([{"role": role, "content": text} for role, text in chat], greedy(6)).result()
    items = [
        {"role": "developer", "content": "b"},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "hi"}]},
        {"type": "message", "role": "assistant", "id": "m", "content": [{"type": "output_text", "text": "yo"}]},
        {"role": "developer", "content": "c"},
        {"role": "user", "content": "d"},
    ]
    raw = api.with_raw_response.create(instructions="a", input=items, metadata={"a": "b"}, **GREEDY)
    response = Response.model_validate_json(raw.content)
    assert (response.output_text, response.metadata) == (expected.choices[0].text, {"a": "b"})
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"
    assert (response.usage.input_tokens, response.usage.output_tokens) == (expected.usage.prompt_tokens, 6)
    assert response.usage.input_tokens_details.cached_tokens > 0


def test_a_stream_has_every_event_in_order(http):
    events = read_events(http.post("/v1/responses", json={"input": "hi", "stream": True, "regex": "héllo"}))
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [*dict.fromkeys(event["type"].removeprefix("response.") for event in events)] == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "completed"),
    ]
    (item,) = events[-1]["response"]["output"]
    assert "".join(event.get("delta", "") for event in events) == item["content"][0]["text"] == "héllo"


def test_structured_text_is_parsed_whole_and_streamed(api):
    class Verdict(pydantic.BaseModel):
        is_true: bool

    fields = {"model": "", "input": "hi", "text_format": Verdict, "temperature": 0}
    with api.stream(**fields) as stream:
        streamed = stream.get_final_response().output_parsed
    assert isinstance(streamed, Verdict) and api.parse(**fields).output_parsed == streamed


def test_fields_that_change_nothing_are_taken(api):
    fields = {
        **{"include": ["reasoning.encrypted_content"], "store": True, "prompt_cache_key": "a", "background": False},
        **{"reasoning": {"effort": "high", "summary": "auto"}, "text": {"verbosity": "low"}, "truncation": "auto"},
        **{"client_metadata": {"a": "b"}, "tools": [], "tool_choice": "auto", "previous_response_id": None},
    }
    plain = api.create(input="hi", **GREEDY).output_text
    assert api.create(input="hi", **GREEDY | {"extra_body": fields | {"ignore_eos": True}}).output_text == plain


@pytest.mark.parametrize(
    ("fields", "cause", "param"),
    [
        ({"previous_response_id": "resp_1"}, "stores nothing", "previous_response_id"),
        ({"background": True}, "It may be false", "background"),
        ({"n": 2}, "'n' is not supported", "n"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs", "include"),
        ({"input": [{"role": "user", "content": [IMAGE]}]}, "input_image", "input"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "item_reference", "input"),
        ({"input": [{"type": "function_call_output", "output": "a"}]}, "call_id", "input"),
        ({"input": []}, "empty", "input"),
        ({"instructions": 1}, "instructions must be text", "instructions"),
        ({"tools": [{"type": "web_search"}]}, "web_search", "tools"),
        ({"tools": [{"type": "function", "name": "a"}, {"type": "file_search"}]}, "file_search", "tools"),
        ({"tool_choice": {"type": "web_search"}}, "web_search", "tool_choice"),
        ({"max_output_tokens": 0}, "max_output_tokens must be", "max_output_tokens"),
        ({"reasoning": {"effort": "all"}}, "reasoning.effort must be", "reasoning.effort"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "xml"}}}}, "cannot be used", "text.format"),
        ({"metadata": json.loads("[" * 100 + "]" * 100)}, "64 levels", "metadata"),
    ],
)
def test_a_refusal_names_its_cause_and_its_field(api, fields, cause, param):
    with pytest.raises(openai.BadRequestError, match=cause) as caught:
        api.create(input="hi", extra_body=fields)
    assert caught.value.param == param


def test_a_prompt_that_is_too_long_fails_as_codex_expects(api, http):
    for stream in (False, True):
        with pytest.raises(openai.APIError, match="317 tokens") as caught:
            list(api.create(input="a" * 300, stream=stream))
        assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "input")
    last = read_events(http.post("/v1/responses", json={"input": "a" * 300, "stream": True}))[-1]
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")


def test_a_silent_stream_is_kept_alive(api, monkeypatch):
    monkeypatch.setattr(answer, "_KEEP_ALIVE_SECONDS", 0.005)
    kinds = [event.type for event in api.create(input="a", stream=True, max_output_tokens=3, extra_body=vars(SLOW))]
    assert kinds.count("response.in_progress") > 2 and kinds[-1] == "response.incomplete"
