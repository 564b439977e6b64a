"""Slicing, splitting and selecting: each is a step that maps indices. Times are microseconds."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, Self, overload

import numpy as np
from msgspec import Struct

from vstore.errors import UsageError
from vstore.sample.items import Items
from vstore.sample.samplers.base import Indices, as_array, pick
from vstore.schema import dates
from vstore.schema.values import Array, Ints

type TimeRange = tuple[int | None, int | None]
"""[start, end), where None is no limit."""

FOREVER = 2**62


class Slice(Struct, frozen=True, tag=True):
    start: int | None
    stop: int | None
    step: int | None


class Take(Struct, frozen=True, tag=True):
    """Items by their positions, in any order and with repeats."""

    positions: Ints


class Split(Struct, frozen=True, tag=True):
    """A part of a split: the items whose anchor and frames all lie in [start, end)."""

    start: int | None
    end: int | None


class Criteria(Struct, frozen=True, tag=True, kw_only=True):
    """The keywords of `Samples.select`. An item must meet all that are given."""

    years: tuple[int, ...] | None = None
    months: tuple[int, ...] | None = None
    periods: tuple[TimeRange, ...] | None = None
    hours: tuple[int, ...] | None = None
    times: Ints | None = None


type TimeFilter = Split | Criteria
type TimeFilters = Mapping[str, Any]
"""One filter by calendar, since the parts of a concatenation may have several."""
type Step = Slice | Take | TimeFilter


def closed(interval: TimeRange) -> tuple[int, int]:
    start, end = interval
    return -FOREVER if start is None else start, FOREVER if end is None else end


def microseconds_of(when: dates.Instant, calendar: str) -> int:
    """The first microsecond at or after a user's time."""
    return max(-FOREVER, min(FOREVER, -(-dates.parse_instant(when, calendar) // 1000)))


def mapped(indices: Indices, step: Slice | Take) -> Indices:
    if isinstance(step, Slice):
        return indices[step.start : step.stop : step.step]
    return pick(indices, _in_range(step.positions.unpack(), len(indices)))


def narrowed(
    indices: Indices, step: Step, accepts: Callable[[TimeFilter, Array], Array]
) -> Indices:
    """The indices that a step leaves. `accepts` says which of some indices pass a filter."""
    if isinstance(step, Slice | Take):
        return mapped(indices, step)
    indices = as_array(indices)
    return np.asarray(indices[accepts(step, indices)])


def _in_range(positions: Array, count: int) -> Array:
    if (is_outside := (positions < -count) | (positions >= count)).any():
        raise IndexError(f"Index {positions[is_outside][0]} is outside the {count} items.")
    return positions.astype(np.int64) % max(count, 1)


def taking(positions: Array) -> Slice | Take:
    """For positions that are in range. Evenly spaced ones are a slice, which pickles smaller."""
    steps = np.diff(positions)
    if len(steps) and steps[0] > 0 and (steps == steps[0]).all():
        return Slice(int(positions[0]), int(positions[-1]) + 1, int(steps[0]))
    return Take(Ints.pack(positions))


def last_count(steps: Sequence[Step]) -> int:
    """`n` if the steps are slices that keep the end, of which the last is `[-n:]`; otherwise 0."""
    count = 0
    for step in steps:
        if not isinstance(step, Slice) or step.stop is not None or step.step not in (None, 1):
            return 0
        count = max(0, -(step.start or 0))
    return count


def slice_of(index: slice) -> Slice:
    index.indices(0)  # This refuses what is no slice of integers.
    ends = index.start, index.stop, index.step
    return Slice(*(None if end is None else max(-FOREVER, min(FOREVER, int(end))) for end in ends))


def _listed_step(index: Any, count: int) -> Slice | Take:
    """For a sequence of indices or a mask, with NumPy's rules."""
    given = np.asarray(index)
    if given.ndim != 1 or (given.dtype.kind not in "iub" and len(given)):
        raise IndexError(
            "An index is an integer, a slice, a sequence of integers or a mask, not "
            f"{given.dtype} of the shape {given.shape}. To choose samples by time, use select."
        )
    if given.dtype != bool:
        return taking(_in_range(given, count))
    if len(given) != count:
        raise IndexError(f"The mask has {len(given)} values, but there are {count} items.")
    return taking(np.flatnonzero(given))


def within_splits(extent: tuple[int, int], steps: Sequence[Step]) -> tuple[int, int]:
    """The part of a time span that earlier splits have left."""
    periods = (closed((step.start, step.end)) for step in steps if isinstance(step, Split))
    starts, ends = zip(extent, *periods, strict=True)
    return max(starts), min(ends)


class Selectable[T](Items[T]):
    """Items of which a slice, a list of indices, a mask or a period is such items again."""

    @abstractmethod
    def _selected(self, step_in: Callable[[str], Step]) -> Self:
        """The step is made for a calendar, in which a user's dates are read."""

    @abstractmethod
    def _extents(self) -> Sequence[tuple[int, int, str]]:
        """For each part, the start and end within which a boundary splits it, and its calendar."""

    @overload
    def __getitem__(self, index: int | np.integer[Any]) -> T: ...

    @overload
    def __getitem__(self, index: slice | Sequence[int] | Array) -> Self: ...

    def __getitem__(self, index: Any) -> T | Self:
        if hasattr(index, "__index__") and not np.ndim(index):
            return self.get(int(index))
        # A slice does not ask for the length, which may take a pass over the statistics.
        step = slice_of(index) if isinstance(index, slice) else _listed_step(index, len(self))
        return self._selected(lambda _: step)

    def split(self, *boundaries: dates.Instant) -> list[Self]:
        """Periods that share no frame. Each has those of these items that lie wholly within it.

        Parameters
        ----------
        *boundaries
            Rising times, such as the starts of validation and of test.

        Returns
        -------
        list of Samples or Windows
            One more than there are boundaries.

        Examples
        --------
        >>> reader = vstore.Reader("radklim.icechunk")
        >>> [len(part) for part in reader.windows("12h", "6h").split("2010-01-07", "2010-01-09")]
        [23, 7, 7]
        >>> [len(part) for part in reader.samples(2, 1, stride="6h", step="6h").split("2010-01-09")]
        [30, 6]
        """
        extents = self._extents()
        cuts = {own: [microseconds_of(time, own) for time in boundaries] for *_, own in extents}
        start, end, calendar = extents[0]
        is_rising = bool(boundaries) and all(a < b for a, b in pairwise(cuts[calendar]))
        # A boundary may lie between two parts, so it needs only one to begin before it.
        is_inside = is_rising and any(low < cuts[own][0] for low, _, own in extents)
        if not is_inside or not any(cuts[own][-1] < high for _, high, own in extents):
            low, high = (dates.format_instant(time * 1000, calendar) for time in (start, end))
            raise UsageError(
                f"Give rising boundaries between {low} and {high}, not {list(boundaries)}."
            )

        def period(number: int, calendar: str) -> Split:
            return Split(*[None, *cuts[calendar], None][number : number + 2])

        return [self._selected(partial(period, number)) for number in range(len(boundaries) + 1)]
