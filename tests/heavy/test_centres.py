"""Forecast runs in NetCDF, laid out as centres and converters write them."""

from itertools import product

import numpy as np
import pytest
from support.files import Var
from support.runs import (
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

RUNS, LEADS, MEMBERS = [0, 12], [0, 6, 12], [1, 2]
SECONDS = "seconds since 1970-01-01 00:00:00"
LAYOUTS = {}


def layout(**options):
    """Registers a writer of files, which returns the places that each variable holds."""

    def register(function):
        LAYOUTS[function.__name__] = function, options
        return function

    return register


def seconds(hours):
    return 1577836800 + 3600 * np.asarray(hours)


def number(values, dim=None, **attrs):
    return Var((dim,) if dim else (), values, attrs)


@layout()
def cfgrib_by_run(source):
    for run, leads in zip(RUNS, (LEADS, LEADS[:2]), strict=True):
        linked = {"coordinates": "time valid_time number"}
        variables = {
            "time": number(run, units=SINCE, **START),
            "step": number(np.array(leads, float), "step", units="hours", **LEAD),
            "valid_time": number(np.add(run, leads), "step", units=SINCE, **VALID),
            "number": number(0, **MEMBER),
            "v": fields(["step"], run, ("step", leads), attrs=linked),
        }
        write_run(source / f"{run}.nc", variables)
    return {"v": places([0], LEADS) | places([12], LEADS[:2])}


@layout()
def cfgrib_by_lead(source):
    for lead in LEADS:
        unit, size = ("hours", 1) if lead else ("days", 24)
        variables = {
            "time": number(RUNS, "time", units=SINCE, **START),
            "step": number(lead // size, units=unit, **LEAD),
            "valid_time": number(np.add(RUNS, lead), "time", units=SINCE, **VALID),
            "v": fields(["time"], ("time", RUNS), lead, attrs={"coordinates": "step valid_time"}),
        }
        write_run(source / f"{lead}.nc", variables)
    return {"v": places(RUNS, LEADS)}


@layout()
def climate_data_store(source):
    dims = "number", "forecast_reference_time", "forecast_period"
    for run in RUNS:
        variables = {
            dims[0]: number(MEMBERS, dims[0], **MEMBER),
            dims[1]: number(seconds([run]), dims[1], units=SECONDS, **START),
            dims[2]: number(LEADS, dims[2], units="hours", **LEAD),
            "valid_time": Var(dims[1:], seconds([np.add(run, LEADS)]), {"units": SECONDS, **VALID}),
            "v": fields(dims, run, (dims[2], LEADS), (dims[0], MEMBERS), compression="zlib"),
        }
        write_run(source / f"{run}.nc", variables)
    return {"v": places(RUNS, LEADS, MEMBERS)}


@layout()
def met_office(source):
    """A file a lead and variable. Members are numbered on from run to run."""
    held = {"v": set(), "rain": set()}
    for run, lead, name in product(RUNS, LEADS, held):
        members = [2, 3] if run else [0, 1]
        linked = {"coordinates": "forecast_period forecast_reference_time height time"}
        variables = {
            "time": number(seconds(run + lead), units=SECONDS, **VALID),
            "forecast_reference_time": number(seconds(run), units=SECONDS, **START),
            "forecast_period": number(3600 * lead, units="seconds", **LEAD),
            "realization": number(members, "realization", **MEMBER),
            "height": number(1.5 if name == "v" else 0, units="m", positive="up"),
            name: fields(["realization"], run, lead, ("realization", members), linked),
        }
        if name == "rain":
            ends = np.array([lead - 6, lead])
            for of, values in (("time", seconds(run + ends)), ("forecast_period", 3600 * ends)):
                variables[of].attrs["bounds"] = f"{of}_bnds"
                variables[f"{of}_bnds"] = number(values, "bnds")
        if lead or name == "v":
            write_run(source / f"{run}-{lead}-{name}.nc", variables)
            held[name] |= places([run], [lead], members)
    return held


@layout()
def iris_with_two_time_dimensions(source):
    for run in RUNS:
        variables = {"forecast_reference_time": number(run, units=SINCE, **START)}
        for name, end, leads in (("v", "", LEADS), ("rain", "_0", LEADS[1:])):
            dim, lead = f"time{end}", f"forecast_period{end}"
            variables[dim] = number(np.add(run, leads), dim, units=SINCE, **VALID)
            variables[lead] = number(leads, dim, units="hours", **LEAD)
            linked = {"coordinates": f"{lead} forecast_reference_time"}
            variables[name] = fields([dim], run, (dim, leads), attrs=linked)
        write_run(source / f"{run}.nc", variables)
    return {"v": places(RUNS, LEADS), "rain": places(RUNS, LEADS[1:])}


@layout()
def met_norway(source):
    dims = "time", "height0", "ensemble_member"
    for run in RUNS:
        variables = {
            "time": number(seconds(np.add(run, LEADS)), "time", units=SECONDS, **VALID),
            "forecast_reference_time": number(seconds(run), units=SECONDS, **START),
            "height0": number([2.0], "height0", units="m", positive="up"),
            "ensemble_member": number(MEMBERS, dims[2], **MEMBER),
            "v": fields(dims, run, ("time", LEADS), (dims[2], MEMBERS), compression="zlib"),
        }
        write_run(source / f"{run}.nc", variables)
    return {"v": places(RUNS, LEADS, MEMBERS)}


@layout()
def wgrib2(source):
    for run, lead in product(RUNS, LEADS):
        time = number([float(seconds(run + lead))], "time", units=f"{SECONDS}.0 0:00")
        time.attrs |= {
            "reference_time": float(seconds(run)),
            "reference_time_type": 3 - 2 * (not lead),
        }
        variables = {"time": time, "v": fields(["time"], run, lead)}
        write_run(source / f"{run}-{lead}.nc", variables, format="NETCDF3_CLASSIC")
    return {"v": places(RUNS, LEADS)}


@layout()
def netcdf_java(source):
    """Accumulations have a time dimension of their own, and the names swap from file to file."""
    for run, dims in zip(RUNS, (("time", "time1"), ("time1", "time")), strict=True):
        units = f"Hour since 2020-01-01T{run:02}:00:00Z"
        variables = {
            "reftime": number(0.0, units=units, **START),
            "ens": number(MEMBERS, "ens", _CoordinateAxisType="Ensemble"),
        }
        for name, dim, leads in zip(("v", "rain"), dims, (LEADS, LEADS[1:]), strict=True):
            variables[dim] = number(np.array(leads, float), dim, units=units, **VALID)
            linked = {"coordinates": f"reftime {dim} ens y x"}
            variables[name] = fields([dim, "ens"], run, (dim, leads), ("ens", MEMBERS), linked)
        bounds = f"{dims[1]}_bounds"
        variables[dims[1]].attrs["bounds"] = bounds
        variables[bounds] = Var(
            (dims[1], f"{bounds}_1"), np.c_[LEADS[:-1], LEADS[1:]], {"units": units}
        )
        write_run(source / f"{run}.nc", variables, unlimited=None)
    return {"v": places(RUNS, LEADS, MEMBERS), "rain": places(RUNS, LEADS[1:], MEMBERS)}


@layout()
def thredds_with_two_dimensional_time(source):
    leads = np.array([[0, 6, 12], [0, 3, 6]])
    valid = np.add(leads, np.c_[RUNS])
    variables = {
        "reftime": number(RUNS, "reftime", units=SINCE, **START),
        "time": Var(("reftime", "time"), valid, {"units": SINCE, **VALID}),
        "v": Var(("reftime", "time", "y", "x"), field(np.c_[RUNS], leads)),
    }
    write_run(source / "all.nc", variables, unlimited=None)
    return {"v": places([0], leads[0]) | places([12], leads[1])}


@layout()
def runs_one_after_the_other(source):
    runs, leads = np.repeat(RUNS, 3), np.tile(LEADS, 2)
    variables = {
        "time": number(runs + leads, "time", units=SINCE, **VALID),
        "reftime": number(runs, "time", units=SINCE, **START),
        "v": fields(["time"], ("time", runs), ("time", leads), attrs={"coordinates": "reftime"}),
    }
    write_run(source / "all.nc", variables)
    return {"v": places(RUNS, LEADS)}


@layout()
def ncl(source):
    dims = "initial_time0_hours", "forecast_time0"
    for run in RUNS:
        variables = {
            dims[0]: number([run], dims[0], units=SINCE),
            dims[1]: number(LEADS, dims[1], units="hours"),
            "v": fields(dims, run, (dims[1], LEADS)),
        }
        write_run(source / f"{run}.nc", variables)
    return {"v": places(RUNS, LEADS)}


@layout()
def subseasonal_from_the_iri_library(source):
    leads = [12, 36, 60]
    for run, member in product((0, 24), MEMBERS):
        variables = {
            "S": number(
                np.float32([21915 + run / 24]), "S", units="days since 1960-01-01", **START
            ),
            "M": number(np.float32([member]), "M", units="unitless", **MEMBER),
            "L": number(np.float32(leads) / 24, "L", units="days", **LEAD),
            "v": fields(["S", "M", "L"], run, ("L", leads), member),
        }
        write_run(source / f"{run}-{member}.nc", variables, format="NETCDF3_CLASSIC")
    return {"v": places((0, 24), leads, MEMBERS)}


@layout()
def weatherbench(source):
    dims = "time", "number", "prediction_timedelta"
    for run in RUNS:
        variables = {
            "time": number([run], "time", units=SINCE),
            "number": number(MEMBERS, "number"),
            dims[2]: number(LEADS, dims[2], units="hours"),
            "v": fields(dims, run, (dims[2], LEADS), ("number", MEMBERS)),
        }
        write_run(source / f"{run}.nc", variables)
    return {"v": places(RUNS, LEADS, MEMBERS)}


@layout()
def graphcast(source):
    for run in RUNS:
        variables = {
            "time": number(LEADS, "time", units="hours"),
            "datetime": Var(("batch", "time"), [np.add(run, LEADS)], {"units": SINCE}),
            "v": fields(["batch", "time"], run, ("time", LEADS)),
        }
        write_run(source / f"{run}.nc", variables)
    return {"v": places(RUNS, LEADS)}


@layout(time="hdate")
def ecmwf_hindcasts(source):
    """`time` is the date of the model version, and no start."""
    for lead in LEADS:
        variables = {
            "time": number(9000, units=SINCE, **START),
            "hdate": number(RUNS, "hdate", units=SINCE),
            "step": number(lead, units="hours", **LEAD),
            "v": fields(["hdate"], ("hdate", RUNS), lead, attrs={"coordinates": "time step"}),
        }
        write_run(source / f"{lead}.nc", variables)
    return {"v": places(RUNS, LEADS)}


@layout()
def national_water_model(source):
    for run, lead in product(RUNS, LEADS):
        variables = {
            "time": number([run + lead], "time", units=SINCE, **VALID),
            "reference_time": number([run], "reference_time", units=SINCE, **START),
            "v": fields([], run, lead),
        }
        write_run(source / f"{run}-{lead}.nc", variables)
    return {"v": places(RUNS, LEADS)}


@layout(time_from_name="%Y%m%d%H")
def grib_to_netcdf(source):
    """Only the name tells the start, and each file has its own packing."""
    for run in RUNS:
        v = fields(["time", "number"], run, ("time", LEADS), ("number", MEMBERS))
        lowest = float(v.values.min())
        packing = {"scale_factor": 1.0, "add_offset": lowest, "_FillValue": np.int16(-32767)}
        variables = {
            "time": number(np.int32(LEADS) + run, "time", units=SINCE),
            "number": number(np.int32(MEMBERS), "number", long_name="ensemble_member"),
            "v": Var(v.dims, (v.values - lowest).astype("i2"), packing),
        }
        write_run(source / f"20200101{run:02}.nc", variables, format="NETCDF3_64BIT_OFFSET")
    return {"v": places(RUNS, LEADS, MEMBERS)}


@layout()
def wrf(source):
    for run in RUNS:
        texts = [f"2020-01-{1 + (run + n) // 24:02}_{(run + n) % 24:02}:00:00" for n in LEADS]
        start = f"2020-01-01 {run:02}:00:00"
        variables = {
            "Times": Var(("Time", "DateStrLen"), np.array(texts, "S").view("S1").reshape(3, -1)),
            "XTIME": number(np.float32(LEADS) * 60, "Time", units=f"minutes since {start}"),
            "XLAT": fields(["Time"], 0, ("Time", [0, 0, 0]), attrs={"units": "degree_north"}),
            "v": fields(["Time"], run, ("Time", LEADS), attrs={"coordinates": "XLAT XTIME"}),
        }
        attrs = {"SIMULATION_START_DATE": start.replace(" ", "_")}
        write_run(source / f"{run}.nc", variables, attrs, unlimited="Time")
    return {"v": places(RUNS, LEADS)}


@layout(time_from_attr="time:units")
def time_counted_from_the_start(source):
    for run in RUNS:
        variables = {
            "time": number(LEADS, "time", units=f"hours since 2020-01-01 {run:02}:00:00"),
            "v": fields(["time"], run, ("time", LEADS)),
        }
        write_run(source / f"{run}.nc", variables)
    return {"v": places(RUNS, LEADS)}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_field_lands_at_its_run_lead_and_member(name, source, store):
    writer, options = LAYOUTS[name]
    held = writer(source)
    report = vstore.build(source, store, forecasts=True, **options)
    dataset = assert_runs(store, held)
    assert (report.copied_bytes > 0) == (name == "grib_to_netcdf")
    assert any("taken for the start" in note for note in report.notes) == (name == "weatherbench")
    if name == "wrf":
        assert dataset.XLAT.dims == ("y", "x")
    if name == "met_office":
        assert (dataset.v.attrs["height"], dataset.rain.attrs["height"]) == (1.5, 0)
        assert dataset.forecast_period_bnds.dims == ("step", "bnds")


ALONG_THEIR_STARTS = {
    "climate_data_store",
    "thredds_with_two_dimensional_time",
    "ncl",
    "weatherbench",
}


@pytest.mark.parametrize("name", [name for name in LAYOUTS if name != "graphcast"])
def test_without_the_option_the_advice_is_to_give_it(name, source, store):
    writer, options = LAYOUTS[name]
    writer(source)
    report = vstore.build(source, store, dry_run=True)
    assert bool(report.problems) == (name not in ALONG_THEIR_STARTS)
    assert "--forecasts" in str(report)
    # Where only the user can tell that the files are runs, both ways out are named.
    assert ("--on-overlap" in str(report)) == bool(options.keys() - {"time"})
