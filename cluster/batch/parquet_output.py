"""A job's output lines as a Parquet file."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from shardstep.cluster.api.results import Usage

_ROW_GROUP_BYTES = 4 << 20
_SCALARS = {
    frozenset({bool}): pa.bool_(),
    frozenset({int}): pa.int64(),
    frozenset({float}): pa.float64(),
    frozenset({int, float}): pa.float64(),
    frozenset({np.int64}): pa.int64(),
    frozenset({int, np.int64}): pa.int64(),
}
_FLOATS, _ALTERNATIVES = pa.list_(pa.float64()), pa.list_(pa.map_(pa.int32(), pa.float64()))
_CHOICE = {
    "index": pa.int32(),
    "text": pa.string(),
    "reasoning": pa.string(),
    "tool_calls": pa.list_(pa.struct({"index": pa.int32(), **dict.fromkeys(("id", "name", "arguments"), pa.string())})),
    "token_ids": pa.list_(pa.int32()),
    "logprobs": _FLOATS,
    "top_logprobs": _ALTERNATIVES,
    "timestamps": _FLOATS,
    "finish_reason": pa.string(),
}
_FIXED = {
    "source": pa.string(),
    "line": pa.int64(),
    "text": pa.string(),
    "choices": pa.list_(pa.struct(_CHOICE)),
    "usage": pa.struct(dict.fromkeys(vars(Usage()), pa.int64())),
    "prompt_logprobs": _FLOATS,
    "prompt_top_logprobs": _ALTERNATIVES,
    "seed": pa.int64(),
    "error": pa.struct({"code": pa.string(), "message": pa.string()}),
}


def write_parquet(lines: Callable[[], Iterator[bytes]], file: IO[bytes]) -> None:
    """The lines are read twice: first for the types of the id and the extra columns."""
    id_kinds: set[type] = set()
    extra_kinds: dict[str, set[type]] = defaultdict(set)
    for row in map(json.loads, lines()):
        id_kinds.update(_kind(row["id"]))
        for name, value in row["extra"].items():
            extra_kinds[_text(name)].update(_kind(value))
    id_type = _SCALARS.get(frozenset(id_kinds), pa.string())
    extra_types = {name: _SCALARS.get(frozenset(kinds), pa.string()) for name, kinds in extra_kinds.items()}
    # Parquet has no struct without fields.
    schema = pa.schema({"id": id_type, **_FIXED, "extra": pa.struct(extra_types) if extra_types else pa.null()})
    with pyarrow.parquet.ParquetWriter(file, schema, compression="zstd") as writer:
        for rows in _row_groups(lines()):
            for row in rows:
                row["id"], row["source"] = _fit(row["id"], id_type), _text(row["source"])
                row["extra"] = {_text(k): _fit(v, extra_types[_text(k)]) for k, v in row["extra"].items()} or None
                row["error"] = row["error"] and {name: _text(text) for name, text in row["error"].items()}
                row["text"] = row["choices"][0]["text"] if row["choices"] else None
                row["prompt_top_logprobs"] = _as_maps(row["prompt_top_logprobs"])
                row["usage"] = vars(Usage()) | row["usage"]  # The lines of an earlier release lack some fields.
                for choice in row["choices"]:
                    choice |= {"reasoning": choice.get("reasoning", ""), "tool_calls": choice.get("tool_calls", [])}
                    choice["top_logprobs"] = _as_maps(choice["top_logprobs"])
            writer.write_table(pa.Table.from_pylist(rows, schema))


def read_outcomes(file: IO[bytes]) -> Iterator[dict[str, Any]]:
    """Read back each row's line, error and finish reasons, which is all that resuming needs."""
    columns = ["line", "error", "choices.list.element.finish_reason"]
    for batch in pyarrow.parquet.ParquetFile(file).iter_batches(4096, columns=columns):
        yield from batch.to_pylist()


def _row_groups(lines: Iterator[bytes]) -> Iterator[list[dict[str, Any]]]:
    rows, size = [], 0
    for line in lines:
        rows.append(json.loads(line))
        if (size := size + len(line)) > _ROW_GROUP_BYTES:
            yield rows
            rows, size = [], 0
    if rows:
        yield rows


def _kind(value: Any) -> set[type]:
    """An integer that a float cannot hold counts as int64, so that it shares no column with floats, or as text."""
    if type(value) is int and abs(value) > 1 << 53:
        return {np.int64 if abs(value) < 1 << 63 else str}
    return set() if value is None else {type(value)}


def _fit(value: Any, column: Any) -> Any:
    """In a column of nested or mixed values, what is not text is written as JSON."""
    if value is None or column != pa.string():
        return value
    return _text(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def _text(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _as_maps(tables: list[dict[str, float] | None] | None) -> Any:
    return tables and [table and [(int(key), value) for key, value in table.items()] for table in tables]
