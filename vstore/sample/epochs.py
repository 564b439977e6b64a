"""The order of an epoch, each rank's share of it, and how passes are counted."""

from typing import NamedTuple

import numpy as np

from vstore.errors import UsageError
from vstore.read.archive import whole_number
from vstore.sample.locality import UNIFORM, Grouping, Locality, ranks_of
from vstore.schema.values import Array


class PassCount(NamedTuple):
    """What decides the order of a pass.

    One rank may look at a batch while the others do not. Their shares stay disjoint, because only
    finished passes and `set_epoch` deal the items out anew.
    """

    epoch: int
    """Counts every pass, and fixes the random crops."""
    deal: int
    """Counts finished passes, and fixes which items a rank gets."""
    reshuffles: int
    """Counts the passes broken off since the last deal, and fixes the order within a share."""

    @classmethod
    def at(cls, epoch: int) -> "PassCount":
        epoch = whole_number(epoch, "epoch", 0)
        return cls(epoch, epoch, 0)

    def begun(self) -> "PassCount":
        """The count of the next pass, once this one has begun."""
        return PassCount(self.epoch + 1, self.deal, self.reshuffles + 1)

    def dealt_anew(self) -> "PassCount":
        """The count of the next pass, once the one before it has finished."""
        return PassCount(self.epoch, self.deal + 1, 0)


def shuffled_order(windows: Array, grouping: Grouping, rng: np.random.Generator) -> Array:
    """Cut the windows into stretches, deal those into groups at random, and shuffle each group.

    `windows` numbers each item's window from 0. Saved states depend on the sequence of draws.
    """
    if grouping == UNIFORM or not len(windows):
        return rng.permutation(len(windows))
    # The cuts move with every epoch.
    stretch = (windows + rng.integers(grouping.length)) // grouping.length
    stretches = int(stretch.max()) + 1
    # The groups have one size, since a small last one would be badly mixed.
    group = rng.permutation(stretches)[stretch] * -(-stretches // grouping.together) // stretches
    mixed = rng.permutation(len(windows))
    order: Array = mixed[np.argsort(group[mixed], kind="stable")]
    return order


def shuffled_share(
    locality: Locality, total: int, grouping: Grouping, seed: int, count: PassCount, share: slice
) -> Array:
    """The indices that one rank serves of `total` items, in their order."""
    windows = locality.window_numbers(total) if grouping.by_window else np.arange(total)
    order = shuffled_order(windows, grouping, np.random.default_rng([seed, count.deal]))
    own = order[share].copy()
    if count.reshuffles:
        rng = np.random.default_rng([seed, count.deal, count.reshuffles])
        own = own[shuffled_order(ranks_of(windows[own]), grouping, rng)]
    return own


def equal_share(total: int, rank: int, world_size: int) -> slice:
    """A rank's part of a shuffled order. All parts are equally long."""
    if whole_number(rank, "rank", 0) >= whole_number(world_size, "world_size", 1):
        raise UsageError(f"rank must be below world_size ({world_size}), not {rank}.")
    size = total // world_size
    if total and not size:
        raise UsageError(f"{total} items are too few for a world_size of {world_size}.")
    return slice(rank * size, (rank + 1) * size)
