"""Jobs that were stored in format 1, with the model that they ran on. format_1/README.md describes them."""

import hashlib
import json
import logging
import os
import shutil
from contextlib import nullcontext
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from shardstep import Pool
from shardstep.cluster.cli import main as cli

FORMAT_1 = Path(__file__).with_name("format_1")
QUESTIONS = ["--prompt-field", "question", "questions.csv"]
SECOND_IS_A_CHAT = '\n{"prompt": "a"}\n{"messages": [{"role": "user", "content": "b"}], %s}\n'


@pytest.fixture(scope="module")
def own_pool(ray_runtime):
    with Pool(FORMAT_1 / "model", cache_tokens=1024) as started:
        yield started


@pytest.fixture
def run(own_pool, tmp_path, monkeypatch, caplog):
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(cli, "_open_pool", lambda _: nullcontext(own_pool._driver))
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "shardstep")
    return lambda *arguments: cli.run(["batch", "--model", "model", "--max-tokens", "2", "--ignore-eos", *arguments])


def snapshot():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.name != "lock"}


def read(name):
    if name.endswith(".parquet"):
        return pq.read_table(name).to_pylist()
    return [json.loads(line) for line in Path(name).read_bytes().splitlines()]


def keep_first_line(name):
    Path(name).write_bytes(Path(name).read_bytes().splitlines(keepends=True)[0])


@pytest.mark.parametrize("target", ["stopped.jsonl", "stopped.parquet"])
def test_a_half_done_job_resumes_with_the_command_that_began_it(run, caplog, target):
    """Its max_tokens column beside --prompt-field would have a new job refused as ambiguous."""
    seed = json.loads(Path(f"{target}.resume/job.json").read_text())["seed"]
    journal = next(Path(f"{target}.resume").glob("rows-*")).read_bytes().splitlines()
    stored = [json.loads(line.partition(b" ")[2]) for line in journal] + (read(target) if Path(target).exists() else [])
    assert run(*QUESTIONS, target) == 0
    assert "(5 reused, 3 computed, 0 failed)" in caplog.text and "Finish reasons: 8 length." in caplog.text
    assert run(*QUESTIONS, "undisturbed.jsonl", "--seed", str(seed), "--row-settings") == 0
    expected = {row["id"]: row for row in [*read("undisturbed.jsonl"), *stored]}  # Another CPU wrote the stored ones.
    found, wanted = (
        [(row["id"], row["seed"], {"reasoning": "", "tool_calls": []} | row["choices"][0]) for row in rows]
        for rows in (read(target), expected.values())
    )
    assert found == wanted and len({(*row["choices"][0], *row["usage"]) for row in read(target)}) == 1
    manifest = json.loads(Path(f"{target}.resume/job.json").read_text())
    assert manifest["format"] == 2 and "model.safetensors" in manifest["model"]["files"]
    assert run(*QUESTIONS, target) == 0 and "(8 reused, 0 computed" in caplog.text


@pytest.mark.parametrize(
    "arguments",
    [
        [*QUESTIONS, "finished.parquet"],
        ["missing_stop.csv", "missing_stop.out.jsonl"],
        ["cut_at_comma.csv", "cut_at_comma.out.jsonl"],
        ["parts", "parts.out.jsonl"],
    ],
    ids=lambda arguments: arguments[-1],
)
def test_a_finished_job_that_is_run_again_changes_nothing(run, caplog, arguments):
    before = snapshot()
    assert run(*arguments) == 0
    assert snapshot() == before and " reused, 0 computed, 0 failed). Finish reasons: " in caplog.text


@pytest.mark.parametrize(
    ("source", "flags", "cause"),
    [
        ("missing_stop.csv", [], "differently: stop on line 2 of missing_stop.csv is no longer plain text"),
        ("cut_at_comma.csv", [], "differently: line 2 of cut_at_comma.csv now fails: The row has 4 cells"),
        ("parts", [], "differently: line 2 of parts/lang=en/0.csv now has another id or other columns"),
        ("tabs.txt", [], "looks like TSV"),
        ("tabs.txt", ["--format", "tsv"], "format was unset and is 'tsv'"),
        ("answered.jsonl", ["--last-answer", "drop"], "last_answer was 'keep' and is 'drop'"),
    ],
)
def test_a_job_whose_input_is_now_read_differently_is_refused_with_the_cause(run, caplog, source, flags, cause):
    keep_first_line(target := f"{Path(source).stem}.out.jsonl")
    before = snapshot()
    assert run(source, target, *flags) == 1
    assert cause in caplog.text and snapshot() == before


@pytest.mark.parametrize(
    ("source", "flags", "code"), [("answered.jsonl", [], 0), ("tabs.txt", ["--format", "txt"], 0), ("nan.jsonl", [], 3)]
)
def test_a_job_goes_on_where_its_stored_rows_still_hold(run, source, flags, code):
    whole = read(target := f"{Path(source).stem}.out.jsonl")
    keep_first_line(target)
    assert run(source, target, *flags) == code
    first, second = read(target)
    assert first == whole[0] and (second["line"], second["error"]) == (2, None)
    assert code or second["usage"]["prompt_tokens"] == whole[1]["usage"]["prompt_tokens"]


def stopped_after_one_row(source, content, line):
    """The stored job of missing_stop.csv, made over into one of this input, whose first row is on that line."""
    Path(source).write_text(content)
    manifest = Path("missing_stop.out.jsonl.resume/job.json")
    digest = hashlib.sha256(hashlib.sha256(content.encode()).digest()).hexdigest()
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"input": digest}))
    first = read(target := "missing_stop.out.jsonl")[0] | {"id": None, "line": line, "extra": {}}
    Path(target).write_text(json.dumps(first) + "\n")
    return source, target


@pytest.mark.parametrize(
    ("source", "content", "line", "flags"),
    [
        ("in.tsv", 'id\tprompt\n\ta\n\t"a \\"b\\" c"\n', 2, []),
        ("in.json", '[{"prompt": "a"}, {"prompt": "b"},]', 1, []),
        ("in.csv", "Title\nprompt\na\nb\n", 3, ["--prompt-field", "prompt"]),
    ],
)
def test_an_untidy_file_resumes_and_the_log_says_that_answers_can_differ(run, caplog, source, content, line, flags):
    assert run(*stopped_after_one_row(source, content, line), *flags) == 0
    assert "(1 reused, 1 computed" in caplog.text and "Answers that change" in caplog.text


@pytest.mark.parametrize(
    ("source", "content", "cause"),
    [
        ("in.csv", "id,prompt\n,a\n,b,\n", "line 3 of in.csv now fails: The row has 3 cells"),
        (
            "in.jsonl",
            SECOND_IS_A_CHAT % '"system": "s"',
            "system on line 3 of in.jsonl is now the chat's system message",
        ),
    ],
    ids=["comma", "system"],
)
def test_a_job_is_refused_if_an_unfinished_row_is_now_read_differently(run, caplog, source, content, cause):
    arguments = stopped_after_one_row(source, content, 2)
    before = snapshot()
    assert run(*arguments) == 1 and cause in caplog.text and snapshot() == before


def test_columns_that_have_become_settings_stay_data_and_the_lines_keep_their_fields(run):
    arguments = stopped_after_one_row("in.jsonl", SECOND_IS_A_CHAT % '"tools": [{}], "cache_salt": 1', 2)
    for _ in ("from format 1", "from format 2"):
        keep_first_line(arguments[1])
        assert run(*arguments) == 0
        second = read(arguments[1])[1]
        assert second["extra"] == {"tools": [{}], "cache_salt": 1}
        assert second["choices"][0].keys() == read("stopped.jsonl")[0]["choices"][0].keys()


@pytest.mark.parametrize("place", [b"5", b"8"])
def test_a_stored_row_at_another_rows_place_is_never_written(run, caplog, place):
    (journal,) = Path("stopped.parquet.resume").glob("rows-*")
    journal.write_bytes(place + journal.read_bytes()[1:])
    assert run(*QUESTIONS, "stopped.parquet") == 1
    assert "is not the result of that row" in caplog.text and not Path("stopped.parquet").exists()


def test_other_weights_are_refused(run, caplog):
    weights = Path("model/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    assert run(*QUESTIONS, "stopped.jsonl") == 1 and "the model has changed" in caplog.text


def test_weights_that_may_have_changed_in_the_middle_stop_only_an_unfinished_job(run, caplog, monkeypatch):
    """These weights are small, so the test shortens the ends that format 1 hashed, to give them a middle."""
    stored = json.loads(Path("stopped.jsonl.resume/job.json").read_text())
    monkeypatch.setattr("shardstep.cluster.batch.migration._hash_folder", lambda _: stored["settings"]["model"])
    monkeypatch.setattr("shardstep.cluster.batch.migration._HASHED_END_BYTES", 4096)
    os.utime("model/model.safetensors", (stored["created"] + 3600,) * 2)
    before = snapshot()
    assert run(*QUESTIONS, "stopped.jsonl") == 1 and "model.safetensors was written after" in caplog.text
    assert run(*QUESTIONS, "finished.parquet") == 0 and snapshot() == before
