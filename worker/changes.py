"""The messages that change a group between its steps. They travel in the same ordered stream as the requests."""

import msgspec

from shardstep.engine.spec.adapters import Adapter


class WeightsVersion(msgspec.Struct, frozen=True):
    """Where each tensor of one version of the weights lies. Version 0 is all of the model's own files."""

    number: int = 0
    original: list[str] = []
    """The tensors that still come from the model's own files."""
    updated: dict[str, list[str]] = {}
    """From each of the pool's own files to the tensors that come from it."""
    ignored: list[str] = []
    """The tensors that the model's own files have and no rank reads. An update may have them too."""

    @property
    def needs_model_files(self) -> bool:
        return self.number == 0 or bool(self.original)


class NewWeights(msgspec.Struct, frozen=True):
    """Safetensors files with some or all of the model's tensors."""

    paths: list[str]
    index: dict[str, int]
    """Which of them has each tensor, if they came with an index."""


class CheckWeights(msgspec.Struct, frozen=True, tag="check"):
    """Work out the version that these files would make of the present one, and change nothing."""

    serial: int
    new: NewWeights


class Become(msgspec.Struct, frozen=True, tag="become"):
    """Once no request is running, forget the cache and take this state.

    It holds all that a group has beside its config, its adapters and its requests. So a new group needs only the last.
    """

    serial: int = 0
    weights: WeightsVersion = WeightsVersion()
    is_asleep: bool = False


class ChangeAdapters(msgspec.Struct, frozen=True, tag="adapters"):
    """Keep the adapters with these numbers, and add the new one. It waits for no request.

    With the serial number 0 it has no answer, and a rank that cannot carry it out fails.
    """

    serial: int
    kept: list[int]
    new: Adapter | None = None


GroupCommand = CheckWeights | Become | ChangeAdapters


class Answer(msgspec.Struct, frozen=True):
    """Every rank has carried out the command with that serial number."""

    serial: int
    weights: WeightsVersion | None = None
    """For a check that has passed. One that has not has a refusal."""
    refusal: str = ""
