"""Cutting an epoch into the parts that threads plan and assemble."""

import threading
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from vstore.errors import OutageError, VstoreError
from vstore.read.archive import Archive
from vstore.sample.items import BatchPlan, Items
from vstore.schema.values import Array

_PART_BYTES = 1 << 22
_MOST_ITEMS = 512
_CACHED_ITEMS_FOR_ONE_MORE = 8
_FEWEST_CHOSEN, _MOST_CHOSEN = 8, 256
_RUNS_KEPT = 2


class Part(NamedTuple):
    """The positions from `start` to `stop` in the order, which lie within one batch."""

    start: int
    stop: int
    uncached: Collection[Archive]
    """The archives whose caches are not worth filling."""


class PartCutter:
    """Makes parts of one large item or of hundreds of small ones.

    A part has enough bytes to outweigh the Python that it costs. No result depends on the cuts.
    """

    def __init__(
        self,
        items: Items[Any],
        indices: Array,
        uncached: Collection[Archive],
        batch_size: int,
        threads: int = 1,
    ) -> None:
        self._total, self._batch_size, self._uncached = len(indices), batch_size, uncached
        self._largest = max(1, min(_PART_BYTES // max(items._item_bytes(), 1), _MOST_ITEMS))
        if items._is_mapped:
            # A function may take any time, so all threads get some of each batch.
            self._largest = min(self._largest, -(-batch_size // threads))
        self.size, self._cached_in_a_row = self._largest, 0
        self._window_starts: Array | None = None
        if uncached and (windows := items._locality().windows) is not None:
            self._window_starts = np.flatnonzero(np.r_[True, np.diff(windows[indices]) != 0, True])

    def fewest_in_a_batch(self) -> int:
        """About how many parts a batch has if they have little to fetch."""
        windows = self._total if self._window_starts is None else len(self._window_starts) - 1
        return -(-self._batch_size // max(self._largest, self._total // windows))

    def part_at(self, start: int) -> Part:
        batch_stop = min((start // self._batch_size + 1) * self._batch_size, self._total)
        parts_left = -(-(batch_stop - start) // self.size)
        stop = start + -(-(batch_stop - start) // parts_left)
        if self._window_starts is None:
            return Part(start, stop, self._uncached)
        # With no cache between them, the crops of a window share a decode only within one part.
        before, after = self._window_starts[np.searchsorted(self._window_starts, [start, stop])]
        splits_window = before != start or after > batch_stop
        return Part(start, min(int(after), batch_stop), () if splits_window else self._uncached)

    def adapt(self, part: Part, stored_bytes: int, is_remote: bool) -> None:
        """Make later parts smaller if this one had much to fetch, and larger again if not."""
        size = _PART_BYTES * (part.stop - part.start) // max(stored_bytes, 1)
        if is_remote:
            # Items that need requests go singly, which bounds the requests under way and keeps
            # ranges from being merged over chunks that other parts bring.
            cached = self._cached_in_a_row + part.stop - part.start
            self._cached_in_a_row = 0 if stored_bytes else cached
            size = 1 + self._cached_in_a_row // _CACHED_ITEMS_FOR_ONE_MORE
        self.size = max(1, min(size, self._largest))


class PartPlanner:
    """Plans parts, for which the items choose their crops in longer runs. Threads may share it."""

    def __init__(self, items: Items[Any], indices: Array, epoch: int) -> None:
        self._items, self._indices, self._epoch = items, indices, epoch
        self._lock = threading.Lock()
        self._runs: dict[int, Callable[[int, int], BatchPlan] | VstoreError] = {}
        """By its first position, the planner of each recent run, or why it has none."""

    def plan(self, part: Part) -> BatchPlan:
        # The runs double in length, so that the first batch does not wait for a long one.
        length = min(max(1 << part.start.bit_length() >> 1, _FEWEST_CHOSEN), _MOST_CHOSEN)
        first = part.start // length * length
        if part.stop <= first + length and 2 * (part.stop - part.start) <= length:
            run = self._run(first, length)
            if isinstance(run, OutageError):
                raise run
            # Any other error may belong to a later batch, and must not end this one.
            if not isinstance(run, VstoreError):
                return run(part.start - first, part.stop - first)
        return self._items._plan(self._indices[part.start : part.stop], self._epoch)

    def _run(self, first: int, length: int) -> Callable[[int, int], BatchPlan] | VstoreError:
        with self._lock:
            if first not in self._runs:
                if len(self._runs) == _RUNS_KEPT:
                    del self._runs[min(self._runs)]
                try:
                    indices = self._indices[first : first + length]
                    self._runs[first] = self._items._planner(indices, self._epoch)
                except VstoreError as error:
                    self._runs[first] = error
            return self._runs[first]
