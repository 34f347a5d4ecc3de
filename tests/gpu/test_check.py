import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.gpu import HAS_GPU

COMMAND = Path(__file__).parents[2] / "infra" / "gpu-check"


def test_the_gpu_check_rehearses_without_ray_or_grpc(tmp_path):
    for name in ("ray", "grpc"):
        (tmp_path / f"{name}.py").write_text("raise ModuleNotFoundError(name=__name__)")
    environment = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(tmp_path)}
    subprocess.run([COMMAND, "--rehearse"], cwd=tmp_path, env=environment, check=True)
    report = json.loads((tmp_path / "gpu-report.json").read_text())
    assert report["device"] == "cpu" and report["tests"]["passed"] > 0 and not report["tests"]["failed"]
    assert report["shardstep"]["default"]["mean_logprob_difference"] < 0.02
    own, peer = report["shardstep"]["default"], report["transformers"]
    assert report["targets"]["throughput_over_transformers"]["found"] == pytest.approx(
        own["throughput"] / max(figures["throughput"] for figures in peer.values()), abs=1e-3
    )


@pytest.mark.skipif(HAS_GPU, reason="there is one")
def test_the_gpu_check_says_when_there_is_no_gpu(tmp_path):
    run = subprocess.run([COMMAND], cwd=tmp_path, env=os.environ | {"PYTHON": sys.executable}, capture_output=True)
    assert run.returncode == 2 and b"sees no GPU" in run.stderr
