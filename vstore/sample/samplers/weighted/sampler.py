"""Turning indices into anchors and crops by their weights."""

from functools import cached_property

import numpy as np

from vstore.sample.samplers.base import Anchors, Indices, Keys, Sampler, as_array, pick
from vstore.sample.samplers.draws import Draws
from vstore.sample.samplers.weighted.weights import CropWeights
from vstore.schema.values import Array

_TRIES = 8
"""After so many dry crops, whole frames are read."""
_WIDTHS = (1, *(4**power for power in range(1, 31)))
"""An anchor may have no valid crop that is wet. Another is then drawn from so many strata."""


class Weighted(Sampler):
    """Draws crops by their weights. With `weight_by` it draws the anchors too, with replacement."""

    def __init__(
        self,
        anchors: Anchors,
        per_anchor: int,
        crop_weights: CropWeights,
        weights: Array,
        indices: Indices | None = None,
    ) -> None:
        self.anchors, self.per_anchor = anchors, per_anchor
        self._crop_weights, self._weights = crop_weights, weights
        self._indices = range(len(anchors) * per_anchor) if indices is None else indices

    def __len__(self) -> int:
        return len(self._indices)

    def anchors_of(self, indices: Array) -> Anchors:
        return super().anchors_of(pick(self._indices, indices))

    def take(self, indices: Indices) -> Sampler:
        if self._crop_weights.weight_by is None:
            return super().take(indices)
        if not isinstance(self._indices, range) or self._indices != range(super().__len__()):
            indices = pick(self._indices, as_array(indices))
        return Weighted(self.anchors, self.per_anchor, self._crop_weights, self._weights, indices)

    @cached_property
    def _strata(self) -> tuple[Array | None, Array, Array]:
        """Each index's rank in time, the anchors of all indices, and their cumulative weights."""
        indices, ranks = self._indices, None
        if isinstance(indices, range) and indices.step == 1:
            first, last = indices.start // self.per_anchor, (indices.stop - 1) // self.per_anchor
            edges = np.clip(
                np.arange(first, last + 2) * self.per_anchor, indices.start, indices.stop
            )
            rows, counts = np.arange(first, last + 1), np.diff(edges)
        else:
            indices = as_array(indices)
            ranks = np.argsort(np.argsort(indices, kind="stable"))
            rows, counts = np.unique(indices // self.per_anchor, return_counts=True)
        return ranks, rows, np.cumsum(self._weights[rows] * counts, dtype="f8")

    def keys(self, indices: Array, draws: Draws) -> Keys:
        items = np.arange(len(indices))
        if self._crop_weights.weight_by is None:
            anchors = self.anchors_of(indices)
            draws.identify(anchors.times, indices % self.per_anchor, *anchors.members.values())
            return Keys(anchors, self._crop_weights.draw(anchors, draws, items)[0])
        # Each index draws from its own stratum, so that neighbours stay neighbours in time.
        ranks, rows, totals = self._strata
        strata = indices if ranks is None else ranks[indices]
        draws.identify(pick(self._indices, indices), strata)

        chosen, weights = np.zeros(len(items), np.int64), self._crop_weights
        corners = np.zeros((len(items), weights.rank), np.int64)
        for attempt, most in enumerate((1,) * _TRIES + _WIDTHS):
            width = min(most, len(self))
            firsts = np.clip(strata[items] - width // 2, 0, len(self) - width)
            shares = (firsts + width * draws.random(items)) / len(self) * totals[-1]
            chosen[items] = rows[totals[:-1].searchsorted(shares, "right")]
            draw = weights.draw if attempt < _TRIES else weights.draw_by_reading
            corners[items], is_dry = draw(self.anchors[chosen[items]], draws, items)
            if not len(items := items[is_dry]):
                break
        return Keys(self.anchors[chosen], corners)
