"""A file that is read after a nearly equal one shows its own header, and nothing of the other's."""

import h5py
import numpy as np
import pytest
from support.files import HOURS, Var, cube, deflated, noise
from support.netcdf_c import assert_as_netcdf_c, opened
from support.oracle import assert_exact

import vstore
from vstore.builder.sources.netcdf import siblings

ATTRS = {"scale_factor": 0.5, "add_offset": 1.0, "_FillValue": 7, "comment": "one"}
MANY = {f"note{number}": "same" for number in range(12)}
"""Over eight attributes lie outside the dataset's own header."""
PLANE = np.arange(20.0).reshape(4, 5)

JOINABLE = {
    "nothing": {},
    "attribute": {"attrs": {"comment": "two"}},
    "scale": {"attrs": {"scale_factor": 0.25}},
    "offset": {"attrs": {"add_offset": 2.0}},
    "fill value": {"attrs": {"_FillValue": 8}},
    "no shuffle": {"create": deflated(1, 4, 5, shuffle=False)},
    "checksum": {"create": deflated(1, 4, 5, fletcher32=True)},
    "compressor": {"create": {"compression": "zstd", "chunksizes": (1, 4, 5)}},
    "chunking": {"create": deflated(1, 2, 5)},
    "signedness": {"dtype": "u2"},
    "byte order": {"dtype": ">i2"},
    "steps": {"steps": 2},
    "epoch": {"units": "hours since 2011-01-01"},
    "field without time": {"plane": PLANE + np.eye(4, 5)},
}
OTHER_GRID = {
    "shape": {"extra": {"x": Var(("x",), np.arange(4.0)), "lat": None, "v": None, "plane": None}},
    "coordinate": {"extra": {"x": Var(("x",), np.arange(5) * 0.1 + [5, 5, 5, 5, 5.01])}},
    "latitude": {"lat": PLANE + np.eye(4, 5)},
}


def sibling(path, hour, more=None, **changes):
    times = hour + np.arange(changes.get("steps", 1), dtype="f8")
    extra = {
        "time": Var(("time",), times, {"units": changes.get("units", HOURS)}),
        "lat": Var(("y", "x"), changes.get("lat", PLANE), {"units": "degrees_north"}),
        "plane": Var(("y", "x"), changes.get("plane", PLANE)),
    }
    return cube(
        path,
        times,
        dtype=changes.get("dtype", "i2"),
        attrs=ATTRS | (more or {}) | changes.get("attrs", {}),
        create=changes.get("create", deflated(1, 4, 5)),
        extra=extra | changes.get("extra", {}),
    )


@pytest.fixture
def decoded(monkeypatch):
    """The names of the datasets whose headers are decoded, by a process that knows none."""
    names, declaration_of = [], siblings.declaration_of

    def noting(dataset):
        names.append(h5py.Dataset(dataset).name)
        return declaration_of(dataset)

    monkeypatch.setattr(siblings, "_kept", {})
    monkeypatch.setattr(siblings, "declaration_of", noting)
    return names


@pytest.mark.parametrize("more", [{}, MANY], ids=["few attributes", "many"])
def test_an_equal_header_is_decoded_once(more, decoded, tmp_path):
    for hour in range(3):
        assert_as_netcdf_c(sibling(tmp_path / f"{hour}.nc", hour, more, create={}))
    assert sorted(decoded) == ["/lat", "/plane", "/time", "/v", "/x", "/y"]


@pytest.mark.parametrize("more", [{}, MANY], ids=["few attributes", "many"])
@pytest.mark.parametrize("change", JOINABLE | OTHER_GRID)
def test_one_difference(change, more, tmp_path):
    usual = sibling(tmp_path / "usual.nc", 0, more)
    odd = sibling(tmp_path / "odd.nc", 0, more, **(JOINABLE | OTHER_GRID)[change])
    for path in (usual, odd, usual):
        assert_as_netcdf_c(path)


@pytest.mark.parametrize("version", ["earliest", "latest"])
def test_differences_in_what_datasets_share(version, decoded, tmp_path):
    """The datasets' own headers are equal, and HDF5 has the shared part in its cache."""
    for text, dtype in (("one", "<i4"), ("two", "<u4")):
        with h5py.File(tmp_path / "a.h5", "w", libver=version) as file:
            file["type"] = np.dtype(dtype)
            file["gap"] = noise(0, 500)
            file.attrs["title"] = "loads the heap of texts"
            file.create_dataset("named", (9,), file["type"])
            file.create_dataset("text", (9,), "i2").attrs["units"] = text
            file.create_dataset("typed", (9,), "i2").attrs.create("n", 1, dtype=file["type"])
            file["z"] = noise(0, 500)
        with opened(tmp_path / "a.h5") as source:
            assert source.variables["named"].dtype == dtype
            assert source.variables["text"].attrs["units"] == text
            assert source.variables["typed"].attrs["n"].dtype == dtype


@pytest.mark.parametrize("link", ["hard", "soft"])
def test_a_dataset_with_two_names(link, decoded, tmp_path):
    for value in (1, 2):
        with h5py.File(tmp_path / "a.h5", "w", libver="latest", track_order=True) as file:
            if link == "soft":
                file["first"] = h5py.SoftLink("/v")
            file["v"] = noise(0, 5)
            file["v"].attrs.update({f"n{number}": value for number in range(12)})
            file["z"] = file["v"]
        with opened(tmp_path / "a.h5") as source:
            assert {variable.attrs["n11"] for variable in source.variables.values()} == {value}


def test_a_dataset_that_was_opened_to_tell_the_format(decoded, tmp_path):
    for value in (1, 2):
        with h5py.File(tmp_path / "a.h5", "w") as file:
            file.create_dataset("what", data=noise(0, 5)).attrs["n"] = value
        with opened(tmp_path / "a.h5") as source:
            assert source.variables["what"].attrs["n"] == value


def test_an_archive_in_which_every_other_file_differs(source, store):
    for number, changes in enumerate(JOINABLE.values()):
        sibling(source / f"{number:02}a.nc", 4 * number)
        sibling(source / f"{number:02}b.nc", 4 * number + 1, **changes)
    vstore.build(source, store, jobs=1, variables=["v"])
    assert_exact(store, source, skip=["plane"])


@pytest.mark.parametrize("change", ["coordinate", "latitude"])
def test_one_other_coordinate_value_is_refused(change, source, store):
    for hour in range(4):
        sibling(source / f"{hour}.nc", hour, **OTHER_GRID[change] if hour == 2 else {})
    with pytest.raises(vstore.BuildError, match=r"(?s)Grids differ.*2\.nc"):
        vstore.build(source, store, jobs=1)
