"""Jobs that read values from source files: copying misfits, and comparing."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from vstore.builder.plan.fit import NO_TIME, keeps_stored_values
from vstore.builder.plan.pieces import Piece
from vstore.builder.sources.opening import open_scanned
from vstore.builder.sources.source import SLAB_BYTES, Source
from vstore.schema.catalog import ArrayEntry
from vstore.schema.layout import Coding, axis_order
from vstore.schema.records import VariableRecord
from vstore.schema.time_units import MICROSECOND, decode_numbers
from vstore.schema.values import Array, boxes
from vstore.storage.location import Location


@contextmanager
def _source_of(root: Location, pieces: Sequence[Piece]) -> Iterator[Source | None]:
    """The one file of these pieces, unless their records have kept the values."""
    if all(piece.variable.values for piece in pieces):
        yield None
    else:
        with open_scanned(root, pieces[0].file) as source:
            yield source


def read_piece(
    source: Source | None, piece: Piece, dims: tuple[str, ...], space: Sequence[slice]
) -> Array:
    """The stored values that a piece has for `space`, a box of an array with `dims`; time first."""
    steps = slice(piece.first, piece.first + piece.count)
    if not piece.spans:
        return read_steps(source, piece.variable, steps, dims, space)
    values = read_steps(source, piece.variable, steps, *piece.take(dims, space))
    return values.reshape(piece.count, *(part.stop - part.start for part in space))


def _path_in(source: Source, variable: VariableRecord) -> str:
    """Another version of ecCodes may give a file's variables other names than the scan's did."""
    if variable.grib is None:
        return variable.source
    return next(path for path, v in source.variables.items() if variable.grib.alias in v.aliases)


def read_steps(
    source: Source | None,
    variable: VariableRecord,
    steps: slice,
    dims: tuple[str, ...],
    space: Sequence[slice],
) -> Array:
    """Stored values with time first and the other dimensions in the order of `dims`."""
    order = axis_order(variable.dims, dims)
    wanted = [space[axis] for axis in axis_order(dims, variable.dims)]
    if variable.time_axis is not None:
        wanted.insert(variable.time_axis, steps)
    if source is None:
        assert variable.values is not None
        shape = variable.values.shape
    else:
        path = _path_in(source, variable)
        shape = source.variables[path].shape
    # Text may be shorter here than in other files.
    present = [
        slice(min(part.start, size), min(part.stop, size))
        for part, size in zip(wanted, shape, strict=True)
    ]
    if source is None:
        assert variable.values is not None
        values = np.asarray(variable.values.unpack(variable.dtype)[tuple(present) or ...])
    else:
        values = source.read(path, present)
    if present != wanted:
        padded = np.zeros([part.stop - part.start for part in wanted], values.dtype)
        padded[tuple(slice(0, size) for size in values.shape)] = values
        values = padded
    if not variable.is_text:
        values = values.view(variable.dtype)
    if variable.time_axis is None:
        values = np.broadcast_to(values, (steps.stop - steps.start, *values.shape))
    else:
        values = np.moveaxis(values, variable.time_axis, 0)
    return values.transpose(0, *(axis + 1 for axis in order))


def physical(stored: Array, coding: Coding) -> Array:
    """Decoded values; dates as microseconds since 1970, so that files' units do not matter."""
    if not (coding.time_units and coding.calendar):
        return coding.decode(stored)
    present = ~(coding.missing(stored) | np.isnan(stored))
    numbers = coding.decode(stored[present]) if coding.unpacked else stored[present]
    ticks, tick_ns = decode_numbers(numbers, coding.time_units, coding.calendar)
    instants = np.full(stored.shape, NO_TIME)
    instants[present] = (ticks + MICROSECOND // tick_ns // 2) // (MICROSECOND // tick_ns)
    return instants


def _converted(stored: Array, variable: VariableRecord, entry: ArrayEntry) -> tuple[Array, Array]:
    """The values as the array stores them, and where they are missing."""
    if variable.is_text:
        return stored, np.zeros(stored.shape, bool)
    if keeps_stored_values(variable, entry):
        return stored.astype(entry.layout.dtype), variable.coding.missing(stored)
    values = physical(stored, variable.coding).astype(entry.layout.dtype)
    return values, variable.coding.missing(stored)


@dataclass(frozen=True)
class CopyJob:
    """The `wanted` chunks of a box of an array's grid, whose first axis counts rows."""

    root: Location
    entry: ArrayEntry
    box: tuple[slice, ...]
    wanted: Array
    pieces: Sequence[Piece]


def shared_box(a: Sequence[slice], b: Sequence[slice]) -> list[slice]:
    return [slice(max(x.start, y.start), min(x.stop, y.stop)) for x, y in zip(a, b, strict=True)]


def copy_chunks(job: CopyJob) -> list[tuple[int, int, bytes]]:
    """Row, column and bytes of each wanted chunk."""
    entry, layout = job.entry, job.entry.layout
    sides = (layout.time_chunk, *layout.chunks)
    blank = entry.coding.blank(layout.dtype)
    block = np.full(np.multiply(job.wanted.shape, sides), blank, layout.dtype)
    steps, *space = (
        slice(part.start * side, min(part.stop * side, size))
        for part, side, size in zip(job.box, sides, (entry.steps, *entry.shape), strict=True)
    )
    by_file = sorted(job.pieces, key=lambda piece: piece.file.path)
    for _, alike in itertools.groupby(by_file, lambda piece: piece.file.path):
        pieces = list(alike)
        with _source_of(job.root, pieces) as source:
            for piece in pieces:
                own = (
                    shared_box(piece.box(layout.dims, entry.shape), space) if piece.spans else space
                )
                stored = read_piece(source, piece, layout.dims, own)
                values, missing = _converted(stored, piece.variable, entry)
                if missing.any():
                    values[missing] = blank
                parts = zip((slice(piece.start, piece.stop), *own), (steps, *space), strict=True)
                block[tuple(slice(a.start - b.start, a.stop - b.start) for a, b in parts)] = values
    return list(entry.encode_box(job.box, block, job.wanted))


def slab_cells(variable: VariableRecord) -> int:
    return SLAB_BYTES // np.dtype(variable.dtype).itemsize


def _slabs(piece: Piece) -> Iterator[tuple[slice, list[slice]]]:
    """Cover a piece with boxes of its array that fit in memory: steps, and the rest."""
    box = [slice(piece.start, piece.stop), *piece.box(piece.form.dims, piece.form.shape)]
    for slab in boxes([part.stop - part.start for part in box], slab_cells(piece.variable)):
        steps, *space = (
            slice(part.start + own.start, part.start + own.stop)
            for part, own in zip(box, slab, strict=True)
        )
        yield steps, space


@dataclass(frozen=True)
class CollisionJob:
    root: Location
    piece: Piece
    entry: ArrayEntry


def has_collision(job: CollisionJob) -> bool:
    piece = job.piece
    if piece.variable.time_axis is None:
        piece = piece.part(piece.start, piece.start + 1)
    with _source_of(job.root, [piece]) as source:
        for steps, space in _slabs(piece):
            stored = read_piece(source, piece.part(steps.start, steps.stop), piece.form.dims, space)
            values, missing = _converted(stored, piece.variable, job.entry)
            if (job.entry.coding.missing(values) & ~missing).any():
                return True
    return False


@dataclass(frozen=True)
class ComparisonJob:
    """Each pair is a piece of one file, the model, and a piece of another for the same place."""

    root: Location
    pairs: Sequence[tuple[Piece, Piece]]
    rounding: bool


def difference(job: ComparisonJob) -> str:
    """The first value in which the other differs from the model; '' if there is none."""
    models, others = zip(*job.pairs, strict=True)
    with _source_of(job.root, models) as a, _source_of(job.root, others) as b:
        for model, other in job.pairs:
            for steps, space in _slabs(model):
                expected, found = (
                    physical(
                        read_piece(source, p.part(steps.start, steps.stop), model.form.dims, space),
                        p.variable.coding,
                    )
                    for source, p in ((a, model), (b, other))
                )
                differs = unequal(found, expected)
                if (
                    job.rounding
                    and differs.any()
                    and "f" in (found.dtype.kind, expected.dtype.kind)
                ):
                    differs &= ~_only_rounded(found, expected)
                if differs.any():
                    at = np.unravel_index(int(differs.argmax()), differs.shape)
                    index = [int(i) + part.start for i, part in zip(at[1:], space, strict=True)]
                    return f"other values, such as {found[at]} for {expected[at]} at {index}"
    return ""


def unequal(a: Array, b: Array) -> Array:
    """Where values differ; NaN equals NaN."""
    differs: Array = (a != b) & ((a == a) | (b == b))
    return differs


def _only_rounded(found: Array, expected: Array) -> Array:
    """Where float32 explains the difference, and the grid is too coarse to hide a shift in it."""
    a, b = found.astype("f8"), expected.astype("f8")
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = (a.astype("f4") == b) | (b.astype("f4") == a)
        tolerance = 2 * 2.0**-23 * float(np.abs(b[np.isfinite(b)]).max(initial=0))
        spacings = [np.abs(np.diff(b, axis=axis)) for axis in range(b.ndim)]
        usual = [float(np.median(s[s > 0])) for s in spacings if (s > 0).any()]
        close: Array = np.abs(a - b) <= min(tolerance, 0.01 * max(usual, default=math.inf))
    return np.asarray(close | rounded)
