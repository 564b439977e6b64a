"""The coordinates of a composite's grid, computed once for all files that share it."""

import math
import warnings
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pyproj
from virtualizarr.manifests import ManifestArray

from vstore.builder.sources.arrays import inlined
from vstore.schema.records import unreadable
from vstore.schema.values import Array, boxes

MAX_CELLS = 1 << 27
"""Four times the largest composite in use; a damaged header must not exhaust the memory."""

_CELLS_AT_ONCE = 1 << 20
_NEGLIGIBLE_CELLS = 0.01
_LATITUDE = {"standard_name": "latitude", "units": "degrees_north"}
_LONGITUDE = {"standard_name": "longitude", "units": "degrees_east"}


@dataclass(frozen=True)
class Axis:
    """`edge` is the outer side of the first cell; `spacing` has the direction as its sign."""

    edge: float
    spacing: float
    size: int

    def __post_init__(self) -> None:
        if not self.spacing or not math.isfinite(self.edge / self.spacing + self.spacing):
            raise unreadable(f"its grid starts at {self.edge} and has cells of {self.spacing}")

    def rounded(self) -> "Axis":
        """With round numbers, where that moves no cell by more than a hundredth of its width.

        Producers derive these from rounded corners, so that one grid differs between versions.
        """
        negligible = abs(self.spacing) * _NEGLIGIBLE_CELLS / 2
        spacing = float(f"{self.spacing:.3g}")
        if abs(spacing - self.spacing) * self.size > negligible:
            return self
        edge = round(2 * self.edge / spacing) * spacing / 2
        return Axis(edge if abs(edge - self.edge) <= negligible else self.edge, spacing, self.size)

    def centres(self) -> Array:
        return self.edge + (np.arange(self.size) + 0.5) * self.spacing


@dataclass(frozen=True)
class Grid:
    """`projection` is a PROJ string, and the axes are in its unit."""

    projection: str
    y: Axis
    x: Axis


@lru_cache(maxsize=16)
def _projection(definition: str) -> pyproj.Proj:
    try:
        with warnings.catch_warnings(action="ignore"):  # Of old spellings, such as "+init=".
            return pyproj.Proj(definition)
    except pyproj.exceptions.ProjError:
        raise unreadable(f"PROJ cannot read its projection {definition!r}") from None


def project(definition: str, lon: float, lat: float) -> tuple[float, float]:
    """A place's x and y."""
    x, y = _projection(definition)(lon, lat)
    return float(x), float(y)


@lru_cache(maxsize=4)
def coordinates(grid: Grid) -> dict[str, ManifestArray]:
    """`crs`, `lat` and `lon` of the cells' centres and, on a projected grid, `y` and `x`."""
    projection = _projection(grid.projection)
    y, x = grid.y.centres(), grid.x.centres()
    with warnings.catch_warnings(action="ignore"):  # Of projections that CF has no name for.
        crs = inlined(np.int32(0), (), projection.crs.to_cf())
    if projection.crs.is_geographic and not projection.crs.is_derived:
        lat, lon = inlined(y, ("y",), _LATITUDE), inlined(x, ("x",), _LONGITUDE)
        return {"crs": crs, "lat": lat, "lon": lon}
    # Single precision places a cell to a metre, and halves what every scan holds.
    places = np.empty((2, len(y), len(x)), "f4")
    for rows, columns in boxes(places.shape[1:], _CELLS_AT_ONCE):
        places[:, rows, columns] = projection(*np.meshgrid(x[columns], y[rows]), inverse=True)
    places[np.isinf(places)] = np.nan
    unit = projection.crs.axis_info[0].unit_name
    units = {"metre": "m", "kilometre": "km"}.get(unit, unit)
    return {
        "crs": crs,
        "y": inlined(y, ("y",), {"standard_name": "projection_y_coordinate", "units": units}),
        "x": inlined(x, ("x",), {"standard_name": "projection_x_coordinate", "units": units}),
        "lat": inlined(places[1], ("y", "x"), _LATITUDE),
        "lon": inlined(places[0], ("y", "x"), _LONGITUDE),
    }
