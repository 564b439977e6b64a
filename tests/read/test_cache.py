"""The cache of decoded chunks, as readers and loaders meet it."""

import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.files import Var, cube, deflated, noise
from support.loading import SMALL_CACHE, built_in, count_decodes, hourly_rain, sparse_rain
from support.oracle import same

import vstore
from vstore.read import decode

FRAME_BYTES = 760 * 360 * 4


@pytest.fixture(scope="module")
def rain(tmp_path_factory):
    return sparse_rain(tmp_path_factory.mktemp("rain"))


def test_frames_that_compress_fit_many_times_over(rain, monkeypatch):
    windows = vstore.Reader(rain.store, cache_bytes=3 * FRAME_BYTES).windows(4, 4)
    decodes = count_decodes(monkeypatch)
    for _ in range(2):
        same(np.concatenate([window["RR"] for window in windows]), rain.values)
    assert list(decodes.values()) == [1] * 48


@pytest.mark.parametrize("rows", [(0, 3), (724, 734), (728, 729), (759, 760)])
def test_a_crop_of_a_compressed_frame_is_right_on_either_side_of_a_band(rain, rows):
    reader = vstore.Reader(rain.store)
    reader.windows(2)[5]
    crop = reader.windows(2, region={"y": slice(*rows), "x": slice(20, 340)})[5]
    same(crop["RR"], rain.values[5:7, slice(*rows), 20:340])


def test_the_cache_keeps_to_its_size_with_frames_that_do_not_compress(tmp_path):
    cube(tmp_path / "source" / "a.nc", range(40), shape=(100, 100), create=deflated(1, 100, 100))
    noisy = built_in(tmp_path, "v")
    windows = vstore.Reader(noisy.store, cache_bytes=400_000, threads=1).windows(2)
    windows[0]
    tracemalloc.start()
    try:
        assert sum(1 for _ in windows) == 39
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 300_000 < held < 500_000
    same(windows[-1]["v"], noisy.values[-2:])


def test_random_crops_decode_each_tile_once(tmp_path, monkeypatch):
    cube(tmp_path / "source" / "a.nc", range(12), shape=(32, 32), create=deflated(2, 8, 8))
    tiled = built_in(tmp_path, "v")
    reader = vstore.Reader(tiled.store, threads=4)
    samples = reader.samples(3, crop={"y": 13, "x": 13}, crops_per_window=20)
    decodes = count_decodes(monkeypatch)
    for batch in vstore.Loader(samples, 16):
        for index, (y, x), frames in zip(
            *map(batch.get, ["index", "corner", "input"]), strict=True
        ):
            same(frames[:, 0], tiled.values.values[index // 20 :][:3, y : y + 13, x : x + 13])
    assert len(decodes) > 80
    assert set(decodes.values()) == {1}


@pytest.mark.timeout(60)
def test_threads_that_want_the_same_chunks_decode_each_once(rain, monkeypatch):
    windows, together = vstore.Reader(rain.store, threads=2).windows(24), threading.Barrier(6)
    decodes = count_decodes(monkeypatch)

    def read(_):
        together.wait()
        return windows[0]["RR"]

    with ThreadPoolExecutor(6) as pool:
        for frames in pool.map(read, range(6)):
            same(frames, rain.values[:24])
    assert list(decodes.values()) == [1] * 24


@pytest.mark.timeout(60)
def test_a_chunk_whose_decoding_was_interrupted_can_be_read_again(rain, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    windows = vstore.Reader(rain.store).windows(3)
    with monkeypatch.context() as patch:
        patch.setattr(decode, "decode_into", interrupt)
        with pytest.raises(KeyboardInterrupt):
            windows[0]
    same(windows[0]["RR"], rain.values[:3])


def test_the_default_order_decodes_far_less_than_a_full_shuffle(tmp_path, monkeypatch):
    store, decodes = hourly_rain(tmp_path, days=10).store, count_decodes(monkeypatch)
    totals = {}
    for mixing in ("cache", "full"):
        decodes.clear()
        windows = vstore.Reader(store, cache_bytes=2 * SMALL_CACHE).windows(6)
        assert sum(1 for _ in windows.shuffled(mixing=mixing)) == 235
        totals[mixing] = decodes.total() / 240
    assert totals["cache"] < 2 < 4 < totals["full"]


@pytest.mark.parametrize("dtype", ["i2", "f4", ">f8"])
def test_without_a_cache_any_part_of_a_shuffled_chunk_is_right(tmp_path, dtype):
    create, attrs = deflated(8, 90, 70, shuffle=True), {"_FillValue": 7}
    path = tmp_path / "source" / "a.nc"
    cube(path, range(16), dtype=dtype, shape=(100, 70), create=create, attrs=attrs)
    archive = built_in(tmp_path, "v")
    for length, rows in [(1, slice(0, 9)), (3, slice(5, 95)), (4, slice(0, 100))]:
        reader = vstore.Reader(archive.store, cache_bytes=0, dtype="float32")
        for first, window in enumerate(reader.windows(length, region={"y": rows})):
            same(window["v"], archive.values.values[first : first + length, rows].astype("f4"))


@pytest.mark.parametrize("cache_bytes", [0, 10**8])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_levels_and_streams_in_one_chunk_decode_it_once(
    tmp_path, monkeypatch, cache_bytes, is_sparse
):
    values = noise("levels", (4, 5, 200, 150))
    values[values < (49.5 if is_sparse else -49)] = 7
    extra = {
        "level": Var(("level",), [1000.0, 850, 700, 500, 300], {"units": "hPa"}),
        "v": Var(("time", "level", "y", "x"), values, {"_FillValue": 7}, deflated(2, 5, 200, 150)),
    }
    cube(tmp_path / "source" / "a.nc", range(4), shape=(200, 150), extra=extra)
    archive = built_in(tmp_path, "v")
    reader = vstore.Reader(archive.store, cache_bytes=cache_bytes)
    streams = {"now": reader.stream(["v_500", "v_850"]), "next": reader.stream("v_300", at="1h")}
    samples, decodes = vstore.samples(streams), count_decodes(monkeypatch)
    for _ in range(2):
        item = samples[2]
        same(item["now"][0], archive.values.values[2, [3, 1]])
        same(item["next"][0], archive.values.values[3, [4]])
    assert decodes.total() == (1 if cache_bytes else 2)
