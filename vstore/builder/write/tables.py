"""The pages of the arrays as a draft has them, kept open while their rows are being written."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from vstore.builder.write.pages import referenced_bytes, rows_of_page
from vstore.schema.catalog import MISSING, NATIVE, ArrayEntry, Page, PageEntry
from vstore.schema.values import Array, Fingerprint, Ints
from vstore.storage.commits import RecordArray

UNWRITTEN = PageEntry(0, 0, 0, 0)


def page_count(entry: ArrayEntry) -> int:
    return -(-entry.rows // entry.rows_per_page)


@dataclass
class Table:
    """The lines of one page, by row and column."""

    rows: range
    files: dict[Fingerprint, int]
    lines: Array
    signature: int = 0
    """That of its plan, if one plan gave all its rows."""

    @classmethod
    def empty(cls, entry: ArrayEntry, number: int) -> "Table":
        rows = rows_of_page(entry, number)
        lines = np.zeros((len(rows), math.prod(entry.grid), 3), np.int64)
        lines[..., 0] = MISSING
        return cls(rows, {}, lines)

    @classmethod
    def load(cls, index: RecordArray, entry: ArrayEntry, number: int, held: PageEntry) -> "Table":
        """The rows and columns that the array has gained since are empty."""
        table = cls.empty(entry, number)
        if held.slot:
            page = index.get(held.slot, Page)
            lines = held.widened(page.table.unpack(), entry.grid)
            table.lines.reshape(-1, 3)[: len(lines)] = lines
            table.files = {file: at for at, file in enumerate(page.files)}
        return table

    def part(self, rows: range) -> Array:
        return self.lines[rows.start - self.rows.start : rows.stop - self.rows.start]

    def adopted(self, files: Sequence[Fingerprint], lines: Array) -> Array:
        """Lines that count through `files`, made to count through the page's."""
        numbers = [self.files.setdefault(file, len(self.files)) for file in files]
        return _renumbered(lines, numbers)

    def save(self, index: RecordArray) -> PageEntry:
        """Without the files that no line names any more."""
        kinds, files = self.lines[..., 0], list(self.files)
        used = np.unique(kinds[kinds >= 0])
        numbers = np.zeros(len(files), np.int64)
        numbers[used] = range(len(used))
        lines = _renumbered(self.lines, numbers.tolist()).reshape(-1, 3)
        slot = index.put(Page(tuple(files[at] for at in used.tolist()), Ints.pack(lines)))
        virtual = referenced_bytes(lines)
        return PageEntry(self.signature, slot, virtual, int(lines[:, 2].sum()) - virtual)


def _renumbered(lines: Array, numbers: Sequence[int]) -> Array:
    lines = lines.copy()
    # The last two serve for NATIVE and MISSING, which count from the end.
    lines[..., 0] = np.array([*numbers, NATIVE, MISSING])[lines[..., 0]]
    return lines


def chunks_from(
    index: RecordArray, entry: ArrayEntry, pages: Sequence[PageEntry], first_row: int
) -> Iterator[tuple[int, int]]:
    """Row and column of the chunks that exist from a row on."""
    for number in range(first_row // entry.rows_per_page, len(pages)):
        table = Table.load(index, entry, number, pages[number])
        for row, column in np.argwhere(table.lines[..., 0] != MISSING).tolist():
            if table.rows[row] >= first_row:
                yield table.rows[row], column


def repaged(
    index: RecordArray, held: ArrayEntry, pages: Sequence[PageEntry], wanted: ArrayEntry
) -> list[PageEntry]:
    """The pages of an array that gains leads, members or levels, loses rows or changes its coding.

    Each chunk keeps its place in Zarr's grid, and so need not be written again.
    """
    found, corner = list(pages), tuple(slice(0, count) for count in held.grid)
    if held.rows_per_page != wanted.rows_per_page:
        found = []
    elif wanted.rows < held.rows:
        del found[wanted.rows // held.rows_per_page :]
    if held.shape != wanted.shape:
        found = [replace(page, signature=0, grid=page.grid or held.grid) for page in found]
    if held.coding != wanted.coding:
        # Files that fitted may have become misfits, which the signatures do not show.
        found = [replace(page, signature=0) for page in found]
    for number in range(len(found), page_count(wanted)):
        table = Table.empty(wanted, number)
        stop = min(-(-table.rows.stop // held.rows_per_page), len(pages))
        for at in range(table.rows.start // held.rows_per_page, stop):
            old = Table.load(index, held, at, pages[at])
            rows = range(max(old.rows.start, table.rows.start), min(old.rows.stop, table.rows.stop))
            if rows:
                lines = table.adopted(list(old.files), old.part(rows))
                target = table.part(rows).reshape(len(rows), *wanted.grid, 3)
                target[:, *corner] = lines.reshape(len(rows), *held.grid, 3)
        found.append(table.save(index))
    return found
