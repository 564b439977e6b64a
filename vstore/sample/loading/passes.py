"""How the workers of a DataLoader agree on the epoch of a pass.

The main process never learns that a pass begins, and workers may end with it. So they count the
passes themselves, in memory that all share. There is no lock, which a killed worker could hold for
ever: each number is written whole, and workers that race write the same.
"""

from typing import NamedTuple

import numpy as np

from vstore.schema.values import Array

_MOST_WORKERS = 1024
_KEPT = 4
_TOKEN_BITS = 32


class Start(NamedTuple):
    """Where a pass begins. Zeros stand for what was not said."""

    epoch: int
    position: int = 0
    world_size: int = 0
    stretch_length: int = 0
    stretches_together: int = 0
    batches_done: int = 0
    batch_size: int = 0
    workers: int = 0


_WIDTH = len(Start._fields)
_STARTS_AT = 1 + _WIDTH
_MARKS_AT = _STARTS_AT + _KEPT * _WIDTH


class Passes:
    """A view of `SIZE` shared integers, which are zero at first. Passes count from 1."""

    SIZE = _MARKS_AT + _MOST_WORKERS

    def __init__(self, numbers: Array) -> None:
        self._chosen_for, self._chosen = numbers[:1], numbers[1:_STARTS_AT]
        self._starts = numbers[_STARTS_AT:_MARKS_AT].reshape(_KEPT, _WIDTH)
        self._marks = numbers[_MARKS_AT:]
        """By worker: the number of the last pass that it began, and that pass's token."""

    @property
    def count(self) -> int:
        return int(self._marks.max()) >> _TOKEN_BITS

    @property
    def is_next_chosen(self) -> bool:
        return bool(self._chosen_for[0] == self.count + 1)

    def start_of(self, number: int) -> Start:
        return Start(*self._starts[number % _KEPT].tolist())

    def start_after(self, number: int) -> Start:
        if self._chosen_for[0] == number + 1:
            return Start(*self._chosen.tolist())
        return Start(self.start_of(number).epoch + 1 if number else 0)

    def choose_next(self, start: Start) -> None:
        self._chosen[:] = start
        self._chosen_for[0] = self.count + 1

    def correct(self, number: int, epoch: int) -> None:
        """Say that a pass serves another epoch, from which later ones then count on."""
        self._starts[number % _KEPT, 0] = epoch

    def begin(self, worker: int, workers: int, token: tuple[int, ...]) -> tuple[int, Start]:
        """Join the pass that another worker began with the same `token`, or else begin the next."""
        marks = np.array(self._marks)
        number, own = int(marks.max()) >> _TOKEN_BITS, hash(token) % (1 << _TOKEN_BITS)
        mark = number << _TOKEN_BITS | own
        if number and mark in marks and marks[worker] != mark:
            start = self.start_of(number)
        else:
            start = self.start_after(number)
            start = start._replace(workers=start.workers or workers)
            number += 1
            self._starts[number % _KEPT] = start
        self._marks[worker] = number << _TOKEN_BITS | own
        return number, start
