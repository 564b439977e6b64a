"""A store's plan as the writer takes it: stretches of steps, each planned where its records are."""

import dataclasses
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Protocol

from msgspec.structs import replace

from vstore.builder.plan.arrays import ArrayPlan, Plan
from vstore.builder.plan.fit import Fit
from vstore.builder.plan.joining import Described, Period, timed_arrays
from vstore.builder.plan.origins import origins_of
from vstore.builder.plan.pieces import Piece
from vstore.builder.plan.totals import Totals
from vstore.errors import StoreError
from vstore.schema.catalog import ArrayEntry, RecordPage
from vstore.schema.values import Array

_STRETCHES_AHEAD = 16
"""One writer takes them in turn, so more would only fill its memory."""

type Part = tuple[str, ArrayPlan, range]
"""An array's path and plan, and the steps for which that plan has the pieces."""


class StaleOutlineError(StoreError):
    """A page that suited the former basis changes the outline of the present one."""


@dataclass(frozen=True)
class Planned:
    """The plan of some pages."""

    plan: Plan
    outline: int
    paths: Mapping[int, Set[str]]
    """Those of the records, by the content of their page."""


@dataclass(frozen=True)
class Task[R]:
    """Something to take from the plan of some pages. It may be sent to another process."""

    pages: tuple[RecordPage, ...]
    totals: Totals
    function: Callable[[Planned], R]


class Planning(Protocol):
    """The planner's only way to the records."""

    def plan(self, pages: tuple[RecordPage, ...], totals: Totals) -> Planned:
        """In this process."""

    def run[R](self, tasks: Iterable[Task[R]], most: int | None = None) -> Iterator[R]:
        """The results in order, of which at most `most` are made ahead."""


@dataclass(frozen=True)
class Contents:
    """What belongs at the steps of one stretch."""

    arrays: list[Part]
    origins: list[tuple[str, Array, range]]
    """Each variable with its origins at these steps, and the steps."""


@dataclass(frozen=True)
class Place:
    """Where the steps of one page land in the store."""

    period: Period
    outline: int
    steps: Mapping[str, range]
    """By group, and by the group of each segment, in whose arrays the page has any."""
    starts: Mapping[str, int]
    """For each of those groups, the step of the time axis at which it begins."""
    entries: Mapping[str, ArrayEntry]


def pieces_within(pieces: Sequence[Piece], steps: range) -> Sequence[Piece]:
    """No piece reaches from one page into the next."""
    first, stop = (
        bisect_left(pieces, at, key=attrgetter("start")) for at in (steps.start, steps.stop)
    )
    return pieces[first:stop]


def _origins(plan: Plan, key: str, steps: range, shift: int) -> tuple[str, Array, range]:
    group, _, name = key.rpartition("/")
    lines = origins_of(plan.groups[group].variables[name], pieces_within(plan.pieces[key], steps))
    lines[:, 0] += shift
    return key, lines, range(steps.start + shift, steps.stop + shift)


def _whole_parts(plan: Plan) -> list[Part]:
    return [(path, array, range(array.fit.entry.steps)) for path, array in plan.arrays.items()]


def fixed_parts(plan: Plan) -> list[Part]:
    return [part for part in _whole_parts(plan) if not part[1].is_in_stretches]


def _all_contents(plan: Plan) -> Contents:
    steps = {key: range(plan.groups[key.rpartition("/")[0]].steps) for key in plan.pieces}
    return Contents(
        [part for part in _whole_parts(plan) if part[1].is_in_stretches],
        [_origins(plan, key, own, 0) for key, own in steps.items()],
    )


def _placed[R](function: Callable[[Contents], R], place: Place, planned: Planned) -> R:
    if planned.outline != place.outline:
        # Its chunks might not suit the arrays, and a wrong store is worse than none.
        raise StaleOutlineError("The plan does not hold for all files. Build a new store.")
    plan, described, contents = planned.plan, Described(planned.plan.groups), Contents([], [])
    own = {path: described.steps(path, place.period) for path in plan.groups if path in place.steps}
    shifts = {path: place.steps[path].start - steps.start for path, steps in own.items()}
    for group, path, array in timed_arrays(plan):
        home, fit = path.rpartition("/")[0], array.fit
        if array.is_in_stretches and home in place.steps:
            pieces = fit.within(slice(own[group].start - fit.origin, own[group].stop - fit.origin))
            shift = fit.origin + shifts[group] - place.starts[home]
            moved = Fit(place.entries[path], [replace(p, start=p.start + shift) for p in pieces])
            contents.arrays.append((path, dataclasses.replace(array, fit=moved), place.steps[home]))
    for key in plan.pieces:
        if (group := key.rpartition("/")[0]) in own:
            contents.origins.append(_origins(plan, key, own[group], shifts[group]))
    return function(contents)


@dataclass(frozen=True)
class Stretch:
    """The steps of one record page; without a `place`, all steps."""

    signature: int = 0
    """Equal where the same chunks belong at the same place; 0 where that is not known."""
    former_signature: int = 0
    """What it was before the store gained the leads, members or levels that this page lacks."""
    pages: tuple[RecordPage, ...] = ()
    """Its page and the basis."""
    place: Place | None = None


@dataclass(frozen=True)
class StorePlan:
    """`plan` has the values of the computed arrays and the pieces of the static ones."""

    plan: Plan
    stretches: list[Stretch]
    pages: list[RecordPage]
    outline: int
    """0 if all pages were planned together."""
    is_all_new: bool
    """Whether every page was planned, and none was taken over from the catalog."""
    planning: Planning
    totals: Totals

    def map[R](self, function: Callable[[Contents], R], which: Iterable[Stretch]) -> Iterator[R]:
        if not self.outline:
            return (function(_all_contents(self.plan)) for _ in which)
        tasks = (
            Task(own.pages, self.totals, partial(_placed, function, own.place))
            for own in which
            if own.place
        )
        return self.planning.run(tasks, _STRETCHES_AHEAD)
