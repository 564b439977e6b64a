"""A batch, whose items are written into their rows by several threads."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from vstore.errors import UsageError
from vstore.read.memory import Buffers
from vstore.schema.values import Array

type Path = tuple[Hashable, ...]
"""The keys that lead to a value within an item, which `map` may have nested."""
type Finish = Callable[[str, Array | list[Any]], Any]
"""From a name and its values, stacked already or one by one, to what the batch holds there."""

_WORTH_A_ROW = 1 << 12
_NO_LIMIT = 1 << 62


def stacked(name: str, values: Array | list[Any]) -> Array:
    if isinstance(values, np.ndarray):
        return values
    arrays = [np.asarray(value) for value in values]
    require_one_shape(name, [array.shape for array in arrays])
    return np.stack(arrays)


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
        self._buffers: dict[Path, Buffers] = defaultdict(lambda: Buffers(_NO_LIMIT, spare_count=2))

    def empty(self, path: Path, rows: int, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
        # A short last batch takes a buffer of the usual size too, and not one more.
        return self._buffers[path].empty((self._batch_size, *shape), dtype)[:rows]

    def close(self) -> None:
        for buffers in list(self._buffers.values()):
            buffers.close()


class Batch:
    """The first item to name a value decides the shape and dtype of its rows."""

    def __init__(self, size: int, memory: BatchMemory) -> None:
        self._size, self._memory = size, memory
        self._lock = threading.Lock()
        self._rows: dict[Path, Array] = {}
        self._loose: dict[Path, dict[int, Any]] = defaultdict(dict)
        self._outlines: dict[int, Any] = {}

    def row(self, number: int, path: Path, shape: Sequence[int], dtype: Any) -> Array | None:
        """None if the rows have another shape or dtype."""
        with self._lock:
            if path not in self._rows:
                self._rows[path] = self._memory.empty(path, self._size, shape, np.dtype(dtype))
            rows = self._rows[path]
        fits = rows.shape[1:] == tuple(shape) and rows.dtype == dtype
        return rows[number, ...] if fits else None

    def put(self, number: int, item: Any, placed: Mapping[Path, Array]) -> None:
        """Take in an item. `placed` are the rows that it was given."""

        def take(path: Path, value: Any) -> None:
            if path in placed and value is placed[path]:
                return
            is_large = type(value) is np.ndarray and value.nbytes >= _WORTH_A_ROW
            row = self.row(number, path, value.shape, value.dtype) if is_large else None
            if row is None:
                with self._lock:
                    self._loose[path][number] = value
            else:
                row[...] = value

        self._outlines[number] = mapped(take, item)

    def finished(self, finish: Finish) -> Any:
        """Shaped like an item, once all are in."""
        first = self._outlines[0]
        if any(outline != first for outline in self._outlines.values()):
            raise UsageError("The items of a batch must all have the same keys, but these do not.")

        def column(path: Path, _: None) -> Any:
            name, loose = ".".join(map(str, path)) or "The item", self._loose.get(path)
            if loose is None:
                return finish(name, self._rows[path])
            numbers = range(self._size)
            return finish(name, [loose[n] if n in loose else self._rows[path][n] for n in numbers])

        return mapped(column, first)


def mapped(function: Callable[[Path, Any], Any], item: Any, path: Path = ()) -> Any:
    """The same dictionaries, tuples and lists, around what `function` makes of each value."""
    if isinstance(item, Mapping):
        return {key: mapped(function, value, (*path, key)) for key, value in item.items()}
    if not isinstance(item, tuple | list):
        return function(path, item)
    parts = [mapped(function, value, (*path, number)) for number, value in enumerate(item)]
    if hasattr(item, "_fields"):
        return type(item)(*parts)
    return parts if isinstance(item, list) else tuple(parts)
