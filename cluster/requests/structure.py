"""From a request's `json_schema` or `regex` to a grammar that the ranks can follow without slowing others."""

import json
import threading
import time
from functools import lru_cache
from typing import Any

from shardstep.cluster.api.errors import InvalidRequest, describe
from shardstep.cluster.api.sampling import Sampling
from shardstep.engine.grammars import Grammars, Vocabulary, fault_of

_MAX_CPU_SECONDS = 0.25  # Rank 0 does the same work inside a step.
# With forcing, fixed text that spells an added token, such as <think>, must be that token, which no grammar allows.
_HEAD = '%llguidance {"no_forcing": true}\n'
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_NOTES = ("default", "examples", "x-guidance")  # The last could allow endless whitespace, or pass keywords over.


class Structure:
    """It runs on the caller's thread, and llguidance lets go of the GIL."""

    def __init__(self, vocabulary: Vocabulary | None) -> None:
        self._grammars = vocabulary and Grammars(vocabulary)
        self._lock = threading.Lock()
        self._check = lru_cache(maxsize=256)(self._time_compiling)

    def grammar_of(self, sampling: Sampling) -> tuple[str, float]:
        """With the seconds that it takes to compile. Empty if the request has neither."""
        if sampling.json_schema is None and sampling.regex is None:
            return "", 0.0
        try:
            grammar = _HEAD + (
                _from_regex(sampling.regex) if sampling.regex else _from_schema(str(sampling.json_schema))
            )
            return grammar, self._check(grammar)
        except ValueError as error:
            raise InvalidRequest(
                f"The {'regex' if sampling.regex else 'json_schema'} cannot be used: {error}"
            ) from None

    def _time_compiling(self, grammar: str) -> float:
        if self._grammars is None:
            raise ValueError("that takes a model with a tokenizer.json, or one that converts to it, and an EOS token.")
        try:
            with self._lock:
                _ = self._grammars.tokenizer
        except ValueError as error:
            raise ValueError(f"llguidance cannot read this model's tokeniser: {describe(error)}") from None
        began = time.thread_time()
        matcher = self._grammars.compile(grammar)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise ValueError(fault_of(matcher))
        if (seconds := time.thread_time() - began) > _MAX_CPU_SECONDS:
            raise ValueError(f"it is too costly, at {seconds:.2f} s to compile; the limit is {_MAX_CPU_SECONDS} s.")
        return seconds


def _from_regex(regex: str) -> str:
    from llguidance import LLMatcher

    return str(json.loads(LLMatcher.grammar_from_regex(regex))["grammars"][0]["lark_grammar"])


def _from_schema(text: str) -> str:
    return "start: %json " + json.dumps(_tidy(json.loads(text)) | {"x-guidance": {"whitespace_flexible": False}})


def _tidy(schema: Any) -> Any:
    """Without what only annotates. That includes a format which llguidance does not know, and would refuse."""
    if not isinstance(schema, dict):
        return list(map(_tidy, schema)) if isinstance(schema, list) else schema
    tidied = {}
    for keyword, value in schema.items():
        if keyword in ("const", "enum"):
            tidied[keyword] = json.loads(json.dumps(value), parse_int=_exact_integer)
        elif keyword in _MAPS_OF_SCHEMAS and isinstance(value, dict):
            tidied[keyword] = {name: _tidy(each) for name, each in value.items()}
        elif keyword not in _NOTES and not (keyword == "format" and isinstance(value, str) and value not in _FORMATS):
            tidied[keyword] = _tidy(value)
    return tidied


def _exact_integer(digits: str) -> int:
    if abs(int(digits)) > 1 << 53:
        raise ValueError(f"the constant {digits[:40]} is beyond 2^53, and would be rounded.")
    return int(digits)
