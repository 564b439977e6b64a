"""Stores of packed GRIB, and the commands that unpack what is not read in place."""

import bz2
import gzip
import lzma
import re
import shutil
import subprocess

import numpy as np
import pytest
import xarray as xr
from support.files import rain_file
from support.oracle import assert_exact, open_plain
from support.processes import cli
from support.tars import tar_bytes, write_tar, write_zip

import vstore

grib = pytest.importorskip("support.grib")
PACK = {"gzip": gzip.compress, "bz2": lambda data: bz2.compress(data, 1)}


@pytest.mark.parametrize("packing", PACK)
def test_ragged_files_of_leads_members_and_variables(packing, source, store, tmp_path):
    u, v = (grib.cells(seed, (5, 3, *grib.SHAPE)) for seed in range(2))

    def pack(leads, members=(2, 0, 1)):
        winds = (
            grib.joined(
                grib.message(u[lead, n], "u", lead=lead, member=n),
                grib.message(v[lead, n], "v", lead=lead, member=n),
            )
            for n in members
            for lead in leads
        )
        return PACK[packing](b"".join(winds))

    (source / "first").write_bytes(pack([1, 0, 3]))
    write_tar(source / "second.tar", {"a": pack([2], [0]), "b": pack([2], [1, 2])})
    assert vstore.build(source, store, forecasts=True).copied_bytes == 0
    (source / "third").write_bytes(pack([4]))
    report = vstore.build(source, store)
    assert 0 < report.virtual_bytes <= report.source_bytes
    assert all(variable.virtual_bytes <= report.source_bytes for variable in report.variables)
    cli("export", store, tmp_path / "copy", "--format", "zarr")
    for dataset in (
        vstore.open_dataset(store),
        open_plain(store),
        xr.open_zarr(tmp_path / "copy", consolidated=False),
    ):
        np.testing.assert_array_equal(dataset.u.squeeze(), u)
        np.testing.assert_array_equal(dataset.v.squeeze(), v)
    cli("verify", store, "--deep")
    cli("stats", store)


@pytest.mark.parametrize("suffix", [".nc.gz", ".nc.xz", ".tar.gz", ".zip", ""])
def test_the_advised_command_runs(suffix, source, store, tmp_path):
    day = rain_file(tmp_path, 0, steps=3)
    path, content = source / f"-it's a $day {{0}}{suffix}", day.read_bytes()
    if suffix == ".zip":
        write_zip(path, {"a.nc": content}, ["a.nc"])
    else:
        content = tar_bytes({"a.nc": content}) if ".tar" in suffix else content
        path.write_bytes((lzma if ".xz" in suffix else gzip).compress(content))
    (problem,) = vstore.build(source, store, dry_run=True).problems
    command = re.search("`(.*)`", problem.way_out)[1]
    if not shutil.which(command.split()[0]):
        pytest.skip(f"{command.split()[0]} is not installed")
    subprocess.run(command, shell=True, check=True, timeout=20)
    vstore.build(source, store)
    assert_exact(store, [day])
