"""Time in the forms that producers write it."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from support.files import CUBE, HOURS, Var, cube, noise, write
from support.oracle import assert_exact, open_plain, same

import vstore
from vstore.schema.time_units import decode_numbers, parse_units

START = np.datetime64("2010-01-01T00:00", "ns")
HOUR = np.timedelta64(1, "h")


def test_any_name_and_names_that_change(source, store):
    names = ["valid_time", "valid_time", "time"]
    for hour, name in enumerate(names):
        variables = {name: Var((name,), [float(hour)], {"units": HOURS})}
        write(source / f"{hour}.nc", variables | {"v": Var((name, "x"), noise(hour, (1, 3)))})
    vstore.build(source, store)
    dataset = open_plain(store)
    same(dataset.valid_time, START + HOUR * np.arange(3))
    same(dataset.v, np.concatenate([noise(hour, (1, 3)) for hour in range(3)]))


def test_valid_time_wins_over_the_reference_time(source, store):
    for hour in range(2):
        variables = {
            "time": Var((), 0.0, {"units": HOURS, "standard_name": "forecast_reference_time"}),
            "valid_time": Var((), hour + 6.0, {"units": HOURS, "standard_name": "time"}),
            "step": Var((), hour + 6.0, {"units": "hours", "standard_name": "forecast_period"}),
            "v": Var(("x",), noise(hour, 3), {"coordinates": "time step valid_time"}),
        }
        write(source / f"{hour}.nc", variables)
    vstore.build(source, store)
    same(assert_exact(store, source).valid_time, START + HOUR * np.array([6, 7]))


def test_two_likely_times_need_the_option(source, store):
    times = {
        name: Var(("n",), [at, at + 1], {"units": HOURS}) for name, at in (("a", 0.0), ("b", 5.0))
    }
    write(source / "f.nc", times | {"v": Var(("n",), noise(0, 2))})
    with pytest.raises(vstore.VstoreError, match="any of a, b"):
        vstore.build(source, store)
    vstore.build(source, store, time="b")
    same(vstore.Reader(store).times, START + HOUR * np.array([5, 6]))


def test_units_by_option_reach_the_bounds(source, store):
    extra = {
        "time": Var(("time",), [0.0, 1], {"units": "steps", "bounds": "b"}),
        "b": Var(("time", "nv"), [[0.0, 1], [1, 2]]),
    }
    cube(source / "a.nc", [0, 1], extra=extra)
    vstore.build(source, store, time_units=HOURS)
    same(open_plain(store).b, START + HOUR * np.array([[0, 1], [1, 2]]))


@pytest.mark.parametrize(
    "option",
    [{"time_from_name": "%Y%m%d_%H"}, {"time_from_name": "d%y%j-%H"}, {"time_from_attr": "stamp"}],
)
@pytest.mark.parametrize("dims", [("y", "x"), CUBE])
def test_time_from_the_name_or_an_attribute(option, dims, source, store):
    values = noise(0, (3, 4, 5))
    for hour in range(3):
        variables = {"v": Var(dims, values[hour].reshape((1, 4, 5)[-len(dims) :]))}
        name = f"v2017.002_20100101_{hour:02}_d10001-{hour:02}.nc"
        write(source / name, variables, {"stamp": f"2010-01-01 {hour:02}:00:00 UTC"})
    vstore.build(source, store, **option)
    dataset = open_plain(store)
    same(dataset.time, START + HOUR * np.arange(3))
    same(dataset.v, values)


def test_a_name_cannot_time_several_steps(source, store):
    cube(source / "20100101.nc", [0, 1])
    with pytest.raises(vstore.VstoreError, match="holds 2 steps"):
        vstore.build(source, store, time_from_name="%Y%m%d")


def test_float_days_give_whole_hours(source, store):
    days = 58_439 + np.arange(48) / 24
    cube(
        source / "a.nc",
        days,
        extra={"time": Var(("time",), days, {"units": "days since 1850-1-1"})},
    )
    vstore.build(source, store)
    same(open_plain(store).time, START + HOUR * np.arange(48))


def test_nanoseconds_are_kept(source, store):
    ticks = np.array([1, 2, 5], "i8")
    cube(
        source / "a.nc",
        ticks,
        extra={"time": Var(("time",), ticks, {"units": "nanoseconds since 2010-01-01"})},
    )
    cube(source / "b.nc", [1])
    vstore.build(source, store)
    assert_exact(store, source)


def test_trailing_records_without_a_time_are_left_out_and_noted(source, store):
    cube(
        source / "a.nc",
        [0, 1, 2],
        extra={"time": Var(("time",), [0.0, 1, 2], {"units": HOURS}, written=slice(0, 2))},
    )
    assert "trailing records" in vstore.build(source, store).notes[0]
    same(vstore.Reader(store).times, START + HOUR * np.arange(2))


def microseconds(dates):
    return np.asarray(dates, "M8[us]").astype("i8")


@pytest.mark.parametrize(
    "epoch",
    [
        *("2010-03-02 0600", "2010-03-02T063015", "20100302 06:00", "20100302T0600+0100"),
        *("2010-03-02 0600 UTC", "2010-3-2 6:0:0 -6:00", "2010-03-02 +06:00", "2010-03-02-06:00"),
        *("02-MAR-2010 06:00:00", "2 March 2010", "Mar 2, 2010 6:00 PM", "2010-Mar-02", "Mar 2010"),
        *("2010/3/2", "2010.03.02 06:00", "13/3/2010", "3/13/2010"),
    ],
)
def test_reference_dates_are_read_as_xarray_reads_them(epoch):
    units = f"hours since {epoch}"
    expected = xr.coders.CFDatetimeCoder().decode(xr.Variable("t", [0], {"units": units}))
    assert parse_units(units, "standard")[1] == 1000 * microseconds(expected.values[0])


def test_a_decimal_comma_in_a_reference_date():
    """Through pandas 2.2, xarray drops the fraction."""
    comma, point = (f"hours since 2010-03-02 06:00:00{mark}5" for mark in ",.")
    assert parse_units(comma, "standard") == parse_units(point, "standard")


@pytest.mark.parametrize(
    ("units", "expected"),
    [
        ("hours after 2010-03-02 6", "2010-03-02T07"),
        ("weeks @ 2010-03-02", "2010-03-09"),
        ("3 hours since 2010-03-02 06:00:00 1:00", "2010-03-02T08"),
        ("days from 48-1-1", "0048-01-02"),
    ],
)
def test_units_that_only_udunits_reads(units, expected):
    ticks, _ = decode_numbers(np.array([1]), units, "proleptic_gregorian")
    assert ticks[0] == microseconds(expected)


@pytest.mark.parametrize(
    "epoch", ["1/2/2010", "2010-01-01 06:00 CET", "2010-01-01 06:00 UTC+1", "1-JAN-10", "201001"]
)
def test_reference_dates_with_two_readings_are_refused(epoch):
    with pytest.raises(ValueError, match=r"ambiguous|not a date"):
        parse_units(f"hours since {epoch}", "standard")


@given(st.integers(0, 20_000), st.sampled_from([5, 10, 15, 60, 180]), st.integers(1, 200))
def test_float32_times_are_rounded_to_what_they_mean(day, cadence, count):
    minutes = 1440 * day + cadence * np.arange(count)
    ticks, _ = decode_numbers((minutes / 1440).astype("f4"), "days since 1970-01-01", "standard")
    same(ticks, minutes * 60 * 10**6)


@pytest.mark.parametrize("seconds", [[0.25, 0.5], [8_388_601], [1, 62, 3599]])
def test_float32_times_that_are_exact_stay(seconds):
    ticks, _ = decode_numbers(np.array(seconds, "f4"), "seconds since 1970-01-01", "standard")
    same(ticks, np.array(seconds) * 10**6)


@pytest.mark.parametrize(
    ("values", "attrs", "option", "expected"),
    [
        (
            20100131 + np.array([0, 1 / 24]),
            {"units": "day as %Y%m%d.%f"},
            None,
            ["2010-01-31T00", "2010-01-31T01"],
        ),
        ([201001.0, 201002], {"units": "month as %Y%m.%f"}, None, ["2010-01", "2010-02"]),
        ([201012, 201101], {"units": "YYYYMM"}, None, ["2010-12", "2011-01"]),
        ([2010013123, 2010020100], {}, "time", ["2010-01-31T23", "2010-02-01T00"]),
        ([0.0, 1], {"units": "weeks since 2010-01-01"}, None, ["2010-01-01", "2010-01-08"]),
    ],
)
def test_dates_that_xarray_does_not_read(values, attrs, option, expected, source, store):
    bounds = np.c_[values, values]
    extra = {
        "time": Var(("time",), values, attrs | {"bounds": "ends"}),
        "ends": Var(("time", "nv"), bounds),
    }
    cube(source / "a.nc", [0, 1], extra=extra)
    vstore.build(source, store, time=option)
    dataset = open_plain(store)
    same(dataset.time, np.array(expected, "M8[ns]"))
    same(dataset.ends, bounds)


@pytest.mark.parametrize("values", [[200101, 200102], [1501011200, 1501011201], [20100132, 1]])
def test_numbers_that_only_look_like_dates_are_refused(values, source, store):
    cube(source / "a.nc", [0, 1], extra={"time": Var(("time",), values)})
    with pytest.raises(vstore.VstoreError, match="No usable time"):
        vstore.build(source, store, time="time")


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("rival", ["looks", "y"])
def test_an_image_is_dated_by_its_own_time(rival, named, source, store):
    marks = {"units": HOURS, "standard_name": "time", "axis": "T"}
    for hour in range(2):
        variables = {
            "y": Var(("y",), np.arange(4.0), {"axis": "Y"}),
            "image": Var(("y", "x"), noise(hour, (4, 5)), {"coordinates": "t"} if named else {}),
            "t": Var((), float(hour), marks),
            "seen": Var((rival,), np.arange(4) / 8, marks),
            "quality": Var((rival,), np.arange(4), {"coordinates": "seen"}),
        }
        write(source / f"{hour}.nc", variables)
    vstore.build(source, store)
    window = vstore.Reader(store, "image").read()
    same(window.times, START + HOUR * np.arange(2))
    same(window["image"], np.stack([noise(hour, (4, 5)) for hour in range(2)]))
