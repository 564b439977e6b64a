"""The codec `vstore.radolan`: from a whole RADOLAN file to signed counts without their flags."""

from collections.abc import Buffer

import numpy as np

from vstore.schema.values import Array

NO_DATA = -(2**15)
"""The count of a cell that has no value."""
END_OF_HEADER = b"\x03"
LONGEST_HEADER = 1 << 12

_COUNT, _MISSING, _NEGATIVE, _CLUTTER = 0x0FFF, 0x2000, 0x4000, 0x8000
# A cell that is flagged as clutter has either a real count or this mark in its place.
_CLUTTER_MARK = _CLUTTER | 2490
_BYTE_CLUTTER, _BYTE_MISSING = 249, 250


def decode_into(data: Buffer, out: Array, *, cell_bytes: int) -> None:
    """Fill `out`, which is int16, from a file whose cells have one byte or two."""
    whole = memoryview(data).cast("B")
    start = bytes(whole[:LONGEST_HEADER]).find(END_OF_HEADER) + 1
    if not start or len(whole) - start != out.size * cell_bytes:
        raise ValueError(f"it is no RADOLAN field of {out.size:,} cells")
    cells = np.frombuffer(whole[start:], "u1" if cell_bytes == 1 else "<u2").reshape(out.shape)
    if cell_bytes == 1:
        out[...] = cells
        np.copyto(out, NO_DATA, where=(cells == _BYTE_CLUTTER) | (cells == _BYTE_MISSING))
        return
    np.bitwise_and(cells, _COUNT, out=out, casting="unsafe")
    np.copyto(out, NO_DATA, where=(cells & _MISSING).astype(bool))
    if cells.max() >= _NEGATIVE:
        np.negative(out, out=out, where=cells & (_NEGATIVE | _MISSING) == _NEGATIVE)
        np.copyto(out, NO_DATA, where=cells & (_CLUTTER | _COUNT) == _CLUTTER_MARK)
