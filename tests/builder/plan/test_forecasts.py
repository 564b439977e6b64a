"""The rules of a store of forecasts, for NetCDF files and GRIB messages."""

import numpy as np
import pytest
from hypothesis import given, settings
from support.arrivals import archives, check_arrivals
from support.files import Var, deflated
from support.oracle import same
from support.runs import (
    HOUR,
    LEAD,
    MEMBER,
    SINCE,
    START,
    VALID,
    assert_runs,
    field,
    fields,
    places,
    write_run,
)

import vstore
from vstore.builder.workers import Workers


@pytest.fixture(scope="module")
def grib():
    pytest.importorskip("eccodes")
    from support import grib

    return grib


def run_file(path, run, leads=(0, 6, 12), member=0, extra=None, attrs=None):
    variables = {
        "time": Var((), run, {"units": SINCE, **START}),
        "step": Var(("step",), leads, {"units": "hours", **LEAD}),
        "number": Var((), member, MEMBER),
        "v": fields(["step"], run, ("step", list(leads)), member),
    } | (extra or {})
    return write_run(path, {name: v for name, v in variables.items() if v}, attrs)


def refusal(source, store, **options):
    with pytest.raises(vstore.BuildError) as caught:
        vstore.build(source, store, **options)
    return str(caught.value)


@settings(max_examples=5)
@given(archives(is_grib=False))
def test_an_update_equals_a_fresh_build(archive):
    check_arrivals(archive)


@settings(max_examples=4)
@given(archives(is_grib=True))
def test_an_update_of_grib_equals_a_fresh_build(grib, archive):
    check_arrivals(archive)


def test_leads_and_members_that_go_leave_the_store(source, store):
    run_file(source / "a.nc", 0, (0, 6))
    longer = run_file(source / "b.nc", 12, member=1)
    vstore.build(source, store, forecasts=True)
    longer.unlink()
    vstore.build(source, store, prune=True)
    assert assert_runs(store, {"v": places([0], [0, 6])}).v.dims == ("time", "step", "y", "x")


@pytest.mark.parametrize("dtype", ["f4", "i4"])
def test_a_file_that_is_filled_lead_by_lead(dtype, source, store):
    def fill(run, count):
        values = field(run, np.array([0, 6, 12])).astype(dtype)
        v = Var(("step", "y", "x"), values, {}, deflated(1, 4, 6), written=slice(count))
        run_file(source / f"{run}.nc", run, extra={"v": v})

    fill(0, 3)
    for count in (1, 2):
        fill(12, count)
        assert vstore.build(source, store, forecasts=True).copied_bytes == 0
        assert_runs(store, {"v": places([0], [0, 6, 12]) | places([12], [0, 6][:count])})


def test_the_option_can_be_given_to_a_store_and_taken_back(source, store):
    run_file(source / "a.nc", 0, extra={"valid_time": Var(("step",), [0, 6, 12], {"units": SINCE})})
    vstore.build(source, store)
    vstore.build(source, store, forecasts=True)
    assert_runs(store, {"v": places([0], [0, 6, 12])})
    vstore.build(source, store, forecasts=False)
    same(vstore.Reader(store).read()["v"], field(0, np.array([0, 6, 12])))


def test_a_repeated_lead_is_an_overlap_and_choosing_keeps_the_others(source, store):
    run_file(source / "a.nc", 0, (0, 6))
    run_file(source / "b.nc", 0, (6, 12), extra={"v": fields(["step"], 7, ("step", [6, 12]))})
    assert "(step=6h), also in a.nc" in refusal(source, store, forecasts=True)
    report = vstore.build(source, store, forecasts=True, on_overlap="last")
    assert "dropped 1 repeated step" in str(report)
    same(vstore.open_dataset(store).v[0], field(np.array([0, 7, 7]), np.array([0, 6, 12])))


def test_members_in_a_global_attribute(source, store):
    for member in (1, 2):
        run_file(source / f"{member}.nc", 0, (0, 6), member, {"number": None}, {"member": member})
    assert "--stack member" in refusal(source, store, forecasts=True)
    vstore.build(source, store, forecasts=True, stack="member")
    assert_runs(store, {"v": places([0], [0, 6], [1, 2])})


def test_fixed_fields_gain_no_lead_and_add_no_member(source, store):
    orography = Var(("y", "x"), field(9, 9))
    for member in (1, 2):
        run_file(source / f"{member}.nc", 0, member=member, extra={"land": orography})
    run_file(source / "z.nc", 48, [0], extra={"v": None, "z": fields(["step"], 9, 9)})
    write_run(source / "soil.nc", {"soil": orography})
    vstore.build(source, store, forecasts=True, static="z")
    dataset = assert_runs(store, {"v": places([0], [0, 6, 12], [1, 2])})
    for name in ("land", "z", "soil"):
        same(dataset[name], orography.values, name)


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ({"valid_time": Var(("step",), [1, 7, 13], {"units": SINCE})}, "not the valid time minus"),
        ({"time": Var((), 0, {"units": SINCE, **VALID})}, "may be the start or"),
        ({"step": None}, "two of start, lead and valid time"),
        ({"step": Var(("step",), [0, 6, 6], {"units": "hours", **LEAD})}, "repeat their own"),
        ({"number": None}, "coordinates along which they are joined"),
    ],
)
def test_what_cannot_be_placed_is_refused(extra, words, source, store):
    for member in (1, 2):
        run_file(source / f"{member}.nc", 12, member=member)
    run_file(source / "odd.nc", 0, extra=extra)
    text = refusal(source, store, forecasts=True)
    assert words in text
    assert "odd.nc" in text


def test_grib_runs_that_overlap_get_the_advice(grib, source, store):
    for run, lead in ((0, 6), (6, 0)):
        grib.write(source / f"{run}.grib", grib.message(field(run, lead), run=run, lead=lead))
    text = refusal(source, store)
    assert "--forecasts" in text
    assert "--on-overlap" not in text


def test_grib_levels_arrive_in_files_of_their_own(grib, source, store):
    for count, (lead, level) in enumerate([(0, 500), (6, 500), (0, 850)]):
        values = field(0, lead) + level
        grib.write(source / f"{count}.grib", grib.message(values, lead=lead, level=level))
        assert vstore.build(source, store, forecasts=True).copied_bytes == 0
    t = vstore.open_dataset(store).t
    assert t.dims[:3] == ("time", "step", "isobaricInhPa")
    same(t.step, np.array([0, 6]) * HOUR)
    same(t.sel(isobaricInhPa=500)[0], field(0, np.array([0, 6])) + 500)
    same(t.sel(isobaricInhPa=850)[0], [field(0, 0) + 850, field(0, 0) * np.nan])


def test_an_update_opens_no_file_for_side_variables(source, store, monkeypatch):
    def add(run):
        bounds = Var(("step", "nv"), run + np.array([[0, 6], [6, 12]]), {"units": SINCE})
        extra = {
            "valid_time": Var(("step",), bounds.values[:, 1], {"units": SINCE, "bounds": "ends"}),
            "ends": bounds,
            "expver": Var((), np.array(f"{run:04}", object)),
        }
        run_file(source / f"{run}.nc", run, (6, 12), extra=extra)

    add(0)
    add(6)
    vstore.build(source, store, forecasts=True)
    add(12)
    jobs, map_files = [], Workers.map_files

    def noting(workers, function, *arguments, **keywords):
        jobs.append(function.__module__)
        return map_files(workers, function, *arguments, **keywords)

    monkeypatch.setattr(Workers, "map_files", noting)
    assert vstore.build(source, store).scanned == 1
    assert "vstore.builder.write.values" not in jobs
    dataset = assert_runs(store, {"v": places([0, 6, 12], [6, 12])})
    same(dataset.ends[..., 1], dataset.valid_time)
    same(dataset.expver, ["0000", "0006", "0012"])
