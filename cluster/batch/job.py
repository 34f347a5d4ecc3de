"""Running a file's rows through a pool, and writing their results in the same order."""

import json
import logging
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

from shardstep.cluster.api.errors import InvalidOption, InvalidRequest, Overloaded, ShardstepError, Unavailable
from shardstep.cluster.api.frontend import Frontend
from shardstep.cluster.api.handle import Handle
from shardstep.cluster.api.results import Error, Result
from shardstep.cluster.batch.rows import Row, RowReader

logger = logging.getLogger(__name__)

_WINDOW = 4096  # Rows between the oldest unwritten one and the newest read. It bounds the memory.
_RETRY_SECONDS = 0.01
_PROGRESS_SECONDS = 0.5


@dataclass
class Totals:
    rows: int = 0
    failed: int = 0
    tokens: int = 0


def check_paths(source: Path, target: Path, overwrite: bool) -> None:
    """What can be told before a model is loaded."""
    if not source.is_file():
        raise InvalidOption(f"{source} must be a regular file, since it is read twice.")
    if os.path.exists(target) and target.samefile(source):
        raise InvalidOption(f"{target} is the input file.")
    if os.path.exists(target) and target.stat().st_size and not overwrite:
        raise ShardstepError(f"{target} exists. Add --overwrite to replace it.")
    if not os.path.isdir(target.parent):
        raise ShardstepError(f"Cannot write {target}: there is no folder {target.parent}.")


@contextmanager
def open_output(target: Path, overwrite: bool) -> Iterator[TextIO]:
    try:
        # A lone surrogate, which an input's escapes can hold, goes out as the same escape.
        with open(target, "w" if overwrite else "a", encoding="utf-8", errors="backslashreplace") as output:
            if output.seekable() and output.tell():
                raise ShardstepError(f"{target} was written by something else while the model was loading.")
            yield output
    except OSError as error:
        raise ShardstepError(f"Cannot write {target}: {error.strerror}.") from None


def run_batch(pool: Frontend, reader: RowReader, num_rows: int, output: TextIO) -> Totals:
    """Each line is flushed as it is written, so that an interrupted job leaves whole rows."""
    totals = Totals()
    try:
        with tqdm(total=num_rows, unit="row", disable=None) as bar:
            for row, result in _results(pool, reader, lambda num_done: bar.update(max(num_done - bar.n, 0))):
                if result.error and result.error.code == Unavailable.code:
                    raise Unavailable(result.error.message)
                if result.error and not totals.failed:
                    logger.warning("Line %d is the first to fail: %s", row.line, result.error.message)
                output.write(_format(row, result, reader.path))
                output.flush()
                totals.rows += 1
                bar.update(totals.rows > bar.n)
                totals.failed += result.error is not None
                totals.tokens += result.usage.completion_tokens
    except (KeyboardInterrupt, Unavailable):
        logger.error("Stopped with the first %d of %d rows written.", totals.rows, num_rows)
        raise
    return totals


def _format(row: Row, result: Result, source: Path) -> str:
    fields = {name: value for name, value in asdict(result).items() if name not in ("request_id", "timings")}
    line = {"id": row.id, "source": str(source), "line": row.line, "choices": [], **fields, "extra": row.extra}
    # Python reads and writes NaN and Infinity, which are not JSON.
    return json.dumps(json.loads(json.dumps(line), parse_constant=lambda _: None), ensure_ascii=False) + "\n"


def _results(pool: Frontend, rows: Iterable[Row], show_done: Callable[[int], object]) -> Iterator[tuple[Row, Result]]:
    window: deque[tuple[Row, Handle | Result]] = deque()
    num_taken = 0

    def take_ready(keep_at_most: int) -> Iterator[tuple[Row, Result]]:
        nonlocal num_taken
        while window and (len(window) > keep_at_most or _is_done(window[0][1])):
            row, started = window[0]
            try:
                result = started if isinstance(started, Result) else started.result(_PROGRESS_SECONDS)
            except TimeoutError:
                show_done(num_taken + sum(_is_done(later) for _, later in window))
                continue
            window.popleft()
            num_taken += 1
            yield row, result

    for row in rows:
        while (started := _submit(pool, row)) is None:
            yield from take_ready(_WINDOW)
            time.sleep(_RETRY_SECONDS)
        window.append((row, started))
        yield from take_ready(_WINDOW)
    yield from take_ready(0)


def _is_done(started: Handle | Result) -> bool:
    return isinstance(started, Result) or started.done()


def _submit(pool: Frontend, row: Row) -> Handle | Result | None:
    """None if the queue is full."""
    try:
        if row.error:
            raise row.error
        return pool.submit(row.prompt, row.sampling)
    except Overloaded:
        return None
    except (InvalidRequest, Unavailable) as error:
        return Result(request_id="", choices=[], error=Error.of(error))
