import gzip
import json
import sys
from contextlib import nullcontext

import pytest

from shardstep import Sampling
from shardstep.cluster.cli import main as cli
from support.pools import greedy

ROWS = [{"id": "a", "prompt": "héllo\u2028", "topic": {"x": 1}}, {"id": 2, "token_ids": [1, 2], "max_tokens": 2}]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture
def batch(pool, tmp_path, monkeypatch):
    """The command, on the shared pool. Returns its exit code and its rows."""
    monkeypatch.setattr(cli, "_open", lambda *_: nullcontext(pool))
    monkeypatch.chdir(tmp_path)

    def run(content, *flags, target="out.jsonl"):
        (tmp_path / "in.jsonl").write_bytes(content.encode() if isinstance(content, str) else content)
        code = cli.run(["batch", "in.jsonl", target, "--max-tokens", "4", "--temperature", "0", "--ignore-eos", *flags])
        written = (tmp_path / target).read_bytes().splitlines() if (tmp_path / target).exists() else []
        return code, [json.loads(line) for line in written]

    return run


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
    _, (named,) = batch(json.dumps({"question": "hi", **fields}), "--prompt-field", "question", "--chat", "--overwrite")
    assert templated["choices"][0]["token_ids"] == named["choices"][0]["token_ids"] == expected


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n\n  \n"),
        CLEAN.rstrip("\n"),
    ],
)
def test_the_way_a_file_was_saved_changes_nothing(batch, content):
    (code, rows), (_, clean) = batch(content), batch(CLEAN, "--overwrite")
    assert code == 0 and [(row["id"], row["choices"]) for row in rows] == [(row["id"], row["choices"]) for row in clean]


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


@pytest.mark.parametrize(
    ("content", "target", "cause"),
    [
        (json.dumps(ROWS, indent=1), "out.jsonl", "one JSON array"),
        (gzip.compress(CLEAN.encode(), mtime=0), "out.jsonl", "compressed"),
        (CLEAN, "missing/out.jsonl", "no folder missing"),
    ],
)
def test_a_job_that_cannot_work_is_refused_before_it_starts(batch, caplog, content, target, cause):
    assert batch(content, target=target) == (1, [])
    assert cause in caplog.text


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
