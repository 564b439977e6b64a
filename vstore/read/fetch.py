"""The stored bytes of chunks, and fetching them before they are due."""

import itertools
import threading
from collections.abc import Buffer, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter

from vstore.read.blocks import Key
from vstore.read.cache import ChunkCache, Entry
from vstore.storage.snapshot import Chunk, Reference, Snapshot

type Stored = tuple[Chunk, Buffer | None]
"""Where a chunk is and its bytes, which are None only if it never existed."""


def is_local(snapshot: Snapshot) -> bool:
    address = snapshot.address
    return address.store.is_local and (address.source is None or address.source.is_local)


def locate(snapshot: Snapshot, keys: Iterable[Key]) -> list[Chunk]:
    chunks: list[Chunk] = []
    for (path, row), in_row in itertools.groupby(keys, itemgetter(0, 1)):
        columns = [column for _, _, column in in_row]
        rising = sorted(set(columns))
        found = dict(zip(rising, snapshot.locate(path, row, rising), strict=True))
        chunks += map(found.__getitem__, columns)
    return chunks


def fetch(snapshot: Snapshot, chunks: Sequence[Chunk]) -> list[Stored]:
    return list(zip(chunks, snapshot.fetch(chunks), strict=True))


@dataclass(eq=False)
class _Parcel:
    """What one call fetches. It stays empty if that fails."""

    contents: dict[Key, Stored] = field(default_factory=dict)
    arrived: threading.Event = field(default_factory=threading.Event)


class Depot:
    """The chunks of one snapshot that are on their way or waiting, so that none comes twice."""

    def __init__(self) -> None:
        self.parcels: dict[Key, _Parcel] = {}
        self.lock = threading.Lock()


class Delivery:
    """The chunks that one item will need: `order`, `fetch`, `unpack` and `close` it, in turn."""

    def __init__(
        self, snapshot: Snapshot, cache: ChunkCache, depot: Depot, keys: Sequence[Key]
    ) -> None:
        self._snapshot, self._cache, self._depot = snapshot, cache, depot
        self._lent: dict[Key, Entry] = {}
        keys = self._not_cached(keys)
        self._chunks = dict(zip(keys, locate(snapshot, keys), strict=True))
        self._own = _Parcel()
        self._parcels = {self._own}

    def _not_cached(self, keys: Collection[Key]) -> list[Key]:
        cached = self._cache.lend(keys)
        # A small cache drops them before they are due, and a bucket's answer would then be awaited.
        if not is_local(self._snapshot):
            self._lent |= cached
        return [key for key in keys if key not in cached]

    def order(self) -> int:
        """Take on the chunks that no other delivery has brought or brings; return their size."""
        keys = self._not_cached(self._chunks)
        with self._depot.lock:
            parcels = {key: self._depot.parcels.setdefault(key, self._own) for key in keys}
        self._parcels.update(parcels.values())
        self._chunks = {key: self._chunks[key] for key, p in parcels.items() if p is self._own}
        return sum(map(self._most_bytes, self._chunks))

    def _most_bytes(self, key: Key) -> int:
        chunk = self._chunks[key]
        if isinstance(chunk, Reference):
            return chunk.length
        return 0 if chunk is None else self._snapshot.catalog.arrays[key[0]].layout.chunk_bytes

    def fetch(self) -> None:
        try:
            if self._chunks:
                stored = fetch(self._snapshot, list(self._chunks.values()))
                self._own.contents = dict(zip(self._chunks, stored, strict=True))
        finally:
            self._own.arrived.set()

    def unpack(self) -> dict[Key, Stored]:
        """Wait for the chunks. Those that another delivery failed to bring are left out."""
        contents: dict[Key, Stored] = {}
        for parcel in self._parcels:
            parcel.arrived.wait()
            contents |= parcel.contents
        self._cache.put(self._lent.items())
        return contents

    def close(self) -> None:
        """At any point, and as often as one likes."""
        self._own.arrived.set()
        with self._depot.lock:
            for key in self._chunks:
                if self._depot.parcels.get(key) is self._own:
                    del self._depot.parcels[key]
