"""How long a warm start takes, and how long a killed rank pauses a stream, each against `import torch`."""

import argparse
import os
import resource
import signal
import statistics
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

from shardstep import Pool, Sampling

_START_TARGET, _PAUSE_TARGET = 3.0, 0.6
_TOKENS, _TOKENS_BEFORE_KILL = 48, 16


def time_command(*command: object) -> tuple[float, float]:
    """Seconds until it has exited, and the CPU seconds of the processes that were waited for."""
    before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
    seconds, after = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
    return seconds, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def time_import() -> float:
    return time_command(sys.executable, "-c", "import torch")[0]


def time_starts(model: str, runs: int) -> bool:
    command = (Path(sys.executable).with_name("shardstep"), "generate", "Hello", "--model", model, "--max-tokens", 1)
    time_command(*command)  # It fills the caches.
    imports, starts = zip(*((time_import(), time_command(*command)) for _ in range(runs)), strict=True)
    print(f"A start takes {statistics.median(cpu for _, cpu in starts):.2f} s of CPU time.")
    return report("A warm start", [seconds for seconds, _ in starts], imports, _START_TARGET)


def time_pause(pool: Pool, rank: int, sampling: Sampling, expected: list[int]) -> float:
    """The longest wait for a token of a stream under which the rank is killed."""
    pid, restarts, times = pool.status().workers[rank].pid, pool.status().restarts, []
    handle = pool.submit("Once upon a time", sampling)
    for _ in handle:
        times.append(time.perf_counter())
        if len(times) == _TOKENS_BEFORE_KILL:
            os.kill(pid, signal.SIGKILL)
    if handle.result().choices[0].token_ids != expected or pool.status().restarts != restarts + 1:
        raise SystemExit("The stream changed, or the kill did not cause one restart.")
    return max(later - earlier for earlier, later in pairwise(times))


def time_pauses(model: str, runs: int, tp: int, rest: float) -> bool:
    sampling, imports, pauses = Sampling(max_tokens=_TOKENS, ignore_eos=True, seed=0), [], []
    with Pool(model, tp=tp, speculate="off") as pool:
        expected = pool.submit("Once upon a time", sampling).result().choices[0].token_ids
        for run in range(runs):
            time.sleep(rest)
            imports.append(time_import())
            pauses.append(time_pause(pool, run % tp, sampling, expected))
    return report(f"The pause after a kill at tp={tp}", pauses, imports, _PAUSE_TARGET)


def report(what: str, seconds: "list[float]", imports: "list[float] | tuple[float, ...]", target: float) -> bool:
    own, theirs = statistics.median(seconds), statistics.median(imports)
    print(
        f"{what}: {own:.2f} s ({min(seconds):.2f} to {max(seconds):.2f}), which is {own / theirs:.2f} times the "
        f"{theirs:.2f} s of `import torch`. The target is {target:g}."
    )
    return own <= target * theirs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", choices=("start", "pause"))
    parser.add_argument("--runs", type=int, default=4)
    parser.add_argument("--tp", type=int, default=2, help="For the pause. Each rank is killed in turn.")
    parser.add_argument("--rest", type=float, default=8, help="Seconds between kills, in which a new spare starts.")
    flags = parser.parse_args()
    is_met = flags.only == "pause" or time_starts(flags.model, flags.runs)
    is_met &= flags.only == "start" or time_pauses(flags.model, flags.runs, flags.tp, flags.rest)
    sys.exit(0 if is_met else 1)


if __name__ == "__main__":
    main()
