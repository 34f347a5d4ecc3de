"""The pool: the ledger, the replica, and the threads between them."""

import atexit
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from shardstep.cluster.api.checks import Prompt, Request, check_prompt
from shardstep.cluster.api.errors import ShardstepError, Unavailable, describe
from shardstep.cluster.api.frontend import Frontend
from shardstep.cluster.api.handle import Handle, waitable
from shardstep.cluster.api.results import State, Status
from shardstep.cluster.options import resolve_options
from shardstep.cluster.requests.ledger import Ledger
from shardstep.cluster.startup import start
from shardstep.cluster.supervisor import Supervisor
from shardstep.worker.wire import Stop

logger = logging.getLogger(__name__)

_ABORT_SECONDS = 2.0  # How long the ranks get to finish their step before they are killed.
_MAX_SLEEP_SECONDS = 3600.0


class Pool(Frontend):
    """A model on a group of Ray actors. It is ready when the constructor returns, and safe to use from any thread.

    `options` are those of the command line, with underscores. One that is not given is read from its SHARDSTEP_*
    variable.
    """

    def __init__(self, model: "str | os.PathLike[str] | None" = None, **options: Any) -> None:
        resolved = resolve_options({"model": model, **options})
        self._max_in_flight = resolved.max_queue + resolved.max_batch_requests
        self._state: State = "serving"
        self._failure: Unavailable | None = None
        self._lock = threading.RLock()
        self._closing = threading.Lock()
        self._changed = threading.Condition(self._lock)
        with ExitStack() as cleanup:
            started = start(resolved, cleanup)
            self._admission, self._replica = started.admission, started.replica
            self._ledger = Ledger(self._replica.send, self._admission.tokenizer.decode, resolved.max_queue)
            self._supervisor = Supervisor(self._replica, resolved.max_restarts, self._changing_ledger, self._has_ended)
            self._supervising = self._spawn(self._supervisor.run)
            self._spawn(self._keep_time)
            self._cleanup = cleanup.pop_all()
        self._pid = os.getpid()
        atexit.register(self._close_at_exit)

    def release(self, request_id: str) -> None:
        with self._lock:
            self._ledger.release(request_id)

    def status(self) -> Status:
        with self._lock:
            ledger = self._ledger
            return Status(
                state="recovering" if self._supervisor.is_recovering and self._state == "serving" else self._state,
                running=ledger.num_running,
                waiting=ledger.num_waiting,
                pages_total=self._replica.ready[0].shape.num_pages,
                pages_in_use=ledger.load.pages_in_use,
                preemptions=ledger.load.preemptions,
                swaps=ledger.load.swaps,
                restarts=self._supervisor.num_restarts,
                exact=self._replica.is_exact,
                workers=self._replica.workers,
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
                self._supervising.join(0 if self._supervisor.is_recovering else _ABORT_SECONDS)
                self._replica.stopping.set()
                self._supervising.join()  # Ray must outlive the thread that waits on it.
                self._cleanup.close()
                atexit.unregister(self._close_at_exit)

    def _start(self, request: Request) -> Handle:
        if os.getpid() != self._pid:
            raise Unavailable(
                "A pool does not work in a forked process. Run `shardstep serve`, and use a Client there."
            )
        submitted = time.monotonic()
        with self._lock:
            self._check_open()
            self._ledger.check_room(request.request_id)  # A refusal should come before the cost of tokenising.
        request, command = self._admission.resolve(request)
        handle = Handle(request.request_id, request.sampling, command.num_choices, lambda: self._cancel(handle))
        with self._changing_ledger() as ledger:
            self._check_open()
            ledger.open(request, command, handle, submitted)
        return handle

    def _tokenize(self, prompt: Prompt) -> list[int]:
        return self._admission.tokenize(check_prompt(prompt))

    def _cancel(self, handle: Handle) -> None:
        with self._changing_ledger() as ledger:
            ledger.cancel(handle, time.monotonic())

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
                known = isinstance(error, ShardstepError)
                self._end("failed", Unavailable(str(error) if known else f"{type(error).__name__}: {describe(error)}"))

        thread = threading.Thread(target=run, name=f"shardstep-{work.__name__.lstrip('_')}", daemon=True)
        thread.start()
        return thread

    def _end(self, state: State, error: Unavailable | None) -> None:
        with self._lock:
            if self._has_ended():
                return
            self._state = state
            self._replica.send(Stop.DRAIN if self._ledger.is_empty else Stop.ABORT)
            self._ledger.end_all(error, time.monotonic())
            self._changed.notify_all()
            if state == "failed":
                logger.error("The pool has failed. %s", error)
                self._failure = error
                self._replica.stopping.set()

    def _close_at_exit(self) -> None:
        self.close(drain=False)
