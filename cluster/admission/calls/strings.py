"""A string schema as regexes on the string's own characters, for notations in which strings have no escapes."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from shardstep.cluster.admission.calls.lark import ANY, Lark, sequence
from shardstep.cluster.admission.schemas import probes
from shardstep.cluster.admission.schemas.scalars import FORMAT_PATTERNS, are_only_lengths
from shardstep.cluster.replies.syntax import escape

_MAX_COUNTED = 32
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = "[0-9a-fA-F]{1,4}"
_CLOCK = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_URI_PART = r"([\w.~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})*"
_SHORT_IPV6 = [f"({_HEX}:){{{n}}}{_HEX}::({_HEX}(:{_HEX}){{0,{5 - n}}})?" for n in range(6)]
_FORMATS = {
    "date": FORMAT_PATTERNS["date"][1:-1],
    "time": _TIME,
    "date-time": f"{FORMAT_PATTERNS['date'][1:-1]}T{_TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_CLOCK})?|{_CLOCK}|\d+W)",
    "email": rf"[\w%+'-]+(\.[\w%+'-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "|".join([f"({_HEX}:){{7}}{_HEX}", f"::({_HEX}(:{_HEX}){{0,6}})?", *_SHORT_IPV6]),
    "uuid": FORMAT_PATTERNS["uuid"][1:-1],
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:{_URI_PART}(#{_URI_PART})?",
}


def bare_string(
    lark: Lark,
    schema: dict[str, Any],
    close: str,
    words: Collection[int],
    padding: str = "",
    exclusions: Sequence[str] = (),
) -> str:
    """The rules for a string, its padding, and the marker that ends it. Raises `ValueError` if they are too costly.

    The schema is a narrowed string, or lists only strings. `words` are the added tokens that free text may hold.
    """
    if not (conditions := [*_conditions_on(schema), *exclusions]):
        return lark.until(close, words)
    first, *rest = lark.pieces(close)
    if isinstance(first, int):
        text = lark.lexeme(f"({' & '.join([*conditions, ANY])}) /({padding})/")
        return f"{text} {sequence([first, *rest])}"
    constraints = schema.get("allOf", [])
    least = max((each.get("minLength", 0) for each in constraints), default=0)
    most = min((each["maxLength"] for each in constraints if "maxLength" in each), default=None)
    if constraints and are_only_lengths(constraints) and not exclusions:
        too_short = f" & ~(/(?s:.{{0,{least - 1}}})({padding})?{first}/ {ANY})" if least else ""
        text = f"/(?s:.{{0,{'' if most is None else most}}})({padding})?{first}/{too_short}"
        return f"{lark.lazy(text)} {sequence(rest)}"
    # Counting many characters while looking out for the marker passes llguidance's limits in the middle of a call.
    if most is not None and most > _MAX_COUNTED and _may_hold(constraints, close[0]):
        raise ValueError(f"a maxLength over {_MAX_COUNTED} cannot be enforced here together with the other keywords.")
    text = f"({' & '.join([*conditions, ANY, f'~({ANY} /{first}/ {ANY})'])}) /{padding}{first}/"
    return f"{lark.lexeme(text)} {sequence(rest)}"


def _may_hold(constraints: list[dict[str, Any]], sign: str) -> bool:
    if any("format" in each for each in constraints):
        return False
    patterns = [each["pattern"] for each in constraints if "pattern" in each]
    return probes.is_satisfiable({"type": "string", "allOf": [{"pattern": each} for each in (*patterns, escape(sign))]})


def _conditions_on(schema: dict[str, Any]) -> list[str]:
    """The Lark expressions that all must match."""
    if "enum" in schema:
        return [f"/({'|'.join(map(escape, schema['enum']))})/"]
    conditions = []
    for each in schema.get("allOf", ()):
        if "minLength" in each or "maxLength" in each:
            conditions.append(f"/(?s:.{{{each.get('minLength', 0)},{each.get('maxLength', '')}}})/")
        if "pattern" in each:
            conditions.append(searching(each["pattern"]))
        if "format" in each:
            conditions.append(_regex(_FORMATS[each["format"]]))
    return conditions


def searching(pattern: str) -> str:
    """Texts in which JSON Schema's pattern finds a match. One anchor holds for all of its alternatives."""
    signs = re.sub(r"\\.|\[(\\.|[^\]])*\]", "", pattern)
    return f"({'' if '^' in signs else ANY} {_regex(pattern or '()')} {'' if '$' in signs else ANY})"


def _regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/"
