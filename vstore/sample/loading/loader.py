"""`Loader`: batches that are read while the model works."""

from collections.abc import Generator, Mapping
from functools import partial
from typing import Any

import msgspec

from vstore.errors import UsageError
from vstore.read.archive import whole_number
from vstore.sample.epochs import Items, Mixing
from vstore.sample.loading.batches import Finish, stacked
from vstore.sample.loading.feed import Feed
from vstore.sample.loading.progress import Epochs, Place, Progress, labelled_plan, place_in_group


class Loader:
    """Serves windows or samples in batches, one epoch with each pass.

    It needs no worker processes: the reader's threads fetch ahead and decode straight into the
    batch. A batch is a dictionary of NumPy arrays, which are yours, with each item's "index".
    Windows add their "times", in microseconds since 1970. An error is raised when its batch is due.

    Parameters
    ----------
    items
        From `Reader.windows`, `Reader.samples` or `vstore.samples`.
    batch_size
        The number of items in a batch. It has no effect on their order.
    shuffle
        If true, ranks get equal shares, and fewer than `world_size` items sit each epoch out. If
        false, every item comes once and in order, so shares can differ by one item.
    seed
        Fixes the order, together with the epoch, the snapshot and the reader's `cache_bytes`.
    drop_last
        Leave out a last batch that would be short.
    prefetch
        The number of batches to decode ahead. Stored chunks are fetched much further ahead.
    mixing
        "cache" keeps overlapping items close enough to share decoded chunks; "full" is a uniform
        shuffle.
    rank, world_size
        Which of how many shares to serve; by default as `torch.distributed` says at each pass.

    See Also
    --------
    vstore.torch.Loader : The same with tensors.

    Examples
    --------
    >>> samples = vstore.Reader("radklim.icechunk").samples(4, 2, crop={"y": 32, "x": 32})
    >>> loader = vstore.Loader(samples, batch_size=8, drop_last=True)
    >>> for epoch in range(2):
    ...     for batch in loader:
    ...         rain = batch["input"]
    >>> rain.shape, batch["index"].shape
    ((8, 4, 1, 32, 32), (8,))
    """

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
    ) -> None:
        self._epochs = Epochs(items, seed, mixing, shuffle, rank, world_size)
        self.batch_size = whole_number(batch_size, "batch_size", 1)
        self._prefetch = whole_number(prefetch, "prefetch", 0)
        self._drop_last = drop_last
        self._next_epoch: int | None = None
        """None until a pass, `set_epoch` or a state has said."""
        self._loaded: Progress | None = None
        self._serving: Progress | None = None

    def __len__(self) -> int:
        """The number of batches in this rank's share of a whole epoch, even after a resume."""
        return self._batches_in(self._epochs.size(self._place()))

    def __iter__(self) -> Generator[Any]:
        """An epoch is used up only once a batch is asked for: frameworks call `iter` as a test."""
        self._serving = None
        return self._pass()

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. Later passes count on from it.

        Parameters
        ----------
        epoch
            Fixes the order and the random crops. If a state of this same epoch has just been
            loaded, the pass is still the rest of it.

        Examples
        --------
        >>> loader = vstore.Loader(vstore.Reader("radklim.icechunk").windows(3), 4)
        >>> loader.set_epoch(7)
        >>> loader.state_dict()["epoch"]
        7
        """
        self._next_epoch, self._serving = whole_number(epoch, "epoch", 0), None
        if self._loaded and self._loaded.epoch != epoch:
            self._loaded = None

    def state_dict(self) -> dict[str, Any]:
        """Say what has been handed out, however much has been read ahead.

        Returns
        -------
        dict
            Plain JSON, with the "epoch" and the "position" in it. Once a pass has ended, that is
            the beginning of the next. The state of any rank serves all that are in step with it.

        Examples
        --------
        >>> loader = vstore.Loader(vstore.Reader("radklim.icechunk").windows(3), 4)
        >>> batch = next(iter(loader))
        >>> state = loader.state_dict()
        >>> state["epoch"], state["position"]
        (0, 4)
        """
        progress = self._serving or self._loaded or self._upcoming(self._place())
        state: dict[str, Any] = msgspec.to_builtins(progress)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass exactly the rest of a saved epoch.

        Parameters
        ----------
        state
            From `state_dict`. The batch size, threads, cache size and mixing may have been others.

        Raises
        ------
        UsageError
            If the items, snapshot or seed were others, or amid an epoch the world size. While that
            is not yet known, the next pass raises this.

        Examples
        --------
        >>> windows = vstore.Reader("radklim.icechunk").windows(3)
        >>> before, after = vstore.Loader(windows, 4), vstore.Loader(windows, 10)
        >>> batch = next(iter(before))
        >>> after.load_state_dict(before.state_dict())
        >>> sum(len(batch["index"]) for batch in after) == len(windows) - 4
        True
        """
        progress = Progress.parse(state)
        self._epochs.require_own(progress)
        if self._epochs.world_size is not None or place_in_group():
            progress = self._fitted(progress, self._place())
        self._loaded, self._next_epoch, self._serving = progress, progress.epoch, None

    def __repr__(self) -> str:
        return f"<vstore Loader: batches of {self.batch_size} from {self._epochs.items}>"

    def _place(self) -> Place:
        place = self._epochs.place()
        if self._epochs.rank is None and place[1] > 1 and not place_in_group():
            raise UsageError(
                f"world_size={place[1]} needs a rank: give one, or set up torch.distributed first."
            )
        return place

    def _batches_in(self, items: int) -> int:
        return items // self.batch_size if self._drop_last else -(-items // self.batch_size)

    def _fitted(self, progress: Progress, place: Place) -> Progress:
        dropped = self.batch_size - 1 if self._drop_last else 0
        return self._epochs.fitted(progress, place[1], dropped)

    def _upcoming(self, place: Place) -> Progress:
        if self._loaded:
            return self._fitted(self._loaded, place)
        return self._epochs.beginning(self._next_epoch or 0, place[1])

    def _finisher(self) -> Finish:
        """Called in the caller's thread, for use in the others."""
        return stacked

    def _pass(self) -> Generator[Any]:
        place = self._place()
        progress = self._upcoming(place)
        rest = self._epochs.indices(progress, place)[progress.position :]
        self._loaded, self._next_epoch, self._serving = None, progress.epoch + 1, progress
        rest = rest[: self._batches_in(len(rest)) * self.batch_size]
        plan_of = partial(labelled_plan, self._epochs.items, epoch=progress.epoch)
        feed = Feed(
            plan_of, rest, self._finisher(), batch_size=self.batch_size, prefetch=self._prefetch
        )

        def hand_out(left: int) -> Any:
            batch = feed.take()
            progress.position += min(left, self.batch_size)
            if left <= self.batch_size:
                # Who goes by `len` never asks again.
                feed.close()
            return batch

        try:
            feed.start(self._epochs.stores)
            for left in range(len(rest), 0, -self.batch_size):
                yield hand_out(left)
        finally:
            feed.close()
        if self._serving is progress:
            self._serving = None
