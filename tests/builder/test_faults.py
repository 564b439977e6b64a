"""Builds that are refused, stopped or run at once. Real kills are in heavy/test_build_faults.py."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.files import rain_file, tree
from support.oracle import assert_exact, open_plain, same, truth
from support.processes import cli, cli_json

import vstore
from vstore.builder.scan.journal import Journal
from vstore.storage import commits, lock, repository
from vstore.storage.location import Location


def test_checkpoints_that_stay_in_the_ancestry_are_never_served(source, built, monkeypatch):
    monkeypatch.setattr(commits, "CHECKPOINT_CHUNKS", 1)
    monkeypatch.setattr(commits, "AMENDED_CHUNKS", 1)
    rain_file(source, -1)
    vstore.build(source, built)
    assert_exact(built, source)
    assert len(cli_json("info", built)["history"]) == 2
    repo = repository.open_repository(Location.parse(built))
    assert repo.list_branches() == {"main"}
    with pytest.raises(vstore.VstoreError, match="unfinished"):
        vstore.Reader(built, ref=list(repo.ancestry(branch="main"))[1].id)


def test_a_build_gives_up_on_a_lock_that_stays_held(source, built, monkeypatch):
    monkeypatch.setattr(lock, "WAIT_SECONDS", 0.2)
    with lock.exclusive(Location.parse(built)):
        assert "Run this one again" in cli("build", source, built, status=1).stderr
    assert not Path(built, lock.PENDING).exists()


@pytest.mark.parametrize("first_build", [True, False])
def test_a_refusal_keeps_its_scans_outside_the_store(first_build, source, store, monkeypatch):
    cache = source.parent / "cache"
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    if not first_build:
        rain_file(source, 0)
        vstore.build(source, store)
    before = tree(store)
    for day in (1, 2, 3):
        rain_file(source, day)
    (source / "bad.nc").write_text("<html>404</html>")
    for _ in range(2):
        cli("build", source, store, status=1)
        assert (store.exists(), tree(store)) == (not first_build, before)
    (source / "bad.nc").unlink()
    rain_file(source, 3, version=1)
    assert vstore.build(source, store).scanned == 1
    assert_exact(store, source)
    assert not tree(cache)


def test_kept_scans_do_not_serve_other_options(source, store):
    rain_file(source, 0)
    (source / "bad.nc").touch()
    cli("build", source, store, status=1)
    assert vstore.build(source, store, exclude="bad.nc", variables="RR").scanned == 1


def test_a_refusal_needs_no_cache(source, store, monkeypatch):
    rain_file(source, 0)
    (source / "bad.nc").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(source / "bad.nc"))
    assert "bad.nc" in cli("build", source, store, status=1).stderr
    assert not store.exists()


@pytest.mark.parametrize(
    ("owner", "method", "left_to_scan"),
    [(Journal, "add", 1), (commits.Draft, "refer", 0), (commits.Draft, "checkpoint", 0)],
)
def test_an_interrupted_build_is_resumed(owner, method, left_to_scan, source, built, monkeypatch):
    before, original = truth(source), getattr(owner, method)
    for day in (-1, 3):
        rain_file(source, day)

    def interrupted(*arguments):
        original(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(commits, "CHECKPOINT_CHUNKS", 1)
        patch.setattr(owner, method, interrupted)
        with pytest.raises(KeyboardInterrupt):
            vstore.build(source, built)
    same(vstore.Reader(built).read()["RR"], before)
    assert vstore.build(source, built).scanned == left_to_scan
    same(open_plain(built).RR, truth(source))
    assert not (built / lock.PENDING).exists()


@pytest.mark.usefixtures("own_workers")
def test_builds_from_threads_lose_no_commit(source, tmp_path):
    for day in range(2):
        rain_file(source, day)
    stores = [tmp_path / "a", tmp_path / "b"]

    def build(n):
        vstore.build(source, stores[n // 2], tag=f"t{n}", include=f"*{n % 2}.nc", jobs=1)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(build, range(4)))
    for n, expected in enumerate(2 * [truth(source)[:24], truth(source)[24:]]):
        same(vstore.Reader(stores[n // 2], ref=f"t{n}").read()["RR"], expected)
