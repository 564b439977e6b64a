"""Variables of dates, of which some are missing."""

import pickle

import cftime
import numpy as np
import pytest
import xarray as xr
from support.files import Var, write

import vstore

DAYS = "days since 2000-01-01"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dates")

    def dates(values, dtype, calendar, **attrs):
        attrs |= {"units": DAYS, "calendar": calendar}
        return Var(("time", "x"), np.array(values, dtype), attrs)

    variables = {
        "time": Var(("time",), [0.0, 1.0], {"units": DAYS}),
        "v": Var(("time", "x"), np.ones((2, 2), "f4")),
        "marked": dates([[-9, 59], [0, -9]], "i4", "noleap", missing_value=np.int32(-9)),
        "nan": dates([[np.nan, 59], [0, np.nan]], "f8", "360_day"),
        "usual": dates([[-9, 59], [0, -9]], "i4", "standard", _FillValue=-9),
        "ancient": dates([[1, -9], [-400_000, 1]], "i4", "standard", _FillValue=-9),
    }
    write(folder / "source" / "a.nc", variables)
    vstore.build(folder / "source", folder / "store")
    return folder / "store"


@pytest.mark.parametrize(
    ("name", "date"),
    [("marked", cftime.DatetimeNoLeap(2000, 3, 1)), ("nan", cftime.Datetime360Day(2000, 2, 30))],
)
def test_a_missing_date_of_another_calendar_is_nan(store, name, date):
    lazy = pickle.loads(pickle.dumps(vstore.open_dataset(store)))[name]
    for values in (lazy.values, vstore.Reader(store, name).read()[name]):
        assert values[0, 1] == date
        assert np.isnan([values[0, 0], values[1, 1]]).all()


def test_a_missing_date_of_the_usual_calendar_is_nat(store):
    usual = vstore.open_dataset(store).usual
    np.testing.assert_array_equal(usual[0], np.array(["NaT", "2000-02-29"], "M8[ns]"))
    assert usual.encoding["_FillValue"] == -9
    assert vstore.open_dataset(store, decode_times=False).usual[0, 1] == 59


def test_a_date_that_numpy_cannot_hold_is_not_wrapped_round(store):
    with pytest.raises(vstore.UsageError, match="use_cftime=True"):
        vstore.open_dataset(store).ancient.load()
    coder = xr.coders.CFDatetimeCoder(use_cftime=True)
    assert vstore.open_dataset(store, decode_times=coder).ancient.values[1, 0].year == 904
