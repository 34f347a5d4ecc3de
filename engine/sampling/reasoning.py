"""Which token would close a sequence's reasoning, and whether its limit makes that token the only choice."""

import codecs
import copy
import re
from weakref import WeakKeyDictionary

from shardstep.engine.core.history import History
from shardstep.engine.core.messages import Segment
from shardstep.engine.core.rule import SamplingRule
from shardstep.engine.sampling.grammars import Grammars

_WINDOW = 256  # Bytes. No marker is longer.


class _Progress:
    """Where one output stands. It follows from the tokens alone, so after a restart it just catches up."""

    def __init__(self, rule: SamplingRule, position: int) -> None:
        self._open, self._close = re.compile(rule.reasoning_open.encode()), re.compile(rule.reasoning_close.encode())
        self._window, self._characters = b"", codecs.getincrementaldecoder("utf-8")("replace")
        self.position, self.is_over = position, False
        self.num_reasoned = None if rule.reasoning_open else 0
        """None until the reasoning opens."""

    @property
    def is_inside_character(self) -> bool:
        return bool(self._characters.getstate()[0])

    def copy(self) -> "_Progress":
        return copy.deepcopy(self)

    def add(self, spelling: bytes) -> None:
        self._window += spelling
        self._characters.decode(spelling)
        self.position += 1
        if self.num_reasoned is not None:
            self.num_reasoned += 1
            self.is_over, self._window = bool(self._close.search(self._window)), self._window[-_WINDOW:]
        elif found := self._open.match(self._window):
            self.num_reasoned, self._window = 0, self._window[found.end() :]
        else:
            self.is_over = len(self._window) > _WINDOW


class ReasoningLimits:
    def __init__(self, grammars: Grammars) -> None:
        self._grammars = grammars
        self._progress: WeakKeyDictionary[History, _Progress] = WeakKeyDictionary()

    def forced_token(self, segment: Segment) -> int | None:
        """The token that must come next, if any. A character that the limit falls inside is finished first."""
        is_due = (self._catch_up(segment).num_reasoned or 0) >= segment.rule.reasoning_limit
        return self.closing_token(segment) if is_due else None

    def closing_token(self, segment: Segment) -> int | None:
        """The next token of those that would close the reasoning here. None unless the sequence is reasoning."""
        history, rule, progress = segment.history, segment.rule, self._catch_up(segment)
        if progress.is_over or (count := progress.num_reasoned) is None or progress.is_inside_character:
            return None
        close, token_ids = list(rule.reasoning_close_ids), [*history.token_ids[-_WINDOW:], *segment.drafts]
        written = max(
            n for n in range(min(len(close), count + 1)) if list(token_ids[len(token_ids) - n :]) == close[:n]
        )
        return close[written]

    def _catch_up(self, segment: Segment) -> _Progress:
        history = segment.history
        if (progress := self._progress.get(history)) is None:
            progress = self._progress[history] = _Progress(segment.rule, history.num_prompt_tokens)
        while not progress.is_over and progress.position < len(history.token_ids):
            progress.add(self._spell(history.token_ids[progress.position]))
        ahead = progress.copy() if segment.drafts else progress
        for token_id in segment.drafts:
            if not ahead.is_over:
                ahead.add(self._spell(token_id))
        return ahead

    def _spell(self, token_id: int) -> bytes:
        tokenizer = self._grammars.tokenizer
        if token_id >= tokenizer.vocab_size or tokenizer.is_special_token(token_id):
            return b"\xff%d\xff" % token_id
        return tokenizer.decode_bytes([token_id])
