"""Asks llguidance about small schemas, and explains its errors. Its regexes take linear time, unlike Python's."""

import json
import re
from collections.abc import Iterable
from typing import Any

# llguidance allows any character of an undeclared key as a \u escape, so such a key could repeat a declared one.
NO_UNICODE_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}

STEPS = 20
"""What one question takes from a `Budget`."""

# What llguidance says, and what that means to someone who has never heard of it.
_EXPLANATIONS = {
    "NoExtension|no text can match": "no text can match it.",
    "look-?around": r"a regex has look-around, \b, or an anchor in its middle, which cannot be enforced.",
    r"regex parse error.*error: (.*)": r"a regex is not valid: \1.",
    r"patternProperty regexes (.*) are not disjoint": r"one key can match both the patternProperties \1.",
    "min/maxProperties only": "minProperties and maxProperties above 1 cannot be enforced on optional properties.",
    "circular references": "a recursive property cannot also match one of the patternProperties.",
    "'multipleOf'": "a multipleOf has too many digits to be enforced.",
    "regex for (integer|float) range": "a number's bounds are too large to be enforced.",
    "Unable to determine": "a string's pattern, format and length are too complex to be enforced together.",
    "too big|too large|too many|fuel|max is": "it is too large or too complex. Use fewer alternatives or lower counts.",
    "Unsatisfiable schema: (.*)": r"it is unsatisfiable: \1.",
}


def grammar_for(schema: dict[str, Any]) -> str:
    return "start: %json " + json.dumps(schema, separators=(",", ":"))


def explain(fault: str) -> str:
    """An error of llguidance, without its copy of the grammar and its advice on options that users cannot set."""
    fault = re.split(r" \d+ \| |<state>", " ".join(fault.split()))[0]
    fault = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", fault).strip()
    for sign, explanation in _EXPLANATIONS.items():
        if found := re.search(sign, fault):
            return found.expand(explanation.replace(r"\b", r"\\b"))[:400]
    return fault[:400]


def is_satisfiable(schema: dict[str, Any]) -> bool:
    """Whether any string or number fits the schema. Raises `ValueError` if the schema cannot be enforced."""
    from llguidance import LLMatcher

    fault = LLMatcher.validate_grammar(grammar_for(schema))
    if fault and "compile JSON schema: Unsatisfiable schema" not in fault:
        raise ValueError(explain(fault))
    return not fault


def can_begin_with(grammar: str, *texts: str) -> bool:
    from llguidance import LLMatcher, LLTokenizer

    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
    return any(matcher.validate_tokens(list(each)) == len(each) for each in map(str.encode, texts))


def has_another_key(pattern: str | None, keys: Iterable[str], patterns: Iterable[str] = ()) -> bool:
    """Whether some key matches `pattern`, if there is one, but is none of `keys` and matches none of `patterns`."""
    from llguidance import LLMatcher, LLTokenizer

    schema = {
        "type": "object",
        "minProperties": 1,
        "properties": dict.fromkeys(keys, False),
        "patternProperties": dict.fromkeys(patterns, False) if pattern is None else {pattern: True},
        "additionalProperties": pattern is None,
        "x-guidance": {"whitespace_flexible": False, **NO_UNICODE_ESCAPES},
    }
    matcher = LLMatcher(LLTokenizer("byte"), grammar_for(schema), log_level=0)
    if matcher.is_error():
        raise ValueError(explain(matcher.get_error()))
    return matcher.validate_tokens(list(b'{"')) == 2
