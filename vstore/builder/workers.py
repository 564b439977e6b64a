"""Running a build's jobs in helper processes, here or on the workers of a Dask cluster."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import takewhile
from queue import LifoQueue
from typing import TYPE_CHECKING, Any

from vstore.errors import SourceError, VstoreError
from vstore.processes import parallel
from vstore.processes.helper import Call, Helper, HelperDiedError
from vstore.processes.nursery import Nursery

if TYPE_CHECKING:
    from vstore.schema.records import FileRecord

BASE_SECONDS = 60
_HEAVY_MODULES = (
    "vstore.builder.sources.netcdf.classic",
    "vstore.builder.sources.netcdf.hdf5",
    "vstore.builder.sources.manifests",
    "vstore.builder.scan.job",
    "vstore.builder.write.compare",
)
_MOST_JOBS_BY_DEFAULT = 8
_SLOWEST_BYTES_PER_SECOND = 1 << 20
_BATCH = 32, 1 << 24
"""The most jobs and bytes."""
_LARGE_BATCH = 256, 1 << 32
"""For batches that each leave a file behind, as millions of those would burden any storage."""

_cluster_thread = threading.local()

type _Outcome = tuple[list[Any], VstoreError | None]
"""The results of a batch's first jobs, and the error that kept the others from running."""
type _Then = Callable[[list[Any], list[Any]], list[Any]]


@cache
def _nursery_of(pid: int) -> Nursery:
    return Nursery(_HEAVY_MODULES)


def warm_up() -> None:
    """Let another core do the helpers' imports while this process does its own."""
    if parallel.core_count() > 1:
        _nursery_of(os.getpid()).warm_up()


def _new_helper() -> Helper:
    return Helper(_nursery_of(os.getpid()).launch)


def _attempt(helper: Helper, function: Callable[[Any], Any], calls: Sequence[Call]) -> _Outcome:
    results: list[Any] = []
    suspect = None
    while len(results) < len(calls):
        try:
            # A process that cannot start is no file's fault.
            helper.start()
            try:
                for result in helper.call_each(function, calls[len(results) :]):
                    results.append(result)
            except HelperDiedError as error:
                # An earlier file may have damaged it, or someone killed it: a new one decides.
                if error.timed_out or suspect == len(results):
                    results.append(error)
                else:
                    suspect = len(results)
        except VstoreError as error:
            return results, error
    return results, None


def _on_cluster(
    function: Callable[[Any], Any], then: _Then | None, keys: list[Any], calls: Sequence[Call]
) -> _Outcome:
    """HDF5 is not thread-safe, and a crash must not take the Dask worker along."""
    if not hasattr(_cluster_thread, "helper"):
        _cluster_thread.helper = _new_helper()
    results, error = _attempt(_cluster_thread.helper, function, calls)
    try:
        return then(keys, results) if then else results, error
    except VstoreError as failure:
        return [], failure


def _batches[K](
    jobs: Iterable[tuple[K, Any, int]], helpers: Callable[[], int], limit: tuple[int, int]
) -> Iterator[tuple[list[K], list[Call]]]:
    """Small jobs share a round trip. Batches grow slowly, so that few jobs still spread evenly."""
    keys: list[K] = []
    calls: list[Call] = []
    batch_bytes, (most_jobs, most_bytes) = 0, limit
    for number, (key, job, size) in enumerate(jobs):
        keys.append(key)
        calls.append(((job,), BASE_SECONDS + max(size, 0) // _SLOWEST_BYTES_PER_SECOND))
        batch_bytes += size
        if batch_bytes >= most_bytes or len(keys) >= min(most_jobs, number // (8 * helpers())):
            yield keys, calls
            keys, calls, batch_bytes = [], [], 0
    if keys:
        yield keys, calls


class Workers:
    """Helpers start when a job first needs them."""

    def __init__(self, count: int, cluster: parallel.Cluster | None = None) -> None:
        self.cluster = cluster
        self._helpers = [_new_helper() for _ in range(count)]
        self._idle: LifoQueue[Helper] = LifoQueue()
        for helper in reversed(self._helpers):
            self._idle.put(helper)
        self._threads = ThreadPoolExecutor(count)

    def map[K, J, R](
        self,
        function: Callable[[J], R],
        jobs: Iterable[tuple[K, J, int]],
        then: _Then | None = None,
    ) -> Iterator[tuple[K, R | HelperDiedError]]:
        """Results by key, as they come. Each job states the bytes that it may have to read.

        The error of a job is raised once the jobs that were running beside it have ended too,
        so that no result is lost. A cluster's worker passes the keys and results of each batch
        through `then` before it sends them.
        """
        errors: list[VstoreError] = []

        def here(calls: Sequence[Call]) -> _Outcome:
            helper = self._idle.get()
            try:
                if errors:
                    return [], None
                results, error = _attempt(helper, function, calls)
                # At once, so that this thread does not start the batch that is queued for it.
                if error is not None:
                    errors.append(error)
                return results, None
            finally:
                self._idle.put(helper)

        def helpers() -> int:
            return max(len(self._helpers), self.cluster.threads if self.cluster else 0)

        sized = _batches(jobs, helpers, _LARGE_BATCH if self.cluster and then else _BATCH)
        batches = takewhile(lambda _: not errors, sized)
        if self.cluster:
            run = partial(_on_cluster, function, then)
            outcomes = self.cluster.results((k, partial(run, k, batch)) for k, batch in batches)
        else:
            calls = ((keys, partial(here, batch)) for keys, batch in batches)
            outcomes = parallel.results(self._threads, calls, 2 * len(self._helpers))
        for keys, (results, error) in outcomes:
            if error is not None:
                errors.append(error)
            yield from zip(keys, results, strict=False)
        if errors:
            raise errors[0]

    def map_files[K, J, R](
        self, function: Callable[[J], R], jobs: Iterable[tuple[K, J, "FileRecord"]]
    ) -> Iterator[tuple[K, R]]:
        """As `map`, for jobs on files that were scanned: a crash is an error naming the file."""
        # The time allows for the other files that a job touches.
        sized = (
            ((key, file.path), job, 4 * (file.member or file.fingerprint).size + (1 << 28))
            for key, job, file in jobs
        )
        for (key, path), result in self.map(function, sized):
            if isinstance(result, HelperDiedError):
                raise SourceError(
                    f"Cannot read {path}: {result}. Replace it, or leave it out with --exclude."
                )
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
