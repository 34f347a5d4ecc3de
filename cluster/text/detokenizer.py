"""Incremental detokenising: the text that each new token adds."""

import codecs
from collections.abc import Callable, Sequence

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_MIN_CONTEXT, _MAX_CONTEXT = 4, 16
_MAX_INCOMPLETE_BYTES = 3


class Detokenizer:
    """A token's text depends on those before it: its space may be dropped at the start, and it may end a character.

    So a short window of tokens is decoded, and what the newest one adds to it is emitted. An incomplete character at
    the end is held back. The window starts afresh after each whole character, so a token's cost does not grow.
    """

    def __init__(self, decode: Callable[[list[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        for length in range(_MIN_CONTEXT, _MAX_CONTEXT):
            self._window = list(prompt[-length:])
            self._emitted = self._whole = decode(self._window)
            if self._emitted.endswith(_INCOMPLETE):
                # Some decoders give up on a whole run of bytes if its last character is incomplete.
                shorter = (decode(self._window[: len(self._window) - cut]) for cut in range(_MIN_CONTEXT))
                self._whole = max((text.rstrip(_INCOMPLETE) for text in shorter), key=len)
            if _starts_cleanly(self._whole) or length >= len(prompt):
                break
        self._num_settled = len(self._window)

    def add(self, token_id: int) -> str:
        self._window.append(token_id)
        text = self._decode(self._window)
        if text.endswith(_INCOMPLETE):
            whole = text.rstrip(_INCOMPLETE)
            if len(self._window) > self._num_settled + _MAX_CONTEXT:
                return self._settle(text, num_held=min(len(text) - len(whole), _MAX_INCOMPLETE_BYTES))
            return "" if self._emitted.startswith(whole) else self._advance(whole)
        new = self._advance(text)
        fresh = self._window[self._num_settled :]
        if _starts_cleanly(fresh_text := self._decode(fresh)):
            self._window, self._emitted = fresh, fresh_text
        elif not fresh_text and not new and len(self._window) > _MAX_CONTEXT:
            del self._window[self._num_settled :]  # A long run of special tokens.
        self._num_settled = len(self._window)
        return new

    def flush(self) -> str:
        """Emits what was held back, as replacement characters. Call it after the last token."""
        return self._advance(self._decode(self._window))

    def _settle(self, text: str, num_held: int) -> str:
        """Shortens a long window that ends in no whole character. Only its last bytes can still become one."""
        new = self._advance(text[:-num_held])
        self._window = self._window[-_MAX_CONTEXT // 2 :]
        self._emitted, self._num_settled = self._decode(self._window)[:-num_held], 0
        return new

    def _advance(self, text: str) -> str:
        # Emitted text changes if the prompt ended inside a character, or if a bad byte spoils those before it.
        num_old = max(_common_length(text, self._emitted), _common_length(text, self._whole))
        self._emitted, self._whole = text, ""
        return text[num_old:]


class ByteDetokenizer:
    """The same for a tokeniser that only joins its tokens' bytes, after a prompt that ends in a whole character."""

    def __init__(self, bytes_of: Callable[[int], bytes]) -> None:
        self._bytes_of, self._held = bytes_of, b""

    def add(self, token_id: int) -> str:
        data = self._held + self._bytes_of(token_id)
        text, num_used = codecs.utf_8_decode(data, "replace", False)
        self._held = data[num_used:]
        return text

    def flush(self) -> str:
        held, self._held = self._held, b""
        return held.decode(errors="replace")


AnyDetokenizer = Detokenizer | ByteDetokenizer


def _common_length(text: str, given: str) -> int:
    while not text.startswith(given):
        given = given[:-1]
    return len(given)


def _starts_cleanly(text: str) -> bool:
    return bool(text) and not text.startswith(_INCOMPLETE)
