"""Which chunks a read touches, and where their values go."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from vstore.schema.layout import Layout
from vstore.schema.values import Array, boxes

SMALL_CHUNK_BYTES = 1 << 17
BATCH_BYTES = 1 << 20

type Span = tuple[int, int]
type Run = tuple[slice, slice]
"""Steps within a row of chunks, and where they go in the output."""


@dataclass(frozen=True)
class Block:
    """Chunks of one row that are decoded and cached as one: a large chunk, or many small ones."""

    key: tuple[Span, ...]
    counts: tuple[int, ...]
    columns: list[int]
    source: tuple[slice, ...]
    target: tuple[slice, ...]


@lru_cache(maxsize=64)
def blocks_of(layout: Layout, shape: tuple[int, ...], region: tuple[Span, ...]) -> list[Block]:
    sides, grid = layout.chunks, layout.grid(shape)
    first = [start // side for (start, _), side in zip(region, sides, strict=True)]
    touched = [
        -(-stop // side) - at for (_, stop), side, at in zip(region, sides, first, strict=True)
    ]
    limit = BATCH_BYTES // layout.chunk_bytes if layout.chunk_bytes < SMALL_CHUNK_BYTES else 1
    strides = [math.prod(grid[axis + 1 :]) for axis in range(len(grid))]
    blocks = []
    for box in boxes(touched, limit):
        key = tuple((at + part.start, at + part.stop) for at, part in zip(first, box, strict=True))
        source, target = [], []
        for (low, high), side, (start, stop) in zip(key, sides, region, strict=True):
            begin, end = max(start, low * side), min(stop, high * side)
            source.append(slice(begin - low * side, end - low * side))
            target.append(slice(begin - start, end - start))
        offsets = (range(lo * s, hi * s, s) for (lo, hi), s in zip(key, strides, strict=True))
        columns = [sum(position) for position in itertools.product(*offsets)]
        counts = tuple(high - low for low, high in key)
        blocks.append(Block(key, counts, columns, tuple(source), tuple(target)))
    return blocks


def stretches(steps: Sequence[int] | Array) -> Iterator[tuple[int, int, int]]:
    """Position in `steps`, first step and length of each stretch that counts up by one.

    A step of -1 stands for one that is lacking, and belongs to no stretch.
    """
    given = np.asarray(steps)
    breaks = np.flatnonzero((given[1:] != given[:-1] + 1) | (given[:-1] < 0)) + 1
    for at, stop in itertools.pairwise([0, *breaks.tolist(), len(given)]):
        if stop > at and given[at] >= 0:
            yield at, int(given[at]), stop - at


def runs_by_row(time_chunk: int, parts: Sequence[tuple[int, int, int]]) -> dict[int, list[Run]]:
    """`parts` are stretches, in steps of one array."""
    rows: dict[int, list[Run]] = defaultdict(list)
    for at, first, count in parts:
        while count:
            row, within = divmod(first, time_chunk)
            taken = min(count, time_chunk - within)
            rows[row].append((slice(within, within + taken), slice(at, at + taken)))
            at, first, count = at + taken, first + taken, count - taken
    return rows
