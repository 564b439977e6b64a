"""Statistics by channel."""

from collections.abc import Sequence

from vstore.read.archive import Archive
from vstore.read.channels import Channel, channels_of
from vstore.stats.moments import Stats
from vstore.stats.stored import stats_between


def mean_and_std(archive: Archive, stats: Stats, channel: Channel) -> tuple[float, float]:
    """What normalises a channel. A constant one gets a `std` of 1, and an empty one (0, 1)."""
    mean, std, count = stats.mean, stats.std, stats.count
    if levels := stats.levels:
        place = dict(channel.place)
        index = tuple(place[dim] for dim in archive.dimensions(channel.variable).levels)
        mean, std, count = levels.mean[index], levels.std[index], levels.count[index]
    return float(mean) if count else 0.0, float(std) if std > 0 else 1.0


def channel_statistics(
    archive: Archive, names: Sequence[str], steps: range
) -> dict[str, list[object]]:
    """Lists `channels`, `mean` and `std` with one entry a level, as WeatherGenerator wants them."""
    listed: dict[str, list[object]] = {"channels": [], "mean": [], "std": []}
    for name in names:
        stats, grid = stats_between(archive, name, steps), archive.dimensions(name).grid
        for channel in channels_of(archive, name, grid, archive.spans([name], None)):
            mean, std = mean_and_std(archive, stats, channel)
            listed["channels"].append(channel.name)
            listed["mean"].append(mean)
            listed["std"].append(std)
    return listed
