"""When a GRIB field is valid, and which period it covers. Times are in seconds since 1970."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from vstore.codecs.grib.library import Message

STATISTICS = {"accum": "sum", "avg": "mean", "rms": "root_mean_square", "sd": "standard_deviation"}
"""For ecCodes' step types, the statistic of a period where it has another name."""
STATIC = "static"

_EPOCH, _SECOND = datetime(1970, 1, 1), timedelta(seconds=1)
_HOUR, _DAY = 3600, 86400
_UNIT_SECONDS = {
    0: 60,
    1: _HOUR,
    2: _DAY,
    10: 10800,
    11: 21600,
    12: 43200,
    13: 1,
    14: 900,
    15: 1800,
}
_MONTH, _YEAR = 3, 4
_UNIT_MONTHS = {_MONTH: 1, _YEAR: 12}
_NO_DATE = 255
_NEGATIVE = 1 << 31

# Edition 1's time range indicators.
_BETWEEN, _NUDGED = 2, 13
_OF_SEVERAL_RUNS = {113: "mean", 123: "mean", 124: "sum", 128: "mean", 130: "mean"}
_RUNS_A_DAY_APART = (128, 130)
_ERA5 = "ea"


@dataclass(frozen=True)
class Timing:
    run: int
    valid: int
    step_type: str
    """As ecCodes names it, or `STATIC` for a field without a date."""
    statistic: str = ""
    period: tuple[int, int] | None = None
    refusal: str = ""


def _seconds(*parts: int | None) -> int:
    """From year, month, day and the time of day."""
    known = [part for part in parts if part is not None]
    if len(known) < len(parts):
        raise ValueError("damaged: a GRIB message has no date")
    try:
        return (datetime(*known) - _EPOCH) // _SECOND  # type: ignore[arg-type]
    except (ValueError, OverflowError):
        raise ValueError(f"a GRIB message has the impossible date {known}") from None


def _instant(message: Message, prefix: str) -> int:
    date, time = message.integer(f"{prefix}Date"), message.integer(f"{prefix}Time")
    if date is None or time is None:
        raise ValueError("damaged: a GRIB message has no date")
    return _seconds(date // 10000, date // 100 % 100, date % 100, time // 100, time % 100)


def _later(instant: int, count: int, unit: int | None) -> int:
    """`unit` is a code of GRIB's, among which are months and years."""
    if unit not in _UNIT_MONTHS:
        return instant + count * _UNIT_SECONDS.get(_NO_DATE if unit is None else unit, 0)
    date = _EPOCH + instant * _SECOND
    year, month = divmod(date.year * 12 + date.month - 1 + count * _UNIT_MONTHS[unit], 12)
    return _seconds(year, month + 1, 1, date.hour, date.minute) + (date.day - 1) * _DAY


def _stated_end(message: Message) -> int | None:
    parts = ("year", "month", "day", "hour", "minute", "second")
    try:
        return _seconds(*(message.integer(f"{part}OfEndOfOverallTimeInterval") for part in parts))
    except ValueError:
        return None


def timing_of(message: Message, edition: int) -> Timing:
    """May change the message's seconds. ecCodes' dates drop them."""
    if all(message.integer(key) in (None, 0, _NO_DATE) for key in ("month", "day")):
        return Timing(0, 0, STATIC)
    if (second := message.integer("second") or 0) > 60:
        raise ValueError(f"a GRIB message has the impossible second {second}")
    if second:
        message.set("second", 0)  # Or ecCodes complains on stderr.
    run = _instant(message, "data") + second
    indicator = message.integer("timeRangeIndicator") if edition == 1 else None
    if indicator == _NUDGED:
        return Timing(run, run, "instant")
    step_type = message.text("stepType")
    if edition == 1 and step_type.isdecimal():
        refusal = f"ecCodes cannot tell the time of its time range indicator {indicator}"
        return Timing(run, run, f"statistic{indicator}", refusal=refusal)
    if not step_type:
        code = message.integer("typeOfStatisticalProcessing")
        step_type = "instant" if code is None else f"statistic{code}"
    if not message.has("endStep"):
        return Timing(run, run, step_type)
    statistic = STATISTICS.get(step_type, "mean" if step_type.startswith("avg") else step_type)
    if edition == 2 and (period := _backwards(message, run)):
        return Timing(run, period[1], step_type, statistic, period)
    start, end = message.integer("startStep") or 0, message.integer("endStep") or 0
    unit = _UNIT_SECONDS.get(message.integer("stepUnits") or 0, 0)
    valid = _instant(message, "validity") + second
    if abs(run + end * unit - valid) < 60:
        valid = run + end * unit
    if step_type == "instant":
        if edition == 1 and _is_unmarked_total(message):
            return Timing(run, valid, "accum", "sum", (run, valid))
        return Timing(run, valid, step_type)
    if indicator in _OF_SEVERAL_RUNS:
        statistic, period = _OF_SEVERAL_RUNS[indicator], _of_runs(message, run, indicator)
        return Timing(run, valid, step_type, statistic, period)
    if indicator == _BETWEEN and message.text("name").lower().startswith("minimum"):
        statistic = "min"  # The indicator names no statistic, and ecCodes calls them all "max".
    period = _in_months(message, run, edition) or (valid - (end - start) * unit, valid)
    if (message.integer("numberOfTimeRange") or 0) > 1:
        # Centres disagree on what the lengths of nested ranges count.
        period = run + start * unit, _stated_end(message) or run + start * unit
    elif period[0] == period[1] and statistic == "mean":
        period = valid, max(valid, _stated_end(message) or valid)
    # A period of no length means something only at the start of a run.
    is_known = period[0] < period[1] or period == (run, run)
    return Timing(run, valid, step_type, statistic, period if is_known else None)


def _is_unmarked_total(message: Message) -> bool:
    """In edition 1, ECMWF gives its sums since the start of the run the header of an instant.

    ecCodes lists them for conversions to edition 2. ERA5's sums start at the step before.
    """
    is_sum = message.text("stepTypeForConversion") == "accum"
    return is_sum and message.text("marsClass") not in ("", _ERA5)


def _backwards(message: Message, run: int) -> tuple[int, int] | None:
    """Canada's analyses of rain count back from their end, which ecCodes takes for 2^32 hours."""
    if not message.has("lengthOfTimeRange"):
        return None
    length = message.integer("lengthOfTimeRange")
    if length is not None and 0 <= length < _NEGATIVE:
        return None
    unit = message.integer("indicatorOfUnitOfTimeRange")
    start = _later(run, message.integer("forecastTime") or 0, unit)
    if length is None or length == 2 * _NEGATIVE - 1:
        if (end := _stated_end(message)) is None:
            raise ValueError("damaged: a GRIB message has a period without a length or an end")
    else:
        unit = message.integer("indicatorOfUnitForTimeRange")
        end = _later(start, length if length < 0 else length - 2 * _NEGATIVE, unit)
    return end - abs(end - start), end


def _in_months(message: Message, run: int, edition: int) -> tuple[int, int] | None:
    """For a period in months or years, which ecCodes' steps take for 30 or 365 days."""
    unit = message.integer("indicatorOfUnitOfTimeRange")
    if edition == 1:
        first, last = (message.integer(key) or 0 for key in ("P1", "P2"))
        is_monthly = unit in _UNIT_MONTHS
        return (_later(run, first, unit), _later(run, last, unit)) if is_monthly else None
    length_unit = message.integer("indicatorOfUnitForTimeRange")
    if unit not in _UNIT_MONTHS and length_unit not in _UNIT_MONTHS:
        return None
    start = _later(run, message.integer("forecastTime") or 0, unit)
    return start, _later(start, message.integer("lengthOfTimeRange") or 0, length_unit)


def _of_runs(message: Message, run: int, indicator: int) -> tuple[int, int] | None:
    """A mean or sum over successive runs, as monthly means are. ecCodes gives them no length."""
    unit, count = (message.integer(k) for k in ("unitOfTimeRange", "numberIncludedInAverage"))
    first, second = (message.integer(key) or 0 for key in ("P1", "P2"))
    start = _later(run, first, unit)
    distance = _DAY if indicator in _RUNS_A_DAY_APART else _later(start, second, unit) - start
    if not (count and distance):
        return None
    # The runs of a monthly mean of forecasts begin up to a day before its month.
    date = _EPOCH + (start + _DAY) * _SECOND
    month = _seconds(date.year, date.month, 1)
    is_month = date.day == 1 and _later(month, 1, _MONTH) - month == count * distance
    start = month if is_month else start
    return start, start + count * distance
