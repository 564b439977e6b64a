"""Grids whose cells lie in rows of one latitude: regular, Gaussian and reduced ones."""

from abc import abstractmethod
from typing import Self

import numpy as np
from scipy import sparse

from vstore.regrid.cells import OUTSIDE, Cells, Stencil, box_outlines
from vstore.regrid.sphere import SAME_DEGREES
from vstore.schema.values import Array

_NO_GAP = 1.5
"""A distance of up to this many steps is a step too, as across a seam or a pole."""
_TOUCHES_POLE = 0.9
"""A row's cells reach the pole from this many steps away. Gaussian grids end at 0.77."""


def _between(ticks: Array, values: Array) -> tuple[Array, Array]:
    """The tick before each value, and the share of the way to the next; NaN beyond them."""
    before = np.clip(np.searchsorted(ticks, values, "right") - 1, 0, len(ticks) - 2)
    passed, step = values - ticks[before], ticks[before + 1] - ticks[before]
    share = np.where((passed < 0) | (passed > step), np.nan, passed / step)
    share[np.abs(passed) <= SAME_DEGREES] = 0
    share[np.abs(passed - step) <= SAME_DEGREES] = 1
    return before, share


def _edges(ticks: Array) -> Array:
    padded = np.concatenate([[2 * ticks[0] - ticks[1]], ticks, [2 * ticks[-1] - ticks[-2]]])
    return np.asarray((padded[1:] + padded[:-1]) / 2)


def _holding(edges: Array, values: Array) -> Array:
    """The interval that holds each value, or `OUTSIDE`."""
    found = np.clip(np.searchsorted(edges, values, "right") - 1, 0, len(edges) - 2)
    is_inside = (values >= edges[0] - SAME_DEGREES) & (values <= edges[-1] + SAME_DEGREES)
    return np.where(is_inside, found, OUTSIDE)


class Rows(Cells):
    """Rows are counted from the south. Values are interpolated along rows, then between them."""

    def __init__(self, lat: Array, lon: Array, parallels: Array, goes_round: bool) -> None:
        super().__init__(lat, lon)
        self._parallels, self._lat_edges = parallels, np.clip(_edges(parallels), -90, 90)
        self._ticks, self._rows = parallels, np.arange(len(parallels))
        self._turns = np.zeros(len(parallels))
        # Beyond a pole the last row comes again, half a turn away.
        for end, inner, pole in ((0, 1, -90), (-1, -2, 90)):
            steps = abs((pole - parallels[end]) / (parallels[end] - parallels[inner]))
            if goes_round and steps < _TOUCHES_POLE:
                self._lat_edges[end] = pole
            if goes_round and 0 < steps < _NO_GAP:
                at = len(self._ticks) if end else 0
                self._ticks = np.insert(self._ticks, at, 2 * pole - parallels[end])
                self._rows = np.insert(self._rows, at, self._rows[end])
                self._turns = np.insert(self._turns, at, 180)

    @abstractmethod
    def _along(self, rows: Array, lon: Array) -> tuple[Array, Array, Array]:
        """The cells west and east of each longitude, and the share of the way between them."""

    @abstractmethod
    def _holder(self, rows: Array, lon: Array) -> Array:
        """The cell that holds each longitude, or `OUTSIDE`."""

    @abstractmethod
    def bounds(self, cells: Array) -> tuple[Array, Array, Array, Array]:
        """South, north, west and east of each cell."""

    def outlines(self, cells: Array) -> Array:
        return box_outlines(*self.bounds(cells))

    def linear(self, lat: Array, lon: Array) -> Stencil:
        below, north = _between(self._ticks, lat)
        cells, weights = [], []
        for side, weight in ((below, 1 - north), (below + 1, north)):
            west, east, share = self._along(self._rows[side], lon + self._turns[side])
            cells += [west, east]
            weights += [weight * (1 - share), weight * share]
        return Stencil(np.stack(cells, axis=1), np.nan_to_num(np.stack(weights, axis=1)))

    def nearest(self, lat: Array, lon: Array) -> Array:
        own = _holding(self._lat_edges, lat)
        # Meridians converge, so the nearest centre can be in the next row.
        rows = np.clip(own + np.array([[0], [-1], [1]]), 0, len(self._parallels) - 1)
        cells = np.stack([self._holder(row, lon) for row in rows])
        their_lat, their_lon = np.radians(self.places(np.maximum(cells, 0)))
        lat, lon = np.radians(lat), np.radians(lon)
        east = np.cos(lat) * np.cos(their_lat) * np.sin((lon - their_lon) / 2) ** 2
        best = (np.sin((lat - their_lat) / 2) ** 2 + east).argmin(axis=0)
        return np.where(own == OUTSIDE, OUTSIDE, cells[best, np.arange(len(lat))])


class Rectilinear(Rows):
    """Every latitude with every longitude, in any order and at any spacing."""

    def __init__(self, lat: Array, lon: Array, lat_axis: int) -> None:
        along_lat, along_lon = lat.take(0, 1 - lat_axis), lon.take(0, lat_axis).astype("f8")
        parallels, self._lat_order = np.unique(along_lat.astype("f8"), return_index=True)
        order = np.argsort((along_lon + SAME_DEGREES) % 360, kind="stable")
        gaps = (along_lon[order] - np.roll(along_lon[order], 1) + SAME_DEGREES) % 360
        # Some files have a meridian twice, as 0 and as 360.
        order, gaps = order[gaps > 2 * SAME_DEGREES], gaps[gaps > 2 * SAME_DEGREES]
        self._lon_order = np.roll(order, -gaps.argmax())
        ordered = along_lon[self._lon_order]
        meridians = ordered[0] + (ordered - ordered[0]) % 360
        goes_round = len(gaps) > 2 and gaps.max() < _NO_GAP * np.sort(gaps)[-2]
        self._meridians, self._lon_edges = meridians, _edges(meridians)
        if goes_round:
            self._meridians = np.append(meridians, meridians[0] + 360)
            self._lon_edges[-1] = self._meridians[-2:].mean()
            self._lon_edges[0] = self._lon_edges[-1] - 360
        self._lat_axis = lat_axis
        self._strides = (lat.shape[1], 1) if lat_axis == 0 else (1, lat.shape[1])
        self._row_of = np.searchsorted(parallels, along_lat)
        self._column_of = _holding(self._lon_edges, self._east_of_edge(along_lon))
        super().__init__(lat, lon, parallels, goes_round)

    @classmethod
    def recognize(cls, lat: Array, lon: Array) -> Self | None:
        if lat.ndim != 2:
            return None
        for axis in (0, 1):
            if _repeats(lat, 1 - axis) and _repeats(lon, axis):
                lines = lat.take(0, 1 - axis), lon.take(0, axis) % 360
                if all(np.ptp(line) > 2 * SAME_DEGREES for line in lines):
                    return cls(lat, lon, axis)
        return None

    def _east_of_edge(self, lon: Array) -> Array:
        west = self._lon_edges[0] - SAME_DEGREES
        return np.asarray(west + (lon - west) % 360)

    def _cell(self, rows: Array, columns: Array) -> Array:
        columns = self._lon_order[columns % len(self._lon_order)]
        return np.asarray(self._lat_order[rows] * self._strides[0] + columns * self._strides[1])

    def _rows_and_columns(self, cells: Array) -> tuple[Array, Array]:
        index = np.unravel_index(cells, self.shape)
        return self._row_of[index[self._lat_axis]], self._column_of[index[1 - self._lat_axis]]

    def _along(self, rows: Array, lon: Array) -> tuple[Array, Array, Array]:
        first = self._meridians[0] - SAME_DEGREES
        west, share = _between(self._meridians, first + (lon - first) % 360)
        return self._cell(rows, west), self._cell(rows, west + 1), share

    def _holder(self, rows: Array, lon: Array) -> Array:
        columns = _holding(self._lon_edges, self._east_of_edge(lon))
        return np.where(columns == OUTSIDE, OUTSIDE, self._cell(rows, columns))

    def bounds(self, cells: Array) -> tuple[Array, Array, Array, Array]:
        (rows, columns), lat, lon = self._rows_and_columns(cells), self._lat_edges, self._lon_edges
        return lat[rows], lat[rows + 1], lon[columns], lon[columns + 1]

    def near(self, centre: Array, distance: float) -> Array:
        lat, lon = np.degrees([np.arcsin(centre[2]), np.arctan2(centre[1], centre[0])])
        reach = np.degrees(2 * np.arcsin(min(distance / 2, 1)))
        width = 180.0
        if abs(lat) + reach < 90:
            width = np.degrees(np.arcsin(np.sin(np.radians(reach)) / np.cos(np.radians(lat))))
        east = (self._meridians[: len(self._lon_order)] - lon + 180) % 360 - 180
        rows = np.flatnonzero(np.abs(self._parallels - lat) <= reach)
        return self._cell(rows[:, None], np.flatnonzero(np.abs(east) <= width)).ravel()

    def shares(self, south: Array, north: Array, west: Array, east: Array) -> sparse.csr_array:
        """The exact share of each box's area that each cell covers, as (box, cell)."""
        sines = (np.sin(np.radians(lat)) for lat in (self._lat_edges, south, north))
        rows, tall = _overlaps(*sines)
        # A box may begin west of the grid or end past its seam, so the edges go round twice.
        edges, count = self._lon_edges, len(self._lon_edges)
        begin = edges[0] + (west - edges[0]) % 360
        columns, wide = _overlaps(np.append(edges, edges + 360), begin, begin + east - west)
        wide[columns == count - 1] = 0
        cells = self._cell(rows[:, :, None], columns[:, None] % count)
        shares = tall[:, :, None] * wide[:, None]
        is_met = shares > 0
        starts = np.append(0, np.cumsum(is_met.sum(axis=(1, 2))))
        shape = len(south), self._lat.size
        return sparse.csr_array((shares[is_met], cells[is_met], starts), shape)


def _overlaps(edges: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """For each range, some intervals between the edges and the share of it that each covers."""
    edges = np.maximum.accumulate(edges)
    first = np.maximum(np.searchsorted(edges, low, "right") - 1, 0)
    most = int((np.searchsorted(edges, high) - first).max(initial=1))
    numbers = first[:, None] + np.arange(most)
    cuts = edges[np.minimum(first[:, None] + np.arange(most + 1), len(edges) - 1)]
    lengths = np.diff(np.clip(cuts, low[:, None], high[:, None]))
    return np.minimum(numbers, len(edges) - 2), lengths / (high - low)[:, None]


def _repeats(values: Array, axis: int) -> bool:
    return not values.strides[axis] or bool((values == values.take([0], axis)).all())


class Reduced(Rows):
    """A list of cells in rows that each go evenly round the globe, as ECMWF's and HEALPix do."""

    def __init__(self, lat: Array, lon: Array, firsts: Array) -> None:
        self._listed, self._order = firsts, np.argsort(lat[firsts])
        self._firsts = firsts[self._order]
        self._counts = np.diff(firsts, append=len(lat))[self._order]
        super().__init__(lat, lon, lat[self._firsts].astype("f8"), goes_round=True)

    @classmethod
    def recognize(cls, lat: Array, lon: Array) -> Self | None:
        if lat.ndim != 1 or np.isnan(lat).any():
            return None
        firsts = np.flatnonzero(np.diff(lat, prepend=np.inf))
        counts = np.diff(firsts, append=len(lat))
        if len(firsts) < 2 or counts.min() < 3 or len(np.unique(lat[firsts])) < len(firsts):
            return None
        numbers = np.arange(len(lat)) - np.repeat(firsts, counts)
        even = np.repeat(lon[firsts], counts) + numbers * np.repeat(360 / counts, counts)
        # GRIB 1 rounds to a thousandth of a degree.
        return cls(lat, lon, firsts) if (abs((lon - even + 180) % 360 - 180) < 2e-3).all() else None

    def _along(self, rows: Array, lon: Array) -> tuple[Array, Array, Array]:
        firsts, counts = self._firsts[rows], self._counts[rows]
        whole, share = np.divmod((lon - self._lon[firsts]) % 360 * counts / 360, 1)
        west = whole.astype(np.int64)
        share = np.where(
            abs(share - share.round()) * 360 / counts < SAME_DEGREES, share.round(), share
        )
        return firsts + west % counts, firsts + (west + 1) % counts, share

    def _holder(self, rows: Array, lon: Array) -> Array:
        west, east, share = self._along(rows, lon)
        return np.where(share < 0.5, west, east)

    def bounds(self, cells: Array) -> tuple[Array, Array, Array, Array]:
        rows = np.argsort(self._order)[np.searchsorted(self._listed, cells, "right") - 1]
        lon, half = self._lon[cells], 180 / self._counts[rows]
        return self._lat_edges[rows], self._lat_edges[rows + 1], lon - half, lon + half
