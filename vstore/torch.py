"""PyTorch datasets over `Reader.windows` and `Reader.samples`, for the default collate function."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from vstore.errors import UsageError, require_extra
from vstore.read.group import whole_number
from vstore.sample.epochs import Mixing
from vstore.sample.samples import Samples
from vstore.sample.sliding import Windows

if TYPE_CHECKING:
    import torch
else:
    torch = require_extra("torch", "torch")

__all__ = ["MapDataset", "ShuffledDataset"]

_SIGNED = {"uint16": "int32", "uint32": "int64"}


def _tensors(items: Windows | Samples, index: int, epoch: int) -> dict[str, Any]:
    arrays = dict(items.get(index, epoch))
    if isinstance(items, Windows):
        arrays["times"] = items.microseconds(index)
    tensors = {}
    for name, values in arrays.items():
        if values.dtype.kind not in "iufb":
            raise UsageError(f"{name} holds {values.dtype}, which makes no tensor. Leave it out.")
        # PyTorch can do little with wide unsigned integers.
        tensors[name] = torch.from_numpy(
            values.astype(_SIGNED.get(values.dtype.name, values.dtype), copy=False)
        )
    return tensors | {"index": index}


def _checked(items: Windows | Samples) -> Windows | Samples:
    if not isinstance(items, Windows | Samples):
        raise UsageError(
            f"Expected reader.windows(...) or reader.samples(...), not {type(items).__name__}."
        )
    return items


def _shared(*numbers: int) -> torch.Tensor:
    """Persistent workers keep their copy of a dataset; only shared memory reaches them."""
    return torch.tensor(numbers, dtype=torch.int64).share_memory_()  # type: ignore[no-untyped-call,no-any-return]


class MapDataset(torch.utils.data.Dataset[dict[str, Any]]):
    """Items by index, for validation or a sampler of your own.

    An item is a dictionary of tensors with its `index`. A window's `times` are microseconds
    since 1970 in the store's calendar.
    """

    def __init__(self, items: Windows | Samples) -> None:
        self._items, self._epoch = _checked(items), _shared(0)

    def set_epoch(self, epoch: int) -> None:
        """Draw other random crops."""
        self._epoch[0] = whole_number(epoch, "epoch", 0)

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return _tensors(self._items, index, int(self._epoch[0]))


class ShuffledDataset(torch.utils.data.IterableDataset[dict[str, Any]]):
    """Each item once per epoch over all ranks and workers, in an order that suits the cache.

    `rank` and `world_size` default to those of `torch.distributed`, as it stands now. Every rank
    gets the same number of batches. Items are as those of `MapDataset`.
    """

    def __init__(
        self,
        items: Windows | Samples,
        seed: int = 0,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        mixing: Mixing = "cache",
    ) -> None:
        grouped = torch.distributed.is_available() and torch.distributed.is_initialized()
        self._rank = (torch.distributed.get_rank() if grouped else 0) if rank is None else rank
        default_size = torch.distributed.get_world_size() if grouped else 1
        self._world_size = default_size if world_size is None else world_size
        self._items, self._seed, self._mixing = _checked(items), seed, mixing
        self._state = _shared(0, 0, 1)
        self._length = len(self._share(0))

    def _share(self, epoch: int) -> Any:
        return self._items.shuffled(
            self._seed, epoch, self._rank, self._world_size, mixing=self._mixing
        ).indices

    def set_epoch(
        self, epoch: int, *, batches_done: int = 0, batch_size: int | None = None
    ) -> None:
        """Choose the epoch that the next iteration serves.

        To resume one, give the number of batches that this rank has had and their size, and keep
        the number of workers.
        """
        if whole_number(batches_done, "batches_done", 0) and batch_size is None:
            raise UsageError("batches_done needs the batch_size of the DataLoader.")
        size = 1 if batch_size is None else whole_number(batch_size, "batch_size", 1)
        self._state[:] = torch.tensor([whole_number(epoch, "epoch", 0), batches_done, size])

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[dict[str, Any]]:
        epoch, batches_done, batch_size = self._state.tolist()
        worker = torch.utils.data.get_worker_info()
        number, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        # Each worker takes one stretch of the order, so that its own cache serves it. The loader
        # asks them in turn and starts with worker 0, which must get the stretch that is next.
        lane = (number + batches_done) % workers
        had = len(range(lane, batches_done, workers))
        indices = np.array_split(self._share(epoch), workers)[lane][had * batch_size :]
        return (_tensors(self._items, index, epoch) for index in indices.tolist())
