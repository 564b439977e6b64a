"""A part: neighbouring channels of one variable that are read and treated as one."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from vstore.read.archive import Read
from vstore.read.blocks import Span
from vstore.read.channels import Channel
from vstore.read.geography import cut
from vstore.sample.epochs import Workspace
from vstore.sample.regions import RegionRead, Spans, working_dtype
from vstore.sample.streams import forcings
from vstore.sample.streams.selection import Selection, is_timed
from vstore.sample.streams.treatment import Figures, Treatment
from vstore.schema.values import Array

type Targets = list[tuple[Read, Array]]

ONLY_FIELD = np.zeros((1, 1), np.int64)
"""The fields of a part without time."""


@dataclass(frozen=True, eq=False)
class Part:
    selection: Selection
    name: str
    """Of its variable or its forcing."""
    channels: tuple[str, ...]
    box: dict[str, Span]
    """Where its channels lie in the variable's dimensions."""
    treatment: Treatment
    figures: tuple[Figures, ...] | None = None

    @property
    def is_forcing(self) -> bool:
        return self.name not in self.selection.group.variables

    @property
    def is_timed(self) -> bool:
        return is_timed(self.selection.group, self.name)

    @property
    def dims(self) -> tuple[str, ...]:
        selection = self.selection
        return selection.grid if self.is_forcing else selection.group.variables[self.name].dims

    @cached_property
    def lead(self) -> str | None:
        return self.selection.group.dimensions(self.name).lead if self.is_timed else None

    def spans(self, member: int | None) -> dict[str, Span]:
        """The stream's region, narrowed to these channels and to a member that was drawn."""
        drawn = {} if member is None else {str(self.selection.member_dim): (member, member + 1)}
        return self.selection.spans | self.box | drawn

    def steps_and_leads(self, fields: Array) -> tuple[Array, Array]:
        count = self.selection.group.spans([self.name], None)[self.lead][1] if self.lead else 1
        return fields // count, fields % count

    def unscaled(self) -> "Part":
        """As it is before normalising."""
        return replace(self, treatment=replace(self.treatment, fill=None), figures=None)


def make_parts(
    selection: Selection,
    channels: Sequence[Channel],
    treatments: Sequence[Treatment],
    figures: Sequence[Figures | None],
) -> Iterator[Part]:
    """One part for channels of a variable that are alike and fill a box, or else one for each."""
    places = [dict(channel.place) for channel in channels]
    box = {dim: (places[0][dim], places[-1][dim] + 1) for dim in places[0]}
    is_box = all(box[dim][0] <= at < box[dim][1] for place in places for dim, at in place.items())
    is_box &= math.prod(stop - start for start, stop in box.values()) == len(channels)
    if is_box and len(set(treatments)) == 1:
        names = tuple(channel.name for channel in channels)
        listed = tuple(pair or (0.0, 1.0) for pair in figures) if any(figures) else None
        yield Part(selection, channels[0].variable, names, box, treatments[0], listed)
    else:
        for channel, treatment, pair in zip(channels, treatments, figures, strict=True):
            yield from make_parts(selection, [channel], [treatment], [pair])


class Reading:
    """The frames of a part for one item: what to read, and how to finish it."""

    def __init__(
        self, part: Part, cells: Spans, member: int | None, fields: Array, times: Array
    ) -> None:
        """`fields` is (field, frame), padded with -1; `times` has one for each frame."""
        self._part, self._spans, self._times = part, {**part.spans(member), **cells}, times
        self._fields, self._places = fields[0], fields
        if part.treatment.reduce:
            self._fields = np.unique(fields[fields >= 0])
            self._places = np.where(fields >= 0, np.searchsorted(self._fields, fields), -1)
        self._regions = [] if part.is_forcing else list(self._plan())

    def _plan(self) -> Iterator[tuple[RegionRead, slice]]:
        part, group = self._part, self._part.selection.group
        if part.lead is None:
            yield RegionRead(group, part.name, self._fields, self._spans), slice(None)
            return
        steps, leads = part.steps_and_leads(self._fields)
        breaks = np.flatnonzero((np.diff(steps) != 0) | (np.diff(leads) != 1)) + 1
        for at, stop in pairwise([0, *breaks.tolist(), len(steps)]):
            spans = self._spans | {part.lead: (int(leads[at]), int(leads[stop - 1]) + 1)}
            yield RegionRead(group, part.name, steps[at : at + 1], spans), slice(at, stop)

    @property
    def reads(self) -> list[Read]:
        return [read for region, _ in self._regions for read in region.reads]

    def _as_stored(self, values: Array) -> Array:
        """A view of (field, channel, *grid) with the variable's own dimensions."""
        part, spans = self._part, self._spans
        grid = [dim for dim in part.selection.grid if dim in part.dims]
        dims = [*(dim for dim in part.dims if dim not in grid), *grid]
        sizes = (1 if dim == part.lead else spans[dim][1] - spans[dim][0] for dim in dims)
        view = values.reshape(len(values), *sizes, copy=False)
        view = view.transpose(0, *(dims.index(dim) + 1 for dim in part.dims))
        return view.swapaxes(0, part.dims.index(part.lead) + 1) if part.lead else view

    def _compute(self, values: Array) -> None:
        selection, lat, lon = self._part.selection, np.zeros(1), np.zeros(1)
        if forcings.needs_place(self._part.name):
            grid = selection.located()
            lat, lon = (cut(part, grid.dims, self._spans) for part in (grid.lat, grid.lon))
        calendar = selection.group.axis.calendar
        forcings.compute(self._part.name, self._times, calendar, lat, lon, values[:, 0])

    def start(self, space: Workspace, out: Array) -> tuple[Targets, Callable[[], None]]:
        """For `out` of (frame, channel, *grid): what to fill, and what to call after that."""
        part, treatment, dtype = self._part, self._part.treatment, out.dtype
        if (treatment.changes_values or part.figures) and not part.is_forcing:
            dtype = working_dtype(part.selection.group, part.name, out.dtype)
        sizes = zip(part.selection.grid, out.shape[2:], strict=True)
        frames = len(out) if part.is_forcing else self._places.shape[1]
        shape = (frames, out.shape[1], *(size if dim in part.dims else 1 for dim, size in sizes))
        values = out if (shape, dtype) == (out.shape, out.dtype) else space.scratch(shape, dtype)
        read = space.scratch((len(self._fields), *shape[1:]), dtype) if treatment.reduce else values

        def finish() -> None:
            if part.is_forcing:
                self._compute(values)
            treatment.mask(read)
            if treatment.reduce:
                treatment.reduce_into(read, self._places, values)
            treatment.apply_transform(values)
            if part.figures:
                mean, std = np.array(part.figures, dtype).T.reshape(2, -1, *[1] * (out.ndim - 2))
                np.divide(np.subtract(values, mean, out=values), std, out=values)
            treatment.apply_fill(values)
            if values is not out:
                out[...] = values

        pairs = (region.into(self._as_stored(read[rows])) for region, rows in self._regions)
        return [target for targets in pairs for target in targets], finish

    def values(self) -> Array:
        """On its own, as (frame, channel, *grid), in floats that lose nothing."""
        part, space, dtype = self._part, Workspace(), np.dtype("f4")
        if not part.is_forcing:
            dtype = working_dtype(part.selection.group, part.name, dtype)
        lengths = {dim: stop - start for dim, (start, stop) in self._spans.items()}
        sizes = (lengths[dim] if dim in part.dims else 1 for dim in part.selection.grid)
        out = space.scratch((len(self._times), len(part.channels), *sizes), dtype)
        targets, finish = self.start(space, out)
        space.fill(targets)
        finish()
        return out
