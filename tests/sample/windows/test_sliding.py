"""Which windows there are, where variables differ in their stamps and stamps wobble."""

import pickle

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from support.marked import HOUR, forecast, hours_of, marked, stamps, store_of
from support.oracle import same

import vstore
from vstore.sample.schedule import Extent, Schedule
from vstore.schema.timeaxis import TimeAxis

HELD = {
    "full": range(48),
    "holed": [*range(12), *range(20, 48)],
    "late": range(5, 48),
    "sparse": [3, 4, 5, 9, 16, 18, 30, 41],
    "coarse": range(0, 48, 3),
    "between": np.arange(1.5, 48, 3),
}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    files = [marked(hours, name) for name, hours in HELD.items() if name != "between"]
    return store_of(tmp_path_factory.mktemp("mixed"), *files)


@pytest.fixture(scope="module")
def staggered(tmp_path_factory):
    files = [marked(HELD[name], name) for name in ("coarse", "between")]
    return store_of(tmp_path_factory.mktemp("staggered"), *files)


def listed(windows):
    """The hours of each window, whose values must be the files' or, where they have none, NaN."""
    found = []
    for window in windows:
        for name, values in window.items():
            same(values, marked(HELD[name], name)[name].reindex(time=window.times))
        found.append(hours_of(window.times))
    return found


@pytest.mark.parametrize(
    "names", [["full"], ["holed"], ["full", "holed"], ["late", "holed", "full"], ["sparse", "full"]]
)
@pytest.mark.parametrize(("length", "step"), [(3, 1), ("3h", "1h"), (2, "4h"), ("6h", 6)])
def test_skipping_needs_every_variable_at_every_step(names, length, step, mixed):
    steps, apart = (int(str(extent).rstrip("h")) for extent in (length, step))
    candidates = [list(range(at, at + steps)) for at in range(0, 48, apart)]
    expected = [c for c in candidates if all(set(c) <= set(HELD[name]) for name in names)]
    assert listed(vstore.Reader(mixed, names).windows(length, step)) == expected


def test_filling_and_keeping_go_by_the_variables_that_are_read(mixed):
    reader = vstore.Reader(mixed, "holed")
    assert listed(reader.windows("12h", "6h", gaps="fill"))[1] == list(range(6, 18))
    assert listed(reader.windows("12h", "6h", gaps="keep"))[1] == list(range(6, 12))
    both = vstore.Reader(mixed, ["holed", "coarse"]).windows("12h", "6h", gaps="keep")
    assert listed(both)[1] == [*range(6, 12), 12, 15]


def test_an_int_counts_the_steps_of_the_variables_that_are_read(mixed, staggered):
    expected = [[at, at + 3, at + 6] for at in range(0, 42, 6)]
    for store, names in [(mixed, "coarse"), (mixed, ["full", "coarse"]), (staggered, "coarse")]:
        assert listed(vstore.Reader(store, names).windows(3, 2)) == expected
    assert listed(vstore.Reader(staggered, "between").windows(2))[:2] == [[1.5, 4.5], [4.5, 7.5]]


def test_variables_that_never_meet(staggered):
    reader = vstore.Reader(staggered)
    with pytest.raises(vstore.UsageError, match=r"No time stamp holds all of.*gaps='fill'"):
        reader.windows(2)
    assert listed(reader.windows(3, gaps="fill"))[0] == [0, 1.5, 3]


def test_the_readers_repr_shows_who_has_fewer_stamps(mixed):
    text = repr(vstore.Reader(mixed, ["full", "holed"]))
    assert text.count("only") == 1
    assert "only 2010-01-01T00:00 to 2010-01-02T23:00, 40 steps (1h), 1 gap" in text


@pytest.mark.parametrize(
    "part", [slice(3, 12), slice(None, None, -7), slice(-2, 99), slice(0), slice(2, 99, 10**30)]
)
def test_slices_are_windows(part, mixed):
    windows = vstore.Reader(mixed, ["full", "holed"]).windows("3h", "1h")
    expected, taken = listed(windows)[part], pickle.loads(pickle.dumps(windows[part]))
    assert isinstance(taken, vstore.Windows)
    assert len(pickle.dumps(taken)) < 2000
    assert listed(taken) == expected
    assert listed(taken[1::2]) == expected[1::2]
    assert sorted(listed(taken.shuffled(seed=1))) == sorted(expected)
    assert taken.nbytes == len(expected) * 2 * 3 * 5 * 8 * 4
    assert f"Windows: {len(expected)} of 3h" in repr(taken)
    early, late = map(listed, taken.split(stamps(7)))
    assert early == [hours for hours in expected if hours[-1] < 7]
    assert late == [hours for hours in expected if hours[0] >= 7]


def test_a_split_keeps_the_phase_and_the_gaps(mixed):
    windows = vstore.Reader(mixed, ["full", "holed"]).windows("2h", "6h")
    _, later = windows.split("2010-01-01T01")
    assert [hours[0] for hours in listed(later)] == [6, 24, 30, 36, 42]


def test_durations_stay_durations_where_the_cadence_changes(tmp_path):
    hours = [*range(10), *(10 + np.arange(30) / 6)]
    windows = vstore.Reader(store_of(tmp_path, marked(np.delete(hours, 25)))).windows("2h", "1h")
    starts = hours_of([windows.bounds(index)[0] for index in range(len(windows))])
    assert starts == [*range(11), 13]
    assert [len(window.times) for window in windows] == [2] * 9 + [7, 12, 12]


def test_a_run_that_lacks_a_field_is_a_gap(tmp_path):
    runs = [forecast(start, [0, 6], member) for start in (0, 12, 24, 36) for member in (0, 1)]
    runs[3] = forecast(12, [0], 1)
    reader = vstore.Reader(store_of(tmp_path, *runs, forecasts=True))

    def starts(*extents, **options):
        return [hours_of(window.times) for window in reader.windows(*extents, **options)]

    assert starts(1) == [[0], [24], [36]]
    assert starts(2) == [[24, 36]]
    everywhere = [[0, 12], [12, 24], [24, 36]]
    assert starts(2, region={"step": slice(0, 1)}) == everywhere
    assert starts(2, region={"number": slice(0, 1)}) == everywhere
    filled = reader.windows(2, gaps="fill")[0].to_xarray()
    xr.testing.assert_equal(
        filled.a.sel(number=0).isel(time=1), runs[2].a.transpose(*filled.a[0].sel(number=0).dims)
    )
    assert filled.a.sel(number=1, step=6 * HOUR).isel(time=1).isnull().all()


def test_an_absurd_window_is_refused_before_it_is_read(mixed, monkeypatch):
    monkeypatch.setattr("os.sysconf", {"SC_PHYS_PAGES": 1, "SC_PAGE_SIZE": 4096}.get)
    reader = vstore.Reader(mixed, "full")
    for call in (reader.read, reader.points):
        with pytest.raises(vstore.UsageError, match=r"48 steps would take .* shorter period"):
            call()


MINUTE = 60 * 10**6


@settings(max_examples=150)
@given(
    seed=st.integers(0, 999),
    phase=st.sampled_from([0, 157 * 10**6]),
    length=st.sampled_from([Extent(6, True), Extent(30 * MINUTE, False)]),
    step=st.sampled_from([1, 3]),
    step_in_steps=st.booleans(),
    lacking=st.sets(st.integers(1, 58), max_size=2),
    is_start_given=st.booleans(),
)
def test_wobbling_stamps_give_the_windows_of_steady_ones(
    seed, phase, length, step, step_in_steps, lacking, is_start_given
):
    held = np.delete(np.arange(60), list(lacking))
    wobble = np.random.default_rng(seed).integers(-(10**6), 10**6, len(held))
    axis = TimeAxis(phase + held * 5 * MINUTE + wobble, 1000, "standard")
    assert (axis.describe_cadence(), axis.position_count) == ("5min", 60)
    apart = Extent(step, True) if step_in_steps else Extent(step * 5 * MINUTE, False)
    start = 0 if is_start_given and not step_in_steps else int(axis.ticks[0])
    schedule = Schedule(length, apart, start, axis.span[1])
    begins = schedule.begins(axis)
    begins = begins[schedule.have_every_step(axis, begins)]
    first, stop = schedule.positions(axis, begins)
    expected = [at for at in range(0, 55, step) if not lacking & set(range(at, at + 6))]
    assert (first.tolist(), (stop - first).tolist()) == (expected, [6] * len(expected))
    early, late = (
        schedule.positions(axis, begins[schedule.lie_within(axis, begins, *period)])
        for period in [(axis.span[0], 150 * MINUTE), (150 * MINUTE, axis.span[1])]
    )
    assert early[1].max() <= late[0].min()


def test_wobbling_stamps_in_a_store(tmp_path):
    hours = (np.arange(40) * 300 + np.resize([0.4, -0.9, 0.7, 0.1, -0.3], 40)) / 3600
    windows = vstore.Reader(store_of(tmp_path, marked(hours))).windows("1h", "30min")
    assert len(windows) == 5
    for index, window in enumerate(windows):
        same(window["a"], marked(hours).a[6 * index : 6 * index + 12])
        same(window.times, stamps(hours[6 * index : 6 * index + 12]))


def test_the_repr_says_what_was_left_out_and_why(tmp_path):
    both = [marked(hours).merge(marked(hours, "b")) for hours in (range(6), range(7, 12))]
    reader = vstore.Reader(store_of(tmp_path, *both, marked(range(12, 15))))
    left_out = "left out 3 for lack of a step, 3 for lack of a step of b>"
    assert (len(windows := reader.windows(3)), repr(windows)[-len(left_out) :]) == (7, left_out)
    assert "left out" not in repr(reader.windows(3, gaps="fill"))


def test_the_repr_counts_runs_that_lack_a_lead(tmp_path):
    runs = [forecast(start, [0, 6] + [12] * (start == 24), 0) for start in (0, 12, 24)]
    windows = vstore.Reader(store_of(tmp_path, *runs, forecasts=True)).windows(1)
    assert "left out 2 for lack of a lead, member or level of a" in repr(windows)


def test_runs_that_each_lack_another_lead_are_read_within_a_region(tmp_path):
    runs = forecast(0, [0, 6, 12], 0), forecast(12, [0, 6, 18], 0)
    reader = vstore.Reader(store_of(tmp_path, *runs, forecasts=True))
    with pytest.raises(vstore.UsageError, match=r"all of a along step.*with region"):
        reader.windows(1)
    assert len(reader.windows(1, region={"step": slice(2)})) == 2


def test_a_window_keeps_its_times_whatever_is_put_into_it(tmp_path):
    window = vstore.Reader(store_of(tmp_path, marked(range(4)))).windows(2)[1]
    window.update(a=window.pop("a")[:, None])
    window["a"] = window["a"][None]
    assert (hours_of(window.times), window["a"].shape) == ([1, 2], (1, 2, 1, 5, 8))
