"""`min_valid` and `weight_by`, against judging every crop of the files' values with NumPy."""

import pickle

import numpy as np
import pytest
import xarray as xr
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal
from support.marked import forecast
from support.streams import EAST, NORTH, at_hours, in_hours, reader_of

import vstore
from vstore.sample.samplers.weighted import validity
from vstore.sample.samplers.weighted import weights as crop_weights
from vstore.sample.streams.stream import Stream

GLOBE = {
    "lat": ("lat", np.linspace(80, -80, 44), NORTH),
    "lon": ("lon", np.arange(0, 360, 7.2), EAST),
}


def dataset(dims, coords=(), **arrays):
    hours = range(len(next(iter(arrays.values()))))
    variables = {name: (("time", *dims), own.astype("f4")) for name, own in arrays.items()}
    return xr.Dataset(variables, {"time": at_hours(hours), **dict(coords)})


def served(samples):
    """Lines of the anchor's hour and the corner."""
    batches = vstore.Loader(samples, 4096, shuffle=False)
    lines = [np.column_stack([in_hours(b["x_times"][:, 0]), b["corner"]]) for b in batches]
    return np.concatenate(lines).astype(int)


def crop_means(frames, crop):
    """From (anchor, frame, *grid) to (anchor, *corners)."""
    windows = sliding_window_view(frames.mean(axis=1), crop, axis=range(1, 1 + len(crop)))
    return windows.mean(axis=tuple(range(-len(crop), 0)))


def counts_of(lines, shape):
    counts = np.zeros(shape, int)
    np.add.at(counts, tuple(lines.T), 1)
    return counts


def in_pairs(values):
    return np.stack([values[:-1], values[1:]], axis=1)


@pytest.fixture(scope="module")
def radar(tmp_path_factory):
    """Tiles have 4 x 4 cells. The cover is a disc with holes that move, and step 4 is empty."""
    rng, (y, x) = np.random.default_rng(0), np.ogrid[:44, :50]
    rain = np.kron(rng.integers(0, 4, (6, 11, 13)) ** 2, np.ones((4, 4)))[..., :50]
    showers = np.where(rng.random(rain.shape) < 0.004, 5, 0)
    holed = np.where((np.hypot(y - 20, x - 24) > 17) | (rng.random(rain.shape) < 0.03), np.nan, 1)
    holed[4] = np.nan
    data = dataset(GLOBE, GLOBE, rain=rain, showers=showers, holed=holed, wet=holed * rain)
    data["land"] = ("lat", "lon"), np.where(x + 0 * y < 22, np.nan, 1)
    data["signed"] = data.rain - 3
    data["total"] = data.showers.cumsum("time") + 1000
    folder = tmp_path_factory.mktemp("radar")
    return reader_of(folder, data.isel(time=[0]), data.isel(time=slice(1, None)), stats=True), data


@pytest.fixture(params=["by trying crops", "by judging all crops"])
def either_way(request, monkeypatch):
    if "all" in request.param:
        monkeypatch.setattr(crop_weights, "_CANDIDATES", ())


@pytest.mark.parametrize("count", [300, 1500])
@pytest.mark.parametrize("weight_by", [None, "v"])
def test_every_complete_station_is_served_and_no_other(count, weight_by, tmp_path):
    values = np.ones((2, count))
    values[:, np.random.default_rng(0).random(count) < 0.7] = np.nan
    values[1, : count // 2] = np.nan
    stream = reader_of(tmp_path, dataset(["station"], v=values), stats=True).stream("v")
    options = {"min_valid": 1, "weight_by": weight_by, "crops_per_window": 4 * count}
    samples = vstore.samples({"x": stream}, crop={"station": 1}, **options)
    assert_array_equal(counts_of(served(samples), values.shape) > 0, np.isfinite(values))


@pytest.mark.parametrize(("side", "min_valid"), [(5, 1), (3, 0.5), (16, 0.8), (24, 0.955)])
def test_just_the_valid_crops_are_served(radar, side, min_valid):
    reader, data = radar
    valid = crop_means(in_pairs(np.isfinite(data.holed.values)), (side, side)) >= min_valid - 1e-9
    per_anchor = 14 * int(valid.sum(axis=(1, 2)).max())
    samples = vstore.samples(
        {"x": reader.stream("holed", at=["0h", "1h"])},
        crop={"lat": side, "lon": side},
        min_valid=min_valid,
        crops_per_window=per_anchor,
    )
    assert_array_equal(counts_of(served(samples), valid.shape) > 0, valid)


@pytest.mark.usefixtures("either_way")
def test_crops_come_in_proportion_to_their_rain(radar):
    reader, data = radar
    streams = {"x": reader.stream("rain"), "y": reader.stream("rain", at="1h")}
    options = {"crop": {"lat": 7, "lon": 30}, "weight_by": "rain", "crops_per_window": 800}
    weights = crop_means(in_pairs(data.rain.values), (7, 30))
    counts = counts_of(served(vstore.samples(streams, **options)), weights.shape)
    expected = weights / weights.sum() * counts.sum()
    assert_allclose(counts.sum(axis=(1, 2)), expected.sum(axis=(1, 2)), atol=2)
    for axis in (1, 2):
        found, wanted = counts.sum(axis), expected.sum(axis)
        assert ((found - wanted) ** 2 / wanted).mean() < 1.35


@pytest.mark.usefixtures("either_way")
def test_every_crop_with_rain_is_served_and_no_dry_one(radar):
    reader, data = radar
    options = {"crop": {"lat": 2, "lon": 3}, "weight_by": "showers", "crops_per_window": 600}
    samples = vstore.samples({"x": reader.stream("showers")}, **options)
    is_wet = crop_means(data.showers.values[:, None], (2, 3)) > 0
    assert_array_equal(counts_of(served(samples), is_wet.shape) > 0, is_wet)


def test_a_difference_of_totals_is_weighed_by_what_fell(radar):
    reader, data = radar
    stream = reader.stream("total", over="1h", reduce="diff")
    options = {"crop": {"lat": 4, "lon": 4}, "weight_by": "total", "crops_per_window": 200}
    hours, y, x = served(vstore.samples({"x": stream}, **options)).T
    # The patches of a total are wet all over, so a crop is only sure to touch a wet tile.
    tiles = data.showers.coarsen(lat=4, lon=4, boundary="pad").sum().values > 0
    touched = [tiles[hours, (y + dy) // 4, (x + dx) // 4] for dy in (0, 3) for dx in (0, 3)]
    assert np.any(touched, axis=0).all()


def test_sums_static_fields_and_crops_of_their_own_count(radar):
    reader, data = radar
    streams = {
        "x": reader.stream("holed", over="2h", reduce="sum"),
        "land": reader.stream("land", at=None, crop={"lat": 6, "lon": 10}),
    }
    options = {"crop": {"lat": 6, "lon": 6}, "min_valid": 0.9, "crops_per_window": 3000}
    valid = np.zeros((6, 39, 45), bool)
    sums = in_pairs(data.holed.values).sum(axis=1, keepdims=True)
    valid[1:] = crop_means(np.isfinite(sums), (6, 6)) >= 0.9
    valid[..., :23] = False
    assert_array_equal(
        counts_of(served(vstore.samples(streams, **options)), valid.shape) > 0, valid
    )


def test_across_the_seam_and_on_a_transposed_grid(radar, tmp_path):
    reader, data = radar
    rolled = data.holed.copy(data=np.roll(data.holed, 25, axis=2))
    other = reader_of(tmp_path, rolled.transpose("time", "lon", "lat"), stats=True)
    region = reader.region(lat=(-60, 60), lon=(-70, 70))
    streams = {"x": reader.stream("rain", region=region), "holed": other.stream()}
    options = {"crop": {"lat": 5, "lon": 6}, "min_valid": 1, "crops_per_window": 4000}
    wrapped = np.concatenate([rolled, rolled[..., :5]], axis=2)
    valid = crop_means(np.isfinite(wrapped)[:, None], (5, 6)) == 1
    rows = np.flatnonzero(np.abs(data.lat) <= 60)
    valid[:, : rows[0]] = valid[:, rows[-1] - 3 :] = valid[..., 5:41] = False
    samples = vstore.samples(streams, **options)
    assert_array_equal(counts_of(served(samples), valid.shape) > 0, valid)
    rainy = served(samples.replace(weight_by="rain", crops_per_window=500))
    assert valid[*rainy.T].all()
    assert set(rainy[:, 2]) == {*range(5), *range(41, 50)}


def test_a_draw_depends_on_neither_its_batch_nor_its_process(radar):
    options = {"crop": {"lat": 9, "lon": 9}, "min_valid": 0.98, "crops_per_window": 12}
    samples = vstore.samples({"x": radar[0].stream("wet")}, weight_by="wet", **options)
    text = pickle.dumps(samples)
    assert len(text) < 10_000
    single = [item["corner"] for item in pickle.loads(text)]
    assert_array_equal(served(samples)[:, 1:], single)


@pytest.mark.parametrize("chosen", [slice(0, 12), slice(None, None, -11), [25, 3, 3, 14]])
def test_a_part_draws_only_its_own_anchors(radar, chosen):
    drawn = vstore.samples({"x": radar[0].stream("rain")}, weight_by="rain", crops_per_window=5)
    part = drawn[chosen]
    hours = {in_hours(part.get(at, epoch)["x_times"])[0] for at in (0, 1, -1) for epoch in range(9)}
    assert len(hours) > 1
    assert hours <= set(in_hours(part.times)) < set(range(6))


@pytest.mark.usefixtures("either_way")
def test_a_coarse_cell_lacks_what_any_of_its_fine_cells_lacks(radar):
    reader, data = radar
    options = {"crop": {"lat": 6, "lon": 9}, "min_valid": 0.8, "crops_per_window": 5000}
    samples = vstore.samples(
        {"x": reader.stream("holed", coarsen=3)}, end=at_hours([1])[0], **options
    )
    crops = sliding_window_view(data.holed.values[0], (6, 9)).reshape(1, 39, 42, 2, 3, 3, 3)
    valid = np.isfinite(crops.mean(axis=(4, 6))).mean(axis=(3, 4)) >= 0.8
    assert_array_equal(counts_of(served(samples), valid.shape) > 0, valid)


@pytest.mark.parametrize(("formula", "weight_by"), [("2 * wet", None), ("log(wet)", "f")])
def test_derived_channels_count_by_their_own_values(radar, formula, weight_by):
    reader, data = radar
    stream = reader.stream("f", derive={"f": formula}, at=["0h", "1h"])
    options = {"crop": {"lat": 4, "lon": 4}, "min_valid": 1, "crops_per_window": 3000}
    frames = in_pairs(data.wet.values)
    wanted = crop_means(frames > 0 if weight_by else np.isfinite(frames), (4, 4)) == 1
    if weight_by:
        wanted &= crop_means(frames > 1, (4, 4)) > 0
    samples = vstore.samples({"x": stream}, weight_by=weight_by, **options)
    assert_array_equal(counts_of(served(samples), wanted.shape) > 0, wanted)


def test_a_regridded_stream_is_computed_once_for_each_mask(radar, tmp_path, monkeypatch):
    reader, _ = radar
    coarse = {
        "lat": ("lat", np.arange(-40, 61, 10.0), NORTH),
        "lon": ("lon", np.arange(90, 200, 10.0), EAST),
    }
    values = np.ones((6, 11, 11))
    values[3:, 4:7] = np.nan
    model = reader_of(tmp_path, dataset(coarse, coarse, t=values), stats=True).stream(
        "t", onto=reader
    )
    streams, read, calls = {"x": reader.stream("rain"), "t": model}, Stream.read, []
    whole = np.stack([item["t"][0] for item in vstore.samples(streams)])
    monkeypatch.setattr(Stream, "read", lambda *a, **k: calls.append(1) or read(*a, **k))
    samples = vstore.samples(streams, crop={"lat": 9, "lon": 12}, min_valid=1, crops_per_window=600)
    valid = crop_means(np.isfinite(whole), (9, 12)) == 1
    assert_array_equal(counts_of(served(samples), valid.shape) > 0, valid)
    assert len(calls) == 2


def test_leads_levels_and_members_are_judged_one_by_one(tmp_path):
    runs = [forecast(start, [6, 12], member) for start in (0, 24) for member in (0, 1)]
    runs[1].a[1, :, :4, 0] = np.nan
    reader = reader_of(tmp_path, *runs, forecasts=True, stats=True)

    def columns(channel, member, hour):
        stream = reader.stream(channel, member=member)
        options = {"crop": {"lon": 2}, "min_valid": 1, "crops_per_window": 80}
        lines = served(vstore.samples({"x": stream}, start=at_hours([6])[0], every="6h", **options))
        return set(lines[lines[:, 0] == hour, 2])

    assert columns("a_850", 1, 12) == columns("a_850", "random", 12) == {4, 5, 6}
    assert columns("a_850", 1, 6) == columns("a_500", 1, 12) == set(range(7))
    assert columns("a_850", 0, 12) == columns("a_850", "each", 12) == set(range(7))


@pytest.fixture(scope="module")
def drizzle(tmp_path_factory):
    """Patches have 2 x 2 cells. At step 1 it rains only beside a missing cell."""
    rain = np.where(np.random.default_rng(0).random((4, 12, 170)) < 0.004, 3.0, 0)
    rain[1] = 0
    rain[1, 0, 0], rain[1, 0, 1] = 9, np.nan
    data = dataset(["y", "x"], rain=rain, total=np.nancumsum(rain, axis=0) + 10)
    return reader_of(tmp_path_factory.mktemp("drizzle"), data, stats=True), rain


@pytest.mark.parametrize(("crop", "most_tiles"), [((1, 2), 0), ((3, 5), 1 << 26)])
def test_no_crop_misses_the_rain_of_its_patch(drizzle, crop, most_tiles, monkeypatch):
    reader, rain = drizzle
    monkeypatch.setattr(crop_weights, "_MOST_TILES", most_tiles)
    options = {"crop": dict(zip("yx", crop, strict=True)), "min_valid": 1, "crops_per_window": 2000}
    samples = vstore.samples({"x": reader.stream("rain")}, weight_by="rain", **options)
    is_wet, lines = crop_means(rain[:, None], crop) > 0, served(samples)
    assert_array_equal(counts_of(lines, is_wet.shape) > 0, is_wet)
    assert_array_equal([samples[at]["corner"] for at in range(0, 3000, 300)], lines[:3000:300, 1:])


def test_no_difference_of_totals_is_dry(drizzle):
    reader, rain = drizzle
    stream = reader.stream("total", over="1h", reduce="diff")
    options = {"crop": {"y": 8, "x": 8}, "weight_by": "total", "crops_per_window": 50}
    lines = served(vstore.samples({"x": stream}, start=at_hours([2])[0], **options))
    assert (crop_means(rain[:, None], (8, 8)) > 0)[*lines.T].all()


@pytest.mark.parametrize(
    ("name", "options", "rows"),
    [
        ("rain", {}, slice(None)),
        ("rain", {"valid": (0, 5)}, slice(None)),
        ("signed", {}, slice(None)),
        ("rain", {"region": {"lat": slice(8, 20)}}, slice(8, 20)),
    ],
)
def test_a_long_archive_weighs_anchors_by_their_crops(radar, name, options, rows, monkeypatch):
    reader, data = radar
    monkeypatch.setattr(crop_weights, "_MOST_TILES", 0)
    samples = vstore.samples(
        {"x": reader.stream(name, **options)},
        crop={"lat": 8, "lon": 8},
        weight_by=name,
        crops_per_window=300,
    )
    counts, values = np.bincount(served(samples)[:, 0]), data[name].values[:, None, rows]
    values = np.where((values > 0) & (values <= options.get("valid", (0, np.inf))[1]), values, 0)
    weights = crop_means(values, (8, 8)).sum(axis=(1, 2))
    assert_allclose(counts, weights / weights.sum() * counts.sum(), atol=3)


def test_a_long_archive_keeps_a_drizzle_beside_a_storm(tmp_path, monkeypatch):
    rain = np.zeros((200, 8, 40))
    rain[:, :, :8], rain[1::7, 3, 30] = 500, 0.01
    monkeypatch.setattr(crop_weights, "_MOST_TILES", 0)
    reader = reader_of(tmp_path, dataset(["y", "x"], rain=rain), stats=True)
    stream = reader.stream(region={"x": slice(20, 40)})
    samples = vstore.samples({"x": stream}, crop={"y": 4, "x": 4}, weight_by="rain")
    assert_array_equal(in_hours(samples.times), range(1, 200, 7))


@pytest.mark.parametrize("options", [{}, {"coarsen": 3}, {"over": "2h", "reduce": "sum"}])
def test_searching_a_large_grid_finds_an_only_valid_crop(radar, options, monkeypatch):
    """Each `min_valid` is just that of an anchor's best crop, or just above it."""
    reader, data = radar
    monkeypatch.setattr(validity, "_SEARCHED_CELLS", 0)
    values, step = data.holed.values, options.get("coarsen", 1)
    values = values + np.insert(values[:-1], 0, np.nan, axis=0) if "over" in options else values
    crops = sliding_window_view(in_pairs(values), (18, 21), axis=(2, 3))
    crops = crops.reshape(*crops.shape[:4], 18 // step, step, 21 // step, step).mean(axis=(5, 7))
    best = np.isfinite(crops).mean(axis=(1, 4, 5)).max(axis=(1, 2))
    best[0] *= "over" not in options
    stream = reader.stream("holed", at=["0h", "1h"], **options)
    for least in sorted([*best[best > 0], *best[best > 0] + 1e-6])[:-1]:
        samples = vstore.samples({"x": stream}, crop={"lat": 18, "lon": 21}, min_valid=least)
        assert_array_equal(in_hours(samples.times), np.flatnonzero(best >= least))
