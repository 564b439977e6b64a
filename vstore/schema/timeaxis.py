"""A sorted axis of time stamps: its cadences, its gaps, and searching it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import cftime
import numpy as np

from vstore.schema import dates
from vstore.schema.cadences import Period, alike, find_periods
from vstore.schema.values import Array

_LATEST_NS = 2**63 - 1
_MEAN_MONTH = 30.4369 * dates.DAY
_MOST_WOBBLE = 60 * dates.SECOND
_WORTH_BUCKETS = 4096
_MOST_BUCKETS_A_STAMP = 4


def fits_datetime64(ticks: Array, tick_ns: int, calendar: str) -> bool:
    largest = int(np.abs(ticks).max(initial=0)) * tick_ns
    return calendar in dates.GREGORIAN and largest < _LATEST_NS


@dataclass(frozen=True, eq=False)
class TimeAxis:
    """Strictly rising stamps, in ticks of `tick_ns` since 1970.

    A *step* counts the stored stamps. A *position* counts the due ones: the gaps are filled in.
    """

    ticks: Array
    tick_ns: int
    calendar: str

    def __len__(self) -> int:
        return len(self.ticks)

    @cached_property
    def periods(self) -> list[Period]:
        return find_periods(self.ticks, self.tick_ns, self.calendar)

    @cached_property
    def cadence(self) -> int:
        """The commonest distance between stamps, in ticks; 0 for a single stamp."""
        return max(self.periods, key=lambda period: period.last - period.first).cadence

    def _period_of(self, steps: Array) -> Array:
        return np.searchsorted([period.first for period in self.periods[1:]], steps, "right")

    def cadence_after(self, steps: Array) -> Array:
        """The distance from each of these stamps to the next due one; for months, the longest."""
        longest_month = 31 * dates.DAY // self.tick_ns
        cadences = [p.months * longest_month if p.months else p.cadence for p in self.periods]
        return np.array(cadences)[self._period_of(steps)]

    def _distances(self) -> Iterator[tuple[Period, Array]]:
        for period in self.periods:
            yield period, np.diff(self.ticks[period.first : period.last + 1])

    @cached_property
    def is_regular(self) -> bool:
        """Whether at least half the distances are the cadence. Only then can a step be lacking."""
        usual = sum(np.count_nonzero(alike(d, period.cadence)) for period, d in self._distances())
        return len(self) > 1 and 2 * int(usual) >= len(self) - 1

    @cached_property
    def wobble(self) -> int:
        """How far a stamp may lie from where the cadence puts it, as a satellite's do, in ticks."""
        found = 0
        for period, distances in self._distances() if self.is_regular else ():
            off = np.abs(distances[distances != period.cadence] - period.cadence)
            off = off[(off <= period.cadence // 8) & (off <= _MOST_WOBBLE // self.tick_ns)]
            # Stamps that are far apart may differ by more than any two neighbours.
            found = max(found, 2 * int(off.max(initial=0)))
        return min(found, min(period.cadence for period in self.periods) // 4)

    @cached_property
    def _gaps(self) -> tuple[Array, Array]:
        """The stamps that a gap follows, and the number of steps lacking before each gap's end."""
        after, lacking = [np.zeros(0, np.int64)], [np.zeros(1, np.int64)]
        for period, distances in self._distances() if self.is_regular else ():
            wide = np.flatnonzero(distances > period.cadence + period.cadence // 2)
            cadence = (
                period.months * _MEAN_MONTH / self.tick_ns if period.months else period.cadence
            )
            after.append(period.first + wide)
            lacking.append(np.maximum(np.rint(distances[wide] / cadence).astype(np.int64) - 1, 1))
        return np.concatenate(after), np.cumsum(np.concatenate(lacking))

    def gaps(self) -> list[tuple[int, int]]:
        """For each gap, the step before it and the number of steps that it lacks."""
        after, lacking = self._gaps
        return list(zip(after.tolist(), np.diff(lacking).tolist(), strict=True))

    @property
    def position_count(self) -> int:
        return len(self) + int(self._gaps[1][-1])

    @cached_property
    def span(self) -> tuple[int, int]:
        """The widest [start, end) in which no step before the first or after the last is due."""
        before, after = self._stepped(0, -1), self._stepped(len(self) - 1, 1)
        return min(before + 1, int(self.ticks[0])), max(after, int(self.ticks[-1]) + 1)

    def _stepped(self, step: int, ahead: int) -> int:
        tick, period = int(self.ticks[step]), self.periods[int(self._period_of(np.array(step)))]
        if not period.months:
            return tick + ahead * period.cadence
        date = dates.to_cftime(tick * self.tick_ns, self.calendar)
        year, month = divmod(date.year * 12 + date.month - 1 + ahead * period.months, 12)
        last_day = cftime.datetime(year, month + 1, 1, calendar=self.calendar).daysinmonth
        day = last_day if date.day == date.daysinmonth else min(date.day, last_day)
        moved = dates.from_parts(self.calendar, year, month + 1, day, date.hour, date.minute)
        return (moved + int(date.second) * dates.SECOND) // self.tick_ns

    @cached_property
    def _has_months(self) -> bool:
        return any(period.months for period in self.periods)

    @cached_property
    def _buckets(self) -> tuple[int, Array] | None:
        """A width that holds at most one stamp, and the stamps before each bucket of that width."""
        width = int(np.diff(self.ticks).min())
        count = (int(self.ticks[-1]) - int(self.ticks[0])) // width + 1
        if count > _MOST_BUCKETS_A_STAMP * len(self) or self.tick_ns == 1:
            return None
        holds = np.zeros(count + 1, np.int32)
        holds[(self.ticks - self.ticks[0]) // width + 1] = 1
        return width, np.cumsum(holds, out=holds)[:-1]

    def steps_before(self, ticks: Array) -> Array:
        """How many stored stamps lie before each tick."""
        # For millions of samples, a table is several times as fast as searching.
        if min(ticks.size, len(self)) < _WORTH_BUCKETS or self._buckets is None:
            return np.searchsorted(self.ticks, ticks)
        width, table = self._buckets
        steps: Array = table.take((ticks - self.ticks[0]) // width, mode="clip").astype(np.int64)
        steps += self.ticks.take(steps) < ticks
        return steps

    def positions_of(self, steps: Array) -> Array:
        after, lacking = self._gaps
        positions: Array = steps + lacking[np.searchsorted(after, steps)] if len(after) else steps
        return positions

    def stamps_before(self, positions: Array) -> Array:
        """How many stored stamps lie before each position."""
        after, lacking = self._gaps
        if not len(after):
            return positions
        first_lacking = after + 1 + lacking[:-1]
        gap = np.maximum(np.searchsorted(first_lacking, positions) - 1, 0)
        inside = np.clip(positions - first_lacking[gap], 0, np.diff(lacking)[gap])
        counts: Array = positions - lacking[gap] - inside
        return counts

    def steps_at(self, positions: Array) -> Array:
        """The stored step at each position, or -1 where it is lacking."""
        before = self.stamps_before(positions)
        return np.where(self.stamps_before(positions + 1) > before, before, -1)

    def ticks_at(self, positions: Array) -> Array:
        """The stamp of each position; a lacking one is counted on from the stamp before its gap."""
        previous = self.stamps_before(positions + 1) - 1
        ahead = positions - self.positions_of(previous)
        ticks: Array = self.ticks[previous]
        lacking = np.flatnonzero(ahead)
        if self._has_months:
            ticks[lacking] = [self._stepped(int(previous[at]), int(ahead[at])) for at in lacking]
        else:
            ticks[lacking] += ahead[lacking] * self.cadence_after(previous[lacking])
        return ticks

    @cached_property
    def _due_ticks(self) -> Array:
        return self.ticks_at(np.arange(self.position_count))

    def positions_before(self, ticks: Array) -> Array:
        """How many positions have their stamp before each tick."""
        following = self.steps_before(ticks)
        if self.position_count == len(self):
            return following
        if self._has_months:
            return np.searchsorted(self._due_ticks, ticks)
        previous = np.maximum(following - 1, 0)
        ahead = -((self.ticks[previous] - ticks) // self.cadence_after(previous))
        positions = np.minimum(self.positions_of(previous) + ahead, self.positions_of(following))
        return np.where(following == 0, 0, positions)

    def tick_of(self, when: dates.Instant) -> int:
        """The first tick at or after a user's time, kept clear of the ends of int64."""
        tick = -(-dates.parse_instant(when, self.calendar) // self.tick_ns)
        return max(-_LATEST_NS, min(_LATEST_NS, tick))

    @cached_property
    def _is_datetime64(self) -> bool:
        return fits_datetime64(self.ticks[[0, -1]], self.tick_ns, self.calendar)

    def to_dates(self, ticks: Array) -> Array:
        """datetime64 where the whole axis fits it, else cftime dates, as xarray decodes."""
        if self._is_datetime64:
            return (ticks * self.tick_ns).astype("M8[ns]")
        units = "microseconds since 1970-01-01"
        return np.array(cftime.num2date(self.microseconds(ticks), units, self.calendar), object)

    def microseconds(self, ticks: Array) -> Array:
        return ticks // (1000 // self.tick_ns)

    @cached_property
    def in_microseconds(self) -> "TimeAxis":
        """The unit in which the axes of several stores meet."""
        if self.tick_ns == 1000:
            return self
        return TimeAxis(self.microseconds(self.ticks), 1000, self.calendar)

    def format(self, tick: int) -> str:
        return dates.format_instant(int(tick) * self.tick_ns, self.calendar)

    def describe_range(self) -> str:
        return f"{self.format(self.ticks[0])} to {self.format(self.ticks[-1])}"

    def describe_cadence(self) -> str:
        if not self.is_regular:
            return "irregular" if self.cadence else "single"
        cadences = dict.fromkeys(period.describe(self.tick_ns) for period in self.periods)
        return " and ".join(cadences)

    def encoded(self) -> tuple[Array, str]:
        """Whole numbers and their CF units, in the coarsest unit that loses nothing."""
        for name, size in dates.UNITS.items():
            if size >= self.tick_ns and not (self.ticks % (size // self.tick_ns)).any():
                return self.ticks // (size // self.tick_ns), f"{name} since 1970-01-01 00:00:00"
        raise AssertionError("a tick is one of the units")
