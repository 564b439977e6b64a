"""The grid that a stream is served on: that of a stored variable, or latitudes and longitudes."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from vstore.errors import UsageError, unknown_name
from vstore.read.archive import Archive, Region, Span, checked_span, whole_number
from vstore.read.geography import (
    Grid,
    NotLocatedError,
    coordinate_of,
    coordinates_of,
    cut,
    grid_of,
    spread,
    unit_vectors,
)
from vstore.sample.regions import Spans, spans_of
from vstore.schema.values import Array, Attrs

_DEGREES: dict[str, Attrs] = {
    "lat": {"standard_name": "latitude", "units": "degrees_north"},
    "lon": {"standard_name": "longitude", "units": "degrees_east"},
}
_STORE_KEYS = ("store", "ref", "group", "source_root")


class Coordinate(NamedTuple):
    """As xarray takes it."""

    dims: tuple[str, ...]
    values: Array
    attrs: Attrs


@dataclass(frozen=True, eq=False)
class StreamGrid:
    sizes: dict[str, int]
    """Of the whole grid, in the order in which the stream serves its dimensions."""
    region: dict[str, Span]
    bounded: tuple[str, ...] = ()
    """The dimensions for which the user gave the region."""
    archive: Archive | None = None
    model: str | None = None
    """A variable of the archive that spans the grid, and so has its coordinates."""
    given: dict[str, Coordinate] = field(default_factory=dict)
    """Without an archive: `lat` and `lon`."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @classmethod
    def of(cls, archive: Archive, model: str, dims: tuple[str, ...]) -> "StreamGrid":
        whole = archive.spans([model], None)
        region = {dim: whole[dim] for dim in dims}
        return cls({dim: stop for dim, (_, stop) in region.items()}, region, (), archive, model)

    @classmethod
    def widest(cls, archive: Archive, names: Sequence[str]) -> "StreamGrid":
        model = max(names, key=lambda name: len(archive.dimensions(name).grid))
        return cls.of(archive, model, archive.dimensions(model).grid)

    @classmethod
    def parse(cls, given: Any) -> "StreamGrid":
        """From what `onto` takes, other than a Reader or a Stream, or from `to_config`."""
        if isinstance(given, StreamGrid):
            return given
        if isinstance(given, Mapping) and "store" in given:
            if unknown := set(given) - {*_STORE_KEYS, "variable", "dims"}:
                raise UsageError(
                    unknown_name("key of onto", min(unknown), [*_STORE_KEYS, "variable"])
                )
            archive = Archive.open(**{key: given[key] for key in _STORE_KEYS if key in given})
            names = [given["variable"]] if "variable" in given else archive.choose(None)
            if names[0] not in archive.variables:
                raise UsageError(unknown_name("variable of onto", names[0], archive.variables))
            grid = cls.widest(archive, names)
            return cls.of(archive, names[0], tuple(given["dims"])) if "dims" in given else grid
        coordinates = _given_places(given)
        sizes = {
            d: n
            for own in coordinates.values()
            for d, n in zip(own.dims, own.values.shape, strict=True)
        }
        return cls(sizes, {dim: (0, size) for dim, size in sizes.items()}, given=coordinates)

    def to_config(self) -> dict[str, Any]:
        """The whole grid, as plain values."""
        if self.archive is None:
            degrees = {name: own.values.tolist() for name, own in self.given.items()}
            return degrees | ({} if self.dims == ("lat", "lon") else {"dims": list(self.dims)})
        keywords = {key: self.archive.keywords.get(key) for key in ("store", "source_root")}
        keywords |= {"ref": self.archive.snapshot.address.snapshot_id, "group": self.archive.group}
        config = {key: value for key, value in keywords.items() if value}
        return config | {"variable": self.model, "dims": list(self.dims)}

    @property
    def dims(self) -> tuple[str, ...]:
        return tuple(self.sizes)

    @property
    def lengths(self) -> dict[str, int]:
        """Of the region."""
        return {dim: stop - start for dim, (start, stop) in self.region.items()}

    @property
    def box(self) -> tuple[list[int], list[int]]:
        """The corner and the lengths of the region."""
        return [start for start, _ in self.region.values()], list(self.lengths.values())

    def whole(self) -> "StreamGrid":
        return replace(
            self, region={dim: (0, size) for dim, size in self.sizes.items()}, bounded=()
        )

    def within(self, region: Region) -> "StreamGrid":
        """With a region along some of its dimensions."""
        if self.archive is None:
            spans = {dim: checked_span(dim, part, self.sizes[dim]) for dim, part in region.items()}
        else:
            spans = spans_of(self.archive, [str(self.model)], region)
        own = {dim: spans[dim] if dim in region else span for dim, span in self.region.items()}
        return replace(self, region=own, bounded=(*self.bounded, *region))

    def checked_crop(self, crop: Any) -> dict[str, int]:
        if crop is not None and not isinstance(crop, Mapping):
            raise UsageError(
                f"crop maps dimensions ({', '.join(self.dims)}) to sizes, not {crop!r}."
            )
        sizes = {}
        for dim, size in (crop or {}).items():
            if dim not in self.sizes:
                raise UsageError(unknown_name("dimension to crop", dim, self.dims))
            sizes[dim], room = whole_number(size, f"The crop of {dim}", 1), self.lengths[dim]
            if sizes[dim] > room:
                raise UsageError(
                    f"A crop of {dim}={size} is larger than the grid, which has {dim}={room}."
                )
        return sizes

    def is_same(self, other: "StreamGrid") -> bool:
        """Whether the two are one grid for certain. If not, their places may still agree."""
        if self.archive is None:
            return self.key == other.key
        return self.archive is other.archive and set(self.dims) == set(other.dims)

    @cached_property
    def key(self) -> Hashable:
        """Tells it from other grids in a cache."""
        if self.archive is None:
            return self.dims, *(own.values.tobytes() for own in self.given.values())
        address, model = self.archive.snapshot.address, str(self.model)
        places = coordinates_of(self.archive, model) or model
        return self.dims, address.store, address.snapshot_id, self.archive.group, places

    @cached_property
    def located(self) -> Grid:
        """Latitudes and longitudes in the order of `dims`. Raises if the grid has none."""
        if self.archive is None:
            parts = [(own.values, own.dims) for own in self.given.values()]
        elif (grid := grid_of(self.archive, str(self.model))).dims == self.dims:
            return grid
        else:
            parts = [(grid.lat, grid.dims), (grid.lon, grid.dims)]
        shape = list(self.sizes.values())
        return Grid(self.dims, *(spread(values, dims, self.dims, shape) for values, dims in parts))

    def places(self) -> Grid | None:
        try:
            return self.located
        except NotLocatedError:
            return None

    def describe(self) -> str:
        """Where its region lies, for a message."""
        lat, lon = (
            cut(own, self.dims, self.region) for own in (self.located.lat, self.located.lon)
        )
        name = (
            f"{self.model} in {self.archive.snapshot.address.store}"
            if self.archive
            else "lat and lon"
        )
        return (
            f"{name} (latitudes {np.nanmin(lat):.2f} to {np.nanmax(lat):.2f}, longitudes "
            f"{np.nanmin(lon):.2f} to {np.nanmax(lon):.2f})"
        )

    def coordinate(self, dim: str) -> Array | None:
        """The numbers along a dimension, if it has a fixed coordinate."""
        if self.archive is None:
            return self.given[dim].values if dim in self.given else None
        return coordinate_of(self.archive, dim)

    @property
    def grid_mapping(self) -> str | None:
        """The name of its CF grid mapping among `coordinates`."""
        if self.archive is None:
            return None
        name = str(self.archive.variables[str(self.model)].attrs.get("grid_mapping"))
        return name if name in self.archive.variables else None

    def coordinates(self, cells: Spans, coarsen: int = 1) -> dict[str, Coordinate]:
        """For a box: its dimensions' coordinates, latitudes and longitudes, and grid mapping."""
        whole, names = dict(self.given), ("lat", "lon")
        if (archive := self.archive) is not None:
            for dim in self.dims:
                variable = archive.variables.get(dim)
                if variable is not None and variable.dims == (dim,) and variable.time_axis is None:
                    whole[dim] = Coordinate((dim,), archive.read(dim, [0])[0], variable.attrs)
            names = coordinates_of(archive, str(self.model)) or names
            if (places := self.places()) is not None:
                for name, degrees, attrs in zip(
                    names, (places.lat, places.lon), _DEGREES.values(), strict=True
                ):
                    whole.setdefault(name, Coordinate(self.dims, degrees, attrs))
        boxes = {
            name: own._replace(values=cut(own.values, own.dims, cells))
            for name, own in whole.items()
        }
        if names[1] in boxes and boxes[names[1]].values.ndim == 1 < len(self.dims):
            # Across the seam, longitudes keep rising.
            lon = boxes[names[1]]
            turned = np.unwrap(lon.values, period=360)
            boxes[names[1]] = lon._replace(
                values=turned - 360 * (cells[lon.dims[0]][0] < 0 < turned[0])
            )
        if coarsen > 1:
            boxes = _coarsened(boxes, names, coarsen)
        if archive is not None and (mapping := self.grid_mapping):
            boxes[mapping] = Coordinate((), np.zeros((), "i4"), archive.variables[mapping].attrs)
        return boxes


def _coarsened(
    boxes: Mapping[str, Coordinate], names: tuple[str, str], factor: int
) -> dict[str, Coordinate]:
    def mean(values: Array) -> Array:
        split = values.reshape([n for size in values.shape for n in (size // factor, factor)])
        return np.asarray(split.mean(axis=tuple(range(1, split.ndim, 2))))

    means = {
        name: own._replace(values=mean(own.values))
        for name, own in boxes.items()
        if own.values.dtype.kind in "iuf"
    }
    if names[0] in boxes and boxes[names[0]].values.ndim == 2:
        # A mean of longitudes would be wrong across the seam.
        x, y, z = map(
            mean, np.moveaxis(unit_vectors(*(boxes[name].values for name in names)), -1, 0)
        )
        for name, radians in zip(
            names, (np.arctan2(z, np.hypot(x, y)), np.arctan2(y, x)), strict=True
        ):
            means[name] = boxes[name]._replace(values=np.degrees(radians))
    return means


def _given_places(given: Any) -> dict[str, Coordinate]:
    """Two axes, two fields, or with one shared dimension a list of places."""
    keys = (
        {str(key)[:3]: key for key in given if key != "dims"} if isinstance(given, Mapping) else {}
    )
    if keys.keys() != {"lat", "lon"}:
        raise UsageError("onto takes a Reader, a Stream or {'lat': values, 'lon': values}.")
    try:
        lat, lon = (np.array(given[keys[name]], "f8", ndmin=1) for name in _DEGREES)
    except (TypeError, ValueError):
        raise UsageError("The lat and lon of onto must be numbers in degrees.") from None
    lat_dims, lon_dims = (getattr(given[keys[name]], "dims", None) for name in _DEGREES)
    dims = given.get("dims") or (lat_dims if lat_dims and lat_dims == lon_dims else ())
    shared = (dims,) if isinstance(dims, str) else tuple(dims)
    shared = shared or (("y", "x") if lat.ndim == 2 else ())
    if shared:
        fits = lat.shape == lon.shape and lat.ndim == len(shared) and np.isfinite(lat + lon).any()
    else:
        fits = lat.ndim == lon.ndim == 1 and _is_axis(lat) and _is_axis(lon)
    if not fits or (np.abs(lat) > 90.001).any():
        raise UsageError(
            "The lat and lon of onto are the rising or falling axes of a grid, or two arrays of "
            "(y, x), in degrees and with latitudes from -90 to 90. For stations, add "
            "'dims': ['station']."
        )
    return {
        name: Coordinate(shared or (name,), values, attrs)
        for (name, attrs), values in zip(_DEGREES.items(), (lat, lon), strict=True)
    }


def _is_axis(degrees: Array) -> bool:
    steps = np.diff(degrees)
    steps = np.where(np.abs(steps) > 180, steps - 360 * np.sign(steps), steps)
    return bool(
        degrees.size and np.isfinite(degrees).all() and ((steps > 0).all() or (steps < 0).all())
    )
