"""The bounds on what a pool takes in: how many requests wait, and how much memory the open ones hold."""

import math
from collections import Counter
from collections.abc import Iterable

from shardstep.cluster.api.errors import Overloaded
from shardstep.engine.core.messages import Admit

MAX_OPEN_BYTES = 1 << 30
_SMALL_BYTES = 64 << 10
# What the driver, its server and one rank hold together, roughly.
_REQUEST_BYTES, _CHOICE_BYTES, _TOKEN_BYTES, _BIAS_BYTES, _STOP_ID_BYTES, _CHARACTER_BYTES = 4096, 1024, 16, 128, 48, 4


def count_bytes(command: Admit, stop_strings: Iterable[str]) -> int:
    rule = command.rule
    texts = (rule.grammar, *stop_strings, *(arguments for _, arguments in rule.processors))
    return (
        _REQUEST_BYTES
        + _CHOICE_BYTES * command.num_choices
        + _TOKEN_BYTES * len(command.token_ids)
        + _BIAS_BYTES * len(rule.bias_ids)
        + _STOP_ID_BYTES * len(rule.stop_token_ids)
        + _CHARACTER_BYTES * sum(map(len, texts))
    )


class _SharedLimit:
    """An amount that owners share. One owner may take it all, and then others may still take their equal part of it."""

    def __init__(self, limit: int) -> None:
        self.limit, self.total = limit, 0
        self._of_owner = Counter[str]()

    def has_room(self, owner: str, amount: int) -> bool:
        if self.total + amount <= self.limit:
            return True
        own = self._of_owner[owner]
        num_owners = len(self._of_owner) + (not own)
        # Equal parts for ever more owners would add up without bound. Parts that shrink by the square do not.
        num_parts = num_owners if self.total + amount <= 2 * self.limit else num_owners**2
        return own + amount <= math.ceil(self.limit / num_parts)

    def add(self, owner: str, amount: int) -> None:
        self.total += amount
        self._of_owner[owner] += amount
        if not self._of_owner[owner]:
            del self._of_owner[owner]


class Quota:
    """Nothing that was accepted is ever dropped to make room, so sharing fairly can take a total past its limit."""

    def __init__(self, max_queue: int, max_bytes: int = MAX_OPEN_BYTES) -> None:
        self._waiting, self._bytes = _SharedLimit(max_queue), _SharedLimit(max_bytes)

    def check_place(self, owner: str, num_arriving: int = 0) -> None:
        """`num_arriving` of the owner's requests are waiting already, to be tokenised."""
        if not self._waiting.has_room(owner, num_arriving + 1):
            waiting = self._waiting.total + num_arriving
            raise Overloaded(f"{waiting:,} requests are waiting, and max_queue is {self._waiting.limit:,}.")

    def open(self, owner: str, num_bytes: int) -> None:
        """A small request needs only a place in the queue, so large ones cannot keep it out."""
        self.check_place(owner)
        if num_bytes > _SMALL_BYTES and self._bytes.total and not self._bytes.has_room(owner, num_bytes):
            raise Overloaded(
                f"The open requests hold {self._bytes.total >> 20:,} MiB, and this one needs {num_bytes / 2**20:,.1f} "
                f"MiB for its prompt, choices, bias, stops and grammar. The limit is {self._bytes.limit >> 20:,} MiB."
            )
        self._waiting.add(owner, 1)
        self._bytes.add(owner, num_bytes)

    def start(self, owner: str) -> None:
        self._waiting.add(owner, -1)

    def close(self, owner: str, num_bytes: int, has_started: bool) -> None:
        self._waiting.add(owner, 0 if has_started else -1)
        self._bytes.add(owner, -num_bytes)
