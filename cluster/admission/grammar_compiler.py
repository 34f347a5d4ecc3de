"""From a request's `json_schema` or `regex` to a grammar that the ranks can follow without slowing others."""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import TYPE_CHECKING

from shardstep.cluster.admission.schemas.budget import Budget
from shardstep.cluster.admission.schemas.narrowing import narrow
from shardstep.cluster.admission.schemas.probes import explain, grammar_for
from shardstep.cluster.api.errors import InvalidRequest, describe
from shardstep.engine.core.sampling import Sampling
from shardstep.engine.sampling.grammars import MAX_SECONDS_IN_STEP, Grammars, Vocabulary, fault_of

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_MAX_CPU_SECONDS = MAX_SECONDS_IN_STEP
_MAX_TOOLS_CPU_SECONDS = 3.0  # Rank 0 compiles such a grammar beside its steps, and keeps it for later requests.
_MAX_NARROWING_SECONDS = 0.5  # Of CPU. Narrowing holds the GIL, which slows the driver's other threads.
_MAX_GRAMMAR_BYTES = 512 << 10
# With forcing, fixed text that spells an added token, such as <think>, must be that token, which no grammar allows.
_HEAD = '%llguidance {"no_forcing": true}\n'


class GrammarCompiler:
    """Compiles each grammar once on the caller's thread, to refuse a bad or costly one. llguidance releases the GIL."""

    def __init__(self, vocabulary: Vocabulary | None) -> None:
        self._grammars = vocabulary and Grammars(vocabulary)
        self.eos_token_ids = vocabulary.eos_token_ids if vocabulary else ()
        self._lock = threading.Lock()
        self._time_compiling = lru_cache(maxsize=256)(self._time_compiling_afresh)

    def grammar_of(self, sampling: Sampling) -> tuple[str, float]:
        """As `compile`, for a whole output that fits a schema or a regex. It is empty without either."""
        rules = self.answer_rules(sampling)
        with _blaming(sampling):
            return self.compile(rules) if rules else ("", 0.0)

    def answer_rules(self, sampling: Sampling) -> str:
        if sampling.json_schema is None and sampling.regex is None:
            return ""
        with _blaming(sampling):
            return _from_regex(sampling.regex) if sampling.regex else _from_schema(str(sampling.json_schema))

    def compile(self, rules: str, has_tools: bool = False) -> tuple[str, float]:
        """The grammar and the CPU seconds that it takes to compile. Raises `ValueError` if it cannot be used."""
        limit = _MAX_TOOLS_CPU_SECONDS if has_tools else _MAX_CPU_SECONDS
        return (grammar := _HEAD + rules), self._time_compiling(grammar, limit)

    def check(self, rules: str) -> None:
        """Raises `ValueError` if these rules could be part of no grammar. It is quicker than `compile`."""
        from llguidance import LLMatcher

        if fault := LLMatcher.validate_grammar(_HEAD + rules, self.load_tokenizer()):
            raise ValueError(explain(fault))

    def load_tokenizer(self) -> "LLTokenizer":
        """The first call indexes the vocabulary. Raises `ValueError` if the model can follow no grammar."""
        if self._grammars is None:
            raise ValueError("that takes a model with a tokenizer.json, or one that converts to it, and an EOS token.")
        try:
            with self._lock:
                return self._grammars.tokenizer
        except ValueError as error:
            raise ValueError(f"llguidance cannot read this model's tokeniser: {describe(error)}") from None

    def _time_compiling_afresh(self, grammar: str, limit: float) -> float:
        self.load_tokenizer()
        assert self._grammars is not None
        began = time.thread_time()
        matcher = self._grammars.compile(grammar)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise ValueError(explain(fault_of(matcher)))
        if (seconds := time.thread_time() - began) > limit:
            raise ValueError(f"it is too costly, at {seconds:.2f} s to compile; the limit is {limit} s.")
        return seconds


@contextmanager
def _blaming(sampling: Sampling) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        field = "regex" if sampling.regex else "json_schema"
        raise InvalidRequest(f"The {field} cannot be used: {error}", field) from None


def _from_regex(regex: str) -> str:
    from llguidance import LLMatcher

    return str(json.loads(LLMatcher.grammar_from_regex(regex))["grammars"][0]["lark_grammar"])


@lru_cache(maxsize=64)
def _from_schema(text: str) -> str:
    try:
        grammar = grammar_for(narrow(json.loads(text), Budget(deadline=time.thread_time() + _MAX_NARROWING_SECONDS)))
    except TimeoutError:
        raise ValueError(
            f"it is too costly: resolving its alternatives takes over {_MAX_NARROWING_SECONDS} s."
        ) from None
    if len(grammar) > _MAX_GRAMMAR_BYTES:
        raise ValueError(f"written out in full, it has {len(grammar):,} bytes; the limit is {_MAX_GRAMMAR_BYTES:,}.")
    return grammar
