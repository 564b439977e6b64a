"""Archives of one file for each station."""

import re

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

import vstore

NETWORK = xr.Dataset(
    {"rain": (("time", "station"), np.arange(12, dtype="f4").reshape(4, 3))},
    {
        "time": np.datetime64("2020-01-01", "ns") + np.arange(4) * np.timedelta64(1, "h"),
        "lat": ("station", [48.0, 51, 54], {"units": "degrees_north"}),
        "lon": ("station", [7.0, 7, 14], {"units": "degrees_east"}),
        "alt": (
            "station",
            [9.0, 9, 1],
            {"units": "m", "positive": "up", "standard_name": "height"},
        ),
        "name": ("station", ["A", "Bb", "Ccc"], {"cf_role": "timeseries_id"}),
    },
)
CUTS = {
    "scalars": lambda n: NETWORK.isel(station=n),
    "a dimension": lambda n: NETWORK.isel(station=[n]),
    "attribute": lambda n: NETWORK.drop_vars("name").isel(station=n).assign_attrs(station_id=n),
    "numbers": lambda n: NETWORK.drop_vars("name").assign_coords(station=[3, 5, 8]).isel(station=n),
}


@pytest.mark.parametrize("cut", CUTS)
def test_stations_join_as_advised(cut, source, store):
    for n in range(3):
        for first in (0, 2):
            part = CUTS[cut](2 - n).isel(time=slice(first, first + 2))
            part.to_netcdf(source / f"{n}_{first}.nc")
    with pytest.raises(vstore.BuildError) as refusal:
        vstore.build(source, store)
    (name,) = set(re.findall(r"--stack (\w+)", str(refusal.value)))
    vstore.build(source, store, stack=name)
    joined = vstore.open_dataset(store)
    assert_array_equal(joined.rain.transpose("time", name), NETWORK.rain)
    for coordinate in ("lat", "lon", "alt"):
        assert_array_equal(joined[coordinate], NETWORK[coordinate])
    points = vstore.Reader(store).points("2020-01-01", "2020-01-01T01")
    assert points.coords[:3].tolist() == [[48, 7], [51, 7], [54, 14]]
