"""Computing statistics: one parallel pass over the steps that have no summary yet."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from vstore.errors import UsageError, unknown_name
from vstore.processes import parallel
from vstore.processes.progress import tracked
from vstore.read.archive import Archive
from vstore.schema import statistics
from vstore.schema.catalog import ROOT_SLOT, STATS, decode_record, slot_key
from vstore.schema.statistics import BlockEntry, BlockStats, StatsIndex
from vstore.schema.values import Array, Floats, boxes, join_path
from vstore.stats.stored import stats_index
from vstore.storage import repository, sessions
from vstore.storage.commits import Draft, RecordArray
from vstore.storage.folder import Folder
from vstore.storage.location import Location
from vstore.storage.lock import exclusive
from vstore.storage.snapshot import Snapshot

_BATCH_CELLS = 1 << 20
_MOST_STEP_CELLS = 1 << 24
_MOST_READ_CELLS = 1 << 26

type _Task = tuple[str, str, range]


def _pieces(
    group: Archive, name: str, steps: range, layers: Sequence[str]
) -> Iterator[tuple[tuple[slice, ...], Array]]:
    """Values as (step, *layers, *grid), and their place among those steps and layers.

    Whole chunks are read at once, and handed on in pieces that fit the processor's cache.
    """
    variable, whole = group.variables[name], group.spans([name], None)
    axes = [variable.dims.index(dim) + 1 for dim in layers]
    sizes = [whole[dim][1] for dim in layers]
    grid_cells = math.prod(variable.shape) // math.prod(sizes)
    time_chunk = group.snapshot.catalog.entries(variable)[0].layout.time_chunk
    for box in boxes(sizes, max(1, _MOST_STEP_CELLS // grid_cells)):
        spans = whole | {d: (part.start, part.stop) for d, part in zip(layers, box, strict=True)}
        cells = math.prod(group.shape(name, spans))
        piece = max(1, _BATCH_CELLS // cells)
        length = max(piece, min(time_chunk, _MOST_READ_CELLS // cells))
        for at in range(0, len(steps), length):
            values = group.read(name, steps[at : at + length], spans)
            values = np.moveaxis(values, axes, range(1, len(axes) + 1))
            for first in range(0, len(values), piece):
                part = values[first : first + piece]
                yield (slice(at + first, at + first + len(part)), *box), part


def summarize_block(snapshot: Snapshot, path: str, name: str, steps: range) -> BlockStats:
    group = Archive(snapshot, path, threads=1, cache_bytes=0)
    variable = group.variables[name]
    dimensions = group.dimensions(name)
    sizes = dict(zip(variable.dims, variable.shape, strict=True))
    layers = [dim for dim in variable.dims if dim not in dimensions.grid]
    shape = (len(steps), *(sizes[dim] for dim in layers))
    tile = statistics.tile_size([sizes[dim] for dim in dimensions.grid])
    tiles = [-(-sizes[dim] // tile) for dim in dimensions.grid]
    moments = np.empty((*shape, 5))
    missing, amounts = np.empty((2, *shape, *tiles), "f4")
    for place, values in _pieces(group, name, steps, layers):
        moments[place] = statistics.moments_of(values.reshape(*values.shape[: len(shape)], -1))
        missing[place], amounts[place] = statistics.tiles_of(values, len(tiles))
    for axis, dim in enumerate(layers, 1):
        if dim not in dimensions.levels:
            moments = np.expand_dims(statistics.joined(np.moveaxis(moments, axis, 0)), axis)
        if dim != dimensions.lead:
            amounts = amounts.mean(axis, keepdims=True)
        if (missing == (first := missing.take([0], axis))).all():
            missing = first
    by_level = Floats.pack(moments.reshape(len(steps), -1, 5))
    return BlockStats(by_level, Floats.pack(missing), Floats.pack(amounts), is_layered=True)


def _blocks(snapshot: Snapshot) -> dict[int, _Task]:
    """Every block of every field, by the key that it is filed under."""
    catalog = snapshot.catalog
    return {
        key: (path, name, range(start, start + count))
        for path, group in catalog.groups.items()
        for name, variable in group.variables.items()
        if variable.origins and catalog.is_field(variable)
        for start, count, key in statistics.filed_blocks(catalog, path, variable).tolist()
    }


def _wanted(snapshot: Snapshot, variables: Sequence[str]) -> dict[int, _Task]:
    """The blocks of these variables, or none if all of them have their summaries."""
    blocks = _blocks(snapshot)
    names = {n for path, name, _ in blocks.values() for n in (name, join_path(path, name))}
    if unknown := set(variables) - names:
        raise UsageError(unknown_name("field", min(unknown), names))
    wanted = {
        key: (path, name, steps)
        for key, (path, name, steps) in blocks.items()
        if not variables or name in variables or join_path(path, name) in variables
    }
    return {} if wanted.keys() <= stats_index(snapshot).blocks.keys() else wanted


def update_stats(
    store: Location, variables: Sequence[str], jobs: int | None, scheduler: str | None
) -> int:
    """Compute and commit what is lacking. Returns the number of steps that were read."""
    # With nothing to do, there is no need to wait for a build that holds the lock.
    if not _wanted(Snapshot.open(str(store)), variables):
        return 0
    with repository.translate_errors(store), exclusive(store):
        snapshot = Snapshot.open(str(store))
        stats_index.cache_clear()
        if not (wanted := _wanted(snapshot, variables)):
            return 0
        draft: Draft | Folder = Folder(store.path)
        if not sessions.is_copy(store):
            draft = Draft(repository.open_repository(store), snapshot.address.snapshot_id, "stats")
        return _fill(draft, snapshot, set(_blocks(snapshot)), wanted, jobs, scheduler)


def _fill(
    draft: Draft | Folder,
    snapshot: Snapshot,
    current: set[int],
    wanted: dict[int, _Task],
    jobs: int | None,
    scheduler: str | None,
) -> int:
    stored = draft.get(slot_key(STATS, ROOT_SLOT))
    index = decode_record(stored, StatsIndex) if stored else StatsIndex()
    records = RecordArray(draft, STATS, index.slots)
    entries = {key: entry for key, entry in index.blocks.items() if key in current}
    lacking = {key: task for key, task in wanted.items() if key not in entries}

    def save() -> None:
        records.put_root(StatsIndex(entries, records.keep_only(e.slot for e in entries.values())))

    calls = ((key, partial(summarize_block, snapshot, *task)) for key, task in lacking.items())
    for key, block in tracked(parallel.on_dask(calls, jobs, scheduler), len(lacking), "Reading"):
        total = Floats.pack(statistics.joined(block.moments.unpack()))
        entries[key] = BlockEntry(records.put(block), total)
        if isinstance(draft, Draft) and draft.needs_checkpoint:
            save()
            draft.checkpoint()
    save()
    steps = sum(len(task[2]) for task in lacking.values())
    if isinstance(draft, Draft):
        draft.publish(f"Statistics of {steps:,} steps")
    stats_index.cache_clear()
    return steps
