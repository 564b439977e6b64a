"""Sliding windows along time, found by searching the stored time stamps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from vstore.errors import UsageError, counted, unknown_name
from vstore.read.blocks import Span
from vstore.read.group import GroupReader, whole_number
from vstore.sample.epochs import Items, Locality
from vstore.sample.window import Window, read_window, window_dtype
from vstore.schema import dates
from vstore.schema.timeaxis import TimeAxis
from vstore.schema.values import Array

type Gaps = Literal["skip", "fill", "keep"]

_MOST_WINDOWS = 200_000_000
_BLOCK = 1 << 14


@dataclass(frozen=True)
class Extent:
    """A length or a step: a number of time steps, or of ticks."""

    amount: int
    in_steps: bool

    @classmethod
    def parse(cls, given: int | dates.Duration, name: str, axis: TimeAxis) -> "Extent":
        if isinstance(given, int | np.integer) and not isinstance(given, np.timedelta64):
            return cls(whole_number(given, name, 1), True)
        ticks, rest = divmod(dates.parse_duration(given), axis.tick_ns)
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
    """Which windows there are. `start` and `end` are ticks."""

    length: Extent
    step: Extent
    start: int
    end: int
    gaps: Gaps

    def begins(self, axis: TimeAxis) -> Array:
        """Where each complete window begins: a slot if `step` counts steps, else a tick."""
        earliest, latest = axis.span
        low, end, step = max(self.start, earliest), min(self.end, latest), self.step.amount
        low_slot, end_slot = axis.slots_before(np.array([low, end])).tolist()
        if self.step.in_steps:
            candidates = range(low_slot, end_slot, step)
        else:
            candidates = range(low + (self.start - low) % step, end, step)
        if len(candidates) > _MOST_WINDOWS:
            raise UsageError(
                f"That would be {len(candidates):,} windows. Choose a longer step or less time."
            )
        kept = [np.zeros(0, np.int64)]
        # In blocks, since temporaries for millions of windows cost more than the arithmetic.
        for at in range(0, len(candidates), _BLOCK):
            block = candidates[at : at + _BLOCK]
            begins = block.start + np.arange(len(block)) * (step if len(block) > 1 else 0)
            if self.length.in_steps:
                first, stop = self.slots(axis, begins)
                wanted = stop <= end_slot
            else:
                begins = begins[self._start_ticks(axis, begins) <= end - self.length.amount]
                first, stop = self.slots(axis, begins)
                wanted = np.ones(len(begins), bool)
            if self.gaps == "skip":
                stored = axis.stamps_before(stop) - axis.stamps_before(first)
                wanted &= (stored == stop - first) & (stored > 0)
            kept.append(begins[wanted])
        return np.concatenate(kept)

    def _start_ticks(self, axis: TimeAxis, begins: Array) -> Array:
        return axis.ticks_at(begins) if self.step.in_steps else begins

    def slots(self, axis: TimeAxis, begins: Array) -> tuple[Array, Array]:
        """The first slot and the stop slot of windows."""
        first = begins if self.step.in_steps else axis.slots_before(begins)
        if self.length.in_steps:
            return first, first + min(self.length.amount, axis.slot_count + 1)
        length = self.length.amount if len(begins) else 0
        return first, axis.slots_before(self._start_ticks(axis, begins) + length)

    def bounds(self, axis: TimeAxis, begin: Array) -> Array:
        """The start tick and the end tick of one window."""
        (start,), (_, stop) = self._start_ticks(axis, begin), self.slots(axis, begin)
        if not self.length.in_steps:
            return np.array([start, start + self.length.amount])
        end = axis.ticks_at(stop)[0] if stop[0] < axis.slot_count else axis.span[1]
        return np.array([start, end])

    def split(self, axis: TimeAxis, boundaries: Sequence[dates.Instant]) -> list["Schedule"]:
        edges = [self.start, *map(axis.tick_of, boundaries), self.end]
        if not boundaries or any(a >= b for a, b in pairwise(edges)):
            low, high = max(self.start, axis.span[0]), min(self.end, axis.span[1])
            raise UsageError(
                f"Give rising boundaries between {axis.format(low)} and {axis.format(high)}, "
                f"not {list(boundaries)}."
            )
        return [replace(self, start=start, end=end) for start, end in pairwise(edges)]


def make_schedule(
    fields: GroupReader,
    length: int | dates.Duration,
    step: int | dates.Duration,
    period: tuple[dates.Instant | None, dates.Instant | None],
    gaps: Gaps,
) -> Schedule:
    if gaps not in ("skip", "fill", "keep"):
        raise UsageError(unknown_name("choice for gaps", gaps, ["skip", "fill", "keep"]))
    extents = Extent.parse(length, "length", fields.axis), Extent.parse(step, "step", fields.axis)
    return Schedule(*extents, *fields.period(*period), gaps)


class Windows(Items[Window]):
    """The windows of a `Reader`: a map-style dataset that pickles to a few kB."""

    def __init__(
        self, fields: GroupReader, names: Sequence[str], spans: dict[str, Span], schedule: Schedule
    ) -> None:
        self._fields, self._names, self._spans, self._schedule = fields, names, spans, schedule

    def __reduce__(self) -> tuple[Any, ...]:
        return Windows, (self._fields, self._names, self._spans, self._schedule)

    @cached_property
    def _begins(self) -> Array:
        return self._schedule.begins(self._fields.axis)

    def __len__(self) -> int:
        return len(self._begins)

    def _slots(self, which: slice | list[int]) -> tuple[Array, Array]:
        return self._schedule.slots(self._fields.axis, self._begins[which])

    def _bounds(self, index: int) -> Array:
        return self._schedule.bounds(self._fields.axis, self._begins[[index]])

    def bounds(self, index: int) -> tuple[Any, Any]:
        """The [start, end) of a window, without reading it."""
        start, end = self._fields.axis.to_dates(self._bounds(index))
        return start, end

    @property
    def variables(self) -> list[str]:
        return list(self._names)

    @cached_property
    def nbytes(self) -> int:
        """The size of all windows' arrays together."""
        fills = self._schedule.gaps == "fill"
        step_bytes = sum(
            int(np.prod(self._fields.shape(name, self._spans)))
            * window_dtype(self._fields, name, fills_gaps=fills).itemsize
            for name in self._names
        )
        first, stop = self._slots(slice(None))
        return int((stop - first).sum()) * step_bytes

    def _steps(self, index: int) -> tuple[Array, Array]:
        """A window's steps, with -1 for a filled one, and their ticks."""
        axis, ends = self._fields.axis, np.concatenate(self._slots([index]))
        if self._schedule.gaps == "fill":
            slots = np.arange(*ends)
            return axis.indices_at(slots), axis.ticks_at(slots)
        steps = np.arange(*axis.stamps_before(ends))
        return steps, axis.ticks[steps]

    def microseconds(self, index: int) -> Array:
        """A window's times as numbers since 1970, without reading it."""
        return self._fields.axis.microseconds(self._steps(index)[1])

    def _item(self, index: int, epoch: int) -> Window:
        fills = self._schedule.gaps == "fill"
        return read_window(
            self._fields, self._names, *self._steps(index), self._spans, fills_gaps=fills
        )

    def _locality(self) -> Locality:
        first, stop = self._slots(slice(_BLOCK))
        advance = float(np.median(np.diff(first))) if len(first) > 1 else 1
        length = float(np.median(stop - first))
        return Locality.of(self._fields, self._names, self._spans, advance, length)

    def split(self, *boundaries: dates.Instant) -> list["Windows"]:
        """Periods that share no step, such as train, validation and test for two boundaries."""
        schedules = self._schedule.split(self._fields.axis, boundaries)
        return [Windows(self._fields, self._names, self._spans, part) for part in schedules]

    def __repr__(self) -> str:
        axis, schedule = self._fields.axis, self._schedule
        covered = ""
        if len(self):
            covered = f", {axis.format(self._bounds(0)[0])} to {axis.format(self._bounds(-1)[1])}"
        return (
            f"<vstore Windows: {len(self):,} of {schedule.length.describe(axis)} every "
            f"{schedule.step.describe(axis)}{covered}, gaps={schedule.gaps}; "
            f"{', '.join(self._names)}>"
        )
