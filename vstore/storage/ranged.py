"""A source file as a file object, which fetches from a bucket only what is read."""

import io
import os
from collections.abc import Buffer, Iterator
from contextlib import contextmanager

from vstore.errors import VstoreError
from vstore.schema.values import Fingerprint
from vstore.storage import files
from vstore.storage.location import Location

BLOCK_BYTES = 1 << 14
_CACHED_BYTES = 1 << 25


class RangedFile(io.RawIOBase):
    """Small reads fetch whole blocks, which are kept; a large one fetches just its bytes."""

    def __init__(self, root: Location, fingerprint: Fingerprint, block_bytes: int) -> None:
        self._root, self._fingerprint, self._block_bytes = root, fingerprint, block_bytes
        self._blocks: dict[int, memoryview] = {}
        self._position = 0
        self.failure: VstoreError | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        bases = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._fingerprint.size}
        if bases[whence] + offset < 0:
            raise OSError("a position before the start of the file")
        self._position = bases[whence] + offset
        return self._position

    def readall(self) -> bytes:
        return self.read(max(0, self._fingerprint.size - self._position)) or b""

    def readinto(self, buffer: Buffer) -> int:
        target = memoryview(buffer).cast("B")
        count = min(len(target), self._fingerprint.size - self._position)
        if count <= 0:
            return 0
        read = self._fetch if count > 4 * self._block_bytes else self._from_blocks
        target[:count] = read(self._position, count)
        self._position += count
        return count

    def _from_blocks(self, offset: int, count: int) -> bytes:
        size = self._block_bytes
        if len(self._blocks) * size > _CACHED_BYTES:
            self._blocks.clear()
        numbers = range(offset // size, (offset + count - 1) // size + 1)
        if lacking := [number for number in numbers if number not in self._blocks]:
            start, end = lacking[0] * size, min((lacking[-1] + 1) * size, self._fingerprint.size)
            data = self._fetch(start, end - start)
            for at in range(0, len(data), size):
                self._blocks[(start + at) // size] = data[at : at + size]
        joined = b"".join(self._blocks[number] for number in numbers)
        return joined[offset % size : offset % size + count]

    def _fetch(self, offset: int, count: int) -> memoryview:
        if self.failure:
            raise self.failure
        try:
            return files.read_ranges(self._root, self._fingerprint, [(offset, count)])[0]
        except VstoreError as error:
            self.failure = error
            raise


@contextmanager
def open_ranged(
    root: Location, fingerprint: Fingerprint, *, block_bytes: int = BLOCK_BYTES
) -> Iterator[RangedFile]:
    """Every byte comes from the file that `fingerprint` identifies.

    A failed read is raised again on leaving, whatever a library has made of it: h5py may report an
    outage as a damaged file, or pass over it.
    """
    file = RangedFile(root, fingerprint, block_bytes)
    try:
        yield file
    except Exception:
        if file.failure is None:
            raise
    if file.failure:
        raise file.failure from None
