"""Decoded chunks that compress well, such as rain, as LZ4 tiles of which a crop expands few.

A chunk is cut along its last dimension into *strips*, and the bytes of each strip into *blocks*,
which are compressed one by one. Blocks are framed as HDF5's LZ4 filter frames them, so any choice
of them is expanded by a single call.
"""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from imagecodecs import lz4h5_decode, lz4h5_encode

from vstore.read.decode import scratch
from vstore.schema.layout import STRING, Layout
from vstore.schema.values import Array

_SMALLEST_TO_COMPRESS = 1 << 15
_LEAST_RATIO = 3
_STRONGER_THAN_LZ4 = frozenset({"zlib", "gzip", "zstd", "blosc", "bz2"})
_TILE_WIDTH, _TILE_BYTES, _BAND_BYTES = 64, 1 << 13, 1 << 18
_FEWEST_TILES_IN_A_STRIP = 4
_FRAME_HEADER, _BLOCK_HEADER = struct.Struct(">QI"), struct.Struct(">I")


def may_compress(layout: Layout, stored_bytes: int | None) -> bool:
    """Whether LZ4 is worth a try on a chunk of this size in its file, if that is known."""
    if layout.dtype == STRING or layout.chunk_bytes < _SMALLEST_TO_COMPRESS:
        return False
    if stored_bytes is None or _STRONGER_THAN_LZ4.isdisjoint(layout.codecs):
        return True
    return stored_bytes * _LEAST_RATIO <= layout.chunk_bytes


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

    def reach(self, source: Sequence[slice]) -> tuple[range, int, int]:
        """The strips that hold a part of the chunk, and its first and last byte within them."""
        first = last = 0
        for part, stride in zip(source[:-1], self.strides, strict=False):
            first += part.start * stride
            last += (part.stop - 1) * stride
        start, stop, width = source[-1].start, source[-1].stop, self.width
        strips = range(start // width, (stop - 1) // width + 1)
        if len(strips) > 1:
            return strips, first, last + width * self.strides[-1] - 1
        left, itemsize = strips.start * width, self.strides[-1]
        return strips, first + (start - left) * itemsize, last + (stop - left) * itemsize - 1


@dataclass(frozen=True, slots=True)
class Tiles:
    """One compressed chunk. Block n lies in `data` from `offsets[n]` to `offsets[n + 1]`."""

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
        data, offsets, at = bytes(work[header : header + size]), [0], 0
        while at < size:
            at += _BLOCK_HEADER.size + _BLOCK_HEADER.unpack_from(data, at)[0]
            offsets.append(at)
        return cls(
            tiling, memoryview(np.array(offsets, np.int64).tobytes()).cast("q"), memoryview(data)
        )

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.offsets.nbytes

    def needed_bytes(self, source: Sequence[slice]) -> tuple[int, int]:
        """The start and stop of the stretch of `data` that holds a part of the chunk."""
        strips, first, last = self.tiling.reach(source)
        blocks, size = self.tiling.blocks, self.tiling.block_bytes
        start, stop = strips[0] * blocks + first // size, strips[-1] * blocks + last // size + 1
        return self.offsets[start], self.offsets[stop]

    def expand(self, source: tuple[slice, ...], out: Array) -> None:
        """Copy a part of the chunk to `out`."""
        tiling, offsets, data = self.tiling, self.offsets, self.data
        strips, first, last = tiling.reach(source)
        block, width = tiling.block_bytes, tiling.width
        if (last - first) * len(strips) > 4 * (out.size * tiling.strides[-1] + block * len(strips)):
            # Most of what lies between the first byte and the last is not wanted.
            for axis, count in enumerate(out.shape[:-2]):
                if count > 1:
                    return self._expand_planes(source, out, axis)
        low, high = first // block, last // block + 1
        size = min(high * block, tiling.strip_bytes) - low * block
        parts: list[bytes | memoryview] = [_FRAME_HEADER.pack(size * len(strips), block)]
        for at in range(strips.start * tiling.blocks, strips.stop * tiling.blocks, tiling.blocks):
            parts.append(data[offsets[at + low] : offsets[at + high]])
        frame = b"".join(parts)
        is_exact = len(strips) == 1 and size == out.nbytes == last + 1 - first
        if is_exact and out.dtype == tiling.dtype and out.flags.c_contiguous:
            lz4h5_decode(frame, out=out.reshape(-1).view("u1"))
            return None
        work = scratch("tiles", size * len(strips))
        lz4h5_decode(frame, out=work)
        skipped = first - low * block
        if len(strips) == 1:
            out[...] = np.ndarray(out.shape, tiling.dtype, work, skipped, tiling.strides)
            return None
        shape, strides = (len(strips), *out.shape[:-1], width), (size, *tiling.strides)
        values = np.ndarray(shape, tiling.dtype, work, skipped, strides)
        left = strips.start * width - source[-1].start
        out[..., : left + width] = values[0, ..., -left:]
        for number in range(1, len(strips)):
            part = out[..., left + number * width : left + (number + 1) * width]
            part[...] = values[number, ..., : part.shape[-1]]
        return None

    def _expand_planes(self, source: tuple[slice, ...], out: Array, axis: int) -> None:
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
