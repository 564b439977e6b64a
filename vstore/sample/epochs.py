"""Shuffled epochs whose order lets overlapping windows share decoded chunks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from vstore.errors import UsageError, unknown_name
from vstore.read.blocks import Span
from vstore.read.group import GroupReader, Read, whole_number
from vstore.read.memory import Buffers
from vstore.schema.values import Array

type Mixing = Literal["cache", "full"]

_RUNS_AT_ONCE = 4
_LONGEST_RUN_IN_WINDOWS = 8
CACHE_HEADROOM = 0.95


_BUFFERS = Buffers()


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
            fields.arrays.get().read(read.into(out) for read, out in outs if read.fields is fields)

    def detached(self) -> "Workspace":
        """For an item that is changed before it is served: its outputs are no part of a batch."""
        return self


@dataclass(frozen=True)
class Plan[T]:
    """What an item reads, so that it can be fetched early, and how it is then put together."""

    reads: Sequence[Read]
    assemble: Callable[[Workspace], T]


@dataclass(frozen=True)
class Footprint:
    """How items move through some variables, in steps of their store."""

    fields: GroupReader
    names: Sequence[str]
    spans: Mapping[str, Span]
    """The whole region, within which crops may lie."""
    advance: float
    """From one index to the next."""
    length: float
    """From the first step that an item reads to its last, both included."""


@dataclass(frozen=True)
class Locality:
    """In steps: how far apart items start, how many each decodes, how many the cache holds."""

    advance: float
    reach: float
    capacity: float

    @classmethod
    def of(
        cls,
        fields: GroupReader,
        names: Sequence[str],
        spans: Mapping[str, Span],
        advance: float,
        length: float,
    ) -> "Locality":
        step_bytes, time_chunk = 0, 1
        for name in names:
            layout = fields.snapshot.catalog.entries(fields.variables[name])[0].layout
            sides = zip((spans[dim] for dim in layout.dims), layout.chunks, strict=True)
            chunks = math.prod(-(-stop // side) - start // side for (start, stop), side in sides)
            step_bytes += chunks * layout.chunk_bytes // layout.time_chunk
            time_chunk = max(time_chunk, layout.time_chunk)
        capacity = CACHE_HEADROOM * fields.cache_bytes / max(step_bytes, 1)
        return cls(max(advance, 1e-9), length + time_chunk - 1, capacity)

    def runs(self, count: int) -> tuple[int, int]:
        """The length of a run of neighbouring items, and how many runs to mix at a time."""
        shared = self.reach - self.advance
        if shared <= 0 or count * self.advance + shared <= self.capacity:
            return 1, count
        for together in range(_RUNS_AT_ONCE, 0, -1):
            steps = min(self.capacity / together - shared, _LONGEST_RUN_IN_WINDOWS * self.reach)
            if steps >= (self.reach if together > 1 else 2 * self.advance):
                length = int(steps / self.advance)
                return length, int(self.capacity / (length * self.advance + shared))
        return 1, count


def shuffled_order(count: int, length: int, together: int, rng: np.random.Generator) -> Array:
    """Cut the items into runs, deal the runs into groups at random, and shuffle each group."""
    if length <= 1:
        return rng.permutation(count)
    # The cuts move with every epoch.
    run = (np.arange(count) + rng.integers(length)) // length
    group = rng.permutation(int(run[-1]) + 1)[run] // together
    mixed = rng.permutation(count)
    order: Array = mixed[np.argsort(group[mixed], kind="stable")]
    return order


class Items[T](ABC):
    """A map-style dataset that can be served in shuffled epochs."""

    @abstractmethod
    def __len__(self) -> int: ...

    def _plan(self, index: int, epoch: int) -> Plan[T]:
        """Reads no field data, and may be called from any thread."""
        return Plan((), lambda _: self._item(index, epoch))

    def _footprints(self) -> Sequence[Footprint]:
        """One for each stream along time."""
        return ()

    def _identity(self) -> object:
        """What decides which item an index means, snapshots included. Its repr is hashed."""
        return repr(self)

    def _item(self, index: int, epoch: int) -> T:
        return self._plan(index, epoch).assemble(Workspace())

    def _locality(self) -> Locality:
        first = self._footprints()[0]
        return Locality.of(first.fields, first.names, first.spans, first.advance, first.length)

    def get(self, index: int, epoch: int = 0) -> T:
        """An item as it is in `epoch`, which decides random crops and draws."""
        if not -len(self) <= index < len(self):
            raise IndexError(f"Index {index} is outside the {len(self)} items.")
        return self._item(range(len(self))[index], epoch)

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
        """One rank's share of an epoch, in an order that `seed` and `epoch` fix.

        Parameters
        ----------
        rank, world_size
            Ranks get disjoint shares of equal length. The fewer than `world_size` items that are
            left over sit this epoch out; they are others in each epoch.
        position
            Resume after this many items of the share, as `Epoch.position` counts them.
        mixing
            "cache" keeps overlapping windows close enough to share decoded chunks; "full" is a
            uniform shuffle.
        """
        for name, value in (
            ("seed", seed),
            ("epoch", epoch),
            ("rank", rank),
            ("position", position),
        ):
            whole_number(value, name, 0)
        if rank >= whole_number(world_size, "world_size", 1):
            raise UsageError(f"rank must be below world_size ({world_size}), not {rank}.")
        if mixing not in ("cache", "full"):
            raise UsageError(unknown_name("mixing", mixing, ["cache", "full"]))
        count, share = len(self), len(self) // world_size
        if count and not share:
            raise UsageError(f"{count} items are too few for a world_size of {world_size}.")
        if position > share:
            raise UsageError(f"position {position} is past the end of this epoch's {share} items.")
        runs = self._locality().runs(count) if mixing == "cache" and count else (1, count)
        order = shuffled_order(count, *runs, np.random.default_rng([seed, epoch]))
        return Epoch(self, order[rank * share : (rank + 1) * share], epoch, position)


class Epoch[T]:
    """An iterator over the items at `indices`. Save `position` to resume from it."""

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
