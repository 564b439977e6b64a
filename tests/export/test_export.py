"""Kerchunk references out and in, and real copies."""

import json
import signal

import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr
from support.files import CUBE, cube, mixed_files, rain_file, tree
from support.oracle import assert_exact, assert_matches, netcdf_files, same, truth
from support.processes import cli, cli_json, python

import vstore


def open_references(path):
    options = {"fo": str(path), "remote_protocol": "file"}
    backend = {"consolidated": False, "storage_options": options}
    return xr.open_dataset("reference://", engine="zarr", backend_kwargs=backend).load()


@pytest.mark.parametrize("kind", ["kerchunk", "kerchunk-parquet"])
def test_references_open_with_fsspec_and_come_back_in(kind, source, store, tmp_path):
    mixed_files(source)
    assert vstore.build(source, store).copied_bytes
    out = tmp_path / ("refs.json" if kind == "kerchunk" else "refs.parquet")
    cli("export", store, out, "--format", kind)
    assert_matches(open_references(out), netcdf_files(source))
    vstore.build(out, tmp_path / "again")
    assert_exact(tmp_path / "again", source)


def test_references_refuse_what_they_cannot_express(source, store, tmp_path):
    mixed_files(source)
    vstore.build(source, store, misfits="segment")
    command = "export", store, tmp_path / "refs.json", "--format", "kerchunk"
    assert "--misfits copy" in cli(*command, status=1).stderr
    vstore.build(source, store, misfits="copy")
    assert "--format zarr" in cli(*command, "--chunks", "time=2", status=2).stderr
    cube(source / "1 ä.nc", [3])
    assert "has changed" in cli(*command, status=1).stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["source", "store"]


def kerchunk_references(source, out):
    from kerchunk.combine import MultiZarrToZarr
    from kerchunk.df import refs_to_dataframe
    from kerchunk.hdf import SingleHdf5ToZarr

    singles = [
        SingleHdf5ToZarr(str(path), inline_threshold=100).translate()
        for path in netcdf_files(source)
    ]
    options = {"concat_dims": ["time"], "identical_dims": ["y", "x", "lat", "lon", "height", "crs"]}
    combined = MultiZarrToZarr(singles, **options).translate()
    if out.suffix == ".json":
        out.write_text(json.dumps(combined))
    else:
        refs_to_dataframe(combined, str(out), record_size=50)
    return out


@pytest.mark.parametrize("name", ["refs.json", "refs.parquet"])
def test_references_made_by_kerchunk_are_taken_over(name, source, store, tmp_path):
    for day in range(3):
        rain_file(source / f"{day}", day, shape=(40, 30))
    references = kerchunk_references(source, tmp_path / name)
    report = vstore.build(references, store)
    assert (report.files, report.scanned, report.copied_bytes) == (3, 0, 0)
    assert "Not checked" in str(report)
    assert_exact(store, source)
    assert not vstore.build(references, store).committed
    cli("verify", store, "--deep")
    rain_file(source / "1", 1, version=1)
    with pytest.raises(vstore.VstoreError, match=r"rain_001\.nc has changed"):
        vstore.Reader(store).read()


@pytest.mark.parametrize(
    "content", ["{", "[]", '{"version": 1, "refs": {}}', '{"a/.zarray": "{}"}']
)
def test_broken_references(content, store, tmp_path):
    (references := tmp_path / "refs.json").write_text(content)
    assert "refs.json" in cli("build", references, store, status=1).stderr
    assert not store.exists()


@pytest.mark.parametrize("misfits", ["copy", "segment"])
@pytest.mark.parametrize("kind", ["zarr", "zarr2"])
def test_a_whole_copy_is_exact(kind, misfits, source, store, tmp_path):
    mixed_files(source)
    vstore.build(source, store, misfits=misfits)
    cli("export", store, tmp_path / "out", "--format", kind, "--chunks", "time=4,x=2")
    copy = xr.open_zarr(tmp_path / "out", consolidated=False).load()
    copy["label"] = copy.label.astype(object if kind == "zarr" else str)
    copy = copy.squeeze("_scalar_") if kind == "zarr2" else copy
    assert copy.v.encoding["chunks"] == (4, 4, 2)
    assert_matches(copy, netcdf_files(source))


def test_a_reader_serves_a_copy_of_a_part(source, built, tmp_path):
    out = tmp_path / "out.zarr"
    choice = (
        "--variables",
        "RR",
        "--start",
        "2010-01-01T20",
        "--end",
        "2010-01-03",
        "--region",
        "y=2:11,x=:-1",
    )
    cli("export", built, out, "--format", "zarr", "--chunks", "time=24,y=4,x=4", *choice)
    expected = truth(source)[20:48, 2:11, :-1]
    for path in source.iterdir():
        path.unlink()
    xr.testing.assert_equal(xr.open_zarr(out, consolidated=False).RR, expected)
    assert set(vstore.open_dataset(out).variables) == {"RR", "time", "y", "x", "lat", "lon", "crs"}
    same(vstore.Reader(out).windows(12)[15]["RR"], expected[15:27])
    cli("stats", out)
    assert vstore.Reader(out).stats()["RR"].max == expected.max()
    assert len(vstore.Reader(out).samples(2, 1, crop={"y": 3}, weight_by="RR")) == 26
    assert cli_json("info", out)["times"][0]["steps"] == 28
    (out / "RR/c/0/0/0").unlink()
    with pytest.raises(vstore.VstoreError, match="is missing"):
        vstore.Reader(out).read()


def test_nczarr_reads_zarr2(source, store, tmp_path):
    mixed_files(source)
    vstore.build(source, store)
    cli("export", store, tmp_path / "out.zarr", "--format", "zarr2", "--chunks", "time=4")
    with netCDF4.Dataset(f"file://{tmp_path}/out.zarr#mode=zarr,file") as copy:
        assert copy["v"].dimensions == CUBE
        for name in ("v", "count", "packed"):
            same(copy[name][:].astype("f8").filled(np.nan), truth(source, name))
        assert (copy["height"][:].item(), "".join(copy["label"][4])) == (2, "step 1.1")
        assert copy["time"][:].tolist() == [350_640 + hour for hour in range(9)]


def test_nothing_is_overwritten_unasked(source, built, tmp_path):
    out = tmp_path / "out"
    cli("export", built, out, "--format", "zarr")
    before = tree(tmp_path)
    assert "--overwrite" in cli("export", built, out, "--format", "zarr2", status=1).stderr
    for target in (built, built / "inner", source, source / "rain_000.nc", tmp_path):
        cli("export", built, target, "--format", "zarr", "--overwrite", status=1)
    assert tree(tmp_path) == before
    cli("export", built, out, "--format", "zarr2", "--overwrite")
    assert zarr.open_group(out, mode="r").metadata.zarr_format == 2


def test_a_killed_export_never_looks_complete(source, built, tmp_path):
    code = """
        import os, signal, vstore.cli
        from vstore.storage.folder import Folder
        write = Folder.set
        def fatal(self, values):
            write(self, values)
            if "RR/c/40/0/0" in values:
                os.kill(os.getpid(), signal.SIGKILL)
        Folder.set = fatal
        vstore.cli.main()
    """
    command = "export", built, tmp_path / "out", "--format", "zarr"
    python(code, *command, status=-signal.SIGKILL)
    assert not (tmp_path / "out").exists()
    assert not list(tmp_path.rglob("zarr.json"))
    cli(*command)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "source", "store"]


@pytest.mark.parametrize(
    ("option", "words"),
    [
        (["--chunks", "time=0"], "above zero"),
        (["--chunks", "z=4"], "Unknown dimension"),
        (["--variables", "rain"], "Unknown variable"),
        (["--region", "y=0:99"], "from 0 to 12"),
        (["--start", "2020-01-01"], "outside the data"),
    ],
)
def test_bad_choices(option, words, built, tmp_path):
    assert (
        words
        in cli("export", built, tmp_path / "out", "--format", "zarr", *option, status=2).stderr
    )
    assert not (tmp_path / "out").exists()
