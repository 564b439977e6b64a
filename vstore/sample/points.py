"""Windows as clouds of points: one row for each cell and step."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, Literal

import numpy as np

from vstore.errors import UsageError, counted, unknown_name
from vstore.read import geography
from vstore.read.archive import Archive, require_memory, whole_number
from vstore.read.channels import Channel, channels_of
from vstore.read.geography import Box, Grid, cut, spread
from vstore.sample.regions import Spans, working_dtype
from vstore.sample.sources.pointwise import normalize
from vstore.sample.windows.contents import LevelStatistics
from vstore.schema.values import Array

type DropMissing = Literal["any", "all", "none"]

_CELLS_A_TASK = 1 << 16
_STEP = ""
"""Stands for time among dimensions."""


@dataclass(frozen=True)
class Points:
    """One row for each cell and step.

    Attributes
    ----------
    coords
        Latitude and longitude in degrees, as float32 of (row, 2).
    data
        float32 of (row, channel).
    datetimes
        The time of each row.
    static
        float32 of (row, static variable).
    channels
        The name of each column of `data`, such as `t_850`.

    Examples
    --------
    >>> points = vstore.Reader("radklim.icechunk").points(end="2010-01-01T01", drop_missing="none")
    >>> points.data.shape, points.channels
    ((39600, 1), ('RR',))
    """

    coords: Array
    data: Array
    datetimes: Array
    static: Array
    channels: tuple[str, ...] = ()


def _model_of(archive: Archive, names: Sequence[str], static: Sequence[str]) -> str:
    """The variable whose grid the rows lie on. Those that span less of it are repeated."""
    model = max(names, key=lambda name: len(archive.dimensions(name).grid))
    dims = archive.dimensions(model).grid
    for name in [*names, *static]:
        own = archive.variables[name].dims if name in static else archive.dimensions(name).grid
        if not set(own) <= set(dims):
            raise UsageError(
                f"{name}({', '.join(own)}) is not on the grid ({', '.join(dims)}) of {model}. "
                "Points share one grid: name the variables of one."
            )
        if archive.dtype(name).kind not in "iufb":
            raise UsageError(f"{name} holds text, and points hold numbers. Leave it out.")
    return model


def _around(grid: Grid, box: Box, spans: Spans) -> Spans:
    """Less of a region, so that few cells outside a box are read."""
    narrowed = dict(spans)
    for dim, part in grid.region(*box).items():
        start, stop = spans[dim]
        if stop - start == grid.sizes[dim]:
            narrowed[dim] = part.start, part.stop
        elif start >= 0 and part.start >= 0 and max(start, part.start) < min(stop, part.stop):
            narrowed[dim] = max(start, part.start), min(stop, part.stop)
    return narrowed


def _places(lat: Array, lon: Array, box: Box | None) -> tuple[Array, Array]:
    """Coordinates as (..., 2), and which of them are served."""
    lon = np.where(np.abs(lon) > 180, (lon + 180) % 360 - 180, lon)
    wanted = np.isfinite(lat) & np.isfinite(lon)
    if box is not None:
        wanted &= geography.in_box(lat, lon, box)
    return np.stack([lat, lon], axis=-1).astype("f4"), wanted


def _checked(drop_missing: DropMissing) -> str:
    if drop_missing not in (choices := ("any", "all", "none")):
        raise UsageError(unknown_name("choice for drop_missing", drop_missing, choices))
    return drop_missing


class PointCloud:
    """The rows that do not depend on time are made once.

    `box` keeps just those cells of `spans` that lie within latitudes and longitudes. `thin` keeps
    every so many cells along each dimension of the grid.
    """

    def __init__(
        self,
        archive: Archive,
        names: Sequence[str],
        static: Sequence[str],
        spans: Spans,
        *,
        box: Box | None = None,
        thin: int = 1,
        normalize: Any = None,
    ) -> None:
        model = _model_of(archive, names, static)
        self._archive, self._box, self._dims = archive, box, archive.dimensions(model).grid
        whole = archive.spans([model], None)
        self._shape = [whole[dim][1] for dim in self._dims]
        coordinates = geography.coordinates_of(archive, model) or ()
        moves = any(archive.variables[name].time_axis is not None for name in coordinates)
        self._moving = coordinates if moves else ()
        """The coordinates of a track or of a moving nest, which are read step by step."""
        grid = None if moves else geography.grid_of(archive, model)
        self._spans = spans = _around(grid, box, spans) if grid and box else spans
        self._statistics = {
            name: LevelStatistics.of(archive, name, normalize, spans) for name in names if normalize
        }
        self._thinned = (slice(None, None, whole_number(thin, "thin", 1)),) * len(self._dims)
        self.channels = [c for name in names for c in channels_of(archive, name, self._dims, spans)]
        count = prod(len(range(*spans[dim], thin)) for dim in self._dims)
        self.wanted = np.ones(count, bool)
        """Which rows of `static` are served: those with a place, within the box."""
        if grid is not None:
            lat, lon = (self._cells(part[None], grid.dims) for part in (grid.lat, grid.lon))
            self._coords, (self.wanted,) = _places(lat, lon, box)
            if box and not self.wanted.any():
                raise UsageError(
                    f"No cell in lat={box[0]}, lon={box[1]} is left after region and thin."
                )
        self.static = np.empty((count, len(static)), "f4")
        for column, name in enumerate(static):
            self.static[:, column] = self._cells(
                archive.read(name, [0]), archive.variables[name].dims
            )

    def _cells(self, values: Array, own: Sequence[str]) -> Array:
        """From (step, *own), on the whole grid, to (step, cell)."""
        dims, steps = (_STEP, *self._dims), len(values)
        everywhere = spread(values, (_STEP, *own), dims, (steps, *self._shape))
        taken = cut(everywhere, self._dims, self._spans)[:, *self._thinned]
        return taken.reshape(steps, prod(taken.shape[1:]))

    def _places_at(self, steps: Array) -> tuple[Array, Array]:
        """Coordinates as (step, cell, 2), and which are served."""
        shape, archive = (len(steps), len(self.wanted)), self._archive
        if not self._moving:
            return np.broadcast_to(self._coords, (*shape, 2)), np.broadcast_to(self.wanted, shape)
        lat, lon = (
            self._cells(geography.read_degrees(archive, name, steps), archive.variables[name].dims)
            for name in self._moving
        )
        coords, wanted = _places(
            np.broadcast_to(lat, shape), np.broadcast_to(lon, shape), self._box
        )
        return coords, wanted & self.wanted

    def _planes(self, steps: Array, channels: Sequence[Channel]) -> list[Array]:
        """Each channel as (step, *grid)."""
        archive, spans, values = self._archive, self._spans, {}
        names = dict.fromkeys(channel.variable for channel in channels)
        requests = [archive.request(name, steps, spans) for name in names]
        read_bytes = 4 * sum(prod(request.out_shape) for request in requests)
        require_memory(read_bytes, f"The points of {counted(len(steps), 'step')}")
        empty, served = archive.executor.buffers.empty, np.dtype("f4")
        for name, request in zip(names, requests, strict=True):
            dtype = working_dtype(archive, name, served) if self._statistics else served
            values[name] = empty(request.out_shape, dtype)
        archive.fill(requests, list(values.values()))
        for name, read in values.items() if self._statistics else ():
            values[name] = read if read.dtype == served else empty(read.shape, served)
            normalize(read, *self._statistics[name], values[name])
        shape = (len(steps), *(spans[dim][1] - spans[dim][0] for dim in self._dims))
        planes = []
        for channel in channels:
            dims, place = archive.variables[channel.variable].dims, dict(channel.place)
            index = (place[dim] - spans[dim][0] if dim in place else slice(None) for dim in dims)
            own = [_STEP, *(dim for dim in dims if dim not in place)]
            plane = spread(values[channel.variable][:, *index], own, (_STEP, *self._dims), shape)
            planes.append(plane[:, *self._thinned])
        return planes

    def rows(
        self, steps: Sequence[int] | Array, channels: Sequence[Channel], drop_missing: DropMissing
    ) -> Points:
        """Drop the rows in which "any" or "all" channels have no value, or "none"."""
        dropped, steps = _checked(drop_missing), np.asarray(steps, np.int64)
        executor, axis = self._archive.executor, self._archive.axis
        empty = executor.buffers.empty
        planes, (places, wanted) = self._planes(steps, channels), self._places_at(steps)
        length = max(1, _CELLS_A_TASK // len(self.wanted))
        blocks = [slice(at, at + length) for at in range(0, len(steps), length)]
        kept, counts = empty(wanted.shape, np.dtype(bool)), np.zeros(len(blocks) + 1, np.int64)
        join = np.logical_or if dropped == "all" else np.logical_and

        def choose(number: int) -> None:
            block = blocks[number]
            mask = kept[block]
            mask[...] = dropped != "all"
            for plane in planes if dropped != "none" else ():
                join(mask, np.isfinite(plane[block]).reshape(mask.shape), out=mask)
            mask &= wanted[block]
            counts[number + 1] = np.count_nonzero(mask)

        executor.pool.run([partial(choose, number) for number in range(len(blocks))], kept.nbytes)
        edges, times = np.cumsum(counts).tolist(), axis.to_dates(axis.ticks[steps])
        widths = 2, len(planes), self.static.shape[1]
        coords, data, static = (empty((edges[-1], width), np.dtype("f4")) for width in widths)
        datetimes = empty((edges[-1],), times.dtype)

        def gather(number: int) -> None:
            block, rows = blocks[number], slice(edges[number], edges[number + 1])
            mask, flat = kept[block], kept[block].ravel()

            def chosen(values: Array) -> Array:
                taken: Array = np.ravel(np.broadcast_to(values, mask.shape))[flat]
                return taken

            # Latitude and longitude move as one complex number, much faster than as a row.
            coords.view("c8")[rows, 0] = chosen(places[block].view("c8")[..., 0])
            datetimes[rows] = times[block] if len(mask) == 1 else chosen(times[block, None])
            for column, plane in enumerate(planes):
                data[rows, column] = chosen(plane[block].reshape(mask.shape))
            for column in range(static.shape[1]):
                static[rows, column] = chosen(self.static[:, column])

        executor.pool.run([partial(gather, number) for number in range(len(blocks))], coords.nbytes)
        return Points(coords, data, datetimes, static, tuple(c.name for c in channels))
