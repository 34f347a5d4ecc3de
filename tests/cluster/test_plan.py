import json
import shutil

import pytest
from safetensors.torch import load_file

from shardstep import Pool
from shardstep.cluster.api.options import resolve_options
from shardstep.cluster.cli import main as cli
from shardstep.cluster.plan import make_plan
from support.models import SMOL


@pytest.fixture
def plan(tiny, tmp_path, capsys):
    """The command, on a folder that has nothing but the config. Returns its exit code and what it printed."""

    def run(*flags, family="llama"):
        shutil.copy(f"{tiny(family)}/config.json", tmp_path)
        code = cli.run(["plan", "--model", str(tmp_path), *map(str, flags)])
        printed = capsys.readouterr().out
        return code, json.loads(printed) if "--json" in flags else printed

    return run


def test_the_planned_cache_is_the_one_that_a_pool_then_has(plan, pool):
    code, made = plan("--tp", 2, "--cache-tokens", 2048, "--page-size", 4, "--json")
    assert (code, made["fits"], made["cache_tokens"], made["longest_request"]) == (0, True, 2048, 256)
    assert [rank["cache_bytes"] for rank in made["ranks"]] == [each.cache_bytes for each in pool.status().workers]


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
def test_the_planned_weights_add_up_to_the_checkpoints_matrices(plan, tiny, family):
    """A pool pads them to half strips, which adds much to a tiny model."""
    tensors = load_file(f"{tiny(family)}/model.safetensors").values()
    ranks = plan("--tp", 2, "--json", family=family)[1]["ranks"]
    assert sum(rank["weight_bytes"] for rank in ranks) == sum(each.nbytes for each in tensors if each.dim() > 1)


@pytest.mark.slow
def test_a_real_models_ranks_hold_what_was_planned(ray_runtime):
    options = {"model": SMOL, "tp": 2, "cache_tokens": 4096}
    with Pool(**options) as pool:
        for rank, worker in zip(make_plan(resolve_options(options), None).ranks, pool.status().workers, strict=True):
            assert 1 <= worker.weight_bytes / rank.weight_bytes < 1.01
            assert rank.cache_bytes == worker.cache_bytes


def test_each_rank_has_a_row_with_its_heads(plan):
    code, printed = plan("--tp", 6, "--cache-tokens", 96)
    rows = [line.split() for line in printed.splitlines() if "KiB" in line]
    assert [(*row[:3], row[-1]) for row in rows] == [(str(rank), "1", "1", "96") for rank in range(6)]
    assert code == 0 and "The longest request is 9" in printed


def test_replicas_share_a_host_but_not_a_gpu(plan):
    def cache_tokens(device, replicas):
        return plan("--device", device, "--replicas", replicas, "--memory-gib", 8, "--json")[1]["cache_tokens"]

    assert 0 < cache_tokens("cpu", 2) < cache_tokens("cpu", 1) / 2
    assert 0 < cache_tokens("cuda", 2) == cache_tokens("cuda", 1)


def test_a_gpus_plan_has_the_step_and_the_split_that_a_pool_would_take(plan):
    def on_gpus(gib, *flags):
        return plan("--device", "cuda", "--tp", 4, "--memory-gib", gib, "--json", *flags)[1]

    plans = on_gpus(8), on_gpus(80), on_gpus(80, "--max-batch-tokens", 99), on_gpus(80, "--exact")
    assert [each["max_batch_tokens"] for each in plans] == [2048, 8192, 99, 8192]
    by_rows, by_columns = ([rank["weight_bytes"] for rank in each["ranks"]] for each in (plans[1], plans[3]))
    assert sum(by_rows) == sum(by_columns) and by_rows != by_columns


@pytest.mark.parametrize(
    ("flags", "obstacle"),
    [
        (["--memory-gib", 0.25], "The model does not fit in memory"),
        (["--memory-gib", 1, "--cache-tokens", 10**8], "cache_tokens=100,000,000 needs"),
        (["--memory-gib", 1, "--swap-gib", 2], "swap_gib=2 is more than"),
    ],
)
def test_what_does_not_fit_is_named(plan, flags, obstacle):
    code, printed = plan(*flags)
    assert code == 1 and obstacle in printed


def test_an_impossible_split_is_wrong_usage(plan, caplog):
    assert plan("--tp", 7) == (2, "")
    assert "Any tp from 1 to 6 works" in caplog.text
