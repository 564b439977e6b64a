"""The codec `vstore.tiff`: one strip or tile of a TIFF file, as bands of rows."""

import base64
from collections.abc import Buffer, Callable

import numpy as np
from imagecodecs import (
    deflate_decode,
    delta_decode,
    floatpred_decode,
    jpeg8_decode,
    lerc_decode,
    lzma_decode,
    lzw_decode,
    packbits_decode,
    zstd_decode,
)

from vstore.codecs.odim import STORED_TYPES
from vstore.schema.values import Array

EMPTY_BYTES = 3
"""A sparse file leaves chunks out. Their references name this much of the file's signature."""

_EMPTY = (b"II*", b"II+", b"MM\0")
_DIFFERENCES, _FLOAT_DIFFERENCES = 2, 3
_EXPANDERS: dict[str, Callable[..., Buffer]] = {
    "none": lambda data, out: data,
    "deflate": deflate_decode,
    "lzma": lzma_decode,
    "lzw": lzw_decode,
    "packbits": packbits_decode,
    "zstd": zstd_decode,
}
_COMPRESSIONS = {*_EXPANDERS, "jpeg", "lerc"}


def decode_into(
    data: Buffer,
    out: Array,
    *,
    compression: str,
    stored: str,
    bands: int,
    predictor: int,
    last_rows: int,
    empty: str,
    band: int | None = None,
    jpeg_colours: str = "",
    jpeg_tables: str = "",
) -> None:
    """Fill `out` from a chunk whose cells each have `bands` numbers of the dtype `stored`.

    `out` takes all these bands, or only `band`. The last strip may have just `last_rows` rows.
    Cells that the file leaves out get the number `empty`.
    """
    if stored not in STORED_TYPES or compression not in _COMPRESSIONS:
        raise ValueError(f"{compression!r} of {stored!r} is no form of TIFF's")
    chunk, dtype = memoryview(data).cast("B"), np.dtype(stored)
    rows, columns = out.shape[-2:]
    row_bytes = columns * bands * dtype.itemsize
    is_raw_rows = compression == "none" and len(chunk) in (rows * row_bytes, last_rows * row_bytes)
    if len(chunk) == EMPTY_BYTES and bytes(chunk) in _EMPTY and not is_raw_rows:
        out[...] = out.dtype.type(empty)
        return
    try:
        if compression == "jpeg":
            cells = _jpeg(chunk, jpeg_colours, jpeg_tables)
        elif compression == "lerc":
            cells = _lerc(chunk)
        else:
            cells = np.frombuffer(_EXPANDERS[compression](chunk, out=rows * row_bytes), dtype)
    except RuntimeError as error:
        raise ValueError(str(error)) from None
    if cells.nbytes not in (rows * row_bytes, (last_rows or rows) * row_bytes):
        raise ValueError(f"it holds {cells.nbytes:,} bytes, not {rows * row_bytes:,}")
    cells = _unpredicted(cells.reshape(-1, columns, bands), predictor)
    planes = out.reshape(-1, rows, columns)
    planes[:, : len(cells)] = cells.transpose(2, 0, 1) if band is None else cells[..., band]
    if len(cells) < rows:
        planes[:, len(cells) :] = 0


def _jpeg(chunk: memoryview, colours: str, tables: str) -> Array:
    wanted = "RGB" if colours == "YCbCr" else colours
    shared = base64.b64decode(tables) or None
    return np.asarray(jpeg8_decode(chunk, tables=shared, colorspace=colours, outcolorspace=wanted))


def _lerc(chunk: memoryview) -> Array:
    """LERC keeps NaN as a mask beside the values. With several masks, bands come first."""
    cells, masks = lerc_decode(chunk, masks=True)
    if masks is not None and cells.dtype.kind == "f":
        cells[~masks.astype(bool)] = np.nan
    is_by_band = masks is not None and masks.ndim == 3
    return np.asarray(np.moveaxis(cells, 0, -1) if is_by_band else cells)


def _unpredicted(cells: Array, predictor: int) -> Array:
    if predictor not in (_DIFFERENCES, _FLOAT_DIFFERENCES):
        return cells
    native = cells.dtype.newbyteorder("=")
    if predictor == _FLOAT_DIFFERENCES:
        # Its bytes are sorted by significance, in files of either byte order.
        return floatpred_decode(cells.view(native).copy(), axis=-2)
    counts = cells.astype(native).view(f"u{native.itemsize}")
    return delta_decode(counts, axis=-2, out=counts).view(native)
