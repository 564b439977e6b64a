"""Differences between files that mean nothing, beside those that do."""

import netCDF4
import numpy as np
import pytest
from support.files import CUBE, HOURS, Var, axes, cube, deflated, noise, write
from support.oracle import assert_exact, open_file, open_plain, same

import vstore

FIELD = noise("field", (4, 5))


def pair(source, make, **shared):
    """Two files of two steps; `make` gives the other variables of each."""
    return [cube(source / f"{n}.nc", [2 * n, 2 * n + 1], extra=make(n), **shared) for n in range(2)]


def problems(source, store, **options):
    return vstore.build(source, store, dry_run=True, **options).problems


@pytest.mark.parametrize(
    "side",
    [
        lambda n: Var((), np.array(["0001", "0005"], object)[n]),
        lambda n: Var(("time",), np.array([["0001"] * 2, ["0001", "0005"]], object)[n]),
        lambda n: Var((), 6 * n, {"units": HOURS, "standard_name": "forecast_reference_time"}),
        lambda n: Var((), n, {"standard_name": "realization"}),
        lambda n: Var(("y", "x"), FIELD + n, {"long_name": "cell area"}),
    ],
)
def test_a_side_coordinate_that_differs_gains_time(side, source, store):
    pair(source, lambda n: {"side": side(n)}, attrs={"coordinates": "side"})
    vstore.build(source, store)
    assert assert_exact(store, source).side.dims[0] == "time"


@pytest.mark.parametrize(
    "side",
    [
        lambda n: Var((), np.array([1, "0005"], object)[n]),
        lambda n: Var(("k",), np.arange(2 + n)),
        lambda n: Var((), 1.0, {"units": ["m", "K"][n]}),
    ],
)
def test_a_side_coordinate_that_no_array_holds_is_left_out(side, source, store):
    pair(source, lambda n: {"side": side(n)}, attrs={"coordinates": "side"})
    assert "Left out: side" in str(vstore.build(source, store))
    assert "side" not in assert_exact(store, source, skip=["side"]).variables


def test_expver_is_a_scalar_in_one_file_and_along_time_in_another(source, store):
    versions = [
        Var((), np.array("0001", object)),
        Var(("time",), np.array(["0001", "0005"], object)),
    ]
    pair(source, lambda n: {"expver": versions[n]}, attrs={"coordinates": "expver"})
    vstore.build(source, store)
    same(assert_exact(store, source).expver, ["0001", "0001", "0001", "0005"])


def test_bounds_of_the_grid_may_be_renamed_or_lacking(source, store):
    ends = np.add.outer(axes([])["x"].values, [-0.05, 0.05])
    for n, dim in enumerate(["bnds", "nv", "bnds", None]):
        x = Var(("x",), axes([])["x"].values, {"bounds": "x_bnds"} if dim else {})
        cube(source / f"{n}.nc", [n], extra={"x": x, "x_bnds": dim and Var(("x", dim), ends)})
    vstore.build(source, store)
    bounds = assert_exact(store, source, skip=["x_bnds"]).x_bnds
    assert bounds.dims == ("x", "bnds")
    same(bounds, ends)


def test_bounds_and_their_dimension_never_stop_a_build(source, store):
    def make(n):
        x = Var(("x",), axes([])["x"].values, {"bounds": "x_bnds"})
        ends = Var(("x", "nv"), noise(n, (5, 2)), {"units": "degrees_east"})
        return {"x": x, "x_bnds": ends, "nv": Var(("nv",), np.arange(2) + n)}

    pair(source, make)
    assert "Left out: nv" in str(vstore.build(source, store))
    assert assert_exact(store, source, skip=["nv"]).x_bnds.dims == ("time", "x", "nv")


def test_a_large_side_coordinate_is_not_copied_for_every_step(source, store):
    for n in range(2):
        extra = {"area": Var(("cell",), noise(n, 100_000))}
        cube(
            source / f"{n}.nc", np.arange(100) + 100 * n, attrs={"coordinates": "area"}, extra=extra
        )
    assert "Left out: area" in str(vstore.build(source, store))
    assert "area" not in vstore.open_dataset(store).variables


def test_each_variable_keeps_its_own_height_but_cannot_change_it(source, store):
    def file(name, hour, height):
        field = Var(CUBE, noise(name, (1, 4, 5)), {"coordinates": "height"})
        extra = {"v": None, name: field, "height": Var((), height, {"units": "m"})}
        cube(source / f"{name}{hour}.nc", [hour], extra=extra)

    for name, height in (("tas", 2.0), ("uas", 10.0)):
        file(name, 0, height)
        file(name, 1, height)
    vstore.build(source, store)
    dataset = assert_exact(store, source, skip=["height"])
    assert (dataset.tas.attrs["height"], dataset.uas.attrs["height"]) == (2, 10)
    file("tas", 2, 10.0)
    assert [(p.file, p.variable) for p in problems(source, store)] == [("tas2.nc", "height")]


@pytest.mark.parametrize(
    ("a", "b", "is_same"),
    [
        ("kg m-2 s-1", "kg/m2/s", True),
        ("m s**-1", "meter second-1", True),
        ("W m-2", "J s-1 m-2", True),
        ("deg C", "degree_Celsius", True),
        ("hPa", "mb", True),
        ("(0 - 1)", "1", True),
        ("mm/hr", "mm h-1", True),
        ("kg kg-1", "1", True),
        ("Pa", "hPa", False),
        ("mm", "kg m-2", False),
        ("%", "1", False),
        ("g kg-1", "kg kg-1", False),
        ("ms-1", "m s-1", False),
        ("mm", "Mm", False),
        ("dBZ", "dB", False),
    ],
)
def test_units_are_compared_by_their_meaning(a, b, is_same, source, store):
    for n, units in enumerate((a, b)):
        cube(source / f"{n}.nc", [n], attrs={"units": units})
    assert [p.cause for p in problems(source, store)] == ([] if is_same else ["Units differ"])


@pytest.mark.parametrize(
    ("key", "a", "b", "is_same"),
    [
        ("GeoTransform", "0 2.5 0 50 0 -2.5", "0.0, 2.5, 0.0, 5e1, 0.0, -2.5 ", True),
        ("GeoTransform", "0 2.5 0 50 0 -2.5", "0 2.5 0 52.5 0 -2.5", False),
        ("proj4", "+proj=stere +lat_0=90", "+lat_0=90.0 +proj=stere", True),
        ("proj4", "+lat_0=90 +lon_0=10", "+lat_0=10 +lon_0=90", False),
        ("standard_parallel", np.float32(60.1), 60.1, True),
    ],
)
def test_grid_mappings_are_compared_by_their_meaning(key, a, b, is_same, source, store):
    pair(source, lambda n: {"crs": Var((), n, {"grid_mapping_name": "a", key: (a, b)[n]})})
    assert [p.cause for p in problems(source, store)] == ([] if is_same else ["Grids differ"])


@pytest.mark.parametrize("dims", [(), ("time",), CUBE])
@pytest.mark.parametrize("misfits", ["copy", "segment"])
def test_durations_in_other_units_are_converted(dims, misfits, source, store):
    numbers = noise(0, (2, 4, 5), "i8")[(slice(None),) * len(dims) + (0,) * (3 - len(dims))]
    marks = [{"units": units, "dtype": "timedelta64[ns]"} for units in ("days", "hours")]
    pair(source, lambda n: {"age": Var(dims, numbers, marks[n])})
    vstore.build(source, store, misfits=misfits)
    assert assert_exact(store, source).age.dtype.kind == "m"


def test_durations_that_are_plain_numbers_get_the_finest_unit(source, store):
    sun = noise(0, (2, 4, 5))
    pair(source, lambda n: {"sun": Var(CUBE, sun, {"units": ["h", "s"][n]})})
    vstore.build(source, store)
    found = vstore.open_dataset(store, decode_timedelta=False).sun
    assert found.units == "seconds"
    same(found, np.concatenate([sun.astype("f8") * 3600, sun]))


def test_a_file_without_time_gives_fixed_fields_on_the_same_grid(source, store):
    pair(source, lambda n: {})
    grid = {name: v for name, v in axes([]).items() if name != "time"}
    write(source / "orog.nc", grid | {"orog": Var(CUBE[1:], FIELD)})
    assert "Fixed fields come from 1 file" in str(vstore.build(source, store))
    same(vstore.Reader(store).static("orog"), FIELD)
    write(source / "orog.nc", grid | {"orog": Var(CUBE[1:], FIELD), "x": Var(("x",), np.arange(5))})
    assert [(p.file, p.cause) for p in problems(source, store)] == [("orog.nc", "Grids differ")]


def test_a_field_that_lost_its_time_is_not_taken_for_fixed(source, store):
    pair(source, lambda n: {})
    write(source / "lost.nc", {"v": Var(CUBE[1:], FIELD)})
    assert [(p.file, p.cause) for p in problems(source, store)] == [
        ("lost.nc", "No usable time was found")
    ]


def test_the_date_of_a_static_field_stays_off_the_axis(source, store):
    files = pair(source, lambda n: {})
    cube(source / "z.nc", [-9000], extra={"v": None, "z": Var(CUBE, FIELD[None])})
    vstore.build(source, store, static="z")
    same(assert_exact(store, files).z, FIELD)


def test_a_static_field_must_be_the_same_at_every_step(source, store):
    pair(source, lambda n: {"z": Var(CUBE, [FIELD, FIELD])})
    vstore.build(source, store, static="z")
    same(assert_exact(store, source, skip=["z"]).z, FIELD)
    cube(source / "2.nc", [4, 5], extra={"z": Var(CUBE, [FIELD, FIELD + 1])})
    assert [(p.file, p.cause) for p in problems(source, store)] == [("2.nc", "Fixed fields differ")]


@pytest.mark.parametrize("dtype", ["u1", "i1"])
@pytest.mark.parametrize("misfits", ["copy", "segment"])
def test_written_default_fills_of_bytes_stay_numbers(dtype, misfits, source, store):
    default = netCDF4.default_fillvals[dtype]
    for n, written in enumerate([slice(0, 1), ...]):
        v = Var(
            CUBE, np.full((2, 4, 5), default if n else 7, dtype), {}, deflated(1, 4, 5), written
        )
        cube(source / f"{n}.nc", [2 * n, 2 * n + 1], extra={"v": v})
    vstore.build(source, store, misfits=misfits)
    same(vstore.Reader(store).read()["v"][[0, 2, 3], 0, 0], [7, default, default])


def test_the_report_names_dropped_steps_and_hidden_variables(source, store):
    for n in range(2):
        cube(source / f"{n}.nc", np.arange(3) + 2 * n, dtype="i2", attrs={"scale_factor": 1.0 + n})
    text = " ".join(vstore.build(source, store, on_overlap="last", misfits="segment").notes)
    assert "dropped 1 repeated step of 1 file, such as 2010-01-01T02:00 in 0.nc" in text
    assert "xr.open_zarr does not show v," in text
    assert "v" not in open_plain(store)


def test_chosen_variables_keep_the_terms_of_their_levels(source, store):
    terms = {"formula_terms": "ap: hyam b: hybm ps: aps", "bounds": "lev_bnds"}
    extra = {
        "v": Var(("time", "lev", "y", "x"), noise(0, (1, 2, 4, 5))),
        "lev": Var(("lev",), [1, 2], terms),
        "lev_bnds": Var(("lev", "nv"), np.ones((2, 2)), {"formula_terms": "ap: hyai"}),
        **{name: Var(("lev",), noise(name, 2)) for name in ("hyam", "hybm", "hyai", "b")},
        **{name: Var(CUBE, noise(name, (1, 4, 5))) for name in ("aps", "ps")},
    }
    cube(source / "a.nc", [0], extra=extra)
    vstore.build(source, store, variables="v")
    assert {"b", "ps"}.isdisjoint(assert_exact(store, source, skip=["b", "ps"]).variables)


def test_chosen_variables_bring_their_own_time_dimension(source, store):
    for n in range(2):
        extra = {
            "time1": Var(("time1",), [2.0 * n + 1], {"units": HOURS}),
            "rain": Var(("time1", "y", "x"), noise(n, (1, 4, 5))),
        }
        cube(source / f"{n}.nc", [2 * n, 2 * n + 1], extra=extra)
    vstore.build(source, store, variables="rain")
    files = [open_file(path) for path in sorted(source.iterdir())]
    window = vstore.Reader(store).read()
    same(window.times, np.concatenate([file.time1 for file in files]))
    same(window["rain"], np.concatenate([file.rain for file in files]))
