"""What exact results cost on a CPU: our kernels against a build in which the compiler may reorder and fuse floats.

`exact=False` runs the same kernels as `exact=True`, so that freedom is all that they give up.
"""

import argparse
import os
import statistics
import tempfile
from pathlib import Path

from compare import Entrant, run
from workloads import NAMES, build_workloads

_FREEDOMS = "-ffp-contract=fast -fassociative-math -freciprocal-math -fno-signed-zeros -fno-trapping-math"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path)
    parser.add_argument("examples", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    workloads = build_workloads(args.model, args.questions, args.examples)
    rates: dict[tuple[str, str], list[float]] = {}
    with tempfile.TemporaryDirectory() as folder:
        compiler, free = os.environ.get("CXX", "c++"), Path(folder) / "c++"
        free.write_text(f'#!/bin/sh\nexec {compiler} "$@" {_FREEDOMS}\n')
        free.chmod(0o755)
        for build, command in [("exact", compiler), ("free", str(free))] * args.repeats:
            os.environ["CXX"] = command
            for workload, rate in run(Entrant(build, "shardstep"), args.model, workloads):
                rates.setdefault((build, workload), []).append(rate)
    for workload in NAMES:
        exact, free_rates = rates["exact", workload], rates["free", workload]
        cost = 1 - statistics.median(exact) / statistics.median(free_rates)
        print(f"{workload}: exact {[round(r) for r in exact]}, free {[round(r) for r in free_rates]}, cost {cost:.1%}")


if __name__ == "__main__":
    main()
