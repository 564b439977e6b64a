"""The fields of a GRIB file that is packed as a whole, each as a chunk of its own.

Every field needs the file from its start, and Zarr hands a codec nothing but a chunk's bytes.
So the ends of the chunk say which field it means:

- With gzip, it stops at the byte that completes the field. The last field has the whole file.
- bzip2 gives nothing before a block is complete, but begins and ends with ten bytes that
  unpacking can do without. Field number `11 * head + tail` leaves out so many of each.

The latest files are kept unpacked, so that their fields share that work.
"""

import bz2
import os
import threading
import zlib
from bisect import bisect_left
from collections.abc import Buffer, Iterator
from contextlib import suppress
from typing import Any

from vstore.codecs.grib import framing

LARGEST_CONTENT = 1 << 30

_SPARE = 10
_MOST_BZIP2_FIELDS = _SPARE * (_SPARE + 1)
_BZIP2_START = b"BZh91AY&SY"
_FED_AT_ONCE, _UNPACKED_AT_ONCE = 1 << 15, 1 << 22
_KEPT_BYTES, _FEWEST_KEPT, _MOST_KEPT = 1 << 28, 2, 512


class Unpacker:
    """Unpacks one stream after another, as `cat` and pbzip2 join them, in bounded pieces."""

    def __init__(self, packing: str, state: Any = None) -> None:
        self._packing, self.streams = packing, 1
        self._state = state or self._new_state()

    def _new_state(self) -> Any:
        return zlib.decompressobj(31) if self._packing == "gzip" else bz2.BZ2Decompressor()

    @property
    def is_at_end(self) -> bool:
        return bool(self._state.eof)

    def copy(self) -> "Unpacker":
        """Only gzip's can be copied."""
        return Unpacker(self._packing, None if self.is_at_end else self._state.copy())

    def feed(self, data: bytes) -> Iterator[bytes]:
        """All content that these further bytes complete. Damage raises ValueError."""
        while data or not self.is_at_end:
            if self.is_at_end:
                self._state, self.streams = self._new_state(), self.streams + 1
            try:
                piece = self._state.decompress(data, _UNPACKED_AT_ONCE)
            except (zlib.error, OSError) as error:
                raise ValueError(str(error)) from None
            # zlib hands back the input for which it had no room, while bz2 keeps it.
            data = self._state.unused_data or getattr(self._state, "unconsumed_tail", b"")
            if piece:
                yield piece
            elif not data:
                return


class _File:
    """What is known of one packed file. Hold `lock` to ask it."""

    def __init__(self, data: bytes) -> None:
        self.lock, self.data = threading.Lock(), data
        self._content, self._fields = bytearray(), list[framing.Frame]()

    @property
    def nbytes(self) -> int:
        # gzip's marks take about as much as the packed bytes, and at least one unpacker's window.
        return 2 * (len(self.data) + _FED_AT_ONCE) + len(self._content)

    def _add(self, pieces: Iterator[bytes]) -> bool:
        before = len(self._content)
        for piece in pieces:
            self._content += piece
            if len(self._content) > LARGEST_CONTENT:
                raise ValueError("it unpacks to more than 1 GiB")
        return len(self._content) > before

    def _find_fields(self) -> None:
        """The content may end within a message, and so within a field."""
        start = self._fields[-1].start if self._fields else 0
        del self._fields[bisect_left(self._fields, start, key=lambda field: field.start) :]
        with suppress(framing.TruncatedError):
            for field in framing.frames(lambda at, n: bytes(self._content[at : at + n]), start):
                self._fields.append(field)

    def bytes_of(self, field: framing.Frame) -> bytearray:
        return self._content[field.start : field.stop]


class _GzipFile(_File):
    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._unpacker, self._fed = Unpacker("gzip"), 0
        self._marks: list[tuple[Unpacker, int]] = []
        """Before every `_FED_AT_ONCE` bytes: the unpacker, and the size of the content."""

    def is_source_of(self, data: bytes) -> bool:
        return self.data.startswith(data) or data.startswith(self.data)

    def _unpack(self, data: bytes) -> None:
        if len(data) <= self._fed:
            return
        self.data = max(self.data, data, key=len)
        while self._fed < len(data):
            if not self._fed % _FED_AT_ONCE:
                self._marks.append((self._unpacker.copy(), len(self._content)))
            stop = min(self._fed - self._fed % _FED_AT_ONCE + _FED_AT_ONCE, len(data))
            self._add(self._unpacker.feed(data[self._fed : stop]))
            self._fed = stop
        self._find_fields()

    def _last_byte(self, length: int) -> tuple[int, int, bool]:
        """The size of the content without and with a chunk's last byte; if that ends a stream."""
        mark, rest = divmod(length - 1, _FED_AT_ONCE)
        unpacker, before = self._marks[mark]
        unpacker = unpacker.copy()
        before += sum(map(len, unpacker.feed(self.data[length - 1 - rest : length - 1])))
        after = before + sum(map(len, unpacker.feed(self.data[length - 1 : length])))
        return before, after, unpacker.is_at_end

    def field_of(self, data: bytes) -> framing.Frame | None:
        self._unpack(data)
        return self._field_at(len(data))

    def _field_at(self, length: int) -> framing.Frame | None:
        before, after, is_at_end = self._last_byte(length)
        whole = bisect_left(self._fields, after + 1, key=lambda field: field.stop)
        last = self._fields[whole - 1] if whole else None
        return last if last and (is_at_end or last.stop > before) else None

    def chunks(self) -> dict[int, tuple[int, int]]:
        """By the end of each field, the offset and length of its chunk."""
        self._unpack(self.data)
        found, sizes = {}, [size for _, size in self._marks]
        for field in self._fields[:-1]:
            first = (bisect_left(sizes, field.stop) - 1) * _FED_AT_ONCE + 1
            lengths = range(first, min(first + _FED_AT_ONCE, len(self.data) + 1))
            length = first + bisect_left(lengths, field.stop, key=lambda n: self._last_byte(n)[1])
            if self._field_at(length) != field:
                raise ValueError("two fields that end in one packed byte")
            found[field.stop] = 0, length
        return found | {field.stop: (0, len(self.data)) for field in self._fields[-1:]}


class _Bzip2File(_File):
    """Its `data` lacks the first ten bytes, and at most the last ten."""

    _needed = 0
    """The length of `data` up to the end of the last block."""

    def is_source_of(self, data: bytes) -> bool:
        is_alike = abs(len(data) - len(self.data)) <= _SPARE
        return is_alike and (self.data.startswith(data) or data.startswith(self.data))

    def field_of(self, data: bytes, head: int) -> framing.Frame | None:
        if not self._needed:
            unpacker, surely_needed = Unpacker("bz2"), max(len(data) - _SPARE - 1, 0)
            self._add(unpacker.feed(_BZIP2_START + data[:surely_needed]))
            for at in range(surely_needed, len(data)):
                if self._add(unpacker.feed(data[at : at + 1])):
                    self._needed = at + 1
            if not self._needed:
                raise ValueError("its last bzip2 block is cut short")
            self._find_fields()
        tail = self._needed + _SPARE - len(data)
        number = head * (_SPARE + 1) + tail
        return self._fields[number] if 0 <= tail <= _SPARE and number < len(self._fields) else None


def _bytes_left_out(start: bytes) -> int:
    """Of the head of a bzip2 file, whose fourth byte may be any digit."""
    for head in range(_SPARE):
        own = _BZIP2_START[:head] + start[: _SPARE - head]
        if own[3:4].isdigit() and own[:3] + b"9" + own[4:] == _BZIP2_START:
            return head
    raise ValueError("it does not start as bzip2 does")


def chunks_of(packing: str, data: bytes, content: framing.Read) -> dict[int, tuple[int, int]]:
    """For a whole, sound file: by the end of each field, the offset and length of its chunk."""
    stops = [field.stop for field in framing.frames(content)]
    if len(stops) > 1 and packing == "gzip":
        return _GzipFile(data).chunks()
    if len(stops) > _MOST_BZIP2_FIELDS:
        raise ValueError(f"more than {_MOST_BZIP2_FIELDS} fields")
    found = {}
    for number, stop in enumerate(stops):
        head, tail = divmod(number, _SPARE + 1)
        if head and _bytes_left_out(data[head : head + _SPARE]) != head:
            raise ValueError("a checksum that looks like its signature")
        found[stop] = head, len(data) - head - tail
    return found


class _Recent:
    """Zarr makes a codec for each array, and one file serves many, so the process keeps these."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock, self._files = threading.Lock(), list[Any]()

    def file[F: (_GzipFile, _Bzip2File)](self, kind: type[F], data: bytes) -> F:
        with self._lock:
            files = self._files
            known = (f for f in files if isinstance(f, kind) and f.is_source_of(data))
            found = next(known, None) or kind(data)
            self._files = [found, *(file for file in files[: _MOST_KEPT - 1] if file is not found)]
            return found

    def trim(self) -> None:
        with self._lock:
            held = sum(file.nbytes for file in self._files)
            while held > _KEPT_BYTES and len(self._files) > _FEWEST_KEPT:
                held -= self._files.pop().nbytes

    def forget(self, file: _File) -> None:
        with self._lock:
            self._files = [other for other in self._files if other is not file]


_recent = _Recent()
os.register_at_fork(after_in_child=_recent.reset)


def unpack_field(packing: str, chunk: Buffer) -> tuple[framing.Frame, bytearray]:
    """Where in the content the chunk's field lies, and its bytes from the start of its message."""
    whole = memoryview(chunk).cast("B")
    head = 0 if packing == "gzip" else _bytes_left_out(bytes(whole[:_SPARE]))
    data = bytes(whole if packing == "gzip" else whole[_SPARE - head :])
    if not data:
        raise ValueError("it is empty")
    while True:
        file = (
            _recent.file(_GzipFile, data) if packing == "gzip" else _recent.file(_Bzip2File, data)
        )
        with file.lock:
            # While this thread waited, another may have failed in it, or led it into another file.
            if not (file.data and file.is_source_of(data)):
                continue
            try:
                field = (
                    file.field_of(data)
                    if isinstance(file, _GzipFile)
                    else file.field_of(data, head)
                )
                if field is None:
                    raise ValueError("its packed bytes end at no GRIB field")
                found = field, file.bytes_of(field)
            except BaseException:
                _recent.forget(file)
                file.data = b""
                raise
        _recent.trim()
        return found
