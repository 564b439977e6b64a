"""The tuned read path: fetch, inflate, mask and scale chunks on a few threads."""

import itertools
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any

import numpy as np

from vstore.errors import SourceError, StoreError
from vstore.processes.parallel import Team, core_count
from vstore.read import decode
from vstore.read.blocks import Job, Key, Move, Span, jobs_of
from vstore.read.cache import ENTRY_OVERHEAD, ChunkCache, Entry, compress, may_compress, restore
from vstore.read.fetch import Stored, fetch, locate
from vstore.read.memory import Buffers
from vstore.schema.catalog import ArrayEntry, Variable
from vstore.schema.layout import Coding
from vstore.schema.values import Array, Fingerprint
from vstore.storage.snapshot import Chunk, Reference, Snapshot

_MOST_THREADS_BY_DEFAULT = 8
_FETCHED_AT_ONCE = 1 << 28
_WAIT_SECONDS = 0.1
_AS_STORED = Coding()


@dataclass(frozen=True)
class Request:
    """Fill `out`, which has time first, with `steps` of a region; -1 is a step that is lacking."""

    variable: Variable
    steps: Sequence[int] | Array
    region: tuple[Span, ...]
    out: Array
    decoded: bool = True


@dataclass(slots=True, eq=False)
class _Task:
    """A job of one read. `out` has the array's own order of dimensions."""

    job: Job
    keys: list[Key]
    coding: Coding
    out: Array
    nbytes: int
    is_cached: bool
    fetched: Mapping[Key, Stored]
    chunks: list[Chunk] | None = None
    """Where all of `keys` are, if that has been looked up."""
    followers: list["_Task"] = field(default_factory=list)
    """Tasks that take other parts of the same chunks, and are done with this one."""
    entries: Sequence[Entry | None] = ()
    """One for each of `keys`, if the cache had them all."""
    is_done: bool = False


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
        self._team = Team(self.threads)
        self.cache = ChunkCache(cache_bytes)
        self.buffers = Buffers()

    def run(self, calls: Sequence[Callable[[], None]], nbytes: int) -> None:
        """Share other work out among the same threads."""
        self._team.run(calls, nbytes)

    def read(
        self,
        requests: Sequence[Request],
        fetched: Mapping[Key, Stored] | None = None,
        team: Team | None = None,
    ) -> None:
        """`fetched` are chunks at hand, and `team` replaces the reader's own threads."""
        tasks = [task for request in requests for task in self._plan(request, fetched or {})]
        tasks = _leaders(tasks) if len(requests) > 1 else tasks
        cached_files: dict[str, Fingerprint] = {}
        for batch in _batches(tasks):
            self._prefetch(batch)
            # The slow ones first, so that no thread is left with one at the end.
            batch.sort(key=lambda task: bool(task.entries))
            while batch:
                calls = [partial(self._do, task, cached_files) for task in batch]
                (team or self._team).run(calls, sum(task.nbytes for task in batch))
                # What is left is being decoded by other threads.
                if batch := [task for task in batch if not task.is_done]:
                    self.cache.wait_for(batch[0].keys, _WAIT_SECONDS)
        for file in cached_files.values():
            self._snapshot.require_unchanged(file)

    def cached_bytes(self, keys: Sequence[Key]) -> list[int]:
        """The room that each chunk takes in the cache, found by trying where there is hope."""
        entries = [self._snapshot.catalog.arrays[path] for path, _, _ in keys]
        sizes = [entry.layout.chunk_bytes for entry in entries]
        chunks = locate(self._snapshot, keys)
        hopeful = [n for n, c in enumerate(chunks) if may_compress(entries[n].layout, _length(c))]
        fetched = fetch(self._snapshot, [chunks[number] for number in hopeful])
        for number, stored in zip(hopeful, fetched, strict=True):
            entry = entries[number]
            stack = _scratch("chunks", entry, 1)
            self._inflate(entry, [stored], stack)
            _mask_early(entry, entry.coding, stack)
            if bands := compress(stack):
                sizes[number] = sum(map(len, bands))
        return [size + ENTRY_OVERHEAD for size in sizes]

    def _plan(self, request: Request, fetched: Mapping[Key, Stored]) -> Iterator[_Task]:
        out = request.out
        if not out.size:
            return
        catalog = self._snapshot.catalog
        jobs, covered = jobs_of(catalog, request.variable, request.steps, request.region)
        if not covered.all():
            out[~covered] = np.nan if out.dtype.kind not in "SO" else ""
        for path, own in itertools.groupby(jobs, attrgetter("path")):
            entry = catalog.arrays[path]
            coding = entry.coding if request.decoded else _AS_STORED
            size = entry.layout.chunk_bytes
            is_cached = request.decoded and self.cache.takes(size)
            for job in own:
                keys, view = job.keys, out.transpose(job.axes)
                yield _Task(job, keys, coding, view, len(keys) * size, is_cached, fetched)

    def _prefetch(self, tasks: Sequence[_Task]) -> None:
        """Fetch in one concurrent call what is not a plain local read."""
        distant: dict[Key, Chunk] = {}
        waiting = []
        for task in tasks:
            cached = self.cache.lend(task.keys) if task.is_cached else {}
            if len(cached) == len(task.keys):
                task.entries = list(cached.values())
                continue
            keys = [key for key in task.keys if key not in cached] if cached else task.keys
            if all(key in task.fetched for key in keys):
                continue
            chunks = locate(self._snapshot, keys)
            if not self._snapshot.is_direct(chunks):
                distant.update(zip(keys, chunks, strict=True))
                waiting.append((task, keys))
            elif len(keys) == len(task.keys):
                task.chunks = chunks
        if distant:
            fetched = dict(zip(distant, fetch(self._snapshot, [*distant.values()]), strict=True))
            for task, keys in waiting:
                task.fetched = {key: fetched[key] for key in keys}

    def _stored(self, task: _Task, keys: Sequence[Key]) -> list[Stored]:
        fetched, task.fetched = task.fetched, {}
        if all(key in fetched for key in keys):
            return [fetched[key] for key in keys]
        if task.chunks and len(keys) == len(task.keys):
            return fetch(self._snapshot, task.chunks)
        return fetch(self._snapshot, locate(self._snapshot, keys))

    def _inflate(self, entry: ArrayEntry, stored: Sequence[Stored], into: Array) -> None:
        layout, chunks = entry.layout, [data for _, data in stored]
        try:
            decode.decode_into(layout, entry.coding.blank(layout.dtype), chunks, into)
        except decode.CorruptChunkError as error:
            chunk, _ = stored[error.index]
            kind = SourceError if isinstance(chunk, Reference) else StoreError
            raise kind(
                f"Cannot decode {self._snapshot.describe(chunk)}: {error}. "
                "It is corrupt: restore it from a good copy."
            ) from None

    def _do(self, task: _Task, cached_files: dict[str, Fingerprint]) -> None:
        """Do the task, unless another thread is decoding one of its chunks for the cache."""
        entry, takers = task.job.entry, [task, *task.followers]
        direct = None if task.followers else _destination(task)
        stack = _scratch("chunks", entry, len(task.keys)) if direct is None else direct
        is_part_of_one = len(stack) == 1 and direct is None
        if not task.is_cached:
            self._inflate(entry, self._stored(task, task.keys), stack)
            coding = task.coding if is_part_of_one else _mask_early(entry, task.coding, stack)
        else:
            found = task.entries or self._claim_and_decode(task, stack)
            if found is None:
                return
            cached_files.update({e.file.path: e.file for e in found if e and e.file})
            stack = _restored(found, stack, takers if is_part_of_one else ())
            coding = _AS_STORED if _masks_in_place(entry.layout.dtype, task.coding) else task.coding
        if direct is None:
            for taker in takers:
                _place(taker.job, stack, coding, taker.out)
        task.is_done = True

    def _claim_and_decode(self, task: _Task, stack: Array) -> list[Entry | None] | None:
        """As `ChunkCache.claim` answers. What the cache lacked is then in `stack`."""
        try:
            if found := self.cache.claim(task.keys, task):
                self._decode_for_cache(task, [n for n, e in enumerate(found) if e is None], stack)
            return found
        finally:
            self.cache.release(task.keys, task)

    def _decode_for_cache(self, task: _Task, numbers: list[int], stack: Array) -> None:
        """Decode some of a task's chunks into their places in `stack`, and keep copies."""
        if not numbers:
            return
        entry, keys = task.job.entry, [task.keys[number] for number in numbers]
        stored = self._stored(task, keys)
        fresh = stack if len(keys) == len(stack) else _scratch("fresh", entry, len(keys))
        self._inflate(entry, stored, fresh)
        _mask_early(entry, task.coding, fresh)
        if fresh is not stack:
            stack[numbers] = fresh
        entries = [
            self._copy(entry, fresh[number, ...], chunk) for number, (chunk, _) in enumerate(stored)
        ]
        self.cache.put(zip(keys, entries, strict=True))

    def _copy(self, entry: ArrayEntry, values: Array, chunk: Chunk) -> Entry:
        file = chunk.file if isinstance(chunk, Reference) else None
        if may_compress(entry.layout, _length(chunk)) and (bands := compress(values)):
            return Entry(bands, sum(map(len, bands)), file)
        copy = self.buffers.empty(values.shape, values.dtype)
        copy[...] = values
        return Entry(copy, copy.nbytes, file)


def _length(chunk: Chunk) -> int | None:
    return chunk.length if isinstance(chunk, Reference) else None


def _scratch(name: str, entry: ArrayEntry, count: int) -> Array:
    layout = entry.layout
    dtype, shape = np.dtype(layout.dtype), (count, *layout.chunk_shape)
    if dtype.hasobject:
        return np.empty(shape, dtype)
    return decode.scratch(name, count * layout.chunk_bytes).view(dtype).reshape(shape)


@lru_cache(maxsize=256)
def _masks_in_place(stored: str, coding: Coding) -> bool:
    """Whether decoding changes no type, so that it can be done once, before caching."""
    dtype = np.dtype(stored)
    return dtype.kind in "fiu" and dtype == coding.decoded_dtype(stored)


def _mask_early(entry: ArrayEntry, coding: Coding, stack: Array) -> Coding:
    """Decode whole chunks in place where that can be done, and return what is left to do."""
    if not _masks_in_place(entry.layout.dtype, coding):
        return coding
    coding.decode_into(stack, stack)
    return _AS_STORED


def _restored(found: Sequence[Entry | None], stack: Array, parts: Sequence[_Task]) -> Array:
    """`stack` with the cached chunks filled in; for `parts` of one, maybe that chunk itself."""
    for number, entry in enumerate(found):
        if entry is None:
            continue
        if parts and not isinstance(entry.values, list):
            return entry.values[None]
        restore(entry, stack[number, ...], _needed_bytes(parts, stack) if parts else None)
    return stack


def _needed_bytes(tasks: Sequence[_Task], stack: Array) -> range:
    """From the first byte to the last that the tasks take of their only chunk."""
    strides = tasks[0].job.entry.layout.time_first(stack[0, ...]).strides
    firsts, lasts = [], []
    for task in tasks:
        ((_, moves),) = task.job.rows
        steps = slice(min(s.start for s, _ in moves), max(s.stop for s, _ in moves))
        sides = list(zip((steps, *task.job.block.source), strides, strict=True))
        firsts.append(sum(part.start * stride for part, stride in sides))
        lasts.append(sum((part.stop - 1) * stride for part, stride in sides))
    return range(min(firsts), max(lasts) + stack.itemsize)


def _leaders(tasks: Sequence[_Task]) -> list[_Task]:
    """One task for the same chunks, as several levels or streams of a sample want them."""
    leaders: dict[object, _Task] = {}
    for task in tasks:
        leader = leaders.setdefault((task.coding, task.is_cached, *task.keys), task)
        if leader is not task:
            leader.followers.append(task)
    return list(leaders.values())


def _destination(task: _Task) -> Array | None:
    """The output itself, if the task's chunks are just what a stretch of it holds."""
    job, layout = task.job, task.job.entry.layout
    if task.out.dtype != layout.dtype or layout.time_axis or len(job.block.columns) > 1:
        return None
    moves: list[Move] = [move for _, in_row in job.rows for move in in_row]
    first, length = moves[0][1].start, layout.time_chunk
    in_turn = len(moves) == len(job.rows) and all(
        target == slice(first + number * length, first + (number + 1) * length)
        for number, (_, target) in enumerate(moves)
    )
    if not in_turn or not _masks_in_place(layout.dtype, task.coding):
        return None
    part = task.out[(slice(first, first + len(moves) * length), *job.block.target)]
    if part.shape[1:] != layout.chunks or not part.flags.c_contiguous:
        return None
    return part.reshape(len(moves), *layout.chunk_shape)


def _joined(stack: Array, rows: int, counts: tuple[int, ...]) -> Array:
    """Chunks of shape (chunk, step, *sides) put side by side as (row, step, *lengths)."""
    _, steps, *sides = stack.shape
    if math.prod(counts) == 1:
        return stack
    rank = len(counts)
    paired = itertools.chain.from_iterable((1 + axis, 2 + rank + axis) for axis in range(rank))
    tiles = stack.reshape(rows, *counts, steps, *sides).transpose(0, 1 + rank, *paired)
    return tiles.reshape(rows, steps, *(n * side for n, side in zip(counts, sides, strict=True)))


def _place(job: Job, stack: Array, coding: Coding, out: Array) -> None:
    block = job.block
    rows = _joined(job.entry.layout.time_first(stack, lead=1), len(job.rows), block.counts)
    for values, (_, moves) in zip(rows, job.rows, strict=True):
        for source, target in moves:
            coding.decode_into(values[(source, *block.source)], out[(target, *block.target)])


def _batches(tasks: Sequence[_Task]) -> Iterator[list[_Task]]:
    """Batches of which none holds too much fetched data at once."""
    batch: list[_Task] = []
    size = 0
    for task in tasks:
        if size > _FETCHED_AT_ONCE:
            yield batch
            batch, size = [], 0
        batch.append(task)
        size += task.nbytes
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
