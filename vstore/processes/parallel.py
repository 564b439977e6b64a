"""Running many calls with few in flight, on threads or on a Dask cluster."""

import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Executor, Future, wait
from contextlib import contextmanager
from contextvars import copy_context
from functools import partial
from itertools import batched, islice
from queue import SimpleQueue
from typing import Any

from vstore.errors import UsageError, VstoreError, require_extra

WORKER_WAIT_SECONDS = 600.0
CONNECT_SECONDS = 10
_WORTH_A_THREAD = 1 << 18

type Calls[K, R] = Iterable[tuple[K, Callable[[], R]]]


def core_count() -> int:
    """The cores that this process may use, which under Slurm are fewer than the machine's."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class ThreadPool:
    """The calling thread, and up to `threads - 1` others that help it.

    The standard library's pools take locks in Python, which Ctrl-C can leave held. Here the caller
    takes none that another call will need.
    """

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._helpers: dict[int, threading.Thread] = {}
        self._queue: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._is_closed = False
        weakref.finalize(self, self._queue.put, None).atexit = False

    def run(self, calls: Sequence[Callable[[], None]], nbytes: int) -> None:
        """Share out calls that handle `nbytes` in all. None is running when this returns."""
        pending, errors = deque(calls), list[BaseException]()
        busy: list[threading.Lock] = []

        def drain() -> None:
            try:
                while not self._is_closed:
                    try:
                        call = pending.popleft()
                    except IndexError:
                        return
                    call()
                raise CancelledError
            finally:
                pending.clear()

        def assist() -> None:
            with (lock := threading.Lock()):
                busy.append(lock)
                try:
                    drain()
                except BaseException as error:
                    errors.append(error)

        try:
            for number in range(min(self.threads, len(calls), nbytes // _WORTH_A_THREAD) - 1):
                self._start(number)
                self._queue.put(partial(copy_context().run, assist))
            drain()
        finally:
            pending.clear()
            for lock in busy:
                lock.acquire()
        try:
            if errors:
                raise errors[0]
        finally:
            # An error's traceback leads back to this list, and would keep the outputs alive.
            errors.clear()

    def _start(self, number: int) -> None:
        if number in self._helpers or self._is_closed:
            return
        thread = threading.Thread(None, _serve, "vstore-decode", [self._queue], daemon=True)
        try:
            if self._helpers.setdefault(number, thread) is thread:
                thread.start()
        except BaseException:
            self._helpers.pop(number, None)
            raise

    def close(self, *, join: bool) -> None:
        """End the helpers. What is being run raises `CancelledError` after its current call."""
        self._is_closed = True
        self._queue.put(None)
        for thread in list(self._helpers.values()):
            if join and thread.is_alive():
                thread.join()


def _serve(queue: SimpleQueue[Callable[[], None] | None]) -> None:
    while call := queue.get():
        call()
        del call
    queue.put(None)


def results[K, R](
    executor: Executor,
    calls: Calls[K, R],
    in_flight: int | Callable[[], int],
    *,
    in_order: bool = False,
) -> Iterator[tuple[K, R]]:
    """Results by key, by default as they come. A callable `in_flight` is asked every second."""
    remaining = iter(calls)
    running: dict[Future[R], K] = {}
    try:
        while True:
            limit = in_flight() if callable(in_flight) else in_flight
            for key, call in islice(remaining, max(0, limit - len(running))):
                running[executor.submit(call)] = key
            if not running:
                return
            awaited = list(islice(running, 1 if in_order else None))
            for future in wait(awaited, timeout=1, return_when=FIRST_COMPLETED).done:
                yield running.pop(future), future.result()
    finally:
        for future in running:
            future.cancel()


class Cluster:
    def __init__(self, client: Any, address: str) -> None:
        self._client, self._address = client, address
        self.threads, self._asked, self._last_worker = 0, 0.0, time.monotonic()

    def _capacity(self) -> int:
        """Enough calls to keep the workers busy; an error once there have long been none."""
        if time.monotonic() - self._asked > 1:
            self.threads = sum(self._client.nthreads().values())
            self._asked = time.monotonic()
            self._last_worker = self._asked if self.threads else self._last_worker
            if self._asked - self._last_worker > WORKER_WAIT_SECONDS:
                raise VstoreError(
                    f"The Dask scheduler at {self._address} has had no workers for "
                    f"{WORKER_WAIT_SECONDS:.0f} s. Start some and run this again."
                )
        return 2 * max(self.threads, 1)

    def in_order[R](self, calls: Iterable[Callable[[], R]], most: int | None = None) -> Iterator[R]:
        """At most `most` results are made before their turn."""
        for _, result in self.results(enumerate(calls), most, in_order=True):
            yield result

    def results[K, R](
        self, calls: Calls[K, R], most: int | None = None, *, in_order: bool = False
    ) -> Iterator[tuple[K, R]]:
        from distributed import KilledWorker

        def in_flight() -> int:
            capacity = self._capacity()
            return min(capacity, most or capacity)

        try:
            executor = self._client.get_executor(pure=False)
            yield from results(executor, calls, in_flight, in_order=in_order)
        except Exception as error:
            # A client without its scheduler fails with errors of every kind.
            if self._client.status != "running":
                raise VstoreError(
                    f"The Dask scheduler at {self._address} no longer answers. Run this again, "
                    "with a running one or without --scheduler."
                ) from None
            if not isinstance(error, KilledWorker | CancelledError | OSError | ImportError):
                raise
            raise VstoreError(
                f"The Dask cluster at {self._address} failed: {error!r}. Its workers need this "
                "version of vstore and the same view of the files. Run this again to go on."
            ) from None


@contextmanager
def connect(address: str) -> Iterator[Cluster]:
    distributed = require_extra("distributed", "cluster")
    try:
        client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except ValueError as error:
        raise UsageError(f"{address!r} is no scheduler address: {error}") from None
    except OSError:
        raise VstoreError(f"No Dask scheduler answers at {address}. Check --scheduler.") from None
    with client:
        yield Cluster(client, address)


def on_dask[K, R](
    calls: Calls[K, R], jobs: int | None, scheduler: str | None
) -> Iterator[tuple[K, R]]:
    """Results by key, from a cluster or from Dask's threads, in bounded memory."""
    if scheduler:
        with connect(scheduler) as cluster:
            yield from cluster.results(calls)
        return
    from dask.threaded import get

    threads = jobs or core_count()
    for batch in batched(calls, 8 * threads):
        graph: dict[Any, Any] = {f"call-{n}": (call,) for n, (_, call) in enumerate(batch)}
        answers = get(graph, list(graph), num_workers=threads)
        yield from zip((key for key, _ in batch), answers, strict=True)
