"""The whole numbers that GRIB's packings hold, by NumPy and imagecodecs.

Each function takes the section that describes the packing, the packed data and the count of
values. It gives None for anything unusual or unsound, which is then left to ecCodes and its checks.
Octets are numbered from 1, as in the tables of GRIB 2.
"""

import math
import struct
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from imagecodecs import aec_decode, png_decode

from vstore.codecs.grib.framing import octets, signed
from vstore.schema.values import Array

WIDEST = 32

_CELLS_AT_ONCE = 1 << 16
"""The arrays of this many cells stay in a core's cache between the passes over them."""
_AEC_LAYOUT, _AEC_PREPROCESS = 0b110, 0b1000
_AEC_BLOCKS, _AEC_LONGEST_INTERVAL, _AEC_LONGEST_RUN = (8, 16, 32, 64), 4096, 64
_PNG_HEADER = struct.Struct(">16xIIBB")
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
_PNG_FORMS = {1: (8, 0), 2: (16, 0), 3: (8, 2), 4: (8, 6)}
"""By the bytes of a value: the image's bit depth and colour type."""
_GROUPS_HEADER = struct.Struct(">19xBxxB8xIBBIBIB")
_WIDEST_IN_4_BYTES = 17


class Integers(NamedTuple):
    values: Array
    bits: int
    """No value is negative or needs more bits, unless this is above `WIDEST`."""
    present: Array | None = None
    """Which of the counted values `values` has, if the packing marks some as missing."""


class _Groups(NamedTuple):
    bases: Array
    widths: Array
    lengths: Array
    limits: Array | None
    """The least number that means missing."""


class _Sums:
    """Undoes differences of the order `len(first)`, block by block."""

    def __init__(self, first: list[int], least: int) -> None:
        # With these as the first differences, the sums begin with the first values.
        self._first = [first[0], first[1] - 2 * first[0]] if len(first) == 2 else first
        self._least, self._totals = least, [0] * len(first)

    def continue_with(self, differences: Array, out: Array, room: Array) -> None:
        # The sums go back and forth and end in `out`. NumPy would hold the GIL for one in place.
        source, target = (room, out) if len(self._totals) == 1 else (out, room)
        source[...] = differences
        if self._least:
            source += self._least
        if first := self._first[: len(out)]:
            source[: len(first)], self._first = first, self._first[len(first) :]
        for order, total in enumerate(self._totals):
            source[:1] += total
            source.cumsum(out=target)
            self._totals[order] = target[-1]
            source, target = target, source


def _item_bytes(bits: int) -> int:
    return 1 if bits <= 8 else 2 if bits <= 16 else 4


def _fixed_width(data: memoryview, count: int, bits: int) -> Array:
    size = _item_bytes(bits)
    if bits == 8 * size:
        values = np.frombuffer(data, f">u{size}", count)
        # NumPy converts aligned numbers so much faster that a copy of the bytes pays.
        return values if values.flags.aligned else values.view("u1").copy().view(values.dtype)
    # After this many values, one starts at a whole byte again.
    period = 8 // math.gcd(bits, 8)
    rows, stride, word = -(-count // period), period * bits // 8, 4 if bits <= 25 else 8
    padded = _padded(data[: rows * stride], rows * stride + word)
    values = np.empty((rows, period), "u4")
    for place in range(period):
        byte, bit = divmod(place * bits, 8)
        words = np.ndarray(rows, f">u{word}", padded, byte, (stride,))
        np.right_shift(words, 8 * word - bit - bits, out=values[:, place], casting="unsafe")
    values &= (1 << bits) - 1
    return values.reshape(-1)[:count]


def _padded(data: memoryview, size: int) -> Array:
    padded = np.empty(size, "u1")
    padded[: len(data)] = data
    padded[len(data) :] = 0
    return padded


def simple(data: memoryview, count: int, bits: int) -> Integers | None:
    if not 0 < bits <= WIDEST or count * bits > 8 * len(data):
        return None
    return Integers(_fixed_width(data, count, bits), bits)


def ccsds(packing: memoryview, data: memoryview, count: int) -> Integers | None:
    bits, flags, block = (octets(packing, at) for at in (20, 22, 23))
    interval, flags = octets(packing, 24, 25), flags & ~_AEC_LAYOUT
    if not (0 < bits <= WIDEST and len(data) and flags in (0, _AEC_PREPROCESS)):
        return None
    if block not in _AEC_BLOCKS or not 0 < interval <= _AEC_LONGEST_INTERVAL:
        return None
    size = _item_bytes(bits)
    # The stream ends with a whole block, or a whole run of zero blocks.
    room = np.empty((count + block * (_AEC_LONGEST_RUN + 1)) * size, "u1")
    try:
        decoded = aec_decode(
            data, bitspersample=bits, flags=flags, blocksize=block, rsi=interval, out=room.data
        )
    except (RuntimeError, ValueError):
        return None
    if len(decoded) < count * size:
        # ecCodes would make the others up.
        raise ValueError(f"damaged: its CCSDS stream ends before its {count:,} values do")
    return Integers(room.view(f"<u{size}")[:count], bits)


def png(packing: memoryview, data: memoryview, count: int) -> Integers | None:
    size = -(-octets(packing, 20) // 8)
    if len(data) < _PNG_HEADER.size:
        return None
    columns, rows, *form = _PNG_HEADER.unpack_from(data)
    if rows * columns != count or tuple(form) != _PNG_FORMS.get(size):
        return None
    if data[-len(_PNG_END) :] != _PNG_END:
        # imagecodecs stops after the last row, and would not see this.
        raise ValueError("damaged: its PNG image lacks its end")
    try:
        image = png_decode(data)
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"damaged: its PNG image cannot be decoded ({error})") from None
    if image.nbytes != count * size:
        return None
    if size == 3:
        return Integers(_fixed_width(image.reshape(-1).data, count, 24), 24)
    return Integers(image.reshape(-1).view(">u4") if size == 4 else image.reshape(-1), 8 * size)


def grouped(packing: memoryview, data: memoryview, count: int, order: int) -> Integers | None:
    """Complex packing, of the values themselves or of their differences of order 1 or 2.

    The data holds the first values and the least difference, then each group's base, width and
    length, and then the groups.
    """
    if len(packing) < _GROUPS_HEADER.size:
        return None
    bits, marks, groups, least_width, width_bits, *length_rule, length_bits = (
        _GROUPS_HEADER.unpack_from(packing)
    )
    sizes, first_bytes = (bits, width_bits, length_bits), octets(packing, 49) if order else 0
    starts = [(order + 1) * first_bytes]
    for size in sizes:
        starts.append(starts[-1] + -(-groups * size // 8))
    is_usual = marks <= 2 and order <= 2 and max(sizes) < WIDEST - 1
    if not (is_usual and 0 < groups <= count and starts[-1] <= len(data)):
        return None
    if order and not 0 < first_bytes <= 4:
        return None
    origins = [8 * starts[n] - n * groups * size for n, size in enumerate(sizes)]
    room = list(np.empty((2, 3 * groups), "i8"))
    table = _cut(
        data[: starts[-1]], np.array(origins).astype("u8"), np.array(sizes, "u8"), groups, room
    )
    bases, widths, lengths = table.view("i8").reshape(3, groups)
    least_length, length_step, last_length = length_rule
    widths += least_width
    lengths = lengths * length_step + least_length
    lengths[-1] = last_length
    packed = data[starts[-1] :]
    if widths.max() >= WIDEST - 1 or lengths.max() > count or lengths.sum() != count:
        return None
    if widths @ lengths > 8 * len(packed):
        return None
    first, least = [], 0
    if order:
        places = range(0, starts[0], first_bytes)
        *first, least = (octets(data, at + 1, at + first_bytes) for at in places)
        least = signed(least, first_bytes)
    # A group without width is missing as a whole, if its base is one of the highest numbers.
    limits = np.where(widths, bases + (1 << widths), 1 << bits) - marks if marks else None
    return _ungrouped(packed, _Groups(bases, widths, lengths, limits), _Sums(first, least))


def _ungrouped(packed: memoryview, groups: _Groups, sums: _Sums) -> Integers:
    bases, widths, lengths, limits = groups
    cell_edges, bit_edges = np.zeros((2, len(lengths) + 1), "i8")
    lengths.cumsum(out=cell_edges[1:])
    (lengths * widths).cumsum(out=bit_edges[1:])
    count = int(cell_edges[-1])
    kind = "u4" if widths.max() <= _WIDEST_IN_4_BYTES and bit_edges[-1] < 1 << 31 else "u8"
    cuts = [*cell_edges.searchsorted(np.arange(0, count, _CELLS_AT_ONCE)).tolist(), len(lengths)]
    longest = min(count, _CELLS_AT_ONCE + int(lengths.max()))
    # As one block these are recycled by the allocator. Apart, each field would page them in anew.
    block = np.empty(count + 2 * longest, "i8")
    values, room = block[:count], list(block[count:].reshape(2, longest))
    present, filled, largest = None if limits is None else np.empty(count, bool), 0, 0
    for first, stop in pairwise(cuts):
        own, cells = slice(first, stop), slice(cell_edges[first], cell_edges[stop])
        skipped = int(bit_edges[first]) // 8
        # A cell's first bit is its place in the block times its width, plus its group's origin.
        origins = bit_edges[own] - 8 * skipped - (cell_edges[own] - cells.start) * widths[own]
        data = packed[skipped : -(-int(bit_edges[stop]) // 8)]
        numbers = _cut(data, origins.astype(kind), widths[own].astype(kind), lengths[own], room)
        numbers += bases[own].astype(kind).repeat(lengths[own])
        if present is not None and limits is not None:
            own_limits = np.maximum(limits[own], 0).astype(kind).repeat(lengths[own])
            numbers = numbers[np.less(numbers, own_limits, out=present[cells])]
        if len(numbers):
            part = values[filled : filled + len(numbers)]
            sums.continue_with(numbers, part, room[0][: len(part)])
            filled, largest = filled + len(part), largest | int(np.bitwise_or.reduce(part))
    return Integers(values[:filled], largest.bit_length() if largest >= 0 else 64, present)


def _cut(
    data: memoryview, origins: Array, widths: Array, lengths: Array | int, room: list[Array]
) -> Array:
    """Numbers of varying widths, out of words that overlap by half so that one holds each whole.

    `room` is two arrays of int64 with a place for each number. The result lies in the second.
    """
    kind, half = widths.dtype, widths.itemsize // 2
    halves = _padded(data, (len(data) // half + 2) * half).view(f">u{half}").astype(kind)
    words = halves[:-1] << 8 * half
    words |= halves[1:]
    width = widths.repeat(lengths)
    position = np.arange(len(width), dtype=kind)
    position *= width
    position += origins.repeat(lengths)
    index, numbers = room[0][: len(width)], room[1].view(kind)[: len(width)]
    np.right_shift(position, (8 * half).bit_length() - 1, out=index, casting="unsafe")
    words.take(index, out=numbers, mode="clip")
    position &= 8 * half - 1
    numbers <<= position
    numbers >>= np.subtract(16 * half, width, out=width)
    return numbers
