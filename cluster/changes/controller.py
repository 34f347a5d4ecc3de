"""The steps of each change, in an order that gives a request one version of the weights from its start to its end."""

import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from shardstep.cluster.api.change import Change, WeightSource
from shardstep.cluster.changes.adapters import Adapters
from shardstep.cluster.changes.store import WeightStore
from shardstep.cluster.dispatcher import Dispatcher
from shardstep.cluster.replicas.states import GroupStates

logger = logging.getLogger(__name__)


class Controller:
    """Any thread may call `apply`. Changes that reach the ranks take turns; a pause and its end wait for none."""

    def __init__(self, dispatcher: Dispatcher, states: GroupStates, store: WeightStore, adapters: Adapters) -> None:
        self._adapters = adapters
        self._dispatcher, self._states, self._store = dispatcher, states, store
        self._turn = threading.Lock()

    def apply(self, change: Change) -> int:
        """Returns the version of the weights after the change."""
        self._dispatcher.check_open()
        if change.kind == "update_weights":
            return self._update(change.source, change.drain)
        if change.kind == "pause":
            self._dispatcher.close_gate("paused", change.drain)
        elif change.kind == "resume":
            self._dispatcher.open_gate("paused")
        elif change.kind == "load_adapter":
            assert isinstance(change.source, str | os.PathLike)
            with self._turn:
                self._adapters.load(change.name, os.fspath(change.source))
        elif change.kind == "unload_adapter":
            with self._turn:
                self._adapters.unload(change.name)
        else:
            with self._turn:
                was_asleep = self._states.target.is_asleep
                if change.kind != ("sleep" if was_asleep else "wake"):
                    with self._emptied(change.drain):
                        self._states.aim(is_asleep={"sleep": True, "wake": False}.get(change.kind))
        return self._states.target.weights.number

    def _update(self, source: WeightSource, drain: bool) -> int:
        """Until `aim`, nothing has changed. From then on, every group takes the new version, also one that starts."""
        with self._turn:
            began = time.monotonic()
            try:
                weights = self._states.check(self._store.add(source))
                with self._emptied(drain):
                    self._states.aim(weights=weights)
            finally:
                self._store.keep_only(self._states.list_needed_files())
            logger.info("The weights are at version %d, after %.1f s.", weights.number, time.monotonic() - began)
            return weights.number

    @contextmanager
    def _emptied(self, drain: bool) -> Iterator[None]:
        """The ranks have no request inside the block, and are in the state that it aims at afterwards.

        If the caller is interrupted before they are, the next requests still follow the change in each group's stream.
        """
        try:
            self._dispatcher.close_gate("changing", drain)
            yield
            self._states.await_target()
        finally:
            target = self._states.target
            self._dispatcher.end_change(target.weights.number, target.is_asleep)
