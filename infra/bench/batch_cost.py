"""What a batch job costs: the driver's memory as the input grows, and its time against `Pool.generate`."""

import argparse
import json
import multiprocessing
import resource
import statistics
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from shardstep import Sampling
from shardstep.cluster.api.options import DEFAULT_MODEL, resolve_options
from shardstep.cluster.batch.job import run_job
from shardstep.cluster.batch.spec import JobSpec
from shardstep.cluster.cli.main import run
from shardstep.cluster.driver import Driver
from workloads import build_workloads

_TINY = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}


def save_tiny_model(folder: Path) -> None:
    import transformers

    transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=2, **_TINY)).save_pretrained(folder)


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def run_driver(arguments: list[str]) -> float:
    """The command, in this process. Returns its peak resident memory in MiB, which leaves out Ray's and the ranks'."""
    if code := run(arguments):
        raise SystemExit(code)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def in_new_process(work: Any, argument: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, argument).result()


def measure_memory(args: argparse.Namespace, folder: Path) -> None:
    in_new_process(save_tiny_model, folder / "model")  # A child's peak starts from its parent's.
    print("| Rows | Input, MiB | Driver's peak, MiB |\n|---|---|---|")
    for count in args.rows:
        source, target = folder / f"{count}.jsonl", folder / f"{count}-out.{args.output}"
        rows = ({"id": f"row-{i}", "token_ids": [*f"{i:032}".encode()], "note": f"{i:0800}"} for i in range(count))
        write_rows(source, rows)
        flags = ["--model", str(folder / "model"), "--device", "cpu", "--max-tokens", "4", "--cache-tokens", "16384"]
        peak = in_new_process(run_driver, ["batch", str(source), str(target), *flags])
        print(f"| {count:,} | {source.stat().st_size / 2**20:.0f} | {peak:.0f} |", flush=True)


def measure_speed(args: argparse.Namespace, folder: Path) -> None:
    """On one pool, without a prefix cache: with one, each run would find the prompts of the last."""
    requests = build_workloads(args.model, args.questions, args.examples)["chat"][: args.requests]
    source, greedy = folder / "chat.jsonl", {"temperature": 0, "ignore_eos": True}
    write_rows(source, ({"token_ids": each["prompt"], "max_tokens": each["max_tokens"]} for each in requests))
    options = resolve_options({"model": args.model, "tp": args.tp, "prefix_cache": False})
    spec = JobSpec(str(source), str(folder / "out.jsonl"), options, Sampling(**greedy), overwrite=True)
    with Driver(options) as driver:

        def generate() -> int:
            samplings = [Sampling(max_tokens=each["max_tokens"], **greedy) for each in requests]
            results = driver.generate([each["prompt"] for each in requests], samplings)
            return sum(result.usage.completion_tokens for result in results)

        ways = {"generate": generate, "batch": lambda: run_job(spec, lambda: nullcontext(driver)).tokens}
        rates: dict[str, list[float]] = {name: [] for name in ways}
        driver.generate([each["prompt"] for each in requests[:8]], Sampling(max_tokens=8))
        for _ in range(args.repeats):
            for name, way in ways.items():
                began, num_tokens = time.perf_counter(), way()
                assert num_tokens == sum(each["max_tokens"] for each in requests)
                rates[name].append(num_tokens / (time.perf_counter() - began))
    medians = {name: statistics.median(each) for name, each in rates.items()}
    for name, each in rates.items():
        print(f"{name}: {medians[name]:,.0f} tokens/s (runs: {', '.join(f'{rate:,.0f}' for rate in each)})")
    print(f"batch runs at {medians['batch'] / medians['generate']:.1%} of the speed of generate")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    measures = parser.add_subparsers(required=True)
    memory, speed = measures.add_parser("memory"), measures.add_parser("speed")
    memory.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000])
    memory.add_argument("--output", choices=("jsonl", "parquet"), default="jsonl")
    memory.set_defaults(measure=measure_memory)
    speed.add_argument("questions", type=Path, help="GSM8K's test rows, as JSON Lines")
    speed.add_argument("examples", type=Path, help="at least five of its training rows")
    speed.add_argument("--model", default=DEFAULT_MODEL)
    speed.add_argument("--tp", type=int, default=1)
    speed.add_argument("--repeats", type=int, default=3)
    speed.add_argument("--requests", type=int, help="only the first so many, for a trial")
    speed.set_defaults(measure=measure_speed)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        args.measure(args, Path(folder))


if __name__ == "__main__":
    main()
