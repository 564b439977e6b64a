"""Statistics by channel, as WeatherGenerator asks for them."""

import itertools
from collections.abc import Sequence

import numpy as np

from vstore.read.channels import level_labels
from vstore.read.group import GroupReader
from vstore.schema.values import Array
from vstore.stats.stored import StoredStats


def channel_statistics(
    fields: GroupReader, names: Sequence[str], steps: range
) -> dict[str, list[object]]:
    """Lists `channels`, `mean` and `std`, one entry a level. A constant field gets a `std` of 1."""
    listed: dict[str, list[object]] = {"channels": [], "mean": [], "std": []}
    for name in names:
        stored, spans = StoredStats(fields, name), fields.spans([name], None)
        dims = [fields.variables[name].dims[axis] for axis in stored.level_axes]
        levels = itertools.product(*(level_labels(fields, dim, spans) for dim in dims))
        listed["channels"] += ["_".join([name, *parts]) for parts in levels]
        figures: tuple[Array, Array] = stored.between(steps.start, steps.stop).shift_and_scale()
        for key, values in zip(("mean", "std"), figures, strict=True):
            listed[key] += np.ravel(values).tolist()
    return listed
