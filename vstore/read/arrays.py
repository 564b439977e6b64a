"""The tuned read path: fetch, inflate, mask and scale chunks on a few threads."""

import itertools
import math
import os
import sys
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Buffer, Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from vstore.errors import SourceError, StoreError
from vstore.processes.parallel import core_count
from vstore.read import decode
from vstore.read.blocks import BATCH_BYTES, Block, Run, Span, blocks_of, runs_by_row, stretches
from vstore.read.memory import Buffers, ChunkCache
from vstore.schema.catalog import ArrayEntry, Variable
from vstore.schema.layout import Coding, axis_order
from vstore.schema.values import Array, Fingerprint
from vstore.storage.snapshot import Chunk, Reference, Snapshot

_MOST_THREADS_BY_DEFAULT = 8
_WORTH_A_THREAD = 1 << 18
_FETCHED_AT_ONCE = 1 << 28
_AS_STORED = Coding()


@dataclass(frozen=True)
class Request:
    """Fill `out`, which has time first, with `steps` of a region; -1 is a step that is lacking."""

    variable: Variable
    steps: Sequence[int] | Array
    region: tuple[Span, ...]
    out: Array
    decoded: bool = True


@dataclass(slots=True)
class _Job:
    """The same block of one or more rows. `out` has the array's own dimension order."""

    path: str
    entry: ArrayEntry
    coding: Coding
    block: Block
    rows: list[tuple[int, list[Run]]]
    chunks: list[Chunk]
    out: Array
    data: Sequence[Buffer | None] | None = None

    @property
    def nbytes(self) -> int:
        return len(self.chunks) * self.entry.layout.chunk_bytes

    @property
    def masks_in_place(self) -> bool:
        """Whether decoding changes no type, so that it can be done once, before caching."""
        dtype = np.dtype(self.entry.layout.dtype)
        return dtype.kind == "f" and dtype == self.coding.decoded_dtype(self.entry.layout.dtype)


def default_threads() -> int:
    """The cores, shared out among the DataLoader workers and ranks on this machine."""
    loading = sys.modules.get("torch.utils.data")
    worker = loading.get_worker_info() if loading else None
    sharing = (worker.num_workers if worker else 1) * int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(1, min(core_count() // sharing, _MOST_THREADS_BY_DEFAULT))


class ArrayReader:
    """One process's threads, buffers and cache. It may be used from several threads."""

    def __init__(self, snapshot: Snapshot, threads: int | None, cache_bytes: int) -> None:
        self._snapshot = snapshot
        self.threads = threads or default_threads()
        self._pool = ThreadPoolExecutor(max(1, self.threads - 1), "vstore-decode")
        self._cache: ChunkCache[tuple[Array, Coding, set[Fingerprint]]] = ChunkCache(cache_bytes)
        self.buffers = Buffers()

    def read(self, requests: Iterable[Request]) -> None:
        jobs: list[_Job] = []
        copies: list[Callable[[], None]] = []
        cached_files: set[Fingerprint] = set()
        size = 0
        for request in requests:
            size += request.out.nbytes
            if request.out.size:
                self._plan(request, jobs, copies, cached_files)
        for file in cached_files:
            self._snapshot.require_unchanged(file)
        for batch in _batches(jobs):
            self._prefetch(batch)
            work = max(size, sum(job.nbytes for job in batch))
            self.run([*(partial(self._decode, job) for job in batch), *copies], work)
            copies = []

    def run(self, calls: Sequence[Callable[[], None]], nbytes: int) -> None:
        """Share calls between this thread and the pool. None is running when this returns."""
        pending = deque(calls)

        def drain() -> None:
            try:
                while True:
                    try:
                        call = pending.popleft()
                    except IndexError:
                        return
                    call()
            finally:
                pending.clear()

        others = min(self.threads, len(calls), nbytes // _WORTH_A_THREAD) - 1
        futures = [self._pool.submit(drain) for _ in range(others)]
        try:
            drain()
        finally:
            started = [future for future in futures if not future.cancel()]
            if started:
                wait(started)
        for future in started:
            future.result()

    def _plan(
        self,
        request: Request,
        jobs: list[_Job],
        copies: list[Callable[[], None]],
        files: set[Fingerprint],
    ) -> None:
        variable = request.variable
        for path, parts in self._split(request).items():
            entry = self._snapshot.catalog.arrays[path]
            layout, out, region = entry.layout, request.out, request.region
            if layout.dims != variable.dims:
                order = axis_order(variable.dims, layout.dims)
                out = out.transpose(0, *(axis + 1 for axis in order))
                region = tuple(region[axis] for axis in order)
            coding = entry.coding if request.decoded else _AS_STORED
            rows = runs_by_row(layout.time_chunk, parts)
            for block in blocks_of(layout, entry.shape, region):
                job = None
                rows_per_job = BATCH_BYTES // (len(block.columns) * layout.chunk_bytes)
                for row, runs in rows.items():
                    key = path, row, block.key, coding
                    if self._cache.capacity and (found := self._cache.get(key)) is not None:
                        values, left_to_do, sources = found
                        files.update(sources)
                        copies += [
                            partial(_place, values, left_to_do, block, [r], out) for r in runs
                        ]
                        continue
                    if job is None or len(job.rows) >= rows_per_job:
                        jobs.append(job := _Job(path, entry, coding, block, [], [], out))
                    job.rows.append((row, runs))
                    job.chunks += self._snapshot.locate(path, row, block.columns)

    def _split(self, request: Request) -> dict[str, list[tuple[int, int, int]]]:
        """The stretches of each segment, in its own steps. Steps that none holds get NaN."""
        segments, arrays = request.variable.segments, self._snapshot.catalog.arrays
        parts = defaultdict(list)
        covered = np.zeros(len(request.steps), bool)
        for at, first, count in stretches(request.steps):
            number = max(0, bisect_right(segments, first, key=lambda s: s.start) - 1)
            for segment in itertools.islice(segments, number, None):
                if segment.start >= first + count:
                    break
                low = max(first, segment.start)
                high = min(first + count, segment.start + arrays[segment.path].steps)
                if high > low:
                    parts[segment.path].append((at + low - first, low - segment.start, high - low))
                    covered[at + low - first : at + high - first] = True
        if not covered.all():
            request.out[~covered] = np.nan if request.out.dtype.kind not in "SO" else ""
        return parts

    def _prefetch(self, jobs: Sequence[_Job]) -> None:
        """Fetch in one concurrent call what is not a plain local read."""
        distant = [job for job in jobs if not self._snapshot.is_direct(job.chunks)]
        if distant:
            data = iter(self._snapshot.fetch([chunk for job in distant for chunk in job.chunks]))
            for job in distant:
                job.data = list(itertools.islice(data, len(job.chunks)))

    def _inflate(self, job: _Job, into: Array) -> None:
        data = self._snapshot.fetch(job.chunks) if job.data is None else job.data
        job.data = None
        layout = job.entry.layout
        try:
            decode.decode_into(layout, job.entry.coding.blank(layout.dtype), data, into)
        except decode.CorruptChunkError as error:
            chunk = job.chunks[error.index]
            kind = SourceError if isinstance(chunk, Reference) else StoreError
            raise kind(
                f"Cannot decode {self._snapshot.describe(chunk)}: {error}. "
                "It is corrupt: restore it from a good copy."
            ) from None

    def _decode(self, job: _Job) -> None:
        layout, block, coding = job.entry.layout, job.block, job.coding
        dtype, shape = np.dtype(layout.dtype), (len(job.chunks), *layout.chunk_shape)
        keep = 0 < job.nbytes // len(job.rows) <= self._cache.capacity // 2
        if not keep and (direct := _destination(job)) is not None:
            self._inflate(job, direct)
            coding.decode_into(direct, direct)
            return
        is_single = len(job.chunks) == 1
        if dtype.hasobject or (keep and is_single):
            stack = self.buffers.empty(shape, dtype)
        else:
            stack = decode.scratch("chunks", job.nbytes).view(dtype).reshape(shape)
        self._inflate(job, stack)
        values = _joined(layout.time_first(stack, lead=1), len(job.rows), block.counts)
        if (keep or len(job.rows) > 1) and job.masks_in_place:
            coding.decode_into(values, values)
            coding = _AS_STORED
        width = len(block.columns)
        for number, (row, runs) in enumerate(job.rows):
            _place(values[number], coding, block, runs, job.out)
            if keep:
                chunks = job.chunks[number * width : (number + 1) * width]
                sources = {chunk.file for chunk in chunks if isinstance(chunk, Reference)}
                kept = values[number] if is_single else values[number].copy()
                key = job.path, row, block.key, job.coding
                self._cache.put(key, (kept, coding, sources), kept.nbytes)


def _destination(job: _Job) -> Array | None:
    """The output itself, if the job's chunks are just what a stretch of it holds."""
    layout = job.entry.layout
    if not job.masks_in_place or job.out.dtype != layout.dtype or layout.time_axis:
        return None
    targets = [target for _, runs in job.rows for _, target in runs]
    steps = slice(targets[0].start, targets[-1].stop)
    part = job.out[(steps, *job.block.target)]
    whole = part.shape == (len(job.chunks) * layout.time_chunk, *layout.chunks)
    # One run a row, each as long as a chunk, and so without anything between them.
    gapless = len(targets) == len(job.chunks) and all(
        target.stop - target.start == layout.time_chunk for target in targets
    )
    if whole and gapless and len(job.block.columns) == 1 and part.flags.c_contiguous:
        return part.reshape(len(job.chunks), *layout.chunk_shape)
    return None


def _joined(stack: Array, rows: int, counts: tuple[int, ...]) -> Array:
    """Chunks of shape (chunk, step, *sides) put side by side as (row, step, *lengths)."""
    _, steps, *sides = stack.shape
    if math.prod(counts) == 1:
        return stack
    rank = len(counts)
    paired = itertools.chain.from_iterable((1 + axis, 2 + rank + axis) for axis in range(rank))
    tiles = stack.reshape(rows, *counts, steps, *sides).transpose(0, 1 + rank, *paired)
    return tiles.reshape(rows, steps, *(n * side for n, side in zip(counts, sides, strict=True)))


def _place(values: Array, coding: Coding, block: Block, runs: Sequence[Run], out: Array) -> None:
    for source, target in runs:
        coding.decode_into(values[(source, *block.source)], out[(target, *block.target)])


def _batches(jobs: Sequence[_Job]) -> Iterator[list[_Job]]:
    """At least one batch, and none that holds too much fetched data at once."""
    batch: list[_Job] = []
    size = 0
    for job in jobs:
        if size > _FETCHED_AT_ONCE:
            yield batch
            batch, size = [], 0
        batch.append(job)
        size += job.nbytes
    yield batch


class PerProcess:
    """An `ArrayReader` that each process makes for itself, when it first reads."""

    def __init__(self, snapshot: Snapshot, threads: int | None, cache_bytes: int) -> None:
        self._settings = snapshot, threads, cache_bytes
        self._readers: dict[int, ArrayReader] = {}

    def get(self) -> ArrayReader:
        pid = os.getpid()
        if pid not in self._readers:
            # A parent's reader stays referenced: a thread may have held its locks at the fork.
            self._readers.setdefault(pid, ArrayReader(*self._settings))
        return self._readers[pid]

    def __reduce__(self) -> tuple[Any, ...]:
        return PerProcess, self._settings
