"""The mean and the spread that normalise a variable, level by level."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from vstore.read.archive import Archive, Span
from vstore.read.channels import Channel
from vstore.schema.values import Array
from vstore.stats.stored import training_stats


@dataclass(frozen=True, eq=False)
class Scaling:
    """Mean and spread over `dims`, with a length of 1 where they do not vary."""

    dims: tuple[str, ...]
    mean: Array
    spread: Array

    def within(self, spans: Mapping[str, Span]) -> "Scaling":
        sizes = zip(self.dims, self.mean.shape, strict=True)
        cut = (*(slice(*spans[dim]) if size > 1 else slice(None) for dim, size in sizes), ...)
        return Scaling(self.dims, self.mean[cut], self.spread[cut])

    def of_channel(self, channel: Channel) -> tuple[float, float]:
        place, sizes = dict(channel.place), zip(self.dims, self.mean.shape, strict=True)
        index = tuple(place[dim] if size > 1 else 0 for dim, size in sizes)
        return float(self.mean[index]), float(self.spread[index])


def stored_scaling(archive: Archive, name: str, period: Any) -> Scaling:
    """A constant or empty level is not divided by zero."""
    variable, levels = archive.variables[name], archive.dimensions(name).levels
    sizes = zip(variable.dims, variable.shape, strict=True)
    shape = [size if dim in levels else 1 for dim, size in sizes]
    stats = training_stats(archive, name, period)
    stats = stats.levels or stats
    mean, spread = np.nan_to_num([stats.mean]), np.where(stats.std > 0, stats.std, 1.0)
    return Scaling(variable.dims, mean.reshape(shape), spread.reshape(shape))
