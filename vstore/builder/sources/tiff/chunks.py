"""A TIFF's strips or tiles as the chunks of an array."""

import base64
import math
from typing import Any

import numpy as np
from msgspec.structs import replace

from vstore.builder.sources.tiff.bands import no_data
from vstore.codecs.tiff import EMPTY_BYTES
from vstore.schema.layout import FieldCodec, Layout
from vstore.schema.records import unreadable
from vstore.schema.values import Array, Attrs

_COMPRESSIONS = {
    1: "none",
    5: "lzw",
    7: "jpeg",
    8: "deflate",
    32773: "packbits",
    32946: "deflate",
    34887: "lerc",
    34925: "lzma",
    50000: "zstd",
}
_ZARR_CODECS = {"none": (), "deflate": ("zlib",), "zstd": ("zstd",)}
_INTERLEAVED = 1
_JPEG_COLOURS = {1: "GRAYSCALE", 2: "RGB", 6: "YCbCr"}
"""By photometric interpretation."""
_LARGEST_CHUNK = 1 << 31


def _interleaved_bands(page: Any) -> int:
    return int(page.samplesperpixel) if page.planarconfig == _INTERLEAVED else 1


def _jpeg_colours(page: Any) -> str:
    colours = _JPEG_COLOURS.get(page.photometric, "")
    fits = _interleaved_bands(page) == (1 if colours == "GRAYSCALE" else 3)
    return colours if fits and page.bitspersample == 8 else ""


def can_be_referenced(page: Any) -> bool:
    compression = _COMPRESSIONS.get(page.compression)
    if compression == "jpeg":
        return bool(_jpeg_colours(page))
    is_whole_bytes = page.bitspersample == 8 * page.dtype.itemsize and page.fillorder == 1
    has_predictor = page.predictor in (1, 2) or (page.predictor == 3 and page.dtype.kind == "f")
    return bool(compression and is_whole_bytes and has_predictor and not page.is_subsampled)


def _sides(page: Any) -> tuple[int, int]:
    if page.is_tiled:
        return page.tilelength, page.tilewidth
    return min(page.rowsperstrip, page.imagelength), page.imagewidth


def spans_of(page: Any, file_size: int) -> Array:
    """Offset and length by plane, row and column. The length of a sparse chunk is 0."""
    (rows, columns), bands = _sides(page), _interleaved_bands(page)
    if not 0 < rows * columns * bands * page.dtype.itemsize < _LARGEST_CHUNK:
        raise unreadable(f"its strips or tiles have {rows:,} x {columns:,} cells")
    shape = (
        page.samplesperpixel // bands,
        -(-page.imagelength // rows),
        -(-page.imagewidth // columns),
    )
    if {len(page.dataoffsets), len(page.databytecounts)} != {math.prod(shape)}:
        raise unreadable("truncated or damaged: it does not list all its strips or tiles")
    spans = np.array([page.dataoffsets, page.databytecounts], "u8").T
    if spans.max() > file_size or spans.sum(axis=1).max() > file_size:
        raise unreadable(f"truncated: its strips or tiles end after its {file_size:,} bytes")
    has_place, has_length = (spans > 0).T
    # Old writers leave out the length of uncompressed data, which must not pass for sparse.
    if (has_length & ~has_place).any() or (
        page.compression == 1 and (has_place > has_length).any()
    ):
        raise unreadable("damaged: a strip or tile lacks its place or its length")
    return spans.astype("i8").reshape(*shape, 2)


def _joined_strips(page: Any, spans: Array) -> Array | None:
    """One span for each plane, if its uncompressed strips follow one another."""
    offsets, lengths = spans[:, :, 0, 0], spans[:, :, 0, 1]
    size = page.imagelength * page.imagewidth * page.dtype.itemsize
    strip = _sides(page)[0] * page.imagewidth * page.dtype.itemsize
    if (np.diff(offsets) != strip).any() or (lengths.sum(axis=1) != size).any():
        return None
    return np.stack([offsets[:, 0], lengths.sum(axis=1)], axis=-1)[:, None, None]


def chunks_of(
    page: Any, spans: Array, band: int | None, dims: tuple[str, ...]
) -> tuple[Layout, Array]:
    """The layout and spans of all bands, or of one without that dimension.

    Zarr's own codecs are used where they suffice, so that a reader need not have vstore.
    """
    stored = page.dtype.newbyteorder(page.parent.byteorder)
    bands, sides = _interleaved_bands(page), _sides(page)
    compression, empty = _COMPRESSIONS[page.compression], no_data(page)
    last_rows = 0 if page.is_tiled else page.imagelength % sides[0]
    is_plain = bands == 1 and page.predictor == 1 and stored.str[1:] != "f2"
    if is_plain and compression == "none" and not page.is_tiled:
        joined = _joined_strips(page, spans)
        if joined is not None:
            spans, sides, last_rows = joined, (page.imagelength, page.imagewidth), 0
    layout = Layout(stored.str, dims, (bands, *sides), None, 1, ())
    # A chunk that Zarr lacks is missing, but in a file without no-data a sparse one is zeros.
    is_sparse = spans[..., 1] == 0
    is_plain &= not last_rows and (empty is not None or not is_sparse.any())
    if is_plain and compression in _ZARR_CODECS:
        layout = replace(layout, codecs=_ZARR_CODECS[compression])
    else:
        settings: Attrs = {"compression": compression, "stored": stored.str, "bands": bands}
        settings |= {"predictor": int(page.predictor), "last_rows": last_rows}
        settings["empty"] = str(empty or 0)
        if band is not None and bands > 1:
            settings["band"] = band
        if compression == "jpeg":
            settings["jpeg_colours"] = _jpeg_colours(page)
            settings["jpeg_tables"] = base64.b64encode(page.jpegtables or b"").decode()
        dtype = "<f4" if stored.str[1:] == "f2" else stored.newbyteorder("<").str
        layout = replace(layout, dtype=dtype, codecs=(FieldCodec.of("vstore.tiff", **settings),))
        spans = np.where(is_sparse[..., None], (0, EMPTY_BYTES), spans)
    if band is None:
        return layout, spans
    return replace(layout, dims=layout.dims[1:], chunks=sides), spans[band // bands]
