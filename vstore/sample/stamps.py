"""The time stamps of some variables, which may be fewer than their store's."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from vstore.errors import UsageError
from vstore.read.archive import Archive, Span
from vstore.schema.coverage import held_steps, unpacked_presence, whole_steps
from vstore.schema.timeaxis import TimeAxis
from vstore.schema.values import Array


@dataclass(frozen=True, eq=False)
class Stamps:
    """An axis with cadences and gaps of its own."""

    axis: TimeAxis
    steps: Array | None
    """The store's step for each stamp; None if they are all the store's stamps."""

    def store_steps(self, own: Array) -> Array:
        """-1, for a lacking step, stays."""
        return own if self.steps is None else np.where(own < 0, -1, self.steps[own])


def stamps_at(archive: Archive, held: Array) -> Stamps:
    """Variables that hold the same steps share one axis, and what has been worked out about it."""

    def make() -> Stamps:
        axis = archive.axis
        if held.all():
            return Stamps(axis, None)
        steps = np.flatnonzero(held)
        return Stamps(TimeAxis(axis.ticks[steps], axis.tick_ns, axis.calendar), steps)

    return archive.cached(("stamps", np.packbits(held).tobytes()), make)


def held_fields(
    archive: Archive, name: str, spans: Mapping[str, Span], along: str | None = None
) -> Array:
    """For each step, and each index of `along`, whether all other fields in `spans` are held."""
    variable = archive.variables[name]
    presence = variable.presence
    if presence is None:
        held = held_steps(variable, len(archive.axis))
    else:
        cut = (slice(None) if dim == along else slice(*spans[dim]) for dim in presence.dims)
        others = tuple(axis for axis, dim in enumerate(presence.dims, 1) if dim != along)
        held = unpacked_presence(presence)[0][:, *cut].all(axis=others)
    if along is None or held.ndim == 2:
        return np.asarray(held)
    size = variable.shape[variable.dims.index(along)] if along in variable.dims else 1
    return np.broadcast_to(held[:, None], (len(held), size))


def stamps_of_any(archive: Archive, names: Iterable[str]) -> Stamps:
    held = np.zeros(len(archive.axis), bool)
    for name in names:
        held |= held_steps(archive.variables[name], len(held))
    return stamps_at(archive, held)


def stamps_of_all(archive: Archive, parts: Iterable[tuple[str, Mapping[str, Span]]]) -> Stamps:
    """Where each variable is whole within its spans."""
    held, names = np.ones(len(archive.axis), bool), []
    for name, spans in parts:
        variable = archive.variables[name]
        whole = whole_steps(variable, len(held), spans)
        if variable.presence and not whole.any():
            raise UsageError(
                f"No time stamp holds all of {name} along {' and '.join(variable.presence.dims)}. "
                "Choose the leads, members or levels that you need with region, read fewer "
                "variables, or take windows with gaps='fill'."
            )
        held &= whole
        names.append(name)
        if not held.any():
            raise UsageError(
                f"No time stamp holds all of {', '.join(dict.fromkeys(names))}. Read fewer "
                "variables, take windows with gaps='fill', or give each a stream with "
                "match='previous'."
            )
    return stamps_at(archive, held)
