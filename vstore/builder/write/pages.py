"""An array's chunks in pages: the unit in which a plan is compared with the store and written."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xxhash

from vstore.builder.plan.fit import Piece
from vstore.builder.plan.planner import ArrayPlan
from vstore.schema.catalog import MISSING, NATIVE
from vstore.schema.values import Array, Fingerprint, signature


def _content(piece: Piece) -> int:
    """What a copy of the piece depends on, apart from which of its steps are taken."""
    variable = piece.variable
    if variable.digest:
        return signature(variable.digest)
    return signature(
        piece.file.content, variable.source, variable.coding, piece.first - piece.start
    )


@dataclass(frozen=True)
class PagePlan:
    array: ArrayPlan
    rows: range
    pieces: Sequence[Piece]

    @property
    def steps(self) -> slice:
        entry = self.array.fit.entry
        chunk = entry.layout.time_chunk
        return slice(self.rows.start * chunk, min(self.rows.stop * chunk, entry.steps))

    @cached_property
    def signature(self) -> int:
        """Equal for pages of equal content, and cheaper to make than the table."""
        if self.array.values is not None:
            return xxhash.xxh3_64_intdigest(self.array.values[self.steps].tobytes()) >> 1
        parts = [
            (_content(p), p.start, p.count, p.layout, p.layout and p.file.files)
            for p in self.pieces
        ]
        return signature(self.steps.start, self.steps.stop, parts)

    def table(self) -> tuple[list[Fingerprint], Array]:
        """The page's files, and its lines by row and column. Native lengths are still zero."""
        fit = self.array.fit
        chunk = fit.entry.layout.time_chunk
        table = np.zeros((len(self.rows), math.prod(fit.entry.grid), 3), np.int64)
        table[..., 0] = MISSING
        if self.array.values is not None:
            table[..., 0] = NATIVE
            for at, row in enumerate(self.rows):
                values = self.array.values[row * chunk : (row + 1) * chunk]
                table[at, :, 1] = xxhash.xxh3_64_intdigest(values.tobytes()) >> 1
        files: dict[Fingerprint, int] = {}
        for piece in self.pieces:
            self._mark_copies(table, piece)
            rows = fit.referenced_rows(piece)
            rows = range(max(rows.start, self.rows.start), min(rows.stop, self.rows.stop))
            if rows:
                self._refer(table, piece, rows, files)
        return list(files), table

    def _mark_copies(self, table: Array, piece: Piece) -> None:
        """Fold the piece, and which of its steps a row takes, into that row's signature."""
        chunk = self.array.fit.entry.layout.time_chunk
        part = piece.part(self.steps.start, self.steps.stop)
        rows = np.arange(part.start // chunk, -(-part.stop // chunk))
        first = np.maximum(part.start - rows * chunk, 0)
        stop = np.minimum(part.stop - rows * chunk, chunk)
        lines = table[rows[0] - self.rows.start : rows[-1] + 1 - self.rows.start]
        lines[..., 0] = NATIVE
        lines[..., 1] += (_content(piece) * (2 * (first * (chunk + 1) + stop) + 1))[:, None]

    def _refer(
        self, table: Array, piece: Piece, rows: range, files: dict[Fingerprint, int]
    ) -> None:
        assert piece.variable.table is not None
        own = piece.variable.table.unpack().reshape(-1, *table.shape[1:])
        if piece.variable.time_axis is None:
            lines = np.repeat(own, len(rows), axis=0)
        else:
            shift = (piece.first - piece.start) // self.array.fit.entry.layout.time_chunk
            lines = own[rows.start + shift : rows.stop + shift]
        kinds = lines[..., 0]
        used = np.unique(kinds[kinds >= 0])
        numbers = np.array([files.setdefault(piece.file.files[n], len(files)) for n in used], int)
        kinds[kinds >= 0] = numbers[np.searchsorted(used, kinds[kinds >= 0])]
        target = table[rows.start - self.rows.start : rows.stop - self.rows.start]
        np.copyto(target, lines, where=(kinds != NATIVE)[..., None])


def pieces_within(pieces: Sequence[Piece], steps: slice) -> Sequence[Piece]:
    first = bisect_right(pieces, steps.start, key=lambda piece: piece.stop)
    return pieces[first : bisect_left(pieces, steps.stop, key=lambda piece: piece.start)]


def pages_of(array: ArrayPlan) -> Iterator[PagePlan]:
    entry = array.fit.entry
    for first in range(0, entry.rows, entry.rows_per_page):
        rows = range(first, min(first + entry.rows_per_page, entry.rows))
        steps = slice(rows.start * entry.layout.time_chunk, rows.stop * entry.layout.time_chunk)
        yield PagePlan(array, rows, pieces_within(array.fit.pieces, steps))


def referenced_bytes(table: Array) -> int:
    return int(table[..., 2][table[..., 0] >= 0].sum())
