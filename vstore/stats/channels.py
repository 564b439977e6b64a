"""Statistics by channel, as WeatherGenerator asks for them."""

from collections.abc import Sequence

from vstore.read.archive import Archive
from vstore.read.channels import channels_of
from vstore.stats.stored import StoredStats


def channel_statistics(
    group: Archive, names: Sequence[str], steps: range
) -> dict[str, list[object]]:
    """Lists `channels`, `mean` and `std`, one entry a level. A constant field gets a `std` of 1."""
    listed: dict[str, list[object]] = {"channels": [], "mean": [], "std": []}
    for name in names:
        scaling = StoredStats(group, name).scaling(steps)
        grid = group.dimensions(name).grid
        for channel in channels_of(group, name, grid, group.spans([name], None)):
            mean, spread = scaling.of_channel(channel)
            listed["channels"].append(channel.name)
            listed["mean"].append(mean)
            listed["std"].append(spread)
    return listed
