"""One run of a plan: its chunks are shared out as jobs, and each goes to its pieces."""

import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from vstore.processes.parallel import ThreadPool
from vstore.read.cache import Claim, Entry
from vstore.read.chunks import Decoding, copy_pieces, direct_output, file_of
from vstore.read.index import StoredArray
from vstore.read.plan import ChunkPlan, Piece
from vstore.read.prefetch import Prefetch, Resources, Stored, fetch
from vstore.schema.values import Array, Fingerprint
from vstore.storage.snapshot import Chunk

_FETCHED_AT_ONCE = 1 << 28
_JOB_BYTES = (1 << 19, 1 << 24)
_JOBS_A_THREAD = 4
_TINY_BYTES = 1 << 13
_POLL_SECONDS, _CLAIM_SECONDS = 0.1, 10.0


@dataclass(eq=False, slots=True)
class _Job:
    """Some chunks of one array, from `start` to `stop` in the plan."""

    array: StoredArray
    start: int
    stop: int
    chunks: list[int]
    entries: list[Entry | None]
    claim: Claim | None = None
    blocker: Claim | None = None
    """Another thread's claim, for which the job has been put off."""


class Run:
    """A chunk comes from memory, else from the disk cache, else from its file."""

    def __init__(
        self,
        resources: Resources,
        plan: ChunkPlan,
        rows: Sequence[Array],
        keep: bool,
        decoded: bool,
    ) -> None:
        self._resources, self._plan, self._rows = resources, plan, rows
        self._snapshot, self._index = resources.snapshot, resources.index
        self._cache, self._disk = resources.cache, resources.disk
        self._keep, self._decoded = keep, decoded
        self._places: dict[int, Chunk] = {}
        self._disk_keys: dict[int, int] = {}
        self._fetched: dict[int, Stored] = {}
        self._cached_files: set[Fingerprint | None] = set()

    def complete(self, prefetch: Prefetch | None, pool: ThreadPool) -> None:
        if prefetch:
            self._places |= prefetch.located.places
            self._disk_keys |= prefetch.located.keys
            self._fetched = prefetch.wait()
        sizes = self._index.chunk_bytes[self._plan.arrays]
        taken = np.add.reduceat(self._plan.extents.prod(axis=1), self._plan.edges[:-1])
        for start, stop in _stretches(sizes, _FETCHED_AT_ONCE):
            chunks = self._plan.chunks[start:stop].tolist()
            entries = self._cache.get(chunks)
            if prefetch and prefetch.entries:
                entries = list(map(prefetch.entries.get, chunks, entries))
            # A chunk costs the floats that are copied and, if it must be decoded, its own bytes.
            costs = 4 * taken[start:stop]
            if missing := [n for n, entry in enumerate(entries) if entry is None]:
                self._locate([chunks[n] for n in missing])
                if self._disk_keys:
                    missing = [n for n in missing if chunks[n] not in self._disk_keys]
                costs[missing] += sizes[start:stop][missing]
            self._share_out(start, chunks, entries, costs, pool)
            if prefetch is None:
                self._places.clear()
        source = self._snapshot.source
        if source and not source.is_remote:
            for file in filter(None, self._cached_files):
                source.require_unchanged(file)

    def _share_out(
        self,
        start: int,
        chunks: list[int],
        entries: list[Entry | None],
        costs: Array,
        pool: ThreadPool,
    ) -> None:
        """Cut the chunks from `start` on into jobs of about equal cost, and do them."""
        total, (least, most) = int(costs.sum()), _JOB_BYTES
        # Threads would only take turns at the interpreter over tiny chunks.
        is_shared = pool.threads > 1 and total > _TINY_BYTES * len(chunks)
        limit = min(max(total // (_JOBS_A_THREAD * pool.threads), least), most)
        arrays = self._plan.arrays[start : start + len(chunks)]
        jobs = [
            _Job(self._index.array(arrays[a]), start + a, start + b, chunks[a:b], entries[a:b])
            for a, b in _stretches(costs, limit if is_shared else most, arrays)
        ]
        self._do_all(jobs, pool, total if is_shared else 0)

    def _locate(self, chunks: list[int]) -> None:
        """Find the chunks, and fetch in one concurrent call those that are no plain local read."""
        if unknown := [chunk for chunk in chunks if chunk not in self._places]:
            places, keys = self._resources.locate(unknown)
            self._places |= places
            self._disk_keys |= keys
        if self._snapshot.is_direct(map(self._places.__getitem__, chunks)):
            return
        places = {
            chunk: self._places[chunk]
            for chunk in chunks
            if chunk not in self._fetched and chunk not in self._disk_keys
        }
        if not self._snapshot.has_remote_source:
            places = {n: place for n, place in places.items() if isinstance(place, str)}
        self._fetched |= fetch(self._snapshot, places)

    def _do_all(self, jobs: list[_Job], pool: ThreadPool, nbytes: int) -> None:
        try:
            waiting = jobs
            while True:
                pool.run([partial(self._do, job) for job in waiting], nbytes)
                if not (waiting := [job for job in waiting if job.blocker]):
                    return
                self._wait_for(waiting[0])
        except BaseException:
            # Ctrl-C may have come just as a job was releasing its claim.
            for job in jobs:
                if job.claim:
                    self._cache.release(job.claim)
            raise

    def _wait_for(self, job: _Job) -> None:
        assert job.blocker is not None
        deadline = time.monotonic() + _CLAIM_SECONDS
        while self._cache.holds(job.blocker) and time.monotonic() < deadline:
            job.blocker.wait(_POLL_SECONDS)
        # A thread that is stuck must not hold up the others, which can decode for themselves.
        self._cache.release(job.blocker)

    def _do(self, job: _Job) -> None:
        """Do the job, unless another thread is decoding one of its chunks for the cache."""
        missing = [n for n, entry in zip(job.chunks, job.entries, strict=True) if entry is None]
        # Every item reads a static field again, whatever the order.
        is_static = job.array.entry.layout.time_axis is None
        fits = missing and self._cache.takes(job.array.chunk_bytes)
        if not (fits and (is_static or job.blocker or (self._keep and self._cache.wants(missing)))):
            self._fill(job, keeps=False)
            return
        job.claim = Claim(missing)
        try:
            job.blocker = self._cache.claim(job.claim)
            if job.blocker is None:
                again = zip(job.entries, self._cache.get(job.chunks), strict=True)
                job.entries = [before or now for before, now in again]
                self._fill(job, keeps=True)
        finally:
            self._cache.release(job.claim)

    def _fill(self, job: _Job, *, keeps: bool) -> None:
        array = job.array
        pieces = self._plan.pieces(job.start, job.stop, self._rows, self._resources.slices)
        missing = {}
        for chunk, entry, own in zip(job.chunks, job.entries, pieces, strict=True):
            if entry is None:
                missing[chunk] = own
            else:
                copy_pieces(entry.values, own, array.late_coding)
                self._cached_files.add(entry.file)
        self._cache.hits += len(job.chunks) - len(missing)
        if self._disk:
            missing = {n: own for n, own in missing.items() if not self._load(array, n, own, keeps)}
        if missing:
            stored = {n: self._fetched.pop(n) for n in missing if n in self._fetched}
            if unfetched := {n: self._places[n] for n in missing if n not in stored}:
                stored |= fetch(self._snapshot, unfetched)
            Decoding(self._resources, array, stored, missing, keeps, self._decoded).complete()

    def _load(self, array: StoredArray, chunk: int, pieces: list[Piece], keeps: bool) -> bool:
        """Fill a chunk's pieces from the disk cache, if that has it."""
        place, late = self._places[chunk], array.late_coding
        # Since it was looked for, another item or another rank may have brought it.
        key = self._disk and (self._disk_keys.get(chunk) or self._disk.key(array, place))
        if not (self._disk and key):
            return False
        direct = None if keeps or late else direct_output(array, pieces)
        values = self._disk.load(array, key, None if keeps else [s for _, s in pieces], direct)
        if values is None:
            return False
        if values is not direct:
            copy_pieces(values, pieces, late)
        self._cached_files.add(file := file_of(place))
        if keeps:
            self._cache.put([(chunk, Entry(values, file))])
        return True


def _stretches(costs: Array, limit: int, groups: Array | None = None) -> Iterator[tuple[int, int]]:
    """Cut a list into stretches that each cost about `limit`, and lie within one group."""
    sums = costs.cumsum()
    if sums[-1] <= limit and (groups is None or groups[0] == groups[-1]):
        return iter([(0, len(costs))])
    labels = (sums - costs) // limit + (0 if groups is None else groups)
    cuts = np.flatnonzero(labels[1:] != labels[:-1]) + 1
    return itertools.pairwise([0, *cuts.tolist(), len(costs)])
