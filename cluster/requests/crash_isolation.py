"""Which requests the group is given, and which of them is to blame when it fails.

A new group first gets a probe of our own, which shows that it can step at all. Then each request with enough strikes
runs alone, for a prefill and two steps of decoding. If a group fails under it twice, it is the cause: once could be
chance. When all have passed, every request resumes.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from shardstep.cluster.requests.open_request import STRIKES_FOR_TRIAL, OpenRequest
from shardstep.cluster.requests.restarts import Blame
from shardstep.engine.core.messages import Admit, Command, Output
from shardstep.engine.core.rule import SamplingRule

_STRIKES_TO_FAIL = 4
_TRIAL_TOKENS = 3  # With overlap, a crash also loses the token of the step before it.


@dataclass
class _Trial:
    request: OpenRequest | None
    """None for the probe."""
    awaited: set[int]
    is_cut_short: bool = False
    """Whether the ranks may still be running a step for a choice that has ended here."""


class CrashIsolation:
    def __init__(
        self, send: Callable[[Command], object], requests: Collection[OpenRequest], take_ids: Callable[[int], int]
    ) -> None:
        """`requests` is a live view of the replica's requests, oldest first."""
        self._send = send
        self._requests = requests
        self._take_ids = take_ids
        self.is_open = False
        """Whether the group is given every request."""
        self._trial: _Trial | None = None
        self._probe_length = 2

    def is_trying(self, request: OpenRequest) -> bool:
        return self._trial is not None and self._trial.request is request

    def admit(self, request: OpenRequest) -> None:
        if self.is_open:
            self._send(request.resume())

    def open(self) -> None:
        """Give the group every request."""
        self._trial, self.is_open = None, True
        for request in self._requests:
            self.admit(request)

    def close(self) -> None:
        self._trial, self.is_open = None, False

    def interrupt(self) -> tuple[Blame, OpenRequest | None]:
        """The group has gone. Returns the blame, and the request that has it, if one does."""
        tried, was_open = self._trial.request if self._trial else None, self.is_open
        self.close()
        # If none had started, the fault may yet lie in scheduling one.
        running = [request for request in self._requests if request.is_running] or list(self._requests)
        for request in self._requests:
            request.is_running = False
        if not (was_open or tried):
            return Blame.GROUP, None
        for request in [tried] if tried else running:
            request.strikes += 1
        if tried and tried.strikes >= _STRIKES_TO_FAIL:
            for request in self._requests:
                request.strikes = min(request.strikes, STRIKES_FOR_TRIAL - 1)
            return Blame.REQUEST, tried
        return Blame.UNKNOWN if running else Blame.IDLE, None

    def begin(self, probe_length: int) -> None:
        """A new group is ready. The probe is a prefill and a decode, with that many tokens in all."""
        self._probe_length = max(probe_length, 2)
        self._probe()

    def forget(self, request: OpenRequest) -> None:
        """It was cut short. If it was on trial, its step may yet fail, and the next suspect must not be blamed."""
        if self.is_trying(request):
            self._probe()

    def note_stop_string(self, sequence_id: int) -> None:
        if self._trial and sequence_id in self._trial.awaited:
            self._trial.awaited.remove(sequence_id)
            self._trial.is_cut_short = True

    def receive(self, output: Output) -> Output:
        """The output as it would have been outside a trial, whose limit of tokens is not the request's."""
        trial = self._trial
        if not (trial and output.finish_reason and output.sequence_id in trial.awaited):
            return output
        trial.awaited.remove(output.sequence_id)
        if trial.request and output.finish_reason == "length" and trial.request.tokens_left(output.sequence_id) > 1:
            return output._replace(finish_reason=None)
        return output

    def advance(self) -> None:
        """Call it after each report. Once a trial ends, it starts the next one, or gives the group every request."""
        if not self._trial or self._trial.awaited:
            return
        if self._trial.is_cut_short:
            return self._probe()
        suspect = next((request for request in self._requests if request.is_suspect), None)
        if not suspect:
            return self.open()
        self._trial = _Trial(suspect, set(suspect.open_ids))
        self._send(suspect.resume()._replace(max_new_tokens=_TRIAL_TOKENS, holds_pages=False))

    def _probe(self) -> None:
        sequence_id, num_prompt = self._take_ids(1), max(self._probe_length - 2, 1)
        self._trial = _Trial(None, {sequence_id})
        self._send(Admit(sequence_id, [0] * num_prompt, num_prompt, self._probe_length, SamplingRule()))
