"""From a sample's anchor to the times of its frames. All times here are microseconds."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from vstore.errors import UsageError
from vstore.sample.schedule import Extent, is_count
from vstore.schema import dates
from vstore.schema.timeaxis import TimeAxis
from vstore.schema.values import Array

NEVER = -(2**62)
"""The time of a frame that lies off the axis."""
MOST_FRAMES = 1_000_000
_LONGEST = 20_000 * 366 * dates.DAY // 1000
_LONGEST_LATTICE = 1 << 21


def signed_duration(given: Any, name: str) -> int:
    sign, size = 1, given
    if isinstance(given, str) and given.lstrip().startswith(("+", "-")):
        sign, size = -1 if given.lstrip()[0] == "-" else 1, given.lstrip()[1:]
    is_zero = (is_count(size) and size == 0) or (isinstance(size, str) and size == "0")
    try:
        microseconds, rest = (0, 0) if is_zero else divmod(dates.parse_duration(size), 1000)
    except UsageError:
        raise UsageError(
            f"Cannot read {name}={given!r} as a duration. Give '6h', '5min' or a timedelta."
        ) from None
    if rest or abs(microseconds) > _LONGEST:
        raise UsageError(
            f"{name}={given!r} is no whole number of microseconds, or longer than any archive."
        )
    return sign * microseconds


def duration(given: Any, name: str) -> int:
    if (microseconds := signed_duration(given, name)) < 0:
        raise UsageError(f"{name} cannot be negative, as {given!r} is.")
    return microseconds


def extent(given: Any, name: str) -> Extent:
    """A positive duration or number of steps."""
    is_steps = is_count(given) and not isinstance(given, bool)
    amount = int(given) if is_steps else signed_duration(given, name)
    if not 0 < amount <= (MOST_FRAMES**2 if is_steps else _LONGEST):
        raise UsageError(
            f"{name} must be a positive duration or a number of steps of at least 1 that an "
            f"archive can have, not {given!r}."
        )
    return Extent(amount, is_steps)


def describe(microseconds: int) -> str:
    return dates.format_duration(microseconds * 1000) if microseconds else "0h"


def steady_cadence(axis: TimeAxis) -> int | None:
    """The duration of a step, if every step has the same."""
    first, *others = axis.periods
    is_steady = axis.is_regular and not (others or first.months or axis.wobble)
    return first.cadence if is_steady else None


@dataclass(frozen=True)
class Move:
    """For each frame, or for all alike: a number of steps or of microseconds."""

    amounts: tuple[int, ...] | range
    in_steps: bool

    def apply(self, times: Array, axis: TimeAxis | None) -> Array:
        amounts = np.array(self.amounts, np.int64)[:, None]
        if not self.in_steps:
            return np.asarray(times + amounts)
        assert axis is not None
        # A time between two stamps stays as far from the stamp before it, where there is room.
        here = axis.positions_before(times + axis.wobble + 1) - 1
        there, last = here + amounts, axis.position_count - 1
        stamp, following = (_due(axis, there + ahead) for ahead in (0, 1))
        moved = stamp + (times - _due(axis, here))
        moved = np.where(there < last, np.minimum(moved, following - 1), moved)
        return np.where((here >= 0) & (there >= 0) & (there <= last), moved, NEVER)


def _due(axis: TimeAxis, positions: Array) -> Array:
    within = np.clip(positions, 0, axis.position_count - 1)
    return axis.ticks_at(within.ravel()).reshape(within.shape)


class Lattice(NamedTuple):
    """The frames that neighbouring anchors share: each is `times[place + shift]`."""

    times: Array
    places: Array
    """Rising, one for each anchor."""
    shifts: Array
    """Rising, one for each frame."""

    def all_frames(self, is_there: Array) -> Array:
        """From a verdict for each time to one for each anchor."""
        whole = np.ones(self.places[-1] + 1, bool)
        for shift in self.shifts.tolist():
            whole &= is_there[shift : shift + len(whole)]
        return whole.take(self.places)


@dataclass(frozen=True)
class Offsets:
    """Moves that are made one after the other."""

    moves: tuple[Move, ...]

    def __getstate__(self) -> dict[str, Any]:
        return {"moves": self.moves}

    @classmethod
    def parse(cls, at: Any) -> "Offsets":
        at = at[()] if isinstance(at, np.ndarray) else at
        is_several = isinstance(at, Iterable) and not isinstance(at, str)
        given = list(islice(at, MOST_FRAMES + 1)) if is_several else [at]
        if not 0 < len(given) <= MOST_FRAMES:
            raise UsageError(f"at takes from 1 to {MOST_FRAMES:,} durations, such as '-1h'.")
        if all(is_count(one) and abs(one) < MOST_FRAMES**2 for one in given) and any(given):
            return cls((Move(tuple(map(int, given)), in_steps=True),))
        return cls((Move(tuple(signed_duration(one, "at") for one in given), in_steps=False),))

    def __len__(self) -> int:
        return max(len(move.amounts) for move in self.moves)

    @property
    def counts_steps(self) -> bool:
        return any(move.in_steps for move in self.moves)

    def as_durations(self, cadence: int) -> "Offsets":
        total = np.zeros(len(self), object)
        for move in self.moves:
            total += np.array(move.amounts, object) * (cadence if move.in_steps else 1)
        if max(map(abs, total)) > _LONGEST:
            raise UsageError("The frames lie further apart than any archive is long.")
        return Offsets((Move(tuple(total), in_steps=False),))

    def apply(self, anchors: Array, axis: TimeAxis | None) -> Array:
        """The time of each frame, as (frame, anchor). Steps are those of `axis`."""
        times = anchors[None]
        for move in self.moves:
            times = move.apply(times, axis)
        return times

    @cached_property
    def _totals(self) -> Array:
        return np.unique(sum(np.array(move.amounts, np.int64) for move in self.moves))

    def lattice(self, anchors: Array, axis: TimeAxis | None) -> Lattice | None:
        """For rising anchors, if that makes fewer times to look up than `apply` does."""
        if min(len(anchors), len(self)) < 2 or len({move.in_steps for move in self.moves}) > 1:
            return None
        totals, unit = self._totals, 1
        if axis is None:
            apart = int(np.gcd.reduce(totals - totals[0]))
            unit = math.gcd(int(np.diff(anchors).min()), apart)
            first, places = int(anchors[0]), (anchors - anchors[0]) // unit
            is_on_lattice = places * unit + first == anchors
        else:
            positions = axis.positions_before(anchors)
            first, places = int(positions[0]), positions - positions[0]
            is_on_lattice = _due(axis, positions) == anchors
        shifts = (totals - totals[0]) // unit
        length = int(places[-1] + shifts[-1]) + 1
        if length > min(len(anchors) * len(shifts), _LONGEST_LATTICE) or not is_on_lattice.all():
            return None
        times = first + totals[0] + unit * np.arange(length)
        if axis is not None:
            times = np.where((times >= 0) & (times < axis.position_count), _due(axis, times), NEVER)
        return Lattice(times, places, shifts)

    def __str__(self) -> str:
        texts = []
        for move in self.moves:
            amounts = move.amounts
            shown = amounts if len(amounts) < 4 else (amounts[0], amounts[-1])
            words = [str(amount) if move.in_steps else describe(amount) for amount in shown]
            text = ", ".join(words) if len(amounts) < 4 else " to ".join(words)
            texts.append(f"{text} steps" if move.in_steps else text)
        return " and then ".join(texts)
