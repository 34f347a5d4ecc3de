import os

import psutil
import pytest

from shardstep.engine.cache.paged import PagedCache, PageLayout
from shardstep.engine.core.limits import CacheShape
from shardstep.engine.errors import EngineError
from shardstep.engine.spec.layer_groups import group_layers
from shardstep.engine.spec.memory import CacheBudget, UnitBytes, count_cache
from shardstep.engine.system.device import CPU
from shardstep.engine.system.host import free_memory, usable_cores
from support.ranks import running_group

MIB = 1 << 20


def cgroups(root, membership, files):
    for name, content in {"membership": membership, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")
    return root, root / "membership"


def test_the_limit_of_an_enclosing_cgroup_v2_counts(tmp_path):
    files = {
        "pod/memory.max": 100 * MIB,
        "pod/memory.current": 70 * MIB,
        "pod/memory.stat": f"inactive_file {20 * MIB}",
    }
    files |= {"pod/app/memory.max": "max", "pod/app/memory.current": MIB}
    assert free_memory(*cgroups(tmp_path, "0::/pod/app", files)) == 50 * MIB


def test_a_container_on_cgroup_v1_sees_its_limit_at_the_top(tmp_path):
    files = {"memory/memory.limit_in_bytes": 100 * MIB, "memory/memory.usage_in_bytes": 30 * MIB}
    assert free_memory(*cgroups(tmp_path, "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc", files)) == 70 * MIB


@pytest.mark.parametrize(("quota", "cores"), [("50000 100000", 1), ("max 100000", len(os.sched_getaffinity(0)))])
def test_a_cpu_quota_limits_the_cores(tmp_path, quota, cores):
    assert usable_cores(*cgroups(tmp_path, "0::/", {"cpu.max": quota})) == cores


def test_the_cache_takes_its_fraction_of_what_the_swap_space_leaves(tiny, monkeypatch):
    monkeypatch.setattr("shardstep.worker.session.free_bytes", lambda _: 1024 * MIB)
    with running_group(tiny("llama"), cache_tokens=None, swap_gib=0.25) as group:
        (ready,) = group.ready
    assert ready.cache_bytes == pytest.approx(384 * MIB, rel=1e-3)
    assert ready.shape.num_swap_pages == pytest.approx(ready.shape.num_pages * 256 / 384, rel=1e-3)


def test_cache_tokens_is_room_in_every_layer_group():
    assert count_cache(CacheBudget(0.5, 100), 16, 3, 8, UnitBytes(MIB, 0), 1024 * MIB) == (7 * 3, 0)


def test_a_cache_that_does_not_fit_is_refused_with_what_would():
    with pytest.raises(EngineError, match=r"cache_tokens=100,000 needs 6.10 GiB, .* room for 16,384 tokens"):
        count_cache(CacheBudget(0.5, 100_000), 16, 1, 8, UnitBytes(MIB, 0), 1024 * MIB)


def test_recurrent_states_come_out_of_the_caches_budget():
    budget, sizes = CacheBudget(0.5, None), UnitBytes(MIB, 4 * MIB)
    assert count_cache(budget, 16, 1, 8, sizes, 1024 * MIB) == (512 - 4 * 32, 32)
    assert count_cache(budget, 16, 1, 256, sizes, 1024 * MIB) == (256, 64)
    with pytest.raises(EngineError, match="3 recurrent states take"):
        count_cache(budget, 16, 1, 8, sizes, 40 * MIB)


def test_the_cache_touches_memory_only_as_it_is_used():
    before = psutil.Process().memory_info().rss
    cache = PagedCache(PageLayout(group_layers((None,) * 2), (MIB, MIB)), CacheShape(16, (None,), 1024, 1024), CPU)
    assert cache.num_bytes == 2048 * MIB
    assert psutil.Process().memory_info().rss - before < 16 * MIB
    cache.slots[0][:64] = 1
    assert 48 * MIB < psutil.Process().memory_info().rss - before < 96 * MIB
