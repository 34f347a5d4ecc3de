"""Structured output: which tokens a grammar allows next. The driver checks a grammar with this too."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

import numpy
from numpy.typing import NDArray

from shardstep.engine.core.history import History
from shardstep.engine.core.messages import Segment
from shardstep.engine.errors import EngineError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


class Vocabulary(NamedTuple):
    tokenizer_json: str
    size: int
    eos_token_ids: tuple[int, ...]


@dataclass
class _Cursor:
    matcher: "LLMatcher"
    position: int


class Grammars:
    """A sequence's matcher follows from its output alone, so after a preemption or a restart it just catches up."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._cursors: WeakKeyDictionary[History, _Cursor] = WeakKeyDictionary()
        self._start = lru_cache(maxsize=32)(self.compile)

    @cached_property
    def tokenizer(self) -> "LLTokenizer":
        """Made at the first use, since it takes up to a second and most pools never need it."""
        from llguidance import LLTokenizer

        text, size, eos_token_ids = self._vocabulary
        return LLTokenizer(text, n_vocab=size, eos_token=list(eos_token_ids))

    def compile(self, grammar: str) -> "LLMatcher":
        """llguidance bounds the work of this and of each mask. Past a bound, the matcher is in error."""
        from llguidance import LLMatcher, LLParserLimits

        return LLMatcher(self.tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))

    def banned(self, segment: Segment) -> NDArray[numpy.bool_]:
        history = segment.history
        if (cursor := self._cursors.get(history)) is None:
            cursor = _Cursor(self._start(segment.rule.grammar).deep_copy(), history.num_prompt_tokens)
            self._cursors[history] = cursor
        cursor.matcher.consume_tokens(history.token_ids[cursor.position :].tolist())
        cursor.position = len(history.token_ids)
        bits = numpy.frombuffer(cursor.matcher.compute_bitmask(), numpy.uint8)
        if cursor.matcher.is_error():
            raise EngineError(
                f"The output cannot be held to its json_schema or regex: {cursor.matcher.get_error()[:300]}"
            )
        return numpy.unpackbits(~bits, count=self._vocabulary.size, bitorder="little").view(numpy.bool_)
