"""Stores of released formats must keep opening. The folders under formats/ are never rewritten."""

import shutil
from pathlib import Path

import numpy as np
import zarr
from numpy.testing import assert_array_equal
from support import grib
from support.oracle import assert_exact, assert_matches, netcdf_files, plain_session, same, truth
from support.processes import cli, python

import vstore

FORMATS = Path(__file__).parent / "formats"
CELLS = np.arange(24.0).reshape(4, 6)
PLAIN_XARRAY = """
    import sys, icechunk, xarray as xr
    storage = icechunk.local_filesystem_storage(sys.argv[1])
    containers = icechunk.Repository.fetch_config(storage).virtual_chunk_containers
    access = dict.fromkeys(containers, icechunk.credentials.LocalFileSystemAccess)
    repo = icechunk.Repository.open(storage, authorize_virtual_chunk_access=access)
    cell = xr.open_zarr(repo.readonly_session("main").store, chunks=None).isel(time=2)
    print(cell.t[1, 1, 2].item(), cell.RW[1, 2].item(), cell.RATE[1, 2].item())
"""


def copy_of(name, tmp_path):
    shutil.copytree(FORMATS / name, tmp_path / "copy")
    return tmp_path / "copy" / "source", tmp_path / "copy" / "store"


def version_of(store):
    return zarr.open_group(plain_session(store).store, path="_vstore", mode="r").attrs[
        "format_version"
    ]


def test_a_released_store_opens_whole_and_can_be_updated(tmp_path):
    source, store = copy_of("v1", tmp_path)
    files = netcdf_files(source)
    assert_matches(vstore.open_dataset(store, "first", source).load(), files)
    reader = vstore.Reader(store, source_root=source)
    same(reader.read()["packed"], truth(source, "packed"))
    assert reader.stats()["v"].max == truth(source, "v").max()
    cli("relocate", store, source)
    assert_exact(store, source)
    files[-1].unlink()
    assert vstore.build(source, store, prune=True).scanned == 0
    assert_exact(store, source)
    assert version_of(store) == 3


def test_a_store_of_version_2_opens_whole_and_can_be_updated(tmp_path):
    """It has all three field codecs, a message of two fields, and gzipped members of a tar."""
    source, store = copy_of("v2", tmp_path)
    fields = np.add.outer([0, 100, 200], CELLS)
    fields[:, 0, 0] = np.nan
    rate = fields.copy()
    rate[:, 0, 1] = 0
    expected = {"t": np.stack([fields, fields + 50], 1), "RW": fields, "RATE": rate}
    dataset = vstore.open_dataset(store, "first", source)
    reader = vstore.Reader(store, source_root=source)
    for name, values in expected.items():
        assert_array_equal(dataset[name], values)
        assert_array_equal(reader.read()[name], values)
        assert reader.stats()[name].max == np.nanmax(values)
    cli("relocate", store, source)
    grib.write(source / "3.grib2", grib.message(CELLS, run=3))
    assert vstore.build(source, store).copied_bytes == 0
    assert_array_equal(vstore.open_dataset(store).t[2:, 1], [fields[2] + 50, CELLS])
    assert version_of(store) == 3
    assert python(PLAIN_XARRAY, store).stdout.split() == ["258.0", "208.0", "208.0"]


def test_forecasts_of_version_2_open_whole_and_can_be_updated(tmp_path):
    source, store = copy_of("v2/runs", tmp_path)
    expected = np.add.outer([[0, 6, 12], [600, 606, np.nan]], CELLS)
    assert_array_equal(vstore.open_dataset(store, "first", source).t2m, expected)
    stream = vstore.Reader(store, source_root=source).stream("t2m", at="12h")
    assert len(vstore.samples({"t2m": stream})) == 1
    cli("relocate", store, source)
    grib.write(source / "late.grib1", grib.message(CELLS, "2t", edition=1, run=6, lead=12))
    vstore.build(source, store)
    expected[1, 2] = CELLS
    assert_array_equal(vstore.open_dataset(store).t2m, expected)


def rain(start, end, run=0):
    keys = {"productDefinitionTemplateNumber": 8, "paramId": 228228, "stepType": "accum"}
    return grib.message((end - start) * CELLS, None, run=run, **keys, stepRange=f"{start}-{end}")


def sums(reader, name, **options):
    stream = reader.stream(name, over="3h", reduce="sum", **options)
    return [item["rain"][0, 0] for item in vstore.samples({"rain": stream})]


def test_a_store_of_version_3_opens_whole_and_can_be_updated(tmp_path):
    """It has steady rain in buckets, in totals and between CF bounds, and statistics."""
    source, store = copy_of("v3", tmp_path)
    dataset = vstore.open_dataset(store, "first", source)
    assert_array_equal(dataset.t2m, np.add.outer([300, 600, 900], CELLS))
    assert_array_equal(dataset.tp, np.multiply.outer([3, 6, 3], CELLS))
    reader = vstore.Reader(store, source_root=source)
    assert_array_equal(sums(reader, "tp_total"), [3 * CELLS] * 3)
    assert_array_equal(sums(reader, "gauge"), [[3, 6]] * 3)
    shutil.move(source, tmp_path / "away")
    assert reader.stats()["tp_total"].max == 9 * CELLS.max()
    cli("relocate", store, shutil.move(tmp_path / "away", source))
    grib.write(source / "12.grib2", rain(6, 12), rain(0, 12))
    assert vstore.build(source, store).copied_bytes == 0
    assert_array_equal(sums(vstore.Reader(store), "tp"), [3 * CELLS] * 4)


def test_forecasts_of_version_3_open_whole_and_can_be_updated(tmp_path):
    source, store = copy_of("v3/runs", tmp_path)
    expected = np.multiply.outer([[3, 6, 9], [3, 6, np.nan]], CELLS)
    assert_array_equal(vstore.open_dataset(store, "first", source).tp_total, expected)
    assert_array_equal(sums(vstore.Reader(store, source_root=source), "tp", at="9h"), [3 * CELLS])
    cli("relocate", store, source)
    grib.write(source / "late.grib2", rain(6, 9, run=6))
    vstore.build(source, store)
    assert_array_equal(sums(vstore.Reader(store), "tp", at="9h"), [3 * CELLS] * 2)
