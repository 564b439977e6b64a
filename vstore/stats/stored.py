"""Statistics for any period, from the summaries in the store: no data is read."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from vstore.errors import UsageError, VstoreError
from vstore.read.archive import Archive
from vstore.read.blocks import Span
from vstore.schema import statistics
from vstore.schema.catalog import ROOT_SLOT, STATS, decode_record, slot_key
from vstore.schema.statistics import BlockEntry, BlockStats, StatsIndex
from vstore.schema.values import Array
from vstore.stats.scaling import Scaling
from vstore.storage.snapshot import Snapshot


@dataclass(frozen=True)
class Stats:
    """Statistics of all finite values of a variable in a period, as `Reader.stats` gives them.

    Attributes
    ----------
    mean, std, min, max
        `std` is the population's. With a `count` of 0, all four are NaN.
    count
        The number of values.
    levels
        The same figures as arrays over the dimensions of levels, if there are any. Leads and
        members are no levels: the figures are over all of them.

    Examples
    --------
    >>> rain = vstore.Reader("radklim.icechunk").stats()["RR"]
    >>> rain.min, rain.levels
    (0.0, None)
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


@dataclass(frozen=True, eq=False)
class Tiles:
    """For the fields at `places`: (field, *tiles), and the range of the values at their steps."""

    places: slice
    missing: Array
    amounts: Array
    least: Array
    greatest: Array


@lru_cache(maxsize=4)
def stats_index(snapshot: Snapshot) -> StatsIndex:
    (data,) = snapshot.get([slot_key(STATS, ROOT_SLOT)])
    return decode_record(data, StatsIndex) if data else StatsIndex()


@lru_cache(maxsize=64)
def _block(snapshot: Snapshot, slot: int) -> BlockStats:
    return snapshot.record(STATS, slot, BlockStats)


@lru_cache(maxsize=16)
def _unpacked(snapshot: Snapshot, slot: int) -> tuple[Array, Array, Array]:
    block = _block(snapshot, slot)
    assert block.missing is not None
    assert block.amounts is not None
    return block.moments.unpack(), block.missing.unpack(), block.amounts.unpack()


class StoredStats:
    """The summaries of one variable."""

    def __init__(self, group: Archive, name: str) -> None:
        snapshot, variable = group.snapshot, group.variables[name]
        if variable.origins is None or not snapshot.catalog.is_field(variable):
            raise UsageError(f"{name} is no numeric field along time, so it has no statistics.")
        self._snapshot, self._name, self._variable = snapshot, name, variable
        self._blocks = statistics.filed_blocks(snapshot.catalog, group.group, variable)
        self._dimensions = group.dimensions(name)
        self._sizes = dict(zip(variable.dims, variable.shape, strict=True))

    def _entry(self, key: int) -> BlockEntry:
        if self._snapshot.address.source is None and key not in stats_index(self._snapshot).blocks:
            stats_index.cache_clear()  # A copy has no snapshots: it gains statistics in place.
        blocks = stats_index(self._snapshot).blocks
        if key not in blocks:
            state = "do not cover new or changed steps" if blocks else "have not been computed"
            raise VstoreError(
                f"The statistics of {self._name} {state}. "
                f"Run `vstore stats {self._snapshot.address.store}`, then open the store again."
            )
        return blocks[key]

    def _overlapping(self, first: int, stop: int) -> list[list[int]]:
        starts, counts = self._blocks[:, 0], self._blocks[:, 1]
        return list(self._blocks[(starts < stop) & (starts + counts > first)].tolist())

    def between(self, first: int, stop: int) -> Stats:
        shape = [self._sizes[dim] for dim in self._dimensions.levels]
        parts = [np.empty((0, math.prod(shape), 5))]
        for start, count, key in self._overlapping(first, stop):
            entry = self._entry(key)
            if first <= start and start + count <= stop:
                parts.append(entry.total.unpack()[None])
            else:
                moments = _block(self._snapshot, entry.slot).moments.unpack()
                parts.append(moments[max(first - start, 0) : stop - start])
        by_level = statistics.joined(np.concatenate(parts))
        levels = Stats.of(by_level.reshape(*shape, 5)) if shape else None
        return Stats.of(statistics.joined(by_level), levels)

    def scaling(self, steps: range) -> Scaling:
        """What normalises by the figures of these steps."""
        levels = self._dimensions.levels
        shape = [size if dim in levels else 1 for dim, size in self._sizes.items()]
        stats = self.between(steps.start, steps.stop)
        figures = stats.levels or stats
        # A constant or empty field is not divided by zero.
        mean, spread = np.nan_to_num([figures.mean]), np.where(figures.std > 0, figures.std, 1.0)
        return Scaling(self._variable.dims, mean.reshape(shape), spread.reshape(shape))

    def tiles(self, steps: Array, leads: Array, box: Mapping[str, Span]) -> Iterator[Tiles]:
        """Block by block, for fields in rising order of steps; averaged over a box of the layers.

        Fields are passed over if their summary has no tiles on the variable's grid.
        """
        grid, dims = self._dimensions.grid, self._variable.dims
        layers = [dim for dim in dims if dim not in grid]
        for start, count, key in self._overlapping(steps[0], steps[-1] + 1):
            places = slice(*np.searchsorted(steps, [start, start + count]))
            if places.start == places.stop:
                continue
            slot, own = self._entry(key).slot, steps[places] - start
            is_layered = _block(self._snapshot, slot).is_layered
            if not is_layered and (len(grid) != 2 or dims[-2:] != grid):
                continue
            moments, missing, amounts = _unpacked(self._snapshot, slot)
            if is_layered:
                missing, amounts = (
                    self._averaged(part, own, leads[places], layers, box)
                    for part in (missing, amounts)
                )
            else:
                # Only the mean of all layers is known: the box may hold all that they lack.
                share = math.prod((box[d][1] - box[d][0]) / self._sizes[d] for d in layers)
                missing, amounts = missing[own] / share, amounts[own]
            least = np.fmin.reduce(moments[own, :, statistics.LEAST], axis=1)
            greatest = np.fmax.reduce(moments[own, :, statistics.GREATEST], axis=1)
            yield Tiles(places, missing, amounts, least, greatest)

    def _averaged(
        self, tiles: Array, steps: Array, leads: Array, layers: list[str], box: Mapping[str, Span]
    ) -> Array:
        lead = self._dimensions.lead
        others = [dim for dim in layers if dim != lead]
        tiles = np.moveaxis(tiles, layers.index(lead) + 1, 1) if lead else tiles[:, None]
        cut = (
            slice(*box[dim]) if size > 1 else slice(None)
            for dim, size in zip(others, tiles.shape[2:], strict=False)
        )
        taken = tiles[(steps, np.minimum(leads, tiles.shape[1] - 1), *cut)]
        means: Array = taken.mean(axis=tuple(range(1, len(others) + 1)))
        return means


def stored_scaling(group: Archive, name: str, period: Any) -> Scaling:
    """For the `normalize` of a reader or a stream: True, or the training period."""
    period = (None, None) if period is True else period
    if not isinstance(period, tuple | list) or len(period) != 2:
        raise UsageError(
            f"normalize takes the (start, end) of the training period, not {period!r}."
        )
    stored, steps = StoredStats(group, name), group.step_range(*period)
    if not stored.between(steps.start, steps.stop).count:
        raise UsageError(
            f"{name} has no value from {period[0] or 'the start'} to {period[1] or 'the end'} to "
            "normalise by. Choose another period, or other variables."
        )
    return stored.scaling(steps)
