"""A local file that the system has in memory, used in place: twice as fast as copying it out.

Only helpers may map a file, because one that shrinks meanwhile kills the process.
"""

import mmap
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from vstore.builder.sources.view import View
from vstore.schema.values import Fingerprint
from vstore.storage.location import Location

_LARGEST = 1 << 28
_SETTLED_NS = 2 * 10**9
"""A younger file could be written again without a change of its times."""


@contextmanager
def mapped_view(root: Location, fingerprint: Fingerprint) -> Iterator[View | None]:
    """None where plain reads are better: from a disk or a network, they come in larger parts."""
    mapping = None
    is_settled = time.time_ns() - fingerprint.ctime_ns > _SETTLED_NS
    if root.is_local and is_settled and 0 < fingerprint.size <= _LARGEST:
        mapping = _map_if_cached(root.child(fingerprint.path), fingerprint.size)
    if mapping is None:
        yield None
        return
    whole = memoryview(mapping)
    try:
        yield View(len(whole), lambda offset, length: whole[offset : offset + length])
    finally:
        whole.release()
        with suppress(BufferError):  # A traceback holds a part, and the mapping goes with it.
            mapping.close()


def _map_if_cached(path: str, size: int) -> mmap.mmap | None:
    if not hasattr(os, "RWF_NOWAIT"):
        return None
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            # Such a read fails unless the page is in memory.
            for offset in (size // 2, size - 1):
                os.preadv(descriptor, [bytearray(1)], offset, os.RWF_NOWAIT)
            return mmap.mmap(descriptor, size, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ)
        finally:
            os.close(descriptor)
    except (OSError, ValueError):
        return None
