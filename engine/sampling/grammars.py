"""Structured output: which tokens a grammar allows next. The driver checks a grammar with this too."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

import numpy
from numpy.typing import NDArray

from shardstep.engine.core.history import History
from shardstep.engine.core.messages import GRAMMAR_FAULT, RequestTag, Segment
from shardstep.engine.errors import EngineError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_SECONDS_IN_STEP = 0.25
"""A grammar that takes longer to compile is compiled on another thread."""
_LEXER_FUEL = 2_000_000  # For one mask. A tenth of it, the default, is too little for nested counts of \w.
_MAX_ALTERNATIVES = 16_384  # At one place in a grammar. Each of 1,024 tools adds 13 in gpt-oss's format.
# A lexer keeps every state that it builds, up to about 50 MiB for each second of work. Quick masks build next to none.
_BUILDING_SECONDS, _MAX_BUILT_SECONDS = 0.002, 10.0
_MAX_SHARED = 32
_UNDRAFTED_TOKENS = 16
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
    drafts_from: int = 0
    """It gets no drafts before this position."""


@dataclass(eq=False)
class _Compiled:
    """Copies of a matcher share its lexer, with the states that it has built, and so also its errors."""

    start: "LLMatcher"
    key: tuple[str, str] | None
    """The cache salt and the grammar by which requests share it. None if it is one request's own."""
    cursors: WeakKeyDictionary[History, _Cursor] = field(default_factory=WeakKeyDictionary)
    built_seconds: float = 0.0


class Grammars:
    """A sequence's matcher follows from its output alone, so after a preemption or a restart it just catches up.

    An agent sends the same tools with every request, so requests share a compiled grammar. One that meets an error in a
    shared grammar tries again with its own, and fails only if the error is its own.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._compiled: WeakKeyDictionary[RequestTag, _Compiled] = WeakKeyDictionary()
        self._shared: dict[tuple[str, str], _Compiled] = {}  # The least recently used comes first.
        self._compiling: WeakKeyDictionary[RequestTag, tuple[tuple[str, str], Future[_Compiled]]] = WeakKeyDictionary()
        self._compiler = ThreadPoolExecutor(1, "grammar")

    @cached_property
    def tokenizer(self) -> "LLTokenizer":
        """Made at the first use, since it takes up to a second and most pools never need it."""
        from llguidance import LLTokenizer

        text, _, eos_token_ids = self._vocabulary
        return LLTokenizer(text, eos_token=list(eos_token_ids))

    def compile(self, grammar: str) -> "LLMatcher":
        """llguidance bounds the work of this and of each mask. Past a bound, the matcher is in error."""
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(step_lexer_fuel=_LEXER_FUEL, max_items_in_row=_MAX_ALTERNATIVES, verbose_errors=False)
        return LLMatcher(self.tokenizer, grammar, log_level=0, limits=limits)

    def is_ready(self, segment: Segment) -> bool:
        """Whether `allowed` would be quick. If not, another thread is compiling the grammar, without the GIL."""
        tag, key = segment.tag, (segment.rule.cache_salt, segment.rule.grammar)
        if segment.rule.grammar_seconds <= MAX_SECONDS_IN_STEP or tag in self._compiled or key in self._shared:
            self._compiling.pop(tag, None)
            return True
        future = next((future for other, future in self._compiling.values() if other == key), None)
        if future and future.done():
            self._shared[key] = future.result()
            self._share(segment)
            return True
        self._compiling[tag] = key, future or self._compiler.submit(self._compile_shared, key)
        return False

    def allowed(self, segment: Segment) -> bytes:
        """A bit for each of the tokeniser's ids, the lowest first."""
        began = time.thread_time()
        compiled = self._compiled.get(segment.tag) or self._share(segment)
        matcher = _advance(compiled, segment.history, segment.drafts)
        bits = matcher.compute_bitmask()
        if matcher.is_error() and compiled.key and not segment.drafts:
            self._drop(compiled)
            compiled = self._compiled[segment.tag] = _Compiled(self.compile(segment.rule.grammar), None)
            matcher = _advance(compiled, segment.history)
            bits = matcher.compute_bitmask()
        if matcher.is_error():
            raise EngineError(f"{GRAMMAR_FAULT}: {_explain_midway(fault_of(matcher))}")
        if (seconds := time.thread_time() - began) > _BUILDING_SECONDS:
            compiled.built_seconds += seconds
            self._bound_memory()
        return bits

    def improve_drafts(self, segment: Segment, drafts: Sequence[int]) -> list[int]:
        """The tokens that the grammar forces next, if there are more of those than of the drafts that it allows.

        No budget limits this work, so a sequence for which it was slow goes without drafts for a while.
        """
        if (compiled := self._compiled.get(segment.tag)) is None:
            return list(drafts)
        cursor, length = compiled.cursors.get(segment.history), len(segment.history.token_ids)
        if cursor is None or length < cursor.drafts_from:
            return []
        began, matcher = time.thread_time(), _advance(compiled, segment.history)
        known = list(takewhile(lambda token_id: token_id < self.tokenizer.vocab_size, drafts))
        allowed = known[: matcher.validate_tokens(known)]
        # A matcher that has worked out forced text may allow fewer ways to spell it, so this asks a copy.
        forced = matcher.deep_copy().compute_ff_tokens()[: segment.draft_room]
        if time.thread_time() - began > _BUILDING_SECONDS:
            cursor.drafts_from = length + _UNDRAFTED_TOKENS
        return max(allowed, list(takewhile(lambda token_id: token_id < self._vocabulary.size, forced)), key=len)

    def _share(self, segment: Segment) -> _Compiled:
        key = segment.rule.cache_salt, segment.rule.grammar
        compiled = self._shared.pop(key, None) or self._compile_shared(key)
        self._compiled[segment.tag] = self._shared[key] = compiled
        if len(self._shared) > _MAX_SHARED:
            del self._shared[next(iter(self._shared))]
        return compiled

    def _compile_shared(self, key: tuple[str, str]) -> _Compiled:
        compiled = _Compiled(self.compile(key[1]), key)
        compiled.start.compute_bitmask()  # A matcher remembers its last mask, and so do its copies.
        return compiled

    def _bound_memory(self) -> None:
        """Drop the largest lexer. Its requests compile their grammar again and catch up."""
        kept = {*self._compiled.values(), *self._shared.values()}
        if sum(compiled.built_seconds for compiled in kept) > _MAX_BUILT_SECONDS:
            self._drop(max(kept, key=lambda compiled: compiled.built_seconds))

    def _drop(self, compiled: _Compiled) -> None:
        self._shared = {key: each for key, each in self._shared.items() if each is not compiled}
        for tag in [tag for tag, each in self._compiled.items() if each is compiled]:
            del self._compiled[tag]


def _advance(compiled: _Compiled, history: History, drafts: Sequence[int] = ()) -> "LLMatcher":
    """The sequence's own matcher or, with drafts, a copy that has taken those too."""
    if (cursor := compiled.cursors.get(history)) is None:
        cursor = compiled.cursors[history] = _Cursor(compiled.start.deep_copy(), history.num_prompt_tokens)
    cursor.matcher.consume_tokens(history.token_ids[cursor.position :].tolist())
    cursor.position = len(history.token_ids)
    if not drafts:
        return cursor.matcher
    ahead = cursor.matcher.deep_copy()
    ahead.consume_tokens(list(drafts))
    return ahead


def unpack(bits: bytes, size: int) -> NDArray[numpy.bool_]:
    """Whether each of the model's ids is allowed. Those that the tokeniser lacks are not."""
    return numpy.unpackbits(numpy.frombuffer(bits, numpy.uint8), count=size, bitorder="little").view(numpy.bool_)


def without(bits: bytes, token_ids: Sequence[int]) -> bytes:
    """The mask without these tokens, unless it allows no other."""
    allowed, banned = unpack(bits, 8 * len(bits)), numpy.asarray(token_ids, numpy.int64)
    allowed[banned[banned < len(allowed)]] = False
    return numpy.packbits(allowed, bitorder="little").tobytes() if allowed.any() else bits


def fault_of(matcher: "LLMatcher") -> str:
    text = " ".join(matcher.get_error().replace("<non-verbose/>", "").split())
    return _DEAD_END if text.startswith("NoExtension") else text[:400]


def _explain_midway(fault: str) -> str:
    """A grammar that compiled can only come to a dead end, or pass a bound. llguidance's advice does not apply."""
    if fault == _DEAD_END:
        return "no text can complete it."
    return "it takes too much work to follow. Use smaller counts, or fewer repetitions inside one another."
