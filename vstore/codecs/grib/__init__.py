"""The codec `vstore.grib`.

A chunk runs from the start of a message to the end of one of its fields, and means that field.
So one array can hold fields from any place in their messages.
"""

from collections.abc import Buffer

import numpy as np

from vstore.codecs.grib import framing, library
from vstore.codecs.grib.soundness import require_sound
from vstore.codecs.odim import NO_ECHO_DBZ
from vstore.schema.values import Array

# For other packings, ecCodes' float32 path is absent or rounds more than once.
_EXACT_IN_FLOAT32 = ("grid_simple", "grid_ccsds")
_LARGEST_DIRECT_SCALE = 37
"""A larger power of ten overflows float32."""


def decode_into(
    data: Buffer,
    out: Array,
    *,
    missing: float | None = None,
    no_coverage: float | None = None,
    no_echo: float | None = None,
) -> None:
    """Fill `out` with the field's rows in the file's order. Missing cells are NaN.

    The settings are numbers that a product uses as codes, although its messages do not say so.
    """
    _decode(data, out)
    for code, value in ((missing, np.nan), (no_coverage, np.nan), (no_echo, NO_ECHO_DBZ)):
        if code is not None:
            np.copyto(out, value, where=out == code)


def _decode(data: Buffer, out: Array) -> None:
    field = framing.last_field(memoryview(data).cast("B"))
    require_sound(field)
    with library.opened(field) as message:
        if (cells := message.size("values")) != out.size:
            raise ValueError(f"its GRIB field has {cells:,} cells, not {out.size:,}")
        # The default, 9999, is also a real height.
        message.set("missingValue", np.nan)
        is_direct = out.dtype == "f4" and _is_exact_in_float32(message)
        values = _in_rows(message, message.array("values", np.float32 if is_direct else float))
    with np.errstate(over="ignore"):
        np.copyto(out.reshape(values.shape), values, casting="same_kind")


def _is_exact_in_float32(message: library.Message) -> bool:
    if message.text("packingType") not in _EXACT_IN_FLOAT32:
        return False
    factors = (message.integer(f"{base}ScaleFactor") or 0 for base in ("binary", "decimal"))
    return max(map(abs, factors)) <= _LARGEST_DIRECT_SCALE


def _in_rows(message: library.Message, values: Array) -> Array:
    """ecCodes gives cells as they were scanned: maybe by column, and every second line mirrored."""
    by_column = message.integer("jPointsAreConsecutive")
    is_alternating = message.integer("alternativeRowScanning")
    shape = message.rectangle() if by_column or is_alternating else None
    if shape is None:
        return values
    lines = values.reshape(shape[::-1] if by_column else shape)
    if is_alternating:
        lines[1::2] = lines[1::2, ::-1]
    return lines.T if by_column else lines
