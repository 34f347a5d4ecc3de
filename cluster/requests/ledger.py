"""The open requests of a pool. Reports and times go in, commands come out; the caller holds the lock and the clock.

A sequence id is never used twice. So a request can end here at once, and its id can be used again, while the ranks are
still a few tokens ahead: what they then send names a sequence that is no longer listed, and is dropped.
"""

from collections.abc import Callable, Sequence

from shardstep.cluster.api.checks import Request
from shardstep.cluster.api.errors import InvalidRequest, ShardstepError
from shardstep.cluster.api.handle import Feed, Handle
from shardstep.cluster.api.results import Error, FinishReason
from shardstep.cluster.requests.meter import Meter
from shardstep.cluster.requests.open_request import Decoding, Key, OpenRequest
from shardstep.cluster.requests.quota import MAX_OPEN_BYTES, Quota
from shardstep.cluster.requests.replica_queue import ReplicaQueue
from shardstep.cluster.requests.restarts import Blame
from shardstep.cluster.requests.routing import Router
from shardstep.cluster.requests.timers import Timers
from shardstep.engine.core.messages import GRAMMAR_FAULT, Admit, Cancel, Command, Load, Output, Report


class Ledger:
    def __init__(
        self,
        sends: Sequence[Callable[[Command], object]],
        decoding: Decoding,
        max_queue: int,
        max_bytes: int = MAX_OPEN_BYTES,
    ) -> None:
        """With a function for each replica that sends it a command. A replica gets none until `resume`."""
        self.meter = Meter()
        self._router = Router(sends)
        self._lanes, self._of_sequence = self._router.lanes, self._router.of_sequence
        self._decoding = decoding
        self.max_queue = max_queue
        self._entries: dict[Key, OpenRequest] = {}
        self._quota = Quota(max_queue, max_bytes)
        self._held: dict[Key, list[tuple[ReplicaQueue, range]]] = {}
        self._deadlines = Timers()
        self._hold_ends = Timers()

    @property
    def is_empty(self) -> bool:
        return not self._entries

    @property
    def load(self) -> Load:
        """Of all replicas together."""
        return Load(*map(sum, zip(*(lane.load for lane in self._lanes), strict=True)))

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

    def check_room(self, num_arriving: int, owner: str) -> None:
        self._quota.check_place(owner, num_arriving)

    def open(self, request: Request, command: Admit, handle: Handle, now: float) -> None:
        entry = OpenRequest(request, command, Feed(handle), self._decoding, self.meter, now)
        if entry.key in self._entries:
            raise InvalidRequest(f"A request with the id {request.request_id!r} is still open.")
        self._quota.open(request.owner, entry.num_bytes)
        self._entries[entry.key] = entry
        if request.timeout is not None:
            self._deadlines.set(entry.key, now + request.timeout)
        self._router.place(entry)

    def record(self, replica: int, report: Report, now: float) -> bool:
        """Returns whether the group has decoded a token or ended a choice. In a trial, that proves too little."""
        lane, has_gained = self._lanes[replica], False
        lane.note_load(report.load)
        if report.num_prefilled or report.num_decoded:
            self.meter.note_step(report.num_prefilled, report.num_decoded)
        for sequence_id, num_cached in report.started:
            if entry := self._of_sequence.get(sequence_id):
                if not entry.has_started:
                    self._quota.start(entry.key[0])
                entry.start(num_cached, now)
                lane.note_start(entry)
        for sequence_id, sample in report.scored:
            if entry := self._of_sequence.get(sequence_id):
                entry.add_score(sample)
        for output in map(lane.dispatch.receive, report.outputs):
            if entry := self._of_sequence.get(output.sequence_id):
                self._add(lane, entry, output, now)
                if lane.dispatch.is_open and output.finish_reason != "error" and not has_gained:
                    has_gained = output.sequence_id not in self._of_sequence or entry.is_decoding(output.sequence_id)
        if lane.dispatch.is_open:
            self._router.level(lane)
        else:
            lane.dispatch.advance()
            self._router.evacuate()
        return has_gained

    def interrupt(self, replica: int, cause: str, now: float) -> Blame:
        """Its group has gone, and all its reports are recorded. Its requests move on, or wait for `resume`."""
        lane = self._lanes[replica]
        lane.note_loss()
        blame, culprit = lane.dispatch.interrupt()
        if culprit:
            message = f"This request made its group fail, also when it ran alone. {cause}"
            self._cut_short(culprit, "error", now, Error(ShardstepError.code, message))
        lane.is_stranded = blame is Blame.GROUP
        self._router.evacuate()
        return blame

    def strand(self, replica: int) -> None:
        """It will have no group soon, if ever."""
        lane = self._lanes[replica]
        lane.note_loss()
        lane.dispatch.close()
        lane.is_stranded = True
        self._router.evacuate()

    def resume(self, replica: int, cache_tokens: int, probe_length: int | None) -> None:
        """It has a new group. One that replaces a failed group must first pass a probe of that length."""
        lane = self._lanes[replica]
        lane.note_group(cache_tokens)
        if probe_length is None:
            lane.dispatch.open()
        else:
            lane.dispatch.begin(probe_length)
        self._router.evacuate()

    def cancel(self, handle: Handle, now: float, owner: str = "") -> None:
        if not handle.done():
            self._cut_short(self._entries[owner, handle.request_id], "cancelled", now)

    def release(self, request_id: str, owner: str = "") -> None:
        """For a request that is still open, this gives up its hold in advance."""
        self._release_held((owner, request_id))
        if entry := self._entries.get((owner, request_id)):
            entry.hold = None

    def expire(self, now: float) -> None:
        for key in self._deadlines.pop_due(now):
            self._cut_short(self._entries[key], "timeout", now)
        for key in self._hold_ends.pop_due(now):
            self._release_held(key)

    def end_all(self, error: ShardstepError | None, now: float) -> None:
        for entry in list(self._entries.values()):
            self._cut_short(entry, "error" if error else "cancelled", now, Error.of(error) if error else None)
        for lane in self._lanes:
            lane.note_loss()

    def _add(self, lane: ReplicaQueue, entry: OpenRequest, output: Output, now: float) -> None:
        if output.finish_reason == "error":
            message = output.sample.error or ""
            kind = InvalidRequest if message.startswith(GRAMMAR_FAULT) else ShardstepError
            self._cut_short(entry, "error", now, Error(kind.code, message))
        elif entry.add(output, now):
            del self._of_sequence[output.sequence_id]
            if not output.finish_reason:  # A stop string, of which the ranks know nothing.
                lane.send(Cancel(output.sequence_id, as_finished=True))
                lane.dispatch.note_stop_string(output.sequence_id)
            if entry.feed.handle.done():
                self._keep_pages(self._close(entry), entry, now)

    def _keep_pages(self, lane: ReplicaQueue, entry: OpenRequest, now: float) -> None:
        if entry.hold:
            self._held.setdefault(entry.key, []).append((lane, entry.sequence_ids))
            self._hold_ends.set(entry.key, now + entry.hold)
        elif entry.command.holds_pages:
            lane.cancel(entry.sequence_ids)

    def _cut_short(self, entry: OpenRequest, reason: FinishReason, now: float, error: Error | None = None) -> None:
        lane = self._close(entry)
        lane.cancel(entry.sequence_ids)
        lane.dispatch.forget(entry)
        entry.end(reason, now, error)

    def _close(self, entry: OpenRequest) -> ReplicaQueue:
        del self._entries[entry.key]
        self._quota.close(entry.key[0], entry.num_bytes, entry.has_started)
        self._deadlines.clear(entry.key)
        return self._router.remove(entry)

    def _release_held(self, key: Key) -> None:
        self._hold_ends.clear(key)
        for lane, sequence_ids in self._held.pop(key, []):
            lane.cancel(sequence_ids)
