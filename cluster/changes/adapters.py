"""Loading and unloading adapters while the pool serves. Neither holds up a request."""

import threading
from collections.abc import Collection, Mapping
from itertools import count

from shardstep.cluster.api.errors import InvalidOption, InvalidRequest, brief
from shardstep.cluster.changes.adapter_files import read_adapter
from shardstep.cluster.changes.peft import read_modules
from shardstep.cluster.dispatcher import Dispatcher
from shardstep.cluster.replicas.states import GroupStates
from shardstep.engine.spec.adapters import Adapter
from shardstep.engine.spec.model import FallbackSpec, ModelSpec

_MAX_NAME_LENGTH = 256


class Adapters:
    """One thread at a time may call it."""

    def __init__(
        self, spec: ModelSpec | FallbackSpec, model_names: Collection[str], dispatcher: Dispatcher, states: GroupStates
    ) -> None:
        self._spec, self._model_names, self._dispatcher, self._states = spec, model_names, dispatcher, states
        self._numbers = count(1)

    def read_all(self, sources: Mapping[str, str]) -> dict[str, Adapter]:
        """For the option `adapters`."""
        adapters = {}
        for name, source in sources.items():
            try:
                adapters[name] = self._read(name, source)
            except InvalidRequest as error:
                raise InvalidOption(f"Cannot use the adapter {brief(name)}. {error}") from None
        return adapters

    def load(self, name: str, source: str) -> None:
        if name in self._dispatcher.adapters:
            raise InvalidRequest(f"The adapter {brief(name)} is loaded already. Unload it first.", "name")
        self.add(name, self._read(name, source))

    def add(self, name: str, adapter: Adapter) -> None:
        self._states.add_adapter(adapter)
        self._dispatcher.name_adapter(name, adapter.number)

    def unload(self, name: str) -> None:
        """Its open requests finish with it, and the ranks drop it after the last."""
        number = self._dispatcher.find_adapter(name)
        self._dispatcher.name_adapter(name, None)

        def drop() -> None:
            self._dispatcher.await_unused(number)
            self._states.drop_adapter(number)

        threading.Thread(target=drop, name="shardstep-unload", daemon=True).start()

    def _read(self, name: str, source: str) -> Adapter:
        if not 0 < len(name) <= _MAX_NAME_LENGTH or not name.isprintable():
            raise InvalidRequest(f"An adapter's name must be 1 to {_MAX_NAME_LENGTH} printable characters.", "name")
        if name in self._model_names:
            raise InvalidRequest(f"{brief(name)} is the model's own name, so an adapter cannot have it.", "name")
        if isinstance(self._spec, FallbackSpec):
            raise InvalidRequest("Adapters cannot be used: the model runs on transformers' own modules.")
        files = read_adapter(source)
        return Adapter(next(self._numbers), read_modules(files.config, files.list_shapes(), self._spec), files.weights)
