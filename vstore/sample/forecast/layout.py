"""`Layout`: the dimensions, variables and time units of a written forecast."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from vstore.sample.forecast.canvas import Canvas
from vstore.sample.forecast.fields import Fields, free_name
from vstore.sample.forecast.items import TIME_ATTRS, members_of, valid_times
from vstore.sample.sets.join import Join
from vstore.sample.streams.grid import Coordinate
from vstore.schema import dates
from vstore.schema.values import Array

if TYPE_CHECKING:
    import xarray as xr

_CHUNK_CELLS = 1 << 20
_SMALL_CHUNK_CELLS = 1 << 14
_TIMES_A_CHUNK = 256


def _unit_of(microseconds: Array, names: tuple[str, ...]) -> tuple[str, int]:
    """The first unit that counts them in whole numbers, and its length."""
    sizes = ((name, dates.UNITS[name] // 1000) for name in (*names, "microseconds"))
    return next((name, size) for name, size in sizes if not (microseconds % size).any())


class Layout:
    """Variables lie on (time, step, *members, *levels, *grid).

    Where leads differ between anchors, as those of months do, `step` counts the frames, and
    `forecast_period` has the leads.
    """

    def __init__(self, join: Join, name: str, anchors: Array) -> None:
        self._stream, self._calendar = join.streams[name], join.axis.calendar
        self.canvas = Canvas(join, name)
        self.fields = Fields(self._stream, self.canvas.cells)
        self.members, taken = [], self.fields.names
        for members in members_of(join, name):
            self.members.append(members._replace(dim=free_name(members.dim, taken)))
            taken.add(self.members[-1].dim)
        times = valid_times(self._stream, anchors)
        leads = times - anchors[:, None]
        self._leads = leads[0].copy() if len(leads) and (leads == leads[0]).all() else None
        self._time_unit = _unit_of(np.append(anchors, times), ("seconds",))
        self._lead_unit = _unit_of(leads, ("hours", "minutes", "seconds"))

    def times_of(self, anchor: int) -> dict[str, Any]:
        """The numbers that the coordinates along `time` hold for an anchor."""
        numbers: dict[str, Any] = {"time": anchor // self._time_unit[1]}
        if self._stream.has_steps:
            (times,) = valid_times(self._stream, np.array([anchor]))
            numbers["valid_time"] = times // self._time_unit[1]
            if self._leads is None:
                numbers["forecast_period"] = (times - anchor) // self._lead_unit[1]
        return numbers

    def _time_coordinates(self) -> dict[str, Coordinate]:
        dated = {"units": f"{self._time_unit[0]} since 1970-01-01", "calendar": self._calendar}
        coords = {"time": Coordinate(("time",), np.zeros(0, "i8"), TIME_ATTRS["time"] | dated)}
        if not self._stream.has_steps:
            return coords
        # By `dtype`, xarray knows a duration.
        attrs = TIME_ATTRS["step"] | {"units": self._lead_unit[0], "dtype": "timedelta64[ns]"}
        dims, none = ("time", "step"), np.zeros((0, len(self._stream.timing.at)), "i8")
        coords["valid_time"] = Coordinate(dims, none, TIME_ATTRS["valid_time"] | dated)
        if self._leads is None:
            coords["step"] = Coordinate(("step",), np.arange(none.shape[1]), {"long_name": "frame"})
            coords["forecast_period"] = Coordinate(dims, none, attrs)
        else:
            coords["step"] = Coordinate(("step",), self._leads // self._lead_unit[1], attrs)
        return coords

    def empty(self) -> "xr.Dataset":
        """All of the file but its anchors, with times as the numbers that are stored."""
        import xarray as xr

        fields, coords = self.fields, self._time_coordinates() | self.fields.coords
        coords |= {own.dim: Coordinate((own.dim,), own.values, own.attrs) for own in self.members}
        dataset = xr.Dataset(coords=coords, attrs={"Conventions": "CF-1.11", "source": "vstore"})
        for variable in dataset.variables.values():
            variable.encoding["_FillValue"] = None
        mapping = {"grid_mapping": fields.grid_mapping} if fields.grid_mapping else {}
        dataset = dataset.reset_coords(list(mapping.values()))
        if len(fields.grid_dims) == 1 and self._stream.grid.places():
            # Without this hint, CDO takes the steps for the rows of a grid.
            mapping["CDI_grid_type"] = "unstructured"
        sizes = dict(dataset.sizes) | dict(zip(fields.grid_dims, self.canvas.shape, strict=True))
        outer = ["time", *["step"] * self._stream.has_steps, *(own.dim for own in self.members)]
        for name, field in fields.variables.items():
            dims = *outer, *field.levels, *fields.grid_dims
            dataset[name] = (
                dims,
                np.zeros([sizes[dim] for dim in dims], "f4"),
                field.attrs | mapping,
            )
            # CDO would take a scalar height for the vertical axis, and then show only one step.
            spanning = (key for key, own in dataset[name].coords.items() if own.dims)
            named = " ".join(str(key) for key in spanning if key not in dims)
            dataset[name].encoding["coordinates"] = named or None
        return dataset

    def chunks(self, empty: "xr.Dataset") -> dict[str, tuple[int, ...]]:
        """A field a chunk, as readers want them. Small ones share a chunk within their anchor."""
        chunks = {}
        for name, variable in empty.variables.items():
            if "time" not in variable.dims:
                continue
            shape = list(variable.shape[1:])
            if name in empty.coords:
                chunks[str(name)] = _TIMES_A_CHUNK, *shape
                continue
            for at, dim in enumerate(variable.dims[1:]):
                if dim in self.fields.grid_dims:
                    shape[at] = -(-shape[at] // -(-math.prod(shape) // _CHUNK_CELLS))
                elif math.prod(shape) > _SMALL_CHUNK_CELLS:
                    shape[at] = 1
            chunks[str(name)] = 1, *shape
        return chunks
