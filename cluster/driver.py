"""The driver: it starts a pool's replicas, admits requests, and ends it all. Servers and batch jobs use it directly."""

import atexit
import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack

from shardstep.cluster.api.change import Change
from shardstep.cluster.api.checks import Prompt, Request, check_prompt
from shardstep.cluster.api.errors import Unavailable, as_unavailable
from shardstep.cluster.api.frontend import Frontend
from shardstep.cluster.api.handle import Handle
from shardstep.cluster.api.options import Options
from shardstep.cluster.api.results import State, Status
from shardstep.cluster.changes.adapters import Adapters
from shardstep.cluster.changes.controller import Controller
from shardstep.cluster.changes.store import WeightStore
from shardstep.cluster.dispatcher import Dispatcher
from shardstep.cluster.replicas.fleet import Fleet
from shardstep.cluster.replicas.phases import Phases
from shardstep.cluster.requests.quota import Quota
from shardstep.cluster.startup import make_admitter, prepare
from shardstep.engine.spec.model import name_quantization
from shardstep.worker.wire import Stop

logger = logging.getLogger(__name__)


class Driver(Frontend):
    """The constructor returns once a replica serves. Any thread may use it."""

    def __init__(self, options: Options) -> None:
        self.options, self.phases = options, Phases()
        self._max_in_flight = options.max_open_requests
        self._state: State = "serving"
        self._failure: Unavailable | None = None
        self._state_lock, self._closing = threading.Lock(), threading.Lock()
        self._pid = os.getpid()
        self.has_remote_callers = False
        """A server sets this. Its clients are not shown what a failed rank printed, which may be about others."""
        with ExitStack() as cleanup:
            model, self.layout = prepare(options, cleanup, self.phases)
            self.model_name, self.tokenizer = model.files.name, model.tokenizer
            self.served_names = options.served_names or (model.files.short_name,)
            self.fleet = Fleet(self.layout, options.max_restarts)
            self.dispatcher = Dispatcher(self.fleet.sends, self.tokenizer, Quota(options.max_queue))
            store = WeightStore(options.update_dir)
            cleanup.callback(store.close)
            adapters = Adapters(model.spec, (*self.served_names, self.model_name), self.dispatcher, self.fleet.states)
            self._controller = Controller(self.dispatcher, self.fleet.states, store, adapters)
            first_adapters = adapters.read_all(options.adapters)  # A faulty one is found before the weights load.
            cleanup.callback(self.fleet.join)  # Ray must outlive the threads that wait on it.
            cleanup.callback(self._end, "closed", None)
            self.fleet.launch(self.dispatcher, self._spawn)
            self.fleet.await_first_replica()
            if self._failure:
                raise self._failure
            for name, adapter in first_adapters.items():
                adapters.add(name, adapter)
            self.phases.end_with(self.fleet.shown[0].phases)
            self._admitter = make_admitter(model, self.layout, options)
            self._spawn("timers", self.dispatcher.keep_time)
            self._cleanup = cleanup.pop_all()
        logger.debug("The pool started in %s.", self.phases)
        atexit.register(self.close, drain=False)

    def start(self, request: Request) -> Handle:
        """Like `submit`, for a request whose values have been checked."""
        self._refuse_fork()
        submitted = time.monotonic()
        self.dispatcher.check_room(request.owner)
        request, command, plan = self._admitter.resolve(request)
        return self.dispatcher.open(request, command, submitted, plan)

    def change(self, change: Change) -> int:
        self._refuse_fork()
        return self._controller.apply(change)

    _start, _change = start, change

    def tokenize(self, prompt: Prompt, add_special_tokens: bool = True) -> list[int]:
        return self._admitter.tokenize(check_prompt(prompt), add_special_tokens)

    def release(self, request_id: str, owner: str = "") -> None:
        self.dispatcher.release((owner, request_id))

    def status(self) -> Status:
        (load, num_waiting), replicas = self.dispatcher.count_load(), self.fleet.shown
        config = self.layout.config
        return Status(
            state=self._describe_state(),
            running=load.running,
            waiting=num_waiting,
            pages_total=sum(replica.num_pages for replica in replicas),
            pages_in_use=load.pages_in_use,
            preemptions=load.preemptions,
            swaps=load.swaps,
            restarts=self.fleet.num_restarts,
            exact=self.layout.is_exact,
            workers=[worker for replica in replicas for worker in replica.workers],
            quantization=name_quantization(config.spec),
            cache_dtype=config.dtype if config.cache_dtype == "auto" else config.cache_dtype,
            weights_version=self.fleet.states.target.weights.number,
            drafter=self.layout.first[0].drafter,
            drafted_tokens=sum(drafted for drafted, _ in self.dispatcher.drafts),
            accepted_tokens=sum(accepted for _, accepted in self.dispatcher.drafts),
            adapters=[*self.dispatcher.adapters],
        )

    def close(self, drain: bool = True, timeout: float | None = None, error: Unavailable | None = None) -> None:
        """Requests that are still open after the drain end with `error`, or else as cancelled."""
        if os.getpid() != self._pid:
            return  # A forked child inherits the exit hook and the sockets, but the pool is its parent's.
        try:
            self.dispatcher.drain(0)
            with self._state_lock:
                self._state = "draining" if self._state == "serving" else self._state
            self.dispatcher.drain(timeout if drain else 0)
        finally:  # Also on Ctrl-C during the drain.
            self._end("closed", error)
            with self._closing:
                self._cleanup.close()
                atexit.unregister(self.close)

    def _describe_state(self) -> State:
        gates = self.dispatcher.gates
        if self._state != "serving":
            return self._state
        if "asleep" in gates:  # A group that fails meanwhile is replaced only when the pool wakes.
            return "asleep"
        return "recovering" if not self.fleet.num_serving else "paused" if "paused" in gates else "serving"

    def _refuse_fork(self) -> None:
        if os.getpid() != self._pid:
            raise Unavailable(
                "A pool does not work in a forked process. Run `shardstep serve`, and use a Client there."
            )

    def _spawn(self, name: str, work: Callable[[], None]) -> threading.Thread:
        """Start a thread whose failure fails the pool, so that no caller is left waiting."""

        def run() -> None:
            try:
                work()
            except Exception as error:
                self._end("failed", as_unavailable(error))

        thread = threading.Thread(target=run, name=f"shardstep-{name}", daemon=True)
        thread.start()
        return thread

    def _end(self, state: State, error: Unavailable | None) -> None:
        with self._state_lock:
            if self._state in ("closed", "failed"):
                return
            self._state, refusal = state, "The pool is closed."
            if state == "failed":
                self._failure, refusal = error, f"The pool has failed. {error}"
                if self.fleet.has_served:
                    logger.error("%s", refusal)
                if self.has_remote_callers:  # The rank's output follows the first line.
                    refusal, error = refusal.partition("\n")[0], Unavailable(str(error).partition("\n")[0])
            self.fleet.stop(Stop.DRAIN if self.dispatcher.drain(0) else Stop.ABORT)
            self.dispatcher.end_all(refusal, error)
