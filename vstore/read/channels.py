"""Channels: each level of each variable, with the statistics that WeatherGenerator asks for."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from vstore.format.values import Array
from vstore.read.blocks import Span
from vstore.read.fields import Fields


@dataclass(frozen=True)
class Channel:
    name: str
    variable: str
    level: int
    """Counted through the variable's dimensions ahead of the grid's."""


def channels_of(
    fields: Fields, names: Sequence[str], rank: int, spans: Mapping[str, Span]
) -> list[Channel]:
    """Named like `t_850`. The grid is the last `rank` dimensions."""
    channels = []
    for name in names:
        dims = fields.variables[name].dims
        labels = [_labels(fields, dim, spans) for dim in dims[: len(dims) - rank]]
        for level, parts in enumerate(itertools.product(*labels)):
            channels.append(Channel("_".join([name, *parts]), name, level))
    return channels


def _labels(fields: Fields, dim: str, spans: Mapping[str, Span]) -> list[str]:
    coordinate = fields.variables.get(dim)
    if coordinate is None or coordinate.dims != (dim,) or coordinate.time_axis is not None:
        return [str(index) for index in range(*spans[dim])]
    values = fields.read(dim, [0], spans)[0].tolist()
    return [f"{value:g}" if isinstance(value, float) else str(value) for value in values]


def channel_statistics(
    fields: Fields, names: Sequence[str], steps: range
) -> dict[str, list[object]]:
    """Lists `channels`, `mean` and `std`, one entry a level. A constant field gets a `std` of 1."""
    listed: dict[str, list[object]] = {"channels": [], "mean": [], "std": []}
    for name in names:
        stored, spans = fields.stats(name), fields.spans([name], None)
        dims = [fields.variables[name].dims[axis] for axis in stored.level_axes]
        levels = itertools.product(*(_labels(fields, dim, spans) for dim in dims))
        listed["channels"] += ["_".join([name, *parts]) for parts in levels]
        figures: tuple[Array, Array] = stored.between(steps.start, steps.stop).shift_and_scale()
        for key, values in zip(("mean", "std"), figures, strict=True):
            listed[key] += np.ravel(values).tolist()
    return listed
