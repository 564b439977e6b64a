"""Which cells each stream gets, once a crop is drawn on the first stream's grid.

Corners are indices, as (item, dimension).
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from vstore.errors import UsageError
from vstore.read.archive import Span
from vstore.read.geography import Grid
from vstore.sample.samplers.centring import Centring, probes, product
from vstore.sample.samplers.draws import Draws, Rows
from vstore.sample.streams.errors import naming
from vstore.sample.streams.grid import StreamGrid
from vstore.sample.streams.stream import Stream
from vstore.schema.values import Array

_SAME_DEGREES = 5e-5
"""What float32 does to a longitude."""
_COMPARED_A_SIDE = 256
_MOST_DRAWS = 16


def _same_dims(own: StreamGrid, first: StreamGrid) -> dict[str, str] | None:
    """The first grid's dimension for each of a stream's own, if the two grids are the same."""
    if own.is_same(first):
        return {dim: dim for dim in own.dims}
    if len(own.dims) != len(first.dims):
        return None
    grid, first_grid = own.places(), first.places()
    for order in itertools.permutations(first.dims):
        if [own.sizes[dim] for dim in own.dims] != [first.sizes[dim] for dim in order]:
            continue
        if grid and first_grid:
            axes = [first.dims.index(dim) for dim in order]
            is_same = _same_places(
                grid, first_grid.lat.transpose(axes), first_grid.lon.transpose(axes)
            )
        else:
            is_same = order == own.dims and all(_same_coordinate(own, first, d) for d in order)
        if is_same:
            return dict(zip(own.dims, order, strict=True))
    return None


def _same_places(grid: Grid, lat: Array, lon: Array) -> bool:
    """A grid with rows and columns is smooth, so that some of its cells tell."""
    some = tuple(slice(None, None, 1 + n // _COMPARED_A_SIDE * (lat.ndim > 1)) for n in lat.shape)
    east = (grid.lon[some] - lon[some] + 180) % 360 - 180
    return not (np.hypot(east, grid.lat[some] - lat[some]) > _SAME_DEGREES).any()


def _same_coordinate(own: StreamGrid, first: StreamGrid, dim: str) -> bool:
    ours, theirs = own.coordinate(dim), first.coordinate(dim)
    return ours is None or theirs is None or np.allclose(ours, theirs, rtol=1e-6, atol=0)


@dataclass(frozen=True)
class Side:
    """Along a dimension that a stream shares with the first: its cells for a given corner."""

    leading: str
    """The first grid's name for the dimension."""
    size: int
    shift: int | None
    """From the corner of the drawn crop to its own; None where it does not move."""
    fixed: int = 0

    def start(self, corners: Array) -> Array:
        return np.full_like(corners, self.fixed) if self.shift is None else corners + self.shift


class Boxes(NamedTuple):
    """The crops of one stream for some items."""

    corners: Array
    """They may lie below zero or reach past the end, across the seam of a global grid."""
    is_reversed: Array | None = None
    """As (item, dimension): whether the crop runs against the stream's own grid."""

    def cut(self, rows: slice) -> "Boxes":
        return Boxes(*(own if own is None else own[rows] for own in self))  # type: ignore[arg-type]


class Placement:
    """Draws crops on the first stream's grid, and finds each stream's cells for them."""

    def __init__(self, streams: Mapping[str, Stream], crop: Mapping[str, int]) -> None:
        self._streams, (self.first, first) = streams, next(iter(streams.items()))
        self.first_grid, self.crop = first.grid, dict(crop or first.crop)
        self.grid_shape = np.array([first.grid.sizes[dim] for dim in first.grid.dims], np.int64)
        self.lengths = {d: self.crop.get(d, first.grid.lengths[d]) for d in first.grid.dims}
        """Of the drawn crop, along each dimension of the first grid."""
        self.corners: dict[str, Span] = {}
        """Along each dimension of the first grid, where the drawn crop may start."""
        for dim, length in self.lengths.items():
            low, high = self.first_grid.region[dim]
            self.corners[dim] = low, high - length + 1
        self.sides: dict[str, dict[str, Side]] = {}
        """For the streams on the first one's grid."""
        self._centred: dict[str, Centring] = {}
        for name, stream in streams.items():
            with naming(repr(name)):
                if (dims := _same_dims(stream.grid, self.first_grid)) is not None:
                    self.sides[name] = {d: self._side(stream, d, dims[d]) for d in dims}
                elif stream.crop:
                    self._centred[name] = Centring(
                        stream.grid, stream.crop, self.first_grid, self.crop
                    )

    def _side(self, stream: Stream, dim: str, leading: str) -> Side:
        """A crop of its own is centred on the drawn one, which must leave room for it."""
        grid, drawn = stream.grid, self.first_grid.region[leading]
        (low, high), whole = grid.region[dim], grid.sizes[dim]
        is_bounded = dim in grid.bounded
        if leading not in self.crop and dim not in stream.crop:
            low, high = (low, high) if is_bounded else drawn
            return Side(leading, high - low, None, low)
        size = stream.crop.get(dim, self.lengths[leading])
        shift = (self.lengths[leading] - size) // 2
        if drawn[0] < 0 and not is_bounded:
            return Side(leading, size, shift)
        if min(low, drawn[0]) < 0:
            turn = whole * round((sum(drawn) - low - high) / 2 / whole)
            low, high = low + turn, high + turn
        if leading not in self.crop:
            return Side(leading, size, None, min(max(drawn[0] + shift, low), high - size))
        start, stop = self.corners[leading]
        start, stop = max(start, low - shift), min(stop, high - size - shift + 1)
        if start >= stop:
            raise UsageError(
                f"Its region has no room for {size} cells of {dim} where the streams before it "
                "have theirs. Give it the same region, or choose a smaller crop."
            )
        self.corners[leading] = start, stop
        return Side(leading, size, shift)

    def sizes(self, name: str) -> dict[str, int]:
        """Of a stream's crops."""
        if name in self.sides:
            return {dim: side.size for dim, side in self.sides[name].items()}
        stream = self._streams[name]
        return stream.grid.lengths | stream.crop

    def boxes(self, name: str, corners: Array) -> Boxes:
        """A stream's crops for drawn corners that fit."""
        if name in self._centred:
            return Boxes(*self._centred[name].place(corners))
        grid = self._streams[name].grid
        own = np.empty((len(corners), len(grid.dims)), np.int64)
        for axis, dim in enumerate(grid.dims):
            if name in self.sides:
                side = self.sides[name][dim]
                own[:, axis] = side.start(corners[:, self.first_grid.dims.index(side.leading)])
            else:
                own[:, axis] = grid.region[dim][0]
        return Boxes(own)

    def reach(self, name: str) -> dict[str, Span]:
        """All cells that a stream may get; on another grid, its whole region."""
        grid = self._streams[name].grid
        reach = {dim: grid.region[dim] for dim in grid.dims}
        for dim, side in self.sides.get(name, {}).items():
            first, last = side.start(np.array(self.corners[side.leading]) - [0, 1]).tolist()
            reach[dim] = first, last + side.size
        return reach

    @property
    def is_free(self) -> bool:
        """Whether every corner fits."""
        return not self._centred

    def fits(self, corners: Array) -> Array:
        """Whether the middle of each crop lies on every grid whose crop is centred on it."""
        fits = np.ones(len(corners), bool)
        for centring in self._centred.values():
            fits &= centring.fits(corners)
        return fits

    def draw(self, draws: Draws) -> Array:
        """Corners, evenly among those that fit."""
        corners = np.empty((len(draws), len(self.corners)), np.int64)
        corners[:] = [low for low, _ in self.corners.values()]
        rows = np.arange(len(draws))
        for _ in range(_MOST_DRAWS):
            for dim in draws.ordered(self.crop):
                low, high = self.corners[dim]
                corners[rows, self.first_grid.dims.index(dim)] = low + draws.integers(
                    high - low, rows
                )
            if self.is_free or not len(rows := rows[~self.fits(corners[rows])]):
                return corners
        corners[rows] = self.fallback(draws, rows)
        return corners

    def fallback(self, draws: Draws, rows: Rows) -> Array:
        """Corners that are known to fit, for grids that overlap too little to hit one by chance."""
        return np.asarray(self._fitting[draws.integers(len(self._fitting), rows)])

    @cached_property
    def _fitting(self) -> Array:
        """Spread over the first grid, and then over the others, which may be far smaller."""
        found = [probes(self.corners)]
        low, high = np.array([*self.corners.values()], np.int64).reshape(-1, 2).T
        for centring in self._centred.values() if self.crop else ():
            corners = centring.first_cells() - np.array([*self.lengths.values()]) // 2
            found.append(np.clip(corners, low, high - 1))
        corners = np.concatenate(found)
        return np.asarray(corners[self.fits(corners)])

    def tiles(self, overlap: int) -> Array:
        """The corners, row by row, of crops that cover the region. The last of a row moves inwards.

        A stream with a smaller crop of its own sets the distance, so that it leaves no holes.
        """
        starts = []
        for dim, (low, high) in self.corners.items():
            sides = (side for own in self.sides.values() for side in own.values())
            moving = (side.size for side in sides if side.leading == dim and side.shift is not None)
            size = min([self.lengths[dim], *moving])
            if high - low > 1 and overlap >= size:
                raise UsageError(
                    f"overlap={overlap} must be less than the crop, which has {dim}={size}."
                )
            starts.append(np.append(np.arange(low, high - 1, max(size - overlap, 1)), high - 1))
        corners = product(*starts)
        if not len(corners := corners[self.fits(corners)]):
            raise self._no_overlap()
        return corners

    def require_overlap(self) -> None:
        if self._centred and not len(self._fitting):
            raise self._no_overlap()

    def _no_overlap(self) -> UsageError:
        return UsageError(
            f"The stream {' or '.join(map(repr, self._centred))} covers none of the places at "
            "which the first stream is cropped. Give it another region, or no crop."
        )

    def require_cover(self, before: "Placement") -> None:
        """Refuse a larger crop of which a centred one would be only a patch in the middle."""
        if all(length <= before.lengths[dim] for dim, length in self.lengths.items()):
            return
        for name in (name for name, stream in self._streams.items() if stream.crop):
            if name in self._centred:
                is_patch = not self._centred[name].covers(self._fitting[len(self._fitting) // 2])
            else:
                is_patch = any(
                    before.lengths[side.leading] < side.size < self.lengths[side.leading]
                    for side in self.sides[name].values()
                )
            if is_patch:
                raise UsageError(
                    f"The stream {name!r} has a crop of its own, which would not cover the first "
                    "stream's any more. Go over the region with samples.tiles(), or put the stream "
                    "on the first one's grid with onto= and no crop."
                )
