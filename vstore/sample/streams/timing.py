"""When a stream has its frames, variable by variable and member by member. In microseconds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from vstore.errors import UsageError
from vstore.sample.stamps import (
    Stamps,
    held_fields,
    stamps_at,
    stamps_of_all,
    stamps_of_any,
)
from vstore.sample.streams.matching import Found, Match, Matcher, Rule, RunMatcher
from vstore.sample.streams.offsets import NEVER, Offsets, steady_cadence
from vstore.sample.streams.parts import Part
from vstore.sample.streams.selection import Selection
from vstore.schema.coverage import has_place
from vstore.schema.timeaxis import TimeAxis
from vstore.schema.values import Array

type Limits = tuple[int, int]
"""The [start, end) within which all that a sample reads must lie."""
ALWAYS: Limits = (NEVER // 2, -NEVER)
_FRAMES_AT_ONCE = 1 << 16


@dataclass(frozen=True, eq=False)
class Timing:
    selection: Selection
    parts: Sequence[Part]
    """Those that are stored along time."""
    at: Offsets
    match: Match
    tolerance: int | None
    delay: int
    counted_in: Sequence[str]
    """The variables whose stamps are the stream's, and whose steps an `int` counts."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @cached_property
    def leads(self) -> Array | None:
        group = self.selection.group
        leads = group.snapshot.catalog.groups[group.group].leads
        return np.array(leads, np.int64) // 1000 if leads and self.parts else None

    @cached_property
    def lead_axis(self) -> TimeAxis:
        """The leads that any of the variables has."""
        assert self.leads is not None
        group, held = self.selection.group, np.zeros(len(self.leads), bool)
        for part in (part for part in self.parts if part.lead):
            places = ({str(part.lead): lead} for lead in range(len(held)))
            held |= [has_place(group.variables[part.name], place) for place in places]
        return TimeAxis(self.leads[held] if held.any() else self.leads, 1000, "standard")

    @cached_property
    def stamps(self) -> Stamps:
        """Those of any of the variables; for forecasts, the starts of the runs."""
        return stamps_of_any(self.selection.group, self.counted_in)

    @cached_property
    def steps_axis(self) -> TimeAxis:
        """The stamps that all the variables have."""
        selection = self.selection
        if self.leads is not None:
            return self.stamps.axis.in_microseconds
        own = [(part.name, part.spans(None)) for part in self.parts if not selection.draws_member]
        others = set(self.counted_in) - {part.name for part in self.parts}
        whole = [(name, selection.spans) for name in self.counted_in if name in others]
        if not own and not whole:
            return self.stamps.axis.in_microseconds
        return stamps_of_all(selection.group, [*own, *whole]).axis.in_microseconds

    def resolved(self, offsets: Offsets) -> Offsets:
        """With durations for steps where that means the same, since they are quicker."""
        if not offsets.counts_steps:
            return offsets
        if self.leads is None:
            cadence = steady_cadence(self.steps_axis)
        elif not (cadence := steady_cadence(self.lead_axis)):
            raise UsageError("The leads are not evenly spaced: give durations, not steps.")
        return offsets.as_durations(cadence) if cadence else offsets

    @cached_property
    def _offsets(self) -> Offsets:
        return self.resolved(self.at)

    @property
    def _counting_axis(self) -> TimeAxis | None:
        return self.steps_axis if self._offsets.counts_steps else None

    def wanted(self, anchors: Array) -> Array:
        """The time of each frame, as (frame, anchor)."""
        return self._offsets.apply(anchors, self._counting_axis)

    def steps_reduced(self, part: Part) -> int:
        """About how many fields make one frame of a sum, a mean or a maximum; otherwise 0."""
        over = part.treatment.over
        if over is None or part.treatment.reduce == "diff":
            return 0
        axis = self.stamps.axis.in_microseconds if self.leads is None else self.lead_axis
        return min(len(axis), over.amount // (1 if over.in_steps else max(1, axis.cadence)))

    @cached_property
    def members(self) -> Sequence[int | None]:
        """The indices that may be drawn."""
        selection = self.selection
        if not selection.draws_member:
            return [None]
        return range(*selection.spans[str(selection.member_dim)])

    def _matcher(self, part: Part, member: int | None, known: dict[Any, Matcher]) -> Matcher:
        group, treatment, spans = self.selection.group, part.treatment, part.spans(member)
        rule = Rule(self.match, self.tolerance, treatment.over, treatment.reduce == "diff")
        held = held_fields(group, part.name, spans, part.lead)
        if not held.any() and member is None:
            raise UsageError(f"No step holds all of {', '.join(part.channels)}. Choose fewer.")
        if self.leads is not None and part.lead:
            held = held & np.isin(np.arange(len(self.leads)), range(*spans[part.lead]))
        key = rule, held.shape, np.packbits(held).tobytes()
        if key not in known:
            if self.leads is None:
                known[key] = Matcher(stamps_at(group, held), rule)
            else:
                # A variable without leads is the analysis from which the run starts.
                leads = self.leads if part.lead else np.zeros(1, np.int64)
                by_lead = held.reshape(len(held), -1)
                known[key] = RunMatcher(self.stamps, self.delay, leads, by_lead, rule)
        return known[key]

    @cached_property
    def matchers(self) -> dict[int | None, list[Matcher]]:
        """For each member that holds every part, one a part; the same one where they are alike."""
        known: dict[Any, Matcher] = {}
        return {
            member: [self._matcher(part, member, known) for part in self.parts]
            for member in self.members
            if member is None or all(self._is_held(part, member) for part in self.parts)
        }

    def _is_held(self, part: Part, member: int) -> bool:
        group = self.selection.group
        return bool(held_fields(group, part.name, part.spans(member), part.lead).any())

    def find(self, anchors: Array) -> Iterator[tuple[int | None, list[tuple[Matcher, Found]]]]:
        """For each member, the frames of each part."""
        wanted, found = self.wanted(anchors), dict[Matcher, Found]()
        for member, matchers in self.matchers.items():
            for matcher in matchers:
                if matcher not in found:
                    found[matcher] = matcher.find(anchors, wanted)
            yield member, [(matcher, found[matcher]) for matcher in matchers]

    def available(self, anchors: Array, limits: Limits | None = None) -> Array:
        """Whether all frames of rising anchors are there, as (member, anchor)."""
        available = np.zeros((len(self.members), len(anchors)), bool)
        judged: dict[Matcher | None, Array] = {}
        for member, matchers in self.matchers.items():
            own: list[Matcher | None] = [*dict.fromkeys(matchers)] or [None]
            for matcher in own:
                if matcher not in judged:
                    judged[matcher] = self._has_frames(matcher, anchors, limits)
            available[self.members.index(member)] = np.all([judged[m] for m in own], axis=0)
        return available

    def _has_frames(self, matcher: Matcher | None, anchors: Array, limits: Limits | None) -> Array:
        # In forecasts, the frame at some time differs with the anchor's run.
        if self.leads is None and (lattice := self._offsets.lattice(anchors, self._counting_axis)):
            times = lattice.times
            return lattice.all_frames(_is_there(matcher, times, times[None], limits))
        length = max(1, _FRAMES_AT_ONCE // len(self.at))
        blocks = (anchors[at : at + length] for at in range(0, len(anchors), length))
        return np.concatenate([_is_there(matcher, own, self.wanted(own), limits) for own in blocks])

    @property
    def anchor_range(self) -> tuple[int, int]:
        """The first and the last stamp, or times beyond them that may still have their frames."""
        first, last = self.stamps.axis.in_microseconds.ticks[[0, -1]].tolist()
        reaches = [matcher.reach for own in self.matchers.values() for matcher in own]
        if not reaches or self._offsets.counts_steps:
            return first, last
        ahead = self.wanted(np.zeros(1, np.int64))
        earliest = min(low for low, _ in reaches) - int(ahead.min())
        latest = max(high for _, high in reaches) - int(ahead.max())
        return min(first, earliest), max(last, latest)


def _is_there(
    matcher: Matcher | None, anchors: Array, wanted: Array, limits: Limits | None
) -> Array:
    """For each anchor. Static fields and forcings need no matcher."""
    if matcher is None:
        return _within(wanted, wanted, limits or ALWAYS)
    found = matcher.find(anchors, wanted)
    is_there: Array = found.is_there.all(axis=0)
    if limits is not None:
        first, last = (matcher.times(found, steps) for steps in (found.first, found.last))
        is_there &= _within(first, last, limits)
    return is_there


def _within(first: Array, last: Array, limits: Limits) -> Array:
    return np.asarray((first.min(axis=0) >= limits[0]) & (last.max(axis=0) < limits[1]))
