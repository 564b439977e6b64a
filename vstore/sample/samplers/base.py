"""What every sampler does: it turns indices into keys, a batch at a time."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vstore.sample.samplers.draws import Draws, Rows
from vstore.schema.values import Array

type Indices = range | Array


def as_array(indices: Indices) -> Array:
    if isinstance(indices, range):
        return np.arange(indices.start, indices.stop, indices.step)
    return indices


def pick(indices: Indices, positions: Array) -> Array:
    """`indices[positions]`, without making an array of a range."""
    if isinstance(indices, range):
        return np.asarray(indices.start + indices.step * positions)
    return np.asarray(indices[positions])


@dataclass(frozen=True, eq=False)
class Anchors:
    """The instants that make samples. With `member="each"`, an instant comes once for each."""

    times: Array
    """Microseconds since 1970."""
    members: dict[str, Array]
    """For the streams whose member is fixed: its index along the store's dimension."""

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, rows: Rows) -> "Anchors":
        return Anchors(self.times[rows], {name: own[rows] for name, own in self.members.items()})

    def find(self, others: "Anchors") -> Array:
        """The row of each of the others, or -1. These must be in order, as a sampler's are."""
        if not len(self):
            return np.full(len(others), -1)
        rows = np.searchsorted(self.times, others.times)
        is_there = self.times.take(rows, mode="clip") == others.times
        if self.members:
            own = np.searchsorted(self.times, self.times)
            for name, members in self.members.items():
                count = max(members.max(), others.members[name].max(initial=0)) + 1
                own, rows = own * count + members, rows * count + others.members[name]
            wanted, rows = rows, np.searchsorted(own, rows)
            is_there &= own.take(rows, mode="clip") == wanted
        return np.where(is_there, rows, -1)


class Keys(NamedTuple):
    """All that a sampler decides about some items."""

    anchors: Anchors
    corners: Array
    """Where the crops start on the first stream's grid, as (item, dimension)."""


class Sampler(ABC):
    """Has `per_anchor` neighbouring indices for each of its anchors."""

    anchors: Anchors
    per_anchor: int

    def __len__(self) -> int:
        return len(self.anchors) * self.per_anchor

    @abstractmethod
    def keys(self, indices: Array, draws: Draws) -> Keys:
        """Calls `draws.identify` before it draws. Any thread may call it."""

    def anchors_of(self, indices: Array) -> Anchors:
        """The anchors that indices stand for. A weighted sampler may draw another."""
        return self.anchors[indices // self.per_anchor]

    def take(self, indices: Indices) -> "Sampler":
        """Some indices, in any order and with repeats. None may draw an anchor of the others."""
        return Subset(self, indices)


class Subset(Sampler):
    """Some items of another sampler, which keep their crops and their members."""

    def __init__(self, whole: Sampler, indices: Indices) -> None:
        self._whole, self._indices = whole, indices
        self.anchors, self.per_anchor = whole.anchors, whole.per_anchor

    def __len__(self) -> int:
        return len(self._indices)

    def keys(self, indices: Array, draws: Draws) -> Keys:
        return self._whole.keys(pick(self._indices, indices), draws)

    def anchors_of(self, indices: Array) -> Anchors:
        return self._whole.anchors_of(pick(self._indices, indices))
