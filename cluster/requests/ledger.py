"""The open requests of a pool, as a state machine.

In go the callers' requests, the replicas' reports and failures, and the time. Out come commands for each replica and
events for each request, which `take_effects` hands over. The ledger sends nothing, reads no clock, takes no lock and
knows no text, so a simulator can drive it as it drives the scheduler.

A sequence id is never used twice. So a request can end here at once, and its id can be used again, while the ranks are
still a few tokens ahead: what they then send names a sequence that is no longer listed, and is dropped.
"""

from typing import Literal

from shardstep.cluster.api.errors import InvalidRequest, ShardstepError
from shardstep.cluster.api.results import Error, FinishReason
from shardstep.cluster.requests.events import Began, CutShort, DraftsVerified, Event, PromptScored, TokenSampled
from shardstep.cluster.requests.open_request import Key, OpenRequest
from shardstep.cluster.requests.quota import Quota
from shardstep.cluster.requests.replica_queue import ReplicaQueue
from shardstep.cluster.requests.restarts import Blame
from shardstep.cluster.requests.routing import Router
from shardstep.cluster.requests.timers import Timers
from shardstep.engine.core.messages import GRAMMAR_FAULT, Cancel, Command, Load, Output, Report

Gate = Literal["paused", "asleep", "changing"]


class Ledger:
    def __init__(self, num_replicas: int, quota: Quota) -> None:
        """A replica gets no commands until `resume`."""
        self._quota = quota
        self._commands: list[tuple[int, Command]] = []
        self._router = Router(num_replicas, lambda replica, command: self._commands.append((replica, command)))
        self._queues, self._of_sequence = self._router.queues, self._router.of_sequence
        self._requests: dict[Key, OpenRequest] = {}
        self._held: dict[Key, list[tuple[ReplicaQueue, range]]] = {}
        self._deadlines, self._hold_ends = Timers(), Timers()
        self._events: list[Event] = []
        self._at_gate: dict[Key, OpenRequest] = {}
        self.gates: set[Gate] = set()
        """The reasons why new requests go to no replica for now."""
        self.weights_version = 0
        """That of the requests that pass the gate. It may change only while no replica has one."""

    @property
    def is_empty(self) -> bool:
        return not self._requests

    @property
    def are_replicas_empty(self) -> bool:
        return len(self._requests) == len(self._at_gate)

    @property
    def load(self) -> Load:
        """Of all replicas together. A replica's last report may count choices that have ended since."""
        load = Load(*map(sum, zip(*(queue.load for queue in self._queues), strict=True)))
        return load._replace(running=min(load.running, self.num_choices))

    @property
    def num_choices(self) -> int:
        """Those that run or wait."""
        return len(self._of_sequence) + sum(each.command.num_choices for each in self._at_gate.values())

    @property
    def next_due(self) -> float:
        """When `expire` should next be called. May be infinite."""
        return min(self._deadlines.next_due, self._hold_ends.next_due)

    def take_effects(self) -> tuple[list[tuple[int, Command]], list[Event]]:
        """The commands to send, each with the index of its replica, and the events. Both are in order."""
        effects, self._commands, self._events = (self._commands, self._events), [], []
        return effects

    def open(self, request: OpenRequest, deadline: float | None) -> None:
        owner, request_id = request.key
        if request.key in self._requests:
            raise InvalidRequest(f"A request with the id {request_id!r} is still open.")
        self._quota.open(owner, request.num_bytes)
        self._requests[request.key] = request
        if deadline is not None:
            self._deadlines.set(request.key, deadline)
        self._pass_or_hold(request)

    def uses_adapter(self, number: int) -> bool:
        return any(request.command.rule.adapter_number == number for request in self._requests.values())

    def open_gate(self, gate: Gate) -> None:
        self.gates.discard(gate)
        waiting, self._at_gate = self._at_gate, {}
        for request in waiting.values():
            self._pass_or_hold(request)

    def cancel_past_gate(self) -> None:
        for request in [each for key, each in self._requests.items() if key not in self._at_gate]:
            self.cut_short(request, "cancelled")

    def note_emptied(self, replica: int) -> None:
        """The replica's group has forgotten its cache, and counts its load from zero again."""
        self._queues[replica].note_loss()

    def record(self, replica: int, report: Report, now: float) -> bool:
        """Returns whether any request has gained a token. Tokens of a trial do not count."""
        queue, has_progressed = self._queues[replica], False
        queue.note_load(report.load)
        for sequence_id, num_cached in report.started:
            if request := self._of_sequence.get(sequence_id):
                self._start(queue, request, num_cached)
        for sequence_id, sample in report.scored:
            if (request := self._of_sequence.get(sequence_id)) and request.count_score():
                self._events.append(PromptScored(request, sample))
        for sequence_id, num_drafted, num_accepted in report.drafted:
            if request := self._of_sequence.get(sequence_id):
                self._events.append(DraftsVerified(request, num_drafted, num_accepted))
        for output in map(queue.isolation.receive, report.outputs):
            if request := self._of_sequence.get(output.sequence_id):
                has_progressed |= self._add(request, output, now)
        if queue.isolation.is_open:
            self._router.level(queue)
            return has_progressed
        queue.isolation.advance()
        self._router.evacuate()
        return False

    def interrupt(self, replica: int, cause: str) -> Blame:
        """The replica's group has gone, and all its reports are recorded. Its requests move, or wait for `resume`."""
        queue = self._queues[replica]
        queue.note_loss()
        blame, culprit = queue.isolation.interrupt()
        if culprit:
            message = f"This request made its group fail, also when it ran alone. {cause}"
            self.cut_short(culprit, "error", Error(ShardstepError.code, message))
        queue.is_stranded = blame is Blame.GROUP
        self._router.evacuate()
        return blame

    def strand(self, replica: int) -> None:
        """The replica will have no group soon, if ever."""
        queue = self._queues[replica]
        queue.note_loss()
        queue.isolation.close()
        queue.is_stranded = True
        self._router.evacuate()

    def resume(self, replica: int, cache_tokens: int, probe_length: int | None) -> None:
        """The replica has a new group. One that replaces a failed group must first pass a probe of that length."""
        queue = self._queues[replica]
        queue.note_group(cache_tokens)
        if probe_length is None:
            queue.isolation.open()
        else:
            queue.isolation.begin(probe_length)
        self._router.evacuate()

    def stop_choice(self, request: OpenRequest, choice: int, now: float) -> None:
        """The choice's text has reached a stop string, of which the ranks know nothing."""
        if choice in request.open_choices and self._requests.get(request.key) is request:
            queue, sequence_id = self._router.queue_of[request.key], request.sequence_ids[choice]
            queue.send(Cancel(sequence_id, as_finished=True))
            queue.isolation.note_stop_string(sequence_id)
            del request.open_choices[choice]
            self._end_choice(request, sequence_id, now)

    def cut_short(self, request: OpenRequest, reason: FinishReason, error: Error | None = None) -> None:
        """Does nothing if the request has ended."""
        if self._requests.get(request.key) is request:
            self._close(request)
            if not self._at_gate.pop(request.key, None):
                queue = self._router.remove(request)
                queue.cancel(request.sequence_ids)
                queue.isolation.forget(request)
            self._events.append(CutShort(request, reason, error))

    def release(self, key: Key) -> None:
        """Free the pages that a request holds. One that is still open gives up its hold in advance."""
        self._release_held(key)
        if request := self._requests.get(key):
            request.hold = None

    def expire(self, now: float) -> None:
        for key in self._deadlines.pop_due(now):
            self.cut_short(self._requests[key], "timeout")
        for key in self._hold_ends.pop_due(now):
            self._release_held(key)

    def end_all(self, error: ShardstepError | None) -> None:
        for request in list(self._requests.values()):
            self.cut_short(request, "error" if error else "cancelled", Error.of(error) if error else None)
        for queue in self._queues:
            queue.note_loss()

    def _pass_or_hold(self, request: OpenRequest) -> None:
        request.weights_version = self.weights_version
        if self.gates:
            self._at_gate[request.key] = request
        else:
            self._router.place(request)

    def _start(self, queue: ReplicaQueue, request: OpenRequest, num_cached: int) -> None:
        if not request.has_started:
            self._quota.start(request.key[0])
            self._events.append(Began(request, num_cached))
        request.has_started = request.is_running = True
        queue.note_start(request)

    def _add(self, request: OpenRequest, output: Output, now: float) -> bool:
        sequence_id, sample, reason = output
        if reason == "error":
            message = sample.error or ""
            kind = InvalidRequest if message.startswith(GRAMMAR_FAULT) else ShardstepError
            self.cut_short(request, "error", Error(kind.code, message))
            return False
        choice = sequence_id - request.command.sequence_id
        self._events.append(TokenSampled(request, choice, sample, reason))
        request.add_token(choice, sample.token_id, reason is not None)
        if reason:
            self._end_choice(request, sequence_id, now)
        return True

    def _end_choice(self, request: OpenRequest, sequence_id: int, now: float) -> None:
        del self._of_sequence[sequence_id]
        if request.open_choices:
            return
        self._close(request)
        queue = self._router.remove(request)
        if request.hold:
            self._held.setdefault(request.key, []).append((queue, request.sequence_ids))
            self._hold_ends.set(request.key, now + request.hold)
        elif request.command.holds_pages:
            queue.cancel(request.sequence_ids)

    def _close(self, request: OpenRequest) -> None:
        del self._requests[request.key]
        self._quota.close(request.key[0], request.num_bytes, request.has_started)
        self._deadlines.clear(request.key)

    def _release_held(self, key: Key) -> None:
        self._hold_ends.clear(key)
        for queue, sequence_ids in self._held.pop(key, []):
            queue.cancel(sequence_ids)
