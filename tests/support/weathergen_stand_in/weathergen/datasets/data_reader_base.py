"""A stand-in for the part of WeatherGenerator that a data reader meets.

It states the contract in this project's own code, and is strict where the real one is.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Range(NamedTuple):
    """It excludes its end."""

    start: object
    end: object


class TimeWindowHandler:
    def __init__(self, start, end, hours_long, hours_apart):
        self.t_start, self.t_end = np.datetime64(start), np.datetime64(end)
        self._length, self._step = np.timedelta64(hours_long, "h"), np.timedelta64(hours_apart, "h")

    def get_index_range(self):
        return Range(0, (self.t_end - self.t_start) // self._step)

    def window(self, index):
        start = self.t_start + index * self._step
        return Range(start, start + self._length)


@dataclass
class ReaderData:
    """One row for each point and step."""

    coords: np.ndarray
    geoinfos: np.ndarray
    data: np.ndarray
    datetimes: np.ndarray

    @staticmethod
    def empty(channels, geoinfos):
        columns = (np.zeros((0, width), "f4") for width in (2, geoinfos, channels))
        return ReaderData(*columns, np.zeros(0, "M8[ns]"))

    def is_empty(self):
        return not len(self.data)


def check_reader_data(rows, window):
    assert rows.coords.shape == (len(rows.data), 2)
    assert (rows.geoinfos.ndim, rows.data.ndim, rows.datetimes.ndim) == (2, 2, 1)
    assert len(rows.geoinfos) == len(rows.datetimes) == len(rows.data)
    assert (np.abs(rows.coords) <= [90, 180]).all()
    assert np.isfinite(rows.geoinfos).all()
    assert ((window.start <= rows.datetimes) & (rows.datetimes < window.end)).all()


class DataReaderTimestep(ABC):
    def __init__(self, tw_handler, stream_info, first=None, last=None, period=None):
        self.time_window_handler, self.stream_info, self.period = tw_handler, stream_info, period

    @abstractmethod
    def length(self): ...

    @abstractmethod
    def _get(self, idx, channels_idx): ...

    def __len__(self):
        return self.length()

    def init_empty(self):
        for part in ("source", "target", "geoinfo"):
            setattr(self, f"{part}_channels", [])
            setattr(self, f"{part}_idx", [])
        self.target_channel_weights = []
        self.mean = self.stdev = self.mean_geoinfo = self.stdev_geoinfo = np.zeros(0)

    def parse_target_channel_weights(self):
        weights = self.stream_info.get("channel_weights") or {}
        return [weights.get(name, 1.0) for name in self.target_channels]

    def get_source(self, index):
        return self._checked(index, self.source_idx)

    def get_target(self, index):
        return self._checked(index, self.target_idx)

    def _checked(self, index, channels):
        """The real sampler divides by the spreads, with no guard."""
        rows = self._get(index, channels)
        assert isinstance(rows, ReaderData)
        check_reader_data(rows, self.time_window_handler.window(index))
        assert rows.data.shape[1] == len(self.mean[channels])
        assert rows.geoinfos.shape[1] == len(self.geoinfo_idx) == len(self.mean_geoinfo)
        assert (self.stdev > 0).all()
        assert (self.stdev_geoinfo > 0).all()
        return rows
