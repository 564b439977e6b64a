"""Latitude and longitude of a grid: boxes, and windows as clouds of points."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from vstore.errors import UsageError
from vstore.read.blocks import Span
from vstore.read.channels import Channel, channels_of
from vstore.read.group import GroupReader
from vstore.schema.values import Array

_AXES = (
    ("latitude", "degrees_north degree_north degrees_n degree_n", "lat latitude nav_lat xlat"),
    ("longitude", "degrees_east degree_east degrees_e degree_e", "lon longitude nav_lon xlong"),
)


@dataclass(frozen=True)
class Grid:
    """Latitude and longitude at every cell of the dimensions that they span."""

    dims: tuple[str, ...]
    lat: Array
    lon: Array


def _coordinate(fields: GroupReader, name: str, standard_name: str, units: str, names: str) -> str:
    variable = fields.variables[name]
    found = [
        other
        for other, candidate in fields.variables.items()
        if candidate.dims and set(candidate.dims) <= set(variable.dims)
        if candidate.attrs.get("standard_name") == standard_name
        or str(candidate.attrs.get("units")).lower() in units.split()
        or other.lower() in names.split()
    ]
    if not found:
        raise UsageError(
            f"{name} has no {standard_name}. Variables: {', '.join(fields.variables)}."
        )
    linked = str(variable.attrs.get("coordinates", "")).split()
    return max(found, key=lambda other: other in linked)


def spread(values: Array, own: Sequence[str], dims: Sequence[str], shape: Sequence[int]) -> Array:
    """Values over some of `dims`, as a view over all of them."""
    ordered = values.transpose([own.index(dim) for dim in dims if dim in own])
    return np.broadcast_to(ordered[tuple(slice(None) if d in own else None for d in dims)], shape)


def grid_of(fields: GroupReader, name: str) -> Grid:
    """Coordinates that vary along time, as WRF's may, must be the same at both ends of it."""
    variable = fields.variables[name]
    coordinates = [_coordinate(fields, name, *axis) for axis in _AXES]
    spanned = {dim for other in coordinates for dim in fields.variables[other].dims}
    dims = tuple(dim for dim in variable.dims if dim in spanned)
    shape = [variable.shape[variable.dims.index(dim)] for dim in dims]
    arrays = []
    for other in coordinates:
        last = 0 if fields.variables[other].time_axis is None else len(fields.axis) - 1
        values = fields.read(other, sorted({0, last}))
        if not np.array_equal(values[0], values[-1], equal_nan=True):
            raise UsageError(f"{other} moves with time, so {name} has no fixed grid.")
        arrays.append(spread(values[0], fields.variables[other].dims, dims, shape))
    return Grid(dims, *arrays)


def box_region(grid: Grid, lat: tuple[float, float], lon: tuple[float, float]) -> dict[str, slice]:
    (south, north), (west, east) = sorted(lat), lon
    width = 360 if east - west >= 360 else (east - west) % 360
    inside = (grid.lat >= south) & (grid.lat <= north) & ((grid.lon - west) % 360 <= width)
    if not inside.any():
        raise UsageError(
            f"No cell lies in lat={lat}, lon={lon}. The grid covers latitudes "
            f"{np.nanmin(grid.lat):.2f} to {np.nanmax(grid.lat):.2f} and longitudes "
            f"{np.nanmin(grid.lon):.2f} to {np.nanmax(grid.lon):.2f}."
        )
    region = {}
    for axis, dim in enumerate(grid.dims):
        hit = np.flatnonzero(inside.any(axis=tuple(a for a in range(inside.ndim) if a != axis)))
        size = inside.shape[axis]
        if inside.ndim > 1 and hit[0] == 0 and hit[-1] == size - 1 and len(hit) < size:
            raise UsageError(
                f"lon={lon} crosses the edge of the grid in {dim}. Read it as two boxes."
            )
        region[dim] = slice(int(hit[0]), int(hit[-1]) + 1)
    return region


@dataclass(frozen=True)
class Points:
    """One row for each cell and step: float32 latitude and longitude, channels, and the time."""

    coords: Array
    data: Array
    datetimes: Array
    static: Array


class PointCloud:
    """The rows that do not depend on time are made once."""

    def __init__(
        self,
        fields: GroupReader,
        names: Sequence[str],
        static: Sequence[str],
        spans: dict[str, Span],
    ) -> None:
        self._fields, self._spans = fields, spans
        grid = grid_of(fields, names[0])
        self.rank = len(grid.dims)
        for name in [*names, *static]:
            dims = fields.variables[name].dims
            if not (
                set(dims) <= set(grid.dims) if name in static else dims[-self.rank :] == grid.dims
            ):
                raise UsageError(f"{name}{dims} is not on the grid {grid.dims} of {names[0]}.")
        self.channels = channels_of(fields, names, self.rank, spans)
        cut = tuple(slice(*spans[dim]) for dim in grid.dims)
        lat, lon = grid.lat[cut], grid.lon[cut]
        lon = np.where(np.abs(lon) > 180, (lon + 180) % 360 - 180, lon)
        self._coords = np.stack([lat.ravel(), lon.ravel()], axis=1).astype("f4")
        self._located = np.isfinite(self._coords).all(axis=1)
        self.static = np.empty((lat.size, len(static)), "f4")
        for column, name in enumerate(static):
            values = fields.read(name, [0], spans)[0]
            self.static[:, column] = spread(
                values, fields.variables[name].dims, grid.dims, lat.shape
            ).ravel()

    def rows(self, steps: range, channels: Sequence[Channel], drop_missing: bool) -> Points:
        fields, reader, cells = self._fields, self._fields.arrays.get(), len(self._coords)
        names = dict.fromkeys(channel.variable for channel in channels)
        arrays = {name: fields.empty(name, len(steps), self._spans, "f4") for name in names}
        fields.fill([(name, steps, out) for name, out in arrays.items()], self._spans)
        levels = {
            n: a.reshape(len(steps), math.prod(a.shape[1:]) // cells, cells)
            for n, a in arrays.items()
        }
        planes = [levels[channel.variable][:, channel.level] for channel in channels]
        kept = reader.buffers.empty((len(steps), cells), np.dtype(bool))
        counts = np.zeros(len(steps) + 1, np.int64)

        def choose(step: int) -> None:
            kept[step] = self._located
            for plane in planes if drop_missing else ():
                kept[step] &= np.isfinite(plane[step])
            counts[step + 1] = np.count_nonzero(kept[step])

        reader.run([partial(choose, step) for step in range(len(steps))], kept.nbytes)
        edges = np.cumsum(counts).tolist()
        times = fields.axis.to_dates(fields.axis.ticks[steps.start : steps.stop])
        coords, data, static = (
            reader.buffers.empty((edges[-1], width), np.dtype("f4"))
            for width in (2, len(planes), self.static.shape[1])
        )
        points = Points(coords, data, reader.buffers.empty((edges[-1],), times.dtype), static)
        # Latitude and longitude move as one 8-byte number, which is much faster than as a row.
        pairs = self._coords.view("f8")[:, 0]

        def gather(step: int) -> None:
            rows, mask = slice(edges[step], edges[step + 1]), kept[step]
            coords.view("f8")[rows, 0] = pairs[mask]
            points.datetimes[rows] = times[step]
            for column, plane in enumerate(planes):
                data[rows, column] = plane[step][mask]
            for column in range(static.shape[1]):
                static[rows, column] = self.static[:, column][mask]

        reader.run([partial(gather, step) for step in range(len(steps))], coords.nbytes)
        return points
