"""Reductions over (t - over, t] from fields whose periods are known. Times are microseconds.

An interval is made by walking back from its end, period by period. If the last period begins too
early, as a running total does, the stored period that covers just the excess is subtracted.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from vstore.errors import UsageError, counted
from vstore.read.archive import Archive
from vstore.sample.sources.base import Frames
from vstore.sample.sources.stored import Reduction
from vstore.sample.streams import offsets
from vstore.sample.streams.errors import listed
from vstore.sample.streams.matching import Found, Matcher
from vstore.schema.cadences import alike
from vstore.schema.periods import UNKNOWN, PeriodTable
from vstore.schema.values import Array

_NOUNS = {"sum": "totals", "mean": "means", "max": "maxima", "min": "minima"}


def period_table(archive: Archive, name: str) -> PeriodTable | None:
    periods, leads = (
        archive.variables[name].periods,
        archive.snapshot.catalog.groups[archive.group].leads,
    )
    if periods is None or (leads and not archive.dimensions(name).lead):
        return None
    return archive.cached(("periods", periods), lambda: periods.table(archive.axis, leads))


def holds_totals(archive: Archive, name: str) -> bool:
    """Whether a variable's amounts come from subtracting running totals."""
    table = period_table(archive, name)
    if table is None or table.statistic != "sum":
        return False
    return _is_running(table, has_runs=bool(archive.dimensions(name).lead))


def _is_running(table: PeriodTable, *, has_runs: bool) -> bool:
    """Whether periods grow from a common start, as those of a total since the run's start do."""
    if has_runs:
        starts = np.where(_covers_time(table.rows), table.rows[..., 0] + table.leads, UNKNOWN)
        if (starts[starts != UNKNOWN] == 0).all():
            return True
    else:
        covers = _covers_time(table.rows)[table.row_of_step, 0]
        starts = table.bounds(np.flatnonzero(covers))[0][None]
    starts = np.sort(starts, axis=1)
    return bool(((starts[:, 1:] == starts[:, :-1]) & (starts[:, 1:] != UNKNOWN)).any())


def _covers_time(offsets: Array) -> Array:
    return np.asarray((offsets[..., 0] != UNKNOWN) & (offsets[..., 0] < offsets[..., 1]))


def method_by_periods(name: str, table: PeriodTable, method: str, *, has_runs: bool) -> str | None:
    """How periods serve a reduction; None if it goes by the stamps. Refuses what makes no sense."""
    statistic = table.statistic
    if not _covers_time(table.rows).any():
        return None
    if method == statistic:
        return method
    if _is_running(table, has_runs=has_runs):
        if (method, statistic) == ("diff", "sum"):
            return "sum"
        way_out = f"reduce={statistic!r}" if statistic in ("sum", "mean", "max") else "no reduce"
        raise UsageError(
            f"{name} holds running {_NOUNS.get(statistic, 'values')}, whose {method} describes no "
            f"interval. Give it {way_out}."
        )
    if (method, statistic) == ("diff", "sum") and has_runs:
        raise UsageError(
            f"{name} holds the amount of each period and no running total, so its diff is no "
            "amount. Give reduce='sum'."
        )
    return None if method == "diff" else method


class _Stretches(NamedTuple):
    """For some of the frames that were asked for: neighbouring fields that count with one sign."""

    frames: Array
    first: Array
    last: Array
    sign: int = 1


class Intervals:
    """Finds frames by the ends of their periods.

    Runs with the same periods share a *row*, and valid time is one row. The usable fields of all
    rows lie in flat arrays in the order of their ends, each row shifted clear of the others.
    """

    def __init__(
        self,
        table: PeriodTable,
        held: Array,
        reduction: Reduction,
        make_matcher: Callable[[Array, Array], Matcher],
    ) -> None:
        """`held` is (step, lead) for forecasts, and else has one axis.

        `make_matcher` takes rising ends, and which of them each run holds.
        """
        self._method, self._over, self._statistic = (
            reduction.method,
            reduction.over,
            table.statistic,
        )
        self._lead_count = held.shape[1] if held.ndim == 2 else 0
        if self._lead_count:
            kinds = np.column_stack([table.row_of_step, np.packbits(held, axis=1)])
            _, steps, inverse = np.unique(kinds, axis=0, return_index=True, return_inverse=True)
            self._row_of_run, held = inverse.ravel(), held[steps]
            stamps, bounds = table.leads, table.rows[table.row_of_step[steps]]
        else:
            self._row_of_run, held = np.zeros(1, np.int64), held[None]
            stamps, bounds = table.stamps, table.rows[table.row_of_step, 0][None]
        self._unknown_count = int(np.count_nonzero(held & (bounds[..., 0] == UNKNOWN)))
        rows, self._columns = np.nonzero(self._usable(held, bounds, stamps))
        starts, ends = (
            stamps[self._columns] + bounds[rows, self._columns, side] for side in (0, 1)
        )
        self._stamps, self._rows = stamps[self._columns], rows
        self._row_length = 0
        if self._lead_count:
            self._row_length = 4 * int(np.abs([starts, ends, self._stamps]).max())
        self._starts, self._ends = (times + rows * self._row_length for times in (starts, ends))
        distinct = np.unique(ends) if self._lead_count else ends
        self._field_at = np.full((len(held), len(distinct)), -1)
        self._field_at[rows, distinct.searchsorted(ends)] = np.arange(len(ends))
        self._matcher = make_matcher(distinct, (self._field_at >= 0)[self._row_of_run])
        self._slack = min(self._matcher.axis.wobble, int((ends - starts).min()) // 4)

    def _usable(self, held: Array, bounds: Array, stamps: Array) -> Array:
        usable = held & _covers_time(bounds)
        lengths = bounds[..., 1] - bounds[..., 0]
        if {self._method, self._statistic} != {"sum"} and "sum" in (self._method, self._statistic):
            # Means of unlike lengths have no sum, and such amounts have no mean or maximum.
            known = np.sort(lengths[usable])
            usable &= alike(lengths, known[(len(known) - 1) // 2]) if len(known) else False
        ends = np.where(usable, stamps + bounds[..., 1], UNKNOWN)
        usable[:, 1:] &= ends[:, 1:] > np.maximum.accumulate(ends, axis=1)[:, :-1]
        if not usable.any():
            raise UsageError("None of the fields that it asks for names its period. Choose others.")
        return np.asarray(usable)

    def _ending_at(self, times: Array) -> Array:
        """The field that ends at each time, or -1."""
        fields = self._ends.searchsorted(times - self._slack)
        return np.where(self._is_at(self._ends.take(fields, mode="clip"), times), fields, -1)

    def _is_at(self, times: Array, others: Array) -> Array:
        return np.asarray(np.abs(times - others) <= self._slack)

    @cached_property
    def _gaps(self) -> Array:
        """From the end of the field before each one to its start; negative where they overlap."""
        return np.concatenate([[-UNKNOWN], self._starts[1:] - self._ends[:-1]])

    @cached_property
    def _heads(self) -> Array:
        """For each field, the first of those that lie back to back up to it."""
        is_head = np.abs(self._gaps) > self._slack
        return np.maximum.accumulate(np.where(is_head, np.arange(len(is_head)), 0))

    @cached_property
    def _is_tiled(self) -> bool:
        """Whether periods mostly lie back to back and never overlap, so that each is one step."""
        gaps = self._gaps[1:][np.diff(self._rows) == 0]
        return bool((gaps >= -self._slack).all() and 2 * (gaps <= self._slack).sum() >= len(gaps))

    def _interval_starts(self, last: Array) -> Array:
        """For the intervals that end with these fields; `UNKNOWN` if there is no such time."""
        over, axis = self._over, self._matcher.axis
        if not over.in_steps:
            return np.asarray(self._ends[last] - over.amount)
        if self._is_tiled:
            first = last - over.amount + 1
            return np.where(first >= self._heads[last], self._starts[np.maximum(first, 0)], UNKNOWN)
        shift = self._rows[last] * self._row_length
        positions = axis.positions_of(axis.steps_before(self._ends[last] - shift)) - over.amount
        # Steps before the first end are as long as the one just before it.
        step = int(axis.ticks[0]) - axis.span[0] + 1
        before = np.clip(positions, UNKNOWN // 2 // step, 0) * step
        return np.asarray(axis.ticks_at(np.maximum(positions, 0)) + before + shift)

    def _walk(self, last: Array, is_whole: Array) -> Iterator[_Stretches]:
        """The fields of the intervals that end with `last`. Marks those that they make up."""
        floors = self._interval_starts(last)
        frames = np.flatnonzero((floors != UNKNOWN) & (floors + self._slack < self._ends[last]))
        last, floors = last[frames], floors[frames]
        if self._method == "max":
            first, is_whole[frames] = self._covering(last, floors)
            yield _Stretches(frames, first, last)
            return
        while len(frames):
            first = np.maximum(
                self._heads[last], self._ends.searchsorted(floors + self._slack, "right")
            )
            yield _Stretches(frames, first, last)
            reached = self._starts[first]
            is_whole[frames] = self._is_at(reached, floors)
            if self._method == self._statistic:
                early = np.flatnonzero(reached < floors - self._slack)
                excess = self._ending_at(floors[early])
                fits = (excess >= 0) & self._is_at(self._starts[excess], reached[early])
                is_whole[frames[early[fits]]] = True
                yield _Stretches(frames[early[fits]], excess[fits], excess[fits], -1)
            late = np.flatnonzero(reached > floors + self._slack)
            last = self._ending_at(reached[late])
            frames, floors, last = (own[last >= 0] for own in (frames[late], floors[late], last))

    @cached_property
    def _reaches(self) -> tuple[Array, Array]:
        """By field: the earliest start from there on, and the holes before it."""
        return np.minimum.accumulate(self._starts[::-1])[::-1], np.cumsum(self._gaps > self._slack)

    def _covering(self, last: Array, floors: Array) -> tuple[Array, Array]:
        """For a maximum, periods may overlap: the first field, and whether they leave no hole."""
        earliest, holes = self._reaches
        first = np.clip(earliest.searchsorted(floors + self._slack, "right") - 1, 0, last)
        return first, self._is_at(earliest[first], floors) & (holes[first] == holes[last])

    @cached_property
    def _table(self) -> tuple[Array, Array]:
        """For the frame that ends with each field: its first field, and whether it is whole.

        A total holds what the shorter ones within it hold. They count although they are not read,
        or a split would let both of its parts have the same hours of rain.
        """
        last = np.arange(len(self._ends))
        first = self._ends.searchsorted(self._interval_starts(last) + self._slack, "right")
        first, is_whole = np.minimum(first, last), np.zeros(len(last), bool)
        for stretches in self._walk(last, is_whole):
            first[stretches.frames] = np.minimum(first[stretches.frames], stretches.first)
        return first, is_whole

    @cached_property
    def _middles(self) -> tuple[Array, Array]:
        """The stamps that lie inside their own periods, and how far ahead those end."""
        stamps = self._stamps + self._rows * self._row_length
        inside = (self._starts + self._slack < stamps) & (stamps < self._ends)
        return stamps[inside], (self._ends - stamps)[inside]

    def _find(self, anchors: Array, wanted: Array) -> tuple[Found, Array, Array]:
        """Also the last field of each frame, and its time."""
        middles, remaining = self._middles
        ahead: Array | int = 0
        if len(middles):
            origin, run = self._matcher.runs(anchors)
            shifted = wanted - origin + self._row_of_run[run] * self._row_length
            at = np.minimum(middles.searchsorted(shifted), len(middles) - 1)
            ahead = np.where(middles[at] == shifted, remaining[at], 0)
        found = self._matcher.find(anchors, wanted + ahead)
        last = np.maximum(self._field_at[self._row_of_run[found.run], found.step], 0)
        return found, last, self._matcher.times(found, found.step) - ahead

    def available(self, anchors: Array, wanted: Array) -> Array:
        found, last, _ = self._find(anchors, wanted)
        return np.asarray(found.is_there & self._table[1].take(last))

    def extents(self, anchors: Array, wanted: Array) -> tuple[Array, Array]:
        found, last, _ = self._find(anchors, wanted)
        return self._stamps[self._table[0][last]] + found.origin, self._stamps[last] + found.origin

    def frames(self, anchors: Array, wanted: Array) -> Frames:
        found, last, times = self._find(anchors, wanted)
        walked = list(self._walk(last.ravel(), np.zeros(last.size, bool)))
        counts = np.zeros(last.size, np.int64)
        for frames, first, final, _ in walked:
            counts[frames] += final - first + 1
        terms, signs = np.zeros((2, last.size, int(counts.max(initial=1))), np.int64)
        counts[:] = 0
        for frames, first, final, sign in walked:
            own, ahead = np.nonzero(np.arange(terms.shape[1]) <= (final - first)[:, None])
            places = frames[own], counts[frames[own]] + ahead
            terms[places], signs[places] = first[own] + ahead, sign
            counts[frames] += final - first + 1
        terms, weights = (
            terms.reshape(*last.shape, -1),
            signs.reshape(*last.shape, -1).astype(float),
        )
        if self._method == "mean":
            # Counted in the last period's length, like periods have the weight 1.
            lengths = self._ends[terms] - self._starts[terms]
            weights *= lengths / (self._ends[last] - self._starts[last])[..., None]
        fields = np.expand_dims(found.run, -1) * self._lead_count + self._columns[terms]
        return Frames(times, found.origin, np.where(weights != 0, fields, -1), weights)

    def every_frame(self, start: int, end: int) -> tuple[Array, Array]:
        if self._lead_count:
            return self._matcher.every_frame(start, end)
        ends = self._ends[slice(*self._stamps.searchsorted([start, end]))]
        return ends, ends

    @property
    def reach(self) -> tuple[int, int]:
        first, last = self._matcher.reach
        return first - int(self._middles[1].max(initial=0)), last

    def why_lacking(self, name: str) -> str | None:
        is_whole, last = self._table[1], np.arange(len(self._ends))
        # The first intervals of an archive or a run are always lacking.
        begun = self._interval_starts(last) >= self._starts[self._rows.searchsorted(self._rows)]
        stamps = self._stamps + self._rows * self._row_length
        at_start = self._is_at(stamps, self._starts) & (self._gaps > self._slack)
        # A stamp at the start of its period serves only where the period before ends there.
        is_shifted = bool(
            (stamps > self._ends + self._slack).any() or 2 * at_start.sum() > len(stamps)
        )
        if is_whole.any() and is_whole[begun].all() and not (self._unknown_count or is_shifted):
            return None
        lengths = listed(map(offsets.describe, np.unique(self._ends - self._starts).tolist()))
        over = offsets.describe_extent(self._over)
        text = (
            f"The stored periods of {name} ({lengths} long) make up {over} "
            f"at {np.count_nonzero(is_whole):,} of their {counted(len(is_whole), 'end')}"
        )
        if is_shifted:
            text += ", which are not their stamps"
        if self._unknown_count:
            text += ", and some of its files name no period"
        return f"{text}."
