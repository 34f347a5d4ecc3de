"""The collectives of GPU groups, over gloo. Symmetric memory's kernels have stand-ins."""

import os
import tempfile

import pytest
import torch

from shardstep.engine.collectives import distributed, symmetric
from shardstep.engine.collectives.segment import create_segment
from shardstep.engine.collectives.shared_memory import SharedMemory
from shardstep.engine.collectives.symmetric import Reducer
from shardstep.engine.errors import EngineError
from shardstep.worker.backend import load_native_library
from support.collectives import on_each_rank, recordable
from support.gpu import record


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("split", [[range(3), range(3, 6)], [range(1), range(1, 6)]])
def test_collectives_can_be_recorded_and_replayed(split, rows):
    def work(group):
        columns, by_key, summed = torch.zeros(3, 2, 6)
        keys, (own, gather) = torch.zeros(2, dtype=torch.int32), recordable(group).gather_columns(columns, split)
        ops = [*gather, *group.gather_rows(by_key, keys, range(group.rank, group.rank + 1)), group.all_reduce(summed)]
        replay = record(lambda: [op(rows) for op in ops])
        own[:], by_key[:], summed[:], keys[0] = group.rank + 1, group.rank + 1, group.rank + 1, 1
        replay()
        return columns[rows - 1].tolist(), by_key[:rows, 0].tolist(), summed[:rows, 0].tolist()

    assert on_each_rank(2, work) == [([1] * len(split[0]) + [2] * len(split[1]), [2, 1][:rows], [3] * rows)] * 2


def test_activations_are_summed_in_the_pools_dtype_and_alike_on_every_rank():
    def work(group):
        buffer = torch.randn(4, 50, generator=torch.Generator().manual_seed(group.rank))
        before = buffer.clone()
        group.all_reduce(buffer)(3)
        return before, buffer

    before, after = zip(*on_each_rank(3, work, torch.bfloat16), strict=True)
    assert all(torch.equal(each[:3], after[0][:3].bfloat16().float()) for each in after)
    torch.testing.assert_close(after[0][:3], sum(before)[:3], atol=0.05, rtol=0)
    assert torch.equal(after[1][3], before[1][3])


def test_an_all_reduce_that_is_wrong_on_one_rank_stops_every_rank():
    def work(group):
        group.check_all_reduce()
        right = group._sum
        group._sum = lambda x: (right(x), x[-1:].add_(group.rank == 2))
        with pytest.raises(EngineError, match="gave rank 2 a wrong sum"):
            group.check_all_reduce()

    on_each_rank(3, work, torch.bfloat16)


@pytest.mark.parametrize(
    ("fault", "name", "used"),
    [
        (None, "gloo and symmetric memory (small, large)", ["small", "large"]),
        ("large is wrong", "gloo and symmetric memory (small)", ["small"]),
        ("bits differ", "gloo, without symmetric memory (its large sum differs from NCCL's)", []),
        ("no memory", "gloo, without symmetric memory (it failed on rank 1)", []),
    ],
)
def test_symmetric_memory_is_used_only_where_it_passes_its_check_on_every_rank(
    monkeypatch, tmp_path, fault, name, used
):
    def work(group):
        calls = []

        def reducer(name, max_bytes):
            def run(x):
                calls.append(name)
                group._sum(x)
                if group.rank == 1 and (fault == "bits differ" or (fault, name) == ("large is wrong", "large")):
                    x[-1] += 1e-3 if fault == "bits differ" else 1

            return Reducer(name, max_bytes, run)

        class StandIn:
            def __init__(self):
                if fault == "no memory" and group.rank == 1:
                    raise RuntimeError("planted")

            def connect(self, own_group, name):
                self.group = own_group  # So its store outlives the folder.
                store = own_group.get_group_store()  # torch's rendezvous makes these calls.
                store.set(str(group.rank), name)
                assert store.add("barrier", 1) in (1, 2)
                assert store.multi_get(["0", "1"]) == [name.encode()] * 2
                assert isinstance(store.underlying_store, torch.distributed.FileStore)
                assert os.listdir(tmp_path) == [name]
                return [reducer("small", 1 << 14), reducer("large", 1 << 16)]

        group._device = type("Device", (str,), {"memory": StandIn, "type": "cpu"})("cpu")
        group.use_symmetric_memory()
        calls.clear()
        buffer = torch.ones(64, 1024)
        for rows in (1, 8, 64):
            group.all_reduce(buffer)(rows)
        return group.name, calls, buffer[[0, 1, 8], 0].tolist()

    monkeypatch.setattr(distributed, "SymmetricMemory", lambda dtype, device, size: device.memory())
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    first, second = on_each_rank(2, work)
    assert first == (name, used, [8, 4, 2])
    assert second[1:] == first[1:] and not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("settings", "unlinked", "obstacle"),
    [
        ({}, None, None),
        ({}, 3, "not all joined by NVLink"),
        ({"NCCL_P2P_DISABLE": "1"}, None, "turn peer-to-peer access off"),
        ({"NCCL_P2P_LEVEL": "LOC"}, None, "turn peer-to-peer access off"),
    ],
)
def test_symmetric_memory_is_not_even_tried_where_its_kernels_could_hang(monkeypatch, settings, unlinked, obstacle):
    monkeypatch.setattr(os, "environ", settings)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(symmetric, "_has_atomics", lambda _, peer: peer != unlinked)
    found = symmetric._find_obstacle(torch.bfloat16, torch.device("cuda", 1), 4)
    assert obstacle in found if obstacle else found is None


def test_control_messages_of_one_host_go_through_shared_memory():
    (segment, _), (library, _) = create_segment(), load_native_library()

    def work(group):
        group.use_for_control(SharedMemory(os.dup(segment), group.rank, 2, library, 20))
        group._gloo = None
        return group.all_reduce_words([group.rank, 7]), group.broadcast(b"abc" * (not group.rank), 3)

    assert on_each_rank(2, work) == [([[0, 7], [1, 7]], b"abc")] * 2
    os.close(segment)
