"""Where each token begins in the text of a reply, for `text_offset`.

A token's own spelling does not tell: a special token gives no text, and a tokeniser may drop a first space.
"""

from collections.abc import Sequence

from shardstep.cluster.text.detokenizer import Detokenizer
from shardstep.cluster.text.tokenizer import Tokenizer


class OffsetCounter:
    """Decodes tokens as the pool did after `context`, into text that begins at `start`."""

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int], start: int) -> None:
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer.decode, context)
        self._length = start

    def add(self, token_id: int) -> int:
        """The token's offset. The bytes of one character all have the offset of that character."""
        start, text = self._length, self._detokenizer.add(token_id)
        self._length += len(text)
        # Replacement characters for the invalid bytes before a token come out with its own text.
        own = self._tokenizer.token_bytes(token_id).decode(errors="surrogateescape")
        return self._length - len(own) if own and text.endswith(own) else start


def prompt_offsets(tokenizer: Tokenizer, token_ids: Sequence[int], text: str, is_given_as_text: bool) -> list[int]:
    """A text prompt is echoed as it was given, with its special tokens and before any normalisation."""
    if not is_given_as_text or (spans := tokenizer.spans(text)) is None:
        counter = OffsetCounter(tokenizer, [], 0)
        return [min(counter.add(token_id), len(text)) for token_id in token_ids]
    offsets, reached = [], 0
    for start, end in spans[-len(token_ids) :]:  # A doubled BOS has been dropped from the ids.
        # An added BOS or EOS has an empty span at 0, and some tokenisers leave a token's space out of its span.
        offsets.append(min(start, reached) if end else reached)
        reached = max(reached, end)
    return offsets
