"""What a pool settles with its first group, and what it finds out before it fetches any weights."""

from threading import Event

import pytest
import torch

from shardstep import Pool, ShardstepError
from shardstep.cluster.launch.interface import RankLocation
from shardstep.cluster.launch.processes import Process
from shardstep.cluster.launch.ray import demand, group
from shardstep.cluster.launch.ray.actor import RankActor
from shardstep.cluster.models.files import ModelFiles
from shardstep.cluster.replicas import replica
from shardstep.cluster.replicas.layout import PoolLayout
from shardstep.engine.core.limits import CacheShape
from shardstep.worker.config import Inspection, Ready
from support.ranks import make_config


class StandIn:
    """A launcher, its groups and the model, which record what they are asked. Each test sets what the ranks find."""

    is_local, wanted, passed_over = True, None, ()

    def __init__(self):
        self.calls = []

    def __getattr__(self, name):
        return lambda *_: self.calls.append(name)

    def new_group(self, config):
        self.config = config
        return self

    def start(self, timeouts):
        return [RankLocation("node", "127.0.0.1", None, Process.own(), ())] * 2

    def inspect(self, timeouts):
        return [Inspection("sdpa", self.passed_over, tokens) for tokens in self.step_tokens]

    def load(self, copies, limits, weights, timeouts):
        self.calls.append(f"load {limits.max_batch_tokens}")
        return self.config.shape or CacheShape(4, (None,), self.num_pages)

    def warm_up(self, shape, timeouts):
        return None, [Ready(0, 0, shape, "gloo", False, "sdpa", False, "cpu", False, False, "off", ())] * 2


@pytest.fixture
def start(tiny, monkeypatch):
    """Starts a replica of one pool, whose context is 256 tokens, on ranks that find what the keywords say."""
    monkeypatch.setattr(replica, "Channel", lambda _: None)
    ranks = StandIn()
    layout = PoolLayout(lambda _: ranks, make_config(tiny("llama")), ranks, 2, 256, chooses_step_size=True)
    replicas = [replica.Replica(index, layout) for index in range(2)]

    def run(index, **findings):
        vars(ranks).update({"step_tokens": (8192, 8192), "num_pages": 64} | findings)
        replicas[index].start(Event().is_set, Event().set)
        return replicas[index]

    run.layout, run.ranks = layout, ranks
    return run


def loads(start):
    return [call for call in start.ranks.calls if call.startswith("load")]


def test_every_group_takes_the_step_of_the_first_groups_smallest_gpu(start):
    start(0, step_tokens=(8192, 4096))
    start(1)
    start(0, step_tokens=(2048, 2048))
    assert loads(start) == ["load 4096"] * 3 and start.layout.config.limits.max_batch_tokens == 4096


def test_a_step_size_that_the_user_gave_is_kept(start):
    start.layout.chooses_step_size = False
    start(0)
    assert loads(start) == ["load 512"]


@pytest.mark.parametrize(("first", "second", "taken"), [(50, 48, 50), (50, 55, 55), (99, 70, 70), (99, 60, 64)])
def test_a_replica_with_fewer_pages_loads_once_and_can_carry_every_request(start, first, second, taken):
    assert start(0, num_pages=first).num_pages == first
    assert start(1, num_pages=second).num_pages == taken and len(loads(start)) == 2
    assert start(1, num_pages=1).num_pages == taken


def test_slow_kernels_are_warned_of_once_and_before_the_weights_are_fetched(start, caplog):
    start.ranks.find_weights = lambda *_: seen.append(caplog.text.count("too old. Plain torch stands in"))
    seen = []
    for index in range(2):
        start(index, passed_over=("triton cannot be used: too old.",))
    assert seen == [1, 1]


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU is meant to be missing")
def test_a_gpu_that_cannot_be_used_is_refused_before_the_driver_fetches_weights(ray_runtime, tiny, monkeypatch):
    class OnMissingGpu(demand.Demand):
        bundle = {"CPU": 0.001}  # noqa: RUF012

    def on_missing_gpu(options, is_embedded):
        return OnMissingGpu(1, 1, True, is_embedded)

    def locate(self, *given):
        return RankActor.locate(self, *given)._replace(gpu="0")

    monkeypatch.setattr(group, "RankActor", type("Declared", (RankActor,), {"locate": locate}))
    monkeypatch.setattr(demand, "choose_demand", on_missing_gpu)
    monkeypatch.setattr(ModelFiles, "weight_paths", ("not yet fetched",))
    monkeypatch.setattr(ModelFiles, "fetch_weights", lambda _: pytest.fail("The weights were fetched."))
    with pytest.raises(ShardstepError, match=r"Rank 0 failed while loading: torch .* device=cpu"):
        Pool(tiny("llama"))
