"""A sorted axis of time stamps: its step, its gaps, and searching it."""

from dataclasses import dataclass
from functools import cached_property

import cftime
import numpy as np

from vstore.schema import dates
from vstore.schema.values import Array

_LATEST_NS = 2**63 - 1
# Months differ by 11%, and float32 time stamps wobble too.
_STEP_TOLERANCE = 0.12


def fits_datetime64(ticks: Array, tick_ns: int, calendar: str) -> bool:
    largest = int(np.abs(ticks).max(initial=0)) * tick_ns
    return calendar in dates.GREGORIAN and largest < _LATEST_NS


@dataclass(frozen=True, eq=False)
class TimeAxis:
    """Strictly rising stamps, in ticks of `tick_ns` since 1970.

    A *slot* is a position on the axis with its gaps filled in.
    """

    ticks: Array
    tick_ns: int
    calendar: str

    def __len__(self) -> int:
        return len(self.ticks)

    @cached_property
    def cadence(self) -> int:
        """The usual distance between stamps, in ticks; 0 for a single stamp."""
        distances = np.diff(self.ticks)
        middle = (len(distances) - 1) // 2
        return int(np.partition(distances, middle)[middle]) if len(distances) else 0

    @cached_property
    def is_regular(self) -> bool:
        """Whether at least half the distances are the step. Only then can a step be lacking."""
        usual = np.abs(np.diff(self.ticks) - self.cadence) <= _STEP_TOLERANCE * self.cadence
        return len(usual) > 0 and 2 * int(usual.sum()) >= len(usual)

    @cached_property
    def months_per_step(self) -> int:
        """The step in calendar months, or 0 where it is no whole number of them."""
        days = self.cadence * self.tick_ns / dates.DAY
        months = round(days / 30.44)
        if not months or self.calendar == "360_day" or abs(days - months * 30.44) > 2.5:
            return 0
        # Exactly 28 or 30 days, again and again, is a fixed step.
        is_fixed = len(self) > 3 and months < 12 and not (np.diff(self.ticks) % self.cadence).any()
        return 0 if is_fixed else months

    @cached_property
    def _gaps(self) -> tuple[Array, Array]:
        """The stamps that a gap follows, and the number of steps lacking before each gap's end."""
        if not self.is_regular:
            return np.zeros(0, np.int64), np.zeros(1, np.int64)
        distances = np.diff(self.ticks)
        after = np.flatnonzero(distances > 1.5 * self.cadence)
        month = 30.4369 * dates.DAY / self.tick_ns
        step = self.months_per_step * month or self.cadence
        lacking = np.maximum(np.rint(distances[after] / step).astype(np.int64) - 1, 1)
        return after, np.concatenate([[0], np.cumsum(lacking)])

    def gaps(self) -> list[tuple[int, int]]:
        """For each gap, the index of the stamp before it and the number of steps that it lacks."""
        after, lacking = self._gaps
        return list(zip(after.tolist(), np.diff(lacking).tolist(), strict=True))

    @property
    def slot_count(self) -> int:
        return len(self) + int(self._gaps[1][-1])

    @cached_property
    def span(self) -> tuple[int, int]:
        """The widest [start, end) in which no step before the first or after the last is due."""
        before, after = self._stepped(0, -1), self._stepped(-1, 1)
        return min(before + 1, int(self.ticks[0])), max(after, int(self.ticks[-1]) + 1)

    def _stepped(self, index: int, steps: int) -> int:
        tick = int(self.ticks[index])
        if not self.months_per_step:
            return tick + steps * self.cadence
        date = dates.to_cftime(tick * self.tick_ns, self.calendar)
        year, month = divmod(date.year * 12 + date.month - 1 + steps * self.months_per_step, 12)
        last_day = cftime.datetime(year, month + 1, 1, calendar=self.calendar).daysinmonth
        day = last_day if date.day == date.daysinmonth else min(date.day, last_day)
        moved = dates.from_parts(self.calendar, year, month + 1, day, date.hour, date.minute)
        return (moved + int(date.second) * dates.SECOND) // self.tick_ns

    def slots_of(self, indices: Array) -> Array:
        after, lacking = self._gaps
        slots: Array = indices + lacking[np.searchsorted(after, indices)]
        return slots

    def stamps_before(self, slots: Array) -> Array:
        """How many stored stamps lie before each slot."""
        after, lacking = self._gaps
        if not len(after):
            return slots
        first_lacking = after + 1 + lacking[:-1]
        gap = np.maximum(np.searchsorted(first_lacking, slots) - 1, 0)
        inside = np.clip(slots - first_lacking[gap], 0, np.diff(lacking)[gap])
        counts: Array = slots - lacking[gap] - inside
        return counts

    def indices_at(self, slots: Array) -> Array:
        """The stored step in each slot, or -1 where it is lacking."""
        before = self.stamps_before(slots)
        return np.where(self.stamps_before(slots + 1) > before, before, -1)

    def ticks_at(self, slots: Array) -> Array:
        """The stamp of each slot; a lacking one is counted on from the stamp before its gap."""
        previous = self.stamps_before(slots + 1) - 1
        ahead = slots - self.slots_of(previous)
        ticks: Array = self.ticks[previous] + ahead * self.cadence
        if self.months_per_step:
            for at in np.flatnonzero(ahead):
                ticks[at] = self._stepped(int(previous[at]), int(ahead[at]))
        return ticks

    def slots_before(self, ticks: Array) -> Array:
        """How many slots have their stamp before each tick."""
        if self.slot_count == len(self):
            return np.searchsorted(self.ticks, ticks)
        if self.months_per_step:
            return np.searchsorted(self.ticks_at(np.arange(self.slot_count)), ticks)
        following = np.searchsorted(self.ticks, ticks)
        previous = np.maximum(following - 1, 0)
        ahead = -((self.ticks[previous] - ticks) // self.cadence)
        slots = np.minimum(self.slots_of(previous) + ahead, self.slots_of(following))
        return np.where(following == 0, 0, slots)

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

    def format(self, tick: int) -> str:
        return dates.format_instant(int(tick) * self.tick_ns, self.calendar)

    def describe_range(self) -> str:
        return f"{self.format(self.ticks[0])} to {self.format(self.ticks[-1])}"

    def describe_cadence(self) -> str:
        if not self.is_regular:
            return "irregular" if self.cadence else "single"
        if self.months_per_step:
            return f"{self.months_per_step} month{'s' * (self.months_per_step > 1)}"
        return dates.format_duration(self.cadence * self.tick_ns)

    def encoded(self) -> tuple[Array, str]:
        """Whole numbers and their CF units, in the coarsest unit that loses nothing."""
        for name, size in dates.UNITS.items():
            if size >= self.tick_ns and not (self.ticks % (size // self.tick_ns)).any():
                return self.ticks // (size // self.tick_ns), f"{name} since 1970-01-01 00:00:00"
        raise AssertionError("a tick is one of the units")
