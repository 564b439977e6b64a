"""Channels: each level of each variable."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from vstore.read.blocks import Span
from vstore.read.group import GroupReader


@dataclass(frozen=True)
class Channel:
    name: str
    variable: str
    level: int
    """Counted through the variable's dimensions ahead of the grid's."""


def channels_of(
    fields: GroupReader, names: Sequence[str], rank: int, spans: Mapping[str, Span]
) -> list[Channel]:
    """Named like `t_850`. The grid is the last `rank` dimensions."""
    channels = []
    for name in names:
        dims = fields.variables[name].dims
        labels = [level_labels(fields, dim, spans) for dim in dims[: len(dims) - rank]]
        for level, parts in enumerate(itertools.product(*labels)):
            channels.append(Channel("_".join([name, *parts]), name, level))
    return channels


def level_labels(fields: GroupReader, dim: str, spans: Mapping[str, Span]) -> list[str]:
    coordinate = fields.variables.get(dim)
    if coordinate is None or coordinate.dims != (dim,) or coordinate.time_axis is not None:
        return [str(index) for index in range(*spans[dim])]
    values = fields.read(dim, [0], spans)[0].tolist()
    return [f"{value:g}" if isinstance(value, float) else str(value) for value in values]
