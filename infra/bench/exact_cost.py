"""What exact results cost on a CPU: our kernels against a build in which the compiler may reorder and fuse floats.

`exact=False` runs the same kernels as `exact=True`, so that freedom is all that they give up. The difference is smaller
than a shared machine's drift, so both pools stay open and take turns at short jobs.
"""

import argparse
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

_FREEDOMS = "-ffp-contract=fast -fassociative-math -freciprocal-math -fno-signed-zeros -fno-trapping-math"
_JOBS = {"one request": (1, 8, 24), "batch": (32, 4, 8), "prefill": (1, 400, 1)}
"""Requests, and the prompt and output tokens of each."""


def serve(model: str, environment: dict[str, str], jobs: Connection) -> None:
    os.environ.update(environment)
    from shardstep import Pool, Sampling

    with Pool(model, prefix_cache=False, speculate="off") as pool:
        while job := jobs.recv():
            count, length, max_tokens = job
            prompts = [random.Random(seed).choices(range(100), k=length) for seed in range(count)]
            start = time.perf_counter()
            pool.generate(prompts, Sampling(temperature=0, ignore_eos=True, max_tokens=max_tokens))
            jobs.send(time.perf_counter() - start)


def compare(model: str, environments: list[dict[str, str]], turns: int) -> None:
    """Prints how much longer the first takes than each of the others."""
    pipes = [multiprocessing.Pipe() for _ in environments]
    for environment, (_, theirs) in zip(environments, pipes, strict=True):
        multiprocessing.Process(target=serve, args=(model, environment, theirs)).start()
        theirs.close()

    def seconds(index: int, job: tuple[int, int, int]) -> float:
        pipes[index][0].send(job)
        return float(pipes[index][0].recv())

    for name, job in _JOBS.items():
        orders = [random.sample(range(len(pipes)), len(pipes)) for _ in range(turns + 1)]
        _, *times = [{index: seconds(index, job) for index in order} for order in orders]
        for other in range(1, len(pipes)):
            low, middle, high = statistics.quantiles([turn[0] / turn[other] - 1 for turn in times])
            print(f"{name}: {middle:+.1%} (quartiles {low:+.1%} and {high:+.1%})", flush=True)
    for ours, _ in pipes:
        ours.send(None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--turns", type=int, default=20)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        free = Path(folder) / "c++"
        free.write_text(f'#!/bin/sh\nexec {os.environ.get("CXX", "c++")} "$@" {_FREEDOMS}\n')
        free.chmod(0o755)
        compare(args.model, [{}, {"CXX": str(free)}], args.turns)


if __name__ == "__main__":
    main()
