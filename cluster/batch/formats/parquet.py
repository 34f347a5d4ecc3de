"""Parquet, with its values brought to those of JSON."""

import base64
import json
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from shardstep.cluster.api.errors import describe
from shardstep.cluster.batch.formats.records import MAX_ROW_CHARACTERS, TOO_LONG, Record, Source, normalise

_BATCH_ROWS = 256
_NESTED_FIELDS = ("logit_bias", "json_schema", "processor_args", "body")


def read_parquet(source: Source) -> Iterator[Record]:
    import pyarrow.parquet

    number = 0
    for batch in pyarrow.parquet.ParquetFile(source.file, buffer_size=1 << 20).iter_batches(_BATCH_ROWS):
        for index, field in enumerate(batch.schema):
            if getattr(field.type, "unit", None) == "ns":  # Python's own times end at microseconds.
                batch = batch.set_column(index, field.name, batch.column(index).cast("string"))
        ours = [name for name in batch.schema.names if normalise(name) in (*source.prompt_names, *_NESTED_FIELDS)]
        for index in range(len(batch)):
            number += 1
            try:
                columns = _plain(batch.slice(index, 1).to_pylist(maps_as_pydicts="strict")[0])
                columns |= {name: _without_padding(columns[name]) for name in ours}
            except (ValueError, KeyError, OverflowError) as error:
                yield Record(number, error=f"The row has a value that cannot be read: {describe(error)}.")
                continue
            if batch.nbytes > MAX_ROW_CHARACTERS and len(json.dumps(columns, ensure_ascii=False)) > MAX_ROW_CHARACTERS:
                yield Record(number, error=TOO_LONG)
            elif any(value is not None for value in columns.values()):
                yield Record(number, columns)


def _without_padding(value: Any) -> Any:
    """A struct has the members of all rows, and nulls for those that this one lacks."""
    if isinstance(value, dict):
        return {key: _without_padding(item) for key, item in value.items() if item is not None}
    return list(map(_without_padding, value)) if isinstance(value, list) else value


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return None if math.isnan(value) else value  # A data frame's way of leaving a cell empty.
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):
            return value.decode()
        return {"base64": base64.b64encode(value).decode()}
    return value if value is None or isinstance(value, str | int) else getattr(value, "isoformat", value.__str__)()
