"""Streams on another grid or a coarser one, against SciPy, xarray and a field with a formula."""

import pickle

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy.interpolate import RegularGridInterpolator
from support import grids
from support.streams import EAST, NORTH, at_hours, random_field, reader_of

import vstore
from vstore.read.archive import Archive

HOURS = list(range(4))
LAT, LON = np.arange(90, -91, -5.0), np.arange(0, 360, 5.0)
AXES = {"lat": ("lat", LAT, NORTH), "lon": ("lon", LON, EAST)}
PLACES = grids.stereographic(52, 0, 60, 27)
SITES = grids.stations(7)


@pytest.fixture(scope="module")
def air():
    level = ("level", [850, 500], {"units": "hPa"})
    soil = np.floor(random_field("soil", **AXES)).assign_attrs(units="(Code table 4.213)")
    return xr.Dataset(
        {
            "t": random_field("t", HOURS, level=level, **AXES),
            "tp": random_field("tp", HOURS, **AXES),
            "soil": soil,
        }
    )


@pytest.fixture(scope="module")
def model(tmp_path_factory, air):
    return reader_of(tmp_path_factory.mktemp("model"), air, jobs=1)


def placed(name, dims, lat, lon):
    values = np.stack([grids.smooth(lat, lon)] * len(HOURS)).astype("f4")
    coords = {"time": at_hours(HOURS), "lat": (dims, lat, NORTH), "lon": (dims, lon, EAST)}
    return xr.Dataset({name: (("time", *dims), values)}, coords)


@pytest.fixture(scope="module")
def radar(tmp_path_factory):
    return reader_of(tmp_path_factory.mktemp("radar"), placed("rain", ("y", "x"), *PLACES), jobs=1)


def interpolated(field, lat, lon, method="linear"):
    """For a field of (..., lat, lon) on the globe."""
    closed = np.moveaxis(np.concatenate([field, field[..., :1]], axis=-1), (-2, -1), (0, 1))
    values = RegularGridInterpolator((LAT, [*LON, 360]), closed, method)((lat, lon % 360))
    return np.moveaxis(values, range(lat.ndim), range(-lat.ndim, 0))


def test_crops_on_both_sides_of_the_seam_get_their_own_cells(model, radar, air):
    names = ["t", "cos_latitude", "mm"]
    streams = {
        "radar": radar.stream(),
        "model": model.stream(names, at=["0h", "1h"], derive={"mm": "tp ** 2"}, onto=radar),
    }
    samples = vstore.samples(streams, crop={"y": 6, "x": 9}, crops_per_window=6)
    (batch,) = vstore.Loader(samples, len(samples), shuffle=False)
    assert len(np.unique(batch["corner"], axis=0)) > 10
    for index, (y, x) in enumerate(batch["corner"]):
        lat, lon = (part[y : y + 6, x : x + 9] for part in PLACES)
        frames, values = air.isel(time=[index // 6, index // 6 + 1]), batch["model"][index]
        assert_allclose(values[:, :2], interpolated(frames.t.values, lat, lon), rtol=1e-5)
        assert_allclose(values[0, 2], np.cos(np.radians(lat)), rtol=1e-5)
        assert_allclose(values[:, 3], interpolated(frames.tp.values**2, lat, lon), rtol=1e-5)
        assert_array_equal(samples[index]["model"], values)


def test_only_the_cells_that_a_crop_needs_are_read(model, radar, monkeypatch):
    samples = vstore.samples({"x": model.stream("tp", onto=radar)}, crop={"y": 4, "x": 4})
    shapes, plan = [], Archive.plan
    monkeypatch.setattr(
        Archive, "plan", lambda self, own: shapes.extend(r.shape for r in own) or plan(self, own)
    )
    samples[0]
    assert len(shapes) == 1
    assert max(shapes[0]) <= 3
    assert len(pickle.dumps(samples)) < 5000


def test_methods_go_by_variable_and_classes_keep_their_values(model, air):
    lat, lon = np.array([41.0, 44, 47]), np.array([-6.0, -1, 3, 9])
    stream = model.stream(
        ["t_500", "tp", "soil"], onto={"lat": lat, "lon": lon}, method={"tp": "nearest"}
    )
    places, first = grids.regular(lat, lon), air.isel(time=0)
    fields = [(first.t[1], "linear"), (first.tp, "nearest"), (first.soil, "nearest")]
    expected = [interpolated(field.values, *places, method) for field, method in fields]
    assert_allclose(vstore.samples({"x": stream})[0]["x"][0], expected, rtol=1e-5)


def test_classes_and_directions_are_known_by_the_words_of_their_files(tmp_path):
    marks = [{"long_name": "Type of low vegetation"}, {"long_name": "Soil type", "units": "~"}]
    marks += [{"description": "LAND USE CATEGORY"}, {"units": "flag"}, {"units": "Degree true"}]
    marks += [{"standard_name": "wind_from_direction"}, {"long_name": "Typical height"}]
    field = random_field("v", [0], **AXES)
    file = xr.Dataset({f"v{at}": field.assign_attrs(own) for at, own in enumerate(marks)})
    stream = reader_of(tmp_path, file, jobs=1).stream(onto={"lat": 41, "lon": 1, "dims": "site"})
    is_kept = vstore.samples({"x": stream})[0]["x"].ravel() == field.sel(lat=40, lon=0).item()
    assert is_kept.tolist() == [True] * 6 + [False]


def test_a_coarser_grid_keeps_the_amount_and_comes_before_the_transform(model, air):
    onto = {"lat": LAT[5:-3:3], "lon": LON[1::3]}
    stream = model.stream("tp", onto=onto, over="2h", reduce="sum", transform="log")
    weights = np.cos(np.radians(air.lat))[4:-3]
    sums = (
        (air.tp.rolling(time=2).sum()[1:, 4:-3] * weights.values[:, None])
        .coarsen(lat=3, lon=3)
        .mean()
    )
    expected = np.log(sums / weights.coarsen(lat=3).mean().values[:, None])
    assert_allclose(
        [item["x"][0, 0] for item in vstore.samples({"x": stream})], expected, rtol=1e-5
    )
    assert_allclose(stream.stats()["tp"], (expected.mean(), expected.std()), rtol=1e-4)


def test_stations_as_the_target_and_as_the_source(tmp_path, model, radar, air):
    dataset = placed("gauge", ("station",), *SITES)
    sites, expected = reader_of(tmp_path, dataset, jobs=1), interpolated(air.tp.values, *SITES)
    for onto in (sites, {"lat": dataset.lat, "lon": dataset.lon}):
        samples = vstore.samples({"x": model.stream("tp", onto=onto)}, crop={"station": 2})
        for index, item in enumerate(samples):
            assert_allclose(item["x"][0, 0], expected[index, item["corner"][0] :][:2], rtol=1e-5)
    spread = vstore.samples({"x": sites.stream(onto=radar)})[0]["x"][0, 0]
    assert 0.05 < np.isfinite(spread).mean() < 0.6
    assert np.nanmax(abs(spread - grids.smooth(*PLACES))) < 0.03
    with pytest.raises(vstore.UsageError, match="Stations have no area"):
        model.stream("tp", onto=sites, method="area")
    with pytest.raises(vstore.UsageError, match="coarsen needs rows and columns"):
        sites.stream(coarsen=2)


def test_coarsening_averages_the_cells_of_the_crop(model, radar, air):
    region = {"lat": slice(0, 36)}
    low = model.stream(["tp", "soil"], region=region, coarsen=3, transform="sqrt")
    samples = vstore.samples({"low": low}, crop={"lat": 6, "lon": 9})
    for index, item in enumerate(samples):
        y, x = item["corner"]
        crop = air.isel(time=index, lat=slice(y, y + 6), lon=slice(x, x + 9))
        expected = np.sqrt(crop[["tp", "soil"]].coarsen(lat=3, lon=3).mean()).to_dataarray()
        assert_allclose(item["low"][0], expected, rtol=1e-6)
    whole = np.sqrt(air.tp[:, :36].coarsen(lat=3, lon=3).mean())
    assert_allclose(low.stats()["tp"], (whole.mean(), whole.std()), rtol=1e-5)
    both = vstore.samples({"x": model.stream("tp", onto=radar.stream(coarsen=3))})[0]["x"][0, 0]
    fine = interpolated(air.tp.values[0], *PLACES)
    assert_allclose(both, fine.reshape(8, 3, 9, 3).mean(axis=(1, 3)), rtol=1e-5)
    with pytest.raises(vstore.UsageError, match=r"does not divide its 37 cells of lat.*of 36"):
        vstore.samples({"x": model.stream("tp", coarsen=2)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"onto": {"lat": [-40, -41], "lon": [100, 101]}}, "rain in .*does not overlap.*-41.00"),
        ({"onto": {"lat": [50, 51]}}, "onto takes a Reader"),
        ({"onto": "radar"}, "onto takes a Reader"),
        ({"onto": {"lat": [50, 52, 51], "lon": [0, 1]}}, "rising or falling"),
        ({"onto": {"lat": [50, 5e5], "lon": [0, 1]}}, "from -90 to 90"),
        ({"onto": {"lat": [50], "lon": [0]}, "region": {"x": slice(3)}}, "one of that grid"),
        ({"onto": {"lat": [50], "lon": [0]}, "method": "cubic"}, "area, bilinear, nearest"),
        ({"method": "area"}, "needs onto"),
        ({"coarsen": 0}, "at least 1"),
    ],
    ids=str,
)
def test_bad_options(radar, options, message):
    with pytest.raises(vstore.UsageError, match=message):
        radar.stream(**options)


def test_a_grid_without_places_is_refused_by_name(tmp_path, model):
    image = reader_of(tmp_path, random_field("image", HOURS, y=3, x=4), jobs=1)
    for source, target in ((image, model), (model, image)):
        with pytest.raises(vstore.UsageError, match="image has no latitude"):
            source.stream(onto=target)


@pytest.mark.parametrize("method", ["bilinear", "area"])
def test_a_stored_longitude_goes_the_short_way_over_its_seam(model, method):
    lon = np.array([-15.0, -8.75, -2.5, 3.75, 10] if method == "bilinear" else [-12.5, -2.5, 7.5])
    stream = model.stream(["lon", "lat"], onto={"lat": [40, 50], "lon": lon}, method=method)
    values = vstore.samples({"x": stream})[0]["x"][0]
    assert_allclose(values[0], [lon % 360] * 2, atol=1e-3)
    assert_allclose(values[1, :, 0], [40, 50], atol=0.2)


def test_coarsened_angles_keep_their_range_and_units(tmp_path):
    def field(row, **attrs):
        return ("time", "y", "x"), np.array([[row, row]], "f4"), attrs

    fields = {
        "east": field([176, -178, -1, 3, 80, 120], **EAST),
        "clon": field(np.radians([176, -178, -1, 3, 80, 120]), units="radian"),
        "wind": field([358, 4, 170, 200, np.nan, 1], standard_name="wind_from_direction"),
        "plain": field([358, 4, 170, 200, 0, 1]),
    }
    reader = reader_of(tmp_path, xr.Dataset(fields, {"time": at_hours([0])}), jobs=1)
    values = vstore.samples({"x": reader.stream(list(fields), coarsen=2)})[0]["x"][0, :, 0]
    expected = [[179, 1, 100], np.radians([179, 1, 100]), [1, 185, np.nan], [181, 185, 0.5]]
    assert_allclose(values, expected, atol=1e-4)
