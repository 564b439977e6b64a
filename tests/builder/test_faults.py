"""Killed builds, full disks and builds that run at once."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import killable
from support.files import rain_file, tree
from support.oracle import assert_exact, open_plain, same, truth
from support.processes import VSTORE, cli, cli_json, python, run, running, wait_until

import vstore
from vstore.storage import commits, lock, repository
from vstore.storage.location import Location


def killed_build(source, store, point, count):
    run([sys.executable, killable.__file__, source, store, point, count], -signal.SIGKILL)


@pytest.mark.parametrize(
    ("point", "count", "left_to_scan"), [("scan", 2, 1), ("write", 1, 0), ("checkpoint", 2, 0)]
)
@pytest.mark.parametrize("first_build", [True, False])
def test_a_killed_build_leaves_the_old_state_and_is_resumed(
    first_build, point, count, left_to_scan, source, store
):
    if not first_build:
        rain_file(source, 0)
        vstore.build(source, store)
        before = truth(source)
    for day in (-1, 1, 2):
        rain_file(source, day)
    killed_build(source, store, point, count)
    if first_build:
        assert "vstore build" in cli("info", store, status=1).stderr
    else:
        same(vstore.Reader(store).read()["RR"], before)
        same(open_plain(store).RR, before)
    assert vstore.build(source, store).scanned == left_to_scan
    assert_exact(store, source)
    assert len(cli_json("info", store)["history"]) == 2 - first_build
    assert not (store / lock.PENDING).exists()


def test_a_resumed_build_does_not_write_again_what_was_checkpointed(source, store, monkeypatch):
    for day in range(3):
        rain_file(source, day, shape=(20, 17), chunks=(1, 1, 1))
    killed_build(source, store, "write", 3)
    referred, original = [], commits.Draft.refer
    monkeypatch.setattr(
        commits.Draft, "refer", lambda *args: (referred.append(args[2].path), original(*args))
    )
    vstore.build(source, store)
    assert referred == ["rain_002.nc"]
    same(vstore.Reader(store).read()["RR"], truth(source))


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


def test_ctrl_c(source, built):
    before = truth(source)
    for day in range(3, 60):
        rain_file(source, day)
    # A background job inherits an ignored SIGINT, which a terminal's does not.
    code = "from signal import *; signal(SIGINT, default_int_handler); import vstore.__main__"
    with running(
        [sys.executable, "-c", code, "build", source, built], stderr=subprocess.PIPE
    ) as build:
        wait_until(
            lambda: (built / lock.PENDING).exists() and (built / lock.PENDING).stat().st_size
        )
        build.send_signal(signal.SIGINT)
        assert "Traceback" not in build.communicate(timeout=60)[1]
        assert build.returncode == 130
    same(vstore.Reader(built).read()["RR"], before)
    assert vstore.build(source, built).scanned < 57
    same(vstore.Reader(built).read()["RR"], truth(source))


@pytest.mark.parametrize("limit", [100, 4000])
def test_a_full_disk(limit, source, built):
    """A limit on the size of files makes writes fail as a full disk does: first the journal's."""
    before = truth(source)
    rain_file(source, 3, chunks=(24, 12, 10), shape=(12, 10))
    code = f"""
        import resource, vstore.cli
        resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))
        vstore.cli.main()
    """
    message = python(code, "build", source, built, status=1).stderr
    assert "too large" in message
    assert "Traceback" not in message
    same(vstore.Reader(built).read()["RR"], before)
    vstore.build(source, built)
    assert_exact(built, source)


def test_concurrent_builds_lose_no_commit(source, store):
    for day in range(3):
        rain_file(source, day)
    builds = [
        subprocess.Popen(
            [*VSTORE, "build", source, store, "-j1", f"--tag=t{n}", f"--exclude=*{n}.nc"]
        )
        for n in range(3)
    ]
    assert [build.wait(200) for build in builds] == [0, 0, 0]
    history = cli_json("info", store)["history"]
    assert sorted(tag for commit in history for tag in commit["tags"]) == ["t0", "t1", "t2"]
    for n in range(3):
        days = {str(day)[-1] for day in vstore.Reader(store, ref=f"t{n}").times.astype("M8[D]")}
        assert days == {"1", "2", "3"} - {str(n + 1)}


def test_a_build_gives_up_on_a_lock_that_stays_held(source, built, monkeypatch):
    monkeypatch.setattr(lock, "WAIT_SECONDS", 0.2)
    with lock.exclusive(Location.parse(built)):
        assert "Run this one again" in cli("build", source, built, status=1).stderr
    assert not Path(built, lock.PENDING).exists()


def test_a_process_may_exit_while_icechunk_is_still_handing_over_a_result(built):
    """The pause widens a window in which an exit would end in a segmentation fault."""
    code = """
        import asyncio, sys, time, vstore
        original, inside = asyncio.BaseEventLoop.call_soon_threadsafe, []
        def slow(*args, **keywords):
            inside.append(1)
            handle = original(*args, **keywords)
            time.sleep(0.1)
            inside.pop()
            return handle
        asyncio.BaseEventLoop.call_soon_threadsafe = slow
        vstore.Reader(sys.argv[1])
        print(len(inside))
    """
    assert python(code, built).stdout == "0\n"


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
