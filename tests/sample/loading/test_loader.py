"""What a Loader serves, and in which order."""

import pickle
from typing import NamedTuple

import numpy as np
import pytest
from support import radar
from support.files import CUBE, Var, cube, deflated, noise, rain_file
from support.loading import SMALL_CACHE, built_in, hourly_rain, served, sparse_rain
from support.oracle import same, truth
from support.processes import cli

import vstore


@pytest.fixture(scope="module")
def rain(tmp_path_factory):
    archive = hourly_rain(tmp_path_factory.mktemp("rain"))
    cli("stats", archive.store)
    return archive


@pytest.fixture(scope="module")
def air(tmp_path_factory):
    """Packed, six-hourly, in tiles of several steps, and with another packing in each file."""
    folder = tmp_path_factory.mktemp("air")
    for number in range(2):
        attrs = {"scale_factor": 0.013 + number, "add_offset": 270.0, "_FillValue": 7}
        hours = 48 * number + 6 * np.arange(8)
        path = folder / "source" / f"{number}.nc"
        cube(path, hours, dtype="i2", attrs=attrs, create=deflated(3, 3, 2))
    return built_in(folder, "v")


def windows_of(rain, **options):
    return vstore.Reader(rain.store, **{"cache_bytes": SMALL_CACHE} | options).windows(4)


@pytest.mark.parametrize("cache_bytes", [0, SMALL_CACHE, 10**8])
@pytest.mark.parametrize("prefetch", [0, 2])
def test_windows_have_the_values_and_times_of_the_files(rain, cache_bytes, prefetch):
    loader = vstore.Loader(windows_of(rain, cache_bytes=cache_bytes), 7, prefetch=prefetch)
    batches = list(loader)
    assert [len(batch["index"]) for batch in batches] == [7] * 13 + [2]
    assert sorted(served(batches)) == list(range(93))
    for batch in batches:
        steps = batch["index"][:, None] + np.arange(4)
        assert batch.keys() == {"RR", "times", "index"}
        same(batch["RR"], rain.values.values[steps])
        same(batch["times"].astype("M8[us]"), rain.values.time.values[steps])


@pytest.mark.parametrize("dtype", [None, "float32"])
def test_packed_tiles_are_unpacked_into_the_batch(air, dtype):
    windows = vstore.Reader(air.store, dtype=dtype).windows(5, region={"x": slice(1, 4)})[::-2]
    (batch,) = vstore.Loader(windows, 10**12)
    steps = 11 - 2 * batch["index"][:, None] + np.arange(5)
    assert batch["v"].dtype == (dtype or "float64")
    same(batch["v"], air.values.values[steps][..., 1:4].astype(dtype))


def test_samples_of_two_stores(rain, air):
    radar, model = vstore.Reader(rain.store, cache_bytes=SMALL_CACHE), vstore.Reader(air.store)
    streams = {
        "past": radar.stream("RR", at=["-1h", "0h"]),
        "peak": radar.stream("RR", at="3h", over="3h", reduce="max"),
        "air": model.stream("v", match="previous"),
        "ground": radar.stream("height", at=None),
    }
    samples = vstore.samples(streams, crop={"y": 6, "x": 5})
    height, batches = truth(rain.source, "height").values[0], list(vstore.Loader(samples, 8))
    assert sorted(served(batches)) == list(range(92))
    for batch in batches:
        for row, (hour, (y, x)) in enumerate(zip(batch["index"] + 1, batch["corner"], strict=True)):
            frames = rain.values.values[:, y : y + 6, x : x + 5]
            same(batch["past"][row, :, 0], frames[hour - 1 : hour + 1])
            same(batch["peak"][row, 0, 0], frames[hour + 1 : hour + 4].max(0))
            same(batch["air"][row, 0, 0], air.values.values[hour // 6].astype("f4"))
            same(batch["ground"][row, 0], height[y : y + 6, x : x + 5])


def test_weighted_sliced_and_mapped_samples_are_those_of_their_epoch(rain):
    reader = vstore.Reader(rain.store, cache_bytes=SMALL_CACHE)
    drawn = reader.samples(2, 1, crop={"y": 4, "x": 4}, weight_by="RR", crops_per_window=2)
    samples = drawn[5:90:3].map(lambda item: item | {"input": item["input"] * 2})
    loader, corners = vstore.Loader(samples, 100), []
    for epoch in range(2):
        (batch,) = loader
        corners.append(batch["corner"][np.argsort(batch["index"])].tolist())
        for row, index in enumerate(batch["index"]):
            item = drawn[5:90:3].get(index, epoch)
            (y, x), times = item["corner"], item["input_times"].astype("M8[us]")
            same(
                batch["input"][row, :, 0], 2 * rain.values.sel(time=times)[:, y : y + 4, x : x + 4]
            )
    assert corners[0] != corners[1]


class Pair(NamedTuple):
    frames: np.ndarray
    facts: dict


def test_a_batch_is_shaped_like_a_mapped_item(rain):
    def pair(item):
        return Pair(np.tile(item["input"], 10), {"kind": "rain", "time": item["input_times"][0]})

    samples = vstore.Reader(rain.store).samples(1).map(pair)
    batch = next(iter(vstore.Loader(samples, 3, shuffle=False)))
    same(batch.frames[:, 0, 0], np.tile(rain.values.values[:3], 10))
    same(batch.facts["time"].astype("M8[us]"), rain.values.time[:3])
    assert batch.facts["kind"].tolist() == ["rain"] * 3


def test_items_that_make_no_batch_are_refused(source, store):
    rain_file(source, 0, steps=20), rain_file(source, 1)
    vstore.build(source, store)
    reader = vstore.Reader(store)
    uneven = reader.windows("12h", "12h", gaps="keep")
    with pytest.raises(vstore.UsageError, match=r"RR has the shape .*gaps=\"fill\""):
        list(vstore.Loader(uneven, 4))
    singly = [batch["RR"][0] for batch in vstore.Loader(uneven, 1, shuffle=False)]
    same(np.concatenate(singly), truth(source))
    other_keys = reader.samples(1).map(lambda item: {int(item["input_times"][0]): 1})
    with pytest.raises(vstore.UsageError, match="same keys"):
        list(vstore.Loader(other_keys, 4))


def test_integers_text_and_filled_gaps(source, store):
    counts = noise("counts", (3, 4, 5), "i2")
    labels = np.array(["a", "bb", "ccc"], object)
    cube(source / "a.nc", [0, 1, 3], extra={"n": Var(CUBE, counts), "l": Var(("time",), labels)})
    vstore.build(source, store)
    (batch,) = vstore.Loader(vstore.Reader(store, ["n", "l"]).windows(1), 3, shuffle=False)
    assert (batch["n"].dtype, batch["l"].tolist()) == ("i2", [["a"], ["bb"], ["ccc"]])
    same(batch["n"][:, 0], counts)
    (batch,) = vstore.Loader(vstore.Reader(store, "n").windows(4, gaps="fill"))
    same(batch["n"][0], np.insert(counts.astype("f4"), 2, np.nan, axis=0))


def _require_frames(store, frames):
    reader = vstore.Reader(store)
    batches = list(vstore.Loader(reader.windows(2), 2))
    assert sorted(served(batches)) == list(range(len(frames) - 1))
    for batch in batches:
        same(batch[reader.variables[0]], frames[batch["index"][:, None] + np.arange(2)])


def test_a_store_of_grib_files(source, store):
    grib = pytest.importorskip("support.grib")
    frames = np.array([grib.cells(run) for run in range(6)])
    grib.write(source / "t.grib2", *(grib.message(f, "2t", run=n) for n, f in enumerate(frames)))
    vstore.build(source, store)
    _require_frames(store, frames)


def test_a_store_of_radar_files(source, store):
    cells = noise("cells", (4, 900, 900), "u2")
    for hour, frame in enumerate(cells):
        time = radar.NOON.replace(hour=hour)
        (source / f"raa01-rw_{hour}-dwd---bin").write_bytes(radar.radolan(frame, time, exponent=0))
    vstore.build(source, store)
    _require_frames(store, cells)


def test_the_order_depends_on_seed_epoch_mixing_and_cache_alone(rain):
    order = served(vstore.Loader(windows_of(rain), 8))
    assert order == windows_of(rain).shuffled().indices.tolist()
    for batch_size, threads, prefetch in [(1, 1, 0), (5, 4, 7), (200, 2, 1)]:
        windows = windows_of(rain, threads=threads)
        assert served(vstore.Loader(windows, batch_size, prefetch=prefetch)) == order
    assert served(pickle.loads(pickle.dumps(vstore.Loader(windows, 3)))) == order
    others = [
        vstore.Loader(windows, 8, seed=1),
        vstore.Loader(windows, 8, mixing="full"),
        vstore.Loader(windows_of(rain, cache_bytes=2 * SMALL_CACHE), 8),
    ]
    assert all(served(other) != order for other in others)


def test_the_order_does_not_depend_on_what_the_cache_holds(tmp_path):
    windows = vstore.Reader(sparse_rain(tmp_path).store, cache_bytes=3 * 10**6).windows(4)
    cold = served(vstore.Loader(pickle.loads(pickle.dumps(windows)), 8))
    assert len(list(windows)) == 45
    assert served(vstore.Loader(windows, 3)) == cold


def test_each_pass_is_the_next_epoch(rain):
    windows = windows_of(rain)
    epochs = [windows.shuffled(epoch=epoch).indices.tolist() for epoch in range(7)]
    loader = vstore.Loader(windows, 40)
    assert [served(loader), served(loader)] == epochs[:2]
    assert served([next(iter(loader))]) == epochs[2][:40]
    assert served(loader) == epochs[3]
    loader.set_epoch(np.int64(5))
    assert [served(loader), served(loader)] == epochs[5:]


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("shuffle", [False, True])
def test_the_length_is_exact(rain, shuffle, drop_last):
    for count, batch_size, rank, world_size in [(93, 31, 0, 1), (93, 8, 0, 4), (93, 8, 3, 4),
                                                (3, 8, 0, 1), (0, 2, 1, 2)]:  # fmt: skip
        options = {"shuffle": shuffle, "drop_last": drop_last}
        items = windows_of(rain)[:count]
        loader = vstore.Loader(items, batch_size, rank=rank, world_size=world_size, **options)
        sizes = [len(batch["index"]) for batch in loader]
        assert len(loader) == len(sizes)
        assert set(sizes[: None if drop_last else -1]) <= {batch_size}


def test_ranks_get_equal_shares_and_others_sit_out_each_epoch(rain):
    loaders = [vstore.Loader(windows_of(rain), 9, rank=rank, world_size=5) for rank in range(5)]
    left_out = []
    for _ in range(2):
        shares = [served(loader) for loader in loaders]
        assert [len(share) for share in shares] == [18] * 5
        left_out.append(set(range(93)).difference(*shares))
    assert len(left_out[0]) == len(left_out[1]) == 3
    assert left_out[0] != left_out[1]


@pytest.mark.parametrize("count", [93, 2])
def test_without_a_shuffle_every_item_comes_once_and_in_order(rain, count):
    windows = windows_of(rain)[:count]
    loaders = [vstore.Loader(windows, 9, shuffle=False, rank=r, world_size=5) for r in range(5)]
    assert [index for loader in loaders for index in served(loader)] == list(range(count))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be"),
        ({"prefetch": -1}, "prefetch must be"),
        ({"seed": 0.5}, "seed must be"),
        ({"mixing": "ful"}, "full"),
        ({"rank": 2, "world_size": 2}, "rank must be below"),
        ({"rank": 1}, "rank must be below"),
        ({"world_size": 2}, "needs a rank"),
        ({"rank": 0, "world_size": 94}, "too few"),
        ({"items": [1, 2]}, "not list"),
    ],
)
def test_bad_arguments(rain, options, message):
    with pytest.raises(vstore.UsageError, match=message):
        list(vstore.Loader(**{"items": windows_of(rain)} | options))


@pytest.mark.parametrize("repeats", [1, 20])
def test_masked_arrays_keep_their_masks(rain, repeats):
    def mask(item):
        frames = np.tile(item["input"], repeats)
        is_odd = item["input_times"][0] // 3_600_000_000 % 2
        return {"wet": np.ma.masked_less(frames, 1) if is_odd else frames}

    samples = vstore.Reader(rain.store).samples(1).map(mask)
    wet = next(iter(vstore.Loader(samples, 4, shuffle=False)))["wet"][:, 0, 0]
    frames = np.tile(rain.values.values[:4], repeats)
    same(wet.data, frames)
    same(wet.mask[1::2], frames[1::2] < 1)
    assert wet.mask[1::2].any()
    assert not wet.mask[::2].any()


def test_a_batch_that_no_memory_holds_is_refused(rain):
    samples = vstore.Reader(rain.store).samples(48, crop={"y": 11}, crops_per_window=10**6)
    with pytest.raises(vstore.UsageError, match="Lower batch_size"):
        vstore.Loader(samples, 10**30)
    huge = np.broadcast_to(np.float64(0), (10**6, 10**6))
    with pytest.raises(vstore.UsageError, match="Lower batch_size"):
        next(iter(vstore.Loader(samples[:99].map(lambda _: huge), 99)))
