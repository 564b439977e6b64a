"""Real collections from their producers, compared on every variable."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from support.files import SHARED
from support.oracle import assert_exact, open_file, plain_session, same

import vstore

COLLECTIONS = SHARED / "collections"
pytestmark = pytest.mark.skipif(not COLLECTIONS.is_dir(), reason="../shared/collections is absent")


@pytest.mark.parametrize(
    "name",
    [
        *("cmip6-fgoals-g3", "mur25-sst", "stageiv-radar", "fesom-unstructured"),
        *("hadgem2cc-var-per-file", "nwm-chrtout", "metoffice-rain-accum"),
    ],
)
def test_exact_and_virtual(name, store):
    assert vstore.build(COLLECTIONS / name, store).copied_bytes == 0
    dataset = assert_exact(store, COLLECTIONS / name)
    if name == "nwm-chrtout":
        assert dataset.streamflow.dims == ("time", "feature_id")
    if name == "metoffice-rain-accum":
        assert dataset.forecast_period.dims == dataset.forecast_period_bnds.dims[:1] == ("time",)


@pytest.mark.parametrize("name", ["cmip5-ecearth-day", "cordex-wrf381p"])
def test_many_small_chunks(name, store):
    """zarr takes a millisecond a chunk, so plain xarray reads only some of the steps."""
    assert vstore.build(COLLECTIONS / name, store).copied_bytes == 0
    dataset = assert_exact(store, COLLECTIONS / name, plain=False)
    plain = xr.open_zarr(plain_session(store).store, chunks=None)
    for own, variable in dataset.variables.items():
        some = {"time": slice(None, None, 97)} if "time" in variable.dims else {}
        same(plain.variables[own].isel(some), variable.isel(some), own)


def test_icon(store):
    def times(_, file):
        days, fractions = np.divmod(file.time.values, 1)
        return (
            pd.to_datetime(days.astype(int).astype(str)).values
            + pd.to_timedelta(fractions, "D").values
        )

    assert vstore.build(COLLECTIONS / "icon-native", store).copied_bytes == 0
    assert_exact(store, COLLECTIONS / "icon-native", times=times)


def test_met_office_leads_are_a_run(store):
    source = COLLECTIONS / "metoffice-rain-accum"
    vstore.build(source, store, forecasts=True)
    dataset = vstore.open_dataset(store)
    for file in map(open_file, source.iterdir()):
        found = dataset.sel(
            time=file.forecast_reference_time.values,
            step=file.time.values - file.forecast_reference_time.values,
        )
        for name in ("thickness_of_rainfall_amount", "time_bnds"):
            same(found[name].squeeze(), file[name].squeeze(), name)


@pytest.mark.parametrize("misfits", ["auto", "copy", "segment"])
def test_era5(misfits, store):
    report = vstore.build(COLLECTIONS / "era5-old-cds", store, misfits=misfits)
    assert (report.copied_bytes == 0) == (misfits == "segment")
    assert_exact(store, COLLECTIONS / "era5-old-cds")


def test_nemo(store):
    vstore.build(COLLECTIONS / "nemo-monthly", store)
    dataset = assert_exact(store, COLLECTIONS / "nemo-monthly", times=lambda _, f: f.time_centered)
    assert dataset.time_counter_in_file.values.tolist() == [0, 0, 0]


def test_wrf(store):
    def times(_, file):
        return np.array([text.decode().replace("_", "T") for text in file.Times.values], "M8[ns]")

    vstore.build(COLLECTIONS / "wrf-katrina", store)
    assert_exact(store, COLLECTIONS / "wrf-katrina", times=times)


@pytest.mark.parametrize("group", ["data_01", "data_01/ku"])
def test_sentinel6(group, store):
    source = COLLECTIONS / "sentinel6-groups"
    vstore.build(source, store)
    assert_exact(store, source, group=group, times=lambda path, _: open_file(path, "data_01").time)


def test_hadgem2_repeats_a_month(store):
    source = COLLECTIONS / "cmip5-hadgem2-360day"
    with pytest.raises(vstore.VstoreError, match="1 step from 2099-12-16"):
        vstore.build(source, store)
    vstore.build(source, store, on_overlap="last")
    assert_exact(store, source)


def test_ascat_is_a_swath(store):
    with pytest.raises(vstore.VstoreError, match="a swath"):
        vstore.build(COLLECTIONS / "ascat-swath", store)
    assert not store.exists()
