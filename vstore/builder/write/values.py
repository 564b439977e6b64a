"""Jobs that read values from source files: copying misfits, and comparing."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from vstore.builder.plan.fit import NO_TIME, Piece, keeps_stored_values
from vstore.builder.sources.opening import open_scanned
from vstore.builder.sources.source import SLAB_BYTES, Source
from vstore.schema.catalog import ArrayEntry
from vstore.schema.layout import Coding, axis_order
from vstore.schema.records import FileRecord, VariableRecord
from vstore.schema.time_units import MICROSECOND, decode_numbers
from vstore.schema.values import Array, boxes
from vstore.storage.location import Location


@dataclass(frozen=True)
class Held:
    """A variable and its file, without the parts of their records that a job does not need."""

    file: FileRecord
    variable: VariableRecord

    @classmethod
    def of(cls, file: FileRecord, variable: VariableRecord) -> "Held":
        return cls(replace(file, times={}, groups={}), replace(variable, table=None))


def read_steps(
    source: Source,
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
    # Text may be shorter here than in other files.
    present = [
        slice(min(part.start, size), min(part.stop, size))
        for part, size in zip(wanted, source.variables[variable.source].shape, strict=True)
    ]
    values = source.read(variable.source, present)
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
    inside = tuple(slice(0, part.stop - part.start) for part in space)
    for _, alike in itertools.groupby(job.pieces, lambda piece: piece.file.path):
        pieces = list(alike)
        with open_scanned(job.root, pieces[0].file) as source:
            for piece in pieces:
                in_file = slice(piece.first, piece.first + piece.count)
                stored = read_steps(source, piece.variable, in_file, layout.dims, space)
                values, missing = _converted(stored, piece.variable, entry)
                if missing.any():
                    values[missing] = blank
                block[(slice(piece.start - steps.start, piece.stop - steps.start), *inside)] = (
                    values
                )
    return list(entry.encode_box(job.box, block, job.wanted))


def slab_cells(variable: VariableRecord) -> int:
    return SLAB_BYTES // np.dtype(variable.dtype).itemsize


@dataclass(frozen=True)
class CollisionJob:
    root: Location
    held: Held
    steps: slice
    entry: ArrayEntry


def has_collision(job: CollisionJob) -> bool:
    variable, first = job.held.variable, job.steps.start
    count = 1 if variable.time_axis is None else job.steps.stop - first
    with open_scanned(job.root, job.held.file) as source:
        for steps, *space in boxes((count, *variable.shape), slab_cells(variable)):
            in_file = slice(first + steps.start, first + steps.stop)
            stored = read_steps(source, variable, in_file, variable.dims, space)
            values, missing = _converted(stored, variable, job.entry)
            if (job.entry.coding.missing(values) & ~missing).any():
                return True
    return False


@dataclass(frozen=True)
class ComparisonJob:
    """`runs` pair steps: the first in the model, the first in the other, and their number."""

    root: Location
    model: Held
    other: Held
    runs: Sequence[tuple[int, int, int]]
    rounding: bool = False


def difference(job: ComparisonJob) -> str:
    """The first value in which the other differs from the model; '' if there is none."""
    model, other = job.model.variable, job.other.variable
    with open_scanned(job.root, job.model.file) as a, open_scanned(job.root, job.other.file) as b:
        for in_model, in_other, count in job.runs:
            for steps, *space in boxes((count, *model.shape), slab_cells(model)):
                expected, found = (
                    physical(
                        read_steps(
                            s, v, slice(at + steps.start, at + steps.stop), model.dims, space
                        ),
                        v.coding,
                    )
                    for s, v, at in ((a, model, in_model), (b, other, in_other))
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
