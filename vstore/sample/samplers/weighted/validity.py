"""Which crops have enough values for `min_valid`.

Counts of missing cells by tile settle most crops at little cost. The exact masks settle the rest.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from vstore.sample.samplers.placement import Placement
from vstore.sample.samplers.weighted.inputs import FrameFields, SummarisedInput, padded
from vstore.schema.values import Array
from vstore.stats.cache import Recent
from vstore.stats.tiling import TileGrid, group_sums, grouped

INVALID, UNLIKELY, LIKELY, VALID = range(4)
"""The grades of a block of corners. The first and the last are certain for all of them."""

CELLS_AT_ONCE = 1 << 22
_ROUNDING = 1e-9
_CACHED_GRADES = 1 << 12
_ESTIMATED_SHARES = np.array([0, 0.1, 1, 1])
"""By grade: the share of a block's corners that are taken to be valid, for an anchor's weight."""
_EXACT_CELLS = 1 << 30
"""So many cells of masks are gone through to replace those estimates, for the commonest kinds."""
_CACHED_SHARES = 1 << 12


def batches(rows: Array, cells: int) -> Iterator[Array]:
    """Cut rows that take `cells` each into batches that fit memory."""
    length = max(1, CELLS_AT_ONCE // cells)
    return (rows[at : at + length] for at in range(0, len(rows), length))


def along_each_axis(values: Array, matrices: Sequence[Array]) -> Array:
    """From (any, *columns) to (any, *rows) of one matrix for each further axis."""
    # Many small products, for which BLAS starts no threads that would take the cores.
    for matrix in matrices:
        values = np.moveaxis(values, 1, -1) @ matrix.T
    return values


class Kinds:
    """Anchors are of one kind if their frames lack the same cells. Few kinds are usual.

    Attributes
    ----------
    frames
        Those in which anything is missing.
    hashes, rows
        For each kind: what identifies it in this process, and one of its anchors.
    of_anchor
        The number of each anchor's kind.
    """

    def __init__(self, frames: Sequence[FrameFields], count: int) -> None:
        self.frames = [own for own in frames if own.mask_ids.any()]
        hashes = sum((own.mask_hashes() for own in self.frames), np.zeros(count, "u8"))
        self.hashes, self.rows, self.of_anchor = np.unique(hashes, True, True)


class Validity:
    """Corners count from the first that is allowed, and are graded in blocks of a tile's size."""

    def __init__(
        self, sources: Sequence[SummarisedInput], placement: Placement, min_valid: float
    ) -> None:
        self._placement, self._most_missing = placement, 1 - min_valid + _ROUNDING
        self.lowest = np.array([low for low, _ in placement.corners.values()], np.int64)
        shape = tuple(high - low for low, high in placement.corners.values())
        tiles = [source.summaries.tiling.tile for source in sources]
        self.blocks = TileGrid(shape, max(tiles, default=TileGrid.of(shape).tile))
        self.cells = max([self.blocks.cells, *(s.summaries.tiling.cells for s in sources)])
        self._covers: dict[SummarisedInput, list[Array]] = {}
        self._grades = Recent[int, Array](_CACHED_GRADES)
        self.lacking: dict[str, None] = {}
        """The variables and streams that may have ruled out a crop so far."""

    def covers(self, source: SummarisedInput) -> list[Array]:
        """For each dimension of a source, as `Sweep.cover` gives it."""
        if source not in self._covers:
            tiles = self.blocks.tile, source.summaries.tiling.tile
            self._covers[source] = [sweep.cover(*tiles) for sweep in source.sweeps]
        return self._covers[source]

    @cached_property
    def fitting(self) -> Array:
        """For each corner, whether the streams on other grids can follow."""
        shape = self.blocks.shape
        if self._placement.is_free:
            return np.ones(shape, bool)
        corners = np.indices(shape).reshape(len(shape), self.blocks.cells).T + self.lowest
        fits = [self._placement.fits(own) for own in batches(corners, 64)]
        return np.concatenate(fits).reshape(shape)

    def block_shares(self, flags: Array) -> Array:
        """From (any, *corners) to the share of each block in which they are true."""
        sums = group_sums(flags, [0] * (flags.ndim - 1), self.blocks.tile, "f4")
        return np.asarray(sums / self.blocks.tile_cells())

    def grades(self, kinds: Kinds, numbers: Array) -> Array:
        """For some kinds, as (kind, *blocks)."""
        grades = np.full((len(numbers), *self.blocks.tiles), VALID, "u1")
        for frames in kinds.frames:
            tiles = math.prod(frames.summaries.tiling.tiles)
            for some in batches(np.arange(len(numbers)), 16 * tiles):
                own = self._graded(frames, kinds.rows[numbers[some]])
                grades[some] = np.minimum(grades[some], own)
                if (own < VALID).any():
                    source = frames.source
                    self.lacking[f"{source.name} in the stream {source.stream_name!r}"] = None
        return grades

    def _graded(self, frames: FrameFields, rows: Array) -> Array:
        source, (_, fields, numbers) = frames.source, frames.masks_of(rows)
        tile_cells, count = frames.summaries.tiling.tile_cells(), numbers.shape[1]
        missing = padded(frames.summaries.missing(fields))
        missing = missing.astype(np.min_scalar_type(int(tile_cells.max()) * numbers[0].size))
        # A frame lacks at least what one of its terms lacks, and at most what all of them do.
        if numbers.shape[2] == 1:
            least = most = sum(missing[frame] for frame in numbers[..., 0].T)
        else:
            least, most = np.zeros((2, len(rows), *tile_cells.shape))
            for frame in numbers.swapaxes(0, 1):
                least += (terms := missing[frame]).max(axis=1)
                most += np.minimum(terms.sum(axis=1), tile_cells)
        if source.coarsen > 1:
            most = np.asarray(most, "f8") * source.coarsen**tile_cells.ndim
        covers, cells = self.covers(source), count * source.crop_cells
        allowed = self._most_missing * cells
        touched, inside = [(c > 0) * 1.0 for c in covers], [(c == 1) * 1.0 for c in covers]
        is_valid = along_each_axis(np.asarray(most), touched) <= allowed
        if self.blocks.tile == 1 and least is most:
            return source.by_corner(is_valid * VALID)
        is_possible = along_each_axis(np.asarray(least), inside) <= allowed
        is_possible &= cells - along_each_axis(count * tile_cells - least, touched) <= allowed
        is_likely = along_each_axis(np.asarray(least), covers) <= allowed
        return source.by_corner(np.where(is_valid, VALID, is_possible * (UNLIKELY + is_likely)))

    def exact(self, kinds: Kinds, numbers: Array) -> Array:
        """For a few kinds, whether each crop may be served, as (kind, *corners)."""
        valid = np.repeat(self.fitting[None], len(numbers), axis=0)
        for frames in kinds.frames:
            ids, fields, places = frames.masks_of(kinds.rows[numbers])
            shape, count = frames.summaries.tiling.shape, places.shape[1]
            masks = np.stack([*frames.summaries.masks(fields, ids), np.zeros(shape, bool)])
            step = frames.source.coarsen
            for axis in range(1, masks.ndim) if step > 1 else ():
                masks = np.any([np.roll(masks, -shift, axis) for shift in range(step)], axis=0)
            missing = np.zeros((len(numbers), *shape), np.min_scalar_type(count))
            for terms in places.transpose(1, 2, 0):
                is_missing = masks[terms[0]]
                for term in terms[1:]:
                    is_missing |= masks[term]
                missing += is_missing
            allowed = self._most_missing * count * frames.source.crop_cells
            valid &= frames.source.crop_sums(missing, "i8", step) <= allowed / step ** len(shape)
        return valid

    def first_valid(self, kinds: Kinds, rows: Array, corners: Array, is_open: Array) -> Array:
        """For each of some anchors, the place of its first crop that may be served, or -1.

        `corners` are (anchor, candidate, dimension), of which those that are `is_open` count.
        """
        numbers, local = np.unique(kinds.of_anchor[rows], return_inverse=True)
        known = self._grades.get(
            kinds.hashes[numbers].tolist(), lambda own: list(self.grades(kinds, numbers[own]))
        )
        blocks = np.moveaxis(corners // self.blocks.tile, -1, 0)
        grades = np.stack(known)[local[:, None], *blocks] * is_open
        if not self._placement.is_free:
            places = np.nonzero(grades)
            grades[places] *= self._placement.fits(corners[places] + self.lowest)
        # Only the candidates before the first valid one matter, so the earliest are checked first.
        for most in (1, 4, 16, corners.shape[1]):
            is_due = (grades > INVALID) & ~np.logical_or.accumulate(grades == VALID, axis=1)
            anchors, candidates = np.nonzero(is_due & (is_due.cumsum(axis=1) <= most))
            if not len(anchors):
                break
            for number in np.unique(local[anchors]).tolist():
                own = local[anchors] == number
                places = anchors[own], candidates[own]
                grades[places] = VALID * self._check(kinds, numbers[number], corners[places])
        return np.where((grades == VALID).any(axis=1), grades.argmax(axis=1), -1)

    def _check(self, kinds: Kinds, number: int, corners: Array) -> Array:
        """Count the missing cells of some crops of one kind."""
        valid = np.ones(len(corners), bool)
        for frames in kinds.frames:
            source, (ids, fields, places) = frames.source, frames.masks_of(kinds.rows[number])
            masks = frames.summaries.masks(fields, ids)
            repeats = Counter(frozenset(terms) - {-1} for terms in places.tolist())
            cells = source.crop_cells // source.coarsen ** len(source.sweeps)
            allowed = self._most_missing * len(places) * cells
            for some in batches(np.flatnonzero(valid), source.crop_cells * max(1, len(masks))):
                crops = [_crop_bits(source, mask, corners[some]) for mask in masks]
                missing = np.zeros(len(some), np.int64)
                for terms, times in repeats.items():
                    if terms:
                        bits = np.bitwise_or.reduce([crops[term] for term in terms])
                        missing += times * np.bitwise_count(bits).sum(axis=1, dtype="i8")
                valid[some] = missing <= allowed
        return valid


class ValidShares:
    """The share of valid corners in each block, for the kinds of anchors as they come.

    Whether a kind has any valid crop is always exact. The shares are exact for the commonest kinds,
    and estimated from the tiles for the others, of which there may be one for each anchor.
    """

    def __init__(self, validity: Validity) -> None:
        self._validity, self._cells_left = validity, _EXACT_CELLS
        self._fitting = validity.block_shares(validity.fitting[None])
        self._exact: dict[int, Array] = {}

    def of(self, kinds: Kinds, *, refine: bool) -> Array:
        """As (kind, *blocks)."""
        validity, count = self._validity, len(kinds.rows)
        grades = validity.grades(kinds, np.arange(count)) * (self._fitting > 0)
        shares, flat = _ESTIMATED_SHARES[grades] * self._fitting, grades.reshape(count, -1)
        is_open = ((flat > INVALID) & (flat < VALID)).any(axis=1)
        numbers = np.flatnonzero(is_open)
        is_due = is_open & ~(flat == VALID).any(axis=1)
        for number, key in zip(numbers.tolist(), kinds.hashes[numbers].tolist(), strict=True):
            if key in self._exact:
                shares[number], is_due[number], is_open[number] = self._exact[key], False, False
        cells = validity.cells * max(1, sum(own.places[0].size for own in kinds.frames))
        if refine and all(own.summaries.has_masks for own in kinds.frames):
            commonest = np.argsort(-np.bincount(kinds.of_anchor), kind="stable")
            chosen = commonest[is_open[commonest]][: self._cells_left // cells]
            is_due[chosen] = True
            self._cells_left -= len(chosen) * cells
        for some in batches(np.flatnonzero(is_due), max(1, cells // 8)):
            shares[some] = validity.block_shares(validity.exact(kinds, some))
            if len(self._exact) < _CACHED_SHARES:
                self._exact.update(zip(kinds.hashes[some].tolist(), shares[some], strict=True))
        return np.asarray(shares)


def _crop_bits(source: SummarisedInput, mask: Array, corners: Array) -> Array:
    """The cells of a mask in some crops, packed as (crop, byte)."""
    starts = []
    for axis, sweep in enumerate(source.sweeps):
        starts.append(corners[:, sweep.axis] + sweep.first)
        if starts[-1].min() < 0 or starts[-1].max() + sweep.size > sweep.length:
            mask, starts[-1] = mask.take(sweep.cells(), axis), corners[:, sweep.axis]
    crops = sliding_window_view(mask, [sweep.size for sweep in source.sweeps])[*starts]
    for axis in range(1, len(starts) + 1) if source.coarsen > 1 else ():
        crops = grouped(crops, axis, 0, source.coarsen).any(axis=axis + 1)
    return np.packbits(crops.reshape(len(corners) if starts else 1, -1), axis=1)
