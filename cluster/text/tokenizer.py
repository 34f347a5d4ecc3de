"""A model's tokeniser and chat template, behind the few calls that the driver makes."""

import re
from collections.abc import Iterator, Sequence
from functools import cache, cached_property, partial
from typing import Any

from shardstep.cluster.api.chat import Chat
from shardstep.cluster.api.errors import InvalidRequest, describe
from shardstep.cluster.text.chat import ChatEncoder
from shardstep.cluster.text.detokenizer import AnyDetokenizer, ByteDetokenizer, Detokenizer
from shardstep.cluster.text.saved_tokenizer import SavedTokenizer

# Byte-level vocabularies spell a printable byte as itself, and the others, in order, as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer:
    """Wraps a tokeniser of transformers, its stand-in, or None for a model without one. Any thread may call it."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        self._size = 0 if tokenizer is None else len(tokenizer)
        self._chat_encoder = cache(partial(ChatEncoder, tokenizer))
        self._only_joins_bytes = type(getattr(self._backend, "decoder", None)).__name__ == "ByteLevel"
        self._shown_bytes = {skips: cache(partial(self._find_shown_bytes, skips)) for skips in (False, True)}
        if self._backend is not None:
            # A tokenizer.json can ask for truncation and padding, which would silently change a prompt.
            self._backend.no_truncation()
            self._backend.no_padding()

    def encode(self, prompt: str | list[int] | Chat, add_special_tokens: bool = True) -> list[int]:
        """`add_special_tokens` is for text, since a chat has those that its template writes."""
        if isinstance(prompt, list):
            return prompt
        if self._tokenizer is None:
            raise InvalidRequest("This model has no tokeniser, so a prompt must be a list of token ids.", "prompt")
        if isinstance(prompt, Chat) and not self._tokenizer.chat_template:
            raise InvalidRequest("This model has no chat template, so a prompt must be text or token ids.", "prompt")
        try:
            if isinstance(prompt, Chat):
                source = self.template_source(bool(prompt.tools))
                return self._chat_encoder(source, prompt.involves_tools()).encode(prompt)
            return self._encode_text(prompt, add_special_tokens)
        except InvalidRequest:
            raise
        except Exception as error:  # A template may raise any exception, for example at an unknown role.
            raise InvalidRequest(
                f"The model's tokeniser or chat template refused the prompt: {describe(error)}", "prompt"
            ) from error

    def template_source(self, has_tools: bool) -> str:
        """The chat template's text, which is empty if there is none. Some models have a second one for tools."""
        if self._tokenizer is None or not self._tokenizer.chat_template:
            return ""
        return str(self._tokenizer.get_chat_template(tools=[] if has_tools else None))

    def spans(self, text: str) -> list[tuple[int, int]] | None:
        """Where each token of a text prompt begins and ends in it. None if the tokeniser does not keep track."""
        return None if self._backend is None else list(self._backend.encode(text).offsets)

    def decode(self, token_ids: list[int], skip_special_tokens: bool = True) -> str:
        """Ids that only the model has give no text."""
        if self._backend is not None:
            return str(self._backend.decode(token_ids, skip_special_tokens=skip_special_tokens))
        known = [token_id for token_id in token_ids if token_id < self._size]
        if not known:
            return ""
        options = {"skip_special_tokens": skip_special_tokens, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(known, **options))  # A model's own code may take them only by name.

    def detokenizer(self, prompt: Sequence[int], skip_special_tokens: bool = True) -> AnyDetokenizer:
        """One that gives the text of the tokens after that prompt."""
        bytes_of = self._shown_bytes[skip_special_tokens]
        if self._only_joins_bytes and _ends_whole(map(bytes_of, reversed(prompt))):
            return ByteDetokenizer(bytes_of)
        return Detokenizer(partial(self.decode, skip_special_tokens=skip_special_tokens), prompt)

    def token_bytes(self, token_id: int) -> bytes:
        """What one token stands for, which may be part of a character. A special token gives its name."""
        piece = self._tokenizer.convert_ids_to_tokens(token_id) if token_id < self._size else None
        if piece is None or token_id in self._added_ids:
            return str(piece or "").encode()
        if self._is_byte_level and all(character in _BYTE_OF for character in piece):
            return bytes(_BYTE_OF[character] for character in piece)
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return str(piece).replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()

    def token_names(self, token_ids: list[int]) -> list[str]:
        """As the vocabulary spells them."""
        return list(self._tokenizer.convert_ids_to_tokens(token_ids))

    def to_json(self) -> str | None:
        if isinstance(self._tokenizer, SavedTokenizer):
            return self._tokenizer.record.backend_json
        return None if self._backend is None else str(self._backend.to_str())

    @cached_property
    def special_names(self) -> dict[int, str]:
        """The name of each token that `decode` leaves out."""
        added = {} if self._tokenizer is None else self._tokenizer.added_tokens_decoder
        return {token_id: token.content for token_id, token in added.items() if not self.decode([token_id])}

    @cached_property
    def _added_ids(self) -> frozenset[int]:
        return frozenset(self._tokenizer.added_tokens_decoder)

    @cached_property
    def _is_byte_level(self) -> bool:
        if self._backend is None:
            return bool(self._tokenizer.convert_tokens_to_string(["\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}"]) == " ")
        return "ByteLevel" in str(self._backend.decoder)

    def _find_shown_bytes(self, skip_special_tokens: bool, token_id: int) -> bytes:
        text = self.decode([token_id], skip_special_tokens)
        if "\N{REPLACEMENT CHARACTER}" not in text:
            return text.encode()
        piece = self._tokenizer.convert_ids_to_tokens(token_id)  # The decoder takes added tokens for bytes too.
        return bytes(map(_BYTE_OF.__getitem__, piece)) if _BYTE_OF.keys() >= {*piece} else text.encode()

    def _encode_text(self, text: str, add_special_tokens: bool) -> list[int]:
        # Text that has been through a template starts with a BOS of its own.
        bos = self._tokenizer.bos_token
        token_ids = list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))
        if add_special_tokens and bos and text.startswith(bos):
            plain = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
            if token_ids[: len(plain) + 1] == [self._tokenizer.bos_token_id, *plain]:
                del token_ids[0]
        return token_ids


def _ends_whole(pieces_from_last: Iterator[bytes]) -> bool:
    """Whether the last piece that has any bytes ends in a whole character of its own."""
    return not next(filter(None, pieces_from_last), b"").decode(errors="replace").endswith("\N{REPLACEMENT CHARACTER}")
