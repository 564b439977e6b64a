"""Finding the summaries of a variable in its store, and statistics for any period from them."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from vstore.errors import UsageError, VstoreError
from vstore.read.archive import Archive
from vstore.schema.catalog import ROOT_SLOT, STATS, decode_record, slot_key
from vstore.schema.statistics import StatsBlock, StatsIndex, VariableStats
from vstore.schema.values import Array, Floats, join_path
from vstore.stats.cache import Recent
from vstore.stats.fields import Fields
from vstore.stats.moments import NO_VALUES, Stats, joined
from vstore.stats.released import ReleasedSummaries
from vstore.stats.summaries import BY_FIELD, BY_MASK, Summaries, first_uses
from vstore.stats.tiling import TileGrid
from vstore.storage.snapshot import Snapshot

NOT_HELD, LACKING, RELEASED = -1, -2, -3
"""Stand for the block of a step without data, without a summary, or with one of a release."""

PAGE_BYTES = 1 << 18
_CACHED_PAGES = 256

type LoadPages = Callable[[list[int]], list[Array]]
"""Gives the pages in some slots."""


class StoredSummaries:
    """The summaries of one variable. Steps are found by their keys, so none is ever stale.

    Attributes
    ----------
    steps, keys
        The steps that hold anything, and their keys.
    block_of, first_row
        For each step of the archive: the number of its block, and the row of its first field.
    intact
        For the blocks whose steps are all as they were: their place in `steps`.
    """

    def __init__(self, fields: Fields, index: StatsIndex, load: LoadPages) -> None:
        self.fields, self._load, self._has_any = fields, load, bool(index.slots)
        self.released = ReleasedSummaries(fields, index.released)
        self.tiling = TileGrid.of(fields.shape_of(fields.grid))
        # Old and new summaries of one variable must have the same tiles.
        tile = (self.released.tiling if len(self.released.keys) else self.tiling).tile
        stored = index.variables.get(self.path, VariableStats(tile))
        self.tiling, self.blocks = TileGrid(self.tiling.shape, stored.tile), stored.blocks
        self.steps, self.keys = fields.keys()
        self.block_of = np.full(len(fields.archive.axis), NOT_HELD, np.int32)
        self.first_row = np.zeros_like(self.block_of)
        self.block_of[self.steps] = LACKING
        self.intact: dict[int, slice] = {}
        self._find_intact_blocks()
        self._find_single_steps()
        if len(self.released.keys) and self.released.tiling == self.tiling:
            lacking = np.flatnonzero(self.block_of == LACKING)
            self.block_of[lacking[self.released.covers(lacking)]] = RELEASED

    @property
    def path(self) -> str:
        return join_path(self.fields.archive.group, self.fields.name)

    def _find_intact_blocks(self) -> None:
        stamps = self.fields.archive.axis.in_microseconds.ticks[self.steps]
        starts = np.searchsorted(stamps, [block.start for block in self.blocks]).tolist()
        # After an interrupted update, later blocks may have replaced earlier ones.
        for number, block in reversed(list(enumerate(self.blocks))):
            place = slice(starts[number], starts[number] + block.count)
            steps = self.steps[place]
            if (
                len(steps) == block.count
                and (self.block_of[steps] == LACKING).all()
                and self.fields.block_signature(steps, self.keys[place]) == block.signature
            ):
                counts = self.fields.counts(steps)
                self.block_of[steps], self.first_row[steps] = number, np.cumsum(counts) - counts
                self.intact[number] = place

    def _find_single_steps(self) -> None:
        """Look for the other steps in the blocks that an update has changed in part."""
        numbers = [number for number in range(len(self.blocks)) if number not in self.intact]
        if not numbers:
            return
        lines = []
        for number in numbers:
            pages = self._load(list(self.blocks[number].columns["steps"].slots))
            keys, counts = np.concatenate(pages).T
            lines.append([keys, counts, np.cumsum(counts) - counts, np.full(len(keys), number)])
        table = np.concatenate(lines, axis=1)
        table = table[:, np.argsort(table[0])]
        is_lacking = self.block_of[self.steps] == LACKING
        steps, wanted = self.steps[is_lacking], self.keys[is_lacking].view("i8")
        keys, counts, rows, blocks = table[:, np.searchsorted(table[0, :-1], wanted)]
        found = (keys == wanted) & (counts == self.fields.counts(steps))
        self.block_of[steps[found]], self.first_row[steps[found]] = blocks[found], rows[found]

    @cached_property
    def is_whole(self) -> bool:
        return not (self.block_of == LACKING).any()

    def require(self, blocks: Array) -> None:
        if not self.is_whole and (blocks == LACKING).any():
            state = "have not been computed"
            state = "do not cover new or changed steps" if self._has_any else state
            store = self.fields.archive.snapshot.address.store
            raise VstoreError(
                f"The statistics of {self.fields.name} {state}. "
                f"Run `vstore stats {store}`, then open the store again."
            )

    def locate(self, fields: Array) -> tuple[Array, Array]:
        """The block and the row of each field."""
        if self.fields.layers == 1:
            return self.block_of[fields], self.first_row[fields]
        steps, layers = np.divmod(fields, self.fields.layers)
        ranks = self.fields.ranks(steps, layers)
        return np.where(ranks < 0, NOT_HELD, self.block_of[steps]), self.first_row[steps] + ranks

    @cached_property
    def _page_tables(self) -> dict[str, tuple[Array, Array, Array]]:
        """By column: the slots of all blocks, each block's first among them, and its page size."""
        tables = {}
        for name in self.blocks[0].columns:
            columns = [block.columns[name] for block in self.blocks]
            tables[name] = (
                np.array([slot for column in columns for slot in column.slots]),
                np.cumsum([0, *(len(column.slots) for column in columns)]),
                np.array([column.rows_per_page for column in columns]),
            )
        return tables

    def rows(self, name: str, blocks: Array, rows: Array) -> Array:
        """At least one row of a column, each from its own block."""
        all_slots, firsts, lengths = self._page_tables[name]
        pages, rows = np.divmod(rows, lengths[blocks])
        slots = all_slots[firsts[blocks] + pages]
        order = np.argsort(slots, kind="stable")
        cuts = [0, *(np.flatnonzero(np.diff(slots[order])) + 1).tolist(), len(order)]
        loaded = self._load(slots[order[cuts[:-1]]].tolist())
        if len(loaded) == 1:
            return np.asarray(loaded[0][rows])
        out = np.empty((len(rows), *loaded[0].shape[1:]), loaded[0].dtype)
        for page, first, stop in zip(loaded, cuts, cuts[1:], strict=False):
            out[order[first:stop]] = page[rows[order[first:stop]]]
        return out

    def column(self, name: str, blocks: Array, rows: Array) -> Array:
        """For the fields at these rows, whether the column is by field or by mask."""
        if name in BY_MASK:
            rows = self.rows("mask_rows", blocks, rows)
        return self.rows(name, blocks, rows)

    def summaries(self, steps: Array) -> Summaries:
        """Of the fields that some summarised steps hold."""
        blocks, rows = self.locate(self.fields.of_steps(steps)[self.fields.held(steps)])
        by_field = {name: self.column(name, blocks, rows) for name in BY_FIELD}
        firsts, mask_rows = first_uses(by_field["mask_ids"])
        by_mask = {name: self.column(name, blocks[firsts], rows[firsts]) for name in BY_MASK}
        return Summaries(by_field, mask_rows, by_mask)

    def between(self, period: range) -> Stats:
        """Whole blocks give their totals, so only those at the ends of the period are loaded."""
        fields, shape = self.fields, self.fields.shape_of(self.fields.dimensions.levels)
        first, stop = np.searchsorted(self.steps, [period.start, period.stop]).tolist()
        steps = self.steps[first:stop]
        blocks = self.block_of[steps]
        self.require(blocks)
        parts = [np.empty((0, math.prod(shape), 5))]
        parts += self.released.moments(steps[blocks == RELEASED])
        is_left = blocks >= 0
        for number, place in self.intact.items():
            if first <= place.start and place.stop <= stop:
                parts.append(self._total(self.blocks[number], self.steps[place])[None])
                is_left[place.start - first : place.stop - first] = False
        if len(steps := steps[is_left]):
            moments, held = np.full((len(steps), fields.layers, 5), NO_VALUES), fields.held(steps)
            moments[held] = self.column("moments", *self.locate(fields.of_steps(steps)[held]))
            parts.append(fields.pooled(moments)[None])
        return Stats.from_moments(joined(np.concatenate(parts)).reshape(*shape, 5))

    def _total(self, block: StatsBlock, steps: Array) -> Array:
        if self.fields.variable.presence is None:
            return block.total.unpack()
        is_held = self.fields.held_levels(steps).any(axis=0)
        total = np.full((len(is_held), 5), NO_VALUES)
        total[is_held] = block.total.unpack()
        return total


def is_summarised(archive: Archive, name: str) -> bool:
    """Whether `vstore stats` summarises a variable: it must be a numeric field along time."""
    variable = archive.variables[name]
    return variable.held is not None and archive.snapshot.catalog.is_field(variable)


def read_index(snapshot: Snapshot) -> StatsIndex:
    (data,) = snapshot.get([slot_key(STATS, ROOT_SLOT)])
    return decode_record(data, StatsIndex) if data else StatsIndex()


class StatsStore:
    """The index of one archive's statistics, and the pages that were last used."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self.index = snapshot, read_index(snapshot)
        self._pages = Recent[int, Array](_CACHED_PAGES, lambda page: page.nbytes <= PAGE_BYTES)

    def load(self, slots: list[int]) -> list[Array]:
        def fetch(places: list[int]) -> list[Array]:
            records = self._snapshot.get([slot_key(STATS, slots[at]) for at in places])
            return [decode_record(data, Floats).unpack() for data in records]

        return self._pages.get(slots, fetch)


def stored_summaries(archive: Archive, name: str) -> StoredSummaries:
    if not is_summarised(archive, name):
        raise UsageError(f"{name} is no numeric field along time, so it has no statistics.")
    snapshot, fields = archive.snapshot, Fields(archive, name)
    store = archive.cached(("statistics",), partial(StatsStore, snapshot))
    stored = StoredSummaries(fields, store.index, store.load)
    if snapshot.address.source is None and not stored.is_whole:
        # A copy has no snapshots: it may have gained statistics in place.
        store.index = read_index(snapshot)
        stored = StoredSummaries(fields, store.index, store.load)
    return stored


def stats_between(archive: Archive, name: str, steps: range) -> Stats:
    """The statistics of some steps. No data is read."""
    return stored_summaries(archive, name).between(steps)


def training_stats(archive: Archive, name: str, period: Any) -> Stats:
    """For the `normalize` of a reader or a stream: True, or the training period."""
    period = (None, None) if period is True else period
    if not isinstance(period, Sequence) or isinstance(period, str) or len(period) != 2:
        raise UsageError(
            f"normalize takes the (start, end) of the training period, not {period!r}."
        )
    steps = archive.step_range(*period)
    stats = archive.cached(
        ("statistics", name, steps), partial(stats_between, archive, name, steps)
    )
    if not stats.count:
        raise UsageError(
            f"{name} has no value from {period[0] or 'the start'} to {period[1] or 'the end'} to "
            "normalise by. Choose another period, or other variables."
        )
    return stats
