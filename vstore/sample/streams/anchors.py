"""Which instants make samples. Times are microseconds."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from vstore.errors import UsageError, counted, printable
from vstore.read.channels import labels_of
from vstore.sample.schedule import MOST_ITEMS, Extent, Schedule
from vstore.sample.streams import offsets
from vstore.sample.streams.offsets import Offsets
from vstore.sample.streams.recipe import Recipe, describe, naming
from vstore.sample.streams.timing import ALWAYS, Limits, Timing
from vstore.schema import dates
from vstore.schema.values import Array

_AT_ONCE = 1 << 15
_ALWAYS_ALLOWED, _MOST_A_STAMP = 5_000_000, 100
"""Beyond both, so many candidates come from a slip of the unit, and would take gigabytes."""
_ONE_STEP = Extent(1, in_steps=True)


@dataclass(frozen=True)
class Cycle:
    """The candidates: stamps of the first stream, or times at a fixed distance."""

    every: Extent | None
    start: int | None
    end: int | None
    limits: Limits = ALWAYS
    """Set by `split`: the anchor and all that is read lie within them."""
    lead_in: Offsets | None = None
    """Set by `Reader.samples`, which counts the cycle at a sample's first frame, this long before
    the anchor, and keeps whole samples within start and end."""

    @property
    def bounds(self) -> Limits:
        """For the anchors."""
        low, high = self.limits
        start, end = (
            low if self.start is None else self.start,
            high if self.end is None else self.end,
        )
        return max(low, start), min(high, end)

    @property
    def frame_limits(self) -> Limits | None:
        limits = self.limits if self.lead_in is None else self.bounds
        return None if limits == ALWAYS else limits

    def candidates(self, first: Timing) -> Array | range:
        stamps, (low, high) = first.stamps.axis.in_microseconds.ticks, self.bounds
        start = int(stamps[0]) if self.start is None else self.start
        if self.every is None:
            return stamps[slice(*np.searchsorted(stamps, [low, high]))]
        if self.every.in_steps or self.lead_in is not None:
            found = self._on_steps(first, start)
            return found[slice(*np.searchsorted(found, [low, high]))]
        every, (earliest, latest) = self.every.amount, first.anchor_range
        low = max(low, start, earliest)
        candidates = range(low + (start - low) % every, min(high, latest + 1), every)
        if len(candidates) > min(MOST_ITEMS, max(_ALWAYS_ALLOWED, _MOST_A_STAMP * len(stamps))):
            raise UsageError(
                f"every={offsets.describe(every)} would make {len(candidates):,} samples of "
                f"{counted(len(stamps), 'stamp')}. Choose a longer one, or less time."
            )
        return candidates

    def _on_steps(self, first: Timing, start: int) -> Array:
        assert self.every is not None
        axis = first.steps_axis
        schedule = Schedule(_ONE_STEP, self.every, start, axis.span[1], "fill")
        positions, _ = schedule.positions(axis, schedule.begins(axis))
        if not self.every.in_steps:
            positions = positions[np.diff(positions, prepend=-1) > 0]
        lead_in = self.lead_in and first.resolved(self.lead_in)
        # Block by block and in place, since there may be millions.
        for block in _blocks(positions):
            times = axis.ticks_at(block)
            block[:] = times if lead_in is None else lead_in.apply(times, axis)[0]
        return positions[: np.count_nonzero(positions > ALWAYS[0])]


def _blocks(candidates: Array | range) -> Iterator[Array]:
    for at in range(0, len(candidates), _AT_ONCE):
        block = candidates[at : at + _AT_ONCE]
        yield np.arange(block.start, block.stop, block.step) if isinstance(block, range) else block


def _holdings(timing: Timing) -> str:
    axis = timing.stamps.axis
    covered = f"({axis.describe_cadence()}) cover {axis.describe_range()}"
    if timing.leads is None:
        return f"Its stamps {covered}."
    first, last = map(offsets.describe, timing.lead_axis.ticks[[0, -1]].tolist())
    return f"Its runs {covered}, with leads from {first} to {last}."


def require_one_calendar(recipes: Mapping[str, Recipe]) -> None:
    """The first stream gives the anchors, so its calendar counts even if it has no time."""
    (first, calendar), *others = (
        (name, recipe.selection.group.axis.calendar)
        for number, (name, recipe) in enumerate(recipes.items())
        if recipe.has_steps or not number
    )
    for name, other in others:
        if other != calendar and not {other, calendar} <= set(dates.GREGORIAN):
            raise UsageError(
                f"The stream {name!r} has the {other} calendar, and {first!r} has the {calendar} "
                "calendar, so their dates do not mean the same instants. Use stores of one "
                "calendar; only static fields (at=None) may come from another."
            )


class Anchors:
    """The candidates for which every stream has all its frames."""

    def __init__(self, recipes: Mapping[str, Recipe], cycle: Cycle, among: Array | None) -> None:
        self._recipes, self._cycle = recipes, cycle
        self._timings = {name: r.timing for name, r in recipes.items() if r.has_steps}
        name, first = next(iter(recipes.items()))
        with naming(repr(name)):
            candidates = cycle.candidates(first.timing)
        if among is not None:
            candidates = among[np.isin(among, candidates)]
        self.candidate_count = len(candidates)
        self.ruled_out = dict.fromkeys(recipes, 0)
        # Memory that is never written to costs nothing.
        times, count = np.empty(len(candidates), np.int64), 0
        for block in _blocks(candidates):
            served = block[self._served(block)]
            times[count : count + len(served)] = served
            count += len(served)
        self.times: Array = times[:count]

    @cached_property
    def ensembles(self) -> list[list[str]]:
        """Streams that draw from members of the same numbers draw the same one."""
        by_labels: dict[tuple[str, ...], list[str]] = {}
        for name, recipe in self._recipes.items():
            selection, dim = recipe.selection, str(recipe.selection.member_dim)
            if selection.draws_member:
                holder = next(part.name for part in recipe.parts if dim in part.dims)
                labels = labels_of(selection.group, holder, dim)[slice(*selection.spans[dim])]
                by_labels.setdefault(labels, []).append(name)
        return list(by_labels.values())

    def _served(self, anchors: Array) -> Array:
        available, served = {}, np.ones(len(anchors), bool)
        for name, timing in self._timings.items():
            with naming(repr(name)):
                available[name] = timing.available(anchors, self._cycle.frame_limits)
            has_frames = available[name].any(axis=0)
            self.ruled_out[name] += len(anchors) - int(np.count_nonzero(has_frames))
            served &= has_frames
        for names in self.ensembles:
            if shared := [available[name] for name in names if name in available]:
                served &= np.all(shared, axis=0).any(axis=0)
        return served

    def draw_members(self, anchor: int, rng: np.random.Generator) -> dict[str, int | None]:
        """For each stream that draws one, a member that has all frames."""
        drawn: dict[str, int | None] = {}
        for names in self.ensembles:
            timings = [self._recipes[name].timing for name in names]
            possible = np.ones(len(timings[0].members), bool)
            for timing in timings:
                possible &= timing.available(np.array([anchor]), self._cycle.frame_limits)[:, 0]
            chosen = int(rng.choice(np.flatnonzero(possible)))
            drawn |= {name: t.members[chosen] for name, t in zip(names, timings, strict=True)}
        return drawn

    def nothing_left(self) -> UsageError:
        name, first = next(iter(self._recipes.items()))
        if not self.candidate_count:
            return UsageError(
                f"No sample is left: the stream {name!r}, which gives the candidates, covers "
                f"{first.timing.stamps.axis.describe_range()} and has none between start and end."
            )
        lines = [f"No sample is left of {counted(self.candidate_count, 'candidate')}."]
        for name, timing in self._timings.items():
            if count := self.ruled_out[name]:
                asked = f"it asks for {describe(self._recipes[name])}"
                lines.append(f"The stream {name!r} lacks a frame for {count:,}: {asked}.")
                lines.append(f"  {_holdings(timing)}")
        lines.append(
            "Ask for times that the variables have, or let match='previous' or 'nearest' take "
            "other stamps. With `every`, the candidates count from `start`."
        )
        return UsageError(printable(*lines))
