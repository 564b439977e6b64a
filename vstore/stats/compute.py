"""Computing statistics: one parallel pass over the steps that have no summary yet."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from vstore.errors import UsageError, unknown_name
from vstore.processes import parallel
from vstore.processes.progress import tracked
from vstore.read.group import GroupReader
from vstore.schema import statistics
from vstore.schema.catalog import ROOT_SLOT, STATS, decode_record, slot_key
from vstore.schema.statistics import BlockEntry, BlockStats, StatsIndex
from vstore.schema.values import Array, Floats, join_path
from vstore.stats.stored import stats_index
from vstore.storage import repository, sessions
from vstore.storage.commits import Draft, RecordArray
from vstore.storage.folder import Folder
from vstore.storage.location import Location
from vstore.storage.lock import exclusive
from vstore.storage.snapshot import Snapshot

_BATCH_CELLS = 1 << 20
_MOST_READ_CELLS = 1 << 26

type _Task = tuple[str, str, range]


def _moments(values: Array) -> Array:
    """From (step, level, cell) to (step, level, moment), in float64."""
    valid = np.isfinite(values)
    count = valid.sum(axis=-1)
    blanked = np.where(valid, values, np.nan).astype("f8", copy=False)
    least, greatest = np.fmin.reduce(blanked, axis=-1), np.fmax.reduce(blanked, axis=-1)
    with np.errstate(invalid="ignore"):
        mean = np.clip(blanked.sum(axis=-1, where=valid) / count, least, greatest)
    blanked -= mean[..., None]
    squares = np.square(blanked, out=blanked).sum(axis=-1, where=valid)
    return np.stack([count, mean, squares, least, greatest], axis=-1)


def _tile_sums(planes: Array, size: int) -> Array:
    """From (step, level, y, x) to (step, tile, tile), averaged over levels."""
    for axis in (3, 2):
        planes = np.add.reduceat(planes, np.arange(0, planes.shape[axis], size), axis, dtype="f4")
    means: Array = planes.mean(axis=1)
    return means


def _batches(fields: GroupReader, name: str, steps: range) -> Iterator[Array]:
    """Whole chunks are read at once, and handed on in pieces that fit the processor's cache."""
    variable = fields.variables[name]
    cells = max(1, math.prod(variable.shape))
    piece = max(1, _BATCH_CELLS // cells)
    time_chunk = fields.snapshot.catalog.entries(variable)[0].layout.time_chunk
    length = max(piece, min(time_chunk, _MOST_READ_CELLS // cells))
    for at in range(0, len(steps), length):
        values = fields.read(name, steps[at : at + length])
        yield from (values[first : first + piece] for first in range(0, len(values), piece))


def summarize_block(snapshot: Snapshot, group: str, name: str, steps: range) -> BlockStats:
    fields = GroupReader(snapshot, group, threads=1, cache_bytes=0)
    shape = fields.variables[name].shape
    levels = statistics.level_axes(snapshot.catalog, group, fields.variables[name])
    level_count = math.prod(shape[axis] for axis in levels)
    moments, missing, amounts = [], [], []
    for values in _batches(fields, name, steps):
        by_level = np.moveaxis(values, [axis + 1 for axis in levels], range(1, len(levels) + 1))
        moments.append(_moments(by_level.reshape(len(values), level_count, -1)))
        if len(shape) >= 2:
            planes, size = values.reshape(len(values), -1, *shape[-2:]), statistics.tile_size(shape)
            valid = np.isfinite(planes)
            missing.append(_tile_sums(~valid, size))
            amounts.append(_tile_sums(np.where(valid & (planes > 0), planes, 0), size))
    return BlockStats(*(Floats.pack(np.concatenate(p)) for p in (moments, missing, amounts) if p))


def _blocks(snapshot: Snapshot) -> dict[int, _Task]:
    """Every block of every field, by the signature of its source data."""
    catalog = snapshot.catalog
    return {
        origin: (path, name, range(start, start + count))
        for path, group in catalog.groups.items()
        for name, variable in group.variables.items()
        if variable.origins and catalog.is_field(variable)
        for start, count, origin in variable.origins.unpack().tolist()
    }


def update_stats(
    store: Location, variables: Sequence[str], jobs: int | None, scheduler: str | None
) -> int:
    """Compute and commit what is lacking. Returns the number of steps that were read."""
    Snapshot.open(str(store))
    with repository.translate_errors(store), exclusive(store):
        snapshot = Snapshot.open(str(store))
        blocks = _blocks(snapshot)
        names = {n for path, name, _ in blocks.values() for n in (name, join_path(path, name))}
        if unknown := set(variables) - names:
            raise UsageError(unknown_name("field", min(unknown), names))
        wanted = {
            origin: (path, name, steps)
            for origin, (path, name, steps) in blocks.items()
            if not variables or name in variables or join_path(path, name) in variables
        }
        if wanted.keys() <= stats_index(snapshot).blocks.keys():
            return 0
        draft: Draft | Folder = Folder(store.path)
        if not sessions.is_copy(store):
            draft = Draft(repository.open_repository(store), snapshot.address.snapshot_id, "stats")
        return _fill(draft, snapshot, set(blocks), wanted, jobs, scheduler)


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
    entries = {origin: entry for origin, entry in index.blocks.items() if origin in current}
    lacking = {origin: task for origin, task in wanted.items() if origin not in entries}

    def save() -> None:
        records.put_root(StatsIndex(entries, records.keep_only(e.slot for e in entries.values())))

    calls = ((o, partial(summarize_block, snapshot, *task)) for o, task in lacking.items())
    for origin, block in tracked(parallel.on_dask(calls, jobs, scheduler), len(lacking), "Reading"):
        total = Floats.pack(statistics.joined(block.moments.unpack()))
        entries[origin] = BlockEntry(records.put(block), total)
        if isinstance(draft, Draft) and draft.needs_checkpoint:
            save()
            draft.checkpoint()
    save()
    steps = sum(len(task[2]) for task in lacking.values())
    if isinstance(draft, Draft):
        draft.publish(f"Statistics of {steps:,} steps")
    stats_index.cache_clear()
    return steps
