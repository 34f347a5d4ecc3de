"""The columns beside a chat that give its tools and its template's arguments, as data sets store them."""

from typing import Any

from shardstep.cluster.api.sizes import is_too_deep
from shardstep.cluster.batch.cells import parse_literal, read_value

TOOL_COLUMNS = ("tools", "tool_choice", "parallel_tool_calls", "template_args")


def read_tool_column(name: str, value: Any) -> Any:
    """The value as `Chat` takes it, or None if it is empty. A wrong one is left for the checks to refuse by name."""
    value = _parsed(read_value(name, value))
    if isinstance(value, list | dict) and not is_too_deep(value):
        value = _without_nulls(value)
    if name == "tools" and isinstance(value, list):
        value = [_as_tool(_parsed(tool)) for tool in value]
    return None if value in ("", [], {}) else value


def _parsed(value: Any) -> Any:
    """Schemas differ from row to row, so even formats with types often hold them as JSON text."""
    is_json = isinstance(value, str) and value.lstrip().startswith(("[", "{"))
    return parsed if is_json and (parsed := parse_literal(value.strip())) is not None else value


def _as_tool(tool: Any) -> Any:
    """Data sets often have only the function."""
    if isinstance(tool, dict) and "name" in tool and "function" not in tool:
        tool = {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}
    return tool


def _without_nulls(value: Any) -> Any:
    """A data set that has been through Arrow gives each object the keys of all, with nulls. A default may be null."""
    if isinstance(value, list):
        return list(map(_without_nulls, value))
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None or key == "default"}
    return value
