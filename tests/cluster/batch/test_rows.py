import json
import re
import sys
from pathlib import Path

import pytest
from openai.types.chat import ChatCompletion

from shardstep import Sampling
from shardstep.cluster.batch import progress
from shardstep.cluster.batch.order import order_for_prefix_hits
from shardstep.cluster.batch.rows import Row
from support.pools import greedy

ROWS = [{"id": "a", "prompt": "héllo\u2028", "topic": {"x": 1}}, {"id": 2, "token_ids": [1, 2], "max_tokens": 2}]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def test_each_row_gets_its_result_in_order(batch, pool):
    code, rows = batch(CLEAN)
    assert code == 0
    assert list(rows[0]) == [
        "id",
        "source",
        "line",
        "choices",
        "usage",
        "prompt_logprobs",
        "prompt_top_logprobs",
        "seed",
        "error",
        "extra",
    ]
    assert [(r["id"], r["source"], r["line"], r["extra"]) for r in rows] == [
        ("a", "in.jsonl", 1, {"topic": {"x": 1}}),
        (2, "in.jsonl", 2, {}),
    ]
    expected = pool.generate([ROWS[0]["prompt"], [1, 2]], [greedy(4), greedy(2)])
    assert [row["choices"] for row in rows] == [[vars(result.choices[0])] for result in expected]


def test_a_row_can_chat_and_sample_with_a_seed(batch, pool):
    messages, fields = [{"role": "user", "content": "hi"}], {"temperature": 1, "top_k": 9, "top_p": 0.9, "seed": 5}
    expected = pool.submit(messages, Sampling(max_tokens=4, ignore_eos=True, **fields)).result().choices[0].token_ids
    _, (templated,) = batch(json.dumps({"messages": messages, **fields}))
    _, (named,) = batch(
        json.dumps({"question": "hi", **fields}),
        "--prompt-field",
        "question",
        "--chat",
        "--overwrite",
        "--row-settings",
    )
    assert templated["choices"][0]["token_ids"] == named["choices"][0]["token_ids"] == expected


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (json.dumps({"prompt": "x" * 300}), "300 tokens; the context holds 256"),
        ('{"prompt": "a"', "not valid JSON"),
        ("null", "must be a JSON object"),
        (b'{"prompt": "\xff"}', "not valid UTF-8"),
        ("[" * sys.getrecursionlimit() * 10, "nested too deeply"),
        ('{"id": "a", "prompt": "b"}', "id 'a' of line 3 is also that of line 1"),
        ('{"question": "a"}', "--prompt-field"),
        ('{"prompt": "a", "token_ids": [1]}', "both prompt and token_ids"),
        ('{"messages": "a"}', "messages must be a list"),
        ('{"prompt": "a", "temprature": 1}', "looks like the sampling field temperature"),
        ('{"prompt": "a", "maxTokens": 1}', "looks like the sampling field max_tokens"),
        ('{"prompt": "a", "x": ' + "[" * 70 + "]" * 70 + "}", "the limit is 64 levels"),
        ('{"prompt": "' + "x" * (17 << 20) + '"}', "more than 16,777,216 characters"),
        ('{"prompt": "a", "max_new_tokens": 1}', "max_new_tokens is not a sampling field"),
        ('{"prompt": "a", "top_p": 3, "note": "\\ud800"}', "top_p"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_row_is_an_error_row_and_the_rest_are_served(batch, line, cause):
    code, rows = batch(CLEAN.encode() + (line.encode() if isinstance(line, str) else line) + b'\n{"prompt": "z"}\n')
    assert code == 3
    assert [(row["line"], row["error"] is None) for row in rows] == [(1, True), (2, True), (3, False), (4, True)]
    assert cause in rows[2]["error"]["message"]


def test_four_bad_rows_among_twenty_give_sixteen_results_and_exit_code_3(batch):
    lines = [b'{"prompt": "a"}'] * 20
    lines[2], lines[5], lines[11], lines[19] = b'{"prompt": "%b"}' % (b"x" * 999), b"{", b"null", b'{"prompt": "\xff"}'
    code, rows = batch(b"\n".join(lines))
    assert (code, len(rows)) == (3, 20) and [row["line"] for row in rows if row["error"]] == [3, 6, 12, 20]


@pytest.mark.parametrize(
    ("target", "code", "cause"),
    [("missing/out.jsonl", 1, "no folder missing"), ("out.csv", 2, "JSON Lines, or"), ("nope://out", 2, "nope")],
)
def test_an_output_that_cannot_work_is_refused_before_the_job_starts(batch, caplog, target, code, cause):
    assert batch(CLEAN, target=target) == (code, [])
    assert cause in caplog.text


def test_openai_lines_get_openai_lines(batch, pool):
    messages = [{"role": "user", "content": "hi"}]
    calls = [
        ("/v1/chat/completions", {"model": "any", "messages": messages, "max_completion_tokens": 3}),
        ("/v1/completions", {"prompt": ["a", "b"], "echo": True, "logprobs": 0}),
        ("/v1/chat/completions", {"messages": messages, "tools": [{}]}),
        ("/v1/embeddings", {}),
    ]
    lines = [{"custom_id": f"c{i}", "method": "POST", "url": url, "body": body} for i, (url, body) in enumerate(calls)]
    code, (chat, two, tools, other, broken) = batch("\n".join([*map(json.dumps, lines), "{"]))
    assert (code, list(chat), chat["custom_id"]) == (3, ["id", "custom_id", "response", "error"], "c0")
    body = ChatCompletion.model_validate(chat["response"]["body"])
    assert body.choices[0].message.content == pool.submit(messages, greedy(3)).result().choices[0].text
    assert [(each["index"], each["logprobs"]["tokens"][0]) for each in two["response"]["body"]["choices"]] == [
        (0, "a"),
        (1, "b"),
    ]
    assert tools["response"] is None and "Line 3 of in.jsonl: A tool must be" in tools["error"]["message"]
    assert "/v1/embeddings" in other["error"]["message"] and broken["error"]["line"] == 5


def test_rows_with_a_common_prefix_run_side_by_side_and_the_rest_keep_their_order():
    prompts = ["z", "A" * 70 + "1", "y", "B" * 70 + "1", "A" * 70 + "2", "x", "B" * 70 + "2"]
    rows = [(place, Row("in", place, prompts=[prompt])) for place, prompt in enumerate(prompts)]
    assert [place for place, _ in order_for_prefix_hits(rows)] == [0, 1, 4, 2, 3, 6, 5]


def test_a_log_gets_lines_of_progress_and_a_summary(batch, caplog, monkeypatch):
    monkeypatch.setattr(progress, "_LINE_SECONDS", 0)
    batch(CLEAN)
    assert re.search(r"1 of 2 rows, [\d,.]+ rows/s, [\d,]+ tokens/s, \d\d:\d\d left", caplog.text)
    assert "Wrote 2 rows to out.jsonl (0 reused, 2 computed, 0 failed): 6 tokens" in caplog.text
    assert "Finish reasons: 2 length." in caplog.text


@pytest.mark.parametrize(
    ("is_openai", "target"), [(False, "out.jsonl"), (True, "out.jsonl"), (False, "out.parquet")], ids=str
)
def test_cut_structured_output_is_an_error_row_and_reasons_are_counted_also_when_reused(run, caplog, is_openai, target):
    schema = {"const": "abcdef"}
    bodies = [
        {"json_schema": schema, "max_tokens": 20},
        {"json_schema": schema, "max_tokens": 8},
        {"regex": "abcd", "max_tokens": 4},
        {"json_schema": schema, "max_tokens": 3, "n": 2},
        {"json_schema": schema, "max_tokens": 20, "stop": "c"},
        {"json_schema": {"const": 123456}, "max_tokens": 3},
        {"regex": "abcdef", "max_tokens": 3},
    ]
    rows = [{"prompt": "a", "ignore_eos": False, **body} for body in bodies]
    rows = [{"url": "/v1/completions", "body": row} for row in rows] if is_openai else rows
    Path("in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for counts in ("0 reused, 7 computed", "7 reused, 0 computed"):
        caplog.clear()
        assert run("in.jsonl", target) == 3
        assert f"({counts}, 4 failed)" in caplog.text and "Finish reasons: 6 length, 2 stop." in caplog.text
    if target == "out.jsonl":
        errors = [json.loads(line)["error"] for line in Path(target).read_bytes().splitlines()]
        assert [error and error["code"] for error in errors] == [None] * 3 + ["incomplete"] * 4
        assert "limit of 3 tokens. Raise max_tokens" in errors[3]["message"] and "stop string" in errors[4]["message"]


def test_a_column_that_only_resembles_a_field_is_kept_with_a_warning(batch, caplog):
    extra = {"timestamp": "2020-01-01", "speed": 5}
    code, (row,) = batch(json.dumps({"prompt": "a", **extra}))
    assert (code, row["extra"]) == (0, extra)
    assert "If you meant seed" in caplog.text


def test_a_prompt_field_that_no_row_has_costs_no_earlier_output(batch):
    _, first = batch(CLEAN)
    assert batch(CLEAN, "--prompt-field", "promt", "--overwrite") == (2, first)


def test_the_output_is_strict_json_and_may_replace_an_empty_file(batch, tmp_path):
    (tmp_path / "out.jsonl").touch()
    code, (row,) = batch('{"prompt": "a", "score": NaN}')
    assert (code, row["extra"]) == (0, {"score": None})


def test_nothing_is_overwritten_unasked(batch, caplog):
    _, first = batch(CLEAN)
    assert batch('{"prompt": "other"}') == (1, first)
    assert "--overwrite" in caplog.text
    assert batch(CLEAN, "--overwrite", target="in.jsonl") == (2, ROWS)
