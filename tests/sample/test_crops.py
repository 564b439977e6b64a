"""Crops on one grid and across grids, and judging them by what they hold."""

import numpy as np
import pyproj
import pytest
import xarray as xr
from numpy.testing import assert_array_equal
from support.streams import EAST, NORTH, in_hours, random_field, reader_of

import vstore

HOURS = [0, 1, 2]
GEOD = pyproj.Geod(ellps="sphere")
STEREOGRAPHIC = pyproj.CRS("+proj=stere +lat_0=90 +lat_ts=60 +lon_0=10 +R=6370040")


def regular(lat, lon):
    return random_field("v", HOURS, lat=("lat", lat, NORTH), lon=("lon", lon, EAST))


def curvilinear():
    down, across = np.mgrid[:40, :50]
    lat, lon = 46 + 0.2 * down + 0.05 * across, -6 + 0.3 * across - 0.08 * down
    places = {"lat": (("y", "x"), lat, NORTH), "lon": (("y", "x"), lon, EAST)}
    return random_field("v", HOURS, y=40, x=50).assign_coords(places)


def projected():
    """With a grid mapping in place of latitudes and longitudes."""
    axes = {
        dim: (
            dim,
            first + 25e3 * np.arange(36),
            {"standard_name": f"projection_{dim}_coordinate", "units": "m"},
        )
        for dim, first in (("y", -4.6e6), ("x", -1.1e6))
    }
    field = random_field("v", HOURS, **axes).assign_attrs(grid_mapping="crs")
    return field.to_dataset().assign(crs=((), 0, STEREOGRAPHIC.to_cf()))


FILES = {
    "curvilinear": curvilinear(),
    "projected": projected(),
    "descending": regular(np.arange(90, -91, -2.5), np.arange(0, 360, 2.5)),
    "regional": regular(np.arange(36, 68.0), np.arange(-20, 30.0)).transpose("time", "lon", "lat"),
}


def values_of(name):
    file = FILES[name]
    return file.v if isinstance(file, xr.Dataset) else file


def places_of(name):
    """Longitude and latitude of each cell."""
    frame = values_of(name)[0]
    if name != "projected":
        return [frame[axis].broadcast_like(frame).values for axis in ("lon", "lat")]
    to_earth = pyproj.Transformer.from_crs(
        STEREOGRAPHIC, STEREOGRAPHIC.geodetic_crs, always_xy=True
    )
    return to_earth.transform(*np.meshgrid(frame.x, frame.y))


def found_at(crop, frame):
    """The corner at which a crop lies in a frame; it may reach across the last edge."""
    (corner,) = (
        tuple(corner)
        for corner in np.argwhere(frame == crop[0, 0])
        if np.array_equal(np.roll(frame, -corner, (0, 1))[: len(crop), : crop.shape[1]], crop)
    )
    return corner


@pytest.fixture(scope="module")
def readers(tmp_path_factory):
    return {name: reader_of(tmp_path_factory.mktemp(name), file) for name, file in FILES.items()}


def square(name, side):
    return dict.fromkeys(values_of(name).dims[1:], side)


@pytest.mark.parametrize("other", ["descending", "regional"])
@pytest.mark.parametrize("first", ["curvilinear", "projected"])
def test_a_crop_on_another_grid_is_centred_on_the_nearest_cell(readers, first, other):
    streams = {
        "fine": readers[first].stream(),
        "coarse": readers[other].stream(crop=square(other, 5)),
    }
    samples = vstore.samples(streams, crop=square(first, 7), crops_per_window=8)
    (lon, lat), (lons, lats), corners = places_of(first), places_of(other), []
    for item in samples[:8]:
        y, x = item["corner"]
        assert_array_equal(item["fine"][0, 0], values_of(first)[0, y : y + 7, x : x + 7])
        middle = (np.full(lons.shape, part[y + 3, x + 3]) for part in (lon, lat))
        nearest = np.unravel_index(GEOD.inv(*middle, lons, lats)[2].argmin(), lons.shape)
        as_stored = item["coarse"][0, 0, :: -1 if other == "descending" else 1]
        corners.append(found_at(as_stored, values_of(other)[0].values))
        assert corners[-1] == tuple(np.subtract(nearest, 2) % lons.shape)
    if other == "descending":
        assert any(x > 144 - 5 for _, x in corners), "no crop lay across the seam"


def test_an_even_crop_has_its_middle_between_the_nearest_cells(readers):
    places = ["lat", "lon"]
    streams = {
        "fine": readers["curvilinear"].stream(places),
        "coarse": readers["regional"].stream(places, crop=square("regional", 4)),
    }
    for item in vstore.samples(streams, crop={"y": 6, "x": 8}, crops_per_window=5):
        middles = [item[name][0].mean(axis=(1, 2)) for name in streams]
        assert np.abs(middles[0] - middles[1]).max() <= 0.51


@pytest.mark.parametrize("north", [1, -1])
@pytest.mark.parametrize("east", [1, -1])
def test_a_centred_crop_runs_as_the_first_one_does(readers, tmp_path, north, east):
    fine = reader_of(
        tmp_path, regular(np.arange(48, 53, 0.5)[::north], np.arange(-3, 3, 0.5)[::east])
    )
    streams = {"fine": fine.stream(["lat", "lon"])} | {
        name: readers[name].stream(["lat", "lon"], crop=square(name, 3))
        for name in ("descending", "curvilinear")
    }
    (batch,) = vstore.Loader(vstore.samples(streams, crop={"lat": 4, "lon": 4}), 3)
    for name in streams:
        lat, lon = batch[name][:, 0].swapaxes(0, 1)
        assert (np.sign(np.diff(lat, axis=1)) == north).all()
        assert (np.sign((np.diff(lon, axis=2) + 180) % 360 - 180) == east).all()


def test_the_nearest_cell_of_a_grid_too_large_to_index_whole(readers, monkeypatch):
    def served():
        streams = {"fine": readers["projected"].stream()} | {
            name: readers[name].stream(crop=square(name, 3))
            for name in ("descending", "curvilinear")
        }
        samples = vstore.samples(streams, crop={"y": 3, "x": 3}, crops_per_window=40)
        return next(iter(vstore.Loader(samples, 120)))

    expected = served()
    monkeypatch.setattr("vstore.sample.samplers.centring._INDEXED_A_SIDE", 5)
    for key, values in served().items():
        assert_array_equal(values, expected[key])


@pytest.mark.parametrize(("other", "side"), [("regional", 4), ("curvilinear", 12)])
def test_replace_refuses_a_crop_that_outgrows_a_centred_one(readers, other, side):
    streams = {
        "fine": readers["curvilinear"].stream(),
        "around": readers[other].stream(crop=square(other, side)),
    }
    samples = vstore.samples(streams, crop={"y": 4, "x": 4})
    assert samples.replace(crop={"y": 8, "x": 8})[0]["around"].shape == (1, 1, side, side)
    for crop in (None, {"y": 8, "x": 20}):
        with pytest.raises(vstore.UsageError, match=r"'around'.*tiles.*onto"):
            samples.replace(crop=crop)


def test_without_a_crop_another_grid_gives_its_region(readers):
    coarse = readers["descending"]
    box = coarse.region(lat=(45, 55), lon=(-5, 5))
    streams = {"fine": readers["curvilinear"].stream(), "coarse": coarse.stream(region=box)}
    item = vstore.samples(streams, crop={"y": 4, "x": 4})[1]
    expected = FILES["descending"].sel(lat=slice(55, 45), lon=[355, 357.5, 0, 2.5, 5])
    assert_array_equal(item["coarse"][0, 0], expected[1])


def test_crops_within_a_region_across_the_seam(readers):
    coarse = readers["descending"]
    box = coarse.region(lat=(40, 60), lon=(-10, 10))
    streams = {"v": coarse.stream(region=box), "lon": coarse.stream("lon", at=None)}
    starts = set()
    for item in vstore.samples(streams, crop={"lat": 3, "lon": 6}, crops_per_window=30)[:30]:
        y, lon = item["corner"][0], item["lon"][0, 0]
        assert_array_equal(item["v"][0, 0], FILES["descending"][0, y : y + 3].sel(lon=lon))
        starts.add(lon[0])
    assert starts == {350, 352.5, 355, 357.5}


def test_crops_are_drawn_only_where_the_other_grid_is(readers):
    streams = {
        "world": readers["descending"].stream(["lat", "lon"]),
        "radar": readers["curvilinear"].stream(["lat", "lon"], crop={"y": 3, "x": 3}),
    }
    samples = vstore.samples(streams, crop={"lat": 1, "lon": 1}, crops_per_window=3)
    for item in samples:
        apart = item["world"][0, :, 0, 0] - item["radar"][0, :, 1, 1]
        assert np.abs((apart + 180) % 360 - 180).max() < 0.8
    assert len({tuple(item["corner"]) for item in samples}) > 3
    streams["world"] = readers["descending"].stream(region={"lat": slice(40, 60)})
    with pytest.raises(vstore.UsageError, match="'radar' covers none of the places"):
        vstore.samples(streams, crop={"lat": 2, "lon": 2})


def test_the_same_grid_in_another_store_gets_the_same_cells(readers, tmp_path):
    turned = (FILES["curvilinear"] + 10).transpose("time", "x", "y").rename(x="i", y="j")
    radar, other = readers["curvilinear"], reader_of(tmp_path, turned)
    streams = {"a": radar.stream(), "b": other.stream(), "wide": radar.stream(crop={"y": 20})}
    for item in vstore.samples(streams, crop={"y": 8, "x": 5}, crops_per_window=4):
        assert_array_equal(item["b"].swapaxes(2, 3), item["a"] + 10)
        assert item["wide"].shape == (1, 1, 20, 5)
        assert_array_equal(item["wide"][:, :, 6:14], item["a"])


@pytest.fixture(scope="module")
def patchy(tmp_path_factory):
    """`a` lacks the west and has flags in the north; `b` lacks all of step 4."""
    a, b = (random_field(name, list(range(8)), y=12, x=12) for name in "ab")
    a[:, :, :3], a[:, :2, 3:], b[4] = np.nan, 500, np.nan
    return reader_of(tmp_path_factory.mktemp("patchy"), xr.merge([a, b]), stats=True)


def test_min_valid_holds_for_every_stream_after_masking_and_summing(patchy):
    streams = {
        "a": patchy.stream("a", valid=(0, 100), fill=-1),
        "b": patchy.stream("b", at="1h", over="2h", reduce="sum", fill=-1),
    }
    samples = vstore.samples(streams, crop={"y": 8, "x": 8}, min_valid=1, crops_per_window=12)
    assert sorted(set(in_hours(samples.times))) == [0, 1, 2, 5, 6]
    assert min(min(item["a"].min(), item["b"].min()) for item in samples) > 0
    assert {tuple(i["corner"]) for i in samples} == {(y, x) for y in (2, 3, 4) for x in (3, 4)}
    assert "min_valid and weight_by: ruled out 2" in repr(samples)
    with pytest.raises(vstore.UsageError, match=r"lacking in a in the stream 'a'.*Lower min_valid"):
        samples.replace(crop={"y": 11, "x": 8})


def test_weights_leave_out_what_is_masked(patchy):
    def share_in_the_north(**options):
        stream = patchy.stream("a", **options)
        samples = vstore.samples({"a": stream}, crop={"y": 2}, weight_by="a", crops_per_window=10)
        return np.mean([item["corner"][0] == 0 for item in samples])

    assert share_in_the_north() > 0.5
    assert share_in_the_north(valid=(0, 100)) == 0
