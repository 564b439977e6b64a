"""The cache of decoded chunks in memory.

It has no lock, because Ctrl-C can come between any two lines and would leave one held. Each change
is one operation on a dictionary with integer keys, which the interpreter makes atomic.
"""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from vstore.read.tiles import Tiles
from vstore.read.tiles import may_compress as may_compress
from vstore.schema.values import Array, Fingerprint

ENTRY_OVERHEAD = 512


class Entry(NamedTuple):
    values: Array | Tiles
    file: Fingerprint | None
    """The source file, which must be unchanged for the entry to be served."""

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + ENTRY_OVERHEAD


class Claim:
    """Tells other threads that some chunks are being decoded, so that they can wait for them."""

    def __init__(self, chunks: Sequence[int]) -> None:
        self.chunks = chunks
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def wait(self, seconds: float) -> None:
        if self._unfinished.acquire(timeout=seconds):
            self.finish()

    def finish(self) -> None:
        with suppress(RuntimeError):
            self._unfinished.release()


class ChunkCache:
    """Entries by the number of their chunk. The least recently used go first."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._entries: OrderedDict[int, Entry] = OrderedDict()
        self._claims: dict[int, Claim] = {}
        self._bytes = self._puts_until_recount = 0

    def takes(self, chunk_bytes: int) -> bool:
        return 0 < chunk_bytes <= self.capacity // 2

    def get(self, chunks: Sequence[int]) -> list[Entry | None]:
        """Those that it holds count as used."""
        entries = list(map(self._entries.get, chunks))
        for chunk, entry in zip(chunks, entries, strict=True):
            if entry is not None:
                try:  # noqa: SIM105
                    self._entries.move_to_end(chunk)
                except KeyError:
                    pass
        return entries

    def put(self, entries: Iterable[tuple[int, Entry]]) -> None:
        for chunk, entry in entries:
            if chunk not in self._entries and self._entries.setdefault(chunk, entry) is entry:
                size = entry.nbytes
                self._bytes += size
                self._puts_until_recount -= 1
        if self._puts_until_recount < 0:
            # An interrupt between a change and its count would otherwise be felt for ever.
            held = list(self._entries.values())
            self._bytes, self._puts_until_recount = sum(e.nbytes for e in held), len(held)
        with suppress(KeyError):
            while self._bytes > self.capacity:
                size = self._entries.popitem(last=False)[1].nbytes
                self._bytes -= size

    def claim(self, claim: Claim) -> Claim | None:
        """Take its chunks, or give the claim that is in the way. Either way, `release` it.

        As chunks are claimed in rising order and nobody waits with a claim, one thread can go on.
        """
        for chunk in claim.chunks:
            if (holder := self._claims.setdefault(chunk, claim)) is not claim:
                return holder
        return None

    def holds(self, claim: Claim) -> bool:
        return claim in map(self._claims.get, claim.chunks)

    def release(self, claim: Claim) -> None:
        """It may be repeated."""
        for chunk in claim.chunks:
            if self._claims.get(chunk) is claim:
                self._claims.pop(chunk, None)
        claim.finish()
