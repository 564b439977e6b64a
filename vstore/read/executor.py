"""Running plans: the threads, buffers and cache with which one process reads an archive."""

import math
import os
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vstore.errors import log
from vstore.processes.parallel import ThreadPool, core_count
from vstore.read.cache import ENTRY_OVERHEAD, ChunkCache
from vstore.read.chunks import compressed, decode_stack
from vstore.read.disk import DiskCache
from vstore.read.folder import DiskSettings
from vstore.read.index import STEPS_PER_VARIABLE, ChunkIndex, StoredArray
from vstore.read.memory import Buffers, spare_memory
from vstore.read.plan import ChunkPlan, Slices
from vstore.read.prefetch import Prefetch, Resources, fetch
from vstore.read.run import Run
from vstore.read.tiles import Tiles, may_compress
from vstore.schema.values import Array
from vstore.storage.snapshot import Chunk, Snapshot

DEFAULT_CACHE_BYTES = 800_000_000
_MOST_THREADS_BY_DEFAULT, _THREADS_FOR_ANY_CHUNKS = 32, 4
_SCRATCH_BYTES = 1 << 28
_ROWS_NEEDED, _ROWS_WANTED = 1.05, 2.2
"""Some items reach into a second row of chunks."""
_GOLDEN = (math.sqrt(5) - 1) / 2


def _processes_sharing() -> int:
    """The DataLoader workers of all ranks on this machine."""
    loading = sys.modules.get("torch.utils.data")
    worker = loading.get_worker_info() if loading else None
    return (worker.num_workers if worker else 1) * int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def default_threads(chunk_bytes: int = 0) -> int:
    """The cores, shared out among the DataLoader workers and ranks on this machine.

    Each thread keeps room for two chunks beside the cache, so large chunks get fewer threads.
    """
    affordable = max(_SCRATCH_BYTES // max(2 * chunk_bytes, 1), _THREADS_FOR_ANY_CHUNKS)
    return max(1, min(core_count() // _processes_sharing(), affordable, _MOST_THREADS_BY_DEFAULT))


class Executor:
    """It may be used from several threads at once."""

    def __init__(
        self,
        snapshot: Snapshot,
        index: ChunkIndex,
        threads: int | None,
        cache_bytes: int | None,
        disk: DiskSettings | None,
    ) -> None:
        self._snapshot, self._index = snapshot, index
        self.threads = threads or default_threads(index.largest_chunk_bytes)
        self.pool, self.buffers = ThreadPool(self.threads), Buffers()
        self.cache = ChunkCache(DEFAULT_CACHE_BYTES if cache_bytes is None else cache_bytes)
        self._disk = disk and DiskCache(snapshot, disk)
        self._resources = Resources(snapshot, index, self.cache, self._disk, self.buffers)
        self._may_grow, self._has_warned, self._largest_row = cache_bytes is None, False, 0

    def prefetch(self, plan: ChunkPlan) -> Prefetch:
        """Find out which chunks must be fetched, and where they are."""
        return Prefetch(self._resources, plan.chunks.tolist())

    def run(
        self,
        plan: ChunkPlan,
        outs: Sequence[Array],
        prefetch: Prefetch | None = None,
        pool: ThreadPool | None = None,
        *,
        keep: bool = True,
        decoded: bool = True,
    ) -> None:
        """Fill one array for each request of the plan. The arrays may be strided views.

        `pool` replaces the executor's own threads. With `keep=False` the cache takes only static
        fields. With `decoded=False` values come as they are stored, past the cache.
        """
        rows = plan.rows_of(outs)
        if not len(plan.chunks):
            return
        resources = self._resources
        if not decoded:
            resources = replace(resources, cache=ChunkCache(0), disk=None)
        elif keep and self.cache.capacity:
            self.make_room(self._row_bytes(plan))
        Run(resources, plan, rows, keep, decoded).complete(prefetch, pool or self.pool)

    def _row_bytes(self, plan: ChunkPlan) -> int:
        """The size of one row of the chunks that hold more steps than the plan takes of them.

        It is 0 where the cache plainly has room.
        """
        index, arrays = self._index, plan.arrays
        sizes = index.chunk_bytes[arrays]
        if _ROWS_WANTED * int(sizes.sum()) <= self.cache.capacity:
            return 0
        taken = np.maximum.reduceat(plan.extents[:, 0], plan.edges[:-1])
        is_long = taken < np.minimum(index.sides[0, arrays], (index.stops - index.starts)[arrays])
        arrays, chunks = arrays[is_long], plan.chunks[is_long]
        columns = (chunks - index.first_chunks[arrays]) % index.strides[0, arrays]
        variables = index.starts[arrays] // STEPS_PER_VARIABLE * STEPS_PER_VARIABLE
        return int(sizes[is_long][np.unique(variables + columns, return_index=True)[1]].sum())

    def make_room(self, row_bytes: int) -> int:
        """Grow a default cache to hold rows of chunks of this size, and give the size wanted."""
        wanted = int(_ROWS_WANTED * row_bytes)
        if row_bytes <= self._largest_row or wanted <= self.cache.capacity:
            return wanted
        self._largest_row, needed = row_bytes, int(_ROWS_NEEDED * row_bytes)
        if self._may_grow and (allowed := spare_memory() // _processes_sharing()) >= needed:
            self.cache.grow(min(wanted, allowed))
        elif 0 < self.cache.capacity < needed and not (self._disk or self._has_warned):
            self._has_warned = True
            log.warning(
                "The chunks of %s span many steps, and a row of them takes %s MB decoded. The "
                "cache has %s MB%s, so the same chunks may be decoded again for every step. Give "
                "cache_bytes=%d or a cache_dir, or read fewer variables or a smaller region.",
                self._snapshot.address.store,
                f"{row_bytes / 1e6:,.1f}",
                f"{self.cache.capacity / 1e6:,.1f}",
                " and too little memory to grow" if self._may_grow else "",
                math.ceil(wanted / 1e6) * 10**6,
            )
        return wanted

    def cached_shares(self, plan: ChunkPlan, per_variable: int = 1) -> dict[str, float]:
        """By variable, the share of its size that a chunk takes in the cache, found by trying.

        The answer depends on the snapshot and the plan alone, because the order depends on it.
        """
        positions = defaultdict(list)
        for position, number in enumerate(plan.arrays.tolist()):
            array = self._index.array(number)
            if may_compress(array.entry.layout, None):
                positions[array.name].append(position)
        shares = {request.name: 1.0 for request in plan.requests}
        for name, own in positions.items():
            # Golden steps spread evenly, and do not fall in with days or years.
            tried = {own[int(n * _GOLDEN % 1 * len(own))] for n in range(1, per_variable + 1)}
            shares[name] = float(np.mean([self._cached_share(plan, at) for at in sorted(tried)]))
        return shares

    def _cached_share(self, plan: ChunkPlan, position: int) -> float:
        chunk, array = int(plan.chunks[position]), self._index.array(plan.arrays[position])
        (place,) = self._index.locate([chunk])
        if not may_compress(array.entry.layout, getattr(place, "length", None)):
            return 1.0
        values = self._whole_chunk(array, chunk, place)
        source = Slices()[plan.bounds[0, plan.edges[position], : 2 * values.ndim].tobytes()]
        kept = compressed(array, values, place, source) or values
        return (kept.nbytes + ENTRY_OVERHEAD) / (values.nbytes + ENTRY_OVERHEAD)

    def _whole_chunk(self, array: StoredArray, chunk: int, place: Chunk) -> Array:
        """Its values as a cache holds them."""
        key = self._disk and self._disk.key(array, place)
        held = self._disk.load(array, key, None) if self._disk and key else None
        if isinstance(held, Tiles):
            values = np.empty(array.chunk_shape, array.dtype)
            held.expand(tuple(slice(0, side) for side in values.shape), values)
            return values
        if held is not None:
            return held
        stored = fetch(self._snapshot, {chunk: place})[chunk]
        stack = decode_stack(self._snapshot, array, [stored])
        if array.early_coding:
            array.early_coding.decode_into(stack, stack)
        return stack.reshape(array.chunk_shape)
