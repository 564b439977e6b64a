"""The codec `vstore.odim`: an HDF5 chunk of a composite, in which `undetect` is a code for no echo.

CF attributes can mask a code, but cannot turn it into a number.
"""

from collections.abc import Buffer

import numpy as np

from vstore.schema.values import Array

NO_ECHO_DBZ = -32.0
"""The reflectivity of a cell that a radar sees and finds empty."""

STORED_TYPES = {
    order + name
    for order in "<>|"
    for name in ("i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8")
}


def decode_into(
    data: Buffer,
    out: Array,
    *,
    stored: str,
    undetect: float | str,
    nodata: float | str | None = None,
    outside: float | str | None = None,
    gain: float = 1.0,
    offset: float = 0.0,
    no_echo: float = 0.0,
    shuffled: bool = False,
) -> None:
    """Fill the floats of `out` from inflated bytes, which are numbers of the dtype `stored`.

    Cells with the code `undetect` get the value `no_echo`; `nodata` and `outside` become NaN.
    A code that is not finite is a text.
    """
    if stored not in STORED_TYPES:
        raise ValueError(f"{stored!r} is no type of ODIM's")
    raw = np.frombuffer(data, "u1")
    if shuffled:
        raw = raw.reshape(np.dtype(stored).itemsize, -1).T.ravel()
    cells = raw.view(stored).reshape(out.shape)
    out[...] = cells
    if (gain, offset) != (1, 0):
        out *= gain
        out += offset
    np.copyto(
        out, no_echo, where=np.isnan(cells) if undetect == "nan" else cells == float(undetect)
    )
    for code in (nodata, outside):
        if code is not None:
            np.copyto(out, np.nan, where=cells == float(code))
