"""What `min_valid` and `weight_by` look at: the fields behind anchors, and the crops on them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count

import numpy as np

from vstore.sample.placement import Placement
from vstore.sample.samplers.base import Anchors
from vstore.sample.streams.stream import Input, Stream
from vstore.schema.values import Array, signature
from vstore.stats.fields import Fields
from vstore.stats.hashing import mixed
from vstore.stats.lookup import FieldSummaries, field_summaries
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

    def cells(self) -> Array:
        """Those of all crops, in turn."""
        return np.arange(self.first, self.first + self.corners + self.size - 1) % self.length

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
        self.rank, self.sweeps = len(placement.corners), []
        for dim in dims:
            side, length = placement.sides[name][dim], stream.grid.sizes[dim]
            low, high = placement.corners[side.leading]
            axis, first = list(placement.corners).index(side.leading), side.start(np.array(low))
            self.sweeps.append(Sweep(axis, int(first), high - low, side.size, length))
        self.crop_cells = math.prod(sweep.size for sweep in self.sweeps)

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

    def by_corner(self, values: Array) -> Array:
        """From (any, *own dimensions) to (any, *dimensions of the first grid), to broadcast."""
        axes = [sweep.axis for sweep in self.sweeps]
        values = values.transpose(0, *(np.argsort(axes) + 1).tolist())
        return values[:, *(slice(None) if axis in axes else None for axis in range(self.rank))]

    def crop_sums(self, cells: Array, dtype: str) -> Array:
        """From (any, *own grid) to the sum in each crop, as `by_corner` gives it."""
        for axis, sweep in enumerate(self.sweeps, 1):
            totals = np.moveaxis(cells.take(sweep.cells(), axis).cumsum(axis, dtype), axis, 0)
            cells = totals[sweep.size - 1 :].copy("K")
            cells[1:] -= totals[: -sweep.size]
            cells = np.moveaxis(cells, 0, axis)
        return self.by_corner(cells)


class StoredInput(SummarisedInput):
    """Channels whose cells are those of stored fields."""

    def __init__(self, name: str, stream: Stream, given: Input, placement: Placement) -> None:
        assert given.stored is not None
        self._stored = given.stored
        self._numbering = Fields(stream.archive, self._stored.name, stream.grid.dims)
        super().__init__(name, stream, given, placement, self._numbering.grid)
        self.summaries = field_summaries(self._numbering, self._stored.valid)

    def _fields(self, times: Array, member: int | None) -> tuple[Array, Array]:
        numbering, lead = self._numbering, self._numbering.dimensions.lead
        found, factors = self._stream.fields(self._stored, times, member)
        if numbering.layers == 1:
            return found, factors
        steps, leads = self._stored.steps_and_leads(found)
        firsts, spans = steps * numbering.layers, dict(self._stored.spans(member))
        if lead and self._stored.is_timed:
            firsts, spans[lead] = firsts + leads * numbering.stride(lead), (0, 1)
        layers = numbering.layers_within(spans)
        fields = np.where(found[:, :, None] < 0, -1, firsts[:, :, None] + layers[:, None])
        return fields.reshape(len(times), -1, found.shape[2]), factors.repeat(len(layers), axis=1)


class ComputedInput(SummarisedInput):
    """Derived or regridded channels, which are summarised by computing them on the whole grid."""

    def __init__(self, name: str, stream: Stream, given: Input, placement: Placement) -> None:
        super().__init__(name, stream, given, placement, stream.grid.dims)
        shape = tuple(sweep.length for sweep in self.sweeps)
        self.summaries = FieldSummaries(TileGrid.of(shape), self._read)
        frames = stream.shape(stream.grid.sizes)[0] if stream.has_steps else 1
        self._per_item = frames * len(stream.channels[given.channels])
        self._counter, self._numbers = count(), dict[tuple[int, int | None], int]()
        self._items: dict[int, tuple[int, int | None]] = {}

    def _fields(self, times: Array, member: int | None) -> tuple[Array, Array]:
        numbers = []
        for time in times.tolist():
            numbers.append(self._numbers.setdefault((time, member), next(self._counter)))
            self._items[numbers[-1]] = time, member
        fields = np.add.outer(np.array(numbers) * self._per_item, np.arange(self._per_item))
        return fields[..., None], np.ones((*fields.shape, 1), "f4")

    def _read(self, fields: Array) -> Array:
        stream, shape = self._stream, self.summaries.tiling.shape
        numbers, places = np.divmod(fields, self._per_item)
        out, corner = np.empty((len(fields), *shape), "f4"), np.zeros((1, len(shape)), np.int64)
        for number in np.unique(numbers).tolist():
            time, member = self._items[number]
            rows = None if member is None else np.array([stream.members.index(member)])
            values = stream.read(np.array([time]), corner, stream.grid.sizes, rows, physical=True)
            values = values.reshape(-1, len(stream.channels), *shape)[:, self._input.channels]
            out[numbers == number] = values.reshape(-1, *shape)[places[numbers == number]]
        return out


def _distinct(numbers: Array) -> tuple[Array, Array]:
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
        self.fields, self.places = _distinct(fields)

    @cached_property
    def mask_ids(self) -> Array:
        """By place."""
        return padded(self.summaries.mask_ids(self.fields))

    @cached_property
    def amounts(self) -> Array:
        """As (place, tile)."""
        return padded(self.summaries.amounts(self.fields).reshape(len(self.fields), -1))

    def mask_hashes(self) -> Array:
        """For each anchor: equal if its frames lack the same cells, and 0 if they lack none."""
        ids = self.mask_ids[self.places]
        hashes = (ids[..., 0] if ids.shape[2] == 1 else mixed(ids.sum(axis=2))).sum(axis=1)
        return mixed(hashes * np.uint64(signature(id(self.source)) | 1))

    def masks_of(self, rows: Array) -> tuple[Array, Array, Array]:
        """For some anchors: the ids of their masks, a field with each, and (anchor, frame, term)
        with the number of its mask, or -1 where nothing is missing."""
        places = self.places[rows]
        ids, firsts, numbers = np.unique(self.mask_ids[places], True, True)
        skipped = int(ids[0] == 0)
        fields = self.fields[places.flat[firsts[skipped:]]]
        return ids[skipped:], fields, numbers.reshape(places.shape) - skipped

    def totals(self, rows: Array) -> Array:
        """As (anchor, tile): the amounts of all frames. A difference counts if it is positive."""
        places, factors = self.places[rows], self.factors[rows]
        totals = np.zeros((len(rows), self.amounts.shape[1]), "f4")
        for frame in range(places.shape[1]):
            terms = self.amounts[places[:, frame]]
            totals += np.maximum(np.einsum("at,atx->ax", factors[:, frame].astype("f4"), terms), 0)
        return totals
