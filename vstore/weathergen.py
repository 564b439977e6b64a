"""A data reader for WeatherGenerator. docs/training.md shows the registry entry."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vstore.errors import MissingExtraError, UsageError, unknown_name
from vstore.read.geography import PointCloud
from vstore.read.group import GroupReader
from vstore.sample.reader import DEFAULT_CACHE_BYTES
from vstore.schema.values import Array
from vstore.stats.channels import channel_statistics
from vstore.storage.location import PathLike

try:
    from weathergen.datasets.data_reader_base import DataReaderTimestep, ReaderData
except ImportError as error:
    raise MissingExtraError(
        f"vstore.weathergen needs a checkout of ecmwf/WeatherGenerator on the path ({error}); the "
        "`weathergen` on PyPI is something else. Reader.points gives the same rows without it."
    ) from None

__all__ = ["DataReaderVstore"]


def _as_list(value: Any) -> list[str]:
    return [value] if isinstance(value, str) else [str(item) for item in value or ()]


class DataReaderVstore(DataReaderTimestep):  # type: ignore[misc]
    """Serves physical values, one row per cell and step. Rows with a missing value are dropped."""

    def __init__(
        self,
        tw_handler: Any,
        filename: PathLike | None,
        stream_info: Mapping[str, Any],
        stage: Any = None,
    ) -> None:
        setting = stream_info.get
        cache_bytes = setting("cache_bytes")
        fields = self._fields = GroupReader.open(
            setting("icechunk_store") or filename or "",
            setting("ref") or "main",
            setting("group"),
            setting("netcdf_base_path"),
            cache_bytes=DEFAULT_CACHE_BYTES if cache_bytes is None else int(cache_bytes),
        )
        axis = fields.axis
        first, last = axis.to_dates(axis.ticks[[0, -1]])
        if not isinstance(first, np.datetime64):
            raise UsageError(
                f"WeatherGenerator needs datetime64 times; the store has {axis.describe_range()} "
                f"in the {axis.calendar} calendar."
            )
        super().__init__(
            tw_handler, stream_info, first, last, np.timedelta64(axis.cadence * axis.tick_ns, "ns")
        )
        self._length = 0
        if tw_handler.t_start > last or tw_handler.t_end <= first:
            self.init_empty()
            return
        # The sampler counts its windows from its own start, wherever the data begins.
        self._length = int(tw_handler.get_index_range().end)
        names = fields.choose(_as_list(setting("variables")) or None)
        self.geoinfo_channels = fields.choose(_as_list(setting("geoinfo_channels")), static=True)
        self.geoinfo_idx = list(range(len(self.geoinfo_channels)))
        spans = fields.spans([*names, *self.geoinfo_channels], None)
        self._cloud = PointCloud(fields, names, self.geoinfo_channels, spans)
        fields.snapshot.warm(fields.variables[name] for name in names)
        self.source_idx, self.source_channels = self._select("source")
        self.target_idx, self.target_channels = self._select("target")
        self.target_channel_weights = self.parse_target_channel_weights()
        self.mean, self.stdev = self._statistics(names)
        static = self._cloud.static.astype("f8")
        spread = np.nanstd(static, axis=0)
        self.mean_geoinfo, self.stdev_geoinfo = (
            np.nanmean(static, axis=0),
            np.where(spread > 0, spread, 1),
        )

    def _select(self, part: str) -> tuple[list[int], list[str]]:
        """`source` and `target` name channels or variables; excludes match parts of names."""
        channels, wanted = self._cloud.channels, self.stream_info.get(part)
        known = {name for channel in channels for name in (channel.name, channel.variable)}
        if unknown := set(_as_list(wanted)) - known:
            raise UsageError(unknown_name(f"{part} channel", min(unknown), known))
        excluded = _as_list(self.stream_info.get(f"{part}_exclude"))
        indices = [
            index
            for index, channel in enumerate(channels)
            if wanted is None or {channel.name, channel.variable} & set(_as_list(wanted))
            if not any(text in channel.name for text in excluded)
        ]
        return indices, [channels[index].name for index in indices]

    def _statistics(self, names: Sequence[str]) -> tuple[Array, Array]:
        """The same for every stage: from `stats_path`, or stored ones for `stats_period`."""
        channels = self._cloud.channels
        if path := self.stream_info.get("stats_path"):
            try:
                listed = dict(json.loads(Path(path).expanduser().read_bytes()))
            except (OSError, ValueError, TypeError) as error:
                raise UsageError(f"Cannot read stats_path {path}: {error}") from None
        else:
            start, end = self.stream_info.get("stats_period") or (None, None)
            listed = channel_statistics(self._fields, names, self._fields.step_range(start, end))
        labels = listed.get("channels") or [channel.name for channel in channels]
        mean, std = (np.ravel(listed.get(key, ())).astype("f8") for key in ("mean", "std"))
        if not len(mean) == len(std) == len(labels) or any(c.name not in labels for c in channels):
            raise UsageError(
                f"{path or 'The statistics'} must list a mean and a std for each of "
                f"{', '.join(c.name for c in channels)}. `vstore stats --weathergen` writes them."
            )
        order = [labels.index(channel.name) for channel in channels]
        return mean[order], np.where(std[order] > 0, std[order], 1.0)

    def length(self) -> int:
        return self._length

    def _get(self, idx: int, channels_idx: Sequence[int]) -> Any:
        axis, window = self._fields.axis, self.time_window_handler.window(idx)
        steps = range(
            *np.searchsorted(axis.ticks, [axis.tick_of(window.start), axis.tick_of(window.end)])
        )
        if not (self._length and steps and len(channels_idx)):
            return ReaderData.empty(len(channels_idx), len(self.geoinfo_idx))
        channels = [self._cloud.channels[index] for index in channels_idx]
        points = self._cloud.rows(steps, channels, drop_missing=True)
        return ReaderData(points.coords, points.static, points.data, points.datetimes)
