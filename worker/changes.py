"""The messages that change a group between its steps. They travel in the same ordered stream as the requests."""

import msgspec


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

    It holds all that a group has beside its config and its requests. So the last one is enough to restore a new group.
    """

    serial: int = 0
    weights: WeightsVersion = WeightsVersion()
    is_asleep: bool = False


GroupCommand = CheckWeights | Become


class Answer(msgspec.Struct, frozen=True):
    """Every rank has carried out the command with that serial number."""

    serial: int
    weights: WeightsVersion | None = None
    """For a check that has passed. One that has not has a refusal."""
    refusal: str = ""
