"""Latitude and longitude of a grid, in degrees, and the boxes on it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from vstore.errors import UsageError
from vstore.read.archive import Archive, Span
from vstore.schema.coverage import held_steps
from vstore.schema.dimensions import geographic_coordinate, kind_of
from vstore.schema.values import Array, Attrs

type Interval = tuple[float, float]
type Box = tuple[Interval, Interval]
"""Latitudes, and longitudes from west to east."""

_EDGE_DEGREES = 5e-5
"""A float32 coordinate may lie this far from the number that it stands for."""
_COMPARED_STEPS = 8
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


def _unspread(values: Array) -> Array:
    """In float64, with a length of 1 along the axes that only repeat."""
    once = (slice(None) if stride else slice(1) for stride in values.strides)
    return np.asarray(values[(*once, ...)], "f8")


def in_box(lat: Array, lon: Array, box: Box) -> Array:
    """Which places lie in a box, edges included. Its longitudes run from west to east."""
    try:
        (south, north), (west, east) = sorted(map(float, box[0])), map(float, box[1])
    except (TypeError, ValueError):
        raise UsageError(
            f"lat and lon are each two numbers in degrees, not {box[0]!r} and {box[1]!r}."
        ) from None
    width = 360 if east - west >= 360 else (east - west) % 360
    shape, lat, lon = lat.shape, _unspread(lat), _unspread(lon)
    inside = (lat >= south - _EDGE_DEGREES) & (lat <= north + _EDGE_DEGREES)
    inside = inside & ((lon - west + _EDGE_DEGREES) % 360 <= width + 2 * _EDGE_DEGREES)
    return np.broadcast_to(inside, shape)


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
        """Which cells lie in a box; at least one must."""
        inside = in_box(self.lat, self.lon, (lat, lon))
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


def grid_of(group: Archive, name: str) -> Grid:
    """Coordinates that vary along time, as WRF's may, must be the same at steps all over it."""
    variable = group.variables[name]
    # Variables on one grid share one object, however many they are.
    source = coordinates_of(group, name) or str(variable.attrs.get("grid_mapping"))
    return group.cached(("grid", group.dimensions(name).grid, source), lambda: _grid(group, name))


def located_grid(group: Archive, name: str) -> Grid | None:
    try:
        return grid_of(group, name)
    except NotLocatedError:
        return None


def region_of(group: Archive, names: Sequence[str], box: Box) -> dict[str, slice]:
    """The smallest region that holds a box on each of the variables' grids, such as WRF's three."""
    models = {group.dimensions(name).grid: name for name in reversed(names)}
    grids = [grid for name in models.values() if (grid := located_grid(group, name)) and grid.dims]
    region: dict[str, slice] = {}
    for grid in grids or [grid_of(group, names[0])]:
        for dim, part in grid.region(*box).items():
            other = region.get(dim, part)
            region[dim] = slice(min(part.start, other.start), max(part.stop, other.stop))
            if region[dim].stop - region[dim].start >= grid.sizes[dim]:
                region[dim] = slice(0, grid.sizes[dim])
    return region


def coordinates_of(group: Archive, name: str) -> tuple[str, str] | None:
    """The names of the latitudes and the longitudes of a variable's cells."""
    return group.cached(("coordinates", *group.placement(name)), lambda: _coordinates(group, name))


def _coordinates(group: Archive, name: str) -> tuple[str, str] | None:
    variable = group.variables[name]
    lat = geographic_coordinate(group.variables, variable, "latitude")
    lon = geographic_coordinate(group.variables, variable, "longitude")
    if lat is None or lon is None:
        return None
    # Beside a grid, a scalar latitude is that of a satellite or a radar.
    spanned = {*group.variables[lat].dims, *group.variables[lon].dims}
    return (lat, lon) if spanned == set(group.dimensions(name).grid) else None


def read_degrees(group: Archive, coordinate: str, steps: Sequence[int] | Array) -> Array:
    """As (step, ...); a fixed coordinate has just one step."""
    variable = group.variables[coordinate]
    values = group.read(coordinate, [0] if variable.time_axis is None else steps)
    return np.degrees(values, dtype="f8") if is_in_radians(variable.attrs) else values


def is_in_radians(attrs: Attrs) -> bool:
    return str(attrs.get("units")).lower() in _RADIANS


def coordinate_of(group: Archive, dim: str) -> Array | None:
    """The numbers along a dimension, if it has a fixed coordinate."""
    variable = group.variables.get(dim)
    if variable is None or variable.dims != (dim,) or variable.time_axis is not None:
        return None
    return group.read(dim, [0])[0] if group.dtype(dim).kind in "iuf" else None


def _grid(group: Archive, name: str) -> Grid:
    variable = group.variables[name]
    dims = group.dimensions(name).grid
    shape = [variable.shape[variable.dims.index(dim)] for dim in dims]
    if coordinates := coordinates_of(group, name):
        lat, lon = (
            spread(_fixed_degrees(group, one, name), group.variables[one].dims, dims, shape)
            for one in coordinates
        )
        return Grid(dims, lat, lon)
    if projected := _unprojected(group, name, dims, shape):
        return projected
    has_lat = geographic_coordinate(group.variables, variable, "latitude")
    has_lon = geographic_coordinate(group.variables, variable, "longitude")
    raise NotLocatedError(
        f"{name} has no {'longitude' if has_lat and not has_lon else 'latitude'} on its grid "
        f"({', '.join(dims)}). Variables: {', '.join(group.variables)}."
    )


def _fixed_degrees(group: Archive, coordinate: str, name: str) -> Array:
    steps = np.flatnonzero(held_steps(group.variables[coordinate], len(group.axis)))
    compared = np.unique(np.linspace(0, len(steps) - 1, _COMPARED_STEPS).astype(int))
    first, *others = read_degrees(group, coordinate, steps[compared])
    if not all(np.array_equal(first, other, equal_nan=True) for other in others):
        raise NotLocatedError(
            f"{coordinate} moves with time, so {name} has no fixed grid. Reader.points gives the "
            "place of each cell at each step."
        )
    return np.array(first)


def _unprojected(
    group: Archive, name: str, dims: tuple[str, ...], shape: Sequence[int]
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
