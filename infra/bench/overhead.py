"""What is not the model: a decode step's time outside the kernels, and the time from a command to its first token."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from shardstep import Pool, Sampling
from shardstep.cluster.launch.ray import group
from shardstep.cluster.launch.ray.actor import RankActor

_REQUESTS = 64


class TimedActor(RankActor):
    """Notes, for each step, its start, its tokens and its time in programs of kernels."""

    path: str

    def run(self) -> int:
        from shardstep.engine.kernels.program import Program

        steps, call, launch = [], Program.__call__, self._session.runner.launch

        def timed_call(program: Program, rows: int) -> None:
            began = time.perf_counter()
            call(program, rows)
            steps[-1][2] += time.perf_counter() - began

        def noted_launch(plan):
            steps.append([time.perf_counter(), sum(len(segment.token_ids) for segment in plan.segments), 0])
            return launch(plan)

        Program.__call__, self._session.runner.launch = timed_call, noted_launch
        try:
            return super().run()
        finally:
            Path(self.path).write_text(json.dumps(steps))


def time_steps(model: str) -> None:
    with tempfile.NamedTemporaryFile() as notes:
        group.RankActor = type("TimedActor", (TimedActor,), {"path": notes.name})
        with Pool(model, speculate="off") as pool:
            prompts = [list(range(100 + index, 190 + index)) for index in range(_REQUESTS)]
            pool.generate(prompts, Sampling(max_tokens=128, temperature=0, ignore_eos=True))
        steps = json.load(notes)
    full = [(later[0] - step[0], step[2]) for step, later in pairwise(steps) if step[1] == _REQUESTS]
    whole, inside = map(statistics.mean, zip(*full, strict=True))
    print(
        f"A decode step of {_REQUESTS}: {whole * 1e3:.1f} ms, of which {1 - inside / whole:.1%} is outside the kernels"
    )


def time_command(model: str) -> float:
    command = [Path(sys.executable).with_name("shardstep"), "generate", "Hello", "--model", model, "--max-tokens", "4"]
    began = time.perf_counter()
    with subprocess.Popen([*command, "--temperature", "0"], stdout=subprocess.PIPE) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - began
        process.communicate()
    if process.returncode:
        raise SystemExit("The command failed.")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    time_steps(model)
    print("From the command to its first token:", *(f"{time_command(model):.1f} s" for _ in range(3)))


if __name__ == "__main__":
    main()
