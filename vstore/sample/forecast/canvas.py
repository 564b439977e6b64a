"""The cells of a written forecast, and the blending of the crops that fall on them."""

import math
from functools import reduce

import numpy as np

from vstore.errors import UsageError
from vstore.read.archive import Span, require_memory
from vstore.sample.samplers.placement import Boxes
from vstore.sample.sets.join import Join
from vstore.schema.values import Array


class Canvas:
    """The box of a stream's grid that holds all of its crops."""

    def __init__(self, join: Join, name: str) -> None:
        self._placement, self._name = placement, _ = join.placement, name
        stream = join.streams[name]
        self._grid, self._factor = stream.grid, stream.spec.coarsen or 1
        self._sizes, dims = placement.sizes(name), stream.grid.dims
        self.cells: dict[str, Span] = placement.reach(name)
        corners = None
        if join.spec.tile_overlap is not None or not placement.crop:
            corners = placement.boxes(name, placement.tiles(join.spec.tile_overlap or 0)).corners
            for dim, own in zip(dims, corners.T.tolist(), strict=True):
                self.cells[dim] = min(own), max(own) + self._sizes[dim]
        for at, dim in enumerate(dims):
            start, stop = self.cells[dim]
            if stop - start > self._grid.sizes[dim]:
                self.cells[dim] = start, stop = 0, self._grid.sizes[dim]
            starts = np.arange(start, stop - self._sizes[dim] + 1)
            starts = starts if corners is None else corners[:, at]
            if ((np.append(starts, stop) - start) % self._factor).any():
                raise UsageError(
                    f"With coarsen={self._factor}, the crops of {name!r} have cells that are "
                    f"shifted against each other along {dim}. Write tiles(), with a region and an "
                    f"overlap that are multiples of {self._factor}."
                )
        self.shape = tuple((stop - start) // self._factor for start, stop in self.cells.values())
        self._frames = len(stream.timing.at), len(stream.channels)
        require_memory(8 * math.prod((*self._frames, *self.shape)), f"One anchor of {name!r}")
        # A model knows least at the rim of its crop, and weights that fall to it hide the seams.
        counts = (np.arange(1, self._sizes[dim] // self._factor + 1, dtype="f4") for dim in dims)
        ramps = (np.minimum(count, count[::-1]) for count in counts)
        self._weights: Array = reduce(np.multiply.outer, ramps, np.ones((), "f4"))

    def boxes(self, first_corners: Array) -> Boxes:
        """The stream's crops, from the `corner` of a batch, which is that of the first stream."""
        placement, drawn = self._placement, np.empty_like(first_corners)
        for at, (dim, side) in enumerate(placement.sides[placement.first].items()):
            low, size = placement.corners[dim][0], placement.first_grid.sizes[dim]
            moved = 0 if side.shift is None else (first_corners[:, at] - side.shift - low) % size
            drawn[:, at] = low + moved
        return placement.boxes(self._name, drawn)

    def blank(self) -> "Blend":
        return Blend((*self._frames, *self.shape))

    def paint(self, blend: "Blend", values: Array, boxes: Boxes, row: int) -> None:
        """Add the values of one item, as (step, channel, *grid)."""
        if boxes.is_reversed is not None:
            values = np.flip(values, tuple(2 + np.flatnonzero(boxes.is_reversed[row])))
        places = []
        for dim, corner in zip(self._grid.dims, boxes.corners[row].tolist(), strict=True):
            fine = corner - self.cells[dim][0] + np.arange(0, self._sizes[dim], self._factor)
            places.append(fine % self._grid.sizes[dim] // self._factor)
        if all(own[0] <= own[-1] for own in places):
            blend.add(tuple(slice(own[0], own[-1] + 1) for own in places), values, self._weights)
        else:
            blend.add(np.ix_(*places), values, self._weights)


class Blend:
    """A running weighted mean, which keeps a value exactly where all crops agree on it."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.mean, self._total = np.full(shape, np.nan, "f4"), np.zeros(shape, "f4")

    def add(self, cells: tuple[slice | Array, ...], values: Array, weights: Array) -> None:
        """NaN has no weight, so a cell lacks a value only if all of its crops do."""
        mean, before = self.mean[..., *cells], self._total[..., *cells]
        is_given = ~np.isnan(values)
        total = before + weights * is_given
        with np.errstate(all="ignore"):
            blended = np.where(before > 0, mean + (values - mean) * (weights / total), values)
        self.mean[..., *cells] = np.where(is_given & (values != mean), blended, mean)
        self._total[..., *cells] = total
