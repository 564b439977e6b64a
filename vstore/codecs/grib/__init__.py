"""The codec `vstore.grib`.

A chunk runs from the start of a message to the end of one of its fields, and means that field.
So one array can hold fields from any place in their messages.
"""

from collections.abc import Buffer

import numpy as np

from vstore.codecs.grib import framing, library
from vstore.codecs.grib.packed import unpack_field
from vstore.codecs.grib.soundness import require_sound
from vstore.codecs.grib.unpacking import LARGEST_FLOAT32_SCALE, Scan, unpack_into
from vstore.codecs.odim import NO_ECHO_DBZ
from vstore.schema.values import Array

# For other packings, ecCodes' float32 path is absent or rounds more than once.
_WITH_FLOAT32_PATH = ("grid_simple", "grid_ccsds")
_ROUNDING = 1e-6
"""A decimal scale can move a code by a few units in its last place."""


def decode_into(
    data: Buffer,
    out: Array,
    *,
    missing: float | None = None,
    no_coverage: float | None = None,
    no_echo: float | None = None,
    packed: str = "",
) -> None:
    """Fill `out` with the field's rows in the file's order. Missing cells are NaN.

    The numbers are those that a product uses as codes, although its messages do not say so.
    `packed` is "gzip" or "bz2" for the chunks of a file that is packed as a whole.
    """
    chunk = memoryview(unpack_field(packed, data)[1] if packed else data).cast("B")
    if out.dtype != np.float32 or not unpack_into(chunk, out):
        decode_by_eccodes(framing.last_frame(chunk).message(framing.reader_of(chunk)), out)
    for code, value in ((missing, np.nan), (no_coverage, np.nan), (no_echo, NO_ECHO_DBZ)):
        if code is not None:
            margin = abs(code) * _ROUNDING
            np.copyto(out, value, where=(out >= code - margin) & (out <= code + margin))


def decode_by_eccodes(field: memoryview, out: Array) -> None:
    """`field` is a message of one field, in any packing that ecCodes knows."""
    require_sound(field)
    with library.opened(field) as message:
        if (cells := message.size("values")) != out.size:
            raise ValueError(f"its GRIB field has {cells:,} cells, not {out.size:,}")
        # The default, 9999, is also a real height.
        message.set("missingValue", np.nan)
        is_direct = out.dtype == "f4" and _has_float32_path(message)
        values = _in_rows(message, message.array("values", np.float32 if is_direct else float))
    with np.errstate(over="ignore"):
        np.copyto(out.reshape(values.shape), values, casting="same_kind")


def _has_float32_path(message: library.Message) -> bool:
    if message.text("packingType") not in _WITH_FLOAT32_PATH:
        return False
    factors = (message.integer(f"{base}ScaleFactor") or 0 for base in ("binary", "decimal"))
    return max(map(abs, factors)) <= LARGEST_FLOAT32_SCALE


def _in_rows(message: library.Message, values: Array) -> Array:
    """ecCodes gives cells as they were scanned: maybe by column, and every second line mirrored."""
    by_column = message.integer("jPointsAreConsecutive")
    is_alternating = message.integer("alternativeRowScanning")
    shape = message.rectangle() if by_column or is_alternating else None
    if shape is None:
        return values
    return Scan(*shape, bool(by_column), bool(is_alternating)).in_rows(values)
