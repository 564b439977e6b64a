"""Numbers that a process shares with its DataLoader workers."""

import os
from functools import cache
from typing import Any
from weakref import WeakSet

import torch

from vstore.sample.loading.progress import Rank, distributed_rank
from vstore.schema.values import Array

_HEADER = 2


class SharedNumbers:
    """Persistent workers keep their copy of a dataset, so only shared memory reaches them.

    A copy that is made for anything but a worker, such as another rank, gets numbers of its own.
    """

    def __init__(self, count: int) -> None:
        self._own(torch.zeros(_HEADER + count, dtype=torch.int64))

    @property
    def values(self) -> Array:
        self.refresh()
        numbers: Array = self._tensor.numpy()
        return numbers[_HEADER:]

    @property
    def rank(self) -> Rank | None:
        """The rank of the workers' parent in `torch.distributed`, which a spawned worker lacks."""
        self.refresh()
        rank, world_size = self._tensor[:_HEADER].tolist()
        return Rank(rank, world_size) if world_size else None

    def refresh(self) -> None:
        """Record the rank. This runs before any worker starts."""
        if torch.utils.data.get_worker_info() is None:
            if self._owner != os.getpid():
                self._own(self._tensor.clone())
            self._tensor.numpy()[:_HEADER] = distributed_rank() or (0, 0)

    def _own(self, tensor: torch.Tensor) -> None:
        self._tensor, self._owner = tensor.share_memory_(), os.getpid()  # type: ignore[no-untyped-call]
        _refreshed_before_forks().add(self)

    def __getstate__(self) -> dict[str, Any]:
        self.refresh()
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if not self._tensor.is_shared():
            self._own(self._tensor)
        _refreshed_before_forks().add(self)


@cache
def _refreshed_before_forks() -> WeakSet[SharedNumbers]:
    alive: WeakSet[SharedNumbers] = WeakSet()

    def refresh() -> None:
        for numbers in list(alive):
            numbers.refresh()

    os.register_at_fork(before=refresh)
    return alive
