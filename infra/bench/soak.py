"""Streams under random cancels and kills, each compared with its undisturbed run. Exits with 1 if anything differs.

After every fifth kill, a second rank is killed while the group recovers.
"""

import argparse
import json
import random
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import psutil

from adapters import load_random_adapters
from shardstep import Pool, Result, Sampling
from shardstep.cluster.api.results import Choice

_WORDS = ("the", "a", "river", "city", "code", "story", "why", "seven", "old", "winter", "日本", "café", "😀")
_MEMORY_SLACK = 1.1
_TARGET_SECONDS = 5.0


class Job(NamedTuple):
    prompt: str
    sampling: Sampling
    cancel_after: int | None
    """A number of chunks."""


def make_job(rng: random.Random, adapters: list[str]) -> Job:
    extras: list[dict[str, Any]] = [{}, {}, {"n": 2}, {"frequency_penalty": 0.5}, {"stop": [" the ", "ing,"]}]
    sampling = Sampling(
        max_tokens=rng.randint(8, 32),
        temperature=rng.choice([0, 0.8]),
        seed=rng.getrandbits(32),
        logprobs=0,
        adapter=rng.choice([None, *adapters]),
        **rng.choice(extras),
    )
    prompt = " ".join(rng.choices(_WORDS, k=rng.randint(2, 12)))
    return Job(prompt, sampling, rng.randint(0, 6) if rng.random() < 0.15 else None)


def stream(pool: Pool, job: Job) -> Result:
    handle, texts = pool.submit(job.prompt, job.sampling), [""] * (job.sampling.n or 1)
    if job.cancel_after == 0:
        handle.cancel()
    for count, chunk in enumerate(handle, 1):
        texts[chunk.index] += chunk.text
        if count == job.cancel_after:
            handle.cancel()
    result = handle.result()
    if texts != [choice.text for choice in result.choices]:
        raise AssertionError(f"The chunks of {job} do not add up to its result.")
    return result


def stream_all(pool: Pool, jobs: list[Job], at_once: int) -> list[Result]:
    with ThreadPoolExecutor(at_once) as threads:
        return list(threads.map(lambda job: stream(pool, job), jobs))


def agrees(job: Job, result: Result, expected: Result) -> bool:
    """A choice that was cancelled on purpose must be a beginning of its undisturbed one."""

    def bits(choice: Choice) -> list[tuple[int, float]]:
        return list(zip(choice.token_ids, choice.logprobs or (), strict=True))

    return result.error is None and all(
        bits(found) == bits(whole)[: len(found.token_ids)]
        if found.finish_reason == "cancelled" and job.cancel_after is not None
        else replace(found, timestamps=None) == replace(whole, timestamps=None)
        for found, whole in zip(result.choices, expected.choices, strict=True)
    )


def kill_a_rank(pool: Pool, rng: random.Random, kills_twice: bool = False) -> float:
    """Under a stream of its own, and perhaps another as the group recovers. Returns that stream's longest pause."""
    handle = pool.submit("Once upon a time", Sampling(max_tokens=48, ignore_eos=True, timestamps=True))
    status = pool.status()
    next(iter(handle))
    first, *others = (psutil.Process(worker.pid) for worker in rng.sample(status.workers, len(status.workers)))
    first.kill()
    if kills_twice and others:
        time.sleep(rng.uniform(0, 0.5))
        with suppress(psutil.NoSuchProcess):
            others[0].kill()
    result = handle.result()
    while pool.status().restarts == status.restarts and pool.status().state != "failed":
        time.sleep(0.01)  # A tiny model may have finished first.
    pool.submit("a", Sampling(max_tokens=1), priority=-1).result()
    if result.error:
        raise SystemExit(result.error.message)
    return max(later - earlier for earlier, later in pairwise(result.choices[0].timestamps or ()))


def measure(pool: Pool) -> dict[str, int]:
    time.sleep(2)  # For the last cancels to reach the ranks.
    driver, status = psutil.Process(), pool.status()
    ranks = [psutil.Process(worker.pid) for worker in status.workers]
    family = driver.children(recursive=True)
    return {
        "driver_mib": driver.memory_info().rss >> 20,
        "ranks_mib": sum(rank.memory_info().rss for rank in ranks) >> 20,
        "driver_descriptors": driver.num_fds(),
        "rank_descriptors": sum(rank.num_fds() for rank in ranks),
        "driver_python_threads": threading.active_count(),
        "processes": sum(process.status() != psutil.STATUS_ZOMBIE for process in family),
        "pages_in_use": status.pages_in_use,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tp", type=int, default=2)
    parser.add_argument("--streams", type=int, default=2000)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--at-once", type=int, default=32)
    parser.add_argument("--quantize")
    parser.add_argument("--draft-model")
    parser.add_argument("--adapters", type=int, default=0, help="How many random ones the streams choose from.")
    args, rng = parser.parse_args(), random.Random(0)
    names = list(map(str, range(args.adapters)))
    jobs = [make_job(rng, names) for _ in range(args.streams)]
    with Pool(args.model, tp=args.tp, cache_tokens=2048, quantize=args.quantize, draft_model=args.draft_model) as pool:
        if names:
            load_random_adapters(pool, args.model, names)
        whole_jobs, num_warming = [job._replace(cancel_after=None) for job in jobs], len(jobs) // 10
        expected = stream_all(pool, whole_jobs[:num_warming], args.at_once)
        warm = measure(pool)
        expected += stream_all(pool, whole_jobs[num_warming:], args.at_once)
        before, pauses = measure(pool), []
        with ThreadPoolExecutor(args.at_once) as threads:
            outcomes = [threads.submit(stream, pool, job) for job in jobs]
            for kill in range(args.kills):
                outcomes[kill * len(jobs) // (args.kills + 1)].result()
                time.sleep(rng.uniform(0, 0.3))
                pauses.append(kill_a_rank(pool, rng, kills_twice=kill % 5 == 2))
            results = [outcome.result() for outcome in outcomes]
        after, restarts = measure(pool), pool.status().restarts
        alone = [kill_a_rank(pool, rng) for _ in range(min(args.kills, 5))]
    report = {
        "streams": len(results),
        "cancelled": sum(any(choice.finish_reason == "cancelled" for choice in each.choices) for each in results),
        "differing": sum(not agrees(*trio) for trio in zip(jobs, results, expected, strict=True)),
        "restarts": restarts,
        "grown": [
            name for name, size in before.items() if after[name] > size * (_MEMORY_SLACK if "mib" in name else 1)
        ],
        "warm": warm,
        "before": before,
        "after": after,
    }
    for name, seconds in (("seconds_to_next_token_under_load", pauses), ("seconds_to_next_token_alone", alone)):
        report[name] = (
            {"median": round(statistics.median(seconds), 1), "most": round(max(seconds), 1)} if seconds else {}
        )
    # The last ranks are young, so a leak of theirs would show only over the undisturbed run.
    report["grown"] += ["ranks_mib, undisturbed"] * (before["ranks_mib"] > warm["ranks_mib"] * _MEMORY_SLACK)
    report["is_quick"] = max(alone, default=0) <= _TARGET_SECONDS
    print(json.dumps(report, indent=2))
    return 1 if report["differing"] or report["grown"] or restarts < args.kills or not report["is_quick"] else 0


if __name__ == "__main__":
    sys.exit(main())
