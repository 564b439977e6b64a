"""The random draws with which an epoch goes on whose Loader state has no version."""

from collections.abc import Iterable

import numpy as np

from vstore.sample.samplers.draws import Draws, Rows
from vstore.schema.values import Array


class UnversionedDraws(Draws):
    """Each item has a generator of NumPy's, seeded with its index before any slice."""

    def __init__(self, seed: int, epoch: int, indices: Array) -> None:
        super().__init__(seed, epoch, len(indices))
        generators = (np.random.default_rng([seed, epoch, index]) for index in indices.tolist())
        self._generators = np.fromiter(generators, object)

    def random(self, rows: Rows = slice(None)) -> Array:
        return np.array([generator.random() for generator in self._generators[rows]])

    def integers(self, counts: int | Array, rows: Rows = slice(None)) -> Array:
        pairs = np.broadcast(self._generators[rows], counts)
        return np.array([generator.integers(count) for generator, count in pairs], np.int64)

    def ordered(self, names: Iterable[str]) -> list[str]:
        return list(names)
