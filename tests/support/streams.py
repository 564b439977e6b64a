"""Small stores for streams, and what their samples must be, worked out with plain xarray."""

import zlib
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import vstore
from support.processes import cli

START = pd.Timestamp("2010-01-01")
NOW = pd.Timedelta(0)
NORTH, EAST = {"units": "degrees_north"}, {"units": "degrees_east"}
GLOBE = {
    "lat": ("lat", np.arange(75, -76, -30.0), NORTH),
    "lon": ("lon", np.arange(0, 360, 45.0), EAST),
}


def at_hours(hours):
    return (START + pd.to_timedelta(np.round(np.asarray(hours) * 3600), "s")).as_unit("ns")


def in_hours(times):
    """From datetime64, or from the microseconds of a sample."""
    return (
        (np.asarray(times).astype("M8[us]") - START.to_numpy()) / np.timedelta64(1, "h")
    ).tolist()


def random_field(name, hours=None, **coords):
    """Positive values that no two fields share, on a coordinate or a length for each dimension."""
    coords = coords or GLOBE
    coords = coords if hours is None else {"time": at_hours(hours), **coords}
    shape = [
        c if isinstance(c, int) else len(c[1] if isinstance(c, tuple) else c)
        for c in coords.values()
    ]
    rng = np.random.default_rng(zlib.crc32(repr((name, hours, shape)).encode()))
    known = {dim: c for dim, c in coords.items() if not isinstance(c, int)}
    return xr.DataArray(rng.uniform(1, 9, shape).astype("f4"), known, list(coords), name)


def store_of(folder, *files, stats=False, **options):
    """Each array or dataset becomes a file."""
    (folder / "source").mkdir(parents=True)
    for number, file in enumerate(files):
        file.to_netcdf(folder / "source" / f"{number:03}.nc")
    vstore.build(folder / "source", folder / "store", **options)
    if stats:
        cli("stats", folder / "store", "--jobs", 1)
    return folder / "store"


def reader_of(folder, *files, **options):
    return vstore.Reader(store_of(folder, *files, **options))


@dataclass
class Series:
    """A variable's stored frames, and all the times that its producer meant to write."""

    frames: xr.DataArray
    due: pd.DatetimeIndex

    def frame(self, time, match="exact", tolerance=None, over=None, reduce=None):
        """The stamp taken and the values there. Raises KeyError if they are lacking."""
        if tolerance is None:
            tolerance = self.due[1] - self.due[0]
        method = {"exact": {}, "previous": {"method": "pad"}, "nearest": {"method": "nearest"}}
        near = {"tolerance": tolerance} if match != "exact" else {}
        found = self.frames.sel(time=time, **method[match], **near)
        stamp = pd.Timestamp(found.time.values)
        if reduce == "diff":
            return stamp, found.values - self.frames.sel(time=stamp - over).values
        if reduce:
            read = self.frames.sel(time=self.due[(self.due > stamp - over) & (self.due <= stamp)])
            return stamp, getattr(read, reduce)("time", skipna=False).values
        return stamp, found.values


@dataclass
class Wanted:
    """One stream: `series` maps the names of its variables to a `Series`."""

    series: dict
    at: list
    options: dict = field(default_factory=dict)

    def stream(self, reader):
        return reader.stream(list(self.series), at=self.at, **self.options)

    def frames(self, anchor):
        """The first variable's stamps, and (step, channel, *grid)."""
        found = [
            [series.frame(anchor + ahead, **self.options) for series in self.series.values()]
            for ahead in self.at
        ]
        stamps = [frame[0][0] for frame in found]
        return stamps, np.array([[values for _, values in frame] for frame in found])


def true_samples(streams, candidates):
    """By anchor and by stream, the stamps and the values of each complete sample."""
    complete = {}
    for anchor in candidates:
        try:
            complete[anchor] = {name: wanted.frames(anchor) for name, wanted in streams.items()}
        except KeyError:
            continue
    return complete


def assert_served(samples, expected, most_read=6):
    """All anchors are compared, and the values of a few samples."""
    assert in_hours(samples.times) == in_hours(list(expected))
    anchors = list(expected)
    for index in np.unique(np.linspace(0, len(anchors) - 1, most_read).astype(int)).tolist():
        item = samples[index]
        for name, (stamps, values) in expected[anchors[index]].items():
            assert item[name].dtype == np.float32
            assert_allclose(item[name], values, rtol=1e-5, atol=1e-5, err_msg=name)
            assert_array_equal(in_hours(item[f"{name}_times"]), in_hours(stamps))
