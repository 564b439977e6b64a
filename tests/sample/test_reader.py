"""Reading windows: values, ownership of arrays, threads and errors."""

import asyncio
import datetime as dt
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import cftime
import h5py
import numpy as np
import pandas as pd
import pytest
from support.files import axes, cube, rain_file
from support.oracle import same, truth

import vstore
from vstore.read import decode

LARGE = (260, 280)


@pytest.fixture(scope="module")
def unchanged(tmp_path_factory):
    """`source` and `built`, for tests that only read."""
    source, store = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("built") / "store"
    for day in range(3):
        rain_file(source, day)
    vstore.build(source, store)
    return source, store


@pytest.fixture
def large(source, store):
    """Chunks that are large enough for threads, recycled buffers and SIMD."""
    for day in range(2):
        rain_file(source, day, steps=8, shape=LARGE)
    vstore.build(source, store)
    return store


@pytest.mark.parametrize(
    "start",
    [
        *("2010-01-02T03:00", "2010-01-02 03:00:00", "2010-01-02T04:00+01:00", "201001020300"),
        201001020300,
        dt.datetime(2010, 1, 2, 3),
        dt.datetime(2010, 1, 2, 5, tzinfo=dt.timezone(dt.timedelta(hours=2))),
        np.datetime64("2010-01-02T03"),
        pd.Timestamp("2010-01-02T02:00:00.000000001"),
        cftime.DatetimeGregorian(2010, 1, 2, 3),
    ],
)
def test_forms_of_time(start, unchanged):
    source, built = unchanged
    window = vstore.Reader(built).read(start, "2010-01-02T06:00")
    same(window.times, truth(source).time[27:30])
    same(window["RR"], truth(source)[27:30])


@pytest.mark.parametrize(
    "length",
    [
        12,
        "12h",
        "720min",
        "12:00:00",
        "11h 60min",
        dt.timedelta(hours=12),
        np.timedelta64(12, "h"),
        pd.Timedelta("12h"),
    ],
)
def test_forms_of_duration(length, unchanged):
    source, built = unchanged
    windows = vstore.Reader(built).windows(length, "1h")
    assert len(windows) == 61
    same(windows[-1]["RR"], truth(source)[60:])


@pytest.mark.parametrize("cache_bytes", [0, 10**6, 10**8])
@pytest.mark.parametrize("chunks", [(1, *LARGE), (3, 200, 170), (2, 16, 16)])
def test_regions_of_any_chunking(chunks, cache_bytes, source, store):
    for day in range(2):
        rain_file(source, day, steps=6, shape=LARGE, chunks=chunks)
    vstore.build(source, store)
    reader, expected = vstore.Reader(store, cache_bytes=cache_bytes, threads=3), truth(source)
    for region in [{}, {"y": slice(190, 210), "x": slice(-115, None)}, {"x": slice(0, 170)}] * 2:
        window = reader.read("2010-01-01T01", "2010-01-02T05", region=region)
        same(window["RR"], expected[1:11].isel(region))


def test_a_crop_decodes_only_its_chunks_and_the_cache_spares_the_rest(source, store, monkeypatch):
    rain_file(source, 0, chunks=(1, 4, 5))
    vstore.build(source, store)
    decoded, original = [], decode.decode_into

    def counting(layout, blank, chunks, *rest):
        decoded.extend(chunks)
        original(layout, blank, chunks, *rest)

    monkeypatch.setattr(decode, "decode_into", counting)
    windows = vstore.Reader(store).windows(3, region={"y": slice(3, 5), "x": slice(0, 5)})
    windows[0]
    assert len(decoded) == 3 * 2
    windows[1]
    assert len(decoded) == 4 * 2


@pytest.mark.parametrize("cache_bytes", [0, 10**8])
def test_arrays_are_the_callers(cache_bytes, source, large):
    windows, expected = (
        vstore.Reader(large, cache_bytes=cache_bytes).windows(3),
        truth(source).values,
    )
    view_only = windows[0]["RR"][1, 5:]
    exported = memoryview(windows[1]["RR"])
    for index in [0, 1, 2, 3] * 3:
        window = windows[index]
        same(window["RR"], expected[index : index + 3])
        window["RR"][:] = -1
        window.times[:] = 0
    same(view_only, expected[1, 5:])
    same(np.asarray(exported), expected[1:4])
    same(windows[0].times, truth(source).time[:3])


def test_shared_between_threads(source, large):
    windows, expected = vstore.Reader(large, cache_bytes=1_500_000).windows(3), truth(source).values
    firsts = [*range(6), *range(8, 14)]

    def check(index):
        first = firsts[index % 12]
        return np.array_equal(
            windows[index % 12]["RR"], expected[first : first + 3], equal_nan=True
        )

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(check, range(0, 1500, 5)))


def test_works_inside_an_event_loop(source, built):
    async def notebook():
        return vstore.Reader(built).read()["RR"]

    same(asyncio.run(notebook()), truth(source))


def test_pickles_small_and_keeps_its_snapshot(source, built):
    reader, expected = vstore.Reader(built), truth(source)
    windows = reader.windows("12h", "1h")
    windows[0], reader.times, reader.points()
    pickles = pickle.dumps(reader), pickle.dumps(windows)
    assert max(map(len, pickles)) < 2000
    rain_file(source, -1)
    vstore.build(source, built)
    same(pickle.loads(pickles[0]).read()["RR"], expected)
    same(pickle.loads(pickles[1])[0]["RR"], expected[:12])


@pytest.mark.parametrize("calendar", ["standard", "noleap", "360_day"])
def test_monthly_steps_with_a_gap(calendar, source, store):
    months = [m for m in range(24) if m != 10]
    dates = [cftime.datetime(2000 + m // 12, m % 12 + 1, 1, calendar=calendar) for m in months]
    days = cftime.date2num(dates, "days since 2000-01-01", calendar).astype("f8")
    cube(source / "a.nc", days, extra=axes(days, units="days since 2000-01-01", calendar=calendar))
    (time,) = vstore.build(source, store).times
    assert [gap.missing_steps for gap in time.gaps] == [1]
    reader, expected = vstore.Reader(store), truth(source, "v")
    same(reader.read("2000-02", "2000-04")["v"], expected[1:3])
    assert len(reader.windows(3)) == 22 - 3
    filled = reader.windows(3, gaps="fill")[9]
    assert str(filled.times[1]).startswith("2000-11-01")
    same(filled["v"], [expected[9], np.full((4, 5), np.nan), expected[10]])


def test_irregular_steps_have_no_gaps(source, store):
    cube(source / "a.nc", [0, 1, 4, 6, 13, 17, 28])
    vstore.build(source, store)
    reader = vstore.Reader(store)
    assert len(reader.windows(3)) == 5
    assert [len(window.times) for window in reader.windows("6h", "6h")] == [3, 1, 2, 1]


def test_filled_integers_become_floats(source, store):
    cube(source / "a.nc", [0, 1, 2, 4], dtype="i2")
    vstore.build(source, store)
    window = vstore.Reader(store).windows("5h", gaps="fill")[0]
    same(window["v"], truth(source, "v").reindex(time=window.times))


@pytest.mark.parametrize("cache_bytes", [0, 10**8])
def test_a_missing_file_is_named_even_after_a_read(cache_bytes, source, built):
    reader = vstore.Reader(built, cache_bytes=cache_bytes)
    reader.read()
    (source / "rain_001.nc").unlink()
    with pytest.raises(vstore.VstoreError, match=r"rain_001\.nc is missing"):
        reader.read()
    assert len(reader.read("2010-01-03").times) == 24


def damage(path):
    with h5py.File(path) as file:
        chunk = file["RR"].id.get_chunk_info(3)
    with path.open("r+b") as file:
        file.seek(chunk.byte_offset + chunk.size // 2)
        file.write(bytes(8))


def test_a_chunk_that_was_corrupt_from_the_start_is_named(source, store):
    damage(rain_file(source, 0))
    vstore.build(source, store)
    with pytest.raises(vstore.VstoreError, match=r"Cannot decode .*rain_000\.nc"):
        vstore.Reader(store).read()


@pytest.mark.parametrize("harm", [damage, lambda path: os.truncate(path, 9000)])
def test_a_file_damaged_later_is_named(harm, source, built):
    harm(source / "rain_001.nc")
    with pytest.raises(vstore.VstoreError, match=r"rain_001\.nc"):
        vstore.Reader(built).read()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (
            lambda r: r.read("2011-01-01", "2011-01-02"),
            "covers 2010-01-01T00:00 to 2010-01-03T23:00",
        ),
        (lambda r: r.read("2010-01-02", "2010-01-02"), "is empty"),
        (lambda r: r.read("01/02/2010"), "ISO"),
        (lambda r: r.read("2010-02-30"), "standard calendar"),
        (lambda r: r.read(region={"lat": slice(0, 2)}), "Available: x, y"),
        (lambda r: r.read(region={"y": slice(0, 99)}), "from 0 to 12"),
        (lambda r: r.read(region={"y": 3}), "slice"),
        (lambda r: r.read()["rr"], "Did you mean 'RR'"),
        (lambda r: r.windows(0), "at least 1"),
        (lambda r: r.windows("0h"), "positive"),
        (lambda r: r.windows("1M"), "number of steps"),
        (lambda r: r.windows(2, gaps="drop"), "fill, keep, skip"),
        (lambda r: r.samples(2, crop={"y": 13}), "larger than the grid"),
        (lambda r: r.samples(2, stride="90min"), "no whole number"),
        (lambda r: r.windows(2).shuffled(rank=2, world_size=2), "below world_size"),
        (lambda r: r.stats(), "vstore stats"),
    ],
)
def test_bad_arguments_say_what_is_available(call, words, unchanged):
    _, built = unchanged
    with pytest.raises(vstore.VstoreError, match=words):
        call(vstore.Reader(built))


def test_bad_reader_arguments(built):
    for keywords, words in [
        ({"variables": ["rain"]}, "Available: RR"),
        ({"threads": 0}, "at least 1"),
        ({"normalize": ("2010-01-01", "2010-01-02")}, "vstore stats"),
    ]:
        with pytest.raises(vstore.VstoreError, match=words):
            vstore.Reader(built, **keywords)


def test_reprs_say_what_is_inside(built):
    reader = vstore.Reader(built)
    assert "RR(time, y=12, x=10) float32 kg m-2" in repr(reader)
    assert "61 of 12h every 1h" in repr(reader.windows("12h", "1h"))
    assert "RR float32[2, 12, 10]" in repr(reader.windows(2)[0])
