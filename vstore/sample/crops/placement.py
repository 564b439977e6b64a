"""Which cells each stream gets, once a crop is drawn on the first stream's grid."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from vstore.errors import UsageError
from vstore.read.blocks import Span
from vstore.read.geography import Grid, coordinate_of
from vstore.sample.crops.centring import Centring, probes
from vstore.sample.regions import Spans
from vstore.sample.streams.recipe import Recipe, naming
from vstore.sample.streams.selection import Selection
from vstore.schema.values import Array

type Corner = dict[str, int]
type Cells = dict[str, dict[str, Span]]
"""By stream, its spans on its own grid."""

_SAME_DEGREES = 5e-5
"""What float32 does to a longitude."""
_COMPARED_A_SIDE = 256
_MOST_DRAWS = 16


def _same_dims(own: Selection, first: Selection) -> dict[str, str] | None:
    """The first grid's dimension for each of a stream's own, if the two grids are the same."""
    if own.group is first.group and set(own.grid) == set(first.grid):
        return {dim: dim for dim in own.grid}
    if len(own.grid) != len(first.grid):
        return None
    grid, first_grid = own.located_if_possible(), first.located_if_possible()
    for order in itertools.permutations(first.grid):
        if list(own.sizes.values()) != [first.sizes[dim] for dim in order]:
            continue
        if grid and first_grid:
            axes = [first.grid.index(dim) for dim in order]
            is_same = _same_places(
                grid, first_grid.lat.transpose(axes), first_grid.lon.transpose(axes)
            )
        else:
            is_same = order == own.grid and all(_same_coordinate(own, first, d) for d in order)
        if is_same:
            return dict(zip(own.grid, order, strict=True))
    return None


def _same_places(grid: Grid, lat: Array, lon: Array) -> bool:
    """A grid with rows and columns is smooth, so that some of its cells tell."""
    some = tuple(slice(None, None, 1 + n // _COMPARED_A_SIDE * (lat.ndim > 1)) for n in lat.shape)
    east = (grid.lon[some] - lon[some] + 180) % 360 - 180
    return not (np.hypot(east, grid.lat[some] - lat[some]) > _SAME_DEGREES).any()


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

    def reach(self, corners: Span) -> Span:
        return self.start(corners[0]), self.start(corners[1] - 1) + self.size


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
        self._centred: dict[str, Centring] = {}
        for name, recipe in recipes.items():
            with naming(repr(name)):
                if (dims := _same_dims(recipe.selection, self._first)) is not None:
                    self.sides[name] = {d: self._side(recipe, d, dims[d]) for d in dims}
                elif recipe.crop:
                    self._centred[name] = Centring(recipe, self._first)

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

    def sizes(self, name: str) -> dict[str, int]:
        """Of a stream's crops."""
        if name in self.sides:
            return {dim: side.size for dim, side in self.sides[name].items()}
        recipe = self._recipes[name]
        return recipe.selection.lengths | recipe.crop

    def cells(self, corner: Mapping[str, int]) -> Cells | None:
        """For a crop drawn at `corner`; None if its middle lies outside a grid that follows it."""
        only = {dim: (at, at + 1) for dim, at in corner.items()}
        cells = {name: self.reach(name, only) for name in self._recipes}
        drawn = {dim: (at, at + self._length(dim)) for dim, at in corner.items()}
        for name, centring in self._centred.items():
            if (centred := centring.cells(drawn)) is None:
                return None
            cells[name] = centred
        return cells

    def draw(self, rng: np.random.Generator) -> Cells:
        """Evenly among the corners that every stream can follow."""
        lowest = {dim: start for dim, (start, _) in self.corners.items()}
        for _ in range(_MOST_DRAWS):
            corner = lowest | {dim: int(rng.integers(*self.corners[dim])) for dim in self.crop}
            if (cells := self.cells(corner)) is not None:
                return cells
        return self._known_crops[rng.integers(len(self._known_crops))]

    @cached_property
    def _known_crops(self) -> list[Cells]:
        return list(self._probed_crops())

    def _probed_crops(self) -> Iterator[Cells]:
        """Spread over the first grid, and then over the others, which may be far smaller."""
        middles = (cell for other in self._centred.values() for cell in other.first_cells())
        corners = itertools.chain(probes(self.corners), map(self._around, middles))
        return (cells for cells in map(self.cells, corners) if cells is not None)

    def _around(self, cell: Mapping[str, int]) -> Corner:
        return {
            dim: min(max(cell[dim] - self._length(dim) // 2, start), stop - 1)
            for dim, (start, stop) in self.corners.items()
        }

    def require_overlap(self) -> None:
        if self._centred and next(self._probed_crops(), None) is None:
            raise UsageError(
                f"The stream {' or '.join(map(repr, self._centred))} covers none of the places at "
                "which the first stream is cropped. Give it another region, or no crop."
            )

    def reach(self, name: str, corners: Spans) -> dict[str, Span]:
        """The cells that a stream may get for these corners; on another grid, its whole region."""
        selection = self._recipes[name].selection
        if name not in self.sides:
            return {dim: selection.spans[dim] for dim in selection.grid}
        return {dim: side.reach(corners[side.leading]) for dim, side in self.sides[name].items()}
