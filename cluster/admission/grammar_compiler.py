"""From a request's `json_schema` or `regex` to a grammar that the ranks can follow without slowing others."""

import json
import threading
import time
from functools import lru_cache

from shardstep.cluster.admission.schemas.narrowing import narrow
from shardstep.cluster.admission.schemas.probes import explain, grammar_for
from shardstep.cluster.api.errors import InvalidRequest, describe
from shardstep.engine.core.sampling import Sampling
from shardstep.engine.sampling.grammars import Grammars, Vocabulary, fault_of

_MAX_CPU_SECONDS = 0.25  # Rank 0 does the same work inside a step.
_MAX_NARROWING_SECONDS = 0.5  # Of CPU. Narrowing holds the GIL, which slows the driver's other threads.
_MAX_GRAMMAR_BYTES = 512 << 10
# With forcing, fixed text that spells an added token, such as <think>, must be that token, which no grammar allows.
_HEAD = '%llguidance {"no_forcing": true}\n'


class GrammarCompiler:
    """Compiles each grammar once on the caller's thread, to refuse a bad or costly one. llguidance releases the GIL."""

    def __init__(self, vocabulary: Vocabulary | None) -> None:
        self._grammars = vocabulary and Grammars(vocabulary)
        self._lock = threading.Lock()
        self._check = lru_cache(maxsize=256)(self._time_compiling)

    def grammar_of(self, sampling: Sampling) -> tuple[str, float]:
        """The grammar and the CPU seconds that it takes to compile. It is empty without a schema or a regex."""
        if sampling.json_schema is None and sampling.regex is None:
            return "", 0.0
        try:
            rules = _from_regex(sampling.regex) if sampling.regex else _from_schema(str(sampling.json_schema))
            return (grammar := _HEAD + rules), self._check(grammar)
        except ValueError as error:
            field = "regex" if sampling.regex else "json_schema"
            raise InvalidRequest(f"The {field} cannot be used: {error}", field) from None

    def _time_compiling(self, grammar: str) -> float:
        if self._grammars is None:
            raise ValueError("that takes a model with a tokenizer.json, or one that converts to it, and an EOS token.")
        try:
            with self._lock:
                _ = self._grammars.tokenizer  # Its first use indexes the vocabulary, which must not be timed.
        except ValueError as error:
            raise ValueError(f"llguidance cannot read this model's tokeniser: {describe(error)}") from None
        began = time.thread_time()
        matcher = self._grammars.compile(grammar)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise ValueError(explain(fault_of(matcher)))
        if (seconds := time.thread_time() - began) > _MAX_CPU_SECONDS:
            raise ValueError(f"it is too costly, at {seconds:.2f} s to compile; the limit is {_MAX_CPU_SECONDS} s.")
        return seconds


def _from_regex(regex: str) -> str:
    from llguidance import LLMatcher

    return str(json.loads(LLMatcher.grammar_from_regex(regex))["grammars"][0]["lark_grammar"])


@lru_cache(maxsize=64)
def _from_schema(text: str) -> str:
    grammar = grammar_for(narrow(json.loads(text), _MAX_NARROWING_SECONDS))
    if len(grammar) > _MAX_GRAMMAR_BYTES:
        raise ValueError(f"written out in full, it has {len(grammar):,} bytes; the limit is {_MAX_GRAMMAR_BYTES:,}.")
    return grammar
