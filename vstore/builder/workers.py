"""Running a build's jobs in helper processes, here or on the workers of a Dask cluster."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from queue import LifoQueue
from typing import Any

from vstore.errors import SourceError
from vstore.processes import parallel
from vstore.processes.helper import Helper, HelperDiedError
from vstore.schema.records import EXCLUDE, FileRecord

BASE_SECONDS = 60
_HEAVY_MODULES = ("vstore.builder.sources.netcdf", "vstore.builder.scan.job")
_MOST_JOBS_BY_DEFAULT = 8
_SLOWEST_BYTES_PER_SECOND = 1 << 20

_cluster_thread = threading.local()


def _attempt(helper: Helper, function: Callable[[Any], Any], job: Any, seconds: int) -> Any:
    try:
        return helper.call(function, job, seconds=seconds)
    except HelperDiedError as error:
        if error.timed_out:
            return error
    # An earlier file may have damaged the process, or someone killed it: a new one decides.
    try:
        return helper.call(function, job, seconds=seconds)
    except HelperDiedError as error:
        return error


def _on_cluster(function: Callable[[Any], Any], job: Any, seconds: int) -> Any:
    """netCDF-C is not thread-safe, and a crash must not take the Dask worker along."""
    if not hasattr(_cluster_thread, "helper"):
        _cluster_thread.helper = Helper()
    return _attempt(_cluster_thread.helper, function, job, seconds)


class Workers:
    """Helpers start when a job first needs them."""

    def __init__(self, count: int, cluster: parallel.Cluster | None = None) -> None:
        self._cluster = cluster
        self._helpers = [Helper(_HEAVY_MODULES) for _ in range(count)]
        self._idle: LifoQueue[Helper] = LifoQueue()
        for helper in reversed(self._helpers):
            self._idle.put(helper)
        self._threads = ThreadPoolExecutor(count)

    def _here(self, function: Callable[[Any], Any], job: Any, seconds: int) -> Any:
        helper = self._idle.get()
        try:
            return _attempt(helper, function, job, seconds)
        finally:
            self._idle.put(helper)

    def map[K, J, R](
        self, function: Callable[[J], R], jobs: Iterable[tuple[K, J, int]]
    ) -> Iterator[tuple[K, R | HelperDiedError]]:
        """Results by key, as they come. Each job states the bytes that it may have to read."""
        run = _on_cluster if self._cluster else self._here
        calls = (
            (
                key,
                partial(
                    run, function, job, BASE_SECONDS + max(size, 0) // _SLOWEST_BYTES_PER_SECOND
                ),
            )
            for key, job, size in jobs
        )
        if self._cluster:
            return self._cluster.results(calls)
        threads: Executor = self._threads
        return parallel.results(threads, calls, 2 * len(self._helpers))

    def map_files[K, J, R](
        self, function: Callable[[J], R], jobs: Iterable[tuple[K, J, FileRecord]]
    ) -> Iterator[tuple[K, R]]:
        """As `map`, for jobs on files that were scanned: a crash is an error naming the file."""
        # The time allows for a download and for the other files that a job touches.
        sized = (
            ((key, file.path), job, 4 * file.fingerprint.size + (1 << 28))
            for key, job, file in jobs
        )
        for (key, path), result in self.map(function, sized):
            if isinstance(result, HelperDiedError):
                raise SourceError(f"Cannot read {path}: {result}. {EXCLUDE}")
            yield key, result

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for helper in self._helpers:
            helper.retire()


@contextmanager
def start_workers(jobs: int | None, scheduler: str) -> Iterator[Workers]:
    with ExitStack() as stack:
        cluster = stack.enter_context(parallel.connect(scheduler)) if scheduler else None
        workers = Workers(jobs or min(parallel.core_count(), _MOST_JOBS_BY_DEFAULT), cluster)
        stack.callback(workers.close)
        yield workers
