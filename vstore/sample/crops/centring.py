"""Finding the place of a crop on another grid."""

import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from vstore.errors import UsageError
from vstore.read.blocks import Span
from vstore.read.geography import Grid, coordinate_of, unit_vectors
from vstore.sample.regions import Spans
from vstore.sample.streams.recipe import Recipe
from vstore.sample.streams.selection import Selection
from vstore.schema.values import Array

_BLOCK_SIDE = 32
_PROBES_A_SIDE = 9


def probes(spans: Spans) -> Iterator[dict[str, int]]:
    """A few indices, spread evenly over a box."""
    along = (
        np.unique(np.linspace(start, stop - 1, _PROBES_A_SIDE).astype(int)).tolist()
        for start, stop in spans.values()
    )
    return (dict(zip(spans, indices, strict=True)) for indices in itertools.product(*along))


def _distances(places: Array, place: Array) -> Array:
    """Infinite for cells that have no place, such as those beside a satellite's disk."""
    distances = np.sqrt(np.square(places - place).sum(axis=-1))
    return np.where(np.isnan(distances), np.inf, distances)


class _Places:
    """Where the cells of a region are: on the globe, or else by coordinates of the same names."""

    def __init__(self, selection: Selection, grid: Grid | None) -> None:
        self.dims, self._sizes, self.grid = selection.grid, selection.sizes, grid
        self.region = {dim: selection.spans[dim] for dim in self.dims}
        self._axes = [] if grid else [coordinate_of(selection.group, dim) for dim in self.dims]

    @property
    def is_known(self) -> bool:
        return all(axis is not None for axis in self._axes)

    def _at(self, indices: Sequence[Array]) -> Array:
        """As (*lengths, coordinate), for indices along each dimension."""
        indices = [own % size for own, size in zip(indices, self._sizes.values(), strict=True)]
        if self.grid:
            box = np.ix_(*indices)
            return unit_vectors(self.grid.lat[box], self.grid.lon[box])
        along = (np.asarray(axis, "f8")[own] for axis, own in zip(self._axes, indices, strict=True))
        planes = dict(zip(self.dims, np.meshgrid(*along, indexing="ij"), strict=True))
        return np.stack([planes[dim] for dim in sorted(planes)], axis=-1)

    def centre(self, cells: Spans) -> Array:
        middles = [np.array([sum(cells[d]) - 1, sum(cells[d])]) // 2 for d in self.dims]
        places = self._at(middles)
        return np.asarray(places.reshape(-1, places.shape[-1]).mean(axis=0))

    @cached_property
    def _blocks(self) -> tuple[list[tuple[Array, ...]], Array, Array]:
        """Blocks of cells; for each, the place of one cell and how far the others lie from it."""
        sides = (
            np.split(np.arange(start, stop), range(_BLOCK_SIDE, stop - start, _BLOCK_SIDE))
            for start, stop in self.region.values()
        )
        blocks, middles, radii = [], [], []
        for block in itertools.product(*sides):
            places = self._at(block)
            known = places[np.isfinite(places).all(axis=-1)]
            if len(known):
                blocks.append(block)
                middles.append(known[_distances(known, known.mean(axis=0)).argmin()].copy())
                radii.append(_distances(known, middles[-1]).max())
        return blocks, np.array(middles), np.array(radii)

    def nearest(self, place: Array) -> dict[str, int]:
        """Only blocks that may hold a nearer cell than the best so far are searched."""
        blocks, middles, radii = self._blocks
        best, cell = np.inf, {dim: start for dim, (start, _) in self.region.items()}
        least = _distances(middles, place) - radii if blocks else radii
        for number in np.argsort(least, kind="stable").tolist():
            if least[number] >= best:
                break
            distances = _distances(self._at(blocks[number]), place)
            if distances.min() < best:
                best, found = distances.min(), np.unravel_index(distances.argmin(), distances.shape)
                along = zip(self.dims, blocks[number], found, strict=True)
                cell = {dim: int(indices[at]) for dim, indices, at in along}
        return cell

    def touches(self, cell: dict[str, int], place: Array) -> bool:
        """Whether a place is no further from a cell than that cell's neighbours are."""
        along = zip(cell.values(), self._sizes.values(), strict=True)
        around = [np.clip(at % size + np.arange(-1, 2), 0, size - 1) for at, size in along]
        places = self._at(around)
        reaches = _distances(places, places[1, 1])
        return bool(_distances(place, places[1, 1]) <= reaches[reaches < np.inf].max(initial=0))


class Centring:
    """Puts the crop of a stream on another grid where the first stream's crop is."""

    def __init__(self, recipe: Recipe, first: Selection) -> None:
        own, self._crop = recipe.selection, recipe.crop
        grids = own.located_if_possible(), first.located_if_possible()
        self._own, self._first = (
            _Places(selection, grid if all(grids) else None)
            for selection, grid in zip((own, first), grids, strict=True)
        )
        is_alike = set(own.grid) == set(first.grid) and self._own.is_known and self._first.is_known
        if len(own.grid) != 2 or not (all(grids) or is_alike):
            raise UsageError(
                "Its crop cannot be centred on the first stream's: that takes a 2-D grid, and "
                "latitudes and longitudes for both. Give it a region instead."
            )
        seam = self._own.grid and self._own.grid.seam
        self._seam = None if seam in own.bounded else seam

    def cells(self, first_cells: Spans) -> dict[str, Span] | None:
        """At an edge the crop moves inwards. None if the middle of `first_cells` lies outside."""
        place = self._first.centre(first_cells)
        nearest, choices = self._own.nearest(place), []
        if not self._own.touches(nearest, place):
            return None
        for dim, at in nearest.items():
            low, high = self._own.region[dim]
            size = self._crop.get(dim, high - low)
            # An even size has its middle on either side of the nearest cell.
            starts = {at - size // 2, at - (size - 1) // 2}
            if dim != self._seam or dim not in self._crop:
                starts = {min(max(start, low), high - size) for start in starts}
            choices.append([(dim, (start, start + size)) for start in sorted(starts)])
        crops = map(dict, itertools.product(*choices))
        return min(crops, key=lambda crop: float(_distances(self._own.centre(crop), place)))

    def first_cells(self) -> Iterator[dict[str, int]]:
        """Cells of the first grid that lie near some of this one's."""
        for cell in probes(self._own.region):
            yield self._first.nearest(self._own.centre({d: (at, at + 1) for d, at in cell.items()}))
