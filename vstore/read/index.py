"""A number for every chunk of a group, and the tables that lead from steps and cells to it."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from vstore.read.tiles import Tiling
from vstore.schema.catalog import ArrayEntry, Variable
from vstore.schema.layout import Coding, axis_order
from vstore.schema.values import Array
from vstore.storage.snapshot import Chunk, Snapshot

STEPS_PER_VARIABLE = 1 << 40
"""The steps of all variables lie on one line, each variable's in a stretch of this length."""


@dataclass(frozen=True, eq=False)
class StoredArray:
    """One segment of a variable.

    Reading sees its chunks with time first and then the variable's dimensions, in whichever order
    the array stores them.
    """

    name: str
    """The name of its variable."""
    path: str
    entry: ArrayEntry
    order: tuple[int, ...]
    """For each dimension of the variable, its place among those of the layout."""
    first_chunk: int

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.entry.layout.dtype)

    @cached_property
    def chunk_shape(self) -> tuple[int, ...]:
        layout = self.entry.layout
        return (layout.time_chunk, *(layout.chunks[axis] for axis in self.order))

    @cached_property
    def chunk_bytes(self) -> int:
        return self.entry.layout.chunk_bytes

    @cached_property
    def columns(self) -> int:
        """The number of chunks in a row."""
        return math.prod(self.entry.grid)

    @cached_property
    def tilings(self) -> list[Tiling]:
        """How a cache cuts its chunks for whole rows of cells, and how for crops."""
        return [Tiling.of(self.chunk_shape, self.dtype, for_crops=one) for one in (False, True)]

    @cached_property
    def blank(self) -> Any:
        return self.entry.coding.blank(self.entry.layout.dtype)

    @cached_property
    def is_in_order(self) -> bool:
        """Whether it stores its chunks just as reading sees them."""
        return not self.entry.layout.time_axis and list(self.order) == sorted(self.order)

    @cached_property
    def early_coding(self) -> Coding | None:
        """Masking that changes no type. It is done in place, once, before a chunk is cached."""
        return self.entry.coding if self._keeps_type and self._changes_values else None

    @cached_property
    def late_coding(self) -> Coding | None:
        """Unpacking that is left until values are taken, so that a cache holds them packed."""
        return self.entry.coding if self._changes_values and not self._keeps_type else None

    @property
    def _keeps_type(self) -> bool:
        return self.dtype == self.entry.coding.decoded_dtype(self.entry.layout.dtype)

    @property
    def _changes_values(self) -> bool:
        return bool(self.entry.coding.fills or self.entry.coding.unpacked)

    def in_order(self, values: Array) -> Array:
        """A view as (chunk, *chunk_shape) of the values of some chunks, as they are stored."""
        if self.is_in_order:
            return values.reshape(-1, *self.chunk_shape)
        layout = self.entry.layout
        time_first = layout.time_first(values.reshape(-1, *layout.chunk_shape), lead=1)
        return time_first.transpose(0, 1, *(axis + 2 for axis in self.order))


class ChunkIndex:
    """Chunks are numbered array by array and row by row. The tables have a column an array.

    Array 0 is empty and lies before all steps, so that a search always finds one.
    """

    def __init__(self, snapshot: Snapshot, variables: Mapping[str, Variable]) -> None:
        self._snapshot = snapshot
        self.offsets = {name: n * STEPS_PER_VARIABLE for n, name in enumerate(variables)}
        rank = 1 + max((len(variable.dims) for variable in variables.values()), default=0)
        self._arrays: list[StoredArray] = []
        self._first_chunks: list[int] = []
        numbers = [(-STEPS_PER_VARIABLE, -STEPS_PER_VARIABLE, 0, 0)]
        shapes = [[[1] * rank] * 3]
        count = 0
        for name, variable in variables.items():
            padding = [1] * (rank - 1 - len(variable.dims))
            for segment in variable.segments:
                entry = snapshot.catalog.arrays[segment.path]
                order, grid = axis_order(entry.layout.dims, variable.dims), entry.grid
                array = StoredArray(name, segment.path, entry, tuple(order), count)
                start = self.offsets[name] + segment.start
                numbers.append((start, start + entry.steps, count, array.chunk_bytes))
                strides = [array.columns, *(math.prod(grid[axis + 1 :]) for axis in order)]
                sizes = [STEPS_PER_VARIABLE, *(max(size, 1) for size in variable.shape)]
                shapes.append([[*row, *padding] for row in (array.chunk_shape, strides, sizes)])
                self._arrays.append(array)
                self._first_chunks.append(count)
                count += entry.rows * array.columns
        self.starts, self.stops, self.first_chunks, self.chunk_bytes = np.array(numbers).T.copy()
        self.sides, self.strides, self.sizes = np.array(shapes).transpose(1, 2, 0).copy()

    @property
    def largest_chunk_bytes(self) -> int:
        """Among the variables along time. Static ones are decoded too seldom to count."""
        timed = (array for array in self._arrays if array.entry.layout.time_axis is not None)
        return max((array.chunk_bytes for array in timed), default=0)

    def array(self, number: int) -> StoredArray:
        return self._arrays[number - 1]

    def array_of(self, chunk: int) -> StoredArray:
        return self._arrays[bisect_right(self._first_chunks, chunk) - 1]

    def locate(self, chunks: Sequence[int]) -> list[Chunk]:
        """Where the bytes of some chunks are. Their numbers must rise."""
        found: list[Chunk] = []
        while len(found) < len(chunks):
            array = self.array_of(chunks[len(found)])
            stop = bisect_left(chunks, array.first_chunk + array.entry.rows * array.columns)
            own = [chunk - array.first_chunk for chunk in chunks[len(found) : stop]]
            found += self._snapshot.locate_numbers(array.path, own)
        return found
