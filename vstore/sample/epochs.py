"""Items, which say what they read before they are assembled, and their shuffled epochs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import DTypeLike

from vstore.errors import UsageError, unknown_name
from vstore.read.archive import Archive, Read, whole_number
from vstore.read.arrays import Request
from vstore.read.memory import Buffers
from vstore.sample.locality import UNIFORM, Footprint, Grouping, grouping_of
from vstore.schema.values import Array

__all__ = ["Epoch", "Footprint", "Items", "Mixing", "Plan", "Workspace"]

type Mixing = Literal["cache", "full"]

_BUFFERS = Buffers()
_GROUPINGS: WeakKeyDictionary[object, Grouping] = WeakKeyDictionary()


class Workspace:
    """Gives an item its arrays, and reads into them. The Loader's own hands out rows of a batch."""

    def output(self, key: str, shape: Sequence[int], dtype: DTypeLike) -> Array:
        """The C-contiguous array that the item will hold under `key`."""
        return self.scratch(shape, dtype)

    def scratch(self, shape: Sequence[int], dtype: DTypeLike) -> Array:
        """An array that is no part of a batch."""
        return _BUFFERS.empty(shape, np.dtype(dtype))

    def fill(self, outs: Iterable[tuple[Read, Array]]) -> None:
        """Put physical values into arrays of `read.shape`, which may be strided views."""
        outs = list(outs)
        for fields in dict.fromkeys(read.fields for read, _ in outs):
            self._read(fields, [read.into(out) for read, out in outs if read.fields is fields])

    def detached(self) -> "Workspace":
        """For an item that is changed before it is served: its outputs are no part of a batch."""
        return self

    def _read(self, fields: Archive, requests: Sequence[Request]) -> None:
        fields.arrays.get().read(requests)


@dataclass(frozen=True)
class Plan[T]:
    """What an item reads, so that it can be fetched early, and how it is then put together."""

    reads: Sequence[Read]
    assemble: Callable[[Workspace], T]


def shuffled_order(count: int, length: int, together: int, rng: np.random.Generator) -> Array:
    """Cut the items into stretches, deal those into groups at random, and shuffle each group."""
    if length <= 1 or not count:
        return rng.permutation(count)
    # The cuts move with every epoch.
    stretch = (np.arange(count) + rng.integers(length)) // length
    stretches = int(stretch[-1]) + 1
    # Groups of one size, since a small last one would be badly mixed.
    group = rng.permutation(stretches)[stretch] * -(-stretches // together) // stretches
    mixed = rng.permutation(count)
    order: Array = mixed[np.argsort(group[mixed], kind="stable")]
    return order


def checked_mixing(mixing: Mixing) -> Mixing:
    if mixing not in ("cache", "full"):
        raise UsageError(unknown_name("mixing", mixing, ["cache", "full"]))
    return mixing


def share_of(count: int, rank: int, world_size: int) -> slice:
    """A rank's part of a shuffled order. All are equally long."""
    if whole_number(rank, "rank", 0) >= whole_number(world_size, "world_size", 1):
        raise UsageError(f"rank must be below world_size ({world_size}), not {rank}.")
    size = count // world_size
    if count and not size:
        raise UsageError(f"{count} items are too few for a world_size of {world_size}.")
    return slice(rank * size, (rank + 1) * size)


class Items[T](ABC):
    """A map-style dataset that can be served in shuffled epochs."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _plan(self, index: int, epoch: int) -> Plan[T]:
        """Reads no field data, and may be called from any thread."""

    @abstractmethod
    def _footprints(self) -> Sequence[Footprint]:
        """One for each stream along time."""

    @abstractmethod
    def _identity(self) -> object:
        """What decides which item an index means, snapshots included. Its repr is hashed."""

    def _grouping(self, mixing: Mixing) -> Grouping:
        if checked_mixing(mixing) == "full" or not len(self):
            return UNIFORM
        if self not in _GROUPINGS:
            _GROUPINGS[self] = grouping_of(
                len(self), self._footprints(), lambda index: self._plan(index, 0).reads
            )
        return _GROUPINGS[self]

    def get(self, index: int, epoch: int = 0) -> T:
        """Read an item as it is in an epoch.

        Parameters
        ----------
        index
            Counts from the end if negative. `items[index]` is the item of epoch 0.
        epoch
            Decides random crops and draws.

        Returns
        -------
        Window or dict
            The item, whose arrays are yours.

        Examples
        --------
        >>> samples = vstore.Reader("radklim.icechunk").samples(3, crop={"y": 32, "x": 32})
        >>> samples.get(0, epoch=5)["input"].shape
        (3, 1, 32, 32)
        """
        if not -len(self) <= index < len(self):
            raise IndexError(f"Index {index} is outside the {len(self)} items.")
        return self._plan(range(len(self))[index], epoch).assemble(Workspace())

    def __getitem__(self, index: int) -> T:
        return self.get(index)

    def __iter__(self) -> Iterator[T]:
        return map(self.get, range(len(self)))

    def shuffled(
        self,
        seed: int = 0,
        epoch: int = 0,
        rank: int = 0,
        world_size: int = 1,
        *,
        position: int = 0,
        mixing: Mixing = "cache",
    ) -> "Epoch[T]":
        """One rank's share of an epoch, item by item. `vstore.Loader` serves it in batches.

        Parameters
        ----------
        seed, epoch
            They fix the order, together with the snapshot and the reader's `cache_bytes`.
        rank, world_size
            Ranks get disjoint shares of equal length. The fewer than `world_size` items that are
            left over sit this epoch out; they are others in each epoch.
        position
            Resume after this many items of the share, as `Epoch.position` counts them.
        mixing
            "cache" keeps overlapping windows close enough to share decoded chunks; "full" is a
            uniform shuffle.

        Returns
        -------
        Epoch
            An iterator over the items.

        Examples
        --------
        >>> windows = vstore.Reader("radklim.icechunk").windows(6)
        >>> epoch = windows.shuffled(seed=1)
        >>> len(next(epoch).times)
        6
        >>> len(windows.shuffled(seed=1, position=epoch.position)) == len(windows) - 1
        True
        """
        for name, value in (("seed", seed), ("epoch", epoch), ("position", position)):
            whole_number(value, name, 0)
        share = share_of(len(self), rank, world_size)
        if position > (size := share.stop - share.start):
            raise UsageError(f"position {position} is past the end of this epoch's {size} items.")
        rng = np.random.default_rng([seed, epoch])
        order = shuffled_order(len(self), *self._grouping(mixing), rng)
        return Epoch(self, order[share], epoch, position)


class Epoch[T]:
    """An iterator over one rank's share of an epoch, as `shuffled` gives it.

    Attributes
    ----------
    indices
        Those of all its items, in order.
    position
        How many it has served. Save this to resume.

    Examples
    --------
    >>> epoch = vstore.Reader("radklim.icechunk").windows(6).shuffled()
    >>> window = next(epoch)
    >>> epoch.position, len(epoch.indices) - len(epoch)
    (1, 1)
    """

    def __init__(self, items: Items[T], indices: Array, epoch: int, position: int) -> None:
        self._items, self._epoch = items, epoch
        self.indices, self.position = indices, position

    def __len__(self) -> int:
        """The number of items still to come."""
        return len(self.indices) - self.position

    def __iter__(self) -> "Epoch[T]":
        return self

    def __next__(self) -> T:
        if not len(self):
            raise StopIteration
        item = self._items.get(int(self.indices[self.position]), self._epoch)
        self.position += 1
        return item
