"""The grammar of tool calls. The model here takes any allowed token, so what comes out is the grammar's doing."""

import json
import re
import time
from itertools import count
from types import SimpleNamespace

import jsonschema
import pytest

from shardstep import Chat, InvalidRequest
from shardstep.cluster.admission.calls import tools as tools_module
from shardstep.cluster.admission.schemas import budget as budget_module
from shardstep.cluster.api.sizes import MAX_TOOLS
from support.replies import ASK, CALLS, EXAMPLES, SPELLINGS, TOOLS, Bench, bench_for, record, tokenizer_for, tool

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
NODE = record(["value"], value={"type": "number", "maximum": 3}, next={"$ref": "#/$defs/node"})
SCHEMAS = {
    "plain": record(["a", "b"], a=STRING, b=INTEGER, c={"type": "boolean"}, d={"type": "null"}, e={}),
    "strings": record(
        "abcde",
        a=STRING | {"minLength": 2, "maxLength": 4},
        b=STRING | {"pattern": r"^[a-c/]\d$|^\n$"},
        c={"enum": ["x y", "12", 'a"b', ""]},
        d=STRING | {"format": "date-time"},
        e=STRING | {"pattern": "1", "maxLength": 3},
    ),
    "unions": record(
        "abcde",
        a={"anyOf": [STRING, INTEGER | {"minimum": 20}]},
        b={"type": ["string", "null"], "maxLength": 5},
        c={"enum": [1, "1", None, [1], {"k": "v"}, True, 2.5]},
        d={"anyOf": [STRING | {"maxLength": 3}, {"type": "array", "items": STRING}]},
        e={"type": ["string", "array"], "items": {"type": "boolean"}},
    ),
    "arrays": record(
        "abc",
        a={"type": "array", "items": INTEGER, "minItems": 2, "maxItems": 3},
        b={"type": "array", "prefixItems": [STRING, {"const": 1}], "items": False, "minItems": 1},
        c={"type": "array", "items": {"enum": ["x", "y"]}, "uniqueItems": True},
    ),
    "open": record(a=INTEGER) | {"additionalProperties": {"type": "boolean"}},
    "patterns": record(["x1"], x1=INTEGER | {"maximum": 0}) | {"patternProperties": {r"^x\d$": INTEGER}},
    "recursive": record(["a b"], **{"a b": {"$ref": "#/$defs/node"}}) | {"$defs": {"node": NODE}},
    "either": {"oneOf": [record("ka", k={"const": k}, a=a) for k, a in (("s", STRING), ("i", INTEGER))]},
    "wide": record(["k3", "k69"], **{f"k{index}": {"const": index} for index in range(70)}),
}
NOTATIONS = [("hermes", "added"), ("qwen_xml", "added"), ("glm", "special"), ("gemma", "special"), ("gemma", "text")]
HERMES = '<tool_call>{{"name": "f", "arguments": {}}}</tool_call>'


def check_calls(choice, schemas):
    assert choice.finish_reason in ("tool_calls", "length", "stop")
    for call in choice.tool_calls:
        jsonschema.Draft202012Validator(schemas[call.name]).validate(json.loads(call.arguments))
    return len(choice.tool_calls)


def accepts(parameters, arguments, name="hermes", **fields):
    chat = Chat(ASK, [tool("f", parameters, **fields)], "required")
    return bench_for(name).allows(HERMES.format(json.dumps(arguments)), chat)


@pytest.mark.parametrize(("name", "spelling"), NOTATIONS)
@pytest.mark.parametrize("kind", SCHEMAS)
def test_forced_calls_fit_their_schema_in_every_notation(name, spelling, kind):
    chat = Chat(ASK, [tool("f", SCHEMAS[kind], strict=True)], "f")
    choices = [bench_for(name, spelling).ramble(chat, seed, max_tokens=3000) for seed in range(4)]
    assert [(check_calls(choice, {"f": SCHEMAS[kind]}), choice.text) for choice in choices] == [(1, "")] * 4


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_calls_fit_their_schemas_in_every_format_whether_required_or_not(name, spelling):
    schemas = {"f": SCHEMAS["plain"], "f_2": SCHEMAS["open"]}
    bench, tools = bench_for(name, spelling), [tool(*each) for each in schemas.items()]
    check_calls(bench.ramble(Chat(ASK, tools), 0, max_tokens=300), schemas)
    choice = bench.ramble(Chat(ASK, tools, "required", parallel_tool_calls=False), 1, max_tokens=3000)
    assert (check_calls(choice, schemas), choice.text, choice.finish_reason) == (1, "", "tool_calls")


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_auto_holds_a_call_to_its_schema_and_none_allows_no_call(name, spelling):
    allows, example = bench_for(name, spelling).allows, EXAMPLES[name]
    assert not allows(example.reply.replace("7", "x"), Chat(ASK, TOOLS))
    assert not allows(example.reply.replace("line", "lime"), Chat(ASK, TOOLS))
    assert not allows(example.reply, Chat(ASK, TOOLS, "none"))
    assert allows(example.reply, Chat(ASK, TOOLS, parallel_tool_calls=False)) == (example.num_calls == 1)


def test_a_choice_by_name_allows_one_call_of_that_tool_after_any_reasoning():
    allows, chat = bench_for("hermes").allows, Chat(ASK, [tool("f"), tool("g")], "f")
    call = HERMES.format("{}")
    assert allows(call, chat) and allows(f"<think>Any <code> or <tool_call></think>\n\n{call}", chat)
    assert not any(allows(each, chat) for each in ("", "<think>a", f"a{call}", call * 2, call.replace('"f"', '"g"')))
    assert allows(f"{call}\n{call}", Chat(ASK, chat.tools, "required"))


def test_a_reply_may_end_inside_its_reasoning_only_if_no_call_is_required():
    allows = bench_for("hermes").allows
    assert allows("<think>Sunny.", Chat(ASK, TOOLS)) and not allows("<think>Sunny.", Chat(ASK, TOOLS, "required"))


def test_properties_may_come_in_any_order_but_only_once():
    schema = record(["b"], a=INTEGER, b=record(c=INTEGER, d=INTEGER))
    assert accepts(schema, {"b": {"d": 1, "c": 2}, "a": 3}) and not accepts(schema, {"a": 3})
    assert not bench_for("hermes").allows(HERMES.format('{"b": {}, "b": {}}'), Chat(ASK, [tool("f", schema)]))


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (STRING, "12", "12"),
        (STRING | {"minLength": 1, "maxLength": 100_000}, "<b></p>", "<b></p>"),
        (STRING | {"pattern": r"\S", "maxLength": 4000}, " a", " a"),
        (STRING, "\n<code> \n", "\n<code> \n"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"], "maxLength": 9}, "null", None),
        ({"anyOf": [STRING, INTEGER | {"minimum": 20}]}, "12", "12"),
        ({"anyOf": [STRING, INTEGER | {"minimum": 20}]}, "21", 21),
        ({"type": ["string", "array"]}, "[WIP] x", "[WIP] x"),
        ({}, '{"a": [1]}', {"a": [1]}),
        ({}, "NaN", "NaN"),
        ({"type": "array"}, '["</parameter>"]', ["</parameter>"]),
        ({"type": "object", "properties": {}}, '{"a": "<code>"}', {"a": "<code>"}),
        (STRING | {"format": "uri"}, "https://example.com/a?b=%20#c", "https://example.com/a?b=%20#c"),
    ],
)
def test_a_value_between_tags_gets_its_type_from_the_schema(schema, text, value):
    reply = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"
    (call,) = bench_for("qwen_xml").hear(reply, Chat(ASK, [tool("f", record(a=schema))])).choices[0].tool_calls
    assert json.loads(call.arguments) == {"a": value}


@pytest.mark.parametrize(
    ("awkward", "good", "bad"),
    [
        (STRING | {"pattern": "^(?!x)", "maxLength": 2}, "ab", "abc"),
        ({"type": "array", "items": STRING, "uniqueItems": True}, ["a", "b"], [1]),
        ({"oneOf": [INTEGER, {"type": "number", "minimum": 0}]}, -1, "a"),
        (record(k=INTEGER) | {"if": {"required": ["k"]}, "then": False}, {}, {"k": "a"}),
        ({"$ref": "https://example.com/thing", "type": "boolean"}, True, 1),
        ({"type": "int", "maximum": 3}, 3, 4),
        (INTEGER | {"not": {"const": 3}}, 4, "a"),
    ],
)
def test_what_cannot_be_enforced_is_left_out_alone_and_only_strict_refuses_it(awkward, good, bad):
    schema = record(["a", "b"], a=awkward, b={"oneOf": [{"const": 1}, STRING | {"pattern": "^x$"}]})
    assert accepts(schema, {"a": good, "b": "x"})
    assert not any(accepts(schema, each) for each in ({"a": bad, "b": "x"}, {"a": good, "b": "y"}, {"a": good}))
    with pytest.raises(InvalidRequest, match="f is strict, and its schema cannot be enforced") as caught:
        accepts(schema, {}, strict=True)
    assert caught.value.param == "tools"


def test_the_length_of_a_string_between_tags_does_not_count_its_padding():
    chat = Chat(ASK, [tool("f", record(a=STRING | {"minLength": 2, "maxLength": 3}))])
    for text in ("", "a", "\n", "ab", "a\n", "abc", "abcd", "abc\n", "a</parameter>"):
        reply = f"<tool_call><function=f><parameter=a>\n{text}\n</parameter></function></tool_call>"
        assert bench_for("qwen_xml").allows(reply, chat) == (2 <= len(text) <= 3), text


def test_a_slow_host_gives_a_costly_schema_the_same_grammar_or_refuses_it(monkeypatch):
    costly = {"allOf": [{"anyOf": [{"minimum": each}, {"maximum": each}]} for each in range(3)]}
    chat = Chat(ASK, [tool("f", record(["a"], a=INTEGER, b=costly))])
    monkeypatch.setattr(tools_module, "_MAX_STEPS_OF_TRY", 200)

    def grammar_at(seconds_a_look):
        monkeypatch.setattr(
            budget_module, "time", SimpleNamespace(thread_time=count(time.thread_time(), seconds_a_look).__next__)
        )
        return Bench(tokenizer_for("hermes", "added")).resolve(chat)[1].rule.grammar

    assert grammar_at(0) == grammar_at(0.003)
    with pytest.raises(InvalidRequest, match="take over 10 s"):
        grammar_at(1)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_call_between_tags_that_skips_its_opening_is_still_a_call_and_held_to_its_schema(spelling):
    bench, example = bench_for("qwen_xml", spelling), EXAMPLES["qwen_xml"]
    reply = example.reply.replace("<tool_call>\n", "", 1)
    (choice,) = bench.hear(reply).choices
    assert (choice.text, [(call.name, json.loads(call.arguments)) for call in choice.tool_calls]) == (
        example.text,
        CALLS,
    )
    assert not bench.allows(reply.replace("7", "x"), Chat(ASK, TOOLS))
    assert not bench.allows("<function=edit_all>", Chat(ASK, TOOLS, "none"))


def test_a_name_that_ends_in_a_word_of_the_head_is_read_whole():
    chat = Chat(ASK, [tool("read", record(["a"], a=INTEGER)), tool("readjson")])
    (choice,) = bench_for("harmony").hear("<|channel|>commentary to=functions.readjson<|message|>{}", chat).choices
    assert [call.name for call in choice.tool_calls] == ["readjson"]


def test_the_largest_loose_tools_give_way_when_all_are_too_large(monkeypatch):
    monkeypatch.setattr(tools_module, "_MAX_REQUEST_BYTES", 3000)
    allows, tools = bench_for("hermes").allows, [tool("f", SCHEMAS["wide"]), tool("g", record(["a"], a=INTEGER))]
    assert allows(HERMES.format("{}"), Chat(ASK, tools))
    assert not allows(HERMES.format("{}").replace('"f"', '"g"'), Chat(ASK, tools))
    with pytest.raises(InvalidRequest, match="the limit is 3,000"):
        allows("", Chat(ASK, [tool("f", SCHEMAS["wide"], strict=True)]))


@pytest.mark.parametrize("name", ["hermes", "llama", "mistral", "harmony"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_schema_or_a_regex_holds_the_text_after_the_reasoning_and_may_go_with_tools(name, spelling):
    bench, schema = bench_for(name, spelling), record(["name"], name={"enum": ["edit", "Ann"]})
    reasoning = bench.syntax.format.reasoning
    thought = f"{reasoning.open}Hm{reasoning.close}" if reasoning else ""
    start = thought + {"harmony": "<|channel|>final<|message|>", "llama": ""}.get(name, "\n\n")
    for tools in (None, TOOLS):
        for fields, text in (({"json_schema": schema}, '{"name":"edit"}'), ({"regex": "ye+s"}, "yees")):
            (choice,) = bench.hear(start + text, Chat(ASK, tools), **fields).choices
            assert (choice.reasoning, choice.text, choice.tool_calls) == ("Hm" * bool(reasoning), text, [])
            assert not bench.allows(f"{start}no", Chat(ASK, tools), **fields)
            reply = EXAMPLES[name].reply.removeprefix("<|python_tag|>")
            reply = re.sub(r"(<\|channel\|>commentary<\|message\|>)?  Now:(<\|end\|><\|start\|>assistant)?", "", reply)
            if tools:
                assert bench.hear(reply, Chat(ASK, tools), **fields).choices[0].finish_reason == "tool_calls"


def test_an_answer_that_looks_like_a_bare_call_is_not_taken_for_one():
    reply = '{"name":"edit","parameters":{"line":"x"}}'
    (choice,) = bench_for("llama").hear(reply, json_schema={}).choices
    assert (choice.text, choice.tool_calls) == (reply, [])


def test_a_regex_keeps_the_newlines_that_it_asks_for():
    assert bench_for("hermes").hear("<think></think>\nx", Chat(ASK), regex="\nx").choices[0].text == "\nx"


@pytest.mark.slow
def test_the_most_tools_that_a_chat_may_have_can_be_called():
    chat = Chat(ASK, [tool(f"t{index}") for index in range(MAX_TOOLS)])
    reply = "<|channel|>commentary to=functions.t77<|message|>{}"
    assert [call.name for call in bench_for("harmony").hear(reply, chat).choices[0].tool_calls] == ["t77"]
