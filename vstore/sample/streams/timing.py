"""When a stream has its frames, variable by variable and member by member. In microseconds."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from vstore.errors import UsageError
from vstore.sample.sources.base import Frames, Source
from vstore.sample.sources.stored import Stored
from vstore.sample.stamps import Stamps, held_fields, stamps_at, stamps_of_all, stamps_of_any
from vstore.sample.streams import offsets
from vstore.sample.streams.intervals import Intervals, method_by_periods, period_table
from vstore.sample.streams.matching import FrameFinder, Matcher, RunMatcher, Runs
from vstore.sample.streams.offsets import NEVER, Offsets, steady_cadence
from vstore.sample.streams.rolling import Rolling
from vstore.sample.streams.selection import Selection, is_timed
from vstore.sample.streams.spec import StreamSpec
from vstore.schema.coverage import has_place
from vstore.schema.timeaxis import TimeAxis
from vstore.schema.values import Array

_NOW = Offsets.parse("0h")
_FRAMES_AT_ONCE = 1 << 16


class Timing:
    """Finds the fields for all nodes below `source` that read a variable along time."""

    def __init__(self, spec: StreamSpec, selection: Selection, source: Source) -> None:
        self._spec, self._selection, self._archive = spec, selection, selection.archive
        self.at, archive = spec.at or _NOW, selection.archive
        self.timed = [node for node in source.walk() if isinstance(node, Stored) and node.is_timed]
        names = [*spec.beside, *(node.name for node in self.timed)]
        self._counted_in = list(dict.fromkeys(n for n in names if is_timed(archive, n)))
        self._counted_in = self._counted_in or list(spec.defaults)
        leads = archive.snapshot.catalog.groups[archive.group].leads
        self.leads: Array | None = None
        if leads and self.timed:
            self.leads = np.array(leads, np.int64) // 1000
        self._methods = {node: self._method_by_periods(node) for node in self.timed}

    @cached_property
    def lead_axis(self) -> TimeAxis:
        """The leads that any of the variables has."""
        assert self.leads is not None
        held = np.zeros(len(self.leads), bool)
        for node in (node for node in self.timed if node.lead_dim):
            variable, lacking = self._archive.variables[node.name], np.flatnonzero(~held).tolist()
            held[lacking] = [has_place(variable, {str(node.lead_dim): lead}) for lead in lacking]
        return TimeAxis(self.leads[held] if held.any() else self.leads, 1000, "standard")

    @cached_property
    def stamps(self) -> Stamps:
        """Those of any of the variables; for forecasts, the starts of the runs."""
        return stamps_of_any(self._archive, self._counted_in)

    @cached_property
    def steps_axis(self) -> TimeAxis:
        """The stamps that all the variables have. An `int` counts these."""
        selection, read = self._selection, {node.name for node in self.timed}
        parts = [] if selection.draws_member else [(n.name, n.spans(None)) for n in self.timed]
        parts += [(name, selection.spans) for name in self._counted_in if name not in read]
        if self.leads is not None or not parts:
            return self.stamps.axis.in_microseconds
        return stamps_of_all(self._archive, parts).axis.in_microseconds

    def resolved(self, given: Offsets) -> Offsets:
        """With durations for steps where that means the same, since they are quicker."""
        if not given.counts_steps:
            return given
        if self.leads is None:
            cadence = steady_cadence(self.steps_axis)
        elif not (cadence := steady_cadence(self.lead_axis)):
            raise UsageError("The leads are not evenly spaced: give durations, not steps.")
        return given.as_durations(cadence) if cadence else given

    @cached_property
    def _offsets(self) -> Offsets:
        return self.resolved(self.at)

    def wanted(self, anchors: Array) -> Array:
        """The time of each frame, as (anchor, frame)."""
        return self._offsets.apply(anchors, self.steps_axis if self._offsets.counts_steps else None)

    def fields_per_frame(self, node: Stored) -> int:
        """About how many fields make one frame."""
        if node.reduction is None:
            return 1
        if node.reduction.method == "diff":
            return 2
        over = node.reduction.over
        axis = self.stamps.axis.in_microseconds if self.leads is None else self.lead_axis
        return min(len(axis), -(-over.amount // (1 if over.in_steps else max(1, axis.cadence))))

    @cached_property
    def members(self) -> Sequence[int | None]:
        """The indices that may be drawn."""
        selection = self._selection
        return (
            range(*selection.spans[str(selection.member_dim)]) if selection.draws_member else [None]
        )

    def _method_by_periods(self, node: Stored) -> str | None:
        if node.reduction is None or (table := period_table(self._archive, node.name)) is None:
            return None
        return method_by_periods(
            node.name, table, node.reduction.method, has_runs=bool(node.lead_dim)
        )

    def _held(self, node: Stored, member: int | None) -> Array:
        """By step, and for forecasts by lead: whether all channels of a node are stored."""
        spans = node.spans(member)
        held = held_fields(self._archive, node.name, spans, node.lead_dim)
        if node.lead_dim:
            held = held & np.isin(np.arange(held.shape[1]), range(*spans[node.lead_dim]))
        if not held.any() and member is None:
            names = ", ".join(channel.name for channel in node.channels)
            raise UsageError(f"No step holds all of {names}. Choose fewer.")
        return held

    def _finder(self, node: Stored, held: Array) -> FrameFinder:
        """Variables, members and streams that are stored alike share one, and its tables."""
        archive, spec, method = self._archive, self._spec, self._methods[node]
        rule = spec.match, spec.tolerance
        runs = None if self.leads is None else Runs(self.stamps, spec.delay)

        def match_ends(ends: Array, held_ends: Array) -> Matcher:
            if runs is None:
                return Matcher(Stamps(TimeAxis(ends, 1000, archive.axis.calendar), None), *rule)
            return RunMatcher(runs, ends, held_ends, *rule)

        def make() -> FrameFinder:
            if method and node.reduction and (table := period_table(self._archive, node.name)):
                return Intervals(table, held, replace(node.reduction, method=method), match_ends)
            if runs is None or self.leads is None:
                matcher = Matcher(stamps_at(archive, held), *rule)
            else:
                # A variable without leads is the analysis from which the run starts.
                leads = self.leads if node.lead_dim else np.zeros(1, np.int64)
                matcher = RunMatcher(runs, leads, held.reshape(len(held), -1), *rule)
            return Rolling(matcher, node.reduction) if node.reduction else matcher

        periods = archive.variables[node.name].periods if method else None
        stored = held.shape, np.packbits(held).tobytes(), periods, runs
        return archive.cached(("frames", stored, rule, node.reduction), make)

    @cached_property
    def finders(self) -> dict[int | None, list[FrameFinder]]:
        """For each member that has all the variables, one for each node of `timed`."""
        found = {}
        for member in self.members:
            own = []
            for node in self.timed:
                if not (held := self._held(node, member)).any():
                    break
                own.append(self._finder(node, held))
            else:
                found[member] = own
        return found

    @cached_property
    def _groups(self) -> dict[tuple[FrameFinder, ...], list[int]]:
        """The distinct finders of a member, and the rows of all members that have the same."""
        groups: dict[tuple[FrameFinder, ...], list[int]] = {}
        for member, own in self.finders.items():
            groups.setdefault(tuple(dict.fromkeys(own)), []).append(self.members.index(member))
        return groups

    def _pieces(self, anchors: Array, given: Offsets) -> Iterator[tuple[slice, Array, Array]]:
        """Wanted times come as (frame, anchor), since NumPy is slow along a short last axis."""
        axis = self.steps_axis if given.counts_steps else None
        length = max(1, _FRAMES_AT_ONCE // len(given))
        for piece in (slice(at, at + length) for at in range(0, len(anchors), length)):
            yield piece, anchors[piece], given.apply(anchors[piece], axis).T

    def available(self, anchors: Array) -> Array:
        """Whether all frames are there, as (member, anchor)."""
        available = np.zeros((len(self.members), len(anchors)), bool)
        for finders, rows in self._groups.items():
            is_there = np.ones(len(anchors), bool)
            for finder in finders or [None]:
                is_there &= self._has_frames(finder, anchors)
            available[rows] = is_there
        return available

    def _has_frames(self, finder: FrameFinder | None, anchors: Array) -> Array:
        is_there, doubtful = np.zeros(len(anchors), bool), np.arange(len(anchors))
        if isinstance(finder, Matcher) and self.leads is None and not self._offsets.counts_steps:
            is_there = finder.has_no_gap(anchors, self.wanted(np.zeros(1, np.int64)))
            doubtful = np.flatnonzero(~is_there)
        for piece, own, wanted in self._pieces(anchors[doubtful], self._offsets):
            found = finder.available(own, wanted) if finder else wanted > NEVER // 2
            is_there[doubtful[piece]] = found.all(axis=0)
        return is_there

    def extent(self, anchors: Array) -> tuple[Array, Array]:
        """The stamps of the first and the last field that is read, each as (member, anchor)."""
        is_one = len(self._groups) == 1
        first, last = np.zeros((2, 1 if is_one else len(self.members), len(anchors)), np.int64)
        # A stamp in the middle of its period matches a later field than the times after it do.
        is_ordered = self._spec.match == "exact" or not any(self._methods.values())
        given = self._offsets.outermost() if is_ordered else self._offsets
        for piece, own, wanted in self._pieces(anchors, given):
            for finders, rows in self._groups.items():
                starts, ends = _extents(finders, own, wanted)
                at = 0 if is_one else rows
                first[at, piece], last[at, piece] = starts.min(axis=0), ends.max(axis=0)
        shape = len(self.members), len(anchors)
        return np.broadcast_to(first, shape), np.broadcast_to(last, shape)

    def frame_extents(self, anchors: Array) -> tuple[Array, Array]:
        """The same for each frame, as (anchor, frame), over all members that have that frame."""
        wanted = self.wanted(anchors)
        if len(self._groups) == 1:
            return _extents(next(iter(self._groups)), anchors[:, None], wanted)
        first, last = np.full(wanted.shape, -NEVER), np.full(wanted.shape, NEVER)
        for finders in self._groups:
            has = np.all([finder.available(anchors[:, None], wanted) for finder in finders], axis=0)
            starts, ends = _extents(finders, anchors[:, None], wanted)
            np.minimum(first, starts, out=first, where=has)
            np.maximum(last, ends, out=last, where=has)
        return first, last

    def frames(self, anchors: Array, wanted: Array, members: Array | None) -> dict[Source, Frames]:
        """The fields of each node for some items, whose `members` are indices of the dimension."""
        anchors, found = anchors[:, None], dict[tuple[FrameFinder, ...], Frames]()
        drawn = [None] if members is None else np.unique(members).tolist()
        by_node = list(zip(*(self.finders[member] for member in drawn), strict=True))
        for finders in dict.fromkeys(by_node):
            if len(set(finders)) == 1:
                found[finders] = finders[0].frames(anchors, wanted)
            else:
                items = [np.flatnonzero(members == member) for member in drawn]
                parts = (
                    f.frames(anchors[i], wanted[i]) for f, i in zip(finders, items, strict=True)
                )
                found[finders] = _joined(list(parts), items, wanted.shape)
        return dict(zip(self.timed, map(found.__getitem__, by_node), strict=True))

    @property
    def anchor_range(self) -> tuple[int, int]:
        """The first and the last stamp, or times beyond them that may still have their frames."""
        first, last = self.stamps.axis.in_microseconds.ticks[[0, -1]].tolist()
        reaches = [finder.reach for finders in self._groups for finder in finders]
        if not reaches or self._offsets.counts_steps:
            return first, last
        ahead = self.wanted(np.zeros(1, np.int64))
        earliest = min(low for low, _ in reaches) - int(ahead.min())
        latest = max(high for _, high in reaches) - int(ahead.max())
        return min(first, earliest), max(last, latest)

    def holdings(self) -> str:
        """What the store has, for a message."""
        axis = self.stamps.axis
        covered = f"({axis.describe_cadence()}) cover {axis.describe_range()}"
        if self.leads is None:
            return f"Its stamps {covered}."
        first, last = map(offsets.describe, self.lead_axis.ticks[[0, -1]].tolist())
        return f"Its runs {covered}, with leads from {first} to {last}."

    def why_lacking(self) -> str | None:
        finders = next(iter(self.finders.values()), [])
        named = dict(zip(reversed(finders), reversed(self.timed), strict=False))
        reasons = (finder.why_lacking(node.name) for finder, node in reversed(named.items()))
        return " ".join(filter(None, reasons)) or None


def _extents(finders: Sequence[FrameFinder], anchors: Array, wanted: Array) -> tuple[Array, Array]:
    """Static fields and forcings have no finder, and are at the wanted time."""
    (first, last), *others = [f.extents(anchors, wanted) for f in finders] or [(wanted, wanted)]
    for starts, ends in others:
        first, last = np.minimum(first, starts), np.maximum(last, ends)
    return first, last


def _joined(parts: Sequence[Frames], items: Sequence[Array], shape: tuple[int, ...]) -> Frames:
    terms = max(part.fields.shape[-1] for part in parts)
    times, run_starts = np.zeros((2, *shape), np.int64)
    fields, weights = np.full((*shape, terms), -1), np.zeros((*shape, terms))
    for part, own in zip(parts, items, strict=True):
        count = part.fields.shape[-1]
        times[own], run_starts[own], fields[own, :, :count], weights[own, :, :count] = part
    return Frames(times, run_starts, fields, weights)
