"""The routes and fields that have vLLM's names."""

import json

import httpx2
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shardstep import Chat
from shardstep.cluster.serve.common.keys import Keys
from support.clients import read_events
from support.models import EOS
from support.pools import serving

HI = [{"role": "user", "content": "hi"}]
CHAT = "/v1/chat/completions"


def test_tokenize_and_detokenize_are_inverses(http, pool):
    reply = http.post("/tokenize", json={"prompt": "a é<eos>", "return_token_strs": True}).json()
    names = ["a", "Ġ", "Ã", "©", "<eos>"]
    assert reply == {"count": 5, "max_model_len": 256, "tokens": pool._driver.tokenize("a é<eos>"), "token_strs": names}
    assert http.post("/detokenize", json={"tokens": reply["tokens"]}).json() == {"prompt": "a é<eos>"}
    assert http.post("/tokenize", json={"prompt": "", "add_special_tokens": False}).json()["tokens"] == []
    assert http.post("/detokenize", json={"tokens": []}).json() == {"prompt": ""}


def test_a_chat_is_tokenised_as_it_would_be_run(http, pool):
    def tokens(messages, **fields):
        return http.post("/tokenize", json={"messages": messages, **fields}).json()["tokens"]

    begun = [*HI, {"role": "assistant", "content": "Well"}]
    assert tokens(HI) == pool._driver.tokenize(HI)
    assert tokens(begun, continue_final_message=True) == pool._driver.tokenize(Chat(begun, continue_last=True))


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a" * 70_000}, "prompt"),
        ("/tokenize", {"messages": HI, "chat_template": "{{ 1 }}"}, "chat_template"),
        ("/detokenize", {"tokens": [999]}, "tokens"),
        ("/detokenize", {"tokens": HI}, "tokens"),
        ("/detokenize", {"tokens": [1] * 300_000}, "tokens"),
        (CHAT, {"messages": HI, "structured_outputs": {"grammar": "a"}}, "structured_outputs"),
        (CHAT, {"messages": HI, "structured_outputs": {"regex": "("}}, "structured_outputs"),
        (CHAT, {"messages": HI, "structured_outputs": {"regex": "a"}, "regex": "b"}, "regex"),
        (CHAT, {"messages": HI, "chat_template_kwargs": []}, "chat_template_kwargs"),
        (CHAT, {"messages": HI, "thinking_token_budget": "few"}, "thinking_token_budget"),
        (CHAT, {"messages": HI, "guided_json": {}}, "guided_json"),
        (CHAT, {"messages": HI, "add_special_tokens": True}, "add_special_tokens"),
        ("/v1/completions", {"prompt": "a", "add_special_tokens": False}, "add_special_tokens"),
        (CHAT, {"messages": HI, "include_stop_str_in_output": True}, "include_stop_str_in_output"),
    ],
)
def test_a_refusal_names_its_field(http, path, body, param):
    reply = http.post(path, json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


def test_vllms_defaults_may_be_spelt_out(http):
    defaults = {"use_beam_search": False, "length_penalty": 1.0, "bad_words": [], "include_stop_str_in_output": False}
    defaults |= {"include_reasoning": True, "spaces_between_special_tokens": True, "request_id": "a"}
    for path, prompt in ((CHAT, {"messages": HI}), ("/v1/completions", {"prompt": "a"})):
        body = prompt | {"seed": 1, "max_tokens": 4}
        spelt = http.post(path, json=body | defaults | {"add_special_tokens": path != CHAT})
        assert spelt.json()["choices"] == http.post(path, json=body).json()["choices"]


def test_every_route_that_takes_a_body_needs_a_key(pool):
    with serving(pool, keys=Keys(["key-one"])) as service, httpx2.Client(trust_env=False) as client:
        for path in ("/tokenize", "/detokenize", "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"):
            assert client.post(service.http_url + path, json={}).status_code == 401


@pytest.mark.parametrize(
    ("structured", "texts"),
    [
        ({"choice": ["a.b (c) #1", "<x> & é\n"], "json": None, "disable_fallback": False}, {"a.b (c) #1", "<x> & é\n"}),
        ({"regex": "ab|cd"}, {"ab", "cd"}),
        ({"json": {"type": "boolean"}}, {"true", "false"}),
    ],
)
def test_structured_outputs_hold_the_answer(http, structured, texts):
    reply = http.post(
        CHAT, json={"messages": HI, "structured_outputs": structured, "n": 16, "seed": 1, "temperature": 99}
    )
    assert {choice["message"]["content"] for choice in reply.json()["choices"]} == texts


def test_token_ids_come_back_whole_and_streamed(http, pool):
    fields, output = {"return_token_ids": True, "regex": "é!"}, [*pool._driver.tokenize("é!"), EOS]
    for path, name, prompt in ((CHAT, "messages", HI), ("/v1/completions", "prompt", "ab")):
        body = fields | {name: prompt}
        for replies in (
            [http.post(path, json=body).json()],
            read_events(http.post(path, json=body | {"stream": True})),
        ):
            choices = [reply["choices"][0] for reply in replies]
            assert (replies if path == CHAT else choices)[0]["prompt_token_ids"] == pool._driver.tokenize(prompt)
            assert [token for choice in choices for token in choice.get("token_ids", [])] == output


def test_every_served_name_is_listed_and_the_model_value_is_taken_too(pool, monkeypatch):
    monkeypatch.setattr(pool._driver, "served_names", ("one", "two"))
    with serving(pool) as service, httpx2.Client(base_url=service.http_url, trust_env=False) as client:
        assert [model["id"] for model in client.get("/v1/models").json()["data"]] == ["one", "two"]
        for name in (None, "two", pool._driver.model_name):
            reply = client.post(CHAT, json={"model": name, "messages": HI, "max_tokens": 1})
            assert reply.json()["model"] == (name or "one")
        assert client.post("/tokenize", json={"model": "three", "prompt": "a"}).status_code == 404


KNOWN = """type role content text name input id call_id output arguments tools format schema namespace tool_use_id
thinking user assistant system message function function_call function_call_output custom tool_use tool_result reasoning
json_schema input_schema allowed_tools mode enabled effort auto \ud800"""
WORDS = st.sampled_from(KNOWN.split())
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2) | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=8,
)
FIELDS = {
    "/v1/responses": "input instructions tools tool_choice reasoning text include metadata parallel_tool_calls",
    "/v1/messages": "messages system tools tool_choice thinking output_config stop_sequences chat_template_kwargs",
    "/tokenize": "messages prompt tools tool_choice reasoning_effort add_special_tokens",
    CHAT: "messages tools tool_choice reasoning_effort structured_outputs chat_template_kwargs",
}


@settings(max_examples=150, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from([(path, name) for path, names in FIELDS.items() for name in names.split()]), VALUES)
def test_no_value_of_any_field_is_a_fault_of_the_server(http, place, value):
    path, name = place
    body = {"input": "hi"} if path == "/v1/responses" else {"messages": HI}
    body |= {name: value} | ({} if path == "/tokenize" else {"max_tokens": 1})
    assert http.post(path, content=json.dumps(body)).status_code in (200, 400)
