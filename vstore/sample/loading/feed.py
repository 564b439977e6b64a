"""The threads of one pass over an epoch.

Fetchers plan each item and bring its stored chunks, far ahead, since those are small and may be
slow to come. Assemblers decode them into the rows of a batch, only a few batches ahead, since
batches are large.
"""

import atexit
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from vstore.errors import UsageError
from vstore.processes.parallel import Team
from vstore.processes.waiting import giving_up_on
from vstore.read.archive import Archive
from vstore.read.arrays import Request, default_threads
from vstore.read.blocks import Key
from vstore.read.fetch import Delivery, Depot, Stored, is_local
from vstore.read.memory import Buffers
from vstore.sample.epochs import Plan, Workspace
from vstore.sample.loading.batches import Batch, BatchMemory, Finish, Path
from vstore.schema.values import Array

_BUCKET_FETCHERS, _LOCAL_FETCHERS = 32, 4
_MOST_ITEMS_AHEAD = 256
_MOST_BYTES_AHEAD = 1 << 26
_JOIN_SECONDS = 5.0
_POLL_SECONDS = 0.2


@dataclass(eq=False)
class _Errand:
    """An item on its way to its batch."""

    plan: Plan[Any] | None = None
    deliveries: dict[Archive, Delivery] = field(default_factory=dict)
    nbytes: int = 0
    error: BaseException | None = None
    is_planned: bool = False
    admitted: threading.Event = field(default_factory=threading.Event)
    fetched: threading.Event = field(default_factory=threading.Event)


@dataclass(eq=False)
class _Pending:
    """A batch that is not yet handed out."""

    batch: Batch
    lacking: int
    errors: dict[int, BaseException] = field(default_factory=dict)
    result: Any = None
    is_ready: bool = False


@dataclass
class _FedWorkspace(Workspace):
    fetched: Mapping[Archive, Mapping[Key, Stored]]
    team: Team
    buffers: Buffers
    batch: Batch | None = None
    number: int = 0
    placed: dict[Path, Array] = field(default_factory=dict)

    def output(self, key: str, shape: Sequence[int], dtype: DTypeLike) -> Array:
        row = self.batch.row(self.number, (key,), shape, dtype) if self.batch else None
        if row is None:
            return self.scratch(shape, dtype)
        self.placed[key,] = row
        return row

    def scratch(self, shape: Sequence[int], dtype: DTypeLike) -> Array:
        return self.buffers.empty(shape, np.dtype(dtype))

    def detached(self) -> Workspace:
        return _FedWorkspace(self.fetched, self.team, self.buffers)

    def _read(self, fields: Archive, requests: Sequence[Request]) -> None:
        fields.arrays.get().read(requests, self.fetched.get(fields), self.team)


class Feed:
    """Serves the items at `indices` in batches. Whoever starts it must `close` it."""

    def __init__(
        self,
        plan_of: Callable[[int], Plan[Any]],
        indices: Array,
        finish: Finish,
        *,
        batch_size: int,
        prefetch: int,
    ) -> None:
        self._plan_of, self._indices, self._finish = plan_of, indices, finish
        self._batch_size, self._prefetch = batch_size, prefetch
        self._pid = os.getpid()
        self._memory, self._scratch = BatchMemory(min(batch_size, len(indices))), Buffers()
        self._depots: dict[Archive, Depot] = defaultdict(Depot)
        self._threads: list[threading.Thread] = []
        self._team = Team(1)
        self._stop = threading.Event()
        self._closer = threading.Thread(None, self._close_when_told, "vstore-close", daemon=True)

        # The lock guards all below. Items pass each stage in order, so a count says which have.
        self._lock = threading.RLock()
        self._room_made = threading.Condition(self._lock)
        self._batch_done = threading.Condition(self._lock)
        self._errands: dict[int, _Errand] = defaultdict(_Errand)
        self._pending: dict[int, _Pending] = {}
        self._planned = self._admitted = self._begun = self._allowed = 0
        self._bytes_ahead = self._batches_taken = 0

    def start(self, stores: Sequence[Archive]) -> None:
        """`stores` are those that the items read, whose settings say how many threads it takes."""
        threads = max((fields.arrays.get().threads for fields in stores), default=default_threads())
        assemblers = min(threads, self._batch_size * max(self._prefetch, 1))
        # With fewer items under way than threads, the rest help with their chunks.
        self._team = Team(threads - assemblers + 1)
        is_near = all(is_local(fields.snapshot) for fields in stores)
        fetchers = _LOCAL_FETCHERS if is_near else _BUCKET_FETCHERS
        atexit.register(self.close)
        self._closer.start()
        for name, step, count in (
            ("vstore-assemble", self._assemble_next, assemblers),
            ("vstore-fetch", self._fetch_next, fetchers),
        ):
            for _ in range(min(count, len(self._indices))):
                thread = threading.Thread(target=self._work, args=[step], name=name, daemon=True)
                # Listed first, since Ctrl-C can come while it starts.
                self._threads.append(thread)
                thread.start()

    def take(self) -> Any:
        """Wait for the next batch. If any of its items failed, raise the error of the first."""
        if os.getpid() != self._pid:
            raise UsageError("A pass over a Loader cannot go on in a forked process. Begin anew.")
        with self._lock:
            number = self._batches_taken
            self._allow(number + 1)
            while number not in self._pending or not self._pending[number].is_ready:
                if self._stop.is_set():
                    raise CancelledError
                # A signal that another thread caught does not end a wait without a limit.
                self._batch_done.wait(_POLL_SECONDS)
            if errors := self._pending[number].errors:
                raise errors[min(errors)]
            self._batches_taken += 1
            self._allow(number + 1 + self._prefetch)
            return self._pending.pop(number).result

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
        self._team.disband(join=False)
        with self._lock:
            for errand in self._errands.values():
                errand.admitted.set()
                errand.fetched.set()
                for delivery in list(errand.deliveries.values()):
                    delivery.close()
            self._room_made.notify_all()
            self._batch_done.notify_all()
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join()
        self._team.disband(join=True)
        self._memory.close()
        self._scratch.close()
        with self._lock:
            # An error's traceback leads back to its holder, so a batch would outlive the pass.
            for errand in self._errands.values():
                errand.error = None
            for pending in self._pending.values():
                pending.errors.clear()
            self._errands.clear()
            self._pending.clear()

    def _work(self, step: Callable[[], bool]) -> None:
        with giving_up_on(self._stop), suppress(CancelledError):
            while step():
                pass

    def _check_open(self) -> None:
        if self._stop.is_set():
            raise CancelledError

    def _allow(self, batches: int) -> None:
        if batches * self._batch_size > self._allowed:
            self._allowed = batches * self._batch_size
            self._room_made.notify_all()

    def _admit(self) -> None:
        """Let planned items be fetched, in order, while there is room or an assembler waits."""
        while (errand := self._errands.get(self._admitted)) and errand.is_planned:
            ahead = self._admitted - self._begun
            if ahead >= _MOST_ITEMS_AHEAD or (ahead >= 0 and self._bytes_ahead > _MOST_BYTES_AHEAD):
                return
            errand.nbytes = sum(delivery.order() for delivery in errand.deliveries.values())
            self._bytes_ahead += errand.nbytes
            self._admitted += 1
            errand.admitted.set()

    def _fetch_next(self) -> bool:
        with self._lock:
            self._check_open()
            if (position := self._planned) == len(self._indices):
                return False
            self._planned += 1
            errand = self._errands[position]
        try:
            errand.plan = self._plan_of(int(self._indices[position]))
            errand.deliveries = self._deliveries(errand.plan)
        except BaseException as error:
            errand.error = error
        with self._lock:
            self._check_open()
            errand.is_planned = True
            self._admit()
        errand.admitted.wait()
        try:
            for delivery in errand.deliveries.values():
                self._check_open()
                delivery.fetch()
        except BaseException as error:
            errand.error = error
            for delivery in errand.deliveries.values():
                delivery.close()
        errand.fetched.set()
        return True

    def _deliveries(self, plan: Plan[Any]) -> dict[Archive, Delivery]:
        deliveries = {}
        for fields in dict.fromkeys(read.fields for read in plan.reads):
            jobs = [job for read in plan.reads if read.fields is fields for job in read.jobs]
            keys = list(dict.fromkeys(key for job in jobs for key in job.keys))
            with self._lock:
                depot = self._depots[fields]
            deliveries[fields] = Delivery(fields.snapshot, fields.arrays.get().cache, depot, keys)
        return deliveries

    def _assemble_next(self) -> bool:
        with self._lock:
            while self._begun >= self._allowed and not self._stop.is_set():
                self._room_made.wait()
            self._check_open()
            if (position := self._begun) == len(self._indices):
                return False
            self._begun += 1
            self._admit()
            errand = self._errands[position]
            number, row = divmod(position, self._batch_size)
            if not row:
                size = min(self._batch_size, len(self._indices) - position)
                self._pending[number] = _Pending(Batch(size, self._memory), size)
            pending = self._pending[number]
        errand.fetched.wait()
        try:
            self._assemble(errand, pending.batch, row)
        except BaseException as error:
            pending.errors[row] = error
        with self._lock:
            self._check_open()
            for delivery in self._errands.pop(position).deliveries.values():
                delivery.close()
            self._bytes_ahead -= errand.nbytes
            self._admit()
            pending.lacking -= 1
            is_last = not pending.lacking
        if is_last:
            self._complete(pending)
        return True

    def _assemble(self, errand: _Errand, batch: Batch, row: int) -> None:
        self._check_open()
        if errand.error is not None:
            try:
                raise errand.error
            finally:
                errand.error = None
        assert errand.plan is not None
        fetched = {fields: delivery.unpack() for fields, delivery in errand.deliveries.items()}
        space = _FedWorkspace(fetched, self._team, self._scratch, batch, row)
        batch.put(row, errand.plan.assemble(space), space.placed)

    def _complete(self, pending: _Pending) -> None:
        try:
            if not pending.errors:
                pending.result = pending.batch.finished(self._finish)
        except BaseException as error:
            pending.errors[0] = error
        with self._lock:
            pending.is_ready = True
            self._batch_done.notify_all()
