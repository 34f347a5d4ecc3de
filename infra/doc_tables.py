"""Write the docs' tables of options and of sampling fields from their declarations: python infra/doc_tables.py"""

import re
from collections.abc import Mapping
from dataclasses import Field
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from shardstep.cluster.api.options import OPTIONS
from shardstep.engine.core.sampling import MAX_INT32, SAMPLING_FIELDS

DOCS = Path(__file__).parents[1] / "docs"
TABLES = {"options.md": ("Option", OPTIONS), "python.md": ("Field", SAMPLING_FIELDS)}
_BOUNDS = {"ge": "from", "gt": "above", "le": "to", "lt": "to below"}


def with_table(page: str, title: str, declared: Mapping[str, Field[Any]]) -> str:
    """The page, with the table whose first column has this title written anew."""
    rows = [f"| {title} | Default | Values | Meaning |", "|---|---|---|---|", *map(_row, declared.values())]
    page, count = re.subn(rf"^\| {title} \|.*\n(\|.*\n)*", lambda _: "\n".join(rows) + "\n", page, flags=re.MULTILINE)
    if count != 1:
        raise ValueError(f"The page must have one table that begins with the column {title}; it has {count}.")
    return page


def _row(field: Field[Any]) -> str:
    unset = field.metadata["unset"]
    return f"| `{field.name}` | {'' if unset is None else unset} | {_values(field)} | {field.metadata['description']} |"


def _values(field: Field[Any]) -> str:
    """The choices or the range. A bound that only keeps a number within its integer type is left out."""
    for kind in (field.type, *get_args(field.type)):
        if get_origin(kind) is Literal:
            return ", ".join(f"`{choice}`" for choice in get_args(kind))
    bounds = {word: field.metadata[name] for name, word in _BOUNDS.items() if name in field.metadata}
    return " ".join(f"{word} {bound:,.10g}" for word, bound in bounds.items() if abs(bound) < MAX_INT32)


if __name__ == "__main__":
    for name, table in TABLES.items():
        (DOCS / name).write_text(with_table((DOCS / name).read_text(), *table))
