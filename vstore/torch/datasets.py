"""Datasets for a DataLoader and its default collate function."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any, Self

import msgspec
import numpy as np
import torch

from vstore.errors import UsageError, counted
from vstore.read.archive import whole_number
from vstore.sample.epochs import Items, Mixing, Workspace
from vstore.sample.loading.batches import Path, mapped
from vstore.sample.loading.passes import Passes, Start
from vstore.sample.loading.progress import Epochs, Place, Progress, checked_items, labelled_plan
from vstore.schema.values import Array
from vstore.torch.shared import SharedNumbers
from vstore.torch.tensors import as_tensor


def _tensors(items: Items[Any], index: int, epoch: int) -> Any:
    def convert(path: Path, value: Any) -> Any:
        is_array = isinstance(value, np.ndarray)
        return as_tensor(".".join(map(str, path)), value) if is_array else value

    return mapped(convert, labelled_plan(items, index, epoch).assemble(Workspace()))


class MapDataset(torch.utils.data.Dataset[dict[str, Any]]):
    """Items by index, for a DataLoader with a sampler of your own.

    An item is a dictionary of tensors with its "index". A window's "times" are microseconds since
    1970 in the store's calendar.

    Parameters
    ----------
    items
        From `Reader.windows`, `Reader.samples` or `vstore.samples`.

    Examples
    --------
    >>> import vstore.torch
    >>> dataset = vstore.torch.MapDataset(vstore.Reader("radklim.icechunk").windows(3))
    >>> sorted(dataset[0])
    ['RR', 'index', 'times']
    """

    def __init__(self, items: Items[Any]) -> None:
        self._items, self._epoch = checked_items(items), SharedNumbers(1)

    def set_epoch(self, epoch: int) -> None:
        """Draw other random crops, also in persistent workers.

        Parameters
        ----------
        epoch
            Fixes the crops, together with the samples' seed.

        Examples
        --------
        >>> import vstore.torch
        >>> samples = vstore.Reader("radklim.icechunk").samples(3, crop={"y": 8, "x": 8})
        >>> dataset = vstore.torch.MapDataset(samples)
        >>> dataset.set_epoch(2)
        >>> dataset[0]["corner"].tolist() == samples.get(0, epoch=2)["corner"].tolist()
        True
        """
        self._epoch.values[0] = whole_number(epoch, "epoch", 0)

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> dict[str, Any]:
        if not -len(self) <= index < len(self):
            raise IndexError(f"Index {index} is outside the {len(self)} items.")
        epoch = int(self._epoch.values[0])
        item: dict[str, Any] = _tensors(self._items, range(len(self))[index], epoch)
        return item


class ShuffledDataset(torch.utils.data.IterableDataset[dict[str, Any]]):
    """Each item once an epoch over all ranks and workers, for those who need DataLoader workers.

    Each pass serves the next epoch, from 0. Every rank gets the same number of batches. Items are
    as those of `MapDataset`. `vstore.torch.Loader` is faster, and needs no workers.

    Parameters
    ----------
    items
        From `Reader.windows`, `Reader.samples` or `vstore.samples`.
    seed, mixing, rank, world_size
        As for `vstore.Loader`.
    batch_size
        That of the DataLoader. With it, workers take whole batches in turn: `len(DataLoader)` is
        true, and the batches are the same for any number of workers. Without it, each worker takes
        one part of the epoch, which suits its cache better, and ends with a short batch.

    Examples
    --------
    >>> import torch, vstore.torch
    >>> windows = vstore.Reader("radklim.icechunk").windows(3, 24)
    >>> loader = torch.utils.data.DataLoader(vstore.torch.ShuffledDataset(windows, batch_size=4), 4)
    >>> len(loader) == sum(1 for batch in loader)
    True
    """

    def __init__(
        self,
        items: Items[Any],
        seed: int = 0,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        mixing: Mixing = "cache",
        batch_size: int | None = None,
    ) -> None:
        self._epochs = Epochs(items, seed, mixing, shuffle=True, rank=rank, world_size=world_size)
        self._batch_size = 0 if batch_size is None else whole_number(batch_size, "batch_size", 1)
        self._shared = SharedNumbers(Passes.SIZE)
        self._passes_here = 0
        self._last_here: _Pass | None = None
        # Measured now, or each worker would do it again.
        self._epochs.grouping  # noqa: B018

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last_here": None}

    def __len__(self) -> int:
        return self._epochs.size(self._place)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        worker = torch.utils.data.get_worker_info()
        number, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        self._passes_here += 1
        # The workers of one pass have seeds that count up from one number.
        token = (worker.seed - worker.id, workers, self._passes_here) if worker else ()
        count, start = self._passes.begin(number, workers, token)
        if start.workers != workers:
            raise UsageError(
                f"Epoch {start.epoch} was begun with {counted(start.workers, 'worker')} and cannot "
                f"be resumed with {workers}. Keep their number, or give the dataset its batch_size "
                "from the next epoch on."
            )
        lane = _Lane(number, workers, self._batch_size, start.batches_done, start.batch_size)
        progress = self._progress(start)
        self._last_here = _Pass(self._epochs, self._shared, count, progress, lane)
        return self._last_here

    def set_epoch(
        self, epoch: int, *, batches_done: int = 0, batch_size: int | None = None
    ) -> None:
        """Choose the epoch of the next pass, also in persistent workers.

        Parameters
        ----------
        epoch
            Later passes count on from it. If a state of this same epoch has just been loaded, the
            pass is still the rest of it.
        batches_done
            To resume the epoch: the number of batches that this rank has had of it. Unless the
            dataset has a `batch_size`, the number of workers must be the same as then.
        batch_size
            The size of those batches; by default the dataset's.

        Examples
        --------
        >>> import vstore.torch
        >>> windows = vstore.Reader("radklim.icechunk").windows(3, 24)
        >>> dataset = vstore.torch.ShuffledDataset(windows, batch_size=4)
        >>> dataset.set_epoch(3, batches_done=1)
        >>> sum(1 for item in dataset) == len(windows) - 4
        True
        """
        passes, epoch = self._passes, whole_number(epoch, "epoch", 0)
        size = self._batch_size if batch_size is None else whole_number(batch_size, "batch_size", 1)
        if not whole_number(batches_done, "batches_done", 0):
            upcoming = passes.start_after(passes.count)
            is_loaded = upcoming.world_size and upcoming.epoch == epoch
            passes.choose_next(upcoming if is_loaded else Start(epoch))
        elif not size:
            raise UsageError("batches_done needs the batch_size of the DataLoader.")
        elif self._batch_size:
            passes.choose_next(Start(epoch, position=batches_done * size))
        else:
            workers = self._workers_that_served(epoch, batches_done * size)
            passes.choose_next(
                Start(epoch, batches_done=batches_done, batch_size=size, workers=workers)
            )

    def state_dict(self) -> dict[str, Any]:
        """Say what has been served in this process. With workers, use a `StatefulDataLoader`.

        Returns
        -------
        dict
            Plain JSON, as `vstore.Loader.state_dict` gives it.

        Raises
        ------
        UsageError
            If workers served the last pass: they read ahead, and only their DataLoader knows what
            it has handed out. torchdata's `StatefulDataLoader` saves that.

        Examples
        --------
        >>> import vstore.torch
        >>> dataset = vstore.torch.ShuffledDataset(vstore.Reader("radklim.icechunk").windows(3))
        >>> item = next(iter(dataset))
        >>> dataset.state_dict()["position"]
        1
        """
        if torch.utils.data.get_worker_info():
            return {}  # A worker's state is that of its iterator.
        passes, last = self._passes, self._last_here
        is_here = last is not None and last.number == passes.count
        if passes.count and not passes.is_next_chosen:
            if last is None or not is_here:
                raise UsageError(
                    "Workers read ahead, so the dataset cannot know what their DataLoader has "
                    "handed out. Use vstore.torch.Loader or torchdata's StatefulDataLoader, or "
                    "resume with set_epoch(epoch, batches_done=...)."
                )
            if not last.has_ended:
                return last.state_dict()
        start = passes.start_after(passes.count)
        if start.batches_done:
            raise UsageError("A resume by batches_done has a state only if given a batch_size.")
        state: dict[str, Any] = msgspec.to_builtins(self._progress(start))
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass exactly the rest of a saved epoch, with any number of workers.

        Parameters
        ----------
        state
            From `state_dict`, or from that of a `Loader`. It is refused as there.

        Examples
        --------
        >>> import vstore.torch
        >>> windows = vstore.Reader("radklim.icechunk").windows(3, 24)
        >>> before, after = (vstore.torch.ShuffledDataset(windows) for _ in range(2))
        >>> item = next(iter(before))
        >>> after.load_state_dict(before.state_dict())
        >>> sum(1 for item in after) == len(windows) - 1
        True
        """
        if torch.utils.data.get_worker_info():
            return
        saved = Progress.parse(state)
        self._epochs.require_own(saved)
        start = Start(saved.epoch, saved.position, saved.world_size, *saved.grouping)
        self._passes.choose_next(start)

    @property
    def _passes(self) -> Passes:
        return Passes(self._shared.values)

    @property
    def _place(self) -> Place:
        return self._epochs.place(self._shared.place)

    def _progress(self, start: Start) -> Progress:
        world_size = self._place[1]
        progress = self._epochs.beginning(start.epoch, start.world_size or world_size)
        if not start.world_size:
            progress.position = min(start.position, len(self))
            return progress
        progress.position = start.position
        progress.stretch_length = start.stretch_length
        progress.stretches_together = start.stretches_together
        return self._epochs.fitted(progress, world_size)

    def _workers_that_served(self, epoch: int, items: int) -> int:
        """Zero, and a warning, if this dataset has not seen it."""
        passes, here = self._passes, self._last_here
        last = passes.start_of(passes.count)
        was_a_look = here and here.number == passes.count and here.served < items
        if passes.count and last.epoch == epoch and not was_a_look:
            return last.workers
        warnings.warn(
            "batches_done resumes rightly only with as many workers as before, which the dataset "
            "cannot check. With ShuffledDataset(..., batch_size=), any number will do.",
            stacklevel=3,
        )
        return 0


class _Lane(msgspec.Struct, frozen=True):
    """Which of a rank's items one worker serves."""

    worker: int
    workers: int
    dealt: int
    """The size of the batches that workers take in turn; 0 gives each one part."""
    batches_done: int
    batch_size: int

    def cut(self, indices: Array) -> Array:
        if self.dealt:
            batch = np.arange(len(indices)) // self.dealt
            return np.extract(batch % self.workers == self.worker, indices)
        # A DataLoader asks workers in turn from 0, which must so get the part that is next.
        part = (self.worker + self.batches_done) % self.workers
        had = len(range(part, self.batches_done, self.workers))
        return np.array_split(indices, self.workers)[part][had * self.batch_size :]


class _Pass:
    """One worker's items of a pass. `StatefulDataLoader` saves and loads the state of each."""

    def __init__(
        self, epochs: Epochs, shared: SharedNumbers, number: int, progress: Progress, lane: _Lane
    ) -> None:
        self._epochs, self._shared, self.number = epochs, shared, number
        self.has_ended = False
        self._go_to(progress, lane, 0)

    def _go_to(self, progress: Progress, lane: _Lane, served: int) -> None:
        self._progress, self._lane, self.served = progress, lane, served
        share = self._epochs.indices(progress, self._epochs.place(self._shared.place))
        self._indices = lane.cut(share[progress.position :])

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> dict[str, Any]:
        if self.served >= len(self._indices):
            self.has_ended = True
            raise StopIteration
        index = int(self._indices[self.served])
        item: dict[str, Any] = _tensors(self._epochs.items, index, self._progress.epoch)
        self.served += 1
        return item

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = msgspec.to_builtins(self._progress)
        lane = self._lane
        if lane.workers > 1:
            return state | {"lane": msgspec.to_builtins(lane), "served": self.served}
        position = state["position"] + lane.batches_done * lane.batch_size + self.served
        return state | {"position": min(position, self._epochs.size((0, state["world_size"])))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        own = dict(state)
        lane, served = own.pop("lane", None), own.pop("served", 0)
        lane = msgspec.convert(lane, _Lane) if lane else _Lane(0, 1, 0, 0, 0)
        progress = Progress.parse(own)
        self._epochs.require_own(progress)
        saved = lane.worker, lane.workers, progress.world_size
        world_size = self._epochs.place(self._shared.place)[1]
        if saved != (self._lane.worker, self._lane.workers, world_size):
            raise UsageError(
                f"The state was saved with {counted(lane.workers, 'worker')} and a world_size of "
                f"{progress.world_size}. Resume with as many, or begin an epoch with set_epoch."
            )
        self._go_to(progress, lane, served)
        Passes(self._shared.values).correct(self.number, progress.epoch)
