"""Samplers that serve every anchor equally often."""

import numpy as np

from vstore.sample.samplers.base import Anchors, Keys, Sampler
from vstore.sample.samplers.draws import Draws
from vstore.sample.samplers.placement import Placement
from vstore.schema.values import Array


class RandomCrops(Sampler):
    """A crop depends on its anchor and not on its index, so that it survives any selection."""

    def __init__(self, anchors: Anchors, per_anchor: int, placement: Placement) -> None:
        self.anchors, self.per_anchor, self._placement = anchors, per_anchor, placement

    def keys(self, indices: Array, draws: Draws) -> Keys:
        anchors = self.anchors_of(indices)
        draws.identify(anchors.times, indices % self.per_anchor, *anchors.members.values())
        return Keys(anchors, self._placement.draw(draws))


class TiledCrops(Sampler):
    """The same crops for every anchor. All tiles of an anchor draw the same member."""

    def __init__(self, anchors: Anchors, corners: Array) -> None:
        self.anchors, self.per_anchor, self._corners = anchors, len(corners), corners

    def keys(self, indices: Array, draws: Draws) -> Keys:
        anchors = self.anchors_of(indices)
        draws.identify(anchors.times, *anchors.members.values())
        return Keys(anchors, np.asarray(self._corners[indices % self.per_anchor]))
