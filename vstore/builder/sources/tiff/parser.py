"""The VirtualiZarr parser of GeoTIFF files."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from virtualizarr.manifests import ManifestArray, ManifestGroup

from vstore.builder.sources.arrays import inlined, referenced
from vstore.builder.sources.manifests import ParsedStore, view_at
from vstore.builder.sources.tiff import chunks
from vstore.builder.sources.tiff.bands import Band, bands_of, file_attributes
from vstore.builder.sources.tiff.grid import coordinates, grid_of
from vstore.builder.sources.view import View
from vstore.errors import require_extra
from vstore.schema.layout import nullable
from vstore.schema.records import unreadable
from vstore.schema.values import Array, Attrs

ALL_BANDS = "band_data"
"""The name that rioxarray gives them too."""

_MOST_COPIED_CELLS = 1 << 27
_MOST_PAGES = 1 << 10
_NEEDED_TAGS = re.compile(
    r"GeoKeyDirectoryTag|TiffTag (\d{3}|33550|33922|34264|3473[5-7]|4211[23]) "
)
"""Those of the image itself, of its place, and GDAL's."""
_LERC = 34887


@contextmanager
def opened(view: View) -> Iterator[Any]:
    """The file's pages, if their tags are sound.

    tifffile logs a tag that it cannot read and goes on, as if no-data had never been stated.
    """
    tifffile, errors = require_extra("tifffile", "tiff"), []

    def note(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR or _NEEDED_TAGS.search(record.getMessage()):
            errors.append(record.getMessage())
        return False

    tifffile.logger().addFilter(note)
    try:
        with tifffile.TiffFile(view.file(), name="file", size=view.size) as file:
            if not (
                pages := [page for page, _ in zip(file.pages, range(_MOST_PAGES), strict=False)]
            ):
                raise unreadable("truncated or damaged: it holds no image")
            yield pages
        if errors:
            raise unreadable(f"truncated or damaged: {errors[0][:200]}")
    except tifffile.TiffFileError as error:
        raise unreadable(f"truncated or damaged: {error}") from None
    finally:
        tifffile.logger().removeFilter(note)


class TiffParser:
    """The first image as `band_data`, with the dimension `band` if it has several.

    Bands that differ in scale, offset or units are the variables `band_1`, `band_2` and so on.
    """

    def __call__(self, url: str, registry: Any) -> ParsedStore:
        view = view_at(url, registry)
        with opened(view) as pages:
            page, *others = [p for p in pages if not (p.is_reduced or p.is_mask)] or pages[:1]
            masks = [p for p in pages if p.is_mask and not p.is_reduced and p is not page]
            reason = "a further image in the file, of which only the first is read"
            refused = {f"image_{n}": reason for n, _ in enumerate(others, start=2)}
            arrays = {}
            if reason := _refusal(page, masks):
                refused[ALL_BANDS] = reason
            else:
                arrays = _arrays(url, page, chunks.spans_of(page, view.size), masks)
            group = ManifestGroup(arrays, attributes=file_attributes(page))
        return ParsedStore(group, registry=registry, refused=refused)


def _refusal(page: Any, masks: list[Any]) -> str:
    if page.dtype is None or page.dtype.kind not in "biuf" or page.imagedepth > 1:
        return "its cells are complex numbers, of mixed types, or in three dimensions"
    if page.compression == _LERC and page.parent.byteorder == ">" and page.dtype.itemsize > 1:
        return "it is big-endian LERC, on whose numbers readers disagree"
    if (masks or not chunks.can_be_referenced(page)) and page.size > _MOST_COPIED_CELLS:
        return "it is too large to copy, as its mask or its compression would require"
    return ""


def _arrays(url: str, page: Any, spans: Array, masks: list[Any]) -> dict[str, ManifestArray]:
    grid, bands = grid_of(page), bands_of(page)
    arrays = dict(coordinates(grid)) if grid else {}
    is_in_degrees = "lat" in arrays and arrays["lat"].ndim == 1
    dims = ("band", "lat", "lon") if is_in_degrees else ("band", "y", "x")
    links = {"coordinates": "lat lon"} if "lat" in arrays and not is_in_degrees else {}
    links |= {"grid_mapping": "crs"} if "crs" in arrays else {}
    fields: dict[str, int | None] = {ALL_BANDS: 0}
    if len({(band.coding, band.units) for band in bands}) > 1:
        fields = {f"band_{index + 1}": index for index in range(len(bands))}
    elif len(bands) > 1:
        fields = {ALL_BANDS: None}
        arrays["band"] = inlined(np.arange(1, len(bands) + 1), ("band",), {"long_name": "band"})
    copy = _decoded(page, masks) if masks or not chunks.can_be_referenced(page) else None
    for name, index in fields.items():
        own = bands if index is None else [bands[index]]
        attrs = _attributes(own) | links
        if copy is None:
            layout, own_spans = chunks.chunks_of(page, spans, index, dims)
            shape = (len(bands), page.imagelength, page.imagewidth)[-len(layout.dims) :]
            arrays[name] = referenced(url, own_spans, layout, shape, own[0].coding, attrs)
        else:
            values = copy if index is None else copy[index]
            arrays[name] = inlined(values, dims[-values.ndim :], attrs, own[0].coding)
    return arrays


def _attributes(bands: list[Band]) -> Attrs:
    attrs: Attrs = {"units": bands[0].units} if bands[0].units else {}
    if any(band.description for band in bands):
        attrs["long_name"] = ", ".join(band.description for band in bands)
    return attrs


def _decoded(page: Any, masks: list[Any]) -> Array:
    """By band, row and column, for an image that no codec of ours can serve from one range."""
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    values: Array = np.moveaxis(planes, -1, 1).reshape(-1, *planes.shape[1:3])
    values = values.astype({"b1": "u1", "f2": "f4"}.get(values.dtype.str[1:], values.dtype))
    if not masks:
        return values
    return np.where(masks[0].asarray(maxworkers=1), values.astype(nullable(values.dtype)), np.nan)
