"""KNMI's HDF5 images: reflectivity, rain, their quality, and nowcasts with an image a lead."""

import re
from collections.abc import Sequence
from datetime import datetime, timedelta
from itertools import pairwise
from typing import Any

import numpy as np
from virtualizarr.manifests import ManifestArray

from vstore.builder.sources.manifests import ParsedStore, view_at
from vstore.builder.sources.netcdf.hdf5 import open_hdf5
from vstore.builder.sources.radar import composite, grids, hdf5
from vstore.builder.sources.radar.composite import Frame, all_refused
from vstore.builder.sources.radar.hdf5 import RefusedFieldError, attributes, number, numbered
from vstore.builder.sources.radar.images import Calibration, array_of, clear_sky
from vstore.builder.sources.view import View
from vstore.schema.records import unreadable
from vstore.schema.values import Attrs

_MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
_TIME = re.compile(r"(\d\d?)-([A-Z]{3})-(\d{4});([01]\d|2[0-4]):([0-5]\d):([0-5]\d)(?:\.\d*)?")
_DECIMAL = r"(?:\d+\.?\d*|\.\d+)(?:E[-+]?\d+)?"
_FORMULA = re.compile(rf"GEO=(?:([-+]?{_DECIMAL})\*)?PV(?:(?:\+|(?=-))(-?{_DECIMAL}))?")
_PARAMETER = re.compile(r"(.*?)_*(?:\[(.*)\])?", re.DOTALL)
_MEANINGS: dict[str, Attrs] = {
    "DBZ": composite.REFLECTIVITY,
    "MM": composite.RAIN_AMOUNT,
    "MM/H": composite.RAIN_RATE,
    "DB": {"units": "dB"},
    "KM": {"units": "km"},
    "M": {"units": "m"},
    "-": {"units": "1"},
}
_MISSING = ("calibration_missing_data", "calibration_out_of_image")
_CELL_UNITS = {"KM,KM": 1000.0, "M,M": 1.0, "DEG,DEG": 1.0}
_LARGEST_RADIUS_IN_KM = 10_000


def _time(attrs: Attrs, name: str) -> datetime:
    """From a text such as `22-JUN-2021;20:00:00.000`. A day may end at 24:00."""
    text = str(attrs.get(name, ""))
    if match := _TIME.fullmatch(text.upper()):
        day, month, year, hours, minutes, seconds = match.groups()
        try:
            date = datetime(int(year), _MONTHS.index(month) + 1, int(day))
            return date + timedelta(hours=int(hours), minutes=int(minutes), seconds=int(seconds))
        except (ValueError, OverflowError):
            pass
    raise unreadable(f"damaged: its {name} is {text!r}")


def _in_metres(projection: str) -> str:
    """KNMI gives the Earth's size in kilometres, which PROJ takes for another planet's."""
    terms = dict(term.lstrip("+").partition("=")[::2] for term in projection.split())
    if "a" in terms and number(terms, "a") < _LARGEST_RADIUS_IN_KM:
        for name in terms.keys() & {"a", "b", "x_0", "y_0"}:
            terms[name] = f"{number(terms, name) * 1000:.10g}"
    return " ".join(f"+{name}={value}" if value else f"+{name}" for name, value in terms.items())


def _grid(file: Any, shape: tuple[int, ...]) -> grids.Grid | None:
    geographic = attributes(file, "geographic")
    projection = attributes(file, "geographic/map_projection").get("projection_proj4_params")
    unit = _CELL_UNITS.get(str(geographic.get("geo_dim_pixel", "KM,KM")))
    if not projection or not unit or geographic.get("geo_pixel_def", "LU") != "LU":
        return None

    def axis(offset: str, pixel_size: str, size: int) -> grids.Axis:
        spacing = number(geographic, pixel_size) * unit
        return grids.Axis(number(geographic, offset) * spacing, spacing, size).rounded()

    y = axis("geo_row_offset", "geo_pixel_size_y", shape[-2])
    x = axis("geo_column_offset", "geo_pixel_size_x", shape[-1])
    return grids.Grid(_in_metres(str(projection)), y, x)


def _parameter(image: Any) -> tuple[str, Attrs]:
    """A name and attributes from a text such as `REFLECTIVITY_[DBZ]`."""
    text = str(attributes(image).get("image_geo_parameter", ""))
    match = _PARAMETER.fullmatch(text)
    assert match
    name, unit = match.groups("")
    meaning = _MEANINGS.get(unit.upper(), {"units": unit} if unit else {})
    return name.lower(), {"long_name": text or "image", **meaning, "hdf5_group": image.name}


def _codes(*codes: float | None) -> tuple[float, ...]:
    return tuple(sorted({code for code in codes if code is not None}))


def _calibration(stated: Attrs, dtype: np.dtype[Any], units: str) -> Calibration:
    formula = str(stated.get("calibration_formulas", ""))
    match = _FORMULA.fullmatch(formula.upper().replace(" ", ""))
    if not match:
        raise RefusedFieldError(f"its calibration {formula!r} is not of the form GEO=a*PV+b")
    gain, offset = float(match[1] or 1), float(match[2] or 0)
    hdf5.require_spelled(stated, _MISSING)
    missing, outside = (
        hdf5.code(number(stated, name), dtype) if name in stated else None for name in _MISSING
    )
    if units != "dBZ" or outside == 0 or dtype.kind != "u":
        return Calibration(gain, offset, _codes(missing, outside))
    # KNMI declares the count 0 as missing, but it is the clear sky.
    nodata = _codes(missing or None, outside)
    return Calibration(gain, offset, nodata, 0, clear_sky(0, gain, offset))


def _field(url: str, view: View, images: list[Any], attrs: Attrs) -> ManifestArray:
    """From one image, or from the leads of a nowcast, which may share the first's calibration."""
    datasets = [hdf5.image(image, "image_data") for image in images]
    first, units = attributes(images[0], "calibration"), attrs.get("units", "")
    calibrations = {
        _calibration(attributes(image, "calibration") or first, datasets[0].dtype, units)
        for image in images
    }
    if len(calibrations) > 1 or len({(data.shape, data.dtype) for data in datasets}) > 1:
        raise RefusedFieldError("its leads differ in shape, type or calibration")
    return array_of(url, view, datasets, calibrations.pop(), attrs)


def _period(overview: Attrs, valid: datetime | Sequence[datetime]) -> Attrs:
    """That of rain is the product's. In a nowcast, each image has the rain of one step."""
    if isinstance(valid, datetime):
        if "product_datetime_start" not in overview:
            return {}
        return composite.accumulation(_time(overview, "product_datetime_start"), valid, valid)
    steps = {later - earlier for earlier, later in pairwise(valid)}
    if len(steps) > 1:
        return {}
    return composite.accumulation(valid[0] - steps.pop(), valid[0], valid[0])


def _arrange(file: Any) -> tuple[Frame, dict[str, list[Any]]]:
    """The file's times, and the images of each field."""
    images, overview = numbered(file, "image"), attributes(file, "overview")
    labels = [attributes(image) for image in images]
    for label in labels:
        hdf5.require_spelled(label, ["image_datetime_valid"])
    if len({label.get("image_datetime_valid") for label in labels} - {None}) <= 1:
        choices = [(_parameter(image)[0], image.name) for image in images]
        fields = {n: [image] for n, image in zip(hdf5.unique_names(choices), images, strict=True)}
        return Frame(None, _time(overview, "product_datetime_end")), fields
    valid = [_time(label, "image_datetime_valid") for label in labels]
    if len({_parameter(image)[0] for image in images}) > 1 or valid != sorted(set(valid)):
        raise unreadable("its images are of several times, but no series of one quantity")
    (name,) = hdf5.unique_names([(_parameter(images[0])[0], "image")])
    return Frame(None, valid, run=_time(overview, "product_datetime_start")), {name: images}


class KnmiParser:
    """One field for each quantity. Row 0 is in the north."""

    def __call__(self, url: str, registry: Any) -> ParsedStore:
        view = view_at(url, registry)
        with open_hdf5(view) as file:
            times, images = _arrange(file)
            geographic, overview = attributes(file, "geographic"), attributes(file, "overview")
            refused = {"polar_volume": "a polar volume"} if numbered(file, "scan") else {}
            if not any("image_data" in members[0] for members in images.values()):
                if not refused:
                    raise unreadable("damaged: it has no image1/image_data")
                return all_refused(refused, registry)
            shape = (
                int(number(geographic, "geo_number_rows")),
                int(number(geographic, "geo_number_columns")),
            )
            frame, fields = Frame(_grid(file, shape), times.valid, times.run), {}
            for name, members in images.items():
                meaning = _parameter(members[0])[1] | frame.links()
                if meaning.get("units") == "mm":
                    meaning |= _period(overview, frame.valid)
                try:
                    field = _field(url, view, members, meaning)
                    if field.shape[-2:] != shape:
                        raise RefusedFieldError(f"its shape {field.shape} is not that of the grid")
                    fields[name] = field
                except RefusedFieldError as reason:
                    refused[name] = str(reason)
        if not fields:
            return all_refused(refused, registry)
        attrs = {
            "institution": "KNMI",
            "source": f"KNMI {overview.get('product_group_name', '')}".strip(),
        }
        return frame.store(fields, attrs, registry, refused)
