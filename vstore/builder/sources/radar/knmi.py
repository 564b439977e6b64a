"""KNMI's HDF5 images: reflectivity, rain, their quality, and nowcasts with an image a lead."""

import re
from datetime import datetime, timedelta
from typing import Any

import numpy as np
from msgspec.structs import replace
from virtualizarr.manifests import ManifestArray

from vstore.builder.sources.arrays import inlined, referenced
from vstore.builder.sources.manifests import ParsedStore, view_at
from vstore.builder.sources.netcdf.hdf5 import open_hdf5
from vstore.builder.sources.radar import composite, grids, hdf5
from vstore.builder.sources.radar.composite import Frame, all_refused
from vstore.builder.sources.radar.hdf5 import RefusedFieldError, attributes, number, numbered
from vstore.builder.sources.view import View
from vstore.schema.layout import Coding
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


def _coding(calibration: Attrs, dtype: np.dtype[Any]) -> Coding:
    formula = str(calibration.get("calibration_formulas", ""))
    match = _FORMULA.fullmatch(formula.upper().replace(" ", ""))
    if not match:
        raise RefusedFieldError(f"its calibration {formula!r} is not of the form GEO=a*PV+b")
    hdf5.require_spelled(calibration, _MISSING)
    missing = [hdf5.code(number(calibration, n), dtype) for n in _MISSING if n in calibration]
    return hdf5.linear_coding(float(match[1] or 1), float(match[2] or 0), missing)


def _field(url: str, view: View, images: list[Any], attrs: Attrs) -> ManifestArray:
    """From one image, or from the leads of a nowcast, which may share the first's calibration."""
    datasets = [hdf5.image(image, "image_data") for image in images]
    first = attributes(images[0], "calibration")
    forms = {
        (data.shape, data.dtype, _coding(attributes(image, "calibration") or first, data.dtype))
        for image, data in zip(images, datasets, strict=True)
    }
    if len(forms) > 1:
        raise RefusedFieldError("its leads differ in shape, type or calibration")
    shape, _, coding = forms.pop()
    located = [found for data in datasets if (found := hdf5.locate(view, data))]
    can_reference = len(located) == len(images) and len({layout for layout, _ in located}) == 1
    if len(images) == 1:
        if not can_reference:
            return inlined(datasets[0][()], ("y", "x"), attrs, coding)
        layout, spans = located[0]
        return referenced(url, spans, layout, shape, coding, attrs)
    dims = ("time", "y", "x")
    if not can_reference:
        return inlined([data[()] for data in datasets], dims, attrs, coding)
    layout = replace(located[0][0], dims=dims, chunks=(1, *located[0][0].chunks))
    spans = np.stack([spans for _, spans in located])
    return referenced(url, spans, layout, (len(images), *shape), coding, attrs)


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
            geographic = attributes(file, "geographic")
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
                try:
                    field = _field(url, view, members, _parameter(members[0])[1] | frame.links())
                    if field.shape[-2:] != shape:
                        raise RefusedFieldError(f"its shape {field.shape} is not that of the grid")
                    fields[name] = field
                except RefusedFieldError as reason:
                    refused[name] = str(reason)
            product = attributes(file, "overview").get("product_group_name", "")
        if not fields:
            return all_refused(refused, registry)
        attrs = {"institution": "KNMI", "source": f"KNMI {product}".strip()}
        return frame.store(fields, attrs, registry, refused)
