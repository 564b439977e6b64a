"""What one worker of a DataLoader serves of a pass."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

import msgspec
import numpy as np
import torch

from vstore.errors import UsageError, counted
from vstore.sample.loading.parts import PartCutter
from vstore.sample.loading.passes import Passes
from vstore.sample.loading.progress import Epochs, Progress
from vstore.schema.values import Array
from vstore.torch.shared import SharedNumbers
from vstore.torch.tensors import read_tensors

_MOST_BYTES = 1 << 27
_BATCHES_OF_A_LOOK = 3
"""A DataLoader has asked a worker for this many batches when it hands out its first."""
_MOST_IN_A_STRIDE = 256


class WorkerShare(msgspec.Struct, frozen=True):
    """Which of a rank's items one worker serves. Saved states hold these fields."""

    worker: int
    workers: int
    dealt: int
    """The size of the batches that workers take in turn. With 0, each takes one stretch."""

    def of(self, indices: Array) -> Array:
        if not self.dealt:
            return np.array_split(indices, self.workers)[self.worker]
        batch = np.arange(len(indices)) // self.dealt
        return np.extract(batch % self.workers == self.worker, indices)

    def milestones(self, count: int, reads_ahead: bool) -> tuple[int, int]:
        """After how many of its `count` items it is near to finishing, and has finished.

        A worker may be up to two batches further than the training, and by another number on each
        rank. So a rank can have finished only if all others are near to it. Finishing comes before
        the end, since many loops stop a little short of that.
        """
        # Callers that go by `len` never ask for more than the last whole batch.
        last, look = count - count % (self.dealt or 1), _BATCHES_OF_A_LOOK * self.dealt
        # A stride stands for a batch, whose size may be unknown, and allows for more prefetching.
        stride = max(self.dealt, min(count // 16, _MOST_IN_A_STRIDE))
        if last <= look or not stride:
            return count + 1, count + 1
        if not reads_ahead:
            return (last, last) if self.dealt else (count + 1, count + 1)
        near = max(last - 3 * stride, look + 1)
        return near, min(near + 2 * stride, last)


class WorkerPass:
    """One worker's items of a pass. `StatefulDataLoader` saves and loads the state of each."""

    def __init__(
        self,
        epochs: Epochs,
        shared: SharedNumbers,
        number: int,
        progress: Progress,
        share: WorkerShare,
        is_deal_unknown: bool,
    ) -> None:
        self._epochs, self._shared, self.number = epochs, shared, number
        self.has_ended, self._is_deal_unknown = False, is_deal_unknown
        self._go_to(progress, share, 0)

    def _go_to(self, progress: Progress, share: WorkerShare, served: int) -> None:
        self._progress, self._share, self._served = progress, share, served
        self._rank = self._epochs.current_rank(self._shared.rank)
        self._indices = share.of(self._epochs.indices(progress, self._rank)[progress.position :])
        self._cutter: PartCutter | None = None
        self._part: Iterator[dict[str, Any]] = iter(())
        self._part_stop = served
        reads_ahead = torch.utils.data.get_worker_info() is not None
        self._near_at, self._finish_at = share.milestones(len(self._indices), reads_ahead)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> dict[str, Any]:
        if self._is_deal_unknown and self._rank.world_size > 1:
            # The next pass knows no better.
            self._passes.come_near(slice(None), self.number)
            raise UsageError(
                "The last pass was broken off shortly before its end. Workers read ahead, so it "
                "may count as finished on other ranks, whose items would then overlap this one's. "
                "Call the dataset's set_epoch on every rank before each pass."
            )
        if self._served >= len(self._indices):
            self.has_ended = True
            self._passes.finish(self._share.worker, self.number)
            raise StopIteration
        if self._served == self._part_stop:
            self._read_part()
        try:
            item = next(self._part)
        except BaseException:
            # Whoever asks again gets the same item, or its error.
            self._part_stop = self._served
            raise
        self._served += 1
        if self._served in (self._near_at, self._finish_at):
            self._mark(self._finish_at)
        return item

    def _read_part(self) -> None:
        items, indices = self._epochs.items_of(self._progress), self._indices
        if self._cutter is None:
            batch_size = self._share.dealt or max(1, _MOST_BYTES // max(1, items._item_bytes()))
            self._cutter = PartCutter(items, indices, self._epochs.uncached, batch_size)
        start, stop, uncached = self._cutter.part_at(self._served)
        self._part = read_tensors(items, indices[start:stop], self._progress.epoch, uncached)
        self._part_stop = stop

    @property
    def _passes(self) -> Passes:
        return Passes(self._shared.values)

    def _mark(self, finish_at: int) -> None:
        if self._served >= finish_at:
            self._passes.finish(self._share.worker, self.number)
        elif self._served >= self._near_at:
            self._passes.come_near(self._share.worker, self.number)

    def state_dict(self) -> dict[str, Any]:
        state = self._progress.as_dict() | {"finished": self._served >= len(self._indices)}
        if self._share.workers > 1:
            return state | {"lane": msgspec.to_builtins(self._share), "served": self._served}
        return state | {"position": state["position"] + self._served}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        own = dict(state)
        lane, served = own.pop("lane", None), own.pop("served", 0)
        if lane and lane.get("batches_done"):
            raise UsageError(
                "The state is of an epoch that was resumed with batches_done and no batch_size, "
                "which cannot be done exactly. Begin an epoch with set_epoch."
            )
        share = msgspec.convert(lane, WorkerShare) if lane else WorkerShare(0, 1, self._share.dealt)
        # A worker amid an epoch has a position of 0, which would pass for the epoch's beginning.
        progress = self._epochs.accepted(own | {"position": own.get("position", 0) + served})
        saved = share.worker, share.workers, progress.world_size
        if saved != (self._share.worker, self._share.workers, self._rank.world_size):
            raise UsageError(
                f"The state was saved with {counted(share.workers, 'worker')} and a world_size of "
                f"{progress.world_size}. Resume with as many, or begin an epoch with set_epoch."
            )
        if self._epochs.has_own_items(progress):
            progress.position -= served
            self._go_to(progress, share, served)
        else:
            self._go_to(self._epochs.fitted(progress, progress.world_size), share, 0)
        self._is_deal_unknown = False
        self._passes.correct(self.number, progress.count)
        self._mark(min(self._finish_at, len(self._indices)))
