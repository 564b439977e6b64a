"""The periods that a store keeps from CF bounds and from `accumulated`."""

import datetime as dt

import numpy as np
import pytest
import xarray as xr
from support.processes import cli

import vstore
from vstore.builder.state import load_state
from vstore.schema.dates import parse_duration
from vstore.schema.periods import UNKNOWN
from vstore.storage.location import Location

HOURS = {"units": "hours since 1970-01-01"}
LEAD = {"units": "hours", "standard_name": "forecast_period"}
RUN = HOURS | {"standard_name": "forecast_reference_time"}


def periods(store, name="v"):
    """The statistic, and by step and lead the hours since 1970 that are covered."""
    group = load_state(Location.parse(store)).catalog.groups[""]
    if (stored := group.variables[name].periods) is None:
        return None
    bounds = zip(
        *(side.ravel() for side in stored.table(group.axis.unpack(), group.leads).all_bounds()),
        strict=True,
    )
    return stored.statistic, [None if a == UNKNOWN else (a / 36e8, b / 36e8) for a, b in bounds]


def series(path, times, bounds=None, methods="time: sum", time_attrs=HOURS, **coords):
    data = xr.Dataset({"v": (("time", "x"), np.ones((len(times), 2), "f4"))}, coords)
    data["time"] = "time", np.array(times, "f8"), dict(time_attrs)
    data.v.attrs["cell_methods"] = methods
    if bounds is not None:
        data["time_bnds"] = ("time", "nv"), np.array(bounds, "f8")
        data.time.attrs["bounds"] = "time_bnds"
    data.to_netcdf(path)


def pattern(report):
    return next(variable.periods for variable in report.variables if variable.name == "v")


def test_bounds_of_several_files_one_of_which_has_none(source, store):
    series(source / "a.nc", [0, 1], [[0, 1], [2, 1]], "area: mean time: sum (interval: 1 hour)")
    series(source / "b.nc", [2])
    series(source / "c.nc", [3, 4], [[3, 4], [900, 901]])
    assert pattern(vstore.build(source, store)) == "sum over 1h, back to back, stamped at the start"
    assert periods(store) == ("sum", [(0, 1), (1, 2), None, (3, 4), None])


def test_months_of_a_calendar_without_leap_years(source, store):
    days = {"units": "days since 1970-01-01", "calendar": "noleap"}
    methods = "time: maximum within days time: mean over days"
    series(source / "a.nc", [745.5, 775], [[730, 761], [761, 789]], methods, days)
    assert pattern(vstore.build(source, store)).startswith("mean over 1 month")
    assert periods(store) == ("mean", [(730 * 24, 761 * 24), (761 * 24, 789 * 24)])


@pytest.mark.parametrize("methods", ["time: point", "area: mean", "x: sum (comment: time: sum)"])
def test_bounds_alone_make_no_period(methods, source, store):
    series(source / "a.nc", [1], [[0, 1]], methods)
    vstore.build(source, store)
    assert periods(store) is None


def runs(path, start, leads, bounds=None):
    data = xr.Dataset({"v": (("step", "x"), np.ones((len(leads), 2), "f4"))})
    data = data.assign_coords(step=("step", leads, dict(LEAD)), run=((), start, RUN))
    if bounds:
        data["step_bnds"] = ("step", "nv"), bounds
        data.step.attrs["bounds"], data.v.attrs["cell_methods"] = "step_bnds", "time: maximum"
    data.to_netcdf(path)


def test_bounds_of_leads(source, store):
    runs(source / "a.nc", 0, [3, 6], [[0, 3], [3, 6]])
    runs(source / "b.nc", 12, [6], [[3, 6]])
    vstore.build(source, store, forecasts=True)
    assert periods(store) == ("max", [(0, 3), (3, 6), None, (15, 18)])


def test_declarations_for_forecasts_need_no_scan(source, store):
    runs(source / "a.nc", 5, [0, 1, 2, 4, 5, 8, 11])
    starts = {
        "run": [0, 0, 0, 0, 0, 0, 0],
        "step": [0, 0, 1, 3, 4, 5, 8],
        "PT4H": [0, 0, 0, 0, 4, 4, 8],
    }
    for since, expected in starts.items():
        report = vstore.build(source, store, forecasts=True, accumulated={"v": since})
        assert report.scanned == (since == "run")
        assert [start - 5 for start, _ in periods(store)[1]] == expected
    assert pattern(report) == "sum, restarting every 4h"


def test_declarations_along_valid_time_are_remembered_and_exported(source, store, tmp_path):
    series(source / "a.nc", [22, 23, 24, 25, 28])
    vstore.build(source, store, accumulated={"v": dt.timedelta(hours=24)})
    series(source / "b.nc", [29])
    vstore.build(source, store)
    assert [start for start, _ in periods(store)[1]] == [0, 0, 0, 24, 24, 24]
    assert "sum over 1h" in cli("build", source, store, "--accumulated", "v=step").stdout
    assert [start for start, _ in periods(store)[1]] == [21, 22, 23, 24, 27, 28]
    cli("export", store, tmp_path / "copy", "--format", "zarr", "--start", "1970-01-02")
    assert "sum over 1h" in cli("info", tmp_path / "copy").stdout
    cli("build", source, store, "--accumulated", "")
    assert periods(store) is None


def test_the_run_of_a_file_along_valid_time(source, store):
    series(source / "a.nc", [7, 8], forecast_reference_time=((), 6, RUN))
    series(source / "b.nc", [9, 10], lead=("time", [1, 2], LEAD))
    vstore.build(source, store, accumulated={"v": "run"})
    assert periods(store)[1] == [(6, 7), (6, 8), (8, 9), (8, 10)]


@pytest.mark.parametrize(
    ("declared", "words"),
    [({"w": "step"}, "Correct --accumulated"), ({"v": "run"}, "no run"), ({"v": "2d"}, "midnight")],
)
def test_a_declaration_that_cannot_hold_is_refused(declared, words, source, store):
    series(source / "a.nc", [1, 2])
    with pytest.raises(vstore.BuildError, match=words):
        vstore.build(source, store, accumulated=declared)


def test_iso_durations():
    assert parse_duration("PT6H") == parse_duration("6h")
    assert parse_duration("P1DT30M") == parse_duration("1d 30min")
    with pytest.raises(vstore.UsageError):
        parse_duration("P1M")


def test_other_periods_for_one_time_get_advice_that_drops_nothing(source, store):
    series(source / "hour.nc", [24], [[23, 24]])
    series(source / "day.nc", [24], [[0, 24]])
    with pytest.raises(vstore.BuildError, match="a store for each length") as refusal:
        vstore.build(source, store)
    assert "--on-overlap" not in str(refusal.value)


def test_one_step_has_no_stamp_before_it(source, store):
    series(source / "a.nc", [24])
    vstore.build(source, store, accumulated={"v": "step"})
    assert periods(store) == ("sum", [None])


def test_bounds_with_their_ends_first(source, store):
    series(source / "a.nc", [2, 3], [[0, 2], [1, 3]])
    data = xr.load_dataset(source / "a.nc", decode_times=False)
    data.transpose("nv", ...).to_netcdf(source / "a.nc")
    vstore.build(source, store)
    assert periods(store) == ("sum", [(0, 2), (1, 3)])


def test_bounds_of_a_lead_along_valid_time(source, store):
    lead = "time", [1, 2], LEAD | {"bounds": "lead_bnds"}
    series(source / "a.nc", [7, 8], lead=lead, lead_bnds=(("time", "nv"), [[0, 1], [0, 2]]))
    vstore.build(source, store)
    assert periods(store) == ("sum", [(6, 7), (6, 8)])


def test_a_name_labels_a_period_or_else_moves_it(source, store):
    files = {
        "0101": (1, [0, 1], "1980-01-01"),
        "0102": (3, [2, 3], "1980-01-01"),
        "0104": (np.nan, [3, 4], "1980-01-01"),
        "0109": (7, [5, 7], "1980-01-01"),
        "0112": (2, [0, 2], "start"),
        "0200": (36, [24, 48], "1980-01-01"),
        "0300": (78, [54, 78], "1980-01-01"),
        "0400": (np.nan, [np.nan, 99], "1980-01-01"),
    }
    for name, (own, bounds, epoch) in files.items():
        series(
            source / f"198001{name}.nc",
            [own],
            [bounds],
            time_attrs={"units": f"hours since {epoch}"},
        )
    vstore.build(source, store, time_from_name="%Y%m%d%H", jobs=1)
    hours = [own and (own[0] - 3652 * 24, own[1] - 3652 * 24) for own in periods(store)[1]]
    assert hours == [(0, 1), (2, 3), (3, 4), (7, 9), (10, 12), (24, 48), (54, 78), None]


def test_running_totals_with_a_wrong_clock_give_their_amounts(source, store):
    for hour, total in enumerate([1.0, 3, 7], start=1):
        file = xr.Dataset({"v": ("x", [total], {"cell_methods": "t: sum"})})
        file["t"] = (), hour, HOURS | {"bounds": "t_bnds"}
        file["t_bnds"] = "nv", [0, hour]
        file.assign_attrs(stamp=f"2020-01-01T{hour:02}:00").to_netcdf(source / f"{hour}.nc")
    vstore.build(source, store, time_from_attr="stamp", jobs=1)
    stream = vstore.Reader(store).stream("v", over="2h", reduce="sum")
    assert [item["v"].item() for item in vstore.samples({"v": stream})] == [3, 6]
