"""Killed builds, full disks and builds that run at once."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import xarray as xr
from support import killable
from support.bucket import serve_bucket
from support.files import rain_file
from support.oracle import assert_exact, open_plain, same, truth
from support.paging import catalog_of
from support.processes import VSTORE, cli, cli_json, python, run, running, wait_until

import vstore
from vstore.builder import survey, workers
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


def scanning_build(source, store):
    """A command that runs, once it has scanned some files and has many left."""
    for day in range(150):
        rain_file(source, day, steps=1)
    return running([*VSTORE, "build", source, store, "-j2"], stdout=subprocess.DEVNULL)


def descendants_during_scan(build, store):
    wait_until(lambda: (store / lock.PENDING).exists() and (store / lock.PENDING).stat().st_size)
    found = psutil.Process(build.pid).children(recursive=True)
    assert build.poll() is None
    assert len(found) > 1
    return found


@pytest.mark.parametrize("victim", ["the forking process", "a helper"])
def test_a_build_outlives_the_kill_of(victim, source, store):
    with scanning_build(source, store) as build:
        descendants_during_scan(build, store)[-1 if victim == "a helper" else 0].kill()
        assert build.wait(100) == 0
    same(vstore.Reader(store).read()["RR"], truth(source))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_no_helper_outlives_a_killed_build(source, store):
    with scanning_build(source, store) as build:
        helpers = descendants_during_scan(build, store)
    wait_until(lambda: all(map(has_ended, helpers)))


def test_forked_workers_build_beside_their_parent(source, store):
    for day in range(3):
        rain_file(source, day)
    code = """
        import multiprocessing, sys, vstore
        def build(n):
            return vstore.build(*sys.argv[1:], include=f"*{n}.nc", tag=f"t{n}").files
        build(0)
        with multiprocessing.get_context("fork").Pool(2) as pool:
            answers = pool.map_async(build, [1, 2])
            print(vstore.build(*sys.argv[1:], include="*", tag="all").files, answers.get(100))
    """
    assert python(code, source, store).stdout == "3 [1, 1]\n"
    whole = truth(source)
    same(vstore.Reader(store, ref="all").read()["RR"], whole)
    for n in range(3):
        same(vstore.Reader(store, ref=f"t{n}").read()["RR"], whole[24 * n : 24 * n + 24])


@pytest.mark.usefixtures("own_workers")
def test_waiting_for_a_bucket_does_not_use_up_a_scans_time(source, store, monkeypatch):
    rain_file(source / "in", 0)
    monkeypatch.setattr(workers, "BASE_SECONDS", 3)
    discover = survey.discover.discover

    def discover_and_go_down(*arguments):
        listing = discover(*arguments)
        bucket.go_down(8)
        return listing

    monkeypatch.setattr(survey.discover, "discover", discover_and_go_down)
    with serve_bucket(source) as bucket:
        assert vstore.build("s3://bucket/in", store).scanned == 1


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_killed_migration_leaves_the_released_store_and_is_resumed(version, tmp_path):
    pytest.importorskip("eccodes")
    shutil.copytree(Path(__file__).parents[1] / "formats" / version, tmp_path / version)
    source, store = tmp_path / version / "source", tmp_path / version / "store"
    location = Location.parse(store)
    repository.point_at(repository.open_repository(location), location, Location.parse(source))
    before = vstore.open_dataset(store).load()
    for point in ("scan", "write", "checkpoint"):
        killed_build(source, store, point, 1)
        assert not catalog_of(store).record_pages
        xr.testing.assert_identical(vstore.open_dataset(store).load(), before)
    assert vstore.build(source, store).scanned == 0
    assert catalog_of(store).record_pages
    assert not catalog_of(store).scan_slots
    xr.testing.assert_equal(vstore.open_dataset(store).load(), before)
    assert cli_json("verify", store, "--deep")["ok"]
