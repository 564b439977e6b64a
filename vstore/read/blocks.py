"""Which chunks a read touches, and where their values go."""

import itertools
import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from vstore.schema.catalog import ArrayEntry, Catalog, Variable
from vstore.schema.layout import Layout, axis_order
from vstore.schema.values import Array, boxes

_SMALL_CHUNK_BYTES = 1 << 17
_JOB_BYTES = 1 << 20

type Span = tuple[int, int]
type Move = tuple[slice, slice]
"""Steps within a row of chunks, and where they go in the output."""
type Key = tuple[str, int, int]
"""A chunk: the path of its array, its row and its column."""
type _Stretch = tuple[int, int, int]
"""Steps that count up by one: their position in the output, the first, and how many."""


@dataclass(frozen=True)
class Block:
    """Chunks of one row that are decoded as one: a large chunk, or many small ones."""

    counts: tuple[int, ...]
    columns: list[int]
    source: tuple[slice, ...]
    target: tuple[slice, ...]


@dataclass(slots=True)
class Job:
    """The same block of one or more rows of an array."""

    path: str
    entry: ArrayEntry
    block: Block
    rows: Sequence[tuple[int, list[Move]]]
    axes: tuple[int, ...]
    """Transposes the output to the array's own order of dimensions."""

    @property
    def keys(self) -> list[Key]:
        return [(self.path, row, column) for row, _ in self.rows for column in self.block.columns]


def jobs_of(
    catalog: Catalog, variable: Variable, steps: Sequence[int] | Array, region: tuple[Span, ...]
) -> tuple[list[Job], Array]:
    """The jobs of a read, and which of its steps they cover. A step of -1 is lacking."""
    jobs = []
    covered = np.zeros(len(steps), bool)
    for path, parts in _by_segment(catalog, variable, steps).items():
        entry = catalog.arrays[path]
        order = axis_order(variable.dims, entry.layout.dims)
        axes = (0, *(axis + 1 for axis in order))
        rows = _moves_by_row(entry.layout.time_chunk, parts).items()
        most = _chunks_a_job(entry.layout)
        for block in _blocks_of(entry.layout, entry.shape, tuple(region[axis] for axis in order)):
            at_once = max(1, most // len(block.columns))
            jobs += [Job(path, entry, block, r, axes) for r in itertools.batched(rows, at_once)]
        for at, _, count in parts:
            covered[at : at + count] = True
    return jobs, covered


def _chunks_a_job(layout: Layout) -> int:
    """A field in a format of its own is slow to decode, however small."""
    return 1 if layout.field_codec else _JOB_BYTES // layout.chunk_bytes


@lru_cache(maxsize=64)
def _blocks_of(layout: Layout, shape: tuple[int, ...], region: tuple[Span, ...]) -> list[Block]:
    if any(start == stop for start, stop in region):
        return []
    sides, grid = layout.chunks, layout.grid(shape)
    first = [start // side for (start, _), side in zip(region, sides, strict=True)]
    touched = [
        -(-stop // side) - at for (_, stop), side, at in zip(region, sides, first, strict=True)
    ]
    limit = _chunks_a_job(layout) if layout.chunk_bytes < _SMALL_CHUNK_BYTES else 1
    strides = [math.prod(grid[axis + 1 :]) for axis in range(len(grid))]
    blocks = []
    for box in boxes(touched, limit):
        ends = tuple((at + part.start, at + part.stop) for at, part in zip(first, box, strict=True))
        source, target = [], []
        for (low, high), side, (start, stop) in zip(ends, sides, region, strict=True):
            begin, end = max(start, low * side), min(stop, high * side)
            source.append(slice(begin - low * side, end - low * side))
            target.append(slice(begin - start, end - start))
        offsets = (range(lo * s, hi * s, s) for (lo, hi), s in zip(ends, strides, strict=True))
        columns = [sum(position) for position in itertools.product(*offsets)]
        counts = tuple(high - low for low, high in ends)
        blocks.append(Block(counts, columns, tuple(source), tuple(target)))
    return blocks


def _stretches(steps: Sequence[int] | Array) -> Iterator[_Stretch]:
    given = np.asarray(steps)
    listed = given.tolist()
    # The usual case, for which NumPy would cost more than a small window's values.
    if listed and listed[0] >= 0 and listed == list(range(listed[0], listed[0] + len(listed))):
        yield 0, listed[0], len(listed)
        return
    breaks = np.flatnonzero((given[1:] != given[:-1] + 1) | (given[:-1] < 0)) + 1
    for at, stop in itertools.pairwise([0, *breaks.tolist(), len(given)]):
        if stop > at and given[at] >= 0:
            yield at, int(given[at]), stop - at


def _by_segment(
    catalog: Catalog, variable: Variable, steps: Sequence[int] | Array
) -> dict[str, list[_Stretch]]:
    """The stretches of each segment, in its own steps."""
    parts = defaultdict(list)
    for at, first, count in _stretches(steps):
        number = max(0, bisect_right(variable.segments, first, key=lambda s: s.start) - 1)
        for segment in itertools.islice(variable.segments, number, None):
            if segment.start >= first + count:
                break
            low = max(first, segment.start)
            high = min(first + count, segment.start + catalog.arrays[segment.path].steps)
            if high > low:
                parts[segment.path].append((at + low - first, low - segment.start, high - low))
    return parts


def _moves_by_row(time_chunk: int, parts: Sequence[_Stretch]) -> dict[int, list[Move]]:
    rows: dict[int, list[Move]] = defaultdict(list)
    for at, first, count in parts:
        while count:
            row, within = divmod(first, time_chunk)
            taken = min(count, time_chunk - within)
            rows[row].append((slice(within, within + taken), slice(at, at + taken)))
            at, first, count = at + taken, first + taken, count - taken
    return rows
