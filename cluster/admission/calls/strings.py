"""A string schema as regexes on the string's own characters, for notations in which strings have no escapes."""

import re
from typing import Any

from shardstep.cluster.admission.calls.lark import ANY
from shardstep.cluster.admission.schemas.scalars import FORMAT_PATTERNS
from shardstep.cluster.replies.syntax import escape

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


def conditions_on(schema: dict[str, Any]) -> list[str]:
    """The Lark expressions that all must match. The schema is a narrowed string, or lists only strings."""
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
