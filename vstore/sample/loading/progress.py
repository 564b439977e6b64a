"""Which items a rank gets in an epoch, and how far through them it is."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Self

import msgspec
import numpy as np
import xxhash

from vstore.errors import UsageError
from vstore.read.archive import Archive, whole_number
from vstore.sample.epochs import Items, Mixing, Plan, checked_mixing, share_of, shuffled_order
from vstore.sample.locality import UNIFORM, Grouping
from vstore.sample.windows.sliding import Windows
from vstore.schema.values import Array

type _Count = Annotated[int, msgspec.Meta(ge=0)]
type _Size = Annotated[int, msgspec.Meta(ge=1)]
type Place = tuple[int, int]
"""A rank and the world size."""


class Progress(msgspec.Struct, forbid_unknown_fields=True):
    """What `state_dict` holds. It names no rank, so that one checkpoint serves all of them."""

    items: str
    snapshots: list[str]
    seed: _Count
    shuffle: bool
    world_size: _Size
    stretch_length: _Size
    stretches_together: _Size
    epoch: _Count
    position: _Count

    @classmethod
    def parse(cls, state: Mapping[str, Any]) -> Self:
        try:
            return msgspec.convert(state, cls)
        except msgspec.ValidationError as error:
            raise UsageError(f"This is not what state_dict() gave: {error}.") from None

    @property
    def grouping(self) -> Grouping:
        return Grouping(self.stretch_length, self.stretches_together)


def place_in_group() -> Place | None:
    """As `torch.distributed` has it now, if that is in use."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def checked_items(items: Items[Any]) -> Items[Any]:
    if not isinstance(items, Items):
        raise UsageError(
            f"Expected reader.windows(...) or reader.samples(...), not {type(items).__name__}."
        )
    return items


def labelled_plan(items: Items[Any], index: int, epoch: int) -> Plan[Any]:
    """The item gains its "index", and a window its "times", unless it has such a key."""
    plan = items._plan(index, epoch)  # noqa: SLF001

    def label(item: Any) -> Any:
        if not isinstance(item, Mapping):
            return item
        labelled = dict(item)
        if isinstance(items, Windows):
            labelled.setdefault("times", items.microseconds(index))
        labelled.setdefault("index", index)
        return labelled

    return Plan(plan.reads, lambda space: label(plan.assemble(space)))


@dataclass
class Epochs:
    """The epochs of some items. A rank or world size of None is looked up when it is needed."""

    items: Items[Any]
    seed: int
    mixing: Mixing
    shuffle: bool
    rank: int | None
    world_size: int | None

    def __post_init__(self) -> None:
        checked_items(self.items)
        checked_mixing(self.mixing)
        self.seed, self.shuffle = whole_number(self.seed, "seed", 0), bool(self.shuffle)
        if self.rank is not None:
            self.rank = whole_number(self.rank, "rank", 0)
        if self.world_size is not None:
            self.world_size = whole_number(self.world_size, "world_size", 1)
            self._share((self.rank or 0, self.world_size))

    @property
    def stores(self) -> list[Archive]:
        footprints = self.items._footprints() if len(self.items) else ()  # noqa: SLF001
        return list(dict.fromkeys(footprint.fields for footprint in footprints))

    def place(self, group: Place | None = None) -> Place:
        """`group` stands in for `torch.distributed` in a process that has none."""
        rank, world_size = place_in_group() or group or (0, 1)
        if self.world_size is not None:
            rank, world_size = (rank if self.world_size > 1 else 0), self.world_size
        return (rank if self.rank is None else self.rank), world_size

    def size(self, place: Place) -> int:
        share = self._share(place)
        return int(share.stop - share.start)

    def _share(self, place: Place) -> slice:
        count, (rank, world_size) = len(self.items), place
        if self.shuffle or rank >= world_size:
            return share_of(count, rank, world_size)
        least, more = divmod(count, world_size)
        return slice(*(r * least + min(r, more) for r in (rank, rank + 1)))

    def indices(self, progress: Progress, place: Place) -> Array:
        """The rank's whole share of the epoch."""
        share = self._share(place)
        if not self.shuffle:
            return np.arange(share.start, share.stop)
        rng = np.random.default_rng([self.seed, progress.epoch])
        return shuffled_order(len(self.items), *progress.grouping, rng)[share].copy()

    @cached_property
    def grouping(self) -> Grouping:
        """It may take some reading, so it travels with a pickle."""
        return self.items._grouping(self.mixing) if self.shuffle else UNIFORM  # noqa: SLF001

    def beginning(self, epoch: int, world_size: int) -> Progress:
        return Progress(
            items=self._signature,
            snapshots=self._snapshots,
            seed=self.seed,
            shuffle=self.shuffle,
            world_size=world_size,
            stretch_length=self.grouping.length,
            stretches_together=self.grouping.together,
            epoch=epoch,
            position=0,
        )

    @cached_property
    def _signature(self) -> str:
        identity = len(self.items), self.items._identity()  # noqa: SLF001
        return xxhash.xxh3_128_hexdigest(repr(identity).encode())

    @cached_property
    def _snapshots(self) -> list[str]:
        return list(dict.fromkeys(fields.snapshot.address.snapshot_id for fields in self.stores))

    def _longest_share(self, progress: Progress) -> int:
        return self.size((0, progress.world_size))

    def require_own(self, progress: Progress) -> None:
        """Refuse the state of other items, or of another order of them."""
        if progress.snapshots != self._snapshots:
            raise UsageError(
                f"The state was saved on the snapshot {' and '.join(progress.snapshots)}, not on "
                f"{' and '.join(self._snapshots)}. Open the Reader with that as ref=, or leave "
                "the state out and begin an epoch with set_epoch."
            )
        if progress.items != self._signature:
            raise UsageError(
                "The state was saved on other items. Make them with the same arguments as then, or "
                "leave the state out and begin an epoch with set_epoch."
            )
        if (progress.seed, progress.shuffle) != (self.seed, self.shuffle):
            raise UsageError(
                f"The state was saved with seed={progress.seed} and shuffle={progress.shuffle}, "
                f"not with seed={self.seed} and shuffle={self.shuffle}. Give the same."
            )
        if progress.position > self._longest_share(progress):
            raise UsageError(f"The state's position {progress.position} is past its epoch's end.")

    def fitted(self, progress: Progress, world_size: int, dropped: int = 0) -> Progress:
        """A copy for this many ranks, whose number can change only between epochs.

        An epoch with no more than `dropped` items left counts as over.
        """
        if not progress.position:
            return self.beginning(progress.epoch, world_size)
        if progress.world_size == world_size:
            return msgspec.structs.replace(progress)
        if progress.position + dropped < self._longest_share(progress):
            raise UsageError(
                f"The state was saved amid epoch {progress.epoch} with a world_size of "
                f"{progress.world_size}, and its rest cannot be shared out among {world_size}. "
                "Resume with as many ranks, or from a state saved at the end of an epoch."
            )
        finished = self.beginning(progress.epoch, world_size)
        finished.position = self._longest_share(finished)
        return finished
