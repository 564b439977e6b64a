"""Which chunks some boxes touch, and where their values go.

All requests of a batch are planned together, as flat arrays with a row for each dimension, time
first. A *piece* is what one chunk gives to one box, or to a run of boxes at consecutive steps.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from vstore.read.index import ChunkIndex
from vstore.schema.values import Array

type Piece = tuple[Array, tuple[slice, ...]]
"""A view of an output, and the part of a chunk that fills it."""

_MOST_SLICES = 1 << 13


class Slices(dict[bytes, tuple[slice, ...]]):
    """Index tuples by the bytes of their starts and stops. Most recur, and are costly to make."""

    def __missing__(self, key: bytes) -> tuple[slice, ...]:
        if len(self) >= _MOST_SLICES:
            self.clear()
        ends = iter(memoryview(key).cast("q"))
        slices = self[key] = tuple(map(slice, ends, ends))
        return slices


@dataclass(frozen=True, eq=False)
class Request:
    """Boxes of one shape in one variable.

    `steps` has any shape but (), such as (item, frame). A step of -1 is lacking, and a static
    variable has the step 0. `starts` broadcasts to (*steps.shape, len(shape)), in the order of the
    variable's dimensions. A box that reaches past either end of a dimension wraps round it.
    """

    name: str
    steps: ArrayLike
    starts: ArrayLike
    shape: tuple[int, ...]

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (*np.shape(self.steps), *self.shape)


@dataclass(frozen=True, eq=False)
class ChunkPlan:
    """The pieces of some requests, sorted by chunk.

    The outputs are seen as one list of *rows*, each of the shape (frame, *box).
    """

    requests: Sequence[Request]
    chunks: Array
    """The numbers of the chunks, rising, each once."""
    arrays: Array
    """For each chunk, the number of its array in the index."""
    edges: Array
    """Chunk n has the pieces from `edges[n]` up to `edges[n + 1]`."""
    rows: Array
    """For each piece, the row that it goes to."""
    bounds: Array
    """As (2, piece, 2 * rank): starts and stops in turn, first in the chunk and then in the row."""
    lacking: Array
    """As (2, box): the row and the frame of each box that no array holds."""

    def rows_of(self, outs: Sequence[Array]) -> list[Array]:
        """The rows of the outputs, with the lacking boxes already filled."""
        rows: list[Array] = []
        for request, out in zip(self.requests, outs, strict=True):
            if out.shape != request.out_shape:
                raise ValueError(f"{request.name} needs {request.out_shape}, not {out.shape}")
            own = [out] if out.size else []
            for _ in range(out.ndim - len(request.shape) - 1):
                own = list(itertools.chain.from_iterable(own))
            rows += own
        for row, frame in zip(*self.lacking.tolist(), strict=True):
            rows[row][frame] = "" if rows[row].dtype.kind in "SO" else np.nan
        return rows

    def pieces(
        self, start: int, stop: int, rows: Sequence[Array], slices: Slices
    ) -> list[list[Piece]]:
        """Those of each of the chunks from `start` to `stop`, which belong to one array."""
        edges = self.edges[start : stop + 1].tolist()
        first, last = edges[0], edges[-1]
        own = list(map(rows.__getitem__, self.rows[first:last].tolist()))
        ends = 2 * own[0].ndim
        keys = self.bounds[:, first:last, :ends].view(f"V{8 * ends}")[..., 0].tolist()
        # Chained iterators keep the loop over pieces in C.
        sources, targets = map(slices.__getitem__, keys[0]), map(slices.__getitem__, keys[1])
        pieces: list[Any] = list(
            zip(map(np.ndarray.__getitem__, own, targets), sources, strict=True)
        )
        return [pieces[a - first : b - first] for a, b in itertools.pairwise(edges)]

    @property
    def extents(self) -> Array:
        """As (piece, rank): the shape of each piece."""
        return np.subtract(self.bounds[0, :, 1::2], self.bounds[0, :, ::2])


def plan_requests(index: ChunkIndex, requests: Sequence[Request]) -> ChunkPlan:
    """Plan without reading anything. The cost hardly depends on the number of boxes."""
    rank = 1 + max((len(request.shape) for request in requests), default=0)
    boxes = _boxes(index, requests, rank)
    steps = boxes[0]
    arrays = index.starts.searchsorted(steps, "right") - 1
    is_held = steps < index.stops[arrays]
    lacking = boxes[rank : rank + 2].compress(~is_held, 1)

    # A box goes on the run of the one before if it has the next step, and all else is equal.
    change = boxes[: rank + 1, 1:] - boxes[: rank + 1, :-1]
    change[0] -= 1
    edges = _edges(len(steps), change.any(axis=0) | (arrays[1:] != arrays[:-1]) | ~is_held[1:])
    is_held = is_held[edges[:-1]]
    heads, lengths = edges[:-1][is_held], (edges[1:] - edges[:-1])[is_held]
    runs, arrays = boxes.take(heads, 1), arrays[heads]

    low, rows, extent = runs[:rank], runs[rank], runs[rank + 1 :]
    target = np.zeros(low.shape, np.int64)
    target[0], extent[0] = extent[0], lengths
    low[0] -= index.starts[arrays]
    sizes = index.sizes[:rank].take(arrays, 1)
    if np.count_nonzero((low < 0) | (low + extent > sizes)):
        parents, _, low, extent, target = _split(low, extent, target, sizes)
        rows, arrays = rows[parents], arrays[parents]
    sides = index.sides[:rank].take(arrays, 1)
    parents, places, low, extent, target = _split(low, extent, target, sides)
    rows, arrays = rows[parents], arrays[parents]

    strides = index.strides[:rank].take(arrays, 1)
    chunks = index.first_chunks[arrays] + np.add.reduce(places * strides)
    order = chunks.argsort(kind="stable")
    chunks = chunks[order]
    edges = _edges(len(chunks), chunks[1:] != chunks[:-1])
    bounds = np.array([[low, low + extent], [target, target + extent]]).transpose(0, 3, 2, 1)
    bounds = np.ascontiguousarray(bounds).take(order, 1).reshape(2, len(order), 2 * rank)
    firsts = edges[:-1]
    return ChunkPlan(
        requests, chunks[firsts], arrays[order[firsts]], edges, rows[order], bounds, lacking
    )


def _edges(count: int, differs: Array) -> Array:
    """Where each run in a list begins, and then its end. `differs` compares with the one before."""
    begins = np.empty(count + 1, bool)
    begins[0], begins[1:-1], begins[-1] = True, differs, True
    return begins.nonzero()[0]


def _boxes(index: ChunkIndex, requests: Sequence[Request], rank: int) -> Array:
    """A column for each box: its step on the index's line, its starts, row, frame and shape."""
    filled = [(r, steps) for r in requests if (steps := np.asarray(r.steps)).size and all(r.shape)]
    boxes = np.zeros((2 * rank + 1, sum(steps.size for _, steps in filled)), np.int64)
    at = row = 0
    constants = []
    for request, steps in filled:
        dims, frames = len(request.shape), steps.shape[-1]
        own = boxes[:, at : at + steps.size].T.reshape(*steps.shape, -1)
        own[..., 0] = steps
        own[..., 1 : 1 + dims] = request.starts
        shape = (*request.shape, *[1] * (rank - 1 - dims))
        constants.append((index.offsets[request.name], at, row, frames, *shape))
        at, row = at + steps.size, row + steps.size // frames
    if filled:
        table = np.array(constants).T.repeat([steps.size for _, steps in filled], axis=1)
        boxes[0] += table[0]
        np.divmod(np.arange(at) - table[1], table[3], boxes[rank], boxes[rank + 1])
        boxes[rank] += table[2]
        boxes[rank + 2 :] = table[4:]
    return boxes


def _split(
    low: Array, extent: Array, target: Array, sides: Array
) -> tuple[Array | slice, Array, Array, Array, Array]:
    """Cut boxes along a grid of cells with these sides.

    For each part, give the box that it is of, the place of its cell, its start within that cell,
    its extent and its start in the target.
    """
    places, within = np.divmod(low, sides)
    ends = within + extent
    if not np.count_nonzero(ends > sides):
        return slice(None), places, within, extent, target
    counts = -(-ends // sides)
    inner = counts[::-1].cumprod(axis=0)[::-1]
    parents = np.arange(low.shape[1]).repeat(inner[0])
    number = np.arange(len(parents)) - (inner[0].cumsum() - inner[0])[parents]
    inner, counts, sides, places, within, ends, target = np.array(
        [inner, counts, sides, places, within, ends, target]
    ).take(parents, 2)
    moved = number % inner * counts // inner
    skipped = moved * sides
    start = np.maximum(within - skipped, 0)
    extent = np.minimum(ends - skipped, sides) - start
    return parents, places + moved, start, extent, target + skipped + start - within
