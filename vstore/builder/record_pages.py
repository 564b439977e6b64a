"""The scan records of a store, in pages by period. A build opens only the pages that it changes."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, compress
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from vstore.builder.scan.depot import Depot
from vstore.builder.scan.entries import Deposit, Entry, Period, entry_of, ledger_key, ledger_of
from vstore.builder.scan.sharing import EncodedRecord, RecordPool
from vstore.builder.spool import Shelf, Spool
from vstore.schema.catalog import RecordPage, damaged, decode_record
from vstore.schema.records import FileRecord
from vstore.schema.values import Array, Fingerprint, Ints, signature
from vstore.storage.snapshot import require_inside_source

RECORDS_PER_PAGE = 512
BYTES_PER_PAGE = 1 << 22
"""A page is cut at the first chance after either limit."""

_AT_ONCE = 4096
_SLOTS_AT_ONCE = 256
_BEFORE_ALL = -(2**63)

type ReadSlots = Callable[[Sequence[int]], Sequence[bytes | None]]


def decoded_page(
    data: bytes | None, pool: RecordPool, kind: Any = list[EncodedRecord]
) -> list[FileRecord]:
    try:
        records = list(map(pool.decoded, decode_record(data, kind)))
    except msgspec.MsgspecError as error:
        raise damaged(error) from None
    for record in records:
        for file in record.files:
            require_inside_source(file.path)
    return records


@dataclass(frozen=True)
class PageSource:
    """How any process gets the records of a page: from its slot, or from its entries."""

    slot: int
    read: ReadSlots
    depot: Depot
    entries: Sequence[tuple[int, bytes | Deposit]]

    def text(self) -> bytes:
        """Of a page that has no slot yet."""
        return b"[" + b",".join(self.depot.texts(self.entries)) + b"]"

    def records(self, pool: RecordPool) -> list[FileRecord]:
        if self.slot:
            return decoded_page(self.read([self.slot])[0], pool)
        return list(map(pool.from_json, self.depot.texts(self.entries)))


def _is_full(records: int, size: int) -> bool:
    return records >= RECORDS_PER_PAGE or size >= BYTES_PER_PAGE


class RecordPages:
    """The stored pages that are still closed, and the records from which new pages are made."""

    def __init__(
        self, stored: Sequence[RecordPage], read: ReadSlots, depot: Depot, spool: Spool
    ) -> None:
        self._read, self._depot, self._pool = read, depot, RecordPool()
        self._closed = {page.slot: page for page in stored}
        self._of_basis: list[Period] = []
        """The periods of the opened pages that belonged to the basis."""
        self._waiting: Shelf[Entry] = spool.shelf()
        self._texts: Shelf[list[tuple[int, bytes | Deposit]]] = spool.shelf()
        self._ledgers: dict[int, Array] = {}
        """By the content of a page."""
        for pages in batched(stored, _SLOTS_AT_ONCE):
            for page, data in zip(pages, read([p.ledger_slot for p in pages]), strict=True):
                self._ledgers[page.content] = decode_record(data, Ints).unpack()
        self._keys = np.unique(self._all_lines(stored)[:, 0])
        self._is_listed = np.zeros(len(self._keys), bool)

    def _all_lines(self, pages: Iterable[RecordPage]) -> Array:
        none = np.zeros((0, 3), np.int64)
        return np.concatenate([none, *(self._ledgers[page.content] for page in pages)])

    def unknown_among(
        self, files: Iterable[Fingerprint], scan_version: int, sidecars_of: Callable[[str], int]
    ) -> Iterator[Fingerprint]:
        """The listed files that have no record as they are now. The others are ticked off."""
        for batch in batched(files, _AT_ONCE):
            if not len(self._keys):
                yield from batch
                continue
            keys = np.array([ledger_key(f, scan_version, sidecars_of(f.path)) for f in batch])
            at = self._keys.searchsorted(keys).clip(max=len(self._keys) - 1)
            is_known = self._keys[at] == keys
            self._is_listed[at[is_known]] = True
            yield from compress(batch, (~is_known).tolist())

    def open_changed(self) -> Iterator[FileRecord]:
        """The records whose files were not ticked off. The others of their pages stay."""
        for page in list(self._closed.values()):
            keys = self._ledgers[page.content][:, 0]
            if self._is_listed[self._keys.searchsorted(keys)].all():
                continue
            for record in self._open(page):
                if self._is_listed[self._keys.searchsorted(ledger_of(record)[0][0])]:
                    self.add(record)
                else:
                    yield record

    def _open(self, page: RecordPage) -> list[FileRecord]:
        del self._closed[page.slot]
        self._of_basis += [page.period] if page.is_basis else []
        return self.source_of(page).records(self._pool)

    def add(self, record: FileRecord | Entry) -> None:
        entry = record if isinstance(record, Entry) else entry_of(record)
        self._waiting.put(entry.path, entry, entry.period[0] if entry.period else _BEFORE_ALL)

    def is_added(self, path: str) -> bool:
        return path in self._waiting

    @property
    def is_empty(self) -> bool:
        return not (self._closed or len(self._waiting))

    def source_of(self, page: RecordPage) -> PageSource:
        entries = () if page.slot else self._texts.get(str(page.content))
        assert entries is not None
        return PageSource(page.slot, self._read, self._depot, entries)

    def arrange(self) -> list[RecordPage]:
        """All pages, in the order of time. The new ones have no slot yet."""
        for page in self._in_the_way():
            for record in self._open(page):
                self.add(record)
        starts = sorted(page.period[0] for page in self._closed.values() if page.period)
        pages, entries, size, last, place = list(self._closed.values()), list[Entry](), 0, 0, -1
        for entry in self._waiting:
            period = entry.period
            own_place = bisect_left(starts, period[0]) if period else -1
            can_cut = period is None or period[0] > last
            if entries and (own_place != place or (can_cut and _is_full(len(entries), size))):
                pages.append(self._new_page(entries, last))
                entries, size = [], 0
            if period:
                last = max(last, period[1]) if entries else period[1]
            entries.append(entry)
            size, place = size + entry.size, own_place
        pages += [self._new_page(entries, last)] if entries else []
        return sorted(pages, key=lambda page: (page.period or (_BEFORE_ALL,), page.content))

    def _in_the_way(self) -> list[RecordPage]:
        """The closed pages that a waiting record overlaps, or that have room after them."""
        if not self._closed:
            return []
        timed = sorted((p.period, p.slot) for p in self._closed.values() if p.period)
        starts, ends = ([period[side] for period, _ in timed] for side in (0, 1))
        roomy = {p.slot for p in self._closed.values() if not _is_full(p.records, p.size)}
        timeless = {slot for slot in roomy if self._closed[slot].period is None}
        found = set[int]()
        for entry in self._waiting:
            if entry.period is None:
                found |= timeless
                continue
            first, stop = bisect_left(ends, entry.period[0]), bisect_right(starts, entry.period[1])
            found.update(slot for _, slot in timed[first:stop])
            if 0 < first == stop and timed[first - 1][1] in roomy:
                found.add(timed[first - 1][1])
        return [self._closed[slot] for slot in sorted(found)]

    def _new_page(self, entries: Sequence[Entry], last: int) -> RecordPage:
        content, size = signature([e.content for e in entries]), sum(e.size for e in entries)
        self._texts.put(str(content), [(entry.content, entry.text) for entry in entries])
        lines = np.array([line for entry in entries for line in entry.ledger], np.int64)
        self._ledgers[content] = np.unique(lines, axis=0)
        period = entries[0].period and (entries[0].period[0], last)
        is_basis = any(
            own[0] <= period[1] and period[0] <= own[1] if own and period else own == period
            for own in self._of_basis
        )
        files = int(np.count_nonzero(lines[:, 2] == 0))
        page = RecordPage(period, content, len(entries), size, files, is_basis=is_basis)
        return replace(page, has_members=any(entry.member for entry in entries))

    def totals(self, pages: Sequence[RecordPage]) -> tuple[int, int]:
        """The number of files, and their bytes. Those that several records share count once."""
        lines = self._all_lines(pages)
        lines = lines[np.unique(lines[:, 0], return_index=True)[1]]
        targets = int(np.count_nonzero(lines[:, 0] * lines[:, 2]))
        return sum(page.file_count for page in pages) + targets, int(lines[:, 1].sum())

    def ledger(self, page: RecordPage) -> Ints:
        return Ints.pack(self._ledgers[page.content])
