"""Which instants make samples, and which frames those hold, against plain xarray."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support.streams import (
    START,
    Series,
    Wanted,
    assert_served,
    at_hours,
    in_hours,
    random_field,
    reader_of,
    store_of,
    true_samples,
)

import vstore

HALF_HOUR = pd.Timedelta("30min")
CELL = {"y": 1, "x": 2}
# By variable: the cadence and the first stamp in hours, and the steps that are lacking.
SCHEDULES = {
    "whole": (1, 0, []),
    "holed": (1, 0, [5, 17, 18, 19, 30]),
    "staggered": (1, 0.5, [9]),
    "late": (1, 14, [3]),
    "slow": (3, 0, [6]),
    "shifted": (3, 1.5, []),
}


def series_of(name, cadence, first, lacking, end=40):
    hours = np.delete(np.arange(first, end, cadence), lacking)
    due = at_hours(first + cadence * np.arange(-60, 120))
    return Series(random_field(name, hours.tolist(), **CELL), due)


SERIES = {name: series_of(name, *schedule) for name, schedule in SCHEDULES.items()}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return store_of(tmp_path_factory.mktemp("times"), *(s.frames for s in SERIES.values()))


@pytest.fixture(scope="module")
def store(path):
    return vstore.Reader(path)


@st.composite
def streams(draw, series):
    names = draw(st.lists(st.sampled_from(list(series)), min_size=1, max_size=2, unique=True))
    options = {"match": draw(st.sampled_from(["exact", "previous", "nearest"]))}
    if options["match"] != "exact" and draw(st.booleans()):
        options["tolerance"] = draw(st.integers(0, 8)) * HALF_HOUR
    if reduce := draw(st.sampled_from([None, None, "sum", "mean", "max", "diff"])):
        options |= {"reduce": reduce, "over": draw(st.sampled_from([2, 3, 6, 12])) * HALF_HOUR}
    unit = draw(st.sampled_from([1, 2, 6])) * HALF_HOUR
    at = [ahead * unit for ahead in draw(st.lists(st.integers(-3, 3), min_size=1, max_size=3))]
    return Wanted({name: series[name] for name in names}, at, options)


def check(wanted, readers, every=None, start=None, end=None):
    first = next(iter(wanted.values())).series.values()
    candidates = pd.DatetimeIndex(sorted({t for s in first for t in s.frames.time.values}))
    if every:
        candidates = pd.date_range(
            start or candidates[0], candidates[-1] + 30 * HALF_HOUR, freq=every
        )
    candidates = [t for t in candidates if (start or t) <= t and (end is None or t < end)]
    expected = true_samples(wanted, candidates)
    given = {
        name: w.stream(reader) for (name, w), reader in zip(wanted.items(), readers, strict=True)
    }
    if not expected:
        with pytest.raises(vstore.UsageError, match="No sample is left"):
            vstore.samples(given, every=every, start=start, end=end)
    else:
        assert_served(vstore.samples(given, every=every, start=start, end=end), expected, 3)


@settings(max_examples=40)
@given(
    first=streams(SERIES),
    second=streams(SERIES),
    every=st.sampled_from([None, None, "90min", "2h", "3h"]),
    start=st.sampled_from([None, None, *at_hours([-4, 0.5, 7])]),
    end=st.sampled_from([None, at_hours(24)]),
)
def test_any_two_streams(store, first, second, every, start, end):
    check({"first": first, "second": second}, [store, store], every, start, end)


@settings(max_examples=8)
@given(data=st.data())
def test_any_cadence_and_gaps_in_two_stores(tmp_path_factory, data):
    wanted, readers = {}, []
    for name in ("a", "b"):
        cadence = data.draw(st.sampled_from([0.5, 1, 1.5, 3]))
        first = data.draw(st.sampled_from([0, 0, 0.5, 3]))
        lacking = data.draw(st.lists(st.integers(0, 23), max_size=4, unique=True))
        series = series_of(name, cadence, first, lacking, first + 24 * cadence)
        readers.append(reader_of(tmp_path_factory.mktemp(name), series.frames))
        wanted[name] = data.draw(streams({name: series}))
    check(wanted, readers)


@pytest.fixture(scope="module")
def changing(tmp_path_factory):
    """Hourly, then every ten minutes, with a gap in each part."""
    due = np.concatenate([np.arange(-12, 24), 24 + np.arange(60) / 6])
    frames = random_field("v", np.delete(due[12:], [9, 50]).tolist(), **CELL)
    return reader_of(tmp_path_factory.mktemp("changing"), frames), Series(frames, at_hours(due))


@pytest.mark.parametrize("reduce", [None, "mean", "diff"])
def test_durations_hold_where_the_cadence_changes(changing, reduce):
    reader, series = changing
    options = {"reduce": reduce, "over": 4 * HALF_HOUR} if reduce else {}
    check({"v": Wanted({"v": series}, [-2 * HALF_HOUR, 6 * HALF_HOUR], options)}, [reader])


def test_one_step_of_tolerance_is_that_of_the_period(changing):
    stream = changing[0].stream(match="previous")
    anchors = in_hours(vstore.samples({"v": stream}, every="5min").times)
    minutes = set(range(0, 34 * 60 + 1, 5)) - {round(60 * hour) for hour in anchors}
    assert minutes == {*range(9 * 60 + 5, 10 * 60, 5), 28 * 60 + 25}


def test_steps_count_the_lacking_ones_too(changing):
    reader, series = changing
    due, stored = series.due[12:], series.frames.indexes["time"]
    rows = [due[[at - 2, at, at + 1]] for at in range(2, len(due) - 1)]
    rows = [row for row in rows if row.isin(stored).all()]
    samples = vstore.samples({"v": reader.stream(at=[-2, 0, 1])})
    assert [in_hours(item["v_times"]) for item in samples] == [in_hours(row) for row in rows]


@settings(max_examples=25)
@given(
    name=st.sampled_from(list(SERIES)),
    counts=st.tuples(st.integers(1, 3), st.integers(1, 2)),
    steps=st.tuples(st.integers(1, 2), st.integers(1, 2), st.integers(1, 3)),
    as_durations=st.booleans(),
)
def test_the_short_form_is_two_streams(path, name, counts, steps, as_durations):
    (inputs, targets), series = counts, SERIES[name]
    lead, stride, step = (count * (series.due[1] - series.due[0]) for count in steps)
    wanted = {
        "input": Wanted({name: series}, [-stride * n for n in reversed(range(inputs))]),
        "target": Wanted({name: series}, [lead + stride * n for n in range(targets)]),
    }
    firsts = pd.date_range(series.frames.time.values[0], at_hours(40), freq=step)
    given = zip(
        ("lead", "stride", "step"), (lead, stride, step) if as_durations else steps, strict=True
    )
    reader = vstore.Reader(path, name)
    expected = true_samples(wanted, firsts + stride * (inputs - 1))
    assume(expected)
    samples = reader.samples(inputs, targets, **dict(given))
    assert_served(samples, expected, 2)
    assert set(samples[0]) == {"input", "input_times", "target", "target_times", "corner"}


@settings(max_examples=15)
@given(wanted=streams({"holed": SERIES["holed"]}), boundary=st.integers(8, 30))
def test_parts_keep_the_phase_and_share_no_frame(store, wanted, boundary):
    boundary, over = at_hours(boundary), wanted.options.get("over")
    expected = true_samples({"v": wanted}, pd.date_range(START, at_hours(60), freq="2h"))
    assume(expected and max(expected) >= boundary)
    parts = vstore.samples({"v": wanted.stream(store)}, every="2h").split(boundary)
    before, after = {}, {}
    for anchor, sample in expected.items():
        read = [anchor, *sample["v"][0]]
        if over:
            is_diff = wanted.options["reduce"] == "diff"
            read.append(min(read[1:]) - (over if is_diff else over.ceil("h") - 2 * HALF_HOUR))
        if max(read) < boundary:
            before[anchor] = sample
        elif min(read) >= boundary:
            after[anchor] = sample
    assert [in_hours(part.times) for part in parts] == [in_hours(list(p)) for p in (before, after)]


def test_the_repr_counts_what_each_stream_ruled_out(store):
    streams = {"now": store.stream("whole"), "then": store.stream("holed", at="1h")}
    head, now, then = repr(vstore.samples(streams)).splitlines()
    assert head == "<vstore Samples: 34, 2010-01-01T00:00 to 2010-01-02T14:00; 40 candidates>"
    assert (now[-11:], then[-11:]) == ("ruled out 0", "ruled out 6")


def test_stamps_that_wobble(tmp_path):
    seconds = 300 * np.arange(40) + np.random.default_rng(0).integers(-1, 2, 40)
    frames = random_field("v", (np.delete(seconds, 20) / 3600).tolist(), **CELL)
    reader = reader_of(tmp_path, frames)
    firsts = [*range(18), *range(20, 37)]
    stream = reader.stream(at=["-5min", "0min", "5min"], match="nearest", tolerance="10s")
    assert_array_equal(
        [item["v"][:, 0] for item in vstore.samples({"v": stream})],
        [frames[first : first + 3] for first in firsts],
    )
    for samples in (reader.samples(2, 1), reader.samples(2, 1, stride="5min", lead="5min")):
        assert_array_equal([item["target"][0, 0] for item in samples], frames[np.add(firsts, 2)])
    sums = vstore.samples({"v": reader.stream(over="15min", reduce="sum")})
    expected = [frames[first : first + 3].sum("time") for first in firsts]
    assert_allclose([item["v"][0, 0] for item in sums], expected, rtol=1e-6)


def dated(name, **dates):
    times = xr.date_range(use_cftime=True, **dates)
    return random_field(name, list(range(len(times))), **CELL).assign_coords(time=times)


@pytest.mark.parametrize(
    ("calendar", "start", "days_in_february"),
    [("360_day", "2011-02-20", 30), ("noleap", "2012-02-20", 28), ("standard", "2400-02-20", 29)],
)
def test_durations_follow_the_calendar(tmp_path, calendar, start, days_in_february):
    frames = dated("v", start=start, periods=20, freq="D", calendar=calendar)
    samples = vstore.samples({"v": reader_of(tmp_path, frames).stream(at=["-1d", "0h"])})
    assert list(samples.times) == list(frames.time.values[1:])
    february, march = samples.split(f"{start[:4]}-03-01")
    assert (february.times[-1].day, march.times[0].day) == (days_in_february, 2)
    assert_array_equal(february[-1]["v"][:, 0], frames.sel(time=f"{start[:4]}-02")[-2:])


def test_months_are_counted_in_steps(tmp_path):
    months = dated("v", start="2000-01-01", periods=30, freq="MS", calendar="noleap")
    reader = reader_of(tmp_path, months.drop_isel(time=12))
    samples = vstore.samples({"v": reader.stream(at=[0, 6], over=3, reduce="mean")})
    lasts = [at for at in range(2, 24) if not {12, 13, 14} & {at, at + 6}]
    assert list(samples.times) == list(months.time.values[lasts])
    means = months.rolling(time=3).mean()
    assert_allclose([i["v"][:, 0] for i in samples], [means[[at, at + 6]] for at in lasts], 1e-6)


def test_calendars_do_not_mix_but_for_static_fields(store, tmp_path):
    frames = dated("v", start="2010-01-01", periods=3, freq="h", calendar="360_day")
    model = reader_of(tmp_path, xr.merge([frames, random_field("height", **CELL)]))
    with pytest.raises(vstore.UsageError, match="'model' has the 360_day calendar, and 'rain'"):
        vstore.samples({"rain": store.stream("whole"), "model": model.stream()})
    samples = vstore.samples({"rain": store.stream("whole"), "z": model.stream("height", at=None)})
    assert len(samples) == 40
