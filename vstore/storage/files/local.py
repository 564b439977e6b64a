"""Files in a folder."""

import builtins
import os
import stat
import time
from collections.abc import Callable, Iterator, Sequence

from vstore.errors import MissingFileError, SourceError
from vstore.schema.values import Fingerprint
from vstore.storage.files.source import ByteSource, Range, Wanted, merge_ranges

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

    def list(self, enter: Callable[[str], bool] = lambda _: True) -> Iterator[Fingerprint]:
        return self._walk("", enter, frozenset())

    def _walk(
        self, folder: str, enter: Callable[[str], bool], above: frozenset[str]
    ) -> Iterator[Fingerprint]:
        real = os.path.realpath(self.root.child(folder))
        if real in above:
            return
        try:
            names = sorted(os.listdir(real))
        except OSError as error:
            raise self._unreadable(folder, error) from None
        for name in names:
            path = folder + name
            try:
                status = os.stat(self.root.child(path))
            except OSError:
                yield Fingerprint(path, -1)
                continue
            if stat.S_ISREG(status.st_mode):
                yield _fingerprint(path, status)
            elif stat.S_ISDIR(status.st_mode) and enter(path):
                yield from self._walk(f"{path}/", enter, above | {real})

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
