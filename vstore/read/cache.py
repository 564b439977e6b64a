"""The cache of decoded chunks. Those that compress well, such as rain, are kept as LZ4."""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from imagecodecs import lz4_decode, lz4_encode

from vstore.read import decode
from vstore.read.blocks import Key
from vstore.schema.layout import STRING, Layout
from vstore.schema.values import Array, Fingerprint

ENTRY_OVERHEAD = 512

_SMALLEST_TO_COMPRESS = 1 << 15
_LEAST_RATIO = 3
_BAND_BYTES = 1 << 20
_STRONGER_THAN_LZ4 = frozenset({"zlib", "gzip", "zstd", "blosc", "bz2"})


class Entry(NamedTuple):
    values: Array | list[bytes]
    """The chunk itself, or its bytes in compressed bands, of which a crop expands only some."""
    nbytes: int
    file: Fingerprint | None


def may_compress(layout: Layout, stored_bytes: int | None) -> bool:
    """Whether LZ4 is worth a try on a chunk of this size in its file, if that is known."""
    if layout.dtype == STRING or layout.chunk_bytes < _SMALLEST_TO_COMPRESS:
        return False
    if stored_bytes is None or _STRONGER_THAN_LZ4.isdisjoint(layout.codecs):
        return True
    return stored_bytes * _LEAST_RATIO <= layout.chunk_bytes


def compress(chunk: Array) -> list[bytes] | None:
    """The bands of a C-contiguous chunk, or None if they would save too little."""
    flat = chunk.reshape(-1).view("u1")
    room, bands = len(flat) // _LEAST_RATIO, []
    work = decode.scratch("band", 2 * _BAND_BYTES).data
    for at in range(0, len(flat), _BAND_BYTES):
        # A copy of the exact size: shrinking a buffer for the worst case would fragment the heap.
        bands.append(bytes(lz4_encode(flat[at : at + _BAND_BYTES], out=work)))
        room -= len(bands[-1])
        if room < 0:
            return None
    return bands


def restore(entry: Entry, chunk: Array, needed: range | None = None) -> None:
    """Write an entry into a C-contiguous chunk: at least the `needed` bytes, by default all."""
    if not isinstance(entry.values, list):
        chunk[...] = entry.values
        return
    flat = chunk.reshape(-1).view("u1")
    needed = needed or range(len(flat))
    for band in range(needed.start // _BAND_BYTES, -(-needed.stop // _BAND_BYTES)):
        lz4_decode(entry.values[band], out=flat[band * _BAND_BYTES : (band + 1) * _BAND_BYTES])


class ChunkCache:
    """The least recently used entries go first. A thread claims the chunks that it will decode."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._entries: OrderedDict[Key, Entry] = OrderedDict()
        self._bytes = 0
        self._claimed: dict[Key, object] = {}
        self._changed = threading.Condition()

    def takes(self, chunk_bytes: int) -> bool:
        return 0 < chunk_bytes <= self.capacity // 2

    def lend(self, keys: Iterable[Key]) -> dict[Key, Entry]:
        """Those that it holds, which count as used. Should it drop them, they can be `put` back."""
        with self._changed:
            return {key: entry for key in keys if (entry := self._use(key)) is not None}

    def claim(self, keys: Sequence[Key], owner: object) -> list[Entry | None] | None:
        """The entries, with None for each that `owner` must now `put` or `release`.

        If another has claimed one of them, the answer is None and nothing is claimed. As nobody
        waits with a claim in hand, nobody waits for ever.
        """
        with self._changed:
            if not self._claimed.keys().isdisjoint(keys):
                return None
            entries = [self._use(key) for key in keys]
            for key, entry in zip(keys, entries, strict=True):
                if entry is None:
                    self._claimed[key] = owner
            return entries

    def wait_for(self, keys: Sequence[Key], seconds: float) -> None:
        """Return once none of them is claimed, or after `seconds`."""
        with self._changed:
            self._changed.wait_for(lambda: self._claimed.keys().isdisjoint(keys), seconds)

    def put(self, entries: Iterable[tuple[Key, Entry]]) -> None:
        with self._changed:
            for key, entry in entries:
                if self._use(key) is None:
                    self._bytes += entry.nbytes + ENTRY_OVERHEAD
                    self._entries[key] = entry
            while self._entries and self._bytes > self.capacity:
                self._bytes -= self._entries.popitem(last=False)[1].nbytes + ENTRY_OVERHEAD

    def release(self, keys: Sequence[Key], owner: object) -> None:
        with self._changed:
            if self._claimed:
                for key in keys:
                    if self._claimed.get(key) is owner:
                        del self._claimed[key]
                self._changed.notify_all()

    def _use(self, key: Key) -> Entry | None:
        entry = self._entries.get(key)
        if entry is not None:
            self._entries.move_to_end(key)
        return entry
