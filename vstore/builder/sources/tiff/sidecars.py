"""Files beside a TIFF by which GDAL gives it other values or another place.

A store vouches for one file at a time, and a read would not notice a change in these. So a TIFF
that depends on one is refused. Most hold only statistics, or repeat what the TIFF says.
"""

import posixpath
from collections.abc import Callable
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pyproj

from vstore.builder.sources.tiff.bands import bands_of, no_data
from vstore.builder.sources.tiff.crs import crs_of
from vstore.builder.sources.tiff.grid import Grid, grid_of
from vstore.builder.sources.tiff.parser import opened
from vstore.builder.sources.view import View
from vstore.schema.records import UnfitFileError
from vstore.schema.values import Array

_CAUSE = "TIFF files depend on a file beside them, which vstore does not read"
_WAY_OUT = (
    "Write each anew with all in one file, as `gdal_translate --config GDAL_TIFF_INTERNAL_MASK YES "
    "IN.tif OUT.tif` does, or as NetCDF if its projection has no form in GeoTIFF."
)
_SHARE_OF_A_CELL = 0.01


def require_independent(
    view: View, sidecars: list[str], find: Callable[[str], View | None]
) -> None:
    def refuse(sidecar: str, what: str) -> UnfitFileError:
        return UnfitFileError(_CAUSE, f"{posixpath.basename(sidecar)} has {what}", _WAY_OUT)

    mask, auxiliary, *worlds = sidecars
    if find(mask):
        raise refuse(mask, "the mask")
    document = find(auxiliary)
    try:
        with opened(view) as (page, *_):
            grid = grid_of(page)
            what = document and _overruled(page, grid, document.read(0, document.size))
    except UnfitFileError as error:
        raise error.of_format("GeoTIFF") from None
    if what:
        raise refuse(auxiliary, what)
    # A world file counts only for an image without a place of its own.
    for world in () if grid else worlds:
        if find(world):
            raise refuse(world, "the place")


def _overruled(page: Any, grid: Grid | None, document: bytes) -> str:
    """What GDAL's auxiliary metadata states otherwise than the image, if anything."""
    try:
        root = ElementTree.fromstring(document)
    except ElementTree.ParseError:
        return ""  # GDAL passes over it too.
    fill = no_data(page)
    for number, band in enumerate(bands_of(page), start=1):
        scale, offset = band.coding.scale or 1, band.coding.offset or 0
        for tag, what, own in (
            ("NoDataValue", "no-data value", np.nan if fill is None else fill),
            ("Scale", "scale", scale),
            ("Offset", "offset", offset),
        ):
            text = root.findtext(f"PAMRasterBand[@band='{number}']/{tag}")
            if text and not np.isclose(float(text), own, rtol=1e-12, atol=0, equal_nan=True):
                return f"the {what}"
    transform, srs = root.findtext("GeoTransform"), root.findtext("SRS")
    if transform and not (grid and _has_transform(grid, transform)):
        return "the place"
    return "the projection" if srs and grid and not _has_crs(grid, srs) else ""


def _edges(grid: Grid) -> Array:
    """The columns and rows of the image's four corners."""
    return np.array([[0, 0, grid.columns, grid.columns], [0, grid.rows, 0, grid.rows]])


def _corners(grid: Grid) -> tuple[Array, float]:
    """The x and y of the image's four corners, and the distance that counts as none."""
    steps, first_centre = np.hsplit(np.array([grid.x, grid.y]), [2])
    return first_centre + steps @ (_edges(grid) - 0.5), _SHARE_OF_A_CELL * abs(steps).max()


def _has_transform(grid: Grid, text: str) -> bool:
    origin, steps = np.hsplit(np.array(text.split(","), float).reshape(2, 3), [1])
    corners, margin = _corners(grid)
    return np.allclose(origin + steps @ _edges(grid), corners, rtol=0, atol=margin)


def _has_crs(grid: Grid, text: str) -> bool:
    """Programs spell one system in many ways, so two are the same if they move no corner."""
    if not (own := crs_of(dict(grid.keys))):
        return False
    corners, margin = _corners(grid)
    try:
        moved = pyproj.Transformer.from_crs(own, text, always_xy=True).transform(*corners)
    except pyproj.exceptions.ProjError:
        return False
    return np.allclose(moved, corners, rtol=0, atol=margin)
