"""Check and time Shardstep at one setting, for infra/gpu-check. gpu_workload.py says what the figures mean."""

import argparse
import hashlib
import json
import os
import signal
import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpu_workload import SIZES, Figures, Requests, Size, measure_decoding, measure_throughput, print_figures
from shardstep import Pool, Result, Sampling
from shardstep.cluster.api.options import Options
from shardstep.cluster.models.resolve import resolve_model
from shardstep.cluster.replicas.channel import Channel
from shardstep.cluster.startup import group_config
from shardstep.engine.core.messages import Admit, Report
from shardstep.engine.core.rule import SamplingRule
from shardstep.worker.config import RankPlacement
from shardstep.worker.rank import Rank
from shardstep.worker.wire import Stop

_MAX_DIFFERENCE = 0.15  # As a share of the spread of the logprobs. Both sides round to bf16, in different places.


class PoolEngine:
    def __init__(self, model: str, **options: Any) -> None:
        self._pool = Pool(model, speculate="off", **options)
        layout = self._pool._driver.layout
        self.ready, self.step_tokens = layout.first[0], layout.config.limits.max_batch_tokens

    def score(self, prompt: list[int]) -> list[Any]:
        return (self._answer(prompt, Sampling(max_tokens=1, prompt_logprobs=0)).prompt_logprobs or [])[1:]

    def generate(self, requests: Requests) -> int:
        results = self._pool.generate([prompt for prompt, _ in requests], [_greedy(length) for _, length in requests])
        return sum(_checked(result).usage.completion_tokens for result in results)

    def time_decoding(self, prompt: list[int], length: int) -> float:
        timings = self._answer(prompt, _greedy(length)).timings
        return timings.total - (timings.first_token or 0)

    def survive_a_kill(self, prompt: list[int], length: int) -> Figures:
        """Kills the last rank after the first token of an answer."""
        sampling = Sampling(max_tokens=length, ignore_eos=True, temperature=1, seed=1, logprobs=0)
        (undisturbed,) = self._answer(prompt, sampling).choices
        before, handle = self._pool.status(), self._pool.submit(prompt, sampling)
        next(iter(handle))
        os.kill(before.workers[-1].pid, signal.SIGKILL)
        result, after = _checked(handle.result()), self._pool.status()
        if (before.restarts, after.restarts) != (0, 1) or len(result.choices[0].token_ids) != length:
            raise RuntimeError(f"One kill gave {after.restarts} restarts and {result.usage.completion_tokens} tokens.")
        if after.exact and result.choices != [undisturbed]:
            raise RuntimeError("The answer changed when a rank was killed, though results are meant to be exact.")
        bits = hashlib.sha256(repr((undisturbed.token_ids, undisturbed.logprobs)).encode()).hexdigest()[:16]
        return {"seconds_with_a_kill": round(result.timings.total, 1)} | ({"bits": bits} if after.exact else {})

    def close(self) -> None:
        self._pool.close(drain=False)

    def _answer(self, prompt: list[int], sampling: Sampling) -> Result:
        return _checked(self._pool.submit(prompt, sampling).result())


class RankEngine:
    """For a machine without Ray: one rank on a thread, driven over its socket as a pool would, but for text."""

    def __init__(self, model: str, **given: Any) -> None:
        options, rank = Options(**given), Rank()
        resolved, on_gpu = resolve_model(model, options), options.device == "cuda"
        resolved.files.fetch_weights()
        config = group_config(resolved, options, on_gpu)
        rendezvous = rank.assign(config, RankPlacement(0, "127.0.0.1", (0,), gpu=0 if on_gpu else None), [], False)
        assert rendezvous
        self.step_tokens = rank.inspect().step_tokens
        config = replace(config, limits=replace(config.limits, max_batch_tokens=self.step_tokens))
        self.ready = rank.warm_up(rank.load(config, rendezvous))
        self._channel, self._next_id = Channel(rendezvous), 0
        self._reports = self._channel.reports()
        self._thread = threading.Thread(target=rank.run, daemon=True)
        self._thread.start()

    def score(self, prompt: list[int]) -> list[Any]:
        reports = self._run([(prompt, 1)], num_prompt_alternatives=0)
        return [scored.sample.logprob for report in reports for scored in report.scored]

    def generate(self, requests: Requests) -> int:
        return sum(len(report.outputs) for report in self._run(requests))

    def time_decoding(self, prompt: list[int], length: int) -> float:
        times = [time.perf_counter() for report in self._run([(prompt, length)]) if report.outputs]
        return times[-1] - times[0]

    def close(self) -> None:
        self._channel.send(Stop.ABORT)
        self._channel.close()
        self._thread.join()

    def _run(self, requests: Requests, **rule: Any) -> Iterator[Report]:
        for prompt, length in requests:
            self._channel.send(Admit(self._next_id, prompt, len(prompt), len(prompt) + length, SamplingRule(**rule)))
            self._next_id += 1
        num_open = len(requests)
        while num_open:
            yield (report := next(self._reports))
            num_open -= sum(output.finish_reason is not None for output in report.outputs)


def check_and_time(size: Size, arguments: argparse.Namespace) -> Iterator[Figures]:
    reference, start = json.loads((arguments.folder / "reference.json").read_text()), time.perf_counter()
    options = {"tp": arguments.tp, "exact": arguments.exact, "device": size.device}
    options |= {"cache_tokens": 4096} if size.device == "cpu" else {}
    engine: PoolEngine | RankEngine
    engine = (RankEngine if arguments.without_ray else PoolEngine)(
        arguments.trained or str(arguments.folder), **options
    )
    with closing(engine):
        described = ("kernels", "passed_over", "collectives", "splits_rows", "has_graphs")
        yield {name: getattr(engine.ready, name) for name in described}
        yield {"max_batch_tokens": engine.step_tokens, "start_seconds": round(time.perf_counter() - start, 1)}
        pairs = zip(engine.score(reference["prompt"]), reference["logprobs"], strict=True)
        difference = statistics.mean(abs(found - expected) for found, expected in pairs)
        yield {"mean_logprob_difference": round(difference, 4)}
        if not difference < _MAX_DIFFERENCE * statistics.stdev(reference["logprobs"]):
            raise RuntimeError(f"The logprobs differ from those of transformers, by {difference:.3g} on average.")
        if not arguments.trained:
            yield measure_decoding(size, engine.time_decoding)
            yield measure_throughput(size, engine.generate)
        if arguments.kill and isinstance(engine, PoolEngine):
            yield engine.survive_a_kill(reference["prompt"], size.killed_tokens)


def _greedy(length: int) -> Sampling:
    return Sampling(temperature=0, max_tokens=length, ignore_eos=True)


def _checked(result: Result) -> Result:
    if result.error:
        raise RuntimeError(result.error.message)
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("folder", type=Path, help="what gpu_model.py has written")
    parser.add_argument("--trained", help="check this model, of which the folder has only the reference")
    parser.add_argument("--tp", type=int, default=1)
    for flag in ("--exact", "--kill", "--without-ray"):
        parser.add_argument(flag, action="store_true")
    parsed = parser.parse_args()
    print_figures(check_and_time(SIZES[parsed.size], parsed))
