"""Choosing samples by the calendar. Times are microseconds."""

import datetime as dt
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

import numpy as np
from msgspec import structs

from vstore.errors import UsageError
from vstore.sample.schedule import is_count
from vstore.sample.selection import FOREVER, Criteria, TimeRange, closed, microseconds_of
from vstore.schema import dates
from vstore.schema.values import Array, Ints

type Extents = tuple[Array, Array]
"""The first and the last time that something reads."""

_HOUR = dates.UNITS["hours"] // 1000
_MOST_YEARS = 1_000_000


def is_several(given: object) -> bool:
    return (
        isinstance(given, Iterable) and not isinstance(given, str) and getattr(given, "ndim", 1) > 0
    )


def _numbers(given: Any, name: str, allowed: range) -> tuple[int, ...] | None:
    if given is None:
        return None
    numbers = list(islice(given, len(allowed) + _MOST_YEARS)) if is_several(given) else [given]
    for number in numbers:
        if not is_count(number) or isinstance(number, bool) or int(number) not in allowed:
            raise UsageError(
                f"{name} takes whole numbers from {allowed[0]} to {allowed[-1]}, not {number!r}."
            )
    return tuple(sorted(set(map(int, numbers))))


def parse_interval(given: Any, calendar: str) -> TimeRange:
    if not is_several(given) or len(ends := list(islice(given, 3))) != 2:
        raise UsageError(f"A period is a pair of a start and an end, not {given!r:.200}.")
    start, end = (None if one is None else microseconds_of(one, calendar) for one in ends)
    if start is not None and end is not None and end <= start:
        raise UsageError(f"The period from {ends[0]} to {ends[1]} is empty: it excludes its end.")
    return start, end


def _periods(given: Any, calendar: str) -> tuple[TimeRange, ...]:
    periods = list(given) if is_several(given) else [given]
    if len(periods) == 2 and not any(map(is_several, periods)):
        periods = [periods]
    return tuple(parse_interval(period, calendar) for period in periods)


def parse_times(given: Any, calendar: str) -> Array:
    """Millions of datetime64 are converted at once, where NumPy's calendar is the store's."""
    if hasattr(given, "__array__"):
        given = np.ravel(given)
        is_dates = given.dtype.kind == "M" and calendar in dates.GREGORIAN
        if is_dates and (given.astype("M8[D]") >= np.datetime64("1583-01-01")).all():
            return np.asarray(given.astype("M8[us]").astype(np.int64))
    times = given if is_several(given) else [given]
    found = (dates.parse_instant(time, calendar) // 1000 for time in times)
    return np.array([max(-FOREVER, min(FOREVER, time)) for time in found], np.int64)


def distinct(times: Array) -> Array:
    """Like `np.unique`, but quick for the millions of times that are already in order."""
    times = np.sort(times, kind="stable")
    return np.asarray(times[np.diff(times, prepend=times[:1] - 1) > 0])


def is_among(times: Array, rising: Array) -> Array:
    if not len(rising):
        return np.zeros(len(times), bool)
    return np.asarray(rising.take(np.searchsorted(rising, times), mode="clip") == times)


def parse_choice(
    calendar: str,
    years: Any = None,
    months: Any = None,
    periods: Any = None,
    hours: Any = None,
    times: Any = None,
) -> Criteria:
    choice = Criteria(
        years=_numbers(years, "years", range(1 - _MOST_YEARS, _MOST_YEARS)),
        months=_numbers(months, "months", range(1, 13)),
        periods=None if periods is None else _periods(periods, calendar),
        hours=_numbers(hours, "hours", range(24)),
    )
    return choice if times is None else with_times(choice, parse_times(times, calendar))


def with_times(choice: Criteria, times: Array) -> Criteria:
    return structs.replace(choice, times=Ints.pack(distinct(times)))


def by_anchor(choice: Criteria, anchors: Array) -> Array:
    """Which anchors have the choice's hours and times."""
    chosen = np.ones(len(anchors), bool)
    if choice.hours is not None:
        chosen &= np.isin(np.arange(24), choice.hours)[anchors // _HOUR % 24]
    if choice.times is not None:
        chosen &= is_among(anchors, choice.times.unpack())
    return chosen


def _months(choice: Criteria, start: int, end: int, calendar: str) -> Iterable[tuple[int, int]]:
    """The chosen months that lie between two times."""
    date = dates.to_cftime(start * 1000, calendar)
    date = date.replace(day=1, hour=0, minute=0, second=0, microsecond=0)
    first = dates.from_parts(calendar, date.year, date.month, 1) // 1000
    years = None if choice.years is None else set(choice.years)
    while first <= end:
        following = (date + dt.timedelta(days=32)).replace(day=1)
        stop = first + (following - date) // dt.timedelta(microseconds=1)
        has_year = years is None or date.year in years
        if has_year and (choice.months is None or date.month in choice.months):
            yield first, stop
        date, first = following, stop


def _edges(intervals: Iterable[tuple[int, int]]) -> Array:
    """Starts and ends by turns, of intervals that neither touch nor overlap."""
    edges: list[int] = []
    for start, end in sorted(intervals):
        if edges and start <= edges[-1]:
            edges[-1] = max(edges[-1], end)
        else:
            edges += [start, end]
    return np.array(edges, np.int64)


def by_frames(
    choice: Criteria, extents: Extents, frame_extents: Callable[[Array], Extents], calendar: str
) -> Array:
    """Which items have every frame in the choice's years, months and periods.

    `frame_extents` gives (item, frame) for some items. It is asked only about those that begin in
    one chosen interval and end in another, which are few.
    """
    (first, last), all_edges = extents, []
    if choice.periods is not None:
        all_edges.append(_edges(map(closed, choice.periods)))
    if len(first) and (choice.years is not None or choice.months is not None):
        all_edges.append(_edges(_months(choice, int(first.min()), int(last.max()), calendar)))
    chosen = np.ones(len(first), bool)
    for edges in all_edges:
        # A time lies in an interval if an odd number of edges is at or before it.
        low, high = (np.searchsorted(edges, times, "right") for times in extents)
        chosen &= (low & high & 1).astype(bool)
        doubtful = np.flatnonzero(chosen & (low != high))
        for rows in (
            np.split(doubtful, range(1 << 14, len(doubtful), 1 << 14)) if len(doubtful) else ()
        ):
            low, high = (np.searchsorted(edges, times, "right") for times in frame_extents(rows))
            chosen[rows] = ((low == high) & (low % 2 == 1)).all(axis=1)
    return chosen
