"""`Windows`: the sliding windows of a reader, as a dataset."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, overload

import numpy as np

from vstore.errors import UsageError, printable, unknown_name
from vstore.sample.epochs import Footprint, Items, Plan
from vstore.sample.regions import unwrapped
from vstore.sample.schedule import BLOCK, Extent, Gaps, Schedule
from vstore.sample.stamps import Stamps, stamps_at, stamps_of_all, stamps_of_any
from vstore.sample.windows.window import Contents, Window
from vstore.schema import dates
from vstore.schema.coverage import held_steps, whole_steps
from vstore.schema.values import Array


def _stamps_of(contents: Contents, gaps: Gaps) -> Stamps:
    """Those of any variable. To skip gaps at several cadences, those that all variables share."""
    group, count = contents.group, len(contents.group.axis)
    names = [name for name in contents.names if group.variables[name].origins] or contents.names
    anywhere = stamps_of_any(group, names)
    if gaps != "skip":
        return anywhere
    stamps_of_all(group, [(name, contents.spans) for name in names])  # Refuses if there is none.
    held = [held_steps(group.variables[name], count) for name in names]
    axes = [stamps_at(group, steps).axis for steps in held]
    cadences = {axis.describe_cadence() for axis in axes if axis.is_regular}
    if cadences <= {anywhere.axis.describe_cadence()} and anywhere.axis.is_regular:
        return anywhere
    return stamps_at(group, np.all(held, axis=0))


def _indices(chosen: range) -> Array:
    return np.arange(chosen.start, chosen.stop, chosen.step, dtype=np.int64)


def make_windows(
    contents: Contents,
    length: int | dates.Duration,
    step: int | dates.Duration,
    period: tuple[dates.Instant | None, dates.Instant | None],
    gaps: Gaps,
) -> "Windows":
    if gaps not in ("skip", "fill", "keep"):
        raise UsageError(unknown_name("choice for gaps", gaps, ["skip", "fill", "keep"]))
    axis, (start, end) = _stamps_of(contents, gaps).axis, contents.group.period(*period)
    schedule = Schedule(
        Extent.parse(length, "length", axis),
        Extent.parse(step, "step", axis),
        int(axis.ticks[0]) if period[0] is None else start,
        axis.span[1] if period[1] is None else end,
        gaps,
    )
    return Windows(contents, schedule)


class Windows(Items[Window]):
    """The windows of a `Reader`: a map-style dataset that pickles to a few kB.

    An index gives a `Window`, and a slice gives `Windows`. `Reader.windows` makes them.

    Examples
    --------
    >>> windows = vstore.Reader("radklim.icechunk").windows("12h", "1h")
    >>> len(windows), len(windows[::10]), windows[3]["RR"].shape
    (229, 23, (12, 220, 180))
    """

    def __init__(self, contents: Contents, schedule: Schedule, chosen: range | None = None) -> None:
        # A slice is kept as the range of the schedule's windows that it takes, which pickles small.
        self._contents, self._schedule, self._chosen = contents, schedule, chosen

    def __reduce__(self) -> tuple[Any, ...]:
        return Windows, (self._contents, self._schedule, self._chosen)

    @cached_property
    def _stamps(self) -> Stamps:
        return _stamps_of(self._contents, self._schedule.gaps)

    @cached_property
    def _begins(self) -> Array:
        begins, chosen = self._scheduled(self._schedule), self._chosen
        return begins if chosen is None else begins[_indices(chosen)]

    def _scheduled(self, schedule: Schedule) -> Array:
        """Where its windows begin, but for those that are skipped for a lacking field."""
        group, stamps = self._contents.group, self._stamps
        begins = schedule.begins(stamps.axis)
        if schedule.gaps != "skip":
            return begins
        is_whole = np.ones(len(group.axis), bool)
        for name in self._contents.names:
            is_whole &= whole_steps(group.variables[name], len(is_whole), self._contents.spans)
        lacks = ~(is_whole if stamps.steps is None else is_whole[stamps.steps])
        if not lacks.any():
            return begins
        lacking_before = np.concatenate([[0], np.cumsum(lacks)])
        first, stop = map(stamps.axis.stamps_before, schedule.positions(stamps.axis, begins))
        whole: Array = begins[lacking_before[first] == lacking_before[stop]]
        return whole

    def __len__(self) -> int:
        return len(self._begins)

    @overload
    def __getitem__(self, index: int) -> Window: ...

    @overload
    def __getitem__(self, index: slice) -> "Windows": ...

    def __getitem__(self, index: int | slice) -> "Window | Windows":
        if isinstance(index, slice):
            chosen = range(len(self)) if self._chosen is None else self._chosen
            return Windows(self._contents, self._schedule, chosen[index])
        return self.get(index)

    def _positions(self, which: slice | list[int]) -> tuple[Array, Array]:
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
        start, end = self._contents.group.axis.to_dates(self._bounds(index))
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
        first, stop = self._positions(slice(None))
        if self._schedule.gaps == "keep":
            first, stop = map(self._stamps.axis.stamps_before, (first, stop))
        return int((stop - first).sum()) * self._contents.step_bytes

    def _steps(self, index: int) -> tuple[Array, Array]:
        """A window's steps in the store, with -1 for a filled one, and their ticks."""
        axis, ends = self._stamps.axis, np.concatenate(self._positions([index]))
        if self._schedule.gaps == "fill":
            positions = np.arange(*ends)
            return self._stamps.store_steps(axis.steps_at(positions)), axis.ticks_at(positions)
        steps = np.arange(*axis.stamps_before(ends))
        return self._stamps.store_steps(steps), axis.ticks[steps]

    def microseconds(self, index: int) -> Array:
        """A window's times as numbers, without reading it.

        Parameters
        ----------
        index
            Which window.

        Returns
        -------
        numpy.ndarray
            Microseconds since 1970 in the store's calendar, one for each step.

        Examples
        --------
        >>> vstore.Reader("radklim.icechunk").windows(2).microseconds(0).tolist()
        [1262304000000000, 1262307600000000]
        """
        return self._stamps.axis.microseconds(self._steps(index)[1])

    def _plan(self, index: int, epoch: int) -> Plan[Window]:
        return self._contents.plan(*self._steps(index))

    def _footprints(self) -> Sequence[Footprint]:
        contents, (first, stop) = self._contents, self._positions(slice(BLOCK))
        advance = abs(float(np.median(np.diff(first)))) if len(first) > 1 else 1
        length = float(np.median(stop - first))
        stamps, spans = self._stamps, unwrapped(contents.group, contents.names, contents.spans)
        apart = 1.0
        if stamps.steps is not None and len(stamps.steps) > 1:
            apart = float(np.median(np.diff(stamps.steps[:BLOCK])))
        length = (length - 1) * apart + 1
        return [Footprint(contents.group, contents.names, spans, advance * apart, length)]

    def _identity(self) -> object:
        contents, group = self._contents, self._contents.group
        store = group.snapshot.address.snapshot_id, group.group
        spans = sorted(contents.spans.items())
        return store, tuple(contents.names), spans, self._schedule, self._chosen

    def split(self, *boundaries: dates.Instant) -> list["Windows"]:
        """Periods that share no step. Each has those of these windows that lie wholly within it.

        Parameters
        ----------
        *boundaries
            Rising times, such as the starts of validation and of test.

        Returns
        -------
        list of Windows
            One more than there are boundaries.

        Examples
        --------
        >>> windows = vstore.Reader("radklim.icechunk").windows("12h", "6h")
        >>> [len(part) for part in windows.split("2010-01-07", "2010-01-09")]
        [23, 7, 7]
        """
        schedules = self._schedule.split(self._stamps.axis, boundaries)
        return [Windows(self._contents, part, self._chosen_within(part)) for part in schedules]

    def _chosen_within(self, part: Schedule) -> range | None:
        if self._chosen is None:
            return None
        begins = self._scheduled(part)
        shared = self._begins[np.isin(self._begins, begins)]
        if not len(shared):
            return range(0)
        first, step = int(np.searchsorted(begins, shared[0])), self._chosen.step
        return range(first, first + len(shared) * step, step)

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
            f"{schedule.step.describe(axis)}{covered}, gaps={schedule.gaps}; "
            f"{', '.join(self._contents.names)}>"
        )
