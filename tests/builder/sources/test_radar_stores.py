"""Stores of radar composites, from the build to a batch."""

import bz2
import gzip
from datetime import timedelta

import h5py
import numpy as np
import pytest
from support import radar
from support.files import ROOT, noise, rain_file
from support.oracle import open_plain
from support.processes import cli
from support.radar import BYTE_CODES, NOON, OPERA_CODES
from support.tars import values_of, write_tar

import vstore

SHAPE = (6, 8)
HOUR = timedelta(hours=1)


def counts(seed, dtype="u2"):
    return noise(seed, SHAPE, dtype) + 1


def write_radolan(folder, hour):
    """Gives the physical values. Headers differ in length, and some files are packed."""
    cells = counts(hour)
    rain = cells * 0.1
    cells[0], rain[0] = 0x2000 | 2500, np.nan
    cells[1] |= 0x1000
    data = radar.radolan(cells, NOON + hour * HOUR, sites="boo," * hour)
    (folder / f"raa01-rw_10000-{hour}-dwd---bin.gz").write_bytes(gzip.compress(data))
    return rain


def write_odim(folder, hour, **storage):
    cells = counts(hour, "f8") ** 2
    rain = cells.copy()
    cells[0], rain[0] = OPERA_CODES["nodata"], np.nan
    cells[1], rain[1] = OPERA_CODES["undetect"], 0
    layers = {"dataset1/data1": (cells, {"quantity": "RATE", **OPERA_CODES})}
    radar.odim(folder / f"{hour}.hdf", layers, NOON + hour * HOUR, **{"chunks": (4, 5)} | storage)
    return rain


def write_knmi(folder, hour):
    cells = counts(hour, "u1")
    reflectivity = cells / 2 - 32
    cells[0], cells[1], reflectivity[0], reflectivity[1] = 0, 255, -32, np.nan
    radar.knmi(folder / f"{hour}.h5", [("REFLECTIVITY_[DBZ]", cells)], NOON + hour * HOUR)
    return reflectivity


@pytest.mark.parametrize(
    ("write", "name"), [(write_radolan, "RW"), (write_odim, "RATE"), (write_knmi, "reflectivity")]
)
def test_an_updated_store_serves_physical_values_everywhere(write, name, source, store):
    expected = {hour: write(source, hour) for hour in (0, 1, 3)}
    vstore.build(source, store)
    expected |= {hour: write(source, hour) for hour in (2, 4)}
    report = vstore.build(source, store)
    assert (report.scanned, report.copied_bytes) == (2, 0)
    expected = np.array([expected[hour] for hour in range(5)])

    plain = open_plain(store)
    np.testing.assert_array_equal(plain[name], expected)
    assert (plain.time.values == np.datetime64(NOON) + np.arange(5).astype("m8[h]")).all()
    cli("verify", store, "--deep")
    cli("stats", store)
    reader = vstore.Reader(store)
    assert reader.variables == [name]
    np.testing.assert_array_equal(reader.read()[name], expected)
    assert reader.stats()[name].mean == pytest.approx(np.nanmean(expected))
    (batch,) = vstore.Loader(reader.samples(2, 1), batch_size=3, shuffle=False)
    np.testing.assert_allclose(batch["target"][:, 0, 0], expected[2:], rtol=1e-6)


def test_radolan_may_change_its_precision_and_packing(source, store):
    forms = [(-1, bytes), (-2, bytes), (-2, gzip.compress), (-1, bz2.compress)]
    for hour, (exponent, pack) in enumerate(forms):
        data = radar.radolan(counts(hour), NOON + hour * HOUR, exponent=exponent)
        (source / str(hour)).write_bytes(pack(data))
    vstore.build(source, store)
    expected = [counts(hour) * 10.0**exponent for hour, (exponent, _) in enumerate(forms)]
    np.testing.assert_array_equal(vstore.open_dataset(store).RW, expected)


def test_odim_may_change_its_chunks_and_use_a_filter_that_zarr_lacks(source, store):
    forms = [{}, {"chunks": (6, 3), "shuffle": True}, {"compression": "lzf"}]
    expected = [write_odim(source, hour, **storage) for hour, storage in enumerate(forms)]
    assert vstore.build(source, store).copied_bytes
    np.testing.assert_array_equal(vstore.open_dataset(store).RATE, expected)


def test_variables_gets_past_a_polar_scan_and_a_full_count_is_a_value(source, store):
    quality = np.full(SHAPE, 65535, "u2")
    layers = {
        "dataset1/data1": (counts(0, "u1"), {"quantity": "DBZH", **BYTE_CODES}),
        "dataset1/quality1": (quality, {"quantity": "QIND", "gain": 1 / 65535, "offset": 0.0}),
        "dataset2/data1": (counts(1, "u1"), {"quantity": "VRADH", **BYTE_CODES}),
    }
    with h5py.File(radar.odim(source / "mixed.h5", layers), "r+") as file:
        radar.label(file, "dataset2/where", elangle=0.5, nbins=8)
    with pytest.raises(vstore.VstoreError, match=r"(?s)VRADH: a polar scan.*--variables"):
        vstore.build(source, store)
    vstore.build(source, store, variables=["DBZH", "QIND"])
    ds = open_plain(store)
    np.testing.assert_array_equal(ds.DBZH[0], counts(0, "u1") / 2 - 32)
    np.testing.assert_allclose(ds.QIND, 1)
    assert ds.lat.shape == SHAPE


def test_variables_gets_past_whole_files_that_are_no_composites(source, store):
    layers = {"dataset1/data1": (counts(0, "u1"), {"quantity": "DBZH", **BYTE_CODES})}
    radar.odim(source / "composite.h5", layers)
    radar.odim(source / "volume.h5", layers, kind="PVOL")
    (source / "pg.gz").write_bytes(gzip.compress(radar.RUN_LENGTH))
    refusal = cli("build", source, store, status=1).stderr
    assert all(words in refusal for words in ("polar volume", "PG: a run-length", "--variables"))
    vstore.build(source, store, variables=["DBZH"])
    np.testing.assert_array_equal(open_plain(store).DBZH, [counts(0, "u1") / 2 - 32])
    cli("verify", store, "--deep")


def test_the_radklim_config_reads_dwds_yearly_tars(source, store, tmp_path):
    old, first, second = (rain_file(tmp_path / str(n), n // 2, version=n) for n in range(3))
    names = "2021/07_old/YW_01.nc", "2021/07/YW_01.nc", "2021/07/YW_02.nc"
    write_tar(source / "2021.tar", list(zip(names, (old, first, second), strict=True)))
    cli("build", source, store, "--config", ROOT / "configs" / "radklim-yw.yaml")
    np.testing.assert_array_equal(open_plain(store).RR, values_of([first, second], "RR"))


def write_radolan_run(folder, run):
    for lead in range(3):
        data = radar.radolan(counts((run, lead)), NOON + run * HOUR, "RQ", more=f"VV{60 * lead:4}")
        (folder / f"RQ{run}_{lead}").write_bytes(data)


def write_knmi_run(folder, run):
    images = [("PRECIP_[MM]", counts((run, lead))) for lead in range(3)]
    start = NOON + run * timedelta(minutes=5)
    radar.knmi(folder / f"{run}.h5", images, start, formula="GEO=0.1*PV+0", is_nowcast=True)


@pytest.mark.parametrize(
    ("write", "name", "minutes"), [(write_radolan_run, "RQ", 60), (write_knmi_run, "precip", 5)]
)
def test_nowcasts_go_by_run_and_lead(write, name, minutes, source, store):
    for run in range(2):
        write(source, run)
    with pytest.raises(vstore.VstoreError, match="--forecasts"):
        vstore.build(source, store)
    assert vstore.build(source, store, forecasts=True).copied_bytes == 0
    ds = open_plain(store)
    assert ds[name].dims == ("time", "step", "y", "x")
    expected = [[counts((run, lead)) * 0.1 for lead in range(3)] for run in range(2)]
    np.testing.assert_array_equal(ds[name], expected)
    after_noon = np.add.outer(range(2), range(3)) * np.timedelta64(minutes, "m")
    np.testing.assert_array_equal(ds.valid_time, np.datetime64(NOON) + after_noon)
    cli("verify", store, "--deep")
