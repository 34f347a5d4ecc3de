"""Placement and device mapping, on a Ray cluster with declared GPUs and a head that has none."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from shardstep import Pool, ShardstepError
from shardstep.cluster.launch.ray.internals import LOOPBACK_ONLY
from support.gpu import HAS_GPU

SCRIPT = Path(__file__).parents[2] / "support" / "gpu_cluster.py"
pytestmark = pytest.mark.skipif(HAS_GPU, reason="the GPUs are meant to be only declared")


@pytest.fixture(scope="module")
def found(tiny):
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as home:
        (Path(home) / "ray_bootstrap_config.yaml").write_text("{}")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        private = {"HOME": home, "RAY_TMPDIR": home, "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0"}
        environment = inherited | LOOPBACK_ONLY | private | {"PYTHONPATH": os.pathsep.join(sys.path)}
        output = subprocess.check_output([sys.executable, "-P", SCRIPT, tiny("llama")], env=environment, text=True)
    return json.loads(next(line for line in output.splitlines() if line.startswith("{")))


@pytest.mark.slow
def test_auto_takes_gpus_when_the_cluster_has_them(found):
    assert [found[name] for name in ("auto_without", "auto_with", "cpu_with")] == [False, True, False]


@pytest.mark.slow
@pytest.mark.parametrize(("group", "size"), [("packed", 2), ("spanning", 4)])
def test_a_rank_takes_the_gpu_that_ray_gave_it_and_sees_only_its_peers_beside_it(found, group, size):
    assert len({(node, given) for node, _, _, given in found[group]}) == size
    for node, visible, index, given in found[group]:
        assert visible == [gpu for other, _, _, gpu in found[group] if other == node]
        assert visible[index] == given and given in {found["large"]: "467", found["small"]: "2"}[node]


@pytest.mark.slow
def test_too_few_gpus_are_named_with_the_need(found):
    assert "tp=5 needs 5 GPUs, and 4 of 4 are free" in found["too_many"]


@pytest.mark.slow
def test_a_node_whose_torch_finds_no_gpu_says_so(found):
    assert "Rank 0 failed while loading: torch" in found["no_real_gpu"] and "device=cpu" in found["no_real_gpu"]


def test_cuda_is_refused_at_once_on_a_machine_without_gpus(ray_runtime, tiny):
    with pytest.raises(ShardstepError, match="needs a GPU for each rank, and this machine has 0"):
        Pool(tiny("llama"), device="cuda")
