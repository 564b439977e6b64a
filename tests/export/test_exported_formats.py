"""Exports of stores with gaps, leads and field codecs."""

import json

import netCDF4
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_array_equal
from support import grib
from support.files import CUBE, HOURS, Var, write
from support.processes import cli

import vstore

RUNS, LEADS = (0, 12, 24), (0, 6, 18)


def field(run, lead):
    return grib.cells(100 * run + lead)


@pytest.fixture(scope="module")
def forecasts(tmp_path_factory):
    """The last run lacks its last lead."""
    folder = tmp_path_factory.mktemp("forecasts")
    for run in RUNS:
        leads = LEADS[:-1] if run == RUNS[-1] else LEADS
        messages = (grib.message(field(run, lead), run=run, lead=lead) for lead in leads)
        grib.write(folder / "source" / f"{run:02}.grib2", *messages)
    vstore.build(folder / "source", folder / "store", forecasts=True)
    return folder / "store"


@pytest.mark.parametrize("kind", ["zarr", "zarr2"])
def test_a_copy_of_grib_forecasts_needs_no_codec_of_ours(kind, forecasts, tmp_path):
    cli("export", forecasts, tmp_path / "out", "--format", kind)
    copy = xr.open_zarr(tmp_path / "out", consolidated=False, decode_timedelta=True)
    expected = np.array([[field(run, lead) for lead in LEADS] for run in RUNS])
    expected[-1, -1] = np.nan
    assert_array_equal(copy.t, expected)
    assert_array_equal(copy.valid_time, copy.time + copy.step)
    documents = [*tmp_path.rglob("zarr.json"), *tmp_path.rglob(".zarray")]
    assert not any("vstore.grib" in path.read_text() for path in documents)


def test_a_part_of_the_leads_serves_the_samples_that_it_holds(forecasts, tmp_path):
    part = "--region", "step=1:3", "--start", "2020-01-01T12"
    cli("export", forecasts, tmp_path / "out", "--format", "zarr", *part)
    assert (
        json.loads((tmp_path / "out/_vstore/zarr.json").read_text())["attributes"]["format_version"]
        == 3
    )
    samples = vstore.samples({"t": vstore.Reader(tmp_path / "out").stream("t", at=["6h", "18h"])})
    assert len(samples) == 1
    assert_array_equal(samples[0]["t"][:, 0], [field(12, 6), field(12, 18)])


def test_references_cannot_name_the_grib_codec(forecasts, tmp_path):
    refusal = cli("export", forecasts, tmp_path / "refs.json", "--format", "kerchunk", status=1)
    assert "vstore.grib" in refusal.stderr
    assert "--format zarr" in refusal.stderr


def test_steps_that_a_variable_lacks_are_no_samples_of_its_copy(source, store, tmp_path):
    for lead in range(4):
        names = ["t"] if lead == 2 else ["t", "u"]
        messages = (grib.message(field(0, lead), name, lead=lead) for name in names)
        grib.write(source / f"{lead}.grib2", *messages)
    vstore.build(source, store)
    cli("export", store, tmp_path / "out", "--format", "zarr", "--start", "2020-01-01T01")
    samples = vstore.samples({"u": vstore.Reader(tmp_path / "out").stream("u")})
    assert_array_equal([item["u"][0, 0] for item in samples], [field(0, 1), field(0, 3)])


def test_unwritten_chunks_and_letters_beyond_ascii(source, store, tmp_path):
    values = np.ones((2, 20, 30), "f4")
    chunked = {"chunksizes": (1, 20, 30), "fill_value": np.nan}
    variables = {
        "time": Var(("time",), [0, 1], {"units": HOURS}),
        "v": Var(CUBE, values, {"units": "°C"}),
        "never": Var(CUBE, values, create=chunked, written=slice(0, 0)),
    }
    write(source / "a.nc", variables)
    vstore.build(source, store)
    cli("export", store, tmp_path / "refs.parquet", "--format", "kerchunk-parquet")
    vstore.build(tmp_path / "refs.parquet", tmp_path / "again")
    assert vstore.open_dataset(tmp_path / "again").never.isnull().all()
    cli("export", store, tmp_path / "out.zarr", "--format", "zarr2")
    with netCDF4.Dataset(f"file://{tmp_path}/out.zarr#mode=zarr,file") as copy:
        assert copy["v"].units == "°C"
