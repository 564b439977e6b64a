"""Scan results on disk as they arrive, so that no file is scanned twice for one commit."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

import msgspec

from vstore.builder.scan.depot import Depot
from vstore.builder.scan.entries import Deposit, Entry
from vstore.builder.scan.sharing import RecordPool
from vstore.errors import log
from vstore.schema.records import FileRecord
from vstore.schema.values import signature
from vstore.storage.location import Location

_KEPT_SECONDS = 30 * 86400
_SUFFIX = ".scans"


class Journal:
    """Lines of JSON in the store's lock file. The first says which scan they belong to.

    A line is a record or, if a worker has left that in the depot, its entry.
    A refusal must leave the store as it was, so the lines are then set aside in the user's cache.
    """

    def __init__(self, file: BinaryIO, store: Location) -> None:
        self._file, self._store, self.depot = file, store, Depot(store)
        self._heading = b""

    def resume(self, scan: int) -> Iterator[FileRecord | Entry]:
        """Start on the scan with this signature, and yield the records that earlier runs left."""
        self._heading = heading = f"vstore scan {scan:x}\n".encode()
        self._file.seek(0)
        if self._file.read(len(heading)) != heading:
            self._file.truncate(0)
            if not self._take_back():
                return
        self._heading = b""
        pool, whole, sizes = RecordPool(), 0, cache(self.depot.sizes)
        with open(self._file.fileno(), "rb", closefd=False) as lines:
            lines.seek(0)
            # A kill may have torn the last line.
            for line in filter(lambda line: line.endswith(b"\n"), lines):
                whole += len(line)
                with suppress(msgspec.MsgspecError):
                    if not line.startswith(b"["):
                        yield pool.from_json(line)
                    elif _is_there(entry := msgspec.json.decode(line, type=Entry), sizes()):
                        yield entry
        self._file.truncate(whole)

    def add(self, entry: Entry) -> None:
        line = entry.text if isinstance(entry.text, bytes) else msgspec.json.encode(entry)
        self._file.write(self._heading + line + b"\n")
        self._heading = b""

    def set_aside(self) -> None:
        """Move the lines out of the store, for the build that follows a refusal."""
        if os.fstat(self._file.fileno()).st_size:
            try:
                path = self._cached()
                path.parent.mkdir(parents=True, exist_ok=True)
                _forget_old(path.parent)
                self._file.seek(0)
                with path.open("wb") as copy:
                    shutil.copyfileobj(self._file, copy)
            except (OSError, RuntimeError) as error:
                log.warning("The scans of this run cannot be kept for the next: %s", error)
        self._file.truncate(0)
        self.depot.tidy()

    def discard(self, *, has_committed: bool) -> None:
        """Until a commit, the depot of a bucket may be in use by a build on another machine."""
        self._file.truncate(0)
        if has_committed or self._store.is_local:
            self.depot.clear()
        with suppress(OSError, RuntimeError):
            self._cached().unlink()

    def _take_back(self) -> bool:
        try:
            kept = self._cached().open("rb")
        except (OSError, RuntimeError):
            return False
        with kept:
            if kept.readline() != self._heading:
                return False
            kept.seek(0)
            shutil.copyfileobj(kept, self._file)
        return True

    def _cached(self) -> Path:
        """Raises RuntimeError for a user without a home."""
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        store = self._store
        return folder / "vstore" / f"{signature(store.endpoint, store.url_prefix):x}{_SUFFIX}"


def _is_there(entry: Entry, sizes: dict[str, int]) -> bool:
    text = entry.text
    return isinstance(text, Deposit) and text.offset + text.length <= sizes.get(text.name, 0)


def _forget_old(folder: Path) -> None:
    """A refused build may never be run again."""
    for path in folder.glob(f"*{_SUFFIX}"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _KEPT_SECONDS:
                path.unlink()
