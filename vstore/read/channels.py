"""Channels: each level of each variable, named like `t_850`."""

import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from vstore.read.archive import Archive, Span
from vstore.schema.coverage import has_place
from vstore.schema.values import decode_text


@dataclass(frozen=True)
class Channel:
    name: str
    variable: str
    place: tuple[tuple[str, int], ...] = ()
    """Its index in each dimension along which the variable's channels lie."""


def channels_of(
    group: Archive, name: str, shared: Collection[str], spans: Mapping[str, Span]
) -> list[Channel]:
    """One for each place in the dimensions other than `shared`, which are at least the grid's.

    Levels that only other variables have are left out.
    """
    variable = group.variables[name]
    dims = [dim for dim in variable.dims if dim not in shared]
    labels = {dim: labels_of(group, name, dim) for dim in dims}
    channels = []
    for indices in itertools.product(*(range(*spans[dim]) for dim in dims)):
        place = tuple(zip(dims, indices, strict=True))
        if has_place(variable, dict(place)):
            label = "_".join([name, *(labels[dim][index] for dim, index in place)])
            channels.append(Channel(label, name, place))
    return channels


def labels_of(group: Archive, name: str, dim: str) -> tuple[str, ...]:
    """A different text for each index of a variable's dimension: its coordinate, or the index."""
    variable = group.variables[name]
    size = variable.shape[variable.dims.index(dim)]
    return group.cached(("labels", dim, size), lambda: _labels(group, dim, size))


def _labels(group: Archive, dim: str, size: int) -> tuple[str, ...]:
    coordinate = group.variables.get(dim)
    if coordinate and coordinate.dims[:1] == (dim,) and coordinate.time_axis is None:
        values = group.read(dim, [0])[0]
        if values.dtype.kind == "S":
            values = values.reshape(size, -1).view(f"S{values[0].size * values.itemsize}")[:, 0]
        if values.ndim == 1:
            for labels in (tuple(map(_short_label, values.tolist())), tuple(map(str, values))):
                if len(set(labels)) == size:
                    return labels
    return tuple(map(str, range(size)))


def _short_label(value: object) -> str:
    if isinstance(value, bytes):
        return decode_text(value).strip()
    return f"{value:g}" if isinstance(value, float) else str(value)
