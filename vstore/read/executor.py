"""Running plans: the threads, buffers and cache with which one process reads an archive."""

import itertools
import math
import os
import sys
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from vstore.processes.parallel import ThreadPool, core_count
from vstore.read.cache import ENTRY_OVERHEAD, ChunkCache
from vstore.read.chunks import compressed, decode_stack
from vstore.read.index import ChunkIndex
from vstore.read.memory import Buffers
from vstore.read.plan import ChunkPlan
from vstore.read.prefetch import Download, Prefetch, fetch
from vstore.read.run import Run
from vstore.read.tiles import may_compress
from vstore.schema.values import Array
from vstore.storage.snapshot import Snapshot

DEFAULT_CACHE_BYTES = 800_000_000
_MOST_THREADS_BY_DEFAULT = 32
_ROWS_WANTED = 2.2
"""An item may reach into a second row of chunks."""
_GOLDEN = (math.sqrt(5) - 1) / 2


def _processes_sharing() -> int:
    """The DataLoader workers of all ranks on this machine."""
    loading = sys.modules.get("torch.utils.data")
    worker = loading.get_worker_info() if loading else None
    return (worker.num_workers if worker else 1) * int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def default_threads() -> int:
    """The cores, shared out among the DataLoader workers and ranks on this machine."""
    return max(1, min(core_count() // _processes_sharing(), _MOST_THREADS_BY_DEFAULT))


class Executor:
    """It may be used from several threads at once."""

    def __init__(
        self, snapshot: Snapshot, index: ChunkIndex, threads: int | None, cache_bytes: int | None
    ) -> None:
        self._snapshot, self._index = snapshot, index
        self.threads = threads or default_threads()
        self.pool = ThreadPool(self.threads)
        self.buffers = Buffers()
        self.cache = ChunkCache(DEFAULT_CACHE_BYTES if cache_bytes is None else cache_bytes)
        self._downloads: dict[int, Download] = {}
        self._may_grow, self._has_warned = cache_bytes is None, False

    def prefetch(self, plan: ChunkPlan) -> Prefetch:
        """Find out which chunks must be fetched, and where they are."""
        chunks = plan.chunks.tolist()
        return Prefetch(self._snapshot, self._index, self.cache, self._downloads, chunks)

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
        cache = self.cache if decoded else ChunkCache(0)
        run = Run(self._snapshot, self._index, cache, self.buffers, plan, rows, keep, decoded)
        run.complete(prefetch, pool or self.pool)

    def make_room(self, row_bytes: int) -> int:
        """Grow a default cache to hold rows of chunks of this size, and give the size wanted."""
        return int(_ROWS_WANTED * row_bytes)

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
        stored = fetch(self._snapshot, {chunk: place})[chunk]
        (values,) = decode_stack(self._snapshot, array, [stored])
        if array.early_coding:
            array.early_coding.decode_into(values, values)
        bounds = plan.bounds[: values.ndim, :2, plan.edges[position]].tolist()
        kept = compressed(array, values, place, list(itertools.starmap(slice, bounds))) or values
        return (kept.nbytes + ENTRY_OVERHEAD) / (values.nbytes + ENTRY_OVERHEAD)
