"""How much memory there is, and recycled buffers."""

import math
import os
import re
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from vstore.schema.values import Array

_WORTH_RECYCLING = 1 << 18


def machine_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _memory_limit() -> int:
    """The machine's memory, or the lower limit that Slurm or a container sets by a cgroup."""
    limits = [machine_memory()]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for group in (Path(path), *Path(path).parents):
                with suppress(OSError, ValueError):
                    limits.append(
                        int(Path(f"/sys/fs/cgroup/{controllers}{group}", name).read_text())
                    )
    return min(limits)


def spare_memory() -> int:
    """What caches may take: half of the job's memory, or less if others are using the machine."""
    spare = _memory_limit() // 2
    with suppress(OSError):
        if found := re.search(r"MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text()):
            spare = min(spare, int(found[1]) * 1024 * 3 // 4)
    return spare


class _Lease:
    """The base of every view of a recycled buffer, so it dies only after the last of them."""

    def __init__(self, buffer: Array) -> None:
        self._buffer = buffer
        self.__array_interface__ = buffer.__array_interface__


class Buffers:
    """Hands out arrays whose memory comes back once nothing refers to it.

    The page faults of fresh memory cost as much as decoding into it.
    """

    def __init__(self, spare_bytes: int = 1 << 28, spare_count: int = 16) -> None:
        self._spare_bytes = spare_bytes
        # No lock: the garbage collector may return a buffer in the middle of any other call.
        self._spare: deque[Array] = deque(maxlen=spare_count)

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size < _WORTH_RECYCLING or size > self._spare_bytes or dtype.hasobject:
            return np.empty(shape, dtype)
        buffer = self._take(size)
        lease = _Lease(buffer)
        weakref.finalize(lease, self._give_back, buffer).atexit = False
        return np.asarray(lease)[:size].view(dtype).reshape(shape)

    def close(self) -> None:
        """Free what is spare, and whatever comes back later."""
        self._spare_bytes = 0
        self._spare.clear()

    def _take(self, size: int) -> Array:
        with suppress(IndexError):
            for _ in range(len(self._spare)):
                buffer = self._spare.pop()
                if size <= len(buffer) <= size + size // 8:
                    return buffer
                self._spare.appendleft(buffer)
        return np.empty(size, "u1")

    def _give_back(self, buffer: Array) -> None:
        self._spare.append(buffer)
        with suppress(IndexError):
            while sum(map(len, self._spare.copy())) > self._spare_bytes:
                self._spare.popleft()
