"""Models on the hub: what loads from the cache, and the cause of each failure."""

import json

import pytest
from huggingface_hub import constants, snapshot_download

from shardstep import ShardstepError
from shardstep.cluster.api.options import Options
from shardstep.cluster.models.files import ModelFiles
from shardstep.cluster.models.resolve import resolve_model
from shardstep.cluster.plan import make_plan
from support.hub import NAME

INDEX = "model.safetensors.index.json"


def fetch():
    return [path.rpartition("/")[2] for path in resolve_model(NAME, Options()).files.fetch_weights()]


@pytest.mark.parametrize("status", [None, 403, 429, 503])
def test_what_transformers_cached_loads_without_the_hub(hub, sharded, monkeypatch, status):
    hub.commit(sharded, **dict.fromkeys(("preprocessor_config.json", "original.model", "README.md"), b"{}"))
    snapshot_download(NAME, allow_patterns=[path.name for path in sharded.iterdir()])  # What transformers asks for.
    hub.status = status
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", status is None)
    assert len(fetch()) == 3


def test_a_cache_that_lacks_the_chat_template_is_not_taken_for_the_whole_model(hub, folder, monkeypatch):
    hub.commit(folder)
    (ModelFiles(NAME, None, False).folder / "chat_template.jinja").unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ShardstepError, match=r"chat_template\.jinja.*HF_HUB_OFFLINE"):
        fetch()


@pytest.mark.parametrize(
    ("status", "cause"),
    [(403, "answered 403.*forbidden"), (429, "answered 429.*rate limit"), (503, "answered 503.*unavailable")],
)
def test_the_hubs_answer_is_named(hub, status, cause):
    hub.status = status
    with pytest.raises(ShardstepError, match=cause):
        fetch()


def test_the_hubs_answer_is_named_when_only_the_weights_are_refused(hub, folder):
    hub.commit(folder)
    files, hub.status = ModelFiles(NAME, None, False), 403
    with pytest.raises(ShardstepError, match=r"Cannot fetch model\.safetensors.*answered 403"):
        files.fetch_weights()


def test_a_hub_that_does_not_answer_is_told_from_one_that_is_switched_off(hub, monkeypatch):
    def hang_up(_):
        raise ConnectionAbortedError

    monkeypatch.setattr(hub, "answer", hang_up)
    with pytest.raises(ShardstepError, match="cannot be reached"):
        fetch()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ShardstepError, match=r"not in the cache.*HF_HUB_OFFLINE"):
        fetch()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model.safetensors": None, "pytorch_model.bin": b"x"}, r"Only safetensors.*pytorch_model\.bin"),
        ({"model.safetensors": None, "model.gguf": b"x"}, r"Only safetensors.*model\.gguf"),
        ({"config.json": None, "adapter_config.json": b"{}", "adapter_model.safetensors": b"x"}, "PEFT adapter"),
        ({"model.safetensors": None, INDEX: b'{"weight_map": {"a": "gone.safetensors"}}'}, "no gone.safetensors"),
    ],
)
def test_a_start_and_a_plan_refuse_a_repository_without_a_checkpoint(hub, folder, changes, cause):
    hub.commit(folder, **changes)
    for attempt in (fetch, lambda: make_plan(Options(model=NAME), None)):
        with pytest.raises(ShardstepError, match=cause):
            attempt()


def test_a_stale_index_on_the_hub_is_passed_over(hub, folder):
    hub.commit(folder, **{INDEX: json.dumps({"weight_map": {"a": "model-00001-of-00002.safetensors"}}).encode()})
    assert fetch() == ["model.safetensors"]


def test_a_plan_fetches_no_weights(hub, sharded):
    hub.commit(sharded)
    assert make_plan(Options(model=NAME), 8 << 30).fits
    assert hub.downloads and not [name for name, _ in hub.downloads if name.endswith(".safetensors")]
