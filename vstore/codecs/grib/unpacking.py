"""Decoding GRIB's common packings without ecCodes, whose set-up costs a millisecond a field.

The values are ecCodes' own, bit for bit. A field that is unusual or unsound is left to ecCodes
and the checks before it. Octets are numbered from 1, as in the tables of GRIB.
"""

import math
import struct
from typing import NamedTuple

import numpy as np

from vstore.codecs.grib import integers
from vstore.codecs.grib.framing import last_sections, octets, signed
from vstore.codecs.grib.integers import Integers
from vstore.schema.values import Array

LARGEST_FLOAT32_SCALE = 37
"""A larger power of ten overflows float32."""

_SIMPLE, _GROUPS, _DIFFERENCED_GROUPS, _PNG, _CCSDS = 0, 2, 3, 41, 42
_GRID, _PACKING = struct.Struct(">6xIBxH"), struct.Struct(">5xIHfHHBx")
_OWN_BITMAP, _NO_BITMAP = 0, 255
_BY_COLUMN, _ALTERNATING = 0x20, 0x10
_SCANNING_OCTET = {0: 72, 1: 72, 40: 72, 41: 72, 10: 60, 20: 65, 30: 65, 31: 65, 90: 64, 140: 64}
"""By the template of a grid in edition 2."""
_GRIDS_WITHOUT_ROWS = (101, 150)
_GRIDS_OF_EDITION_1 = (0, 1, 3, 4, 5, 10, 14)
_ROWS_DIFFER = 0xFFFF
_LARGE_SECTION = 1 << 22
"""Padding may follow the data of edition 1. Only in a large message is its length no guide."""
_BINARY_SCALES = range(-100, 61)
_REFERENCES = (1.2e-38, 1e37)
"""With these and `_BINARY_SCALES`, the terms of a value are normal numbers in float32."""
_FLOAT32_BITS = 24
_CELLS_AT_ONCE = 1 << 16


class Scan(NamedTuple):
    """How cells were scanned, where that was not row by row."""

    rows: int
    columns: int
    by_column: bool
    is_alternating: bool

    def in_rows(self, values: Array) -> Array:
        shape = (self.columns, self.rows) if self.by_column else (self.rows, self.columns)
        lines = values.reshape(shape)
        if self.is_alternating:
            lines[1::2] = lines[1::2, ::-1]
        return lines.T if self.by_column else lines


class _Field(NamedTuple):
    """A value is `(reference + integer * 2**binary) / 10**decimal`."""

    integers: Integers
    reference: float
    binary: int
    decimal: int
    has_float32_factor: bool
    """For simple and CCSDS packing, ecCodes rounds the power of ten to float32."""
    bitmap: Array | None
    scan: Scan | None = None


def unpack_into(chunk: memoryview, out: Array) -> bool:
    """Fill the float32 `out` with the chunk's field, or say that ecCodes has to."""
    edition, sections = last_sections(chunk)
    field = (_edition_1 if edition == 1 else _edition_2)(sections, out.size)
    if field is None:
        return False
    if field.integers.present is None and field.bitmap is None and field.scan is None:
        _scale(field, out.reshape(-1))
        return True
    values = np.empty(len(field.integers.values), "f4")
    _scale(field, values)
    for mask in (field.integers.present, field.bitmap):
        if mask is not None:
            spread = np.full(len(mask), np.nan, "f4")
            spread[mask] = values
            values = spread
    values = field.scan.in_rows(values) if field.scan else values
    out.reshape(values.shape)[...] = values
    return True


def _is_ordinary(reference: float, binary: int, decimal: int) -> bool:
    is_normal = not reference or _REFERENCES[0] < abs(reference) < _REFERENCES[1]
    return is_normal and binary in _BINARY_SCALES and abs(decimal) <= LARGEST_FLOAT32_SCALE


def _bitmap(section: memoryview, cells: int) -> Array:
    return np.unpackbits(np.frombuffer(section[6:], "u1"), count=cells).view(bool)


def _edition_1(sections: list[memoryview], cells: int) -> _Field | None:
    product, *optional, data = sections
    if len(product) < 28 or not product[7] & 0x80 or len(grid := optional[0]) < 28:
        return None
    if grid[5] not in _GRIDS_OF_EDITION_1 or grid[27] & (_BY_COLUMN | _ALTERNATING):
        return None
    columns, rows = octets(grid, 7, 8), octets(grid, 9, 10)
    if columns != _ROWS_DIFFER and rows * columns != cells:
        return None
    count, bitmap = cells, None
    if len(optional) == 2:
        section = optional[1]
        if len(section) < 6 or octets(section, 5, 6) or 8 * len(section[6:]) - section[3] != cells:
            return None
        bitmap = _bitmap(section, cells)
        count = int(np.count_nonzero(bitmap))
    binary, decimal = signed(octets(data, 5, 6)), signed(octets(product, 27, 28))
    if len(data) < _LARGE_SECTION:
        data = data[: max(octets(data, 1, 3), 11)]
    # The reference is one of IBM's floats, whose exponent is of 16.
    fraction = math.ldexp(octets(data, 8, 10), 4 * ((data[6] & 0x7F) - 64) - 24)
    scales = -fraction if data[6] & 0x80 else fraction, binary, decimal
    (other_packing, unused), bits = divmod(data[3], 16), data[10]
    # No count of values is stated: it follows from the length. Integer data packs like floats.
    if other_packing & ~2 or not bits or (8 * len(data[11:]) - unused) // bits != count:
        return None
    found = integers.simple(data[11:], count, bits) if count and _is_ordinary(*scales) else None
    return found and _Field(found, *scales, True, bitmap)


def _edition_2(sections: list[memoryview], cells: int) -> _Field | None:
    *_, grid, _, packing, section, data = sections
    if len(grid) < _GRID.size or len(packing) < _PACKING.size or len(section) < 6:
        return None
    (stated, has_row_lengths, template), scan = _GRID.unpack_from(grid), None
    if stated != cells:
        return None
    if template not in _GRIDS_WITHOUT_ROWS:
        if len(grid) < _SCANNING_OCTET.get(template, math.inf):
            return None
        if (mode := grid[_SCANNING_OCTET[template] - 1]) & (_BY_COLUMN | _ALTERNATING):
            rows, columns = octets(grid, 35, 38), octets(grid, 31, 34)
            if rows * columns != cells or has_row_lengths:
                return None
            scan = Scan(rows, columns, bool(mode & _BY_COLUMN), bool(mode & _ALTERNATING))
    count, bitmap = cells, None
    if section[5] == _OWN_BITMAP and cells <= 8 * len(section[6:]):
        bitmap = _bitmap(section, cells)
        count = int(np.count_nonzero(bitmap))
    elif section[5] != _NO_BITMAP:
        return None
    stated, template, reference, binary, decimal, bits = _PACKING.unpack_from(packing)
    scales = reference, signed(binary), signed(decimal)
    if not count or stated != count or not _is_ordinary(*scales):
        return None
    found = _integers(template, packing, data[5:], count, bits)
    return found and _Field(found, *scales, template in (_SIMPLE, _CCSDS), bitmap, scan)


def _integers(
    template: int, packing: memoryview, data: memoryview, count: int, bits: int
) -> Integers | None:
    if template == _SIMPLE:
        return integers.simple(data, count, bits)
    if template == _CCSDS:
        return integers.ccsds(packing, data, count)
    if template in (_GROUPS, _DIFFERENCED_GROUPS):
        order = octets(packing, 48) if template == _DIFFERENCED_GROUPS else 0
        return integers.grouped(packing, data, count, order)
    return integers.png(packing, data, count) if template == _PNG else None


def _decimal_factor(field: _Field) -> float:
    """ecCodes takes the power of ten one factor at a time, and rounds at each."""
    is_single = field.has_float32_factor and abs(field.binary) <= LARGEST_FLOAT32_SCALE
    factor = np.float32(1) if is_single else np.float64(1)
    for _ in range(abs(field.decimal)):
        factor = factor / 10 if field.decimal > 0 else factor * 10
    return float(factor)


def _scale(field: _Field, out: Array) -> None:
    numbers, step = field.integers.values, math.ldexp(1, field.binary)
    if not field.decimal and field.integers.bits <= _FLOAT32_BITS:
        # Both terms are exact in float32, so their sum rounds as it would by way of float64.
        out[...] = numbers
        out *= step
        out += field.reference
        return
    factor, room = _decimal_factor(field), np.empty(min(len(out), _CELLS_AT_ONCE))
    with np.errstate(over="ignore"):
        for start in range(0, len(out), _CELLS_AT_ONCE):
            part = slice(start, start + _CELLS_AT_ONCE)
            values = room[: len(out) - start]
            values[...] = numbers[part]
            if field.binary:
                values *= step
            values += field.reference
            values *= factor
            out[part] = values
