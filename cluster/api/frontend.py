"""The methods that `Pool` and `Client` share. A subclass starts a checked request, and makes a change."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial
from numbers import Number
from typing import TYPE_CHECKING, Any, Self

from tqdm import tqdm

from shardstep.cluster.api.change import Change, WeightSource
from shardstep.cluster.api.chat import prefix_key
from shardstep.cluster.api.checks import Prompt, Request, check_request
from shardstep.cluster.api.errors import InvalidRequest
from shardstep.cluster.api.handle import Handle
from shardstep.cluster.api.results import Result, Status
from shardstep.cluster.api.stream import Stream
from shardstep.cluster.api.submitting import submit_all
from shardstep.engine.core.sampling import Sampling

if TYPE_CHECKING:
    from transformers import GenerationConfig


class Frontend(ABC):
    _max_in_flight: int
    """How many of its requests one call of `generate` has open at a time."""

    def submit(
        self,
        prompt: Prompt,
        sampling: "Sampling | GenerationConfig | None" = None,
        request_id: str | None = None,
        priority: int = 0,
        timeout: float | None = None,
        hold: float | None = None,
    ) -> Handle:
        """Start a request, or raise `InvalidRequest`, `Overloaded` or `Unavailable`.

        A prompt is text, a list of token ids, a list of messages or a `Chat`. A lower `priority` runs sooner. After
        `timeout` seconds the request ends with what it has. With `hold`, its pages stay in the cache for that many
        seconds after its end, or until `release`.
        """
        return self._start(check_request(prompt, sampling, request_id, priority, timeout, hold))

    def stream(self, prompt: Prompt, sampling: "Sampling | GenerationConfig | None" = None, **options: Any) -> Stream:
        """Like `submit`, but gives the chunks as they come."""
        return Stream(self.submit(prompt, sampling, **options))

    def generate(
        self,
        prompts: Sequence[Prompt],
        sampling: "Sampling | GenerationConfig | Sequence[Sampling | GenerationConfig] | None" = None,
        progress: bool = False,
    ) -> list[Result]:
        """A result for each prompt, in order. A bad prompt's result has `error` set; a full queue is waited for."""
        prompts = _list_prompts(prompts)
        samplings: Sequence[Any] = sampling if isinstance(sampling, list | tuple) else [sampling] * len(prompts)
        if len(samplings) != len(prompts):
            raise InvalidRequest(
                f"There are {len(prompts)} prompts and {len(samplings)} samplings: give one, or one each."
            )
        # Sorted, prompts with a common prefix run side by side, while its pages are still in the cache.
        order = sorted(range(len(prompts)), key=lambda index: prefix_key(prompts[index]))
        requests = ((index, partial(self._submit_for_result, prompts[index], samplings[index])) for index in order)
        results: dict[int, Result] = {}
        with (
            tqdm(total=len(prompts), unit="request", disable=not progress) as bar,
            closing(submit_all(requests, self._max_in_flight)) as ended,
        ):
            for index, result in filter(None, ended):
                results[index] = result
                bar.update()
        return [results[index] for index in range(len(prompts))]

    def update_weights(self, source: WeightSource, drain: bool = True) -> int:
        """Replace some or all of the weights, and return the new version's number.

        `source` is a folder, a state dict or (name, tensor) pairs; a `Client` can only name a folder on its server. If
        it does not fit the model or breaks off, nothing changes. Open requests finish on the old weights, or without
        `drain` are cancelled, and new ones wait.
        """
        return self._change(Change("update_weights", drain, source))

    def load_adapter(self, name: str, path: str | os.PathLike[str]) -> None:
        """Make a PEFT LoRA adapter, from a folder or the hub, usable as `Sampling(adapter=name)`."""
        self._change(Change("load_adapter", source=path, name=name))

    def unload_adapter(self, name: str) -> None:
        """New requests can no longer use it. Open ones finish with it."""
        self._change(Change("unload_adapter", name=name))

    def pause(self, drain: bool = True) -> None:
        """New requests wait until `resume`. Returns when the open ones end: without `drain`, as cancelled."""
        self._change(Change("pause", drain))

    def resume(self) -> None:
        self._change(Change("resume"))

    def sleep(self, drain: bool = True) -> None:
        """Like `pause`, until `wake`, and the ranks give up the memory of their weights and their cache."""
        self._change(Change("sleep", drain))

    def wake(self) -> None:
        self._change(Change("wake"))

    def reset_prefix_cache(self, drain: bool = True) -> None:
        """Forget every cached and held page, once the open requests have ended."""
        self._change(Change("reset_prefix_cache", drain))

    @abstractmethod
    def release(self, request_id: str) -> None:
        """Free the pages that a request keeps by `hold`. An unknown id does nothing."""

    @abstractmethod
    def status(self) -> Status: ...

    @abstractmethod
    def close(self, drain: bool = True, timeout: float | None = None) -> None:
        """Refuse new requests, let open ones finish for up to `timeout` seconds if `drain`, and cancel the rest."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(drain=error is None)

    def _submit_for_result(self, prompt: Prompt, sampling: object) -> Handle:
        """Starts a request whose chunks nobody reads."""
        return self._start(check_request(prompt, sampling, None, 0, None, None))

    @abstractmethod
    def _start(self, request: Request) -> Handle: ...

    @abstractmethod
    def _change(self, change: Change) -> int:
        """Returns the version of the weights after the change."""


def _list_prompts(prompts: Any) -> list[Prompt]:
    prompts = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    if not isinstance(prompts, str | bytes | Mapping) and hasattr(prompts, "__iter__"):
        listed = list(prompts)
        if not listed or not all(isinstance(item, Number | Mapping) for item in listed):
            return listed
    raise InvalidRequest("generate takes a list of prompts. For one prompt, write generate([prompt]).")
