"""Fetching the stored bytes of a plan before they are due."""

import threading
from collections.abc import Buffer, Mapping, Sequence
from dataclasses import dataclass, field

from vstore.read.cache import ChunkCache, Entry
from vstore.read.disk import DiskCache
from vstore.read.index import ChunkIndex
from vstore.read.memory import Buffers
from vstore.read.plan import Slices
from vstore.storage.snapshot import Chunk, Reference, Snapshot

type Stored = tuple[Chunk, Buffer | None]
"""Where a chunk is and its bytes, which are None only if it never existed."""


def fetch(snapshot: Snapshot, places: Mapping[int, Chunk]) -> dict[int, Stored]:
    """The bytes of chunks, by their numbers."""
    located = list(places.values())
    return dict(zip(places, zip(located, snapshot.fetch(located), strict=True), strict=True))


@dataclass(eq=False)
class Download:
    """What one call fetches. It stays empty if that fails."""

    chunks: dict[int, Stored] = field(default_factory=dict)
    arrived: threading.Event = field(default_factory=threading.Event)


@dataclass(frozen=True)
class Resources:
    """What all reads of one archive in one process share."""

    snapshot: Snapshot
    index: ChunkIndex
    cache: ChunkCache
    disk: DiskCache | None
    buffers: Buffers
    slices: Slices = field(default_factory=Slices)
    downloads: dict[int, Download] = field(default_factory=dict)
    """By chunk, those that plans under way have claimed, so that no chunk comes twice."""

    def not_on_disk(self, places: dict[int, Chunk]) -> dict[int, Chunk]:
        """Those that must be fetched. The remote files of the others are checked now, together."""
        if self.disk is None:
            return places
        holds, array_of = self.disk.holds, self.index.array_of
        wanted = {n: place for n, place in places.items() if not holds(array_of(n), place)}
        if self.snapshot.has_remote_source:
            held = (place for chunk, place in places.items() if chunk not in wanted)
            self.disk.require_unchanged(p.file for p in held if isinstance(p, Reference))
        return wanted


class Prefetch:
    """The chunks that a plan will need: `claim` and `fetch` them, run the plan, then `close`."""

    def __init__(self, resources: Resources, chunks: Sequence[int]) -> None:
        self._snapshot, self._index = resources.snapshot, resources.index
        self._cache, self._downloads, self._own = resources.cache, resources.downloads, Download()
        self._awaited = {self._own}
        self.entries: dict[int, Entry] = {}
        """Cached chunks that it holds on to."""
        missing = self._not_cached(chunks)
        self.places = dict(zip(missing, self._index.locate(missing), strict=True))
        self._wanted = resources.not_on_disk(self.places)

    def _not_cached(self, chunks: Sequence[int]) -> list[int]:
        found = list(zip(chunks, self._cache.get(chunks), strict=True))
        # A small cache drops them before they are due, and a bucket's answer would then be awaited.
        if self._snapshot.is_remote:
            self.entries |= {chunk: entry for chunk, entry in found if entry}
        return [chunk for chunk, entry in found if entry is None]

    def claim(self) -> int:
        """Take on the chunks that no other plan brings, and give their size. It never waits."""
        missing = self._not_cached(list(self._wanted))
        downloads = {chunk: self._downloads.setdefault(chunk, self._own) for chunk in missing}
        self._awaited.update(downloads.values())
        self._wanted = {n: self.places[n] for n, other in downloads.items() if other is self._own}
        if self._own.arrived.is_set():
            self.close()
        return sum(map(self._most_bytes, self._wanted))

    def _most_bytes(self, chunk: int) -> int:
        place = self.places[chunk]
        if isinstance(place, Reference):
            return place.length
        return 0 if place is None else self._index.array_of(chunk).chunk_bytes

    def fetch(self) -> None:
        try:
            if self._wanted:
                self._own.chunks = fetch(self._snapshot, self._wanted)
        finally:
            self._own.arrived.set()

    def wait(self) -> dict[int, Stored]:
        """The chunks, once they have come. Those that another plan failed to bring are left out."""
        chunks: dict[int, Stored] = {}
        for download in self._awaited:
            download.arrived.wait()
            chunks |= download.chunks
        return chunks

    def close(self) -> None:
        """It may be called at any point, from any thread, and more than once."""
        self._own.arrived.set()
        for chunk in self._wanted:
            if self._downloads.get(chunk) is self._own:
                self._downloads.pop(chunk, None)
