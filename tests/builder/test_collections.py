"""Real collections from their producers, compared on every variable."""

import numpy as np
import pytest
from support.files import SHARED
from support.oracle import assert_exact, open_file

import vstore

COLLECTIONS = SHARED / "collections"
pytestmark = pytest.mark.skipif(not COLLECTIONS.is_dir(), reason="../shared/collections is absent")


@pytest.mark.parametrize(
    "name",
    [
        *("cmip5-ecearth-day", "cmip6-fgoals-g3", "cordex-wrf381p", "mur25-sst", "stageiv-radar"),
        *("fesom-unstructured", "hadgem2cc-var-per-file", "nwm-chrtout"),
    ],
)
def test_exact_and_virtual(name, store):
    assert vstore.build(COLLECTIONS / name, store).copied_bytes == 0
    dataset = assert_exact(store, COLLECTIONS / name)
    if name == "nwm-chrtout":
        assert dataset.streamflow.dims == ("time", "feature_id")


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
