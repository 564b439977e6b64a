"""The bytes that a format is read from, wherever they lie."""

import io
import os
import threading
from bisect import bisect_right
from collections.abc import Buffer, Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import itemgetter
from types import SimpleNamespace
from typing import Any, BinaryIO, cast

type Span = tuple[int, int]
"""An offset and a length."""
type Fetch = Callable[[int, int], Buffer]
"""From an offset and a length, which lie within the view, to those bytes."""
type FetchEach = Callable[[Sequence[Span]], Sequence[Buffer]]

_BLOCK = 1 << 14
_KEPT_BLOCKS = 1 << 10
_LARGEST_KEPT_READ = 1 << 20
_MOST_BYTES_AHEAD = 1 << 26
_MARGIN = 1 << 6
"""A step's time and its bounds often lie side by side, and then share a request."""

_start = itemgetter(0)


class View:
    """A file, a member of a tar, an object in a bucket or unzipped bytes. Offsets start at 0."""

    def __init__(
        self, size: int, fetch: Fetch, fetch_ahead: Callable[[Sequence[Span]], None] | None = None
    ) -> None:
        self.size, self.is_remote = size, fetch_ahead is not None
        self._fetch, self._fetch_ahead = fetch, fetch_ahead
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
    def of_remote(cls, size: int, fetch_each: FetchEach) -> "View":
        """Each call of `fetch_each` is a round of requests, so small reads share kept blocks."""
        reads = _RemoteReads(size, fetch_each)
        return cls(size, reads.read, reads.fetch_ahead)

    def part(self, start: int, size: int) -> "View":
        def fetch_ahead(spans: Sequence[Span]) -> None:
            self.expect([(start + offset, length) for offset, length in spans])

        return View(
            max(0, min(size, self.size - start)),
            lambda offset, length: self.buffer(start + offset, length),
            fetch_ahead if self.is_remote else None,
        )

    def expect(self, spans: Sequence[Span]) -> None:
        """Name the next reads. From a bucket they come together, and without blocks around them."""
        if self._fetch_ahead and sum(length for _, length in spans) <= _MOST_BYTES_AHEAD:
            self._fetch_ahead([(at, length) for at, length in spans if at + length <= self.size])

    def read(self, offset: int, length: int) -> bytes:
        """At most `length` bytes: fewer only where the view ends."""
        return bytes(self.buffer(offset, length))

    def buffer(self, offset: int, length: int) -> Buffer:
        """As `read`, without a copy of bytes that are in memory."""
        if offset < 0:
            raise ValueError(f"cannot read at byte {offset}")
        length = min(length, self.size - offset)
        if length <= 0:
            return b""
        if self._failure:
            raise self._failure
        try:
            return self._fetch(offset, length)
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


class _RemoteReads:
    """Serves a read from the spans that were fetched ahead, or else from obspec-utils' blocks."""

    def __init__(self, size: int, fetch_each: FetchEach) -> None:
        from obspec_utils.readers import BlockStoreReader

        self._size, self._fetch_each = size, fetch_each
        self._store = _BlockStore(size, fetch_each)
        self._blocks = BlockStoreReader(cast(Any, self._store), "", _BLOCK, _KEPT_BLOCKS)
        self._lock = threading.Lock()
        self._ahead: list[tuple[int, memoryview]] = []

    def fetch_ahead(self, spans: Sequence[Span]) -> None:
        if sum(len(data) for _, data in self._ahead) > _MOST_BYTES_AHEAD:
            self._ahead.clear()
        lacking = (s for s in spans if self._held(*s) is None and not self._store.has_served(*s))
        if wanted := [self._with_margins(*span) for span in lacking]:
            for (start, _), data in zip(wanted, self._fetch_each(wanted), strict=True):
                self._ahead.append((start, memoryview(data)))
            self._ahead.sort(key=_start)

    def _with_margins(self, offset: int, length: int) -> Span:
        start = max(offset - _MARGIN, 0)
        return start, min(offset + length + _MARGIN, self._size) - start

    def _held(self, offset: int, length: int) -> Buffer | None:
        if after := bisect_right(self._ahead, offset, key=_start):
            start, data = self._ahead[after - 1]
            if offset + length <= start + len(data):
                return data[offset - start : offset - start + length]
        return None

    def read(self, offset: int, length: int) -> Buffer:
        if (held := self._held(offset, length)) is not None:
            return held
        if length > _LARGEST_KEPT_READ:
            return self._fetch_each([(offset, length)])[0]
        with self._lock:
            self._blocks.seek(offset)
            return self._blocks.read(length)


class _BlockStore:
    """What the block reader asks of a store. It does not tell which blocks it holds."""

    def __init__(self, size: int, fetch_each: FetchEach) -> None:
        self._size, self._fetch_each, self._served = size, fetch_each, set[int]()

    def head(self, path: str) -> dict[str, int]:
        return {"size": self._size}

    def get_ranges(
        self, path: str, *, starts: Sequence[int], lengths: Sequence[int]
    ) -> Sequence[Buffer]:
        self._served.update(starts)
        return self._fetch_each(list(zip(starts, lengths, strict=True)))

    def has_served(self, offset: int, length: int) -> bool:
        return self._served.issuperset(range(offset - offset % _BLOCK, offset + length, _BLOCK))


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
        if whence != os.SEEK_SET:
            offset += self._position if whence == os.SEEK_CUR else self._view.size
        self._position = offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        data = self._view.read(self._position, self._view.size if size < 0 else size)
        self._position += len(data)
        return data

    def readinto(self, buffer: Buffer) -> int:
        target = memoryview(buffer).cast("B")
        data = memoryview(self._view.buffer(self._position, len(target)))
        target[: len(data)] = data
        self._position += len(data)
        return len(data)


class ViewStore:
    """A view as the only object of a store, with those of obspec's reads that parsers use."""

    def __init__(self, view: View) -> None:
        self.view = view

    def head(self, path: str) -> dict[str, Any]:
        return {"path": path, "size": self.view.size}

    def get(self, path: str) -> SimpleNamespace:
        return SimpleNamespace(buffer=lambda: self.view.read(0, self.view.size))

    def get_range(
        self, path: str, *, start: int, end: int | None = None, length: int | None = None
    ) -> bytes:
        return self.view.read(int(start), int(length or 0) if end is None else int(end - start))

    async def get_range_async(self, path: str, **span: int) -> bytes:
        return self.get_range(path, **span)

    def get_ranges(
        self, path: str, *, starts: Sequence[int], lengths: Sequence[int]
    ) -> list[bytes]:
        return [self.view.read(*span) for span in zip(starts, lengths, strict=True)]
