"""Keeping a pool full of rows."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue

from shardstep.cluster.api.errors import InvalidRequest, Overloaded, Unavailable
from shardstep.cluster.api.frontend import Frontend
from shardstep.cluster.api.handle import Handle
from shardstep.cluster.api.results import Error, Result
from shardstep.cluster.batch.rows import Row

_RETRY_SECONDS, _TICK_SECONDS = 0.01, 0.25


@dataclass
class Task:
    place: int
    row: Row
    results: dict[int, Result] = field(default_factory=dict)
    """By the index of the prompt."""


def run_rows(pool: Frontend, rows: Iterable[tuple[int, Row]], max_open: int) -> Generator[Task | None, None, None]:
    """Each row as it finishes, and None now and then while none does. A pool that fails raises `Unavailable`."""
    todo = ((task, index) for task in (Task(*pair) for pair in rows) for index in range(_count_requests(task.row)))
    running: dict[Handle, tuple[Task, int]] = {}
    finished: SimpleQueue[Handle] = SimpleQueue()
    upcoming = next(todo, None)
    try:
        while upcoming or running:
            has_room = len(running) < max_open and finished.empty()
            started = _submit(pool, *upcoming) if upcoming and has_room else None
            if upcoming and started:
                (task, index), upcoming = upcoming, next(todo, None)
                if isinstance(started, Handle):
                    running[started] = task, index
                    started.buffer.when_done(partial(finished.put, started))
                    continue
                result = started
            else:
                try:
                    handle = finished.get(timeout=_RETRY_SECONDS if upcoming and has_room else _TICK_SECONDS)
                except Empty:
                    yield None
                    continue
                (task, index), result = running.pop(handle), handle.result()
            if result.error and result.error.code == Unavailable.code:
                raise Unavailable(result.error.message)
            task.results[index] = result
            if len(task.results) == _count_requests(task.row):
                yield task
    finally:
        for handle in running:
            handle.cancel()


def _count_requests(row: Row) -> int:
    return 1 if row.error else len(row.prompts)


def _submit(pool: Frontend, task: Task, index: int) -> Handle | Result | None:
    """None if the queue is full."""
    try:
        if task.row.error:
            raise InvalidRequest(task.row.error)
        return pool.submit(task.row.prompts[index], task.row.sampling)
    except Overloaded:
        return None
    except InvalidRequest as error:
        return Result(request_id="", choices=[], error=Error.of(error))
