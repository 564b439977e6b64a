"""Time in the forms that producers write it."""

import numpy as np
import pytest
from support.files import CUBE, HOURS, Var, cube, noise, write
from support.oracle import assert_exact, open_plain, same

import vstore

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
