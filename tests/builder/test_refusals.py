"""What must be refused, with the file, the cause and the way out, and with nothing written."""

import os
import signal
import struct
import threading

import h5py
import netCDF4
import numpy as np
import psutil
import pytest
from support.files import CUBE, Var, axes, cube, noise, rain_file, tree, write
from support.oracle import assert_exact
from support.processes import cli, cli_json, wait_until

import vstore
from vstore.builder import workers
from vstore.builder.scan import job as scan_job
from vstore.errors import BuildError


def refused(source, store, **options):
    with pytest.raises(BuildError) as caught:
        vstore.build(source, store, **options)
    assert not store.exists()
    return caught.value


LAT = noise("lat", (4, 5), "f8")


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        ({"extra": {"x": Var(("x",), np.arange(5) * 0.1 + 5.01)}}, ["Grids differ", "x:", "5.01"]),
        ({"extra": {"y": Var(("y",), (np.arange(4) * 0.1 + 47)[::-1])}}, ["Grids differ", "y:"]),
        ({"shape": (4, 6), "extra": {"lat": None}}, ["Grids differ", "x=6", "x=5"]),
        ({"extra": {"lat": Var(("y", "x"), LAT + 0.01)}}, ["Grids differ", "lat:"]),
        (
            {"extra": {"crs": Var((), 0, {"grid_mapping_name": "b"})}},
            ["Grids differ", "'b'", "'a'"],
        ),
        ({"attrs": {"units": "degC"}}, ["Units differ", "v:", "'degC'", "'K'"]),
        ({"extra": axes([2.0], calendar="noleap")}, ["Calendars differ", "noleap", "standard"]),
    ],
)
def test_the_odd_file_is_named(odd, words, source, store):
    common = {"lat": Var(("y", "x"), LAT), "crs": Var((), 0, {"grid_mapping_name": "a"})}
    good = [cube(source / f"{n}.nc", [n], attrs={"units": "K"}, extra=common) for n in range(2)]
    keywords = {"attrs": {"units": "K"}} | odd | {"extra": common | odd.get("extra", {})}
    cube(source / "0-odd.nc", [2], **keywords)
    error = refused(source, store)
    assert {problem.file for problem in error.problems} == {"0-odd.nc"}
    assert all(word in str(error) for word in [*words, "--exclude"])
    vstore.build(source, store, exclude="*-odd.nc")
    assert_exact(store, good)


def test_a_shift_on_a_fine_grid_does_not_pass_for_rounding(source, store):
    for n in range(2):
        cube(source / f"{n}.nc", [n], extra={"x": Var(("x",), 4.5e6 + 0.25 * (np.arange(5) + n))})
    assert "Grids differ" in str(refused(source, store))


@pytest.mark.parametrize("misfits", ["copy", "segment"])
@pytest.mark.parametrize("choice", ["first", "last"])
def test_overlap_is_refused_until_an_owner_is_chosen(choice, misfits, source, store):
    create = {"compression": "zlib", "chunksizes": (2, 4, 5)}
    files = [cube(source / f"{n}.nc", np.arange(6) + 3 * n, create=create) for n in range(2)]
    text = str(refused(source, store))
    assert all(
        part in text for part in ("1.nc", "3 steps from 2010-01-01T03:00", "0.nc", "--on-overlap")
    )
    vstore.build(source, store, on_overlap=choice, misfits=misfits)
    assert_exact(store, files if choice == "last" else files[::-1])


def test_an_identical_duplicate_is_an_overlap(source, store):
    (source / "copy.nc").write_bytes(cube(source / "a.nc", [0, 1]).read_bytes())
    assert "repeat time steps" in str(refused(source, store))


def test_a_shared_side_variable_must_be_equal(source, store):
    for name in "ab":
        extra = {
            "v": None,
            name: Var(CUBE, noise(0, (2, 4, 5))),
            "side": Var(("time",), noise(name, 2)),
        }
        cube(source / f"{name}.nc", [0, 1], extra=extra)
    assert [problem.variable for problem in refused(source, store).problems] == ["side"]


def test_steps_repeated_within_a_file(source, store):
    file = cube(source / "a.nc", [0, 1, 1, 2])
    assert "repeat their own" in str(refused(source, store))
    vstore.build(source, store, on_overlap="last")
    assert_exact(store, [file])


@pytest.mark.parametrize(
    ("time", "word"),
    [
        (None, "no variable has units"),
        (Var(("time",), [0.0]), "no units"),
        (Var(("time",), [0.0], {"units": "hours"}), "not of the form"),
        (Var(("time",), [0.0], {"units": "months since 2000-01-01"}), "no fixed length"),
        (Var(("time",), [0.0], {"units": "days since 01-02-03"}), "ambiguous"),
        (Var(("time",), [0.0], {"units": "days since 2000-01-01 lunchtime"}), "not a date"),
        (Var(("time",), [1e30], {"units": "days since 2000-01-01"}), "250,000 years"),
    ],
)
def test_no_usable_time(time, word, source, store):
    cube(source / "a.nc", [0], extra={"time": time})
    text = str(refused(source, store))
    assert all(part in text for part in ("a.nc", word, "--time-units", "--time-from-name"))


def test_one_dimension_name_with_two_lengths(source, store):
    for name, size in (("a", 2), ("b", 3)):
        extra = {"v": None, name: Var(("time", "level"), noise(0, (1, size)))}
        cube(source / f"{name}.nc", [0], extra=extra)
    assert "--variables" in str(refused(source, store))
    vstore.build(source, store, variables="b")
    assert_exact(store, [source / "b.nc"], skip=["y", "x"])


def test_unknown_variable_and_group(source, store):
    cube(source / "a.nc", [0])
    assert "Did you mean 'v'" in str(refused(source, store, variables="V"))
    assert "Unknown group 'g'" in str(refused(source, store, group="g"))


@pytest.mark.parametrize(
    ("time", "lat", "word"),
    [
        (Var(("row", "cell"), np.ones((3, 2))), Var(("row", "cell"), np.ones((3, 2))), "a swath"),
        (Var(("row",), [0.0, 1, 2]), Var(("row", "cell"), np.ones((3, 2))), "a swath"),
        (Var(("row",), [5.0, 1, 5]), Var(("row",), np.ones(3)), "an event list"),
    ],
)
def test_swaths_and_event_lists(time, lat, word, source, store):
    time.attrs["units"] = "seconds since 2000-01-01"
    write(source / "a.nc", {"time": time, "lat": lat, "v": lat})
    assert word in str(refused(source, store))


def test_compound_types(source, store):
    with netCDF4.Dataset(cube(source / "a.nc", [0]), "a") as file:
        kind = file.createCompoundType(np.dtype([("a", "f4"), ("b", "i4")]), "pair")
        file.createVariable("pairs", kind, ("time",))
    assert "pairs" in str(refused(source, store))
    assert vstore.build(source, store, variables="v").committed


def test_only_packed_archives(source, store):
    (source / "RW2017.002_2010_netcdf.tar.gz").write_bytes(b"\x1f\x8b....")
    assert "Unpack" in str(refused(source, store))


def test_missing_or_empty_source(source, store):
    assert "No NetCDF files" in cli("build", source, store, status=1).stderr
    assert "does not exist" in cli("build", source / "nowhere", store, status=1).stderr
    assert not store.exists()


def test_a_foreign_folder_is_no_store(source, store):
    cube(source / "a.nc", [0])
    store.mkdir()
    (store / "thesis.tex").write_text("years of work")
    before = tree(source.parent)
    for target in (store, source, store / "thesis.tex"):
        assert "another path" in cli("build", source, target, status=1).stderr
    assert tree(source.parent) == before


def test_a_foreign_repository_is_no_store(source, store):
    import icechunk

    cube(source / "a.nc", [0])
    icechunk.Repository.create(icechunk.local_filesystem_storage(str(store)))
    before = tree(store)
    assert "did not build" in cli("build", source, store, status=1).stderr
    assert tree(store) == before


def absurd_netcdf3(path):
    content = cube(path, [900], format="NETCDF3_CLASSIC").read_bytes()
    path.write_bytes(content[:4] + struct.pack(">i", 2**31 - 2) + content[8:])


def absurd_hdf5(path):
    with h5py.File(cube(path, [900]), "r+") as file:
        file.create_dataset("huge", (10**6,) * 3, "f4", chunks=(1, 1, 1))


def cut(path, count, **file):
    path.write_bytes(cube(path, [900, 901], **file).read_bytes()[:count])


def short_netcdf3(path):
    content = cube(path, [900, 901], format="NETCDF3_CLASSIC").read_bytes()
    with netCDF4.Dataset(path) as file:
        last = struct.pack(">f", file["v"][-1, -1, -1])
    path.write_bytes(content[: content.rindex(last)])


BROKEN = {
    "empty": lambda path: path.write_bytes(b""),
    "html": lambda path: path.write_text("<html>404</html>"),
    "magic_only": lambda path: path.write_bytes(b"CDF\x01" + b"\x7f" * 60),
    "dangling_link": lambda path: path.symlink_to("nowhere"),
    "truncated_hdf5": lambda path: cut(path, -100),
    "netcdf3_short_by_a_value": lambda path: short_netcdf3(path),
    "netcdf3_cut_in_the_header": lambda path: cut(path, 50, format="NETCDF3_CLASSIC"),
    "absurd_netcdf3": absurd_netcdf3,
    "absurd_hdf5": absurd_hdf5,
}


@pytest.mark.parametrize("kind", BROKEN)
def test_a_broken_file_leaves_the_store_as_it_was(kind, source, built):
    rain_file(source, 3)
    BROKEN[kind](source / "broken.nc")
    before = tree(source.parent)
    message = cli("build", source, built, status=1).stderr
    assert all(part in message for part in ("cannot be read", "broken.nc", "--exclude"))
    assert tree(source.parent) == before


def crashing_scan(job):
    if "crash" in job.fingerprint.path:
        os.kill(os.getpid(), signal.SIGSEGV)
    if "spin" in job.fingerprint.path:
        threading.Event().wait()
    return scan_job.scan(job)


def test_a_file_that_crashes_or_stalls_its_scan_is_named(source, store, monkeypatch):
    for number, name in enumerate(("a", "crash", "spin", "z")):
        cube(source / f"{name}.nc", [number])
    monkeypatch.setattr("vstore.builder.survey.scan", crashing_scan)
    monkeypatch.setattr(workers, "BASE_SECONDS", 8)
    crash, spin = refused(source, store).problems
    assert (crash.file, spin.file) == ("crash.nc", "spin.nc")
    assert "Segmentation fault" in crash.found
    assert "no answer" in spin.found


def test_a_killed_scan_process_is_replaced(source, built):
    alive = [c for c in psutil.Process().children() if c.status() != psutil.STATUS_ZOMBIE]
    helpers = [child for child in alive if "builder" in " ".join(child.cmdline())]
    assert helpers
    for helper in helpers:
        helper.kill()
        wait_until(lambda helper=helper: helper.status() == psutil.STATUS_ZOMBIE)
    rain_file(source, 3)
    assert vstore.build(source, built).changes == {"added": 1}


def test_a_dry_run_reports_every_problem_briefly_and_writes_nothing(source, store):
    for day in (0, 2):
        rain_file(source, day)
    rain_file(source / "old", 2)
    for number in range(1000):
        (source / f"empty{number}.nc").touch()
    text = cli("build", source, store, "--dry-run", status=1).stdout
    assert len(text.splitlines()) < 30
    assert all(
        part in text for part in ("(1,000 files)", "--on-overlap", "24 missing steps", "(1h)")
    )
    report = cli_json("build", source, store, "--dry-run", status=1)
    assert len(report["problems"]) == 1001
    assert report["problems"][0].keys() >= {"file", "variable", "found", "expected", "way_out"}
    assert not store.exists()
    assert len(cli_json("build", source, store, status=1)["problems"]) == 1001


def test_large_grids_that_differ_in_one_value(source, store):
    lat = noise("lat", (400, 400), "f8")
    for n in range(3):
        lat[-1, -1] = n // 2
        cube(source / f"{n}.nc", [n], shape=(400, 400), extra={"lat": Var(("y", "x"), lat)})
    assert [(p.file, p.variable) for p in refused(source, store).problems] == [("2.nc", "lat")]
