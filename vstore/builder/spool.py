"""Sorted collections in a temporary file, for what grows with the number of source files."""

import pickle
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import count
from typing import Any

from imagecodecs import zstd_decode, zstd_encode

from vstore.errors import VstoreError

_WORTH_COMPRESSING = 512


@contextmanager
def open_spool() -> Iterator["Spool"]:
    """The file has no name, so it goes with the process however that ends."""
    try:
        with closing(sqlite3.connect("")) as database:
            database.execute("PRAGMA journal_mode = OFF")
            yield Spool(database)
    except sqlite3.OperationalError as error:
        raise VstoreError(
            f"The build cannot use its temporary file: {error}. Point TMPDIR at a disk with room "
            "for about 2 kB for each new source file, and run it again."
        ) from None


class Spool:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database, self._numbers = database, count()

    def shelf(self) -> "Shelf[Any]":
        return Shelf(self._database, f"shelf{next(self._numbers)}")


def _key(name: str) -> bytes:
    """Sorts as the text does. A file's name need not be valid Unicode."""
    return name.encode(errors="surrogatepass")


def _unpacked(data: bytes, is_compressed: bool) -> Any:
    return pickle.loads(zstd_decode(data) if is_compressed else data)


class Shelf[V]:
    """Values by name, which come back in the order of their rank, and then of their name."""

    def __init__(self, database: sqlite3.Connection, table: str) -> None:
        self._run, self._table, self._is_empty = database.execute, table, True
        self._run(f"CREATE TABLE {table} (name UNIQUE, rank, data, is_compressed)")
        self._run(f"CREATE INDEX {table}_order ON {table} (rank, name)")

    def put(self, name: str, value: V, rank: int = 0) -> None:
        data = pickle.dumps(value)
        is_long = len(data) > _WORTH_COMPRESSING
        line = _key(name), rank, zstd_encode(data, level=1) if is_long else data, is_long
        self._run(f"REPLACE INTO {self._table} VALUES (?, ?, ?, ?)", line)
        self._is_empty = False

    def get(self, name: str) -> V | None:
        query = f"SELECT data, is_compressed FROM {self._table} WHERE name = ?"
        line = None if self._is_empty else self._run(query, [_key(name)]).fetchone()
        value: V | None = line and _unpacked(*line)
        return value

    def __contains__(self, name: object) -> bool:
        query = f"SELECT 1 FROM {self._table} WHERE name = ?"
        return not self._is_empty and bool(self._run(query, [_key(str(name))]).fetchone())

    def __len__(self) -> int:
        return int(self._run(f"SELECT count(*) FROM {self._table}").fetchone()[0])

    def __iter__(self) -> Iterator[V]:
        query = f"SELECT data, is_compressed FROM {self._table} ORDER BY rank, name"
        return (_unpacked(*line) for line in self._run(query))
