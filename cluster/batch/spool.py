"""A job's rows, the index of their ids and their results, in a temporary database, so that memory stays flat.

SQLite unlinks the file as it opens it, so even SIGKILL leaves nothing. What must outlast the process is in `state.py`.
A row's place is its number in the whole input, from 0.
"""

import json
import pickle
import sqlite3
from collections.abc import Iterator
from hashlib import blake2b

from shardstep.cluster.api.errors import brief
from shardstep.cluster.batch.rows import Row

_TABLES = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE rows (place INTEGER PRIMARY KEY, row BLOB);
    CREATE TABLE ids (digest BLOB PRIMARY KEY, source TEXT, line INTEGER) WITHOUT ROWID;
    CREATE TABLE results (place INTEGER PRIMARY KEY, text BLOB);
"""


class Spool:
    def __init__(self) -> None:
        self.num_rows = 0
        self._database = sqlite3.connect("", isolation_level=None)
        self._database.executescript(_TABLES)
        self._run = self._database.execute

    def close(self) -> None:
        self._database.close()

    def add_row(self, row: Row) -> None:
        if row.id is not None:
            digest = blake2b(json.dumps(row.id, sort_keys=True).encode(), digest_size=16).digest()
            own = (digest, ascii(row.source), row.line)
            if not self._run("INSERT OR IGNORE INTO ids VALUES (?, ?, ?)", own).rowcount:
                source, line = self._run("SELECT source, line FROM ids WHERE digest = ?", (digest,)).fetchone()
                where = "" if source == own[1] else f" of {source}"
                row.error = f"The id {brief(row.id)} of line {row.line} is also that of line {line}{where}."
        self._run("INSERT INTO rows VALUES (?, ?)", (self.num_rows, pickle.dumps(row)))
        self.num_rows += 1

    def rows(self, first: int = 0) -> Iterator[tuple[int, Row]]:
        """The rows from place `first` on that have no result yet."""
        query = "SELECT place, row FROM rows WHERE place >= ? AND place NOT IN (SELECT place FROM results) ORDER BY 1"
        for place, row in self._run(query, (first,)):
            yield place, pickle.loads(row)

    def row(self, place: int) -> Row | None:
        found = self._run("SELECT row FROM rows WHERE place = ?", (place,)).fetchone()
        return pickle.loads(found[0]) if found else None

    def add_result(self, place: int, text: bytes) -> bool:
        """False if the row has one already."""
        return bool(self._run("INSERT OR IGNORE INTO results VALUES (?, ?)", (place, text)).rowcount)

    def result(self, place: int) -> bytes | None:
        found = self._run("SELECT text FROM results WHERE place = ?", (place,)).fetchone()
        return found[0] if found else None

    def results(self) -> Iterator[bytes]:
        return (text for (text,) in self._run("SELECT text FROM results ORDER BY place"))
