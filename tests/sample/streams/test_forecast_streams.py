"""Streams on runs, leads and members, against the files read one by one."""

from contextlib import suppress

import numpy as np
import pytest
import xarray as xr
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support.streams import GLOBE, at_hours, in_hours, random_field, reader_of

import vstore

HOUR = np.timedelta64(3600 * 10**9, "ns")
LEADS = [0, 3, 6, 9, 12, 15, 18]
# The run at 24 is lost, the one at 6 is short, and member 3 never goes beyond 12 hours.
RUNS = {
    (start, member): LEADS[: 3 if start == 6 else 5 if member == 3 else 7]
    for start in (0, 6, 12, 18, 30)
    for member in (1, 3)
} | {(12, 1): [0, 3, 9, 12, 15, 18]}
del RUNS[18, 3]
LEVEL = ("level", [850, 500], {"units": "hPa"})


def run_file(start, member, leads):
    step = ("step", np.array(leads) * HOUR, {"standard_name": "forecast_period"})
    fields = {
        "t": random_field(f"t{start}.{member}", step=step, level=LEVEL, **GLOBE),
        "rain": random_field(f"rain{start}.{member}", step=step, **GLOBE),
    }
    return xr.Dataset(fields).assign_coords(
        time=((), at_hours(start), {"standard_name": "forecast_reference_time"}),
        number=((), member, {"standard_name": "realization"}),
    )


FILES = {key: run_file(*key, leads) for key, leads in RUNS.items()}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return reader_of(tmp_path_factory.mktemp("runs"), *FILES.values(), forecasts=True, stats=True)


@pytest.fixture(scope="module")
def radar(tmp_path_factory):
    return reader_of(tmp_path_factory.mktemp("radar"), random_field("v", list(range(-2, 52))))


def true_frames(anchor, member, at, delay, match="exact", reduce=None):
    """Valid times and rain. Raises KeyError where the newest run lacks them."""
    start = max((start for start, _ in RUNS if start <= anchor - delay), default=None)
    rain, times, frames = FILES[start, member].rain, [], []
    method = {"previous": "pad", "nearest": "nearest"}.get(match)
    near = {"method": method, "tolerance": 3 * HOUR} if method else {}
    for ahead in at:
        lead = rain.step.sel(step=(anchor + ahead - start) * HOUR, **near).values
        frame = rain.sel(step=lead).values
        if reduce == "sum":
            frame = frame + rain.sel(step=lead - 3 * HOUR).values
        elif reduce == "diff":
            frame = frame - rain.sel(step=lead - 6 * HOUR).values
        times.append(start + lead / HOUR)
        frames.append(frame)
    return times, np.array(frames)


@settings(max_examples=30)
@given(
    at=st.lists(st.sampled_from([-3, 0, 1, 3, 6, 12]), min_size=1, max_size=2),
    delay=st.sampled_from([0, 2, 6]),
    member=st.sampled_from([None, 1, 3, "random"]),
    match=st.sampled_from(["exact", "previous", "nearest"]),
    reduce=st.sampled_from([None, None, "sum", "diff"]),
)
def test_the_newest_run_that_had_arrived_gives_every_frame(
    radar, model, at, delay, member, match, reduce
):
    members, expected = [member] if member in (1, 3) else [1, 3], {}
    for anchor in range(-2, 52):
        whole = []
        for number in members:
            with suppress(KeyError):
                whole.append(true_frames(anchor, number, at, delay, match, reduce))
        if whole and (member or len(whole) == 2):
            expected[anchor] = whole
    options = {"over": "6h", "reduce": reduce} if reduce else {}
    at = [f"{ahead}h" for ahead in at]
    stream = model.stream("rain", at=at, delay=f"{delay}h", member=member, match=match, **options)
    # Members that are channels move to another lead together, unlike `true_frames`.
    assume(expected and (member or match == "exact"))
    samples = vstore.samples({"now": radar.stream(), "model": stream})
    assert in_hours(samples.times) == list(expected)
    for item, whole in list(zip(samples, expected.values(), strict=True)):
        choices = [(times, frames[:, None]) for times, frames in whole]
        if member is None:
            choices = [(whole[0][0], np.stack([frames for _, frames in whole], axis=1))]
        assert any(
            in_hours(item["model_times"]) == times and np.allclose(item["model"], frames, atol=1e-5)
            for times, frames in choices
        )


def test_as_the_first_stream_its_stamps_are_the_starts(model):
    samples = vstore.samples({"x": model.stream(["t_500", "rain"], at=["0h", "9h"], member=1)})
    assert in_hours(samples.times) == [0, 12, 18, 30]
    run = FILES[18, 1].sel(step=[0 * HOUR, 9 * HOUR])
    assert_array_equal(samples[2]["x"], np.stack([run.t.sel(level=500), run.rain], axis=1))
    assert in_hours(samples[2]["x_times"]) == [18, 27]


def test_without_a_member_members_are_channels(model):
    samples = vstore.samples({"x": model.stream(["t_500", "rain"], at="3h")})
    assert samples.channels["x"] == ["t_1_500", "t_3_500", "rain_1", "rain_3"]
    assert in_hours(samples.times) == [0, 6, 12, 30]
    runs = [FILES[30, member].isel(step=1, level=1) for member in (1, 3)]
    assert_array_equal(samples[3]["x"][0], [run[name] for name in ("t", "rain") for run in runs])
    with pytest.raises(vstore.UsageError, match=r"(?s)No sample is left.*leads from 0h to 18h"):
        vstore.samples({"x": model.stream("rain", at="15h")})


def test_a_random_member_is_one_for_the_whole_sample_and_fixed_by_the_epoch(model):
    streams = {lead: model.stream("rain", at=lead, member="random") for lead in ("0h", "6h")}
    samples, seen = vstore.samples(streams), set()
    for epoch in range(12):
        item = samples.get(0, epoch)
        (member,) = (m for m in (1, 3) if (item["0h"][0, 0] == FILES[0, m].rain[0]).all())
        assert_array_equal(item["6h"][0, 0], FILES[0, member].rain[2])
        assert_array_equal(samples.get(0, epoch)["6h"], item["6h"])
        # Only member 3 of the run at 12 has both leads.
        assert_array_equal(samples.get(2, epoch)["0h"][0, 0], FILES[12, 3].rain[0])
        seen.add(member)
    assert seen == {1, 3}


def test_statistics_are_by_level_over_all_leads_and_members(model):
    values = np.concatenate([file.t.sel(level=500) for file in FILES.values()], dtype="f8")
    figures = model.stream("t_500", member="random").stats()["t_500"]
    assert_allclose(figures, [values.mean(), values.std()], rtol=1e-6)
    samples = vstore.samples({"x": model.stream("t_500", normalize=True)}, min_valid=1)
    expected = [(FILES[0, m].t[0, 1] - values.mean()) / values.std() for m in (1, 3)]
    assert_allclose(samples[0]["x"][0], expected, atol=1e-5)


def test_members_that_are_stacked_along_valid_time(tmp_path):
    hours = {1: list(range(8)), 2: list(range(5))}
    files = {m: random_field("v", own).assign_coords(member=m) for m, own in hours.items()}
    reader = reader_of(tmp_path, *files.values(), stack=["member"])
    for member, count in [(None, 4), (1, 7), (2, 4), ("random", 7)]:
        samples = vstore.samples({"x": reader.stream(at=["0h", "1h"], member=member)})
        assert len(samples) == count
        last = [files[m][count - 1 : count + 1] for m in {None: [1, 2], 2: [2]}.get(member, [1])]
        assert_array_equal(samples[-1]["x"], np.stack(last, axis=1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"member": 2}, "Unknown member 2.*1, 3.*'random'"),
        ({"member": 1.5}, "member is the number of one"),
        ({"variables": ["rain", "step"]}, "step lies along the leads alone"),
        ({"delay": "-1h"}, "delay cannot be negative"),
    ],
)
def test_bad_options(model, options, message):
    with pytest.raises(vstore.UsageError, match=message):
        model.stream(**{"variables": "rain"} | options)
