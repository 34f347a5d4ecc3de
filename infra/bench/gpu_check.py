"""Find out whether Shardstep works on this machine's GPUs, and how fast, and write one report. See docs/gpu.md."""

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
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from gpu_report import compare_with_targets, list_faults, name_run, summarise
from gpu_workload import SIZES, Figures

_ROOT = Path(__file__).parents[2]
_NEEDED = ("torch", "triton", "transformers", "msgspec", "xxhash", "psutil")
_NEEDED_FOR_TESTS = ("pytest", "pytest_timeout", "xdist")
_TESTS = (
    "tests/gpu",
    *(f"tests/engine/kernels/test_{name}.py" for name in ("contract", "mixers", "sampling", "triton")),
    "tests/engine/model/test_adapters.py",
    "tests/engine/quantize/test_quantizer.py",
    "tests/engine/sampling/test_candidates.py",
    "tests/worker/test_updates.py",
)
_PARTS = ("tests", "pools", "quantized", "trained", "peers")
_TRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PART_SECONDS = 1800  # The most that the tests, or any one run, may take.


class Check:
    """Every run is a process of its own, so that a crash or a hang loses only that run."""

    def __init__(self, arguments: argparse.Namespace, device: str, num_gpus: int) -> None:
        self._arguments, self._began = arguments, time.monotonic()
        self._size = "tiny" if arguments.rehearse else "8b"
        self._num_heads = SIZES[self._size].config["num_attention_heads"]
        self.report: dict[str, Any] = {"works": None, "faults": [], "not_run": [], "targets": []}
        self.report |= {"device": device, "num_gpus": num_gpus, "versions": _versions(), "models": {}, "runs": []}
        self._tps = arguments.tp or list(range(1, min(2 if arguments.rehearse else num_gpus, self._num_heads) + 1))
        self._has_ray = importlib.util.find_spec("ray") is not None and not arguments.without_ray
        if not self._has_ray:
            self._tps = [1]
            self.report["not_run"].append("Pool, kills and any tp above 1, since they need Ray.")
        self._vllm = arguments.vllm_python or (importlib.util.find_spec("vllm") and sys.executable)
        self._save()  # A path that cannot be written should fail before the work.

    def run(self) -> None:
        parts = self._arguments.only
        if "tests" in parts:
            self._run_tests()
        if "peers" in parts and not self._vllm:
            self.report["not_run"].append("vLLM, since it is not installed. --vllm-python names another environment.")
        if "pools" in parts:
            self._check_random_model("bf16", self._tps)
        for kind in ("fp8", "int4") if "quantized" in parts else ():
            self._check_random_model(kind, sorted({min(self._tps), max(self._tps)}))
        if "trained" in parts:
            self._check_trained_model()
        self.report["works"] = not self.report["faults"]
        self._save()

    def _run_tests(self) -> None:
        if missing := _find_missing(_NEEDED_FOR_TESTS):
            self.report["not_run"].append(f"The tests, since they need {missing}.")
        else:
            self.report["tests"] = _run_tests(self._arguments.rehearse)
        self._save()

    def _check_random_model(self, kind: str, tps: list[int]) -> None:
        has_peers = "peers" in self._arguments.only
        with self._preparing(kind) as (folder, model):
            for tp in () if "error" in model else tps:
                for exact in (False, True) if kind == "bf16" else (False,):
                    self._run_shardstep(kind, folder, tp, exact, *["--kill"] * (kind == "bf16"))
                if has_peers and self._vllm and self._num_heads % tp == 0:  # vLLM takes no other tp.
                    self._run_peer("vllm", kind, folder, tp, self._vllm)
                if has_peers and (kind, tp) == ("bf16", 1):
                    self._run_peer("transformers", kind, folder, tp, sys.executable)

    def _check_trained_model(self) -> None:
        if not (name := self._arguments.model or (None if self._arguments.rehearse else _TRAINED)):
            self.report["not_run"].append("A trained model, since a rehearsal takes one only from --model.")
            return
        name = os.path.abspath(name) if os.path.isdir(name) else name
        with self._preparing(name) as (folder, model):
            if "unavailable" in model:
                self.report["not_run"].append(f"{name}, since it cannot be had: {model['unavailable']}")
            tps = [tp for tp in self._tps if tp <= model.get("num_heads", 0)]
            for tp in sorted({min(tps), max(tps)}) if tps else ():
                for exact in (False, True):
                    self._run_shardstep(name, folder, tp, exact, "--kill", "--trained", name)

    @contextmanager
    def _preparing(self, source: str) -> Iterator[tuple[str, Figures]]:
        print(f"Preparing the model {source}.", file=sys.stderr)
        with tempfile.TemporaryDirectory(prefix="gpu-check-", dir=self._arguments.scratch) as folder:
            folder = os.path.abspath(folder)
            model = self.report["models"][source] = _measure(sys.executable, "gpu_model.py", self._size, folder, source)
            self._save()
            yield folder, model

    def _run_shardstep(self, model: str, folder: str, tp: int, exact: bool, *flags: str) -> None:
        flags += (*["--exact"] * exact, *["--without-ray"] * (not self._has_ray))
        command = (sys.executable, "gpu_speed.py", self._size, folder, "--tp", str(tp), *flags)
        self._record({"engine": "shardstep", "model": model, "tp": tp, "exact": exact}, *command)

    def _run_peer(self, engine: str, model: str, folder: str, tp: int, python: str) -> None:
        command = (python, "gpu_peers.py", self._size, folder, engine, str(tp))
        self._record({"engine": engine, "model": model, "tp": tp, "exact": False}, *command)

    def _record(self, run: Figures, *command: str) -> None:
        print(f"Running {name_run(run)}.", file=sys.stderr)
        run |= _measure(*command)
        if "decode_rate" in run:
            limit = self.report["models"][run["model"]]["decode_limit"] * run["tp"]
            run["share_of_decode_limit"] = round(run["decode_rate"] / limit, 3)
        self.report["runs"].append(run)
        self._save()

    def _save(self) -> None:
        """`works` stays null until the end, so that a report that was broken off does not pass for a whole one."""
        report = self.report
        report |= {"faults": list(list_faults(report)), "targets": list(compare_with_targets(report))}
        report["seconds"] = round(time.monotonic() - self._began)
        self._arguments.report.write_text(json.dumps(report, indent=2) + "\n")


def main() -> int:
    parser = argparse.ArgumentParser(prog="infra/gpu-check", description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.json"))
    parser.add_argument(
        "--only", nargs="+", choices=_PARTS, default=_PARTS, help="peers run beside pools and quantized"
    )
    parser.add_argument("--tp", nargs="+", type=int, help="by default, every one from 1 to the number of GPUs")
    parser.add_argument("--model", help=f"a trained model that fits one GPU; by default {_TRAINED}")
    parser.add_argument("--vllm-python", type=os.path.abspath, help="the Python of an environment that has vLLM")
    parser.add_argument("--scratch", type=Path, help="a folder with room for 16 GB; by default the temporary one")
    parser.add_argument("--without-ray", action="store_true", help="do only what needs no Ray, as if it were missing")
    parser.add_argument("--rehearse", action="store_true", help="on CPUs, with a tiny model and a few of the tests")
    arguments = parser.parse_args()
    if missing := _find_missing(_NEEDED):
        parser.exit(2, f"{sys.executable} lacks {missing}. Install the dev extra, or set PYTHON.\n")
    if set(arguments.only) == {"peers"}:
        parser.error("peers run beside pools or quantized, so name one of those too")
    if arguments.scratch and not arguments.scratch.is_dir():
        parser.error(f"{arguments.scratch} is not a folder")
    if arguments.vllm_python and not os.access(arguments.vllm_python, os.X_OK):
        parser.error(f"{arguments.vllm_python} is not a program")
    device, num_gpus = ("cpu", 0) if arguments.rehearse else _describe_gpus(parser)
    if not all(tp >= 1 and (arguments.rehearse or tp <= num_gpus) for tp in arguments.tp or ()):
        parser.error("each tp must be from 1 to the number of GPUs")
    check = Check(arguments, device, num_gpus)
    check.run()
    print(*summarise(check.report), f"The report is in {arguments.report}.", sep="\n")
    return 0 if check.report["works"] else 1


def _describe_gpus(parser: argparse.ArgumentParser) -> tuple[str, int]:
    import torch

    if not torch.cuda.is_available():
        parser.exit(2, f"torch {torch.__version__} sees no GPU. --rehearse tries this command on a CPU.\n")
    return torch.cuda.get_device_name(), torch.cuda.device_count()


def _find_missing(modules: tuple[str, ...]) -> str:
    return ", ".join(name for name in modules if not importlib.util.find_spec(name))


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
        options = ["-q", "-m", "gpu", f"--junitxml={results}", "--durations=5", "--timeout=300", *workers]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
        error = _run([sys.executable, "-m", "pytest", *options, *_TESTS], stdout=sys.stderr, env=environment)
        cases = list(ElementTree.parse(results).iter("testcase")) if results.exists() else []

    def having(*tags: str) -> list[str]:
        return [case.attrib["name"] for case in cases if any(child.tag in tags for child in case)]

    failed, skipped = having("failure", "error"), having("skipped")
    passed = len(cases) - len(failed) - len(skipped)
    return {"passed": passed, "failed": failed or [f"run, which {error},"] * bool(error), "skipped": skipped}


def _measure(python: str, script: str, *arguments: str) -> Figures:
    """Returns the last figures that the script printed. Libraries print other lines among them."""
    figures: Figures = {}
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        error = _run([python, str(Path(__file__).with_name(script)), *arguments], stdout=output)
        output.seek(0)
        for line in output:
            with suppress(ValueError):
                figures = json.loads(line) if line.startswith("{") else figures
    return ({"error": f"It {error}."} if error else {}) | figures


def _run(command: list[str], **options: Any) -> str | None:
    """What went wrong, if anything did."""
    process = subprocess.Popen(command, cwd=_ROOT, start_new_session=True, **options)
    try:
        return f"ended with code {code}" if (code := process.wait(_PART_SECONDS)) else None
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)  # pytest then writes the results that it has.
        with suppress(subprocess.TimeoutExpired):
            process.wait(5)
        return f"was stopped after {_PART_SECONDS} s"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


if __name__ == "__main__":
    sys.exit(main())
