"""The values that a table's text spells: numbers, flags, missing values, and lists as JSON or as Python prints them."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

from shardstep.cluster.batch.formats.records import Cell

# What R, pandas, Excel, Spark and databases write for a missing value.
_MISSING = {"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None", "\\N"}
# The end of an item, and the space before the next where no comma is between them.
_ITEM_END = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\d}\]])(\s+(?=['"{\d]))?""", re.DOTALL)


def read_value(name: str, value: Any) -> Any:
    """The value of the column with that name. A cell that spells none stays text, for the checks to refuse by name."""
    if not isinstance(value, Cell):
        return value
    cell, text = str(value), value.strip()
    if not cell or text in _MISSING:
        return None
    if name in ("regex", "system", "cache_salt", "adapter") or (
        name == "stop" and not re.match(r"""\[\s*['"\]]|\(['"]""", text)
    ):
        return cell
    if text.lower() in ("", "true", "false"):
        return text.lower() == "true" if text else None
    if re.fullmatch(r"-?(0,\d+|\d+,(\d\d?|\d{4,}))", text) and not name.endswith("ids"):  # 1,024 could be either.
        text = text.replace(",", ".")
    if re.fullmatch(r"[1-9]\d{0,2}\.000", text) and name.endswith("tokens"):  # 1.000 is a thousand in many countries.
        return cell
    if (parsed := parse_literal(text)) is not None and (name != "stop" or isinstance(parsed, list)):
        return parsed
    return float(text) if re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)", text) else cell


def parse_literal(text: str) -> Any:
    """JSON, or a list or dict as pandas writes it into a cell. None if the text is neither."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if text.startswith(("[", "{", "(")):
        # NumPy prints an array without commas, and Python would join its strings into one.
        text = _ITEM_END.sub(lambda match: match[1] + "," * bool(match[2]), text)
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return json.loads(json.dumps(ast.literal_eval(text)))
    return None
