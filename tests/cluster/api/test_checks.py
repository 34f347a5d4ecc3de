"""The checks that need no model."""

import math
from types import MappingProxyType

import numpy
import pytest
import torch

from shardstep import InvalidRequest, Sampling
from shardstep.cluster.api.chat import Chat
from shardstep.cluster.api.checks import check_prompt, check_request, check_sampling
from shardstep.cluster.api.results import ToolCall
from shardstep.cluster.transport.convert import request_from_proto, request_to_proto

PARTS = [{"type": "text", "text": "12"}, {"type": "text", "text": "345"}]
USER = {"role": "user", "content": "a"}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"é": 1}'}}
CALLING = {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [CALL]}


def tool(name="f", **fields):
    return {"type": "function", "function": {**fields, "name": name}}


def checked(prompt="a", priority=0, timeout=None, **fields):
    return check_request(prompt, Sampling(**fields), None, priority, timeout, None)


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"prompt": ""}, "prompt", "empty"),
        ({"prompt": [{"role": "user", "content": [{"type": "image_url"}]}]}, "prompt", "image_url"),
        ({"prompt": [{"role": "user", "content": [{"type": "text"}]}]}, "prompt", "part's text must be text"),
        ({"prompt": [{"role": "user", "content": "a", "name": 3}]}, "prompt", "name must be text"),
        ({"prompt": [{"role": "assistant", "content": None, "tool_calls": [{}]}]}, "prompt", "call must be an object"),
        ({"prompt": [{"role": "user", "content": PARTS * 70_000}]}, "prompt", "the limit is 8,388,608"),
        ({"prompt": Chat([])}, "prompt", "empty"),
        ({"prompt": Chat([1])}, "prompt", "role and content"),
        ({"prompt": [USER | {"tool_calls": [CALL]}]}, "prompt", "Only a message with the role assistant"),
        ({"prompt": [CALLING | {"reasoning": "Other."}]}, "prompt", "both reasoning and reasoning_content"),
        ({"prompt": [CALLING | {"tool_calls": [CALL] * 140_000}]}, "prompt", "the limit is 8,388,608"),
        ({"prompt": [{"role": "assistant", "content": None}]}, "prompt", "content must be text"),
        ({"prompt": Chat([CALLING], continue_last=True)}, "continue_last", "cannot be continued"),
        ({"prompt": Chat([USER], [{"type": "web_search"}])}, "tools", "A tool must be .*web_search"),
        ({"prompt": Chat([USER], [tool("a b")])}, "tools", "name must be 1 to 128"),
        ({"prompt": Chat([USER], [tool()] * 2)}, "tools", "2 tools have the name f"),
        ({"prompt": Chat([USER], [tool()] * 1025)}, "tools", "at most 1,024 items"),
        ({"prompt": Chat([USER], [tool(strict="yes")])}, "tools", "strict must be true or false"),
        ({"prompt": Chat([USER], [tool(parameters={"a": math.nan})])}, "tools", "plain data"),
        ({"prompt": Chat([USER], [tool(description="\ud800")])}, "tools", "surrogate"),
        ({"prompt": Chat([USER | {"content": "a" * 2**22}], [tool(description="a" * 2**22)])}, "prompt", "the limit"),
        ({"prompt": Chat([USER], tool_choice="required")}, "tool_choice", "there are no tools"),
        ({"prompt": Chat([USER], [tool()], tool("g"))}, "tool_choice", "not 'g'"),
        ({"prompt": Chat([USER], parallel_tool_calls="no")}, "parallel_tool_calls", "true or false"),
        ({"prompt": Chat([USER], template_args={"a": print})}, "template_args", "plain data"),
        ({"prompt": Chat([USER], template_args=[1])}, "template_args", "must be a mapping"),
        ({"cache_salt": ""}, "cache_salt", "empty"),
        ({"prompt": b"ab"}, "prompt", "must be text, a list of token ids or a list of messages"),
        ({"prompt": {1, 2}}, "prompt", "must be text, a list of token ids or a list of messages"),
        ({"prompt": [{"role": "user", "content": "a\ud800"}]}, "prompt", "character 1 is a lone surrogate"),
        ({"stop": [""]}, "stop", "stop string"),
        ({"stop": ["a"] * 65}, "stop", "at most 64 items; it has 65"),
        ({"stop": "a" * 257}, "stop", "at most 256 characters; it has 257"),
        ({"n": "2"}, "n", "n must be an integer from 1 to 256, not '2'"),
        ({"top_p": numpy.True_}, "top_p", "top_p must be a number from 0 to 1, not True"),
        ({"ignore_eos": 1}, "ignore_eos", "true or false, not 1"),
        ({"logit_bias": {1: "a"}}, "logit_bias", "must be a number"),
        ({"processor_args": {"a": None}}, "processor_args", "in processor_args must be a mapping, not None"),
        ({"max_tokens": 1, "min_tokens": 2}, "min_tokens", "more than"),
        ({"json_schema": "{"}, "json_schema", "not JSON"),
        ({"priority": "high"}, "priority", "integer"),
        ({"timeout": -1}, "timeout", "number"),
    ],
)
def test_a_refusal_names_its_field(fields, param, cause):
    with pytest.raises(InvalidRequest, match=cause) as refusal:
        checked(**fields)
    assert refusal.value.param == param


def test_values_of_numpy_torch_and_data_frames_become_pythons_own():
    given = Sampling(
        max_tokens=3.0,
        top_p=torch.tensor(0.5),
        seed=numpy.uint64(7),
        ignore_eos=numpy.True_,
        stop=numpy.array(["a"]),
        stop_token_ids={numpy.int32(4)},
        logit_bias=MappingProxyType({"5": numpy.float32(2), 6.0: -(10**400)}),
    )
    scalars = {"max_tokens": 3, "top_p": 0.5, "seed": 7, "ignore_eos": True}
    expected = Sampling(**scalars, stop=["a"], stop_token_ids=[4], logit_bias={5: 2.0, 6: -math.inf})
    assert repr(check_sampling(given)) == repr(expected)
    assert repr(check_prompt(torch.arange(2))) == repr(check_prompt((0.0, numpy.int8(1)))) == "[0, 1]"


def test_a_check_ends_at_the_first_of_many_faults():
    seen = []

    class Bad:
        def tolist(self):
            seen.append(self)
            return -1

    for fields in ({"prompt": [Bad()] * 1000}, {"logit_bias": {Bad(): 1 for _ in range(1000)}}):
        with pytest.raises(InvalidRequest, match="not -1"):
            checked(**fields)
    assert len(seen) == 2


def test_a_checked_request_shares_no_list_with_its_caller():
    ids, message = [1, 2], {"role": "user", "content": "a"}
    request, chat = checked(ids, stop_token_ids=ids), check_prompt([message])
    ids.clear()
    message.clear()
    assert request.prompt == request.sampling.stop_token_ids == [1, 2] and chat.messages[0]["content"] == "a"


def test_the_texts_of_a_chat_include_its_parts_and_names():
    assert list(check_prompt([{"role": "user", "content": PARTS, "name": "Al"}]).texts()) == ["user", "12", "345", "Al"]


def test_a_reply_may_come_back_in_any_clients_shape():
    echoed = {"index": 0, "id": "c", "function": {"name": "f", "arguments": {"é": 1}, "parsed_arguments": {"é": 1}}}
    for call in (CALL, echoed, ToolCall(index=0, id="c", **CALL["function"])):
        message = {"role": "assistant", "content": None, "reasoning": "Hm.", "tool_calls": [call], "refusal": None}
        assert check_prompt([message]).messages == [CALLING]


ALLOWED = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [tool("auto")]}}


@pytest.mark.parametrize(
    ("choice", "names", "must_call"),
    [
        ("auto", ["f", "auto"], False),
        ("none", [], False),
        ("required", ["f", "auto"], True),
        ("f", ["f"], True),
        (tool("auto"), ["auto"], True),
        (ALLOWED, ["auto"], False),
    ],
)
def test_tools_and_their_choice_cross_grpc_with_their_keys_in_order(choice, names, must_call):
    messages = [USER, CALLING, {"role": "tool", "content": "r", "tool_call_id": "c"}]
    tools = [tool(strict=True, parameters={"z": 1.0, "a": 2**70}), tool("auto")]
    sent = checked(Chat(messages, tools, choice, False, {"a": [None]}, add_generation_prompt=False))
    chat = request_from_proto(request_to_proto(sent)).prompt
    assert repr(chat) == repr(sent.prompt) and repr(chat.tools) == repr(tools) and chat.messages == messages
    assert ([function["name"] for function in chat.callable_functions()], chat.must_call()) == (names, must_call)


def test_a_chat_crosses_grpc_unchanged():
    messages = [{"role": "developer", "content": PARTS, "name": "Al"}, {"role": "user", "content": ""}]
    chat = Chat(messages, continue_last=True)
    message = request_to_proto(checked(chat))
    assert request_from_proto(message).prompt == chat
    message.chat.messages[0].content = "a"
    with pytest.raises(InvalidRequest, match="both content and parts"):
        request_from_proto(message)
