"""The threads of one pass over an epoch.

Each batch is cut into parts. Fetchers plan a part and bring its stored chunks, far ahead, since
those are small and may be slow to come. Assemblers decode them into the rows of a batch, only a few
batches ahead, since batches are large.
"""

import atexit
import os
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import DTypeLike

from vstore.errors import UsageError
from vstore.processes.parallel import ThreadPool
from vstore.processes.waiting import giving_up_on
from vstore.read.archive import Archive
from vstore.read.memory import Buffers
from vstore.read.plan import ChunkPlan
from vstore.read.prefetch import Prefetch
from vstore.sample.items import BatchPlan, Items, Workspace
from vstore.sample.loading.batches import Batch, BatchMemory, Collate
from vstore.sample.loading.parts import Part, PartCutter, PartPlanner
from vstore.schema.values import Array

_REMOTE_FETCHERS, _LOCAL_FETCHERS = 32, 4
_PARTS_AHEAD_FOR_A_FETCHER = 4
_MOST_BYTES_AHEAD = 1 << 26
_JOIN_SECONDS = 5.0
_POLL_SECONDS = 0.2


@dataclass(eq=False)
class _PartTask:
    """A part on its way into its batch."""

    part: Part
    plan: BatchPlan | None = None
    prefetches: dict[Archive, Prefetch] = field(default_factory=dict)
    stored_bytes: int = 0
    error: BaseException | None = None
    admitted: threading.Event = field(default_factory=threading.Event)
    fetched: threading.Event = field(default_factory=threading.Event)

    def close_prefetches(self) -> None:
        for prefetch in list(self.prefetches.values()):
            prefetch.close()


class _PartWorkspace(Workspace):
    """Reads prefetched chunks, and hands out rows of the batch if it is given one."""

    def __init__(
        self, task: _PartTask, buffers: Buffers, pool: ThreadPool, batch: Batch | None
    ) -> None:
        super().__init__(buffers, task.part.uncached)
        self._task, self._pool, self._batch = task, pool, batch
        self.placed: dict[str, Array] = {}

    def output(self, key: str, shape: Sequence[int], dtype: DTypeLike) -> Array:
        batch, start = self._batch, self._task.part.start
        is_whole = shape[0] == self._task.part.stop - start
        rows = batch.rows(start, (key,), shape, dtype) if batch and is_whole else None
        if rows is None:
            return self.scratch(shape, dtype)
        self.placed[key] = rows
        return rows

    def read(self, archive: Archive, plan: ChunkPlan, outs: Sequence[Array]) -> None:
        task = self._task
        is_planned = task.plan is not None and task.plan.chunks.get(archive) is plan
        prefetch = task.prefetches[archive] if is_planned else None
        archive.executor.run(plan, outs, prefetch, self._pool, keep=archive not in self._uncached)


class Feed:
    """Serves the items at `indices` in batches. Whoever starts it must `close` it."""

    def __init__(
        self,
        items: Items[Any],
        indices: Array,
        epoch: int,
        *,
        batch_size: int,
        prefetch: int,
        uncached: Collection[Archive],
        collate: Collate,
    ) -> None:
        self._items, self._indices, self._collate = items, indices, collate
        self._planner = PartPlanner(items, indices, epoch)
        self._batch_size, self._prefetch = min(batch_size, len(indices)), prefetch
        self._pid = os.getpid()
        self._memory, self._scratch = BatchMemory(self._batch_size), Buffers()

        threads = max(archive.executor.threads for archive in items._archives())
        self._is_remote = any(archive.is_remote for archive in items._archives())
        self._cutter = PartCutter(items, indices, uncached, self._batch_size, threads)
        # What an item has to fetch is not known until the first has been planned.
        self._cutter.size = 1
        self._fetchers = _REMOTE_FETCHERS if self._is_remote else _LOCAL_FETCHERS
        self._assemblers = min(threads, self._batch_size * max(prefetch, 1))
        # With fewer parts under way than threads, the other threads help with their chunks.
        parts = self._cutter.fewest_in_a_batch() * max(prefetch, 1)
        self._pool = ThreadPool(max(1, threads - parts + 1))
        self._threads: list[threading.Thread] = []
        self._stop = threading.Event()
        self._closer = threading.Thread(None, self._close_when_told, "vstore-close", daemon=True)

        # The lock guards all below. Parts enter each stage in order, so a count says which have.
        self._lock = threading.RLock()
        self._part_due = threading.Condition(self._lock)
        self._batch_due = threading.Condition(self._lock)
        self._tasks: dict[int, _PartTask] = {}
        """The parts that are not yet in their batches, by their rising numbers."""
        self._parts_cut = self._parts_admitted = self._parts_begun = 0
        self._items_cut = self._items_allowed = self._bytes_ahead = self._batches_taken = 0
        self._end = len(indices)
        """Nothing from this position on is worked on. A failure moves it forward."""
        self._filling: dict[int, Batch] = {}
        self._ready: dict[int, Any] = {}

    def start(self) -> None:
        atexit.register(self.close)
        self._closer.start()
        for name, step, count in (
            ("vstore-assemble", self._assemble_next, self._assemblers),
            ("vstore-fetch", self._fetch_next, self._fetchers),
        ):
            for _ in range(min(count, len(self._indices))):
                thread = threading.Thread(target=self._work, args=[step], name=name, daemon=True)
                # It is listed first, since Ctrl-C can come while it starts.
                self._threads.append(thread)
                thread.start()

    def take(self) -> Any:
        """Wait for the next batch. If any of its parts failed, raise the error of the first."""
        if os.getpid() != self._pid:
            raise UsageError("A pass over a Loader cannot go on in a forked process. Begin anew.")
        with self._lock:
            number = self._batches_taken
            self._allow(number + 1)
            while number not in self._ready:
                if self._stop.is_set():
                    raise CancelledError
                # The oldest task is of this batch, since a task ends only once its batch is ready
                # or other tasks of it remain.
                oldest = next(iter(self._tasks.values()), None)
                if oldest and oldest.error is not None:
                    raise oldest.error
                # A signal that another thread caught does not end a wait without a limit.
                self._batch_due.wait(_POLL_SECONDS)
            self._batches_taken += 1
            self._allow(number + 1 + self._prefetch)
            return self._ready.pop(number)

    def close(self) -> None:
        """The collector of cycles may call this in any thread, whichever locks that holds."""
        if self._stop.is_set() or os.getpid() != self._pid:
            return
        self._stop.set()
        atexit.unregister(self.close)
        if self._closer.is_alive() and not threading.current_thread().name.startswith("vstore-"):
            self._closer.join(_JOIN_SECONDS)

    def _close_when_told(self) -> None:
        self._stop.wait()
        self._pool.close(join=False)
        with self._lock:
            for task in self._tasks.values():
                task.admitted.set()
                task.fetched.set()
                task.close_prefetches()
            self._part_due.notify_all()
            self._batch_due.notify_all()
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join()
        self._pool.close(join=True)
        self._memory.close()
        self._scratch.close()
        with self._lock:
            for task in self._tasks.values():
                task.close_prefetches()
                # An error's traceback leads back to its task, so a batch would outlive the pass.
                task.error = None
            for held in (self._tasks, self._filling, self._ready):
                held.clear()

    def _work(self, step: Callable[[], bool]) -> None:
        with giving_up_on(self._stop), suppress(CancelledError):
            while step():
                pass

    def _check_wanted(self, task: _PartTask) -> None:
        if self._stop.is_set() or task.part.start >= self._end:
            raise CancelledError

    def _fail(self, task: _PartTask, error: BaseException) -> None:
        """The pass will end with this error or an earlier one, so later parts are given up."""
        with self._lock:
            task.close_prefetches()
            if not self._stop.is_set() and task.part.start < self._end:
                task.error, self._end = error, task.part.start
                self._batch_due.notify_all()

    def _allow(self, batches: int) -> None:
        if batches * self._batch_size > self._items_allowed:
            self._items_allowed = batches * self._batch_size
            self._part_due.notify_all()

    def _admit(self) -> None:
        """Let planned parts be fetched, in order, while there is room or an assembler waits."""
        most_parts = _PARTS_AHEAD_FOR_A_FETCHER * self._fetchers
        while (task := self._tasks.get(self._parts_admitted)) and task.plan is not None:
            ahead = self._parts_admitted - self._parts_begun
            if ahead >= most_parts or (ahead >= 0 and self._bytes_ahead > _MOST_BYTES_AHEAD):
                return
            task.stored_bytes = sum(prefetch.claim() for prefetch in task.prefetches.values())
            self._cutter.adapt(task.part, task.stored_bytes, self._is_remote)
            self._bytes_ahead += task.stored_bytes
            self._parts_admitted += 1
            task.admitted.set()

    def _fetch_next(self) -> bool:
        with self._lock:
            if self._stop.is_set() or self._items_cut >= self._end:
                return False
            task = self._tasks[self._parts_cut] = _PartTask(self._cutter.part_at(self._items_cut))
            self._parts_cut, self._items_cut = self._parts_cut + 1, task.part.stop
            self._part_due.notify()
        try:
            self._fetch(task)
        except BaseException as error:
            self._fail(task, error)
        task.fetched.set()
        return True

    def _fetch(self, task: _PartTask) -> None:
        plan = self._planner.plan(task.part)
        for archive, chunks in plan.chunks.items():
            task.prefetches[archive] = archive.executor.prefetch(chunks)
        with self._lock:
            self._check_wanted(task)
            task.plan = plan
            self._admit()
        task.admitted.wait()
        for prefetch in task.prefetches.values():
            self._check_wanted(task)
            prefetch.fetch()

    def _due_task(self) -> _PartTask | None:
        task = self._tasks.get(self._parts_begun)
        return task if task and task.part.start < min(self._items_allowed, self._end) else None

    def _assemble_next(self) -> bool:
        with self._lock:
            self._part_due.wait_for(lambda: self._stop.is_set() or self._due_task())
            if self._stop.is_set():
                return False
            key, task = self._parts_begun, self._tasks[self._parts_begun]
            self._parts_begun += 1
            self._admit()
            (start, stop, _), number = task.part, task.part.start // self._batch_size
            if start == number * self._batch_size:
                size = min(self._batch_size, len(self._indices) - start)
                self._filling[number] = Batch(start, size, self._memory)
            batch = self._filling[number]
        task.fetched.wait()
        try:
            self._assemble(task, batch)
            is_last = batch.count_in(stop - start)
            result = batch.collated(self._collate) if is_last else None
        except BaseException as error:
            self._fail(task, error)
            return True
        with self._lock:
            self._tasks.pop(key).close_prefetches()
            self._bytes_ahead -= task.stored_bytes
            self._admit()
            if is_last:
                self._ready[number] = result
                del self._filling[number]
            if is_last or self._end < len(self._indices):
                self._batch_due.notify_all()
        return True

    def _assemble(self, task: _PartTask, batch: Batch) -> None:
        self._check_wanted(task)
        assert task.plan is not None
        items, (start, stop, _) = self._items, task.part
        indices = self._indices[start:stop]
        # A function may keep or change its item, which therefore is no part of the batch yet.
        space = _PartWorkspace(task, self._scratch, self._pool, None if items._is_mapped else batch)
        columns = task.plan.assemble(space)
        if items._is_mapped:
            for position, item in enumerate(items._labelled_rows(indices, columns), start):
                batch.put_item(position, item)
                self._check_wanted(task)
        else:
            labels = {key: own for key, own in items._labels(indices).items() if key not in columns}
            batch.put_columns(start, columns | labels, space.placed)
