"""Requests and replies of the Responses and Messages APIs as plain data. No model runs."""

import json

import pytest

from shardstep.cluster.api.buffer import ResultBuffer
from shardstep.cluster.api.results import Choice, ToolCall, Usage
from shardstep.cluster.openai.encoding import to_json
from shardstep.cluster.openai.reply_format import ReplyHead
from shardstep.cluster.text.tokenizer import Tokenizer
from shardstep.cluster.translations.messages.request import read_messages
from shardstep.cluster.translations.responses.request import read_responses
from support.models import byte_tokenizer

ASK = {"role": "user", "content": "a"}
SCHEMA = {"type": "object"}


def roles_and_contents(call):
    return [(message["role"], message["content"]) for message in call.prompts[0].messages]


@pytest.mark.parametrize("empty", ["", []])
def test_an_empty_last_turn_of_the_user_is_no_prefill(empty):
    call, _ = read_messages(
        {"messages": [ASK, {"role": "assistant", "content": "b"}, {"role": "user", "content": empty}]}
    )
    assert roles_and_contents(call)[-1] == ("user", "") and not call.prompts[0].continue_last


def test_each_tool_result_is_a_message_and_the_text_beside_them_follows():
    uses = [{"type": "tool_use", "id": each, "name": "f", "input": {}} for each in "12"]
    results = [
        {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "gone"}], "is_error": True},
        {"type": "tool_result", "tool_use_id": "2"},
        {"type": "text", "text": "Go on."},
    ]
    call, _ = read_messages(
        {"messages": [ASK, {"role": "assistant", "content": uses}, {"role": "user", "content": results}]}
    )
    assert roles_and_contents(call)[1:] == [
        ("assistant", ""),
        ("tool", "Error:\ngone"),
        ("tool", ""),
        ("user", "Go on."),
    ]
    assert [each["id"] for each in call.prompts[0].messages[1]["tool_calls"]] == ["1", "2"]


def test_a_deferred_tool_is_shown_at_once_so_its_addition_changes_nothing():
    addition = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "f"}}
    tools = [{"name": "f", "input_schema": SCHEMA, "defer_loading": True}]
    (chat,) = read_messages({"messages": [ASK, {"role": "system", "content": [addition]}], "tools": tools})[0].prompts
    assert chat.messages == [ASK] and chat.tools[0]["function"] == {"name": "f", "parameters": SCHEMA}


@pytest.mark.parametrize(
    ("thinking", "is_on", "budget"),
    [(None, False, None), ({"type": "disabled"}, False, 0), ({"type": "enabled", "budget_tokens": 9}, True, 9)],
)
def test_thinking_sets_the_templates_switch_and_the_budget(thinking, is_on, budget):
    call, _ = read_messages({"messages": [ASK], "thinking": thinking, "output_config": {"effort": "low"}})
    assert call.prompts[0].template_args == {"enable_thinking": is_on, "thinking": is_on, "reasoning_effort": "low"}
    assert call.sampling.max_reasoning_tokens == budget


@pytest.mark.parametrize(("asked", "given"), [("low", "low"), ("high", "xhigh"), ("max", "xhigh"), ("minimal", "low")])
def test_an_effort_that_the_template_refuses_becomes_a_near_one(asked, given):
    raw = byte_tokenizer()
    raw.chat_template = (
        "{% if reasoning_effort | default('low') not in ('low', 'medium', 'xhigh') %}{{ raise_exception('No.') }}"
        "{% endif %}{{ reasoning_effort }} {{ messages[0].content }}"
    )
    (chat,) = read_messages({"messages": [ASK], "output_config": {"effort": asked}})[0].prompts
    assert raw.decode(Tokenizer(raw).encode(chat)) == f"{given} a"


def test_anthropics_tool_choice_and_examples_reach_the_chat():
    tools = [{"name": "f", "description": "Does.", "input_schema": SCHEMA, "input_examples": [{"a": 1}]}]
    choice = {"type": "any", "disable_parallel_tool_use": True}
    (chat,) = read_messages({"messages": [ASK], "tools": tools, "tool_choice": choice})[0].prompts
    assert (chat.tool_choice, chat.parallel_tool_calls) == ("required", False)
    assert chat.tools[0]["function"]["description"] == 'Does.\nExamples of input: [{"a": 1}]'


def test_the_model_sees_each_of_codexs_own_tools_as_a_function():
    lark = {"type": "grammar", "syntax": "lark", "definition": 'start: "patch"'}
    group = {
        "type": "namespace",
        "name": "mcp__a__",
        "description": "Files.",
        "tools": [{"type": "function", "name": "f"}],
    }
    more = {"type": "additional_tools", "role": "developer", "tools": [{"type": "custom", "name": "g", "format": lark}]}
    earlier = {"type": "function_call", "call_id": "1", "namespace": "mcp__a__", "name": "f", "arguments": "{}"}
    (chat,) = read_responses({"input": [more, ASK, earlier], "tools": [{"type": "web_search"}, group]})[0].prompts
    grouped, custom = (tool["function"] for tool in chat.tools)
    assert grouped == {"name": "mcp__a__f", "description": "About mcp__a__: Files."}
    assert custom["parameters"]["properties"]["input"]["description"].endswith('start: "patch"')
    assert chat.messages[1]["tool_calls"][0]["function"]["name"] == "mcp__a__f"


def test_a_slow_readers_chunk_ends_one_call_before_it_begins_other_parts():
    call, make_reply = read_responses({"input": "a"})
    reply = make_reply(ReplyHead("", None, "", 0))
    reply.begin([ResultBuffer("", call.sampling, 1)], [])
    first = [ToolCall(index=0, id="1", name="f", arguments='{"a"')]
    rest = [ToolCall(index=0, arguments=": 1}"), ToolCall(index=1, id="2", name="g", arguments="{}")]
    reply.events(0, Choice(index=0, text="", token_ids=[], tool_calls=first))
    reply.events(0, Choice(index=0, text="and", token_ids=[], tool_calls=rest, finish_reason="tool_calls"))
    response = json.loads(to_json(reply.end([Usage()])))[0]["response"]
    assert [item.get("arguments") for item in response["output"]] == ['{"a": 1}', None, "{}"]
    assert response["status"] == "completed"
