"""The keywords that constrain a string or a number, in a form that llguidance enforces exactly."""

import math
from collections.abc import Iterable
from typing import Any

FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
"""The formats that are enforced. Any other only annotates."""
STRING_KEYWORDS = ("minLength", "maxLength", "pattern", "format")
NUMBER_KEYWORDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "multipleOf")
DECIMAL_PATTERN_START = r"^(?!^[-+.]*$)"
"""How the pattern for a Decimal begins, in the versions of pydantic that write one."""

_LARGEST_BOUND = 9e18  # llguidance counts in 64 bits.
# Patterns with look-around that pydantic and zod write, and plain ones that allow nothing more.
_PLAIN_PATTERNS = {
    DECIMAL_PATTERN_START + r"[+-]?0*\d*\.?\d*$": r"^-?\d+(\.\d+)?$",
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$": (
        r"^([\w'+-]+\.)*[\w'+-]*[\w+-]@([A-Za-z0-9][A-Za-z0-9-]*\.)+[A-Za-z]{2,}$"
    ),
}
_YEAR = r"([1-9]\d\d\d|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
# llguidance's own formats allow the year 0, February 29 in any year, and a 61st second in any minute.
FORMAT_PATTERNS = {
    "date": f"^{_DATE}$",
    "time": r"^\d\d:\d\d:[0-5]",
    "date-time": rf"^{_DATE}T\d\d:\d\d:[0-5]",
    "uuid": "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$",
}


def constraints_on(kind: str, parts: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """What each of these schemas asks of a value of this type, as it is written."""
    keywords = {"string": STRING_KEYWORDS, "number": NUMBER_KEYWORDS, "integer": NUMBER_KEYWORDS}.get(kind, ())
    chosen = ({keyword: part[keyword] for keyword in keywords if keyword in part} for part in parts)
    known = ({key: value for key, value in each.items() if key != "format" or value in FORMATS} for each in chosen)
    return list(filter(None, known))


def are_only_lengths(constraints: list[dict[str, Any]]) -> bool:
    """Such constraints are quicker to check directly than through llguidance."""
    return all(keyword.endswith("Length") for each in constraints for keyword in each)


def enforceable(kind: str, constraints: list[dict[str, Any]]) -> dict[str, Any]:
    """A schema of this type that allows no more than these constraints."""
    narrowed = list(map(_narrow, constraints))
    bounds = [(key.lower(), value) for each in narrowed for key, value in each.items() if not isinstance(value, bool)]
    least = max((value for key, value in bounds if key.endswith("minimum")), default=-math.inf)
    most = min((value for key, value in bounds if key.endswith("maximum")), default=math.inf)
    if kind == "number" and 0 < most - least < 1:
        # In so short a range, llguidance lets a whole number through that an exclusive bound rules out.
        step = 10 ** (math.floor(math.log10(most - least)) - 6)
        for each in constraints:
            if each.get("exclusiveMinimum") is True or each.get("exclusiveMinimum", math.nan) == least:
                narrowed.append({"minimum": least + step})
            if each.get("exclusiveMaximum") is True or each.get("exclusiveMaximum", math.nan) == most:
                narrowed.append({"maximum": most - step})
    return {"type": kind, "allOf": narrowed} if narrowed else {"type": kind}


def _narrow(constraints: dict[str, Any]) -> dict[str, Any]:
    narrowed = dict(constraints)
    if "pattern" in constraints:
        narrowed["pattern"] = _PLAIN_PATTERNS.get(constraints["pattern"], constraints["pattern"])
    elif constraints.get("format") in FORMAT_PATTERNS:
        narrowed["pattern"] = FORMAT_PATTERNS[constraints["format"]]
    for keyword in ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"):
        if not isinstance(bound := constraints.get(keyword, True), bool) and abs(bound) >= 1 << 53:
            sign = 1 if keyword.endswith("aximum") else -1
            if sign * bound < -_LARGEST_BOUND:
                raise ValueError(f"its {keyword} is beyond {_LARGEST_BOUND:g}, which cannot be enforced.")
            # The bound becomes a float, which must not lie outside it.
            narrowed[keyword] = sign * math.nextafter(min(sign * bound, _LARGEST_BOUND), -math.inf)
    return narrowed
