"""Summarising steps of a variable, in such a way that each chunk is inflated once."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from vstore.read.archive import Archive
from vstore.schema.values import Array, boxes
from vstore.stats.fields import Fields
from vstore.stats.summaries import Summaries, Summariser
from vstore.stats.tiling import TileGrid

_BOX_CELLS = 1 << 20
_TASK_CELLS = 1 << 26
_TASK_FIELDS = 1 << 14


def _chunk_rows(fields: Fields, steps: Array) -> tuple[Array, Array]:
    """For each step, its segment and its row of chunks there."""
    entries = fields.archive.snapshot.catalog.entries(fields.variable)
    starts = np.array([segment.start for segment in fields.variable.segments])
    lengths = np.array([entry.layout.time_chunk for entry in entries])
    segments = np.searchsorted(starts, steps, "right") - 1
    return segments, (steps - starts[segments]) // lengths[segments]


def _changes(numbers: Array) -> Array:
    return np.flatnonzero(np.diff(numbers)) + 1


def tasks_of(fields: Fields, steps: Array) -> Iterator[Array]:
    """Cut rising steps into tasks of whole rows of chunks, each within one segment."""
    step_cells = math.prod(fields.variable.shape)
    length = max(1, min(_TASK_CELLS // step_cells, _TASK_FIELDS // fields.layers))
    segments, rows = _chunk_rows(fields, steps)
    for first, stop in itertools.pairwise([0, *_changes(segments).tolist(), len(steps)]):
        if first < stop:
            row_starts = np.append(0, _changes(rows[first:stop]))
            yield from np.split(steps[first:stop], row_starts[_changes(row_starts // length)])


def summarise_steps(
    archive: Archive, name: str, tiling: TileGrid, steps: Array, held: Array
) -> Summaries:
    """Of one task's fields that are `held`, as (step, layer). Reads boxes of whole chunks."""
    fields = Fields(archive, name)
    variable, dims = fields.variable, (*fields.layer_dims, *fields.grid)
    segments, rows = _chunk_rows(fields, steps)
    layout = archive.snapshot.catalog.entries(variable)[segments[0]].layout
    chunks = dict(zip(layout.dims, layout.chunks, strict=True))
    edges = [[0, *_changes(rows).tolist(), len(steps)]]
    edges += ([*range(0, fields.sizes[dim], chunks[dim]), fields.sizes[dim]] for dim in dims)
    chunk_cells = math.prod(int(np.diff(own).max()) for own in edges)
    numbers = np.arange(held.size).reshape(len(steps), *fields.layer_shape)
    axes = [0, *(variable.dims.index(dim) + 1 for dim in dims)]
    summariser = Summariser(tiling, held.size)
    for box in boxes([len(own) - 1 for own in edges], max(1, _BOX_CELLS // chunk_cells)):
        cut = [slice(own[part.start], own[part.stop]) for own, part in zip(edges, box, strict=True)]
        own = numbers[*cut[: numbers.ndim]].ravel()
        if not held.flat[own].any():
            continue
        spans = {dim: (part.start, part.stop) for dim, part in zip(dims, cut[1:], strict=True)}
        values = archive.read(name, steps[cut[0]], spans).transpose(axes)
        corner = [spans[dim][0] for dim in fields.grid]
        summariser.add(own, corner, values.reshape(len(own), *values.shape[numbers.ndim :]))
    return summariser.finish()[held.ravel()]
