"""The weights of anchors, and drawing crops by theirs."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from vstore.errors import UsageError, unknown_name
from vstore.processes.parallel import ThreadPool
from vstore.processes.progress import tracked
from vstore.sample.samplers.base import Anchors
from vstore.sample.samplers.draws import Draws
from vstore.sample.samplers.placement import Placement
from vstore.sample.samplers.weighted.amounts import (
    Proposals,
    anchor_amounts,
    choose,
    crop_amounts,
    is_surely_wet,
    rough_amounts,
)
from vstore.sample.samplers.weighted.inputs import (
    ComputedInput,
    FrameFields,
    StoredInput,
    SummarisedInput,
)
from vstore.sample.samplers.weighted.validity import Kinds, Validity, ValidShares, batches
from vstore.sample.streams.stream import Stream
from vstore.schema.values import Array
from vstore.stats.hashing import GOLDEN, distinct_rows, mixed

_MOST_ANCHORS, _MOST_NUMBERS = 1 << 14, 1 << 24
"""Of those that are weighed at once, and in their summaries."""
_BATCHES_AT_ONCE, _MOST_THREADS = 4, 2
"""One thread waits for summaries while another weighs."""
_MOST_TILES = 1 << 26
"""Where anchors times tiles are more, anchors are weighed roughly, which is far quicker."""
_CANDIDATES = (4, 16, 64, 256, 1024)
"""The crops that are tried in each round, before all crops of an anchor are judged."""


class CropWeights:
    """Weighs each crop of an anchor: by 0 if it is below `min_valid`, else by 1 or by its amount.

    `min_valid` holds for each variable of the streams on the first one's grid, and for each member
    that may be drawn.
    """

    def __init__(
        self,
        streams: Mapping[str, Stream],
        placement: Placement,
        min_valid: float,
        weight_by: str | None,
    ) -> None:
        self._settings = streams, placement, min_valid, weight_by
        self._min_valid, self.weight_by, self._placement = min_valid, weight_by, placement
        # The order reaches the draws, and YAML writers reorder the streams of a config.
        names = sorted(placement.sides.keys() & streams.keys())
        inputs = [(name, own) for name in names for own in streams[name].inputs]
        timed = {own.name for _, own in inputs if own.stored is None or own.stored.is_timed}
        if weight_by is not None and weight_by not in timed:
            kind = "variable for weight_by, among those on the first stream's grid,"
            raise UsageError(unknown_name(kind, weight_by, timed))
        self._sources: list[SummarisedInput] = [
            StoredInput(name, streams[name], own, placement)
            if own.stored
            else ComputedInput(
                name, streams[name], own, placement, is_weighed=own.name == weight_by
            )
            for name, own in inputs
            if min_valid or own.name == weight_by
        ]
        self._validity = Validity(self._sources, placement, min_valid)
        self.rank = len(placement.corners)

    def __reduce__(self) -> tuple[Any, ...]:
        return CropWeights, self._settings

    def _look_up(self, anchors: Anchors) -> tuple[Kinds, list[FrameFields], int]:
        """What `min_valid` goes by, what `weight_by` does, and the numbers that they hold."""
        frames = [own for source in self._sources for own in source.frames(anchors)]
        kinds = Kinds(frames if self._min_valid else [], len(anchors))
        size = sum(own.places.size + len(own.fields) * self._tiles for own in frames)
        return kinds, [own for own in frames if own.source.name == self.weight_by], size

    @cached_property
    def _tiles(self) -> int:
        """The most tiles that a field has."""
        return max([1, *(math.prod(source.summaries.tiling.tiles) for source in self._sources)])

    @cached_property
    def _is_whole_grid(self) -> bool:
        """If so, there is one crop, and an anchor's weight shows that it is wet."""
        sweeps = [s for own in self._sources if own.name == self.weight_by for s in own.sweeps]
        return self._validity.blocks.cells == 1 and all(s.size == s.length for s in sweeps)

    def of_anchors(self, anchors: Anchors) -> Array:
        """The sum of the weights of each anchor's crops, or without `weight_by` 1 if it has any."""
        weights, shares = np.zeros(len(anchors), "f4"), ValidShares(self._validity)
        is_long = len(anchors) * self._tiles > _MOST_TILES
        sizes: list[int] = []

        def weigh(rows: slice) -> None:
            kinds, weighed, size = self._look_up(anchors[rows])
            valid = shares.of(kinds, refine=not is_long and self.weight_by is not None)
            if self.weight_by is None:
                weights[rows] = valid.reshape(len(valid), -1).any(axis=1)[kinds.of_anchor]
            elif is_long:
                weights[rows] = rough_amounts(weighed, self._validity, valid, kinds)
            else:
                for frames in weighed:
                    weights[rows] += anchor_amounts(frames, self._validity, valid, kinds)
            sizes.append(size)

        # Only a long archive is weighed in threads: which shares are refined depends on the order.
        at, length, count = 0, 16, _BATCHES_AT_ONCE if is_long else 1
        threads = min(stream.archive.executor.threads for stream in self._settings[0].values())
        pool = ThreadPool(min(threads, _MOST_THREADS))
        try:
            for done in tracked(np.linspace(0, len(anchors), 101)[1:], 100, "Weighing"):
                while at < done:
                    starts = range(at, len(anchors), length)[:count]
                    pool.run([partial(weigh, slice(s, s + length)) for s in starts], _MOST_NUMBERS)
                    # How many anchors fit memory shows only by what these took.
                    at, fitting = starts[-1] + length, _MOST_NUMBERS * length // (max(sizes) + 1)
                    length = max(1, min(fitting, 4 * length, _MOST_ANCHORS))
                    sizes.clear()
        finally:
            pool.close(join=True)
        return weights

    def nothing_left(self) -> UsageError:
        needs = f" and any positive {self.weight_by}" if self.weight_by else ""
        lacking = ", ".join(self._validity.lacking)
        cause = f" Values are lacking in {lacking}." if lacking else ""
        return UsageError(
            f"No sample has a crop with a valid share of {self._min_valid}{needs}."
            f"{cause} Lower min_valid, or choose a smaller crop."
        )

    def draw(self, anchors: Anchors, draws: Draws, items: Array) -> tuple[Array, Array]:
        """A corner for each anchor by the weights of its crops, and whether that crop is dry.

        `items` are the anchors' rows in `draws`.
        """
        validity, is_dry = self._validity, np.zeros(len(anchors), bool)
        corners = np.zeros((len(anchors), self.rank), np.int64)
        shares = draws.random(items) if self._placement.crop else np.zeros(len(items))
        if self._is_whole_grid:
            return corners + validity.lowest, is_dry
        for rows in batches(np.arange(len(anchors)), 16 * self._tiles):
            kinds, weighed, _ = self._look_up(own := anchors[rows])
            if validity.blocks.cells > 1:
                corners[rows] = self._corners(kinds, weighed, shares[rows])
            if weighed:
                is_dry[rows] = self._is_dry(weighed, own, corners[rows])
        return corners + validity.lowest, is_dry

    def draw_by_reading(self, anchors: Anchors, draws: Draws, items: Array) -> tuple[Array, Array]:
        """Like `draw`, but from the whole frames. A crop is dry only if all valid ones are."""
        validity, shares = self._validity, draws.random(items)
        corners = np.zeros((len(anchors), self.rank), np.int64)
        is_dry = np.zeros(len(anchors), bool)
        lines = np.stack([anchors.times, *anchors.members.values()], axis=1)
        numbers = distinct_rows(lines, {})
        for number in range(numbers.max() + 1):
            rows = np.flatnonzero(numbers == number)
            kinds, weighed, _ = self._look_up(anchor := anchors[rows[:1]])
            valid = validity.exact(kinds, np.zeros(1, np.int64))
            sources = dict.fromkeys(frames.source for frames in weighed)
            weights = valid * sum(source.read_crop_amounts(anchor) for source in sources)
            is_dry[rows] = not weights.any()
            totals = (weights if weights.any() else valid).cumsum()
            chosen = totals[:-1].searchsorted(shares[rows] * totals[-1], "right")
            corners[rows] = np.transpose(np.unravel_index(chosen, valid.shape))[:, 1:]
        return corners + validity.lowest, is_dry

    def _is_dry(self, weighed: Sequence[FrameFields], anchors: Anchors, corners: Array) -> Array:
        """A crop that has only parts of wet patches is read. Its item needs those chunks anyway."""
        is_dry = np.full(len(anchors), all(own.source.is_readable(anchors) for own in weighed))
        for frames in weighed:
            if is_dry.any():
                is_dry &= ~is_surely_wet(frames, corners)
        corners = corners + self._validity.lowest
        for source in dict.fromkeys(frames.source for frames in weighed):
            for rows in batches(np.flatnonzero(is_dry), 16 * source.crop_cells):
                is_dry[rows] = ~source.read_is_wet(anchors[rows], corners[rows])
        return is_dry

    def _corners(self, kinds: Kinds, weighed: Sequence[FrameFields], shares: Array) -> Array:
        """Try crops until one is valid. On a small grid it is quicker to judge them all."""
        validity = self._validity
        corners = np.zeros((len(shares), self.rank), np.int64)
        rows, seeds = np.arange(len(shares)), shares.view("u8")
        for count in _CANDIDATES if validity.blocks.tile > 1 else ():
            is_left = np.ones(len(shares), bool)
            for some in batches(rows, count * self._tiles):
                candidates, is_open = self._candidates(weighed, some, seeds[some], count)
                found = validity.first_valid(kinds, some, candidates, is_open)
                corners[some], is_left[some] = candidates[np.arange(len(some)), found], found < 0
            if not len(rows := rows[is_left[rows]]):
                return corners
        for some in batches(rows, 4 * validity.cells):
            numbers, places = np.unique(kinds.of_anchor[some], return_inverse=True)
            weights = valid = validity.exact(kinds, numbers)[places]
            if weighed:
                weights = valid * sum(crop_amounts(frames, some) for frames in weighed)
                # An anchor's weight goes by tiles, whose rain may lie just outside the valid crops.
                is_dry = ~weights.reshape(len(some), -1).any(axis=1)
                weights[is_dry] = valid[is_dry]
            chosen = choose(weights.reshape(len(some), -1), shares[some])
            corners[some] = np.stack(np.unravel_index(chosen, validity.blocks.shape), axis=1)
        return corners

    @cached_property
    def _proposals(self) -> dict[SummarisedInput, Proposals]:
        return {own: Proposals(own) for own in self._sources if own.name == self.weight_by}

    def _candidates(
        self, weighed: Sequence[FrameFields], rows: Array, seeds: Array, count: int
    ) -> tuple[Array, Array]:
        """Corners as (anchor, candidate, dimension), valid or not; and which of them are any."""
        shape = self._validity.blocks.shape
        counters = np.arange((len(shape) + 3) * count, dtype="u8").reshape(-1, 1, count)
        shares = (mixed(mixed(seeds + count)[:, None] + counters * GOLDEN) >> 11) * 2.0**-53
        corners = np.moveaxis(shares[3:], 0, -1) * shape
        corners, is_open = corners.astype(np.int64), np.ones((len(rows), count), bool)
        if not weighed:
            return corners, is_open
        weights = [self._proposals[frames.source].tile_weights(frames, rows) for frames in weighed]
        tiles = choose(np.concatenate(weights, axis=1)[:, None], shares[0])
        for frames, own in zip(weighed, weights, strict=True):
            places = np.nonzero((tiles >= 0) & (tiles < own.shape[1]))
            if len(places[0]):
                wanted = [1, 2, *(3 + sweep.axis for sweep in frames.source.sweeps)]
                numbers, out = [shares[at][places] for at in wanted], corners[places]
                is_open[places] = self._proposals[frames.source].corners(
                    frames, rows[places[0]], tiles[places], numbers, out
                )
                corners[places] = out
            tiles = tiles - own.shape[1]
        return corners, is_open
