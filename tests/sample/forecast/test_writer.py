"""Forecast files, against the sources that their values came from."""

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from support.forecasts import assert_true, write
from support.streams import EAST, GLOBE, NORTH, in_hours, random_field, reader_of

import vstore

HOURS = [*range(6)]
LEVELS = ("level", [850, 700, 500], {"units": "hPa"})
MEMBERS = ("number", [3, 5], {"standard_name": "realization"})
CROP = {"lat": 4, "lon": 4}
T = random_field("t", HOURS, level=LEVELS, **GLOBE).assign_attrs(units="K", valid_max=20.0)
U = random_field("u", HOURS, level=LEVELS, **GLOBE)
RAIN = random_field("rain", HOURS)
E = random_field("e", HOURS, number=MEMBERS, **GLOBE)
SITES = random_field("q", HOURS, station=3).assign_coords(
    y=("station", [10.0, 20, -30], NORTH),
    x=("station", [50.0, 350, 100], EAST),
    name=("station", ["Köln", "Oslo", "Bern"]),
)


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    return reader_of(tmp_path_factory.mktemp("globe"), xr.merge([T, U, RAIN, E]))


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    return reader_of(tmp_path_factory.mktemp("sites"), SITES)


def rain_samples(reader, **options):
    future = reader.stream("rain", at=["1h", "2h"], normalize={"rain": (1, 2)}, transform="log1p")
    return vstore.samples({"past": reader.stream("rain"), "future": future}, **options)


@pytest.mark.parametrize("name", ["f.nc", "f.zarr"])
def test_shuffled_tiles_are_stitched_in_order_and_read_back(reader, tmp_path, name):
    channels = ["t_500", "rain", "t_850", "u_850", "twice"]
    stream = reader.stream(channels, at=["1h", "2h"], derive={"twice": "2 * rain"})
    tiles = vstore.samples({"s": stream}, crop=CROP).tiles(overlap=1)
    file = write(tiles, "s", tmp_path / "out" / name, shuffle=True)
    assert file.t.dims == ("time", "step", "level", "lat", "lon")
    assert in_hours(file.time) == in_hours(np.unique(tiles.times))
    assert file.t.attrs == {"units": "K"}
    assert_array_equal(file.time + file.step, file.valid_time)
    assert_true(file.t, T, rtol=0)
    assert_true(file.twice, 2 * RAIN)
    assert_true(file.u.sel(level=[850]), U)
    assert file.u.sel(level=500).isnull().all()
    vstore.build(tmp_path / "out", tmp_path / "store", forecasts=True)
    stored = vstore.open_dataset(tmp_path / "store")
    for key in ("t", "rain", "time", "step", "lon"):
        assert_array_equal(stored[key], file[key])


def test_overlaps_pass_smoothly_from_tile_to_tile(reader, tmp_path):
    tiles = vstore.samples({"s": reader.stream("rain")}, crop={"lon": 6})[:1].tiles(overlap=4)

    def by_tile(batch):
        values = np.ones_like(batch["s"]) * batch["index"].reshape(-1, 1, 1, 1, 1)
        values[0, ..., 0, :] = np.nan
        return values

    rain = write(tiles, "s", tmp_path / "f.nc", by_tile).rain[0, 0]
    assert_allclose(rain[1], [0, 0, 1 / 4, 2 / 5, 3 / 5, 3 / 4, 1, 1], rtol=1e-6)
    assert_array_equal(rain[0], [np.nan, np.nan, 1, 1, 1, 1, 1, 1])


def test_a_region_across_the_seam(reader, tmp_path):
    stream = reader.stream("rain", region={"lat": slice(1, 5), "lon": slice(-3, 2)})
    tiles = vstore.samples({"s": stream}, crop={"lat": 3, "lon": 2}).tiles(overlap=1)
    file = write(tiles, "s", tmp_path / "f.nc")
    assert file.lon.values.tolist() == [-135, -90, -45, 0, 45]
    assert_true(file.rain, RAIN)


def test_random_crops_of_any_epoch_lie_where_they_came_from(reader, tmp_path):
    samples = rain_samples(reader, crop=CROP)
    loader = vstore.Loader(samples, 3)
    loader.set_epoch(7)
    with samples.writer("future", tmp_path / "f.nc") as writer:
        for batch in loader:
            writer.add(batch, batch["future"])
    rain = xr.load_dataset(tmp_path / "f.nc").rain
    assert (rain.count(["lat", "lon"]) == 16).all()
    assert_true(rain.fillna(RAIN.sel(time=rain.valid_time).values), RAIN)
    assert_true(samples.to_xarray("future", samples.get(2, 7)["future"], 2, epoch=7).rain, RAIN)


def test_a_centred_crop_on_a_grid_that_runs_the_other_way(reader, tmp_path):
    lat, lon = np.arange(-20.0, 21, 10), np.arange(-40.0, 41, 10)
    first = reader.stream("rain", onto={"lat": lat, "lon": lon}, method="nearest")
    streams = {"first": first, "wide": reader.stream("rain", crop={"lat": 3, "lon": 3})}
    tiles = vstore.samples(streams, crop={"lat": 2, "lon": 2})[:1].tiles()
    wide = write(tiles, "wide", tmp_path / "wide.nc").rain
    assert wide.count() > 9
    assert_true(wide.fillna(RAIN[0].sel(lat=wide.lat, lon=wide.lon % 360).values), RAIN)
    item = tiles.to_xarray("wide", tiles[0]["wide"], 0).rain
    assert item.lat[0] < item.lat[1]
    assert_true(item, RAIN)
    regridded = write(tiles, "first", tmp_path / "first.nc").rain
    assert_array_equal(regridded.lon, lon)
    assert regridded[0, 0].sel(lat=10, lon=-40) == RAIN[0].sel(lat=15, lon=315)


def test_coarse_cells_must_line_up(reader, tmp_path):
    samples = vstore.samples({"s": reader.stream("rain", coarsen=2)}, crop=CROP)
    file = write(samples.tiles(overlap=2), "s", tmp_path / "f.nc")
    assert_true(file.rain, RAIN.coarsen(lat=2, lon=2).mean())
    with pytest.raises(vstore.UsageError, match="multiples of 2"):
        samples.tiles(overlap=1).writer("s", tmp_path / "g.nc")


@pytest.mark.parametrize("member", [None, "each"])
def test_members_are_a_dimension(reader, tmp_path, member):
    tiles = vstore.samples({"s": reader.stream("e", member=member)}, crop=CROP).tiles()
    file = write(tiles, "s", tmp_path / "f.nc", shuffle=True)
    assert file.e.dims == ("time", "step", "number", "lat", "lon")
    assert_true(file.e, E)


def test_a_chosen_member_keeps_its_number(reader, tmp_path):
    file = write(vstore.samples({"s": reader.stream("e", member=5)}), "s", tmp_path / "f.nc")
    assert file.e.number == 5
    assert_true(file.e, E.sel(number=5))


def test_a_forecast_from_each_member_keeps_them_apart(reader, tmp_path):
    streams = {"e": reader.stream("e", member="each"), "rain": reader.stream("rain")}
    samples = vstore.samples(streams).without("rain")
    assert_true(write(samples, "rain", tmp_path / "f.zarr", lambda batch: batch["e"]).rain, E)
    item = samples.to_xarray("rain", samples[1]["e"], 1)
    assert_true(item.rain, E.sel(number=item.number.item()))


@pytest.mark.parametrize("name", ["f.nc", "f.zarr"])
def test_stations_keep_their_names_and_places(sites, tmp_path, name):
    tiles = vstore.samples({"s": sites.stream("q")}, crop={"station": 1}).tiles()
    file = write(tiles, "s", tmp_path / name)
    assert_true(file.q, SITES)
    for key in ("name", "x", "y"):
        assert file.q[key].values.tolist() == SITES[key].values.tolist()


@pytest.mark.parametrize(("calendar", "every"), [("360_day", "1D"), ("noleap", "MS")])
def test_calendars_and_months_beyond_the_newest_step(tmp_path, calendar, every):
    times = xr.date_range("2100-02-01", periods=33, freq=every, calendar=calendar)
    truth = random_field("v", time=list(times))
    samples = reader_of(tmp_path, truth[:31]).samples(1, 2).without("target")[-2:]
    file = write(samples, "target", tmp_path / "f.nc", lambda b: b["input"].repeat(2, axis=1))
    assert file.time.values.tolist() == list(times[29:31])
    assert file.valid_time.values.tolist() == [list(times[30:32]), list(times[31:])]
    vstore.build(tmp_path / "f.nc", tmp_path / "again", forecasts=True)
    stored = vstore.open_dataset(tmp_path / "again").v[-1].dropna("step")
    assert [times[30] + lead for lead in stored.indexes["step"]] == list(times[31:])
    item = samples.to_xarray("target", np.zeros((2, 1)), 1)
    assert item.valid_time.values.tolist() == list(times[31:])


def test_static_streams_and_parts_on_one_grid(reader, tmp_path):
    whole = vstore.samples({"s": reader.stream("rain"), "c": reader.stream("lat", at=None)})
    both = vstore.concat([whole[4:], whole[:2]])
    assert_true(write(both, "s", tmp_path / "f.nc").rain, RAIN)
    assert write(both, "c", tmp_path / "c.nc").lat_.dims == ("time", "lat", "lon")
    with pytest.raises(vstore.UsageError, match="share anchors"):
        vstore.concat([whole, whole]).writer("s", tmp_path / "g.nc")


def test_each_rank_writes_whole_anchors(reader, tmp_path):
    tiles, hours = rain_samples(reader, crop=CROP)[:2].tiles(), []
    for rank in range(3):
        file = write(tiles, "future", tmp_path / f"out/{rank}.nc", rank=rank, world_size=3)
        assert_true(file.rain, RAIN)
        hours += in_hours(file.time)
    assert sorted(hours) == [0, 1]
    vstore.build(tmp_path / "out", tmp_path / "store", forecasts=True)
    assert in_hours(vstore.open_dataset(tmp_path / "store").time) == [0, 1]
    with tiles.writer("future", tmp_path / "f.nc"), pytest.raises(vstore.UsageError, match="rank"):
        tiles.writer("future", tmp_path / "f.nc")


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda add, b: add(b, b["future"][:, :1]), r"\(3, 2, 1, 4, 4\)"),
        (lambda add, b: add(b, {"future": b["future"]}), "not dict"),
        (lambda add, b: add({"future": b["future"]}, b["future"]), "no 'index'"),
        (lambda add, b: add(b | {"index": b["index"] + 4}, b["future"]), "not of the writer's"),
        (lambda add, b: [add(b, b["future"]) for _ in "ab"], "added before"),
        (lambda add, b: add(b, b["future"]), "with 3 of 4"),
    ],
)
def test_a_failure_leaves_what_was_there(reader, tmp_path, misuse, words):
    tiles, path = rain_samples(reader, crop=CROP).tiles(), tmp_path / "f.nc"
    path.write_text("earlier")
    batch = next(iter(vstore.Loader(tiles, 3, shuffle=False)))
    with (
        pytest.raises(vstore.UsageError, match=words),
        tiles.writer("future", path, overwrite=True) as writer,
    ):
        misuse(writer.add, batch)
    assert [own.read_text() for own in tmp_path.iterdir()] == ["earlier"]


def test_only_a_forecast_is_replaced_and_only_when_told(tmp_path):
    samples, path = rain_samples(reader_of(tmp_path, RAIN)), tmp_path / "f.zarr"
    write(samples, "future", path)
    (tmp_path / "notes.zarr" / "mine").mkdir(parents=True)
    for other, overwrite, words in [
        (path, False, "overwrite=True"),
        (tmp_path / "notes.zarr", True, "no Zarr store"),
        (tmp_path / "source/000.nc", True, "sources"),
        (tmp_path / "f.grib", True, ".nc or .zarr"),
    ]:
        with pytest.raises(vstore.UsageError, match=words):
            samples.writer("future", other, overwrite=overwrite)
    with samples[:1].writer("future", path, overwrite=True) as writer:
        (batch,) = vstore.Loader(samples[:1], 1)
        writer.add(batch, batch["future"])
    assert xr.load_dataset(path).sizes["time"] == 1
