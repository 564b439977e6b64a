"""A bounded cache of arrays for the statistics of one archive."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress


class Recent[K: Hashable, V]:
    """Keeps the values that were last used, and makes the others in one call.

    It takes no lock, so that neither a fork nor Ctrl-C can leave one held. At worst two threads
    make the same value.
    """

    def __init__(self, most: int, keeps: Callable[[V], bool] = lambda _: True) -> None:
        self._most, self._keeps, self._values = max(1, most), keeps, OrderedDict[K, V]()

    def get(self, keys: Sequence[K], make: Callable[[list[int]], Sequence[V]]) -> list[V]:
        """`make` gets the places in `keys` of the values that are lacking."""
        found = {at: v for at, key in enumerate(keys) if (v := self._values.get(key)) is not None}
        if lacking := [at for at in range(len(keys)) if at not in found]:
            found.update(zip(lacking, make(lacking), strict=True))
        with suppress(KeyError):
            for at, value in found.items():
                if self._keeps(value):
                    self._values[keys[at]] = value
                    self._values.move_to_end(keys[at])
            while len(self._values) > self._most:
                self._values.popitem(last=False)
        return [found[at] for at in range(len(keys))]
