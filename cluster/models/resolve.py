"""All that the driver needs to know of a model."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import transformers

from shardstep.cluster.admission.admitter import Defaults
from shardstep.cluster.api.checks import check_sampling
from shardstep.cluster.api.errors import InvalidOption, InvalidRequest, ShardstepError, describe
from shardstep.cluster.api.generation_config import read_settings
from shardstep.cluster.api.options import Options
from shardstep.cluster.models.describe import describe_model
from shardstep.cluster.models.end_ids import find_end_ids
from shardstep.cluster.models.files import ModelFiles
from shardstep.cluster.models.layout import VOCABULARIES, matches
from shardstep.cluster.text.tokenizer import Tokenizer
from shardstep.engine.sampling.grammars import Vocabulary
from shardstep.engine.spec.model import DType, FallbackSpec, ModelSpec

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Model:
    files: ModelFiles
    spec: ModelSpec | FallbackSpec
    config: Any
    """transformers' own."""
    max_context: int
    tokenizer: Tokenizer
    defaults: Defaults

    @cached_property
    def vocabulary(self) -> Vocabulary | None:
        """For grammars, which cannot do without an EOS token."""
        text, eos_token_ids = self.tokenizer.to_json(), self.defaults.eos_token_ids
        return Vocabulary(text, self.spec.vocab_size, eos_token_ids) if text and eos_token_ids else None

    def choose_dtype(self, asked: DType | Literal["auto"], on_gpus: bool) -> DType:
        stored = str(self.config.dtype).removeprefix("torch.")
        if asked != "auto":
            return asked
        if stored == "bfloat16":
            return "bfloat16"
        # float16 has no native kernels, and only float32 holds its values exactly.
        return "float16" if on_gpus and stored == "float16" else "float32"


def resolve_model(name: str, options: Options) -> Model:
    """No weights are fetched or read."""
    files = ModelFiles(name, options.revision, options.trust_remote_code)
    spec, config = describe_model(files, options.trust_remote_code)
    if isinstance(spec, FallbackSpec) and options.tp > 1:
        raise InvalidOption(f"{config.model_type} runs on transformers' own modules, so only tp=1 works.")
    max_context, stated = options.max_context or spec.max_positions, config.get_text_config().max_position_embeddings
    if max_context > spec.max_positions:
        reason = " before longrope changes its frequencies" if stated > spec.max_positions else ""
        raise InvalidOption(f"max_context={max_context:,} is more than the model's {spec.max_positions:,}{reason}.")
    tokenizer = _load_tokenizer(files, options.trust_remote_code)
    defaults = _read_defaults(files, find_end_ids(files, config, tokenizer, spec.vocab_size))
    return Model(files, spec, config, max_context, Tokenizer(tokenizer), defaults)


def _load_tokenizer(files: ModelFiles, trust_remote_code: bool) -> Any:
    # Without its files, transformers would quietly make a tokeniser that knows no words.
    if not any(matches(name, VOCABULARIES) for name in files.layout.descriptions):
        if not files.has_no_weights:  # A config alone is enough to plan with.
            logger.warning("%s has no tokeniser, so prompts must be token ids and outputs have no text.", files.name)
        return None
    try:
        return transformers.AutoTokenizer.from_pretrained(files.folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise ShardstepError(f"Cannot load the tokeniser of {files.name}: {describe(error)}") from error


def _read_defaults(files: ModelFiles, eos_ids: tuple[int, ...]) -> Defaults:
    settings = files.read_json("generation_config.json")
    if settings.get("eos_token_id") is None:
        settings["eos_token_id"] = list(eos_ids)
    max_length = settings.pop("max_length", None)
    # Ways of saying "off" that a request may not use, but that nobody can correct in a file on the hub.
    settings = {name: value for name, value in settings.items() if (name, value) not in (("top_k", -1), ("top_p", 0))}
    try:
        sampling, unsupported = read_settings(settings)
        sampling = check_sampling(sampling)
    except InvalidRequest as error:
        raise ShardstepError(f"The generation config of {files.name} is invalid: {error}") from error
    if unsupported:
        logger.warning(
            "Not supported, so not applied: %s of %s's generation config.", ", ".join(unsupported), files.name
        )
    return Defaults(replace(sampling, stop_token_ids=None, ignore_eos=None), eos_ids, max_length)
