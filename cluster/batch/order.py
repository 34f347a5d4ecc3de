"""The order in which rows are run: that of the input, but with rows that share a prefix side by side."""

from collections.abc import Iterable, Iterator

from shardstep.cluster.api.chat import prefix_key
from shardstep.cluster.batch.rows import Row

WINDOW_ROWS, _WINDOW_CHARACTERS = 4096, 32 << 20
_BLOCK_CHARACTERS = 64  # About a page of tokens. A shorter common prefix gives no hit.

_Item = tuple[str, int, Row]


def order_for_prefix_hits(rows: Iterable[tuple[int, Row]]) -> Iterator[tuple[int, Row]]:
    window: list[_Item] = []
    size = 0
    for place, row in rows:
        key = prefix_key(row.prompts[0]) if row.prompts else ""
        window.append((key, place, row))
        size += len(key) * len(row.prompts) + len(str(row.extra))
        if len(window) == WINDOW_ROWS or size > _WINDOW_CHARACTERS:
            yield from _walk(window)
            window, size = [], 0
    yield from _walk(window)


def _walk(window: list[_Item]) -> Iterator[tuple[int, Row]]:
    """Walk the tree of prefixes depth first. Sorting would also move unrelated rows, which delays the output."""
    stack = [(0, window)]
    while stack:
        depth, items = stack.pop()
        if len(items) < 2 or all(len(key) <= depth for key, _, _ in items):
            yield from (item[1:] for item in items)
            continue
        branches: dict[str | int, list[_Item]] = {}
        for item in items:
            block = item[0][depth : depth + _BLOCK_CHARACTERS]
            branches.setdefault(block if len(block) == _BLOCK_CHARACTERS else item[1], []).append(item)
        stack += [(depth + _BLOCK_CHARACTERS, branch) for branch in reversed(branches.values())]
