"""Channels that are computed from time and place."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from support.streams import EAST, GLOBE, NORTH, in_hours, random_field, reader_of

import vstore

SUN = "cos_solar_zenith_angle"
LAT, LON = [39.742476, -35.0], [-105.1786, 0.0]
HORIZON = -0.8333
"""The sun's height in degrees when refraction shows its upper rim."""

# Results of NREL's Solar Position Algorithm (Reda and Andreas, NREL/TP-560-34302), as pvlib's
# tests/test_solarposition.py lists them: the report's example for Golden, Colorado, without
# refraction, and sunrises and sunsets from NREL's calculator. Times are UTC.
PUBLISHED = {
    "1996-07-05T07:08:15": (1, HORIZON),
    "1996-07-05T17:01:04": (1, HORIZON),
    "2003-10-17T19:30:30": (0, 39.872046),
    "2003-10-18T19:30:30": (0, 39.505196),
    "2004-12-04T04:38:57": (1, HORIZON),
    "2004-12-04T19:02:03": (1, HORIZON),
    "2015-01-02T14:21:55": (0, HORIZON),
    "2015-08-02T12:00:27": (0, HORIZON),
}


def test_the_sun_stands_where_nrel_publishes_it(tmp_path):
    # The sun is as far below the horizon of a place as it is above that of its antipodes.
    lat, lon = [*LAT, *np.negative(LAT)], [*LON, *np.add(LON, 180)]
    field = random_field("v", in_hours(list(PUBLISHED)), cell=4)
    field = field.assign_coords(lat=("cell", lat, NORTH), lon=("cell", lon, EAST))
    samples = vstore.samples({"sun": reader_of(tmp_path, field).stream(SUN)})
    for item, (place, height) in zip(samples, PUBLISHED.values(), strict=True):
        here, antipodes = np.degrees(np.arcsin(item["sun"][0, 0, [place, place + 2]]))
        assert min(here, antipodes) == 0
        assert here - antipodes == pytest.approx(height, abs=0.02)


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    return reader_of(tmp_path_factory.mktemp("forcings"), random_field("v", [4000, 4006, 4012]))


def test_the_angles_are_anemois_and_follow_the_crop(reader):
    waves = list(np.ndindex(4, 2))
    angles = ["local_time", "julian_day", "latitude", "longitude"]
    names = [f"{('sin', 'cos')[wave]}_{angles[angle]}" for angle, wave in waves]
    stream = reader.stream(names, at=["-90min", "400d"])
    item = vstore.samples({"x": stream}, crop={"lat": 3, "lon": 4}, seed=3)[1]
    (y, x), times = item["corner"], pd.to_datetime(item["x_times"], unit="us")
    assert in_hours(times) == [4004.5, 4006 + 400 * 24]
    lon, lat = np.meshgrid(GLOBE["lon"][1][x : x + 4], GLOBE["lat"][1][y : y + 3])
    for time, frame in zip(times, item["x"], strict=True):
        hour = time.hour + time.minute / 60
        day = np.full_like(lat, time.day_of_year - 1 + hour / 24)
        degrees = np.radians([15 * hour + lon, 360 * day / 365.25, lat, lon])
        assert_allclose(frame, [(np.sin, np.cos)[w](degrees[a]) for a, w in waves], atol=1e-5)


def test_forcings_are_those_of_the_stamp_taken(reader):
    streams = {"taken": reader.stream(["v", SUN], match="previous"), "free": reader.stream(SUN)}
    samples = vstore.samples(streams, every="1h")
    assert_allclose(samples[4]["taken"][:, 1:], samples[0]["free"])
    assert np.abs(samples[4]["free"] - samples[0]["free"]).max() > 0.5


def test_the_seasons_of_a_year_of_360_days(tmp_path):
    times = xr.date_range("2150-03-20T12", periods=4, freq="90D", calendar="360_day")
    poles = {"lat": ("lat", [90.0, -90.0], NORTH), "lon": GLOBE["lon"]}
    reader = reader_of(tmp_path, random_field("v", [0, 1, 2, 3], **poles).assign_coords(time=times))
    samples = vstore.samples({"x": reader.stream([SUN, "cos_julian_day"])})
    heights = [np.degrees(np.arcsin(item["x"][0, 0, :, 0])) for item in samples]
    assert_allclose(heights, [[0, 0], [23.4, 0], [0, 0], [0, 23.4]], atol=1.2)
    assert samples[1]["x"][0, 1, 0, 0] == pytest.approx(np.cos(np.radians(169.5)))
