"""How far an epoch can be shuffled while overlapping items still share decoded chunks."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vstore.read.archive import Archive, Read
from vstore.read.blocks import Key, Span
from vstore.read.cache import ENTRY_OVERHEAD, may_compress
from vstore.schema.layout import Layout

_CACHE_HEADROOM = 0.95
_FEWEST_STRETCHES = 4
_LONGEST_STRETCH_IN_REACHES = 8
_MOST_PROBES = 32
_PROBED_BYTES = 1 << 27
_SHARES_AN_OCTAVE = 4
_GOLDEN = (math.sqrt(5) - 1) / 2


@dataclass(frozen=True)
class Footprint:
    """How items move through some variables, in steps of their store."""

    fields: Archive
    names: Sequence[str]
    spans: Mapping[str, Span]
    """The whole region, within which crops may lie."""
    advance: float
    """From one index to the next."""
    length: float
    """From the first step that an item reads to its last, both included."""


class Grouping(NamedTuple):
    """Items are cut into stretches of `length`, and `together` of those are shuffled as one."""

    length: int
    together: int


UNIFORM = Grouping(1, 1)


@dataclass(frozen=True)
class _Demand:
    """The room in a cache that each item of a stretch takes, and what the first takes besides."""

    per_item: float
    per_stretch: float


def grouping_of(
    count: int, footprints: Sequence[Footprint], reads_of: Callable[[int], Sequence[Read]]
) -> Grouping:
    """It depends on the snapshots, the items and the sizes of the caches, and on nothing else."""
    by_cache: dict[Archive, list[Footprint]] = defaultdict(list)
    for footprint in footprints:
        by_cache[footprint.fields].append(footprint)
    limits = []
    for fields, own in by_cache.items():
        room, demands = _CACHE_HEADROOM * fields.cache_bytes, _demands(own)
        limit = _limit(count, room, demands, {})
        if limit and room:
            limit = _limit(count, room, demands, _cached_shares(fields, demands, count, reads_of))
        if limit and _grouping(*limit) != UNIFORM:
            limits.append(limit)
    if not limits:
        return UNIFORM
    joint = _grouping(max(shared for shared, _ in limits), min(held for _, held in limits))
    # Where no order suits all caches, the one with the least to spare decides.
    return joint if joint != UNIFORM else _grouping(*min(limits, key=lambda limit: limit[1]))


def _layout(fields: Archive, name: str) -> Layout:
    """Of the segment with the most steps."""
    entries = fields.snapshot.catalog.entries(fields.variables[name])
    return max(entries, key=lambda entry: entry.steps).layout


def _demands(footprints: Sequence[Footprint]) -> dict[str, _Demand]:
    """By variable, uncompressed. Streams of one variable pass through the same chunks."""
    demands: dict[str, _Demand] = {}
    for footprint in footprints:
        for name in footprint.names:
            layout = _layout(footprint.fields, name)
            sides = zip((footprint.spans[dim] for dim in layout.dims), layout.chunks, strict=True)
            chunks = math.prod(-(-stop // side) - start // side for (start, stop), side in sides)
            step_bytes = chunks * (layout.chunk_bytes + ENTRY_OVERHEAD) / layout.time_chunk
            reach = footprint.length + layout.time_chunk - 1
            new = min(abs(footprint.advance), reach)
            known = demands.get(name, _Demand(0, 0))
            demands[name] = _Demand(
                max(known.per_item, step_bytes * new),
                known.per_stretch + step_bytes * (reach - new),
            )
    return demands


def _limit(
    count: int, room: float, demands: Mapping[str, _Demand], shares: Mapping[str, float]
) -> tuple[float, float] | None:
    """In items: what a stretch needs besides its length, and what the cache holds.

    None if the order makes no difference, because items share nothing or all of them fit.
    """
    per_item = sum(d.per_item * shares.get(name, 1) for name, d in demands.items())
    per_stretch = sum(d.per_stretch * shares.get(name, 1) for name, d in demands.items())
    if not per_item or not per_stretch or count * per_item + per_stretch <= room:
        return None
    return per_stretch / per_item, room / per_item


def _grouping(shared: float, held: float) -> Grouping:
    reach = shared + 1
    for together in range(_FEWEST_STRETCHES, 0, -1):
        length = int(min(held / together - shared, _LONGEST_STRETCH_IN_REACHES * reach))
        if length >= (reach if together > 1 else 2):
            return Grouping(length, max(1, int(held / (length + shared))))
    return UNIFORM


def _cached_shares(
    fields: Archive,
    demands: Mapping[str, _Demand],
    count: int,
    reads_of: Callable[[int], Sequence[Read]],
) -> dict[str, float]:
    """The share of its size that each variable takes in the cache, by trying some chunks."""
    layouts = {name: _layout(fields, name) for name in demands}
    names = [name for name, layout in layouts.items() if may_compress(layout, None)]
    if not names:
        return {}
    probes = _PROBED_BYTES // sum(layouts[name].chunk_bytes for name in names)
    keys: dict[Key, str] = {}
    for number in range(1, min(max(probes, 1), _MOST_PROBES) + 1):
        # Golden steps spread evenly, and do not fall in with days or years.
        index = int(number * _GOLDEN % 1 * count)
        reads = {read.name: read for read in reads_of(index) if read.fields is fields}
        for name in (name for name in names if name in reads):
            if read_keys := [key for job in reads[name].jobs for key in job.keys]:
                keys[read_keys[int(number * math.sqrt(2) % 1 * len(read_keys))]] = name
    shares = defaultdict(list)
    arrays = fields.snapshot.catalog.arrays
    for key, size in zip(keys, fields.arrays.get().cached_bytes(list(keys)), strict=True):
        shares[keys[key]].append(size / (arrays[key[0]].layout.chunk_bytes + ENTRY_OVERHEAD))
    return {name: _rounded_up(float(np.mean(own))) for name, own in shares.items()}


def _rounded_up(share: float) -> float:
    """So that another release of LZ4 seldom means another order."""
    return math.pow(2, math.ceil(math.log2(share) * _SHARES_AN_OCTAVE) / _SHARES_AN_OCTAVE)
