"""What transformers makes of a model's config and tokeniser. It is worked out once, and then read from disk."""

import platform
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from xxhash import xxh3_128, xxh3_128_hexdigest

from shardstep.cluster.api.errors import ShardstepError, describe
from shardstep.cluster.models.digests import digest_files
from shardstep.cluster.models.files import ModelFiles
from shardstep.cluster.models.identity import name_changes
from shardstep.cluster.models.layout import VOCABULARIES, matches
from shardstep.cluster.models.summary_cache import SummaryCache
from shardstep.cluster.text.saved_tokenizer import SavedTokenizer, TokenizerRecord, make_stand_in
from shardstep.engine.spec import layers, model, names, quantization
from shardstep.engine.spec.model import FallbackSpec, ModelSpec
from shardstep.engine.system.stamps import read_stamp

# transformers chooses a tokeniser's class by which of the last four are installed.
_LIBRARIES = ("transformers", "tokenizers", "torch", "sentencepiece", "tiktoken", "mistral_common", "google.protobuf")
_OWN_SOURCES = ("cluster/models", "cluster/text", "engine/spec", "engine/formats", "engine/model")


@dataclass(frozen=True)
class ConfigSummary:
    spec: ModelSpec | FallbackSpec
    model_type: str
    stored_dtype: str
    stated_positions: int
    """The config's `max_position_embeddings`."""
    may_be_stretched_twice: bool
    eos_token_id: int | list[int] | None
    """It may be a default of the model's family."""


def summarise(files: ModelFiles) -> tuple[ConfigSummary, Any]:
    """The second result is a tokeniser of transformers, a stand-in for one, or None for a model without one."""
    if files.with_code and any(
        "auto_map" in files.read_json(name) for name in ("config.json", "tokenizer_config.json")
    ):
        return _read_with_transformers(files)  # A model's own code may depend on anything.
    spec_types = [each for module in (layers, model, names, quantization) for each in vars(module).values()]
    cache = SummaryCache(_make_key(files), [ConfigSummary, TokenizerRecord, *spec_types])
    if saved := cache.read():
        summary, record = saved
        return summary, record and SavedTokenizer(record)
    summary, tokenizer = _read_with_transformers(files)
    stand_in = None if tokenizer is None else make_stand_in(tokenizer)
    if tokenizer is not None and stand_in is None:
        return summary, tokenizer
    if not name_changes(files.descriptions, digest_files(files.folder, files.descriptions, False, files.descriptions)):
        cache.write((summary, None if stand_in is None else stand_in.record))
    return summary, stand_in


def _make_key(files: ModelFiles) -> str:
    """A library is known by the stamp of its first file, which every installation changes."""
    package, sources = Path(__file__).parents[2], xxh3_128()
    for path in sorted(path for folder in _OWN_SOURCES for path in (package / folder).rglob("*.py")):
        sources.update(path.read_bytes())
    libraries = [(found := find_spec(name)) and found.origin and read_stamp(Path(found.origin)) for name in _LIBRARIES]
    digests = sorted((name, each.digest) for name, each in files.descriptions.items())
    # transformers heeds the folder's name too. torch's rotary frequencies may depend on the CPU's vector instructions.
    settings = (str(files.folder), files.with_code, files.config_overrides, platform.machine(), _read_cpu_flags())
    return xxh3_128_hexdigest(ascii((digests, settings, libraries, sources.hexdigest())).encode())


def _read_cpu_flags() -> str:
    with open("/proc/cpuinfo") as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), "")


def _read_with_transformers(files: ModelFiles) -> tuple[ConfigSummary, Any]:
    # These import torch and transformers' models, which takes seconds.
    from shardstep.cluster.models.describe import describe_model
    from shardstep.cluster.models.rotary import may_be_stretched_twice

    spec, config = describe_model(files, files.with_code)
    text = config.get_text_config()
    summary = ConfigSummary(
        spec,
        config.model_type,
        str(config.dtype or config.get_text_config().dtype).removeprefix("torch."),  # Qwen3.5 has only the second.
        text.max_position_embeddings,
        may_be_stretched_twice(text),
        getattr(text, "eos_token_id", None),
    )
    return summary, _load_tokenizer(files, config)


def _load_tokenizer(files: ModelFiles, config: Any) -> Any:
    from transformers import AutoTokenizer

    from shardstep.cluster.models.kimi_tokenizer import build_kimi_tokenizer, has_kimi_tokenizer

    # Without its files, transformers would quietly make a tokeniser that knows no words.
    if not any(matches(name, VOCABULARIES) for name in files.layout.descriptions):
        return None
    try:
        if has_kimi_tokenizer(files):
            return build_kimi_tokenizer(files)
        return AutoTokenizer.from_pretrained(files.folder, config=config, trust_remote_code=files.with_code)
    except Exception as error:
        raise ShardstepError(f"Cannot load the tokeniser of {files.name}: {describe(error)}") from error
