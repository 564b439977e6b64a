"""What `min_valid` and `weight_by` look at: the fields behind anchors, and the crops on them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from vstore.sample.samplers.base import Anchors
from vstore.sample.samplers.placement import Placement
from vstore.sample.sources.stored import Stored
from vstore.sample.streams.stream import Input, Stream
from vstore.schema.values import Array, signature
from vstore.stats.fields import Fields
from vstore.stats.hashing import GOLDEN, distinct_rows, mixed
from vstore.stats.lookup import FieldSummaries, field_summaries
from vstore.stats.summaries import COMPLETE
from vstore.stats.tiling import TileGrid


@dataclass(frozen=True)
class Sweep:
    """Where the crops of a variable lie along one of its dimensions.

    The corner number `c` has the cells from `first + c` on. They may wrap round the grid.
    """

    axis: int
    """The number of the dimension in the first stream's grid."""
    first: int
    corners: int
    size: int
    length: int
    """Of the whole dimension."""

    def within(self, corners: slice) -> "Sweep":
        own = range(self.corners)[corners]
        return replace(self, first=self.first + own.start, corners=len(own))

    def cut(self, values: Array, axis: int) -> Array:
        """The cells of all crops, in turn."""
        stop = self.first + self.corners + self.size - 1
        if self.first >= 0 and stop <= self.length:
            return values[(slice(None),) * axis + (slice(self.first, stop),)]
        return values.take(np.arange(self.first, stop), axis, mode="wrap")

    def covering(self, cells: Array) -> tuple[Array, Array]:
        """The first corner whose crop has each cell, and the number of such corners."""
        places = (cells - self.first) % self.length
        lowest = np.maximum(places - self.size + 1, 0)
        return lowest, np.maximum(np.minimum(places + 1, self.corners) - lowest, 0)

    def cover(self, block: int, tile: int) -> Array:
        """As (block of corners, tile): the mean share of the tile that those crops cover."""
        starts = np.append(np.arange(0, self.corners, block), self.corners)
        edges = np.append(np.arange(0, self.length, tile), self.length)
        before = np.zeros((len(starts), len(edges)), np.int64)
        # Summed over the crops from a corner on, the cells before an edge are triangular numbers.
        for turn in range(3):
            distances = edges + turn * self.length - (self.first % self.length + starts[:, None])
            for sign, own in ((1, distances), (-1, distances - self.size)):
                before += sign * np.maximum(own, 0) * (own + 1) // 2
        cells = -np.diff(np.diff(before, axis=0), axis=1)
        return np.asarray(cells / np.outer(np.diff(starts), np.diff(edges)))


class SummarisedInput(ABC):
    """Neighbouring channels of one variable of a stream, by the summaries of their fields."""

    summaries: FieldSummaries

    def __init__(
        self, name: str, stream: Stream, given: Input, placement: Placement, dims: Sequence[str]
    ) -> None:
        self.stream_name, self.name, self._stream, self._input = name, given.name, stream, given
        self._placement, self._dims = placement, dims
        self.rank, self.sweeps = len(placement.corners), []
        for dim in dims:
            side, length = placement.sides[name][dim], stream.grid.sizes[dim]
            low, high = placement.corners[side.leading]
            axis, first = list(placement.corners).index(side.leading), side.start(np.array(low))
            self.sweeps.append(Sweep(axis, int(first), high - low, side.size, length))
        self.coarsen = stream.spec.coarsen or 1
        """A coarse cell lacks its value if any of its fine cells does."""
        self.crop_cells = math.prod(sweep.size for sweep in self.sweeps)

    @cached_property
    def geometry(self) -> int:
        """Equal for sources in whose crops the same mask lacks the same cells."""
        return signature(id(self.summaries), self.sweeps, self.coarsen)

    @abstractmethod
    def _fields(self, times: Array, member: int | None) -> tuple[Array, Array]:
        """Fields and their factors as (anchor, frame and channel, term), padded with -1."""

    def frames(self, anchors: Anchors) -> Iterator["FrameFields"]:
        """For each member that some of the anchors have, or may draw."""
        members: Sequence[int | None] = self._stream.members
        if self.stream_name in anchors.members:
            applies = np.equal.outer(np.array(members), anchors.members[self.stream_name])
        elif members[0] is None:
            applies = np.ones((1, len(anchors)), bool)
        else:
            times, places = np.unique(anchors.times, return_inverse=True)
            applies = self._stream.available(times)[:, places]
        for member, rows in zip(members, applies, strict=True):
            if rows.all():
                yield FrameFields(self, *self._fields(anchors.times, member))
            elif rows.any():
                own, factors = self._fields(anchors.times[rows], member)
                places = np.maximum(np.cumsum(rows) - 1, 0)
                yield FrameFields(
                    self, np.where(rows[:, None, None], own[places], -1), factors[places]
                )

    def is_readable(self, anchors: Anchors) -> bool:
        """A member that is drawn is not known before the crop."""
        return self.stream_name in anchors.members or len(self._stream.members) == 1

    def _positive(self, anchors: Anchors, corners: Array, sizes: Mapping[str, int]) -> Array:
        """Read boxes, and sum the positive values of all frames as (anchor, *own grid)."""
        stream, members = self._stream, None
        if (fixed := anchors.members.get(self.stream_name, stream.members[0])) is not None:
            fixed = np.broadcast_to(fixed, len(anchors))
            members = np.equal.outer(fixed, np.array(stream.members)).argmax(axis=1)
        values = stream.read(anchors.times, corners, sizes, members, physical=True)
        shape = [sizes[dim] for dim in stream.grid.dims]
        values = values.reshape(len(anchors), -1, len(stream.channels), *shape)
        values = values[:, :, self._input.channels]
        sums = values.sum(axis=(1, 2), dtype="f8", where=(values > 0) & (values < np.inf))
        return np.asarray(sums.transpose(0, *(stream.grid.dims.index(d) + 1 for d in self._dims)))

    def read_is_wet(self, anchors: Anchors, corners: Array) -> Array:
        """For one crop of each anchor."""
        boxes = self._placement.boxes(self.stream_name, corners)
        values = self._positive(anchors, boxes.corners, self._placement.sizes(self.stream_name))
        return np.asarray(values.reshape(len(anchors), -1).any(axis=1))

    def read_crop_amounts(self, anchor: Anchors) -> Array:
        """For all crops of one anchor, by corner."""
        corner = np.zeros((1, len(self.sweeps)), np.int64)
        cells = self._positive(anchor, corner, self._stream.grid.sizes)
        # Running sums leave rounding errors in crops that are dry.
        return np.asarray(
            np.maximum(self.crop_sums(cells, "f8"), 0) * (self.crop_sums(cells > 0, "i8") > 0)
        )

    def by_corner(self, values: Array) -> Array:
        """From (any, *own dimensions) to (any, *dimensions of the first grid), to broadcast."""
        axes = [sweep.axis for sweep in self.sweeps]
        values = values.transpose(0, *(np.argsort(axes) + 1).tolist())
        return values[:, *(slice(None) if axis in axes else None for axis in range(self.rank))]

    def crop_sums(
        self, cells: Array, dtype: str, step: int = 1, box: Sequence[slice] | None = None
    ) -> Array:
        """From (any, *own grid) to the sum of every `step`-th cell of each crop, by corner.

        `box` chooses some corners.
        """
        sweeps = [sweep.within(box[sweep.axis]) if box else sweep for sweep in self.sweeps]
        for axis, sweep in enumerate(sweeps, 1):
            cells = sweep.cut(cells, axis)
        for axis, sweep in enumerate(sweeps, 1):
            cells, size = np.moveaxis(cells, axis, 0), sweep.size
            if step == 1 and size > sweep.corners:
                # The cells that all crops have count as one.
                before, shared, after = np.split(cells, [sweep.corners - 1, size])
                cells = np.concatenate([before, shared.sum(0, dtype)[None], after])
                size = sweep.corners
            totals = np.empty_like(cells, dtype)
            for first in range(step):
                np.cumsum(cells[first::step], 0, dtype, totals[first::step])
            cells = totals[size - step :][: sweep.corners].copy("K")
            cells[step:] -= totals[: max(sweep.corners - step, 0)]
            cells = np.moveaxis(cells, 0, axis)
        return self.by_corner(cells)


class _NodeFields:
    """The fields that one node of a stream reads, by the numbers that their summaries have."""

    def __init__(self, stream: Stream, node: Stored, grid: Sequence[str] | None = None) -> None:
        self._stream, self._node = stream, node
        self.numbering = Fields(stream.archive, node.name, grid)

    @property
    def summaries(self) -> FieldSummaries:
        return field_summaries(self.numbering, self._node.valid)

    def __call__(self, times: Array, member: int | None) -> tuple[Array, Array]:
        """Fields and their factors as (anchor, frame, channel, term), padded with -1."""
        numbering, node, lead = self.numbering, self._node, self.numbering.dimensions.lead
        found, factors = (own[:, :, None] for own in self._stream.fields(node, times, member))
        if numbering.layers == 1:
            return found, factors
        steps, leads = node.steps_and_leads(found)
        firsts, spans = steps * numbering.layers, dict(node.spans(member))
        if lead and node.is_timed:
            firsts, spans[lead] = firsts + leads * numbering.stride(lead), (0, 1)
        fields = np.where(found < 0, -1, firsts + numbering.layers_within(spans)[:, None])
        return fields, np.broadcast_to(factors, fields.shape)


class StoredInput(SummarisedInput):
    """Channels whose cells are those of stored fields."""

    def __init__(self, name: str, stream: Stream, given: Input, placement: Placement) -> None:
        assert given.stored is not None
        self._stored = _NodeFields(stream, given.stored, stream.grid.dims)
        super().__init__(name, stream, given, placement, self._stored.numbering.grid)
        self.summaries = self._stored.summaries

    def _fields(self, times: Array, member: int | None) -> tuple[Array, Array]:
        fields, factors = self._stored(times, member)
        shape = len(times), -1, fields.shape[-1]
        return fields.reshape(shape), factors.reshape(shape)


class ComputedInput(SummarisedInput):
    """Derived or regridded channels, which are summarised by computing them on the whole grid.

    Frames from the same fields are computed once. Where only the missing cells matter, and follow
    from those of the stored fields, one frame stands for all that are made from the same masks.
    """

    def __init__(
        self, name: str, stream: Stream, given: Input, placement: Placement, *, is_weighed: bool
    ) -> None:
        super().__init__(name, stream, given, placement, stream.grid.dims)
        shape = tuple(sweep.length for sweep in self.sweeps)
        self.summaries = FieldSummaries(TileGrid.of(shape), self._read)
        self._nodes = [_NodeFields(stream, node) for node in given.nodes]
        self._by_masks = given.follows_masks and not is_weighed
        self._channels = len(stream.channels[given.channels])
        self._examples: dict[int, tuple[int, int | None, int]] = {}
        """By the number of a frame: an anchor that has it, the member, and its place there."""

    def _frame_hashes(self, times: Array, member: int | None) -> Array:
        """As (anchor, frame)."""
        hashes = np.zeros((len(times), 1), "u8")
        if not self._by_masks and self._stream.has_steps:
            # A formula may have a forcing.
            hashes = self._stream.timing.wanted(times).astype("u8")
        for node in self._nodes:
            fields, _ = node(times, member)
            marks = fields.astype("u8") + 1
            if self._by_masks:
                distinct, places = distinct_fields(fields)
                marks = padded(node.summaries.mask_ids(distinct))[places]
            for channel in np.moveaxis(mixed(marks).sum(axis=3), 2, 0):
                hashes = mixed(hashes + GOLDEN) + channel
        return mixed(hashes)

    def _fields(self, times: Array, member: int | None) -> tuple[Array, Array]:
        hashes = self._frame_hashes(times, member)
        # The first field of a frame has its number, and its other channels follow.
        numbers = (hashes >> 1).astype(np.int64) // self._channels // 2 * self._channels
        distinct, firsts = np.unique(numbers, return_index=True)
        rows, frames = np.divmod(firsts, numbers.shape[1])
        for number, time, frame in np.stack([distinct, times[rows], frames], axis=1).tolist():
            self._examples.setdefault(number, (time, member, frame))
        fields = np.add.outer(numbers, np.arange(self._channels)).reshape(len(times), -1, 1)
        return fields, np.ones(fields.shape, "f4")

    def _read(self, fields: Array) -> Array:
        stream, shape = self._stream, self.summaries.tiling.shape
        channels = fields % self._channels
        examples = [self._examples[number] for number in (fields - channels).tolist()]
        out, corner = np.empty((len(fields), *shape), "f4"), np.zeros((1, len(shape)), np.int64)
        for time, member in {example[:2] for example in examples}:
            rows = None if member is None else np.array([stream.members.index(member)])
            values = stream.read(np.array([time]), corner, stream.grid.sizes, rows, physical=True)
            values = values.reshape(-1, len(stream.channels), *shape)[:, self._input.channels]
            for at, example in enumerate(examples):
                if example[:2] == (time, member):
                    out[at] = values[example[2], channels[at]]
        return out


def distinct_fields(numbers: Array) -> tuple[Array, Array]:
    """The distinct numbers from 0 on, and the place of each among them; -1 stays -1."""
    is_padded = numbers.min() < 0
    high = int(numbers.max())
    low = int(numbers.min(where=numbers >= 0, initial=high) if is_padded else numbers.min())
    if high - low > 4 * numbers.size:
        distinct = np.unique(numbers[numbers >= 0])
        return distinct, np.where(numbers < 0, -1, np.searchsorted(distinct, numbers))
    # Anchors that follow each other read fields that do, so that no sorting is needed.
    offsets = np.maximum(numbers - low, -1) if is_padded else numbers - low
    is_used = np.zeros(high - low + 2, bool)
    is_used[offsets] = True
    if is_used[:-1].all():
        return np.arange(low, high + 1), offsets
    return np.flatnonzero(is_used[:-1]) + low, np.append(np.cumsum(is_used[:-1]) - 1, -1)[offsets]


def padded(rows: Array) -> Array:
    """With a last row of zeros, which the place -1 takes."""
    return np.concatenate([rows, np.zeros((1, *rows.shape[1:]), rows.dtype)])


class FrameMasks(NamedTuple):
    """The masks of some anchors. A frame lacks the cells that any of its terms lacks."""

    ids: Array
    fields: Array
    """One with each mask."""
    terms: Array
    """As (distinct frame, term): the place of its mask in `ids`, or -1 if nothing is missing."""
    frames: Array
    """As (anchor, frame): its row in `terms`."""


class FrameFields:
    """The frames of one source and member for some anchors. A frame is made from its terms.

    Attributes
    ----------
    fields
        The distinct fields.
    places, factors
        As (anchor, frame, term): the place in `fields` or -1, and by what that field is multiplied.
    """

    def __init__(self, source: SummarisedInput, fields: Array, factors: Array) -> None:
        self.source, self.summaries, self.factors = source, source.summaries, factors
        self.fields, self.places = distinct_fields(fields)

    @cached_property
    def mask_ids(self) -> Array:
        """By place."""
        return padded(self.summaries.mask_ids(self.fields))

    @cached_property
    def amounts(self) -> Array:
        """As (place, tile)."""
        return padded(self.summaries.amounts(self.fields).reshape(len(self.fields), -1))

    @cached_property
    def mask_hashes(self) -> Array:
        """For each anchor: equal if its frames lack the same cells, and 0 if they lack none."""
        ids = self.mask_ids[self.places]
        hashes = (ids[..., 0] if ids.shape[2] == 1 else mixed(ids.sum(axis=2))).sum(axis=1)
        return mixed(hashes * np.uint64(signature(id(self.source)) | 1))

    def masks_of(self, rows: Array) -> FrameMasks:
        """For some anchors."""
        places = self.places[rows]
        ids, firsts, numbers = np.unique(self.mask_ids[places], True, True)
        skipped = int(ids[0] == COMPLETE)
        terms, frames = np.arange(len(ids))[:, None], numbers.ravel()
        if places.shape[2] > 1:
            terms = np.sort(numbers.reshape(-1, places.shape[2]))
            frames = distinct_rows(terms, {})
            terms = terms[np.unique(frames, return_index=True)[1]]
        fields = self.fields[places.flat[firsts[skipped:]]]
        return FrameMasks(ids[skipped:], fields, terms - skipped, frames.reshape(len(rows), -1))

    def totals(self, rows: Array) -> Array:
        """As (anchor, tile): the amounts of all frames. A difference counts if it is positive."""
        places, factors = self.places[rows], self.factors[rows]
        totals = np.zeros((len(rows), self.amounts.shape[1]), "f4")
        for frame in range(places.shape[1]):
            terms = self.amounts[places[:, frame]]
            totals += np.maximum(np.einsum("at,atx->ax", factors[:, frame].astype("f4"), terms), 0)
        return totals
