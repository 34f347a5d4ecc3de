"""A tokeniser of transformers as plain data, and a stand-in for it that needs only the `tokenizers` library.

transformers takes seconds to work out a model's tokeniser, after which it passes text to `tokenizers` unchanged. Chats
are still rendered by transformers, so that templates keep its filters and its sandbox. That part of it imports no
torch, and is imported at the first chat.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import tokenizers

# A class that overrides one of these does more to text, or to a chat, than the stand-in would.
_INHERITED = (
    *("encode", "_encode_plus", "_convert_encoding", "set_truncation_and_padding", "__len__", "backend_tokenizer"),
    *("convert_ids_to_tokens", "convert_tokens_to_ids", "_convert_token_to_id_with_added_voc"),
    *("added_tokens_decoder", "get_vocab", "get_added_vocab", "apply_chat_template", "get_chat_template"),
)
_PROBE = " It's 12345 o'clock,\tWORLD!\r\n\n  caf\xe9 cafe\u0301 \u4f60\u597d \U0001f600 <a href='x'>  "
_importing = threading.Lock()


@dataclass(frozen=True)
class TokenizerRecord:
    """The fields are transformers' attributes of the same names."""

    backend_json: str
    split_special_tokens: bool
    special_tokens_map: dict[str, str]
    special_tokens_attributes: tuple[str, ...]
    all_special_ids: tuple[int, ...]
    chat_template: str | dict[str, str] | None
    response_template: Any


class SavedTokenizer:
    """Has the attributes and methods of transformers' tokenisers that the driver uses."""

    def __init__(self, record: TokenizerRecord) -> None:
        self.record = record
        self.backend_tokenizer: Any = tokenizers.Tokenizer.from_str(record.backend_json)
        self.backend_tokenizer.encode_special_tokens = record.split_special_tokens
        self.added_tokens_decoder = self.backend_tokenizer.get_added_tokens_decoder()
        self.special_tokens_map, self.all_special_ids = record.special_tokens_map, record.all_special_ids
        self.SPECIAL_TOKENS_ATTRIBUTES = record.special_tokens_attributes
        self.chat_template, self.response_template = record.chat_template, record.response_template
        self.bos_token = record.special_tokens_map.get("bos_token")
        self.unk_token_id: int | None = None
        self.unk_token_id = self._find_special_id("unk_token")
        self.bos_token_id, self.eos_token_id = self._find_special_id("bos_token"), self._find_special_id("eos_token")
        self._renderer: Any = None

    def __len__(self) -> int:
        return int(self.backend_tokenizer.get_vocab_size())

    def encode(self, text: str, add_special_tokens: bool = True, verbose: bool = False) -> list[int]:
        # Unlike `encode`, this lets other threads run meanwhile.
        return list(self.backend_tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids)

    def convert_ids_to_tokens(self, ids: int | list[int]) -> Any:
        find = self.backend_tokenizer.id_to_token
        return find(ids) if isinstance(ids, int) else list(map(find, ids))

    def convert_tokens_to_ids(self, token: str) -> int | None:
        token_id: int | None = self.backend_tokenizer.token_to_id(token)
        return self.unk_token_id if token_id is None else token_id

    def get_vocab(self) -> dict[str, int]:
        return dict(self.backend_tokenizer.get_vocab())

    def get_added_vocab(self) -> dict[str, int]:
        return {token.content: token_id for token_id, token in sorted(self.added_tokens_decoder.items())}

    def get_chat_template(self, tools: list[Any] | None = None) -> str:
        if isinstance(self.chat_template, str):
            return self.chat_template
        return str(self._load_renderer().get_chat_template(tools=tools))

    @property
    def apply_chat_template(self) -> Callable[..., Any]:
        """It only renders, so callers must give `tokenize=False`."""
        return partial(self._load_renderer().apply_chat_template, **self.special_tokens_map)

    def _find_special_id(self, name: str) -> int | None:
        return self.convert_tokens_to_ids(self.special_tokens_map[name]) if name in self.special_tokens_map else None

    def _load_renderer(self) -> Any:
        """A tokeniser of transformers with this one's chat template, and no vocabulary."""
        with _importing:
            if self._renderer is None:
                from transformers import PreTrainedTokenizerFast

                self._renderer = PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE()))
        self._renderer.chat_template = self.chat_template
        return self._renderer


def make_stand_in(original: Any) -> SavedTokenizer | None:
    """None if a stand-in might behave differently from this tokeniser of transformers."""
    from transformers import PreTrainedTokenizerFast

    kind = type(original)
    if any(getattr(kind, name, None) is not getattr(PreTrainedTokenizerFast, name, None) for name in _INHERITED):
        return None
    try:
        original.backend_tokenizer.no_truncation()
        original.backend_tokenizer.no_padding()
        record = TokenizerRecord(
            original.backend_tokenizer.to_str(),
            bool(original.split_special_tokens),
            dict(original.special_tokens_map),
            tuple(original.SPECIAL_TOKENS_ATTRIBUTES),
            tuple(original.all_special_ids),
            original.chat_template,
            getattr(original, "response_template", None),
        )
        stand_in = SavedTokenizer(record)
        return stand_in if _observe(stand_in) == _observe(original) else None
    except Exception:  # `tokenizers` raises no narrower kind, for example at a step that is written in Python.
        return None


def _observe(tokenizer: Any) -> list[object]:
    backend, text = tokenizer.backend_tokenizer, _PROBE.join(["", *tokenizer.get_added_vocab(), ""])
    encoded = [tokenizer.encode(text, add_special_tokens=each, verbose=False) for each in (False, True)]
    named = (tokenizer.bos_token, tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id)
    return [backend.to_str(), len(tokenizer), encoded, backend.decode(encoded[1], skip_special_tokens=False), named]
