"""Regions by latitude and longitude, and points, on every kind of grid."""

import numpy as np
import pyproj
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from support.marked import GLOBE, hours_of, marked, stamps, store_of
from support.oracle import same
from support.processes import cli

import vstore
from vstore.read.archive import Archive
from vstore.read.geography import Grid
from vstore.sample.points import PointCloud
from vstore.sample.regions import spans_of

NORTH, EAST = {"units": "degrees_north"}, {"units": "degrees_east"}


def global_file():
    file = marked(range(5))
    levels = xr.DataArray([850.0, 500.0], {"level": [850, 500]}).astype("f4")
    file["t"] = (file.a + levels).transpose("time", "lon", "level", "lat")
    file["t"] = file.t.where((file.lat != 0) | (file.level == 850)).where(file.lon != 90)
    file["a"] = file.a.where((file.lon != 90) | (file.lat > 0))
    file["co2"] = "time", np.arange(400, 405, dtype="f4")
    file["orography"] = marked([7]).a[0].drop_vars("time").T
    return file


@pytest.fixture(scope="module")
def globe(tmp_path_factory):
    return store_of(tmp_path_factory.mktemp("globe"), global_file())


def table(file):
    """Rows of hour, latitude, longitude, a, t_850, t_500 and orography."""
    hour = file.time.copy(data=hours_of(file.time))
    lon = file.lon.where(file.lon <= 180, file.lon - 360)
    levels = (file.t.sel(level=level, drop=True) for level in (850, 500))
    columns = xr.broadcast(hour, file.lat, lon, file.a, *levels, file.orography)
    return np.stack([c.transpose("time", "lat", "lon").values.ravel() for c in columns], axis=1)


def table_of(points):
    return np.column_stack([hours_of(points.datetimes), points.coords, points.data, points.static])


@pytest.mark.parametrize("drop", ["any", "all", "none"])
@pytest.mark.parametrize("thin", [1, 2])
@pytest.mark.parametrize("cells_a_task", [1, 100])
def test_rows(drop, thin, cells_a_task, globe, monkeypatch):
    monkeypatch.setattr("vstore.sample.points._CELLS_A_TASK", cells_a_task)
    reader = vstore.Reader(globe, ["a", "t"])
    points = reader.points(stamps(1), static="orography", drop_missing=drop, thin=thin)
    every = slice(None, None, thin)
    rows = table(global_file().isel(time=slice(1, None), lat=every, lon=every))
    missing = np.isnan(rows[:, 3:6])
    dropped = {"any": missing.any(1), "all": missing.all(1)}
    same(table_of(points), rows[~dropped[drop]] if drop in dropped else rows)
    assert points.channels == ("a", "t_850", "t_500")


def test_chosen_steps_and_channels_in_a_box_across_the_seam(globe):
    group, names = Archive.open(globe), ["a", "t", "orography"]
    spans = spans_of(group, names, {"lat": slice(1, 5)})
    cloud = PointCloud(group, names[:2], names[2:], spans, box=((-10, 70), (-50, 50)))
    points = cloud.rows(np.array([4, 0, 2]), cloud.channels[::-2], "none")
    rows = table(global_file().isel(time=[4, 0, 2]).sel(lat=[30, 0], lon=[315, 0, 45]))
    same(table_of(points), rows[:, [0, 1, 2, 5, 3, 6]])
    assert cloud.rows([], cloud.channels, "any").data.shape == (0, 3)
    with pytest.raises(vstore.UsageError, match="is left after region"):
        PointCloud(group, ["a"], [], spans, box=((50, 70), (0, 50)))


def test_points_are_normalised_by_level(globe):
    cli("stats", globe)
    reader = vstore.Reader(globe, "t", normalize=True)
    data = reader.points(drop_missing="none").data
    assert_allclose([np.nanmean(data, 0), np.nanstd(data, 0)], [[0, 0], [1, 1]], atol=1e-3)
    same(reader.points(region={"level": slice(1, 2)}, drop_missing="none").data, data[:, 1:])


def test_a_series_is_repeated_and_levels_are_cut(globe):
    reader = vstore.Reader(globe, ["co2", "t"])
    points = reader.points(region={"level": slice(1, 2)}, drop_missing="none")
    assert points.channels == ("co2", "t_500")
    upper = global_file().t.sel(level=500)
    same(points.data.T, [np.repeat(global_file().co2.values, 40), upper.values.ravel()])


@pytest.mark.parametrize(
    ("lon", "expected"),
    [
        ((-50, 50), [315, 0, 45]),
        ((310, 50), [315, 0, 45]),
        ((-100, -40), [270, 315]),
        ((170, -130), [180, 225]),
        ((0, 360), range(0, 360, 45)),
        ((-180, 180), range(0, 360, 45)),
    ],
)
def test_a_box_goes_from_west_to_east(lon, expected, globe):
    reader = vstore.Reader(globe, ["a", "t"])
    region = reader.region(lat=(35, -5), lon=lon)
    file = global_file().sel(lat=[30, 0], lon=list(expected))
    for window in (reader.read(region=region), reader.windows(5, region=region)[0]):
        xr.testing.assert_equal(window.to_xarray(), file[["a", "t"]])
    same(reader.static("orography", region=region), file.orography)


@settings(max_examples=100)
@given(st.sampled_from([0, -180, 80]), st.integers(-3600, 3600), st.integers(0, 3598))
def test_a_region_holds_just_the_box_although_coordinates_are_float32(first, west, width):
    lat, lon = np.meshgrid([0.3, 0.2, 0.1], first + np.arange(3600) / 10, indexing="ij")
    grid = Grid(("y", "x"), lat.astype("f4"), lon.astype("f4"))
    region = grid.region((0.2, 0.3), (west / 10, (west + width) / 10))
    assert region["y"] == slice(0, 2)
    taken = np.arange(region["x"].start, region["x"].stop) + 10 * first
    same(taken % 3600, (west + np.arange(width + 1)) % 3600)


def test_radians_come_as_degrees(tmp_path):
    lat, lon = np.linspace(47, 55, 9), np.linspace(-4, 4, 9)
    file = marked([0, 1], grid={"i": ("i", np.arange(9))}).assign_coords(
        clat=("i", np.radians(lat), {"units": "radian", "standard_name": "latitude"}),
        clon=("i", np.radians(lon), {"units": "radian", "standard_name": "longitude"}),
    )
    reader = vstore.Reader(store_of(tmp_path, file))
    assert_allclose(reader.points().coords[9:], np.c_[lat, lon], atol=1e-5)
    assert reader.region(lat=(48, 52), lon=(-2, 9)) == {"i": slice(2, 6)}


def test_a_projection_gives_the_places(tmp_path):
    crs = pyproj.CRS.from_epsg(3035)
    x, y = 4000 + 100.0 * np.arange(4), 3000 + 100.0 * np.arange(3)
    file = marked([0], grid={"y": ("y", y, {"units": "km"}), "x": ("x", x, {"units": "km"})})
    file["crs"] = (), 0, crs.to_cf()
    file.a.attrs["grid_mapping"] = "crs"
    places = pyproj.Transformer.from_crs(crs, 4326, always_xy=True)
    lon, lat = places.transform(*np.meshgrid(1000 * x, 1000 * y))
    coords = vstore.Reader(store_of(tmp_path, file)).points().coords
    assert_allclose(coords, np.c_[lat.ravel(), lon.ravel()], atol=1e-4)


def test_staggered_grids_share_a_region_but_no_points(tmp_path):
    edges = ("edge", np.arange(0, 360, 45.0) + 20, EAST)
    files = marked([0]), marked([0], "u", {"lat": GLOBE["lat"], "edge": edges})
    reader = vstore.Reader(store_of(tmp_path, *files))
    region = reader.region(lat=(0, 30), lon=(40, 100))
    assert region == {"lat": slice(1, 3), "lon": slice(1, 3), "edge": slice(1, 2)}
    with pytest.raises(vstore.UsageError, match=r"u\(lat, edge\) is not on the grid"):
        reader.points()


@pytest.mark.parametrize("grid", [{}, {"cell": ("cell", [0, 1])}], ids=["track", "nest"])
def test_places_that_move_and_come_back(grid, tmp_path):
    file = marked(range(5), grid=grid)
    lat = file.a * 0 + xr.DataArray([10, 20, 30, 20, 10], dims="time")
    file = file.assign_coords(
        lat=(file.a.dims, lat.values, NORTH), lon=(file.a.dims, lat.values + 170, EAST)
    )
    store = store_of(tmp_path, file)
    points = vstore.Reader(store).points()
    same(points.coords[:, 0], lat.values.ravel())
    same(points.coords[:, 1] % 360, lat.values.ravel() + 170)
    same(points.data[:, 0], file.a.values.ravel())
    group = Archive.open(store)
    cloud = PointCloud(group, ["a"], [], group.spans(["a"], None), box=((15, 25), (0, 360)))
    assert set(hours_of(cloud.rows(range(5), cloud.channels, "any").datetimes)) == {1, 3}
    with pytest.raises(vstore.UsageError, match="moves with time"):
        vstore.Reader(store).region(lat=(0, 50), lon=(0, 360))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda r: r.points(drop_missing="some"), "all, any, none"),
        (lambda r: r.points(drop_missing=True), "all, any, none"),
        (lambda r: r.points(thin=0), "at least 1"),
        (lambda r: r.points(static="a"), "static variable"),
        (lambda r: r.region(lat=50, lon=(0, 10)), "two numbers"),
        (lambda r: r.region(lat=(70, 80), lon=(0, 10)), r"covers latitudes -60\.00 to 60\.00"),
        (lambda r: r.read(region={"lat": slice(-1, 2)}), "is empty"),
    ],
)
def test_bad_arguments(call, words, globe):
    with pytest.raises(vstore.UsageError, match=words):
        call(vstore.Reader(globe))
