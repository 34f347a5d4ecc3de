"""The dispatcher runs the ledger: it adds the lock and the clock, sends the commands, and writes the results.

Each call changes the ledger under the lock and sends the commands that follow, so that they leave in order. The events
that follow are queued, and are turned into text after the lock has been let go. So a submission or a status never waits
for detokenising, though a cancel does. One thread at a time delivers events, which keeps each request's in order.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from shardstep.cluster.api.checks import Request
from shardstep.cluster.api.errors import InvalidRequest, Unavailable, brief
from shardstep.cluster.api.handle import Handle, waitable
from shardstep.cluster.api.meter import Meter
from shardstep.cluster.replies.plan import ReplyPlan
from shardstep.cluster.requests.events import Began, DraftsVerified, Event, PromptScored, TokenSampled
from shardstep.cluster.requests.ledger import Gate, Ledger
from shardstep.cluster.requests.open_request import Key, OpenRequest
from shardstep.cluster.requests.quota import Quota, count_bytes
from shardstep.cluster.requests.restarts import Blame
from shardstep.cluster.text.tokenizer import Tokenizer
from shardstep.cluster.text.writer import ResultWriter
from shardstep.engine.core.messages import Admit, Command, Load, Report

_POLL_SECONDS = 0.5


class Dispatcher:
    """Any thread may call it. A thread that holds the delivery lock may take the ledger's, but not the other way."""

    def __init__(
        self,
        sends: Sequence[Callable[[Command], object]],
        tokenizer: Tokenizer,
        quota: Quota,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`sends` has a function for each replica, which must not wait."""
        self.meter = Meter()
        self._sends, self._tokenizer, self._quota, self._clock = sends, tokenizer, quota, clock
        self.drafts = [(0, 0)] * len(sends)
        """For each replica, the tokens that it has drafted and accepted."""
        self._ledger = Ledger(len(sends), quota)
        self._lock = threading.Condition()  # Notified when a timer is due sooner, and when a wait for requests is over.
        self._refusal: str | None = None
        self._has_ended = False
        self.adapters: dict[str, int] = {}
        """The number of each adapter that new requests may use. It is only ever replaced, so reading needs no lock."""
        self._delivery_lock = threading.Lock()
        self._undelivered: deque[tuple[Event, float]] = deque()
        self._writers: dict[OpenRequest, ResultWriter] = {}

    def count_load(self) -> tuple[Load, int]:
        """The replicas' load, and how many choices wait."""
        with self._lock:
            load = self._ledger.load
            return load, self._ledger.num_choices - load.running

    @property
    def gates(self) -> set[Gate]:
        with self._lock:
            return set(self._ledger.gates)

    def check_open(self) -> None:
        if self._refusal:
            raise Unavailable(self._refusal)

    def check_room(self, owner: str, num_arriving: int = 0) -> None:
        """Raises what `open` would for a closed pool or a full queue, before a request is tokenised."""
        with self._lock:
            self.check_open()
            self._quota.check_place(owner, num_arriving)

    def open(self, request: Request, command: Admit, submitted: float, plan: ReplyPlan | None = None) -> Handle:
        writer = ResultWriter(request, command, self._tokenizer, self.meter, submitted, plan)
        num_bytes = count_bytes(command, request.sampling.stop or ())
        opened = OpenRequest((request.owner, request.request_id), command, num_bytes, request.hold)
        with self._changing() as ledger:
            self.check_open()
            if (adapter := request.sampling.adapter) is not None:  # Under the lock, so that it is not being dropped.
                opened.command = command._replace(rule=command.rule._replace(adapter_number=self.find_adapter(adapter)))
            ledger.open(opened, None if request.timeout is None else submitted + request.timeout)
            self._writers[opened] = writer
        return Handle(writer.buffer, partial(self._cancel, opened))

    def release(self, key: Key) -> None:
        with self._changing() as ledger:
            ledger.release(key)

    def find_adapter(self, name: str) -> int:
        if (number := self.adapters.get(name)) is None:
            known = brief([*self.adapters], 400) if self.adapters else "none"
            raise InvalidRequest(f"There is no adapter {brief(name)}. The pool has {known}.", "adapter")
        return number

    def name_adapter(self, name: str, number: int | None) -> None:
        with self._lock:
            self.adapters = {key: value for key, value in (self.adapters | {name: number}).items() if value}

    def await_unused(self, adapter_number: int) -> None:
        with self._lock:
            while self._ledger.uses_adapter(adapter_number):
                self._lock.wait(_POLL_SECONDS)

    def close_gate(self, gate: Gate, drain: bool) -> None:
        """New requests wait from now on. Returns when the earlier ones have ended, or the gate is open again."""
        with self._changing() as ledger:
            ledger.gates.add(gate)
            if not drain:
                ledger.cancel_past_gate()
        with self._lock:
            self._lock.wait_for(lambda: ledger.are_replicas_empty or gate not in ledger.gates)
        self._deliver()

    def open_gate(self, gate: Gate) -> None:
        with self._changing() as ledger:
            ledger.open_gate(gate)
            self._lock.notify_all()

    def end_change(self, weights_version: int, is_asleep: bool) -> None:
        with self._changing() as ledger:
            ledger.weights_version = weights_version
            (ledger.gates.add if is_asleep else ledger.gates.discard)("asleep")
            ledger.open_gate("changing")

    def expire(self) -> None:
        with self._changing() as ledger:
            ledger.expire(self._clock())
        self._deliver()

    def keep_time(self) -> None:
        """Ends timeouts and holds as they fall due, until `end_all`."""
        while not self._has_ended:
            self.expire()
            with self._lock:
                if not self._has_ended:
                    self._lock.wait(waitable(self._ledger.next_due - self._clock()))

    def drain(self, timeout: float | None) -> bool:
        """Refuse new requests, and wait for the open ones. Returns whether all that can run have ended."""
        with self._lock:
            self._refusal = self._refusal or "The pool is draining."
            return self._lock.wait_for(self._is_drained, waitable(timeout))

    def end_all(self, refusal: str, error: Unavailable | None) -> None:
        """Open requests end with `error`, or else as cancelled. New ones get `refusal`."""
        with self._changing() as ledger:
            self._refusal, self._has_ended = refusal, True
            ledger.end_all(error)
        self._deliver()

    def note_serving(self, replica: int, cache_tokens: int, probe_length: int | None) -> None:
        with self._changing() as ledger:
            ledger.resume(replica, cache_tokens, probe_length)

    def note_report(self, replica: int, report: Report) -> bool:
        if report.num_prefilled or report.num_decoded:
            self.meter.note_step(report.num_prefilled, report.num_decoded)
        for _, num_drafted, num_accepted in report.drafted:
            self.drafts[replica] = self.drafts[replica][0] + num_drafted, self.drafts[replica][1] + num_accepted
        with self._changing() as ledger:
            has_progressed = ledger.record(replica, report, self._clock())
        self._deliver()
        return has_progressed

    def note_failure(self, replica: int, cause: str) -> Blame:
        with self._changing() as ledger:
            blame = ledger.interrupt(replica, cause)
        self._deliver()
        return blame

    def note_stranded(self, replica: int) -> None:
        with self._changing() as ledger:
            ledger.strand(replica)

    def note_emptied(self, replica: int) -> None:
        with self._changing() as ledger:
            ledger.note_emptied(replica)

    def _is_drained(self) -> bool:
        """Nothing would end the wait of a paused or sleeping pool's requests."""
        ledger = self._ledger
        return ledger.are_replicas_empty if ledger.gates - {"changing"} else ledger.is_empty

    def _cancel(self, request: OpenRequest) -> None:
        with self._changing() as ledger:
            ledger.cut_short(request, "cancelled")
        self._deliver()

    def _stop_choice(self, request: OpenRequest, choice: int) -> None:
        with self._changing() as ledger:
            ledger.stop_choice(request, choice, self._clock())

    @contextmanager
    def _changing(self) -> Iterator[Ledger]:
        with self._lock:
            due = self._ledger.next_due
            yield self._ledger
            (commands, events), now = self._ledger.take_effects(), self._clock()
            for replica, command in commands:
                self._sends[replica](command)
            self._undelivered.extend([(event, now) for event in events])
            if self._ledger.next_due < due or (
                (self._refusal or self._ledger.gates) and self._ledger.are_replicas_empty
            ):
                self._lock.notify_all()

    def _deliver(self) -> None:
        """When this returns, every event so far has reached its result."""
        with self._delivery_lock:
            while self._undelivered:
                event, now = self._undelivered.popleft()
                if writer := self._writers.get(event.request):
                    self._write(writer, event, now)
                    if writer.buffer.summary is not None:
                        del self._writers[event.request]

    def _write(self, writer: ResultWriter, event: Event, now: float) -> None:
        writer.weights_version = event.request.weights_version
        if isinstance(event, TokenSampled):
            request, choice, sample, reason = event
            writer.add_token(choice, sample, reason, now, lambda: self._stop_choice(request, choice))
        elif isinstance(event, PromptScored):
            writer.add_prompt_score(event.sample)
        elif isinstance(event, DraftsVerified):
            writer.count_drafts(event.num_drafted, event.num_accepted)
        elif isinstance(event, Began):
            writer.start(event.num_cached_tokens, now)
        else:
            writer.end(event.reason, now, event.error)
