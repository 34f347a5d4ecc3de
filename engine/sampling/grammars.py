"""Structured output: which tokens a grammar allows next. The driver checks a grammar with this too."""

import time
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

import numpy
from numpy.typing import NDArray

from shardstep.engine.core.history import History
from shardstep.engine.core.messages import GRAMMAR_FAULT, RequestTag, Segment
from shardstep.engine.errors import EngineError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_LEXER_FUEL = 2_000_000  # For one mask. A tenth of it, the default, is too little for nested counts of \w.
# A lexer keeps every state that it builds, up to about 50 MiB for each second of work. Quick masks build next to none.
_BUILDING_SECONDS, _MAX_BUILT_SECONDS = 0.002, 10.0
_DEAD_END = "no text can match it."


class Vocabulary(NamedTuple):
    tokenizer_json: str
    size: int
    """The model's. The tokeniser may have fewer ids, or more."""
    eos_token_ids: tuple[int, ...]


@dataclass
class _Cursor:
    matcher: "LLMatcher"
    position: int


@dataclass
class _Compiled:
    """One request's grammar. Copies of a matcher share its lexer, and so its errors: no other request may have one."""

    start: "LLMatcher"
    cursors: WeakKeyDictionary[History, _Cursor] = field(default_factory=WeakKeyDictionary)
    built_seconds: float = 0.0


class Grammars:
    """A sequence's matcher follows from its output alone, so after a preemption or a restart it just catches up."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._compiled: WeakKeyDictionary[RequestTag, _Compiled] = WeakKeyDictionary()

    @cached_property
    def tokenizer(self) -> "LLTokenizer":
        """Made at the first use, since it takes up to a second and most pools never need it."""
        from llguidance import LLTokenizer

        text, _, eos_token_ids = self._vocabulary
        return LLTokenizer(text, eos_token=list(eos_token_ids))

    def compile(self, grammar: str) -> "LLMatcher":
        """llguidance bounds the work of this and of each mask. Past a bound, the matcher is in error."""
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(step_lexer_fuel=_LEXER_FUEL, verbose_errors=False)
        return LLMatcher(self.tokenizer, grammar, log_level=0, limits=limits)

    def banned(self, segment: Segment) -> NDArray[numpy.bool_]:
        """For each of the model's ids. Those that the tokeniser lacks are banned."""
        history, began = segment.history, time.thread_time()
        if (compiled := self._compiled.get(segment.tag)) is None:
            compiled = self._compiled[segment.tag] = _Compiled(self.compile(segment.rule.grammar))
        if (cursor := compiled.cursors.get(history)) is None:
            cursor = compiled.cursors[history] = _Cursor(compiled.start.deep_copy(), history.num_prompt_tokens)
        cursor.matcher.consume_tokens(history.token_ids[cursor.position :].tolist())
        cursor.position = len(history.token_ids)
        bits = numpy.frombuffer(cursor.matcher.compute_bitmask(), numpy.uint8)
        if cursor.matcher.is_error():
            raise EngineError(f"{GRAMMAR_FAULT}: {_explain_midway(fault_of(cursor.matcher))}")
        if (seconds := time.thread_time() - began) > _BUILDING_SECONDS:
            compiled.built_seconds += seconds
            self._bound_memory()
        return ~numpy.unpackbits(bits, count=self._vocabulary.size, bitorder="little").view(numpy.bool_)

    def _bound_memory(self) -> None:
        """Drop the largest lexer. Its request compiles its grammar again and catches up."""
        built = {tag: compiled.built_seconds for tag, compiled in self._compiled.items()}
        if sum(built.values()) > _MAX_BUILT_SECONDS:
            del self._compiled[max(built, key=built.__getitem__)]


def fault_of(matcher: "LLMatcher") -> str:
    text = " ".join(matcher.get_error().replace("<non-verbose/>", "").split())
    return _DEAD_END if text.startswith("NoExtension") else text[:400]


def _explain_midway(fault: str) -> str:
    """A grammar that compiled can only come to a dead end, or pass a bound. llguidance's advice does not apply."""
    if fault == _DEAD_END:
        return "no text can complete it."
    return "it takes too much work to follow. Use smaller counts, or fewer repetitions inside one another."
