"""Run the GPU tests, then time a Llama-8B-shaped model beside transformers and the memory-bandwidth limit."""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

_ROOT = Path(__file__).parents[2]
_NEEDED = ("torch", "triton", "transformers", "msgspec", "xxhash", "psutil", "pytest", "pytest_timeout", "xdist")
_TESTS = ("tests/gpu", "tests/engine/kernels/test_contract.py", "tests/engine/kernels/test_sampling.py")
_SECONDS, _TEST_SECONDS, _OWN_SECONDS = 460, 240, 90  # The whole, and the most that a part may take of it.
_TARGETS = {"throughput_over_transformers": 1.5, "decode_share_of_bandwidth_limit": 0.7}


def main() -> int:
    parser = argparse.ArgumentParser(prog="infra/gpu-check", description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.json"))
    parser.add_argument("--rehearse", action="store_true", help="on a CPU, with a tiny model and a few of the tests")
    arguments, deadline = parser.parse_args(), time.monotonic() + _SECONDS
    if missing := [name for name in _NEEDED if not importlib.util.find_spec(name)]:
        parser.exit(2, f"{sys.executable} lacks {', '.join(missing)}. Install the dev extra, or set PYTHON.\n")
    import torch

    if not arguments.rehearse and not torch.cuda.is_available():
        parser.exit(2, f"torch {torch.__version__} sees no GPU. --rehearse tries this command on a CPU.\n")
    report: dict[str, Any] = {
        "device": "cpu" if arguments.rehearse else torch.cuda.get_device_name(),
        "num_gpus": torch.cuda.device_count(),
        "versions": _versions(),
    }
    arguments.report.write_text(json.dumps(report))  # A path that cannot be written should fail before the work.
    report["tests"] = _run_tests(arguments.rehearse)
    report["shardstep"] = _time("shardstep", arguments.rehearse, _OWN_SECONDS)
    report["transformers"] = _time("transformers", arguments.rehearse, deadline - time.monotonic())
    report["targets"] = _compare(report["shardstep"], report["transformers"])
    report["seconds"] = round(time.monotonic() - deadline + _SECONDS)
    arguments.report.write_text(json.dumps(report, indent=2) + "\n")
    print(json.dumps(report, indent=2))
    has_failed = report["tests"]["failed"] or "error" in report["shardstep"] or len(report["targets"]) < len(_TARGETS)
    return 1 if has_failed else 0


def _versions() -> dict[str, str]:
    installed = {
        package.name.lower().replace("_", "-"): package.version for package in importlib.metadata.distributions()
    }
    names = ("torch", "triton", "transformers", "ray", "flash-attn", "flash-attn-3", "kernels")
    return {name: installed[name] for name in names if name in installed}


def _run_tests(rehearses: bool) -> dict[str, Any]:
    """Side by side, since compiling the kernels takes most of the time."""
    workers = ["-k", "lookup"] if rehearses else ["-n", str(min(len(os.sched_getaffinity(0)), 16)), "--dist=worksteal"]
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder) / "results.xml"
        command = [
            "-m",
            "pytest",
            "-q",
            "-m",
            "gpu",
            f"--junitxml={results}",
            "--durations=5",
            "--timeout=150",
            *workers,
            *_TESTS,
        ]
        error = _run(command, _TEST_SECONDS, stdout=sys.stderr, env=os.environ | {"OMP_NUM_THREADS": "1"})
        cases = list(ElementTree.parse(results).iter("testcase")) if results.exists() else []

    def having(*tags: str) -> list[str]:
        return [case.attrib["name"] for case in cases if any(child.tag in tags for child in case)]

    failed, skipped = having("failure", "error"), having("skipped")
    passed = len(cases) - len(failed) - len(skipped)
    return {"passed": passed, "failed": failed + [f"pytest {error}"] * bool(error), "skipped": skipped}


def _time(engine: str, rehearses: bool, seconds: float) -> dict[str, Any]:
    """The engine prints its figures so far after each measurement, so running out of time loses only the last."""
    with tempfile.TemporaryFile("w+") as output:
        script = Path(__file__).with_name("gpu_speed.py")
        error = _run([str(script), engine, "tiny" if rehearses else "8b"], seconds, stdout=output)
        output.seek(0)
        figures: dict[str, Any] = json.loads(["{}", *(line for line in output if line.startswith("{"))][-1])
    return figures | ({"error": error} if error else {})


def _run(arguments: list[str], seconds: float, **options: Any) -> str | None:
    """What went wrong, if anything did."""
    process = subprocess.Popen([sys.executable, *arguments], cwd=_ROOT, start_new_session=True, **options)
    try:
        return f"ended with code {code}" if (code := process.wait(seconds)) else None
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)  # pytest then writes the results that it has.
        with suppress(subprocess.TimeoutExpired):
            process.wait(5)
        return f"was stopped after {seconds:.0f} s"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _compare(own: dict[str, Any], peer: dict[str, Any]) -> dict[str, Any]:
    found = {}
    if "default" in own:
        found["decode_share_of_bandwidth_limit"] = own["default"]["decode_rate"] / own["decode_limit"]
        if "error" not in peer:  # Else its best setting may be one that did not finish.
            best = max(figures["throughput"] for figures in peer.values())
            found["throughput_over_transformers"] = own["default"]["throughput"] / best
    return {
        name: {"found": round(value, 3), "target": _TARGETS[name], "is_met": value >= _TARGETS[name]}
        for name, value in found.items()
    }


if __name__ == "__main__":
    sys.exit(main())
