"""What the headers of one GRIB field say: which quantity it is, and for which time and level."""

import re
from dataclasses import dataclass
from datetime import datetime, timedelta

from vstore.builder.sources.grib.grids import Grid, grid_of
from vstore.builder.sources.grib.names import Identity
from vstore.codecs.grib.framing import Frame, Read
from vstore.codecs.grib.library import Message, opened
from vstore.codecs.grib.soundness import require_sound
from vstore.schema.values import Attrs

_EPOCH, _SECOND = datetime(1970, 1, 1), timedelta(seconds=1)
_UNIT_SECONDS = {
    0: 60,
    1: 3600,
    2: 86400,
    10: 10800,
    11: 21600,
    12: 43200,
    13: 1,
    14: 900,
    15: 1800,
}
_SPECTRUM_KEYS = ("directionNumber", "frequencyNumber")
_VARIANT_KEYS = {
    "percentileValue": "percentile",
    "quantileValue": "quantile",
    "derivedForecast": "derived",
    "probabilityType": "probability",
    "lowerLimit": "lower",
    "upperLimit": "upper",
    "constituentType": "constituent",
    "aerosolType": "aerosol",
    "scaledValueOfFirstSize": "size",
    "scaledValueOfFirstWavelength": "wavelength",
    "scaledValueOfCentralWaveNumber": "wavenumber",
    "scaledValueOfLowerWavePeriodLimit": "period",
    "channel": "channel",
    "tileIndex": "tile",
    "spatialProcessing": "spatial",
    "clusterIdentifier": "cluster",
}
_SUMMARY_TYPES = ("em", "es", "ses", "taem", "taes", "hcmean", "fcmax", "fcmin", "fcstdev")
"""In edition 1, only ECMWF's type tells an ensemble's mean from its spread, and the like."""
_TEXT_KEYS = ("shortName", "name", "units", "cfName", "cfVarName", "gridType")
_INTEGER_KEYS = ("uvRelativeToGrid", "discipline", "parameterCategory", "parameterNumber")


@dataclass(frozen=True)
class Field:
    """Times are in seconds since 1970."""

    frame: Frame
    identity: Identity
    run: int
    valid: int
    window: int
    """The length of the period that it sums up, in seconds."""
    bottom: float | None
    """The other side of a layer."""
    place: dict[str, float]
    """By dimension: its member, its level, and its bin of a wave spectrum."""
    grid: Grid | None
    refusal: str

    @property
    def lead(self) -> int:
        return self.valid - self.run


def _word(text: str) -> str:
    return re.sub(r"\W", "_", text, flags=re.ASCII)


def _quantity(message: Message, frame: Frame, read: Read) -> str:
    if name := message.text("cfVarName") or message.text("shortName"):
        return _word(name)
    return "p" + "_".join(map(str, frame.parameter(read)))


def _level_type(message: Message, edition: int) -> str:
    if name := message.text("typeOfLevel"):
        return _word(name)
    keys = ["typeOfFirstFixedSurface", "typeOfSecondFixedSurface"]
    codes = map(message.integer, ["indicatorOfTypeOfLevel"] if edition == 1 else keys)
    return "_".join(["level", *(str(code) for code in codes if code not in (None, 255))])


def _step_type(message: Message) -> str:
    if name := message.text("stepType"):
        return _word(name)
    code = message.integer("typeOfStatisticalProcessing")
    return "instant" if code is None else f"statistic{code}"


def _stated(message: Message, key: str) -> float | None:
    """ecCodes makes up a number, and complains, for a limit whose scale is marked as missing."""
    scale = f"scaleFactorOf{key[0].upper()}{key[1:]}"
    return None if message.has(scale) and message.integer(scale) is None else message.number(key)


def _variant(message: Message) -> str:
    """What the product's template adds to its parameter."""
    values = {word: _stated(message, key) for key, word in _VARIANT_KEYS.items()}
    parts = [f"{word}{value:g}" for word, value in values.items() if value is not None]
    if not parts and (kind := message.text("dataType")) in _SUMMARY_TYPES:
        return kind
    return _word("_".join(parts).replace("-", "m").replace(".", "p"))


def _seconds(date: int | None, time: int | None) -> int:
    if date is None or time is None:
        raise ValueError("damaged: a GRIB message has no date")
    try:
        instant = datetime(date // 10000, date // 100 % 100, date % 100, time // 100, time % 100)
    except (ValueError, OverflowError):
        raise ValueError(f"a GRIB message has the impossible date {date} {time:04}") from None
    return (instant - _EPOCH) // _SECOND


def _times(message: Message) -> tuple[int, int, int]:
    """Run, valid time and window. ecCodes' dates know months, but drop seconds."""
    if (second := message.integer("second") or 0) > 60:
        raise ValueError(f"a GRIB message has the impossible second {second}")
    if second:
        message.set("second", 0)  # Or ecCodes complains on stderr.
    run = _seconds(message.integer("dataDate"), message.integer("dataTime")) + second
    if not message.has("endStep"):
        return run, run, 0
    start, end = message.integer("startStep") or 0, message.integer("endStep") or 0
    unit = _UNIT_SECONDS.get(message.integer("stepUnits") or 0, 0)
    valid = _seconds(message.integer("validityDate"), message.integer("validityTime"))
    exact = run + end * unit
    is_exact = abs(exact - second - valid) < 60
    return run, exact if is_exact else valid + second, (end - start) * unit


def _is_in_ensemble(message: Message) -> bool:
    """ECMWF gives the number 0 of 0 to its single forecasts, but also to a seasonal member."""
    is_member = message.text("dataType") in ("cf", "pf") or message.has("systemNumber")
    return is_member or bool(message.integer("totalNumber"))


def _place(message: Message, level_type: str) -> dict[str, float]:
    place: dict[str, float] = {}
    number = message.integer("number")
    if number is not None and (number or _is_in_ensemble(message)):
        place["number"] = number
    if (level := message.number("level")) is not None:
        place[level_type] = round(level, 9)
    return place | {key: n for key in _SPECTRUM_KEYS if (n := message.integer(key)) is not None}


def _refusal(message: Message, edition: int) -> str:
    if not message.has("7777"):
        return "ecCodes stops within its headers: they are damaged, or of a template that it lacks"
    packing = message.text("packingType")
    if packing.startswith(("spectral", "bifourier")):
        return "it holds spectral coefficients, not the cells of a grid"
    if not packing.startswith("grid_") or message.integer("matrixOfValues"):
        return f"ecCodes cannot unpack its packing ({packing or 'unknown'}) to one number a cell"
    if edition == 1 and message.integer("tableReference"):
        return "its bitmap is not in the file"
    if edition == 2 and message.integer("bitMapIndicator") not in (0, 255):
        return "its bitmap is not in the file"
    return ""


def _require_all_cells(message: Message) -> None:
    """Edition 1 states no count of values: ecCodes takes it from the length of the data."""
    cells = message.integer("numberOfPoints")
    if not message.integer("bitmapPresent") and message.size("values") != cells:
        raise ValueError(f"damaged: its values do not fit its grid of {cells or 0:,} cells")


def describe(frame: Frame, read: Read) -> Field:
    headers = frame.message(read, headers_only=True)
    with opened(headers) as message:
        field = _describe(message, frame, read)
    if not field.refusal:
        require_sound(headers, headers_only=True)
    return field


def _describe(message: Message, frame: Frame, read: Read) -> Field:
    level_type = _level_type(message, frame.edition)
    refusal = _refusal(message, frame.edition)
    if not refusal and frame.edition == 1:
        _require_all_cells(message)
    run, valid, window = _times(message)
    place = _place(message, level_type)
    is_layer = message.number("bottomLevel") != message.number("topLevel")
    grid = None if refusal else grid_of(message)
    identity = Identity(
        quantity=_quantity(message, frame, read),
        level_type=level_type,
        step_type=_step_type(message),
        variant=_word(message.text("packingType")) if refusal else _variant(message),
        parameter=str(message.integer("paramId") or 0),
        grid=grid.label if grid else "",
    )
    bottom = message.number("bottomLevel") if is_layer else None
    return Field(frame, identity, run, valid, window, bottom, place, grid, refusal)


def variable_attributes(message: Message) -> Attrs:
    keys = {key: message.text(key) or None for key in _TEXT_KEYS}
    keys |= {key: message.integer(key) for key in _INTEGER_KEYS}  # type: ignore[misc]
    units = "%" if message.has("probabilityType") else keys["units"]
    attrs = {"long_name": keys["name"], "standard_name": keys["cfName"], "units": units}
    attrs |= {f"GRIB_{key}": value for key, value in keys.items()}
    return {name: value for name, value in attrs.items() if value is not None}


def file_attributes(message: Message) -> Attrs:
    attrs = {
        "Conventions": "CF-1.7",
        "GRIB_edition": message.integer("edition"),
        "GRIB_centre": message.text("centre"),
        "institution": message.text("centreDescription"),
    }
    return {name: value for name, value in attrs.items() if value}
