"""Which cells each stream gets, once a crop is drawn on the first stream's grid."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from vstore.errors import UsageError
from vstore.read.blocks import Span
from vstore.read.geography import Grid, NotLocatedError, coordinate_of, unit_vectors
from vstore.sample.regions import Spans
from vstore.sample.streams.recipe import Recipe, naming
from vstore.sample.streams.selection import Selection
from vstore.schema.values import Array

_SAME_DEGREES = 5e-5
"""What float32 does to a longitude."""
_PROBES_A_SIDE = 5


def _located(selection: Selection) -> Grid | None:
    try:
        return selection.located()
    except NotLocatedError:
        return None


def _same_dims(own: Selection, first: Selection) -> dict[str, str] | None:
    """The first grid's dimension for each of a stream's own, if the two grids are the same."""
    if own.group is first.group and set(own.grid) == set(first.grid):
        return {dim: dim for dim in own.grid}
    if len(own.grid) != len(first.grid):
        return None
    grid, first_grid = _located(own), _located(first)
    for order in itertools.permutations(first.grid):
        if list(own.sizes.values()) != [first.sizes[dim] for dim in order]:
            continue
        if grid and first_grid:
            axes = [first.grid.index(dim) for dim in order]
            east = (grid.lon - first_grid.lon.transpose(axes) + 180) % 360 - 180
            apart = np.hypot(east, grid.lat - first_grid.lat.transpose(axes))
            is_same = not (apart > _SAME_DEGREES).any()
        else:
            is_same = order == own.grid and all(_same_coordinate(own, first, d) for d in order)
        if is_same:
            return dict(zip(own.grid, order, strict=True))
    return None


def _same_coordinate(own: Selection, first: Selection, dim: str) -> bool:
    ours, theirs = coordinate_of(own.group, dim), coordinate_of(first.group, dim)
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

    def start(self, corner: int) -> int:
        return self.fixed if self.shift is None else corner + self.shift


class _Places:
    """Where the cells of a grid are: on the globe, or else by coordinates of the same names."""

    def __init__(self, selection: Selection, grid: Grid | None) -> None:
        self.dims, self._sizes, self.grid = selection.grid, selection.sizes, grid
        self._axes = [] if grid else [coordinate_of(selection.group, dim) for dim in self.dims]

    @property
    def is_known(self) -> bool:
        return all(axis is not None for axis in self._axes)

    def at(self, indices: Sequence[Array]) -> Array:
        """As (*lengths, coordinate), for indices along each dimension."""
        indices = [own % size for own, size in zip(indices, self._sizes.values(), strict=True)]
        if self.grid:
            box = np.ix_(*indices)
            return unit_vectors(self.grid.lat[box], self.grid.lon[box])
        along = (np.asarray(axis, "f8")[own] for axis, own in zip(self._axes, indices, strict=True))
        planes = dict(zip(self.dims, np.meshgrid(*along, indexing="ij"), strict=True))
        return np.stack([planes[dim] for dim in sorted(planes)], axis=-1)

    def centre(self, cells: Spans) -> Array:
        middles = [np.array([sum(cells[d]) - 1, sum(cells[d])]) // 2 for d in self.dims]
        places = self.at(middles)
        return np.asarray(places.reshape(-1, places.shape[-1]).mean(axis=0))


class _Centring:
    """Puts the crop of a stream on another grid where the first stream's crop is."""

    def __init__(self, recipe: Recipe, first: Selection) -> None:
        own = self._selection = recipe.selection
        self._crop = recipe.crop
        grids = _located(own), _located(first)
        self._own, self._first = (
            _Places(selection, grid if all(grids) else None)
            for selection, grid in zip((own, first), grids, strict=True)
        )
        is_alike = set(own.grid) == set(first.grid) and self._own.is_known and self._first.is_known
        if len(own.grid) != 2 or not (all(grids) or is_alike):
            raise UsageError(
                "Its crop cannot be centred on the first stream's: that takes a 2-D grid, and "
                "latitudes and longitudes for both. Give it a region instead."
            )
        seam = self._own.grid and self._own.grid.seam
        self._seam = None if seam in own.bounded else seam

    @cached_property
    def _region(self) -> tuple[Array, Array]:
        """The places of the stream's cells, and half their squared lengths."""
        places = self._own.at([np.arange(*self._selection.spans[d]) for d in self._own.dims])
        halves = np.square(places).sum(axis=-1) / 2
        return np.nan_to_num(places), np.nan_to_num(halves, nan=np.inf)

    def _nearest(self, place: Array) -> dict[str, int]:
        places, halves = self._region
        found = np.unravel_index(np.argmin(halves - places @ place), halves.shape)
        spans = self._selection.spans
        return {dim: spans[dim][0] + int(at) for dim, at in zip(self._own.dims, found, strict=True)}

    def covers(self, first_cells: Spans) -> bool:
        """Whether the middle of these cells is no further from a cell than its neighbours are."""
        place = self._first.centre(first_cells)
        nearest, sizes = self._nearest(place), self._selection.sizes
        around = [np.clip(at + np.arange(-1, 2), 0, sizes[d] - 1) for d, at in nearest.items()]
        places = self._own.at(around)
        reach = np.nanmax(np.linalg.norm(places - places[1, 1], axis=-1))
        return not np.linalg.norm(place - places[1, 1]) > reach

    def cells(self, first_cells: Spans) -> dict[str, Span]:
        place, spans = self._first.centre(first_cells), self._selection.spans
        choices = []
        for dim, at in self._nearest(place).items():
            low, high = spans[dim]
            size = self._crop.get(dim, high - low)
            # An even size has its middle on either side of the nearest cell.
            starts = {at - size // 2, at - (size - 1) // 2}
            if dim != self._seam or dim not in self._crop:
                starts = {min(max(start, low), high - size) for start in starts}
            choices.append([(dim, (start, start + size)) for start in sorted(starts)])
        crops = map(dict, itertools.product(*choices))
        return min(crops, key=lambda crop: np.square(self._own.centre(crop) - place).sum())


class Placement:
    def __init__(self, recipes: Mapping[str, Recipe], crop: Mapping[str, int]) -> None:
        self._recipes, first = recipes, next(iter(recipes.values()))
        self._first, self.crop = first.selection, dict(crop or first.crop)
        self.corners: dict[str, Span] = {}
        """Along each dimension of the first grid, where the drawn crop may start."""
        for dim in self._first.grid:
            low, high = self._first.spans[dim]
            self.corners[dim] = low, high - self._length(dim) + 1
        self.sides: dict[str, dict[str, Side]] = {}
        """For the streams on the first one's grid."""
        self._centred: dict[str, _Centring] = {}
        for name, recipe in recipes.items():
            with naming(repr(name)):
                if (dims := _same_dims(recipe.selection, self._first)) is not None:
                    self.sides[name] = {d: self._side(recipe, d, dims[d]) for d in dims}
                elif recipe.crop:
                    self._centred[name] = _Centring(recipe, self._first)
        for name, centring in self._centred.items():
            if not any(map(centring.covers, self._probes())):
                raise UsageError(
                    f"The stream {name!r} covers none of the places at which the first stream is "
                    "cropped. Give it another region, or no crop."
                )

    def _length(self, dim: str) -> int:
        low, high = self._first.spans[dim]
        return self.crop.get(dim, high - low)

    def _side(self, recipe: Recipe, dim: str, leading: str) -> Side:
        """A crop of its own is centred on the drawn one, which must leave room for it."""
        selection, drawn = recipe.selection, self._first.spans[leading]
        (low, high), whole = selection.spans[dim], selection.sizes[dim]
        is_bounded = dim in selection.bounded
        if leading not in self.crop and dim not in recipe.crop:
            low, high = (low, high) if is_bounded else drawn
            return Side(leading, high - low, None, low)
        size = recipe.crop.get(dim, self._length(leading))
        shift = (self._length(leading) - size) // 2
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

    def _drawn(self, corner: Mapping[str, int]) -> dict[str, Span]:
        return {dim: (start, start + self._length(dim)) for dim, start in corner.items()}

    def _probes(self) -> Iterator[Spans]:
        starts = (
            np.unique(np.linspace(start, stop - 1, _PROBES_A_SIDE).astype(int)).tolist()
            for start, stop in self.corners.values()
        )
        for corner in itertools.product(*starts):
            yield self._drawn(dict(zip(self.corners, corner, strict=True)))

    @property
    def first_corner(self) -> dict[str, int]:
        return {dim: start for dim, (start, _) in self.corners.items()}

    def cells(self, name: str, corner: Mapping[str, int]) -> dict[str, Span]:
        """A stream's spans on its grid, for a crop drawn at `corner`."""
        if name in self._centred:
            return self._centred[name].cells(self._drawn(corner))
        if name not in self.sides:
            selection = self._recipes[name].selection
            return {dim: selection.spans[dim] for dim in selection.grid}
        starts = {dim: side.start(corner[side.leading]) for dim, side in self.sides[name].items()}
        return {dim: (at, at + self.sides[name][dim].size) for dim, at in starts.items()}

    def reach(self, name: str) -> dict[str, Span]:
        """All the cells that a stream's crops may have."""
        selection = self._recipes[name].selection
        if name not in self.sides:
            return {dim: selection.spans[dim] for dim in selection.grid}
        last_corner = {dim: stop - 1 for dim, (_, stop) in self.corners.items()}
        first, last = self.cells(name, self.first_corner), self.cells(name, last_corner)
        return {dim: (first[dim][0], last[dim][1]) for dim in first}
