"""Checks of the counts that ecCodes trusts: where they are wrong, it ends the whole process.

Octets are numbered from 1, as in the tables of GRIB 2.
"""

import numpy as np

from vstore.codecs.grib import framing
from vstore.codecs.grib.framing import octets
from vstore.schema.values import Array

_SIMPLE, _GROUPS, _DIFFERENCED_GROUPS, _JPEG, _PNG = 0, 2, 3, 40, 41
_JPEG_START = b"\xff\x4f\xff\x51"
_PNG_CHANNELS = {0: 1, 2: 3, 6: 4}
_WIDEST = 64


def require_sound(message: memoryview, *, headers_only: bool = False) -> None:
    """`message` has one field. With `headers_only`, its bitmap and packed values are not there."""
    frame = next(framing.frames(framing.reader_of(message)))
    if frame.edition == 1:
        return
    *_, grid, _, packing, bitmap, data = (
        message[section.offset : section.offset + section.length] for section in frame.sections
    )
    cells, count = octets(grid, 7, 10), octets(packing, 6, 9)
    if octets(bitmap, 6) != 0:
        is_sound = count == cells
    elif headers_only or cells > 8 * len(bitmap[6:]):
        is_sound = count <= cells <= 8 * len(bitmap[6:])
    else:
        is_sound = count == np.count_nonzero(_bits(bitmap[6:], cells))
    if not is_sound:
        raise ValueError(f"damaged: {count:,} values do not fit its grid of {cells:,} cells")
    if not _holds(packing, data[5:], count, headers_only):
        raise ValueError("damaged: its packed values are not as its header describes them")


def _bits(data: memoryview, count: int) -> Array:
    return np.unpackbits(np.frombuffer(data, "u1"), count=count)


def _numbers(data: memoryview, count: int, size: int) -> Array:
    """Unsigned numbers of `size` bits each, as floats, which cannot overflow."""
    numbers = np.zeros(count)
    for bit in _bits(data, count * size).reshape(count, size).T:
        numbers = 2 * numbers + bit
    return numbers


def _holds(packing: memoryview, data: memoryview, count: int, headers_only: bool) -> bool:
    template, bits = octets(packing, 10, 11), octets(packing, 20)
    if not count or not (bits or len(data)):
        return True  # All cells are missing, or equal.
    if template == _SIMPLE:
        return bits <= _WIDEST and count * bits <= 8 * len(data)
    if template in (_GROUPS, _DIFFERENCED_GROUPS):
        return _groups_fit(packing, data, count, headers_only)
    if template == _JPEG and bits and data[:4] == _JPEG_START:
        right, bottom, left, top = (octets(data, at, at + 3) for at in (9, 13, 17, 21))
        return right > left and (right - left) * (bottom - top) == count
    if template == _PNG and bits:
        depth = octets(data, 25) * _PNG_CHANNELS.get(octets(data, 26), 0)
        return octets(data, 17, 20) * octets(data, 21, 24) == count and depth == -(-bits // 8) * 8
    return True


def _groups_fit(packing: memoryview, data: memoryview, count: int, headers_only: bool) -> bool:
    """The data holds first values, then each group's base, width and length, then the groups."""
    groups = octets(packing, 32, 35)
    sizes = [octets(packing, at) for at in (20, 37, 47)]
    order, first_bytes = octets(packing, 48), octets(packing, 49)
    starts = [(order + 1) * first_bytes if order else 0]
    for size in sizes:
        starts.append(starts[-1] + -(-groups * size // 8))
    if groups > count or max(*sizes, 8 * first_bytes) > _WIDEST or starts[-1] > len(data):
        return False
    if headers_only or not groups:
        return True
    widths, lengths = (
        _numbers(data[start:], groups, size)
        for start, size in zip(starts[1:3], sizes[1:], strict=True)
    )
    widths += octets(packing, 36)
    lengths = lengths * octets(packing, 42) + octets(packing, 38, 41)
    lengths[-1] = octets(packing, 43, 46)
    room = 8 * (len(data) - starts[-1])
    fits = widths.max() <= _WIDEST and (widths * lengths).sum() <= room
    return bool(fits and lengths.sum() == count)
