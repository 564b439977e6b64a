"""Where the messages, fields and sections of GRIB lie. Damage raises ValueError.

ecCodes can split a message of several fields only through a switch for the whole process, and
needs every byte to find a message.
"""

import re
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

type Read = Callable[[int, int], bytes | memoryview]
"""From an offset and a length to those bytes, or to fewer where the data ends."""

END = b"7777"

START = re.compile(rb"GRIB...[\x01\x02]", re.DOTALL)
_INDICATOR_BYTES = {1: 8, 2: 16}
_SEARCHED_AT_ONCE = 1 << 12
_MAY_FOLLOW = {0: (1,), 1: (2, 3), 2: (3,), 3: (4,), 4: (5,), 5: (6,), 6: (7,), 7: (2, 3, 4)}
_BITMAP, _DATA = 6, 7
_ONE_FIELD = ([1, 3, 4, 5, 6, 7], [1, 2, 3, 4, 5, 6, 7])
_INDICATOR, _SECTION_HEAD = struct.Struct(">4s3xBQ"), struct.Struct(">IB")
_OWN_BITMAP, _EARLIER_BITMAP = 0, 254
_LARGE, _LARGE_UNIT = 1 << 23, 120
_NOT_SIMPLE = 0xD0
_BULK_HEADER_BYTES = 32


class TruncatedError(ValueError):
    def __init__(self, text: str = "truncated: a GRIB message ends after the file does") -> None:
        super().__init__(text)


class Section(NamedTuple):
    offset: int
    length: int
    is_bulk: bool = False
    """A bitmap or packed values, of which only the first bytes say what the field is."""


class Frame(NamedTuple):
    """One field. `start` is its message's; `stop` takes in the end mark after the last field."""

    edition: int
    start: int
    stop: int
    sections: tuple[Section, ...]

    def parameter(self, read: Read) -> tuple[int, ...]:
        """Its table and number in edition 1; else its discipline, category and number."""
        if self.edition == 1:
            places = [self.sections[0].offset + at for at in (3, 8)]
        else:
            places = [self.start + 6, *(self.sections[-4].offset + at for at in (9, 10))]
        return tuple(_number(read, place, 1) for place in places)

    def message(self, read: Read, *, headers_only: bool = False) -> memoryview:
        """A message of this field alone. With `headers_only`, zeros stand for the bulk."""
        at = _INDICATOR_BYTES[self.edition]
        message = bytearray(at + sum(section.length for section in self.sections) + len(END))
        message[:at] = read(self.start, at)
        if self.edition == 2:
            message[8:16] = len(message).to_bytes(8)
        for section in self.sections:
            length = section.length
            if headers_only and section.is_bulk:
                length = min(length, _BULK_HEADER_BYTES)
            message[at : at + length] = _exactly(read, section.offset, length)
            at += section.length
        message[at:] = END
        return memoryview(message)


def octets(section: memoryview, first: int, last: int | None = None) -> int:
    """The number in these octets, which count from 1 as in GRIB's tables; 0 beyond the section."""
    return int.from_bytes(section[first - 1 : last or first])


def signed(number: int, size: int = 2) -> int:
    """The meaning of `size` octets that hold a sign bit and a magnitude."""
    sign = 1 << 8 * size - 1
    return sign - number if number >= sign else number


def _exactly(read: Read, offset: int, length: int) -> bytes | memoryview:
    if len(data := read(offset, length)) < length:
        raise TruncatedError
    return data


def _number(read: Read, offset: int, length: int) -> int:
    return int.from_bytes(_exactly(read, offset, length))


def _damaged(start: int, what: str) -> ValueError:
    return ValueError(f"damaged: the GRIB message at byte {start:,} {what}")


def _require_end(read: Read, start: int, stop: int) -> None:
    if _exactly(read, stop - len(END), len(END)) != END:
        raise _damaged(start, "does not end where it says")


def _edition_1(read: Read, start: int) -> Frame:
    total, at = _number(read, start + 4, 3), start + _INDICATOR_BYTES[1]
    flags = _number(read, at + 7, 1)
    sections = []
    for is_present, is_bulk in ((True, False), (flags & 0x80, False), (flags & 0x40, True)):
        if is_present:
            sections.append(Section(at, _number(read, at, 3), is_bulk))
            at += sections[-1].length
    length = _number(read, at, 3)
    if total & _LARGE and length < _LARGE_UNIT:
        # ECMWF's way past 8 MiB: the total counts units, and the data's length is their excess.
        total = (total - _LARGE) * _LARGE_UNIT - length + len(END)
        length = start + total - len(END) - at
    if not at + 11 <= at + length <= start + total - len(END):
        raise _damaged(start, "has sections that do not fit it")
    _require_end(read, start, start + total)
    is_simple = not _number(read, at + 3, 1) & _NOT_SIMPLE
    sections.append(Section(at, start + total - len(END) - at, is_simple))
    return Frame(1, start, start + total, tuple(sections))


def _edition_2(read: Read, start: int) -> Iterator[Frame]:
    """A later field repeats only the sections that differ from the field before it."""
    end = start + _number(read, start + 8, 8) - len(END)
    at, number, bitmap = start + _INDICATOR_BYTES[2], 0, None
    sections: dict[int, Section] = {}
    while at != end or number != _DATA:
        previous, head = number, _exactly(read, at, 5)
        length, number = int.from_bytes(head[:4]), head[4]
        if number not in _MAY_FOLLOW[previous] or not len(head) <= length <= end - at:
            raise _damaged(start, "has sections that do not fit it")
        sections[number] = Section(at, length, number >= _BITMAP)
        if number == _BITMAP:
            indicator = _number(read, at + 5, 1)
            if indicator == _OWN_BITMAP:
                bitmap = sections[number]
            elif indicator == _EARLIER_BITMAP:
                if bitmap is None:
                    raise _damaged(start, "refers to a bitmap that it lacks")
                sections[number] = bitmap
        at += length
        if number == _DATA:
            stop = at + len(END) if at == end else at
            if at == end:
                _require_end(read, start, stop)
            yield Frame(2, start, stop, tuple(sections[key] for key in sorted(sections)))


def _next_message(read: Read, at: int) -> int | None:
    """Skips bulletin headers and padding, but not the remains of a message."""
    if START.match(read(at, _INDICATOR_BYTES[1])):
        return at
    start = at
    while True:
        block = bytes(read(at, _SEARCHED_AT_ONCE))
        found = START.search(block)
        skipped = block[: found.start()] if found else block
        if END in skipped and not skipped.isascii():
            raise _damaged(start, "lacks its start")
        if found:
            return at + found.start()
        if len(block) < _SEARCHED_AT_ONCE:
            if b"GRIB" in block[-7:]:
                raise TruncatedError
            return None
        at += len(block) - _INDICATOR_BYTES[1]


def frames(read: Read, at: int = 0) -> Iterator[Frame]:
    """Every field from byte `at` on, in the file's order."""
    while (start := _next_message(read, at)) is not None:
        is_old = _number(read, start + 7, 1) == 1
        for frame in [_edition_1(read, start)] if is_old else _edition_2(read, start):
            at = frame.stop
            yield frame


def reader_of(data: memoryview) -> Read:
    return lambda offset, length: data[offset : offset + length]


def last_frame(chunk: memoryview) -> Frame:
    """The field that a chunk means."""
    found = []
    for frame in frames(reader_of(chunk)):
        found.append(frame)
        if frame.stop == len(chunk):
            break
    if not found or found[0].start != found[-1].start:
        raise ValueError("it is not one GRIB message")
    return found[-1]


def last_sections(chunk: memoryview) -> tuple[int, list[memoryview]]:
    """The edition and the sections of the field that a chunk means."""
    if sections := _lone_field(chunk):
        return 2, sections
    frame = last_frame(chunk)
    return frame.edition, [chunk[at : at + length] for at, length, _ in frame.sections]


def _lone_field(chunk: memoryview) -> list[memoryview]:
    """The usual chunk is one whole field of edition 2. `frames` takes five times as long."""
    at, end = _INDICATOR.size, len(chunk) - len(END)
    if end < at or _INDICATOR.unpack_from(chunk) != (b"GRIB", 2, len(chunk)) or chunk[end:] != END:
        return []
    numbers, sections = [], []
    while at < end:
        length, number = _SECTION_HEAD.unpack_from(chunk, at)
        if length < _SECTION_HEAD.size:
            return []
        numbers.append(number)
        sections.append(chunk[at : at + length])
        at += length
    return sections if at == end and numbers in _ONE_FIELD else []
