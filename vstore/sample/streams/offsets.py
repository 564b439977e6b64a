"""From a sample's anchor to the times of its frames. All times here are microseconds."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from vstore.errors import UsageError, counted
from vstore.sample.schedule import Extent, is_count
from vstore.schema import dates
from vstore.schema.timeaxis import TimeAxis
from vstore.schema.values import Array

NEVER = -(2**62)
"""The time of a frame that lies off the axis."""
MOST_FRAMES = 1_000_000
_LONGEST = 20_000 * 366 * dates.DAY // 1000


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
    if isinstance(given, Extent):
        return given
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


def describe_extent(given: Extent) -> str:
    return counted(given.amount, "step") if given.in_steps else describe(given.amount)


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


@dataclass(frozen=True)
class Offsets:
    """Moves that are made one after the other."""

    moves: tuple[Move, ...]

    @classmethod
    def parse(cls, at: Any) -> "Offsets":
        if isinstance(at, Offsets):
            return at
        if isinstance(at, Mapping) and list(at) == ["moves"]:
            # In a chain, a move of no steps stays one of steps, so that it keeps to the stamps.
            moves = ((cls.parse(given).moves[0], is_count(given[0])) for given in at["moves"])
            return cls(tuple(Move(move.amounts, in_steps) for move, in_steps in moves))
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
        """The time of each frame, as (anchor, frame). Steps are those of `axis`."""
        times = anchors[None]
        for move in self.moves:
            times = move.apply(times, axis)
        return times.T

    def outermost(self) -> "Offsets":
        """Only the earliest and the latest frame, if one move sets the frames apart."""
        if sum(len(move.amounts) > 1 for move in self.moves) != 1:
            return self
        ends = (Move((min(move.amounts), max(move.amounts)), move.in_steps) for move in self.moves)
        return Offsets(tuple(ends))

    def to_config(self) -> Any:
        """What `parse` reads as the same offsets."""
        moves = [
            [amount if move.in_steps else describe(amount) for amount in move.amounts]
            for move in self.moves
        ]
        return moves[0] if len(moves) == 1 and any(moves[0]) else {"moves": moves}

    def __str__(self) -> str:
        texts = []
        for move in self.moves:
            amounts = move.amounts
            shown = amounts if len(amounts) < 4 else (amounts[0], amounts[-1])
            words = [str(amount) if move.in_steps else describe(amount) for amount in shown]
            text = ", ".join(words) if len(amounts) < 4 else " to ".join(words)
            texts.append(f"{text} steps" if move.in_steps else text)
        return " and then ".join(texts)
