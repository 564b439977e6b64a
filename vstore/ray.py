"""Windows and samples as a Ray Data source."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import batched, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from vstore.errors import UsageError, require_extra
from vstore.sample.loading.batches import without_mask
from vstore.sample.loading.progress import checked_items
from vstore.sample.samples import Samples
from vstore.sample.windows.sliding import Windows

if TYPE_CHECKING:
    from ray import data as ray_data
else:
    ray_data = require_extra("ray.data", "ray")

__all__ = ["read_windows"]

_BLOCK_BYTES = 1 << 25
_MOST_ROWS = 4096


def _column(name: str, values: list[Any]) -> Any:
    """Arrays may differ in length, as windows do."""
    from ray.data.extensions import ArrowTensorArray

    arrays = [without_mask(name, np.asanyarray(value)) for value in values]
    alike = len({array.shape for array in arrays}) == 1
    if alike and not arrays[0].ndim:
        return np.stack(arrays)
    return ArrowTensorArray.from_numpy(np.stack(arrays) if alike else arrays)


def _rows(items: Windows | Samples, indices: Sequence[int]) -> list[dict[str, Any]]:
    """Read some items at once."""
    chosen = items._checked(indices)
    read: Iterator[Any] = items._rows(chosen, items._read(chosen, 0))
    return [_row(items, index, item) for index, item in zip(indices, read, strict=True)]


def _row(items: Windows | Samples, index: int, item: Any) -> dict[str, Any]:
    if isinstance(items, Windows):
        # Arrow has no dates in other calendars.
        start, end = (
            d if isinstance(d, np.generic) else d.isoformat() for d in items.bounds(index)
        )
        return {"start": start, "end": end, **item}
    if not isinstance(item, Mapping):
        raise UsageError(
            f"A row of Ray is a dictionary, but the samples' map gave {type(item).__name__}."
        )
    return {"index": index, **item}


def _blocks(items: Windows | Samples, indices: range, rows_at_once: int) -> Iterator[Any]:
    import pyarrow

    for some in batched(indices, rows_at_once):
        rows = _rows(items, some)
        yield pyarrow.table({name: _column(name, [row[name] for row in rows]) for name in rows[0]})


class _Source(ray_data.Datasource):
    def __init__(self, items: Windows | Samples) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._items = items

    @cached_property
    def _nbytes(self) -> int:
        """Only reading a sample tells what a mapped function makes of it."""
        items = self._items
        if isinstance(items, Windows):
            return items.nbytes
        first = _rows(items, [0])[0] if len(items) else {}
        return len(items) * sum(np.asarray(value).nbytes for value in first.values())

    def get_name(self) -> str:
        return f"Vstore{type(self._items).__name__}"

    def estimate_inmemory_data_size(self) -> int:
        return self._nbytes

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: Any = None
    ) -> list[ray_data.ReadTask]:
        """Each task takes neighbouring items, which share decoded chunks."""
        from ray.data.block import BlockMetadata

        count, tasks = len(self._items), []
        # A mapped function may make little of a large item.
        row_bytes = max(1, self._nbytes // count, self._items._item_bytes()) if count else 1
        rows_at_once = max(1, min(_BLOCK_BYTES // row_bytes, _MOST_ROWS))
        for first, stop in pairwise(
            np.unique(np.linspace(0, count, parallelism + 1).round().astype(int))
        ):
            indices = range(first, stop)[:per_task_row_limit]
            size = self._nbytes * len(indices) // count
            metadata = BlockMetadata(
                num_rows=len(indices), size_bytes=size, input_files=None, exec_stats=None
            )
            read = partial(_blocks, self._items, indices, rows_at_once)
            tasks.append(ray_data.ReadTask(read, metadata))
        return tasks


def read_windows(windows: Windows | Samples, **keywords: Any) -> ray_data.Dataset:
    """A Ray dataset with one row for each window or sample.

    Parameters
    ----------
    windows
        From `Reader.windows`, `Reader.samples` or `vstore.samples`.
    **keywords
        For `ray.data.read_datasource`, such as `override_num_blocks` or `concurrency`.

    Returns
    -------
    ray.data.Dataset
        A window has a tensor column for each variable, and its `start` and `end`, which are ISO
        strings where the times are cftime dates. A sample, as it is in epoch 0, has a column for
        each of its keys, and its `index`.

    Examples
    --------
    >>> import vstore.ray
    >>> windows = vstore.Reader("radklim.icechunk").windows(12)
    >>> vstore.ray.read_windows(windows).take(1)[0]["RR"].shape  # doctest: +SKIP
    (12, 220, 180)
    """
    checked_items(windows)
    if isinstance(windows, Windows) and (taken := {"start", "end"} & set(windows.variables)):
        raise UsageError(f"The variable {min(taken)} has the name of a time column. Leave it out.")
    dataset: ray_data.Dataset = ray_data.read_datasource(_Source(windows), **keywords)
    return dataset
