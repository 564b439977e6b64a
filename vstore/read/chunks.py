"""What happens to single chunks: decoding them, copying their pieces, and packing them to keep."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from vstore.errors import SourceError, StoreError
from vstore.read import decode
from vstore.read.cache import Entry
from vstore.read.index import StoredArray
from vstore.read.plan import Piece
from vstore.read.prefetch import Resources, Stored
from vstore.read.tiles import Tiles, may_compress
from vstore.schema.layout import Coding
from vstore.schema.values import Array, Fingerprint
from vstore.storage.snapshot import Chunk, Reference, Snapshot

_STACK_BYTES, _DIRECT_BYTES = 1 << 18, 1 << 22
"""So much is decoded at once, and is still in the processor's cache when it is copied or masked."""
_FEW_PIECES = 8
"""Up to so many, it is cheaper to mask the pieces than their chunk."""


class Decoding:
    """Turns the stored bytes of some chunks of an array into their pieces and cache entries."""

    def __init__(
        self,
        resources: Resources,
        array: StoredArray,
        stored: Mapping[int, Stored],
        pieces: Mapping[int, list[Piece]],
        keeps: bool,
        decoded: bool,
    ) -> None:
        """`keeps` is whether the cache in memory is to have them. The disk cache decides alone."""
        self._resources, self._array, self._stored, self._pieces = resources, array, stored, pieces
        self._keeps, disk = keeps, resources.disk
        self._disk = disk if disk and disk.folder.wants_more() else None
        self._early = array.early_coding if decoded else None
        self._late = array.late_coding if decoded else None

    def complete(self) -> None:
        array, direct = self._array, {}
        if decode.decodes_singly(array.entry.layout) and not self._late:
            for chunk, pieces in self._pieces.items():
                if (out := direct_output(array, pieces)) is not None:
                    direct[chunk] = out
        for outs in itertools.batched(direct.items(), max(1, _DIRECT_BYTES // array.chunk_bytes)):
            self._decode_directly(dict(outs))
        others = (chunk for chunk in self._pieces if chunk not in direct)
        for chunks in itertools.batched(others, max(1, _STACK_BYTES // array.chunk_bytes)):
            self._decode_and_copy(chunks)

    def _decode_directly(self, outs: Mapping[int, Array]) -> None:
        stored = [self._stored[chunk] for chunk in outs]
        _decode_into(self._resources.snapshot, self._array, stored, list(outs.values()))
        if self._early:
            for out in outs.values():
                self._early.decode_into(out, out)
        self._keep(outs.items())

    def _decode_and_copy(self, chunks: Sequence[int]) -> None:
        stored, late = [self._stored[chunk] for chunk in chunks], self._late
        stack = decode_stack(self._resources.snapshot, self._array, stored)
        takes_little = len(chunks) == 1 and len(self._pieces[chunks[0]]) <= _FEW_PIECES
        if self._early and takes_little and not (self._keeps or self._disk):
            late = self._early
        elif self._early:
            self._early.decode_into(stack, stack)
        self._keep(zip(chunks, stack, strict=True))
        if late and len(chunks) > 1:
            stack, late = late.decode(stack), None
        for values, pieces in zip(stack, map(self._pieces.__getitem__, chunks), strict=True):
            copy_pieces(values, pieces, late)

    def _keep(self, decoded: Iterable[tuple[int, Array]]) -> None:
        if not (self._keeps or self._disk):
            return
        array, entries = self._array, []
        for chunk, values in decoded:
            place, _ = self._stored[chunk]
            tiles = compressed(array, values, place, self._pieces[chunk][0][1])
            if self._disk and (key := self._disk.key(array, place)):
                self._disk.save(array, key, tiles or values)
            if self._keeps:
                entries.append((chunk, Entry(tiles or self._copy(values), file_of(place))))
        self._resources.cache.put(entries)

    def _copy(self, values: Array) -> Array:
        copy = self._resources.buffers.empty(values.shape, values.dtype)
        copy[...] = values
        return copy


def file_of(place: Chunk) -> Fingerprint | None:
    return place.file if isinstance(place, Reference) else None


def decode_stack(snapshot: Snapshot, array: StoredArray, stored: Sequence[Stored]) -> Array:
    """Stored values as (chunk, *chunk_shape), which are valid until this thread's next call."""
    layout, (_, first) = array.entry.layout, stored[0]
    is_plain = not (layout.codecs or array.early_coding or array.dtype.hasobject)
    if is_plain and len(stored) == 1 and first is not None:
        values = np.frombuffer(first, "u1")
        if len(values) == array.chunk_bytes:
            return array.in_order(values.view(array.dtype))
    if array.dtype.hasobject:
        stack = np.empty(len(stored) * math.prod(array.chunk_shape), array.dtype)
    else:
        stack = decode.scratch("chunks", len(stored) * array.chunk_bytes).view(array.dtype)
    _decode_into(snapshot, array, stored, stack.reshape(len(stored), -1))
    return array.in_order(stack)


def _decode_into(
    snapshot: Snapshot, array: StoredArray, stored: Sequence[Stored], out: Array | list[Array]
) -> None:
    try:
        decode.decode_into(array.entry.layout, array.blank, [data for _, data in stored], out)
    except decode.CorruptChunkError as error:
        place, _ = stored[error.index]
        kind = SourceError if isinstance(place, Reference) else StoreError
        raise kind(
            f"Cannot decode {snapshot.describe(place)}: {error}. "
            "It is corrupt: restore it from a good copy."
        ) from None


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
