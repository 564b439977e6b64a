"""A data reader for WeatherGenerator. docs/weathergen.md shows the registry entry."""

import difflib
import json
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vstore.errors import MissingExtraError, UsageError, unknown_name
from vstore.read.archive import Archive
from vstore.sample.points import PointCloud
from vstore.sample.regions import spans_of
from vstore.sample.stamps import Stamps, stamps_of_any
from vstore.schema import dates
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


_OUR_KEYS = (
    *("icechunk_store", "netcdf_base_path", "ref", "group", "variables", "cache_bytes"),
    *("source", "target", "source_exclude", "target_exclude", "geoinfo_channels"),
    *("stats_period", "stats_path", "drop_missing", "frequency", "region", "thin"),
)
_HOST_KEYS_LIKE_OURS = ("source_include", "target_include", "target_file", "target_channels")
_DEGREES = {"lat": "lat", "latitude": "lat", "lon": "lon", "longitude": "lon"}


def _as_list(value: Any) -> list[str]:
    return [value] if isinstance(value, str) else [str(item) for item in value or ()]


def _warn_of_misspelt_keys(stream_info: Mapping[str, Any]) -> None:
    """Unknown keys cannot be refused: most of a stream's keys are the model's."""
    for key in map(str, stream_info):
        if key in _OUR_KEYS or key in _HOST_KEYS_LIKE_OURS:
            continue
        close = difflib.get_close_matches(key.lower(), _OUR_KEYS, n=1, cutoff=0.75)
        close += [ours for ours in _OUR_KEYS if len(key) > 3 and ours.startswith(key)]
        if close:
            warnings.warn(
                f"The stream key {key!r} means nothing to vstore. Did you mean {close[0]!r}?",
                stacklevel=3,
            )


def _region(given: Any) -> tuple[dict[str, slice], Any]:
    """Index ranges by dimension, and a box of latitudes and longitudes or None."""
    try:
        ends = {str(key): (low, high) for key, (low, high) in dict(given or {}).items()}
    except (TypeError, ValueError):
        raise UsageError(
            f"region is {given!r}. Give degrees, as in {{lat: [50, 52], lon: [8, 11]}}, or indices "
            "by dimension, as in {y: [0, 256]}."
        ) from None
    degrees = {_DEGREES[key]: pair for key, pair in ends.items() if key in _DEGREES}
    box = degrees.get("lat", (-90, 90)), degrees.get("lon", (-180, 180))
    ranges = {key: slice(*pair) for key, pair in ends.items() if key not in _DEGREES}
    return ranges, box if degrees else None


def _steps_every(frequency: Any, stamps: Stamps) -> tuple[Array, int]:
    """The store's steps to serve, and the nanoseconds between them.

    They count from the first stamp, so that gaps and a stage's start do not shift them.
    """
    axis, own = stamps.axis, np.arange(len(stamps.axis))
    if frequency is None:
        return stamps.store_steps(own), axis.cadence * axis.tick_ns
    if isinstance(frequency, int | float):
        raise UsageError(
            f'frequency is the number {frequency}. Give a duration in quotes, such as "6h" or '
            '"06:00:00": YAML turns a bare 6:00:00 into a number.'
        )
    period = dates.parse_duration(frequency)
    if period <= 0 or (axis.cadence and period % (axis.cadence * axis.tick_ns)):
        raise UsageError(
            f"frequency must be a multiple of the data's cadence, which is "
            f"{axis.describe_cadence()}, not {frequency!r}."
        )
    phase = (axis.ticks - axis.ticks[0] + axis.wobble) % (period // axis.tick_ns)
    return stamps.store_steps(own[phase <= 2 * axis.wobble]), period


class DataReaderVstore(DataReaderTimestep):  # type: ignore[misc]
    """Serves physical values, one row for each cell and step of a window.

    Parameters
    ----------
    tw_handler
        WeatherGenerator's `TimeWindowHandler`.
    filename
        The store, unless the stream has the key `icechunk_store`.
    stream_info
        The stream's section of the config; docs/weathergen.md lists vstore's keys.
    stage
        Passed by later versions of WeatherGenerator. All stages are served alike.
    """

    def __init__(
        self,
        tw_handler: Any,
        filename: PathLike | None,
        stream_info: Mapping[str, Any],
        stage: Any = None,
    ) -> None:
        _warn_of_misspelt_keys(stream_info)
        setting = stream_info.get
        cache_bytes = setting("cache_bytes")
        group = self._group = Archive.open(
            setting("icechunk_store") or filename or "",
            setting("ref") or "main",
            setting("group"),
            setting("netcdf_base_path"),
            cache_bytes=None if cache_bytes is None else int(cache_bytes),
        )
        self._require_valid_times()
        names = group.choose(_as_list(setting("variables")) or None)
        self._steps, period = _steps_every(setting("frequency"), stamps_of_any(group, names))
        self._ticks = group.axis.ticks[self._steps]
        first, last = group.axis.to_dates(self._ticks[[0, -1]])
        super().__init__(tw_handler, stream_info, first, last, np.timedelta64(period, "ns"))
        self._length = 0
        if tw_handler.t_start > last or tw_handler.t_end <= first:
            self.init_empty()
            return
        # The sampler counts its windows from its own start, wherever the data begins.
        self._length = int(tw_handler.get_index_range().end)
        self.geoinfo_channels = group.choose(_as_list(setting("geoinfo_channels")), static=True)
        self.geoinfo_idx = list(range(len(self.geoinfo_channels)))
        self._cloud = self._point_cloud(names)
        self._drop_missing = setting("drop_missing", "any")
        if self._drop_missing not in ("any", "all", "none"):
            choices = ["any", "all", "none"]
            raise UsageError(unknown_name("choice for drop_missing", self._drop_missing, choices))
        group.warm(names)
        self.source_idx, self.source_channels = self._select("source")
        self.target_idx, self.target_channels = self._select("target")
        self.target_channel_weights = self.parse_target_channel_weights()
        self.mean, self.stdev = self._statistics(names)
        self.mean_geoinfo, self.stdev_geoinfo = self._complete_geoinfo()

    def _require_valid_times(self) -> None:
        group, axis = self._group, self._group.axis
        if axis.to_dates(axis.ticks[:1]).dtype.kind != "M":
            raise UsageError(
                f"WeatherGenerator needs datetime64 times; the store has {axis.describe_range()} "
                f"in the {axis.calendar} calendar."
            )
        if group.snapshot.catalog.groups[group.group].leads:
            raise UsageError(
                "WeatherGenerator needs the times at which values are valid, and this store has "
                "forecast runs. Build a store without --forecasts from leads that do not overlap."
            )

    def _point_cloud(self, names: Sequence[str]) -> PointCloud:
        ranges, box = _region(self.stream_info.get("region"))
        spans = spans_of(self._group, [*names, *self.geoinfo_channels], ranges)
        thin = self.stream_info.get("thin")
        thin = 1 if thin is None else thin
        cloud = PointCloud(self._group, names, self.geoinfo_channels, spans, box=box, thin=thin)
        if not cloud.wanted.any():
            raise UsageError("region and thin leave no cell. Widen the region, or thin less.")
        return cloud

    def _complete_geoinfo(self) -> tuple[Array, Array]:
        """Mean and spread. The mean replaces what is missing, since the host masks only data."""
        static = np.ma.masked_invalid(self._cloud.static[self._cloud.wanted].astype("f8"))
        mean, spread = np.ma.filled(static.mean(axis=0), 0), np.ma.filled(static.std(axis=0), 0)
        np.copyto(self._cloud.static, mean, where=~np.isfinite(self._cloud.static))
        return mean, np.where(spread > 0, spread, 1)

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
            listed = channel_statistics(self._group, names, self._group.step_range(start, end))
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
        axis, window = self._group.axis, self.time_window_handler.window(idx)
        ends = [axis.tick_of(window.start), axis.tick_of(window.end)]
        steps = self._steps[slice(*np.searchsorted(self._ticks, ends))]
        if not (self._length and len(steps) and len(channels_idx)):
            return ReaderData.empty(len(channels_idx), len(self.geoinfo_idx))
        channels = [self._cloud.channels[index] for index in channels_idx]
        points = self._cloud.rows(steps, channels, self._drop_missing)
        return ReaderData(points.coords, points.static, points.data, points.datetimes)
