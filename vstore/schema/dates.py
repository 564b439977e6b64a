"""Instants and durations as whole nanoseconds since 1970, in any CF calendar.

Scalars are Python integers, so no date overflows.
"""

import datetime as dt
import re
from contextlib import suppress
from fractions import Fraction
from typing import Any

import cftime
import msgspec
import numpy as np

from vstore.errors import UsageError

SECOND = 10**9
DAY = 86_400 * SECOND
UNITS = {
    "days": DAY,
    "hours": 3600 * SECOND,
    "minutes": 60 * SECOND,
    "seconds": SECOND,
    "milliseconds": 10**6,
    "microseconds": 1000,
    "nanoseconds": 1,
}
_SPELLINGS = {
    "days": "d day",
    "hours": "h hr hrs hour",
    "minutes": "m min mins minute",
    "seconds": "s sec secs second",
    "milliseconds": "ms msec msecs millisec millisecs millisecond",
    "microseconds": "us usec microsec microsecs microsecond",
    "nanoseconds": "ns nanosecond",
}
UNIT_NAMES = {
    word: UNITS[name] for name, words in _SPELLINGS.items() for word in (name, *words.split())
}
GREGORIAN = ("standard", "proleptic_gregorian")
_CALENDAR_ALIASES = {"gregorian": "standard", "365_day": "noleap", "366_day": "all_leap"}
_CALENDARS = (*GREGORIAN, "noleap", "all_leap", "360_day", "julian")

_YEAR_FIRST = (
    r"(?P<year>[+-]?\d{1,6})-(?P<month>\d\d?)(?:-(?P<day>\d\d?))?",
    r"(?P<year>\d{4})(?P<mark>[/. ])(?P<month>\d\d?)(?P=mark)(?P<day>\d\d?)",
    r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)",
)
_TIME_OF_DAY = (
    r"(?P<hour>\d\d?)(?::(?P<minute>\d\d?)(?::(?P<second>\d\d?(?:[.,]\d*)?))?)?",
    r"(?P<hour>\d\d)-?(?P<minute>\d\d)(?:-?(?P<second>\d\d(?:[.,]\d*)?))?",
)
_UTC = r"\s*\(?(?:Z|UTC?|GMT)\)?"
_OFFSET = r"(?P<zone>\d\d?)(?::?(?P<zone_minute>\d\d)(?::00)?)?"
# "UTC+1" is east of Greenwich to people, and west of it to xarray: only a zero may follow.
_ZONE = rf"(?:{_UTC}(?:\s*[+-]0[0:]*)?|\s*(?P<sign>[+-]|(?<=\s)){_OFFSET}(?:{_UTC})?)?"
_DATE_FORMS = [
    re.compile(form, re.IGNORECASE)
    for form in (
        r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)"
        r"(?P<hour>\d\d)(?:(?P<minute>\d\d)(?P<second>\d\d(?:\.\d+)?)?)?Z?",
        *(
            rf"{day}(?:[T_:+-]|,?\s+){clock}{_ZONE}"
            for day in _YEAR_FIRST
            for clock in _TIME_OF_DAY
            if day is not _YEAR_FIRST[0]
        ),
        # A year and month take a time of day only after a space, or the day would pass for it.
        *(
            rf"{_YEAR_FIRST[0]}(?(day)(?:[T_:+-]|,?\s+)|\s+){clock}{_ZONE}"
            for clock in _TIME_OF_DAY
        ),
        *(rf"{day}(?:{_UTC}|\s+(?P<sign>[+-]){_OFFSET})?" for day in _YEAR_FIRST),
        r"(?P<year>\d{4})",
    )
]
_CLOCK = re.compile(r"(\d+):([0-5]\d)(?::([0-5]\d))?")
_AMOUNT = re.compile(r"(\d+(?:\.\d+)?)\s*([a-zA-Z]+)\s*")

type Instant = str | int | dt.date | np.datetime64 | cftime.datetime
type Duration = str | dt.timedelta | np.timedelta64


def calendar_name(name: object) -> str:
    """The one name of a calendar that has several."""
    lowered = str(name or "standard").strip().lower()
    lowered = _CALENDAR_ALIASES.get(lowered, lowered)
    if lowered not in _CALENDARS:
        raise ValueError(f"the calendar {name!r} is not a CF calendar")
    return lowered


def _epoch(calendar: str) -> Any:
    return cftime.datetime(1970, 1, 1, calendar=calendar)


def from_parts(calendar: str, *parts: int) -> int:
    """The instant of year, month, day and optionally hour, minute, second, microsecond."""
    date = cftime.datetime(*parts, calendar=calendar)
    epoch = cftime.datetime(1970, 1, 1, calendar=calendar, has_year_zero=date.has_year_zero)
    return int((date - epoch) // dt.timedelta(microseconds=1)) * 1000


def to_cftime(instant: int, calendar: str) -> Any:
    return _epoch(calendar) + dt.timedelta(microseconds=instant // 1000)


def parse_date(text: str, calendar: str) -> int:
    """A date as ISO 8601, UDUNITS or xarray spell it. Raises ValueError if it has two readings."""
    text = text.strip()
    match = next(filter(None, (form.fullmatch(text) for form in _DATE_FORMS)), None)
    if match is None:
        return _parse_free_form(text, calendar)
    found = {name: value for name, value in match.groupdict().items() if value}
    day = (int(found.get(name, 1)) for name in ("year", "month", "day"))
    hour, minute, zone, zone_minute = (
        int(found.get(name, 0)) for name in ("hour", "minute", "zone", "zone_minute")
    )
    second = Fraction(found.get("second", "0").replace(",", "."))
    if zone > 23 or zone_minute > 59 or second >= 61:
        raise ValueError(f"{text!r} is not a date")
    ahead_of_utc = (zone * 60 + zone_minute) * 60 * SECOND
    if found.get("sign") == "-":
        ahead_of_utc = -ahead_of_utc
    return from_parts(calendar, *day, hour, minute) + round(second * SECOND) - ahead_of_utc


def _parse_free_form(text: str, calendar: str) -> int:
    """Dates with the month's name or with the year last, as xarray reads them through dateutil."""
    from dateutil import parser

    def zone(name: str | None, offset: int | None) -> int:
        if (name or "UTC") not in ("UTC", "GMT", "Z", "UT") or re.search(r"(UTC|GMT)[+-]", text):
            raise ValueError("its time zone is no plain offset")
        return offset or 0

    numeric = not re.search("[a-z]", text, re.IGNORECASE)
    if not re.search(r"(?<!\d)\d{4}(?!\d)", text) or (numeric and re.match(r"\d{4}", text)):
        raise ValueError(f"{text!r} is not a date")
    orders = [False] if re.match(r"\d{4}", text) else [False, True]
    try:
        # What the text leaves out comes from the default: a year must not.
        readings = {
            parser.parse(text, default=dt.datetime(year, 1, 1), dayfirst=dayfirst, tzinfos=zone)
            for dayfirst in orders
            for year in (2000, 2004)
        }
    except (ValueError, OverflowError):
        raise ValueError(f"{text!r} is not a date") from None
    if len(readings) > 1:
        raise ValueError(f"the order of year, month and day is ambiguous in {text!r}")
    date = readings.pop()
    instant = from_parts(calendar, *date.timetuple()[:6], date.microsecond)
    return instant - parse_duration(date.utcoffset() or dt.timedelta())


def parse_instant(value: Instant, calendar: str) -> int:
    """A user's time. Its year, month and day are read in the store's calendar."""
    if isinstance(value, dt.date | cftime.datetime):
        text = value.isoformat()
    elif isinstance(value, np.ndarray) and value.ndim == 0:
        return parse_instant(value[()], calendar)
    else:
        text = str(value)
    try:
        if isinstance(value, int | np.integer) and len(text) < 8:
            raise ValueError("a plain number is no time")
        return parse_date(text, calendar)
    except (ValueError, OverflowError) as error:
        raise UsageError(
            f"Cannot read {value!r} as a time in the {calendar} calendar: {error}. Give an ISO "
            "string such as '2010-01-01T12:00', YYYYMMDDHHMM, a datetime or a cftime date."
        ) from None


def parse_duration(value: Duration) -> int:
    if isinstance(value, dt.timedelta):
        return value // dt.timedelta(microseconds=1) * 1000 + getattr(value, "nanoseconds", 0)
    if isinstance(value, np.timedelta64):
        unit, count = np.datetime_data(value.dtype)
        if unit not in ("Y", "M", "generic") and not np.isnat(value):
            size = int(np.timedelta64(count, unit) / np.timedelta64(1, "ns"))  # type: ignore[call-overload]
            return int(value.astype(np.int64)) * size
    elif isinstance(value, str):
        text = value.strip()
        with suppress(msgspec.ValidationError):
            # ISO 8601. Unlike pandas, msgspec does not take the months of "P1M" for minutes.
            return parse_duration(msgspec.convert(text, dt.timedelta))
        if clock := _CLOCK.fullmatch(text):
            hours, minutes, seconds = (int(part or 0) for part in clock.groups())
            return (hours * 3600 + minutes * 60 + seconds) * SECOND
        amounts = _AMOUNT.findall(text)
        # pandas spells months "M" and "MS", which must not pass for minutes and milliseconds.
        known = all(unit.lower() in UNIT_NAMES and unit not in ("M", "MS") for _, unit in amounts)
        if amounts and known and not _AMOUNT.sub("", text):
            return round(sum(Fraction(n) * UNIT_NAMES[unit.lower()] for n, unit in amounts))
    raise UsageError(
        f"Cannot read {value!r} as a duration. Give '12h', '5min', 'PT6H' or a timedelta; "
        "for months, give a number of steps."
    )


def format_instant(instant: int, calendar: str) -> str:
    text: str = to_cftime(instant, calendar).isoformat()
    return text.removesuffix(":00")


def format_duration(duration: int) -> str:
    names = ("d", "h", "min", "s", "ms", "us", "ns")
    name = next(name for name in names if duration % UNIT_NAMES[name] == 0)
    return f"{duration // UNIT_NAMES[name]}{name}"
