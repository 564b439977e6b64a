"""Latitude and longitude of a grid, in degrees, and the boxes on it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from vstore.errors import UsageError
from vstore.read.blocks import Span
from vstore.read.group import GroupReader
from vstore.schema.dimensions import dimensions_of, geographic_coordinate, kind_of
from vstore.schema.values import Array
from vstore.storage.snapshot import Snapshot

type Interval = tuple[float, float]

_RADIANS = ("radian", "radians", "rad")
_METRES = {"km": 1000.0} | dict.fromkeys(("m", "meter", "meters", "metre", "metres"), 1.0)


class NotLocatedError(UsageError):
    """A variable has no fixed latitudes and longitudes."""


def unit_vectors(lat: Array, lon: Array) -> Array:
    """Places as (..., 3), which have no seam and no poles."""
    lat, lon = np.radians(lat, dtype="f8"), np.radians(lon, dtype="f8")
    return np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], axis=-1)


def cut(values: Array, dims: Sequence[str], spans: Mapping[str, Span]) -> Array:
    """A region of values that end in `dims`. A span may reach across the seam."""
    for axis, dim in enumerate(dims, values.ndim - len(dims)):
        start, stop = spans[dim]
        if start < 0 or stop > values.shape[axis]:
            values = values.take(np.arange(start, stop), axis, mode="wrap")
        else:
            values = values[(*[slice(None)] * axis, slice(start, stop))]
    return values


def spread(values: Array, own: Sequence[str], dims: Sequence[str], shape: Sequence[int]) -> Array:
    """Values over some of `dims`, as a view over all of them."""
    ordered = values.transpose([own.index(dim) for dim in dims if dim in own])
    return np.broadcast_to(ordered[tuple(slice(None) if d in own else None for d in dims)], shape)


@dataclass(frozen=True, eq=False)
class Grid:
    """Latitude and longitude at every cell."""

    dims: tuple[str, ...]
    lat: Array
    lon: Array

    @cached_property
    def seam(self) -> str | None:
        """The dimension that goes round the globe, so that its last cells touch its first."""
        for dim in self.dims if len(self.dims) > 1 else ():
            line = tuple(slice(None) if d == dim else n // 2 for d, n in self.sizes.items())
            places = unit_vectors(self.lat[line], self.lon[line])
            *distances, closing = np.linalg.norm(places - np.roll(places, -1, axis=0), axis=1)
            if len(distances) > 1 and closing < 1.5 * np.median(distances):
                return dim
        return None

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.dims, self.lat.shape, strict=True))

    def inside(self, lat: Interval, lon: Interval) -> Array:
        """Which cells lie in a box; `lon` runs from west to east."""
        try:
            (south, north), (west, east) = sorted(map(float, lat)), map(float, lon)
        except (TypeError, ValueError):
            raise UsageError(
                f"lat and lon are each two numbers in degrees, not {lat!r} and {lon!r}."
            ) from None
        width = 360 if east - west >= 360 else (east - west) % 360
        inside: Array = (self.lat >= south) & (self.lat <= north)
        inside &= (self.lon - west) % 360 <= width
        if not inside.any():
            raise UsageError(
                f"No cell lies in lat={lat}, lon={lon}. The grid covers latitudes "
                f"{np.nanmin(self.lat):.2f} to {np.nanmax(self.lat):.2f} and longitudes "
                f"{np.nanmin(self.lon):.2f} to {np.nanmax(self.lon):.2f}."
            )
        return inside

    def region(self, lat: Interval, lon: Interval) -> dict[str, slice]:
        """The smallest that holds a box. Across the seam, a slice starts below zero."""
        inside, region = self.inside(lat, lon), {}
        for axis, (dim, size) in enumerate(self.sizes.items()):
            hit = np.flatnonzero(inside.any(axis=tuple(a for a in range(inside.ndim) if a != axis)))
            start, stop = int(hit[0]), int(hit[-1]) + 1
            if dim == self.seam and len(hit) > 1:
                widest = int(np.diff(hit).argmax())
                if hit[widest + 1] - hit[widest] > size - (stop - start) + 1:
                    start, stop = int(hit[widest + 1]) - size, int(hit[widest]) + 1
            region[dim] = slice(start, stop)
        return region


def grid_of(group: GroupReader, name: str) -> Grid:
    """Coordinates that vary along time, as WRF's may, must be the same at both ends of it."""
    return _grid(group.snapshot, group.group, name)


def located_grid(group: GroupReader, name: str) -> Grid | None:
    try:
        return grid_of(group, name)
    except NotLocatedError:
        return None


def coordinate_of(group: GroupReader, dim: str) -> Array | None:
    """The numbers along a dimension, if it has a fixed coordinate."""
    variable = group.variables.get(dim)
    if variable is None or variable.dims != (dim,) or variable.time_axis is not None:
        return None
    return group.read(dim, [0])[0] if group.dtype(dim).kind in "iuf" else None


@lru_cache(maxsize=8)
def _grid(snapshot: Snapshot, path: str, name: str) -> Grid:
    group = GroupReader(snapshot, path, threads=1, cache_bytes=0)
    variable = group.variables[name]
    dims = dimensions_of(snapshot.catalog, path, variable).grid
    shape = [variable.shape[variable.dims.index(dim)] for dim in dims]
    lat = geographic_coordinate(group.variables, variable, "latitude")
    lon = geographic_coordinate(group.variables, variable, "longitude")
    # Beside a grid, a scalar latitude is that of a satellite or a radar.
    spanned = {dim for other in (lat, lon) if other for dim in group.variables[other].dims}
    if lat and lon and spanned == set(dims):
        degrees = (_degrees(group, other, name) for other in (lat, lon))
        return Grid(dims, *(spread(values, own, dims, shape) for values, own in degrees))
    if projected := _unprojected(group, name, dims, shape):
        return projected
    raise NotLocatedError(
        f"{name} has no {'longitude' if lat and not lon else 'latitude'} on its grid "
        f"({', '.join(dims)}). Variables: {', '.join(group.variables)}."
    )


def _degrees(group: GroupReader, coordinate: str, name: str) -> tuple[Array, tuple[str, ...]]:
    variable = group.variables[coordinate]
    last = 0 if variable.time_axis is None else len(group.axis) - 1
    values = group.read(coordinate, sorted({0, last}))
    if not np.array_equal(values[0], values[-1], equal_nan=True):
        raise NotLocatedError(f"{coordinate} moves with time, so {name} has no fixed grid.")
    in_radians = str(variable.attrs.get("units")).lower() in _RADIANS
    fixed = values[0, ...]
    return np.degrees(fixed, dtype="f8") if in_radians else fixed, variable.dims


def _unprojected(
    group: GroupReader, name: str, dims: tuple[str, ...], shape: Sequence[int]
) -> Grid | None:
    """From a CF grid mapping and the x and y that go with it."""
    mapping = group.variables.get(str(group.variables[name].attrs.get("grid_mapping")))
    known = [dim for dim in dims if dim in group.variables]
    by_kind = {kind_of(dim, group.variables[dim].attrs): dim for dim in known}
    if mapping is None or len(dims) != 2 or by_kind.keys() != {"x", "y"}:
        return None
    import pyproj

    attrs, planes = mapping.attrs, []
    for dim in (by_kind["x"], by_kind["y"]):
        units, values = str(group.variables[dim].attrs.get("units")), coordinate_of(group, dim)
        if units in _RADIANS:
            factor = attrs.get("perspective_point_height")
        else:
            factor = 1.0 if units.startswith("degree") else _METRES.get(units)
        if factor is None or values is None:
            return None
        planes.append(spread(values.astype("f8") * factor, [dim], dims, shape))
    try:
        crs = pyproj.CRS.from_cf(attrs)
        earth = crs.source_crs if crs.is_derived and crs.is_geographic else crs.geodetic_crs
        to_earth = pyproj.Transformer.from_crs(crs, earth, always_xy=True)
        lon, lat = to_earth.transform(planes[0], planes[1])
    except (pyproj.exceptions.ProjError, KeyError):
        return None
    return Grid(dims, *(np.where(np.isfinite(part), part, np.nan) for part in (lat, lon)))


def __getattr__(name: str) -> object:
    if name != "PointCloud":
        raise AttributeError(name)
    return __import__("importlib").import_module("vstore.sample.points").PointCloud
