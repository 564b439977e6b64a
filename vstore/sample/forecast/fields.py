"""`Fields`: a stream's channels as CF variables again, with their levels and coordinates."""

import json
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from vstore.read.channels import Channel
from vstore.read.geography import cut
from vstore.sample.regions import Spans
from vstore.sample.streams.grid import Coordinate
from vstore.sample.streams.stream import Stream
from vstore.sample.windows.labelled import dataset_of
from vstore.schema.catalog import MEMBER_DIM
from vstore.schema.dimensions import is_geographic, kind_of
from vstore.schema.values import Array, Attrs, decode_text

TIME_NAMES = ("time", "step", "valid_time", "forecast_period")

_OF_THE_SOURCE = (
    *("_", "GRIB_", "dtype", "missing_value", "scale_factor", "add_offset"),
    *("valid_range", "valid_min", "valid_max", "actual_range"),
    *("ancillary_variables", "bounds", "cell_measures", "coordinates", "formula_terms"),
)
"""The beginnings of attributes that describe a source's packing, or name its other variables."""


def plain_attrs(attrs: Attrs) -> Attrs:
    """Those that stay true in a new file, in the types that NetCDF has."""

    def plain(value: Any) -> Any:
        kinds = set(map(type, value)) if isinstance(value, list) else {type(value)}
        return value if kinds <= {int, float} or kinds == {str} else json.dumps(value)

    return {key: plain(value) for key, value in attrs.items() if not key.startswith(_OF_THE_SOURCE)}


def free_name(name: str, taken: Collection[str]) -> str:
    return free_name(f"{name}_", taken) if name in taken else name


def member_dim(stream: Stream) -> tuple[str, Attrs]:
    """The name and the attributes of the coordinate of a stream's members."""
    archive = stream.archive
    dims = (archive.dimensions(node.name).member for own in stream.inputs for node in own.nodes)
    dim = next(filter(None, dims), MEMBER_DIM)
    attrs = plain_attrs(archive.variables[dim].attrs) if dim in archive.variables else {}
    return dim, {"standard_name": "realization"} | attrs


class Field(NamedTuple):
    """One variable."""

    levels: tuple[str, ...]
    """Its dimensions between the steps and the grid."""
    channels: Array
    """The channel at each place of those, or -1 for a level that only other variables have."""
    attrs: Attrs

    def pick(self, values: Array) -> Array:
        """From (step, channel, *grid) to (step, *levels, *grid)."""
        picked = np.take(values, self.channels, axis=1)
        if self.levels:
            picked[:, self.channels < 0] = np.nan
        return picked


class Fields:
    """The variables and the coordinates of a stream on a box of its grid.

    A name that is taken, such as that of a channel `lat` beside the coordinate, gets an underscore.
    """

    def __init__(self, stream: Stream, cells: Spans) -> None:
        self.grid_dims, self.grid_mapping = stream.grid.dims, stream.grid.grid_mapping
        found = _other_coordinates(stream, cells) | stream.coordinates(cells)
        self.coords = {
            free_name(name, TIME_NAMES): own._replace(attrs=_with_units(name, own.attrs))
            for name, own in found.items()
        }
        self.variables: dict[str, Field] = {}
        if (member := stream.spec.member) not in (None, "random", "each"):
            label = np.array(int(member) if str(member).isdigit() else member)
            dim, attrs = member_dim(stream)
            self.coords[free_name(dim, self.names)] = Coordinate((), label, attrs)
        by_variable: dict[str, list[tuple[int, Channel]]] = {}
        for number, channel in enumerate(stream.channel_info):
            by_variable.setdefault(channel.variable, []).append((number, channel))
        levels = self._add_levels(stream)
        for variable, channels in by_variable.items():
            first = channels[0][1]
            dims = [dim for dim, _ in first.place]
            numbers = np.full([len(levels[dim][1]) for dim in dims], -1)
            for number, channel in channels:
                numbers[tuple(levels[dim][1].index(at) for dim, at in channel.place)] = number
            attrs = plain_attrs(stream.attrs(first))
            names = tuple(levels[dim][0] for dim in dims)
            self.variables[free_name(variable, self.names)] = Field(names, numbers, attrs)

    @property
    def names(self) -> set[str]:
        return {*TIME_NAMES, *self.grid_dims, *self.coords, *self.variables}

    def _add_levels(self, stream: Stream) -> dict[str, tuple[str, list[int]]]:
        """For each stored dimension, its name here and the indices that any channel has."""
        labels: dict[str, dict[int, Coordinate]] = {}
        for channel in stream.channel_info:
            for (dim, at), label in zip(
                channel.place, stream.labels(channel).values(), strict=True
            ):
                labels.setdefault(dim, {})[at] = label
        levels = {}
        for dim, own in labels.items():
            name, indices = free_name(dim, self.names), sorted(own)
            values = np.array([own[at].values for at in indices])
            self.coords[name] = Coordinate((name,), values, plain_attrs(own[indices[0]].attrs))
            levels[dim] = name, indices
        return levels


def _with_units(name: str, attrs: Attrs) -> Attrs:
    """CF readers know latitudes and longitudes by their units, which some sources leave out."""
    if "units" not in attrs and is_geographic(name, attrs, "latitude"):
        attrs = attrs | {"units": "degrees_north"}
    elif "units" not in attrs and is_geographic(name, attrs, "longitude"):
        attrs = attrs | {"units": "degrees_east"}
    return plain_attrs(attrs)


def _other_coordinates(stream: Stream, cells: Spans) -> dict[str, Coordinate]:
    """The names and heights of stations, and a level that all variables lie on, such as 2 m."""
    found, grid, stored = {}, stream.grid, stream.archive.variables
    named = [
        set(str(stored[c.variable].attrs.get("coordinates", "")).split()) & stored.keys()
        for c in stream.channel_info
        if c.variable in stored
    ]
    for name in sorted(set.intersection(*named)) if named else ():
        own = stored[name]
        if not own.dims and own.time_axis is None and kind_of(name, own.attrs) == "level":
            found[name] = Coordinate((), stream.archive.read(name, [0])[0], own.attrs)
    if grid.archive is None or len(grid.dims) != 1:
        return found
    beside = str(grid.archive.variables[str(grid.model)].attrs.get("coordinates", "")).split()
    for name, own in grid.archive.variables.items():
        is_wanted = name in (*beside, *grid.dims) or "cf_role" in own.attrs
        if is_wanted and own.time_axis is None and own.dims[:1] == grid.dims:
            variable = dataset_of(grid.archive, name).variables[name]
            if variable.dims == grid.dims and variable.dtype.kind not in "mM":
                values = cut(variable.to_numpy(), grid.dims, cells)
                found[name] = Coordinate(grid.dims, _with_text(values), own.attrs)
    return found


def _with_text(values: Array) -> Array:
    if values.dtype.kind not in "SO":
        return values
    return np.array([decode_text(v) if isinstance(v, bytes) else v for v in values.tolist()])
