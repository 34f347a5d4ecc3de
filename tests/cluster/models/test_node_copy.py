"""Every rank of every group loads the bytes that the pool began with, from wherever its node has them."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from shardstep import Pool, Sampling, Unavailable
from shardstep.cluster.models import digests
from shardstep.cluster.models.files import ModelFiles
from shardstep.cluster.models.node_copy import HubModel, WantedFiles, find_copy, reading_from
from shardstep.cluster.models.pinned import PinnedModel
from shardstep.engine.errors import EngineError
from shardstep.engine.model.checkpoint import Checkpoint
from shardstep.worker.shard import Shard
from support.hub import NAME, serving_hub
from support.models import edit_json, rewrite_middle
from support.pools import wait_until
from support.ranks import make_config, make_placements

WEIGHTS = "model.safetensors"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving_hub(tmp_path / "hub", monkeypatch) as running:
        yield running


@pytest.fixture
def folder(tiny, tmp_path):
    return Path(shutil.copytree(tiny("llama"), tmp_path / "model"))


def pin(model, ranks_read_config=False):
    return PinnedModel(ModelFiles(str(model), None, False), ranks_read_config)


def start_group(pinned, *folders):
    """Each folder stands for what one node has at the model's path."""
    copies = [find_copy(replace(pinned.wanted, folder=str(folder))) for folder in folders]
    pinned.accept(copies, [f"node-{index}" for index in range(len(folders))])
    return copies


def test_the_ranks_of_a_node_fetch_the_drivers_commit_once(hub, folder):
    wanted = WantedFiles("/on/the/driver", (WEIGHTS,), HubModel(NAME, hub.commit(folder), "the-token"), {})
    hub.commit(**{WEIGHTS: b"newer"})
    with ThreadPoolExecutor(3) as ranks:
        copies = list(ranks.map(find_copy, [wanted] * 3))
    assert hub.downloads == [(WEIGHTS, "Bearer the-token")] and copies == copies[:1] * 3
    (path,) = reading_from(make_config(str(folder)), copies[0]).weight_paths
    assert path.startswith(copies[0].folder) and Path(path).read_bytes() == (folder / WEIGHTS).read_bytes()


def test_a_node_reads_the_draft_model_from_where_it_has_fetched_it(hub, folder):
    draft = find_copy(WantedFiles("/on/the/driver", (WEIGHTS,), HubModel(NAME, hub.commit(folder), None), {}))
    config = make_config(str(folder), draft_model=str(folder))
    own = replace(find_copy(pin(folder).wanted), draft=draft)
    assert reading_from(config, own).draft.weight_paths == (os.path.join(draft.folder, WEIGHTS),)
    assert draft.folder != str(folder)


def test_a_node_that_has_the_drivers_files_fetches_nothing(hub, folder):
    wanted = WantedFiles(str(folder), (WEIGHTS,), HubModel(NAME, hub.commit(folder), None), {})
    assert find_copy(wanted).folder == str(folder) and not hub.downloads


def test_a_folder_that_a_node_lacks_is_named():
    with pytest.raises(EngineError, match=r"/on/the/driver/model\.safetensors.*same path on every node"):
        find_copy(WantedFiles("/on/the/driver", (WEIGHTS,), None, {}))


def test_nodes_may_have_their_own_copies_if_the_bytes_are_the_same(folder, tmp_path):
    same, other = (shutil.copytree(folder, tmp_path / name) for name in ("same", "other"))
    rewrite_middle(other / WEIGHTS)
    start_group(pin(folder), same, folder)
    with pytest.raises(Unavailable, match=r"node-1 .* model\.safetensors has changed"):
        start_group(pin(folder), same, other)
    with pytest.raises(Unavailable, match="node-0"):  # They agree with each other, but not with the driver.
        start_group(pin(folder), other, other)


def test_a_save_under_other_file_names_is_a_change(folder):
    pinned = pin(folder)
    start_group(pinned, folder)
    (folder / WEIGHTS).rename(folder / "model-00001-of-00001.safetensors")
    with pytest.raises(Unavailable, match=r"model\.safetensors is gone"):
        start_group(pinned, folder)


def test_shared_weights_are_read_once_for_a_pools_whole_life(folder, monkeypatch):
    pinned, read = pin(folder), []
    monkeypatch.setattr(digests, "_hash", lambda path, _: read.append(path.name) or "some digest")
    for _ in range(3):
        start_group(pinned, folder)
    assert read == [WEIGHTS]


def test_a_later_config_matters_only_to_ranks_that_read_it(folder):
    own, foreign = pin(folder), pin(folder, ranks_read_config=True)
    for pinned in (own, foreign):
        start_group(pinned, folder)
    edit_json(folder / "config.json", rms_norm_eps=0.5)
    start_group(own, folder)
    with pytest.raises(Unavailable, match=r"config\.json has changed"):
        start_group(foreign, folder)


def test_a_config_that_was_read_is_not_paired_with_the_weights_of_a_later_save(folder):
    pinned = pin(folder)
    edit_json(folder / "config.json", rms_norm_eps=0.5)
    with pytest.raises(Unavailable, match=r"changed while the pool was starting: config\.json"):
        start_group(pinned, folder)


def test_a_file_that_is_rewritten_during_the_load_fails_it(folder, monkeypatch):
    def read_and_rewrite(*arguments, read=Checkpoint.read, **named):
        rewrite_middle(folder / WEIGHTS)
        return read(*arguments, **named)

    (copy,) = start_group(pin(folder), folder)
    shard = Shard(reading_from(make_config(str(folder)), copy), *make_placements(1))
    monkeypatch.setattr(Checkpoint, "read", read_and_rewrite)
    with pytest.raises(EngineError, match=r"model\.safetensors changed while it was being read"):
        shard.load_weights(splits_rows=False)


def test_a_pool_recovers_from_the_same_bytes_and_ends_at_once_on_others(ray_runtime, folder):
    def kill_a_rank():
        os.kill(pool.status().workers[1].pid, signal.SIGKILL)

    greedy = Sampling(temperature=0, max_tokens=8)
    with Pool(folder, tp=2, cache_tokens=512) as pool:
        before = pool.submit("abc", greedy).result().choices[0].token_ids
        shutil.copy(folder / WEIGHTS, folder / "copy")
        os.replace(folder / "copy", folder / WEIGHTS)
        kill_a_rank()
        assert pool.submit("abc", greedy).result().choices[0].token_ids == before
        rewrite_middle(folder / WEIGHTS)
        kill_a_rank()
        wait_until(lambda: pool.status().state == "failed")
        assert pool.status().restarts == 2
        with pytest.raises(Unavailable, match=r"model\.safetensors has changed"):
            pool.submit("abc")
