"""A pool's metrics, for Prometheus. No label holds anything that a user sent."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import get_args

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from shardstep.cluster.api.errors import Forbidden, InvalidRequest, KeyRefused, Overloaded, Unavailable
from shardstep.cluster.api.meter import Meter
from shardstep.cluster.api.results import HEALTHY_STATES, FinishReason
from shardstep.cluster.driver import Driver

_SECONDS = [float(f"{step}e{power}") for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6)] + [1000]
_TOKENS = [0, *(2**power for power in range(17))]
_RATIOS = [0.01, 0.02, 0.05, *(tenths / 10 for tenths in range(1, 11))]


class Metrics(Meter):
    def __init__(self, driver: Driver) -> None:
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._driver, self._registry = driver, prometheus.CollectorRegistry()
        self._max_batch_tokens = driver.layout.config.limits.max_batch_tokens
        self._num_prompt = self._num_cached = self._num_completion = 0
        self._queue = self._histogram("queue_time_seconds", "From submission to a request's first step.")
        self._first_token = self._histogram("time_to_first_token_seconds", "From submission to the first token.")
        # A Histogram would cost a token half as much again as all the rest of the driver does.
        self._gap_counts, self._gap_seconds = [0] * (len(_SECONDS) + 1), 0.0
        self._latency = self._histogram("request_latency_seconds", "From submission to a request's end.")
        self._prefilled = self._histogram("step_prefill_tokens", "Tokens that a step prefilled or recomputed.", _TOKENS)
        self._decoded = self._histogram("step_decode_tokens", "Tokens that a step decoded.", _TOKENS)
        self._fill = self._histogram("batch_fill_ratio", "A step's tokens over max_batch_tokens.", _RATIOS)
        self._ended = self._counter("requests", "Requests that have ended.", "finish_reason", get_args(FinishReason))
        codes = [kind.code for kind in (InvalidRequest, Overloaded, Unavailable, KeyRefused, Forbidden)]
        self._refused = self._counter("refusals", "Calls that were refused.", "code", codes)
        self._registry.register(self)
        prometheus.ProcessCollector(namespace="shardstep", registry=self._registry)

    def render(self) -> bytes:
        return prometheus.generate_latest(self._registry)

    def note_start(self, queued: float, num_prompt_tokens: int, num_cached_tokens: int) -> None:
        self._queue.observe(queued)
        self._num_prompt += num_prompt_tokens
        self._num_cached += num_cached_tokens

    def note_first_token(self, elapsed: float) -> None:
        self._first_token.observe(elapsed)

    def note_token(self, gap: float | None) -> None:
        self._num_completion += 1
        if gap is not None:
            self._gap_counts[bisect_left(_SECONDS, gap)] += 1
            self._gap_seconds += gap

    def note_end(self, reason: FinishReason, elapsed: float) -> None:
        self._ended.labels(reason).inc()
        self._latency.observe(elapsed)

    def note_step(self, num_prefilled: int, num_decoded: int) -> None:
        self._prefilled.observe(num_prefilled)
        self._decoded.observe(num_decoded)
        self._fill.observe((num_prefilled + num_decoded) / self._max_batch_tokens)

    def note_refusal(self, code: str) -> None:
        self._refused.labels(code).inc()

    def collect(self) -> Iterator[Metric]:
        """The registry calls this at each scrape, for the values that are read rather than observed."""
        status = self._driver.status()
        is_serving, use = status.state in HEALTHY_STATES, status.pages_in_use / max(status.pages_total, 1)
        cache_bytes = sum(worker.cache_bytes for worker in status.workers)
        for name, text, count in (
            ("prompt_tokens", "Prompt tokens of the requests that have begun.", self._num_prompt),
            ("cached_tokens", "Prompt tokens that the prefix cache supplied.", self._num_cached),
            ("completion_tokens", "Tokens generated.", self._num_completion),
            ("drafted_tokens", "Tokens that were drafted and verified.", status.drafted_tokens),
            ("accepted_tokens", "Drafted tokens that were accepted.", status.accepted_tokens),
            ("preemptions", "Choices that gave up their pages.", status.preemptions),
            ("swaps", "Preempted choices whose pages were swapped out.", status.swaps),
            ("restarts", "Groups that were replaced.", status.restarts),
        ):
            yield CounterMetricFamily(f"shardstep_{name}", text, count)
        for name, text, value in (
            ("serving", "1 while requests are taken and a replica is up.", is_serving),
            ("paused", "1 while the pool is paused or asleep.", status.state in ("paused", "asleep")),
            ("weights_version", "0 at the start, and one more with each update.", status.weights_version),
            ("replicas", "Replicas that are up.", self._driver.fleet.num_serving),
            ("running", "Choices in a batch.", status.running),
            ("waiting", "Choices that wait to join a batch.", status.waiting),
            ("cache_usage_ratio", "The share of pages in use, not counting those kept for prefix hits.", use),
            ("cache_capacity_bytes", "The cache of all ranks, when full.", cache_bytes),
            ("cache_used_bytes", "The part of the cache that is in use.", round(cache_bytes * use)),
            ("prefix_hit_ratio", "Cached over prompt tokens, so far.", self._num_cached / max(self._num_prompt, 1)),
        ):
            yield GaugeMetricFamily(f"shardstep_{name}", text, value)
        phases = GaugeMetricFamily("shardstep_startup_seconds", "Each phase of the start.", labels=["phase"])
        for name, seconds in self._driver.phases.seconds.items():
            phases.add_metric([name], seconds)
        yield phases
        gaps = list(zip(map(floatToGoString, (*_SECONDS, math.inf)), accumulate(self._gap_counts[:]), strict=True))
        yield HistogramMetricFamily(
            "shardstep_time_between_tokens_seconds", "Between two tokens of one choice.", gaps, self._gap_seconds
        )

    def _histogram(self, name: str, text: str, buckets: Sequence[float] = _SECONDS) -> prometheus.Histogram:
        return prometheus.Histogram(f"shardstep_{name}", text, buckets=buckets, registry=self._registry)

    def _counter(self, name: str, text: str, label: str, values: Sequence[str]) -> prometheus.Counter:
        counter = prometheus.Counter(f"shardstep_{name}", text, [label], registry=self._registry)
        for value in values:
            counter.labels(value)  # A series must start at 0, or rate() misses its first increment.
        return counter
