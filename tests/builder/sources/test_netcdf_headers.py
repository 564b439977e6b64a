"""What a NetCDF source shows, against netCDF-C."""

import zlib

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
from support.files import CUBE, SHARED, Var, cube, deflated, noise, write
from support.netcdf_c import assert_as_netcdf_c, opened

from vstore.builder.sources.source import read_whole
from vstore.schema.catalog import NATIVE
from vstore.schema.records import UnfitFileError


@pytest.mark.skipif(not SHARED.exists(), reason="needs ../shared/collections")
def test_the_first_file_of_each_real_collection():
    folders = [path for path in (SHARED / "collections").iterdir() if path.is_dir()]
    assert folders
    for folder in folders:
        assert_as_netcdf_c(min(path for path in folder.rglob("*") if path.is_file()))


ATTRIBUTES = {
    "plain": {"scale_factor": np.float32(0.1), "valid_range": np.int16([0, 9]), "units": "°C"},
    "latin-1": {"units": b"\xb0C", "empty": "", "none": np.zeros(0, "f4")},
    "misused": {"scale_factor": "2", "missing_value": [1.0, 2.0], "coordinates": 3, "dtype": "x"},
}
FORMATS = ["NETCDF4", "NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"]


@pytest.fixture(autouse=True)
def _no_layout_is_known(monkeypatch):
    monkeypatch.setattr("vstore.builder.sources.netcdf.references._parsed_kinds", {})


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("attrs", ATTRIBUTES)
def test_variables_of_every_form(kind, attrs, tmp_path):
    variables = {
        "v": Var(CUBE, noise(0, (7, 3, 5), "i2"), ATTRIBUTES[attrs]),
        "short": Var(("time", "y"), noise(1, (7, 3), "i1"), written=slice(0, 2)),
        "square": Var(("x", "x"), noise(2, (5, 5), "f8")),
        "x": Var(("y", "x"), noise(3, (3, 5))),
        "y": Var((), np.float32(4)),
        "name": Var(("time", "y"), np.full((7, 3), b"a"), {"_FillValue": b"-"}),
    }
    chunks = assert_as_netcdf_c(write(tmp_path / "a.nc", variables, ATTRIBUTES[attrs], kind))
    assert (chunks["v"].table[..., 0] == 0).all()


def test_groups_share_and_shadow_dimensions(tmp_path):
    extra = {
        "g/w": Var(("time", "z"), noise(0, (5, 2)), create=deflated(2, 2)),
        "g/h/text": Var(("z",), np.array(["ä", ""], object), {"words": ["a", "b"]}),
        "k/w": Var(("z",), noise(0, (3,))),
    }
    assert_as_netcdf_c(cube(tmp_path / "a.nc", range(5), extra=extra))


@pytest.mark.parametrize("version", ["earliest", "latest"])
@pytest.mark.parametrize("user_block", [0, 512, 8192])
def test_plain_hdf5(version, user_block, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w", libver=version, userblock_size=user_block) as file:
        file["z"], file["b"] = noise(0, (3, 3)), noise(1, (4, 3), ">i2")
        file.create_dataset("g/c", data=noise(2, (4, 5)), chunks=(3, 2), compression=1)
        file.create_dataset("growing", data=noise(3, (4,)), maxshape=(None,))
        file["flag"], file["words"] = np.array([True, False]), np.array([b"ab", b"c"])
        file["x"], file["on_x"] = np.arange(6.0), noise(4, (6,))
        file["x"].make_scale()
        file["on_x"].dims[0].attach_scale(file["x"])
        file["link"] = h5py.SoftLink("/b")
        file["z"].attrs.update({"many": np.array([b"a", b"bc"]), "cut": np.bytes_(b"a\0b")})
        file["b"].attrs.update({name: np.array([1, 2], ">i2") for name in "abcdefghijkl"})
    chunks = assert_as_netcdf_c(tmp_path / "a.h5")
    assert all((one.table[..., 0] == 0).all() for one in chunks.values())


def test_partial_chunks_that_skip_the_filters_are_copied(tmp_path):
    """HDF5 writes such chunks raw and leaves their mask at 0. h5py cannot set the option."""
    values = noise(0, (4, 4))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("v", (4, 6), "f4", chunks=(4, 4), compression=1)
        dataset.id.write_direct_chunk((0, 0), zlib.compress(values.tobytes()))
        dataset.id.write_direct_chunk((0, 4), values.tobytes())
    with opened(tmp_path / "a.h5") as source:
        (chunks,) = source.chunks([source.variables["v"]]).values()
    assert chunks.table[..., 0].tolist() == [[0, NATIVE]]


@pytest.mark.parametrize("kind", ["link", "virtual", "raw"])
def test_data_in_other_files_is_refused_by_name(kind, tmp_path):
    other = str(cube(tmp_path / "other.nc", [0]))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["here"] = np.arange(3)
        if kind == "link":
            file["v"] = h5py.ExternalLink(other, "x")
        elif kind == "raw":
            file.create_dataset("v", (5,), "f8", external=[(other, 0, 40)])
        else:
            layout = h5py.VirtualLayout((5,), "f8")
            layout[:] = h5py.VirtualSource(other, "x", (5,))
            file.create_virtual_dataset("v", layout)
    with opened(tmp_path / "a.h5") as source:
        assert read_whole(source, source.variables["here"]).tolist() == [0, 1, 2]
        with pytest.raises(UnfitFileError, match="in other files"):
            read_whole(source, source.variables["v"])


def failing(*_):
    raise RuntimeError("a parser that always fails")


def test_the_parser_gives_the_first_file_and_its_failure_is_not_hidden(tmp_path, monkeypatch):
    paths = [cube(tmp_path / f"{n}.nc", range(n), create=deflated(1, 4, 5)) for n in (2, 3)]
    with monkeypatch.context() as patch:
        patch.setattr("virtualizarr.parsers.HDFParser.__call__", failing)
        with pytest.raises(RuntimeError, match="always fails"):
            assert_as_netcdf_c(paths[0])
    assert_as_netcdf_c(paths[0])
    monkeypatch.setattr("virtualizarr.parsers.HDFParser.__call__", failing)
    assert_as_netcdf_c(paths[1])


def test_the_netcdf3_parser_is_the_way_in(tmp_path, monkeypatch):
    monkeypatch.setattr("virtualizarr.parsers.NetCDF3Parser.__call__", failing)
    path = cube(tmp_path / "a.nc", range(2), shape=(13, 17), format="NETCDF3_CLASSIC")
    with pytest.raises(RuntimeError, match="always fails"):
        assert_as_netcdf_c(path)


def created(file, *steps, kind=h5py.h5t.IEEE_F32LE):
    """A dataset `v` with creation properties that h5py's own interface does not combine."""
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    for method, *arguments in steps:
        getattr(properties, method)(*arguments)
    h5py.h5d.create(file.id, b"v", kind, h5py.h5s.create_simple((3, 6)), properties)
    file["v"][...] = noise(0, (3, 6), "i2")


CHUNKED = "set_chunk", (2, 4)
TEN_BITS = h5py.h5t.STD_I16LE.copy()
TEN_BITS.set_precision(10)
TEN_BITS.set_offset(2)


@pytest.mark.parametrize(
    ("steps", "more", "is_referenced"),
    [
        ([CHUNKED, ("set_deflate", 1), ("set_fletcher32",), ("set_deflate", 2)], {}, True),
        ([CHUNKED, ("set_fletcher32",), ("set_shuffle",), ("set_deflate", 1)], {}, True),
        ([CHUNKED, ("set_alloc_time", h5py.h5d.ALLOC_TIME_EARLY)], {}, True),
        ([CHUNKED, ("set_deflate", 1), ("set_shuffle",)], {}, False),
        ([("set_layout", h5py.h5d.COMPACT)], {}, False),
        ([], {"kind": h5py.h5t.IEEE_F64BE}, True),
        ([], {"kind": TEN_BITS}, False),
    ],
)
def test_unusual_storage(steps, more, is_referenced, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w", libver="latest") as file:
        created(file, *steps, **more)
    for _ in ("first of its kind", "sibling"):
        assert (assert_as_netcdf_c(tmp_path / "a.h5")["v"].table is not None) == is_referenced


@pytest.mark.parametrize("engine", ["h5netcdf", "scipy"])
@pytest.mark.parametrize("unlimited", [[], ["time"]])
def test_files_of_other_writers(engine, unlimited, tmp_path):
    pytest.importorskip(engine)
    fields = {"v": (CUBE, noise(0, (3, 4, 5)), {"units": "K"}), "s": ("time", ["a", "bö", ""])}
    dataset = xr.Dataset(fields, {"time": [0.0, 1.0, 2.0], "x": np.arange(5)})
    dataset.to_netcdf(tmp_path / "a.nc", engine=engine, unlimited_dims=unlimited)
    assert_as_netcdf_c(tmp_path / "a.nc")


def test_a_variable_that_ends_before_two_unlimited_dimensions(tmp_path):
    """Against the written values: netCDF-C misplaces them."""
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        dims = [file.createDimension(name, None) for name in "ab"]
        file.createVariable("long", "i2", dims)[:3, :3] = 1
        file.createVariable("short", "i2", dims, fill_value=-1)[:2, :2] = [[1, 2], [3, 4]]
    with opened(tmp_path / "a.nc") as source:
        values = read_whole(source, source.variables["short"])
    assert values.tolist() == [[1, 2, -1], [3, 4, -1], [-1, -1, -1]]


@pytest.mark.parametrize("name", ["zarr.json", "zarr.json/v", ".."])
def test_names_that_zarr_keeps_for_itself_are_refused(name, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file[name] = noise(0, 3)
    with opened(tmp_path / "a.h5") as source, pytest.raises(UnfitFileError, match="this name"):
        source.chunks([source.variables[name]])
