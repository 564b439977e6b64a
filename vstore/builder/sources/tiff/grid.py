"""Where the cells of a GeoTIFF lie."""

import math
import warnings
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pyproj
from virtualizarr.manifests import ManifestArray

from vstore.builder.sources.arrays import inlined
from vstore.builder.sources.tiff.crs import crs_of
from vstore.schema.records import unreadable
from vstore.schema.values import Array, boxes

_PIXEL_SCALE, _TIE_POINTS, _TRANSFORMATION = 33550, 33922, 34264
_PIXEL_IS_POINT = 2
_CELLS_AT_ONCE = 1 << 20
_MOST_PLACED_CELLS = 1 << 25
"""A larger projected grid has only `x`, `y` and `crs`: its degrees would outweigh its values."""
_LATITUDE = {"standard_name": "latitude", "units": "degrees_north"}
_LONGITUDE = {"standard_name": "longitude", "units": "degrees_east"}

type _Line = tuple[float, float, float]
"""A coordinate's change for each column and for each row, and its value in the first cell."""


@dataclass(frozen=True)
class Grid:
    rows: int
    columns: int
    x: _Line
    y: _Line
    keys: tuple[tuple[str, Any], ...]


def grid_of(page: Any) -> Grid | None:
    """None for an image without a place, or with control points alone."""
    named = (page.geotiff_tags or {}).items()
    keys = {k.removesuffix("GeoKey"): v for k, v in named if str(k).endswith("GeoKey")}
    scale, tie, matrix = map(page.tags.valueof, (_PIXEL_SCALE, _TIE_POINTS, _TRANSFORMATION))
    if scale is not None and tie is not None and scale[0] and scale[1]:
        # As in GDAL, rows run southwards whatever the sign of their scale.
        width, height = scale[0], -abs(scale[1])
        lines = (width, 0, tie[3] - tie[0] * width), (0, height, tie[4] - tie[1] * height)
    elif matrix is not None:
        lines = (matrix[0], matrix[1], matrix[3]), (matrix[4], matrix[5], matrix[7])
    else:
        return None
    shift = 0 if keys.get("GTRasterType") == _PIXEL_IS_POINT else 0.5
    x, y = ((float(a), float(b), float(c + shift * (a + b))) for a, b, c in lines)
    if not math.isfinite(sum(x + y)) or x[0] * y[1] == x[1] * y[0]:
        raise unreadable("damaged: its georeferencing gives its cells no size")
    return Grid(page.imagelength, page.imagewidth, x, y, tuple(keys.items()))


def _along(line: _Line, rows: Array | int, columns: Array | int) -> Array:
    return np.asarray(line[2] + line[0] * columns + line[1] * rows)


def _is_in_plain_degrees(crs: pyproj.CRS) -> bool:
    if not crs.is_geographic or crs.is_derived or crs.axis_info[0].unit_name.lower() != "degree":
        return False
    return not (crs.prime_meridian and crs.prime_meridian.longitude)


@lru_cache(maxsize=4)
def coordinates(grid: Grid) -> dict[str, ManifestArray]:
    """Those of `crs`, `y`, `x`, `lat` and `lon` that the file tells, for the cells' centres.

    All files of a grid share one result, which a scan then hashes only once.
    """
    crs, arrays = crs_of(dict(grid.keys)), {}
    if crs:
        with warnings.catch_warnings(action="ignore"):  # Of projections that CF has no name for.
            arrays["crs"] = inlined(np.int32(0), (), crs.to_cf())
    if not grid.x[1] and not grid.y[0]:
        y, x = _along(grid.y, np.arange(grid.rows), 0), _along(grid.x, 0, np.arange(grid.columns))
        if crs and _is_in_plain_degrees(crs):
            lat, lon = inlined(y, ("lat",), _LATITUDE), inlined(x, ("lon",), _LONGITUDE)
            return arrays | {"lat": lat, "lon": lon}
        for name, values in (("y", y), ("x", x)):
            attrs = {"axis": name.upper()}
            if crs and crs.is_projected:
                metres = crs.axis_info[0].unit_conversion_factor
                units = {1.0: "m", 1e3: "km"}.get(metres, f"{metres:.15g} m")
                attrs |= {"standard_name": f"projection_{name}_coordinate", "units": units}
            arrays[name] = inlined(values, (name,), attrs)
    if crs and grid.rows * grid.columns <= _MOST_PLACED_CELLS:
        arrays |= _degrees(grid, crs)
    return arrays


def _degrees(grid: Grid, crs: pyproj.CRS) -> dict[str, ManifestArray]:
    try:
        transform = pyproj.Transformer.from_crs(crs, "EPSG:4326", always_xy=True).transform
    except pyproj.exceptions.ProjError:  # Another planet, or a projection without an inverse.
        return {}
    places = np.empty((2, grid.rows, grid.columns), "f4")
    for box in boxes(places.shape[1:], _CELLS_AT_ONCE):
        rows, columns = np.ogrid[box]
        places[:, *box] = transform(_along(grid.x, rows, columns), _along(grid.y, rows, columns))
    places[np.isinf(places)] = np.nan
    return {
        "lat": inlined(places[1], ("y", "x"), _LATITUDE),
        "lon": inlined(places[0], ("y", "x"), _LONGITUDE),
    }
