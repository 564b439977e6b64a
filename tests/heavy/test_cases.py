"""What real archives look like, and must build exactly with no option."""

import zlib

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
from support.files import CUBE, HOURS, Var, axes, cube, deflated, noise, write
from support.oracle import assert_exact, open_file, open_plain, plain_session, same

import vstore

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def pair(source, first=None, second=None, length=6):
    """Two files that follow each other; each gets its own keywords."""
    for number, keywords in enumerate((first, second if second is not None else first)):
        cube(source / f"{number}.nc", np.arange(length) + number * length, **(keywords or {}))


def packed(scale, offset, **more):
    attrs = {"scale_factor": scale, "add_offset": offset, "_FillValue": 7}
    return {"dtype": "i2", "attrs": attrs, **more}


@case
def packing_differs(source):
    pair(source, packed(0.01, 270.0), packed(0.013, 288.0))


@case
def float32_packing_differs(source):
    pair(source, packed(np.float32(0.01), np.float32(270)), packed(np.float32(0.3), np.float32(1)))


@case
def one_file_is_not_packed(source):
    pair(source, packed(0.01, 270.0), {"dtype": "f8"})


@case
def fill_value_differs(source):
    for number, fill in enumerate([-9999.0, np.nan, 1e20]):
        values = noise(number, (4, 4, 5))
        values[1, 2] = fill
        extra = {"v": Var(CUBE, values, {"_FillValue": fill})}
        cube(source / f"{number}.nc", np.arange(4) + 4 * number, extra=extra)


@case
def one_files_fill_is_anothers_value(source):
    for number, fill in enumerate([5, 5, 9]):
        values = np.arange(80, dtype="i2").reshape(4, 4, 5)
        extra = {"v": Var(CUBE, values, {"_FillValue": fill})}
        cube(source / f"{number}.nc", np.arange(4) + 4 * number, extra=extra)


@case
def time_chunk_does_not_divide_the_file(source):
    for number, (start, days) in enumerate([(0, 31), (31, 28), (59, 31)]):
        cube(source / f"{number}.nc", np.arange(days) + start, create=deflated(10, 3, 3))


@case
def time_units_differ_also_for_bounds(source):
    for number, (units, size) in enumerate([(HOURS, 1), ("days since 2010-01-02", 1 / 24)]):
        times = np.arange(4) * 6 * size
        extra = {
            "time": Var(("time",), times, {"units": units, "bounds": "time_bnds"}),
            "time_bnds": Var(("time", "nv"), np.stack([times, times + 6 * size], 1)),
            "issued": Var(CUBE, np.full((4, 4, 5), 3.0), {"units": units}),
        }
        cube(source / f"{number}.nc", times, extra=extra)


@case
def narrow_time_types_with_distant_epochs(source):
    for number, (dtype, units, times) in enumerate([
        ("i4", "seconds since 1950-01-01", [0, 3600]),
        ("i4", "seconds since 2024-01-01", [0, 3600]),
        ("f4", "days since 2024-06-01", [0, 1]),
        ("f4", "minutes since 2024-07-01", [0, 5]),
    ]):  # fmt: skip
        extra = {"time": Var(("time",), np.array(times, dtype), {"units": units})}
        cube(source / f"{number}.nc", times, extra=extra)


@case
def variable_missing_from_some_files(source):
    extra = {name: Var(CUBE, noise(name, (6, 4, 5), name)) for name in ("f4", "i2", "i1")}
    pair(source, {"extra": extra}, {})


def replace_with_hdf5(path, make):
    """Swap `v` for a dataset that only h5py can write."""
    with h5py.File(path, "r+") as file:
        dataset = make(file, noise(path.name, (6, 4, 5)))
        for axis, dim in enumerate(CUBE):
            dataset.dims[axis].attach_scale(file[dim])


def hdf5_pair(source, make):
    pair(source, {"extra": {"v": None}, "unlimited": None})
    for path in source.iterdir():
        replace_with_hdf5(path, make)


@case
def compact_layout(source):
    def compact(file, values):
        properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        properties.set_layout(h5py.h5d.COMPACT)
        return file.create_dataset("v", data=values, dcpl=properties)

    hdf5_pair(source, compact)


@case
def filter_mask_skips_a_filter(source):
    def masked(file, values):
        dataset = file.create_dataset(
            "v", data=values, chunks=(1, 4, 5), compression=4, shuffle=True
        )
        dataset.id.write_direct_chunk((2, 0, 0), zlib.compress(values[2].tobytes()), filter_mask=1)
        return dataset

    hdf5_pair(source, masked)


@case
def scale_offset_filter(source):
    hdf5_pair(source, lambda file, values: file.create_dataset("v", data=values, scaleoffset=2))


@case
def unwritten_chunks_that_read_as_zero(source):
    def sparse(file, values):
        dataset = file.create_dataset("v", values.shape, "f4", chunks=(1, 4, 5), compression=4)
        dataset[:2] = values[:2]
        return dataset

    hdf5_pair(source, sparse)


@case
def dimension_order_differs(source):
    turned = {"v": Var(("time", "x", "y"), noise(1, (6, 4, 4)))}
    pair(source, {"shape": (4, 4)}, {"shape": (4, 4), "extra": turned})


@case
def scalars_and_2d_coordinates(source):
    extra = {
        "crs": Var((), np.int32(0), {"grid_mapping_name": "latitude_longitude"}),
        "height": Var((), 2.0),
        "lat": Var(("y", "x"), noise("lat", (4, 5), "f8")),
    }
    pair(source, {"extra": extra, "attrs": {"coordinates": "height lat", "grid_mapping": "crs"}})


@case
def names_do_not_sort_in_time_order(source):
    for name, start in (("a", 12), ("b", 0), ("c", 6)):
        cube(source / f"{name}.nc", np.arange(6) + start)


@case
def steps_run_backwards_and_interleave(source):
    cube(source / "a.nc", [6, 4, 2, 0], create=deflated(1, 4, 5))
    cube(source / "b.nc", [1, 3, 5, 7], create=deflated(2, 4, 5))


def months(source, **file):
    for number, (start, days) in enumerate([(0, 31), (31, 28), (59, 31), (90, 30)]):
        cube(source / f"{number}.nc", np.arange(days) + start, unlimited=None, **file)


@case
def contiguous_months(source):
    months(source)


@case
def fixed_size_netcdf3_months(source):
    months(source, format="NETCDF3_CLASSIC")


for label, one, other in [
    ("chunk_shape", {"create": deflated(1, 4, 5)}, {"create": deflated(3, 2, 2)}),
    ("shuffle", {"create": deflated(1, 4, 5)}, {"create": deflated(1, 4, 5, shuffle=False)}),
    ("deflate_level", {"create": deflated(1, 4, 5)}, {"create": deflated(1, 4, 5, complevel=9)}),
    ("byte_order", {"dtype": "<f4"}, {"dtype": ">f4"}),
    ("float_type", {"dtype": "f4"}, {"dtype": "f8"}),
    ("integer_type", {"dtype": "i2"}, {"dtype": "u4"}),
    ("file_format", {"format": "NETCDF3_64BIT_OFFSET"}, {"create": deflated(1, 4, 5)}),
]:
    CASES[f"{label}_differs"] = lambda source, one=one, other=other: pair(source, one, other)

BIG = {"shape": (32, 32), "dtype": "i4"}
for label, keywords in {
    "bzip2": {"create": {"compression": "bzip2"}},
    "szip": {"create": {"compression": "szip", "chunksizes": (1, 32, 32)}, **BIG},
    "zstd": {"create": {"compression": "zstd"}},
    "blosc": {"create": {"compression": "blosc_lz4", "chunksizes": (2, 32, 32)}, **BIG},
    "fletcher32_on_float32": {"create": deflated(1, 4, 5, fletcher32=True)},
    "fletcher32_on_float64": {"create": deflated(1, 4, 5, fletcher32=True), "dtype": "f8"},
    "big_endian": {"dtype": ">f4", "create": deflated(2, 4, 5)},
    "cdf5": {"format": "NETCDF3_64BIT_DATA", "dtype": "u2"},
    "missing_value": {"dtype": "i2", "attrs": {"missing_value": np.array([3, 4], "i2")}},
    "odd_attributes": {
        "attrs": {"nan": np.nan, "inf": [1, np.inf], "by": "Müller".encode("latin-1")}
    },
    "infinite_fill": {"attrs": {"_FillValue": -np.inf}},
    "large_shuffled_chunks": {"shape": (300, 200), "create": deflated(1, 300, 200)},
}.items():
    CASES[label] = lambda source, keywords=keywords: pair(source, keywords)


@case
def unsigned(source):
    values = np.arange(-60, 60, dtype="i1").reshape(6, 4, 5)
    attrs = {"_Unsigned": "true", "_FillValue": -1, "scale_factor": 0.5}
    pair(source, {"format": "NETCDF3_CLASSIC", "extra": {"v": Var(CUBE, values, attrs)}})


@case
def unwritten_chunks_and_trailing_records(source):
    extra = {
        name: Var(CUBE, noise(name, (6, 4, 5), dtype), attrs, deflated(steps, 4, 5), slice(0, 3))
        for name, dtype, attrs, steps in [
            ("v", "f4", {}, 1),
            ("filled", "f4", {"_FillValue": -1.0}, 2),
            ("count", "i4", {}, 1),
            ("flagged", "f4", {"missing_value": np.float32(-1)}, 2),
        ]
    }
    pair(source, {"extra": extra | {"never": Var(CUBE, noise(0, (6, 4, 5)), written=None)}})


@case
def default_fill_among_written_values(source):
    def holed(dtype):
        values = noise(dtype, (6, 4, 5), dtype)
        values[2, 1] = netCDF4.default_fillvals[dtype]
        return Var(CUBE, values)

    whole = {dtype: Var(CUBE, noise(1, (6, 4, 5), dtype)) for dtype in ("f4", "i2")}
    pair(source, {"extra": whole}, {"extra": {dtype: holed(dtype) for dtype in whole}})


@case
def file_with_no_steps(source):
    pair(source)
    cube(source / "empty.nc", [])


@case
def odd_paths(source):
    names = ["a b", "a#b", "a?b", "a%b", "a%20b", "a:b", "a[b]", "größe", "a+b&c"]
    for number, name in enumerate(names):
        cube(
            source / name / f"{name}.nc",
            [number],
            format=("NETCDF4", "NETCDF3_CLASSIC")[number % 2],
        )


@case
def one_step_with_scalar_time(source):
    for hour in range(3):
        extra = {
            "time": Var((), float(hour), {"units": HOURS}),
            "v": Var(("y", "x"), noise(hour, (4, 5)), {"coordinates": "time"}),
            "constant": Var(("y", "x"), noise(0, (4, 5))),
        }
        cube(source / f"{hour}.nc", [hour], extra=extra, unlimited=None)


@case
def one_step_whose_data_lacks_the_time_dimension(source):
    for hour in range(3):
        cube(source / f"{hour}.nc", [hour], extra={"v": Var(("y", "x"), noise(hour, (4, 5)))})


@case
def static_variable_that_differs(source):
    one, other = ({"extra": {"mask": Var(("y", "x"), noise(n, (4, 5)))}} for n in range(2))
    pair(source, one, other)


@case
def one_variable_per_file(source):
    for name, starts, length in (("a", (0, 6), 6), ("b", (0, 4, 8), 4)):
        for start in starts:
            times = np.arange(length) + float(start)
            extra = {
                "time": Var(("time",), times, {"units": HOURS, "bounds": "time_bnds"}),
                "time_bnds": Var(("time", "nv"), np.stack([times, times + 1], 1)),
                "v": None,
                name: Var(CUBE, noise((name, start), (length, 4, 5))),
            }
            cube(source / f"{name}{start}.nc", times, extra=extra)


@case
def strings_along_time(source):
    def labels(width):
        texts = np.array([f"{n}ä" * width for n in range(6)], object)
        chars = np.array([f"{n}" * width for n in range(6)], "S").view("S1").reshape(6, width)
        return {"label": Var(("time",), texts), "code": Var(("time", f"string{width}"), chars)}

    pair(source, {"extra": labels(2)}, {"extra": labels(5)})


@case
def time_is_not_the_first_axis(source):
    extra = {
        "v": Var(("y", "time", "x"), noise(0, (4, 6, 5)), create=deflated(2, 3, 5)),
        "last": Var(("y", "x", "time"), noise(1, (4, 5, 6))),
        "ensemble": Var(("member", "time", "point"), noise(2, (3, 6, 300))),
    }
    pair(source, {"extra": extra, "unlimited": None})


for label, units, calendar in [
    ("calendar_360_day", "days since 2000-02-25", "360_day"),
    ("calendar_noleap", "days since 2000-02-25", "noleap"),
    ("calendar_all_leap", "days since 2001-02-25", "366_day"),
    ("calendar_julian", "days since 1900-02-25", "julian"),
    ("dates_past_2262", "days since 2262-04-05", "standard"),
    ("dates_across_the_reform", "days since 1582-10-01", "standard"),
    ("epoch_in_year_one", "days since 0001-01-01", "noleap"),
    ("epoch_with_time_zone", "hours since 2000-01-01 06:00:00 +02:00", "standard"),
]:

    def dated(source, units=units, calendar=calendar):
        for number in range(2):
            times = np.arange(6.0) + 8 * number
            cube(source / f"{number}.nc", times, extra=axes(times, units=units, calendar=calendar))

    CASES[label] = dated


@case
def calendars_and_units_spelled_differently(source):
    for number, (calendar, units) in enumerate([("gregorian", "kg m-2"), ("Standard", "kg/m^2")]):
        times = np.arange(3.0) + 3 * number
        extra = axes(times, calendar=calendar)
        cube(source / f"{number}.nc", times, attrs={"units": units}, extra=extra)


@case
def tiny_steps(source):
    series = {"series": Var(("time",), noise(0, 120, "f8"))}
    pair(source, {"extra": series, "unlimited": None}, length=120)


@pytest.mark.parametrize("misfits", ["auto", "segment"])
@pytest.mark.parametrize("name", CASES)
def test_builds_exactly(name, misfits, source, store):
    CASES[name](source)
    vstore.build(source, store, misfits=misfits)
    assert_exact(store, source)


@pytest.mark.parametrize(
    "name",
    [
        *("contiguous_months", "fixed_size_netcdf3_months", "deflate_level_differs", "bzip2"),
        *("zstd", "blosc", "big_endian", "cdf5", "unsigned", "odd_attributes"),
        *("one_variable_per_file", "one_step_with_scalar_time", "static_variable_that_differs"),
        *("fletcher32_on_float32", "default_fill_among_written_values", "tiny_steps"),
    ],
)
def test_copies_nothing_that_fits(name, source, store):
    CASES[name](source)
    report = vstore.build(source, store)
    assert report.copied_bytes == 0
    assert report.virtual_bytes > 0


def test_uncompressed_data_has_a_reference_for_each_step(source, store):
    time_is_not_the_first_axis(source)
    months(source / "months")
    chunks = {v.name: v.chunks for v in vstore.build(source, store, exclude="months").variables}
    assert chunks["ensemble"] == [1, 1, 300]
    report = vstore.build(source / "months", store.with_name("months"))
    assert next(v.chunks for v in report.variables if v.name == "v") == [1, 4, 5]


def test_static_variables_are_stored_once(source, store):
    scalars_and_2d_coordinates(source)
    vstore.build(source, store)
    dataset = open_plain(store)
    assert (dataset.crs.dims, dataset.height.dims, dataset.lat.dims) == ((), (), ("y", "x"))


def test_every_data_variable_of_one_step_files_gains_time(source, store):
    one_step_with_scalar_time(source)
    vstore.build(source, store)
    assert open_plain(store).constant.dims == CUBE


def test_grid_mapping_is_compared_by_its_attributes(source, store):
    one, other = ({"extra": {"crs": Var((), n, {"grid_mapping_name": "a"})}} for n in (1.0, 2.0))
    pair(source, one, other)
    vstore.build(source, store)
    assert open_plain(store).crs.dims == ()


def test_latin1_and_non_finite_attributes_survive(source, store):
    CASES["odd_attributes"](source)
    vstore.build(source, store)
    assert open_plain(store).v.attrs == {"nan": "NaN", "inf": [1, "Infinity"], "by": "Müller"}


def test_coordinates_may_differ_by_float32_rounding(source, store):
    rounded = (np.arange(5) * 0.1 + 5).astype("f4")
    off_by_one_ulp = np.nextafter(rounded, np.float32(9))
    for number, x in enumerate([rounded.astype("f8").round(1), rounded, off_by_one_ulp]):
        cube(source / f"{number}.nc", [number], extra={"x": Var(("x",), x)})
    vstore.build(source, store)
    same(assert_exact(store, source, skip=["x"]).x, open_file(source / "0.nc").x)


def test_symlinked_files_and_folders(source, store, tmp_path):
    files = [cube(tmp_path / "real" / f"{n}" / "f.nc", [n]) for n in range(2)]
    (source / "file.nc").symlink_to(files[0])
    (source / "folder").symlink_to(files[1].parent)
    (source / "loop").symlink_to(source)
    vstore.build(source, store)
    assert_exact(store, files)


def test_files_are_known_by_content_and_others_are_counted(source, store):
    files = [cube(source / "202101.DOMAIN1", [0]), cube(source / "b.grd", [1])]
    for name in ("README", "sums.md5", ".hidden.nc", "b.grd~"):
        (source / name).write_bytes(
            b"text" if name in ("README", "sums.md5") else files[1].read_bytes()
        )
    report = vstore.build(source, store)
    assert (report.files, report.passed_over) == (2, 4)
    assert_exact(store, files)


def grouped(source):
    for number in range(2):
        variables = {f"data/{k}": v for k, v in axes(np.arange(3.0) + 3 * number).items()}
        variables["data/v"] = Var(CUBE, noise(number, (3, 4, 5)))
        variables["data/child/w"] = Var(CUBE, noise(-number - 1, (3, 4, 5)))
        write(source / f"{number}.nc", variables)


def test_data_only_in_groups(source, store):
    grouped(source)
    vstore.build(source, store)
    dataset = assert_exact(store, source, group="data")
    child = assert_exact(
        store, source, group="data/child", times=lambda p, _: open_file(p, "data").time
    )
    for tree in (
        xr.open_datatree(plain_session(store).store, engine="zarr"),
        xr.open_datatree(store, engine="vstore"),
    ):
        same(tree["data/v"], dataset.v)
        same(tree["data/child/w"], child.w)
    assert vstore.Reader(store).variables == ["v"]


def test_group_option_makes_the_group_the_root(source, store):
    grouped(source)
    vstore.build(source, store, group="/data/child")
    expected = np.concatenate([open_file(source / f"{n}.nc", "data/child").w for n in range(2)])
    dataset = open_plain(store)
    assert set(dataset.variables) == {"w", "time", "y", "x"}
    same(dataset.w, expected)
    same(vstore.Reader(store, group="data/child").read()["w"], expected)


def test_integers_without_a_fill_value_stay_integers(source, store):
    huge = {"v": Var(CUBE, noise(0, (6, 4, 5), "i8") + 2**60)}
    pair(source, {"extra": huge})
    vstore.build(source, store)
    assert assert_exact(store, source).v.dtype == "i8"
