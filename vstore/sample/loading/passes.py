"""How the workers of a DataLoader agree on the count of a pass.

The main process never learns that a pass begins, and workers may end with it. So they count the
passes themselves, in memory that all share. There is no lock, which a killed worker could hold for
ever: each number is written whole, and workers that race write the same.
"""

from typing import NamedTuple

import numpy as np

from vstore.sample.epochs import PassCount
from vstore.schema.values import Array

_MOST_WORKERS = 1024
_KEPT = 4
_TOKEN_BITS = 32


class PassStart(NamedTuple):
    """Where a pass begins. The fields from `world_size` on are zero unless a state was loaded."""

    epoch: int
    deal: int
    reshuffles: int
    position: int = 0
    world_size: int = 0
    stretch_length: int = 0
    stretches_together: int = 0
    by_window: int = 0
    finished: int = 0
    unversioned_draws: int = 0

    @property
    def pass_count(self) -> PassCount:
        return PassCount(self.epoch, self.deal, self.reshuffles)


_WIDTH = len(PassStart._fields)
_SIZES = 1, _WIDTH, _KEPT * _WIDTH, _KEPT, *[_MOST_WORKERS] * 3


class Passes:
    """A view of `SIZE` shared integers, which are zero at first. Passes are numbered from 1."""

    SIZE = sum(_SIZES)

    def __init__(self, numbers: Array) -> None:
        parts = np.split(numbers, np.cumsum(_SIZES[:-1]))
        self._chosen_for, self._chosen = parts[:2]
        self._starts, self._workers = parts[2].reshape(_KEPT, _WIDTH), parts[3]
        self._marks = parts[4]
        """For each worker, the number of the last pass that it began, and that pass's token."""
        self._finished = parts[5]
        """For each worker, the number of the last pass that it finished."""
        self._neared = parts[6]
        """For each worker, the number of the last pass in which it came near to finishing."""

    @property
    def latest(self) -> int:
        return int(self._marks.max()) >> _TOKEN_BITS

    @property
    def is_next_chosen(self) -> bool:
        return bool(self._chosen_for[0] == self.latest + 1)

    def _start_of(self, number: int) -> PassStart:
        return PassStart(*self._starts[number % _KEPT].tolist())

    def start_after(self, number: int) -> PassStart:
        if self._chosen_for[0] == number + 1:
            return PassStart(*self._chosen.tolist())
        if not number:
            return PassStart(*PassCount.at(0))
        count = self._start_of(number).pass_count.begun()
        return PassStart(*(count.dealt_anew() if self._have_all(self._finished, number) else count))

    def _have_all(self, marks: Array, number: int) -> bool:
        return bool((marks[: self._workers[number % _KEPT]] >= number).all())

    def _is_deal_unknown(self, number: int) -> bool:
        """Whether the pass before came so near to finishing that other ranks may have finished."""
        if number == 1 or self._chosen_for[0] == number:
            return False
        is_near = self._have_all(self._neared, number - 1)
        return is_near and not self._have_all(self._finished, number - 1)

    def choose_next(self, start: PassStart) -> None:
        self._chosen[:] = start
        self._chosen_for[0] = self.latest + 1

    def correct(self, number: int, count: PassCount) -> None:
        """Record that a pass serves another epoch, from which later ones then count on."""
        self._starts[number % _KEPT, : len(count)] = count

    def begin(
        self, worker: int, workers: int, token: tuple[int, ...]
    ) -> tuple[int, PassStart, bool]:
        """Join the pass that another worker began with the same `token`, or else begin the next.

        Returns its number, its start, and whether its deal is unknown.
        """
        marks = np.array(self._marks)
        number, own = int(marks.max()) >> _TOKEN_BITS, hash(token) % (1 << _TOKEN_BITS)
        mark = number << _TOKEN_BITS | own
        joins = bool(number and mark in marks and marks[worker] != mark)
        number += not joins
        # This comes first, since a persistent worker may still be finishing the pass before.
        is_unknown = self._is_deal_unknown(number)
        if joins:
            start = self._start_of(number)
        else:
            start = self.start_after(number - 1)
            self._starts[number % _KEPT], self._workers[number % _KEPT] = start, workers
        self._marks[worker] = number << _TOKEN_BITS | own
        return number, start, is_unknown

    def come_near(self, workers: int | slice, number: int) -> None:
        self._neared[workers] = number

    def finish(self, worker: int, number: int) -> None:
        self._finished[worker] = self._neared[worker] = number
