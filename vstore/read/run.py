"""One run of a plan: its chunks are shared out as jobs, and each goes to its pieces."""

import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from vstore.processes.parallel import ThreadPool
from vstore.read.cache import ChunkCache, Claim, Entry
from vstore.read.chunks import compressed, copy_pieces, decode_stack, direct_output
from vstore.read.index import ChunkIndex, StoredArray
from vstore.read.memory import Buffers
from vstore.read.plan import ChunkPlan, Piece
from vstore.read.prefetch import Prefetch, Stored, fetch
from vstore.schema.values import Array, Fingerprint
from vstore.storage.snapshot import Chunk, Reference, Snapshot

_FETCHED_AT_ONCE = 1 << 28
_JOB_BYTES = (1 << 18, 1 << 22)
_JOBS_A_THREAD = 4
_STACK_BYTES = 1 << 18
"""Small chunks are decoded in stacks, which should stay in a core's cache."""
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


@dataclass(eq=False)
class Run:
    snapshot: Snapshot
    index: ChunkIndex
    cache: ChunkCache
    buffers: Buffers
    plan: ChunkPlan
    rows: Sequence[Array]
    keep: bool
    decoded: bool
    _places: dict[int, Chunk] = field(default_factory=dict)
    _fetched: dict[int, Stored] = field(default_factory=dict)
    _cached_files: set[Fingerprint | None] = field(default_factory=set)

    def complete(self, prefetch: Prefetch | None, pool: ThreadPool) -> None:
        if prefetch:
            self._places, self._fetched = dict(prefetch.places), prefetch.wait()
        sizes, taken = self.index.chunk_bytes[self.plan.arrays], self.plan.taken_cells()
        for start, stop in _stretches(sizes, _FETCHED_AT_ONCE):
            chunks = self.plan.chunks[start:stop].tolist()
            entries = self.cache.get(chunks)
            if prefetch and prefetch.entries:
                entries = list(map(prefetch.entries.get, chunks, entries))
            costs = 4 * taken[start:stop]
            if missing := [n for n, entry in enumerate(entries) if entry is None]:
                self._locate([chunks[n] for n in missing])
                costs[missing] += sizes[start:stop][missing]
            total = int(costs.sum())
            least, most = _JOB_BYTES
            limit = min(max(total // (_JOBS_A_THREAD * pool.threads), least), most)
            limit = limit if pool.threads > 1 else most
            jobs = []
            for a, b in _stretches(costs, limit, self.plan.arrays[start:stop]):
                array = self.index.array(self.plan.arrays[start + a])
                jobs.append(_Job(array, start + a, start + b, chunks[a:b], entries[a:b]))
            self._do_all(jobs, pool, total)
        source = self.snapshot.source
        if source and not source.is_remote:
            for file in filter(None, self._cached_files):
                source.require_unchanged(file)

    def _locate(self, chunks: list[int]) -> None:
        """Find the chunks, and fetch in one concurrent call those that are no plain local read."""
        unknown = [chunk for chunk in chunks if chunk not in self._places]
        self._places.update(zip(unknown, self.index.locate(unknown), strict=True))
        places = {chunk: self._places[chunk] for chunk in chunks if chunk not in self._fetched}
        if places and not self.snapshot.is_direct(places.values()):
            if not (self.snapshot.source and self.snapshot.source.is_remote):
                places = {n: place for n, place in places.items() if isinstance(place, str)}
            self._fetched |= fetch(self.snapshot, places)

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
                    self.cache.release(job.claim)
            raise

    def _wait_for(self, job: _Job) -> None:
        assert job.blocker is not None
        deadline = time.monotonic() + _CLAIM_SECONDS
        while self.cache.holds(job.blocker) and time.monotonic() < deadline:
            job.blocker.wait(_POLL_SECONDS)
        # A thread that is stuck must not hold up the others, which can decode for themselves.
        self.cache.release(job.blocker)

    def _do(self, job: _Job) -> None:
        """Do the job, unless another thread is decoding one of its chunks for the cache."""
        is_static = job.array.entry.layout.time_axis is None
        keeps = (self.keep or is_static) and self.cache.takes(job.array.chunk_bytes)
        missing = [n for n, entry in zip(job.chunks, job.entries, strict=True) if entry is None]
        if not (keeps and missing):
            self._fill(job, keeps=False)
            return
        job.claim = Claim(missing)
        try:
            job.blocker = self.cache.claim(job.claim)
            if job.blocker is None:
                again = zip(job.entries, self.cache.get(job.chunks), strict=True)
                job.entries = [before or now for before, now in again]
                self._fill(job, keeps=True)
        finally:
            self.cache.release(job.claim)

    def _fill(self, job: _Job, *, keeps: bool) -> None:
        array, pieces = job.array, self.plan.pieces(job.start, job.stop, self.rows)
        missing = {}
        for chunk, entry, own in zip(job.chunks, job.entries, pieces, strict=True):
            if entry is None:
                missing[chunk] = own
            else:
                copy_pieces(entry.values, own, array.late_coding)
                self._cached_files.add(entry.file)
        if not missing:
            return
        stored = {n: self._fetched.pop(n) for n in missing if n in self._fetched}
        if len(stored) < len(missing):
            stored |= fetch(self.snapshot, {n: self._places[n] for n in missing if n not in stored})
        for stack in itertools.batched(missing, max(1, _STACK_BYTES // array.chunk_bytes)):
            own_pieces = [missing[chunk] for chunk in stack]
            self._decode(array, stack, [stored[chunk] for chunk in stack], own_pieces, keeps)

    def _decode(
        self,
        array: StoredArray,
        chunks: Sequence[int],
        stored: list[Stored],
        pieces: list[list[Piece]],
        keeps: bool,
    ) -> None:
        early, late = (array.early_coding, array.late_coding) if self.decoded else (None, None)
        is_single = len(chunks) == 1
        direct = direct_output(array, pieces[0]) if is_single and not late else None
        stack = decode_stack(self.snapshot, array, stored, direct)
        if early and (keeps or direct is not None or not is_single or len(pieces[0]) > 8):
            early.decode_into(stack, stack)
        elif early:
            # Nothing is kept, so only the cells that are taken need masking.
            late = early
        if keeps:
            self.cache.put(
                (chunk, self._entry(array, values, place, own))
                for chunk, values, (place, _), own in zip(
                    chunks, stack, stored, pieces, strict=True
                )
            )
        if late and not is_single:
            stack, late = late.decode(stack), None
        if direct is None:
            for values, own in zip(stack, pieces, strict=True):
                copy_pieces(values, own, late)

    def _entry(self, array: StoredArray, values: Array, place: Chunk, pieces: list[Piece]) -> Entry:
        file = place.file if isinstance(place, Reference) else None
        if tiles := compressed(array, values, place, pieces[0][1]):
            return Entry(tiles, file)
        copy = self.buffers.empty(values.shape, values.dtype)
        copy[...] = values
        return Entry(copy, file)


def _stretches(costs: Array, limit: int, groups: Array | None = None) -> Iterator[tuple[int, int]]:
    """Cut a list into stretches that each cost about `limit`, and lie within one group."""
    sums = costs.cumsum()
    if sums[-1] <= limit and (groups is None or groups[0] == groups[-1]):
        return iter([(0, len(costs))])
    labels = (sums - costs) // limit + (0 if groups is None else groups)
    cuts = np.flatnonzero(labels[1:] != labels[:-1]) + 1
    return itertools.pairwise([0, *cuts.tolist(), len(costs)])
