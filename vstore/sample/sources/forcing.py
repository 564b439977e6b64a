"""Channels that are computed from time and place, under the names that anemoi gives them."""

from functools import partial

import cftime
import numpy as np

from vstore.read.geography import Grid
from vstore.sample.sources.base import Plan, Query, Source, blocks
from vstore.schema import dates
from vstore.schema.values import Array

_SOLAR = ("cos_solar_zenith_angle", "insolation")
_ANGLES = ("local_time", "julian_day", "latitude", "longitude")
FORCINGS = (*_SOLAR, *(f"{wave}_{angle}" for angle in _ANGLES for wave in ("sin", "cos")))

_DAY = dates.DAY // 1000
_YEAR_DAYS = {"360_day": 360, "noleap": 365, "all_leap": 366}
_J2000 = 10_957.5
"""Noon of 1 January 2000, in days since 1970."""


def varies_in_time(name: str) -> bool:
    return not name.endswith(("latitude", "longitude"))


def needs_place(name: str) -> bool:
    return not name.endswith("julian_day")


class Forcing(Source):
    """One of `FORCINGS`, at the stamp of each frame."""

    channel_count, dtype = 1, np.dtype("f4")

    def __init__(self, name: str, calendar: str, places: Grid | None) -> None:
        self.name, self._calendar, self._places = name, calendar, places

    def plan(self, query: Query) -> Plan:
        return Plan([], lambda out, _: ([], [partial(self._compute, query, out[:, :, 0])]))

    def _compute(self, query: Query, out: Array) -> None:
        times = query.times.reshape(*query.times.shape, *[1] * len(query.sizes))
        wave, _, angle = self.name.partition("_")
        function = np.sin if wave == "sin" else np.cos
        if self._places is None:
            out[...] = function(2 * np.pi * _share_of_year(times, self._calendar))
            return
        lat, lon = self._places.lat, self._places.lon
        if self.name in _SOLAR:
            _sun_height(times, self._calendar, _radians(lat, query), _radians(lon, query), out)
        elif angle == "local_time":
            out[...] = function(
                _radians(lon, query) + np.float32(2 * np.pi * (times % _DAY / _DAY))
            )
        elif self.name == "cos_latitude":
            # In float32, a pole lies a little beyond 90 degrees.
            out[...] = np.maximum(np.cos(_radians(lat, query)), 0)
        else:
            out[...] = function(_radians(lat if angle == "latitude" else lon, query))


def _radians(degrees: Array, query: Query) -> Array:
    """The items' boxes as (item, 1, *grid), with a length of 1 along axes that only repeat."""
    corners = query.corners[:1] if (query.corners == query.corners[0]).all() else query.corners
    sizes = [
        size if stride else 1 for size, stride in zip(query.sizes, degrees.strides, strict=True)
    ]
    if (
        len(corners) == 1
        and corners.min(initial=0) >= 0
        and all(corners[0] + sizes <= degrees.shape)
    ):
        boxes = degrees[None, *map(slice, corners[0], corners[0] + sizes)]
    else:
        starts = corners.T.reshape(len(sizes), -1, *[1] * len(sizes))
        cells = zip(starts, np.ix_(*map(np.arange, sizes)), degrees.shape, strict=True)
        boxes = degrees[*((start + ahead) % length for start, ahead, length in cells)]
    return np.asarray(np.radians(boxes), "f4")[:, None]


def _share_of_year(times: Array, calendar: str) -> Array:
    days, day_of_time = np.unique(times // _DAY, return_inverse=True)
    whole = np.array(
        [date.dayofyr - 1 for date in cftime.num2date(days, "days since 1970-01-01", calendar)]
    )
    passed = whole[day_of_time.reshape(times.shape)] + times % _DAY / _DAY
    return np.asarray(passed / _YEAR_DAYS.get(calendar, 365.25))


def _sun(times: Array, calendar: str) -> tuple[Array, Array]:
    """Its declination and its hour angle at Greenwich, in radians.

    These are the Astronomical Almanac's formulas of low precision, good to about 0.01 degrees.
    """
    days = times / _DAY - _J2000
    if calendar not in dates.GREGORIAN:
        # A model's year runs through the seasons of the year 2001.
        days = 365.5 + 365.2422 * _share_of_year(times, calendar)
    mean_longitude = np.radians(280.460 + 0.9856474 * days)
    anomaly = np.radians(357.528 + 0.9856003 * days)
    longitude = mean_longitude + np.radians(1.915 * np.sin(anomaly) + 0.020 * np.sin(2 * anomaly))
    tilt = np.radians(23.439 - 4e-7 * days)
    ascension = np.arctan2(np.cos(tilt) * np.sin(longitude), np.cos(longitude))
    mean_hour_angle = 2 * np.pi * (times % _DAY / _DAY - 0.5)
    hour_angle = (mean_hour_angle + mean_longitude - ascension) % (2 * np.pi)
    return np.arcsin(np.sin(tilt) * np.sin(longitude)).astype("f4"), hour_angle.astype("f4")


def _sun_height(times: Array, calendar: str, lat: Array, lon: Array, out: Array) -> None:
    """The cosine of the zenith angle, and 0 at night."""
    declination, hour_angle = _sun(times, calendar)
    factors = (
        np.cos(declination) * np.cos(lon + hour_angle),
        np.cos(lat),
        np.sin(declination),
        np.sin(lat),
    )
    along, cos_lat, sin_declination, sin_lat = (np.broadcast_to(f, out.shape) for f in factors)
    for index in blocks(out.shape):
        height = along[index] * cos_lat[index] + sin_declination[index] * sin_lat[index]
        np.clip(height, 0, 1, out=out[index])
