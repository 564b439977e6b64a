"""The `Loader` of tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from vstore.sample.epochs import PassCount
from vstore.sample.items import Items
from vstore.sample.loading import loader
from vstore.sample.loading.batches import Collate, require_one_shape, stacked
from vstore.sample.locality import Mixing
from vstore.schema.values import Array
from vstore.torch.tensors import as_tensor


class _Sampler(NamedTuple):
    set_epoch: Callable[[int], None]


class Loader(loader.Loader):
    """Serves windows or samples in batches of tensors. Use it in place of a DataLoader.

    Lightning takes it as it is, also under DDP, and resumes it from a checkpoint.

    Parameters
    ----------
    items, batch_size, shuffle, seed, drop_last, prefetch, mixing, rank, world_size
        As for `vstore.Loader`, whose methods it has too.
    pin_memory
        Put batches into page-locked memory, for `tensor.to(device, non_blocking=True)`. Without a
        GPU this does nothing.

    Examples
    --------
    >>> import vstore.torch
    >>> samples = vstore.Reader("radklim.icechunk").samples(4, 2, crop={"y": 32, "x": 32})
    >>> batch = next(iter(vstore.torch.Loader(samples, 8, pin_memory=True)))
    >>> batch["target"].shape, batch["target"].dtype
    (torch.Size([8, 2, 1, 32, 32]), torch.float32)
    """

    batch_sampler = None
    """Not for users: Lightning reads it of whatever has a `sampler`."""

    def __init__(
        self,
        items: Items[Any],
        batch_size: int = 1,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        prefetch: int = 2,
        mixing: Mixing = "cache",
        rank: int | None = None,
        world_size: int | None = None,
        pin_memory: bool = False,
    ) -> None:
        super().__init__(
            items,
            batch_size,
            shuffle=shuffle,
            seed=seed,
            drop_last=drop_last,
            prefetch=prefetch,
            mixing=mixing,
            rank=rank,
            world_size=world_size,
        )
        self._pin_memory = pin_memory
        self._announced: tuple[int, int] | None = None
        """The epoch that a trainer last announced, and the deal at that time."""

    @property
    def sampler(self) -> _Sampler:
        """Not for users: where Lightning announces its epoch."""
        return _Sampler(self._follow_trainer)

    def _follow_trainer(self, epoch: int) -> None:
        """The loader's own count comes first, since a trainer takes a shortened epoch for done."""
        if self._loaded:
            # A trainer asks for no batch after the last, so it saves the end of its last epoch.
            saved = self._upcoming(rank := self._rank())
            left = self._epochs.size(rank) - saved.position
            if epoch > saved.epoch and self._batches_in(left) <= 0:
                self._choose(saved.count.begun().dealt_anew())
        elif self._announced is None:
            # The trainer makes a new loader for each epoch, or its checkpoint has no state of one.
            if not self._choices and epoch > self._next.deal:
                self._choose(PassCount.at(epoch))
        elif (epoch - 1, self._next.deal) == self._announced and self._next.reshuffles:
            # All ranks have broken off their last pass, as `limit_train_batches` makes them.
            self._next = self._next.dealt_anew()
        self._announced = epoch, self._next.deal

    def _collator(self) -> Collate:
        # A new thread would pin through GPU 0, whichever this rank uses.
        pins = self._pin_memory and torch.cuda.is_available()
        return partial(_tensor_of, gpu=torch.cuda.current_device() if pins else None)


def _tensor_of(name: str, values: Array | list[Any], gpu: int | None) -> Any:
    if isinstance(values, list) and all(isinstance(value, str) for value in values):
        return values
    if isinstance(values, list) and all(isinstance(value, torch.Tensor) for value in values):
        require_one_shape(name, [tuple(value.shape) for value in values])
        tensor = torch.stack(values)
    else:
        tensor = as_tensor(name, stacked(name, values))
    if gpu is None or not tensor.is_cpu:
        return tensor
    with torch.cuda.device(gpu):
        return tensor.pin_memory()
