"""Strict JSON, of which long parts can be written piece by piece and need never be in memory whole."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

_MARK = uuid4().hex  # It stands for a deferred value while the rest is encoded. Users cannot guess it.


@dataclass(frozen=True)
class Deferred:
    """A value whose JSON is made only as it is written, and only once."""

    pieces: Iterable[bytes]


def to_json(value: object) -> bytes:
    return b"".join(json_pieces(value))


def json_pieces(value: object) -> Iterator[bytes]:
    """NaN and infinities become null. A lone surrogate goes out as the escape that it came in."""
    deferred: list[Deferred] = []

    def simplify(other: object) -> Any:
        if not isinstance(other, Deferred):
            return vars(other)
        deferred.append(other)
        return _MARK

    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=simplify)
    except ValueError:
        deferred.clear()
        strict = json.loads(json.dumps(value, default=simplify), parse_constant=lambda _: None)
        text = json.dumps(strict, ensure_ascii=False)
    first, *others = text.encode(errors="backslashreplace").split(f'"{_MARK}"'.encode())
    yield first
    for inner, following in zip(deferred, others, strict=True):
        yield from inner.pieces
        yield following


def encode_items(items: Sequence[object]) -> bytes:
    """One or more items of a list, without its brackets."""
    return to_json(items)[1:-1]


def deferred_list(runs: Iterable[bytes | Iterable[bytes]]) -> Deferred:
    """Each run is the JSON of one or more items, whole or in pieces."""

    def pieces() -> Iterator[bytes]:
        yield b"["
        for number, run in enumerate(runs):
            if number:
                yield b", "
            yield from [run] if isinstance(run, bytes) else run
        yield b"]"

    return Deferred(pieces())
