"""What happens to single chunks: decoding them, copying their pieces, and packing them to keep."""

from collections.abc import Sequence

import numpy as np

from vstore.errors import SourceError, StoreError
from vstore.read import decode
from vstore.read.index import StoredArray
from vstore.read.plan import Piece
from vstore.read.prefetch import Stored
from vstore.read.tiles import Tiles, may_compress
from vstore.schema.layout import Coding
from vstore.schema.values import Array
from vstore.storage.snapshot import Chunk, Reference, Snapshot


def decode_stack(
    snapshot: Snapshot, array: StoredArray, stored: Sequence[Stored], out: Array | None = None
) -> Array:
    """Stored values as (chunk, *chunk_shape): in `out`, or else valid until the next call."""
    layout, (_, first) = array.entry.layout, stored[0]
    is_plain = not (layout.codecs or array.early_coding or array.dtype.hasobject)
    if is_plain and out is None and len(stored) == 1 and first is not None:
        values = np.frombuffer(first, "u1")
        if len(values) == array.chunk_bytes:
            return array.in_order(values.view(array.dtype).reshape(1, *layout.chunk_shape))
    if out is None and array.dtype.hasobject:
        out = np.empty(len(stored) * array.chunk_bytes // array.dtype.itemsize, array.dtype)
    elif out is None:
        out = decode.scratch("chunks", len(stored) * array.chunk_bytes).view(array.dtype)
    stack = out.reshape(len(stored), *layout.chunk_shape)
    try:
        decode.decode_into(layout, array.blank, [data for _, data in stored], stack)
    except decode.CorruptChunkError as error:
        place, _ = stored[error.index]
        kind = SourceError if isinstance(place, Reference) else StoreError
        raise kind(
            f"Cannot decode {snapshot.describe(place)}: {error}. "
            "It is corrupt: restore it from a good copy."
        ) from None
    return array.in_order(stack)


def direct_output(array: StoredArray, pieces: Sequence[Piece]) -> Array | None:
    """The output of a chunk's only piece, if the chunk can be decoded straight into it."""
    out = pieces[0][0]
    fits = out.shape == array.chunk_shape and out.dtype == array.dtype and out.flags.c_contiguous
    return out if fits and len(pieces) == 1 and array.is_in_order else None


def copy_pieces(values: Array | Tiles, pieces: Sequence[Piece], coding: Coding | None) -> None:
    """Fill the pieces from their chunk. `coding` is what is still to be done to its values."""
    if not isinstance(values, Tiles):
        for out, source in pieces:
            if coding is None:
                out[...] = values[source]
            else:
                coding.decode_into(values[source], out)
        return
    dtype = values.tiling.dtype
    for out, source in pieces:
        if coding is None:
            values.expand(source, out)
        else:
            packed = np.ndarray(
                out.shape, dtype, decode.scratch("packed", out.size * dtype.itemsize)
            )
            values.expand(source, packed)
            coding.decode_into(packed, out)


def compressed(
    array: StoredArray, values: Array, place: Chunk, source: tuple[slice, ...]
) -> Tiles | None:
    """Tiles, where they pay. They are cut to suit reads such as that of the part `source`."""
    if not may_compress(array.entry.layout, place.length if isinstance(place, Reference) else None):
        return None
    is_crop = 3 * (source[-1].stop - source[-1].start) < 2 * values.shape[-1]
    return Tiles.compress(values, array.tilings[is_crop])
