"""Judging crops by the stored tile summaries, without reading data."""

from dataclasses import dataclass

import numpy as np

from vstore.read.blocks import Span
from vstore.schema.statistics import tile_size
from vstore.schema.values import Array
from vstore.stats.stored import StoredStats


@dataclass(frozen=True)
class _Side:
    """Along one dimension: where crops may start, and the share of each tile that each covers."""

    origins: Array
    cover: Array

    @classmethod
    def of(cls, span: Span, crop: int, length: int, tile: int) -> "_Side":
        low, last = span[0], span[1] - crop
        origins = np.unique([low, *range(-(-low // tile) * tile, last, tile), last])
        starts = np.arange(0, length, tile)
        stops = np.minimum(starts + tile, length)
        overlap = np.minimum(origins[:, None] + crop, stops) - np.maximum(origins[:, None], starts)
        return cls(origins, np.maximum(overlap, 0) / (stops - starts))


class CropJudge:
    """Considers the crops that start at a tile's corner or touch the region's edge."""

    def __init__(
        self,
        stats: StoredStats,
        shape: tuple[int, ...],
        spans: tuple[Span, Span],
        crop: tuple[int, int],
    ) -> None:
        self._stats, self._cells = stats, crop[0] * crop[1]
        self._down, self._across = (
            _Side.of(span, side, length, tile_size(shape))
            for span, side, length in zip(spans, crop, shape[-2:], strict=True)
        )

    def weights(self, steps: Array, min_valid: float, by_amount: bool) -> Array:
        """For each line of `steps`, each crop's weight: zero if too little of it may be valid."""
        distinct, where = np.unique(steps, return_inverse=True)
        missing, amounts = (
            part[where.reshape(steps.shape)].mean(axis=1, dtype="f8")
            for part in self._stats.tiles(distinct)
        )
        # All missing cells of a touched tile count, so the share is never overstated.
        lacking = (self._down.cover > 0) @ missing @ (self._across.cover > 0).T
        allowed = np.maximum(1 - lacking / self._cells, 0) >= min_valid - 1e-9
        amount = self._down.cover @ amounts @ self._across.cover.T if by_amount else 1.0
        weights: Array = (allowed * amount).reshape(len(steps), -1)
        return weights

    def draw(self, weights: Array, rng: np.random.Generator) -> tuple[int, int]:
        chosen = int(rng.choice(len(weights), p=weights / weights.sum()))
        down, across = divmod(chosen, len(self._across.origins))
        return int(self._down.origins[down]), int(self._across.origins[across])
