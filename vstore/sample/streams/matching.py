"""Which stored fields make the frame that is wanted at some time. Times are microseconds.

A *field* is numbered by its step in the store or, in forecasts, by step * leads + lead.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from vstore.sample.schedule import Extent
from vstore.sample.stamps import Stamps
from vstore.schema.timeaxis import TimeAxis
from vstore.schema.values import Array

type Match = Literal["exact", "previous", "nearest"]

_FAR = 2**63 - 1


@dataclass(frozen=True)
class Rule:
    match: Match = "exact"
    tolerance: int | None = None
    over: Extent | None = None
    is_difference: bool = False


class Found(NamedTuple):
    """Frames, each of the matcher's own steps from `first` to `last`, if it is there."""

    is_there: Array
    first: Array
    last: Array
    origin: Array | int = 0
    """The time from which the matcher's axis counts: the start of the run."""
    run: Array | int = 0


class Matcher:
    """For a variable along valid time."""

    def __init__(self, stamps: Stamps, rule: Rule) -> None:
        self._stamps, self.axis, self.rule = stamps, stamps.axis.in_microseconds, rule

    def find(self, anchors: Array, wanted: Array) -> Found:
        """`wanted` is (frame, anchor), and so is the result."""
        step, is_there = self._match(wanted, None)
        first, is_whole = self._first_read(step)
        return Found(is_there & is_whole, first, step)

    def _neighbours(self, wanted: Array, run: Array | None) -> tuple[Array, Array]:
        """The last step at or before each time, and the first one after it."""
        after = self.axis.steps_before(wanted + 1)
        return after - 1, after

    def _one_step(self, steps: Array) -> Array:
        return self.axis.cadence_after(steps) + self.axis.wobble

    def _match(self, wanted: Array, run: Array | None) -> tuple[Array, Array]:
        ticks, rule = self.axis.ticks, self.rule
        if rule.match == "exact":
            step = np.minimum(self.axis.steps_before(wanted), len(ticks) - 1)
            return step, ticks.take(step) == wanted
        before, after = self._neighbours(wanted, run)
        step = np.maximum(before, 0)
        tolerance = self._one_step(step) if rule.tolerance is None else rule.tolerance
        distance = np.where(before >= 0, wanted - ticks.take(step), _FAR)
        if rule.match == "nearest":
            ahead = np.where(after < len(ticks), ticks.take(after, mode="clip") - wanted, _FAR)
            # Halfway, the later stamp wins, as it does in xarray.
            step = np.where(ahead <= distance, np.minimum(after, len(ticks) - 1), step)
            distance = np.minimum(ahead, distance)
        return step, distance <= tolerance

    @cached_property
    def _sparse_cadence(self) -> int:
        """The cadence of an axis with so many gaps that they pass for its cadence, or else 0."""
        if len(self.axis) < 2 or len(self.axis.periods) > 1:
            return 0
        distances = np.diff(self.axis.ticks)
        finest = int(distances.min())
        is_hidden = finest < self.axis.cadence or not self.axis.is_regular
        is_common = 8 * np.count_nonzero(distances == finest) >= len(distances)
        return finest if is_hidden and is_common and not (distances % finest).any() else 0

    def _first_read(self, last: Array) -> tuple[Array, Array | bool]:
        """The first step that a reduction reads, and whether all that it needs are stored."""
        axis, over, is_difference = self.axis, self.rule.over, self.rule.is_difference
        if over is None:
            return last, True
        if over.in_steps:
            count = over.amount if is_difference else over.amount - 1
            position = axis.positions_of(last) - count
            first = axis.steps_at(np.maximum(position, 0))
            is_whole = (position >= 0) & (first >= 0 if is_difference else last - first == count)
            return np.maximum(first, 0), is_whole & (first >= 0)
        edge = axis.ticks.take(last) - over.amount
        if is_difference:
            first = axis.steps_before(edge - axis.wobble)
            return first, (axis.ticks.take(first) <= edge + axis.wobble) & (first < last)
        start = edge + axis.wobble + 1
        first = np.minimum(axis.steps_before(start), last)
        if self._sparse_cadence:
            return first, last - first == (over.amount - 1) // self._sparse_cadence
        due = np.maximum(axis.positions_of(last) - axis.positions_before(start), 0)
        return first, (due == last - first) & (start >= axis.span[0])

    def every_frame(self, start: int, end: int) -> tuple[Array, Array]:
        """Anchors and wanted times that ask for each stamp in [start, end) once."""
        stamps = self.axis.ticks[slice(*np.searchsorted(self.axis.ticks, [start, end]))]
        return stamps, stamps

    @property
    def reach(self) -> tuple[int, int]:
        """No frame is found for a time outside these two."""
        ends = np.array([0, len(self.axis) - 1])
        tolerance = 0 if self.rule.match == "exact" else self.rule.tolerance
        margin = self._one_step(ends) if tolerance is None else tolerance
        first, last = (self.axis.ticks[ends] + np.array([-1, 1]) * margin).tolist()
        return first, last

    def times(self, found: Found, steps: Array) -> Array:
        return np.asarray(self.axis.ticks.take(steps) + found.origin)

    def _numbers(self, found: Found, steps: Array) -> Array:
        return self._stamps.store_steps(steps)

    def fields(self, found: Found) -> Array:
        """The fields of frames that are there, as (field, frame, anchor), padded with -1."""
        if self.rule.is_difference:
            return self._numbers(found, np.stack([found.first, found.last]))
        count = int((found.last - found.first).max(initial=0)) + 1
        steps = found.first + np.arange(count)[:, None, None]
        numbers = self._numbers(found, np.minimum(steps, found.last))
        return np.where(steps <= found.last, numbers, -1)


class RunMatcher(Matcher):
    """For forecasts: the frames of an anchor all come from one run, and the axis is its leads."""

    def __init__(self, runs: Stamps, delay: int, leads: Array, held: Array, rule: Rule) -> None:
        """`held` is (step, lead), for all steps of the store."""
        own = np.flatnonzero(held.any(axis=0)) if held.any() else np.zeros(1, np.int64)
        super().__init__(Stamps(TimeAxis(leads[own], 1000, "standard"), own), rule)
        self._runs, self._delay, self._lead_count = runs, delay, len(leads)
        self._held = held[:, own]

    def find(self, anchors: Array, wanted: Array) -> Found:
        starts = self._runs.axis.in_microseconds
        newest = starts.steps_before(anchors - self._delay + 1) - 1
        run, origin = self._runs.store_steps(np.maximum(newest, 0)), starts.ticks.take(newest)
        lead, is_there = self._match(wanted - origin, run)
        first, is_whole = self._first_read(lead)
        is_there &= is_whole & (newest >= 0) & self._held[run, lead] & self._held[run, first]
        if self.rule.over and not self.rule.is_difference:
            is_there &= self._counts[run, lead] - self._counts[run, first] == lead - first
        return Found(is_there, first, lead, origin, run)

    def every_frame(self, start: int, end: int) -> tuple[Array, Array]:
        """Each lead of the runs that start in [start, end)."""
        starts = self._runs.axis.in_microseconds.ticks
        starts = starts[slice(*np.searchsorted(starts, [start, end]))]
        valid = np.add.outer(starts, self.axis.ticks).ravel()
        return np.repeat(starts + self._delay, len(self.axis)), valid

    @property
    def reach(self) -> tuple[int, int]:
        starts, (first, last) = self._runs.axis.in_microseconds.ticks, super().reach
        return int(starts[0]) + first, int(starts[-1]) + last

    @cached_property
    def _counts(self) -> Array:
        return np.cumsum(self._held, axis=1, dtype=np.int32)

    @cached_property
    def _nearest_held(self) -> tuple[Array, Array]:
        """By run and by a count of leads: the last held one among them, and the first after."""
        count = self._held.shape[1]
        leads = np.arange(count, dtype=np.int32)
        before = np.pad(np.where(self._held, leads, -1), [(0, 0), (1, 0)], constant_values=-1)
        after = np.pad(np.where(self._held, leads, count), [(0, 0), (0, 1)], constant_values=count)
        return np.maximum.accumulate(before, 1), np.minimum.accumulate(after[:, ::-1], 1)[:, ::-1]

    def _neighbours(self, wanted: Array, run: Array | None) -> tuple[Array, Array]:
        passed, (before, after) = self.axis.steps_before(wanted + 1), self._nearest_held
        return before[run, passed], after[run, passed]

    def _one_step(self, steps: Array) -> Array:
        """Leads grow further apart as a run goes on, often after only a few."""
        distances = np.diff(self.axis.ticks)
        return distances.take(steps, mode="clip") if len(distances) else np.zeros_like(steps)

    def _numbers(self, found: Found, steps: Array) -> Array:
        return np.asarray(found.run * self._lead_count + self._stamps.store_steps(steps))
