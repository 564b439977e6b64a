"""Finding the place of a crop on another grid. Cells are indices, as (..., dimension)."""

import itertools
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from vstore.errors import UsageError
from vstore.read.geography import Grid, unit_vectors
from vstore.sample.regions import Spans
from vstore.sample.streams.grid import StreamGrid
from vstore.schema.values import Array

_PROBES_A_SIDE = 9
_INDEXED_A_SIDE = 256


def product(*along: Any) -> Array:
    """Every combination of indices along each dimension, as (cell, dimension)."""
    if not along:
        return np.zeros((1, 0), np.int64)
    return np.stack(np.meshgrid(*along, indexing="ij"), axis=-1).reshape(-1, len(along))


def probes(spans: Spans) -> Array:
    """A few cells, spread evenly over a box."""
    along = (np.linspace(start, stop - 1, _PROBES_A_SIDE) for start, stop in spans.values())
    return product(*(np.unique(indices.astype(np.int64)) for indices in along))


def _distances(places: Array, others: Array) -> Array:
    """Infinite for cells that have no place, such as those beside a satellite's disk."""
    distances = np.sqrt(np.square(places - others).sum(axis=-1))
    return np.where(np.isnan(distances), np.inf, distances)


class _Places:
    """Where the cells of a region are: on the globe, or else by coordinates of the same names."""

    def __init__(self, grid: StreamGrid, located: Grid | None) -> None:
        self.dims, self._located = grid.dims, located
        self.region = {dim: grid.region[dim] for dim in grid.dims}
        self.sizes = np.array([grid.sizes[dim] for dim in grid.dims], np.int64)
        self.low, self.high = np.array([*self.region.values()], np.int64).reshape(-1, 2).T
        seam = located and located.seam
        self.wraps = np.array([dim == seam and dim not in grid.bounded for dim in grid.dims], bool)
        self._axes: dict[str, Any] = {} if located else {d: grid.coordinate(d) for d in grid.dims}

    @property
    def is_known(self) -> bool:
        return all(axis is not None for axis in self._axes.values())

    def at(self, cells: Array) -> Array:
        """As (..., coordinate)."""
        along = dict(zip(self.dims, np.moveaxis(cells % self.sizes, -1, 0), strict=True))
        if self._located is None:
            return np.stack([self._axes[d][along[d]] for d in sorted(along)], axis=-1, dtype="f8")
        index = tuple(along.values())
        places = unit_vectors(self._located.lat[index], self._located.lon[index])
        return np.broadcast_to(places, (*cells.shape[:-1], 3))

    def centre(self, corners: Array, lengths: Array) -> Array:
        middles = product(*(np.array([length - 1, length]) // 2 for length in lengths))
        return np.asarray(self.at(corners[..., None, :] + middles).mean(axis=-2))

    def directions(self, cells: Array) -> Array:
        """The way to the next cell along each dimension, as (cell, dimension, coordinate)."""
        cells, unit = cells[:, None] % self.sizes, np.eye(len(self.dims), dtype=np.int64)
        here = self.at(cells)
        ahead = self.at(np.minimum(cells + unit, self.sizes - 1)) - here
        behind = here - self.at(np.maximum(cells - unit, 0))
        is_lacking = ~(np.abs(ahead).sum(axis=-1, keepdims=True) > 0)
        return np.nan_to_num(np.where(is_lacking, behind, ahead))

    @cached_property
    def _index(self) -> tuple[Any, Array, int]:
        """A tree of every so many cells, those cells, and how far apart they are at most."""
        from scipy.spatial import KDTree

        strides = -((self.low - self.high) // _INDEXED_A_SIDE) if len(self.dims) > 1 else [1]
        cells = product(*map(np.arange, self.low, self.high, strides))
        places = self.at(cells)
        is_known = np.isfinite(places).all(axis=-1)
        return KDTree(places[is_known]), cells[is_known], int(max(strides))

    def nearest(self, places: Array) -> Array:
        """The tree finds a cell close by. A grid is smooth, so going downhill finds the best."""
        tree, indexed, stride = self._index
        if not len(indexed):
            return np.tile(self.low, (len(places), 1))
        cells: Array = indexed[tree.query(np.nan_to_num(places))[1]]
        # A cell comes before its neighbours, so that it stays where none of them is nearer.
        moves = product(*[[0, -1, 1, -2, 2]] * len(self.dims))
        while stride > 1:
            stride, rows = -(-stride // 4), np.arange(len(cells))
            while len(rows):
                around = cells[rows, None] + stride * moves
                within = np.clip(around, self.low, self.high - 1)
                around = np.where(self.wraps, around % self.sizes, within)
                best = _distances(self.at(around), places[rows, None]).argmin(axis=1)
                cells[rows] = around[np.arange(len(rows)), best]
                rows = rows[best > 0]
        return cells

    def touches(self, cells: Array, places: Array) -> Array:
        """Whether each place is no further from its cell than that cell's neighbours are."""
        moves = product(*[[-1, 0, 1]] * len(self.dims))
        around = np.clip(cells[:, None] % self.sizes + moves, 0, self.sizes - 1)
        own = self.at(cells)
        reaches = _distances(self.at(around), own[:, None])
        reach = reaches.max(axis=1, where=reaches < np.inf, initial=0)
        return np.asarray(_distances(places, own) <= reach)


class Centring:
    """Puts the crop of a stream on another grid where the first stream's crop is."""

    def __init__(
        self,
        grid: StreamGrid,
        crop: Mapping[str, int],
        first: StreamGrid,
        first_crop: Mapping[str, int],
    ) -> None:
        located = grid.places(), first.places()
        self._own, self._first = (
            _Places(one, places if all(located) else None)
            for one, places in zip((grid, first), located, strict=True)
        )
        is_alike = set(grid.dims) == set(first.dims) and self._own.is_known and self._first.is_known
        if len(grid.dims) != 2 or not (all(located) or is_alike):
            raise UsageError(
                "Its crop cannot be centred on the first stream's: that takes a 2-D grid, and "
                "latitudes and longitudes for both. Give it a region instead."
            )
        self._lengths, self._first_lengths = (
            np.array([sizes.get(dim, one.lengths[dim]) for dim in one.dims], np.int64)
            for one, sizes in ((grid, crop), (first, first_crop))
        )
        self._wraps = self._own.wraps & [dim in crop for dim in grid.dims]

    def fits(self, first_corners: Array) -> Array:
        """Whether the middle of each of the first stream's crops lies on this grid."""
        places = self._first.centre(first_corners, self._first_lengths)
        return self._own.touches(self._own.nearest(places), places)

    def place(self, first_corners: Array) -> tuple[Array, Array]:
        """The corners of its crops, and along which dimensions those must be reversed."""
        own, lengths = self._own, self._lengths
        places = self._first.centre(first_corners, self._first_lengths)
        nearest = own.nearest(places)
        # An even size has its middle on either side of the nearest cell.
        choices = nearest[:, None] - product(*zip(lengths // 2, (lengths - 1) // 2, strict=True))
        choices = np.where(self._wraps, choices, np.clip(choices, own.low, own.high - lengths))
        best = _distances(own.centre(choices, lengths), places[:, None]).argmin(axis=1)
        return choices[np.arange(len(best)), best], self._reversed(nearest, first_corners)

    def _reversed(self, cells: Array, first_corners: Array) -> Array:
        if len(self._first.dims) != 2:
            return np.zeros(cells.shape, bool)
        middles = first_corners + self._first_lengths // 2
        own, first = self._own.directions(cells), self._first.directions(middles)
        alike = np.einsum("nic,njc->nij", _normed(own), _normed(first))
        along, across = np.abs(alike[:, [0, 1], [0, 1]]), np.abs(alike[:, [0, 1], [1, 0]])
        is_transposed = across.sum(axis=1) > along.sum(axis=1)
        alike = np.where(is_transposed[:, None, None], alike[..., ::-1], alike)
        return np.asarray(alike[:, [0, 1], [0, 1]] < 0)

    def covers(self, first_corner: Array) -> bool:
        """Whether its crop is as wide as the first stream's, when that lies at this corner."""
        own, lengths = self._own, self._first_lengths.tolist()
        box = dict(zip(self._first.dims, zip(itertools.repeat(0), lengths), strict=True))
        places = self._first.at(first_corner + probes(box))
        places = places[np.isfinite(places).all(axis=-1)]
        cells = own.nearest(places)
        cells, places = (part[own.touches(cells, places)] for part in (cells, places))
        if not len(cells):
            return False
        inverse = np.linalg.pinv(own.directions(cells))
        indices = cells + np.clip(np.einsum("nc,nci->ni", places - own.at(cells), inverse), -1, 1)
        middle = own.nearest(self._first.centre(first_corner[None], self._first_lengths))
        turns = np.round((indices - middle) / own.sizes) * own.wraps
        widths = np.ptp(indices - turns * own.sizes, axis=0)
        return bool((np.minimum(widths, own.high - own.low) <= self._lengths + 0.05).all())

    def first_cells(self) -> Array:
        """Cells of the first grid that lie near some of this one's."""
        return self._first.nearest(self._own.at(probes(self._own.region)))


def _normed(vectors: Array) -> Array:
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / np.where(lengths > 0, lengths, 1))
