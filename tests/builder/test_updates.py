"""A store that lives for years: updates, changed files and moved archives."""

import os
import shutil
import time

import icechunk
import numpy as np
import pytest
import xarray as xr
from support.files import cube, deflated, rain_file, tree
from support.oracle import assert_exact, open_plain, plain_session, same, truth
from support.processes import cli, cli_json

import vstore


def test_nothing_changed_means_no_scan_and_no_commit(source, built):
    before = tree(built)
    report = vstore.build(source, built)
    assert (report.committed, report.scanned) == (False, 0)
    assert tree(built) == before


@pytest.mark.parametrize(
    ("day", "version", "change"),
    [(3, 0, "added"), (9, 0, "added"), (-2, 0, "added"), (1, 1, "replaced")],
)
def test_an_update_scans_one_file_and_equals_a_fresh_build(day, version, change, source, built):
    rain_file(source, day, version=version)
    report = vstore.build(source, built)
    assert (report.scanned, report.changes) == (1, {change: 1})
    assert_exact(built, source)
    vstore.build(source, built.with_name("fresh"))
    xr.testing.assert_identical(open_plain(built), open_plain(built.with_name("fresh")))


def test_copies_are_kept_when_the_store_grows(source, store):
    def add(n):
        cube(source / f"{n}.nc", np.arange(3) + 3 * n, shape=(40, 50), create=deflated(2, 40, 50))

    for n in range(3):
        add(n)
    vstore.build(source, store)
    before = len(list((store / "chunks").iterdir()))
    os.utime(source / "1.nc")
    add(3)
    vstore.build(source, store)
    large = [p for p in (store / "chunks").iterdir() if p.stat().st_size > 5000]
    assert before < len(list((store / "chunks").iterdir()))
    # Rows 1 and 2 at first; then 4 and 5, which the new file shares and fills.
    assert len(large) == 4
    assert_exact(store, source)


def test_a_touched_file_is_only_restamped(source, built):
    os.utime(source / "rain_001.nc", (time.time() + 5,) * 2)
    same(vstore.Reader(built).read()["RR"], truth(source))
    with pytest.raises(icechunk.IcechunkError):
        open_plain(built)
    assert cli_json("verify", built)["touched"] == ["rain_001.nc"]
    report = vstore.build(source, built)
    assert (report.scanned, report.changes) == (0, {"restamped": 1})
    assert_exact(built, source)


def test_a_vanished_file_needs_prune_each_time(source, built):
    for name in ("rain_000.nc", "rain_002.nc"):
        (source / name).unlink()
        message = cli("build", source, built, status=1).stderr
        assert name in message
        assert "--prune" in message
        cli("build", source, built, "--prune")
        assert_exact(built, source)


def test_another_source_is_not_mixed_in(built, tmp_path):
    rain_file(tmp_path / "other", 7)
    assert "vstore relocate" in cli("build", tmp_path / "other", built, status=1).stderr


def test_tags_and_history(source, built):
    first = cli_json("build", source, built, "--tag", "run-1")["snapshot_id"]
    rain_file(source, 3)
    assert "is taken" in cli("build", source, built, "--tag", "run-1", status=1).stderr
    second = vstore.build(source, built).snapshot_id
    history = cli_json("info", built)["history"]
    assert [(c["snapshot_id"], c["tags"]) for c in history] == [(second, []), (first, ["run-1"])]
    assert [len(vstore.Reader(built, ref=ref).times) for ref in ("run-1", first, "main")] == [
        72,
        72,
        96,
    ]


@pytest.mark.parametrize("shift", [-3600, 0])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_replacement_that_icechunk_misses_is_never_served(
    shift, in_place, source, store, tmp_path
):
    target = rain_file(source, 0, compress=False)
    vstore.build(source, store)
    reader, status = vstore.Reader(store), target.stat()
    reader.read()
    corrected = rain_file(tmp_path / "supplement", 0, compress=False, version=1)
    assert corrected.stat().st_size == status.st_size
    target.write_bytes(corrected.read_bytes()) if in_place else corrected.replace(target)
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns + shift * 10**9))
    for read in (
        reader.read,
        vstore.Reader(store).read,
        xr.open_zarr(vstore.open_store(store), chunks=None).RR.load,
    ):
        with pytest.raises(vstore.VstoreError, match=r"rain_000\.nc has changed"):
            read()
    assert vstore.build(source, store).changes == {"replaced": 1}
    assert_exact(store, source)


def test_verify_lists_missing_changed_and_new_files(source, built):
    assert "every value matches" in cli("verify", built, "--deep").stdout
    (source / "rain_000.nc").unlink()
    rain_file(source, 1, version=1)
    rain_file(source, 3)
    verdict = cli_json("verify", built, "--deep", status=1)
    lists = [verdict[key] for key in ("missing", "changed", "new", "mismatches")]
    assert lists == [["rain_000.nc"], ["rain_001.nc"], ["rain_003.nc"], []]


def test_deep_verify_finds_a_wrong_copy(source, store):
    for n, create in enumerate([{}, {}, deflated(1, 40, 50)]):
        cube(source / f"{n}.nc", [n], shape=(40, 50), create=create)
    vstore.build(source, store)
    cli("verify", store, "--deep")
    (chunk,) = [p for p in (store / "chunks").iterdir() if p.stat().st_size == 40 * 50 * 4]
    chunk.write_bytes(bytes(40 * 50 * 4))
    cli("verify", store)
    assert "2.nc: v" in cli("verify", store, "--deep", status=1).stdout


def copy_without_mtimes(source, moved):
    shutil.copytree(source, moved, copy_function=shutil.copyfile)
    for path in moved.iterdir():
        os.utime(path, (time.time() + 5,) * 2)
    shutil.rmtree(source)
    return moved


def test_relocate_and_source_root(source, built, tmp_path):
    vstore.build(source, built, tag="before")
    moved, before = copy_without_mtimes(source, tmp_path / "new place"), tree(built)
    with pytest.raises(vstore.VstoreError, match="relocate"):
        vstore.Reader(built).read()
    same(vstore.Reader(built, source_root=moved).read()["RR"], truth(moved))
    same(xr.open_zarr(vstore.open_store(built, source_root=moved)).RR, truth(moved))
    assert tree(built) == before
    cli("relocate", built, moved)
    assert_exact(built, moved)
    assert len(plain_session(built).config.virtual_chunk_containers) == 1
    same(vstore.Reader(built, ref="before").read()["RR"], truth(moved))
    assert not vstore.build(moved, built).committed


@pytest.mark.parametrize("name", ["größe", "a#b", "a?b", "a%20b", "a[b]"])
def test_odd_characters_in_the_source_itself(name, source, store):
    rain_file(source / name, 0)
    vstore.build(source / name, store)
    assert cli_json("info", store)["source"] == str(source / name)
    assert_exact(store, source)


def test_relocate_refuses_other_files(source, store, tmp_path):
    for day in range(2):
        rain_file(source, day, compress=False)
    vstore.build(source, store)
    before = tree(store)
    rain_file(tmp_path / "other", 0, compress=False, version=1)
    message = cli("relocate", store, tmp_path / "other", status=1).stderr
    assert all(part in message for part in ("differ", "rain_000.nc", "missing", "rain_001.nc"))
    assert tree(store) == before
    with pytest.raises(vstore.VstoreError, match="has changed"):
        vstore.Reader(store, source_root=tmp_path / "other").read(None, "2010-01-02")
