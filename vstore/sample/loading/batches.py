"""A batch, whose parts are written into their rows by several threads."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from vstore.errors import UsageError
from vstore.read.archive import require_memory
from vstore.read.memory import Buffers
from vstore.sample.items import Columns
from vstore.schema.values import Array

type KeyPath = tuple[Hashable, ...]
"""The keys that lead to a value within an item, which `map` may have nested."""
type Collate = Callable[[str, Array | list[Any]], Any]
"""Makes what a batch holds under a name from its values, which are stacked or listed."""

WORTH_A_ROW = 1 << 12
_NO_LIMIT = 1 << 62


def stacked(name: str, values: Array | list[Any]) -> Array:
    if isinstance(values, np.ndarray):
        return values
    arrays = [value if np.ma.isMaskedArray(value) else np.asarray(value) for value in values]
    require_one_shape(name, [array.shape for array in arrays])
    return np.ma.stack(arrays) if any(map(np.ma.isMaskedArray, arrays)) else np.stack(arrays)


def without_mask(name: str, values: Array) -> Array:
    """Put NaN in the masked cells, for libraries that would drop the mask."""
    if not np.ma.isMaskedArray(values):
        return values
    if values.dtype.kind not in "fc":
        raise UsageError(
            f"{name} is a masked array of {values.dtype}, and only floats can mark its masked "
            "cells with NaN. Make it floats, or return its mask as an array of its own."
        )
    return np.ma.filled(values, np.nan)


def require_room(batch_size: int, item_bytes: int, batches: int = 1) -> None:
    """Refuse batches for which the system would kill the process once they are half filled."""
    try:
        require_memory(batches * batch_size * item_bytes, "")
    except UsageError:
        raise UsageError(
            f"A batch of {batch_size:,} items takes {batch_size * item_bytes / 1e9:,.1f} GB, and "
            f"this machine has no memory for {batches} of them. Lower batch_size"
            f"{' or prefetch' if batches > 1 else ''}."
        ) from None


def require_one_shape(name: str, shapes: Sequence[tuple[int, ...]]) -> None:
    if others := [shape for shape in shapes if shape != shapes[0]]:
        raise UsageError(
            f"{name} has the shape {shapes[0]} in one item and {others[0]} in another, so they "
            'make no batch. Give windows a length in steps and gaps="fill", or use batch_size=1.'
        )


class BatchMemory:
    """The memory of one epoch's batches, which is used again once the caller has let go of it."""

    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size
        self._buffers: dict[KeyPath, Buffers] = defaultdict(
            lambda: Buffers(_NO_LIMIT, spare_count=2)
        )

    def empty(self, path: KeyPath, rows: int, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
        require_room(self._batch_size, math.prod(shape) * dtype.itemsize)
        # A short last batch takes a buffer of the usual size too, and not one more.
        return self._buffers[path].empty((self._batch_size, *shape), dtype)[:rows]

    def close(self) -> None:
        for buffers in list(self._buffers.values()):
            buffers.close()


class Batch:
    """The items from the position `first` on. The first to come decides each shape and dtype."""

    def __init__(self, first: int, size: int, memory: BatchMemory) -> None:
        self._positions, self._memory = range(first, first + size), memory
        self._lock = threading.Lock()
        self._lacking = size
        self._arrays: dict[KeyPath, Array] = {}
        self._loose: dict[KeyPath, dict[int, Any]] = defaultdict(dict)
        """The values that are in no array yet, by their rows."""
        self._structures: dict[int, Any] = {}

    def rows(self, position: int, path: KeyPath, shape: Sequence[int], dtype: Any) -> Array | None:
        """The rows of `shape[0]` items, or None if other items have another shape or dtype."""
        size, row = len(self._positions), position - self._positions.start
        with self._lock:
            if path not in self._arrays:
                self._arrays[path] = self._memory.empty(path, size, shape[1:], np.dtype(dtype))
            array = self._arrays[path]
        fits = array.shape[1:] == tuple(shape[1:]) and array.dtype == dtype
        return array[row : row + shape[0]] if fits else None

    def _put(self, position: int, path: KeyPath, values: Array | list[Any]) -> None:
        if isinstance(values, np.ndarray):
            rows = self.rows(position, path, values.shape, values.dtype)
            if rows is not None:
                rows[...] = values
                return
        with self._lock:
            self._loose[path].update(enumerate(values, position - self._positions.start))

    def put_columns(self, position: int, columns: Columns, placed: Mapping[str, Array]) -> None:
        """Take in some items. `placed` are the rows that they were assembled in."""
        for key, values in columns.items():
            if values is not placed.get(key):
                self._put(position, (key,), values)
        self._structures[position] = dict.fromkeys(columns)

    def put_item(self, position: int, item: Any) -> None:
        """Take in one item of any structure."""

        def put(path: KeyPath, value: Any) -> None:
            is_large = type(value) is np.ndarray and value.nbytes >= WORTH_A_ROW
            self._put(position, path, value[None] if is_large else [value])

        self._structures[position] = mapped(put, item)

    def count_in(self, items: int) -> bool:
        """Record that some items are in, and say whether they were the last."""
        with self._lock:
            self._lacking -= items
            return not self._lacking

    def collated(self, collate: Collate) -> Any:
        """The batch, which has the structure of an item."""
        first = self._structures[self._positions.start]
        if any(structure != first for structure in self._structures.values()):
            raise UsageError("The items of a batch must all have the same keys, but these do not.")

        def column(path: KeyPath, _: None) -> Any:
            name, loose = ".".join(map(str, path)) or "The item", self._loose.get(path)
            if loose is None:
                return collate(name, self._arrays[path])
            rows = range(len(self._positions))
            return collate(name, [loose[n] if n in loose else self._arrays[path][n] for n in rows])

        return mapped(column, first)


def mapped(function: Callable[[KeyPath, Any], Any], item: Any, path: KeyPath = ()) -> Any:
    """The same dictionaries, tuples and lists, around what `function` makes of each value."""
    if isinstance(item, Mapping):
        return {key: mapped(function, value, (*path, key)) for key, value in item.items()}
    if not isinstance(item, tuple | list):
        return function(path, item)
    parts = [mapped(function, value, (*path, number)) for number, value in enumerate(item)]
    if hasattr(item, "_fields"):
        return type(item)(*parts)
    return parts if isinstance(item, list) else tuple(parts)
