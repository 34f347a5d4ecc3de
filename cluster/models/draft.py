"""The small model that drafts tokens for the pool's own."""

from dataclasses import dataclass
from typing import Any

from shardstep.cluster.api.errors import InvalidOption
from shardstep.cluster.models.files import ModelFiles
from shardstep.cluster.models.node_copy import WantedFiles
from shardstep.cluster.models.summary import summarise
from shardstep.engine.spec.layers import LatentAttention
from shardstep.engine.spec.model import DType, FallbackSpec, ModelSpec
from shardstep.engine.spec.precision import quantized
from shardstep.worker.config import DraftModel


@dataclass(frozen=True)
class Draft:
    """It cannot change an answer, so it is no part of the model's identity."""

    files: ModelFiles
    spec: ModelSpec

    @property
    def wanted(self) -> WantedFiles:
        return WantedFiles(str(self.files.folder), tuple(self.files.layout.weights), self.files.on_hub, {})

    def for_ranks(self, dtype: DType, on_gpus: bool) -> DraftModel:
        """On a CPU its weights become int8, which drafts almost the same tokens in about half the time."""
        is_quantized_here = not on_gpus and dtype == "bfloat16" and not self.spec.quantization
        spec = quantized(self.spec, "int8") if is_quantized_here else self.spec
        return DraftModel(spec, self.files.weight_paths, self.files.layout.index)


def resolve_draft(
    name: str, main: ModelSpec | FallbackSpec, main_tokenizer: Any, trust_remote_code: bool, has_int8_cache: bool
) -> Draft:
    files = ModelFiles(name, None, trust_remote_code)
    config, tokenizer = summarise(files)
    spec = config.spec
    if isinstance(main, FallbackSpec) or isinstance(spec, FallbackSpec):
        which = name if isinstance(spec, FallbackSpec) else "the model"
        raise InvalidOption(f"draft_model cannot be used: {which} runs on transformers' own modules.")
    if has_int8_cache and any(isinstance(layer.mixer, LatentAttention) for layer in spec.layers):
        raise InvalidOption(f"cache_dtype=int8 is not supported with the latent attention of {name}.")
    files.check_weights()
    check_same_tokens(name, tokenizer, main_tokenizer)
    return Draft(files, spec)


def check_same_tokens(name: str, own: Any, main: Any) -> None:
    """Both are transformers' tokenisers, or None. One may have tokens added after all of the other's."""
    ours, theirs = (
        {number: token for token, number in each.get_vocab().items()} if each else {} for each in (own, main)
    )
    if bool(ours) != bool(theirs):
        raise InvalidOption(f"The draft_model {name} must have the model's tokeniser, and only one of them has any.")
    # A fine-tune may rename tokens that were added to the vocabulary, as spares or for chat.
    added = {number for each in (own, main) if each for number in each.get_added_vocab().values()}
    for number in sorted((ours.keys() | theirs.keys()) - added):
        if ours.get(number) != theirs.get(number):
            raise InvalidOption(
                f"The draft_model {name} has another tokeniser than the model: its token {number} is "
                f"{ours.get(number)!r}, and the model's is {theirs.get(number)!r}."
            )
