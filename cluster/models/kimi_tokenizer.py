"""Kimi's tokeniser, built from its data. Its own is code, which no grammar can read.

transformers converts any tiktoken file with GPT-4's rule for splitting words, which gives Kimi other tokens.
"""

from base64 import b64decode
from pathlib import Path
from typing import Any

from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

from shardstep.cluster.models.files import ModelFiles

_CAPITAL, _SMALL = (rf"[{cases}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cases in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_WORDS = (
    r"\p{Han}+",
    f"{_LEAD}{_CAPITAL}*{_SMALL}+{_CONTRACTION}",
    f"{_LEAD}{_CAPITAL}+{_SMALL}*{_CONTRACTION}",
    *(r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"),
)
_NUM_RESERVED = 256
_SETTINGS = ("bos_token", "eos_token", "unk_token", "pad_token", "chat_template")


class _Converter(TikTokenConverter):
    @staticmethod
    def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
        """tiktoken's own reader would keep a copy of the file by its path, and miss a later change."""
        words = Path(tiktoken_url).read_bytes().split()
        return {b64decode(token): int(rank) for token, rank in zip(words[::2], words[1::2], strict=True)}


def has_kimi_tokenizer(files: ModelFiles) -> bool:
    code = str(files.read_json("tokenizer_config.json").get("auto_map"))
    return "tokenization_kimi.TikTokenTokenizer" in code and "tiktoken.model" in files.layout.descriptions


def build_kimi_tokenizer(files: ModelFiles) -> Any:
    config = files.read_json("tokenizer_config.json")
    backend = _Converter(str(files.folder / "tiktoken.model"), "|".join(_WORDS)).converted()  # type: ignore[no-untyped-call]
    named, first = config.get("added_tokens_decoder", {}), backend.get_vocab_size()
    for number in range(first, max([first + _NUM_RESERVED, *(int(key) + 1 for key in named)])):
        token = named.get(str(number), {"content": f"<|reserved_token_{number}|>", "special": True})
        backend.add_tokens([AddedToken(token["content"], normalized=False, special=token.get("special", False))])
    settings = {name: config[name] for name in _SETTINGS if isinstance(config.get(name), str)}
    if "chat_template.jinja" in files.layout.descriptions:
        settings["chat_template"] = (files.folder / "chat_template.jinja").read_text(encoding="utf-8")
    return PreTrainedTokenizerFast(tokenizer_object=backend, **settings)
