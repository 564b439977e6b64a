"""Judging crops by coarse tiles: how much of them has a value, and how much it rains there."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

import numpy as np

from vstore.errors import UsageError, unknown_name
from vstore.read.blocks import Span
from vstore.sample.crops.placement import Cells, Placement, Side
from vstore.sample.streams.parts import ONLY_FIELD, Part, Reading
from vstore.sample.streams.recipe import Recipe
from vstore.sample.streams.treatment import Treatment
from vstore.schema.statistics import tile_size, tiles_of
from vstore.schema.values import Array
from vstore.stats.stored import StoredStats

_MEASURED_FIELDS_KEPT = 4096


def _corners(allowed: Span, tile: int) -> Array:
    """Crops start at a tile's corner, or touch the edge of the region."""
    low, last = allowed[0], allowed[1] - 1
    return np.unique([low, *range(-(-low // tile) * tile, last, tile), last])


def _cover(starts: Array, size: int, length: int, tile: int) -> Array:
    """The share of each tile that each crop covers, also across the seam."""
    lows = np.arange(0, length, tile)
    highs = np.minimum(lows + tile, length)
    cells = np.zeros((len(starts), len(lows)))
    for turned in (starts[:, None] % length, starts[:, None] % length - length):
        cells += np.maximum(np.minimum(turned + size, highs) - np.maximum(turned, lows), 0)
    return np.asarray(cells / (highs - lows))


def _total(tiles: Array, places: Array) -> Array:
    """For (field, anchor): the sum of each anchor's tiles."""
    total: Array = tiles[places[0]]
    for own in places[1:]:
        total += tiles[own]
    return total


class _PartJudge:
    """Tiles come from the stored summaries. Fields that those do not describe are read."""

    def __init__(self, part: Part, sides: Mapping[str, Side], corners: Mapping[str, Array]) -> None:
        selection = part.selection
        self._part = replace(part, treatment=Treatment(part.treatment.valid), figures=None)
        self._is_summed = part.treatment.reduce is not None
        self._dims = [dim for dim in part.dims if dim in selection.grid]
        sizes = selection.sizes
        tile = tile_size([sizes[dim] for dim in self._dims])
        self._covers, self._tile_cells = [], np.ones((), "f4")
        for dim in self._dims:
            side = sides[dim]
            starts = np.array([side.start(corner) for corner in corners[side.leading].tolist()])
            self._covers.append(_cover(starts, side.size, sizes[dim], tile).astype("f4"))
            lengths = np.diff([*range(0, sizes[dim], tile), sizes[dim]]).astype("f4")
            self._tile_cells = np.multiply.outer(self._tile_cells, lengths)
        self._cells = math.prod(sides[dim].size for dim in self._dims)
        self._leading, self._order = [sides[dim].leading for dim in self._dims], list(corners)
        self._measured = lru_cache(_MEASURED_FIELDS_KEPT)(self._measure)

    @cached_property
    def _stored(self) -> StoredStats | None:
        group, name = self._part.selection.group, self._part.name
        variable = group.variables[name]
        is_summarised = variable.origins and group.snapshot.catalog.is_field(variable)
        if is_summarised and list(group.dimensions(name).grid) == self._dims:
            return StoredStats(group, name)
        return None

    def _measure(self, field: int, member: int | None) -> tuple[Array, ...]:
        grid = self._part.selection.grid
        whole = {dim: (0, size) for dim, size in self._part.selection.sizes.items()}
        (values,) = Reading(self._part, whole, member, ONLY_FIELD + field, np.zeros(1)).values()
        own = [grid.index(dim) + 1 for dim in self._dims]
        values = np.moveaxis(values, own, range(1, len(own) + 1))
        values = values.reshape(values.shape[: len(own) + 1])
        return tuple(part.mean(axis=0) for part in tiles_of(values, len(own)))

    def _tiles(self, fields: Array, member: int | None) -> tuple[Array, Array]:
        """Missing cells and amounts of rising fields, and last of all zeros, for the padding."""
        missing, amounts = np.zeros((2, len(fields) + 1, *self._tile_cells.shape), "f4")
        is_known = np.zeros(len(fields), bool)
        if self._stored is not None:
            low, high = self._part.treatment.valid or (-math.inf, math.inf)
            steps, leads = self._part.steps_and_leads(fields)
            for tiles in self._stored.tiles(steps, leads, self._part.spans(member)):
                missing[tiles.places], amounts[tiles.places] = tiles.missing, tiles.amounts
                is_known[tiles.places] = ~((tiles.least < low) | (tiles.greatest > high))
        for at in np.flatnonzero(~is_known).tolist():
            missing[at], amounts[at] = self._measured(int(fields[at]), member)
        return missing, amounts

    def _by_crop(self, tiles: Array, covers: Sequence[Array]) -> Array:
        """From (any, *tiles) to (any, *corners), over the dimensions of the first grid."""
        # Many small products, for which BLAS starts no threads that would take the cores.
        for cover in covers:
            tiles = np.moveaxis(tiles, 1, -1) @ cover.T
        own = [self._leading.index(dim) + 1 for dim in self._order if dim in self._leading]
        spread = (slice(None) if dim in self._leading else None for dim in self._order)
        return tiles.transpose(0, *own)[:, *spread]

    def judge(self, fields: Array, member: int | None, weigh: bool) -> tuple[Array, Array | int]:
        """For (field, frame, anchor): the most that each crop may lack, as a share; its amount."""
        distinct = np.unique(fields[fields >= 0])
        places = np.where(fields >= 0, np.searchsorted(distinct, fields), -1)
        missing, amounts = self._tiles(distinct, member)
        # All missing cells of a touched tile count, so the valid share is never overstated.
        touched = [(cover > 0).astype("f4") for cover in self._covers]
        if self._is_summed:
            frames = (_total(missing, frame) for frame in places.swapaxes(0, 1))
            lacking = np.asarray(sum(np.minimum(cells, self._tile_cells) for cells in frames))
        else:
            lacking = _total(np.minimum(missing, self._tile_cells), places[0])
        share = self._by_crop(lacking, touched) / (self._cells * places.shape[1])
        if not weigh:
            return share, 0
        total = _total(amounts, places.reshape(-1, places.shape[-1]))
        return share, self._by_crop(total, self._covers)


class Judge:
    """Holds `min_valid` against each variable of the streams on the first one's grid."""

    def __init__(
        self,
        recipes: Mapping[str, Recipe],
        placement: Placement,
        min_valid: float,
        weight_by: str | None,
    ) -> None:
        self._min_valid, self._weight_by = min_valid, weight_by
        self._recipes = {name: recipes[name] for name in placement.sides}
        timed = {part.name for recipe in self._recipes.values() for part in recipe.timing.parts}
        if weight_by is not None and weight_by not in timed:
            kind = "variable for weight_by, among those on the first stream's grid,"
            raise UsageError(unknown_name(kind, weight_by, timed))
        tile = tile_size(list(next(iter(recipes.values())).selection.sizes.values()))
        self._corners = {dim: _corners(span, tile) for dim, span in placement.corners.items()}
        corners = itertools.product(*(starts.tolist() for starts in self._corners.values()))
        self._crops = [placement.cells(dict(zip(self._corners, c, strict=True))) for c in corners]
        self._is_placed = np.array([cells is not None for cells in self._crops])
        self._judges = {
            part: _PartJudge(part, placement.sides[name], self._corners)
            for name, recipe in self._recipes.items()
            for part in recipe.parts
            if not part.is_forcing and (min_valid or part.name == weight_by)
        }
        self.lacking: dict[str, None] = {}
        """The variables and streams that have ruled out a crop so far."""

    def weights(self, anchors: Array) -> Array:
        """(anchor, crop): zero where too little may be valid, for any member that may be drawn."""
        shape = (len(anchors), *map(len, self._corners.values()))
        allowed, amounts = np.ones(shape, bool), np.full(shape, float(self._weight_by is None))
        for name, recipe in self._recipes.items():
            timing = recipe.timing
            for member, frames in timing.find(anchors):
                is_there = np.ones(len(anchors), bool)
                for _, found in frames:
                    is_there &= found.is_there.all(axis=0)
                rows, timed = np.flatnonzero(is_there), dict(zip(timing.parts, frames, strict=True))
                for part in (part for part in recipe.parts if part in self._judges and len(rows)):
                    fields = ONLY_FIELD[..., None]
                    if part in timed:
                        fields = timed[part][0].fields(timed[part][1])[..., rows]
                    weigh = part.name == self._weight_by
                    lacking, amount = self._judges[part].judge(fields, member, weigh)
                    is_valid = np.maximum(1 - lacking, 0) >= self._min_valid - 1e-9
                    allowed[rows] &= is_valid
                    amounts[rows] += amount
                    if not is_valid.all():
                        self.lacking[f"{part.name} in the stream {name!r}"] = None
        return np.asarray((allowed * amounts).reshape(len(anchors), -1) * self._is_placed)

    def draw(self, anchor: int, rng: np.random.Generator) -> Cells:
        (weights,) = self.weights(np.array([anchor]))
        cells = self._crops[rng.choice(len(weights), p=weights / weights.sum())]
        assert cells is not None
        return cells
