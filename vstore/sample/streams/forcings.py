"""Channels that are computed from time and place, under the names that anemoi gives them."""

import numpy as np

from vstore.schema import dates
from vstore.schema.values import Array

_SOLAR = "cos_solar_zenith_angle"
_ANGLES = ("local_time", "julian_day", "latitude", "longitude")
FORCINGS = (_SOLAR, *(f"{wave}_{angle}" for angle in _ANGLES for wave in ("sin", "cos")))

_DAY = dates.DAY // 1000
_YEAR_DAYS = {"360_day": 360, "noleap": 365, "all_leap": 366}
_J2000 = 10_957.5
"""Noon of 1 January 2000, in days since 1970."""


def varies_in_time(name: str) -> bool:
    return not name.endswith(("latitude", "longitude"))


def needs_place(name: str) -> bool:
    return not name.endswith("julian_day")


def _share_of_year(microseconds: int, calendar: str) -> float:
    year = dates.to_cftime(microseconds * 1000, calendar).year
    days = (microseconds * 1000 - dates.from_parts(calendar, year, 1, 1)) / dates.DAY
    return days / _YEAR_DAYS.get(calendar, 365.25)


def _sun(microseconds: int, calendar: str) -> tuple[float, float]:
    """Its declination and its hour angle at Greenwich, in radians.

    These are the Astronomical Almanac's formulas of low precision, good to about 0.01 degrees.
    """
    days = microseconds / _DAY - _J2000
    if calendar not in dates.GREGORIAN:
        # A model's year runs through the seasons of the year 2001.
        days = 365.5 + 365.2422 * _share_of_year(microseconds, calendar)
    mean_longitude = np.radians(280.460 + 0.9856474 * days)
    anomaly = np.radians(357.528 + 0.9856003 * days)
    longitude = mean_longitude + np.radians(1.915 * np.sin(anomaly) + 0.020 * np.sin(2 * anomaly))
    tilt = np.radians(23.439 - 4e-7 * days)
    ascension = np.arctan2(np.cos(tilt) * np.sin(longitude), np.cos(longitude))
    mean_hour_angle = 2 * np.pi * (microseconds % _DAY / _DAY - 0.5)
    hour_angle = (mean_hour_angle + mean_longitude - ascension) % (2 * np.pi)
    return float(np.arcsin(np.sin(tilt) * np.sin(longitude))), float(hour_angle)


def _radians(degrees: Array) -> Array:
    """As float32, with a length of 1 along the dimensions over which it was only broadcast."""
    distinct = degrees[tuple(slice(None) if stride else slice(1) for stride in degrees.strides)]
    return np.asarray(np.radians(distinct), "f4")


def compute(name: str, times: Array, calendar: str, lat: Array, lon: Array, out: Array) -> None:
    """Fill `out`, of (step, *grid), for times in microseconds and places in degrees."""
    lat, lon = _radians(lat), _radians(lon)
    wave, _, angle = name.partition("_")
    function = np.sin if wave == "sin" else np.cos
    if not varies_in_time(name):
        out[...] = function(lat if angle == "latitude" else lon)
    elif name == _SOLAR:
        sin_lat, cos_lat = np.sin(lat), np.cos(lat)
        for step, time in enumerate(times.tolist()):
            declination, hour_angle = map(np.float32, _sun(time, calendar))
            height = np.cos(declination) * np.cos(lon + hour_angle) * cos_lat
            out[step] = np.clip(height + np.sin(declination) * sin_lat, 0, 1)
    elif angle == "local_time":
        for step, time in enumerate(times.tolist()):
            out[step] = function(lon + 2 * np.pi * (time % _DAY / _DAY))
    else:
        for step, time in enumerate(times.tolist()):
            out[step] = function(2 * np.pi * _share_of_year(time, calendar))
