"""Updating the summaries of a store, in one parallel pass over the steps that lack one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np
from msgspec.structs import replace

from vstore.errors import UsageError, unknown_name
from vstore.processes import parallel
from vstore.processes.progress import tracked
from vstore.read.archive import Archive
from vstore.schema.catalog import ROOT_SLOT, STATS, decode_record, slot_key
from vstore.schema.statistics import Column, StatsBlock, StatsIndex, VariableStats
from vstore.schema.values import Array, Floats, join_path
from vstore.stats.fields import Fields
from vstore.stats.moments import NO_VALUES
from vstore.stats.reading import summarise_steps, tasks_of
from vstore.stats.released import ReleasedSummaries
from vstore.stats.stored import (
    LACKING,
    PAGE_BYTES,
    RELEASED,
    LoadPages,
    StatsStore,
    StoredSummaries,
    is_summarised,
)
from vstore.stats.summaries import Summaries, rounded
from vstore.stats.tiling import TileGrid
from vstore.storage import repository, sessions
from vstore.storage.commits import Draft, RecordArray
from vstore.storage.folder import Folder
from vstore.storage.location import Location
from vstore.storage.lock import exclusive
from vstore.storage.snapshot import Snapshot

_BLOCK_FIELDS = 1 << 14
_BLOCK_CELLS = 1 << 31
"""Bounds the memory for a block in which every field has a mask of its own."""


class _Update:
    """What is to be done for one variable. With `refresh`, summaries of releases do not count."""

    def __init__(self, fields: Fields, index: StatsIndex, load: LoadPages, refresh: bool) -> None:
        stored = StoredSummaries(fields, index, load)
        if refresh:
            index = replace(index, released={})
            if stored.tiling != TileGrid.of(stored.tiling.shape):
                index = replace(index, variables={})
            stored = StoredSummaries(fields, index, load)
        self.stored, self.fields = stored, fields
        most_fields = min(_BLOCK_FIELDS, _BLOCK_CELLS // stored.tiling.cells)
        self._length = max(1, most_fields // fields.layers)
        blocks = stored.block_of[stored.steps]
        self.tasks = list(tasks_of(fields, stored.steps[blocks == LACKING]))
        self._is_due = (blocks != RELEASED) & ~np.isin(blocks, list(stored.intact))
        self.kept: list[StatsBlock] = []
        is_due = np.pad(self._is_due, 1)
        for number, place in sorted(stored.intact.items()):
            # A short block is filled up, so that hourly updates do not leave a block for each hour.
            is_short = place.stop - place.start < self._length
            if is_short and (is_due[place.start] or is_due[place.stop + 1]):
                self._is_due[place] = True
            else:
                self.kept.append(stored.blocks[number])

    @property
    def is_needed(self) -> bool:
        return bool(self._is_due.any())

    def call(self, steps: Array) -> Callable[[], Summaries]:
        """One of `tasks`, in a form that can be sent to a cluster."""
        fields, tiling = self.fields, self.stored.tiling
        held = fields.held(steps)
        return partial(summarise_steps, fields.archive, fields.name, tiling, steps, held)

    def blocks(self, results: Iterator[Summaries], records: RecordArray) -> Iterator[StatsBlock]:
        """Write the new blocks. `results` are those of `tasks`, in their order."""
        stored, fields, fresh = self.stored, self.fields, _Queue(results)
        runs = np.flatnonzero(np.diff(self._is_due, prepend=False, append=False)).reshape(-1, 2)
        for first, stop in runs.tolist():
            for at in range(first, stop, self._length):
                place = slice(at, min(at + self._length, stop))
                steps = stored.steps[place]
                cuts = np.flatnonzero(np.diff(stored.block_of[steps] == LACKING)) + 1
                parts = [
                    fresh.take(int(fields.counts(own).sum()))
                    if stored.block_of[own[0]] == LACKING
                    else stored.summaries(own)
                    for own in np.split(steps, cuts)
                ]
                yield self._write(steps, stored.keys[place], Summaries.concatenate(parts), records)

    def _write(
        self, steps: Array, keys: Array, summaries: Summaries, records: RecordArray
    ) -> StatsBlock:
        fields = self.fields
        moments = np.full((len(steps), fields.layers, 5), NO_VALUES)
        moments[fields.held(steps)] = summaries.by_field["moments"]
        arrays = {
            "steps": np.stack([keys.view("i8"), fields.counts(steps)], axis=1),
            "mask_rows": summaries.mask_rows.astype("i4"),
            "rounded": rounded(summaries.by_field["amounts"]),
            **{str(name): own for name, own in (summaries.by_field | summaries.by_mask).items()},
        }
        return StatsBlock(
            start=int(fields.archive.axis.in_microseconds.ticks[steps[0]]),
            count=len(steps),
            signature=fields.block_signature(steps, keys),
            total=Floats.pack(fields.pooled(moments)[fields.held_levels(steps).any(axis=0)]),
            columns={name: _write_column(name, own, records) for name, own in arrays.items()},
        )


def _write_column(name: str, values: Array, records: RecordArray) -> Column:
    # A draw wants a few rows. Rounded amounts are read from end to end, so requests cost more.
    size = 4 * PAGE_BYTES if name == "rounded" else PAGE_BYTES
    length = max(1, size // max(1, values[:1].nbytes))
    pages = (Floats.pack(values[at : at + length]) for at in range(0, len(values), length))
    return Column(length, tuple(map(records.put, pages)))


class _Queue:
    """Hands out the fields of a series of summaries in other portions."""

    def __init__(self, parts: Iterator[Summaries]) -> None:
        self._parts, self._used = parts, 0
        self._current: Summaries | None = None

    def take(self, count: int) -> Summaries:
        taken = []
        while count:
            if self._current is None or self._used == len(self._current):
                self._current, self._used = next(self._parts), 0
            taken.append(self._current[self._used : self._used + count])
            self._used += len(taken[-1])
            count -= len(taken[-1])
        return Summaries.concatenate(taken)


def _in_order[T](numbered: Iterable[tuple[int, T]]) -> Iterator[T]:
    """A cluster gives results as they come."""
    early, wanted = dict[int, T](), 0
    for number, result in numbered:
        early[number] = result
        while wanted in early:
            yield early.pop(wanted)
            wanted += 1


def _all_fields(snapshot: Snapshot) -> dict[str, Fields]:
    """Of every variable that has statistics, by its path."""
    found = {}
    for path, group in snapshot.catalog.groups.items():
        archive = Archive(snapshot, path, threads=1, cache_bytes=0)
        for name in group.variables:
            if is_summarised(archive, name):
                found[join_path(path, name)] = Fields(archive, name)
    return found


def _needed(
    fields: dict[str, Fields],
    names: Sequence[str],
    index: StatsIndex,
    load: LoadPages,
    refresh: bool,
) -> Iterator[_Update]:
    known = {name for path, own in fields.items() for name in (path, own.name)}
    if unknown := set(names) - known:
        raise UsageError(unknown_name("field", min(unknown), known))
    for path, own in fields.items():
        is_wanted = not names or path in names or own.name in names
        if is_wanted and (update := _Update(own, index, load, refresh)).is_needed:
            yield update


def _is_up_to_date(snapshot: Snapshot, variables: Sequence[str], refresh: bool) -> bool:
    store = StatsStore(snapshot)
    return not any(_needed(_all_fields(snapshot), variables, store.index, store.load, refresh))


def update_stats(
    store: Location,
    variables: Sequence[str],
    jobs: int | None,
    scheduler: str | None,
    *,
    refresh: bool = False,
) -> int:
    """Compute and commit what is lacking. Returns the number of steps that were read."""
    # With nothing to do, there is no need to wait for a build that holds the lock.
    if _is_up_to_date(seen := Snapshot.open(str(store)), variables, refresh):
        return 0
    with repository.translate_errors(store), exclusive(store):
        snapshot = Snapshot.open(str(store))
        if snapshot != seen and _is_up_to_date(snapshot, variables, refresh):
            return 0
        draft: Draft | Folder = Folder(store.path)
        if not sessions.is_copy(store):
            draft = Draft(repository.open_repository(store), snapshot.address.snapshot_id, "stats")
        steps = _Writer(draft, snapshot).update(variables, jobs, scheduler, refresh)
        if isinstance(draft, Draft):
            draft.publish(f"Statistics of {steps:,} steps")
        return steps


class _Writer:
    """Goes on from the index of the draft, which an interrupted run may have left."""

    def __init__(self, draft: Draft | Folder, snapshot: Snapshot) -> None:
        self._draft, self._fields = draft, _all_fields(snapshot)
        root = draft.get(slot_key(STATS, ROOT_SLOT))
        self._index = index = decode_record(root, StatsIndex) if root else StatsIndex()
        self._records = RecordArray(draft, STATS, index.slots)
        self._variables = {p: own for p, own in index.variables.items() if p in self._fields}
        self._released = {
            path: ReleasedSummaries(fields, index.released).keys.tolist()
            for path, fields in self._fields.items()
        }

    def _load(self, slots: list[int]) -> list[Array]:
        return [self._records.get(slot, Floats).unpack() for slot in slots]

    def _save(self) -> None:
        entries = {key: self._index.released[key] for own in self._released.values() for key in own}
        blocks = (block for own in self._variables.values() for block in own.blocks)
        slots = [slot for block in blocks for slot in block.slots]
        slots += (slot for slot, _ in entries.values())
        self._records.put_root(StatsIndex(self._variables, entries, self._records.keep_only(slots)))

    def update(
        self, variables: Sequence[str], jobs: int | None, scheduler: str | None, refresh: bool
    ) -> int:
        updates = list(_needed(self._fields, variables, self._index, self._load, refresh))
        tasks = [(update, steps) for update in updates for steps in update.tasks]
        calls = (update.call(steps) for update, steps in tasks)
        numbered = parallel.on_dask(enumerate(calls), jobs, scheduler)
        results = _in_order(tracked(numbered, len(tasks), "Reading"))
        for update in updates:
            stored, blocks = update.stored, []
            for block in update.blocks(results, self._records):
                blocks.append(block)
                if isinstance(self._draft, Draft) and self._draft.needs_checkpoint:
                    # The earlier blocks stay, since steps that are still to come may lie in them.
                    so_far = VariableStats(stored.tiling.tile, (*stored.blocks, *blocks))
                    self._variables[stored.path] = so_far
                    self._save()
                    self._draft.checkpoint()
            blocks = sorted([*update.kept, *blocks], key=lambda block: block.start)
            self._variables[stored.path] = VariableStats(stored.tiling.tile, tuple(blocks))
            if refresh:
                del self._released[stored.path]
        # This ends the progress bar, and closes the connection to a cluster.
        next(results, None)
        self._save()
        return sum(len(steps) for _, steps in tasks)
