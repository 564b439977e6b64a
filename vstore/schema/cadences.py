"""Finding the cadences of rising time stamps, and the period in which each holds."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from vstore.schema import dates
from vstore.schema.values import Array

# Months differ by 11%, and float32 time stamps wobble too.
_TOLERANCE = 0.12
_LEAST_REPEATS = 6
_LONGEST_OUTAGE = 48
"""Fewer wide distances than this, between two periods of one finer cadence, are gaps."""


@dataclass(frozen=True)
class Period:
    """The stamps from `first` to `last` follow one cadence; the next period starts at `last`."""

    first: int
    last: int
    cadence: int
    """In ticks; 0 for a single stamp."""
    months: int = 0
    """The cadence in calendar months, or 0 where it is no whole number of them."""

    def describe(self, tick_ns: int) -> str:
        if self.months:
            return "1 month" if self.months == 1 else f"{self.months} months"
        return dates.format_duration(self.cadence * tick_ns)


def alike(distances: Array | int, cadence: Array | int) -> Array:
    """Where distances are one step of a cadence."""
    return np.asarray(np.abs(distances - cadence) <= _TOLERANCE * cadence)


def _median(distances: Array) -> int:
    middle = (len(distances) - 1) // 2
    # Partitioning is slow on ties, and most distances of an archive are one and the same.
    if 2 * np.count_nonzero(distances == distances[middle]) > len(distances):
        return int(distances[middle])
    return int(np.partition(distances, middle)[middle])


def _months(distances: Array, cadence: int, tick_ns: int, calendar: str) -> int:
    days = cadence * tick_ns / dates.DAY
    months = round(days / 30.44)
    if not months or calendar == "360_day" or abs(days - months * 30.44) > 2.5:
        return 0
    # Exactly 28 or 30 days, again and again, is a fixed cadence.
    is_fixed = len(distances) > 2 and months < 12 and not (distances % cadence).any()
    return 0 if is_fixed else months


def _without_wobble(distances: Array, median: int, tick_ns: int) -> int:
    """The round duration that distances such as 299.2 s and 300.9 s scatter around."""
    if 3 * np.count_nonzero(distances == median) >= 2 * len(distances):
        return median
    usual = distances[alike(distances, median)]
    mean, low, high = float(usual.mean()), int(usual.min()), int(usual.max())
    sizes = (size // tick_ns for size in dates.UNITS.values() if size >= tick_ns)
    rounded = (round(mean / size) * size for size in sizes)
    return next((cadence for cadence in rounded if low <= cadence <= high), median)


def _period(distances: Array, first: int, last: int, tick_ns: int, calendar: str) -> Period:
    own = distances[first:last]
    median = _median(own)
    if months := _months(own, median, tick_ns, calendar):
        return Period(first, last, median, months)
    return Period(first, last, _without_wobble(own, median, tick_ns))


def _steady_stretches(distances: Array) -> list[Period]:
    """Where a distance repeats. Stretches of one cadence are joined across what lies between."""
    uneven = np.flatnonzero(distances[1:] != distances[:-1])
    breaks = uneven[~alike(distances[uneven + 1], distances[uneven])] + 1
    edges = np.concatenate([[0], breaks, [len(distances)]])
    is_long = np.diff(edges) >= _LEAST_REPEATS
    stretches: list[Period] = []
    for first, last in zip(edges[:-1][is_long].tolist(), edges[1:][is_long].tolist(), strict=True):
        cadence = int(distances[(first + last) // 2])
        if len(stretches) > 1 and alike(cadence, stretches[-2].cadence):
            between = stretches[-1]
            if between.cadence > cadence and between.last - between.first < _LONGEST_OUTAGE:
                stretches.pop()
        if stretches and alike(cadence, stretches[-1].cadence):
            stretches[-1] = Period(stretches[-1].first, last, cadence)
        else:
            stretches.append(Period(first, last, cadence))
    return stretches


def _change_between(distances: Array, earlier: Period, later: Period) -> int:
    """The finer cadence reaches as far as it is seen; a distance to the coarser one is no gap."""
    between = distances[earlier.last : later.first]
    seen = np.flatnonzero(alike(between, min(earlier.cadence, later.cadence)))
    if earlier.cadence < later.cadence:
        return earlier.last + (int(seen[-1]) + 1 if len(seen) else 0)
    return earlier.last + int(seen[0]) if len(seen) else later.first


def find_periods(ticks: Array, tick_ns: int, calendar: str) -> list[Period]:
    """At least one period, and together they cover all stamps."""
    distances = np.diff(ticks)
    if not len(distances):
        return [Period(0, 0, 0)]
    stretches = _steady_stretches(distances)
    pairs = pairwise(stretches)
    edges = [0, *(_change_between(distances, *pair) for pair in pairs), len(distances)]
    periods: list[Period] = []
    for first, last in pairwise(edges):
        period = _period(distances, first, last, tick_ns, calendar)
        if periods and alike(period.cadence, periods[-1].cadence):
            period = _period(distances, periods.pop().first, last, tick_ns, calendar)
        periods.append(period)
    return periods
