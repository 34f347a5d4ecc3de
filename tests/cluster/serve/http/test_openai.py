"""The HTTP routes, through the `openai` package where it can say it, against what the pool gives directly."""

import json
import socket
from urllib.parse import urlsplit

import openai
import pydantic
import pytest

from shardstep import Sampling
from shardstep.cluster.openai import calls
from shardstep.cluster.serve.http import answer
from support.clients import openai_client
from support.models import EOS
from support.pools import SLOW, greedy, is_empty, wait_until

GREEDY = {"temperature": 0, "extra_body": {"ignore_eos": True}}
HI = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def api(service):
    with openai_client(service) as client:
        yield client


@pytest.fixture(scope="module")
def model(api):
    (only,) = api.models.list()
    assert api.models.retrieve(only.id) == only
    return only.id


def forcing(pool, text, after):
    return {"processor_args": {"force": {"token_ids": [*pool._driver.tokenize(text), EOS], "after": after}}}


def test_a_completion_is_the_pools_for_text_tokens_and_lists_of_either(api, model, pool):
    sampling = Sampling(max_tokens=16, seed=3, n=2, top_p=0.9, frequency_penalty=0.5, logit_bias={EOS: -100})
    results = pool.generate(["ab", "c"], sampling)
    expected = [choice.text for result in results for choice in result.choices]
    fields = {"model": model, "seed": 3, "n": 2, "top_p": 0.9, "frequency_penalty": 0.5, "logit_bias": {EOS: -100}}
    for prompt in ("ab", pool._driver.tokenize("ab")):
        assert [choice.text for choice in api.completions.create(prompt=prompt, **fields).choices] == expected[:2]
    for prompts in (["ab", "c"], [pool._driver.tokenize("ab"), pool._driver.tokenize("c")]):
        reply = api.completions.create(prompt=prompts, **fields)
        assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(expected))
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (3, 64, 67)
    streamed = [""] * 4
    for event in api.completions.create(prompt=["ab", "c"], stream=True, **fields):
        streamed[event.choices[0].index] += event.choices[0].text
    assert streamed == expected


@pytest.mark.parametrize("max_tokens", [0, 2])
@pytest.mark.parametrize("stream", [False, True])
def test_echo_scores_the_prompt(api, model, pool, max_tokens, stream):
    result = pool.submit("héj", greedy(2, logprobs=1, prompt_logprobs=1)).result()
    fields = {"echo": True, "logprobs": 1, "max_tokens": max_tokens, "stream": stream}
    reply = api.completions.create(model=model, prompt="héj", **fields, **GREEDY)
    parts = [event.choices[0] for event in (reply if stream else [reply])]
    assert "".join(part.text for part in parts) == "héj" + (result.choices[0].text if max_tokens else "")
    scores = [score for part in parts for score in part.logprobs.token_logprobs]
    assert scores == result.prompt_logprobs + result.choices[0].logprobs[:max_tokens]
    assert parts[0].logprobs.tokens[:4] == ["h", r"bytes:\xc3", r"bytes:\xa9", "j"]
    assert max(parts[0].logprobs.top_logprobs[3].values()) == max(result.prompt_top_logprobs[3].values())


def test_a_chat_takes_content_parts_and_gives_logprobs(api, model, pool):
    (expected,) = pool.submit([{"role": "system", "content": "a\nb"}, *HI], greedy(5, logprobs=2)).result().choices
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    fields = {"max_completion_tokens": 5, "logprobs": True, "top_logprobs": 2, "user": "x"}
    reply = api.chat.completions.create(
        model=model, messages=[{"role": "developer", "content": parts}, *HI], **fields, **GREEDY
    )
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", expected.text, "length")
    assert [token.logprob for token in choice.logprobs.content] == expected.logprobs
    assert [each.logprob for each in choice.logprobs.content[0].top_logprobs] == [*expected.top_logprobs[0].values()]
    again = api.chat.completions.create(model=model, messages=[*HI, choice.message, *HI], max_tokens=1)
    assert again.usage.completion_tokens == 1


def test_a_streamed_chat_ends_with_its_usage(api, model, pool):
    fields = {
        "stop": "END",
        "extra_body": forcing(pool, "né 日本語 END more", 19),
        "stream_options": {"include_usage": True},
    }
    *events, last = api.chat.completions.create(model=model, messages=HI, stream=True, **fields)
    assert "".join(event.choices[0].delta.content for event in events) == "né 日本語 "
    assert events[0].choices[0].delta.role == "assistant" and events[-1].choices[0].finish_reason == "stop"
    assert (last.choices, last.usage.prompt_tokens, last.usage.completion_tokens) == ([], 19, 17)


def test_response_format_holds_the_answer_to_a_class(api, model):
    class Verdict(pydantic.BaseModel):
        is_true: bool
        nothing: None

    reply = api.chat.completions.parse(model=model, messages=HI, response_format=Verdict)
    assert isinstance(reply.choices[0].message.parsed, Verdict) and " " not in reply.choices[0].message.content
    assert api.chat.completions.create(model=model, messages=[*HI, reply.choices[0].message, *HI], max_tokens=1).choices


def test_the_packages_own_stream_gives_each_choice_its_tokens_once(api, model):
    fields = {
        "n": 3,
        "seed": 1,
        "max_tokens": 5,
        "logprobs": True,
        "top_logprobs": 2,
        "extra_body": {"ignore_eos": True},
    }
    with api.chat.completions.stream(model=model, messages=HI, **fields) as stream:
        first = [event.chunk.choices[0].to_dict() for event in stream if event.type == "chunk"][:3]
        streamed = stream.current_completion_snapshot
    role = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
    assert first == [{"index": index, **role} for index in range(3)]
    whole = api.chat.completions.create(model=model, messages=HI, **fields)
    assert [(each.message.content, each.logprobs.content) for each in streamed.choices] == [
        (each.message.content, each.logprobs.content) for each in whole.choices
    ]


def test_fields_that_change_nothing_are_taken(api, model):
    fields = {
        **{"user": "a", "metadata": {"a": "b"}, "store": True, "service_tier": "flex", "safety_identifier": "a"},
        **{"prompt_cache_key": "a", "prompt_cache_retention": "24h", "prompt_cache_options": {"mode": "implicit"}},
        **{"prediction": {"type": "content", "content": "a"}, "verbosity": "medium", "reasoning_effort": "medium"},
        **{"modalities": ["text"], "tools": [], "tool_choice": "none", "parallel_tool_calls": False, "audio": None},
    }
    plain = api.chat.completions.create(model=model, messages=HI, max_tokens=4, temperature=0).choices
    assert api.chat.completions.create(model=model, messages=HI, max_tokens=4, temperature=0, **fields).choices == plain
    narrowest = api.chat.completions.create(model=model, messages=HI, max_tokens=4, top_p=0, extra_body={"top_k": -1})
    assert narrowest.choices == plain


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_of_many_blocks_arrives_whole_with_an_echo_for_each_choice(api, model, pool, stream, monkeypatch):
    monkeypatch.setattr(answer, "_BLOCK_BYTES", 1 << 12)
    prompts, fields = ["ab" * 100, "c" * 240], {"echo": True, "logprobs": 20, "n": 3, "max_tokens": 2, "stream": stream}
    reply = api.completions.create(model=model, prompt=prompts, **fields, **GREEDY)
    choices = sorted(
        (each for event in (reply if stream else [reply]) for each in event.choices), key=lambda c: c.index
    )
    results = pool.generate(prompts, greedy(2, logprobs=20, prompt_logprobs=20))
    expected = [result.prompt_logprobs + result.choices[0].logprobs for result in results for _ in range(3)]
    assert [choice.logprobs.token_logprobs for choice in choices] == expected
    assert choices[5].logprobs.text_offset[:240] == list(range(240))


def test_a_reply_over_the_limit_is_refused_before_anything_runs(api, model, pool, monkeypatch):
    monkeypatch.setattr(calls, "MAX_REPLY_TOKENS", 1000)
    started = []
    monkeypatch.setattr(pool, "_start", started.append)
    with pytest.raises(openai.BadRequestError, match="could hold 1,512 tokens"):
        api.completions.create(model=model, prompt=["ab", "cd"], echo=True, logprobs=20, n=2)
    assert not started


@pytest.mark.parametrize(
    ("fields", "cause", "param"),
    [
        ({"tools": [{"type": "function"}]}, "A tool must be", "tools"),
        ({"temprature": 0}, "Did you mean temperature", "temprature"),
        ({"best_of": 3}, "best_of", "best_of"),
        ({"verbosity": "low"}, 'It may be "medium"', "verbosity"),
        ({"n": 257}, "n must be", "n"),
        ({"max_tokens": 0}, "max_tokens must be", "max_tokens"),
        ({"max_completion_tokens": 0}, "max_completion_tokens must be", "max_completion_tokens"),
        ({"top_logprobs": 2}, "top_logprobs needs logprobs", "top_logprobs"),
        ({"logprobs": 2}, "true or false", "logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs must be .* to 20", "top_logprobs"),
        ({"logit_bias": {"999": 1}}, "token id 999", "logit_bias"),
        ({"priority": "high"}, "priority must be", "priority"),
        ({"stream_options": {"include_usage": 1}}, "true or false", "stream_options.include_usage"),
        ({"response_format": {"type": "xml"}}, "response_format", "response_format"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "xml"}}}},
            "cannot be used",
            "response_format",
        ),
        ({"json_schema": {"type": "xml"}}, "cannot be used", "json_schema"),
        ({"processor_args": {"other": {}}}, "not one of the pool's", "processor_args"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url", "messages"),
        ({"messages": []}, "empty", "messages"),
    ],
)
def test_a_refusal_names_its_cause_and_its_field(api, model, fields, cause, param):
    with pytest.raises(openai.BadRequestError, match=cause) as caught:
        api.chat.completions.create(model=model, messages=HI, extra_body=fields)
    assert (caught.value.type, caught.value.param) == ("invalid_request_error", param)


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_is_too_long_has_openais_code(api, model, stream):
    with pytest.raises(openai.BadRequestError, match="317 tokens; the context holds 256") as chat:
        api.chat.completions.create(model=model, messages=[{"role": "user", "content": "a" * 300}], stream=stream)
    with pytest.raises(openai.BadRequestError) as completion:
        api.completions.create(model=model, prompt=["a", "a" * 300], echo=True, stream=stream)
    found = [(caught.value.code, caught.value.param) for caught in (chat, completion)]
    assert found == [("context_length_exceeded", "messages"), ("context_length_exceeded", "prompt")]


def test_other_faults_have_openais_shape_too(api, http):
    with pytest.raises(openai.NotFoundError, match="no model 'other'"):
        api.completions.create(model="other", prompt="a")
    for reply, status in [
        (http.post("/v1/completions", content=b"{"), 400),
        (http.post("/v1/completions", content=b"[" * 100_000), 400),
        (http.get("/v1/completions"), 405),
        (http.post("/v1/embeddings"), 404),
        (http.post("/v1/completions", content=iter([b" " * (1 << 20)] * 17)), 413),
    ]:
        assert (reply.status_code, set(reply.json()["error"])) == (status, {"message", "type", "param", "code"})


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_fails_midway_is_an_error_and_no_short_answer(api, model, stream):
    failing = {"processor_args": {"fail": {"message": "planted"}}}
    with pytest.raises(openai.APIError, match="planted"):
        list(api.completions.create(model=model, prompt="a", stream=stream, extra_body=failing))


def test_replies_are_not_held_back_for_an_acknowledgement(service, http):
    http.get("/health")
    connections = list(service._http._uvicorn.server_state.connections)
    sockets = [connection.transport.get_extra_info("socket") for connection in connections]
    assert sockets and all(each.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY) for each in sockets)


def test_one_bad_prompt_of_several_leaves_none_running(api, model, pool):
    with pytest.raises(openai.BadRequestError, match="token id 999"):
        api.completions.create(model=model, prompt=[[1], [999]], max_tokens=200, extra_body=vars(SLOW))
    wait_until(lambda: is_empty(pool), seconds=5)


@pytest.mark.parametrize("stream", [False, True])
def test_the_work_of_a_client_that_hangs_up_stops(service, pool, stream):
    body, url = (
        json.dumps({**vars(SLOW), "prompt": "a", "max_tokens": 250, "stream": stream}),
        urlsplit(service.http_url),
    )
    with socket.create_connection((url.hostname, url.port)) as raw:
        raw.sendall(f"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
        wait_until(lambda: pool.status().running == 1)
    wait_until(lambda: is_empty(pool), seconds=5)
