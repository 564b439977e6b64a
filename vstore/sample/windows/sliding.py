"""`Windows`: the sliding windows of a reader, as a dataset."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from vstore.errors import UsageError, printable, unknown_name
from vstore.read.archive import Archive
from vstore.sample.items import BatchPlan, Columns
from vstore.sample.locality import Footprint, Locality
from vstore.sample.regions import unwrapped
from vstore.sample.samplers.base import Indices, as_array
from vstore.sample.schedule import BLOCK, Extent, Gaps, Schedule
from vstore.sample.selection import (
    Selectable,
    Split,
    Step,
    TimeFilter,
    closed,
    narrowed,
    within_splits,
)
from vstore.sample.stamps import Stamps, stamps_at, stamps_of_all, stamps_of_any
from vstore.sample.windows.contents import Contents
from vstore.sample.windows.window import Window
from vstore.schema import dates
from vstore.schema.coverage import held_steps, whole_steps
from vstore.schema.values import Array

_MOST_LACKS = 4


def _stamps_of(contents: Contents, gaps: Gaps) -> Stamps:
    """Those of any variable. To skip gaps at several cadences, those that all variables share."""
    archive, count = contents.archive, len(contents.archive.axis)
    names = [name for name in contents.names if archive.variables[name].held] or contents.names
    anywhere = stamps_of_any(archive, names)
    if gaps != "skip":
        return anywhere
    stamps_of_all(archive, [(name, contents.spans) for name in names])  # Refuses if there is none.
    held = [held_steps(archive.variables[name], count) for name in names]
    axes = [stamps_at(archive, steps).axis for steps in held]
    cadences = {axis.describe_cadence() for axis in axes if axis.is_regular}
    if cadences <= {anywhere.axis.describe_cadence()} and anywhere.axis.is_regular:
        return anywhere
    return stamps_at(archive, np.all(held, axis=0))


def make_windows(
    contents: Contents,
    length: int | dates.Duration,
    step: int | dates.Duration,
    period: tuple[dates.Instant | None, dates.Instant | None],
    gaps: Gaps,
) -> "Windows":
    if gaps not in ("skip", "fill", "keep"):
        raise UsageError(unknown_name("choice for gaps", gaps, ["skip", "fill", "keep"]))
    axis, (start, end) = _stamps_of(contents, gaps).axis, contents.archive.period(*period)
    schedule = Schedule(
        Extent.parse(length, "length", axis),
        Extent.parse(step, "step", axis),
        int(axis.ticks[0]) if period[0] is None else start,
        axis.span[1] if period[1] is None else end,
    )
    return Windows(contents, schedule, gaps)


class Windows(Selectable[Window]):
    """The windows of a `Reader`: a map-style dataset that pickles to a few kB.

    An index gives a `Window`, and a slice, a list of indices or a mask gives `Windows`.
    `Reader.windows` makes them.

    Examples
    --------
    >>> windows = vstore.Reader("radklim.icechunk").windows("12h", "1h")
    >>> len(windows), len(windows[::10]), windows[3]["RR"].shape
    (229, 23, (12, 220, 180))
    """

    def __init__(
        self, contents: Contents, schedule: Schedule, gaps: Gaps, selection: tuple[Step, ...] = ()
    ) -> None:
        self._contents, self._schedule, self._gaps = contents, schedule, gaps
        self._selection = selection

    def __reduce__(self) -> tuple[Any, ...]:
        return Windows, (self._contents, self._schedule, self._gaps, self._selection)

    @cached_property
    def _stamps(self) -> Stamps:
        return _stamps_of(self._contents, self._gaps)

    @cached_property
    def _whole(self) -> tuple[Array, dict[str, int]]:
        """Where the windows begin, and how many were left out for each thing that they lack."""
        archive, stamps, axis = self._contents.archive, self._stamps, self._stamps.axis
        begins = self._schedule.begins(axis)
        if self._gaps != "skip":
            return begins, {}
        first, stop = map(axis.stamps_before, self._schedule.positions(axis, begins))
        is_kept = self._schedule.have_every_step(axis, begins)
        left_out = {"a step": len(begins) - np.count_nonzero(is_kept)}
        for name in self._contents.names:
            variable, count = archive.variables[name], len(archive.axis)
            for lack, is_held in (
                (f"a step of {name}", held_steps(variable, count)),
                (
                    f"a lead, member or level of {name}",
                    whole_steps(variable, count, self._contents.spans),
                ),
            ):
                lacks = ~(is_held if stamps.steps is None else is_held[stamps.steps])
                if lacks.any():
                    lacking_before = np.concatenate([[0], np.cumsum(lacks)])
                    is_whole = lacking_before[first] == lacking_before[stop]
                    left_out[lack] = np.count_nonzero(is_kept & ~is_whole)
                    is_kept &= is_whole
        return begins[is_kept], {lack: int(count) for lack, count in left_out.items() if count}

    @cached_property
    def _indices(self) -> Indices:
        indices: Indices = range(len(self._whole[0]))
        for step in self._selection:
            indices = narrowed(indices, step, self._accepts)
        return indices

    @cached_property
    def _begins(self) -> Array:
        begins = self._whole[0]
        return np.asarray(begins[as_array(self._indices)]) if self._selection else begins

    def _accepts(self, step: TimeFilter, indices: Array) -> Array:
        assert isinstance(step, Split)
        axis = self._stamps.axis
        start, end = (time * 1000 // axis.tick_ns for time in closed((step.start, step.end)))
        ends = max(start, axis.span[0]), min(end, axis.span[1])
        return self._schedule.lie_within(axis, self._whole[0][indices], *ends)

    def _selected(self, step_in: Callable[[str], Step]) -> "Windows":
        step = step_in(self._stamps.axis.calendar)
        part = Windows(self._contents, self._schedule, self._gaps, (*self._selection, step))
        indices = narrowed(self._indices, step, self._accepts)
        vars(part).update(_stamps=self._stamps, _whole=self._whole, _indices=indices)
        return part

    def _extents(self) -> Sequence[tuple[int, int, str]]:
        axis, schedule = self._stamps.axis, self._schedule
        ticks = max(schedule.start, axis.span[0]), min(schedule.end, axis.span[1])
        start, end = (tick * axis.tick_ns // 1000 for tick in ticks)
        return [(*within_splits((start, end), self._selection), axis.calendar)]

    def __len__(self) -> int:
        return len(self._indices)

    def _positions(self, which: slice) -> tuple[Array, Array]:
        return self._schedule.positions(self._stamps.axis, self._begins[which])

    def _bounds(self, index: int) -> Array:
        return self._schedule.bounds(self._stamps.axis, self._begins[[index]])

    def bounds(self, index: int) -> tuple[Any, Any]:
        """The period of a window, without reading it.

        Parameters
        ----------
        index
            Which window.

        Returns
        -------
        tuple
            Its start and its end, which it excludes; dates like `Reader.times`.

        Examples
        --------
        >>> start, end = vstore.Reader("radklim.icechunk").windows("12h", "1h").bounds(3)
        >>> str(start)[:16], str(end)[:16]
        ('2010-01-01T03:00', '2010-01-01T15:00')
        """
        start, end = self._contents.archive.axis.to_dates(self._bounds(index))
        return start, end

    @property
    def variables(self) -> list[str]:
        """The variables in each window.

        Returns
        -------
        list of str

        Examples
        --------
        >>> vstore.Reader("radklim.icechunk").windows(2).variables
        ['RR']
        """
        return list(self._contents.names)

    @cached_property
    def nbytes(self) -> int:
        """The size of all windows' arrays together.

        Returns
        -------
        int

        Examples
        --------
        >>> vstore.Reader("radklim.icechunk").windows(2)[:10].nbytes == 10 * 2 * 220 * 180 * 4
        True
        """
        return int(self._firsts_and_lengths[1].sum()) * self._contents.step_bytes

    @cached_property
    def _firsts_and_lengths(self) -> Array:
        """Each window's first stamp and its length; where gaps are filled, in positions."""
        first, stop = self._positions(slice(None))
        if self._gaps != "fill":
            first, stop = map(self._stamps.axis.stamps_before, (first, stop))
        return np.stack([first, stop - first])

    def _steps(self, indices: Array) -> list[tuple[Array, Array]]:
        """The steps in the store, with -1 for a filled one, and their ticks, as (window, step).

        One pair serves all windows if they are equally long; otherwise each has its own.
        """
        first, lengths = self._firsts_and_lengths[:, indices]
        if len(indices) > 1 and (lengths != lengths[0]).any():
            return [pair for index in indices for pair in self._steps(index[None])]
        self._contents.require_room(int(lengths[0]))
        return [self._steps_at(first[:, None] + np.arange(lengths[0]))]

    def _steps_at(self, places: Array) -> tuple[Array, Array]:
        axis = self._stamps.axis
        if self._gaps != "fill":
            return self._stamps.store_steps(places), axis.ticks[places]
        ticks = axis.ticks_at(places.ravel()).reshape(places.shape)
        return self._stamps.store_steps(axis.steps_at(places)), ticks

    def _plan(self, indices: Array, epoch: int) -> BatchPlan:
        return self._contents.plan([steps for steps, _ in self._steps(indices)])

    def _item(self, index: int, row: dict[str, Any]) -> Window:
        first, length = self._firsts_and_lengths[:, index].tolist()
        steps, ticks = self._steps_at(np.arange(first, first + length))
        return Window(self._contents.archive.axis.to_dates(ticks), row, self._contents, steps)

    def _labels(self, indices: Array) -> Columns:
        times = [self._stamps.axis.microseconds(ticks) for _, ticks in self._steps(indices)]
        return {"times": times[0] if len(times) == 1 else [t[0] for t in times], "index": indices}

    def _archives(self) -> Sequence[Archive]:
        return [self._contents.archive]

    def _item_bytes(self) -> int:
        first, stop = self._positions(slice(BLOCK))
        return int(np.median(stop - first)) * self._contents.step_bytes if len(self) else 0

    def _locality(self) -> Locality:
        contents, stamps, windows = self._contents, self._stamps, None
        begins = self._begins
        if (np.diff(begins) <= 0).any():
            begins, windows = np.unique(begins, return_inverse=True)
        first, stop = self._schedule.positions(stamps.axis, begins[:BLOCK])
        advance = float(np.median(np.diff(first))) if len(first) > 1 else 1
        apart = 1.0
        if stamps.steps is not None and len(stamps.steps) > 1:
            apart = float(np.median(np.diff(stamps.steps[:BLOCK])))
        length = (float(np.median(stop - first)) - 1) * apart + 1
        spans = unwrapped(contents.archive, contents.names, contents.spans)
        footprint = Footprint(contents.archive, contents.names, spans, advance * apart, length)
        return Locality([footprint], windows)

    def _identity(self) -> object:
        contents, archive = self._contents, self._contents.archive
        store = archive.snapshot.address.snapshot_id, archive.group
        values = [(name, str(contents.dtypes[name])) for name in contents.names]
        statistics = [(s.mean.tolist(), s.std.tolist()) for s in contents.statistics.values()]
        times = self._schedule, self._gaps, self._selection
        return store, values, statistics, sorted(contents.spans.items()), times

    def _describe_left_out(self) -> str:
        lacks = [f"{count:,} for lack of {lack}" for lack, count in self._whole[1].items()]
        if len(lacks) > _MOST_LACKS:
            others = sum([*self._whole[1].values()][_MOST_LACKS:])
            lacks[_MOST_LACKS:] = [f"{others:,} for other variables"]
        return f"; left out {', '.join(lacks)}" if lacks else ""

    def __repr__(self) -> str:
        axis, schedule = self._stamps.axis, self._schedule
        covered = ""
        if len(self):
            first, last = int(self._begins.argmin()), int(self._begins.argmax())
            covered = f", {axis.format(self._bounds(first)[0])}"
            if axis.cadence:
                covered += f" to {axis.format(self._bounds(last)[1])}"
        return printable(
            f"<vstore Windows: {len(self):,} of {schedule.length.describe(axis)} every "
            f"{schedule.step.describe(axis)}{covered}, gaps={self._gaps}; "
            f"{', '.join(self._contents.names)}{self._describe_left_out()}>"
        )
