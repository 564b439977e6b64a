"""The fields of a GRIB file that is packed as a whole, each as a chunk of its own.

Every field needs the file from its start, and Zarr hands a codec nothing but a chunk's bytes.
So the ends of the chunk say which field it means:

- With gzip, it stops at the byte that completes the field. The last field has the whole file.
- bzip2 gives nothing before a block is complete, but begins and ends with ten bytes that
  unpacking can do without. A chunk that leaves out `head` and `tail` of them means the field
  `11 * head + tail` before the last. Fields before the last 99 must lie in earlier blocks. Their
  chunks have a `head` of 9, stop within the last block, and have a length of their number
  plus one, modulo 2048.

bzip2 checks each block that it unpacks. gzip's checksum follows the content, so only the last
field's chunk has it. For the others, the scan has checked it and the file's fingerprint vouches.

The latest files of several fields are kept unpacked, so that their fields share that work.
"""

import bz2
import os
import threading
import zlib
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Buffer, Iterator
from contextlib import suppress
from typing import Any

from vstore.codecs.grib import framing

LARGEST_CONTENT = 1 << 30

_SPARE = 10
_EARLY_HEAD = 9
_LATE_FIELDS, _EARLY_FIELDS = _EARLY_HEAD * (_SPARE + 1), 2048
_BZIP2_STATE_BYTES = 1 << 22
_BZIP2_START = b"BZh91AY&SY"
_FED_AT_ONCE, _UNPACKED_AT_ONCE = 1 << 15, 1 << 22
_KEPT_BYTES, _FEWEST_KEPT, _MOST_KEPT = 1 << 28, 2, 512


class Unpacker:
    """Unpacks one stream after another, as `cat` and pbzip2 join them, in bounded pieces."""

    def __init__(self, packing: str, state: Any = None) -> None:
        self._packing, self.streams = packing, 1
        self._state = state or self._new_state()
        self.stream_start = b""
        """The first bytes of the latest stream after the first, which tell damage from padding."""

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
                self.stream_start = data[: len(_BZIP2_START)]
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


class _File(ABC):
    """What is known of one packed file. Hold `lock` to ask it."""

    def __init__(self, data: bytes) -> None:
        self.lock, self.data = threading.Lock(), data
        self._content, self._fields = bytearray(), list[framing.Frame]()

    @property
    def nbytes(self) -> int:
        # gzip's marks take about as much as the packed bytes, and at least one unpacker's window.
        return 2 * (len(self.data) + _FED_AT_ONCE) + len(self._content)

    @property
    @abstractmethod
    def is_at_end(self) -> bool:
        """Whether unpacking has come to the end of a stream's content."""

    @property
    def has_one_field(self) -> bool:
        return self.is_at_end and len(self._fields) == 1

    def is_source_of(self, data: memoryview, head: int) -> bool:
        own = self.data
        return bool(own) and own.startswith(data[: len(own)])

    def _extend(self, data: memoryview) -> None:
        if len(data) > len(self.data):
            self.data = bytes(data)

    @abstractmethod
    def field_of(self, data: memoryview, head: int) -> framing.Frame | None:
        """The field that a chunk means. It left out the first `head` bytes of the file."""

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

    @property
    def is_at_end(self) -> bool:
        return self._unpacker.is_at_end

    def _unpack(self, length: int) -> None:
        if length <= self._fed:
            return
        while self._fed < length:
            if not self._fed % _FED_AT_ONCE:
                self._marks.append((self._unpacker.copy(), len(self._content)))
            stop = min(self._fed - self._fed % _FED_AT_ONCE + _FED_AT_ONCE, length)
            self._add(self._unpacker.feed(self.data[self._fed : stop]))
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

    def field_of(self, data: memoryview, head: int) -> framing.Frame | None:
        self._extend(data)
        self._unpack(len(data))
        return self._field_at(len(data))

    def _field_at(self, length: int) -> framing.Frame | None:
        before, after, is_at_end = self._last_byte(length)
        whole = bisect_left(self._fields, after + 1, key=lambda field: field.stop)
        last = self._fields[whole - 1] if whole else None
        return last if last and (is_at_end or last.stop > before) else None

    def chunks(self) -> dict[int, tuple[int, int]]:
        """By the end of each field, the offset and length of its chunk."""
        self._unpack(len(self.data))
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
    """Its `data` lacks the first ten bytes."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._unpacker: Unpacker | None = Unpacker("bz2")
        self._add(self._unpacker.feed(_BZIP2_START))
        self._fed = self._end = 0
        """`_end` is the length of `data` up to the end of the last block, once that is known."""

    @property
    def nbytes(self) -> int:
        return super().nbytes + (_BZIP2_STATE_BYTES if self._unpacker else 0)

    @property
    def is_at_end(self) -> bool:
        return bool(self._end)

    def is_source_of(self, data: memoryview, head: int) -> bool:
        if head == _EARLY_HEAD:
            fits = not self._end or len(data) < self._end
        elif self._end:
            fits = self._end <= len(data) <= self._end + _SPARE
        else:
            fits = self._fed < len(data) - _SPARE
        return fits and super().is_source_of(data, head)

    def field_of(self, data: memoryview, head: int) -> framing.Frame | None:
        if self._unpacker and len(data) > self._fed:
            self._extend(data)
            self._unpack(self._unpacker, len(data), is_whole=head != _EARLY_HEAD)
        if head == _EARLY_HEAD:
            number = len(data) % _EARLY_FIELDS
        else:
            tail = self._end + _SPARE - len(data)
            number = len(self._fields) - 1 - head * (_SPARE + 1) - tail
        return self._fields[number] if 0 <= number < len(self._fields) else None

    def _unpack(self, unpacker: Unpacker, length: int, *, is_whole: bool) -> None:
        """The last bytes go one by one, to see which of them completes the last block."""
        stop = max(length - _SPARE - 1, self._fed) if is_whole else length
        self._add(unpacker.feed(self.data[self._fed : stop]))
        for at in range(stop, length):
            if self._add(unpacker.feed(self.data[at : at + 1])):
                self._end, self._unpacker = at + 1, None
        if is_whole and not self._end:
            raise ValueError("its last bzip2 block is cut short")
        self._fed = length
        self._find_fields()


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
    early, late = stops[:-_LATE_FIELDS], stops[-_LATE_FIELDS:]
    found, longest = {}, len(data) - 4 * _SPARE
    if early:
        shortest = data[: max(longest - _EARLY_FIELDS, 0)]
        if len(early) > _EARLY_FIELDS or sum(map(len, Unpacker("bz2").feed(shortest))) < early[-1]:
            raise ValueError(f"too many small fields ({len(stops):,})")
    for number, stop in enumerate(early):
        length = longest - (longest - number) % _EARLY_FIELDS
        found[stop] = _EARLY_HEAD, length + _SPARE - _EARLY_HEAD
    for number, stop in enumerate(late, 1):
        head, tail = divmod(len(late) - number, _SPARE + 1)
        found[stop] = head, len(data) - head - tail
    if any(
        head and _bytes_left_out(data[head : head + _SPARE]) != head for head, _ in found.values()
    ):
        raise ValueError("a checksum that looks like its signature")
    return found


class _Recent:
    """Zarr makes a codec for each array, and one file serves many, so the process keeps these."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._files: list[_File] = []

    def file(self, kind: type[_File], data: memoryview, head: int) -> _File:
        with self._lock:
            files = self._files
            known = (f for f in files if isinstance(f, kind) and f.is_source_of(data, head))
            found = next(known, None) or kind(bytes(data))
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
    data = whole if packing == "gzip" else whole[_SPARE - head :]
    if len(data) <= _SPARE:
        raise ValueError("it is too short for a packed field")
    while True:
        file = _recent.file(_GzipFile if packing == "gzip" else _Bzip2File, data, head)
        with file.lock:
            # While this thread waited, another may have failed in it, or led it into another file.
            if not file.is_source_of(data, head):
                continue
            try:
                field = file.field_of(data, head)
                if field is None:
                    raise ValueError("its packed bytes end at no GRIB field")
                found = field, file.bytes_of(field)
            except BaseException:
                file.data = b""  # It may be half updated, and now fits no chunk.
                _recent.forget(file)
                raise
            if file.has_one_field:
                _recent.forget(file)
        _recent.trim()
        return found
