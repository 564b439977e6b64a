"""Decoded chunks that compress well, such as rain, as LZ4 tiles of which a crop expands few.

A chunk is cut along its last dimension into *strips*, and the bytes of each strip into *blocks*,
which are compressed one by one. Blocks are framed as HDF5's LZ4 filter frames them, so any choice
of them is expanded by a single call.
"""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from imagecodecs import lz4h5_decode, lz4h5_encode

from vstore.read.decode import scratch
from vstore.schema.layout import STRING, Layout
from vstore.schema.values import Array

_SMALLEST_TO_COMPRESS, _LARGEST_TO_COMPRESS = 1 << 15, 1 << 30
_LEAST_RATIO = 3
_STRONGER_THAN_LZ4 = frozenset({"zlib", "gzip", "zstd", "blosc", "bz2"})
_TILE_WIDTH, _TILE_BYTES, _BAND_BYTES = 64, 1 << 13, 1 << 18
_FEWEST_TILES_IN_A_STRIP = 4
_MOST_CROPS_REMEMBERED = 64
_FEW_BYTES = 1 << 16
_FRAME_HEADER, _BLOCK_HEADER = struct.Struct(">QI"), struct.Struct(">I")


def may_compress(layout: Layout, stored_bytes: int | None) -> bool:
    """Whether LZ4 is worth a try on a chunk of this size in its file, if that is known."""
    if (
        layout.dtype == STRING
        or not _SMALLEST_TO_COMPRESS <= layout.chunk_bytes <= _LARGEST_TO_COMPRESS
    ):
        return False
    if stored_bytes is None or _STRONGER_THAN_LZ4.isdisjoint(layout.codecs):
        return True
    return stored_bytes * _LEAST_RATIO <= layout.chunk_bytes


class _Crop(NamedTuple):
    """How to expand one part of a chunk, which is the same in all frames of an item."""

    blocks: list[tuple[int, int]]
    """In each strip that it touches, the first and the one after the last."""
    header: bytes
    nbytes: int
    """Of those blocks, expanded."""
    skipped: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """With `skipped` and `shape`, they make a view of the expanded bytes as (strip, *part)."""
    copies: list[tuple[Any, Any]]
    """For each strip, an index into the output and one into that view."""


@dataclass(frozen=True)
class Tiling:
    """How the chunks of an array are cut."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    width: int
    """Of a strip, in cells."""
    strides: tuple[int, ...]
    """Within a strip, in bytes."""
    strip_bytes: int
    block_bytes: int
    blocks: int
    """In each strip."""
    _crops: dict[tuple[slice, ...], _Crop] = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, shape: tuple[int, ...], dtype: np.dtype[Any], *, for_crops: bool) -> Self:
        """Square tiles for crops. Otherwise one strip, which expands straight into an output."""
        rows = math.prod(shape[:-1]) * dtype.itemsize
        is_tall = rows * _TILE_WIDTH >= _FEWEST_TILES_IN_A_STRIP * _TILE_BYTES
        width = _TILE_WIDTH if for_crops and is_tall and shape[-1] > _TILE_WIDTH else shape[-1]
        block = min(_TILE_BYTES if for_crops else _BAND_BYTES, rows * width)
        sides = (*shape[:-1], width)
        strides = tuple(math.prod(sides[n + 1 :]) * dtype.itemsize for n in range(len(sides)))
        blocks = -(-rows * width // block)
        # Strips that are expanded together must each end with a whole block.
        strip_bytes = rows * width if width == shape[-1] else blocks * block
        return cls(shape, dtype, width, strides, strip_bytes, block, blocks)

    def byte_span(self, source: Sequence[slice]) -> tuple[int, int]:
        """The start and stop of the bytes of a strip that hold a part of it."""
        start, stop = 0, self.strides[-1]
        for part, stride in zip(source, self.strides, strict=True):
            start, stop = start + part.start * stride, stop + (part.stop - 1) * stride
        return start, stop

    def crop(self, source: tuple[slice, ...]) -> _Crop:
        crop = self._crops.get(source)
        if crop is None:
            if len(self._crops) >= _MOST_CROPS_REMEMBERED:
                self._crops.clear()
            crop = self._crops[source] = self._make_crop(source)
        return crop

    def _make_crop(self, source: tuple[slice, ...]) -> _Crop:
        left, right, width, block = source[-1].start, source[-1].stop, self.width, self.block_bytes
        strips = range(left // width, (right - 1) // width + 1)
        columns = [(max(left, n * width), min(right, (n + 1) * width)) for n in strips]
        within = slice(0, width)
        if len(strips) == 1:
            within = slice(left % width, left % width + right - left)
        start, stop = self.byte_span((*source[:-1], within))
        low, high = start // block, -(-stop // block)
        size = min(high * block, self.strip_bytes) - low * block
        copies = []
        for number, (a, b) in enumerate(columns):
            at = a % width - within.start
            copies.append(((..., slice(a - left, b - left)), (number, ..., slice(at, at + b - a))))
        return _Crop(
            blocks=[(n * self.blocks + low, n * self.blocks + high) for n in strips],
            header=_FRAME_HEADER.pack(size * len(strips), block),
            nbytes=size * len(strips),
            skipped=start - low * block,
            shape=(len(strips), *(part.stop - part.start for part in (*source[:-1], within))),
            strides=(size, *self.strides),
            copies=copies,
        )


@dataclass(slots=True)
class Tiles:
    """One compressed chunk, as a frame. Block n lies from `offsets[n]` to `offsets[n + 1]`."""

    tiling: Tiling
    offsets: memoryview
    data: memoryview

    @classmethod
    def compress(cls, chunk: Array, tiling: Tiling) -> Self | None:
        """None if that would save too little."""
        room, width = chunk.nbytes // _LEAST_RATIO, tiling.width
        # Encoding asks for room for the worst case, of which it touches little.
        work = scratch("compressed", room + 2 * tiling.strip_bytes + _BAND_BYTES).data
        header, size = _FRAME_HEADER.size, 0
        for left in range(0, chunk.shape[-1], width):
            # Each frame's header lands on the end of the strip before it, which is put back.
            covered = bytes(work[size : size + header])
            strip = _strip(chunk[..., left : left + width], tiling)
            frame = lz4h5_encode(strip, blocksize=tiling.block_bytes, out=work[size:])
            work[size : size + header] = covered
            size += len(frame) - header
            if size > room:
                return None
        strips = -(-chunk.shape[-1] // width)
        _FRAME_HEADER.pack_into(work, 0, strips * tiling.strip_bytes, tiling.block_bytes)
        data, offsets, at = bytes(work[: header + size]), [header], header
        while at < len(data):
            at += _BLOCK_HEADER.size + _BLOCK_HEADER.unpack_from(data, at)[0]
            offsets.append(at)
        return cls(
            tiling, memoryview(np.array(offsets, np.uint32).tobytes()).cast("I"), memoryview(data)
        )

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.offsets.nbytes

    def byte_span(self, source: tuple[slice, ...]) -> tuple[int, int]:
        """The start and stop of the stretch of `data` that holds a part of the chunk."""
        blocks = self.tiling.crop(source).blocks
        first = blocks[0][0]
        return self.offsets[first] if first else 0, self.offsets[blocks[-1][1]]

    def expand(self, source: tuple[slice, ...], out: Array) -> None:
        """Copy a part of the chunk to `out`."""
        tiling, offsets, data = self.tiling, self.offsets, self.data
        blocks, header, nbytes, skipped, shape, strides, copies = tiling.crop(source)
        wanted = out.size * strides[-1]
        if (
            nbytes > 4 * (wanted + tiling.block_bytes * len(blocks))
            and max(shape[1:-2], default=1) > 1
        ):
            # Most of what lies between its planes is not wanted.
            self._expand_planes(source, out)
            return
        frame: bytes | memoryview = data
        if blocks[0] != (0, len(offsets) - 1):
            frame = b"".join([header, *[data[offsets[a] : offsets[b]] for a, b in blocks]])
        is_exact = nbytes == wanted and len(blocks) == 1
        if is_exact and out.dtype == tiling.dtype and out.flags.c_contiguous:
            lz4h5_decode(frame, out=out.reshape(-1).view("u1"))
            return
        # For a few tiles, a new object costs less than handing over a buffer.
        work = lz4h5_decode(frame, out=scratch("tiles", nbytes) if nbytes > _FEW_BYTES else None)
        values = np.ndarray(shape, tiling.dtype, work, skipped, strides)
        for target, part in copies:
            out[target] = values[part]

    def _expand_planes(self, source: tuple[slice, ...], out: Array) -> None:
        axis = next(axis for axis, count in enumerate(out.shape) if count > 1)
        for number, at in enumerate(range(source[axis].start, source[axis].stop)):
            plane = (*source[:axis], slice(at, at + 1), *source[axis + 1 :])
            self.expand(plane, out[(*[slice(None)] * axis, slice(number, number + 1))])


def _strip(values: Array, tiling: Tiling) -> Array:
    """The bytes of a strip, padded with zeros so that their size depends on nothing else."""
    if values.flags.c_contiguous and values.nbytes == tiling.strip_bytes:
        return values.reshape(-1).view("u1")
    strip = scratch("tiles", tiling.strip_bytes)
    cells = np.ndarray((*values.shape[:-1], tiling.width), tiling.dtype, strip)
    strip[cells.nbytes if cells.shape == values.shape else 0 :] = 0
    cells[..., : values.shape[-1]] = values
    return strip
