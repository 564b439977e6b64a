"""Joining files along a coordinate besides time."""

import netCDF4
import numpy as np
import pytest
from support.files import CUBE, Var, cube, deflated, noise, write
from support.oracle import open_file, open_plain, same

import vstore


def assert_stacked(store, files, dim, label_of):
    """Each file is at its times and labels, and nothing else is there."""
    dataset = vstore.open_dataset(store).load()
    for path in files:
        file = open_file(path)
        for found in (dataset, open_plain(store)):
            same(
                found.v.sel({"time": file.time, dim: label_of(file)}).transpose(*file.v.dims),
                file.v,
            )
    assert dataset.v.count() == sum(open_file(path).v.count() for path in files)
    same(vstore.Reader(store, ["v"]).read()["v"], dataset.v.transpose("time", ...))
    return dataset


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("member", [2, 1]),
        ("height", np.float32([0.1, 10])),
        ("model", np.array(["b", "a"], object)),
    ],
)
def test_a_scalar_coordinate(name, labels, source, store):
    files = [
        cube(source / f"{n}.nc", [0, 1], attrs={"coordinates": name}, extra={name: Var((), label)})
        for n, label in enumerate(labels)
    ]
    with pytest.raises(vstore.BuildError, match=f"--stack {name}") as caught:
        vstore.build(source, store)
    assert "--on-overlap" not in str(caught.value)
    assert vstore.build(source, store, stack=name).copied_bytes == 0
    assert_stacked(store, files, name, lambda file: file[name].values[()])


@pytest.mark.parametrize("chunk", [1, 2])
def test_a_dimension_whose_files_interleave(chunk, source, store):
    files = []
    for n, levels in enumerate([[1000, 700], [850, 500]]):
        v = Var(("time", "plev", "y", "x"), noise(n, (2, 2, 4, 5)), create=deflated(1, chunk, 4, 5))
        extra = {"v": v, "plev": Var(("plev",), levels, {"units": ["hPa", "mbar"][n]})}
        files.append(cube(source / f"{n}.nc", [0, 1], extra=extra))
    assert (vstore.build(source, store, stack="plev").copied_bytes == 0) == (chunk == 1)
    same(assert_stacked(store, files, "plev", lambda f: f.plev).plev, [1000, 850, 700, 500])


def test_bands_that_are_no_dimension_coordinate(source, store):
    files = []
    for band in (7, 8):
        extra = {"band_id": Var(("band",), [band]), "wavelength": Var(("band",), [band / 2])}
        attrs = {"coordinates": "band_id wavelength"}
        files.append(cube(source / f"{band}.nc", [0], attrs=attrs, extra=extra))
    assert "--stack band_id" in str(vstore.build(source, store, dry_run=True))
    vstore.build(source, store, stack="band_id")
    dataset = assert_stacked(store, files, "band_id", lambda file: file.band_id.item())
    same(dataset.wavelength, [3.5, 4])


def test_a_control_run_beside_its_perturbed_members(source, store):
    files = []
    for n, members in enumerate([[0], [1, 2]]):
        v = Var(("time", "number", "y", "x"), noise(n, (1, len(members), 4, 5)))
        extra = {"v": v, "number": Var(("number",), members)}
        files.append(cube(source / f"{n}.nc", [0], extra=extra))
    assert "--stack number" in str(vstore.build(source, store, dry_run=True))
    vstore.build(source, store, stack="number")
    assert_stacked(store, files, "number", lambda file: file.number)


def test_a_cmip_ensemble_names_its_members_in_an_attribute(source, store):
    def member_file(label, hours):
        extra = {
            "time": Var(
                ("time",), hours, {"units": "hours since 2010-01-01", "bounds": "time_bnds"}
            ),
            "time_bnds": Var(("time", "bnds"), np.add.outer(hours, [0, 1])),
            "height": Var((), 2.0, {"positive": "up"}),
        }
        path = cube(
            source / f"{label}_{hours[0]}.nc", hours, attrs={"coordinates": "height"}, extra=extra
        )
        with netCDF4.Dataset(path, "a") as file:
            file.variant_label = label
        return path

    files = [member_file("r1i1p1f1", [0, 1]), member_file("r1i1p1f1", [2, 3])]
    files.append(member_file("r2i1p1f1", [0, 1, 2]))
    write(
        source / "fx.nc", {"orog": Var(CUBE[1:], noise(0, (4, 5)))}, {"variant_label": "r0i0p0f0"}
    )
    with pytest.raises(vstore.BuildError, match="--stack variant_label") as caught:
        vstore.build(source, store)
    assert "--on-overlap" not in str(caught.value)
    vstore.build(source, store, stack="variant_label")
    files.append(member_file("r10i1p1f1", [1, 2]))
    assert vstore.build(source, store).copied_bytes == 0
    dataset = assert_stacked(store, files, "variant_label", lambda file: file.variant_label)
    assert dataset.v.dims == ("time", "variant_label", "y", "x")
    assert dataset.sizes["variant_label"] == 3
    assert (dataset.time_bnds.dims, dataset.height.dims) == (("time", "bnds"), ())
    assert dataset.orog.dims == ("y", "x")


def test_two_coordinates_and_a_side_variable_that_differs(source, store):
    files = {}
    for scenario, member in [(26, 1), (26, 2), (85, 1)]:
        extra = {"scenario": Var((), scenario), "member": Var((), member)}
        extra["co2"] = Var(("time",), [scenario, scenario + 1.0])
        files[scenario, member] = cube(source / f"{scenario}_{member}.nc", [0, 1], extra=extra)
    vstore.build(source, store, stack="scenario,member")
    dataset = vstore.open_dataset(store).load()
    for (scenario, member), path in files.items():
        for name in ("v", "co2"):
            same(dataset[name].sel(scenario=scenario, member=member), open_file(path)[name])
    assert dataset.v.sel(scenario=85, member=2).isnull().all()


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        ({}, "coordinates along which they are joined"),
        ({"level": Var((), 3.0, {"units": "km"})}, "Units differ"),
        ({"level": Var((), 1.0, {"units": "m"})}, "--on-overlap"),
        ({"level": Var(("y", "x"), np.ones((4, 5)))}, "2 dimensions"),
        ({"level": Var((), 3.0), "x": Var(("x",), np.arange(5.0))}, "Grids differ"),
    ],
)
def test_what_cannot_be_joined_is_refused(odd, words, source, store):
    for level in (1.0, 2.0):
        cube(source / f"{level}.nc", [0], extra={"level": Var((), level, {"units": "m"})})
    cube(source / "odd.nc", [0], extra=odd)
    with pytest.raises(vstore.BuildError, match=words) as caught:
        vstore.build(source, store, stack="level")
    assert {problem.file for problem in caught.value.problems} == {"odd.nc"}


def test_a_misspelt_name_is_refused(source, store):
    cube(source / "a.nc", [0], extra={"member": Var((), 1)})
    with pytest.raises(vstore.BuildError, match="Did you mean 'member'"):
        vstore.build(source, store, stack="membr")
