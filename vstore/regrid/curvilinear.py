"""Grids of rows and columns that bend: projected, rotated and tripolar ones."""

import math
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from vstore.read.geography import unit_vectors
from vstore.regrid import sphere
from vstore.regrid.cells import OUTSIDE, Cells, Stencil
from vstore.regrid.scattered import Scattered
from vstore.schema.values import Array

_MOST_IN_A_TREE = 1 << 22
_MOST_MOVES = 12
_SETTLED = 1e-7
_HALO = 2
_CORNERS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])


class Curvilinear(Cells):
    """A place is found by Newton's method, which starts at the nearest cell."""

    def __init__(self, lat: Array, lon: Array) -> None:
        # Ocean models give one place to all cells of the land that they leave out.
        if (is_void := _like_a_neighbour(lat, lon, 0) & _like_a_neighbour(lat, lon, 1)).any():
            lat = np.where(is_void, np.nan, lat)
        super().__init__(lat, lon)
        self._stride = math.ceil(math.sqrt(lat.size / _MOST_IN_A_TREE))
        some = (slice(None, None, self._stride),) * 2
        self._scattered = Scattered(lat[some], lon[some])
        self._goes_round = np.array([self._closes(axis) for axis in (0, 1)])

    def centres(self, cells: Array) -> Array:
        return self._scattered.centres(cells) if self._stride == 1 else super().centres(cells)

    def _closes(self, axis: int) -> bool:
        """Whether the last cells along an axis lie one step before the first."""
        ends = (part.take([-2, -1, 0], axis) for part in (self._lat, self._lon))
        step, closing = sphere.length(np.diff(np.moveaxis(unit_vectors(*ends), axis, 0), axis=0))
        return self.shape[axis] > 3 and bool((abs(closing - step) < step / 2).mean() > 0.5)

    def _cells(self, index: Array) -> Array:
        rows, columns = np.moveaxis(index, -1, 0)
        return np.asarray(np.ravel_multi_index((rows, columns), self.shape, mode="wrap"))

    def _first_corner(self, position: Array) -> Array:
        corner = np.floor(position).astype(np.int64)
        return np.where(self._goes_round, corner, np.clip(corner, 0, np.array(self.shape) - 2))

    def _locate(self, places: Array) -> tuple[Array, Array]:
        """The four cells around each place, and its position among them from 0 to 1.

        Beyond the grid, the position leaves that range. It is NaN if none was found.
        """
        distances, nearest = self._scattered.closest(places)
        start = np.unravel_index(nearest, self._scattered.shape)
        position = np.stack(start, axis=1) * float(self._stride)
        corner, is_found = self._first_corner(position), np.zeros(len(places), bool)
        own, axes = np.flatnonzero(np.isfinite(distances)), sphere.tangents(places)
        last = np.array(self.shape) - 1
        for _ in range(_MOST_MOVES):
            cells = self._cells(corner[own, None] + _CORNERS)
            centres = self.centres(cells)
            with np.errstate(all="ignore"):
                within, has_settled = _solve(centres @ axes[own], position[own] - corner[own])
            moved = corner[own] + np.clip(within, -2 * self._stride, 2 * self._stride)
            is_near = ((moved > -1) & (moved < last + 1) | self._goes_round).all(axis=1)
            is_near &= np.isfinite(moved).all(axis=1) & (sphere.dot(centres[:, 0], places[own]) > 0)
            own, within, has_settled = own[is_near], within[is_near], has_settled[is_near]
            position[own] = moved[is_near]
            following = self._first_corner(position[own])
            stays = ((following == corner[own]) | (abs(within - 0.5) < 0.5 + 1e-4)).all(axis=1)
            is_found[own[stays & has_settled]] = True
            corner[own[~stays]] = following[~stays]
            if not len(own := own[~(stays & has_settled)]):
                break
        within = np.where(is_found[:, None], position - corner, np.nan)
        return self._cells(corner[:, None] + _CORNERS), within

    def linear(self, lat: Array, lon: Array) -> Stencil:
        cells, within = self._locate(unit_vectors(lat, lon))
        is_inside = (abs(within - 0.5) < 0.5 + 1e-4).all(axis=1)
        shares = np.clip(within, 0, 1)[:, None]
        weights = np.where(_CORNERS, shares, 1 - shares).prod(axis=2)
        weights[~is_inside] = 0
        if self._stride == 1 and len(rest := np.flatnonzero(~is_inside)):
            # Cells also meet where their indices do not, as along the fold of a tripolar grid.
            cells[rest, :3], weights[rest, :3] = self._scattered.linear(lat[rest], lon[rest])
        return Stencil(cells, weights)

    def nearest(self, lat: Array, lon: Array) -> Array:
        places = unit_vectors(lat, lon)
        cells, within = self._locate(places)
        best = sphere.length(self.centres(cells) - places[:, None]).argmin(axis=1)
        is_inside = (abs(within - 0.5) <= 1).all(axis=1)
        nearest = np.where(is_inside, cells[np.arange(len(cells)), best], OUTSIDE)
        if self._stride == 1 and len(rest := np.flatnonzero(~is_inside)):
            nearest[rest] = self._scattered.nearest(lat[rest], lon[rest])
        return nearest

    def outlines(self, cells: Array) -> Array:
        index = np.stack(np.unravel_index(cells, self.shape), axis=-1)
        corners = []
        for step in _CORNERS[[0, 1, 3, 2]] - 0.5:
            # At the rim of the grid, this extrapolates.
            first = self._first_corner(index + step)
            shares = (index + step - first)[:, None]
            weights = np.where(_CORNERS, shares, 1 - shares).prod(axis=2)
            centres = self.centres(self._cells(first[:, None] + _CORNERS))
            corners.append(np.einsum("nk,nki->ni", weights, centres))
        return sphere.normalized(np.stack(corners, axis=1))

    def near(self, centre: Array, distance: float) -> Array:
        search = self._scattered.near if self._stride == 1 else super().near
        cells = search(centre, distance)
        return cells[~np.isin(cells, self._halo)]

    @cached_property
    def _halo(self) -> Array:
        """The cells at the rim that repeat cells further in, and would count twice in a mean."""
        rows, columns = (np.minimum(np.arange(n), np.arange(n)[::-1]) for n in self.shape)
        rim = np.flatnonzero((rows <= _HALO)[:, None] | (columns <= _HALO))
        rim = rim[np.isfinite(self.centres(rim)).all(axis=1)]
        depth = np.minimum(rows[rim // len(columns)], columns[rim % len(columns)])
        rim = rim[np.argsort(depth, kind="stable")]
        pairs = KDTree(self.centres(rim)).query_pairs(sphere.SAME_DISTANCE, output_type="ndarray")
        return np.asarray(rim[pairs[:, 0]])


def _like_a_neighbour(lat: Array, lon: Array, axis: int) -> Array:
    same = (lat == np.roll(lat, 1, axis)) & (lon == np.roll(lon, 1, axis))
    return np.asarray(same | np.roll(same, -1, axis))


def _solve(corners: Array, guess: Array) -> tuple[Array, Array]:
    """Where in each quadrilateral of (n, 4, 2) the origin lies, and whether that is certain."""
    first, right, below, last = np.ascontiguousarray(corners.transpose(1, 2, 0))
    down, across, twist = below - first, right - first, last - below - right + first
    row, column = guess.T
    for _ in range(3):
        by_row, by_column = down + twist * column, across + twist * row
        miss = first + by_row * row + across * column
        area = by_row[0] * by_column[1] - by_row[1] * by_column[0]
        rows = (miss[0] * by_column[1] - miss[1] * by_column[0]) / area
        columns = (by_row[0] * miss[1] - by_row[1] * miss[0]) / area
        row, column = row - rows, column - columns
    return np.stack([row, column], axis=1), abs(rows) + abs(columns) < _SETTLED
