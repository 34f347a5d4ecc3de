"""From a request's `json_schema` or `regex` to a grammar that the ranks can follow without slowing others."""

import json
import threading
import time
from functools import lru_cache

from shardstep.cluster.api.errors import InvalidRequest, describe
from shardstep.cluster.api.sampling import Sampling
from shardstep.engine.grammars import Grammars, Vocabulary

_MAX_CPU_SECONDS = 0.25  # Rank 0 does the same work inside a step.


class Structure:
    """It runs on the caller's thread, and llguidance lets go of the GIL."""

    def __init__(self, vocabulary: Vocabulary | None) -> None:
        self._grammars = vocabulary and Grammars(vocabulary)
        self._lock = threading.Lock()
        self._check = lru_cache(maxsize=256)(self._find_fault)

    def grammar_of(self, sampling: Sampling) -> str:
        """Empty if the request has neither."""
        if sampling.json_schema is None and sampling.regex is None:
            return ""
        from llguidance import LLMatcher

        if sampling.regex is not None:
            name, grammar = "regex", LLMatcher.grammar_from_regex(sampling.regex)
        else:
            schema = json.loads(str(sampling.json_schema))
            schema.pop("x-guidance", None)  # It could allow endless whitespace, or have keywords passed over.
            name, grammar = (
                "json_schema",
                LLMatcher.grammar_from_json_schema(json.dumps(schema), {"whitespace_flexible": False}),
            )
        if fault := self._check(grammar):
            raise InvalidRequest(f"The {name} cannot be used: {fault}")
        return grammar

    def _find_fault(self, grammar: str) -> str | None:
        if self._grammars is None:
            return "that takes a model with a tokenizer.json, or one that converts to it, and with an EOS token."
        try:
            with self._lock:
                _ = self._grammars.tokenizer
        except ValueError as error:
            return f"llguidance cannot read this model's tokeniser: {describe(error)}"
        began = time.thread_time()
        matcher = self._grammars.compile(grammar)
        matcher.compute_bitmask()
        if matcher.is_error():
            return describe(ValueError(matcher.get_error()))
        if (seconds := time.thread_time() - began) > _MAX_CPU_SECONDS:
            return f"it is too costly, at {seconds:.2f} s to compile; the limit is {_MAX_CPU_SECONDS} s."
        return None
