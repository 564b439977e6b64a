"""Windows as a Ray Data source."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from vstore.errors import UsageError, require_extra
from vstore.sample.sliding import Windows

if TYPE_CHECKING:
    from ray import data as ray_data
else:
    ray_data = require_extra("ray.data", "ray")

__all__ = ["read_windows"]

_BLOCK_BYTES = 1 << 25


def _cells(values: list[Any]) -> Any:
    """A column of arrays, which differ in length where windows do."""
    from ray.data.extensions import ArrowTensorArray

    alike = len({value.shape for value in values}) == 1
    return ArrowTensorArray.from_numpy(np.stack(values) if alike else values)


def _blocks(windows: Windows, indices: range) -> Iterator[Any]:
    import pyarrow

    rows = max(1, _BLOCK_BYTES * len(windows) // max(1, windows.nbytes))
    for at in range(0, len(indices), rows):
        batch = indices[at : at + rows]
        read, bounds = [windows[i] for i in batch], np.array([windows.bounds(i) for i in batch])
        if bounds.dtype == object:
            # Arrow has no dates in other calendars.
            bounds = np.vectorize(lambda date: date.isoformat())(bounds)
        columns = {name: _cells([window[name] for window in read]) for name in read[0]}
        yield pyarrow.table({"start": bounds[:, 0], "end": bounds[:, 1], **columns})


class _WindowSource(ray_data.Datasource):
    def __init__(self, windows: Windows) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._windows = windows

    def get_name(self) -> str:
        return "VstoreWindows"

    def estimate_inmemory_data_size(self) -> int:
        return self._windows.nbytes

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: Any = None
    ) -> list[ray_data.ReadTask]:
        """Each task takes neighbouring windows, which share decoded chunks."""
        from ray.data.block import BlockMetadata

        count, tasks = len(self._windows), []
        for first, stop in pairwise(
            np.unique(np.linspace(0, count, parallelism + 1).round().astype(int))
        ):
            indices = range(first, stop)[:per_task_row_limit]
            size = self._windows.nbytes * len(indices) // count
            metadata = BlockMetadata(
                num_rows=len(indices), size_bytes=size, input_files=None, exec_stats=None
            )
            tasks.append(ray_data.ReadTask(partial(_blocks, self._windows, indices), metadata))
        return tasks


def read_windows(windows: Windows, **keywords: Any) -> ray_data.Dataset:
    """A dataset with one row per window: `start`, `end`, and a tensor column for each variable.

    `start` and `end` are ISO strings where the times are cftime dates. Keywords, such as
    `override_num_blocks` or `concurrency`, go to `ray.data.read_datasource`.
    """
    if not isinstance(windows, Windows):
        raise UsageError(f"Expected reader.windows(...), not {type(windows).__name__}.")
    if taken := {"start", "end"} & set(windows.variables):
        raise UsageError(f"The variable {min(taken)} has the name of a time column. Leave it out.")
    dataset: ray_data.Dataset = ray_data.read_datasource(_WindowSource(windows), **keywords)
    return dataset
