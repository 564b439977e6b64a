"""The coarse tiles of a grid, and the patches within them, by which fields are summarised."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from vstore.schema.values import Array

TILES_A_SIDE = 20
_TILES_IN_A_LIST = 1024
"""Neighbours in a list of stations may have nothing in common, so a list has more tiles."""


def tile_size(shape: Sequence[int], most: int) -> int:
    """The least power of two that gives no side more than `most` tiles."""
    return 1 << (-(-max(shape, default=1) // most) - 1).bit_length()


@dataclass(frozen=True)
class TileGrid:
    """A tile has up to 64 patches, so that one integer says which of them have positive values."""

    shape: tuple[int, ...]
    tile: int
    """The number of cells along each side of a tile."""

    @classmethod
    def of(cls, shape: tuple[int, ...]) -> Self:
        return cls(shape, tile_size(shape, _TILES_IN_A_LIST if len(shape) == 1 else TILES_A_SIDE))

    @property
    def cells(self) -> int:
        return math.prod(self.shape)

    @property
    def tiles(self) -> tuple[int, ...]:
        return tuple(-(-length // self.tile) for length in self.shape)

    @property
    def patches_a_side(self) -> int:
        return min(self.tile, 1 << 6 // max(1, len(self.shape)))

    @property
    def patch(self) -> int:
        """The number of cells along each side of a patch."""
        return self.tile // self.patches_a_side

    def tile_cells(self) -> Array:
        """The tiles at the far edges may have fewer cells than the others."""
        cells = np.ones((), np.int64)
        for length in self.shape:
            cells = np.multiply.outer(cells, np.diff([*range(0, length, self.tile), length]))
        return cells

    def patch_flags(self, wet: Array) -> Array:
        """From integers of any shape to a last axis with a 0 or 1 for each patch, in C order."""
        count = self.patches_a_side ** len(self.shape)
        octets = np.ascontiguousarray(wet, "<u8")[..., None].view("u1")
        return np.unpackbits(octets, axis=-1, count=count, bitorder="little")


def grouped(values: Array, axis: int, start: int, size: int) -> Array:
    """Split an axis into (group, member), where groups begin at the multiples of `size`.

    The values begin at `start` along it, and zeros fill up the groups at both ends.
    """
    before, (length, *after) = values.shape[:axis], values.shape[axis:]
    count = -(-(start % size + length) // size)
    if count * size != length:
        padded = np.zeros((*before, count * size, *after), values.dtype)
        padded[(slice(None),) * axis + (slice(start % size, start % size + length),)] = values
        values = padded
    return values.reshape(*before, count, size, *after)


def group_sums(values: Array, corner: Sequence[int], size: int, dtype: str) -> Array:
    """From (any, *cells) from `corner` on, to the sums of groups of `size` cells a side."""
    for axis, start in enumerate(corner if size > 1 else (), 1):
        groups = grouped(values, axis, start, size)
        axes = list(range(groups.ndim))
        # Along a short last axis, einsum is several times as fast as sum.
        kept = axes[: axis + 1] + axes[axis + 2 :]
        values = np.einsum(groups, axes, kept, dtype=np.dtype(dtype), casting="unsafe")
    return values.astype(dtype, copy=False)
