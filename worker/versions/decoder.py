"""The versions of our own decoder's weights."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager
from difflib import get_close_matches
from functools import partial
from typing import Any, cast

from torch import Tensor

from shardstep.engine.errors import EngineError
from shardstep.engine.model.checkpoint import Checkpoint
from shardstep.engine.model.refill import Overwrite, RefillableWeights
from shardstep.engine.quantize.quantizer import Quantizer
from shardstep.engine.quantize.saved_scales import SavedScales, find_folder
from shardstep.engine.spec.sharding import Sharding
from shardstep.engine.system.lending import list_tensors
from shardstep.engine.system.stamps import read_stamp, unchanged
from shardstep.worker.backend import Backend
from shardstep.worker.changes import NewWeights, WeightsVersion
from shardstep.worker.config import GroupConfig
from shardstep.worker.drafting import load_drafting_weights


class DecoderVersions:
    """The constructor loads the config's version. An MTP layer is a part of it, and a draft model is not."""

    def __init__(self, config: GroupConfig, sharding: Sharding, rank: int, backend: Backend, threads: int) -> None:
        self.config, self._spec, self._rank = config, sharding.spec, rank
        self._device, self._num_threads = backend.kernels.device, threads
        version = config.weights
        saved = self._find_saved_scales(version)
        with saved.opened(), self._reading(version):  # In this order, nothing is saved if a file has changed.
            checkpoint = self._open_version(version)
            quantizer = Quantizer(self._device, threads, saved)
            self._held = RefillableWeights(checkpoint, sharding, rank, backend.kernels, quantizer)
            self.weights, load_mtp = self._held.weights, partial(self._held.load_mtp, checkpoint, quantizer)
            self.drafting_weights = load_drafting_weights(
                config, self.weights, checkpoint, rank, backend.kernels, load_mtp
            )
        self._ignored = version.ignored if version.number else sorted(checkpoint.list_unread())
        self._overwrite = _choose_overwrite(backend, threads)

    def list_tensors(self) -> Iterable[Tensor]:
        return list_tensors([self.weights, self._held.mtp])

    def check(self, present: WeightsVersion, new: NewWeights) -> WeightsVersion:
        """Only rank 0's answer counts, since no other rank is sure to read every tensor."""
        if self._spec.reorders_inputs:
            raise EngineError("Weights that were quantised with desc_act or actorder cannot be updated.")
        given = self._open(new.paths, new.index)
        self._check_stacks(given)
        changed = [path for path, stamp in self.config.stamps.items() if read_stamp(path) != stamp]
        earlier, checkpoint = self._open_version(present, has_model_files=not changed), Checkpoint(())
        checkpoint.add(earlier, earlier.paths.keys() - self._list_superseded(earlier, given))
        checkpoint.add(given)
        try:
            self._held.check(checkpoint)
        except EngineError as error:
            if changed and present.needs_model_files:
                raise EngineError(f"{error} {changed[0]} has changed, so an update must give every tensor.") from None
            raise
        read, paths = {*checkpoint.reads}, checkpoint.paths
        if self._rank == 0 and (unknown := (given.paths.keys() & checkpoint.list_unread()) - {*self._ignored}):
            raise _explain_unknown(unknown, read)
        by_file = defaultdict(list)
        for name in sorted(read):
            by_file[paths[name]].append(name)
        original = [name for path in self.config.weight_paths for name in by_file.pop(path, ())]
        return WeightsVersion(present.number + 1, original, dict(by_file), self._ignored)

    def refill(self, version: WeightsVersion, has_lost_values: bool) -> None:
        saved = self._find_saved_scales(version)
        with saved.opened(), self._reading(version):
            checkpoint = self._open_version(version)
            self._held.refill(
                checkpoint, Quantizer(self._device, self._num_threads, saved), self._overwrite, has_lost_values
            )

    def _check_stacks(self, given: Checkpoint) -> None:
        """A stack with too few experts would pass for an update of some of them."""
        counts = {layer.experts.count for layer in self._spec.layers if layer.experts}
        for name, count in given.count_stacked_experts().items():
            if counts and count not in counts:
                raise EngineError(f"The tensor {name} has {count} experts; the config calls for {max(counts)}.")

    def _list_superseded(self, earlier: Checkpoint, given: Checkpoint) -> set[str]:
        """The earlier tensors that the given ones replace under other names.

        Either of a tied pair stands for both. An expert's own matrices replace its part of a stack, which the loader
        would prefer.
        """
        names, fused, modules = self._spec.names, self._spec.names.with_fused_experts(), set[str]()
        if self._held.is_tied and any(map(given.list_suffixes, (names.embedding, names.head))):
            modules |= {names.embedding, names.head}
        in_stack = dict.fromkeys(names.expert_in, fused.expert_in[0]) | {names.expert_out: fused.expert_out}
        for own, stacked in in_stack.items():
            if "{}" in own and own != stacked:
                pattern = re.compile("(.*)" + r"(\d+)".join(map(re.escape, own.split("{}"))) + r"\.")
                modules |= {each[1] + stacked.format(each[2]) for each in map(pattern.match, given.paths) if each}
        return {module + suffix for module in modules for suffix in earlier.list_suffixes(module)}

    def _open_version(self, version: WeightsVersion, has_model_files: bool = True) -> Checkpoint:
        config, checkpoint = self.config, Checkpoint(())
        if version.needs_model_files and has_model_files:
            checkpoint.add(self._open(config.weight_paths, config.weight_index), version.original or None)
        for path, names in version.updated.items():
            checkpoint.add(self._open([path]), names)
        return checkpoint

    def _open(self, paths: Iterable[str], index: dict[str, int] | None = None) -> Checkpoint:
        return Checkpoint(list(paths), self._spec.names, index)

    def _reading(self, version: WeightsVersion) -> AbstractContextManager[None]:
        return unchanged(self.config.stamps if version.needs_model_files else {})

    def _find_saved_scales(self, version: WeightsVersion) -> SavedScales:
        """Scales are saved under the digest of the model's own files, so they are right only for version 0."""
        digest = None if version.number else self.config.weights_digest
        return SavedScales(find_folder(digest) if digest else None)


def _choose_overwrite(backend: Backend, num_threads: int) -> Overwrite | None:
    if not backend.name.startswith("native"):
        return None
    from shardstep.engine.kernels.native.float_strips import FloatStrips  # A backend is imported only when it is used.

    return FloatStrips(cast(Any, backend.kernels), num_threads).overwrite


def _explain_unknown(unknown: Collection[str], known: Collection[str]) -> EngineError:
    name = min(unknown)
    others = f", nor {len(unknown) - 1:,} more of those given" if len(unknown) > 1 else ""
    hint = "".join(f" The nearest is {match}." for match in get_close_matches(name, known, n=1))
    return EngineError(f"The model has no tensor {name}{others}.{hint}")
