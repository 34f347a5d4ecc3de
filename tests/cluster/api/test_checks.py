"""The checks that need no model."""

import pytest

from shardstep import InvalidRequest, Sampling
from shardstep.cluster.api.checks import Chat, check_prompt, check_request
from shardstep.cluster.transport.convert import request_from_proto, request_to_proto

PARTS = [{"type": "text", "text": "12"}, {"type": "text", "text": "345"}]


def checked(prompt="a", priority=0, timeout=None, **fields):
    return check_request(prompt, Sampling(**fields), None, priority, timeout, None)


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"prompt": ""}, "prompt", "empty"),
        ({"prompt": [{"role": "user", "content": [{"type": "image_url"}]}]}, "prompt", "image_url"),
        ({"prompt": [{"role": "user", "content": [{"type": "text"}]}]}, "prompt", "part's text must be text"),
        ({"prompt": [{"role": "user", "content": "a", "name": 3}]}, "prompt", "name must be text"),
        ({"prompt": [{"role": "assistant", "content": None, "tool_calls": [{}]}]}, "prompt", "'tool_calls' in a"),
        ({"prompt": [{"role": "user", "content": PARTS * 70_000}]}, "prompt", "the limit is 8,388,608"),
        ({"prompt": Chat([])}, "prompt", "empty"),
        ({"prompt": Chat([1])}, "prompt", "role and content"),
        ({"stop": [""]}, "stop", "stop string"),
        ({"logit_bias": {1: "a"}}, "logit_bias", "must be a number"),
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


def test_the_characters_of_a_chat_include_its_parts_and_names():
    assert check_prompt([{"role": "user", "content": PARTS, "name": "Al"}]).num_characters == 11


def test_a_chat_crosses_grpc_unchanged():
    messages = [{"role": "developer", "content": PARTS, "name": "Al"}, {"role": "user", "content": ""}]
    chat = Chat(messages, continue_last=True)
    message = request_to_proto(checked(chat))
    assert request_from_proto(message).prompt == chat
    message.chat.messages[0].content = "a"
    with pytest.raises(InvalidRequest, match="both content and parts"):
        request_from_proto(message)
