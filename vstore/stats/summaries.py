"""What is kept of each field, so that statistics and the choice of crops need no data.

A field keeps its moments, its exact mask of missing cells, the sum of its positive values in each
tile, and which patches hold any. Masks are kept once each, since few fields have their own.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import xxhash

from vstore.schema.values import Array
from vstore.stats.hashing import distinct_rows
from vstore.stats.moments import COUNT, LEAST, NO_VALUES, joined, moments_of
from vstore.stats.tiling import TileGrid, group_sums, grouped

type ColumnName = Literal["moments", "mask_ids", "amounts", "wet", "missing", "masks"]

BY_FIELD: tuple[ColumnName, ...] = ("moments", "mask_ids", "amounts", "wet")
BY_MASK: tuple[ColumnName, ...] = ("missing", "masks")
COMPLETE = 0
"""The id of the mask in which nothing is missing."""

_PIECE_CELLS = 1 << 18
_BAND_CELLS = 1 << 18
_POWER_BIAS = 128
_LARGEST_AMOUNT = 1e30
"""Leaves room to add amounts in float32, even those of an undeclared fill value."""


@dataclass(frozen=True, eq=False)
class Summaries:
    """Of some fields of one grid.

    Attributes
    ----------
    by_field
        `moments`; `mask_ids`, the hashes of the masks; `amounts`, the sum of the positive values
        in each tile; and `wet`, by tile, with a bit for each patch that has a positive value.
    mask_rows
        For each field, its row in `by_mask`.
    by_mask
        `missing`, the number of missing cells by tile; and `masks`, a packed bit for each cell.
    """

    by_field: dict[ColumnName, Array]
    mask_rows: Array
    by_mask: dict[ColumnName, Array]

    def __len__(self) -> int:
        return len(self.mask_rows)

    @classmethod
    def of(cls, values: Array, tiling: TileGrid) -> "Summaries":
        """Of whole fields, as (field, *grid)."""
        summariser = Summariser(tiling, len(values))
        summariser.add(np.arange(len(values)), (0,) * len(tiling.shape), values)
        return summariser.finish()

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> "Summaries":
        firsts = np.cumsum([0, *(len(part.by_mask["masks"]) for part in parts)])
        whole = cls(
            {name: np.concatenate([part.by_field[name] for part in parts]) for name in BY_FIELD},
            np.concatenate([part.mask_rows + at for part, at in zip(parts, firsts, strict=False)]),
            {name: np.concatenate([part.by_mask[name] for part in parts]) for name in BY_MASK},
        )
        return whole[:]

    def __getitem__(self, fields: Array | slice) -> "Summaries":
        """Some fields with each of their masks once, in the order in which they first come."""
        by_field = {name: column[fields] for name, column in self.by_field.items()}
        firsts, mask_rows = first_uses(by_field["mask_ids"])
        kept = self.mask_rows[fields][firsts]
        return Summaries(by_field, mask_rows, {n: own[kept] for n, own in self.by_mask.items()})

    def column(self, name: ColumnName) -> Array:
        """With a row for each field."""
        return self.by_mask[name][self.mask_rows] if name in BY_MASK else self.by_field[name]


def first_uses(ids: Array) -> tuple[Array, Array]:
    """Where each distinct id first comes, rising, and each id's place among those."""
    _, firsts, places = np.unique(ids, return_index=True, return_inverse=True)
    order = np.argsort(firsts)
    return firsts[order], np.argsort(order)[places]


def rounded(amounts: Array) -> Array:
    """From (field, *tiles) to rows of bytes: a power of two, then a byte for each tile.

    A byte is the square root of the tile's share of that power, so small amounts keep some detail.
    It is 0 only for a dry tile.
    """
    amounts = amounts.reshape(len(amounts), -1)
    powers = np.maximum(np.frexp(amounts.max(axis=1, keepdims=True))[1], -_POWER_BIAS)
    roots = np.maximum(np.rint(255 * np.sqrt(np.ldexp(amounts, -powers))), amounts > 0)
    return np.column_stack([powers + _POWER_BIAS, roots]).astype("u1")


def weighted_sums(rows: Array, weights: Array) -> Array:
    """For each row that `rounded` gave, the sum of its amounts times the weights of the tiles."""
    sums, length = np.empty(len(rows), "f4"), max(1, _PIECE_CELLS // rows.shape[1])
    weights = np.append(0, weights / 255**2).astype("f4")
    for at in range(0, len(rows), length):
        roots = rows[at : at + length].astype("f4")
        sums[at : at + length] = np.vecdot(np.square(roots, out=roots), weights)
    return np.asarray(np.ldexp(sums, rows[:, 0].astype("i4") - _POWER_BIAS))


def _plain_sums(values: Array, corner: Sequence[int], size: int) -> Array:
    return group_sums(values, corner, size, "f4")


def _positive_sums(values: Array, corner: Sequence[int], size: int) -> Array:
    sums = group_sums(np.fmax(values, np.zeros(values.shape[-1], values.dtype)), corner, size, "f4")
    if np.isinf(sums).any():
        return group_sums(np.where((values > 0) & (values < np.inf), values, 0), corner, size, "f4")
    return sums


class Summariser:
    """Takes fields box by box, so that chunks of any shape need be read only once."""

    def __init__(self, tiling: TileGrid, count: int) -> None:
        self._tiling = tiling
        self._moments = np.full((count, 5), NO_VALUES)
        self._amounts = np.zeros((count, *tiling.tiles), "f4")
        self._wet = np.zeros((count, *tiling.tiles), "u8")
        self._boxes: dict[tuple[slice, ...], tuple[dict[bytes, int], Array]] = {}
        """For each box of the grid: its distinct masks, and the number of each field's."""

    def add(self, fields: Array, corner: Sequence[int], values: Array) -> None:
        """`values` are (field, *box), for a box of the grid that starts at `corner`."""
        box = tuple(slice(at, at + n) for at, n in zip(corner, values.shape[1:], strict=True))
        if box not in self._boxes:
            self._boxes[box] = {}, np.zeros(len(self._moments), np.int64)
        known, numbers = self._boxes[box]
        length = max(1, _PIECE_CELLS // values[0].size)
        for at in range(0, len(fields), length):
            own, piece = fields[at : at + length], values[at : at + length]
            cells = piece.reshape(len(piece), -1)
            moments = moments_of(cells)
            self._moments[own] = joined(np.stack([self._moments[own], moments]))
            numbers[own] = distinct_rows(np.packbits(np.isfinite(cells), axis=1), known)
            is_plain = ((moments[:, COUNT] == cells.shape[1]) & (moments[:, LEAST] >= 0)).all()
            with np.errstate(over="ignore"):
                sums = _plain_sums if is_plain else _positive_sums
                self._add_amounts(own, corner, self._patch_sums(corner, piece, sums))

    def _patch_sums(
        self,
        corner: Sequence[int],
        values: Array,
        add: Callable[[Array, Sequence[int], int], Array],
    ) -> Array:
        """Band by band, which keeps the positive values in the processor's cache."""
        size = self._tiling.patch
        if size == 1:
            return add(values, corner, size)
        height = size * max(1, _BAND_CELLS // (size * values[:, 0].size))
        cuts = range(height - corner[0] % size, values.shape[1], height)
        bands = zip(np.split(values, cuts, axis=1), [0, *cuts], strict=True)
        sums = [add(own, [corner[0] + at, *corner[1:]], size) for own, at in bands]
        return np.concatenate(sums, axis=1)

    def _add_amounts(self, fields: Array, corner: Sequence[int], patches: Array) -> None:
        tiling, rank = self._tiling, len(corner)
        first, size = [at // tiling.patch for at in corner], tiling.patches_a_side
        amounts = group_sums(patches, first, size, "f4")
        sides = zip(first, amounts.shape[1:], strict=True)
        place: tuple[Any, ...] = (fields, *(slice(at // size, at // size + n) for at, n in sides))
        self._amounts[place] += amounts
        if tiling.tile == 1:
            return
        flags = patches > 0
        for axis, start in enumerate(first):
            flags = grouped(flags, 1 + 2 * axis, start, size)
        flags = flags.transpose(0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2))
        flags = flags.reshape(*amounts.shape, -1)
        octets = np.zeros((*amounts.shape, 8), "u1")
        octets[..., : -(-flags.shape[-1] // 8)] = np.packbits(flags, axis=-1, bitorder="little")
        self._wet[place] |= octets.view("<u8")[..., 0]

    def finish(self) -> Summaries:
        numbers = np.stack([own for _, own in self._boxes.values()], axis=1)
        firsts, mask_rows = first_uses(distinct_rows(numbers, {}))
        length = max(1, _PIECE_CELLS // self._tiling.cells)
        texts = [list(known) for known, _ in self._boxes.values()]
        cuts = range(0, len(firsts), length)
        parts = [self._whole_masks(texts, numbers[firsts[at : at + length]]) for at in cuts]
        missing, masks = (np.concatenate(own) for own in zip(*parts, strict=True))
        ids = np.array([xxhash.xxh3_64_intdigest(mask.data) for mask in masks], "u8")
        ids[~masks.any(axis=1)] = COMPLETE
        by_field: dict[ColumnName, Array] = {
            "moments": self._moments,
            "mask_ids": ids[mask_rows],
            "amounts": np.minimum(self._amounts, _LARGEST_AMOUNT),
            # Where each cell is a tile, the amounts say it all.
            "wet": self._wet if self._tiling.tile > 1 else np.zeros((len(mask_rows), 0), "u8"),
        }
        return Summaries(by_field, mask_rows, {"missing": missing, "masks": masks})

    def _whole_masks(self, texts: list[list[bytes]], numbers: Array) -> tuple[Array, Array]:
        """Counts by tile and bits, from the numbers of the boxes' masks as (mask, box)."""
        tiling = self._tiling
        missing = np.empty((len(numbers), *tiling.shape), bool)
        for box, known, own in zip(self._boxes, texts, numbers.T.tolist(), strict=True):
            bits = np.frombuffer(b"".join(map(known.__getitem__, own)), "u1").reshape(len(own), -1)
            part = missing[:, *box]
            part[...] = np.unpackbits(~bits, axis=1, count=part[0].size).reshape(part.shape)
        dtype = np.min_scalar_type(tiling.tile ** len(tiling.shape)).str
        counts = group_sums(missing, (0,) * len(tiling.shape), tiling.tile, dtype)
        return counts, np.packbits(missing.reshape(len(missing), -1), axis=1)
