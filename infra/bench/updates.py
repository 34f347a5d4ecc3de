"""Updates of a pool's weights: their time, or with --kills their safety. Exits with 1 if a target is missed."""

import argparse
import json
import os
import random
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from shardstep import Pool, Result, Sampling

_TARGET_RATIO = 2.0
_PROMPT, _SAMPLING = list(range(1, 41)), Sampling(max_tokens=8, seed=0, logprobs=0, ignore_eos=True)
_NUM_VARIANTS = 3


def measure(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def write_and_read(tensors: dict[str, Tensor], folder: str | None) -> float:
    """The seconds that their bytes take into a new file, and back into one buffer. Nothing waits for the disk."""
    arrays = [tensor.view(-1).view(torch.uint8).numpy() for tensor in tensors.values()]
    buffer = memoryview(bytearray(max(map(len, arrays))))
    with tempfile.TemporaryFile(dir=folder) as file:
        seconds = measure(lambda: [file.write(array.data) for array in arrays])
        file.seek(0)
        return seconds + measure(lambda: [file.readinto(buffer[: len(array)]) for array in arrays])


def time_updates(pool: Pool, tensors: dict[str, Tensor], rounds: int, folder: str | None) -> dict[str, Any]:
    pairs = [(write_and_read(tensors, folder), measure(lambda: pool.update_weights(tensors))) for _ in range(rounds)]
    floor, update = map(statistics.median, zip(*pairs, strict=True))
    return {
        "gigabytes": round(sum(tensor.nbytes for tensor in tensors.values()) / 1e9, 2),
        "seconds_to_write_and_read": [round(each, 2) for each, _ in pairs],
        "seconds_to_update": [round(each, 2) for _, each in pairs],
        "seconds_to_sleep": round(measure(pool.sleep), 2),
        "seconds_to_wake": round(measure(pool.wake), 2),
        "ratio": round(update / floor, 2),
        "passed": update <= _TARGET_RATIO * floor,
    }


def kill_during_updates(pool: Pool, tensors: dict[str, Tensor], num_kills: int) -> dict[str, Any]:
    """Requests run all the while. Each must have the bits that its version gave before any kill."""
    rng, results, has_ended = random.Random(0), list[Result](), threading.Event()

    def update(version: int) -> None:
        """Every tensor differs between any two variants, so that a mix would show."""
        scale = 1 + version % _NUM_VARIANTS / 16
        assert pool.update_weights((name, tensor * scale) for name, tensor in tensors.items()) == version

    def ask() -> Result:
        return pool.submit(_PROMPT, _SAMPLING).result()

    def keep_asking() -> None:
        while not has_ended.is_set():
            results.append(ask())

    expected, version = {}, 0
    for version in range(1, _NUM_VARIANTS + 1):
        update(version)
        expected[version % _NUM_VARIANTS] = ask().choices
    with ThreadPoolExecutor() as threads:
        asking, num_inside = threads.submit(keep_asking), 0
        try:
            for _ in range(num_kills):
                seconds = measure(partial(update, version + 1))
                status, version = pool.status(), version + 2
                updating = threads.submit(update, version)
                time.sleep(rng.uniform(0, seconds))
                os.kill(rng.choice(status.workers).pid, signal.SIGKILL)
                num_inside += not updating.done()
                updating.result()
                while pool.status().restarts == status.restarts:
                    time.sleep(0.01)
                results.append(ask())
        finally:
            has_ended.set()
        asking.result()
    differing = sum(each.choices != expected[each.weights_version % _NUM_VARIANTS] for each in results)
    are_distinct = len({str(choices) for choices in expected.values()}) == _NUM_VARIANTS
    return {
        "restarts": pool.status().restarts,
        "kills_before_the_update_returned": num_inside,
        "results": len(results),
        "differing": differing,
        "passed": are_distinct and not differing and pool.status().restarts == num_kills,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--tp", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--kills", type=int, default=0, help="Kill a rank at a random moment of this many updates.")
    parser.add_argument("--update-dir")
    args = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype="auto")
    tensors = {name: tensor.detach().clone() for name, tensor in model.named_parameters()}
    del model
    with Pool(args.model, tp=args.tp, cache_tokens=1024, update_dir=args.update_dir) as pool:
        if args.kills:
            report = kill_during_updates(pool, tensors, args.kills)
        else:
            report = time_updates(pool, tensors, args.rounds, args.update_dir)
    print(json.dumps(report, indent=2))
    return 0 if report["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
