"""Which steps of its store a variable holds; at the others it reads as missing."""

from collections.abc import Mapping

import numpy as np

from vstore.schema.catalog import Presence, Variable
from vstore.schema.values import Array, Ints


def held_steps(variable: Variable, steps: int) -> Array:
    """For each step, whether a file holds any field of the variable there.

    Small coordinates and texts keep no record of that, and count as held throughout.
    """
    if variable.held is None:
        return np.ones(steps, bool)
    starts, counts = variable.held.unpack().T[:2]
    if counts.sum() == steps:
        return np.ones(steps, bool)
    changes = np.zeros(steps + 1, np.int8)
    changes[starts] += 1
    changes[starts + counts] -= 1
    return np.cumsum(changes[:-1], dtype=np.int8) > 0


def packed_steps(is_held: Array) -> Ints:
    """The `held` of a variable; the inverse of `held_steps`."""
    lines = np.flatnonzero(np.diff(is_held, prepend=False, append=False)).reshape(-1, 2)
    lines[:, 1] -= lines[:, 0]
    return Ints.pack(lines)


def unpacked_presence(presence: Presence) -> tuple[Array, Array]:
    """Which fields are held at each step, and which at any."""
    return presence.unpack(), presence.ever


def has_place(variable: Variable, place: Mapping[str, int]) -> bool:
    """Variables share a dimension of levels, and need not each have all of them."""
    if variable.presence is None:
        return True
    ever = variable.presence.ever
    return bool(ever[tuple(place.get(dim, slice(None)) for dim in variable.presence.dims)].any())


def whole_steps(variable: Variable, steps: int, spans: Mapping[str, tuple[int, int]]) -> Array:
    """For each step, whether it holds all the leads, members and levels within `spans`.

    Those that the variable has at no step are not missed.
    """
    if variable.presence is None:
        return held_steps(variable, steps)
    cut = tuple(slice(*spans[dim]) for dim in variable.presence.dims)
    held, ever = unpacked_presence(variable.presence)
    fields = held[:, *cut].reshape(steps, -1)
    return np.asarray(fields[:, ever[cut].ravel()].all(axis=1) & fields.any(axis=1))


def lacking_fields(variable: Variable) -> int:
    """How many leads, members and levels are lacking at steps that hold others."""
    if variable.presence is None:
        return 0
    held, ever = unpacked_presence(variable.presence)
    return int(held.reshape(len(held), -1).any(axis=1).sum() * ever.sum() - held.sum())
