"""Loading other values into the memory of loaded weights, so that bound ops and captured graphs stay valid.

The loader goes through a model's matrices in the same order every time, and that order pairs the old with the new.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from shardstep.engine.errors import EngineError
from shardstep.engine.kernels.interface import Kernels
from shardstep.engine.kernels.quantized import Quantized
from shardstep.engine.model.checkpoint import Checkpoint
from shardstep.engine.model.layer_weights import Weights
from shardstep.engine.model.weights import WeightLoader
from shardstep.engine.quantize.quantizer import Quantizer
from shardstep.engine.spec.matrices import MatrixShare
from shardstep.engine.spec.precision import choose_code
from shardstep.engine.spec.sharding import Sharding
from shardstep.engine.system.lending import discard_pages, list_tensors

Overwrite = Callable[[Any, list[Tensor], Tensor | None], None]
"""A backend's quicker way to put new floats, given in parts, and their bias into a packed matrix."""


@dataclass
class _Slot:
    matrix: Any
    form: object
    """How the checkpoint has quantised it. Values of another form would need other memory."""
    sources: dict[str, str]
    """The file of each tensor that it was made from."""


class RefillableWeights:
    def __init__(
        self, checkpoint: Checkpoint, sharding: Sharding, rank: int, kernels: Kernels[Any], quantizer: Quantizer
    ) -> None:
        self._rank, self._kernels = rank, kernels
        self._slots: list[_Slot] = []
        self.weights: Weights[Any] = self._make_filler(iter(()), None, checkpoint, sharding, quantizer).load()
        self.mtp: Weights[Any] | None = None

    @property
    def is_tied(self) -> bool:
        return self.weights.head is self.weights.embedding

    def load_mtp(self, checkpoint: Checkpoint, quantizer: Quantizer, sharding: Sharding) -> Weights[Any]:
        """From now on the checkpoint's MTP layer is checked and refilled too."""
        self.mtp = self._make_filler(iter(()), None, checkpoint, sharding, quantizer).load_mtp(self.weights)
        return self.mtp

    def check(self, checkpoint: Checkpoint) -> None:
        """Raises unless `refill` could take the checkpoint. It looks at names and shapes, and packs nothing."""
        forms: list[tuple[str, object]] = []
        outline, _ = self._load_all(lambda sharding: _Checker(forms, checkpoint, sharding, self._rank, self._kernels))
        if (outline.head is outline.embedding) != self.is_tied:
            now, then = ("are one table", "differ") if self.is_tied else ("differ", "are equal")
            raise EngineError(f"The pool's embedding and head {now}, and in the new weights they {then}.")
        for slot, (name, form) in zip(self._slots, forms, strict=True):
            if form != slot.form:
                raise EngineError(f"{name} is not quantised in the way in which the pool holds it.")

    def refill(
        self, checkpoint: Checkpoint, quantizer: Quantizer, overwrite: Overwrite | None, has_lost_values: bool
    ) -> None:
        """A matrix whose tensors come from the same files as before is left alone, unless it has lost its values."""
        for slot in self._slots if has_lost_values else ():
            slot.sources = {}
        weight_bytes, unfilled = self._kernels.weight_bytes, iter(self._slots)
        loaded = self._load_all(
            lambda sharding: self._make_filler(unfilled, overwrite, checkpoint, sharding, quantizer)
        )
        _copy(loaded, (self.weights, self.mtp))
        self._kernels.weight_bytes = weight_bytes

    def _load_all(
        self, make_loader: Callable[[Sharding], WeightLoader[Any]]
    ) -> tuple[Weights[Any], Weights[Any] | None]:
        main = make_loader(self.weights.sharding).load()
        return main, make_loader(self.mtp.sharding).load_mtp(main) if self.mtp else None

    def _make_filler(
        self,
        unfilled: Iterator[_Slot],
        overwrite: Overwrite | None,
        checkpoint: Checkpoint,
        sharding: Sharding,
        quantizer: Quantizer,
    ) -> "_Filler":
        return _Filler(self._slots, unfilled, overwrite, checkpoint, sharding, self._rank, self._kernels, quantizer)


class _Filler(WeightLoader[Any]):
    """Puts each matrix in the next unfilled slot. Without one, as in the first load, it adds a slot."""

    def __init__(
        self,
        slots: list[_Slot],
        unfilled: Iterator[_Slot],
        overwrite: Overwrite | None,
        checkpoint: Checkpoint,
        *others: Any,
    ) -> None:
        super().__init__(checkpoint, *others)
        self._slots, self._unfilled, self._overwrite = slots, unfilled, overwrite
        self._reads, self._paths = checkpoint.reads, checkpoint.paths
        self._form: object = None
        self._is_first_load = not slots

    def _pack(self, share: MatrixShare) -> Any:
        slot, first_read = next(self._unfilled, None), len(self._reads)
        if slot and slot.sources and slot.sources.items() <= self._paths.items():
            return slot.matrix
        if slot:
            self._refill(slot.matrix, share)
        else:
            self._form = None
            matrix = super()._pack(share)
            self._slots.append(slot := _Slot(matrix, self._form, {}))
        slot.sources = {name: self._paths[name] for name in self._reads[first_read:]}
        return slot.matrix

    def _check_format(self) -> None:
        if self._is_first_load:  # A refill has been checked, and may leave every quantised matrix alone.
            super()._check_format()

    def _refill(self, matrix: Any, share: MatrixShare) -> None:
        is_packed_as_stored = share.role != "key_up" and not choose_code(self._spec, share)
        if self._overwrite and is_packed_as_stored and (parts := self._stored.view_floats(share)):
            self._overwrite(matrix, parts, self._bias(share) if share.has_bias else None)
            return
        _copy(packed := super()._pack(share), matrix)
        for tensor in list_tensors(packed):  # The native kernels cut matrices from large blocks, which live on.
            discard_pages(tensor)

    def _read_stored(self, share: MatrixShare) -> Tensor | Quantized:
        weight = super()._read_stored(share)
        self._form = _describe(weight)
        return weight


class _Checker(WeightLoader[Any]):
    def __init__(self, forms: list[tuple[str, object]], checkpoint: Checkpoint, *others: Any) -> None:
        super().__init__(checkpoint, *others)
        self._forms = forms

    def _pack(self, share: MatrixShare) -> object:
        if share.has_bias:
            self._bias(share)
        form = None if self._stored.view_floats(share) else _describe(self._read_stored(share))
        self._forms.append((share.parts[0].name, None if choose_code(self._spec, share) else form))
        return object()


def _describe(weight: Tensor | Quantized) -> object:
    if isinstance(weight, Tensor):
        return None
    tensors = weight.codes, weight.scales, weight.zeros, weight.factors
    return weight.code, weight.group_size, [None if each is None else (each.shape, each.dtype) for each in tensors]


def _copy(source: object, target: object) -> None:
    for new, old in zip(list_tensors(source), list_tensors(target), strict=True):
        if new is not old:
            old.copy_(new)
