"""Sums, means and maxima of fields that cover periods, against the hourly series behind them."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from support import grib
from support.streams import START, at_hours, in_hours, random_field, reader_of

import vstore

HOURS = 36
STATISTICS = {"sum": np.sum, "mean": np.mean, "max": np.max}
LAYOUTS = {
    "hourly": [(end - 1, end) for end in range(1, HOURS + 1)],
    "widening": [(0, 1), (1, 2), (2, 3), *((end - 3, end) for end in range(6, HOURS + 1, 3))],
    "overlapping": [(end - 3, end) for end in range(3, HOURS + 1)],
    "sparse": [(end - 1, end) for end in range(3, HOURS + 1, 3)],
    "total": [(0, end) for end in range(1, HOURS + 1)],
    "restarting": [((end - 1) // 6 * 6, end) for end in range(1, HOURS + 1)],
    "thinning": [((end - 1) // 6 * 6, end) for end in [*range(1, 12), *range(12, HOURS + 1, 3)]],
}
CASES = [(layout, statistic) for layout in LAYOUTS for statistic in STATISTICS]


def series(*seed):
    """The value of the hour after each index. Multiples of 36 keep most means whole."""
    return 36.0 * np.random.default_rng(seed).integers(0, 20, HOURS)


def with_gaps(periods, *seed):
    lost = np.random.default_rng(seed).choice(np.arange(4, len(periods)), 2, replace=False)
    return [period for at, period in enumerate(periods) if at not in lost]


def makes_up(periods, statistic, start, end):
    """A maximum needs a cover. Else the two times must be linked by the ends of periods."""
    if statistic == "max":
        inside = [range(a, b) for a, b in periods if start <= a and b <= end]
        return {hour for hours in inside for hour in hours} == set(range(start, end))
    linked = {end}
    for _ in periods:
        linked |= {time for period in periods if linked & set(period) for time in period}
    return start in linked and end in [b for _, b in periods]


def served(stream, start=START):
    """By the anchor's hour after `start`."""
    try:
        samples = vstore.samples({"x": stream}, every="1h", start=start)
    except vstore.UsageError as error:
        assert "No sample is left" in str(error)  # noqa: PT017
        return {}
    (batch,) = vstore.Loader(samples, len(samples), shuffle=False)
    hours = np.subtract(in_hours(samples.times), in_hours([start]))
    return dict(zip(hours.tolist(), batch["x"].reshape(len(samples), -1)[:, 0], strict=True))


def bounded(name, periods, values, statistic="sum", share=1):
    """A CF file whose stamps lie that share into their periods."""
    starts, ends = np.transpose(periods)
    method = "maximum" if statistic == "max" else statistic
    field = np.multiply.outer(values, np.ones((1, 2), "f4"))
    file = xr.Dataset(
        {
            name: (("time", "y", "x"), field, {"cell_methods": f"time: {method}"}),
            "bounds": (("time", "side"), np.stack([at_hours(starts), at_hours(ends)], axis=1)),
        },
        {"time": ("time", at_hours(starts + share * (ends - starts)), {"bounds": "bounds"})},
    )
    file.time.encoding["units"] = "minutes since 2010-01-01"
    return file


def stored_values(hourly, periods, statistic):
    return [STATISTICS[statistic](hourly[start:end]) for start, end in periods]


@pytest.fixture(scope="module")
def analyses(tmp_path_factory):
    """By layout: the periods, and a reader with one variable for each statistic."""
    found = {}
    for number, (layout, whole) in enumerate(LAYOUTS.items()):
        periods = with_gaps(whole, number)
        parts = [
            bounded(name, periods, stored_values(series(0), periods, name), name)
            for name in STATISTICS
        ]
        file = parts[0].assign(
            {name: own[name] for name, own in zip(STATISTICS, parts, strict=True)}
        )
        found[layout] = periods, reader_of(tmp_path_factory.mktemp(layout), file, jobs=1)
    return found


@settings(max_examples=60)
@given(case=st.sampled_from(CASES), over=st.sampled_from([1, 2, 3, 4, 5, 6, 7, 12, 24]))
def test_any_layout_along_valid_time(analyses, case, over):
    (periods, reader), statistic = analyses[case[0]], case[1]
    expected = {
        end: STATISTICS[statistic](series(0)[end - over : end])
        for end in range(over, HOURS + 1)
        if makes_up(periods, statistic, end - over, end)
    }
    found = served(reader.stream(statistic, over=f"{over}h", reduce=statistic))
    assert found == pytest.approx(expected, abs=1e-3)


RUNS = (0, 12)
FIRST_RUN = np.datetime64("2020-01-01")


@pytest.fixture(scope="module")
def forecasts(tmp_path_factory):
    """By layout and statistic: the variable, and the periods of each run with its gaps."""
    folder, messages, held = tmp_path_factory.mktemp("runs"), [], []
    cases = [case for case in CASES if case[1] == "sum" or case[0] in ("restarting", "widening")]
    for number, (layout, statistic) in enumerate(cases):
        early = [period for period in LAYOUTS[layout] if period[1] <= 24]
        held.append({run: with_gaps(early, number, run) for run in RUNS})
        for run, periods in held[-1].items():
            values = stored_values(series(run), periods, statistic)
            for (start, end), value in zip(periods, values, strict=True):
                keys = {"productDefinitionTemplateNumber": 8, "parameterCategory": 191}
                keys |= {"parameterNumber": 100 + number}
                keys |= {"stepType": {"sum": "accum", "mean": "avg", "max": "max"}[statistic]}
                field = np.full((2, 2), value)
                messages.append(
                    grib.message(field, None, run=run, **keys, stepRange=f"{start}-{end}")
                )
    vstore.build(
        grib.write(folder / "all.grib2", *messages), folder / "store", forecasts=True, jobs=1
    )
    reader = vstore.Reader(folder / "store")
    assert len(reader.variables) == len(cases)
    return reader, dict(zip(cases, zip(sorted(reader.variables), held, strict=True), strict=True))


@settings(max_examples=40)
@given(data=st.data(), over=st.sampled_from([1, 2, 3, 5, 6, 12]), delay=st.sampled_from([0, 4]))
def test_any_layout_of_forecasts(forecasts, data, over, delay):
    reader, cases = forecasts
    layout, statistic = data.draw(st.sampled_from(list(cases)))
    (name, periods), expected = cases[layout, statistic], {}
    for anchor in range(delay, 60):
        run = max(run for run in RUNS if run <= anchor - delay)
        if (end := anchor - run) >= over and makes_up(periods[run], statistic, end - over, end):
            expected[anchor] = STATISTICS[statistic](series(run)[end - over : end])
    is_running = statistic == "sum" and layout in ("total", "restarting", "thinning")
    for method in [statistic, "diff"] if is_running else [statistic]:
        stream = reader.stream(name, over=f"{over}h", reduce=method, delay=f"{delay}h")
        assert served(stream, FIRST_RUN) == pytest.approx(expected, abs=1e-2)


@pytest.mark.parametrize(
    ("case", "method", "way_out"),
    [
        (("hourly", "sum"), "diff", "sum"),
        (("total", "sum"), "max", "sum"),
        (("restarting", "sum"), "mean", "sum"),
        (("restarting", "mean"), "sum", "mean"),
    ],
)
def test_a_reduction_that_describes_no_interval_is_refused(forecasts, case, method, way_out):
    reader, cases = forecasts
    with pytest.raises(vstore.UsageError, match=f"reduce='{way_out}'"):
        reader.stream(cases[case][0], over="3h", reduce=method)


def test_frames_of_one_item_and_statistics_use_the_periods_too(forecasts):
    reader, cases = forecasts
    name, periods = cases["total", "sum"]
    stream = reader.stream(name, at=["1h", "3h"], over="1h", reduce="sum")
    item = vstore.samples({"x": stream})[1]
    assert_allclose(item["x"][:, 0, 0, 0], series(12)[[0, 2]])
    assert item["x_leads"].tolist() == [3600e6, 3 * 3600e6]
    hours = [(run, end) for run in RUNS for end in range(1, 25)]
    amounts = [
        series(run)[end - 1] for run, end in hours if makes_up(periods[run], "sum", end - 1, end)
    ]
    assert_allclose(stream.stats()[name], (np.mean(amounts), np.std(amounts)), rtol=1e-6)


@pytest.mark.parametrize("layout", ["hourly", "overlapping", "restarting", "total"])
@pytest.mark.parametrize("steps", [1, 3])
def test_steps_are_as_long_as_the_cadence(analyses, layout, steps):
    reader = analyses[layout][1]
    in_steps, in_time = (
        reader.stream("sum", over=over, reduce="sum") for over in (steps, f"{steps}h")
    )
    assert served(in_steps) == served(in_time)


def test_other_reductions_of_amounts_take_the_periods_within_the_interval(analyses):
    periods, reader = analyses["hourly"]
    ends = [end for end in range(4, HOURS + 1) if makes_up(periods, "sum", end - 4, end)]
    for method in ("mean", "max"):
        expected = {end: STATISTICS[method](series(0)[end - 4 : end]) for end in ends}
        assert served(reader.stream("sum", over="4h", reduce=method)) == expected
    changes = served(reader.stream("sum", over="1h", reduce="diff"))
    assert changes[3] == series(0)[2] - series(0)[1]


def test_a_matched_sum_ends_where_a_period_does(analyses):
    periods, reader = analyses["widening"]
    found = served(reader.stream("sum", over="3h", reduce="sum", match="previous", tolerance="2h"))
    ends = [end for _, end in periods if end >= 3]
    assert found == {
        end + late: series(0)[end - 3 : end].sum() for end in ends for late in range(3)
    }


def test_a_split_goes_by_the_fields_that_are_read(analyses):
    """The hour before 9 is the total at 9 less that at 8, and the hour before 7 is one field."""
    periods, reader = analyses["restarting"]
    samples = vstore.samples({"x": reader.stream("sum", over="1h", reduce="sum")})
    hours = in_hours(samples.times)
    for boundary in (7, 8, 9, 13, 15):
        expected = [t for t in hours if t > boundary or (t == boundary and (t - 1, t) in periods)]
        assert in_hours(samples.split(at_hours(boundary))[1].times) == expected


@pytest.mark.parametrize("layout", ["restarting", "overlapping"])
@pytest.mark.parametrize("statistic", STATISTICS)
def test_the_parts_of_a_split_share_no_hour(analyses, layout, statistic):
    """One stored field can cover the whole interval, and so hours that earlier fields hold."""
    stream = analyses[layout][1].stream(statistic, over="3h", reduce=statistic)
    samples = vstore.samples({"x": stream})
    for boundary in range(8, 28):
        before, after = (in_hours(part.times) for part in samples.split(at_hours(boundary)))
        assert before[-1] <= after[0] - 3


def test_rounded_totals_have_a_square_root(tmp_path):
    totals = bounded("v", [(0, end) for end in range(1, 6)], [4, 3.99, 4.99, np.nan, 6])
    reader = reader_of(tmp_path, totals, jobs=1)
    hourly = {"over": "1h", "reduce": "sum"}
    roots = served(reader.stream("v", transform="sqrt", **hourly))
    assert_allclose(list(roots.values()), [2, 0, 1, np.nan, np.nan], rtol=1e-6)
    assert served(reader.stream("v", **hourly))[2] == pytest.approx(-0.01, rel=1e-3)


def test_the_error_and_the_repr_say_what_the_periods_lack(analyses):
    with pytest.raises(vstore.UsageError, match=r"periods of sum \(1h long\) make up 3h at 0 of"):
        vstore.samples({"x": analyses["sparse"][1].stream("sum", over="3h", reduce="sum")})
    some = vstore.samples({"x": analyses["widening"][1].stream("sum", over="1h", reduce="sum")})
    assert "(1h, 3h long) make up 1h at 3 of" in repr(some)


@pytest.mark.parametrize("share", [0, 0.5])
def test_stamps_at_the_start_or_in_the_middle_of_their_periods(tmp_path, share):
    periods = [(start, start + 2) for start in range(0, 12, 2)]
    file = bounded("v", periods, stored_values(series(1), periods, "sum"), share=share)
    reader = reader_of(tmp_path, file, jobs=1)
    sums = {end: series(1)[end - 4 : end].sum() for end in range(4, 13, 2)}
    middles = {end - 1: amount for end, amount in sums.items() if share}
    assert served(reader.stream("v", over="4h", reduce="sum")) == sums | middles
    previous = reader.stream("v", over="4h", reduce="sum", match="previous")
    late = vstore.samples({"x": previous}, every="2h", start=at_hours(5.5))
    assert late[0]["x"].flat[0] == sums[4]
    assert_allclose(previous.stats()["v"][0], np.mean(list(sums.values())))


def test_months_are_weighted_by_their_lengths(tmp_path):
    days = np.cumsum([0, 31, 28, 31, 30, 31, 30, 31, 31])
    periods, means = np.stack([days[:-1], days[1:]], axis=1) * 24, np.arange(8.0) ** 2
    reader = reader_of(tmp_path, bounded("v", periods, means, "mean", 0.5), jobs=1)
    samples = vstore.samples({"x": reader.stream("v", over=3, reduce="mean")})
    expected = [
        np.average(means[at : at + 3], weights=np.diff(days)[at : at + 3]) for at in range(6)
    ]
    assert_allclose([item["x"].flat[0] for item in samples], expected, rtol=1e-6)


@pytest.mark.parametrize("over", ["2h", 2])
def test_without_periods_frames_are_added_only_at_the_main_cadence(tmp_path, over):
    hours = [*range(0, 16, 2), *range(16, 40), *range(41, 56, 2)]
    reader = reader_of(tmp_path, xr.ones_like(random_field("v", hours)), jobs=1)
    stream = reader.stream(over=over, reduce="sum")
    assert served(stream) == dict.fromkeys(range(18, 40), 2)
    assert "main cadence of 1h" in repr(vstore.samples({"x": stream}))


def test_without_periods_a_few_wider_leads_are_not_taken_for_gaps(tmp_path):
    """Each field holds the amount since the lead before."""
    leads = np.array([*range(1, 9), 11, 14])
    amounts = np.multiply.outer(np.diff(leads, prepend=0), np.ones((1, 2), "f4"))
    coords = {
        "time": ((), START, {"standard_name": "forecast_reference_time"}),
        "step": ("step", leads.astype("m8[h]"), {"standard_name": "forecast_period"}),
    }
    run = xr.Dataset({"v": (("step", "y", "x"), amounts)}, coords)
    reader = reader_of(tmp_path, run, forecasts=True, jobs=1)
    assert served(reader.stream("v", over="1h", reduce="sum")) == dict.fromkeys(range(1, 9), 1)


def test_without_periods_irregular_stamps_are_added_only_at_the_main_cadence(tmp_path):
    hours = np.cumsum([0, 3, 3, 3, 2, 5, 7, 2.5, 11]).tolist()
    reader = reader_of(tmp_path, xr.ones_like(random_field("v", hours)), jobs=1)
    assert served(reader.stream(over="6h", reduce="sum")) == dict.fromkeys([3, 6, 9], 2)
