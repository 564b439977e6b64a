"""Forked processes: keeping Icechunk and obstore out of them, where their runtimes deadlock."""

import mmap
import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import xxhash

from vstore.processes.helper import Helper, HelperDiedError
from vstore.processes.nursery import is_fresh_fork

_RUNTIMES = ("icechunk", "obstore")
_FORKED_WITHOUT_EXEC = 0x40
_READ_SECONDS = 300


def _was_forked() -> bool:
    try:
        flags = Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6]
    except OSError:
        multiprocessing = sys.modules.get("multiprocessing")
        return bool(multiprocessing and multiprocessing.parent_process())
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)


@cache
def _helper_of(pid: int) -> Helper | None:
    """Decided at a process's first use, so it also holds if vstore is imported after the fork."""
    inherited = any(name in sys.modules for name in _RUNTIMES)
    return Helper() if inherited and _was_forked() and not is_fresh_fork() else None


def run_safely[T](function: Callable[..., T], *args: Any) -> T:
    """Call a function that uses Icechunk or obstore: here if that is safe, else in a helper."""
    if _helper_of(os.getpid()) is None:
        return function(*args)
    # A helper of its own has today's folder and environment, and holds up no reader.
    helper = Helper()
    try:
        return helper.call(function, *args)
    finally:
        helper.retire()


def read_safely[T](function: Callable[..., T], *args: Any) -> T:
    """As `run_safely`, for short calls without effects: they get a deadline and a second try."""
    helper = _helper_of(os.getpid())
    if helper is None:
        return function(*args)
    try:
        return helper.call(function, *args, seconds=_READ_SECONDS)
    except HelperDiedError:
        return helper.call(function, *args, seconds=_READ_SECONDS)


class SharedSet:
    """Keys that this process and all its forks remember. A new one may push out an older one."""

    _SLOTS = 1 << 17

    def __init__(self) -> None:
        self._table = memoryview(mmap.mmap(-1, 8 * self._SLOTS)).cast("Q")

    @staticmethod
    def _mark(key: object) -> int:
        return xxhash.xxh3_64_intdigest(ascii(key).encode()) or 1

    def __contains__(self, key: object) -> bool:
        mark = self._mark(key)
        return self._table[mark % self._SLOTS] == mark

    def add(self, key: object) -> None:
        mark = self._mark(key)
        self._table[mark % self._SLOTS] = mark
