"""How far an epoch can be shuffled while overlapping items still share decoded chunks."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from vstore.errors import SourceError, UsageError, unknown_name
from vstore.read.archive import Archive, Span
from vstore.read.cache import ENTRY_OVERHEAD
from vstore.read.plan import ChunkPlan
from vstore.read.tiles import may_compress
from vstore.schema.layout import Layout
from vstore.schema.values import Array

type Mixing = Literal["cache", "full"]
type _Planner = Callable[[Array], Mapping[Archive, ChunkPlan]]

_CACHE_HEADROOM = 0.95
_FEWEST_STRETCHES = 4
_LONGEST_STRETCH_IN_REACHES = 8
_MOST_CROPS_IN_A_ROW = 16
_LEAST_HIT_RATE = 0.2
_PROBES_FOR_AN_ORDER, _PROBES_FOR_A_HINT = 32, 4
_PROBED_BYTES = 1 << 27
_SHARES_AN_OCTAVE = 4
_GOLDEN = (math.sqrt(5) - 1) / 2


def checked_mixing(mixing: Mixing) -> Mixing:
    if mixing not in ("cache", "full"):
        raise UsageError(unknown_name("mixing", mixing, ["cache", "full"]))
    return mixing


def ranks_of(numbers: Array) -> Array:
    """Replace each number by how many distinct ones are smaller."""
    rises = np.diff(numbers, prepend=numbers[:1])
    if (rises < 0).any():
        return np.unique(numbers, return_inverse=True)[1]
    return np.cumsum(rises > 0)


@dataclass(frozen=True)
class Footprint:
    """How items move through some variables, in steps of their archive."""

    archive: Archive
    names: Sequence[str]
    spans: Mapping[str, Span]
    """The whole region, within which crops may lie."""
    advance: float
    """The typical distance from one window to the next, however many items each has."""
    length: float
    """From the first step that an item reads to its last, both included."""


@dataclass(frozen=True)
class Locality:
    """Which items read the same chunks."""

    footprints: Sequence[Footprint]
    """One for each box of variables along time. A concatenation lists those of all its parts."""
    windows: Array | None = None
    """An integer for each item, equal for the crops of one window and rising with time.

    The items need not be sorted by it, and each part of a concatenation has a range of its own.
    None means that each item is a window of its own and that they are in order.
    """
    whole_windows: bool = False
    """Whether an unshuffled epoch gives all items of a window to one rank, as tiles need."""

    def window_numbers(self, total: int) -> Array:
        """Number the windows from 0, and give the number of each of the `total` items."""
        return np.arange(total) if self.windows is None else ranks_of(self.windows)


class Grouping(NamedTuple):
    """Time is cut into stretches of `length`, and `together` of those are shuffled as one."""

    length: int
    together: int
    by_window: bool = False
    """Whether `length` counts windows, and not indices."""


UNIFORM = Grouping(1, 1)


class CacheUse(NamedTuple):
    """An order that suits the caches, and whether each archive's cache can hit under it."""

    grouping: Grouping
    can_hit: tuple[bool, ...]


class _Demand(NamedTuple):
    """The bytes that each window of a stretch adds to a cache, and what the first takes besides."""

    per_window: float
    per_stretch: float


class _Capacity(NamedTuple):
    """A cache, measured in the windows of a stretch."""

    overlap: float
    """What a stretch takes besides its length."""
    held: float

    def share_of(self, windows: int) -> float:
        return self.held / (windows + self.overlap)

    def reuses(self, crops: float) -> bool:
        """Whether neighbouring items share chunks, and enough of those stay for the next item."""
        return (self.overlap > 0 or crops > 1) and self.share_of(1) >= 0.5


_UNLIMITED = _Capacity(0, math.inf)


def cache_use(
    total: int,
    locality: Locality,
    archives: Sequence[Archive],
    plan: _Planner,
    mixing: Mixing | None,
) -> CacheUse:
    """Choose the order of `total` items; a `mixing` of None stands for no shuffle.

    The result depends on the snapshots, the items and the sizes of the caches, and on nothing else.
    """
    windows = total if locality.windows is None else int(ranks_of(locality.windows).max()) + 1
    crops = total / windows
    capacities = []
    for archive in archives:
        demands = _demands([own for own in locality.footprints if own.archive is archive])
        room = _room(archive, demands)
        capacity = _capacity(room, demands, {})
        is_enough = capacity.share_of(windows) >= 1 or (not mixing and capacity.reuses(crops))
        if room and not is_enough:
            decides_order = bool(mixing) and (
                crops > 1 or (mixing == "cache" and capacity.overlap > 0)
            )
            shares = _cached_shares(archive, list(demands), total, plan, decides_order)
            capacity = _capacity(room, demands, shares)
        capacities.append(capacity)
    too_small = [own for own in capacities if own.share_of(windows) < 1]
    grouping = _grouping(too_small, crops, mixing) if mixing else UNIFORM
    # Crops that come in a row are read together, so they need no cache to share a decode.
    keeps_neighbours = not mixing or grouping[:2] != (1, 1)
    hits = [
        own.share_of(windows) >= _LEAST_HIT_RATE or (keeps_neighbours and own.reuses(crops))
        for own in capacities
    ]
    if grouping != UNIFORM:
        grouping = grouping._replace(by_window=locality.windows is not None)
    return CacheUse(grouping, tuple(hits))


def _grouping(too_small: Sequence[_Capacity], crops: float, mixing: Mixing) -> Grouping:
    """The order for those caches that cannot hold the whole epoch."""
    suited = [own for own in too_small if own.overlap and _stretches(own) != UNIFORM]
    if mixing == "cache" and suited:
        tightest = min(suited, key=lambda own: own.held)
        joint = _stretches(_Capacity(max(own.overlap for own in suited), tightest.held))
        # Where no order suits all caches, the one with the least to spare decides.
        return joint if joint != UNIFORM else _stretches(tightest)
    if crops == 1 or not too_small:
        return UNIFORM
    held = int(min(own.held / (1 + own.overlap) for own in too_small))
    # Mixing the crops of several windows costs a copy in the cache, but makes better batches.
    mixes = held >= _FEWEST_STRETCHES and (mixing == "cache" or crops > _MOST_CROPS_IN_A_ROW)
    return Grouping(1, held if mixes else 1, by_window=True)


def _stretches(capacity: _Capacity) -> Grouping:
    overlap, held = capacity
    reach = overlap + 1
    for together in range(_FEWEST_STRETCHES, 0, -1):
        length = int(min(held / together - overlap, _LONGEST_STRETCH_IN_REACHES * reach))
        if length >= (max(reach, 2) if together > 1 else 2):
            return Grouping(length, max(1, int(held / (length + overlap))))
    return UNIFORM


def _layout(archive: Archive, name: str) -> Layout:
    """The layout of the segment with the most steps."""
    entries = archive.snapshot.catalog.entries(archive.variables[name])
    return max(entries, key=lambda entry: entry.steps).layout


def _demands(footprints: Sequence[Footprint]) -> dict[str, _Demand]:
    """By variable, uncompressed. Streams of one variable pass through the same chunks."""
    boxes: dict[str, dict[object, _Demand]] = defaultdict(dict)
    for footprint in footprints:
        for name in footprint.names:
            layout = _layout(footprint.archive, name)
            box = tuple(footprint.spans[dim] for dim in layout.dims)
            sides = zip(box, layout.chunks, strict=True)
            chunks = math.prod(-(-stop // side) - start // side for (start, stop), side in sides)
            step_bytes = chunks * (layout.chunk_bytes + ENTRY_OVERHEAD) / layout.time_chunk
            reach = footprint.length + layout.time_chunk - 1
            new = min(abs(footprint.advance), reach)
            demand = _Demand(step_bytes * new, step_bytes * (reach - new))
            # The parts of a concatenation repeat a box, and a stretch lies in only one of them.
            boxes[name][box] = _Demand(*map(max, demand, boxes[name].get(box, demand)))
    return {
        name: _Demand(
            max(demand.per_window for demand in own.values()),
            sum(demand.per_stretch for demand in own.values()),
        )
        for name, own in boxes.items()
    }


def _room(archive: Archive, demands: Mapping[str, _Demand]) -> float:
    """The default cache grows where chunks span several steps."""
    if any(_layout(archive, name).time_chunk > 1 for name in demands):
        return _CACHE_HEADROOM * archive.cache_for(int(sum(map(sum, demands.values()))))
    return _CACHE_HEADROOM * archive.cache_bytes


def _capacity(
    room: float, demands: Mapping[str, _Demand], shares: Mapping[str, float]
) -> _Capacity:
    per_window = sum(own.per_window * shares.get(name, 1) for name, own in demands.items())
    per_stretch = sum(own.per_stretch * shares.get(name, 1) for name, own in demands.items())
    if per_window:
        return _Capacity(per_stretch / per_window, room / per_window)
    # All windows read the same chunks.
    return _UNLIMITED if per_stretch <= room else _Capacity(0, 0)


def _cached_shares(
    archive: Archive, names: Sequence[str], total: int, plan: _Planner, decides_order: bool
) -> dict[str, float]:
    """The share of its size that each variable takes in the cache, found by trying some chunks."""
    layouts = [_layout(archive, name) for name in names]
    nbytes = sum(layout.chunk_bytes for layout in layouts if may_compress(layout, None))
    if not nbytes:
        return {}
    most = _PROBES_FOR_AN_ORDER if decides_order else _PROBES_FOR_A_HINT
    probes = max(1, min(_PROBED_BYTES // nbytes * most // _PROBES_FOR_AN_ORDER, most))
    # Golden steps spread evenly, and do not fall in with days or years.
    chunks = plan((np.arange(1, probes + 1) * _GOLDEN % 1 * total).astype(np.int64))
    if archive not in chunks:
        return {}
    try:
        shares = archive.executor.cached_shares(chunks[archive], probes)
    except SourceError:
        if decides_order:
            raise
        # The error is raised again when the batch that needs this file is due.
        return {}
    return {name: _rounded_up(share) for name, share in shares.items()}


def _rounded_up(share: float) -> float:
    """Coarse steps keep another release of LZ4 from changing the order."""
    return math.pow(2, math.ceil(math.log2(share) * _SHARES_AN_OCTAVE) / _SHARES_AN_OCTAVE)
