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
from vstore.schema.values import Array, Fingerprint

ENTRY_OVERHEAD = 512
_FEWEST_MISSES_TO_JUDGE = 256
_MISSES_A_HIT = 4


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
        self.hits = 0
        """How many entries were served lately. Those who serve them add to it."""
        self._missed: set[int] = set()
        self._is_full, self._is_worth_filling = False, True

    def takes(self, chunk_bytes: int) -> bool:
        return 0 < chunk_bytes <= self.capacity // 2

    def wants(self, missed: Sequence[int]) -> bool:
        """Whether to keep some chunks that it lacks, which costs more than decoding them.

        A full cache that seldom hits keeps what it has. It still takes chunks that come again, and
        if many do, it takes all again.
        """
        if not self._is_full:
            return True
        repeated = len(self._missed.intersection(missed))
        self.hits += repeated
        self._missed.update(missed)
        if len(self._missed) >= max(len(self._entries), _FEWEST_MISSES_TO_JUDGE):
            self._is_worth_filling = self.hits * _MISSES_A_HIT >= len(self._missed)
            self.hits, self._missed = 0, set()
        return self._is_worth_filling or repeated > 0

    def grow(self, capacity: int) -> None:
        if capacity > self.capacity:
            self.capacity, self._is_full = capacity, False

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
                self._bytes, self._is_full = self._bytes - size, True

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
