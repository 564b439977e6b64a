"""How files fit into a Zarr array, which has one dtype, grid, codec chain and packing."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
from msgspec.structs import replace

from vstore.builder.plan.pieces import Piece
from vstore.schema.catalog import ArrayEntry, Share
from vstore.schema.layout import Coding, native_layout
from vstore.schema.records import VariableRecord
from vstore.schema.values import signature

NO_TIME = -(2**63)
"""The fill value of times that were converted to common units."""


@dataclass(frozen=True)
class Fit:
    """Pieces in one array: in the order of time, and counted from the array's start."""

    entry: ArrayEntry
    pieces: Sequence[Piece]
    origin: int = 0

    def referenced_rows(self, piece: Piece) -> range:
        """The rows in which the piece has chunks of its file, as they are."""
        if not _matches(piece, self.entry):
            return range(0)
        chunk, steps = self.entry.layout.time_chunk, self.entry.steps
        return _whole_chunks(piece.first, piece.start, piece.count, chunk, steps)

    def referenced_columns(self, piece: Piece) -> list[range]:
        """Along each other dimension, the chunks that lie wholly in the piece."""
        layout, shape = self.entry.layout, self.entry.shape
        columns = [range(count) for count in self.entry.grid]
        for span in piece.spans:
            if span.dim in layout.dims:
                at = layout.dims.index(span.dim)
                chunk = layout.chunks[at]
                columns[at] = _whole_chunks(span.first, span.start, span.count, chunk, shape[at])
        return columns

    def copied_share(self, piece: Piece) -> float:
        layout = self.entry.layout
        if not _matches(piece, self.entry):
            return 1
        share = 1 - piece.variable.obstructed_share
        if layout.time_chunk > 1:
            share *= _covered(
                self.referenced_rows(piece), layout.time_chunk, piece.start, piece.count
            )
        for span in piece.spans:
            at = layout.dims.index(span.dim) if span.dim in layout.dims else None
            if at is not None and layout.chunks[at] > 1:
                columns = self.referenced_columns(piece)[at]
                share *= _covered(columns, layout.chunks[at], span.start, span.count)
        return 1 - share

    @cached_property
    def misfits(self) -> list[Piece]:
        return [piece for piece in self.pieces if self.copied_share(piece) > 0]

    @cached_property
    def copied_bytes(self) -> int:
        """An estimate: copies are taken to compress as their sources do."""
        misfits = self.misfits
        return bytes_to_copy(self.entry, kinds_of(misfits), shares_of(misfits, self.entry.steps))

    @cached_property
    def _reach(self) -> list[int]:
        return list(accumulate((piece.start + piece.count for piece in self.pieces), max))

    def within(self, steps: slice) -> list[Piece]:
        """The pieces that have any of these steps."""
        first = bisect_right(self._reach, steps.start)
        stop = bisect_left(self.pieces, steps.stop, key=lambda piece: piece.start)
        return [p for p in self.pieces[first:stop] if p.start + p.count > steps.start]

    def reason(self) -> str:
        """Why the first misfit is one."""
        if not self.misfits:
            return ""
        piece, entry = self.misfits[0], self.entry
        if piece.variable.obstacle:
            return f"{piece.variable.obstacle} ({piece.file.path})"
        usual = next((p for p in self.pieces if _matches(p, entry)), piece)
        for other in (*self.misfits, *self.pieces):
            if difference := _difference(other, usual):
                return f"{difference} between files ({other.file.path}, {usual.file.path})"
        if _matches(piece, entry):
            side = f"time chunk of {entry.layout.time_chunk}"
            for dim, chunk in zip(entry.layout.dims, entry.layout.chunks, strict=True):
                if chunk > 1 and any(span.dim == dim for span in piece.spans):
                    side = f"chunk of {chunk} along {dim}"
            return f"the {side} does not divide the files ({piece.file.path})"
        return "some steps are absent, and its type has no fill value to mark them"


def _whole_chunks(first: int, start: int, count: int, chunk: int, length: int) -> range:
    """Along one dimension, the array's chunks that are chunks of the file within a stretch."""
    if (start - first) % chunk:
        return range(0)
    # Only the array's last chunk may reach past the stretch.
    stop = -(-length // chunk) if start + count == length else (start + count) // chunk
    return range(-(-start // chunk), stop)


def _covered(chunks: range, chunk: int, start: int, count: int) -> float:
    return (min(chunks.stop * chunk, start + count) - chunks.start * chunk) / count if chunks else 0


def _difference(piece: Piece, other: Piece) -> str:
    a, b = piece.variable, other.variable
    aspects = {
        "the time units differ": a.coding.time_units != b.coding.time_units,
        "the packing differs": packing_of(a.coding) != packing_of(b.coding),
        "the type or byte order differs": a.dtype != b.dtype,
        "the fill value differs": not _same_fills(a, b.coding) and not _same_fills(b, a.coding),
        "the dimension order differs": piece.form != other.form,
        "the chunk shape or compression differs": piece.layout != other.layout,
    }
    return next((aspect for aspect, differs in aspects.items() if differs), "")


def packing_of(coding: Coding) -> Coding:
    return replace(coding, fills=())


def _same_fills(variable: VariableRecord, coding: Coding) -> bool:
    return (
        set(variable.coding.fills) <= set(coding.fills) <= {*variable.coding.fills, variable.spare}
    )


def marks_missing(entry: ArrayEntry) -> bool:
    return bool(entry.coding.fills) or np.dtype(entry.layout.dtype).kind in "fSO"


def codes_alike(variable: VariableRecord, coding: Coding) -> bool:
    return variable.coding == coding or (
        packing_of(variable.coding) == packing_of(coding) and _same_fills(variable, coding)
    )


def _matches(piece: Piece, entry: ArrayEntry) -> bool:
    return piece.layout == entry.layout and codes_alike(piece.variable, entry.coding)


def holds_exactly(wide: np.dtype[np.generic], narrow: np.dtype[np.generic]) -> bool:
    """NumPy calls int64 to float64 safe, which it is not."""
    lossy = narrow.kind in "iu" and narrow.itemsize == 8 and wide.kind == "f"
    return bool(np.can_cast(narrow, wide)) and not lossy


def keeps_stored_values(variable: VariableRecord, entry: ArrayEntry) -> bool:
    """Whether a copy takes the stored numbers over, as opposed to the decoded ones."""
    same_packing = packing_of(variable.coding) == packing_of(entry.coding)
    return same_packing and holds_exactly(np.dtype(entry.layout.dtype), np.dtype(variable.dtype))


def own_entry(piece: Piece, steps: int) -> ArrayEntry:
    variable, form = piece.variable, piece.form
    layout = piece.layout or native_layout(
        np.dtype(variable.dtype), form.dims, form.shape, form.time_axis
    )
    return ArrayEntry(layout, variable.coding, steps, form.shape)


def _kind(piece: Piece) -> tuple[object, ...]:
    variable = piece.variable
    return piece.layout, variable.dtype, piece.form, variable.coding, variable.spare


def kinds_of(pieces: Iterable[Piece]) -> dict[int, Piece]:
    """A piece for each way in which files store a variable, by a signature of that way."""
    return {signature(kind): piece for kind, piece in {_kind(p): p for p in pieces}.items()}


def shares_of(pieces: Iterable[Piece], steps: int) -> tuple[Share, ...]:
    """They are whole numbers, so that those of pages add up to just those of the store."""
    sums: dict[tuple[object, ...], tuple[Fit, list[int]]] = {}
    for piece in pieces:
        if (kind := _kind(piece)) not in sums:
            sums[kind] = Fit(own_entry(piece, steps), ()), [0, 0, 0]
        suited, own = sums[kind]
        size = piece.count * max(piece.variable.step_bytes, 1) * piece.share_of_file
        own[0] += piece.count * math.prod(s.count for s in piece.spans if s.dim in piece.form.dims)
        own[1] += math.ceil(size)
        own[2] += math.ceil(size * suited.copied_share(piece))
    return tuple(Share(signature(kind), *own) for kind, (_, own) in sums.items())


def bytes_to_copy(entry: ArrayEntry, kinds: Mapping[int, Piece], shares: Iterable[Share]) -> int:
    total, itemsize = 0.0, np.dtype(entry.layout.dtype).itemsize
    for share in shares:
        if piece := kinds.get(share.kind):
            size = share.copied if _matches(piece, entry) else share.size
            total += size * itemsize / np.dtype(piece.variable.dtype).itemsize
    return math.ceil(total)
