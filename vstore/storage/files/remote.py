"""What buckets and web servers have in common: each read is a request, and many go at once."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Buffer, Callable, Iterator, Sequence
from contextlib import suppress
from itertools import batched
from typing import Any

from vstore.errors import AccessError, MissingFileError, SourceError
from vstore.schema.values import Fingerprint
from vstore.storage.files.source import MERGED_BYTES, ByteSource, Range, Wanted, merge_ranges
from vstore.storage.remote.limits import concurrently
from vstore.storage.remote.retries import wait_for_server

type _Span = tuple[str, int, int]
"""Path, start and end."""

_DOWNLOADS = 4


class RemoteSource(ByteSource):
    is_remote = True

    @abstractmethod
    async def _head(self, path: str) -> Fingerprint: ...

    @abstractmethod
    async def _get(self, path: str, start: int, end: int) -> tuple[Fingerprint, Buffer]:
        """The file that answered, and those of its bytes."""

    def _call[T](self, method: Callable[..., T], *args: Any) -> T:
        """Run a method that makes requests, in a process that can make them."""
        return method(*args)

    def _get_spans(self, spans: Sequence[_Span]) -> list[tuple[Fingerprint, Buffer]]:
        return wait_for_server(concurrently(lambda span: self._get(*span), spans))

    def _stat_each(self, paths: Sequence[str]) -> list[Fingerprint | None]:
        async def head(path: str) -> Fingerprint | None:
            with suppress(MissingFileError):
                return await self._head(path)
            return None

        return wait_for_server(concurrently(head, paths))

    def read_ranges(self, wanted: Wanted) -> list[memoryview]:
        parts: list[memoryview] = []
        by_file: dict[Fingerprint, dict[int, Range]] = defaultdict(dict)
        for file, ranges in wanted:
            by_file[file] |= {at: span for at, span in enumerate(ranges, len(parts)) if span[1]}
            parts += [memoryview(b"")] * len(ranges)
        requests = []
        for file, spans in by_file.items():
            places = list(spans)
            for start, end, members in merge_ranges(list(spans.values())):
                requests.append((file, start, end, [places[member] for member in members]))
        asked = [(file.path, start, end) for file, start, end, _ in requests]
        answers = self._call(self._get_spans, asked) if asked else []
        for (file, start, end, places), (now, answer) in zip(requests, answers, strict=True):
            self.require_unchanged(file, now)
            data, spans = memoryview(answer), by_file[file]
            if len(data) != end - start:
                raise self._ends_early(file)
            for place in places:
                offset, length = spans[place]
                parts[place] = data[offset - start : offset - start + length]
        return parts

    def stat_each(self, paths: Sequence[str]) -> list[Fingerprint | None]:
        return self._call(self._stat_each, paths)

    def stat(self, path: str) -> Fingerprint:
        (file,) = self.stat_each([path])
        if file is None:
            raise MissingFileError.of(self.root.show(path))
        return file

    def is_file(self, path: str) -> bool:
        try:
            return bool(self.stat(path))
        except (SourceError, AccessError):
            # A server may answer so for a folder. The listing decides.
            return False

    def blocks(self, file: Fingerprint) -> Iterator[memoryview]:
        # In parts, so that a broken connection costs one part and not the file.
        starts = range(0, file.size, MERGED_BYTES)
        spans = [(file.path, at, min(at + MERGED_BYTES, file.size)) for at in starts]
        for batch in batched(spans, _DOWNLOADS):
            for now, data in self._call(self._get_spans, batch):
                self.require_untouched(file, now)
                yield memoryview(data)
