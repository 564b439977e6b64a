"""What CF attributes mean: packing, missing values, units and the roles of variables."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from vstore.builder.sources.source import FileVariable
from vstore.schema import dates, time_units
from vstore.schema.catalog import Role
from vstore.schema.layout import Coding
from vstore.schema.periods import PERIOD_MARK
from vstore.schema.records import Placing, UnfitFileError
from vstore.schema.values import Attrs, join_path, lineage

CODING_ATTRIBUTES = ("_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned")
RANGE_ATTRIBUTES = ("valid_min", "valid_max", "valid_range", "actual_range")

START_NAMES = (
    *("forecast_reference_time", "reference_time", "reftime", "ref_time", "init_time", "init"),
    *("initial_time", "initialization_time", "forecast_initial_time", "analysis_time", "run"),
)
LEAD_NAMES = (
    *("forecast_period", "step", "lead", "lead_time", "leadtime", "prediction_timedelta"),
    *("forecast_hour", "forecast_time", "time_offset"),
)
MEMBER_NAMES = ("realization", "number", "member", "ensemble_member", "ensemble", "ens")
"""For each part of a forecast: its standard name, then the names that producers give it."""
START_ATTRIBUTES = ("forecast_reference_time", "SIMULATION_START_DATE")
"""The global attributes that can only be the start of a run. The second is WRF's."""
MEMBER_ATTRIBUTES = (
    *("variant_label", "member_id", "driving_model_ensemble_member", "realization_index"),
    *MEMBER_NAMES,
)
"""The global attributes by which CMIP, CORDEX and others tell the members of an ensemble apart."""

_NUMBERING = re.compile(r"_?\d(_hours)?$")
_LEVEL_NAMES = ("lev", "level", "plev", "height", "depth", "altitude", "pressure")
_LEVEL_STANDARD_NAMES = ("height", "depth", "altitude", "air_pressure", "model_level_number")
_DEFAULT_FILLS = {
    "i1": -127,
    "u1": 255,
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "i8": -9223372036854775806,
    "u8": 18446744073709551614,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
}
_UNIT_SYNONYMS = {
    "K": "kelvin kelvins degk deg_k degree_k degrees_k",
    "degC": "degc celsius deg_c degree_c degrees_c degree_celsius degrees_celsius °c",
    "m": "meter meters metre metres",
    "mm": "millimeter millimeters millimetre millimetres",
    "km": "kilometer kilometers kilometre kilometres",
    "kg": "kilogram kilograms",
    "s": "sec second seconds",
    "min": "minute minutes",
    "h": "hr hour hours",
    "d": "day days",
    "Pa": "pascal pascals",
    "hPa": "hectopascal hectopascals mbar millibar millibars",
    "W": "watt watts",
    "J": "joule joules",
    "%": "percent",
    "degree": "degrees deg",
    "degrees_north": "degree_north degree_n degrees_n degreen degreesn",
    "degrees_east": "degree_east degree_e degrees_e degreee degreese",
}
_UNIT_SYMBOLS = {word: symbol for symbol, words in _UNIT_SYNONYMS.items() for word in words.split()}
_PLAIN_NUMBERS = ("-", "~", "0-1", "0 - 1", "dimensionless", "unitless", "fraction", "none")
_UNIT_HABITS = {
    r"(?:\bdeg(?:rees?)?|°)[ _]?(?:C|celsius)\b": "degC",
    r"(?:\bdeg(?:rees?)?|°)[ _]?(?:K|kelvin)\b": "K",
    r"\bdeg(?:rees?)?[ _]?(?:N|north)\b": "degrees_north",
    r"\bdeg(?:rees?)?[ _]?(?:E|east)\b": "degrees_east",
    r"\bmb\b": "hPa",
    r"\bdbz\b": "dBZ",
    r"\bpsu\b": "psu",
}
_UNIT_TERM = re.compile(r"(/?)\s*([^\W\d]+|%|°\w)(?:\^|\*\*)?([+-]?\d+)?[\s.*]*")


def tidy_units(units: str) -> str:
    """Without the habits of producers that UDUNITS does not know, or takes for something else."""
    units = units.strip()
    if units[:1] + units[-1:] in ("[]", "()") and not re.search(r"[][()]", units[1:-1]):
        units = units[1:-1].strip()
    if units.lower() in _PLAIN_NUMBERS:
        return "1"
    for pattern, symbol in _UNIT_HABITS.items():
        units = re.sub(pattern, symbol, units, flags=re.IGNORECASE)
    return units


@lru_cache(maxsize=1024)
def unit_meaning(units: str) -> str:
    """One spelling for `kg m-2`, `kg/m^2` and `kg m**-2`. Other forms stand for themselves."""
    units = tidy_units(units)
    if _UNIT_TERM.sub("", units):
        return " ".join(units.split())
    powers: Counter[str] = Counter()
    for divided, word, power in _UNIT_TERM.findall(units):
        powers[_UNIT_SYMBOLS.get(word.lower(), word)] += int(power or 1) * (-1 if divided else 1)
    return " ".join(f"{symbol}{power}" for symbol, power in sorted(powers.items()) if power) or "1"


def has_time_units(variable: FileVariable) -> bool:
    return variable.is_number and time_units.is_relative(variable.text("units"))


def duration_unit(units: str) -> int | None:
    """The nanoseconds in a unit of time. Here "m" is a metre, and "S" a siemens."""
    word = units.lower() if len(units) > 2 else units
    return None if word == "m" else dates.UNIT_NAMES.get(word)


def _canonical_time_units(variable: FileVariable) -> tuple[str | None, str | None]:
    if not has_time_units(variable):
        return None, None
    try:
        calendar = dates.calendar_name(variable.attrs.get("calendar"))
        return time_units.units_for_xarray(variable.text("units"), calendar), calendar
    except ValueError:
        return None, None


def stored_dtype(variable: FileVariable) -> np.dtype[Any]:
    """The variable's dtype with `_Unsigned` applied: the same bytes, read as they are meant."""
    assert variable.dtype is not None
    kind = {("i", "true"): "u", ("u", "false"): "i"}.get(
        (variable.dtype.kind, variable.text("_Unsigned").lower())
    )
    return np.dtype(f"{variable.dtype.str[0]}{kind}{variable.itemsize}") if kind else variable.dtype


def _as_stored(number: float, variable: FileVariable) -> Any:
    """The stored value that an attribute's number names, or None if there is none."""
    dtype = stored_dtype(variable)
    if dtype.kind == "f":
        representable = math.isinf(number) or abs(number) <= float(np.finfo(dtype).max)
        return dtype.type(number).item() if representable else None
    if not math.isfinite(number) or number != int(number):
        return None
    for declared in (dtype, variable.dtype):
        limits = np.iinfo(np.dtype(declared).str)
        if limits.min <= int(number) <= limits.max:
            return np.array(int(number), declared).view(dtype).item()
    return None


def _numbers(value: Any) -> list[Any]:
    array = np.ravel(value)
    return list(array.tolist()) if array.dtype.kind in "iuf" else []


def unwritten_value(variable: FileVariable) -> Any:
    """What NetCDF reads, in the declared dtype, where nothing was written."""
    assert variable.dtype is not None
    for number in _numbers(variable.attrs.get("_FillValue")):
        with np.errstate(all="ignore"):
            return np.array(number).astype(variable.dtype)[()]
    return _DEFAULT_FILLS.get(variable.dtype.str[1:], 0)


def default_fill(variable: FileVariable) -> Any:
    """NetCDF's default fill as a stored value, for a variable that declares no `_FillValue`."""
    assert variable.dtype is not None
    default = _DEFAULT_FILLS.get(variable.dtype.str[1:])
    if default is None or "_FillValue" in variable.attrs or not variable.has_default_fill:
        return None
    return _as_stored(default, variable)


def _factor(variable: FileVariable, name: str) -> Any:
    if name not in variable.attrs:
        return None
    value = np.ravel(variable.attrs[name])
    if value.size != 1 or value.dtype.kind not in "iuf" or not np.isfinite(value[0]):
        found = f"{name} is {variable.attrs[name]!r}, not one finite number"
        raise UnfitFileError("Packing attributes are unusable", found, variable=variable.path)
    return value[0]


def declared_coding(variable: FileVariable) -> Coding:
    """The coding that the attributes state; whether the default fill occurs is not known here."""
    if not variable.is_number:
        return Coding()
    named = (n for key in CODING_ATTRIBUTES[:2] for n in _numbers(variable.attrs.get(key)))
    stored = dict.fromkeys(_as_stored(number, variable) for number in named)
    finite = [fill for fill in stored if fill is not None and math.isfinite(fill)]
    # Only `_FillValue`, the first, can be infinite in Zarr's attributes.
    fills = (*(str(fill) for fill in stored if fill is not None and math.isinf(fill)), *finite)
    scale, offset = _factor(variable, "scale_factor"), _factor(variable, "add_offset")
    units, calendar = _canonical_time_units(variable)
    if scale is None and offset is None:
        return Coding(fills, time_units=units, calendar=calendar)
    # xarray's choice: float32 only if the attributes are, and it can hold the stored integers.
    single = isinstance(scale, np.float32) and (offset is None or isinstance(offset, np.float32))
    wide = offset is not None and variable.itemsize == 4 and stored_dtype(variable).kind in "iu"
    return Coding(
        fills,
        None if scale is None else float(scale),
        None if offset is None else float(offset),
        "float32" if single and not wide else "float64",
        units,
        calendar,
    )


def descriptive_attributes(variable: FileVariable, coding: Coding) -> Attrs:
    """The attributes that a `Coding` does not stand for."""
    dropped = {*CODING_ATTRIBUTES, *coding.time_attributes(), "_ChunkSizes", PERIOD_MARK}
    attrs = {name: value for name, value in variable.attrs.items() if name not in dropped}
    if has_time_units(variable) and not coding.time_units:
        # xarray would refuse the whole dataset for these.
        attrs["units_in_file"] = attrs.pop("units")
    return attrs


def geographic_axis(variable: FileVariable) -> bool:
    return (
        unit_meaning(variable.text("units")) in ("degrees_north1", "degrees_east1")
        or variable.text("standard_name") in ("latitude", "longitude")
        or variable.name.lower()
        in ("lat", "lon", "latitude", "longitude", "latitudes", "longitudes")
    )


def is_one_of(names: tuple[str, ...], name: str, attrs: Attrs) -> bool:
    """Whether a variable has the first of `names` as its standard name, or is called by any.

    Converters number their coordinates: `time1`, `forecast_period_0`, `initial_time0_hours`.
    """
    return str(attrs.get("standard_name")) == names[0] or _NUMBERING.sub("", name.lower()) in names


def placing(variable: FileVariable, is_dimension: bool) -> Placing:
    """How a coordinate says where the data is, if it does."""
    standard_name, axis = variable.text("standard_name"), variable.text("axis")
    is_projected = standard_name.startswith(("projection_", "grid_l")) or axis in ("X", "Y")
    if is_projected or geographic_axis(variable):
        return "grid"
    is_vertical = (
        axis == "Z"
        or "positive" in variable.attrs
        or standard_name in _LEVEL_STANDARD_NAMES
        or variable.name.lower() in _LEVEL_NAMES
        or unit_meaning(variable.text("units")) in ("Pa1", "hPa1")
    )
    if is_dimension:
        is_member = is_one_of(MEMBER_NAMES, variable.name, variable.attrs)
        return "levels" if is_vertical or is_member else "grid"
    return "level" if is_vertical else ""


@lru_cache(maxsize=1024)
def coordinates_in(attrs: str) -> frozenset[str]:
    """The names in the `coordinates` of a record's attributes."""
    return frozenset(str(json.loads(attrs).get("coordinates", "")).split())


def find(variables: dict[str, FileVariable], group: str, names: Iterable[str]) -> list[str]:
    """The paths of names as CF resolves them: absolute, or in the nearest group that has them."""
    found = []
    for name in names:
        places = [""] if name.startswith("/") else lineage(group)
        paths = (join_path(place, name.strip("/:")) for place in places)
        found += [path for path in paths if path in variables][:1]
    return found


def named_by(variables: dict[str, FileVariable], variable: FileVariable, *keys: str) -> list[str]:
    words = (word for key in keys for word in variable.text(key).split())
    return find(variables, variable.group, words)


def with_companions(variables: dict[str, FileVariable], paths: Iterable[str]) -> set[str]:
    """These variables, and all that they need to be understood."""
    geographic = [v for v in variables.values() if v.dims and geographic_axis(v)]
    pending, found = list(paths), set()
    while pending:
        if (path := pending.pop()) in found:
            continue
        found.add(path)
        variable = variables[path]
        # The form is "a: hyam b: hybm", where only the words without a colon name variables.
        terms = re.sub(r"\S+?:", " ", variable.text("formula_terms")).split()
        pending += find(variables, variable.group, [*variable.dims, *terms])
        pending += named_by(
            variables, variable, "coordinates", "bounds", "climatology", "grid_mapping"
        )
        pending += [
            other.path
            for other in geographic
            if set(other.dims) <= set(variable.dims) and other.group in lineage(variable.group)
        ]
    return found


def roles(variables: dict[str, FileVariable], groups: dict[str, Attrs]) -> dict[str, Role]:
    coordinates, mappings = set(), set()
    for path, attrs in groups.items():
        coordinates.update(find(variables, path, str(attrs.get("coordinates", "")).split()))
    for path, variable in variables.items():
        coordinates.update(named_by(variables, variable, "coordinates", "bounds", "climatology"))
        if variable.name in variable.dims or geographic_axis(variable):
            coordinates.add(path)
        if "grid_mapping_name" in variable.attrs:
            mappings.add(path)
        # The long form is "crs: x y", where only the words with a colon name mappings.
        words = variable.text("grid_mapping").split()
        named = [word for word in words if word.endswith(":")] or words
        mappings.update(find(variables, variable.group, named))
    mappings = {path for path in mappings if len(variables[path].dims) < 2}
    return {
        path: "mapping" if path in mappings else "coordinate" if path in coordinates else "data"
        for path in variables
    }
