"""Which items a rank gets in an epoch, and how far through them it is."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, NamedTuple, Self

import msgspec
import numpy as np

from vstore.errors import UsageError
from vstore.read.archive import Archive, whole_number
from vstore.sample.epochs import PassCount, equal_share, shuffled_share
from vstore.sample.items import Items
from vstore.sample.locality import UNIFORM, CacheUse, Grouping, Locality, Mixing, checked_mixing
from vstore.schema.values import Array

type _Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
type _Size = Annotated[int, msgspec.Meta(ge=1, lt=1 << 62)]

STATE_VERSION = 1
_UNKNOWN_ITEMS = ""


class Rank(NamedTuple):
    number: int
    world_size: int


class Progress(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """What `state_dict` holds. It names no rank, so that one checkpoint serves all of them."""

    version: int = STATE_VERSION
    items: str
    snapshots: list[str]
    seed: Annotated[int, msgspec.Meta(ge=0)]
    shuffle: bool
    world_size: _Size
    stretch_length: _Size
    stretches_together: _Size
    by_window: bool = False
    epoch: _Count
    deal: _Count
    reshuffles: _Count = 0
    position: _Count = 0
    finished: bool = False
    """Whether the last batch has been handed out."""
    unversioned_draws: bool = False
    """Whether this epoch was begun by a release whose states had no version."""

    @classmethod
    def parse(cls, state: Mapping[str, Any]) -> Self:
        if isinstance(state, Mapping) and "version" not in state:
            # The hash of the items in such a state cannot be made again.
            added = {"items": _UNKNOWN_ITEMS, "deal": state.get("epoch"), "unversioned_draws": True}
            state = {**state, **added}
        elif isinstance(state, Mapping) and state["version"] != STATE_VERSION:
            raise UsageError(
                f"The state has version {state['version']!r}, and this vstore reads version "
                f"{STATE_VERSION}. Upgrade vstore, or begin an epoch with set_epoch."
            )
        try:
            return msgspec.convert(state, cls)
        except msgspec.ValidationError as error:
            raise UsageError(f"This is not what state_dict() gave: {error}.") from None

    def as_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = msgspec.to_builtins(self)
        return state

    @property
    def count(self) -> PassCount:
        return PassCount(self.epoch, self.deal, self.reshuffles)

    @property
    def grouping(self) -> Grouping:
        return Grouping(self.stretch_length, self.stretches_together, self.by_window)


def distributed_rank() -> Rank | None:
    """The rank that `torch.distributed` gives now, if that is in use."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return Rank(distributed.get_rank(), distributed.get_world_size())
    return None


def checked_items(items: Items[Any]) -> Items[Any]:
    if not isinstance(items, Items):
        raise UsageError(
            f"Expected reader.windows(...) or reader.samples(...), not {type(items).__name__}."
        )
    return items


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
            self._share(Rank(self.rank or 0, self.world_size))

    def current_rank(self, inherited: Rank | None = None) -> Rank:
        """`inherited` stands in for `torch.distributed` in a process that has none."""
        number, world_size = distributed_rank() or inherited or (0, 1)
        if self.world_size is not None:
            number, world_size = (number if self.world_size > 1 else 0), self.world_size
        return Rank(number if self.rank is None else self.rank, world_size)

    def size(self, rank: Rank) -> int:
        share = self._share(rank)
        return int(share.stop - share.start)

    def _share(self, rank: Rank) -> slice:
        total, (number, world_size) = len(self.items), rank
        if self.shuffle or number >= world_size or world_size == 1:
            return equal_share(total, number, world_size)
        cuts = self._allowed_cuts
        least, more = divmod(len(cuts) - 1, world_size)
        return slice(*(int(cuts[r * least + min(r, more)]) for r in (number, number + 1)))

    @cached_property
    def _allowed_cuts(self) -> Array | range:
        """The indices at which an unshuffled share may begin or end."""
        locality = self.locality()
        if not locality.whole_windows or locality.windows is None:
            return range(len(self.items) + 1)
        return np.flatnonzero(np.r_[True, np.diff(locality.windows) != 0, True])

    def _longest_share(self, world_size: int) -> int:
        if self.shuffle:
            return len(self.items) // world_size
        numbers = range(min(world_size, len(self.items)))
        return max((self.size(Rank(number, world_size)) for number in numbers), default=0)

    def locality(self) -> Locality:
        return self.items._locality() if len(self.items) else Locality(())

    def indices(self, progress: Progress, rank: Rank) -> Array:
        """The rank's whole share of the epoch."""
        share = self._share(rank)
        if not self.shuffle:
            return np.arange(share.start, share.stop)
        return shuffled_share(
            self.locality(), len(self.items), progress.grouping, self.seed, progress.count, share
        )

    def items_of(self, progress: Progress) -> Items[Any]:
        return self.items._with_unversioned_draws() if progress.unversioned_draws else self.items

    @cached_property
    def cache_use(self) -> CacheUse:
        """It may take some reading, so it travels with a pickle."""
        return self.items._cache_use(self.mixing if self.shuffle else None)

    @property
    def uncached(self) -> set[Archive]:
        """The archives whose caches cannot hit."""
        pairs = zip(self.items._archives(), self.cache_use.can_hit, strict=True)
        return {archive for archive, can_hit in pairs if not can_hit}

    def beginning(self, count: PassCount, world_size: int) -> Progress:
        grouping = self.cache_use.grouping if self.shuffle else UNIFORM
        # A single rank has nobody to stay in step with, so every pass is dealt anew.
        count = PassCount.at(count.epoch) if world_size == 1 else count
        return Progress(
            items=self._signature,
            snapshots=self._snapshots,
            seed=self.seed,
            shuffle=self.shuffle,
            world_size=world_size,
            stretch_length=grouping.length,
            stretches_together=grouping.together,
            by_window=grouping.by_window,
            **count._asdict(),
        )

    @cached_property
    def _signature(self) -> str:
        return self.items._signature()

    @cached_property
    def _snapshots(self) -> list[str]:
        archives = self.items._archives()
        return list(dict.fromkeys(archive.snapshot.address.snapshot_id for archive in archives))

    def has_own_items(self, progress: Progress) -> bool:
        return progress.items == self._signature

    def accepted(self, state: Mapping[str, Any]) -> Progress:
        """Parse a state. The items and their snapshots may have changed only between epochs."""
        progress = Progress.parse(state)
        has_own_snapshots = set(progress.snapshots) <= set(self._snapshots)
        if progress.items == _UNKNOWN_ITEMS and has_own_snapshots:
            progress.items, progress.snapshots = self._signature, self._snapshots
        if self.has_own_items(progress):
            if progress.position > self._longest_share(progress.world_size):
                raise UsageError(
                    f"The state's position {progress.position} is past its epoch's end."
                )
        elif progress.position and not progress.finished:
            if not has_own_snapshots:
                raise UsageError(
                    f"The state was saved amid an epoch on the snapshot "
                    f"{' and '.join(progress.snapshots)}, not on {' and '.join(self._snapshots)}. "
                    "Open the Reader with that as ref=, or resume from the end of an epoch."
                )
            raise UsageError(
                "The state was saved amid an epoch of other items. Make them with the same "
                "arguments and statistics as then, or resume from the end of an epoch."
            )
        if (progress.seed, progress.shuffle) != (self.seed, self.shuffle):
            raise UsageError(
                f"The state was saved with seed={progress.seed} and shuffle={progress.shuffle}, "
                f"not with seed={self.seed} and shuffle={self.shuffle}. Give the same."
            )
        return progress

    def fitted(self, progress: Progress, world_size: int, dropped: int = 0) -> Progress:
        """A copy for these items and this many ranks, whose number can change only between epochs.

        An epoch with no more than `dropped` items left counts as finished.
        """
        is_unchanged = progress.world_size == world_size and self.has_own_items(progress)
        if is_unchanged and (progress.position or progress.unversioned_draws):
            return msgspec.structs.replace(progress)
        # Another number of ranks starts from one state, so no earlier deal binds them.
        has_same_ranks = progress.world_size == world_size
        count = progress.count if has_same_ranks else PassCount.at(progress.epoch)
        fresh = self.beginning(count, world_size)
        if not progress.position:
            return fresh
        left = self._longest_share(progress.world_size) - progress.position
        if not progress.finished and left > dropped:
            raise UsageError(
                f"The state was saved amid epoch {progress.epoch} with a world_size of "
                f"{progress.world_size}, and its rest cannot be shared out among {world_size}. "
                "Resume with as many ranks, or from a state saved at the end of an epoch."
            )
        fresh.position, fresh.finished = self._longest_share(world_size), True
        return fresh
