"""Radar composites by the plainest reading of their specifications, with h5py and NumPy."""

import io
import json
import re
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any

import h5py
import numpy as np
from dateutil.parser import parse as parse_date

from vstore.commands.deep.direct import DirectFile, Truth
from vstore.schema.records import VariableRecord
from vstore.schema.values import Array

_UNPACKED_IN_ANOTHER_ORDER = 1e-6


def is_radar(variable: VariableRecord) -> bool:
    codec = variable.layout.field_codec if variable.layout else None
    is_radolan = codec is not None and codec.name == "vstore.radolan"
    return is_radolan or "hdf5_group" in json.loads(variable.attrs)


class RadarFile:
    """Coordinates are computed and not in the file, so they are left to `fallback`."""

    def __init__(self, content: bytes, fallback: DirectFile) -> None:
        self._content, self._fallback = content, fallback

    def read(self, variable: VariableRecord, box: Sequence[slice]) -> Truth | None:
        if not is_radar(variable):
            return self._fallback.read(variable, box)
        attrs = json.loads(variable.attrs)
        units = attrs.get("units", "")
        if "hdf5_group" not in attrs:
            values = _radolan(self._content, variable.shape, units == "dBZ")
        else:
            with h5py.File(io.BytesIO(self._content), "r") as file:
                group = file[attrs["hdf5_group"]]
                values = (
                    _knmi(group, len(box), units) if "image_data" in group else _odim(group, units)
                )
        values = values[tuple(box)]
        largest = float(np.abs(values[np.isfinite(values)]).max(initial=0))
        return Truth(values, tolerance=largest * _UNPACKED_IN_ANOTHER_ORDER)

    def stamps(self, variable: VariableRecord, steps: slice) -> list[Truth]:
        """The file's nominal time and, for a nowcast, its valid times."""
        if not is_radar(variable):
            return []
        if (path := json.loads(variable.attrs).get("hdf5_group")) is None:
            choices = _radolan_times(self._content)
        else:
            with h5py.File(io.BytesIO(self._content), "r") as file:
                choices = _knmi_times(file) if "overview" in file else _odim_times(file, path)
        seconds = (np.array(times, "M8[s]").astype("f8")[steps] for times in choices)
        return [Truth(found) for found in seconds if len(found) == steps.stop - steps.start]


def _radolan_times(content: bytes) -> list[list[datetime]]:
    header = content.partition(b"\x03")[0].decode("latin-1")
    start = datetime.strptime(f"20{header[15:17]}{header[13:15]}{header[2:8]}", "%Y%m%d%H%M")
    leads = re.findall(r"VV *(-?\d+)", header[17:].partition("MS")[0])
    return [[start + timedelta(minutes=int(lead))] for lead in (*leads, 0)]


def _odim_times(file: Any, path: str) -> list[list[datetime]]:
    root, product = _attributes(file, "what"), _attributes(file[path.split("/")[1]], "what")
    pairs = (root["date"], root["time"]), (product.get("enddate"), product.get("endtime"))
    texts = (re.sub(r"\D", "", f"{date}{time}") for date, time in pairs)
    return [[parse_date(text)] for text in texts if len(text) in (12, 14)]


def _knmi_times(file: Any) -> list[list[datetime]]:
    def instant(text: str) -> datetime:
        day, hours, minutes, seconds = re.split("[;:.]", text.strip("\0 "))[:4]
        clock = timedelta(hours=int(hours), minutes=int(minutes), seconds=int(seconds))
        return parse_date(day) + clock

    overview = _attributes(file, "overview")
    choices = [[overview.get(f"product_datetime_{side}")] for side in ("end", "start")]
    choices.append([_attributes(image, ".").get("image_datetime_valid") for image in _images(file)])
    return [[instant(str(text)) for text in texts] for texts in choices if all(texts)]


def _radolan(content: bytes, shape: tuple[int, ...], is_reflectivity: bool) -> Array:
    header, _, body = content.partition(b"\x03")
    precision = 10.0 ** int(re.findall(rb"PR *E([-+]\d\d)", header)[0])
    if len(body) == np.prod(shape):
        cells = np.frombuffer(body, "u1")
        values = np.where(np.isin(cells, (249, 250)), np.nan, cells)
    else:
        cells = np.frombuffer(body, "<u2")
        counts = (cells & 0x0FFF).astype("f8")
        is_missing = (cells & 0x2000 > 0) | ((cells & 0x8000 > 0) & (counts == 2490))
        values = np.where(is_missing, np.nan, np.where(cells & 0x4000, -counts, counts))
    values = values.reshape(shape) * precision
    return values / 2 - 32.5 if is_reflectivity else values


def _attributes(group: Any, name: str) -> dict[str, Any]:
    stored = group[name].attrs if name in group else {}
    items = {key: np.ravel(value)[0] for key, value in stored.items() if np.size(value) == 1}
    return {k: v.decode("latin-1") if isinstance(v, bytes) else v for k, v in items.items()}


def _is_code(cells: Array, code: Any) -> Array:
    if code is None or (cells.dtype.kind != "f" and not float(code).is_integer()):
        return np.zeros(cells.shape, bool)
    if cells.dtype.kind == "u" and float(code) < 0:
        return np.asarray(cells == float(code) + 256**cells.itemsize)
    return np.asarray(cells == float(code))


def _clear_sky(own: Array) -> Array:
    """The file's own number for no echo stays if it is a reflectivity, and too weak for an echo."""
    return np.where((own > -100) & (own <= -30), own, -32)


def _odim(group: Any, units: str) -> Array:
    what = _attributes(group, "what")
    if not group.name.rpartition("/")[2].startswith("quality"):
        what = _attributes(group.file, "what") | _attributes(group.parent, "what") | what
    cells = group["data"][()]
    values: Array = cells * np.float64(what.get("gain", 1)) + np.float64(what.get("offset", 0))
    quantity = str(what.get("quantity", what.get("product"))).strip("\0 ")
    undetected = _is_code(cells, what.get("undetect"))
    if np.isnan(float(what.get("undetect", 0))) and not np.isnan(float(what.get("nodata", "nan"))):
        undetected = np.isnan(cells)
    if units == "dBZ":
        values[undetected] = _clear_sky(values[undetected])
    else:
        values[undetected] = (
            0 if re.fullmatch("U?RATE|ACRR|VIL|PROB|POR|POS?H", quantity) else np.nan
        )
    values[_is_code(cells, what.get("nodata"))] = np.nan
    return values


def _knmi(first: Any, ndim: int, units: str) -> Array:
    """One image, or with three dimensions all of them, which are the leads of a nowcast."""
    if ndim == 2:
        return _knmi_image(first, first, units)
    return np.stack([_knmi_image(image, first, units) for image in _images(first.file)])


def _images(file: Any) -> list[Any]:
    numbers = sorted(int(name[5:]) for name in file if re.fullmatch(r"image\d+", name))
    return [file[f"image{number}"] for number in numbers]


def _knmi_image(image: Any, first: Any, units: str) -> Array:
    calibration = _attributes(image, "calibration") or _attributes(first, "calibration")
    formula = calibration["calibration_formulas"].upper().replace(" ", "").strip("\0")
    gain, _, offset = formula.removeprefix("GEO=").partition("PV")
    cells = image["image_data"][()]
    values: Array = cells * np.float64(gain.rstrip("*") or 1) + float(offset.lstrip("+") or 0)
    is_missing = _is_code(cells, calibration.get("calibration_missing_data"))
    if units == "dBZ" and cells.dtype.kind == "u":
        is_missing &= cells != 0
        values[cells == 0] = _clear_sky(values[cells == 0])
    values[is_missing | _is_code(cells, calibration.get("calibration_out_of_image"))] = np.nan
    return values
