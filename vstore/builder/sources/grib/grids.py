"""The grid of a GRIB field: its dimensions, and where its cells lie."""

import math
from dataclasses import dataclass

import numpy as np
import xxhash

from vstore.codecs.grib.library import Message
from vstore.schema.values import Array

MAX_CELLS = 1 << 29

_SEPARABLE = ("regular_ll", "regular_gg")
_PROJECTED = ("lambert", "polar_stereographic", "mercator", "lambert_azimuthal_equal_area")
_IN_ROWS = (*_SEPARABLE, *_PROJECTED, "rotated_ll", "rotated_gg")
# ecCodes needs another file for the first, and puts cells beside the globe at 0, 0 in the second.
_WITHOUT_PLACES = ("unstructured_grid", "space_view")
_REMEMBERED_GRIDS = 4


@dataclass(frozen=True, eq=False)
class Grid:
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    coordinates: dict[str, tuple[tuple[str, ...], Array]]
    label: str
    """Its shape and a hash of its coordinates, as in `721x1440_5e1a90c2`."""
    places: tuple[float, ...] = ()
    """Latitude and longitude of a few cells, by which another spelling of the grid is known."""


_known: dict[str, Grid] = {}


def grid_of(message: Message) -> Grid:
    """May change the message's scanning keys."""
    section = message.text("md5GridSection")
    # Other threads may forget a grid at any time.
    if (grid := _known.get(section)) is None:
        grid = _known[section] = _measure(message, section)
        for oldest in list(_known)[:-_REMEMBERED_GRIDS]:
            _known.pop(oldest, None)
    return grid


def _measure(message: Message, section: str) -> Grid:
    kind, cells = message.text("gridType"), message.integer("numberOfPoints") or 0
    shape = message.rectangle() or (cells,)
    if len(shape) == 1 and kind in _IN_ROWS:
        raise ValueError(f"damaged: its {kind} grid lacks rows or columns")
    if not 0 < cells <= MAX_CELLS or math.prod(shape) != cells:
        raise ValueError(f"damaged: a grid of the shape {shape} claims {cells:,} cells")
    dims: tuple[str, ...] = ("y", "x") if len(shape) == 2 else ("values",)
    places = _places(message, kind, shape)
    coordinates: dict[str, tuple[tuple[str, ...], Array]] = {}
    if places is not None and kind in _SEPARABLE:
        dims = "latitude", "longitude"
        coordinates = {"latitude": (dims[:1], places[0][:, 0].copy())}
        coordinates["longitude"] = dims[1:], places[1][0].copy()
    elif places is not None:
        coordinates = {"latitude": (dims, places[0]), "longitude": (dims, places[1])}
    digest = xxhash.xxh32(b"" if coordinates else section.encode())
    for _, values in coordinates.values():
        digest.update(np.rint(values * 1e4).astype("<i8").tobytes())
    label = f"{'x'.join(map(str, shape))}_{digest.hexdigest()}"
    probed = np.unravel_index([0, shape[-1] - 1, cells // 3, cells // 2, cells - 1], shape)
    probes = np.stack([own[probed] for own in places], 1).ravel().round(5) if places else ()
    return Grid(dims, shape, coordinates, label, tuple(map(float, np.nan_to_num(probes))))


def _places(message: Message, kind: str, shape: tuple[int, ...]) -> tuple[Array, Array] | None:
    """The latitude and longitude of each cell, in the order of the codec's rows."""
    if kind in _WITHOUT_PLACES or not message.has("latitudes"):
        return None
    if kind == "regular_ll":
        return _regular(message, *shape)
    is_standard = message.integer("jScansPositively") and not message.integer("iScansNegatively")
    # ecCodes knows the stereographic projection only on a sphere.
    is_oblate = kind == "polar_stereographic" and message.integer("earthIsOblate")
    if kind in _PROJECTED and (is_oblate or not is_standard):
        return _projected(message, *shape)
    for key in ("jPointsAreConsecutive", "alternativeRowScanning"):
        if len(shape) == 2 and message.integer(key):
            message.set(key, 0)
    try:
        places = message.array("latitudes"), message.array("longitudes")
    except ValueError:
        return None  # The values are exact all the same.
    return places[0].reshape(shape), places[1].reshape(shape)


def _degrees(message: Message, key: str) -> float:
    if (value := message.number(f"{key}GridPointInDegrees")) is None:
        raise ValueError(f"damaged: its grid lacks {key}GridPoint")
    return value


def _regular(message: Message, rows: int, columns: int) -> tuple[Array, Array]:
    """ecCodes would place each of MRMS's 24 million cells to tell this."""
    top, bottom = _degrees(message, "latitudeOfFirst"), _degrees(message, "latitudeOfLast")
    if rows > 1 and (bottom > top) != bool(message.integer("jScansPositively")):
        raise ValueError("damaged: its first and last latitude contradict its scanning mode")
    first, last = _degrees(message, "longitudeOfFirst"), _degrees(message, "longitudeOfLast")
    if columns > 1 and message.integer("iScansNegatively"):
        last -= 360 if last >= first else 0
    elif columns > 1 and last <= first:
        first, last = (first - 360, last) if last > 0 else (first, last + 360)
    latitudes = np.linspace(top, bottom, rows).round(9)[:, None]
    longitudes = np.linspace(first, last, columns).round(9)
    return np.broadcast_to(latitudes, (rows, columns)), np.broadcast_to(longitudes, (rows, columns))


def _projected(message: Message, rows: int, columns: int) -> tuple[Array, Array] | None:
    """ecCodes walks a map projection east and north, whichever way the field was scanned."""
    import pyproj

    dx, dy = (
        message.number(f"D{axis}InMetres") or message.number(f"D{index}InMetres")
        for axis, index in ("xi", "yj")
    )
    if not dx or not dy or not message.has("projString"):
        return None
    try:
        projection = pyproj.Proj(definition := message.text("projString"))
    except pyproj.exceptions.ProjError:
        raise ValueError(f"damaged: PROJ cannot read its projection {definition!r}") from None
    x, y = projection(_degrees(message, "longitudeOfFirst"), _degrees(message, "latitudeOfFirst"))
    x += np.arange(columns) * (-dx if message.integer("iScansNegatively") else dx)
    y += np.arange(rows) * (dy if message.integer("jScansPositively") else -dy)
    eastings, northings = np.meshgrid(x, y)
    longitudes, latitudes = projection(eastings, northings, inverse=True)
    return latitudes, longitudes % 360
