"""A model's format follows from its files, or from a `response_template`."""

import json
import re
from pathlib import Path

import pytest

from shardstep import Chat
from shardstep.cluster.api.errors import InvalidOption
from shardstep.cluster.replies import formats
from shardstep.cluster.replies.finding import find_syntax
from support.models import byte_tokenizer
from support.replies import ASK, CALLS, EXAMPLES, FIRST_JSON, TOOLS, Bench, tokenizer_for

NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
THINKING = {"thinking": {"open": "<think>", "close_pattern": r"</think>\s*"}}
TAGGED = {
    "open_pattern": r"\s*<tool_call>\s*<function=(?P<name>[^>\n]+)>",
    "close_pattern": r"</function>\s*</tool_call>",
    "content": "xml-inline",
    "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\s*(?P<value>.*?)\s*</parameter>"},
    "transform": NAMED,
}
FIELDS = {
    "hermes": THINKING | {"tool_calls": {"open": "<tool_call>", "close": "</tool_call>", "content": "json"}},
    "qwen_xml": THINKING | {"tool_calls": TAGGED},
    "gemma": {
        "reasoning_content": {"open": "<|channel>thought\n", "close": "<channel|>"},
        "tool_calls": {
            "open_pattern": r"<\|tool_call>call:(?P<name>\w+)",
            "close": "<tool_call|>",
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
            "transform": NAMED,
        },
    },
}


def bench_with(tmp_path, template, tokenizer):
    (path := tmp_path / "response.json").write_text(json.dumps(template))
    return Bench(tokenizer, str(path))


def calls_of(choice):
    return [(call.name, json.loads(call.arguments)) for call in choice.tool_calls]


@pytest.mark.parametrize("name", FIELDS)
def test_a_response_template_replaces_what_the_files_say(name, tmp_path):
    tokenizer = tokenizer_for(name, "added")
    tokenizer.chat_template = "[TOOL_CALLS]"
    (choice,) = bench_with(tmp_path, {"fields": FIELDS[name]}, tokenizer).hear(EXAMPLES[name].reply).choices
    assert (choice.reasoning, choice.text, calls_of(choice)) == (EXAMPLES[name].reasoning, EXAMPLES[name].text, CALLS)


def test_the_manuals_template_works(tmp_path):
    manual = (Path(__file__).parents[3] / "docs/tools.md").read_text()
    bench = bench_with(tmp_path, json.loads(re.search("```json(.*?)```", manual, re.DOTALL)[1]), byte_tokenizer())
    (choice,) = bench.hear(f'<thought>Hm</thought><call>{{"name": "edit", "arguments": {FIRST_JSON}}}</call>').choices
    assert (choice.reasoning, choice.text, calls_of(choice)) == ("Hm", "", CALLS[:1])


def test_a_shipped_template_may_have_a_list_keys_of_its_own_and_an_eos_for_a_close():
    tokenizer = byte_tokenizer()
    field = {"open": "<go>", "close": "<eos>", "content": "json", "transform_each": True}
    field["transform"] = {"function": {"name": "{tool}", "arguments": "{input}"}}
    tokenizer.response_template = {"fields": {"tool_calls": field}}
    reply = f'<go>[{{"tool": "edit", "input": {FIRST_JSON}}}, {{"tool": "edit_all", "input": {{}}}}]'
    bench = Bench(tokenizer)
    assert calls_of(bench.hear(reply).choices[0]) == CALLS and not bench.allows(
        reply.replace("7", "[]"), Chat(ASK, TOOLS)
    )


def test_a_shipped_template_gives_way_to_the_same_known_format_or_if_it_cannot_be_used():
    tokenizer = tokenizer_for("gemma", "special")
    for fields in (FIELDS["gemma"], {"tool_calls": {"open": "[", "content": "python-call-list"}}):
        tokenizer.response_template = {"fields": fields}
        assert find_syntax(tokenizer, None).format.calls == formats.GEMMA


def test_tokens_show_a_format_only_if_the_template_takes_tools_and_writes_no_other():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<tool_call>", "<think>"])
    assert find_syntax(tokenizer, None).format == formats.ReplyFormat(formats.THINK)
    tokenizer.chat_template = {"default": "", "tool_use": "{{ tools }}"}
    assert find_syntax(tokenizer, None).format.calls == formats.HERMES
    tokenizer.chat_template = "{{ tools }}<invoke>{{ messages[0].tool_calls }}"
    assert find_syntax(tokenizer, None).format.calls is None


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ([], "a JSON object with fields"),
        ({"fields": {"thinking": {"open": "<a>"}}}, "lacks its close"),
        ({"fields": {"tool_cals": {"open": "<a>"}}}, "Did you mean tool_calls"),
        ({"fields": {"thinking": 3}}, "not as transformers describes"),
        ({"fields": {"tool_calls": {"open": "[", "content": "kv-lines"}}}, "json or xml-inline, not kv-lines"),
        ({"fields": {"tool_calls": TAGGED | {"content_args": {"tag_pattern": "(?P<key>a)"}}}}, "tag_pattern"),
    ],
)
def test_a_bad_response_template_is_refused_with_its_cause(template, cause, tmp_path):
    with pytest.raises(InvalidOption, match=f"response.json cannot be used.*{cause}"):
        bench_with(tmp_path, template, byte_tokenizer())


def test_the_tokens_that_count_only_whole_are_those_that_llguidance_takes_for_special():
    tokenizer = tokenizer_for("mistral", "added")
    tokenizer.add_tokens(["[SPECIAL]"], special_tokens=True)
    bench = Bench(tokenizer)
    special = set(filter(bench.grammars.tokenizer.is_special_token, tokenizer.added_tokens_decoder))
    assert special == set(bench.syntax.whole_tokens) < set(tokenizer.added_tokens_decoder)
