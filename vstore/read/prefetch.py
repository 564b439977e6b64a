"""Fetching the stored bytes of a plan before they are due."""

import threading
from collections.abc import Buffer, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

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

    def locate(self, chunks: Sequence[int]) -> "Located":
        """Find some chunks, whose numbers must rise, in their files and in the disk cache.

        The remote files of those that the disk cache has are checked now, all together.
        """
        places = dict(zip(chunks, self.index.locate(chunks), strict=True))
        if self.disk is None:
            return Located(places, {})
        keys = {}
        for chunk, place in places.items():
            key = self.disk.key(self.index.array_of(chunk), place)
            if key is not None and self.disk.holds(key):
                keys[chunk] = key
        if self.snapshot.has_remote_source:
            held = map(places.__getitem__, keys)
            self.disk.require_unchanged(p.file for p in held if isinstance(p, Reference))
        return Located(places, keys)


class Located(NamedTuple):
    places: dict[int, Chunk]
    keys: dict[int, int]
    """In the disk cache, for those chunks that it has."""

    def to_fetch(self) -> dict[int, Chunk]:
        return {chunk: place for chunk, place in self.places.items() if chunk not in self.keys}


class Prefetch:
    """The chunks that a plan will need: `claim` and `fetch` them, run the plan, then `close`."""

    def __init__(self, resources: Resources, chunks: Sequence[int]) -> None:
        self._snapshot, self._index = resources.snapshot, resources.index
        self._cache, self._downloads, self._own = resources.cache, resources.downloads, Download()
        self._awaited = {self._own}
        self.entries: dict[int, Entry] = {}
        """Cached chunks that it holds on to."""
        self.located = resources.locate(self._not_cached(chunks))
        self._wanted = self.located.to_fetch()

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
        self._wanted = {n: self._wanted[n] for n, other in downloads.items() if other is self._own}
        if self._own.arrived.is_set():
            self.close()
        return sum(map(self._most_bytes, self._wanted))

    def _most_bytes(self, chunk: int) -> int:
        place = self._wanted[chunk]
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
