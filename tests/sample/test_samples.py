"""Samples, crops, splits, shuffled epochs and point clouds."""

import pickle

import numpy as np
import pytest
from support.files import CUBE, Var, cube, noise, rain_file
from support.oracle import open_file, same, truth
from support.processes import cli

import vstore
from vstore.read import decode

HOUR = 3600 * 10**6
FIRST_HOUR = 350_640


def hours(microseconds):
    return microseconds // HOUR - FIRST_HOUR


def test_input_and_target_with_lead_stride_channels_and_statics(source, store):
    extra = {
        "w": Var(("time", "level", "y", "x"), noise("w", (20, 2, 4, 5))),
        "z": Var(("y", "x"), noise("z", (4, 5))),
    }
    file = open_file(cube(source / "a.nc", np.arange(20), dtype="i2", extra=extra))
    vstore.build(source, store)
    samples = vstore.Reader(store).samples(
        3, 2, lead="5h", stride=2, target_variables="v", static="z", region={"x": slice(1, 4)}
    )
    assert len(samples) == 9
    assert samples.channels == {"input": ["v", "w_0", "w_1"], "target": ["v"], "static": ["z"]}
    sample, file = samples[4], file.isel(x=slice(1, 4))
    same(sample["input"], np.concatenate([file.v.values[:, None], file.w], axis=1)[[4, 6, 8]])
    same(sample["target"], file.v.values[[13, 15], None])
    same(sample["static"], file.z.values[None])
    same(hours(sample["target_times"]), [13, 15])


def test_crops_are_fixed_by_seed_epoch_and_index(source, built):
    def crops(seed):
        return vstore.Reader(built).samples(
            2, 1, crop={"y": 5, "x": 4}, crops_per_window=2, seed=seed
        )

    def corners(samples, epoch=0):
        return [tuple(samples.get(index, epoch)["corner"]) for index in range(len(samples))]

    samples, expected = crops(0), truth(source).values
    assert len(samples) == 140
    for index, sample in enumerate(samples):
        (y, x), first = sample["corner"], index // 2
        frames = np.concatenate([sample["input"], sample["target"]])[:, 0]
        same(frames, expected[first : first + 3, y : y + 5, x : x + 4])
    assert corners(samples) == corners(pickle.loads(pickle.dumps(crops(0))))
    assert corners(crops(1)) != corners(samples) != corners(samples, epoch=1)
    assert {y for y, _ in corners(samples)} == set(range(8))


def test_splits_share_no_step(built):
    reader = vstore.Reader(built)
    boundaries = "2010-01-02T06", "2010-01-03"
    covered = [range(30), range(30, 48), range(48, 72)]
    for part, steps in zip(reader.windows(6).split(*boundaries), covered, strict=True):
        assert {t for window in part for t in window.times} == set(reader.times[steps])
    for part, steps in zip(reader.samples(3, 2).split(*boundaries), covered, strict=True):
        used = {h for s in part for key in ("input_times", "target_times") for h in hours(s[key])}
        assert used == set(steps)
    with pytest.raises(vstore.VstoreError, match="rising boundaries"):
        reader.windows(6).split(*boundaries[::-1])


@pytest.fixture
def radar(source, store):
    """The west is outside coverage, step 20 is lost, and it rains in two places."""
    values = np.zeros((40, 64, 64), "f4")
    values[:, :, :18] = values[20] = np.nan
    values[5, 4:8, 40:44], values[30, 50:54, 40:44] = 1, 3
    cube(source / "a.nc", np.arange(40), shape=(64, 64), extra={"v": Var(CUBE, values)})
    vstore.build(source, store)
    cli("stats", store)
    return vstore.Reader(store)


def test_filtering_by_valid_share_reads_no_data(radar, source):
    (source / "a.nc").rename(source / "away")
    crops = radar.samples(2, crop={"y": 16, "x": 18}, min_valid=0.95, crops_per_window=3)
    assert (len(crops), len(radar.samples(2, min_valid=0.7))) == (37 * 3, 37)
    with pytest.raises(vstore.VstoreError, match="Lower min_valid"):
        radar.samples(2, min_valid=0.8)
    (source / "away").rename(source / "a.nc")
    assert min(np.isfinite(sample["input"]).mean() for sample in crops) >= 0.95


def test_drawing_in_proportion_to_rain(radar):
    samples = radar.samples(1, crop={"y": 16, "x": 16}, weight_by="v", crops_per_window=100)
    drawn = list(samples.shuffled())
    assert all(np.nansum(sample["input"]) > 0 for sample in drawn)
    # The rows of the early shower lie in 26 crops of a column, and those of the late one in 50.
    late = np.mean([hours(sample["input_times"][0]) == 30 for sample in drawn])
    assert late == pytest.approx(3 * 50 / (3 * 50 + 26), abs=0.02)


@pytest.fixture
def long(source, store):
    for day in range(10):
        rain_file(source, day, shape=(64, 64))
    vstore.build(source, store)
    return vstore.Reader(store, cache_bytes=80 * 64 * 64 * 4).windows(6)


@pytest.mark.parametrize("mixing", ["cache", "full"])
def test_an_epoch_serves_every_window_once_in_a_fixed_order(mixing, source, long):
    epoch, expected = long.shuffled(seed=3, epoch=1, mixing=mixing), truth(source).values
    assert sorted(epoch.indices) == list(range(235))
    for index, window in zip(epoch.indices, epoch, strict=True):
        same(window["RR"], expected[index : index + 6])
    orders = [
        long.shuffled(*key, mixing=mixing).indices.tolist() for key in [(3, 1), (3, 2), (4, 1)]
    ]
    assert orders[0] == epoch.indices.tolist()
    assert orders[0] not in orders[1:]


def test_the_default_order_shares_decoded_chunks(long, monkeypatch):
    counts, original = {}, decode.decode_into
    for mixing in ("cache", "full"):
        decoded = counts[mixing] = []
        monkeypatch.setattr(
            decode,
            "decode_into",
            lambda *args, seen=decoded: (seen.extend(args[2]), original(*args)),
        )
        assert sum(1 for _ in pickle.loads(pickle.dumps(long)).shuffled(mixing=mixing)) == 235
    assert len(counts["cache"]) < 1.5 * 240 < 3 * 240 < len(counts["full"])


def test_ranks_get_disjoint_equal_shares(long):
    left_out = []
    for epoch in range(2):
        shares = [set(long.shuffled(0, epoch, rank, 4).indices) for rank in range(4)]
        assert [len(share) for share in shares] == [58] * 4
        left_out.append(set(range(235)).difference(*shares))
    assert len(left_out[0]) == 3
    assert left_out[0] != left_out[1]


def test_an_epoch_resumes(long):
    epoch = long.shuffled(1, 2, 1, 2)
    for _ in range(10):
        next(epoch)
    resumed = long.shuffled(1, 2, 1, 2, position=epoch.position)
    assert len(resumed) == 107
    same([window.times for window in resumed], [window.times for window in epoch])


def test_a_box_of_latitude_and_longitude(source, built):
    reader, expected = vstore.Reader(built), truth(source)
    inside = (
        (expected.lat >= 49) & (expected.lat <= 52) & (expected.lon >= 7) & (expected.lon <= 11)
    )
    window = reader.read(region=reader.region(lat=(49, 52), lon=(7 - 360, 11 - 360)))
    same(window["RR"], expected.where(inside, drop=True))
    with pytest.raises(vstore.VstoreError, match=r"latitudes 47\.00 to 55\.00"):
        reader.region(lat=(0, 10), lon=(7, 11))


def test_points(source, built):
    points = vstore.Reader(built).points("2010-01-01T22", "2010-01-02T03", static="height")
    frames = truth(source)[22:27].assign_coords(height=open_file(source / "rain_000.nc").height)
    rows = frames.stack(row=CUBE).dropna("row")
    same(points.coords, np.stack([rows.lat, rows.lon], 1).astype("f4"))
    same(points.data[:, 0], rows)
    same(points.static[:, 0], rows.height)
    same(points.datetimes, rows.time)


def test_points_of_levels_on_a_grid_from_0_to_360(source, store):
    extra = {
        "y": None,
        "x": None,
        "lat": Var(("lat",), [10.0, -10.0]),
        "lon": Var(("lon",), [0.0, 180.0, 270.0]),
        "v": Var(("time", "level", "lat", "lon"), values := noise(0, (2, 4, 2, 3))),
    }
    cube(source / "a.nc", [0, 1], extra=extra)
    vstore.build(source, store)
    points = vstore.Reader(store).points()
    same(points.coords[:4], [[10, 0], [10, 180], [10, -90], [-10, 0]])
    same(points.data, values.transpose(0, 2, 3, 1).reshape(-1, 4))
