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
class Tiling:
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


def grouped(values: Array, corner: Sequence[int], size: int) -> Array:
    """From (field, y, x) to (field, group, y, group, x), and alike in other dimensions.

    The values start at `corner`, and the groups at multiples of `size`. Zeros fill them up.
    """
    box = [slice(at % size, at % size + n) for at, n in zip(corner, values.shape[1:], strict=True)]
    counts = [-(-part.stop // size) for part in box]
    shape = (len(values), *(count * size for count in counts))
    if shape != values.shape:
        padded = np.zeros(shape, values.dtype)
        padded[:, *box] = values
        values = padded
    return values.reshape(len(values), *(n for count in counts for n in (count, size)))


def group_sums(values: Array, corner: Sequence[int], size: int, dtype: str) -> Array:
    """The sums of the groups that `grouped` makes."""
    if size == 1:
        return values.astype(dtype, copy=False)
    values = grouped(values, corner, size)
    # Adding whole rows first is several times as fast as adding along both axes at once.
    for axis in range(2, 2 + len(corner)):
        values = values.sum(axis=axis, dtype=dtype)
    return values
