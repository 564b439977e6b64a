"""From chosen anchors, crops and members to the chunks of a batch, and on to its arrays."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vstore.read.archive import Archive
from vstore.read.plan import Request
from vstore.sample.items import BatchPlan, Columns, Workspace
from vstore.sample.locality import Footprint
from vstore.sample.samplers.placement import Boxes, Placement
from vstore.sample.streams.stream import Stream, StreamPlan
from vstore.schema.values import Array

type Function = Callable[[Any], Any]

PART_FUNCTIONS = "functions of the part"
"""The key under which each row carries the functions of its part, if any part has some."""


@dataclass(frozen=True, eq=False)
class Piece:
    """The items of a batch that come from the same streams. Only a concatenation has several."""

    streams: Mapping[str, Stream]
    placement: Placement
    anchors: Array
    boxes: Mapping[str, Boxes]
    """For all streams, also those that are not read."""
    members: Mapping[str, Array]
    """For the streams that have one, its place in `Stream.members`."""
    rows: Array
    """Where the items lie in the batch, in rising order."""
    part: int | None = None
    functions: tuple[Function, ...] = ()
    """What `map` gave the part before it was concatenated."""

    def between(self, start: int, stop: int) -> "Piece":
        """Those of its items that lie in some rows, which then count from `start`."""
        if not start and self.rows[-1] < stop:
            return self
        cut = slice(*np.searchsorted(self.rows, [start, stop]))
        return replace(
            self,
            anchors=self.anchors[cut],
            boxes={name: boxes.cut(cut) for name, boxes in self.boxes.items()},
            members={name: members[cut] for name, members in self.members.items()},
            rows=self.rows[cut] - start,
        )

    def plan(self, name: str) -> StreamPlan:
        corners, sizes = self.boxes[name].corners, self.placement.sizes(name)
        stream = self.streams[name]
        return stream.plan(self.anchors, corners, sizes, self.members.get(name))

    def labels(self, plans: Mapping[str, StreamPlan]) -> dict[str, Array]:
        """The small columns, which say where and when the values are."""
        labels = {"corner": self.boxes[self.placement.first].corners % self.placement.grid_shape}
        for name, stream in self.streams.items():
            if stream.has_steps:
                labels[f"{name}_times"] = np.array(plans[name].times, order="C")
            if stream.has_steps and plans[name].leads is not None:
                labels[f"{name}_leads"] = np.array(plans[name].leads, order="C")
            if name in self.members:
                labels[f"{name}_member"] = stream.member_numbers[self.members[name]]
        if self.part is not None:
            labels["part"] = np.full(len(self.rows), self.part)
        return labels


def footprints_of(
    streams: Mapping[str, Stream], placement: Placement, times: Array
) -> list[Footprint]:
    """One for each box of a variable, however many streams read it."""
    reaches: dict[Any, list[int]] = {}
    for name, stream in streams.items():
        middle, cells = int(times[len(times) // 2]), placement.reach(name)
        for variable, spans, first, last in stream.footprints(middle, cells):
            key = stream.archive, variable, tuple(spans.items())
            reaches.setdefault(key, []).extend([first, last])
    # The long way from one summer to the next says nothing about neighbours.
    distances, share = np.diff(times), 1.0
    if len(distances):
        share = np.minimum(distances, 8 * np.median(distances)).mean() / distances.sum()
    footprints = []
    for (archive, variable, box), reach in reaches.items():
        first, last = archive.axis.in_microseconds.steps_before(times[[0, -1]]).tolist()
        advance, length = float((last - first) * share), max(reach) - min(reach) + 1
        footprints.append(Footprint(archive, [variable], dict(box), advance, length))
    return footprints


def _reverse(values: Array, is_reversed: Array) -> None:
    """In place, for values that end in the dimensions of (item, dimension)."""
    for axis, rows in enumerate(is_reversed.T, -is_reversed.shape[1]):
        if rows.any():
            values[rows] = np.flip(values[rows], axis)


def plan_batch(pieces: Sequence[Piece], *, with_functions: bool = False) -> BatchPlan:
    """The chunks of all streams of one archive are planned together, so each is decoded once."""
    plans = [{name: piece.plan(name) for name in piece.streams} for piece in pieces]
    requests: dict[Archive, list[Request]] = defaultdict(list)
    for piece, own in zip(pieces, plans, strict=True):
        for name, plan in own.items():
            requests[piece.streams[name].archive] += plan.requests
    chunks = {archive: archive.plan(own) for archive, own in requests.items() if own}
    count = sum(len(piece.rows) for piece in pieces)

    def assemble(space: Workspace) -> Columns:
        columns: dict[str, Array] = {}
        for name, stream in pieces[0].streams.items():
            shape = stream.shape(pieces[0].placement.sizes(name))
            columns[name] = space.output(name, (count, *shape), "f4")
        outs: dict[Archive, list[Array]] = defaultdict(list)
        started = []
        for piece, own in zip(pieces, plans, strict=True):
            first, last = piece.rows[[0, -1]].tolist()
            is_run = last - first + 1 == len(piece.rows)
            for name, plan in own.items():
                out = columns[name][first : last + 1]
                if not is_run:
                    out = space.scratch((len(piece.rows), *out.shape[1:]), "f4")
                targets, finish = plan.start(out, space.scratch)
                outs[piece.streams[name].archive] += targets
                started.append((piece, name, out, finish, is_run))
        for archive, chunk_plan in chunks.items():
            space.read(archive, chunk_plan, outs[archive])
        for piece, name, out, finish, is_run in started:
            finish()
            if (is_reversed := piece.boxes[name].is_reversed) is not None:
                _reverse(out, is_reversed)
            if not is_run:
                columns[name][piece.rows] = out
        for piece, own in zip(pieces, plans, strict=True):
            for key, values in piece.labels(own).items():
                if len(pieces) == 1:
                    columns[key] = values
                    continue
                if key not in columns:
                    columns[key] = np.empty((count, *values.shape[1:]), values.dtype)
                columns[key][piece.rows] = values
        if with_functions:
            functions = columns[PART_FUNCTIONS] = np.empty(count, object)
            for piece in pieces:
                for row in piece.rows.tolist():
                    functions[row] = piece.functions
        return dict(columns)

    return BatchPlan(chunks, assemble)
