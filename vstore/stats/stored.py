"""Statistics for any period, from the summaries in the store: no data is read."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from vstore.errors import UsageError, VstoreError
from vstore.read.group import GroupReader
from vstore.schema import statistics
from vstore.schema.catalog import ROOT_SLOT, STATS, decode_record, slot_key
from vstore.schema.statistics import BlockEntry, BlockStats, StatsIndex
from vstore.schema.values import Array
from vstore.storage.snapshot import Snapshot


@dataclass(frozen=True)
class Stats:
    """Over all finite values. `std` is the population's. With a `count` of 0, the rest are NaN.

    `levels` holds the same figures as arrays over the level dimensions, if there are any.
    """

    mean: Any
    std: Any
    min: Any
    max: Any
    count: Any
    levels: "Stats | None" = None

    @classmethod
    def of(cls, moments: Array, levels: "Stats | None" = None) -> "Stats":
        count, mean, squares, least, greatest = np.moveaxis(moments, -1, 0)
        with np.errstate(invalid="ignore"):
            figures = [mean, np.sqrt(squares / count), least, greatest, count.astype(np.int64)]
        if moments.ndim == 1:
            figures = [figure.item() for figure in figures]
        return cls(figures[0], figures[1], figures[2], figures[3], figures[4], levels)

    def shift_and_scale(self) -> tuple[Array, Array]:
        """By level, what normalises. A constant or empty field is not divided by zero."""
        figures = self.levels or self
        std = np.asarray(figures.std)
        return np.nan_to_num(np.asarray(figures.mean)), np.where(std > 0, std, 1.0)


@lru_cache(maxsize=4)
def stats_index(snapshot: Snapshot) -> StatsIndex:
    (data,) = snapshot.get([slot_key(STATS, ROOT_SLOT)])
    return decode_record(data, StatsIndex) if data else StatsIndex()


@lru_cache(maxsize=64)
def _block(snapshot: Snapshot, slot: int) -> BlockStats:
    return snapshot.record(STATS, slot, BlockStats)


@lru_cache(maxsize=16)
def _tiles(snapshot: Snapshot, slot: int) -> tuple[Array, Array]:
    block = _block(snapshot, slot)
    assert block.missing is not None
    assert block.amounts is not None
    return block.missing.unpack(), block.amounts.unpack()


class StoredStats:
    """The summaries of one variable."""

    def __init__(self, fields: GroupReader, name: str) -> None:
        snapshot, variable = fields.snapshot, fields.variables[name]
        if variable.origins is None or not snapshot.catalog.is_field(variable):
            raise UsageError(f"{name} is no numeric field along time, so it has no statistics.")
        self._snapshot, self._name, self._variable = snapshot, name, variable
        self._origins = variable.origins.unpack()
        self.level_axes = statistics.level_axes(snapshot.catalog, fields.group, variable)

    def _entry(self, origin: int) -> BlockEntry:
        if (
            self._snapshot.address.source is None
            and origin not in stats_index(self._snapshot).blocks
        ):
            stats_index.cache_clear()  # A copy has no snapshots: it gains statistics in place.
        blocks = stats_index(self._snapshot).blocks
        if origin not in blocks:
            state = "do not cover new or changed steps" if blocks else "have not been computed"
            raise VstoreError(
                f"The statistics of {self._name} {state}. "
                f"Run `vstore stats {self._snapshot.address.store}`, then open the store again."
            )
        return blocks[origin]

    def _overlapping(self, first: int, stop: int) -> list[list[int]]:
        starts, counts = self._origins[:, 0], self._origins[:, 1]
        return list(self._origins[(starts < stop) & (starts + counts > first)].tolist())

    def between(self, first: int, stop: int) -> Stats:
        shape = [self._variable.shape[axis] for axis in self.level_axes]
        parts = [np.empty((0, math.prod(shape), 5))]
        for start, count, origin in self._overlapping(first, stop):
            entry = self._entry(origin)
            if first <= start and start + count <= stop:
                parts.append(entry.total.unpack()[None])
            else:
                moments = _block(self._snapshot, entry.slot).moments.unpack()
                parts.append(moments[max(first - start, 0) : stop - start])
        by_level = statistics.joined(np.concatenate(parts))
        levels = Stats.of(by_level.reshape(*shape, 5)) if shape else None
        return Stats.of(statistics.joined(by_level), levels)

    def tiles(self, steps: Array) -> tuple[Array, Array]:
        """Missing cells and amounts by tile, for rising steps. An absent step has only missing."""
        size = statistics.tile_size(self._variable.shape)
        sides = [np.diff([*range(0, n, size), n]) for n in self._variable.shape[-2:]]
        missing = np.tile(np.outer(*sides).astype("f4"), (len(steps), 1, 1))
        amounts = np.zeros_like(missing)
        for start, count, origin in self._overlapping(steps[0], steps[-1] + 1):
            inside = (steps >= start) & (steps < start + count)
            if inside.any():
                stored = _tiles(self._snapshot, self._entry(origin).slot)
                missing[inside], amounts[inside] = (part[steps[inside] - start] for part in stored)
        return missing, amounts
