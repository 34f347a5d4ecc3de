"""All that the driver needs to know of a model."""

import logging
from dataclasses import dataclass
from typing import Any, Literal

from shardstep.cluster.api.errors import InvalidOption
from shardstep.cluster.api.options import Options
from shardstep.cluster.models.defaults import Defaults, read_defaults
from shardstep.cluster.models.draft import Draft, resolve_draft
from shardstep.cluster.models.files import ModelFiles
from shardstep.cluster.models.summary import summarise
from shardstep.cluster.replies.finding import find_syntax
from shardstep.cluster.replies.syntax import Syntax
from shardstep.cluster.text.template import replace_chat_template
from shardstep.cluster.text.tokenizer import Tokenizer
from shardstep.engine.sampling.grammars import Vocabulary
from shardstep.engine.spec.model import DType, FallbackSpec, IntegerCode, ModelSpec
from shardstep.engine.spec.precision import quantized

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ResolvedModel:
    files: ModelFiles
    spec: ModelSpec | FallbackSpec
    stored_dtype: str
    max_context: int
    tokenizer: Tokenizer
    defaults: Defaults
    vocabulary: Vocabulary | None
    """None if the model cannot follow a grammar."""
    syntax: Syntax
    """How the model writes reasoning and tool calls."""
    draft: Draft | None = None

    def choose_dtype(self, asked: DType | Literal["auto"], on_gpus: bool) -> DType:
        stored = self.stored_dtype
        if asked != "auto":
            return asked
        if stored == "bfloat16":
            return "bfloat16"
        is_quantised = isinstance(self.spec, ModelSpec) and self.spec.quantization
        if is_quantised and (stored == "None" or (stored == "float16" and not on_gpus)):
            return "bfloat16"  # float32 would double the embedding and the cache, to keep bits that the codes lack.
        if isinstance(self.spec, ModelSpec) and self.spec.quantize and not (on_gpus and stored == "float16"):
            return "bfloat16"  # In float32, the quantised matmuls would keep float inputs and be far slower.
        # float16 has no native kernels, and only float32 holds its values exactly.
        return "float16" if on_gpus and stored == "float16" else "float32"


def resolve_model(name: str, options: Options) -> ResolvedModel:
    """No weights are fetched or read."""
    files = ModelFiles(name, options.revision, options.trust_remote_code, options.config_overrides)
    config, loaded = summarise(files)
    spec = config.spec
    if isinstance(spec, FallbackSpec) and options.tp > 1:
        raise InvalidOption(f"{config.model_type} runs on transformers' own modules, so only tp=1 works.")
    if options.quantize:
        spec = _with_quantize(spec, config.model_type, options.quantize)
    max_context, stated = options.max_context or spec.max_positions, config.stated_positions
    if max_context > spec.max_positions:
        reason = " before longrope changes its frequencies" if stated > spec.max_positions else ""
        raise InvalidOption(f"max_context={max_context:,} is more than the model's {spec.max_positions:,}{reason}.")
    if not options.max_context and config.may_be_stretched_twice:
        logger.warning(
            "%s",
            f"Linear rope scaling stretches the context of {files.name} from {stated:,} to {max_context:,} tokens. If "
            f"its max_position_embeddings includes the factor already, set max_context={stated}.",
        )
    if loaded is None and not files.has_no_weights:  # A config alone is enough to plan with.
        logger.warning("%s has no tokeniser, so prompts must be token ids and outputs have no text.", files.name)
    if options.chat_template:
        replace_chat_template(loaded, options.chat_template)
    tokenizer, defaults = Tokenizer(loaded), read_defaults(files, config.eos_token_id, loaded, spec.vocab_size)
    # A grammar needs an EOS token, and llguidance refuses every grammar if the tokeniser lacks one of the EOS ids.
    text = tokenizer.to_json()
    eos_ids = tuple(each for each in defaults.eos_token_ids if text and loaded.convert_ids_to_tokens(each))
    vocabulary = Vocabulary(text, spec.vocab_size, eos_ids) if text and eos_ids else None
    syntax = find_syntax(loaded, options.response_template)
    draft = _resolve_draft(options, spec, loaded)
    return ResolvedModel(files, spec, config.stored_dtype, max_context, tokenizer, defaults, vocabulary, syntax, draft)


def _resolve_draft(options: Options, spec: ModelSpec | FallbackSpec, tokenizer: Any) -> Draft | None:
    if options.speculate == "mtp" and not (isinstance(spec, ModelSpec) and spec.mtp):
        raise InvalidOption("speculate=mtp needs a model with an MTP layer, and this family has none.")
    if not options.draft_model or options.speculate == "off":
        return None
    if options.speculate != "auto":
        raise InvalidOption(f"speculate={options.speculate} would not use the draft_model. Leave one of them out.")
    return resolve_draft(options.draft_model, spec, tokenizer, options.trust_remote_code, options.cache_dtype == "int8")


def _with_quantize(spec: ModelSpec | FallbackSpec, model_type: str, code: IntegerCode) -> ModelSpec:
    if isinstance(spec, FallbackSpec):
        raise InvalidOption(f"quantize={code} cannot be used: {model_type} runs on transformers' own modules.")
    if spec.quantization:
        raise InvalidOption(
            f"quantize={code} needs a 16- or 32-bit checkpoint, and this one is quantised already "
            f"({spec.quantization.name}). It loads as it is, without the option."
        )
    return quantized(spec, code)
