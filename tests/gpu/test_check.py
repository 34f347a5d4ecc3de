"""infra/gpu-check, and the table of collectives in docs/gpu.md."""

import importlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.gpu import HAS_GPU

ROOT = Path(__file__).parents[2]
COMMAND = ROOT / "infra" / "gpu-check"
VLLM = """
import time
from types import SimpleNamespace as SamplingParams
__version__ = "stand-in"

class LLM:
    def __init__(self, model, tensor_parallel_size): ...

    def generate(self, prompts, rules, use_tqdm):
        time.sleep(1e-3 * max(rule.max_tokens for rule in rules))
        return [SamplingParams(outputs=[SamplingParams(token_ids=[0] * rule.max_tokens)]) for rule in rules]
"""


def rehearse(folder, modules, *flags):
    for name, source in modules.items():
        (folder / f"{name}.py").write_text(source)
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    environment = inherited | {"PYTHON": sys.executable, "PYTHONPATH": str(folder), "HF_HUB_OFFLINE": "1"}
    subprocess.run([COMMAND, "--rehearse", *flags], cwd=folder, env=environment, check=True)
    return json.loads((folder / "gpu-report.json").read_text())


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "infra" / "bench")
    return importlib.import_module


@pytest.mark.slow
def test_the_gpu_check_rehearses_without_ray_or_grpc(tmp_path):
    hidden = {"sitecustomize": "import sys; sys.modules.update(ray=None, grpc=None)"}
    report = rehearse(tmp_path, hidden, "--only", "tests", "pools", "peers")
    assert report["works"] and report["tests"]["passed"] > 0 and "they need Ray" in report["not_run"][0]
    own, _, peer = report["runs"]
    assert own["mean_logprob_difference"] < 0.02
    found = {target["figure"]: target["found"] for target in report["targets"]}
    assert found["throughput_over_transformers"] == pytest.approx(own["throughput"] / peer["throughput"], abs=1e-3)


@pytest.mark.slow
def test_the_gpu_check_kills_a_rank_of_each_pool_and_runs_vllm_beside_it(tmp_path):
    report = rehearse(tmp_path, {"vllm": VLLM}, "--only", "pools", "peers", "--tp", "2")
    fast, exact, peer = report["runs"]
    assert report["works"] and fast["seconds_with_a_kill"] > 0 and exact["exact"] and exact["bits"]
    found = {target["figure"]: target["found"] for target in report["targets"]}
    assert found["decode_rate_over_vllm"] == pytest.approx(fast["decode_rate"] / peer["decode_rate"], abs=1e-3)


def test_the_gpu_check_runs_every_file_that_has_gpu_tests(bench):
    paths = [ROOT / path for path in bench("gpu_check")._TESTS]
    marked = [path for path in ROOT.glob("tests/**/test_*.py") if re.search(r"mark\.gpu\b|marked\(", path.read_text())]
    assert marked and [path for path in marked if not any(map(path.is_relative_to, paths))] == []


def test_the_report_tells_faults_from_missed_targets(bench):
    own = {"engine": "shardstep", "model": "bf16", "tp": 1, "exact": True}
    runs = [
        own | {"exact": False, "throughput": 12_500, "decode_rate": 200, "share_of_decode_limit": 0.8},
        own | {"exact": False, "model": "fp8", "throughput": 1, "decode_rate": 330},
        own | {"bits": "one"},
        own | {"tp": 2, "bits": "other"},
        own | {"tp": 3, "error": "It hung."},
        own | {"engine": "vllm", "exact": False, "error": "It crashed.", "throughput": 1},
    ]
    report, judge = {"device": "NVIDIA H200", "models": {"bf16": {}}, "runs": runs}, bench("gpu_report")
    faults = ["shardstep, bf16, tp=3, exact: It hung.", "The exact results of bf16 depend on tp."]
    assert list(judge.list_faults(report)) == faults
    targets = [(each["figure"], each["is_met"]) for each in judge.compare_with_targets(report)]
    assert targets == [("share_of_decode_limit", False), ("throughput", True), ("decode_rate_over_bf16", True)]
    split = own | {"tp": 8, "exact": False, "splits_rows": True, "collectives": "NCCL"}
    lines = judge.summarise({"runs": [*runs, split], "targets": [], "not_run": [], "faults": [], "works": True})
    assert [line for line in lines if "all-reduces" in line] == ["At tp=8 the all-reduces go over NCCL."]


@pytest.mark.slow
def test_the_manual_has_the_collectives_that_the_ops_make(bench):
    assert bench("gpu_traffic").make_table() in (ROOT / "docs" / "gpu.md").read_text()


@pytest.mark.slow
@pytest.mark.skipif(HAS_GPU, reason="there is one")
def test_the_gpu_check_says_when_there_is_no_gpu(tmp_path):
    run = subprocess.run([COMMAND], cwd=tmp_path, env=os.environ | {"PYTHON": sys.executable}, capture_output=True)
    assert run.returncode == 2 and b"sees no GPU" in run.stderr
