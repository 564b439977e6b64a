"""Random numbers for a batch, which depend on nothing but the seed, the epoch and each item."""

from collections.abc import Iterable

import numpy as np

from vstore.schema.values import Array
from vstore.stats.hashing import GOLDEN, mixed

type Rows = Array | slice


class Draws:
    """A sequence of random numbers for each item of a batch.

    A call takes the next number of all items, or of `rows` only. An item's numbers are therefore
    the same in whichever batch it comes.
    """

    def __init__(self, seed: int, epoch: int, count: int) -> None:
        self._states = np.full(count, np.random.SeedSequence([seed, epoch]).generate_state(1, "u8"))

    def __len__(self) -> int:
        return len(self._states)

    def identify(self, *numbers: Array) -> None:
        """Make each sequence depend on integers that tell its item from all others."""
        for own in numbers:
            self._states = mixed(self._states + GOLDEN) ^ own.astype("u8")
        self._states = mixed(self._states)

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

    def vary(self, repeats: Array) -> None:
        """Give other numbers to the items that have come before in their epoch, so many times."""
        self._states ^= mixed(repeats.astype("u8"))
