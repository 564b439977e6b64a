"""Which sliding windows a time axis has: arithmetic on its stamps, with no reading."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from vstore.errors import UsageError, counted
from vstore.read.archive import whole_number
from vstore.schema import dates
from vstore.schema.timeaxis import TimeAxis
from vstore.schema.values import Array

type Gaps = Literal["skip", "fill", "keep"]

MOST_ITEMS = 200_000_000
BLOCK = 1 << 14
"""Work goes in blocks, since temporaries for millions of items cost more than the arithmetic."""


def is_count(given: object) -> bool:
    return isinstance(given, int | np.integer) and not isinstance(given, np.timedelta64)


@dataclass(frozen=True)
class Extent:
    """A length or a distance: a number of time steps, or of ticks."""

    amount: int
    in_steps: bool

    @classmethod
    def parse(cls, given: int | dates.Duration, name: str, axis: TimeAxis) -> "Extent":
        if is_count(given):
            return cls(whole_number(given, name, 1), True)
        ticks, rest = divmod(dates.parse_duration(given), axis.tick_ns)  # type: ignore[arg-type]
        if ticks <= 0 or rest:
            raise UsageError(
                f"{name} must be a positive number of steps or microseconds, not {given!r}."
            )
        return cls(ticks, False)

    def describe(self, axis: TimeAxis) -> str:
        if self.in_steps:
            return counted(self.amount, "step")
        return dates.format_duration(self.amount * axis.tick_ns)


@dataclass(frozen=True)
class Schedule:
    """Which windows there are, before any is left out for a gap. `start` and `end` are ticks."""

    length: Extent
    step: Extent
    start: int
    end: int

    def _slack(self, axis: TimeAxis) -> int:
        """Where stamps wobble, one that is a little early for a duration still counts as due."""
        return 0 if self.step.in_steps else axis.wobble

    def _candidates(self, axis: TimeAxis) -> range:
        first, step = max(self.start, axis.span[0] + self._slack(axis)), self.step.amount
        end = min(self.end, axis.span[1])
        if not self.step.in_steps:
            return range(first + (self.start - first) % step, end, step)
        first, end = axis.positions_before(np.array([first, end])).tolist()
        return range(first, end, step)

    def begins(self, axis: TimeAxis) -> Array:
        """Where each complete window begins: a position if `step` counts steps, else a tick."""
        candidates = self._candidates(axis)
        if candidates[MOST_ITEMS:]:
            count = (candidates[-1] - candidates[0]) // candidates.step + 1
            raise UsageError(f"That would be {count:,} windows. Choose a longer step or less time.")
        kept = [np.zeros(0, np.int64)]
        for at in range(0, len(candidates), BLOCK):
            block = candidates[at : at + BLOCK]
            begins = block.start + np.arange(len(block)) * (block.step if len(block) > 1 else 0)
            kept.append(begins[self.lie_within(axis, begins, axis.span[0], self.end)])
        return np.concatenate(kept)

    def lie_within(self, axis: TimeAxis, begins: Array, start: int, end: int) -> Array:
        """Which windows lie wholly between two ticks."""
        end = min(end, axis.span[1])
        first_allowed, stop_allowed = axis.positions_before(np.array([start, end])).tolist()
        within = begins >= (first_allowed if self.step.in_steps else start)
        if not self.length.in_steps:
            within &= self._start_ticks(axis, begins) <= end - self.length.amount + axis.wobble
        first, stop = self.positions(axis, begins[within])
        within[within] = (first >= first_allowed) & (stop <= stop_allowed)
        return within

    def have_every_step(self, axis: TimeAxis, begins: Array) -> Array:
        first, stop = self.positions(axis, begins)
        stored = axis.stamps_before(stop) - axis.stamps_before(first)
        return np.asarray((stored == stop - first) & (stored > 0))

    def _start_ticks(self, axis: TimeAxis, begins: Array) -> Array:
        return axis.ticks_at(begins) if self.step.in_steps else begins

    def positions(self, axis: TimeAxis, begins: Array) -> tuple[Array, Array]:
        """The first position and the stop position of windows."""
        first = begins if self.step.in_steps else axis.positions_before(begins - self._slack(axis))
        if self.length.in_steps:
            return first, first + min(self.length.amount, axis.position_count + 1)
        length = self.length.amount if len(begins) else 0
        if axis.wobble and not length % axis.cadence:
            # Measured from the first stamp to between two stamps, the length cannot wobble.
            stamps = axis.ticks_at(np.minimum(first, axis.position_count - 1))
            finest = min(period.cadence for period in axis.periods)
            return first, axis.positions_before(stamps + length - finest // 2)
        ends = self._start_ticks(axis, begins) + length - self._slack(axis)
        return first, axis.positions_before(ends)

    def bounds(self, axis: TimeAxis, begin: Array) -> Array:
        """The start tick and the end tick of one window."""
        (start,), (_, stop) = self._start_ticks(axis, begin), self.positions(axis, begin)
        if not self.length.in_steps:
            return np.array([start, start + self.length.amount])
        end = axis.ticks_at(stop)[0] if stop[0] < axis.position_count else axis.span[1]
        return np.array([start, end])
