"""The radar parsers as VirtualiZarr parsers: each file read through its `ManifestStore`."""

import io
import re
import warnings
from datetime import datetime, timedelta

import h5py
import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from obspec_utils.registry import ObjectStoreRegistry
from obstore.store import LocalStore
from support import radar
from support.radar import BYTE_CODES, NOON, OPERA_CODES
from virtualizarr import open_virtual_dataset

from vstore.builder.sources.manifests import URL, registry_of
from vstore.builder.sources.radar.knmi import KnmiParser
from vstore.builder.sources.radar.odim import OdimParser
from vstore.builder.sources.radar.radolan import RadolanParser
from vstore.builder.sources.view import View
from vstore.schema.records import UnfitFileError

pytestmark = pytest.mark.filterwarnings("ignore:Numcodecs codecs")

SHAPES = st.tuples(st.integers(1, 6), st.integers(1, 6))
MINUTES = st.datetimes(datetime(2001, 1, 1), datetime(2098, 1, 1)).map(
    lambda time: time.replace(second=0, microsecond=0)
)
COUNTS = np.arange(12, dtype="u1").reshape(3, 4)
DBZH = {"dataset1/data1": (COUNTS, {"quantity": "DBZH", **BYTE_CODES})}


def parsed(parser, data):
    data = data.getvalue() if isinstance(data, io.BytesIO) else data
    return parser(URL, registry_of(View.of_bytes(data)))


def opened(parser, data):
    with warnings.catch_warnings(action="ignore", category=xr.SerializationWarning):
        return xr.open_zarr(parsed(parser, data), consolidated=False, zarr_format=3, chunks=None)


def refusal(parser, data):
    """Why the file, or else all that it holds, is refused."""
    try:
        store = parsed(parser, data)
    except UnfitFileError as error:
        return str(error)
    assert not store.root.arrays
    return "; ".join(f"{name}: {reason}" for name, reason in store.refused.items())


def edited(data, change):
    with h5py.File(data, "r+") as file:
        change(file)
    return data


def radolan_value(cell, precision):
    flags, count = divmod(cell, 4096)
    if flags & 2 or (flags & 8 and count == 2490):
        return np.nan
    return (-count if flags & 4 else count) * precision


@settings(max_examples=25)
@given(
    cells=arrays("u2", SHAPES, elements=st.integers(0, 65535) | st.sampled_from([2490, 35258])),
    time=MINUTES,
    exponent=st.integers(-3, 1),
    lead=st.none() | st.integers(0, 120),
    sites=st.text("abc,VPRGMS 0123x", max_size=120),
)
def test_radolan_values_and_times(cells, time, exponent, lead, sites):
    more = "" if lead is None else f"VV{lead:4}MF 00000008"
    data = radar.radolan(cells, time, exponent=exponent, more=more, sites=sites)
    ds = opened(RadolanParser(), data)
    expected = [[radolan_value(cell, 10.0**exponent) for cell in row] for row in cells.tolist()]
    np.testing.assert_allclose(ds.RW, expected, rtol=1e-14)
    assert ds.time.values == np.datetime64(time + timedelta(minutes=lead or 0))
    if lead is None:
        assert "forecast_reference_time" not in ds
    else:
        assert ds.forecast_reference_time.values == np.datetime64(time)


@pytest.mark.parametrize(
    ("product", "cells", "exponent", "expected"),
    [
        ("RX", np.array([[0, 101, 249, 250]], "u1"), 0, [-32.5, 18, np.nan, np.nan]),
        ("WN", np.array([[0, 1010, 250, 0x29C4]], "u2"), -1, [-32.5, 18, -20, np.nan]),
    ],
)
def test_radolan_reflectivity_is_in_dbz(product, cells, exponent, expected):
    ds = opened(RadolanParser(), radar.radolan(cells, product=product, exponent=exponent))
    np.testing.assert_allclose(ds[product][0], expected)
    assert ds[product].units == "dBZ"


@pytest.mark.parametrize(
    ("shape", "version", "lon", "lat"),
    [
        # The south-west corners that DWD publishes.
        ((900, 900), 3, 3.5889, 46.9526),
        ((1100, 900), 3, 4.6759, 46.1929),
        ((1200, 1100), 5, 3.566995, 45.696425),
    ],
)
def test_radolan_grids_lie_where_dwd_says(shape, version, lon, lat):
    ds = opened(RadolanParser(), radar.radolan(np.zeros(shape, "u2"), version=version))
    for places, corner in ((ds.lon, lon), (ds.lat, lat)):
        first, second = places.values[0, 0], places.values[1, 1]
        assert first - (second - first) / 2 == pytest.approx(corner, abs=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-1], "truncated: it has"),
        (lambda data: data[:-12], "truncated: it has"),
        (lambda data: data[:50], "header is not complete"),
        (lambda data: data.replace(b"\n", b"\r\n"), "damaged: it has"),
        (lambda data: data.replace(b"VV", b"VW"), "unknown entry 'VW  60"),
        (lambda data: data.replace(b"GP   3x   4", b"MF 00000001"), "lacks GP"),
        (lambda data: data.replace(b"RW14", b"RW34"), "day"),
        (lambda data: data.replace(b"RW", b"DX"), "DX: a polar scan"),
        (lambda data: data.replace(b"RW", b"HG"), "HG: a product of four-byte"),
        (lambda _: radar.RUN_LENGTH, "PG: a run-length"),
    ],
)
def test_radolan_that_cannot_be_read_exactly_is_refused(change, message):
    data = radar.radolan(COUNTS.astype("u2"), more="VV  60")
    assert re.search(message, refusal(RadolanParser(), change(data)))


def odim_value(cell, quantity, gain, offset, nodata, undetect):
    if cell == nodata:
        return np.nan
    if cell == undetect:
        return {"RATE": 0, "ACRR": 0, "DBZH": -32, "VRADH": np.nan}[quantity]
    return cell * gain + offset


@settings(max_examples=40)
@given(
    counts=arrays("u1", SHAPES, elements=st.sampled_from([0, 1, 7, 100, 254, 255])),
    dtype=st.sampled_from(["u1", ">u2", "<i4", "<f4", ">f8"]),
    quantity=st.sampled_from(["RATE", "ACRR", "DBZH", "VRADH"]),
    packing=st.sampled_from([(1.0, 0.0), (0.5, -32.0), (0.01, 0.0), (0.1, 0.03)]),
    undetect=st.sampled_from([0.0, 254.0]),
    storage=st.fixed_dictionaries(
        {"shuffle": st.booleans(), "compression": st.sampled_from(["gzip", "lzf", None])}
    ),
    is_tiled=st.booleans(),
    inherits=st.booleans(),
    time=MINUTES,
)
def test_odim_values_and_times(
    counts, dtype, quantity, packing, undetect, storage, is_tiled, inherits, time
):
    codes = {"gain": packing[0], "offset": packing[1], "nodata": 255.0, "undetect": undetect}
    chunks = tuple(-(-size // 2) for size in counts.shape) if is_tiled else None
    layers = {"dataset1/data1": (counts.astype(dtype), {"quantity": quantity, **codes})}
    data = radar.odim(io.BytesIO(), layers, time, chunks=chunks, **storage)
    if inherits:
        edited(data, lambda file: file.move("dataset1/data1/what", "dataset1/what"))
    ds = opened(OdimParser(), data)
    rows = counts.tolist()
    expected = [[odim_value(c, quantity, **codes) for c in row] for row in rows]
    np.testing.assert_allclose(ds[quantity], expected, rtol=1e-14)
    assert ds.time.values == np.datetime64(time)


def test_odim_cells_are_centred_and_start_in_the_north():
    ds = opened(OdimParser(), radar.odim(io.BytesIO(), DBZH))
    assert ds.x.values.tolist() == [1_901_000, 1_903_000, 1_905_000, 1_907_000]
    assert ds.y.values.tolist() == [-2_195_000, -2_197_000, -2_199_000]
    # The projection's centre, 55 N 10 E, lies 95 km north and 49 km east of the first cell.
    assert ds.lat.values[0, 0] == pytest.approx(55 - 95 / 111.3, abs=0.005)
    assert ds.lon.values[0, 0] == pytest.approx(10 - 49 / 65.3, abs=0.005)


def test_odim_on_a_geographic_grid_has_coordinates_of_one_dimension():
    where = {"projdef": "+proj=latlong +datum=WGS84", "xscale": 700.0, "yscale": 1100.0}
    corners = {"LL_lon": 4.0, "LL_lat": 50.0, "UR_lon": 8.0, "UR_lat": 53.0}
    data = radar.odim(io.BytesIO(), DBZH)
    ds = opened(OdimParser(), edited(data, lambda f: radar.label(f, "where", **where, **corners)))
    np.testing.assert_allclose(ds.lat, [52.5, 51.5, 50.5])
    np.testing.assert_allclose(ds.lon, [4.5, 5.5, 6.5, 7.5])


def test_odim_layers_are_named_apart_and_quality_inherits_no_coding():
    reflectivity = {"quantity": "DBZH", **BYTE_CODES}
    layers = {
        "dataset1/data1": (COUNTS, reflectivity),
        "dataset1/data1/quality1": (COUNTS, {"gain": 0.01, "offset": 0.0}),
        "dataset2/data1": (COUNTS + 1, reflectivity),
        "dataset2/quality1": (COUNTS + 244, {}),
        "dataset3/data1": (COUNTS.astype("f8"), {"quantity": "RATE", **OPERA_CODES}),
    }

    def describe(file):
        radar.label(file, "dataset1/what", product="CAPPI", prodpar=1000.0)
        radar.label(file, "dataset2/what", product="CAPPI", prodpar=2500.0, **BYTE_CODES)
        radar.label(file, "dataset1/data1/quality1/how", task="pl.imgw.quality.qi_total")

    ds = opened(OdimParser(), edited(radar.odim(io.BytesIO(), layers), describe))
    last = {name: field.values[-1, -1] for name, field in ds.drop_vars("crs").data_vars.items()}
    assert last == {
        "DBZH_CAPPI_1000": -26.5,
        "DBZH_quality_qi_total": 0.11,
        "DBZH_CAPPI_2500": -26,
        "DBZH_quality1": 255,
        "RATE": 11,
    }


def test_odim_nowcasts_of_dwd_are_valid_at_the_end_of_their_dataset():
    valid = NOON + timedelta(minutes=35)
    what = {"prodname": "RV_top_view", **radar.odim_time(valid, "end")}
    data = radar.odim(io.BytesIO(), DBZH)
    ds = opened(OdimParser(), edited(data, lambda file: radar.label(file, "dataset1/what", **what)))
    assert ds.time.values == np.datetime64(valid)
    assert ds.forecast_reference_time.values == np.datetime64(NOON)


@pytest.mark.parametrize(
    ("path", "attrs", "message"),
    [
        ("what", {"object": "PVOL"}, r"a polar volume \(ODIM object PVOL\)"),
        ("what", {"date": "20211314"}, "its date and time are '20211314 120000'"),
        ("where", {"projdef": "+proj=nothing"}, "cannot read its projection"),
        ("where", {"xsize": 5}, "is not that of the grid"),
        ("where", {"UR_lat": 40.0}, "upper right corner"),
        ("dataset1/data1/what", {"gain": 0.0}, "DBZH: its gain is 0"),
        ("dataset1/data1/what", {"gain": "half"}, "its gain is 'half'"),
    ],
)
def test_odim_that_cannot_be_read_exactly_is_refused(path, attrs, message):
    data = edited(radar.odim(io.BytesIO(), DBZH), lambda file: radar.label(file, path, **attrs))
    assert re.search(message, refusal(OdimParser(), data))


def test_odim_counts_without_a_gain_are_not_served():
    data = radar.odim(io.BytesIO(), {"dataset1/data1": (COUNTS, {"quantity": "DBZH"})})
    assert refusal(OdimParser(), data) == "DBZH: it lacks gain and nodata and offset"


def test_odim_codes_may_be_infinite_as_at_meteoswiss():
    codes = {"quantity": "ACRR", "gain": 1.0, "offset": 0.0, "nodata": np.nan, "undetect": np.inf}
    layers = {"dataset1/data1": (np.array([[np.nan, np.inf, 1.5]]), codes)}
    ds = opened(OdimParser(), radar.odim(io.BytesIO(), layers))
    np.testing.assert_array_equal(ds.ACRR, [[np.nan, 0, 1.5]])


def test_odim_of_dmi_has_its_coding_at_the_root_and_its_quantity_as_the_product():
    data = radar.odim(io.BytesIO(), {"dataset1/data1": (COUNTS, {})})
    edited(data, lambda file: radar.label(file, "what", product="DBZH", **BYTE_CODES))
    np.testing.assert_array_equal(opened(OdimParser(), data).DBZH, COUNTS / 2 - 32)


def test_odim_of_version_1_has_images():
    data = radar.odim(io.BytesIO(), {"image1": DBZH["dataset1/data1"]}, kind="IMAGE")
    np.testing.assert_array_equal(opened(OdimParser(), data).DBZH, COUNTS / 2 - 32)


@settings(max_examples=20)
@given(
    cells=arrays(st.sampled_from(["u1", "<u2", ">u2"]), SHAPES),
    gain=st.sampled_from([0.5, 0.01, 1e-05]),
    offset=st.sampled_from([0.0, -32.0, 1.5]),
    form=st.sampled_from(["GEO={}*PV+{}", "GEO = {:f} * PV + {:f}", "GEO={}*PV{:+}"]),
    time=MINUTES,
)
def test_knmi_values_and_times(cells, gain, offset, form, time):
    images = [("REFLECTIVITY_[DBZ]", cells)]
    data = radar.knmi(io.BytesIO(), images, time, formula=form.format(gain, offset))
    ds = opened(KnmiParser(), data)
    expected = np.where(cells == 0, -32, cells * gain + offset)
    expected[cells == np.iinfo(cells.dtype).max] = np.nan
    np.testing.assert_allclose(ds.reflectivity, expected)
    assert ds.reflectivity.units == "dBZ"
    assert ds.time.values == np.datetime64(time)


def test_knmi_lies_at_its_published_corner_and_a_day_may_end_at_24():
    data = radar.knmi(io.BytesIO(), [("PRECIP_[MM]", COUNTS), ("QUALITY_[-]", COUNTS)])
    end = {"product_datetime_end": "31-DEC-2008;24:00:00.000"}
    ds = opened(KnmiParser(), edited(data, lambda file: radar.label(file, "overview", **end)))
    assert ds.time.values == np.datetime64("2009-01-01")
    assert (ds.precip.units, ds.quality.units) == ("mm", "1")
    assert (ds.x.values[0], ds.y.values[0]) == (500, -3_650_500)
    assert 1.5 * ds.lat.values[0, 0] - 0.5 * ds.lat.values[1, 1] == pytest.approx(55.9736, abs=1e-4)


@pytest.mark.parametrize("compression", ["gzip", "lzf"])
def test_knmi_nowcasts_have_a_step_for_each_image(compression):
    images = [("PRECIP_[MM]", COUNTS + 1 + lead) for lead in range(11)]
    data = radar.knmi(io.BytesIO(), images, is_nowcast=True, compression=compression)
    ds = opened(KnmiParser(), data)
    np.testing.assert_array_equal(ds.precip, [cells / 2 - 32 for _, cells in images])
    assert (ds.time.values == np.datetime64(NOON) + np.arange(11) * np.timedelta64(5, "m")).all()
    assert ds.forecast_reference_time.values == np.datetime64(NOON)


def test_knmi_with_another_calibration_is_refused():
    data = radar.knmi(io.BytesIO(), [("RAIN_[MM/H]", COUNTS)], formula="GEO=10**((PV-109)/32)")
    assert refusal(KnmiParser(), data).startswith("rain: its calibration 'GEO=10**")


def test_virtualizarr_takes_the_parsers(tmp_path):
    (tmp_path / "radolan").write_bytes(radar.radolan(COUNTS.astype("u2")))
    radar.odim(tmp_path / "odim", DBZH)
    radar.knmi(tmp_path / "knmi", [("PRECIP_[MM]", COUNTS)])
    registry = ObjectStoreRegistry({"file://": LocalStore()})
    for name, parser, field in [
        ("radolan", RadolanParser(), "RW"),
        ("odim", OdimParser(), "DBZH"),
        ("knmi", KnmiParser(), "precip"),
    ]:
        url = (tmp_path / name).as_uri()
        with open_virtual_dataset(url, registry=registry, parser=parser) as virtual:
            assert {chunk["path"] for chunk in virtual[field].data.manifest.values()} == {url}
