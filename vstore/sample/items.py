"""`Items`: what windows and samples share, and all that a Loader asks of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, cast

import msgspec
import numpy as np
import xxhash
from numpy.typing import DTypeLike

from vstore.errors import UsageError
from vstore.read.archive import Archive, whole_number
from vstore.read.memory import Buffers
from vstore.read.plan import ChunkPlan
from vstore.sample.epochs import PassCount, equal_share, shuffled_share
from vstore.sample.locality import UNIFORM, CacheUse, Locality, Mixing, cache_use, checked_mixing
from vstore.schema.values import Array

type Columns = dict[str, Array | list[Array]]
"""Some items, by key: an array with a row for each, or a list where their shapes differ."""


class Workspace:
    """Provides the arrays of some items, and reads into them.

    The Loader has a subclass, whose outputs are rows of a batch.
    """

    def __init__(self, buffers: Buffers | None = None, uncached: Collection[Archive] = ()) -> None:
        """The caches of the `uncached` archives are not filled, because they cannot hit."""
        self._buffers, self._uncached = buffers or Buffers(), uncached

    def output(self, key: str, shape: Sequence[int], dtype: DTypeLike) -> Array:
        """The C-contiguous array of the column `key`. `shape` begins with the number of items."""
        return self.scratch(shape, dtype)

    def scratch(self, shape: Sequence[int], dtype: DTypeLike) -> Array:
        """An array that is no part of a batch."""
        return self._buffers.empty(shape, np.dtype(dtype))

    def read(self, archive: Archive, plan: ChunkPlan, outs: Sequence[Array]) -> None:
        """Fill one array for each request of the plan."""
        archive.executor.run(plan, outs, keep=archive not in self._uncached)


@dataclass(frozen=True)
class BatchPlan:
    """What some items read, so that it can be fetched early, and how they are then put together."""

    chunks: Mapping[Archive, ChunkPlan]
    assemble: Callable[[Workspace], Columns]
    """It is called once, from any thread. Large columns should come from `Workspace.output`."""


class Items[T](ABC):
    """A map-style dataset that is planned and read by the batch."""

    _functions: Sequence[Callable[[Any], Any]] = ()
    """Those of `map`. Each item passes through them after it has been assembled."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _plan(self, indices: Array, epoch: int) -> BatchPlan:
        """Plan the items at these int64 indices, which are in range and at least one.

        It reads no field data, and may be called from any thread. An item does not depend on which
        others are planned with it.
        """

    @abstractmethod
    def _archives(self) -> Sequence[Archive]:
        """Every archive that the items read, once each, in the order of the streams."""

    @abstractmethod
    def _item_bytes(self) -> int:
        """The size of a typical item's arrays, before any function has changed it."""

    @abstractmethod
    def _locality(self) -> Locality:
        """Which items share chunks. It is asked only if there are any items."""

    @abstractmethod
    def _identity(self) -> object:
        """All that decides what an index means, snapshots and statistics included.

        It is plain data that msgspec can encode, or NumPy's. Its hash identifies a resume.
        """

    def _planner(self, indices: Array, epoch: int) -> Callable[[int, int], BatchPlan]:
        """A function that plans `indices[start:stop]`, and that any thread may call.

        Items that choose crops do so here, since that costs much less for many at once.
        """
        return lambda start, stop: self._plan(indices[start:stop], epoch)

    def _with_unversioned_draws(self) -> Self:
        """The same items, with the random draws that a state without a version stands for."""
        return self

    @property
    def _is_mapped(self) -> bool:
        """Whether items differ from their rows, so that a batch must be filled item by item."""
        return bool(self._functions)

    def _labels(self, indices: Array) -> Columns:
        """What batches hold besides the items' own keys, which take precedence."""
        return {"index": indices}

    def _item(self, index: int, row: dict[str, Any]) -> T:
        """Make an item of one row of the columns."""
        return cast(T, row)

    def _rows(self, indices: Array, columns: Columns) -> Iterator[T]:
        """The items of some columns, each passed through the functions when its turn comes."""
        for number, index in enumerate(indices.tolist()):
            item = self._item(index, {key: column[number] for key, column in columns.items()})
            for function in self._functions:
                item = function(item)
            yield item

    def _labelled_rows(self, indices: Array, columns: Columns) -> Iterator[Any]:
        """Items as batches hold them: one that is a mapping gains the labels."""
        labels = {**self._labels(indices), "index": indices.tolist()}
        for number, item in enumerate(self._rows(indices, columns)):
            if isinstance(item, Mapping):
                yield {
                    **item,
                    **{key: own[number] for key, own in labels.items() if key not in item},
                }
            else:
                yield item

    def _read(self, indices: Array, epoch: int, uncached: Collection[Archive] = ()) -> Columns:
        """Plan and assemble some items in the calling thread."""
        workspace = Workspace(self._archives()[0].executor.buffers, uncached)
        return self._plan(indices, epoch).assemble(workspace)

    def _checked(self, indices: Sequence[int]) -> Array:
        """Indices in range, of which negative ones count from the end."""
        every = range(len(self))
        for index in indices:
            if not -len(every) <= index < len(every):
                raise IndexError(f"Index {index} is outside the {len(every)} items.")
        return np.array([every[index] for index in indices], np.int64)

    def _signature(self) -> str:
        identity = len(self), self._identity()
        encoded = msgspec.msgpack.encode(identity, enc_hook=_plain)
        return xxhash.xxh3_128_hexdigest(encoded)

    def _cache_use(self, mixing: Mixing | None) -> CacheUse:
        """It may take some reading, so the first archive keeps the answer."""
        archives = self._archives()
        if not len(self):
            return CacheUse(UNIFORM, (True,) * len(archives))
        sizes = tuple(archive.cache_bytes for archive in archives)
        return archives[0].cached(
            ("cache use", self._signature(), sizes, mixing),
            lambda: cache_use(
                len(self),
                self._locality(),
                archives,
                lambda some: self._plan(some, 0).chunks,
                mixing,
            ),
        )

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
        indices = self._checked([index])
        (item,) = self._rows(indices, self._read(indices, whole_number(epoch, "epoch", 0)))
        return item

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
            "cache" keeps overlapping windows close enough to share decoded chunks; "full"
            shuffles the windows uniformly.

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
        seed, count = whole_number(seed, "seed", 0), PassCount.at(epoch)
        share = equal_share(len(self), rank, world_size)
        if whole_number(position, "position", 0) > (size := share.stop - share.start):
            raise UsageError(f"position {position} is past the end of this epoch's {size} items.")
        grouping = self._cache_use(checked_mixing(mixing)).grouping
        locality = self._locality() if len(self) else Locality(())
        indices = shuffled_share(locality, len(self), grouping, seed, count, share)
        return Epoch(self, indices, epoch, position)


def _plain(value: object) -> object:
    """What msgspec encodes in place of NumPy's values and of ranges."""
    if isinstance(value, np.ndarray | np.generic):
        if value.ndim and not value.dtype.hasobject:
            return value.dtype.str, value.shape, value.tobytes()
        return value.tolist()
    if isinstance(value, range):
        return value.start, value.stop, value.step
    raise NotImplementedError(type(value))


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
