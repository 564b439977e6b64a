"""Which stored field is the frame that is wanted at some time. Times are microseconds.

Anchors and wanted times may have any shapes that broadcast.
"""

from functools import cached_property
from typing import Literal, NamedTuple, Protocol

import numpy as np

from vstore.sample.sources.base import Frames
from vstore.sample.stamps import Stamps
from vstore.schema.timeaxis import TimeAxis
from vstore.schema.values import Array

type Match = Literal["exact", "previous", "nearest"]

_FAR = 2**63 - 1


class FrameFinder(Protocol):
    """Knows the frames of one variable: single fields, or reductions of several."""

    def available(self, anchors: Array, wanted: Array) -> Array: ...

    def extents(self, anchors: Array, wanted: Array) -> tuple[Array, Array]:
        """The stamps of the first and the last field that each frame reads, if it is available."""

    def frames(self, anchors: Array, wanted: Array) -> Frames: ...

    def every_frame(self, start: int, end: int) -> tuple[Array, Array]:
        """Anchors and wanted times that ask once for each stamp, or run, in [start, end)."""

    @property
    def reach(self) -> tuple[int, int]:
        """No frame is found for a time outside these two."""

    def why_lacking(self, name: str) -> str | None:
        """Why frames are lacking although their stamps are stored."""


class Found(NamedTuple):
    is_there: Array
    step: Array
    """On the matcher's own axis."""
    origin: Array | int = 0
    """The time from which that axis counts: the start of the run."""
    run: Array | int = 0


class Matcher:
    """For a variable along valid time."""

    def __init__(self, stamps: Stamps, match: Match, tolerance: int | None) -> None:
        self._stamps, self.axis = stamps, stamps.axis.in_microseconds
        self._rule, self._tolerance = match, tolerance

    def find(self, anchors: Array, wanted: Array) -> Found:
        return Found(*self._match(wanted, None))

    def runs(self, anchors: Array) -> tuple[Array | int, Array | int]:
        """The start of the run that serves each anchor, and its step in the store."""
        return 0, 0

    def _neighbours(self, wanted: Array, run: Array | None) -> tuple[Array, Array]:
        """The last step at or before each time, and the first one after it."""
        after = self.axis.steps_before(wanted + 1)
        return after - 1, after

    def _one_step(self, steps: Array) -> Array:
        return self.axis.cadence_after(steps) + self.axis.wobble

    def _match(self, wanted: Array, run: Array | None) -> tuple[Array, Array]:
        ticks = self.axis.ticks
        if self._rule == "exact":
            step = np.minimum(self.axis.steps_before(wanted), len(ticks) - 1)
            return ticks.take(step) == wanted, step
        before, after = self._neighbours(wanted, run)
        step = np.maximum(before, 0)
        tolerance = self._one_step(step) if self._tolerance is None else self._tolerance
        distance = np.where(before >= 0, wanted - ticks.take(step), _FAR)
        if self._rule == "nearest":
            ahead = np.where(after < len(ticks), ticks.take(after, mode="clip") - wanted, _FAR)
            # Halfway, the later stamp wins, as it does in xarray.
            step = np.where(ahead <= distance, np.minimum(after, len(ticks) - 1), step)
            distance = np.minimum(ahead, distance)
        return distance <= tolerance, step

    def holds(self, found: Found, first: Array, *, between: bool) -> Array | bool:
        """Whether an earlier step is stored, and with `between` all from there to the found one."""
        return True

    def times(self, found: Found, steps: Array) -> Array:
        return np.asarray(self.axis.ticks.take(steps) + found.origin)

    def fields(self, found: Found, steps: Array) -> Array:
        """The numbers of the fields at `steps`, which have a last axis of terms."""
        return self._stamps.store_steps(steps)

    def available(self, anchors: Array, wanted: Array) -> Array:
        return self.find(anchors, wanted).is_there

    @cached_property
    def finest(self) -> int:
        """The least distance between stamps."""
        return int(np.diff(self.axis.ticks).min()) if len(self.axis) > 1 else 1

    def has_no_gap(self, anchors: Array, ahead: Array) -> Array:
        """A quick proof that all frames are there: no stamp lacks from the first to the last."""
        ticks, first, last = self.axis.ticks, int(ahead.min()), int(ahead.max())
        if ((ahead - first) % self.finest).any():
            return np.zeros(len(anchors), bool)
        steps = self.axis.steps_before(anchors + first) + (last - first) // self.finest
        # No stamps lie closer than the finest distance, so none between can be anywhere else.
        return np.asarray((steps < len(ticks)) & (ticks.take(steps, mode="clip") == anchors + last))

    def extents(self, anchors: Array, wanted: Array) -> tuple[Array, Array]:
        if self._rule == "exact":
            return wanted, wanted
        found = self.find(anchors, wanted)
        times = self.times(found, found.step)
        return times, times

    def frames(self, anchors: Array, wanted: Array) -> Frames:
        found = self.find(anchors, wanted)
        fields = self.fields(found, found.step[..., None])
        return Frames(self.times(found, found.step), found.origin, fields, np.ones(fields.shape))

    def every_frame(self, start: int, end: int) -> tuple[Array, Array]:
        stamps = self.axis.ticks[slice(*np.searchsorted(self.axis.ticks, [start, end]))]
        return stamps, stamps

    @property
    def reach(self) -> tuple[int, int]:
        ends = np.array([0, len(self.axis) - 1])
        tolerance = 0 if self._rule == "exact" else self._tolerance
        margin = self._one_step(ends) if tolerance is None else tolerance
        first, last = (self.axis.ticks[ends] + np.array([-1, 1]) * margin).tolist()
        return first, last

    def why_lacking(self, name: str) -> str | None:
        return None


class Runs(NamedTuple):
    """The runs of a forecast, and how long after its start each one may be used."""

    starts: Stamps
    delay: int


class RunMatcher(Matcher):
    """For forecasts: the frames of an anchor all come from one run, and the axis is its leads."""

    def __init__(
        self, runs: Runs, leads: Array, held: Array, match: Match, tolerance: int | None
    ) -> None:
        """`held` is (step, lead), for all steps of the store."""
        own = np.flatnonzero(held.any(axis=0)) if held.any() else np.zeros(1, np.int64)
        super().__init__(Stamps(TimeAxis(leads[own], 1000, "standard"), own), match, tolerance)
        self._runs, self._starts = runs, runs.starts.axis.in_microseconds
        self._held, self._lead_count = held[:, own], len(leads)

    def runs(self, anchors: Array) -> tuple[Array, Array]:
        newest = np.maximum(self._starts.steps_before(anchors - self._runs.delay + 1) - 1, 0)
        return self._starts.ticks.take(newest), self._runs.starts.store_steps(newest)

    def find(self, anchors: Array, wanted: Array) -> Found:
        origin, run = self.runs(anchors)
        is_there, lead = self._match(wanted - origin, run)
        is_there &= (origin <= anchors - self._runs.delay) & self._held[run, lead]
        return Found(is_there, lead, origin, run)

    def holds(self, found: Found, first: Array, *, between: bool) -> Array:
        is_held: Array = self._held[found.run, first]
        if between:
            counts = self._counts[found.run, found.step] - self._counts[found.run, first]
            is_held &= counts == found.step - first
        return is_held

    def fields(self, found: Found, steps: Array) -> Array:
        first_of_run = np.expand_dims(found.run, -1) * self._lead_count
        return np.asarray(first_of_run + self._stamps.store_steps(steps))

    def every_frame(self, start: int, end: int) -> tuple[Array, Array]:
        starts = self._starts.ticks[slice(*np.searchsorted(self._starts.ticks, [start, end]))]
        valid = np.add.outer(starts, self.axis.ticks).ravel()
        return np.repeat(starts + self._runs.delay, len(self.axis)), valid

    @property
    def reach(self) -> tuple[int, int]:
        first, last = super().reach
        return int(self._starts.ticks[0]) + first, int(self._starts.ticks[-1]) + last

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
