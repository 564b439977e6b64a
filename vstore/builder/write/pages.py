"""An array's chunks in pages: the unit in which a plan is compared with the store and written."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import xxhash

from vstore.builder.plan.arrays import ArrayPlan
from vstore.builder.plan.pieces import Piece
from vstore.schema.catalog import MISSING, NATIVE, ArrayEntry
from vstore.schema.layout import axis_order
from vstore.schema.values import Array, Fingerprint, Ints, signature


def _content(piece: Piece) -> int:
    """What a copy of the piece depends on, apart from which of its steps are taken."""
    variable = piece.variable
    if variable.digest and variable.time_axis is None:
        return signature(variable.digest, *piece.spans)
    shift = piece.first - piece.start
    return signature(piece.file.content, variable.source, variable.coding, shift, *piece.spans)


@lru_cache(maxsize=4)
def _unpacked(table: Ints) -> Array:
    """A file may have many pieces in a page."""
    return table.unpack()


def _hash_of(values: Array) -> int:
    if values.dtype.kind == "O":
        return signature(values.tolist())
    return xxhash.xxh3_64_intdigest(values.tobytes()) >> 1


@dataclass(frozen=True)
class PagePlan:
    array: ArrayPlan
    rows: range
    """All of a page's rows, or some of them."""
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
            return _hash_of(self.array.values[self.steps])
        parts = [
            (_content(p), p.start, p.count, p.layout, p.layout and p.file.files)
            for p in self.pieces
        ]
        return signature(self.steps.start, self.steps.stop, parts)

    def table(self) -> tuple[list[Fingerprint], Array]:
        """The page's files, and its lines by row and column. Native lengths are still zero."""
        fit = self.array.fit
        chunk = fit.entry.layout.time_chunk
        table = np.zeros((len(self.rows), *fit.entry.grid, 3), np.int64)
        table[..., 0] = MISSING
        if self.array.values is not None:
            table[..., 0] = NATIVE
            for at, row in enumerate(self.rows):
                table[at, ..., 1] = _hash_of(self.array.values[row * chunk : (row + 1) * chunk])
        files: dict[Fingerprint, int] = {}
        for piece in self.pieces:
            if fit.copied_share(piece):
                self._mark_copies(table, piece)
            rows = fit.referenced_rows(piece)
            rows = range(max(rows.start, self.rows.start), min(rows.stop, self.rows.stop))
            if rows:
                self._refer(table, piece, rows, files)
        return list(files), table.reshape(len(self.rows), math.prod(fit.entry.grid), 3)

    def _mark_copies(self, table: Array, piece: Piece) -> None:
        """Fold the piece, and which of its steps a row takes, into its chunks' signatures."""
        entry = self.array.fit.entry
        chunk = entry.layout.time_chunk
        if piece.count == 1 and not piece.spans:
            # The same sum as below, at a fraction of the cost: most archives have one step a file.
            row, at = divmod(piece.start, chunk)
            mark = _content(piece) * (2 * (at * (chunk + 1) + at + 1) + 1)
            lines = table[row - self.rows.start]
            lines[..., 0] = NATIVE
            lines[..., 1] += (mark + 2**63) % 2**64 - 2**63
            return
        part = piece.part(self.steps.start, self.steps.stop)
        rows = np.arange(part.start // chunk, -(-part.stop // chunk))
        first = np.maximum(part.start - rows * chunk, 0)
        stop = np.minimum(part.stop - rows * chunk, chunk)
        sides = zip(piece.box(entry.layout.dims, entry.shape), entry.layout.chunks, strict=True)
        columns = [slice(own.start // side, -(-own.stop // side)) for own, side in sides]
        lines = table[(slice(rows[0] - self.rows.start, rows[-1] + 1 - self.rows.start), *columns)]
        lines[..., 0] = NATIVE
        marks = _content(piece) * (2 * (first * (chunk + 1) + stop) + 1)
        lines[..., 1] += marks.reshape(-1, *[1] * len(columns))

    def _refer(
        self, table: Array, piece: Piece, rows: range, files: dict[Fingerprint, int]
    ) -> None:
        variable, fit = piece.variable, self.array.fit
        assert variable.table is not None
        assert variable.layout is not None
        layout = fit.entry.layout
        own = _unpacked(variable.table).reshape(-1, *variable.layout.grid(variable.shape), 3)
        if variable.time_axis is None:
            lines = np.repeat(own, len(rows), axis=0)
        else:
            shift = (piece.first - piece.start) // layout.time_chunk
            lines = own[rows.start + shift : rows.stop + shift]
        target = table[rows.start - self.rows.start : rows.stop - self.rows.start]
        if piece.spans:
            columns = fit.referenced_columns(piece)
            if not all(columns):
                return
            target = target[(slice(None), *(slice(c.start, c.stop) for c in columns))]
            sides = zip(columns, layout.chunks, strict=True)
            dims, cells = piece.take(
                layout.dims, [slice(c.start * n, c.stop * n) for c, n in sides]
            )
            order = axis_order(variable.dims, dims)
            chunks = [variable.layout.chunks[axis] for axis in order]
            parts = [slice(c.start // n, c.stop // n) for c, n in zip(cells, chunks, strict=True)]
            lines = lines.transpose(0, *(axis + 1 for axis in order), -1)[(slice(None), *parts)]
        lines = lines.reshape(target.shape).copy()
        kinds = lines[..., 0]
        is_referenced = kinds >= 0
        if piece.file.targets:
            used = np.unique(kinds[is_referenced])
            numbers = np.array(
                [files.setdefault(piece.file.targets[n], len(files)) for n in used], int
            )
            kinds[is_referenced] = numbers[np.searchsorted(used, kinds[is_referenced])]
        elif is_referenced.any():
            kinds[is_referenced] = files.setdefault(piece.file.fingerprint, len(files))
        np.copyto(target, lines, where=(kinds != NATIVE)[..., None])


def rows_of_page(entry: ArrayEntry, number: int) -> range:
    return range(number * entry.rows_per_page, min((number + 1) * entry.rows_per_page, entry.rows))


def pages_of(array: ArrayPlan, steps: range) -> Iterator[tuple[int, PagePlan]]:
    """By the number of each page, its rows that hold any of the steps."""
    entry = array.fit.entry
    chunk = entry.layout.time_chunk
    first, stop = steps.start // chunk, -(-steps.stop // chunk)
    for number in range(first // entry.rows_per_page, -(-stop // entry.rows_per_page)):
        own = rows_of_page(entry, number)
        rows = range(max(own.start, first), min(own.stop, stop))
        pieces = array.fit.within(slice(rows.start * chunk, rows.stop * chunk))
        yield number, PagePlan(array, rows, pieces)


def referenced_bytes(table: Array) -> int:
    return int(table[..., 2][table[..., 0] >= 0].sum())
