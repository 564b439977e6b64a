"""The bytes that a format is read from, wherever they lie."""

import io
import os
from collections.abc import Buffer, Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, BinaryIO, cast

type Fetch = Callable[[int, int], Buffer]
"""From an offset and a length, which lie within the view, to those bytes."""

_BLOCK = 1 << 14
_KEPT_BLOCKS = 1 << 10
_LARGEST_KEPT_READ = 1 << 20


class View:
    """A file, a member of a tar, an object in a bucket or unzipped bytes. Offsets start at 0."""

    def __init__(self, size: int, fetch: Fetch, *, is_remote: bool = False) -> None:
        self.size, self.is_remote = size, is_remote
        self._fetch = fetch
        self._failure: BaseException | None = None

    @classmethod
    def of_bytes(cls, data: Buffer) -> "View":
        whole = memoryview(data).cast("B")
        return cls(len(whole), lambda offset, length: whole[offset : offset + length])

    @classmethod
    def of_descriptor(cls, descriptor: int) -> "View":
        """An open local file, which the caller closes."""
        size = os.fstat(descriptor).st_size
        return cls(size, lambda offset, length: os.pread(descriptor, length, offset))

    @classmethod
    def of_remote(cls, size: int, fetch: Fetch) -> "View":
        """Each call of `fetch` is a request, so small reads share blocks, which are kept."""
        return cls(size, _Blocks(size, fetch).read, is_remote=True)

    def part(self, start: int, size: int) -> "View":
        size = max(0, min(size, self.size - start))
        return View(size, lambda at, count: self.read(start + at, count), is_remote=self.is_remote)

    def read(self, offset: int, length: int) -> bytes:
        """At most `length` bytes: fewer only where the view ends."""
        if offset < 0:
            raise ValueError(f"cannot read at byte {offset}")
        length = min(length, self.size - offset)
        if length <= 0:
            return b""
        if self._failure:
            raise self._failure
        try:
            return bytes(self._fetch(offset, length))
        except BaseException as error:
            self._failure = error
            raise

    def file(self) -> BinaryIO:
        """A seekable file object with a position of its own, as h5py and tarfile take."""
        return cast(BinaryIO, _File(self))

    @contextmanager
    def failures_first(self) -> Iterator[None]:
        """Raise the storage's own error, which a library may swallow or blame on the file."""
        try:
            yield
        finally:
            if self._failure:
                raise self._failure from None


class _Blocks:
    def __init__(self, size: int, fetch: Fetch) -> None:
        self._size, self._fetch = size, fetch
        self._kept: dict[int, bytes] = {}

    def read(self, offset: int, length: int) -> Buffer:
        if length > _LARGEST_KEPT_READ:
            return self._fetch(offset, length)
        if len(self._kept) > _KEPT_BLOCKS:
            self._kept.clear()
        starts = range(offset - offset % _BLOCK, offset + length, _BLOCK)
        if lacking := [start for start in starts if start not in self._kept]:
            first, end = lacking[0], min(lacking[-1] + _BLOCK, self._size)
            data = bytes(self._fetch(first, end - first))
            for start in lacking:
                self._kept[start] = data[start - first : start - first + _BLOCK]
        within = offset - starts[0]
        return b"".join(self._kept[start] for start in starts)[within : within + length]


class _File(io.RawIOBase):
    def __init__(self, view: View) -> None:
        self._view, self._position = view, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        base = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._view.size}[whence]
        self._position = base + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        data = self._view.read(self._position, self._view.size if size < 0 else size)
        self._position += len(data)
        return data

    def readinto(self, buffer: Buffer) -> int:
        target = memoryview(buffer).cast("B")
        data = self.read(len(target))
        target[: len(data)] = data
        return len(data)


class ViewStore:
    """A view as the only object of a store, with those of obspec's reads that parsers use."""

    def __init__(self, view: View) -> None:
        self._view = view

    def head(self, path: str) -> dict[str, Any]:
        return {"path": path, "size": self._view.size}

    def get(self, path: str) -> SimpleNamespace:
        return SimpleNamespace(buffer=lambda: self._view.read(0, self._view.size))

    def get_range(
        self, path: str, *, start: int, end: int | None = None, length: int | None = None
    ) -> bytes:
        return self._view.read(int(start), int(length or 0) if end is None else int(end - start))

    async def get_range_async(self, path: str, **span: int) -> bytes:
        return self.get_range(path, **span)

    def get_ranges(
        self, path: str, *, starts: Sequence[int], lengths: Sequence[int]
    ) -> list[bytes]:
        return [self._view.read(*span) for span in zip(starts, lengths, strict=True)]
