"""Driving a pool or a server at given arrival rates. Times are the client's, and count from when a request was due."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, pairwise

from shardstep.cluster.api.errors import Overloaded, error_of
from shardstep.cluster.api.frontend import Frontend
from shardstep.engine.core.sampling import Sampling

logger = logging.getLogger(__name__)

PERCENTILES = (50, 90, 99)
_SHARES_OF_CAPACITY = (0.25, 0.5, 0.75)
_TOKEN_IDS = range(10, 100)  # Every vocabulary has these ids.


@dataclass(frozen=True)
class Workload:
    num_requests: int
    prompt_tokens: int
    max_tokens: int
    seed: int
    """The seed of the arrival times. Prompts are not seeded, so that none is found in the prefix cache."""


@dataclass(frozen=True)
class Figures:
    """Times are in seconds, by percentile."""

    rate: float | None
    """Requests a second that were offered. None is all at once."""
    completed: int
    refused: int
    requests_per_second: float
    tokens_per_second: float
    first_token: dict[str, float | None]
    between_tokens: dict[str, float | None]
    latency: dict[str, float | None]


def run_bench(frontend: Frontend, workload: Workload, rates: Sequence[float]) -> list[Figures]:
    """Measure at each rate. Without rates, a burst finds the capacity, and fractions of that are measured."""

    def measure(rate: float) -> Figures:
        arrival = f"at {rate:.3g} a second" if math.isfinite(rate) else "at once"
        logger.info("Sending %d requests %s.", workload.num_requests, arrival)
        return asyncio.run(_measure(frontend, workload, rate))

    asyncio.run(_send(frontend, workload, time.monotonic()))  # Warms up, and finds a bad size early.
    if rates:
        return [measure(rate) for rate in sorted(rates)]
    burst = measure(math.inf)
    return [*(measure(share * burst.requests_per_second) for share in _SHARES_OF_CAPACITY if burst.completed), burst]


async def _measure(frontend: Frontend, workload: Workload, rate: float) -> Figures:
    arrivals, began = random.Random(workload.seed), time.monotonic()
    due_times = accumulate((arrivals.expovariate(rate) for _ in range(workload.num_requests - 1)), initial=began)
    answers = await asyncio.gather(*(_send(frontend, workload, due) for due in due_times))
    seconds, served = time.monotonic() - began, [times for times in answers if times]
    return Figures(
        rate=rate if math.isfinite(rate) else None,
        completed=len(served),
        refused=workload.num_requests - len(served),
        requests_per_second=len(served) / seconds,
        tokens_per_second=sum(map(len, served)) / seconds,
        first_token=_percentiles([times[0] for times in served]),
        between_tokens=_percentiles([later - earlier for times in served for earlier, later in pairwise(times)]),
        latency=_percentiles([times[-1] for times in served]),
    )


async def _send(frontend: Frontend, workload: Workload, due: float) -> list[float]:
    """Returns the seconds from `due` to each token. A request that was refused has none."""
    await asyncio.sleep(due - time.monotonic())
    prompt, times = random.choices(_TOKEN_IDS, k=workload.prompt_tokens), []
    sampling = Sampling(max_tokens=workload.max_tokens, temperature=0, ignore_eos=True, n=1)
    with suppress(Overloaded):
        async for chunk in await asyncio.to_thread(frontend.stream, prompt, sampling):
            if chunk.error:
                raise error_of(chunk.error.code, chunk.error.message)
            times += [time.monotonic() - due] * len(chunk.token_ids)
    return times


def _percentiles(values: list[float]) -> dict[str, float | None]:
    """Percentiles by the nearest-rank method."""
    ordered = sorted(values)
    return {
        f"p{share}": ordered[math.ceil(len(ordered) * share / 100) - 1] if ordered else None for share in PERCENTILES
    }
