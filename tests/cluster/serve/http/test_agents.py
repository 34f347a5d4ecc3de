"""A tool loop with reasoning in each API, on a model that reasons, speaks and calls, and then answers."""

import json
from contextlib import nullcontext

import httpx2
import pydantic
import pytest
from anthropic.types import RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent

from shardstep import Pool, Sampling
from shardstep.cluster.batch.job import run_job
from shardstep.cluster.batch.spec import InputFlags, JobSpec
from support.clients import anthropic_client, openai_client, read_events
from support.pools import serving
from support.scripted import TOOLS_TEMPLATE, WEATHER, scripted_model

pytestmark = pytest.mark.slow

ASK = {"role": "user", "content": "Weather?"}
THOUGHT, WORDS, CITY, ANSWER = "I need the weather.", "Let me look.", {"city": "Paris"}, "It is sunny."
FUNCTION = {"type": "function", **WEATHER["function"]}
TOOL = {"name": "get_weather", "input_schema": WEATHER["function"]["parameters"]}
INSIDE_THE_CALL = 9  # That many tokens end in the middle of the city's name.
streamed_and_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def pool(ray_runtime, tmp_path_factory):
    template = "{% if reasoning_effort %}[{{ reasoning_effort }} {{ enable_thinking }}]{% endif %}" + TOOLS_TEMPLATE
    with Pool(scripted_model(tmp_path_factory.mktemp("agent"), template=template), cache_tokens=2048) as own:
        yield own


@pytest.fixture(scope="module")
def service(pool):
    with serving(pool) as running:
        yield running


@pytest.fixture(scope="module")
def http(service):
    with httpx2.Client(base_url=service.http_url, trust_env=False) as client:
        yield client


@pytest.fixture
def chat(service, stream):
    def create(**fields):
        fields |= {"model": "", "tools": [{**WEATHER, "function": WEATHER["function"] | {"strict": True}}]}
        if not stream:
            return api.create(**fields)
        with api.stream(**fields, stream_options={"include_usage": True}) as events:
            return events.get_final_completion()

    with openai_client(service) as client:
        api = client.chat.completions
        yield create


@pytest.fixture
def respond(service, stream):
    def create(**fields):
        if not stream:
            return client.responses.create(**fields)
        with client.responses.stream(model="", **fields) as events:
            return events.get_final_response()

    with openai_client(service) as client:
        yield create


@pytest.fixture
def message(service, stream):
    def create(**fields):
        fields = {"model": "", "max_tokens": 8000, "tools": [TOOL], "thinking": {"type": "adaptive"}} | fields
        if not stream:
            return client.messages.create(**fields)
        with client.messages.stream(**fields) as events:
            return events.get_final_message()

    with anthropic_client(service) as client:
        yield create


def prompt_of(http, **fields):
    return http.post("/detokenize", json={"tokens": http.post("/tokenize", json=fields).json()["tokens"]}).json()[
        "prompt"
    ]


def second_turn(tools):
    call = {"id": "a", "type": "function", "function": {"name": "get_weather", "arguments": json.dumps(CITY)}}
    called = {"role": "assistant", "reasoning_content": THOUGHT, "content": WORDS, "tool_calls": [call]}
    return {"messages": [ASK, called, {"role": "tool", "tool_call_id": "a", "content": "sunny"}], "tools": tools}


@pytest.fixture(scope="module")
def second_length(http):
    """Every API must build this very prompt from its own items."""
    return http.post("/tokenize", json=second_turn([WEATHER])).json()["count"]


@streamed_and_not
def test_a_loop_of_chat_completions(chat):
    first = chat(messages=[ASK])
    (choice,) = first.choices
    (call,) = choice.message.tool_calls
    assert (choice.message.reasoning_content, choice.message.content) == (THOUGHT, WORDS)
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == CITY and first.usage.completion_tokens_details.reasoning_tokens >= 2
    second = chat(messages=[ASK, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "sunny"}])
    assert (second.choices[0].message.content, second.choices[0].finish_reason) == (ANSWER, "stop")
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens // 2


@streamed_and_not
def test_a_loop_of_responses(respond, second_length):
    first = respond(input=[ASK], tools=[FUNCTION, {"type": "web_search"}], max_output_tokens=100_000)
    reasoning, _, call = first.output
    assert (reasoning.content[0].text, first.output_text, first.status) == (THOUGHT, WORDS, "completed")
    assert (call.name, json.loads(call.arguments)) == ("get_weather", CITY)
    assert [tool.type for tool in first.tools] == ["function"] and first.usage.output_tokens_details.reasoning_tokens
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
    second = respond(input=[ASK, *first.output, result], tools=[FUNCTION])
    assert (second.output_text, second.usage.input_tokens) == (ANSWER, second_length)


@streamed_and_not
def test_a_loop_of_messages(message, second_length):
    first = message(messages=[ASK])
    thinking, words, call = first.content
    assert (thinking.thinking, words.text, call.name, call.input) == (THOUGHT, WORDS, "get_weather", CITY)
    assert first.stop_reason == "tool_use" and thinking.signature
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "sunny"}]}
    second = message(messages=[ASK, {"role": "assistant", "content": first.content}, result])
    assert ([block.text for block in second.content], second.stop_reason) == ([ANSWER], "end_turn")
    assert second.usage.input_tokens + second.usage.cache_read_input_tokens == second_length


@streamed_and_not
def test_a_budget_ends_the_thinking_and_tool_choice_holds(message):
    reply = message(messages=[ASK], thinking={"type": "enabled", "budget_tokens": 1}, tool_choice={"type": "none"})
    assert len(reply.content[0].thinking) < len(THOUGHT) and reply.content[1].text.startswith(WORDS)
    assert reply.stop_reason == "end_turn" and len(reply.content) == 2


def test_the_events_of_a_call_fit_the_packages_types(http):
    events = read_events(http.post("/v1/responses", json={"input": "a", "tools": [FUNCTION], "stream": True}))
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    pieces = [event["delta"] for event in events if event["type"] == "response.function_call_arguments.delta"]
    assert done == events[-1]["response"]["output"] and "".join(pieces) == done[-1]["arguments"]
    events = read_events(http.post("/v1/messages", json={"messages": [ASK], "tools": [TOOL], "stream": True}))
    pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    assert [event["index"] for event in events if event["type"] == "content_block_stop"] == [0, 1, 2]


def test_half_a_call_is_never_given_as_a_whole_one(http):
    def post(path, **fields):
        body = fields | {"max_tokens": INSIDE_THE_CALL}
        return http.post(path, json=body).json(), read_events(http.post(path, json=body | {"stream": True}))

    whole, events = post("/v1/chat/completions", messages=[ASK], tools=[WEATHER])
    assert "tool_calls" not in whole["choices"][0]["message"] and "Pa" in json.dumps(events)
    assert whole["choices"][0]["finish_reason"] == events[-1]["choices"][0]["finish_reason"] == "length"
    whole, events = post("/v1/responses", input="a", tools=[FUNCTION])
    for response in map(Response.model_validate, (whole, events[-1]["response"])):
        assert (response.status, [item.type for item in response.output]) == ("incomplete", ["reasoning", "message"])
    assert [event["type"] for event in events[-2:]] == ["response.function_call_arguments.delta", "response.incomplete"]
    whole, events = post("/v1/messages", messages=[ASK], tools=[TOOL])
    assert "tool_use" not in json.dumps([whole, events])
    assert whole["stop_reason"] == events[-2]["delta"]["stop_reason"] == "max_tokens"
    _, events = post("/v1/messages", messages=[ASK], tools=[TOOL | {"eager_input_streaming": True}])
    assert events[-3]["delta"]["partial_json"].endswith("Pa") and events[-2]["type"] == "message_delta"


@streamed_and_not
def test_codexs_custom_and_namespaced_tools_come_back_in_their_own_shapes(respond):
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "regex", "definition": '\\+"é"'},
    }
    tools = [{"type": "namespace", "name": "mcp__files__", "description": "Files.", "tools": [patch]}, FUNCTION]
    choice = {"type": "custom", "name": "patch", "namespace": "mcp__files__"}
    first = respond(input=[ASK], tools=tools, tool_choice=choice, temperature=0, max_output_tokens=200)
    call = first.output[-1]
    assert (call.type, call.namespace, call.name, call.input) == ("custom_tool_call", "mcp__files__", "patch", '+"é"')
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "done"}
    assert respond(input=[ASK, *first.output, result], tools=tools).output_text == ANSWER


def test_the_template_gets_the_effort_and_vllms_fields(http):
    assert prompt_of(http, messages=[ASK], reasoning_effort="low").startswith("[low True]")
    assert prompt_of(http, messages=[ASK], reasoning_effort="none").startswith("[none False]")
    own = {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}}
    assert prompt_of(http, messages=[ASK], **own).startswith("[low False]")
    assert prompt_of(http, messages=[ASK], add_generation_prompt=False).endswith("Weather?<eos>")
    assert "cache_control" not in prompt_of(http, messages=[ASK], tools=[WEATHER | {"cache_control": {"type": "a"}}])


def test_a_batch_line_gets_the_reply_that_http_gives(pool, http, tmp_path):
    body = {"messages": [ASK], "tools": [WEATHER], "temperature": 0}
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(json.dumps({"custom_id": "a", "url": "/v1/chat/completions", "body": body}))
    spec = JobSpec(str(source), str(target), pool._driver.options, Sampling(), InputFlags(), False)
    run_job(spec, lambda: nullcontext(pool._driver))
    choices = json.loads(target.read_text())["response"]["body"]["choices"]
    assert choices == http.post("/v1/chat/completions", json=body).json()["choices"]
    assert choices[0]["finish_reason"] == "tool_calls"
