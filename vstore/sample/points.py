"""Windows as clouds of points: one row for each cell and step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Literal

import numpy as np

from vstore.errors import UsageError, counted, unknown_name
from vstore.read import geography
from vstore.read.archive import Archive, require_memory, whole_number
from vstore.read.channels import Channel, channels_of
from vstore.read.geography import Box, Grid, cut, spread
from vstore.sample.epochs import Workspace
from vstore.sample.regions import RegionRead, Spans, fill_scaled
from vstore.schema.values import Array
from vstore.stats.scaling import Scaling

type DropMissing = Literal["any", "all", "none"] | bool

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


def _model_of(group: Archive, names: Sequence[str], static: Sequence[str]) -> str:
    """The variable whose grid the rows lie on. Those that span less of it are repeated."""
    model = max(names, key=lambda name: len(group.dimensions(name).grid))
    dims = group.dimensions(model).grid
    for name in [*names, *static]:
        own = group.variables[name].dims if name in static else group.dimensions(name).grid
        if not set(own) <= set(dims):
            raise UsageError(
                f"{name}({', '.join(own)}) is not on the grid ({', '.join(dims)}) of {model}. "
                "Points share one grid: name the variables of one."
            )
        if group.dtype(name).kind not in "iufb":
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
    if isinstance(drop_missing, bool | np.bool_):
        return "any" if drop_missing else "none"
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
        group: Archive,
        names: Sequence[str],
        static: Sequence[str],
        spans: Spans,
        *,
        box: Box | None = None,
        thin: int = 1,
        scalings: Mapping[str, Scaling] | None = None,
    ) -> None:
        model = _model_of(group, names, static)
        self._group, self._box, self._dims = group, box, group.dimensions(model).grid
        whole = group.spans([model], None)
        self._shape = [whole[dim][1] for dim in self._dims]
        coordinates = geography.coordinates_of(group, model) or ()
        moves = any(group.variables[name].time_axis is not None for name in coordinates)
        self._moving = coordinates if moves else ()
        """The coordinates of a track or of a moving nest, which are read step by step."""
        grid = None if moves else geography.grid_of(group, model)
        self._spans = spans = _around(grid, box, spans) if grid and box else spans
        self._scalings = {name: s.within(spans) for name, s in (scalings or {}).items()}
        self._thinned = (slice(None, None, whole_number(thin, "thin", 1)),) * len(self._dims)
        self.channels = [c for name in names for c in channels_of(group, name, self._dims, spans)]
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
            self.static[:, column] = self._cells(group.read(name, [0]), group.variables[name].dims)

    def _cells(self, values: Array, own: Sequence[str]) -> Array:
        """From (step, *own), on the whole grid, to (step, cell)."""
        dims, steps = (_STEP, *self._dims), len(values)
        everywhere = spread(values, (_STEP, *own), dims, (steps, *self._shape))
        taken = cut(everywhere, self._dims, self._spans)[:, *self._thinned]
        return taken.reshape(steps, prod(taken.shape[1:]))

    def _places_at(self, steps: Array) -> tuple[Array, Array]:
        """Coordinates as (step, cell, 2), and which are served."""
        shape, group = (len(steps), len(self.wanted)), self._group
        if not self._moving:
            return np.broadcast_to(self._coords, (*shape, 2)), np.broadcast_to(self.wanted, shape)
        lat, lon = (
            self._cells(geography.read_degrees(group, name, steps), group.variables[name].dims)
            for name in self._moving
        )
        coords, wanted = _places(
            np.broadcast_to(lat, shape), np.broadcast_to(lon, shape), self._box
        )
        return coords, wanted & self.wanted

    def _planes(self, steps: Array, channels: Sequence[Channel]) -> list[Array]:
        """Each channel as (step, *grid)."""
        group, spans, space = self._group, self._spans, Workspace()
        reads = {c.variable: RegionRead(group, c.variable, steps, spans) for c in channels}
        read_bytes = 4 * sum(prod(read.shape) for read in reads.values())
        require_memory(read_bytes, f"The points of {counted(len(steps), 'step')}")
        values = {name: space.scratch(read.shape, "f4") for name, read in reads.items()}
        fill_scaled(space, [(reads[n], values[n], self._scalings.get(n)) for n in reads], group)
        shape = (len(steps), *(spans[dim][1] - spans[dim][0] for dim in self._dims))
        planes = []
        for channel in channels:
            dims, place = group.variables[channel.variable].dims, dict(channel.place)
            index = (place[dim] - spans[dim][0] if dim in place else slice(None) for dim in dims)
            own = [_STEP, *(dim for dim in dims if dim not in place)]
            plane = spread(values[channel.variable][:, *index], own, (_STEP, *self._dims), shape)
            planes.append(plane[:, *self._thinned])
        return planes

    def rows(
        self, steps: Sequence[int] | Array, channels: Sequence[Channel], drop_missing: DropMissing
    ) -> Points:
        """Drop the rows in which "any" or "all" channels have no value, or "none"."""
        dropped, steps, space = _checked(drop_missing), np.asarray(steps, np.int64), Workspace()
        planes, (places, wanted) = self._planes(steps, channels), self._places_at(steps)
        length = max(1, _CELLS_A_TASK // len(self.wanted))
        blocks = [slice(at, at + length) for at in range(0, len(steps), length)]
        kept, counts = space.scratch(wanted.shape, bool), np.zeros(len(blocks) + 1, np.int64)
        join = np.logical_or if dropped == "all" else np.logical_and

        def choose(number: int) -> None:
            block = blocks[number]
            mask = kept[block]
            mask[...] = dropped != "all"
            for plane in planes if dropped != "none" else ():
                join(mask, np.isfinite(plane[block]).reshape(mask.shape), out=mask)
            mask &= wanted[block]
            counts[number + 1] = np.count_nonzero(mask)

        engine, axis = self._group.arrays.get(), self._group.axis
        engine.run([partial(choose, number) for number in range(len(blocks))], kept.nbytes)
        edges, times = np.cumsum(counts).tolist(), axis.to_dates(axis.ticks[steps])
        widths = 2, len(planes), self.static.shape[1]
        coords, data, static = (space.scratch((edges[-1], width), "f4") for width in widths)
        datetimes = space.scratch((edges[-1],), times.dtype)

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

        engine.run([partial(gather, number) for number in range(len(blocks))], coords.nbytes)
        return Points(coords, data, datetimes, static, tuple(c.name for c in channels))
