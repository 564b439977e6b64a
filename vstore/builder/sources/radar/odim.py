"""ODIM HDF5, in which OPERA and most European services publish their composites."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from virtualizarr.manifests import ManifestArray

from vstore.builder.sources.manifests import ParsedStore, view_at
from vstore.builder.sources.netcdf.hdf5 import open_hdf5
from vstore.builder.sources.radar import composite, grids, hdf5, images
from vstore.builder.sources.radar.composite import Frame, all_refused
from vstore.builder.sources.radar.hdf5 import RefusedFieldError, attributes, number, numbered
from vstore.builder.sources.view import View
from vstore.schema.records import unreadable
from vstore.schema.values import Attrs

_CARTESIAN_OBJECTS = ("COMP", "IMAGE", "CVOL")
_OTHER_OBJECTS = {
    "PVOL": "a polar volume",
    "SCAN": "a polar scan",
    "RAY": "a single ray",
    "AZIM": "an azimuthal object",
    "ELEV": "an elevational object",
    "XSEC": "a vertical cross section",
    "VP": "a vertical profile",
    "PIC": "a picture",
}
_REFLECTIVITIES = ("DBZH", "DBZV", "DBZ", "TH", "TV", "UDBZH", "UDBZV", "DBZHC", "DBZH_CLEAN")
_ZERO_WITHOUT_ECHO = ("RATE", "URATE", "ACRR", "VIL", "PROB", "POR", "POH", "POSH")
"""Rain, water and their probabilities. Any other quantity exists only where there is an echo."""
_MEANINGS: dict[str, Attrs] = {
    "ACRR": composite.RAIN_AMOUNT,
    **dict.fromkeys(("RATE", "URATE"), composite.RAIN_RATE),
    **dict.fromkeys(_REFLECTIVITIES, composite.REFLECTIVITY),
    **{name: {"units": "m s-1"} for name in ("VRAD", "VRADH", "WRAD", "WRADH", "UWND", "VWND")},
    **{name: {"units": "1"} for name in ("QIND", "RHOHV", "SQI", "PROB")},
    "ZDR": {"units": "dB"},
    "VIL": {"units": "kg m-2"},
}
_DEFAULT_CODING: Attrs = {"gain": 1, "offset": 0, "nodata": math.nan, "undetect": math.nan}
_DWD_NOWCASTS = re.compile(r"(RV|RS|WN)_")


@dataclass(frozen=True)
class _Layer:
    """A `dataN` or `qualityN` group, with the attributes that hold for it."""

    group: Any
    names: tuple[str, ...]
    """What it may be called, shortest first."""
    what: Attrs
    where: Attrs
    is_quality: bool = False


def _layers(file: Any) -> Iterator[_Layer]:
    """An attribute holds for all data below its group, unless they have their own."""
    # In version 1, an image is a product and its only data at once.
    for product in numbered(file, "dataset") or numbered(file, "image"):
        where = attributes(file, "where") | attributes(product, "where")
        shared = attributes(file, "what") | attributes(product, "what")
        kind = str(shared.get("product", ""))
        height = shared.get("prodpar", "")
        detailed = f"{kind}_{height:g}" if isinstance(height, float) else f"{kind}_{height}"
        names: tuple[str, ...] = ("", kind, detailed, product.name)
        if kind in _MEANINGS:
            shared.setdefault("quantity", kind)  # As DMI gives it.
        groups = [product] if "data" in product else numbered(product, "data")
        for index, group in enumerate(groups):
            what = shared | attributes(group, "what")
            quantity = what.get("quantity", "")
            own = (*(f"{quantity}_{name}" for name in names), f"{quantity}{group.name}")
            layer = _Layer(group, own if quantity else own[-1:], what, where)
            yield layer
            yield from _qualities(group, layer)
            if index == 0 and group is not product:
                yield from _qualities(product, layer)


def _qualities(parent: Any, rated: _Layer) -> Iterator[_Layer]:
    """Named by their algorithm, because the order differs between files. They inherit no coding."""
    for group in numbered(parent, "quality"):
        what = attributes(group, "what")
        task = str(attributes(group, "how").get("task", ""))
        without_institute = task.split(".", maxsplit=2)[-1]
        label = str(what.get("quantity") or without_institute or group.name.rpartition("/")[2])
        names = [f"{name.strip('_')}_{label}" for name in rated.names[:-1]]
        if "quantity" in what:
            names.insert(0, label)
        what["task"] = task or "quality"
        yield _Layer(group, (*names, group.name), what, rated.where, is_quality=True)


def _time(what: Attrs, prefix: str = "") -> datetime:
    text = f"{what.get(f'{prefix}date', '')} {what.get(f'{prefix}time', '')}"
    # Some producers leave the seconds out.
    if match := re.fullmatch(r"(\d{4})(\d\d)(\d\d) (\d\d)(\d\d)(\d\d)?", text):
        year, month, day, hour, minute, second = map(int, match.groups("0"))
        try:
            return datetime(year, month, day, hour, minute, second)
        except ValueError:
            pass
    raise unreadable(f"damaged: its {prefix}date and {prefix}time are {text.strip()!r}")


def _axis(edge: float, far_edge: float, scale: float, size: int) -> grids.Axis:
    """The corners decide. Some producers give the far one a cell short, and then the scale does."""
    span = far_edge - edge
    fits = abs(span - scale * size) <= 1.01 * scale
    return grids.Axis(edge, scale if fits else span / size, size).rounded()


def _grid(where: Attrs, shape: tuple[int, int]) -> grids.Grid | None:
    if not where.keys() & {"LL_lon", "LL_lat", "UR_lon", "UR_lat"}:
        return None
    projection = str(where.get("projdef", ""))
    west, south = grids.project(projection, number(where, "LL_lon"), number(where, "LL_lat"))
    east, north = grids.project(projection, number(where, "UR_lon"), number(where, "UR_lat"))
    if not (west < east and south < north):
        raise unreadable("damaged: its upper right corner is not above and right of the lower left")
    y = _axis(south, north, number({"yscale": 0} | where, "yscale"), shape[0])
    x = _axis(west, east, number({"xscale": 0} | where, "xscale"), shape[1])
    return grids.Grid(projection, grids.Axis(y.edge + y.size * y.spacing, -y.spacing, y.size), x)


def _image(layer: _Layer) -> Any:
    if "nbins" in layer.where or "elangle" in layer.where:
        raise RefusedFieldError("a polar scan")
    dataset = hdf5.image(layer.group, "data")
    sizes = zip(("ysize", "xsize"), dataset.shape, strict=True)
    if any(name in layer.where and number(layer.where, name) != size for name, size in sizes):
        raise RefusedFieldError(f"its shape {dataset.shape} is not that of the grid")
    return dataset


def _frame(file: Any, layer: _Layer) -> Frame:
    """A forecast has its start in `/what`, and is valid at the end of its dataset."""
    grid, nominal = _grid(layer.where, _image(layer).shape), _time(attributes(file, "what"))
    what = attributes(file[layer.group.name.split("/")[1]], "what")
    is_simulated = attributes(file, "how").get("simulated") == "True" and "enddate" in what
    if is_simulated or _DWD_NOWCASTS.match(str(what.get("prodname"))):
        return Frame(grid, valid=_time(what, "end"), run=nominal)
    return Frame(grid, valid=nominal)


def _meaning(layer: _Layer, frame: Frame) -> Attrs:
    what = layer.what
    quantity = str(what.get("quantity", ""))
    attrs = {"long_name": quantity or what.get("task", ""), **_MEANINGS.get(quantity, {})}
    attrs["hdf5_group"] = layer.group.name
    if quantity == "ACRR" and {"startdate", "enddate"} <= what.keys():
        assert isinstance(frame.valid, datetime)
        attrs |= composite.accumulation(_time(what, "start"), _time(what, "end"), frame.valid)
    return attrs | frame.links()


def _field(url: str, view: View, layer: _Layer, attrs: Attrs) -> ManifestArray:
    dataset = _image(layer)
    is_float = dataset.dtype.kind == "f"
    hdf5.require_spelled(layer.what, _DEFAULT_CODING)
    # Some producers write physical floats with no coding at all.
    needed = {"quantity"} if is_float else {"quantity", "gain", "offset", "nodata"}
    if not layer.is_quality and (lacking := needed - layer.what.keys()):
        raise RefusedFieldError(f"it lacks {' and '.join(sorted(lacking))}")
    what = _DEFAULT_CODING | layer.what
    gain, offset = number(what, "gain"), number(what, "offset")
    nodata = hdf5.code(number(what, "nodata"), dataset.dtype)
    undetect = hdf5.code(number(what, "undetect"), dataset.dtype)
    # NaN is the default, and is a code only if the file names it beside a number for `nodata`.
    if nodata is not None and "undetect" in layer.what and math.isnan(number(what, "undetect")):
        undetect = math.nan if is_float else None
    quantity, no_echo = str(what.get("quantity")), math.nan
    if quantity in _REFLECTIVITIES:
        no_echo = images.clear_sky(undetect, gain, offset)
    elif quantity in _ZERO_WITHOUT_ECHO:
        no_echo = 0.0
    calibration = images.Calibration(
        gain, offset, () if nodata is None else (nodata,), undetect, no_echo
    )
    return images.array_of(url, view, [dataset], calibration, attrs)


def _other_object(kind: str, registry: Any) -> ParsedStore:
    """It is not named by its quantities, so that a composite of the same one can be chosen."""
    if kind not in _OTHER_OBJECTS:
        raise unreadable(f"damaged: {kind!r} is no ODIM object")
    words = _OTHER_OBJECTS[kind]
    return all_refused({"_".join(words.split()[1:]): f"{words} (ODIM object {kind})"}, registry)


class OdimParser:
    """One field for each quantity and each quality layer. Row 0 is in the north."""

    def __call__(self, url: str, registry: Any) -> ParsedStore:
        view = view_at(url, registry)
        with open_hdf5(view) as file:
            what = attributes(file, "what")
            if (kind := str(what.get("object"))) not in _CARTESIAN_OBJECTS:
                return _other_object(kind, registry)
            if not (layers := list(_layers(file))):
                raise unreadable("damaged: it has no dataset1/data1")
            names = hdf5.unique_names([layer.names for layer in layers])
            fields: dict[str, ManifestArray] = {}
            frame, refused = None, {}
            for name, layer in zip(names, layers, strict=True):
                try:
                    own = _frame(file, layer)
                    field = _field(url, view, layer, _meaning(layer, own))
                    frame = frame or own
                    if own != frame or any(field.shape != f.shape for f in fields.values()):
                        raise RefusedFieldError("its grid or lead is not that of the first field")
                    fields[name] = field
                except RefusedFieldError as reason:
                    refused[name] = str(reason)
        if frame is None:
            return all_refused(refused, registry)
        attrs = {"source": f"ODIM {what.get('source', '')}".strip()}
        return frame.store(fields, attrs, registry, refused)
