"""A batch job resumes with the model that it began with, and with no other."""

import hashlib
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from huggingface_hub import constants

from shardstep import ShardstepError
from shardstep.cluster.api.options import Options
from shardstep.cluster.batch.job_model import JobModel
from shardstep.cluster.batch.migration import refuse_newer_files
from shardstep.cluster.models import digests
from shardstep.cluster.models.files import ModelFiles
from shardstep.cluster.models.identity import identify
from support import models
from support.hub import NAME
from support.models import edit_json, rewrite_middle


def record(model, **options):
    return json.loads(json.dumps(JobModel(Options(model=str(model), **options)).record(None)))


def changes(model, stored, **options):
    return "; ".join(JobModel(Options(model=str(model), **options)).changes_since(stored))


@pytest.fixture
def large(tmp_path):
    """Its weights have a middle that is more than a MiB from either end."""
    return Path(models.save(models.make_model("llama", intermediate_size=2000), tmp_path / "large"))


@pytest.fixture
def weights_read(monkeypatch, tmp_path):
    read, hash_file = [], digests._hash

    def counting(path, kind):
        read.extend([path.name] if path.suffix == ".safetensors" else [])
        return hash_file(path, kind)

    monkeypatch.setattr(digests, "_hash", counting)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return read


def test_a_rewrite_in_the_middle_that_keeps_size_and_mtime_is_named(large):
    stored = record(large)
    rewrite_middle(large / "model.safetensors")
    assert changes(large, stored) == "the model has changed (model.safetensors has changed)"


@pytest.mark.parametrize(
    "name",
    [
        *("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
        *("special_tokens_map.json", "additional_chat_templates/default.jinja"),
    ],
)
def test_every_small_file_that_is_loaded_counts(folder, name):
    stored, path = record(folder), folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(path.read_bytes() + b" " if path.exists() else b"{}")
    assert name in changes(folder, stored)


def test_a_file_that_is_removed_counts(folder):
    stored = record(folder)
    (folder / "generation_config.json").unlink()
    assert "generation_config.json is gone" in changes(folder, stored)


def test_files_that_are_not_loaded_do_not_count(folder):
    stored = record(folder, trust_remote_code=True)
    unloaded = ("README.md", "preprocessor_config.json", "consolidated.safetensors", "train.py", "draft.jinja")
    for name in (
        *unloaded,
        "eval_tokens.json",
        "model.safetensors.index.json",
        "optimizer.pt",
        "reward.model",
        "vocab.txt",
    ):
        (folder / name).write_text("{}")
    assert changes(folder, stored, trust_remote_code=True) == ""


@pytest.mark.parametrize("has_code", [False, True])
def test_a_raw_vocabulary_counts_where_it_may_be_what_is_loaded(folder, has_code):
    if has_code:
        edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Tokenizer", None]})
        (folder / "own.py").write_text("")
    else:
        (folder / "tokenizer.json").unlink()
    stored = record(folder, trust_remote_code=True)
    (folder / "tokenizer.model").write_text("x")
    assert "tokenizer.model is new" in changes(folder, stored, trust_remote_code=True)


def test_the_models_own_code_counts_with_what_it_imports(folder):
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "modeling.Model"})
    (folder / "modeling.py").write_text("from .layers import SCALE\n")
    (folder / "layers.py").write_text("SCALE = 1\n")
    trusted, untrusted = record(folder, trust_remote_code=True), record(folder)
    (folder / "layers.py").write_text("SCALE = 2\n")
    assert "layers.py has changed" in changes(folder, trusted, trust_remote_code=True)
    assert changes(folder, untrusted) == ""


def test_the_same_bytes_under_new_stamps_are_the_same_model(large, tmp_path):
    stored = record(large)
    assert changes(shutil.copytree(large, tmp_path / "copy"), stored) == ""
    os.utime(large / "model.safetensors")
    os.chmod(large / "model.safetensors", 0o400)
    assert changes(large, stored) == ""


@pytest.mark.parametrize("damaged", [b"", b"\n", b"xxh3:12\n", b"\xff\xfe\n"])
def test_a_damaged_digest_is_worked_out_again(large, weights_read, tmp_path, damaged):
    stored = record(large)
    (entry,) = tmp_path.glob("cache/shardstep/digests/*")
    entry.write_bytes(damaged)
    assert record(large) == stored and len(weights_read) == 2


def test_unchanged_weights_are_read_only_once(large, weights_read, tmp_path):
    stored = record(large)
    assert record(large) == stored
    shutil.rmtree(tmp_path / "cache")
    assert changes(large, stored) == ""
    assert weights_read == ["model.safetensors"]


def test_a_cache_that_cannot_be_written_costs_only_time(large, weights_read, tmp_path):
    (tmp_path / "cache").write_text("not a folder")
    assert record(large) == record(large) and len(weights_read) == 2


def test_a_file_that_is_written_while_its_digest_is_taken_is_named(large, monkeypatch):
    monkeypatch.setattr(digests, "_hash", lambda path, _: rewrite_middle(path) if path.suffix == ".safetensors" else "")
    with pytest.raises(ShardstepError, match=r"model\.safetensors changed while it was being read"):
        record(large)


def test_a_job_does_not_resume_if_its_pool_loaded_other_bytes_than_were_compared(folder):
    job = JobModel(Options(model=str(folder)))
    assert job.changes_since(record(folder)) == []
    rewrite_middle(folder / "model.safetensors")
    with pytest.raises(ShardstepError, match=r"changed while it was loading \(model\.safetensors"):
        job.record(identify(ModelFiles(str(folder), None, False)))


@pytest.mark.parametrize("stored", [None, {}, {"commit": None, "files": {"config.json": 1}}])
def test_a_damaged_record_is_refused(folder, stored):
    with pytest.raises(ShardstepError, match="damaged"):
        changes(folder, stored)


def test_a_folders_hash_in_format_1_is_still_understood(folder):
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):  # All its files matched, and each is both its own first and last MiB.
        digest.update(f"{path.name} {path.stat().st_size}".encode() + path.read_bytes() * 2)
    assert changes(folder, digest.hexdigest()) == ""
    rewrite_middle(folder / "model.safetensors")
    assert "the model has changed" in changes(folder, digest.hexdigest())


def test_format_1_refuses_a_large_file_that_is_newer_than_its_job_and_its_advice_works(large):
    folder, created = large.rename(large.with_name("a model's copy")), 1_700_000_000
    files = ModelFiles(str(folder), None, False)
    refuse_newer_files(record(folder), files, created)  # Today's record has whole digests, so it needs no mtime.
    with pytest.raises(ShardstepError, match=r"model\.safetensors was written after this job began") as refusal:
        refuse_newer_files("0" * 64, files, created)
    command = re.search("`(touch .*)`", str(refusal.value))[1]
    assert "config.json" not in command
    subprocess.run(command, shell=True, check=True)
    refuse_newer_files("0" * 64, files, created)


@pytest.mark.parametrize("is_format_1", [False, True])
@pytest.mark.parametrize("is_fetched", [False, True])
def test_only_a_commit_that_changes_a_loaded_file_stops_a_job(hub, sharded, weights_read, is_format_1, is_fetched):
    first = hub.commit(sharded)
    if is_fetched:
        ModelFiles(NAME, None, False).fetch_weights()
    stored, shard = first if is_format_1 else record(NAME), "model-00002-of-00003.safetensors"
    hub.downloads.clear()
    hub.commit(**{"README.md": b"Now with a licence."})
    assert changes(NAME, stored) == ""
    hub.commit(**{shard: b"other weights"})
    assert changes(NAME, stored) == (
        f"the model has changed since its commit {first} ({shard} has changed), so resume with --revision {first}"
    )
    assert changes(NAME, stored, revision=first) == ""
    assert not weights_read and not [name for name, _ in hub.downloads if name.endswith(".safetensors")]


def test_a_job_on_a_hub_model_resumes_offline(hub, folder, monkeypatch):
    hub.commit(folder)
    stored = record(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert changes(NAME, stored) == ""


def test_a_blob_in_the_hubs_cache_is_trusted_only_until_it_is_written_to(hub, folder):
    hub.commit(folder)
    (path,) = ModelFiles(NAME, None, False).fetch_weights()
    stored = record(NAME)
    os.utime(path)
    assert changes(NAME, stored) == ""
    rewrite_middle(path)
    assert changes(NAME, stored) == "the model has changed (model.safetensors has changed)"
