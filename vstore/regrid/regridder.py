"""`Regridder`: the weights between two grids, made tile by tile as they are needed."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Literal

import numpy as np
from scipy import sparse

from vstore.errors import UsageError
from vstore.regrid import areas
from vstore.regrid.cells import OUTSIDE, Cells, Stencil
from vstore.regrid.curvilinear import Curvilinear
from vstore.regrid.rows import Rectilinear, Reduced
from vstore.regrid.scattered import Scattered
from vstore.regrid.weights import Block, Piece, Weights, shortest_span
from vstore.schema.values import Array

type Method = Literal["nearest", "bilinear", "area"]

_CELLS_A_TILE = 1 << 16
_KEPT_BYTES = 1 << 28
_PREPARED_CELLS = 1 << 21
_PROBES = 4096
_COARSER = 1.1
"""A target whose cells have this many times the source's area is coarser."""
_GOLDEN = (math.sqrt(5) - 1) / 2


def cells_of(lat: Array, lon: Array) -> Cells:
    """Tell the kind of a grid from its places."""
    if grid := Rectilinear.recognize(lat, lon) or Reduced.recognize(lat, lon):
        return grid
    return Curvilinear(lat, lon) if lat.ndim == 2 and min(lat.shape) > 1 else Scattered(lat, lon)


def _flat(index: Sequence[Array], shape: Sequence[int]) -> Array:
    """The numbers of all cells that have these indices along each dimension."""
    cells = np.zeros(1, np.int64)
    for along, size in zip(index, shape, strict=True):
        cells = (cells[:, None] * size + along).ravel()
    return cells


def _probes(grid: Cells, starts: Sequence[int], shape: Sequence[int]) -> Array:
    """Some cells of a box that have a place, spread so that they fall in with no row or column."""
    count = math.prod(shape)
    numbers = np.arange(min(count, _PROBES))
    if count > _PROBES:
        numbers = (numbers * _GOLDEN % 1 * count).astype(np.int64)
    if shape:
        index = np.unravel_index(numbers, shape) + np.array(starts)[:, None]
        numbers = np.ravel_multi_index(tuple(index), grid.shape, mode="wrap")
    return _placed(grid, numbers)


def _placed(grid: Cells, cells: Array) -> Array:
    return np.asarray(cells[np.isfinite(grid.places(cells)).all(axis=0)])


class Regridder:
    """Takes values from a source grid to a target grid. It may be used from several threads.

    Each of the four arrays has degrees for every cell of its grid, and NaN where it has no place.
    """

    def __init__(
        self, source_lat: Array, source_lon: Array, target_lat: Array, target_lon: Array
    ) -> None:
        self._source = cells_of(source_lat, source_lon)
        self._target = cells_of(target_lat, target_lon)
        self._side = round(_CELLS_A_TILE ** (1 / max(target_lat.ndim, 1)))
        self._blocks: dict[tuple[Method, tuple[int, ...]], Block] = {}

    @cached_property
    def _source_probes(self) -> Array:
        return _probes(self._source, [0] * len(self._source.shape), self._source.shape)

    def _meetings(self, starts: Sequence[int], shape: Sequence[int]) -> tuple[Array, Array]:
        """Some cells of a box of the target that lie on the source, and the cells there."""
        source, target = self._source, self._target
        cells = _probes(target, starts, shape)
        if not len(cells) or not len(self._source_probes):
            return cells[:0], cells[:0]
        found = source.nearest(*target.places(cells))
        if (found == OUTSIDE).all() and math.prod(shape) > _PROBES:
            # A small source can lie between the probes.
            cells = target.nearest(*source.places(self._source_probes))
            cells = np.unique(cells[cells != OUTSIDE])
            index = np.stack(np.unravel_index(cells, target.shape), axis=-1)
            cells = cells[((index - starts) % target.shape < shape).all(axis=1)]
            found = source.nearest(*target.places(cells))
        return cells[found != OUTSIDE], found[found != OUTSIDE]

    def overlaps(self, starts: Sequence[int], shape: Sequence[int]) -> bool:
        """Whether any cell in a box of the target lies on the source."""
        return bool(len(self._meetings(starts, shape)[0]))

    def reach(self, starts: Sequence[int], shape: Sequence[int]) -> list[tuple[int, int]]:
        """About which cells of the source a box of the target needs, as start and stop."""
        found, sizes = self._meetings(starts, shape)[1], self._source.shape
        spans = map(shortest_span, np.unravel_index(found, sizes) if sizes else (), sizes)
        return [
            (0, length) if start + length > size else (start, start + length)
            for (start, length), size in zip(spans, sizes, strict=True)
        ]

    @cached_property
    def default_method(self) -> Method:
        """By area if the target's cells are the larger ones where the grids meet."""
        if not self._target.has_areas:
            return "bilinear"
        cells, found = self._meetings([0] * len(self._target.shape), self._target.shape)
        theirs = areas.cell_areas(self._source, found)
        is_coarser = areas.cell_areas(self._target, cells) > _COARSER * theirs
        return "area" if 2 * is_coarser.sum() > len(cells) else "bilinear"

    def prepare(self, method: Method, starts: Sequence[int], shape: Sequence[int]) -> None:
        """Make the weights of a box now, unless it is so large that crops should not wait."""
        self._require_suitable(method)
        if math.prod(shape) <= _PREPARED_CELLS:
            sides = zip(starts, shape, self._target.shape, strict=True)
            firsts = ([first for first, _, _ in self._cuts(*side)] for side in sides)
            for tile in itertools.product(*firsts):
                self._block(method, tile)

    def _require_suitable(self, method: Method) -> None:
        if method == "area" and not self._target.has_areas:
            raise UsageError(
                "Stations have no area to take a mean over. Use 'bilinear' or 'nearest'."
            )

    def weights(self, method: Method, starts: Sequence[int], shape: Sequence[int]) -> Weights:
        """For a box of the target, which may wrap round."""
        self._require_suitable(method)
        sides = zip(starts, shape, self._target.shape, strict=True)
        pieces = []
        for cuts in itertools.product(*(self._cuts(*map(int, side)) for side in sides)):
            tile = tuple(first for first, _, _ in cuts)
            rows = _flat([within for _, within, _ in cuts], [*map(len, self._tile_index(tile))])
            place = tuple(part for _, _, part in cuts)
            pieces.append(Piece.of(self._block(method, tile), rows, place))
        return Weights(pieces, self._source.shape)

    def _cuts(self, start: int, length: int, size: int) -> Iterator[tuple[int, Array, slice]]:
        """Along one dimension: a tile's first cell, the cells taken of it, and where they go."""
        at = 0
        while at < length:
            cell = (start + at) % size
            within = cell % self._side
            count = min(length - at, self._side - within, size - cell)
            yield cell - within, np.arange(within, within + count), slice(at, at + count)
            at += count

    def _tile_index(self, tile: Sequence[int]) -> list[Array]:
        sides = zip(tile, self._target.shape, strict=True)
        return [np.arange(first, min(first + self._side, size)) for first, size in sides]

    def _block(self, method: Method, tile: tuple[int, ...]) -> Block:
        """Threads that race make equal blocks, so no lock is there for Ctrl-C to leave held."""
        if (block := self._blocks.get((method, tile))) is not None:
            return block
        block = Block.of(self._shares(method, _flat(self._tile_index(tile), self._target.shape)))
        room = _KEPT_BYTES - block.nbytes
        for key, kept in reversed(self._blocks.copy().items()):
            if (room := room - kept.nbytes) < 0:
                with suppress(KeyError):
                    del self._blocks[key]
        self._blocks[method, tile] = block
        return block

    @cached_property
    def _source_reach(self) -> float:
        return 2 * areas.largest_radius(self._source, self._source_probes)

    def _shares(self, method: Method, cells: Array) -> sparse.csr_array:
        lat, lon = self._target.places(cells)
        rows = np.flatnonzero(np.isfinite(lat + lon))
        shape = len(cells), math.prod(self._source.shape)
        if not len(rows):
            return sparse.csr_array(shape)
        if method == "area":
            found = areas.area_shares(
                self._source, self._target, cells[rows], self._source_reach
            ).tocoo()
            return sparse.csr_array((found.data, (rows[found.row], found.col)), shape)
        if method == "nearest":
            nearest = self._source.nearest(lat[rows], lon[rows])[:, None]
            stencil = Stencil(np.maximum(nearest, 0), 1.0 * (nearest != OUTSIDE))
        else:
            stencil = self._source.linear(lat[rows], lon[rows])
        index = np.repeat(rows, stencil.cells.shape[1]), stencil.cells.ravel()
        return sparse.csr_array((stencil.weights.ravel(), index), shape)
