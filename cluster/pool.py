"""The pool: the ledger, the replicas, and the threads between them."""

import atexit
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from shardstep.cluster.api.checks import Prompt, Request, check_prompt
from shardstep.cluster.api.errors import Unavailable, as_unavailable
from shardstep.cluster.api.frontend import Frontend
from shardstep.cluster.api.handle import Handle, waitable
from shardstep.cluster.api.options import resolve_options
from shardstep.cluster.api.results import State, Status
from shardstep.cluster.replicas.fleet import Fleet
from shardstep.cluster.replicas.phases import Phases
from shardstep.cluster.requests.ledger import Ledger
from shardstep.cluster.requests.open_request import Decoding
from shardstep.cluster.startup import make_admission, prepare
from shardstep.worker.wire import Stop

logger = logging.getLogger(__name__)

_STRAGGLER_SECONDS = 2.0  # Replicas that start together are ready together, and the first requests should see them all.
_MAX_SLEEP_SECONDS = 3600.0


class Pool(Frontend):
    """A model on groups of Ray actors. The constructor returns once one is ready. Safe to use from any thread.

    `options` are those of the command line, with underscores. One that is not given is read from its SHARDSTEP_*
    variable.
    """

    def __init__(self, model: "str | os.PathLike[str] | None" = None, **options: Any) -> None:
        resolved = resolve_options({"model": model, **options})
        self._max_in_flight = resolved.max_queue + resolved.max_batch_requests * resolved.replicas
        self._state: State = "serving"
        self._failure: Unavailable | None = None
        self._lock = threading.RLock()
        self._closing = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._pid = os.getpid()
        self._phases = Phases()
        with ExitStack() as cleanup:
            loaded, self._layout = prepare(resolved, cleanup, self._phases)
            self._model_name, self._tokenizer = loaded.files.name, loaded.tokenizer
            self._fleet = Fleet(self._layout, resolved.max_restarts, self)
            decoding = Decoding(self._tokenizer.decode, self._tokenizer.special_names)
            self._ledger = Ledger(self._fleet.sends, decoding, resolved.max_queue)
            cleanup.callback(self._fleet.join)  # Ray must outlive the threads that wait on it.
            cleanup.callback(self._end, "closed", None)
            self._fleet.launch()
            self._await_first_replica()
            self._phases.end_with(self._fleet.shown[0].phases)
            self._admission = make_admission(loaded, self._layout, resolved)
            self._spawn(self._keep_time)
            self._cleanup = cleanup.pop_all()
        logger.debug("The pool started in %s.", self._phases)
        atexit.register(self._close_at_exit)

    def release(self, request_id: str) -> None:
        self._release(request_id, owner="")

    def status(self) -> Status:
        with self._lock:
            ledger, fleet, load = self._ledger, self._fleet, self._ledger.load
            return Status(
                state="recovering" if not fleet.num_serving and self._state == "serving" else self._state,
                running=ledger.num_running,
                waiting=ledger.num_waiting,
                pages_total=sum(replica.num_pages for replica in fleet.shown),
                pages_in_use=load.pages_in_use,
                preemptions=load.preemptions,
                swaps=load.swaps,
                restarts=fleet.num_restarts,
                exact=self._layout.is_exact,
                workers=[worker for replica in fleet.shown for worker in replica.workers],
            )

    def close(self, drain: bool = True, timeout: float | None = None) -> None:
        self._close(timeout if drain else 0, None)

    def _close(self, grace: float | None, error: Unavailable | None) -> None:
        """What is still open after `grace` seconds ends with `error`, or else as cancelled."""
        if os.getpid() != self._pid:
            return  # A forked child inherits the exit hook and the sockets, but the pool is its parent's.
        try:
            with self._lock:
                if self._state == "serving":
                    self._state = "draining"
                self._changed.wait_for(lambda: self._ledger.is_empty, waitable(grace))
        finally:  # Also on Ctrl-C during the drain.
            self._end("closed", error)
            with self._closing:
                self._cleanup.close()
                atexit.unregister(self._close_at_exit)

    def _start(self, request: Request) -> Handle:
        if os.getpid() != self._pid:
            raise Unavailable(
                "A pool does not work in a forked process. Run `shardstep serve`, and use a Client there."
            )
        submitted = time.monotonic()
        self._check_room(0, request.owner)  # A refusal should come before the cost of tokenising.
        request, command = self._admission.resolve(request)
        owner = request.owner
        handle = Handle(request.request_id, request.sampling, command.num_choices, lambda: self._cancel(handle, owner))
        with self._changing_ledger() as ledger:
            self._check_open()
            ledger.open(request, command, handle, submitted)
        return handle

    def _tokenize(self, prompt: Prompt) -> list[int]:
        return self._admission.tokenize(check_prompt(prompt))

    def _cancel(self, handle: Handle, owner: str) -> None:
        with self._changing_ledger() as ledger:
            ledger.cancel(handle, time.monotonic(), owner)

    def _release(self, request_id: str, owner: str) -> None:
        with self._lock:
            self._ledger.release(request_id, owner)

    def _check_room(self, num_arriving: int, owner: str) -> None:
        with self._lock:
            self._check_open()
            self._ledger.check_room(num_arriving, owner)

    def _check_open(self) -> None:
        if self._state != "serving":
            raise Unavailable(
                f"The pool has failed. {self._failure}" if self._failure else f"The pool is {self._state}."
            )

    @contextmanager
    def _changing_ledger(self) -> Iterator[Ledger]:
        with self._lock:
            due = self._ledger.next_due
            yield self._ledger
            if self._ledger.next_due < due or (self._state == "draining" and self._ledger.is_empty):
                self._changed.notify_all()

    def _has_ended(self) -> bool:
        return self._state in ("closed", "failed")

    def _await_first_replica(self) -> None:
        with self._lock:
            self._changed.wait_for(lambda: self._has_served() or self._has_ended())
            self._changed.wait_for(lambda: not self._fleet.is_loading or self._has_ended(), _STRAGGLER_SECONDS)
            if self._failure:
                raise self._failure

    def _has_served(self) -> bool:
        return self._fleet.has_served

    def _note_serving(self) -> None:
        self._fleet.has_served = True
        self._changed.notify_all()

    def _keep_time(self) -> None:
        with self._lock:
            while not self._has_ended():
                with self._changing_ledger() as ledger:
                    ledger.expire(time.monotonic())
                self._changed.wait(min(self._ledger.next_due - time.monotonic(), _MAX_SLEEP_SECONDS))

    def _spawn(self, work: Callable[[], None]) -> threading.Thread:
        """A thread whose failure is the pool's: no caller may be left waiting."""

        def run() -> None:
            try:
                work()
            except Exception as error:
                self._end("failed", as_unavailable(error))

        thread = threading.Thread(target=run, name=f"shardstep-{work.__name__.lstrip('_')}", daemon=True)
        thread.start()
        return thread

    def _end(self, state: State, error: Unavailable | None) -> None:
        with self._lock:
            if self._has_ended():
                return
            self._state = state
            self._fleet.stop(Stop.DRAIN if self._ledger.is_empty else Stop.ABORT)
            self._ledger.end_all(error, time.monotonic())
            self._changed.notify_all()
            if state == "failed":
                if self._has_served():
                    logger.error("The pool has failed. %s", error)
                self._failure = error

    def _close_at_exit(self) -> None:
        self.close(drain=False)
