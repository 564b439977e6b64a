"""Files in a folder."""

import builtins
import os
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from stat import S_ISREG

from vstore.errors import MissingFileError, SourceError
from vstore.schema.values import Fingerprint
from vstore.storage.files.globs import EVERYTHING, Selector
from vstore.storage.files.source import ByteSource, Range, Wanted, merge_ranges
from vstore.storage.location import Location

_BLOCK = 1 << 18


def _fingerprint(path: str, status: os.stat_result) -> Fingerprint:
    return Fingerprint(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class LocalSource(ByteSource):
    is_remote = False

    def _unreadable(self, path: str, error: OSError) -> SourceError:
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            return MissingFileError.of(self.root.show(path))
        return SourceError(f"Cannot read {self.root.show(path)}: {error.strerror or error}")

    def open(self, path: str) -> int:
        """A descriptor, which the caller closes."""
        try:
            # Non-blocking, so that a pipe in the file's place cannot hang the open.
            return os.open(self.root.child(path), os.O_RDONLY | os.O_NONBLOCK)
        except OSError as error:
            raise self._unreadable(path, error) from None

    def read_ranges(self, wanted: Wanted) -> builtins.list[memoryview]:
        return [part for file, ranges in wanted for part in self._read_ranges(file, ranges)]

    def _read_ranges(self, file: Fingerprint, ranges: Sequence[Range]) -> builtins.list[memoryview]:
        parts = [memoryview(b"")] * len(ranges)
        complete = True
        descriptor = self.open(file.path)
        try:
            self.require_unchanged(file, _fingerprint(file.path, os.fstat(descriptor)))
            for start, end, members in merge_ranges(ranges):
                data = memoryview(os.pread(descriptor, end - start, start))
                complete &= len(data) == end - start
                for index in members:
                    offset, length = ranges[index]
                    parts[index] = data[offset - start : offset - start + length]
            self.require_unchanged(file, _fingerprint(file.path, os.fstat(descriptor)))
        except OSError as error:
            raise self._unreadable(file.path, error) from None
        finally:
            os.close(descriptor)
        if not complete:
            raise self._ends_early(file)
        return parts

    def stat(self, path: str) -> Fingerprint:
        try:
            return _fingerprint(path, os.stat(self.root.child(path)))
        except OSError as error:
            raise self._unreadable(path, error) from None

    def is_file(self, path: str) -> bool:
        return os.path.isfile(self.root.child(path))

    def stat_each(self, paths: Sequence[str]) -> builtins.list[Fingerprint | None]:
        def stat(path: str) -> Fingerprint | None:
            with suppress(MissingFileError):
                return self.stat(path)
            return None

        return [*map(stat, paths)]

    def list(
        self, selector: Selector = EVERYTHING, without: Location | None = None
    ) -> Iterator[Fingerprint]:
        skipped = set()
        if without and without.is_local and os.path.isdir(without.path):
            skipped.add(_identity(without.path))
        folders = [("", frozenset(skipped))]
        while folders:
            folder, closed = folders.pop()
            try:
                descriptor = os.open(self.root.child(folder), os.O_RDONLY | os.O_DIRECTORY)
                try:
                    # A link may lead back to a folder above.
                    if (own := _identity(descriptor)) in closed:
                        continue
                    below = yield from _files_in(descriptor, folder, selector)
                finally:
                    os.close(descriptor)
            except OSError as error:
                raise self._unreadable(folder, error) from None
            closed |= {own}
            folders += ((f"{path}/", closed) for path in below)

    def blocks(self, file: Fingerprint) -> Iterator[memoryview]:
        _outwait_clock(file)
        buffer = memoryview(bytearray(min(max(file.size, 1), _BLOCK)))
        descriptor = self.open(file.path)
        try:
            while count := os.readv(descriptor, [buffer]):
                yield buffer[:count]
        except OSError as error:
            raise self._unreadable(file.path, error) from None
        finally:
            os.close(descriptor)
        self.require_untouched(file)


def _outwait_clock(file: Fingerprint) -> None:
    """A write in the same tick of the file system's clock would leave the fingerprint as it is."""
    tick = 0.02 if file.ctime_ns % 10**9 else 2.0
    age = time.time() - file.ctime_ns / 1e9
    if 0 <= age < tick:
        time.sleep(tick - age)


def _identity(folder: str | int) -> tuple[int, int]:
    status = os.stat(folder)
    return status.st_dev, status.st_ino


def _files_in(
    descriptor: int, folder: str, selector: Selector
) -> Generator[Fingerprint, None, list[str]]:
    """Returns the chosen folders. Asking for a file's status is most of a listing's cost."""
    folders = []
    with os.scandir(descriptor) as entries:
        for entry in entries:
            path = folder + entry.name
            try:
                if entry.is_dir():
                    if selector.enters(path):
                        folders.append(path)
                elif selector.admits(path) and S_ISREG((status := entry.stat()).st_mode):
                    yield _fingerprint(path, status)
            except OSError:
                if selector.admits(path):
                    yield Fingerprint(path, -1)
    return folders
