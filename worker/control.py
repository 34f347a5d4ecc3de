"""The control all-reduce, which keeps the ranks in lockstep."""

from typing import NamedTuple, cast

from shardstep.engine.collectives.interface import Collectives
from shardstep.engine.core.messages import Command
from shardstep.engine.errors import Diverged
from shardstep.engine.system import progress
from shardstep.worker.changes import GroupCommand
from shardstep.worker.link import DriverLink
from shardstep.worker.wire import Reader, Stop, pack_command


class _Words(NamedTuple):
    stop: int
    payload_size: int
    step: int
    digest: int


class Control:
    def __init__(self, collectives: Collectives, link: DriverLink | None, idle_seconds: float) -> None:
        """An idle rank 0 waits on its socket for up to `idle_seconds` a step, while the other ranks wait for rank 0."""
        self._idle_seconds = idle_seconds
        self.step = 0
        self.stop = Stop.RUN
        """The stop state that all ranks have agreed on."""
        self._wanted_stop = Stop.RUN
        self._collectives = collectives
        self._link = link
        self._reader = Reader()

    def request_stop(self, stop: Stop) -> None:
        """Any rank may ask to stop, and all ranks learn of it in the same exchange."""
        self._wanted_stop = max(self._wanted_stop, stop)

    def exchange(self, digest: int, is_idle: bool) -> list[Command | GroupCommand]:
        """Begin a step: agree on the stop state, and return the new commands, the same on every rank."""
        self.step += 1
        payload = self._read_driver(is_idle)
        table = self._all_reduce(len(payload), digest)
        progress.tick()
        self.stop = Stop(max(words.stop for words in table))
        size = table[0].payload_size
        if not size:
            return []
        return cast(
            list[Command | GroupCommand], list(self._reader.commands(self._collectives.broadcast(payload, size)))
        )

    def confirm(self, digest: int) -> None:
        """Compare plans before running them: collectives of different batches can pair up and give wrong numbers."""
        self._all_reduce(0, digest)

    def _read_driver(self, is_idle: bool) -> bytes:
        if self._link is None:
            return b""
        parts = []
        for message in self._link.receive(self._idle_seconds if is_idle else 0):
            if isinstance(message, Stop):
                self.request_stop(message)
            else:
                parts.append(pack_command(message))
        return b"".join(parts)

    def _all_reduce(self, payload_size: int, digest: int) -> list[_Words]:
        rows = self._collectives.all_reduce_words(_Words(self._wanted_stop, payload_size, self.step, digest))
        table = [_Words._make(row) for row in rows]
        if any((words.step, words.digest) != (self.step, digest) for words in table):
            states = "; ".join(f"rank {rank}: step {w.step}, digest {w.digest:016x}" for rank, w in enumerate(table))
            raise Diverged(f"The ranks' schedules differ, so none ran the step ({states}).")
        return table
