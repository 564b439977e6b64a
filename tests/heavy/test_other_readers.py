"""Exports in programs that cannot run Icechunk: zarr 2.18, and netCDF-C's ncdump."""

import os
import re

import numpy as np
import pytest
from support.files import mixed_files
from support.oracle import assert_matches, netcdf_files, open_file, same, truth
from support.processes import cli, python, run

import vstore

UNDER_ZARR_2 = """
    import sys, xarray as xr, zarr
    assert zarr.__version__.startswith("2.18")
    path, kind, out = sys.argv[1:]
    options = {"consolidated": False, "storage_options": {"fo": path, "remote_protocol": "file"}}
    if kind == "zarr2":
        dataset = xr.open_zarr(path, chunks=None).squeeze()
    else:
        dataset = xr.open_dataset("reference://", engine="zarr", backend_kwargs=options)
    dataset["label"] = dataset.label.astype(str)
    dataset.drop_encoding().to_netcdf(out)
"""


@pytest.fixture
def mixed(source, store):
    mixed_files(source)
    vstore.build(source, store)
    return store


@pytest.mark.parametrize("kind", ["kerchunk", "kerchunk-parquet", "zarr2"])
def test_zarr_2(kind, source, mixed, tmp_path):
    out = tmp_path / ("refs.json" if kind == "kerchunk" else "out")
    cli("export", mixed, out, "--format", kind, *["--compress"] * (kind == "zarr2"))
    python(UNDER_ZARR_2, out, kind, tmp_path / "read.nc", executable=os.environ["ZARR2_PYTHON"])
    assert_matches(open_file(tmp_path / "read.nc"), netcdf_files(source))


def test_ncdump(source, mixed, tmp_path):
    cli("export", mixed, tmp_path / "out.zarr", "--format", "zarr2", "--chunks", "time=4,x=2")
    ncdump, url = os.environ.get("NCDUMP", "ncdump"), f"file://{tmp_path}/out.zarr#mode=zarr,file"
    assert "float v(time, y, x)" in run([ncdump, "-h", url]).stdout
    data = run([ncdump, "-p", "9", "-v", "v", url]).stdout.partition("data:")[2]
    same(np.array(re.findall(r"-?\d[\d.e-]*", data), "f4"), truth(source, "v").values.ravel())
