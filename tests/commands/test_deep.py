"""`verify --deep` sees faults in either way of reading, and in the decoding that they share."""

import gzip
import os
import shutil
from contextlib import nullcontext

import h5py
import icechunk
import numpy as np
import pytest
from support import grib, radar
from support.files import CUBE, HOURS, Var, cube, deflated, mixed_files, noise, rain_file
from support.processes import cli, cli_json
from support.tars import write_tar

import vstore
from vstore.builder import workers
from vstore.builder.scan import times
from vstore.builder.sources import cf
from vstore.codecs import grib as grib_codec
from vstore.codecs import radolan
from vstore.storage import access


def mismatches(store, *more):
    return cli_json("verify", store, "--deep", *more, status=1)["mismatches"]


class InThisProcess(workers.Workers):
    def map(self, function, jobs, then=None):
        return ((key, function(job)) for key, job, _ in jobs)


@pytest.fixture
def patch(monkeypatch):
    """Jobs run here, so that they have the fault that a test puts into vstore."""
    monkeypatch.setattr(workers, "start_workers", lambda *_: nullcontext(InThisProcess(1)))
    return monkeypatch.setattr


def test_every_kind_of_variable_passes(source, store):
    mixed_files(source)
    for n in range(2):
        extra = {
            "seen": Var(
                ("time",), [5.0 + n, -1], {"units": "days since 2000-01-01", "_FillValue": -1.0}
            ),
            "age": Var(("time",), [60 * n, 120], {"units": ("hours", "minutes")[n]}),
            "single": Var(CUBE, noise(n, (2, 4, 5), "i2"), {"scale_factor": np.float32(0.3)}),
            "turned": Var(("time", *("xy", "yx")[n]), noise(n, ((2, 5, 4), (2, 4, 5))[n])),
            "letters": Var(("time", "n"), np.full((2, 3 + n), b"a", "S1")),
            "flags": Var(CUBE, np.full((2, 4, 5), 255, "u1"), {}, deflated(1, 4, 5), slice(0, 1)),
        }
        cube(source / f"late{n}.nc", [20 + 2 * n, 21 + 2 * n], extra=extra)
    for misfits in ("copy", "segment"):
        vstore.build(source, store / misfits, misfits=misfits)
        assert "every value matches" in cli("verify", store / misfits, "--deep").stdout


def test_a_group_whose_time_has_another_name_passes(source, store):
    extra = {
        "gauges/stamp": Var(("stamp",), [0.5], {"units": HOURS, "standard_name": "time"}),
        "gauges/rain": Var(("stamp", "x"), noise(0, (1, 5))),
    }
    cube(source / "a.nc", [0], extra=extra)
    vstore.build(source, store, jobs=1)
    assert "every value matches" in cli("verify", store, "--deep").stdout


def test_a_moved_archive_passes_with_or_without_its_times(source, built, tmp_path):
    moved = shutil.copytree(source, tmp_path / "moved")
    os.utime(moved / "rain_001.nc", (2e9, 2e9))
    shutil.rmtree(source)
    verdict = cli_json("verify", built, "--deep", "--source-root", moved)
    assert "rain_001.nc" in verdict["touched"]


def test_a_wrong_reference_in_the_manifest_alone(source, store, patch):
    for day in range(2):
        rain_file(source, day, steps=2)
    vstore.build(source, store)
    with h5py.File(source / "rain_000.nc") as file:
        chunk = file["RR"].id.get_chunk_info(0)
    repo = icechunk.Repository.open(icechunk.local_filesystem_storage(str(store)))
    session = repo.writable_session("main")
    url = f"vcc://{access.CONTAINER}/rain_000.nc"
    session.store.set_virtual_ref("RR/c/3/0/0", url, offset=chunk.byte_offset, length=chunk.size)
    session.commit("as a fault of vstore would", repo.lookup_snapshot(session.snapshot_id).metadata)
    (found,) = mismatches(store)
    assert found.startswith("rain_001.nc: RR: at step 1, plain Zarr gives")


def test_a_misread_packing(source, store, patch):
    cube(source / "a.nc", [0], dtype="i2", attrs={"scale_factor": 0.5, "add_offset": 1.0})
    patch(cf, "_factor", lambda variable, name: variable.attrs.get(name) and np.float64(0.5))
    vstore.build(source, store)
    assert "a.nc: v: at step 0, the Reader gives" in mismatches(store)[0]


def test_a_misread_time(source, store, patch):
    cube(source / "a.nc", [0, 1])
    right = times.decode_numbers
    patch(times, "decode_numbers", lambda numbers, *how: right(numbers - 6, *how))
    vstore.build(source, store)
    assert "-21600 s from the file's" in mismatches(store)[0]


def test_a_written_byte_taken_for_missing(source, store, patch):
    flags = Var(CUBE, np.full((2, 4, 5), 255, "u1"), {}, deflated(1, 4, 5), slice(0, 1))
    cube(source / "a.nc", [0, 1], extra={"flags": flags})
    right = cf.declared_coding
    patch(cf, "declared_coding", lambda v: cf.Coding((255,)) if v.name == "flags" else right(v))
    vstore.build(source, store)
    assert mismatches(store) == ["a.nc: flags: at step 0, the Reader gives nan for 255"]


def test_a_damaged_chunk_names_its_file(source, store):
    path = rain_file(source, 0, steps=2)
    with h5py.File(path) as file:
        chunk = file["RR"].id.get_chunk_info(1)
    with path.open("r+b") as file:
        file.seek(chunk.byte_offset + 20)
        file.write(bytes(20))
    vstore.build(source, store)
    assert mismatches(store)[0].startswith("rain_000.nc: RR: ")


def grib_files(source):
    pytest.importorskip("eccodes")
    holed = grib.cells(1)
    holed[0, 0] = np.nan
    winds = grib.joined(grib.message(holed, "u"), grib.message(grib.cells(2), "v"))
    packed = gzip.compress(grib.message(grib.cells(3), "u", lead=6))
    write_tar(source / "run.tar", {"winds.grib2": winds, "later.grib2.gz": packed})


def radolan_file(source):
    cells = np.array([[5, 0x2000 | 2500, 0x1000 | 7]], "<u2")
    (source / "raa01-rw.bin").write_bytes(radar.radolan(cells))


def odim_file(source):
    what = {"quantity": "RATE", "gain": 0.5, "offset": -1.0, "nodata": 255.0, "undetect": 0.0}
    radar.odim(source / "a.h5", {"dataset1/data1": (np.array([[0, 9], [255, 3]], "u1"), what)})


def knmi_file(source):
    radar.knmi(source / "a.h5", [("REFLECTIVITY_[DBZ]", np.array([[0, 9], [255, 3]], "u1"))])


@pytest.mark.parametrize("write", [grib_files, radolan_file, odim_file, knmi_file])
def test_other_formats_pass(source, store, write):
    write(source)
    vstore.build(source, store)
    assert "every value matches" in cli("verify", store, "--deep").stdout


@pytest.mark.parametrize(("write", "codec"), [(grib_files, grib_codec), (radolan_file, radolan)])
def test_a_fault_in_a_codec(source, store, patch, write, codec):
    right = codec.decode_into

    def mirrored(data, out, **settings):
        right(data, out, **settings)
        out[...] = out[..., ::-1].copy()

    write(source)
    patch(codec, "decode_into", mirrored)
    vstore.build(source, store)
    assert "the Reader gives" in mismatches(store)[0]
