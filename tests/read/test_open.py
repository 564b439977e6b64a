"""Opening a store with and without vstore."""

import json
import pickle
import warnings

import icechunk
import numpy as np
import pytest
import xarray as xr
import zarr
from support.files import rain_file
from support.oracle import assert_exact, open_file, plain_session, same, truth
from support.processes import cli, cli_json, python

import vstore


def writable(store):
    repo = icechunk.Repository.open(icechunk.local_filesystem_storage(str(store)))
    return repo.writable_session("main")


def test_rain_stays_in_the_files_behind_a_named_container(source, built):
    assert_exact(built, source)
    session = plain_session(built)
    (container,) = session.config.virtual_chunk_containers.values()
    assert (container.name, container.url_prefix) == ("vstore-source", f"{source.as_uri()}/")
    assert session.chunk_type("/RR", (30, 0, 0)) == icechunk.ChunkType.virtual
    dataset = vstore.open_dataset(built)
    assert set(dataset.variables) == {"RR", "time", "x", "y", "lat", "lon", "height", "crs"}
    assert dataset.attrs == {}


def test_info_prints_lines_that_work_without_vstore(source, built, tmp_path):
    text = cli("info", built).stdout
    assert all(part in text for part in ("RR(time=72, y=12, x=10)", "3 files", "2010-01-03T23:00"))
    lines = text[text.index("import icechunk") :]
    assert lines.strip() == cli_json("info", built)["open_without_vstore"]
    blocked = "import sys; sys.modules['vstore'] = None\n"
    python(f"{blocked}{lines}ds.RR.to_netcdf(sys.argv[1])", tmp_path / "out.nc")
    xr.testing.assert_equal(open_file(tmp_path / "out.nc").RR, truth(source))


def test_imports_stay_light(built):
    code = """
        import sys, vstore
        heavy = {"icechunk", "virtualizarr", "h5py", "dask", "torch", "netCDF4", "xarray"}
        print(sorted(heavy & sys.modules.keys()))
        vstore.Reader(sys.argv[1]).windows(2)[0]
        print(sorted(heavy & sys.modules.keys()), "vstore.builder" in sys.modules)
    """
    assert python(code, built).stdout == "[]\n['icechunk'] False\n"


def test_every_public_name_loads():
    assert all(getattr(vstore, name).__doc__ for name in vstore.__all__)
    # The test above looks for this name, and would pass without a word if it changed.
    assert vstore.BuildReport.__module__.startswith("vstore.builder.")


def test_the_store_is_read_only_and_pickles(source, built):
    store = pickle.loads(pickle.dumps(vstore.open_store(built)))
    assert store == vstore.open_store(built)
    array = zarr.open_array(store, path="RR", mode="r")
    same(array[5], truth(source)[5].fillna(999))
    assert array.nchunks_initialized == 72
    with pytest.raises(ValueError, match="read-only"):
        array[0] = 1


@pytest.mark.parametrize(
    "key",
    [
        {"time": 5},
        {"time": slice(20, 60, 7), "x": slice(None, None, -2)},
        {"time": [50, 3, 3, -1], "y": [7, 2]},
        {"time": slice(0, 0)},
        {"time": -1, "y": 4, "x": 6},
        {"y": xr.DataArray([1, 9], dims="p"), "x": xr.DataArray([8, 2], dims="p")},
    ],
)
def test_the_engine_indexes_as_xarray_does(key, source, built):
    found = xr.open_dataset(built, engine="vstore").RR.isel(key)
    xr.testing.assert_identical(found, truth(source).isel(key))


def test_the_engine_is_lazy_and_honours_its_options(source, built, tmp_path):
    expected = truth(source)
    raw = xr.open_dataset(built, engine="vstore", decode_cf=False, drop_variables="lat")
    assert "lat" not in raw
    assert (raw.RR.attrs["_FillValue"], raw.time.dtype.kind) == (999, "i")
    same(raw.RR, expected.fillna(999))
    assert vstore.open_dataset(built, decode_times=False).time.dtype.kind == "i"
    assert vstore.open_dataset(built, chunks={"time": 24}).RR.chunks[0] == (24, 24, 24)
    with warnings.catch_warnings(action="error"):
        vstore.open_dataset(built).to_netcdf(tmp_path / "out.nc")
    same(open_file(tmp_path / "out.nc").RR, expected)
    (source / "rain_000.nc").unlink()
    dataset = vstore.open_dataset(built)
    same(dataset.RR[24:], expected[24:])
    with pytest.raises(vstore.VstoreError, match=r"rain_000\.nc"):
        dataset.RR.load()


def test_a_newer_format_is_refused(source, built):
    session = writable(built)
    zarr.open_group(session.store, path="_vstore").attrs["format_version"] = 99
    session.commit("from the future")
    for command in (["info", built], ["build", source, built], ["verify", built]):
        assert "Upgrade vstore" in cli(*command, status=1).stderr


def test_data_edited_by_another_tool_is_not_misread(source, built):
    own = vstore.Reader(built).snapshot_id
    session = writable(built)
    zarr.open_group(session.store).attrs["note"] = "harmless"
    session.commit("a note")
    assert_exact(built, source)
    session = writable(built)
    zarr.open_array(session.store, path="RR")[0] = np.ones((12, 10))
    session.commit("an edit")
    with pytest.raises(vstore.VstoreError, match=f"Another tool has changed RR.*{own}"):
        vstore.Reader(built)
    vstore.build(source, built)
    assert_exact(built, source)


def test_a_store_cannot_reach_outside_its_source(source, built, tmp_path):
    secret = rain_file(tmp_path / "private", 0)
    session = writable(built)
    index = zarr.open_array(session.store, path="_vstore/index")
    for slot, text in enumerate(index[:]):
        if isinstance(record := json.loads(text), dict) and "table" in record:
            index[slot] = text.replace("rain_000.nc", f"../private/{secret.name}")
    session.commit("point elsewhere")
    with pytest.raises(vstore.VstoreError, match="outside its source"):
        vstore.Reader(built).read()


@pytest.mark.parametrize(
    ("keywords", "words"),
    [({"ref": "nope"}, "Available: main"), ({"group": "nope"}, "Unknown group")],
)
def test_unknown_names(keywords, words, built):
    with pytest.raises(vstore.VstoreError, match=words):
        vstore.open_dataset(built, **keywords)


@pytest.mark.parametrize("command", ["info", "verify", "stats", "plot"])
def test_there_is_no_store(command, store):
    assert "no store" in cli(command, store, status=1).stderr
    assert not store.exists()


def test_info_shows_the_overhead_of_a_read(source, store):
    rain_file(source, 0, chunks=(24, 12, 10))
    vstore.build(source, store)
    (cost,) = cli_json("info", store, "--window", "6h", "--crop", "y=6,x=5")["overheads"]
    assert (cost["factor"], cost["decoded_bytes"]) == (16, 24 * 12 * 10 * 4)
    assert "y=12" in cli("info", store, "--crop", "y=13", status=2).stderr
