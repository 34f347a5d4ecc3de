"""The open requests of a pool. Reports and times go in, commands come out; the caller holds the lock and the clock.

A sequence id is never used twice. So a request can end here at once, and its id can be used again, while the ranks are
still a few tokens ahead: what they then send names a sequence that is no longer listed, and is dropped.
"""

from collections.abc import Callable

from shardstep.cluster.api.checks import Request
from shardstep.cluster.api.errors import InvalidRequest, Overloaded, ShardstepError
from shardstep.cluster.api.handle import Feed, Handle
from shardstep.cluster.api.results import Error, FinishReason
from shardstep.cluster.requests.dispatch import Dispatch
from shardstep.cluster.requests.entry import Entry
from shardstep.cluster.requests.restarts import Blame
from shardstep.cluster.requests.timers import Timers
from shardstep.engine.core.messages import Admit, Cancel, Command, Load, Output, Report


class Ledger:
    def __init__(self, send: Callable[[Command], object], decode: Callable[[list[int]], str], max_queue: int) -> None:
        self.load = Load()
        self._send = send
        self._decode = decode
        self._max_queue = max_queue
        self._entries: dict[str, Entry] = {}
        self._dispatch = Dispatch(send, self._entries.values())
        self._earlier_load = Load()
        self._of_sequence: dict[int, Entry] = {}
        self._unstarted: set[str] = set()
        self._held: dict[str, list[int]] = {}
        self._deadlines = Timers()
        self._hold_ends = Timers()

    @property
    def is_empty(self) -> bool:
        return not self._entries

    @property
    def num_running(self) -> int:
        return min(self.load.running, len(self._of_sequence))

    @property
    def num_waiting(self) -> int:
        return len(self._of_sequence) - self.num_running

    @property
    def next_due(self) -> float:
        """When `expire` should next be called. May be infinite."""
        return min(self._deadlines.next_due, self._hold_ends.next_due)

    def check_room(self, request_id: str) -> None:
        if request_id in self._entries:
            raise InvalidRequest(f"A request with the id {request_id!r} is still open.")
        if (waiting := len(self._unstarted)) >= self._max_queue:
            raise Overloaded(f"{waiting:,} requests are waiting, and max_queue is {self._max_queue:,}.")

    def open(self, request: Request, command: Admit, handle: Handle, now: float) -> None:
        self.check_room(request.request_id)
        command = command._replace(sequence_id=self._dispatch.take_ids(command.num_choices))
        entry = self._entries[request.request_id] = Entry(request, command, Feed(handle), self._decode, now)
        self._of_sequence.update(dict.fromkeys(entry.sequence_ids, entry))
        if request.timeout is not None:
            self._deadlines.set(request.request_id, now + request.timeout)
        self._unstarted.add(request.request_id)
        self._dispatch.admit(entry)

    def record(self, report: Report, now: float) -> bool:
        """Returns whether any request has gained a token. One that it gains alone, on trial, proves too little."""
        load, earlier, has_gained = report.load, self._earlier_load, False
        self.load = load._replace(preemptions=earlier.preemptions + load.preemptions, swaps=earlier.swaps + load.swaps)
        for sequence_id, num_cached in report.started:
            if entry := self._of_sequence.get(sequence_id):
                entry.start(num_cached, now)
                self._unstarted.discard(entry.request.request_id)
        for sequence_id, sample in report.scored:
            if entry := self._of_sequence.get(sequence_id):
                entry.scores.append(sample)
        for output in map(self._dispatch.receive, report.outputs):
            if entry := self._of_sequence.get(output.sequence_id):
                self._add(entry, output, now)
                has_gained |= self._dispatch.is_open and output.finish_reason != "error"
        self._dispatch.advance()
        return has_gained

    def interrupt(self, cause: str, now: float) -> Blame:
        """The group has gone, and all its reports are recorded. Until `resume`, new requests only wait."""
        self.load = self._earlier_load = self.load._replace(running=0, pages_in_use=0)
        blame, culprit = self._dispatch.interrupt()
        if culprit:
            message = f"This request made its group fail, also when it ran alone. {cause}"
            self._cut_short(culprit, "error", now, Error(ShardstepError.code, message))
        return blame

    def resume(self, probe_length: int) -> None:
        self._dispatch.begin(probe_length)

    def cancel(self, handle: Handle, now: float) -> None:
        if not handle.done():
            self._cut_short(self._entries[handle.request_id], "cancelled", now)

    def release(self, request_id: str) -> None:
        """For a request that is still open, this gives up its hold in advance."""
        self._release_held(request_id)
        if entry := self._entries.get(request_id):
            entry.hold = None

    def expire(self, now: float) -> None:
        for request_id in self._deadlines.pop_due(now):
            self._cut_short(self._entries[request_id], "timeout", now)
        for request_id in self._hold_ends.pop_due(now):
            self._release_held(request_id)

    def end_all(self, error: ShardstepError | None, now: float) -> None:
        for entry in list(self._entries.values()):
            self._cut_short(entry, "error" if error else "cancelled", now, Error.of(error) if error else None)
        self.load = self.load._replace(running=0, pages_in_use=0)

    def _add(self, entry: Entry, output: Output, now: float) -> None:
        if output.finish_reason == "error":
            self._cut_short(entry, "error", now, Error(ShardstepError.code, output.sample.error or ""))
        elif entry.add(output, now):
            del self._of_sequence[output.sequence_id]
            if not output.finish_reason:  # A stop string, of which the ranks know nothing.
                self._send(Cancel(output.sequence_id, as_finished=True))
            if entry.feed.handle.done():
                self._close(entry)
                self._keep_pages(entry, now)

    def _keep_pages(self, entry: Entry, now: float) -> None:
        if entry.hold:
            self._held.setdefault(entry.request.request_id, []).extend(entry.sequence_ids)
            self._hold_ends.set(entry.request.request_id, now + entry.hold)
        elif entry.command.holds_pages:
            self._cancel_sequences(entry.sequence_ids)

    def _cut_short(self, entry: Entry, reason: FinishReason, now: float, error: Error | None = None) -> None:
        self._close(entry)
        self._cancel_sequences(entry.sequence_ids)
        self._dispatch.forget(entry)
        entry.end(reason, now, error)

    def _close(self, entry: Entry) -> None:
        del self._entries[entry.request.request_id]
        self._unstarted.discard(entry.request.request_id)
        self._deadlines.clear(entry.request.request_id)
        for sequence_id in entry.sequence_ids:
            self._of_sequence.pop(sequence_id, None)

    def _release_held(self, request_id: str) -> None:
        self._hold_ends.clear(request_id)
        self._cancel_sequences(self._held.pop(request_id, []))

    def _cancel_sequences(self, sequence_ids: range | list[int]) -> None:
        for sequence_id in sequence_ids:
            self._send(Cancel(sequence_id))
