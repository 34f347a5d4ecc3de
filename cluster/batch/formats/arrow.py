"""Parquet and Arrow files, with their values brought to those of JSON."""

import base64
import json
import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from shardstep.cluster.api.errors import describe
from shardstep.cluster.batch.formats.records import (
    MAX_ROW_CHARACTERS,
    PROMPT_COLUMNS,
    TOO_LONG,
    Cell,
    Record,
    Source,
    normalise,
)

logger = logging.getLogger(__name__)

_NESTED_FIELDS = ("logit_bias", "json_schema", "processor_args", "body")


def read_parquet(source: Source) -> Iterator[Record]:
    file = pyarrow.parquet.ParquetFile(source.file, buffer_size=1 << 20)
    return _records(file.iter_batches(256), _range_indexes(file.schema_arrow, file.metadata.num_rows, source), source)


def read_arrow(source: Source) -> Iterator[Record]:
    """Read Arrow's stream format, which `datasets` writes, or its file format, which is also called Feather."""
    is_stream = source.file.read(6) != b"ARROW1"
    source.file.seek(0)
    if is_stream:
        return _records(pa.ipc.open_stream(source.file), {}, source)
    file = pa.ipc.open_file(source.file)
    num_rows = sum(map(len, map(file.get_batch, range(file.num_record_batches))))
    batches = map(file.get_batch, range(file.num_record_batches))
    return _records(batches, _range_indexes(file.schema, num_rows, source), source)


def _range_indexes(schema: Any, num_rows: int, source: Source) -> dict[str, range]:
    """pandas stores a named index of evenly spaced numbers in the metadata, and not as a column."""
    indexes = {}
    for index in (schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict) and (name := index["name"]) is not None and name not in schema.names:
            if len(numbers := range(index["start"], index["stop"], index["step"])) == num_rows:
                indexes[str(name)] = numbers
            else:
                logger.warning("%s has only a part of its data frame, without the index %s.", source.name, name)
    return indexes


def _records(batches: Iterable[Any], indexes: dict[str, range], source: Source) -> Iterator[Record]:
    number = 0
    for batch in batches:
        names, may_be_long = batch.schema.names, batch.nbytes > MAX_ROW_CHARACTERS
        are_ours = [normalise(name) in (*source.named_columns, *PROMPT_COLUMNS, *_NESTED_FIELDS) for name in names]
        for cells in zip(*batch.columns, strict=True):
            number += 1
            try:
                columns = dict(zip(names, map(_plain, cells, are_ours), strict=True))
            except (ValueError, OverflowError, RecursionError) as error:
                yield Record(number, error=f"The row has a value that cannot be read: {describe(error)}.")
                continue
            if may_be_long and len(json.dumps(columns, ensure_ascii=False)) > MAX_ROW_CHARACTERS:
                yield Record(number, error=TOO_LONG)
            elif any(value is not None for value in columns.values()):
                yield Record(number, {name: numbers[number - 1] for name, numbers in indexes.items()} | columns)


def _plain(scalar: Any, drops_nulls: bool) -> Any:
    """A struct has the members of all rows, with nulls for those that this row lacks. `drops_nulls` removes them."""
    if not scalar.is_valid:
        return None
    if isinstance(scalar, pa.ExtensionScalar) and scalar.type.extension_name == "arrow.json":
        return json.loads(scalar.value.as_py())
    if isinstance(scalar, pa.StructScalar | pa.MapScalar):
        is_struct = isinstance(scalar, pa.StructScalar)
        pairs = scalar.items() if is_struct else ((_plain(pair[0], False), pair[1]) for pair in scalar.values)
        return {str(key): _plain(item, drops_nulls) for key, item in pairs if item.is_valid or not drops_nulls}
    if isinstance(scalar, pa.ListScalar):
        items = scalar.values
        return items.to_pylist() if pa.types.is_integer(items.type) else [_plain(item, drops_nulls) for item in items]
    # Python's own times end at microseconds.
    value = (scalar.cast("string") if getattr(scalar.type, "unit", None) == "ns" else scalar).as_py()
    if isinstance(value, float):
        return None if math.isnan(value) else value  # A data frame's way of leaving a cell empty.
    if isinstance(value, Decimal):
        return Cell(f"{value:f}")
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):
            return value.decode()
        return {"base64": base64.b64encode(value).decode()}
    return value if isinstance(value, str | int | None) else getattr(value, "isoformat", value.__str__)()
