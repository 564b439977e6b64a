"""Random numbers for a batch, which depend on nothing but the seed, the epoch and each item."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from vstore.schema.values import Array
from vstore.stats.hashing import GOLDEN, mixed

type Rows = Array | slice


class Draws:
    """A sequence of random numbers for each item of a batch.

    A call takes the next number of all items, or of `rows` only. An item's numbers are therefore
    the same in whichever batch it comes.
    """

    def __init__(self, seed: int, epoch: int, count: int, repeats: Array | None = None) -> None:
        """An item that has come before in its epoch, `repeats` times, gets other numbers."""
        self._entropy, self._count, self._repeats = [seed, epoch], count, repeats
        self._identity: tuple[Array, ...] = ()

    def __len__(self) -> int:
        return self._count

    def identify(self, *numbers: Array) -> None:
        """Make each sequence depend on integers that tell its item from all others."""
        self._identity = numbers

    @cached_property
    def _states(self) -> Array:
        """Made at the first draw, which samples without crops and members never come to."""
        states = np.full(self._count, np.random.SeedSequence(self._entropy).generate_state(1, "u8"))
        if self._repeats is not None:
            states ^= mixed(self._repeats.astype("u8"))
        for numbers in self._identity:
            states = mixed(states + GOLDEN) ^ numbers.astype("u8")
        return mixed(states)

    def random(self, rows: Rows = slice(None)) -> Array:
        """One float in [0, 1) for each item."""
        self._states[rows] += GOLDEN
        return np.asarray((mixed(self._states[rows]) >> 11) * 2.0**-53)

    def integers(self, counts: int | Array, rows: Rows = slice(None)) -> Array:
        """One integer in [0, count) for each item."""
        return np.asarray(self.random(rows) * counts).astype(np.int64)

    def ordered(self, names: Iterable[str]) -> list[str]:
        """The order in which to draw for some names. YAML writers reorder a config's mappings."""
        return sorted(names)
