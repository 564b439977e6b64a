"""The only door to ecCodes.

A process that is forked while a thread is inside ecCodes inherits its locks closed, and hangs at
its first decoding. So a fork waits until no thread is inside, and keeps others out meanwhile.
"""

import logging  # noqa: F401  Its fork hook must run after ours: importing ecCodes takes its lock.
import os
import threading
import time
from collections.abc import Buffer, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

from vstore.errors import require_extra
from vstore.schema.values import Array

_POLL_SECONDS, _LONGEST_DECODE_SECONDS = 0.001, 60.0


class _Gate:
    """It has no lock, which Ctrl-C could leave held. Each side says it is here, and then looks."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._inside: set[int] = set()
        self._forking: set[int] = set()

    @contextmanager
    def entered(self) -> Iterator[None]:
        thread = threading.get_ident()
        try:
            self._inside.add(thread)
            while self._forking - {thread}:
                self._inside.discard(thread)
                time.sleep(_POLL_SECONDS)
                self._inside.add(thread)
            yield
        finally:
            self._inside.discard(thread)

    def close(self) -> None:
        thread, deadline = threading.get_ident(), time.monotonic() + _LONGEST_DECODE_SECONDS
        self._forking.add(thread)
        # An interrupted thread may not have signed out.
        while self._inside - {thread} and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    def open(self) -> None:
        self._forking.discard(threading.get_ident())


_gate = _Gate()
_one_at_a_time = threading.Lock()
os.register_at_fork(before=_gate.close, after_in_parent=_gate.open, after_in_child=_gate.reset)


@cache
def _load() -> tuple[Any, AbstractContextManager[Any]]:
    """The module, and what to hold while calling it: some builds are not safe for threads."""
    eccodes = require_extra("eccodes", "grib")
    features = eccodes.codes_get_features(eccodes.CODES_FEATURES_ENABLED).split()
    return eccodes, nullcontext() if "ECCODES_THREADS" in features else _one_at_a_time


class Message:
    """The keys of one field. A key that is absent or marked as missing gives None or ''."""

    def __init__(self, eccodes: Any, handle: int) -> None:
        self._eccodes, self._handle = eccodes, handle

    def has(self, key: str) -> bool:
        return bool(self._eccodes.codes_is_defined(self._handle, key))

    def integer(self, key: str) -> int | None:
        value = self._eccodes.codes_get_long(self._handle, key) if self.has(key) else None
        return None if value == self._eccodes.CODES_MISSING_LONG else value

    def number(self, key: str) -> float | None:
        value = self._eccodes.codes_get_double(self._handle, key) if self.has(key) else None
        missing = self._eccodes.CODES_MISSING_DOUBLE, self._eccodes.CODES_MISSING_LONG
        return None if value in missing else value

    def text(self, key: str) -> str:
        try:
            value = self._eccodes.codes_get_string(self._handle, key)
        except self._eccodes.KeyValueNotFoundError:  # Also for a code that its tables lack.
            return ""
        return "" if value in ("unknown", "~") else str(value)

    def size(self, key: str) -> int:
        return int(self._eccodes.codes_get_size(self._handle, key))

    def array(self, key: str, kind: type = float) -> Array:
        try:
            values: Array = self._eccodes.codes_get_array(self._handle, key, kind)
        except self._eccodes.CodesInternalError as error:
            raise ValueError(f"ecCodes cannot give its {key}: {error}") from None
        return values

    def set(self, key: str, value: float) -> None:
        self._eccodes.codes_set(self._handle, key, value)

    def rectangle(self) -> tuple[int, int] | None:
        """The numbers of rows and columns, for a grid whose rows are equally long."""
        rows = self.integer("Nj") or self.integer("Ny")
        columns = self.integer("Ni") or self.integer("Nx")
        return (rows, columns) if rows and columns and not self.has("pl") else None


@contextmanager
def opened(message: Buffer) -> Iterator[Message]:
    """A message of one field. ecCodes' errors become ValueError. Do not nest these."""
    with _gate.entered():
        eccodes, turn = _load()
        try:
            with turn:
                handle = eccodes.codes_new_from_message(memoryview(message))
                try:
                    yield Message(eccodes, handle)
                finally:
                    eccodes.codes_release(handle)
        except eccodes.CodesInternalError as error:
            raise ValueError(f"ecCodes reports: {error}") from None
