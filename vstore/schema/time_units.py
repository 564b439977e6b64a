"""Numbers as instants: CF's "hours since ...", and dates that a number's digits spell."""

import re
import warnings
from functools import lru_cache

import numpy as np

from vstore.schema import dates
from vstore.schema.timeaxis import fits_datetime64
from vstore.schema.values import Array

MICROSECOND = 1000

_SINCE = r"\s(?:since|(?:after|from|ref)(?=\s+[+-]?\d+-\d))\s|@(?=\s*[+-]?\d+-\d)|\ssince(?=\d)"
_RELATIVE = re.compile(rf"\s*(?:(\d+)\s+)?(\w+)\s*(?:{_SINCE})\s*(\S.*?)\s*", re.IGNORECASE)
_ABSOLUTE = re.compile(r"\s*\w+ as (%Y(?:%m(?:%d(?:%H(?:%M%S|%M)?)?)?)?)(?:\.%f)?\s*")
_LONG_UNITS = {"week": 7, "weeks": 7}
_DAYS_IN_CALENDAR = {
    "360_day": {"month": 30, "months": 30},
    "noleap": {"common_year": 365, "common_years": 365},
}
_ROUND_SECONDS = (86_400, 10_800, 3600, 1800, 900, 600, 300, 60, 30, 10, 1)


@lru_cache(maxsize=1024)
def is_relative(units: str) -> bool:
    """Whether the units count from a date, readable or not."""
    return bool(re.search(_SINCE, units, re.IGNORECASE))


def is_absolute(units: str) -> bool:
    """Whether the units are like ICON's and CDO's "day as %Y%m%d.%f"."""
    return bool(_ABSOLUTE.fullmatch(units))


def require_time_units(units: str) -> None:
    if not is_absolute(units):
        _split(units)


def _split(units: str) -> tuple[int, str, str]:
    match = _RELATIVE.fullmatch(units)
    if not match:
        raise ValueError(f"{units!r} is not of the form 'hours since 2000-01-01 00:00'")
    return int(match[1] or 1), match[2].lower(), match[3]


@lru_cache(maxsize=1024)
def parse_units(units: str, calendar: str) -> tuple[int, int]:
    """The unit and the epoch, in nanoseconds."""
    count, unit, epoch = _split(units)
    days = _LONG_UNITS | _DAYS_IN_CALENDAR.get(calendar, {})
    if unit not in days and unit not in dates.UNIT_NAMES:
        raise ValueError(f"{unit} have no fixed length in {units!r}")
    size = days[unit] * dates.DAY if unit in days else dates.UNIT_NAMES[unit]
    # Model years start on the first of January; any other short date may have its year last.
    if re.match(r"\d\d?-(?!0?1-0?1(?!\d))\d\d?-\d\d(?!\d)", epoch):
        raise ValueError(f"the order of year, month and day is ambiguous in {units!r}")
    return count * size, dates.parse_date(epoch, calendar)


@lru_cache(maxsize=1024)
def units_for_xarray(units: str, calendar: str) -> str:
    """The same units in the one spelling that every reader takes alike."""
    size, epoch = parse_units(units, calendar)
    names = {length: name for name, length in dates.UNITS.items()}
    for name, days in _DAYS_IN_CALENDAR.get(calendar, {}).items():
        names[days * dates.DAY] = name
    if size not in names:
        raise ValueError(f"xarray does not read the unit of {units!r}")
    return f"{names[size]} since {dates.to_cftime(epoch, calendar).isoformat(' ')}"


def decode_spelled(numbers: Array, pattern: str, calendar: str) -> Array:
    """Microseconds of numbers like 20100101.25. The fraction is a share of the last field."""
    if numbers.dtype.kind == "f" and (np.spacing(np.abs(numbers)) > 1e-4).any():
        raise ValueError(f"{numbers.dtype.name} has too few digits for dates of the form {pattern}")
    fields = pattern.count("%")
    ticks = []
    for number in numbers.ravel().tolist():
        year, parts = int(abs(number)), list[int]()
        for _ in range(fields - 1):
            year, part = divmod(year, 100)
            parts.insert(0, part)
        if year > 9999:
            raise ValueError(f"{number} is no date of the form {pattern}")
        parts.insert(0, -year if number < 0 else year)
        try:
            start = dates.from_parts(calendar, *parts, *[1] * (3 - fields))
        except ValueError:
            raise ValueError(f"{number} is no date of the form {pattern}") from None
        seconds = round(abs(number) % 1 * _last_field_seconds(parts, start, calendar))
        ticks.append(start // MICROSECOND + seconds * 10**6)
    return np.array(ticks, "i8").reshape(numbers.shape)


def _last_field_seconds(parts: list[int], start: int, calendar: str) -> int:
    if len(parts) > 2:
        return (86_400, 3600, 60, 1)[len(parts) - 3]
    if len(parts) == 2:
        return int(dates.to_cftime(start, calendar).daysinmonth) * 86_400
    return (dates.from_parts(calendar, parts[0] + 1, 1, 1) - start) // dates.SECOND


def decode_numbers(numbers: Array, units: str, calendar: str) -> tuple[Array, int]:
    """Ticks and their length: microseconds, or nanoseconds where the values need them."""
    if absolute := _ABSOLUTE.fullmatch(units):
        return decode_spelled(numbers, absolute[1], calendar), MICROSECOND
    size, epoch = parse_units(units, calendar)
    values = numbers.astype("f8")
    if not (np.abs(values * size + float(epoch)) < 8e21).all():
        raise ValueError(f"its values lie over 250,000 years from 1970 in {units!r}")
    if numbers.dtype.kind in "iu" and size >= MICROSECOND and not epoch % MICROSECOND:
        return numbers.astype("i8") * (size // MICROSECOND) + epoch // MICROSECOND, MICROSECOND
    is_single = numbers.dtype.kind == "f" and numbers.itemsize == 4 and not epoch % MICROSECOND
    if is_single and (meant := _seconds_meant(numbers, size)) is not None:
        return meant * 10**6 + epoch // MICROSECOND, MICROSECOND
    # 1/24 of a day has no exact float: a whole second within the float's own error is meant.
    seconds = np.rint(values * (size / dates.SECOND))
    error = np.abs(values * (size / dates.SECOND) - seconds)
    whole = (error <= 2 * np.spacing(np.abs(seconds))) & (numbers.dtype.kind == "f")
    ticks = np.where(whole, seconds, 0).astype("i8") * 10**6
    integral = np.floor(values[~whole])
    if size >= MICROSECOND:
        fraction = np.rint((values[~whole] - integral) * (size // MICROSECOND)).astype("i8")
        ticks[~whole] = integral.astype("i8") * (size // MICROSECOND) + fraction
    else:
        ticks[~whole] = (numbers[~whole].astype("i8") + 500) // MICROSECOND
    ticks += epoch // MICROSECOND
    if whole.all() or not fits_datetime64(ticks, MICROSECOND, calendar):
        return ticks, MICROSECOND
    fine = ticks * MICROSECOND
    fine[~whole] = _nanoseconds(numbers[~whole], size, epoch, calendar, fine[~whole])
    return (fine, 1) if (fine % MICROSECOND).any() else (fine // MICROSECOND, MICROSECOND)


def _seconds_meant(numbers: Array, size: int) -> Array | None:
    """float32 cannot hold 01:00 in days: the roundest times that give these floats are meant."""
    seconds = numbers.astype("f8") * (size / dates.SECOND)
    precision = np.spacing(np.abs(numbers)).astype("f8") * (size / dates.SECOND)
    distinct = len(np.unique(numbers))
    for unit in _ROUND_SECONDS:
        meant = np.rint(seconds / unit) * unit
        # A series may have been summed in float32; a wide margin must not fit it by chance.
        is_safe = distinct > 2 and unit >= 64 * precision.max()
        margin = 2.0 if is_safe else 0.501
        fits = (np.abs(meant - seconds) <= margin * precision).all()
        if fits and len(np.unique(meant)) == distinct:
            return np.asarray(meant, "i8")
    return None


def _nanoseconds(numbers: Array, size: int, epoch: int, calendar: str, coarse: Array) -> Array:
    """Fractions of a second as xarray reads them, so that both agree to the last digit."""
    import xarray as xr

    unit = next((name for name, length in dates.UNITS.items() if length == size), None)
    if unit is None:
        return coarse
    units = f"{unit} since {dates.to_cftime(epoch, calendar).isoformat(' ')}"
    native = numbers.astype(numbers.dtype.newbyteorder("="))
    variable = xr.Variable("time", native, {"units": units, "calendar": calendar})
    with warnings.catch_warnings(action="ignore"):
        decoded = xr.coders.CFDatetimeCoder().decode(variable).to_numpy()
    return decoded.astype("M8[ns]").view("i8") if decoded.dtype.kind == "M" else coarse
