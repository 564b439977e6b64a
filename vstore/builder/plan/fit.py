"""Fitting a variable's files into Zarr arrays, each of one dtype, grid, codec chain and packing."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
from msgspec.structs import replace

from vstore.builder.plan.pieces import Piece
from vstore.schema.catalog import ArrayEntry
from vstore.schema.layout import Coding, native_layout, nullable
from vstore.schema.records import SMALL_STATIC_BYTES, VariableRecord

NO_TIME = -(2**63)
"""The fill value of times that were converted to common units."""

_CANDIDATES = 6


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
        by_dtype: dict[str, float] = defaultdict(float)
        for piece in self.misfits:
            share = self.copied_share(piece) * (piece.share_of_file if piece.spans else 1)
            by_dtype[piece.variable.dtype] += (
                share * piece.count * max(piece.variable.step_bytes, 1)
            )
        itemsize = np.dtype(self.entry.layout.dtype).itemsize
        return math.ceil(
            sum(size * itemsize / np.dtype(d).itemsize for d, size in by_dtype.items())
        )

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
        "the packing differs": _packing(a.coding) != _packing(b.coding),
        "the type or byte order differs": a.dtype != b.dtype,
        "the fill value differs": not _same_fills(a, b.coding) and not _same_fills(b, a.coding),
        "the dimension order differs": piece.form != other.form,
        "the chunk shape or compression differs": piece.layout != other.layout,
    }
    return next((aspect for aspect, differs in aspects.items() if differs), "")


def _packing(coding: Coding) -> Coding:
    return replace(coding, fills=())


def _same_fills(variable: VariableRecord, coding: Coding) -> bool:
    return (
        set(variable.coding.fills) <= set(coding.fills) <= {*variable.coding.fills, variable.spare}
    )


def marks_missing(entry: ArrayEntry) -> bool:
    return bool(entry.coding.fills) or np.dtype(entry.layout.dtype).kind in "fSO"


def codes_alike(variable: VariableRecord, coding: Coding) -> bool:
    return variable.coding == coding or (
        _packing(variable.coding) == _packing(coding) and _same_fills(variable, coding)
    )


def _matches(piece: Piece, entry: ArrayEntry) -> bool:
    return piece.layout == entry.layout and codes_alike(piece.variable, entry.coding)


def _holds(wide: np.dtype[np.generic], narrow: np.dtype[np.generic]) -> bool:
    """NumPy calls int64 to float64 safe, which it is not."""
    lossy = narrow.kind in "iu" and narrow.itemsize == 8 and wide.kind == "f"
    return bool(np.can_cast(narrow, wide)) and not lossy


def keeps_stored_values(variable: VariableRecord, entry: ArrayEntry) -> bool:
    """Whether a copy takes the stored numbers over, as opposed to the decoded ones."""
    same_packing = _packing(variable.coding) == _packing(entry.coding)
    return same_packing and _holds(np.dtype(entry.layout.dtype), np.dtype(variable.dtype))


def _can_copy(variable: VariableRecord, entry: ArrayEntry) -> bool:
    if keeps_stored_values(variable, entry):
        return marks_missing(entry) or not variable.coding.fills
    dtype = np.dtype(entry.layout.dtype)
    plain = dtype.kind == "f" and _packing(entry.coding) == Coding()
    return plain and _holds(dtype, variable.coding.decoded_dtype(variable.dtype))


def _may_collide(variable: VariableRecord, entry: ArrayEntry) -> bool:
    """Whether a real value of the file might equal the array's fill value."""
    safe = {*variable.coding.fills, variable.spare} if keeps_stored_values(variable, entry) else {}
    return any(fill not in safe for fill in entry.coding.fills)


def own_entry(piece: Piece, steps: int) -> ArrayEntry:
    variable, form = piece.variable, piece.form
    layout = piece.layout or native_layout(
        np.dtype(variable.dtype), form.dims, form.shape, form.time_axis
    )
    return ArrayEntry(layout, variable.coding, steps, form.shape)


def _kinds(pieces: Sequence[Piece]) -> list[Piece]:
    """One piece for each way in which files store the variable, by the steps that they hold."""
    weights: Counter[object] = Counter()
    examples = {}
    for piece in pieces:
        v = piece.variable
        kind = piece.layout, v.dtype, piece.form, v.coding, v.spare
        weights[kind] += piece.count * (piece.share_of_array if piece.spans else 1)  # type: ignore[assignment]
        examples[kind] = piece
    return [examples[kind] for kind, _ in weights.most_common()]  # type: ignore[index]


def _candidates(kinds: Sequence[Piece], steps: int) -> Iterator[ArrayEntry]:
    """The layouts of the files that hold most steps, with and without a spare fill value."""
    for piece in kinds[:_CANDIDATES]:
        entry = own_entry(piece, steps)
        yield entry
        if piece.variable.spare is not None:
            fills = (*entry.coding.fills, piece.variable.spare)
            yield replace(entry, coding=replace(entry.coding, fills=fills))


def _widest(kinds: Sequence[Piece], steps: int, has_holes: bool) -> ArrayEntry:
    """An array that holds the decoded values of every piece."""
    variables, form = [piece.variable for piece in kinds], kinds[0].form
    coding = Coding()
    if calendar := variables[0].coding.calendar:
        lacking = has_holes or any(v.coding.fills or v.dtype[1] == "f" for v in variables)
        units = "microseconds since 1970-01-01 00:00:00"
        coding = Coding((NO_TIME,) if lacking else (), time_units=units, calendar=calendar)
        dtype = np.dtype("i8")
    else:
        dtype = np.result_type(*{v.coding.decoded_dtype(v.dtype) for v in variables})
        dtype = nullable(dtype) if has_holes else dtype
    layout = native_layout(dtype, form.dims, form.shape, form.time_axis)
    return ArrayEntry(layout, coding, steps, form.shape)


def _has_holes(pieces: Sequence[Piece], steps: int) -> bool:
    form = pieces[0].form
    sizes = dict(zip(form.dims, form.shape, strict=True))
    joined = [span.dim for span in pieces[0].spans if span.dim in sizes]
    if not joined:
        return sum(piece.count for piece in pieces) < steps
    held = sum(p.count * math.prod(s.count for s in p.spans[: len(joined)]) for p in pieces)
    return held < steps * math.prod(sizes[dim] for dim in joined)


type Collides = Callable[[Sequence[Piece], ArrayEntry], bool]


def as_one_array(pieces: Sequence[Piece], steps: int, collides: Collides | None) -> Fit:
    """The array that needs the fewest copies and changes no value.

    Without `collides`, fill values are assumed to be no real value of another file.
    """
    has_holes, kinds = _has_holes(pieces, steps), _kinds(pieces)
    fits = []
    for entry in () if kinds[0].variable.is_text else _candidates(kinds, steps):
        if has_holes and not marks_missing(entry):
            continue
        if all(_can_copy(piece.variable, entry) for piece in kinds):
            fits.append(Fit(entry, pieces))
            if not fits[-1].misfits:
                return fits[-1]
    for fit in sorted(fits, key=lambda fit: fit.copied_bytes):
        # Chunks in a format of its own can be read, but not written.
        if fit.entry.layout.field_codec:
            continue
        risky = []
        if collides and any(_may_collide(piece.variable, fit.entry) for piece in kinds):
            risky = [piece for piece in fit.misfits if _may_collide(piece.variable, fit.entry)]
        if not (risky and collides and collides(risky, fit.entry)):
            return fit
    return Fit(_widest(kinds, steps, has_holes), pieces)


def is_unweighed(fit: Fit) -> bool:
    """Whether its array does not depend on how many steps are stored in each way."""
    kinds = _kinds(fit.pieces)
    if any(piece.layout for piece in kinds):
        return len(kinds) == 1 and not fit.misfits
    if len(kinds) == 1:
        return (
            kinds[0].variable.is_small
            or np.dtype(kinds[0].variable.dtype).itemsize
            == np.dtype(fit.entry.layout.dtype).itemsize
        )
    # Small variables that no file's own coding can hold are decoded, whichever is the commonest.
    return all(p.variable.is_small and p.form == kinds[0].form for p in kinds) and (
        kinds[0].variable.is_text
        or not any(
            all(_can_copy(other.variable, entry) for other in kinds)
            for piece in kinds
            for entry in _candidates([piece], fit.entry.steps)
        )
    )


def without_time(pieces: Sequence[Piece], collides: Collides) -> Fit:
    """Small arrays are copied, because referencing them would only slow readers down."""
    piece = pieces[0]
    if math.prod(piece.form.shape) * np.dtype(piece.variable.dtype).itemsize <= SMALL_STATIC_BYTES:
        pieces = [replace(piece, layout=None) for piece in pieces]
    return as_one_array(pieces, 1, collides)
