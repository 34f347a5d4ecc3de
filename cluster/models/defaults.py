"""What a model's files say about generation: its default sampling settings, and the ids that end an answer."""

import logging
from dataclasses import dataclass, replace
from typing import Any

from shardstep.cluster.api.checks import check_sampling
from shardstep.cluster.api.errors import InvalidRequest, ShardstepError
from shardstep.cluster.api.generation_config import read_settings
from shardstep.cluster.models.files import ModelFiles
from shardstep.engine.core.sampling import Sampling

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Defaults:
    sampling: Sampling
    eos_token_ids: tuple[int, ...] = ()
    max_length: int | None = None


def read_defaults(files: ModelFiles, config_eos: Any, tokenizer: Any, vocab_size: int) -> Defaults:
    """`config_eos` is the `eos_token_id` of transformers' config. `tokenizer` is None for a model without one."""
    eos_ids = _find_eos_ids(files, config_eos, tokenizer, vocab_size)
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


def _find_eos_ids(files: ModelFiles, config_eos: Any, tokenizer: Any, vocab_size: int) -> tuple[int, ...]:
    """Every file counts, because a fine-tune often changes its EOS token in one file and not in the others."""
    stored = files.read_json("config.json")
    sources = [files.read_json("generation_config.json"), stored, stored.get("text_config") or {}]
    stated = [source["eos_token_id"] for source in sources if source.get("eos_token_id") is not None]
    # A family's default, such as Llama's 2, is an ordinary token in many vocabularies, so it is only the last resort.
    stated = stated or [config_eos]
    ids = [each for value in stated for each in (value if isinstance(value, list | tuple) else [value])]
    if tokenizer is not None:
        ids.append(tokenizer.eos_token_id)
        for name in ("tokenizer_config.json", "special_tokens_map.json"):  # transformers heeds only one of the two.
            token = files.read_json(name).get("eos_token")
            text = token.get("content") if isinstance(token, dict) else token
            if isinstance(text, str) and tokenizer.convert_tokens_to_ids(text) != tokenizer.unk_token_id:
                ids.append(tokenizer.convert_tokens_to_ids(text))
    return tuple(dict.fromkeys(each for each in ids if isinstance(each, int) and 0 <= each < vocab_size))
