"""The origins of the variables as a draft has them, in pages that are open while they change."""

from collections.abc import Mapping

import numpy as np

from vstore.schema.catalog import STEPS_PER_ORIGIN_PAGE
from vstore.schema.values import Array, Ints
from vstore.storage.commits import RecordArray


class OriginPages:
    def __init__(self, index: RecordArray, held: Mapping[str, tuple[int, ...]]) -> None:
        self._index, self._slots = index, {key: list(slots) for key, slots in held.items()}
        self._open: dict[tuple[str, int], Array] = {}

    def fit(self, steps: Mapping[str, int]) -> None:
        """Keep only these variables, with time axes of these lengths."""
        held, self._slots = self._slots, {}
        for key, count in steps.items():
            pages = -(-count // STEPS_PER_ORIGIN_PAGE)
            self._slots[key] = [*held.get(key, ()), *[0] * pages][:pages]
            last = self._page(key, pages - 1)
            self._open[key, pages - 1] = last[last[:, 0] < count]

    def _page(self, key: str, number: int) -> Array:
        if (key, number) in self._open:
            return self._open[key, number]
        slot = self._slots[key][number]
        return self._index.get(slot, Ints).unpack() if slot else np.zeros((0, 3), np.int64)

    def write(self, key: str, lines: Array, steps: range) -> None:
        """Replace the lines that start at these steps."""
        size = STEPS_PER_ORIGIN_PAGE
        for number in range(steps.start // size, -(-steps.stop // size)):
            held = self._page(key, number)
            before, after = held[held[:, 0] < steps.start], held[held[:, 0] >= steps.stop]
            own = lines[slice(*lines[:, 0].searchsorted([number * size, (number + 1) * size]))]
            # Lines of another width are of an earlier outline, whose stretches are all rewritten.
            parts = [part for part in (before, own, after) if part.shape[1] == own.shape[1]]
            self._open[key, number] = np.concatenate(parts)
            if (number + 1) * size <= steps.stop:
                self._close(key, number)

    def _close(self, key: str, number: int) -> None:
        lines = self._open.pop((key, number))
        self._slots[key][number] = self._index.put(Ints.pack(lines)) if len(lines) else 0

    def save(self) -> dict[str, tuple[int, ...]]:
        for key, number in list(self._open):
            self._close(key, number)
        return {key: tuple(slots) for key, slots in self._slots.items()}
