"""Jobs that are killed, run out of disk or meet each other. S3 is a MinIO server on loopback."""

import json
import os
import re
import shutil
import subprocess
import sys
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import fsspec
import pyarrow.parquet as pq
import pytest

from shardstep.cluster.batch import lock, outputs
from support.pools import free_port, plain_environment, program, wait_until

NUM_ROWS = 60
PROCESS = Path(__file__).parents[2] / "support" / "batch_process.py"


def make_rows(slow_place=None, seconds=0.01):
    rows = [
        {"id": place, "prompt": "same", "processor_args": {"slow": {"seconds": seconds}}} for place in range(NUM_ROWS)
    ]
    if slow_place is not None:
        rows[slow_place]["max_tokens"] = 250
    return "".join(json.dumps(row) + "\n" for row in rows)


def results(path):
    with fsspec.open(path, use_listings_cache=False) as file:
        rows = (
            pq.read_table(file).to_pylist() if path.endswith(".parquet") else map(json.loads, file.read().splitlines())
        )
    return [(row["id"], row["seed"], row["choices"]) for row in rows]


def count_reused(log):
    return int(re.findall(r"(\d+) reused", log)[-1])


@pytest.fixture
def spawn(server, tiny, tmp_path):
    @contextmanager
    def start(*arguments, prefix=()):
        flags = ["--model", tiny("llama"), "--max-tokens", "4", "--ignore-eos", "--max-batch-requests", "2"]
        command = [*prefix, sys.executable, "-P", PROCESS, server, "batch", *flags, *arguments]
        with subprocess.Popen(
            command, cwd=tmp_path, env=plain_environment(), stderr=subprocess.PIPE, text=True
        ) as process:
            try:
                yield process
            finally:
                process.kill()

    return start


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    minio = program("minio")
    folder, address = tmp_path_factory.mktemp("minio"), f"127.0.0.1:{free_port()}"
    keys = {"MINIO_ROOT_USER": "tester", "MINIO_ROOT_PASSWORD": "tester-secret", "HOME": str(folder)}
    quiet = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off", "PATH": os.environ["PATH"]}

    def is_up():
        with suppress(OSError):
            return urllib.request.urlopen(f"http://{address}/minio/health/cluster").status == 200

    command = [minio, "server", "--quiet", "--address", address, folder / "data"]
    with subprocess.Popen(command, env=keys | quiet) as process, pytest.MonkeyPatch.context() as patch:
        try:
            patch.setenv("AWS_ENDPOINT_URL", f"http://{address}")
            patch.setenv("AWS_ACCESS_KEY_ID", "tester")
            patch.setenv("AWS_SECRET_ACCESS_KEY", "tester-secret")
            patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
            wait_until(is_up)
            store = fsspec.filesystem("s3", use_listings_cache=False)
            store.mkdir("jobs")
            yield store
        finally:
            process.kill()


def stored_rows(target):
    fs, path = fsspec.core.url_to_fs(target, use_listings_cache=False)
    return sum(fs.cat_file(each).count(b"\n") for each in fs.glob(f"{path}.resume/rows-*"))


@pytest.mark.parametrize(
    "target",
    [
        "out.jsonl",
        "s3://jobs/out.parquet",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("out.parquet", "s3://jobs/out.jsonl")),
    ],
)
def test_a_killed_job_finishes_with_the_results_of_an_undisturbed_one(run, spawn, request, tmp_path, caplog, target):
    """A slow row holds up the output, so the rows behind it are in the journal."""
    source, content = "in.jsonl", make_rows(slow_place=3, seconds=0.004)
    (tmp_path / source).write_text(content)
    if target.startswith("s3"):
        request.getfixturevalue("s3").pipe_file(source := "s3://jobs/in/part-0.jsonl", content.encode())
        source = "s3://jobs/in/*.jsonl"
    with spawn(source, target):
        wait_until(lambda: stored_rows(target) >= 5)
        assert run(source, target) == 1 and "Another job is writing" in caplog.text
    num_stored = stored_rows(target)
    assert run(source, target) == 0
    assert num_stored <= count_reused(caplog.text) < NUM_ROWS and stored_rows(target) == 0
    with fsspec.open(f"{target}.resume/job.json") as file:
        assert run("in.jsonl", "undisturbed.jsonl", "--seed", str(json.load(file)["seed"])) == 0
    assert results(target) == results("undisturbed.jsonl") and len({row[1] for row in results(target)}) == NUM_ROWS
    assert run(source, target) == 0 and count_reused(caplog.text) == NUM_ROWS
    assert run(source, target, "--top-k", "3") == 1 and results(target) == results("undisturbed.jsonl")


def test_a_full_disk_is_named_and_loses_nothing_that_was_written(run, spawn, tmp_path, caplog):
    (tmp_path / "in.jsonl").write_text(make_rows(seconds=0))
    (tmp_path / "small").mkdir()
    script = 'mount -t tmpfs -o size=20k none small && { "$@"; code=$?; cp -r small/. .; exit $code; }'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "--"]
    if subprocess.run([*prefix, "true"], cwd=tmp_path, capture_output=True, check=False).returncode:
        pytest.skip("cannot mount a small disk")
    with spawn("in.jsonl", "small/out.jsonl", "--seed", "1", prefix=prefix) as process:
        assert process.wait() == 1 and "No space left on device. The finished rows are kept" in process.stderr.read()
    assert run("in.jsonl", "out.jsonl", "--seed", "1") == 0 and 0 < count_reused(caplog.text) < NUM_ROWS
    assert run("in.jsonl", "undisturbed.jsonl", "--seed", "1") == 0
    assert results("out.jsonl") == results("undisturbed.jsonl")


@pytest.fixture
def halfway(run, tmp_path):
    """A job with 30 rows written, and the next one torn. Returns its output as it was when whole."""
    (tmp_path / "in.jsonl").write_text(make_rows(seconds=0))
    assert run("in.jsonl", "out.jsonl") == 0
    whole = (tmp_path / "out.jsonl").read_bytes()
    (tmp_path / "out.jsonl").write_bytes(b"\n".join(whole.split(b"\n")[:31])[:-20])
    return whole


def test_a_torn_last_line_is_written_again(run, halfway, tmp_path, caplog):
    assert run("in.jsonl", "out.jsonl", "--tp", "3") == 0 and count_reused(caplog.text) == 30
    assert (tmp_path / "out.jsonl").read_bytes() == halfway


def edit(name, old, new):
    return lambda: Path(name).write_text(Path(name).read_text().replace(old, new, 1))


@pytest.mark.parametrize(
    ("change", "flags", "cause"),
    [
        (edit("in.jsonl", "same", "sane"), [], "the input has changed"),
        (None, ["--max-tokens", "5"], "max_tokens was 4 and is 5"),
        (None, ["--chat"], "chat was unset and is True"),
        (None, ["--template", "{prompt}", "--row-settings"], "template was unset"),
        (None, ["--system", "Be brief."], "system was unset"),
        (None, ["--no-row-settings"], "row_settings was unset and is False"),
        (None, ["--last-answer", "drop"], "last_answer was unset"),
        (None, ["--dtype", "bfloat16"], "dtype was unset"),
        (None, ["--model", "qwen2"], "the model has changed"),
        (edit("out.jsonl", '"line": 7', '"line": 8'), [], "its line 7 is not the result of that row"),
        (lambda: Path("out.jsonl").write_text('[{"id": 0}]\n'), [], "its line 1 is not the result"),
        (edit("out.jsonl.resume/job.json", '"format": 2', '"format": 3'), [], "has the format 3"),
        (edit("out.jsonl.resume/job.json", "{", ""), [], "is damaged"),
        (lambda: shutil.rmtree("out.jsonl.resume"), [], "no job to resume"),
    ],
)
def test_a_changed_job_is_refused_and_the_old_output_left_whole(run, halfway, tiny, caplog, change, flags, cause):
    if change:
        change()
    before, flags = Path("out.jsonl").read_bytes(), [tiny(flag) if flag == "qwen2" else flag for flag in flags]
    assert run("in.jsonl", "out.jsonl", *flags) == 1
    assert cause in caplog.text and Path("out.jsonl").read_bytes() == before
    assert run("in.jsonl", "out.jsonl", *flags, "--overwrite") == 0 and len(results("out.jsonl")) == NUM_ROWS


def test_the_same_bytes_that_give_other_rows_are_refused(run, caplog):
    Path("set/max_tokens=1").mkdir(parents=True)
    Path("set/max_tokens=1/0.jsonl").write_text('{"prompt": "a"}')
    assert run("set", "out.jsonl") == 0
    os.rename("set", "moved")
    assert run("moved", "out.jsonl") == 0
    os.rename("moved/max_tokens=1", "moved/max_tokens=2")
    assert run("moved", "out.jsonl") == 1 and "the same bytes but gives other rows" in caplog.text


def test_a_copy_of_the_model_resumes_until_a_tensor_in_it_changes(run, halfway, tiny, caplog):
    weights = Path(shutil.copytree(tiny("llama"), "copy")) / "model.safetensors"
    Path("copy/README.md").write_text("Not loaded.")
    assert run("in.jsonl", "out.jsonl", "--model", "copy") == 0 and Path("out.jsonl").read_bytes() == halfway
    content = bytearray(weights.read_bytes())
    content[len(content) // 2] ^= 1
    weights.write_bytes(content)
    assert run("in.jsonl", "out.jsonl", "--model", "copy") == 1 and "model.safetensors has changed" in caplog.text


def test_what_counts_is_the_model_that_the_pool_loaded(run, tiny, caplog):
    """The shared pool has another model than --model names, as if the files had been replaced while it started."""
    Path("in.jsonl").write_text('{"prompt": "a"}\n' * 2)
    assert run("in.jsonl", "out.jsonl", "--model", tiny("qwen2")) == 0
    assert run("in.jsonl", "out.jsonl", "--model", tiny("qwen2")) == 1 and "the model has changed" in caplog.text
    assert run("in.jsonl", "out.jsonl") == 0


def test_a_lease_from_another_host_holds_only_while_it_is_kept(run, s3, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(lock, "_BEAT_SECONDS", 0.1)
    monkeypatch.setattr(lock, "_STALE_SECONDS", 2)
    monkeypatch.setattr(lock.Process, "is_within_reach", False)
    (tmp_path / "in.jsonl").write_text('{"prompt": "a"}')
    folder = lock.Location.of("s3://jobs/leased.jsonl.resume")
    with lock.locked(folder, folder) as check:
        assert run("in.jsonl", "s3://jobs/leased.jsonl") == 1 and "Another job" in caplog.text
        s3.pipe_file(f"{folder.path}/lease-2", b'[["elsewhere", 1, "1"], 0]')  # It took over, and was then killed.
        with pytest.raises(lock.ShardstepError, match="Another job"):
            check()
    assert run("in.jsonl", "s3://jobs/leased.jsonl") == 0
    assert s3.find(folder.path) == [f"{folder.path}/job.json"]


@pytest.mark.parametrize("is_replaced", [False, True])
def test_an_output_that_goes_while_it_is_written_fails_the_job(run, tmp_path, monkeypatch, caplog, is_replaced):
    def open_and_lose(output, cleanup, open_file=outputs.AppendedOutput.open):
        open_file(output, cleanup)
        os.remove("out.jsonl")
        if is_replaced:
            Path("out.jsonl").touch()

    monkeypatch.setattr(outputs.AppendedOutput, "open", open_and_lose)
    (tmp_path / "in.jsonl").write_text('{"prompt": "a"}')
    assert run("in.jsonl", "out.jsonl") == 1 and "deleted or replaced" in caplog.text


def test_an_output_may_have_brackets_but_cannot_be_a_folder(run, s3, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"prompt": "a"}')
    assert run("in.jsonl", "s3://jobs/deep/o[1].jsonl") == 0
    assert s3.find("jobs/deep") == ["jobs/deep/o[1].jsonl", "jobs/deep/o[1].jsonl.resume/job.json"]
    assert {run("in.jsonl", target) for target in ("s3://jobs/deep", "s3://jobs/new/", "s3://jobs", "new/")} == {2}


def test_a_bucket_that_does_not_exist_is_named_and_not_made(run, s3, tmp_path, caplog):
    (tmp_path / "in.jsonl").write_text('{"prompt": "a"}')
    assert run("in.jsonl", "s3://misspelt/out.jsonl") == 1
    assert "Cannot write s3://misspelt/out.jsonl" in caplog.text and not s3.exists("misspelt")
