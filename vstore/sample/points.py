"""Windows as clouds of points: one row for each cell and step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from vstore.errors import UsageError, unknown_name
from vstore.read.channels import Channel, channels_of
from vstore.read.geography import Interval, cut, grid_of, spread
from vstore.read.group import GroupReader, whole_number
from vstore.sample.epochs import Workspace
from vstore.sample.regions import RegionRead, Spans, fill_scaled
from vstore.schema.dimensions import dimensions_of
from vstore.schema.values import Array
from vstore.stats.scaling import Scaling

type DropMissing = Literal["any", "all", "none"] | bool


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
    """

    coords: Array
    data: Array
    datetimes: Array
    static: Array


class PointCloud:
    """The rows that do not depend on time are made once.

    `box` keeps just the cells within latitudes and longitudes. `thin` keeps every so many cells
    along each dimension of the grid.
    """

    def __init__(
        self,
        group: GroupReader,
        names: Sequence[str],
        static: Sequence[str],
        spans: Spans,
        *,
        box: tuple[Interval, Interval] | None = None,
        thin: int = 1,
        scalings: Mapping[str, Scaling] | None = None,
    ) -> None:
        grid = grid_of(group, names[0])
        for name in [*names, *static]:
            variable = group.variables[name]
            own = set(dimensions_of(group.snapshot.catalog, group.group, variable).grid)
            if not (
                set(variable.dims) <= set(grid.dims) if name in static else own == {*grid.dims}
            ):
                raise UsageError(
                    f"{name}{variable.dims} is not on the grid {grid.dims} of {names[0]}."
                )
        if box is not None:
            spans = {**spans, **{d: (s.start, s.stop) for d, s in grid.region(*box).items()}}
        self._group, self._spans, self._dims = group, spans, grid.dims
        self._scalings = {name: s.within(spans) for name, s in (scalings or {}).items()}
        self._thinned = (slice(None, None, whole_number(thin, "thin", 1)),) * len(grid.dims)
        self.channels = [c for name in names for c in channels_of(group, name, grid.dims, spans)]

        def cells(values: Array) -> Array:
            return np.ravel(cut(values, grid.dims, spans)[self._thinned])

        lat, lon = cells(grid.lat), cells(grid.lon)
        lon = np.where(np.abs(lon) > 180, (lon + 180) % 360 - 180, lon)
        self._coords = np.stack([lat, lon], axis=1).astype("f4")
        self.wanted = np.isfinite(self._coords).all(axis=1)
        """Which rows of `static` are served: those with a place, within the box."""
        if box is not None:
            self.wanted &= cells(grid.inside(*box))
        self.static = np.empty((len(lat), len(static)), "f4")
        for column, name in enumerate(static):
            values, own_dims = group.read(name, [0])[0, ...], group.variables[name].dims
            self.static[:, column] = cells(spread(values, own_dims, grid.dims, grid.lat.shape))

    def _planes(self, steps: Array, channels: Sequence[Channel]) -> list[Array]:
        """Each channel as (step, *grid)."""
        group, space, outs = self._group, Workspace(), {}
        for name in dict.fromkeys(channel.variable for channel in channels):
            read = RegionRead(group, name, steps, self._spans)
            outs[name] = read, space.scratch(read.shape, "f4"), self._scalings.get(name)
        fill_scaled(space, outs.values(), group)
        planes = []
        for channel in channels:
            dims, place = group.variables[channel.variable].dims, dict(channel.place)
            index = (place[d] - self._spans[d][0] if d in place else slice(None) for d in dims)
            own = [dim for dim in dims if dim not in place]
            order = (own.index(dim) + 1 for dim in self._dims)
            plane = outs[channel.variable][1][:, *index].transpose(0, *order)
            planes.append(plane[:, *self._thinned])
        return planes

    def rows(
        self, steps: Sequence[int] | Array, channels: Sequence[Channel], drop_missing: DropMissing
    ) -> Points:
        """Drop the rows in which "any" or "all" channels have no value, or "none"."""
        if isinstance(drop_missing, bool | np.bool_):
            drop_missing = "any" if drop_missing else "none"
        if drop_missing not in ("any", "all", "none"):
            choices = ["any", "all", "none"]
            raise UsageError(unknown_name("choice for drop_missing", drop_missing, choices))
        steps, space = np.asarray(steps, np.int64), Workspace()
        planes, engine = self._planes(steps, channels), self._group.arrays.get()
        kept = space.scratch((len(steps), len(self._coords)), bool)
        counts = np.zeros(len(steps) + 1, np.int64)

        def choose(step: int) -> None:
            join = np.logical_or if drop_missing == "all" else np.logical_and
            kept[step] = drop_missing != "all"
            for plane in planes if drop_missing != "none" else ():
                join(kept[step], np.isfinite(plane[step]).ravel(), out=kept[step])
            kept[step] &= self.wanted
            counts[step + 1] = np.count_nonzero(kept[step])

        engine.run([partial(choose, step) for step in range(len(steps))], kept.nbytes)
        edges, axis = np.cumsum(counts).tolist(), self._group.axis
        times = axis.to_dates(axis.ticks[steps])
        coords, data, static = (
            space.scratch((edges[-1], width), "f4")
            for width in (2, len(planes), self.static.shape[1])
        )
        points = Points(coords, data, space.scratch((edges[-1],), times.dtype), static)
        # Latitude and longitude move as one 8-byte number, which is much faster than as a row.
        pairs = self._coords.view("f8")[:, 0]

        def gather(step: int) -> None:
            rows, mask = slice(edges[step], edges[step + 1]), kept[step]
            coords.view("f8")[rows, 0] = pairs[mask]
            points.datetimes[rows] = times[step]
            for column, plane in enumerate(planes):
                data[rows, column] = np.ravel(plane[step])[mask]
            for column in range(static.shape[1]):
                static[rows, column] = self.static[:, column][mask]

        engine.run([partial(gather, step) for step in range(len(steps))], coords.nbytes)
        return points
