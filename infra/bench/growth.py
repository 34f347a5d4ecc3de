"""How time and memory grow with the job, and how many tokens a second a scheduler and a driver can carry.

The model costs next to nothing, and its window keeps that so at any length. Its tokeniser is a real one.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy
import psutil

from engines import serving
from shardstep import Client, Pool, Sampling

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FUSSY = {"stop": ["\n\nQuestion:", "the end of it"], "repetition_penalty": 1.1, "frequency_penalty": 0.1, "seed": 1}


@dataclass(frozen=True)
class Job:
    title: str
    requests: int
    tokens: int
    running: int
    pages: int = 100_000
    sampling: dict[str, Any] = field(default_factory=lambda: {"temperature": 0})
    over_grpc: bool = False
    vocabulary: int = 1024
    fills_cache: bool = False
    """With other prompts first, so that the job evicts from a full prefix index. Small pages make that quick."""

    @property
    def page_size(self) -> int:
        return 2 if self.fills_cache else 16


# The jobs of a list take turns, so that a change in the machine's pace touches them alike.
JOBS = [
    [Job(f"{count:,} waiting, 32 running", count, 16, 32) for count in (1000, 10_000)],
    [Job(f"{count:,} running", count, 200, count) for count in (100, 1000)],
    [Job("100 running, over gRPC", 100, 200, 100, over_grpc=True)],
    [Job(f"A full cache of {n:,} pages", 256, 200, 256, n, fills_cache=True) for n in (100_000, 1_000_000)],
    # Penalties cost in proportion to the distinct tokens so far, which a small vocabulary would cap.
    [Job(f"{n:,} tokens, stop strings and penalties", 8, n, 8, sampling=_FUSSY, vocabulary=49152) for n in (800, 8000)],
]


def save_model(folder: str, vocabulary: int) -> None:
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.MistralConfig(
        vocab_size=vocabulary, sliding_window=64, num_key_value_heads=1, max_position_embeddings=8192, **sizes
    )
    transformers.MistralForCausalLM(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)


@contextmanager
def started(folder: str, job: Job) -> Iterator[tuple[Pool | Client, int | None]]:
    """Also yields the driver's process id, unless it is this process."""
    options = {"max_batch_requests": job.running, "max_batch_tokens": 2048, "cache_tokens": job.page_size * job.pages}
    options |= {"model": folder, "cpus_per_rank": 1, "page_size": job.page_size}
    if job.over_grpc:
        with serving(speculate="off", **options) as (pid, address), Client(address) as client:
            yield client, pid
    else:
        with Pool(speculate="off", **options) as pool:
            yield pool, None


class Trial:
    """One job on its own pool."""

    def __init__(self, job: Job, pool: Pool | Client, driver: int | None) -> None:
        self.job, self.pool = job, pool
        self.processes = [psutil.Process(pool.status().workers[0].pid), psutil.Process(driver)]
        self.idle_bytes, self.growth, self.runs = self.sizes()[0], numpy.zeros(2), []
        if job.fills_cache:
            count = job.pages * job.page_size // 1000 + 1
            self.generate([[n // 1000, n % 1000] * 500 for n in range(count)], Sampling(max_tokens=1))

    def sizes(self) -> numpy.ndarray:
        return numpy.array([process.memory_info().rss for process in self.processes])

    def clocks(self) -> numpy.ndarray:
        return numpy.array([time.perf_counter(), *(sum(process.cpu_times()[:2]) for process in self.processes)])

    def generate(self, prompts: list[list[int]], sampling: Sampling) -> numpy.ndarray:
        """Microseconds a token on the clock, and in each process."""
        sizes, began = self.sizes(), self.clocks()
        num_tokens = sum(result.usage.completion_tokens for result in self.pool.generate(prompts, sampling))
        seconds = self.clocks() - began
        self.growth += self.sizes() - sizes
        return seconds / num_tokens * 1e6

    def run(self) -> None:
        job, turn = self.job, len(self.runs)
        prompts = [[300 + turn, index // 1000, index % 1000, *range(400, 429)] for index in range(job.requests)]
        self.runs.append(self.generate(prompts, Sampling(max_tokens=job.tokens, ignore_eos=True, **job.sampling)))

    def print_row(self) -> None:
        times = [f"{each:.1f}" for each in numpy.median(self.runs, axis=0)]
        sizes = [f"{size / 2**20:.0f}" for size in (self.idle_bytes, *self.growth)]
        print(f"| {self.job.title} | {' | '.join(times + sizes)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    print(
        "| Job | A token, µs | Rank's CPU | Driver's CPU | Rank, MiB | Its growth | Driver's growth |\n"
        + "|---" * 7
        + "|"
    )
    for jobs in JOBS:
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            save_model(folder, jobs[0].vocabulary)
            trials = [Trial(job, *stack.enter_context(started(folder, job))) for job in jobs]
            for thread in trials[-1].processes[0].threads():  # Cores differ too, so the ranks take turns on one.
                os.sched_setaffinity(thread.id, trials[0].processes[0].cpu_affinity())
            for trial in trials * args.repeats:
                trial.run()
            for trial in trials:
                trial.print_row()


if __name__ == "__main__":
    main()
