"""A cell that a radar sees and finds empty differs from one that it does not see."""

from datetime import timedelta

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import grib, radar
from support.oracle import open_plain
from support.processes import cli
from support.radar import NOON

import vstore

pytestmark = pytest.mark.filterwarnings("ignore:.*multiple fill values")

NAN = np.nan
HOUR = timedelta(hours=1)
# The quantity, type, gain, offset, counts of nodata, undetect and an echo, and what the two give.
ODIM = [
    ("DBZH", "f8", 1, 0, (-9999000, -8888000, 20), (-32, 20)),
    ("DBZV", "u1", 0.5, -31.5, (255, 0, 103), (-31.5, 20)),
    ("TH", "u1", 0.5, -32, (255, 254, 104), (-32, 20)),
    ("TV", ">u2", 0.25, -300, (65535, 0, 1280), (-32, 20)),
    ("DBZ", "u1", 0.5, 0, (255, 0, 40), (-32, 20)),
    ("RATE", "f4", 1, 0, (-1, NAN, 2), (0, 2)),
    ("VIL", "u1", 0.5, -1, (255, 0, 6), (0, 2)),
    ("VRADH", "u1", 0.375, -48, (255, 0, 128), (NAN, 0)),
    ("RHOHV", "u1", 0.25, 0, (255, 0, 4), (NAN, 1)),
    ("HGHT", "f4", 1, 0, (-1, -2, 9), (NAN, 9)),
]


def assert_served(store, expected):
    """`expected` has the first row of each variable."""
    plain, window = open_plain(store), vstore.Reader(store).read()
    for name, row in expected.items():
        assert_array_equal(plain[name].values[0, 0], row, err_msg=name)
        assert_array_equal(window[name][0, 0], row, err_msg=name)
    cli("verify", store, "--deep")


def test_odim_quantities(source, store):
    layers, expected = {}, {}
    for number, (quantity, dtype, gain, offset, counts, values) in enumerate(ODIM, start=1):
        what = {"quantity": quantity, "gain": float(gain), "offset": float(offset)}
        what |= {"nodata": float(counts[0]), "undetect": float(counts[1])}
        layers[f"dataset{number}/data1"] = np.array([counts] * 2, dtype), what
        expected[quantity] = [NAN, *values]
    radar.odim(source / "a.h5", layers)
    assert vstore.build(source, store, jobs=1).copied_bytes == 0
    assert_served(store, expected)


def test_knmi_has_clear_sky_only_in_reflectivity(source, store):
    cells = np.array([[255, 0, 40, 254]] * 2, "u1")
    images = [("REFLECTIVITY_[DBZ]", cells), ("ECHOTOP_[KM]", cells), ("CLEAN_[DBZ]", cells)]
    with h5py.File(radar.knmi(source / "a.h5", images, formula="GEO=0.5*PV+0"), "r+") as file:
        radar.label(file, "image3/calibration", calibration_missing_data=[254])
    vstore.build(source, store, jobs=1)
    expected = {"reflectivity": [NAN, -32, 20, 127], "echotop": [NAN, NAN, 20, 127]}
    assert_served(store, expected | {"clean": [NAN, -32, 20, NAN]})


def mrms(category, number, row, centre=161, **keys):
    keys |= {"centre": centre, "discipline": 209, "parameterCategory": category}
    return grib.message(np.array([row] * 2, float), None, parameterNumber=number, **keys)


def test_mrms_products(source, store):
    products = {
        (6, 1): ([-3, -1, 0, 5], [NAN, NAN, 0, 5], "mm h-1"),
        (10, 0): ([-999, -99, -3, -1], [NAN, -32, -3, -1], "dBZ"),
        (9, 4): ([-999, -99, -3, -1], [NAN, NAN, -3, -1], "dB"),
        (3, 0): ([-3, -1, 0, 5], [-3, -1, 0, 5], "0.001 s-1"),
        (12, 1): ([-9999, -999, 0, 5], [NAN, NAN, 0, 5], "m3 s-1"),
    }
    messages = [mrms(*key, stored) for key, (stored, _, _) in products.items()]
    grib.write(source / "a.grib2", *messages, mrms(6, 2, [-3, -1, 0, 5], centre=78))
    vstore.build(source, store, jobs=1)
    names = {f"p209_{category}_{number}": v for (category, number), v in products.items()}
    assert_served(store, {name: v[1] for name, v in names.items()} | {"p209_6_2": [-3, -1, 0, 5]})
    dataset = vstore.open_dataset(store)
    assert {name: dataset[name].units for name in names} == {n: v[2] for n, v in names.items()}
    assert dataset.p209_6_1.long_name == "PrecipRate"


def write_odim(path, end):
    """Two hours of rain, with the odd seconds of its scans."""
    what = {"quantity": "ACRR", **radar.OPERA_CODES}
    what |= radar.odim_time(end - 2 * HOUR + timedelta(seconds=7), "start")
    what |= radar.odim_time(end - timedelta(seconds=2), "end")
    radar.odim(path, {"dataset1/data1": (np.full((2, 2), 2.0), what)}, end)


def write_knmi(path, end):
    images = [("PRECIP_[MM]", np.full((2, 2), 2, "u2"))]
    with h5py.File(radar.knmi(path, images, end, formula="GEO=PV"), "r+") as file:
        radar.label(file, "overview", product_datetime_start=radar.knmi_time(end - 2 * HOUR))


def write_radolan(path, end):
    data = radar.radolan(np.full((2, 2), 20, "u2"), end, "S2")
    path.write_bytes(data.replace(b"INT  60", b"INT 120"))


def write_mrms(path, end):
    """Since 12 UTC."""
    path.write_bytes(mrms(6, 46, [end.hour - 12] * 2, run=end.hour))


@pytest.mark.parametrize("write", [write_odim, write_knmi, write_radolan, write_mrms])
def test_rain_has_its_period(write, source, store):
    for hour in (1, 2, 3):
        write(source / str(hour), NOON + hour * HOUR)
    vstore.build(source, store, jobs=1)
    samples = vstore.samples({"rain": vstore.Reader(store).stream(over="2h", reduce="sum")})
    assert len(samples) >= 2
    assert {item["rain"].flat[0] for item in samples} == {2}


def test_radolan_rain_of_one_scan_has_no_period(source, store):
    data = radar.radolan(np.full((2, 2), 20, "u2"), NOON, "YW")
    (source / "a").write_bytes(data.replace(b"INT  60", b"INT   5"))
    vstore.build(source, store, jobs=1)
    attrs = open_plain(store).YW.attrs
    assert attrs["accumulation_minutes"] == 5
    assert "cell_methods" not in attrs


def test_odim_without_its_root_groups_is_not_taken_for_netcdf(source, store):
    layers = {"dataset1/data1": (np.zeros((2, 2), "u1"), {"quantity": "DBZH", **radar.BYTE_CODES})}
    radar.odim(source / "a.h5", layers)
    with h5py.File(source / "a.h5", "r+") as file:
        del file["what"], file["where"]
    with pytest.raises(vstore.BuildError, match="as ODIM"):
        vstore.build(source, store, time_from_name="%Y", jobs=1)
