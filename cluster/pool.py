"""The pool: the ledger, the group, and the threads between them."""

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
from shardstep.cluster.api.results import State, Status, Worker
from shardstep.cluster.options import resolve_options
from shardstep.cluster.requests.ledger import Ledger
from shardstep.cluster.startup import start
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
        self._timer_changed = threading.Condition(self._lock)
        self._stopped = threading.Event()
        with ExitStack() as cleanup:
            started = start(resolved, cleanup)
            self._admission, self._group, self._channel = started.admission, started.group, started.channel
            self._ledger = Ledger(self._channel.send, self._admission.tokenizer.decode, resolved.max_queue)
            self._reader = self._spawn(self._read_reports)
            self._supervisor = self._spawn(self._supervise)
            self._spawn(self._keep_time)
            self._cleanup = cleanup.pop_all()
        self._pid = os.getpid()
        atexit.register(self._close_at_exit)

    def release(self, request_id: str) -> None:
        with self._lock:
            self._ledger.release(request_id)

    def status(self) -> Status:
        ranks = self._group.ready
        workers = [
            Worker(0, index, rank.pid, node, rank.device, rank.weight_bytes, rank.cache_bytes, rank.kernels)
            for index, (rank, node) in enumerate(zip(ranks, self._group.nodes, strict=True))
        ]
        with self._lock:
            ledger = self._ledger
            return Status(
                state=self._state,
                running=ledger.num_running,
                waiting=ledger.num_waiting,
                pages_total=ranks[0].shape.num_pages,
                pages_in_use=ledger.load.pages_in_use,
                preemptions=ledger.load.preemptions,
                swaps=ledger.load.swaps,
                restarts=0,
                exact=self._group.is_exact,
                workers=workers,
            )

    def close(self, drain: bool = True, timeout: float | None = None) -> None:
        if os.getpid() != self._pid:
            return  # A forked child inherits the exit hook and the sockets, but the pool is its parent's.
        try:
            with self._lock:
                if self._state == "serving":
                    self._state = "draining"
                    self._channel.send(Stop.DRAIN)
            if drain:
                self._stopped.wait(waitable(timeout))
        finally:  # Also on Ctrl-C during the drain.
            self._end("closed", None)
            with self._closing:
                self._supervisor.join(_ABORT_SECONDS)
                self._group.remove()
                self._supervisor.join()  # Ray must outlive the thread that waits on it.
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
        with self._lock:
            self._ledger.cancel(handle, time.monotonic())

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
            if self._ledger.next_due < due:
                self._timer_changed.notify()

    def _read_reports(self) -> None:
        try:
            for report in self._channel.reports():
                with self._changing_ledger() as ledger:
                    ledger.record(report, time.monotonic())
        finally:
            self._channel.close()

    def _supervise(self) -> None:
        self._group.wait()
        self._reader.join()
        with self._lock:
            if self._state == "serving" or self._ledger.num_running or self._ledger.num_waiting:
                raise Unavailable("The connection to rank 0 was lost.")
        self._stopped.set()

    def _keep_time(self) -> None:
        with self._lock:
            while self._state in ("serving", "draining"):
                self._ledger.expire(time.monotonic())
                self._timer_changed.wait(min(self._ledger.next_due - time.monotonic(), _MAX_SLEEP_SECONDS))

    def _spawn(self, work: Callable[[], None]) -> threading.Thread:
        """A thread whose failure is the pool's: no caller may be left waiting."""

        def run() -> None:
            try:
                work()
            except Exception as error:
                known = isinstance(error, ShardstepError)
                self._end("failed", Unavailable(str(error) if known else f"{type(error).__name__}: {describe(error)}"))

        thread = threading.Thread(target=run, name=f"shardstep{work.__name__}", daemon=True)
        thread.start()
        return thread

    def _end(self, state: State, failure: Unavailable | None) -> None:
        with self._lock:
            if self._state in ("closed", "failed"):
                return
            if failure:
                logger.error("The pool has failed. %s", failure)
            self._state, self._failure = state, failure
            self._channel.send(Stop.ABORT)
            self._ledger.end_all(failure, time.monotonic())
            self._timer_changed.notify()
            self._stopped.set()
        if failure:
            self._group.remove()  # The other ranks may be waiting for the dead one.

    def _close_at_exit(self) -> None:
        self.close(drain=False)
