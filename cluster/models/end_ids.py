"""The token ids that end an answer. A fine-tune often changes its end token in one file and not in the others."""

from typing import Any

from shardstep.cluster.models.files import ModelFiles


def find_end_ids(files: ModelFiles, config: Any, tokenizer: Any, vocab_size: int) -> tuple[int, ...]:
    """All that the files state, the generation config's first. `config` and `tokenizer` are transformers' or None."""
    stored = files.read_json("config.json")
    sources = [files.read_json("generation_config.json"), stored, stored.get("text_config") or {}]
    stated = [source["eos_token_id"] for source in sources if source.get("eos_token_id") is not None]
    # A family's default, such as Llama's 2, is an ordinary token in many vocabularies, so it is only the last resort.
    stated = stated or [getattr(config.get_text_config(), "eos_token_id", None)]
    ids = [each for value in stated for each in (value if isinstance(value, list | tuple) else [value])]
    if tokenizer is not None:
        ids.append(tokenizer.eos_token_id)
        for name in ("tokenizer_config.json", "special_tokens_map.json"):  # transformers heeds only one of the two.
            token = files.read_json(name).get("eos_token")
            text = token.get("content") if isinstance(token, dict) else token
            if isinstance(text, str) and tokenizer.convert_tokens_to_ids(text) != tokenizer.unk_token_id:
                ids.append(tokenizer.convert_tokens_to_ids(text))
    return tuple(dict.fromkeys(each for each in ids if isinstance(each, int) and 0 <= each < vocab_size))
