"""Which crops have enough values for `min_valid`.

Counts of missing cells by tile settle most crops at little cost. The exact masks settle the rest.
"""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property, partial, reduce

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from vstore.sample.samplers.placement import Placement
from vstore.sample.samplers.weighted.inputs import FrameFields, FrameMasks, SummarisedInput, padded
from vstore.schema.values import Array
from vstore.stats.cache import Recent
from vstore.stats.tiling import TileGrid, group_sums, grouped

INVALID, UNLIKELY, LIKELY, PROBED, VALID = range(5)
"""The grades of a block of corners. The first and the last are certain for all of them, and
`PROBED` says that its probe is valid."""

CELLS_AT_ONCE = 1 << 22
_ROUNDING = 1e-9
_CACHED_GRADES = 1 << 12
_CACHED_COUNTS = 1 << 24
_ESTIMATED_SHARES = np.array([0, 0.1, 1, 1, 1], "f4")
"""By grade: the share of a block's corners that are taken to be valid, for an anchor's weight."""
_EXACT_CELLS = 1 << 30
"""So many cells of masks are gone through to replace those estimates, for the commonest kinds."""
_CACHED_SHARES, _CACHED_VERDICTS = 1 << 12, 1 << 16
_SEARCHED_KINDS = 32
_SEARCHED_CELLS = 1 << 16
"""On a larger grid it is quicker to search for one valid crop than to judge them all."""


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
        hashes = sum((own.mask_hashes for own in self.frames), np.zeros(count, "u8"))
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
        self.probes = _probes(self.blocks, sources)
        """Along each dimension, one corner of each block."""
        self._covers: dict[SummarisedInput, list[Array]] = {}
        self._probed = {source: _touched_by(self.probes, source) for source in sources}
        self._grades = Recent[int, Array](_CACHED_GRADES)
        self._counts = Recent[Hashable, Array](_CACHED_COUNTS // self.blocks.tile ** len(shape))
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
            rows = kinds.rows[numbers]
            # Kinds that differ only in another stream are graded once, and neighbours together.
            _, firsts, places = np.unique(frames.mask_hashes[rows], True, True)
            rows, ranks = np.unique(rows[firsts], return_inverse=True)
            tiles = math.prod(frames.summaries.tiling.tiles)
            parts = [self._graded(frames, some) for some in batches(rows, 16 * tiles)]
            np.minimum(grades, (own := np.concatenate(parts))[ranks[places]], out=grades)
            if (own < VALID).any():
                source = frames.source
                self.lacking[f"{source.name} in the stream {source.stream_name!r}"] = None
        return grades

    def _graded(self, frames: FrameFields, rows: Array) -> Array:
        """Bound what the crops of a block lack in each distinct frame, and add the bounds up."""
        source, (ids, fields, terms, numbers) = frames.source, frames.masks_of(rows)
        tile_cells, count = frames.summaries.tiling.tile_cells(), numbers.shape[1]
        missing = padded(frames.summaries.missing_by_mask(fields, ids))
        # A frame lacks at least what one of its terms lacks, and at most what all of them do.
        least = most = missing[terms[:, 0]].astype("f8")
        for term in terms.T[1:]:
            least = np.maximum(least, missing[term])
            most = np.minimum(most + missing[term], tile_cells)
        covers, cells = self.covers(source), source.crop_cells
        touched, inside = [(c > 0) * 1.0 for c in covers], [(c == 1) * 1.0 for c in covers]
        most = most * source.coarsen**tile_cells.ndim
        bounds = [along_each_axis(most, touched)]
        if self.blocks.tile > 1 or not np.array_equal(least, most):
            by_values = cells - along_each_axis(tile_cells - least, touched)
            lowest = np.maximum(along_each_axis(least, inside), by_values)
            probed = along_each_axis(most, self._probed[source])
            bounds += [probed, np.clip(along_each_axis(least, covers), lowest, probed), lowest]
        table = np.minimum(np.stack(bounds, 1), cells).astype(np.min_scalar_type(count * cells))
        sums = sum(table[frame] for frame in numbers.T)
        # Each bound that is met raises the grade.
        grades = np.sum(sums <= int(self._most_missing * count * cells), axis=1, dtype="u1")
        return source.by_corner(grades * np.uint8(VALID // len(bounds)))

    def exact(self, kinds: Kinds, numbers: Array) -> Array:
        """For a few kinds, whether each crop may be served, as (kind, *corners)."""
        valid = np.repeat(self.fitting[None], len(numbers), axis=0)
        for frames in kinds.frames:
            source, masks = frames.source, frames.masks_of(kinds.rows[numbers])
            cells = np.stack(_frame_masks(source, masks, masks.terms))
            dtype = np.min_scalar_type(masks.frames.shape[1])
            missing = np.zeros((len(numbers), *cells.shape[1:]), dtype)
            for frame in masks.frames.T:
                missing += cells[frame]
            valid &= source.crop_sums(missing, "i8", source.coarsen) <= self._allowed(frames)
        return valid

    def _allowed(self, frames: FrameFields) -> int:
        """So many cells, or coarse cells, may be missing from a crop."""
        source = frames.source
        cells = source.crop_cells // source.coarsen ** len(source.sweeps)
        return int(self._most_missing * frames.places.shape[1] * cells)

    def have_valid(self, kinds: Kinds, numbers: Array, grades: Array) -> Array:
        """Search the blocks of a few kinds for a valid crop, the likeliest first."""
        masks = {frames: frames.masks_of(kinds.rows[numbers]) for frames in kinds.frames}
        found = np.zeros(len(numbers), bool)
        for is_open in (grades >= LIKELY, grades == UNLIKELY):
            while (is_open := is_open & ~found[:, None]).any():
                block = int(is_open.sum(axis=0).argmax())
                own, is_open[:, block] = np.flatnonzero(is_open[:, block]), False
                valid = self.fitting[self._boxes[block]][None]
                for frames, all_masks in masks.items():
                    missing = self._missing(frames.source, all_masks, own, block)
                    valid = valid & (missing <= self._allowed(frames))
                found[own] = valid.reshape(len(valid), -1).any(axis=1)
        return found

    @cached_property
    def _boxes(self) -> list[tuple[slice, ...]]:
        """The corners of each block."""
        tile = self.blocks.tile
        sides = ([slice(at, at + tile) for at in range(0, n, tile)] for n in self.blocks.shape)
        return list(itertools.product(*sides))

    def _missing(self, source: SummarisedInput, masks: FrameMasks, own: Array, block: int) -> Array:
        """For the `own` anchors of `masks`: the cells that each crop of a block lacks."""
        used = np.unique(masks.frames[own])
        terms, box = masks.terms[used], self._boxes[block]

        def count(places: list[int]) -> list[Array]:
            cells = _frame_masks(source, masks, terms[places])
            return [source.crop_sums(mask[None], "i4", source.coarsen, box)[0] for mask in cells]

        keys = [(source.geometry, block, *ids) for ids in padded(masks.ids)[terms].tolist()]
        repeats = (masks.frames[own, :, None] == used).sum(axis=1, dtype="f8")
        counts = np.stack(self._counts.get(keys, count), dtype="f8")
        return np.asarray(np.einsum("af,f...->a...", repeats, counts))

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
            source, masks = frames.source, frames.masks_of(kinds.rows[[number]])
            cells, repeats = frames.summaries.masks(masks.fields, masks.ids), masks.frames[0]
            for some in batches(np.flatnonzero(valid), source.crop_cells * max(1, len(cells))):
                crops = [_crop_bits(source, mask, corners[some]) for mask in cells]
                missing = np.zeros(len(some), np.int64)
                for terms, times in zip(masks.terms.tolist(), np.bincount(repeats), strict=True):
                    if max(terms) >= 0:
                        bits = np.bitwise_or.reduce([crops[term] for term in {*terms} - {-1}])
                        missing += times * np.bitwise_count(bits).sum(axis=1, dtype="i8")
                valid[some] = missing <= self._allowed(frames)
        return valid


class ValidShares:
    """The share of valid corners in each block, for the kinds of anchors as they come.

    Whether a kind has any valid crop is always exact. The shares are exact for the commonest kinds,
    and estimated from the tiles for the others, of which there may be one for each anchor.
    """

    def __init__(self, validity: Validity) -> None:
        self._validity, self._cells_left = validity, _EXACT_CELLS
        self._fitting = validity.block_shares(validity.fitting[None]).astype("f4")
        self._certain = np.where(validity.fitting[np.ix_(*validity.probes)], PROBED, VALID).ravel()
        """The grade from which on each block has a valid crop."""
        self._exact: dict[int, Array] = {}
        self._verdicts = Recent[int, bool](_CACHED_VERDICTS)

    def of(self, kinds: Kinds, *, refine: bool) -> Array:
        """As (kind, *blocks)."""
        validity, count = self._validity, len(kinds.rows)
        grades = validity.grades(kinds, np.arange(count)) * (self._fitting > 0)
        shares, flat = _ESTIMATED_SHARES.take(grades) * self._fitting, grades.reshape(count, -1)
        is_due = flat.any(axis=1) & ~(flat >= self._certain).any(axis=1)
        is_open = ((flat > INVALID) & (flat < VALID)).any(axis=1)
        numbers = np.flatnonzero(is_open)
        for number, key in zip(numbers.tolist(), kinds.hashes[numbers].tolist(), strict=True):
            if key in self._exact:
                shares[number], is_due[number], is_open[number] = self._exact[key], False, False
        if validity.cells > _SEARCHED_CELLS:
            due = np.flatnonzero(is_due)
            due = due[np.argsort(kinds.rows[due])]
            search = partial(self._search, kinds, due, flat)
            invalid = due[~np.array(self._verdicts.get(kinds.hashes[due].tolist(), search), bool)]
            shares[invalid], is_open[invalid], is_due[due] = 0, False, False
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

    def _search(self, kinds: Kinds, due: Array, grades: Array, places: list[int]) -> list[bool]:
        """Neighbours in time have few masks between them, so they are searched together."""
        parts = (np.array(own) for own in itertools.batched(due[places], _SEARCHED_KINDS))
        found = (self._validity.have_valid(kinds, own, grades[own]) for own in parts)
        return [bool(has) for own in found for has in own]


def _probes(blocks: TileGrid, sources: Sequence[SummarisedInput]) -> list[Array]:
    """Crops that begin at the edge of a tile touch the fewest, so tiles tell the most of them."""
    firsts = {sweep.axis: sweep.first for source in sources for sweep in source.sweeps}
    return [
        np.minimum(np.arange(0, count, blocks.tile) + -firsts.get(axis, 0) % blocks.tile, count - 1)
        for axis, count in enumerate(blocks.shape)
    ]


def _touched_by(probes: Sequence[Array], source: SummarisedInput) -> list[Array]:
    """For each dimension of a source, as (probe, tile): 1 if the crop has cells of the tile."""
    tile, touched = source.summaries.tiling.tile, []
    for sweep in source.sweeps:
        starts = np.arange(0, sweep.length, tile)
        offsets = (starts - sweep.first - probes[sweep.axis][:, None]) % sweep.length
        ends = offsets + np.minimum(tile, sweep.length - starts)
        touched.append(((offsets < sweep.size) | (ends > sweep.length)) * 1.0)
    return touched


def _frame_masks(source: SummarisedInput, masks: FrameMasks, terms: Array) -> list[Array]:
    """For rows of `masks.terms`. With `coarsen`, a cell stands for the coarse one from it on."""
    used = np.setdiff1d(terms, -1)
    unpacked = source.summaries.masks(masks.fields[used], masks.ids[used])
    known = dict(zip(used.tolist(), unpacked, strict=True))
    known[-1] = np.zeros(source.summaries.tiling.shape, bool)
    cells = [reduce(np.logical_or, map(known.__getitem__, own)) for own in terms.tolist()]
    for axis in range(len(source.sweeps)) if source.coarsen > 1 else ():
        shifts = range(source.coarsen)
        cells = [np.any([np.roll(mask, -by, axis) for by in shifts], axis=0) for mask in cells]
    return cells


def _crop_bits(source: SummarisedInput, mask: Array, corners: Array) -> Array:
    """The cells of a mask in some crops, packed as (crop, byte)."""
    starts = [corners[:, sweep.axis] for sweep in source.sweeps]
    for axis, sweep in enumerate(source.sweeps):
        mask = sweep.cut(mask, axis)
    crops = sliding_window_view(mask, [sweep.size for sweep in source.sweeps])[*starts]
    for axis in range(1, len(starts) + 1) if source.coarsen > 1 else ():
        crops = grouped(crops, axis, 0, source.coarsen).any(axis=axis + 1)
    return np.packbits(crops.reshape(len(corners) if starts else 1, -1), axis=1)
