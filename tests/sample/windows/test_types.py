"""Every type of variable comes from a Reader as from `open_dataset`, and as from the files."""

import copy
import pickle

import numpy as np
import pytest
import xarray as xr
from support.marked import GLOBE, marked, stamps, store_of
from support.oracle import open_file, same

import vstore

CUBE = ("time", *GLOBE)
PACKED = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 250.0, "_FillValue": -32767}


def typed(hours):
    n = np.arange(len(hours) * 40).reshape(-1, 5, 8) + 7 * hours[0]
    lacks = n % 9 == 0
    nanoseconds = np.datetime64("2021-03-04T05:06:07.123456789") + n.astype("m8[ns]")
    texts = np.array([f"ä {hour}" for hour in hours], object)
    fields = {
        "duration": (n.astype("m8[s]"), {}),
        "duration_nat": (np.where(lacks, np.timedelta64("NaT", "h"), n.astype("m8[h]")), {}),
        "duration_ns": ((2**53 + n).astype("m8[ns]"), {}),
        "flag": (lacks, {}),
        "date": (stamps(n), {"units": "hours since 2000-01-01"}),
        "date_ns": (nanoseconds, {"units": "nanoseconds since 1970-01-01"}),
        "date_nat": (
            np.where(lacks, np.datetime64("NaT", "ns"), nanoseconds),
            {"units": "nanoseconds since 1970-01-01", "_FillValue": -1, "dtype": "i8"},
        ),
        "date_nan": (
            np.where(lacks, np.datetime64("NaT", "ns"), stamps(n)),
            {"units": "hours since 2000-01-01", "dtype": "f8"},
        ),
        "i1": ((n % 256 - 128).astype("i1"), {}),
        "u1": ((255 - n % 256).astype("u1"), {}),
        "u2": ((65534 - n).astype("u2"), {}),
        "u4": ((2**32 - 2 - n).astype("u4"), {}),
        "i8": (2**62 + n, {}),
        "u8": (np.uint64(2**63) + n.astype("u8"), {}),
        "masked": (np.where(lacks, np.nan, n), {"dtype": "i4", "_FillValue": -1}),
        "unsigned": (
            np.where(lacks, np.nan, 130 + n % 100),
            {"dtype": "i1", "_Unsigned": "true", "_FillValue": -1},
        ),
        "packed": (np.where(lacks, np.nan, 250 + n / 7), PACKED),
        "f8": (1e9 + n / 3, {}),
    }
    dataset = marked(hours)
    for name, (values, encoding) in fields.items():
        dataset[name] = xr.Variable(CUBE, values, {"long_name": name}, dict(encoding))
    dataset["time_last"] = dataset.date.transpose(..., "time")
    dataset["text"] = "time", texts
    dataset["characters"] = xr.Variable("time", texts, encoding={"dtype": "S1"})
    dataset["bytes"] = "time", np.array([b"ab"] * len(hours), "S2")
    dataset["land"] = tuple(GLOBE), np.arange(40).reshape(5, 8) % 3 == 0
    dataset["founded"] = "lon", stamps(np.arange(8))
    dataset["zone"] = "lat", np.array(list("abcde"), object)
    return dataset


NAMES = [name for name, variable in typed([0]).items() if "time" in variable.dims]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """Hours 0 to 6, without 3."""
    return store_of(tmp_path_factory.mktemp("whole"), typed([0, 1, 2]), typed([4, 5, 6]))


@pytest.fixture(scope="module")
def holed(tmp_path_factory):
    """At hour 3, only `a`."""
    files = typed([0, 1, 2]), marked([3]), typed([4, 5, 6])
    return store_of(tmp_path_factory.mktemp("holed"), *files)


@pytest.fixture(scope="module")
def files(whole):
    parts = [open_file(path) for path in sorted((whole.parent / "source").iterdir())]
    return xr.concat(parts, "time", data_vars="minimal").transpose("time", ...)


@pytest.fixture(scope="module")
def read(whole):
    return vstore.Reader(whole, NAMES).read(), vstore.open_dataset(whole).load()


def is_missing(values):
    values = np.asarray(values).ravel()
    return all(value != value or value in ("", b"") for value in values.astype(object)) or bool(
        xr.Variable("n", values).isnull().all()
    )


@pytest.mark.parametrize("name", NAMES)
def test_values_and_dtype(name, read, files):
    window, dataset = read
    for found in (window[name], dataset[name].transpose("time", ...).values):
        same(found, files[name])
        if files[name].dtype.kind not in "OU":
            assert found.dtype == files[name].dtype
    assert window[name].dtype == dataset[name].dtype


def test_sizes_and_types_are_told_before_reading(whole):
    reader = vstore.Reader(whole, NAMES)
    windows = reader.windows(2)
    assert windows.nbytes == sum(values.nbytes for window in windows for values in window.values())
    for line in (
        "date(time, lat=5, lon=8) datetime64",
        "flag(time, lat=5, lon=8) bool",
        "bytes(time)",
    ):
        assert line in repr(reader)
    with pytest.raises(vstore.UsageError, match="land is static"):
        vstore.Reader(whole, "land")


def test_static_variables(whole, files):
    reader = vstore.Reader(whole)
    for name in ("land", "founded", "zone"):
        same(reader.static(name), files[name])
        assert reader.static(name).dtype == vstore.open_dataset(whole)[name].dtype


def test_regions_across_the_seam(whole, files):
    window = vstore.Reader(whole, NAMES).read(region={"lon": slice(-2, 1), "lat": slice(1, 3)})
    for name in NAMES:
        same(window[name], files.isel(lon=[6, 7, 0], lat=[1, 2])[name], name)


def test_a_filled_step_is_missing_in_every_type(whole, files):
    window = vstore.Reader(whole, NAMES).windows(7, gaps="fill")[0]
    for name in NAMES:
        assert is_missing(window[name][3]), name
        stored = np.delete(window[name], 3, axis=0)
        same(stored, files[name].values.astype(stored.dtype), name)


def test_a_window_within_a_gap_is_empty_in_every_type(whole, read):
    reader = vstore.Reader(whole, NAMES)
    for window in (reader.read(stamps(3), stamps(4)), reader.windows("1h", "1h", gaps="keep")[3]):
        assert window.to_xarray().sizes == {"time": 0, "lat": 5, "lon": 8}
        for name in NAMES:
            assert window[name].shape == (0, *read[0][name].shape[1:]), name


def test_a_step_that_no_file_holds_is_missing_in_every_type(holed, files):
    names = [name for name in NAMES if name != "a"]
    window, dataset = vstore.Reader(holed, names).read(), vstore.open_dataset(holed).load()
    for name in names:
        same(window[name], dataset[name].transpose("time", ...), name)
        assert is_missing(window[name][3]), name
        stored = np.delete(window[name], 3, axis=0)
        same(stored, files[name].values.astype(stored.dtype), name)
    skipping = vstore.Reader(holed, names).windows(3)
    assert [str(window.times[0])[11:13] for window in skipping] == ["00", "04"]


@pytest.mark.parametrize("dtype", ["float32", np.float64])
def test_dtype_applies_to_numbers_alone(dtype, whole, files):
    reader = vstore.Reader(whole, NAMES, dtype=dtype)
    for window in (reader.read(), pickle.loads(pickle.dumps(reader)).read()):
        for name in NAMES:
            expected = files[name].values
            is_number = expected.dtype.kind in "iufb"
            same(window[name], expected.astype(dtype) if is_number else expected, name)
            assert not is_number or window[name].dtype == dtype, name
    assert reader.static("land").dtype == dtype


@pytest.mark.parametrize("dtype", ["int16", "text", complex])
def test_dtype_must_hold_nan(dtype, whole):
    with pytest.raises(vstore.UsageError, match="'float32' or 'float64'"):
        vstore.Reader(whole, dtype=dtype)


def test_to_xarray_is_a_selection_of_the_dataset(whole, tmp_path):
    window = vstore.Reader(whole, NAMES).windows(2, region={"lon": slice(-1, 2)})[2]
    expected = vstore.open_dataset(whole)[NAMES].isel(time=[3, 4], lon=[7, 0, 1])
    found = pickle.loads(pickle.dumps(window)).to_xarray()
    xr.testing.assert_identical(found, expected.transpose("time", ...))
    assert np.shares_memory(window.to_xarray().a.values, window["a"])
    found.to_netcdf(tmp_path / "window.nc")
    same(open_file(tmp_path / "window.nc").packed, window["packed"])


def test_to_xarray_follows_changes_to_the_window(whole):
    window = vstore.Reader(whole, ["a", "f8"]).windows(5, gaps="fill")[0]
    window["twice"] = 2 * window.pop("f8")
    assert {name: v.dims for name, v in window.to_xarray().items()} == {"a": CUBE, "twice": CUBE}
    same(window.to_xarray().time, stamps(range(5)))
    batch = copy.copy(window)
    batch["a"] = np.stack([window["a"]] * 2)
    with pytest.raises(vstore.UsageError, match=r"a has the shape \(2, 5, 5, 8\)"):
        batch.to_xarray()
    window["row"] = window["a"][0, 0]
    with pytest.raises(vstore.UsageError, match=r"row has the shape \(8,\)"):
        window.to_xarray()


def test_to_xarray_keeps_the_projection(built):
    rain = vstore.Reader(built).windows(2, region={"y": slice(2, 5)})[0].to_xarray().RR
    assert rain[rain.attrs["grid_mapping"]].grid_mapping_name == "polar_stereographic"
    same(rain.lat, open_file(built.parent / "source/rain_000.nc").lat[2:5])
