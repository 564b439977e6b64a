"""The folder of a disk cache, which several processes keep within one bound.

Entries are files in a few subfolders. A ledger has the bytes in each subfolder, and is locked while
a process makes room for a file. It may be wrong after a kill or a deletion, so each eviction counts
the subfolders that it visits anew. Reading takes no lock and never looks at the ledger.
"""

import fcntl
import itertools
import os
import random
import shutil
import struct
import time
from collections.abc import Buffer, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, NamedTuple

import xxhash

from vstore.errors import log

_SUBFOLDERS = 64
_LEDGER = struct.Struct(f"<{_SUBFOLDERS}q")
_BLOCK = 4096
"""File systems give out space in blocks, which matters for small entries."""
_FILES_COMPARED = 4096
_LOCK_SECONDS, _PAUSE_SECONDS = 5.0, 30.0
_ADMITTED_WHEN_OUTGROWN = 16


class DiskSettings(NamedTuple):
    path: str
    limit: int | None
    """In bytes; by default half of the space that the cache could have."""
    opened: float
    """When the job opened its reader, which its workers inherit."""


def _room_for(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK


class CacheFolder:
    """Keys are hashes of 128 bits. No failure of the disk is raised: the entry is left out."""

    def __init__(self, settings: DiskSettings) -> None:
        self._settings = settings
        # Nothing outside this folder is ever evicted, and other users cannot read or plant entries.
        # A link may lead to a node's scratch folder that is yet to be made.
        self._root = os.path.join(os.path.realpath(settings.path), f"vstore-{os.getuid()}")
        self._paused_until = 0.0
        self._is_outgrown = self._has_warned = False
        self._offers = itertools.count()

    def path(self, key: int) -> str:
        return f"{self._root}/{key % _SUBFOLDERS}/{key:032x}"

    def wants_more(self) -> bool:
        """Whether to offer it an entry.

        Once a job pushes out its own entries, one is as useful as another. Few are then replaced,
        which spares the processor and the disk.
        """
        if time.monotonic() < self._paused_until:
            return False
        return not self._is_outgrown or next(self._offers) % _ADMITTED_WHEN_OUTGROWN == 0

    def write(self, key: int, *parts: Buffer) -> None:
        """Make or replace an entry. Others can see it unfinished, so readers must check it."""
        try:
            file = self._create(key, sum(memoryview(part).nbytes for part in parts))
            if file is not None:
                with file:
                    file.writelines(parts)
        except (FileNotFoundError, FileExistsError):
            pass  # The folder has just been deleted, and another process may be making it again.
        except OSError as error:
            with suppress(OSError):
                os.unlink(self.path(key))
            self._paused_until = time.monotonic() + _PAUSE_SECONDS
            if not self._has_warned:
                self._has_warned = True
                log.warning(
                    "Cannot write to the disk cache in %s: %s. Reading goes on, and what the cache "
                    "lacks comes from the source files.",
                    self._settings.path,
                    error.strerror or error,
                )

    def _create(self, key: int, size: int) -> BinaryIO | None:
        """An empty file of that size, which the ledger has counted; None if it cannot fit."""
        path, room = self.path(key), _room_for(size)
        folder, number = os.path.dirname(path), key % _SUBFOLDERS
        with self._ledger() as sizes:
            with suppress(FileNotFoundError):
                replaced = _room_for(os.stat(path).st_size)
                os.unlink(path)
                sizes[number] = max(sizes[number] - replaced, 0)
            limit = self._limit(sum(sizes))
            if room > limit:
                return None
            if sum(sizes) + room > limit:
                self._evict(sizes, limit - room, spare=limit // 16)
            elif 2 * sum(sizes) < limit:
                self._is_outgrown = False
            with suppress(FileExistsError):
                os.mkdir(folder)
            file = open(path, "xb")  # noqa: SIM115
            try:
                file.truncate(size)
            except BaseException:
                file.close()
                raise
            sizes[number] += room
            return file

    def _limit(self, used: int) -> int:
        """The job's own files need room too, so it never takes the last of the disk."""
        possible = used + shutil.disk_usage(self._root).free
        limit = possible // 2 if self._settings.limit is None else self._settings.limit
        return min(limit, possible * 9 // 10) - _BLOCK

    @contextmanager
    def _ledger(self) -> Iterator[list[int]]:
        """The bytes in each subfolder, which the caller may change."""
        os.makedirs(self._root, 0o700, exist_ok=True)
        if os.stat(self._root).st_uid != os.getuid():
            raise PermissionError(f"{self._root} belongs to another user")
        with open(f"{self._root}/ledger", "r+b", buffering=0, opener=_creating) as file:
            try:
                _lock(file)
                data = file.read(_LEDGER.size + 8)
                if xxhash.xxh3_64_digest(data[:-8]) == data[-8:] and len(data) == _LEDGER.size + 8:
                    sizes = list(_LEDGER.unpack(data[:-8]))
                else:
                    sizes = [sum(f[1] for f in self._files(n)) for n in range(_SUBFOLDERS)]
                    file.truncate(0)
                yield sizes
                data = _LEDGER.pack(*sizes)
                os.pwrite(file.fileno(), data + xxhash.xxh3_64_digest(data), 0)
            finally:
                # Closing would not do, if a fork has inherited the descriptor.
                fcntl.flock(file, fcntl.LOCK_UN)

    def _files(self, number: int) -> Iterator[tuple[float, int, int, str]]:
        """The time, room, subfolder and path of each entry in a subfolder."""
        with suppress(FileNotFoundError), os.scandir(f"{self._root}/{number}") as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    status = entry.stat(follow_symlinks=False)
                    yield status.st_mtime, _room_for(status.st_size), number, entry.path

    def _evict(self, sizes: list[int], limit: int, spare: int) -> None:
        """Remove the oldest files until `limit` is met. A large cache is searched only in part."""
        numbers = random.Random().sample(range(_SUBFOLDERS), _SUBFOLDERS)
        while numbers and sum(sizes) > limit:
            files: list[tuple[float, int, int, str]] = []
            while numbers and len(files) < _FILES_COMPARED:
                own = list(self._files(numbers[-1]))
                sizes[numbers.pop()] = sum(room for _, room, _, _ in own)
                files += own
            total = sum(sizes)
            for count, (written, room, number, path) in enumerate(sorted(files)):
                # Some room is made in advance, so that few writes have to search.
                if total <= limit - (spare if count < len(files) // 8 else 0):
                    break
                with suppress(FileNotFoundError):
                    os.unlink(path)
                sizes[number] -= room
                total -= room
                self._is_outgrown = written >= self._settings.opened


def _creating(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o600)


def _lock(file: BinaryIO) -> None:
    """A process that is stopped while it has the lock must not stop the others."""
    deadline = time.monotonic() + _LOCK_SECONDS
    while True:
        try:
            return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise TimeoutError("another process has kept it locked") from None
            time.sleep(0.001)
