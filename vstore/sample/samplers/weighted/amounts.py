"""Weighing crops by the positive values in them, for `weight_by`.

A tile's amount is known exactly, and is taken to be spread evenly over its wet patches.
"""

import math
from collections.abc import Sequence

import numpy as np

from vstore.sample.samplers.weighted.inputs import (
    FrameFields,
    SummarisedInput,
    distinct_fields,
    padded,
)
from vstore.sample.samplers.weighted.validity import Kinds, Validity, along_each_axis, batches
from vstore.schema.values import Array


def choose(weights: Array, shares: Array) -> Array:
    """Indices along the last axis, in proportion to weights, for random `shares` in [0, 1).

    `weights` may have a length of 1 where `shares` has more. If all are zero, the last is chosen.
    """
    totals = weights.cumsum(axis=-1, dtype="f8")
    return np.asarray((totals[..., :-1] <= shares[..., None] * totals[..., -1:]).sum(axis=-1))


def _tile_factors(frames: FrameFields, validity: Validity, shares: Array) -> Array:
    """From (kind, *blocks) to (kind, tile): the share of all crops that are valid and on a cell."""
    source, blocks = frames.source, validity.blocks
    counts = shares * (blocks.tile_cells() / blocks.cells)
    axes = [sweep.axis + 1 for sweep in source.sweeps]
    others = tuple(axis for axis in range(1, counts.ndim) if axis not in axes)
    counts = counts.sum(axis=others, keepdims=True).transpose(0, *axes, *others)
    counts = counts.reshape(counts.shape[: len(axes) + 1])
    factors = along_each_axis(counts, [cover.T for cover in validity.covers(source)])
    return factors.reshape(len(shares), -1)


def rough_amounts(
    weighed: Sequence[FrameFields], validity: Validity, shares: Array, kinds: Kinds
) -> Array:
    """Like `anchor_amounts`, at a cost by the field: valid crops lie where they do on average."""
    counts, flat = np.bincount(kinds.of_anchor), shares.reshape(len(shares), -1)
    mean, amounts = np.einsum("k,kb->b", counts / counts.sum(), flat), np.zeros(counts.sum())
    for geometry in dict.fromkeys(frames.source.geometry for frames in weighed):
        # The streams of the past and the future have nearly the same fields.
        alike = [frames for frames in weighed if frames.source.geometry == geometry]
        fields, _ = distinct_fields(np.concatenate([frames.fields for frames in alike]))
        (factors,) = _tile_factors(alike[0], validity, mean.reshape(1, *shares.shape[1:]))
        # A difference of running totals would be lost in their rounding.
        is_rough = all(frames.factors.min() >= 0 for frames in alike)
        sums = alike[0].summaries.sums(fields, factors, is_rough=is_rough)
        for frames in alike:
            terms = padded(sums[fields.searchsorted(frames.fields)])[frames.places]
            by_frame = np.einsum("aft,aft->af", terms, frames.factors)
            amounts += np.einsum("af->a", np.maximum(by_frame, 0, out=by_frame))
    return np.asarray(amounts * (flat.sum(axis=1) / (mean.sum() or 1))[kinds.of_anchor])


def anchor_amounts(frames: FrameFields, validity: Validity, shares: Array, kinds: Kinds) -> Array:
    """For each anchor, the mean amount in its crops, where an invalid crop has none.

    `shares` are (kind, *blocks), the share of valid corners.
    """
    factors, tiling = _tile_factors(frames, validity, shares), frames.summaries.tiling
    if kinds.frames and tiling.tile > 1:
        # At the edge of a radar, a tile's rain and its valid crops both lie in its covered part.
        missing = frames.summaries.missing(frames.fields[frames.places[kinds.rows, 0, 0]])
        covered = np.maximum(tiling.tile_cells() - missing, 1) / tiling.tile_cells()
        most = _tile_factors(frames, validity, np.ones_like(shares[:1]))
        factors = np.minimum(factors / covered.reshape(factors.shape), most)
    factors, amounts = factors.astype("f4"), np.zeros(len(kinds.of_anchor))
    # For a common kind it is quicker to weigh each field once than to add each anchor's fields.
    is_common = np.bincount(kinds.of_anchor) * 4 * frames.places[0].size >= len(frames.fields)
    is_common &= frames.factors.min() >= 0
    for kind in np.flatnonzero(is_common).tolist():
        rows = np.flatnonzero(kinds.of_anchor == kind) if len(shares) > 1 else slice(None)
        terms = np.einsum("ft,t->f", frames.amounts, factors[kind])[frames.places[rows]]
        amounts[rows] = np.einsum("aft,aft->a", terms, frames.factors[rows])
    rare = np.flatnonzero(~is_common[kinds.of_anchor])
    for own in batches(rare, 16 * factors.shape[1] * frames.places.shape[2]):
        amounts[own] = np.einsum("at,at->a", frames.totals(own), factors[kinds.of_anchor[own]])
    return amounts


def is_surely_wet(frames: FrameFields, corners: Array) -> Array:
    """For one crop of each anchor: whether the summaries show a positive value in it."""
    tiling, count = frames.summaries.tiling, len(corners)
    if not frames.summaries.has_masks and tiling.tile > 1:
        return np.zeros(count, bool)
    # For each tile, the bits of the patches that lie wholly in the crop.
    side, inside = tiling.patches_a_side, np.ones((count, 1), "u8")
    for axis, sweep in enumerate(frames.source.sweeps):
        starts = np.arange(tiling.tiles[axis] * side) * tiling.patch
        widths = np.minimum(sweep.length - starts, tiling.patch)
        ends = (starts - sweep.first - corners[:, sweep.axis, None]) % sweep.length + widths
        flags = ((ends <= sweep.size) | (widths <= 0)).reshape(count, -1, side)
        stride = side ** (len(tiling.shape) - 1 - axis)
        bits = flags @ (1 << np.arange(0, side * stride, stride, dtype="u8"))
        inside = (inside[:, :, None] * bits[:, None]).reshape(count, -1)
    if frames.factors.min() < 0:
        # The patches of running totals do not tell where a difference is positive.
        is_whole = inside == (1 << side ** len(tiling.shape)) - 1
        return np.asarray((is_whole & (frames.totals(np.arange(count)) > 0)).any(axis=1))
    wet = padded(frames.summaries.wet(frames.fields).reshape(len(frames.fields), -1))
    places, is_wet = frames.places.reshape(count, -1), np.zeros(count, bool)
    for some in batches(np.argwhere(inside), 8 * places.shape[1]):
        anchors, tiles = some.T
        bits = np.bitwise_or.reduce(wet[places[anchors], tiles[:, None]], axis=1)
        is_wet[anchors[bits & inside[anchors, tiles] > 0]] = True
    return is_wet


def crop_amounts(frames: FrameFields, rows: Array) -> Array:
    """For a few anchors, the amount in every crop, as `SummarisedInput.by_corner` gives it."""
    tiling, rank = frames.summaries.tiling, len(frames.source.sweeps)
    cells = frames.totals(rows).reshape(len(rows), *tiling.tiles).astype("f8")
    if tiling.tile > 1:
        wet = np.zeros((*cells.shape, tiling.patches_a_side**rank))
        for row, own in zip(wet, frames.places[rows], strict=True):
            places = np.unique(own[own >= 0])
            flags = tiling.patch_flags(frames.summaries.wet(frames.fields[places]))
            amounts = frames.amounts[places].reshape(flags.shape[:-1])
            row += np.einsum("f...,f...p->...p", amounts / np.maximum(flags.sum(axis=-1), 1), flags)
        wet *= (cells / np.maximum(wet.sum(axis=-1), np.finfo("f4").tiny))[..., None]
        wet = wet.reshape(*cells.shape, *[tiling.patches_a_side] * rank)
        cells = wet.transpose(0, *(at + own for at in range(1, rank + 1) for own in (0, rank)))
        cells = cells.reshape(len(rows), *(n * tiling.patches_a_side for n in tiling.tiles))
        for axis, length in enumerate(tiling.shape, 1):
            cells = cells.take(np.arange(length) // tiling.patch, axis)
    return frames.source.crop_sums(cells, "f8")


class Proposals:
    """Draws corners of one source by the amounts in their crops, valid or not.

    It draws a tile, one of the anchor's fields, a wet patch of that, a cell, and a crop that has
    the cell. Cells near an edge lie in fewer crops, and so are drawn less often.
    """

    def __init__(self, source: SummarisedInput) -> None:
        self._source, self._tiling = source, source.summaries.tiling
        tiling = self._tiling
        self._totals: list[Array] = []
        """For each dimension and cell: the number of crops on it, summed over the cells before."""
        self._by_tile: Array = np.ones(())
        for sweep, tiles in zip(source.sweeps, tiling.tiles, strict=True):
            counts = np.zeros(tiles * tiling.tile + 1, np.int64)
            counts[1 : sweep.length + 1] = sweep.covering(np.arange(sweep.length))[1]
            self._totals.append(counts.cumsum())
            by_tile = np.diff(self._totals[-1][:: tiling.tile])
            self._by_tile = np.multiply.outer(self._by_tile, by_tile)
        self._by_tile = (self._by_tile / tiling.tile_cells()).ravel()

    def tile_weights(self, frames: FrameFields, rows: Array) -> Array:
        return np.asarray(frames.totals(rows) * self._by_tile)

    def corners(
        self, frames: FrameFields, rows: Array, tiles: Array, shares: Sequence[Array], out: Array
    ) -> Array:
        """Fill in the corners for anchors and their drawn tiles, and say which of them are any.

        `shares` are two random numbers for each, and one more for each dimension.
        """
        tiling, places = self._tiling, frames.places[rows].reshape(len(rows), -1)
        amounts = frames.amounts[places, tiles[:, None]] * frames.factors[rows].reshape(
            places.shape
        )
        chosen = places[np.arange(len(rows)), choose(np.maximum(amounts, 0), shares[0])]
        distinct, chosen = np.unique(chosen, return_inverse=True)
        wet = frames.summaries.wet(frames.fields[distinct]).reshape(len(distinct), -1)
        sides = (tiling.patches_a_side,) * len(tiling.shape)
        weights = tiling.patch_flags(wet[chosen, tiles]).reshape(len(rows), *sides).astype("f4")
        edges = []
        for axis, own in enumerate(_unravelled(tiles, tiling.tiles)):
            cells = own[:, None] * tiling.tile + np.arange(0, tiling.tile + 1, tiling.patch)
            edges.append(self._totals[axis][cells])
            others = tuple(other + 1 for other in range(len(sides)) if other != axis)
            weights *= np.expand_dims(np.diff(edges[-1]), others)
        weights = weights.reshape(len(rows), math.prod(sides))
        patches = _unravelled(choose(weights, shares[1]), sides)
        for axis, sweep in enumerate(self._source.sweeps):
            low, high = (edges[axis][np.arange(len(rows)), patches[axis] + at] for at in (0, 1))
            number = low + (shares[2 + axis] * (high - low)).astype(np.int64)
            cells = np.searchsorted(self._totals[axis], number, "right") - 1
            corners = sweep.covering(cells)[0] + number - self._totals[axis][cells]
            out[:, sweep.axis] = np.minimum(corners, sweep.corners - 1)
        return np.asarray(weights.any(axis=1))


def _unravelled(numbers: Array, shape: tuple[int, ...]) -> Sequence[Array]:
    return np.unravel_index(numbers, shape) if shape else ()
