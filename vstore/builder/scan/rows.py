"""Arranging a variable's chunk references by time, and cutting uncompressed data into steps."""

import math
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from vstore.builder.sources.source import Chunks
from vstore.schema.catalog import MISSING, NATIVE
from vstore.schema.layout import Layout
from vstore.schema.records import VariableRecord
from vstore.schema.values import Array, Ints

_WORTH_A_REFERENCE = 1 << 10
_LARGEST_CUT = 1 << 28
_TINY_STEP_BYTES = 16
_TINY_STEPS_PER_CHUNK = 64


def _cut(table: Array, chunks: list[int], axis: int, length: int, itemsize: int) -> Array:
    """Split uncompressed chunks, whose earlier axes have length one, into layers along `axis`."""
    layer = math.prod(chunks[axis + 1 :]) * itemsize
    index = np.arange(length)
    table = table.take(index // chunks[axis], axis)
    within = (index % chunks[axis]).reshape(-1, *[1] * (len(chunks) - axis - 1))
    stored = table[..., 0] >= 0
    table[..., 1] += within * layer * stored
    table[..., 2] = layer * stored
    chunks[axis] = 1
    return table


def as_rows(
    record: VariableRecord, found: Chunks, shape: Sequence[int], stacked: Sequence[int] = ()
) -> VariableRecord:
    """The record with its layout and table. `shape` is the variable's, time included.

    `stacked` are the axes besides time along which files are joined.
    """
    assert found.table is not None
    table, chunks, axis = found.table, list(found.shape), record.time_axis
    itemsize = np.dtype(record.dtype).itemsize
    is_contiguous = axis == 0 and not found.codecs and table.size == 3 and bool(table.flat[0] == 0)
    if not found.codecs:
        last = -1
        for at in stacked if axis is None else (*stacked, axis):
            layer = math.prod(chunks[at + 1 :]) * itemsize
            is_leading = math.prod(chunks[:at]) == 1 or (stacked and at <= len(stacked))
            if is_leading or layer >= _WORTH_A_REFERENCE:
                last = max(last, at)
        for at in range(len(chunks)):
            if at <= last or math.prod(chunks) * itemsize > _LARGEST_CUT:
                table = _cut(table, chunks, at, shape[at], itemsize)
    time_chunk = 1
    if axis is not None:
        table, time_chunk = np.moveaxis(table, axis, 0), chunks.pop(axis)
    lines = table.reshape(-1, 3)
    return replace(
        record,
        layout=Layout(record.dtype, record.dims, tuple(chunks), axis, time_chunk, found.codecs),
        table=Ints.pack(lines),
        obstructed_share=float((lines[:, 0] == NATIVE).mean()),
        has_unwritten=bool((lines[:, 0] == MISSING).any()),
        is_contiguous=is_contiguous and not stacked and len(lines) == shape[0],
    )


def tiny_steps_per_chunk(records: Sequence[VariableRecord], boundaries: Sequence[int]) -> int:
    """How many steps of a few bytes can share a reference without crossing a boundary."""
    step_bytes = math.prod(records[0].shape) * np.dtype(records[0].dtype).itemsize
    if step_bytes > _TINY_STEP_BYTES or not all(record.is_contiguous for record in records):
        return 1
    common = math.gcd(*boundaries)
    return max(n for n in range(1, _TINY_STEPS_PER_CHUNK + 1) if common % n == 0)


def joined(record: VariableRecord, steps: int) -> VariableRecord:
    """A contiguous variable with `steps` steps to a reference."""
    assert record.layout is not None
    assert record.table is not None
    lines = record.table.unpack()[::steps] * (1, 1, steps)
    return replace(record, layout=replace(record.layout, time_chunk=steps), table=Ints.pack(lines))
