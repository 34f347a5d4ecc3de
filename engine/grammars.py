"""Structured output: which tokens a grammar allows next. The driver checks a grammar with this too."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

import numpy
from numpy.typing import NDArray

from shardstep.engine.core.history import History
from shardstep.engine.core.messages import GRAMMAR_FAULT, Segment
from shardstep.engine.errors import EngineError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_LEXER_FUEL = 2_000_000  # For one mask. A tenth of it, the default, is too little for nested counts of \w.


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

        limits = LLParserLimits(step_lexer_fuel=_LEXER_FUEL, verbose_errors=False)
        return LLMatcher(self.tokenizer, grammar, log_level=0, limits=limits)

    def banned(self, segment: Segment) -> NDArray[numpy.bool_]:
        history = segment.history
        if (cursor := self._cursors.get(history)) is None:
            cursor = _Cursor(self._start(segment.rule.grammar).deep_copy(), history.num_prompt_tokens)
            self._cursors[history] = cursor
        cursor.matcher.consume_tokens(history.token_ids[cursor.position :].tolist())
        cursor.position = len(history.token_ids)
        bits = numpy.frombuffer(cursor.matcher.compute_bitmask(), numpy.uint8)
        if cursor.matcher.is_error():
            raise EngineError(f"{GRAMMAR_FAULT}: {fault_of(cursor.matcher)}")
        return numpy.unpackbits(~bits, count=self._vocabulary.size, bitorder="little").view(numpy.bool_)


def fault_of(matcher: "LLMatcher") -> str:
    text = " ".join(matcher.get_error().replace("<non-verbose/>", "").split())
    return "no text can match it." if text.startswith("NoExtension") else text[:400]
