"""How much of its speed a pool keeps beside one busy process for each core."""

import argparse
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from engines import measure, shardstep_engine
from workloads import Requests, build_workloads

_TARGET = 0.35
_BUSY = "import os, sys\nparent = int(sys.argv[1])\nwhile os.getppid() == parent: sum(range(10**5))"


@contextmanager
def busy_neighbours() -> Iterator[None]:
    with ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            command = [sys.executable, "-S", "-c", _BUSY, str(os.getpid())]
            stack.callback(stack.enter_context(subprocess.Popen(command)).kill)
        yield


def compare(model: str, tp: int, workloads: dict[str, Requests], names: list[str], runs: int) -> bool:
    is_met = True
    with shardstep_engine(model, "bfloat16", tp=tp, speculate="off", prefix_cache=False) as engine:
        engine.generate(workloads["warmup"])
        for name in names:
            alone, shared = [], []
            for _ in range(runs):
                alone.append(measure(engine, name, workloads[name])[1][name])
                with busy_neighbours():
                    shared.append(measure(engine, name, workloads[name])[1][name])
            usual, kept = statistics.median(alone), statistics.median(shared)
            print(f"{name} at tp={tp}: {kept:.1f} of {usual:.1f} tokens a second, or {kept / usual:.0%}.", flush=True)
            is_met &= kept >= _TARGET * usual
    return is_met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="JSON Lines with `question` and `answer`, as GSM8K is.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tp", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--workloads", nargs="+", choices=("single", "chat"), default=["single", "chat"])
    parser.add_argument("--runs", type=int, default=1)
    flags = parser.parse_args()
    workloads = build_workloads(flags.model, flags.questions, flags.questions)
    results = [compare(flags.model, tp, workloads, flags.workloads, flags.runs) for tp in flags.tp]
    print(f"The target is {_TARGET:.0%}.")
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
