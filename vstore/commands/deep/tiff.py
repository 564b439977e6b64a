"""GeoTIFF images as tifffile alone decodes them, masked and scaled by GDAL's tags."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any
from xml.etree import ElementTree

import numpy as np

from vstore.builder.sources.view import View
from vstore.commands.deep.direct import DirectFile, Truth
from vstore.errors import require_extra
from vstore.schema.records import VariableRecord
from vstore.schema.values import Array

_METADATA, _NO_DATA, _LERC = 42112, 42113, 34887
_NEAR_FLOAT32_LIMIT = 3.4028e38


class TiffFile:
    """Coordinates are computed and not in the file, so they are left to `fallback`."""

    def __init__(self, view: View, fallback: DirectFile) -> None:
        self._fallback = fallback
        file = require_extra("tifffile", "tiff").TiffFile(view.file(), name="file", size=view.size)
        whole = [page for page in file.pages if not page.is_reduced]
        self._page = next((page for page in whole if not page.is_mask), file.pages[0])
        self._masks = [page for page in whole if page.is_mask and page is not self._page]
        self._no_data = self._page.tags.valueof(_NO_DATA, "").strip("\0 ").replace(",", ".")

    @cached_property
    def _cells(self) -> Array:
        page = self._page
        cells: Array = page.asarray(maxworkers=1)
        if "S" not in page.axes:
            return cells.reshape(1, page.imagelength, page.imagewidth)
        return np.moveaxis(cells, page.axes.index("S"), 0)

    @cached_property
    def _is_masked(self) -> Array:
        if self._masks:
            return np.asarray(self._masks[0].asarray(maxworkers=1) == 0)
        return np.broadcast_to(False, self._cells.shape[1:])

    def _is_no_data(self, cells: Array) -> Array:
        number = float(self._no_data or "nan")
        if cells.dtype == "f4" and _NEAR_FLOAT32_LIMIT < abs(number) < 1.0001 * _NEAR_FLOAT32_LIMIT:
            return np.asarray(cells * np.sign(number) > _NEAR_FLOAT32_LIMIT)
        with np.errstate(over="ignore"):
            return np.asarray(cells == number)

    def _factor(self, role: str, band: int, default: float) -> float:
        root = ElementTree.fromstring(self._page.tags.valueof(_METADATA) or "<none/>")
        text = root.findtext(f"Item[@role='{role}'][@sample='{band}']")
        return float(text.replace(",", ".")) if text else default

    def read(self, variable: VariableRecord, box: Sequence[slice]) -> Truth | None:
        page, named = self._page, re.fullmatch(r"band_(?:data|(\d+))", variable.source)
        # tifffile misplaces interleaved bands of LERC that have masks of their own.
        if not named or (page.compression == _LERC and page.axes.endswith("S")):
            return self._fallback.read(variable, box)
        band = int(named[1] or 1) - 1
        bands: Any = box[0] if len(box) == 3 else band
        cells = self._cells[bands, *box[-2:]]
        values = cells * np.float64(self._factor("scale", band, 1)) + self._factor(
            "offset", band, 0
        )
        values[self._is_no_data(cells) | self._is_masked[*box[-2:]]] = np.nan
        # tifffile passes over LERC's mask, and gives 0 for NaN.
        return Truth(values, may_be_missing=cells == 0 if page.compression == _LERC else None)

    def stamps(self, variable: VariableRecord, steps: slice) -> list[Truth]:
        return []
