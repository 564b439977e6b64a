"""`Loader`: batches that are read while the model works."""

from collections.abc import Callable, Generator, Mapping
from typing import Any

from vstore.errors import UsageError
from vstore.read.archive import whole_number
from vstore.sample.epochs import PassCount
from vstore.sample.items import Items
from vstore.sample.loading.batches import WORTH_A_ROW, Collate, require_room, stacked
from vstore.sample.loading.feed import Feed
from vstore.sample.loading.progress import Epochs, Progress, Rank, distributed_rank
from vstore.sample.locality import Mixing
from vstore.schema.values import Array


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
        false, every item comes once and in order, so shares can differ by one item, or by one
        anchor of `tiles`.
    seed
        Fixes the order, together with the epoch, the snapshot and the reader's `cache_bytes`.
    drop_last
        Leave out a last batch that would be short.
    prefetch
        The number of batches to decode ahead. Stored chunks are fetched much further ahead.
    mixing
        "cache" keeps overlapping items close enough to share decoded chunks; "full" shuffles
        the windows uniformly. Under both, the crops of one window share its decoded chunks.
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
        self._next = PassCount.at(0)
        self._choices = 0
        """How often `set_epoch` or a state has chosen the next pass."""
        self._loaded: Progress | None = None
        self._serving: Progress | None = None
        self._require_room()

    def __len__(self) -> int:
        """The number of batches in this rank's share of a whole epoch, even after a resume."""
        return self._batches_in(self._epochs.size(self._rank()))

    def __iter__(self) -> Generator[Any]:
        """A pass begins only when a batch is asked for, since frameworks call `iter` as a test."""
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
        count = PassCount.at(epoch)
        if self._loaded and self._loaded.epoch == count.epoch:
            self._choose(self._loaded.count, self._loaded)
        else:
            self._choose(count)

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
        return (self._serving or self._loaded or self._upcoming(self._rank())).as_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass exactly the rest of a saved epoch.

        Parameters
        ----------
        state
            From `state_dict`. The batch size, threads, cache size and mixing may have been others.
            If it was saved at the end of an epoch, so may the items, snapshot and world size.

        Raises
        ------
        UsageError
            If the seed was another, or amid an epoch the items, their statistics, the snapshot or
            the world size. While the world size is not yet known, the next pass raises this.

        Examples
        --------
        >>> windows = vstore.Reader("radklim.icechunk").windows(3)
        >>> before, after = vstore.Loader(windows, 4), vstore.Loader(windows, 10)
        >>> batch = next(iter(before))
        >>> after.load_state_dict(before.state_dict())
        >>> sum(len(batch["index"]) for batch in after) == len(windows) - 4
        True
        """
        progress = self._epochs.accepted(state)
        if self._epochs.world_size is not None or distributed_rank():
            progress = self._fitted(progress, self._rank())
        self._choose(progress.count, progress)

    def __repr__(self) -> str:
        return f"<vstore Loader: batches of {self.batch_size} from {self._epochs.items}>"

    def _choose(self, count: PassCount, loaded: Progress | None = None) -> None:
        self._next, self._loaded, self._serving = count, loaded, None
        self._choices += 1

    def _require_room(self) -> None:
        items = self._epochs.items
        if total := len(items) // self._epochs.current_rank().world_size:
            # What a function makes of an item is checked when the first batch is allocated.
            item_bytes = items._item_bytes()
            item_bytes = min(item_bytes, WORTH_A_ROW) if items._is_mapped else item_bytes
            size = min(self.batch_size, total)
            require_room(size, item_bytes, min(self._prefetch + 1, total // size))

    def _rank(self) -> Rank:
        rank = self._epochs.current_rank()
        if self._epochs.rank is None and rank.world_size > 1 and not distributed_rank():
            raise UsageError(
                f"world_size={rank.world_size} needs a rank: give one, or set up torch.distributed "
                "first."
            )
        return rank

    def _batches_in(self, items: int) -> int:
        return items // self.batch_size if self._drop_last else -(-items // self.batch_size)

    def _fitted(self, progress: Progress, rank: Rank) -> Progress:
        dropped = self.batch_size - 1 if self._drop_last else 0
        return self._epochs.fitted(progress, rank.world_size, dropped)

    def _upcoming(self, rank: Rank) -> Progress:
        if self._loaded:
            return self._fitted(self._loaded, rank)
        return self._epochs.beginning(self._next, rank.world_size)

    def _collator(self) -> Collate:
        """It is made in the caller's thread, and used in the others."""
        return stacked

    def _pass(self) -> Generator[Any]:
        rank = self._rank()
        progress = self._upcoming(rank)
        rest = self._epochs.indices(progress, rank)[progress.position :]
        rest = rest[: self._batches_in(len(rest)) * self.batch_size]
        count = progress.count if self._loaded else self._next
        self._next, self._loaded, self._serving = count.begun(), None, progress
        choices = self._choices

        def finish() -> None:
            if self._choices == choices:
                self._next = self._next.dealt_anew()

        # Callers that go by `len` never ask again after the last batch. But if that is also the
        # first, only asking again tells a whole pass from a look at one batch.
        if len(rest) > self.batch_size:
            yield from self._batches(rest, progress, finish)
        else:
            yield from self._batches(rest, progress, lambda: None)
            finish()
        if self._serving is progress:
            self._serving = None

    def _batches(
        self, indices: Array, progress: Progress, before_last: Callable[[], None]
    ) -> Generator[Any]:
        if not len(indices):
            return
        feed = Feed(
            self._epochs.items_of(progress),
            indices,
            progress.epoch,
            batch_size=self.batch_size,
            prefetch=self._prefetch,
            uncached=self._epochs.uncached,
            collate=self._collator(),
        )

        # No variable of the generator may hold a batch, or its memory could not be used again.
        def hand_out(left: int) -> Any:
            batch = feed.take()
            progress.position += min(left, self.batch_size)
            if left <= self.batch_size:
                progress.finished = True
                feed.close()
                before_last()
            return batch

        try:
            feed.start()
            for left in range(len(indices), 0, -self.batch_size):
                yield hand_out(left)
        finally:
            feed.close()
