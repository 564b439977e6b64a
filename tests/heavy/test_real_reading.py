"""Windows, points, statistics and plots of real archives, against xarray on the same store.

That the stores equal their files is for the tests of collections and of formats.
"""

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from support.files import SHARED
from support.oracle import same
from support.processes import cli

import vstore

pytestmark = pytest.mark.skipif(not SHARED.is_dir(), reason="../shared is absent")

ARCHIVES = {
    "collections/cmip6-fgoals-g3": ("ta", "plev", {}),
    "collections/cordex-wrf381p": ("psl", None, {}),
    "collections/icon-native": ("tas", None, {}),
    "collections/metoffice-rain-accum": ("thickness_of_rainfall_amount", None, {}),
    "collections/nemo-monthly": ("tos", None, {}),
    "collections/nwm-chrtout": ("streamflow", None, {}),
    "collections/wrf-katrina": ("T", "bottom_top", {}),
    "formats/grib1-era5-members": ("t", "isobaricInhPa", {}),
    "formats/grib1-runs": ("t", "isobaricInhPa", {"forecasts": True}),
    "formats/grib2-nam-multifield": ("gh", "isobaricInhPa", {}),
    "formats/knmi-reflectivity": ("reflectivity", None, {}),
    "formats/odim-curacao": ("DBZH", None, {}),
    "formats/radolan-rq-forecast": ("RQ", None, {"forecasts": True}),
}


@pytest.mark.parametrize("archive", ARCHIVES)
def test_a_users_round(archive, store, tmp_path):
    name, level, options = ARCHIVES[archive]
    vstore.build(SHARED / archive, store, **options)
    cli("stats", store, "--variables", name)
    reader, field = vstore.Reader(store, name), vstore.open_dataset(store)[name].load()
    windows, time = reader.windows(1), field.dims[0]
    assert len(windows) == len(field)
    found = windows[-1].to_xarray()[name].reset_coords(drop=True)
    xr.testing.assert_equal(found, field.isel({time: [-1]}).reset_coords(drop=True))
    stats, values = reader.stats()[name], field.astype("f8")
    others = [dim for dim in field.dims if dim != level]
    assert_allclose((stats.levels or stats).mean, values.mean(others), rtol=1e-9)
    assert_allclose((stats.levels or stats).std, values.std(others), rtol=1e-7)
    points = reader.points(drop_missing="all")
    same(np.sort(points.data[np.isfinite(points.data)]), finite_sorted(field))
    assert (np.abs(points.coords) <= [90, 180]).all()
    cli("plot", store, "--variable", name, "--frames", 2, "-o", tmp_path / "window.png")
    assert (tmp_path / "window.png").stat().st_size > 5000


def finite_sorted(field):
    values = field.values.astype("f4")
    return np.sort(values[np.isfinite(values)])
