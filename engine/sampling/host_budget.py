"""How much of rank 0's time each request's grammar and logits processors get.

That work runs inside a step, so all requests wait for it. It may take `_SHARE` of the time that the rest of a step
takes. A row for which there is no time gets no token, and the scheduler tries it again in the next step. That changes
no output, since a token does not depend on the step in which it is sampled.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from shardstep.engine.core.messages import RequestTag, Segment
from shardstep.engine.core.rule import SamplingRule

_SHARE = 0.3
_ORDINARY_SECONDS = 0.0005  # What a row of an everyday grammar may take.
_MAX_EXTRA_SECONDS = 0.4  # A request that arrives during a step waits this much longer.


@dataclass
class _Account:
    """One request's seconds."""

    row_cost: float
    """What its last row took."""
    share: float = 0.0
    """Its part of this step's allowance."""
    savings: float = 0.0


class HostBudget:
    """Any row runs while there is time in hand. After that, a row runs only if its request has saved up for it."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self._accounts: WeakKeyDictionary[RequestTag, _Account] = WeakKeyDictionary()
        self._step_began = clock()
        self._allowance = self._spent = self._balance = 0.0

    def begin_step(self, segments: Sequence[Segment]) -> None:
        began, self._step_began = self._step_began, self._clock()
        self._allowance, self._spent = _SHARE * (self._step_began - began - self._spent), 0.0
        on_host = [segment for segment in segments if segment.samples and segment.rule.runs_on_host]
        requests = {segment.tag: segment.rule for segment in on_host}
        if not requests:
            self._balance = min(self._balance, 0.0) + self._allowance
            return
        accounts = {tag: self._account_of(tag, rule) for tag, rule in requests.items()}
        if len(on_host) == sum(segment.samples for segment in segments):
            # No plain request is waiting. To put off rows that cost as little as any would only waste forward passes.
            cheapest = max(min(account.row_cost for account in accounts.values()), _ORDINARY_SECONDS)
            self._allowance += min(cheapest * len(on_host), _MAX_EXTRA_SECONDS)
            if len(accounts) == 1:
                self._balance = 0.0  # A request that runs alone owes nobody anything.
        self._balance = min(self._balance, 0.0) + self._allowance
        num_of_owner = Counter(tag.owner for tag in accounts)
        for tag, account in accounts.items():
            account.share = self._allowance / len(num_of_owner) / num_of_owner[tag.owner]
            account.savings = min(account.savings + account.share, max(account.row_cost, account.share))

    def allows(self, tag: RequestTag) -> bool:
        if self._balance > 0:
            return True
        account = self._accounts[tag]
        # Requests that have saved up over many steps do not all spend it in the same one.
        is_its_turn = account.row_cost <= account.share or self._spent <= self._allowance
        return is_its_turn and account.savings >= account.row_cost

    @contextmanager
    def charging(self, tag: RequestTag) -> Iterator[None]:
        began = self._clock()
        try:
            yield
        finally:
            account = self._accounts[tag]
            account.row_cost = self._clock() - began
            account.savings -= account.row_cost
            self._spent += account.row_cost
            self._balance -= account.row_cost

    def _account_of(self, tag: RequestTag, rule: SamplingRule) -> _Account:
        if (account := self._accounts.get(tag)) is None:
            account = self._accounts[tag] = _Account(max(rule.grammar_seconds, _ORDINARY_SECONDS))
        return account
