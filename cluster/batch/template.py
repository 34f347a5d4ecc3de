"""The text of --template, with a row's columns in place of their names."""

import json
import re
from collections.abc import Mapping
from typing import Any

from shardstep.cluster.api.errors import InvalidOption, InvalidRequest, brief
from shardstep.cluster.batch.formats.records import normalise

_NAME = r"""\w(?:[^{}":\n]|:(?! ))*"""
_AS_IN_PYTHON = re.compile(rf"(\{{)\{{|(\}})\}}|\{{({_NAME})\}}")
_AMONG_BRACES = re.compile(rf"(\{{)\{{({_NAME}\}})\}}|\{{({_NAME})\}}")


class Template:
    """`{name}` is a column, and nothing else: there is no attribute, index or format. A cell is never searched.

    Other braces stay as they are, so that a template can show JSON. In a template that doubles all its other braces,
    as for Python's `str.format`, a doubled brace is one brace.
    """

    def __init__(self, text: str) -> None:
        self._text = text
        self._pattern = _AMONG_BRACES if re.search("[{}]", _AS_IN_PYTHON.sub("", text)) else _AS_IN_PYTHON
        self.columns = list(dict.fromkeys(normalise(match[3]) for match in self._pattern.finditer(text) if match[3]))
        if not self.columns:
            raise InvalidOption(f"--template {brief(text)} names no column. Write one in single braces: {{question}}.")

    def fill(self, values: Mapping[str, Any]) -> str:
        """`values` has each of `columns`. What is not text is written as JSON."""
        if missing := [name for name in self.columns if values[name] is None]:
            raise InvalidRequest(f"The row has no value for {{{missing[0]}}} in the template.")
        if all(value == "" for value in values.values()):
            raise InvalidRequest("The prompt is empty: so is every column that the template names.")

        def replace(match: re.Match[str]) -> str:
            if not match[3]:
                return (match[1] or "") + (match[2] or "")
            value = values[normalise(match[3])]
            return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

        return self._pattern.sub(replace, self._text)
