"""Fitting a variable's files into Zarr arrays, each of one dtype, grid, codec chain and packing."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from dataclasses import replace as changed
from functools import cached_property

import numpy as np
from msgspec.structs import replace

from vstore.schema.catalog import ArrayEntry
from vstore.schema.layout import Coding, Layout, native_layout, nullable
from vstore.schema.records import FileRecord, VariableRecord

NO_TIME = -(2**63)
"""The fill value of times that were converted to common units."""

_CANDIDATES = 6


@dataclass(frozen=True)
class Piece:
    """`count` steps of one file from `first` on, which land at `start`.

    A variable without time has the same values at each of its file's steps.
    """

    file: FileRecord
    variable: VariableRecord
    first: int
    start: int
    count: int
    layout: Layout | None

    @property
    def stop(self) -> int:
        return self.start + self.count

    def part(self, start: int, stop: int) -> "Piece":
        start, stop = max(start, self.start), min(stop, self.stop)
        return changed(self, first=self.first + start - self.start, start=start, count=stop - start)


@dataclass(frozen=True)
class Fit:
    """Pieces, counted from the array's start, in one array."""

    entry: ArrayEntry
    pieces: Sequence[Piece]
    origin: int = 0

    def referenced_rows(self, piece: Piece) -> range:
        """The rows that the piece fills with chunks of its file, as they are."""
        chunk = self.entry.layout.time_chunk
        if not _matches(piece, self.entry) or (piece.start - piece.first) % chunk:
            return range(0)
        # Only the array's last chunk may hold more than its steps.
        stop = self.entry.rows if piece.stop == self.entry.steps else piece.stop // chunk
        return range(-(-piece.start // chunk), stop)

    def copied_share(self, piece: Piece) -> float:
        rows, chunk = self.referenced_rows(piece), self.entry.layout.time_chunk
        referenced = min(rows.stop * chunk, piece.stop) - rows.start * chunk if rows else 0
        return 1 - referenced / piece.count * (1 - piece.variable.obstructed_share)

    @cached_property
    def misfits(self) -> list[Piece]:
        return [piece for piece in self.pieces if self.copied_share(piece) > 0]

    @cached_property
    def copied_bytes(self) -> int:
        """An estimate: copies are taken to compress as their sources do."""
        itemsize = np.dtype(self.entry.layout.dtype).itemsize
        return math.ceil(
            sum(
                self.copied_share(piece)
                * piece.count
                * max(piece.variable.step_bytes, 1)
                * (itemsize / np.dtype(piece.variable.dtype).itemsize)
                for piece in self.misfits
            )
        )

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
            chunk = entry.layout.time_chunk
            return f"the time chunk of {chunk} does not divide the files ({piece.file.path})"
        return "some steps are absent, and its type has no fill value to mark them"


def _difference(piece: Piece, other: Piece) -> str:
    a, b = piece.variable, other.variable
    aspects = {
        "the time units differ": a.coding.time_units != b.coding.time_units,
        "the packing differs": _packing(a.coding) != _packing(b.coding),
        "the type or byte order differs": a.dtype != b.dtype,
        "the fill value differs": not _same_fills(a, b.coding) and not _same_fills(b, a.coding),
        "the dimension order differs": (a.dims, a.time_axis) != (b.dims, b.time_axis),
        "the chunk shape or compression differs": piece.layout != other.layout,
    }
    return next((aspect for aspect, differs in aspects.items() if differs), "")


def _packing(coding: Coding) -> Coding:
    return replace(coding, fills=())


def _same_fills(variable: VariableRecord, coding: Coding) -> bool:
    return (
        set(variable.coding.fills) <= set(coding.fills) <= {*variable.coding.fills, variable.spare}
    )


def _marks_missing(entry: ArrayEntry) -> bool:
    return bool(entry.coding.fills) or np.dtype(entry.layout.dtype).kind in "fSO"


def _codes_alike(variable: VariableRecord, coding: Coding) -> bool:
    return variable.coding == coding or (
        _packing(variable.coding) == _packing(coding) and _same_fills(variable, coding)
    )


def _matches(piece: Piece, entry: ArrayEntry) -> bool:
    return piece.layout == entry.layout and _codes_alike(piece.variable, entry.coding)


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
        return _marks_missing(entry) or not variable.coding.fills
    dtype = np.dtype(entry.layout.dtype)
    plain = dtype.kind == "f" and _packing(entry.coding) == Coding()
    return plain and _holds(dtype, variable.coding.decoded_dtype(variable.dtype))


def _may_collide(variable: VariableRecord, entry: ArrayEntry) -> bool:
    """Whether a real value of the file might equal the array's fill value."""
    safe = {*variable.coding.fills, variable.spare} if keeps_stored_values(variable, entry) else {}
    return any(fill not in safe for fill in entry.coding.fills)


def _own_entry(piece: Piece, steps: int, along_time: bool) -> ArrayEntry:
    variable = piece.variable
    axis = (variable.time_axis or 0) if along_time else None
    layout = piece.layout or native_layout(
        np.dtype(variable.dtype), variable.dims, variable.shape, axis
    )
    return ArrayEntry(layout, variable.coding, steps, variable.shape)


def static(piece: Piece) -> Fit:
    return Fit(_own_entry(piece, 1, along_time=False), [piece])


def _candidates(pieces: Sequence[Piece], steps: int) -> Iterator[ArrayEntry]:
    """The layouts of the files that hold most steps, with and without a spare fill value."""
    weights: Counter[object] = Counter()
    examples = {}
    for piece in pieces:
        v = piece.variable
        kind = piece.layout, v.dtype, v.dims, v.coding, v.spare
        weights[kind] += piece.count
        examples[kind] = piece
    for common, _ in weights.most_common(_CANDIDATES):
        piece = examples[common]  # type: ignore[index]
        entry = _own_entry(piece, steps, along_time=True)
        yield entry
        if piece.variable.spare is not None:
            fills = (*entry.coding.fills, piece.variable.spare)
            yield replace(entry, coding=replace(entry.coding, fills=fills))


def _widest(pieces: Sequence[Piece], steps: int, has_holes: bool) -> ArrayEntry:
    """An array that holds the decoded values of every piece."""
    variables = [piece.variable for piece in pieces]
    model = max(variables, key=lambda v: math.prod(v.shape))
    coding = Coding()
    if model.coding.time_units:
        lacking = has_holes or any(v.coding.fills or v.dtype[1] == "f" for v in variables)
        units = "microseconds since 1970-01-01 00:00:00"
        coding = Coding((NO_TIME,) * lacking, time_units=units, calendar=model.coding.calendar)
        dtype = np.dtype("i8")
    else:
        dtype = np.result_type(*{v.coding.decoded_dtype(v.dtype) for v in variables})
        dtype = nullable(dtype) if has_holes else dtype
    layout = native_layout(dtype, model.dims, model.shape, model.time_axis or 0)
    return ArrayEntry(layout, coding, steps, model.shape)


type Collides = Callable[[Sequence[Piece], ArrayEntry], bool]


def as_one_array(pieces: Sequence[Piece], steps: int, collides: Collides | None) -> Fit:
    """The array that needs the fewest copies and changes no value.

    Without `collides`, fill values are assumed to be no real value of another file.
    """
    has_holes = sum(piece.count for piece in pieces) < steps
    fits = []
    if not pieces[0].variable.is_text:
        fits = [Fit(entry, pieces) for entry in _candidates(pieces, steps)]
    for fit in sorted(fits, key=lambda fit: fit.copied_bytes):
        if has_holes and not _marks_missing(fit.entry):
            continue
        if fit.misfits and fit.entry.layout.field_codec:
            continue
        if all(_can_copy(piece.variable, fit.entry) for piece in fit.misfits):
            risky = [piece for piece in fit.misfits if _may_collide(piece.variable, fit.entry)]
            if not (risky and collides and collides(risky, fit.entry)):
                return fit
    return Fit(_widest(pieces, steps, has_holes), pieces)


def _aligned(pieces: Sequence[Piece]) -> Iterator[Piece]:
    """Pieces that start at a chunk's start; steps before that are split off to be copied."""
    for piece in pieces:
        head = -piece.first % piece.layout.time_chunk if piece.layout else 0
        if head:
            yield changed(piece.part(piece.start, piece.start + head), layout=None)
        if head < piece.count:
            yield piece.part(piece.start + head, piece.stop)


def _continues(run: Sequence[Piece], piece: Piece) -> bool:
    first, last = run[0], run[-1]
    alike = (piece.layout, piece.variable.dtype) == (first.layout, first.variable.dtype)
    if not alike or not _codes_alike(piece.variable, first.variable.coding):
        return False
    entry = _own_entry(first, 0, along_time=True)
    chunk = first.layout.time_chunk if first.layout else 1
    on_grid = not ((last.stop - first.start) % chunk or (piece.start - first.start) % chunk)
    return on_grid and (piece.start == last.stop or _marks_missing(entry))


def as_segments(pieces: Sequence[Piece]) -> list[Fit]:
    """One array for each run of like files."""
    runs: list[list[Piece]] = []
    for piece in _aligned(pieces):
        if runs and _continues(runs[-1], piece):
            runs[-1].append(piece)
        else:
            runs.append([piece])
    return [
        Fit(
            _own_entry(run[0], run[-1].stop - run[0].start, along_time=True),
            [changed(piece, start=piece.start - run[0].start) for piece in run],
            run[0].start,
        )
        for run in runs
    ]
