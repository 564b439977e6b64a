"""What the headers of one GRIB field say: which quantity it is, and for which time and level."""

import re
from collections.abc import Hashable
from dataclasses import dataclass, replace
from weakref import ref

from vstore.builder.sources.grib import mrms
from vstore.builder.sources.grib.grids import Grid, grid_of
from vstore.builder.sources.grib.names import Identity
from vstore.builder.sources.grib.repeats import Heading, heading_of
from vstore.builder.sources.grib.timing import STATIC, Timing, timing_of
from vstore.codecs.grib.framing import Frame, Read
from vstore.codecs.grib.library import Message, opened
from vstore.codecs.grib.soundness import require_sound
from vstore.schema.values import Attrs, signature

_REMEMBERED_PRODUCTS = 1 << 15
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
    "modeNumber": "mode",
    "randomFieldNumber": "random",
    "scaledValueOfFirstSize": "size",
    "scaledValueOfFirstWavelength": "wavelength",
    "scaledValueOfCentralWaveNumber": "wavenumber",
    "scaledValueOfLowerWavePeriodLimit": "period",
    "channel": "channel",
    "tileIndex": "tile",
    "spatialProcessing": "spatial",
    "clusterIdentifier": "cluster",
}
_PROCESSES = {
    3: "corrected",
    6: "error",
    7: "error",
    9: "climate",
    11: "corrected",
    17: "regression",
    18: "difference",
    20: "increment",
    21: "increment",
}
"""The generating processes whose result is something else than an analysis or forecast."""
_NCEP, _LOCAL_CODES = 7, range(192, 255)
_PERTURBED_DOWN = 2
_CODE_KEYS = {
    1: (
        *("centre", "subCentre", "localElementNumber"),
        *("indicatorOfTypeOfLevel", "timeRangeIndicator"),
    ),
    2: (
        *("centre", "subCentre", "tablesVersion", "localTablesVersion"),
        *("productDefinitionTemplateNumber", "typeOfStatisticalProcessing"),
        *("typeOfFirstFixedSurface", "typeOfSecondFixedSurface", "numberOfTimeRange"),
        *("sourceSinkChemicalPhysicalProcess", "scaledValueOfSecondSize"),
        *("scaledValueOfUpperWavePeriodLimit", "typeOfGeneratingProcess"),
        *("typeOfWavePeriodInterval", "scaledValueOfSecondWavelength", "numberOfGridInReference"),
        *("typeOfDistributionFunction", "satelliteNumber", "instrumentType"),
    ),
}
"""By edition, the other codes on which ecCodes' names depend.

Products with equal codes get one name in a store, even if they arrive in different builds.
"""
_SUMMARY_TYPES = (
    *("em", "es", "ses", "taem", "taes", "hcmean", "fcmax", "fcmin", "fcstdev"),
    *("ea", "ef", "4i", "efi", "sot"),
)
"""In edition 1, only ECMWF's type tells an ensemble's mean from its spread, and the like."""
_TEXT_KEYS = ("shortName", "name", "units", "cfName", "cfVarName", "gridType")
_INTEGER_KEYS = ("uvRelativeToGrid", "discipline", "parameterCategory", "parameterNumber")


@dataclass(frozen=True)
class Field:
    frame: Frame
    identity: Identity
    timing: Timing
    key: int
    """A signature of the codes from which ecCodes takes its names."""
    bottom: float | None
    """The other side of a layer."""
    place: dict[str, float]
    """By dimension: its member, its level, and its bin of a wave spectrum."""
    grid: Grid | None
    refusal: str
    product: mrms.Product | None
    attributes: list[Attrs]
    """Those of its variable and its file, once asked for. Repeats of a product share the list."""

    @property
    def is_static(self) -> bool:
        return self.timing.step_type == STATIC

    @property
    def lead(self) -> int:
        return self.timing.valid - self.timing.run

    @property
    def window(self) -> int:
        """The length of its period, in seconds."""
        start, end = self.timing.period or (0, 0)
        return end - start


def _word(text: str) -> str:
    return re.sub(r"\W", "_", text, flags=re.ASCII)


def _quantity(message: Message, parameter: tuple[int, ...]) -> str:
    if name := message.text("cfVarName") or message.text("shortName"):
        return _word(name)
    return "p" + "_".join(map(str, parameter))


def _level_type(message: Message, edition: int) -> str:
    if name := message.text("typeOfLevel"):
        return _word(name)
    keys = ["typeOfFirstFixedSurface", "typeOfSecondFixedSurface"]
    codes = map(message.integer, ["indicatorOfTypeOfLevel"] if edition == 1 else keys)
    return "_".join(["level", *(str(code) for code in codes if code not in (None, 255))])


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


def _process(message: Message) -> str:
    code = message.integer("typeOfGeneratingProcess") or 0
    if code in _LOCAL_CODES and message.integer("centre") == _NCEP:
        return f"process{code}"  # Such as the probability matched mean.
    return _PROCESSES.get(code, "")


def _is_in_ensemble(message: Message) -> bool:
    """ECMWF gives the number 0 of 0 to its single forecasts, but also to a seasonal member."""
    is_member = message.text("dataType") in ("cf", "pf") or message.has("systemNumber")
    return is_member or bool(message.integer("totalNumber"))


def _place(message: Message, level_type: str) -> dict[str, float]:
    place: dict[str, float] = {}
    number = message.integer("number")
    if number is not None and (number or _is_in_ensemble(message)):
        # Members that were perturbed up and down may share their numbers.
        is_down = message.integer("typeOfEnsembleForecast") == _PERTURBED_DOWN
        place["number"] = -number if is_down else number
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


_decoded: dict[Hashable, tuple[Field, Heading, ref[Grid] | None]] = {}
"""The first field of each product. It outlasts a file, since the next one repeats its products.

Grids are large, so these do not keep them alive.
"""


def _repeated(frame: Frame, heading: Heading) -> Field | None:
    """The field as ecCodes would describe it, if it has seen the product at another time."""
    if (known := _decoded.get(heading.key)) is None:
        return None
    field, first, weak_grid = known
    grid = weak_grid() if weak_grid else None
    if weak_grid and not grid:
        return None
    timing, shift = field.timing, heading.start - first.start
    is_from_lead = frame.edition == 2 and timing.period and timing.period[0] == first.start
    if shift != heading.run - first.run and timing.step_type != "instant" and not is_from_lead:
        return None  # Some sums have the header of an instant, and count from the run's start.
    period = timing.period and (timing.period[0] + shift, timing.period[1] + shift)
    run, valid = timing.run + heading.run - first.run, timing.valid + shift
    timing = Timing(run, valid, timing.step_type, timing.statistic, period, timing.refusal)
    if field.product and field.product.method and field.product.period(valid) != field.window:
        return None  # Such as the total since noon.
    return replace(field, frame=frame, timing=timing, grid=grid)


def describe(frame: Frame, read: Read) -> Field:
    """ecCodes decodes each product once. The counts of the packed values are always checked."""
    headers = frame.message(read, headers_only=True)
    heading = heading_of(frame, headers)
    if (field := _repeated(frame, heading)) is None:
        with opened(headers) as message:
            field = _describe(message, frame, read)
        if len(_decoded) >= _REMEMBERED_PRODUCTS:
            _decoded.clear()
        weak_grid = ref(field.grid) if field.grid else None
        _decoded[heading.key] = replace(field, grid=None), heading, weak_grid
    if not field.refusal:
        require_sound(headers, headers_only=True)
    return field


def attributes(field: Field, read: Read) -> list[Attrs]:
    """Those of the variable and of the file that begin with this field. Do not change them."""
    if not field.attributes:
        with opened(field.frame.message(read, headers_only=True)) as message:
            field.attributes[:] = _variable_attributes(message, field), _file_attributes(message)
    return field.attributes


def _describe(message: Message, frame: Frame, read: Read) -> Field:
    level_type = _level_type(message, frame.edition)
    refusal = _refusal(message, frame.edition)
    if not refusal and frame.edition == 1:
        _require_all_cells(message)
    timing, parameter = timing_of(message, frame.edition), frame.parameter(read)
    product = mrms.product_of(message.integer("centre"), parameter)
    if product and product.method:
        period = timing.valid - product.period(timing.valid), timing.valid
        timing = replace(timing, statistic=product.method, period=period)
    place = _place(message, level_type)
    is_layer = message.number("bottomLevel") != message.number("topLevel")
    grid = None if refusal else grid_of(message)
    identity = Identity(
        quantity=_quantity(message, parameter),
        level_type=level_type,
        step_type=_word(timing.step_type),
        variant=_word(message.text("packingType")) if refusal else _variant(message),
        process=_process(message),
        parameter=str(message.integer("paramId") or 0),
        grid=grid.label if grid else "",
    )
    bottom = message.number("bottomLevel") if is_layer else None
    codes = [message.integer(key) for key in _CODE_KEYS[frame.edition]]
    # Some names depend on the level or the period, as 2t and mx2t6 do.
    start, end = timing.period or (0, 0)
    details = place.get(level_type), bottom, end - start, timing.step_type == STATIC
    key = signature(parameter, codes, identity.variant, details)
    refusal = refusal or timing.refusal
    return Field(frame, identity, timing, key, bottom, place, grid, refusal, product, [])


def _variable_attributes(message: Message, field: Field) -> Attrs:
    keys = {key: message.text(key) or None for key in _TEXT_KEYS}
    keys |= {key: message.integer(key) for key in _INTEGER_KEYS}  # type: ignore[misc]
    name, units = keys["name"], keys["units"]
    if name is None and field.frame.edition == 2:
        name, units = _from_code_table(message, field.timing.statistic)
    units = "%" if message.has("probabilityType") else units
    attrs = {"long_name": name, "standard_name": keys["cfName"], "units": units}
    attrs |= {f"GRIB_{key}": value for key, value in keys.items()}
    attrs = {name: value for name, value in attrs.items() if value is not None}
    return attrs | (field.product.attributes() if field.product else {})


def _from_code_table(message: Message, statistic: str) -> tuple[str | None, str | None]:
    """WMO's name and units of a parameter. For a code that it lacks, ecCodes gives the number."""
    name, units = message.text("parameterName"), message.text("parameterUnits")
    if not name or name.isdecimal() or name.startswith(("Reserved", "Missing")):
        return None, None
    if statistic == "sum":
        # The table has the units of the rate or flux that was accumulated.
        units = f"J{units[1:]}" if units.startswith("W ") else units.removesuffix(" s-1")
    return name, None if not units or units.isdecimal() else units


def _file_attributes(message: Message) -> Attrs:
    attrs = {
        "Conventions": "CF-1.7",
        "GRIB_edition": message.integer("edition"),
        "GRIB_centre": message.text("centre"),
        "institution": message.text("centreDescription"),
    }
    return {name: value for name, value in attrs.items() if value}
