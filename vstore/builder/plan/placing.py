"""Cutting a variable's files into pieces, and settling which file owns each place."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from vstore.builder.plan.axes import Axes, held_cells
from vstore.builder.plan.pieces import Form, Holder, Piece, Span, Stretch
from vstore.builder.plan.timeline import Timeline
from vstore.schema.layout import Layout, insert_at
from vstore.schema.records import AxisRecord, Label, VariableRecord
from vstore.schema.values import Array

type Clash = tuple[Piece, Piece]
"""Two pieces for one place: the one that takes precedence, and the other."""
type _Box = tuple[slice, ...]

_TIME = None


@dataclass(frozen=True)
class Placed:
    """`held` says which places have a file, by step and along `dims`, if there are any."""

    pieces: list[Piece]
    clashes: list[Clash]
    dims: tuple[str, ...]
    held: Array | None = None


def _boxes_of(mask: Array) -> Iterator[_Box]:
    """Few boxes that cover just the true cells."""
    if mask.all():
        yield tuple(slice(0, size) for size in mask.shape)
    elif mask.any():
        flat = mask.reshape(len(mask), -1)
        edges = [0, *(np.flatnonzero((flat[1:] != flat[:-1]).any(axis=1)) + 1).tolist(), len(mask)]
        for first, stop in itertools.pairwise(edges):
            for box in _boxes_of(mask[first, ...]):
                yield slice(first, stop), *box


def _within(piece: Piece, box: _Box) -> Piece:
    """A part of a piece; `box` counts from its corner, along time and each of its spans."""
    spans = tuple(
        Span(span.dim, span.first + part.start, span.start + part.start, part.stop - part.start)
        for span, part in zip(piece.spans, box[1:], strict=False)
    )
    steps = piece.part(piece.start + box[0].start, piece.start + box[0].stop)
    return replace(steps, spans=spans + piece.spans[len(spans) :])


def _stretches(positions: Sequence[int | None]) -> list[Stretch]:
    found: list[Stretch] = []
    for index, at in enumerate(positions):
        if at is None:
            continue
        first, start, count = found[-1] if found else (-1, -1, 0)
        if found and (index, at) == (first + count, start + count):
            found[-1] = first, start, count + 1
        else:
            found.append((index, at, 1))
    return found


class Placer:
    """Places the files of one variable along `dims` and, with a timeline, along time.

    All that a file has along time or an axis that the array lacks lands on one place.
    """

    def __init__(self, axes: Axes, dims: tuple[str, ...], timeline: Timeline | None) -> None:
        self._axes, self._dims, self._timeline = axes, dims, timeline
        self._forms: dict[object, tuple[Layout | None, Form]] = {}
        self._spans: dict[object, list[Span]] = {}

    def place(self, holders: Sequence[Holder], *, last_wins: bool) -> Placed:
        pieces = [piece for holder in holders for piece in self._pieces(holder, all_cells=False)]
        # Of a variable that was never written, there must still be an array.
        pieces = pieces or list(self._pieces(holders[0], all_cells=True))
        if not self._dims:
            in_order = sorted(pieces, key=lambda piece: piece.start)
            if all(a.start + a.count <= b.start for a, b in itertools.pairwise(in_order)):
                return Placed(in_order, [], ())
        return self._share(pieces[::-1] if last_wins else pieces)

    def _share(self, wishes: Sequence[Piece]) -> Placed:
        """Each place goes to the first piece that wants it."""
        sizes = [len(self._axes.dims[dim].labels) for dim in self._dims]
        steps = len(self._timeline.axis) if self._timeline else 1
        owners = np.full((steps, *sizes), -1, np.int32)
        pieces: list[Piece] = []
        clashes: list[Clash] = []
        for number, wish in enumerate(wishes):
            taken = owners[self._place_of(wish)]
            if taken.max() < 0:
                pieces.append(wish)
                taken[...] = number
                continue
            for rival in sorted(set(taken.ravel().tolist()) - {-1}):
                for box in _boxes_of(taken == rival):
                    lost = _within(wish, box)
                    clashes.append((self._same_place(wishes[rival], lost), lost))
            pieces += [_within(wish, box) for box in _boxes_of(taken < 0)]
            taken[taken < 0] = number
        pieces.sort(key=lambda piece: piece.start)
        return Placed(pieces, clashes, self._dims, owners >= 0 if self._dims else None)

    def _place_of(self, piece: Piece) -> _Box:
        spans = piece.spans[: len(self._dims)]
        return slice(piece.start, piece.stop), *(slice(s.start, s.start + s.count) for s in spans)

    def _same_place(self, piece: Piece, other: Piece) -> Piece:
        corners = zip(self._place_of(piece), self._place_of(other), strict=True)
        return _within(piece, tuple(slice(b.start - a.start, b.stop - a.start) for a, b in corners))

    def _pieces(self, holder: Holder, *, all_cells: bool) -> list[Piece]:
        file, variable = holder
        layout, form = self._suited(variable)
        if self._timeline:
            stretches = self._timeline.stretches(file)
        else:
            stretches = [(step, 0, 1) for step in range(variable.fixed_steps or 1)]
        if not (variable.axes or variable.has_unwritten):
            return [Piece(file, variable, *stretch, layout, form) for stretch in stretches]
        # The array's dimensions come first, then those that only the file has.
        own = {axis.name: axis for axis in variable.axes}
        axes = [own.pop(dim) for dim in self._dims]
        axes += [axis for axis in own.values() if axis.name in variable.dims]
        if any(axis.by_step for axis in axes):
            stretches = [(a + i, b + i, 1) for a, b, count in stretches for i in range(count)]
        pieces = [
            Piece(file, variable, *stretch, layout, form, spans)
            for stretch in stretches
            for spans in itertools.product(*(self._along(a, variable, stretch[0]) for a in axes))
        ]
        held = None if all_cells else held_cells(variable, [axis.name for axis in axes])
        if held is None:
            return pieces
        return [_within(p, box) for p in pieces for box in _boxes_of(_cells_of(p, held))]

    def _along(self, axis: AxisRecord, variable: VariableRecord, step: int) -> list[Span]:
        labels: tuple[Label | None, ...] = axis.labels
        if axis.by_step:
            has_dim = axis.name in variable.dims
            width = variable.shape[variable.dims.index(axis.name)] if has_dim else 1
            labels = labels[step * width : (step + 1) * width]
        if (axis.name, labels) not in self._spans:
            if axis.name in self._dims:
                found = _stretches(list(map(self._axes.dims[axis.name].index.get, labels)))
            else:
                found = [(at, 0, 1) for at, label in enumerate(labels) if label is not None]
            self._spans[axis.name, labels] = [Span(axis.name, *stretch) for stretch in found]
        return self._spans[axis.name, labels]

    def _suited(self, variable: VariableRecord) -> tuple[Layout | None, Form]:
        names = tuple(axis.name for axis in variable.axes) if variable.axes else ()
        key = variable.layout, variable.dims, variable.shape, variable.time_axis, names
        if key not in self._forms:
            self._forms[key] = self._new_form(variable, names)
        return self._forms[key]

    def _new_form(
        self, variable: VariableRecord, axes: Sequence[str]
    ) -> tuple[Layout | None, Form]:
        """The array whose chunks are the file's. Only a side of length one can move or go."""
        layout, time_axis = variable.layout, variable.time_axis
        if self._timeline and time_axis is None:
            time_axis = 0
        names: Sequence[str | None] = insert_at(time_axis, _TIME, variable.dims)
        sizes = insert_at(time_axis, 0, variable.shape)
        chunks = (
            insert_at(time_axis, layout.time_chunk, layout.chunks) if layout else [1] * len(sizes)
        )
        sides = list(zip(names, sizes, chunks, strict=True))
        gone = {*axes} - {*self._dims} | (set() if self._timeline else {_TIME})
        if any(chunk > 1 for name, _, chunk in sides if name in gone):
            layout = None
        sides = [side for side in sides if side[0] not in gone]
        if self._dims:
            sides = self._with_axes(sides)
        time_axis = next((at for at, side in enumerate(sides) if side[0] is _TIME), None)
        time_chunk = 1 if time_axis is None else sides.pop(time_axis)[2]
        dims = tuple(str(side[0]) for side in sides)
        if layout:
            chunks = tuple(side[2] for side in sides)
            layout = Layout(layout.dtype, dims, chunks, time_axis, time_chunk, layout.codecs)
        return layout, Form(dims, tuple(side[1] for side in sides), time_axis)

    def _with_axes(
        self, sides: Sequence[tuple[str | None, int, int]]
    ) -> list[tuple[str | None, int, int]]:
        """Time and the axes in front and in the store's order, if the chunks allow it."""
        lengths = {dim: len(self._axes.dims[dim].labels) for dim in self._dims}
        rank: dict[str | None, int] = {dim: at for at, dim in enumerate((_TIME, *self._dims))}
        own = [(name, lengths.get(str(name), size), chunk) for name, size, chunk in sides]
        gained = [(dim, lengths[dim], 1) for dim in self._dims if all(s[0] != dim for s in own)]
        ordered = sorted([*gained, *own], key=lambda side: rank.get(side[0], len(rank)))
        if [side for side in ordered if side[2] > 1] == [side for side in own if side[2] > 1]:
            return ordered
        movable = [side for side in ordered if side[0] in rank and side[2] == 1]
        return movable + [side for side in own if side not in movable]


def _cells_of(piece: Piece, held: Array) -> Array:
    steps = np.arange(piece.first, piece.first + piece.count)
    if piece.variable.time_axis is None:
        steps[:] = 0
    box = (slice(None), *(slice(span.first, span.first + span.count) for span in piece.spans))
    return held[box][steps]
