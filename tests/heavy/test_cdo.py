"""Regridding against CDO, on made-up grids and on real ones."""

import os
import subprocess

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from support.files import SHARED
from support.grids import projected, regular, rotated, smooth, stations

from vstore.regrid import Regridder

CDO = os.environ.get("CDO", "cdo")
COLLECTIONS = SHARED / "collections"
OPERATORS = {"nearest": "remapnn", "bilinear": "remapbil", "area": "remapcon"}
RADAR = "+proj=stere +lat_0=90 +lat_ts=60 +lon_0=10 +R=6371000"


def radar(km, count):
    """A projected grid, and the corners of its cells."""
    x, y = (start + np.arange(count + 1) * km * 1e3 for start in (-1e6, -4.8e6))
    corners = [
        np.stack([part[:-1, :-1], part[:-1, 1:], part[1:, 1:], part[1:, :-1]], axis=-1)
        for part in projected(RADAR, x, y)
    ]
    return *projected(RADAR, x[1:] - km * 500, y[1:] - km * 500), *corners


def write(path, grid, values):
    lat, lon, *corners = grid
    north, east = {"units": "degrees_north"}, {"units": "degrees_east"}
    if lat.ndim == 2 and not np.ptp(lat, axis=1).any():
        dims = "lat", "lon"
        coords = {"lat": ("lat", lat[:, 0], north), "lon": ("lon", lon[0], east)}
    else:
        dims = ("y", "x")[-lat.ndim :]
        coords = {"lat": (dims, lat, north), "lon": (dims, lon, east)}
    data = xr.Dataset({"v": (dims, values)}, coords)
    for name, part in zip(("lat", "lon"), corners, strict=False):
        data[f"{name}_bounds"] = (*dims, "corner"), part
        data[name].attrs["bounds"] = f"{name}_bounds"
    data.to_netcdf(path)


def both(folder, source, target, values, method):
    write(folder / "source.nc", source, values)
    write(folder / "target.nc", target, np.zeros(target[0].shape))
    command = [CDO, "-s", f"{OPERATORS[method]},target.nc", "source.nc", "out.nc"]
    subprocess.run(command, cwd=folder, check=True)
    shape = target[0].shape
    weights = Regridder(*source[:2], *target[:2]).weights(method, [0] * len(shape), shape)
    ours = np.empty(shape)
    weights.apply(values, ours, [0] * values.ndim)
    return ours, xr.load_dataset(folder / "out.nc")["v"].values.reshape(shape)


GLOBE = regular(np.arange(90, -91, -1), np.arange(360))
EUROPE = regular(np.arange(45.1, 60, 0.5), np.arange(-5.2, 15, 0.5))
POLAR = projected("+proj=stere +lat_0=90 +R=6371000", *[np.arange(-9.5, 10) * 7e4] * 2)
CASES = {
    "across the seam": (GLOBE, radar(20, 40), "bilinear", 1e-5),
    "over the pole": (GLOBE, POLAR, "bilinear", 1e-5),
    "to stations": (GLOBE, stations(500, (-89, 89), (-180, 180)), "bilinear", 1e-5),
    "nearest": (GLOBE, radar(20, 40), "nearest", 0),
    "from a projection": (radar(20, 40), EUROPE, "bilinear", 5e-3),
    "nearest of a projection": (radar(20, 40), EUROPE, "nearest", 0),
    "from a rotated grid": (rotated(*[np.arange(-9, 19, 0.2)] * 2), EUROPE, "bilinear", 5e-3),
    "means on a regular grid": (
        GLOBE,
        regular(np.arange(-88.75, 90, 2.5), np.arange(0, 360, 3.75)),
        "area",
        1e-5,
    ),
    "means of a projection": (radar(5, 160), EUROPE, "area", 1e-3),
    "means on a projection": (EUROPE, radar(90, 9), "area", 1e-3),
}


@pytest.mark.parametrize("case", CASES)
def test_noise_equals_that_of_cdo(tmp_path, case):
    source, target, method, tolerance = CASES[case]
    values = np.random.default_rng(0).uniform(size=source[0].shape)
    ours, theirs = both(tmp_path, source, target, values, method)
    known = np.isfinite(ours)
    assert known.mean() > 0.15
    assert_allclose(ours[known], theirs[known], atol=tolerance, rtol=0)
    if method == "bilinear":
        assert (known != np.isfinite(theirs)).mean() < 0.005


def test_a_mean_needs_half_of_its_area_as_cdo_measures_it(tmp_path, monkeypatch):
    monkeypatch.setenv("CDO_REMAP_NORM", "destarea")
    ours, covered = both(tmp_path, radar(5, 160), EUROPE, np.ones((160, 160)), "area")
    assert ((covered > 0) & (covered < 0.5)).sum() > 10
    assert (np.isfinite(ours) == (covered >= 0.5)).all()


def real_grid(collection, lat, lon):
    if not COLLECTIONS.exists():
        pytest.skip("../shared/collections is absent")
    with xr.open_dataset(min((COLLECTIONS / collection).iterdir()), decode_times=False) as data:
        parts = [part.squeeze().values.astype("f8") for part in xr.broadcast(data[lat], data[lon])]
        return np.degrees(parts) if data[lat].units == "radian" else parts


@pytest.mark.parametrize(
    ("collection", "lat", "lon", "method"),
    [
        ("nemo-monthly", "nav_lat", "nav_lon", "bilinear"),
        ("wrf-katrina", "XLAT", "XLONG", "bilinear"),
        ("stageiv-radar", "lat", "lon", "bilinear"),
        ("mur25-sst", "lat", "lon", "area"),
        ("icon-native", "clat", "clon", "nearest"),
    ],
)
def test_real_grids_equal_cdo(tmp_path, collection, lat, lon, method):
    source = [part[0] if part.ndim > 2 else part for part in real_grid(collection, lat, lon)]
    edges = [np.linspace(part.min(), part.max(), 66)[3:-3] for part in source]
    target = regular(*edges)
    ours, theirs = both(tmp_path, source, target, smooth(*source), method)
    known = np.isfinite(ours) & np.isfinite(theirs)
    assert known.sum() > 0.99 * np.isfinite(theirs).sum() > 1000
    assert_allclose(ours[known], theirs[known], atol=2e-3)
