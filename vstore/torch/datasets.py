"""Datasets for a DataLoader and its default collate function."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import torch

from vstore.errors import UsageError
from vstore.read.archive import whole_number
from vstore.sample.epochs import PassCount
from vstore.sample.items import Items
from vstore.sample.loading.passes import Passes, PassStart
from vstore.sample.loading.progress import Epochs, Progress, Rank, checked_items
from vstore.sample.locality import Mixing
from vstore.torch.shared import SharedNumbers
from vstore.torch.tensors import read_tensors
from vstore.torch.workers import WorkerPass, WorkerShare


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
        return self._read([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """A DataLoader asks for a whole batch here, which is then planned and read at once."""
        if type(self).__getitem__ is not MapDataset.__getitem__:
            # A subclass changes the items, and a DataLoader must not bypass it.
            return [self[index] for index in indices]
        return self._read(indices) if len(indices) else []

    def _read(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        epoch = int(self._epoch.values[0])
        return list(read_tensors(self._items, self._items._checked(indices), epoch))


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
        `set_epoch(batches_done=)` needs it.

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
        self._last_here: WorkerPass | None = None
        # It is measured now, or each worker would do it again.
        self._epochs.cache_use  # noqa: B018

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last_here": None}

    def __len__(self) -> int:
        return self._epochs.size(self._rank)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        worker = torch.utils.data.get_worker_info()
        number, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        self._passes_here += 1
        # The workers of one pass have seeds that count up from one number.
        token = (worker.seed - worker.id, workers, self._passes_here) if worker else ()
        begun, start, is_deal_unknown = self._passes.begin(number, workers, token)
        share = WorkerShare(number, workers, self._batch_size)
        self._last_here = WorkerPass(
            self._epochs, self._shared, begun, self._progress(start), share, is_deal_unknown
        )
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
            To resume the epoch: the number of batches that this rank has had of it, with any number
            of workers. The dataset must have been given its `batch_size`, then and now.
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
        passes, count = self._passes, PassCount.at(epoch)
        size = self._batch_size if batch_size is None else whole_number(batch_size, "batch_size", 1)
        if not whole_number(batches_done, "batches_done", 0):
            upcoming = passes.start_after(passes.latest)
            is_loaded = upcoming.world_size and upcoming.epoch == epoch
            passes.choose_next(upcoming if is_loaded else PassStart(*count))
        elif self._batch_size:
            passes.choose_next(PassStart(*count, position=batches_done * size))
        else:
            raise UsageError(
                "batches_done needs a ShuffledDataset(..., batch_size=): without one, the batches "
                "depend on the number of workers. An epoch that was begun without it has another "
                "order, so begin that epoch again, or the next."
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
        is_here = last is not None and last.number == passes.latest
        if passes.latest and not passes.is_next_chosen:
            if last is None or not is_here:
                raise UsageError(
                    "Workers read ahead, so the dataset cannot know what their DataLoader has "
                    "handed out. Use vstore.torch.Loader or torchdata's StatefulDataLoader, or "
                    "resume with set_epoch(epoch, batches_done=...)."
                )
            if not last.has_ended:
                return last.state_dict()
        return self._progress(passes.start_after(passes.latest)).as_dict()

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
        saved = self._epochs.accepted(state)
        if not self._epochs.has_own_items(saved):
            saved = self._epochs.fitted(saved, saved.world_size)
        self._passes.choose_next(
            PassStart(*(int(getattr(saved, name)) for name in PassStart._fields))
        )

    @property
    def _passes(self) -> Passes:
        return Passes(self._shared.values)

    @property
    def _rank(self) -> Rank:
        return self._epochs.current_rank(self._shared.rank)

    def _progress(self, start: PassStart) -> Progress:
        world_size = self._rank.world_size
        fresh = self._epochs.beginning(start.pass_count, world_size)
        if not start.world_size:
            fresh.position = min(start.position, len(self))
            return fresh
        saved = msgspec.convert(fresh.as_dict() | start._asdict(), Progress, strict=False)
        return self._epochs.fitted(saved, world_size)
