"""How a row's columns become its prompt and its settings, and what is refused as ambiguous."""

import json

import pyarrow.parquet as pq
import pytest

from shardstep import Sampling
from shardstep.cluster.api.chat import Chat
from shardstep.cluster.api.errors import InvalidOption
from shardstep.cluster.batch.formats.records import Cell, Record
from shardstep.cluster.batch.rows import RowReader
from shardstep.cluster.batch.spec import InputFlags
from support.pools import greedy

SYSTEM, USER, ANSWER = ({"role": role, "content": role[0]} for role in ("system", "user", "assistant"))


def read(columns, **flags):
    return RowReader(Sampling(), InputFlags(**flags)).read("in", Record(1, columns))


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ("{q} and {Other Column}: {id}", '{other_column} \\1 {{ and [1, "é"]: 7'),
        ('Like {"a": {"b": 1}} or {a: 1}, in \\boxed{}: {id}', 'Like {"a": {"b": 1}} or {a: 1}, in \\boxed{}: 7'),
        ('Like {{"a": {id}}}, not {{q}}', 'Like {"a": 7}, not {q}'),
        ('Like {"a": {id}}, not {{q}}', 'Like {"a": 7}, not {q}'),
        ("{id}{empty}", "7"),
    ],
)
def test_a_template_takes_columns_as_text_and_leaves_other_braces(template, prompt):
    columns = {"q": "{other_column} \\1 {{", "other_column": [1, "é"], "empty": ""}
    row = read({"id": 7, **columns}, template=template)
    assert (row.id, row.prompts, row.extra, row.error) == (7, [prompt], columns, None)


@pytest.mark.parametrize(("value", "cause"), [(None, "no value for {q}"), ("", "The prompt is empty")])
def test_a_row_without_the_templates_values_is_an_error_row(value, cause):
    assert cause in read({"q": value}, template="Question: {q}").error


@pytest.mark.parametrize("name", ["q.__class__", "q[0]", "q!r", "q:>9", "qq"])
@pytest.mark.parametrize(("source", "content"), [("in.jsonl", '{"q": "a"}'), ("in.csv", "q\na\n")])
def test_a_template_has_no_attribute_index_or_format(batch, caplog, name, source, content):
    assert batch(content, "--template", f"{{q}} {{{name}}}", source=source) == (2, [])
    assert f"has no column {name};" in caplog.text


@pytest.mark.parametrize("flags", [{"template": "{{q}}"}, {"template": "{q}", "prompt_field": "q"}])
def test_a_template_that_cannot_be_meant_is_refused(flags):
    with pytest.raises(InvalidOption, match="--template"):
        read({"q": "a"}, **flags)


def test_a_data_set_runs_with_a_template_and_a_system_message_into_parquet(run, pool, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"question": "a", "answer": "b"}\n{"answer": "c"}\n')
    assert run("in.jsonl", "out.parquet", "--template", "Q: {question}", "--system", "s", "--temperature", "0") == 3
    text = pool.submit([SYSTEM, {"role": "user", "content": "Q: a"}], greedy(4)).result().choices[0].text
    table = pq.read_table(tmp_path / "out.parquet")
    assert table["text"].to_pylist() == [text, None] and table["extra"][0].as_py() == {"question": "a", "answer": "b"}


def test_a_rows_own_system_message_beats_the_flag_and_token_ids_take_none():
    assert read({"messages": [USER]}, system="s").prompts == [[SYSTEM, USER]]
    assert read({"messages": [SYSTEM, USER]}, system="other").prompts == [[SYSTEM, USER]]
    assert "--system" in read({"token_ids": [1]}, system="s").error


@pytest.mark.parametrize(
    "columns",
    [
        {"messages": [USER, ANSWER | {"weight": 1}]},
        {"messages": json.dumps([USER, ANSWER])},
        {"prompt": [USER, ANSWER]},
        {"conversations": [{"from": "human", "value": "u"}, {"from": "gpt", "value": "a", "weight": None}]},
    ],
)
def test_a_chat_that_ends_with_an_answer_is_refused_until_a_flag_says_what_to_do(columns):
    with pytest.raises(InvalidOption, match=r"Line 1 of in .* --last-answer drop"):
        read(columns)
    prompts = [read(columns, last_answer=choice).prompts[0] for choice in ("drop", "keep", "continue")]
    assert prompts == [[USER], [USER, ANSWER], Chat([USER, ANSWER], continue_last=True)]


def test_an_answer_that_is_continued_ends_the_prompt(batch):
    _, (row,) = batch(json.dumps({"messages": [USER, ANSWER]}), "--last-answer", "continue")
    assert row["usage"]["prompt_tokens"] == len("<user>u<assistant>a")


def test_a_system_column_is_the_system_message_of_a_chat_that_has_none():
    columns = {"conversations": [{"from": "human", "value": "u"}], "system": "s", "tools": "[]"}
    assert read(columns).prompts == read(columns, system="other").prompts == [[SYSTEM, USER]]
    assert read(columns, row_settings=False).prompts == read(columns | {"system": ""}).prompts == [[USER]]
    for prompt in ([SYSTEM, USER], "text"):
        row = read({"prompt": prompt, "system": "other"})
        assert (row.prompts, row.extra) == ([prompt], {"system": "other"})


FUNCTION = {"name": "f", "parameters": {"type": "object", "properties": {"a": {"default": None}}}}
TOOL = {"type": "function", "function": FUNCTION}


@pytest.mark.parametrize(
    "tools",
    [
        [TOOL],
        json.dumps([TOOL]),
        Cell(repr([TOOL])),
        [json.dumps(FUNCTION)],
        [
            FUNCTION
            | {"description": None, "parameters": {"type": "object", "properties": {"a": {"default": None}, "b": None}}}
        ],
    ],
)
def test_tools_beside_a_chat_are_its_tools_unless_they_are_data(tools):
    others = {"tool_choice": Cell("f"), "Parallel Tool Calls": Cell("FALSE"), "template_args": '{"a": 1}'}
    columns = {"messages": [USER], "tools": tools, **others}
    assert (read(columns).prompts, read(columns).extra) == ([Chat([USER], [TOOL], "f", False, {"a": 1})], {})
    assert read(columns, row_settings=False).prompts == [[USER]]


def test_tools_beside_text_count_only_once_it_is_surely_a_chat():
    assert read({"prompt": "u", "tools": [TOOL]}).extra == {"tools": [TOOL]}
    assert read({"prompt": "u", "tools": [TOOL]}, chat=True).prompts == [Chat([USER], [TOOL])]
    columns = {"q": "u", "tools": [TOOL]}
    with pytest.raises(InvalidOption, match="column tools, which may be a setting or your data"):
        read(columns, prompt_field="q", chat=True)
    assert read(columns, prompt_field="q", chat=True, row_settings=True).prompts == [Chat([USER], [TOOL])]
    assert isinstance(read(columns, template="{tools} {q}", chat=True).prompts[0], list)


def test_sharegpts_calls_and_observations_become_openais():
    function = {"name": "f", "arguments": {"a": 1}}
    turns = [("human", "u"), ("function_call", json.dumps(function)), ("observation", "r")]
    (messages,) = read({"conversations": [{"from": who, "value": value} for who, value in turns]}).prompts
    calling = {"role": "assistant", "tool_calls": [{"type": "function", "function": function}]}
    assert messages == [USER, calling, {"role": "tool", "content": "r"}]
    assert "must be JSON with a name" in read({"conversations": [{"from": "function_call", "value": "f()"}]}).error


def test_a_count_of_reasoning_tokens_is_data():
    assert read({"prompt": "a", "reasoning_tokens": 3}).error is None


def test_sharegpts_column_is_an_extra_beside_a_prompt():
    row = read({"prompt": "a", "conversations": 3})
    assert (row.prompts, row.extra) == (["a"], {"conversations": 3})


@pytest.mark.parametrize(
    ("setting", "flags"),
    [
        ({"temperature": 38.5}, {}),
        ({"n": 3}, {"prompt_field": "prompt"}),
        ({"stop": "Leeds"}, {"template": "{prompt}"}),
    ],
)
def test_a_column_that_may_be_a_setting_or_data_is_refused_until_a_flag_says_which(setting, flags):
    columns = {"prompt": "a", **setting}
    with pytest.raises(InvalidOption, match=r"--row-settings .* --no-row-settings"):
        read(columns, **flags)
    assert read(columns, **flags, row_settings=True).sampling == Sampling(**setting)
    row = read(columns | {"max_new_tokens": 1}, **flags, row_settings=False)
    assert (row.sampling, row.error) == (Sampling(), None) and row.extra.items() >= setting.items()


def test_openai_lines_are_refused_with_a_flag_that_they_would_ignore():
    line = {"custom_id": "a", "url": "/chat/completions", "body": {"messages": [USER]}}
    assert read(line).call.is_chat
    with pytest.raises(InvalidOption, match="--system"):
        read(line, system="s")
