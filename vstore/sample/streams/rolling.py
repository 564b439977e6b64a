"""Reductions over the stamps in (t - over, t], for variables whose periods are unknown."""

from functools import cached_property

import numpy as np

from vstore.sample.sources.base import Frames
from vstore.sample.sources.stored import Reduction
from vstore.sample.streams import offsets
from vstore.sample.streams.matching import Found, Matcher, RunMatcher
from vstore.schema.cadences import alike
from vstore.schema.values import Array


class Rolling:
    """A frame needs every stamp that is due in its interval, or both ends for a difference."""

    def __init__(self, matcher: Matcher, reduction: Reduction) -> None:
        self._matcher, self._axis, self._over = matcher, matcher.axis, reduction.over
        self._along_leads = isinstance(matcher, RunMatcher)
        self._is_sum, self._is_difference = reduction.method == "sum", reduction.method == "diff"

    @cached_property
    def _sparse_cadence(self) -> int:
        """The cadence of an axis with so many gaps that they pass for its cadence, or else 0."""
        axis = self._axis
        if len(axis) < 2 or len(axis.periods) > 1 or (self._is_sum and self._along_leads):
            return 0
        finest = self._matcher.finest
        if finest >= axis.cadence and axis.is_regular:
            return 0
        distances = np.diff(axis.ticks)
        is_common = 8 * np.count_nonzero(distances == finest) >= len(distances)
        return finest if is_common and not (distances % finest).any() else 0

    @cached_property
    def _off_cadence(self) -> Array:
        """The steps that follow the one before at another cadence than the main one.

        Their amounts may cover another length of time, so they are never added up.
        """
        axis = self._axis
        if not self._is_sum or self._sparse_cadence:
            return np.zeros(0, np.int64)
        # A wide distance is a gap only among regular stamps. Leads just grow further apart.
        has_gaps = axis.is_regular and not self._along_leads
        if has_gaps and len(axis.periods) == 1 and alike(self._matcher.finest, axis.cadence):
            return np.zeros(0, np.int64)
        distances = np.diff(axis.ticks)
        is_off = ~alike(distances, axis.cadence) & ((distances < axis.cadence) | (not has_gaps))
        for period in axis.periods:
            is_off[period.first : period.last] |= not alike(period.cadence, axis.cadence)
        return np.flatnonzero(np.concatenate([is_off[:1], is_off]))

    def _first_step(self, last: Array) -> tuple[Array, Array]:
        """The first step that a frame reads, and whether all that it needs are stored."""
        axis, over, is_difference = self._axis, self._over, self._is_difference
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

    def _unbroken(self) -> tuple[Array, Array]:
        """The quick answer for most steps of a long archive: those that follow no gap."""
        axis, over, finest = self._axis, self._over, self._matcher.finest
        ticks, is_whole = axis.ticks, np.zeros(len(axis), bool)
        count, rest = (over.amount, 0) if over.in_steps else divmod(over.amount, finest)
        if not rest and count < len(ticks) and len(axis.periods) == 1 and axis.cadence == finest:
            is_whole[count:] = ticks[count:] - ticks[:-count] == count * finest
        first = 0 if self._is_difference else 1
        return np.arange(first - count, first - count + len(ticks)), is_whole

    @cached_property
    def _table(self) -> tuple[Array, Array]:
        """For each step, the first step of the frame that ends there and whether it is whole."""
        first, is_whole = self._unbroken()
        others = np.flatnonzero(~is_whole)
        first[others], is_whole[others] = self._first_step(others)
        if len(off := self._off_cadence):
            is_whole &= off.searchsorted(first) == off.searchsorted(np.arange(len(first)), "right")
        return first, is_whole

    def _find(self, anchors: Array, wanted: Array) -> tuple[Found, Array]:
        found = self._matcher.find(anchors, wanted)
        return found, self._table[0].take(found.step)

    def available(self, anchors: Array, wanted: Array) -> Array:
        found, first = self._find(anchors, wanted)
        is_held = self._matcher.holds(found, first, between=not self._is_difference)
        return np.asarray(found.is_there & self._table[1].take(found.step) & is_held)

    def extents(self, anchors: Array, wanted: Array) -> tuple[Array, Array]:
        found, first = self._find(anchors, wanted)
        return self._matcher.times(found, first), self._matcher.times(found, found.step)

    def frames(self, anchors: Array, wanted: Array) -> Frames:
        found = self._matcher.find(anchors, wanted)
        first, last = self._first_step(found.step)[0][..., None], found.step[..., None]
        if self._is_difference:
            steps = np.concatenate([last, first], axis=-1)
            weights = np.broadcast_to([1.0, -1.0], steps.shape)
        else:
            steps = first + np.arange(int((last - first).max(initial=0)) + 1)
            weights = (steps <= last).astype(float)
        fields = np.where(weights != 0, self._matcher.fields(found, np.minimum(steps, last)), -1)
        return Frames(self._matcher.times(found, found.step), found.origin, fields, weights)

    def every_frame(self, start: int, end: int) -> tuple[Array, Array]:
        return self._matcher.every_frame(start, end)

    @property
    def reach(self) -> tuple[int, int]:
        return self._matcher.reach

    def why_lacking(self, name: str) -> str | None:
        if not len(self._off_cadence) and not (self._is_sum and self._sparse_cadence):
            return None
        cadence = offsets.describe(self._sparse_cadence or self._axis.cadence)
        return (
            f"The files of {name} name no periods, so it is summed only where it has its main "
            f"cadence of {cadence}. `vstore build --accumulated` declares them."
        )
