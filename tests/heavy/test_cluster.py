"""A real Dask cluster of worker processes on loopback."""

import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest.mock import patch

import cloudpickle
import pytest
import xarray as xr
from distributed import Client, LocalCluster
from icechunk.session import ForkSession
from support import minio_server
from support.files import Var, axes, cube, deflated, rain_file
from support.oracle import assert_exact, same, truth
from support.paging import assert_as_fresh, small_pages
from support.processes import cli, free_port, wait_until

import vstore
from vstore.builder import planning
from vstore.builder.record_pages import PageSource
from vstore.builder.scan.depot import SCANS, Depot
from vstore.builder.scan.journal import Journal
from vstore.builder.scan.sharing import RecordPool
from vstore.processes import parallel
from vstore.storage.commits import Draft
from vstore.storage.lock import PENDING


def local_cluster(workers):
    return LocalCluster(
        n_workers=workers, threads_per_worker=2, host="127.0.0.1", dashboard_address=None
    )


@pytest.fixture(scope="module")
def client():
    with local_cluster(2) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


def test_a_build_survives_a_killed_worker(client, source, store):
    for day in range(120):
        rain_file(source, day, steps=2)
    victim = next(iter(client.run(os.getpid).values()))
    with ThreadPoolExecutor(1) as pool:
        build = pool.submit(vstore.build, source, store, scheduler=client.scheduler.address)
        wait_until(lambda: (store / PENDING).exists() and (store / PENDING).stat().st_size)
        assert not build.done()
        os.kill(victim, signal.SIGKILL)
        assert build.result(200).scanned == 120
    assert_exact(store, source)


def frames(source, steps):
    """One-step files with time bounds. The fourth is compressed in another way."""
    for step in steps:
        bounds = {"time_bnds": Var(("time", "ends"), [[step - 1.0, step]])}
        extra = axes([float(step)], bounds="time_bnds") | bounds
        cube(
            source / f"{step:03}.nc",
            [step],
            create=deflated(1, 4, 5, shuffle=step != 3),
            extra=extra,
        )


@contextmanager
def records_seen_here():
    """Collects the paths of the records whose text this process gets or decodes."""
    paths, add, decoded = set(), Journal.add, RecordPool.decoded

    def journalled(journal, entry):
        paths.update([entry.path] if isinstance(entry.text, bytes) else [])
        add(journal, entry)

    def noted(pool, record):
        paths.add(record.path)
        return decoded(pool, record)

    with (
        patch.object(Journal, "add", journalled),
        patch.object(RecordPool, "decoded", noted),
        patch.object(PageSource, "text", side_effect=AssertionError),
    ):
        yield paths


@pytest.mark.parametrize("misfits", ["copy", "segment"])
def test_only_the_records_of_the_basis_reach_the_process_that_builds(
    client, source, store, misfits
):
    on_cluster = {"scheduler": client.scheduler.address, "misfits": misfits}
    frames(source, range(1, 41))
    with small_pages(4):
        with records_seen_here() as seen:
            assert vstore.build(source, store, **on_cluster).scanned == 40
        assert seen == {f"{step:03}.nc" for step in range(1, 5)}
        assert not (store / SCANS).exists()
        assert_as_fresh(store, source)
        # An earlier step moves all others, so the workers read every stored page.
        frames(source, [0, 41])
        with records_seen_here() as seen:
            assert vstore.build(source, store, **on_cluster).scanned == 2
        assert seen == {f"{step:03}.nc" for step in range(5)}
        frames(source, [42])
        (source / "020.nc").touch()
        assert vstore.build(source, store, dry_run=True, **on_cluster).changes["added"] == 1
        vstore.build(source, store, **on_cluster)
    assert_exact(store, source)
    assert_as_fresh(store, source)
    cli("verify", store, "--deep")


@pytest.mark.parametrize("is_on_cluster", [True, False])
def test_a_build_that_dies_while_workers_write_records_is_resumed(
    client, source, store, is_on_cluster
):
    frames(source, range(4, 8))
    vstore.build(source, store)
    before, address = truth(source, "v"), client.scheduler.address
    frames(source, [*range(4), *range(8, 16)])
    with small_pages():
        with (
            patch.object(Draft, "merge", side_effect=KeyboardInterrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            vstore.build(source, store, scheduler=address)
        same(vstore.Reader(store).read()["v"], before)
        assert not vstore.build(source, store, scheduler=address if is_on_cluster else None).scanned
    assert not (store / SCANS).exists()
    assert_as_fresh(store, source)


@pytest.mark.parametrize("is_on_cluster", [True, False])
def test_the_scans_of_a_refused_build_serve_the_next(client, source, store, is_on_cluster):
    frames(source, range(12))
    (source / "bad.nc").touch()
    with pytest.raises(vstore.BuildError, match=r"bad\.nc"):
        vstore.build(source, store, scheduler=client.scheduler.address)
    assert [path.name for path in store.iterdir()] == [SCANS]
    lost, torn, *_ = sorted((store / SCANS).iterdir())
    lost.unlink()
    torn.write_bytes(torn.read_bytes()[:-1])
    scheduler = client.scheduler.address if is_on_cluster else None
    with small_pages(4):
        assert vstore.build(source, store, exclude="bad.nc", scheduler=scheduler).scanned == 2
    assert not (store / SCANS).exists()
    assert_exact(store, sorted(source.glob("0*.nc")))


def test_damaged_scans_are_named_with_a_way_out(client, source, store):
    frames(source, range(3))
    (source / "bad.nc").touch()
    cli("build", source, store, "--scheduler", client.scheduler.address, status=1)
    for path in (store / SCANS).iterdir():
        path.write_bytes(bytes(path.stat().st_size))
    done = cli("build", source, store, "--exclude", "bad.nc", status=1)
    assert f"Scans in {store / SCANS} are damaged" in done.stderr
    shutil.rmtree(store / SCANS)
    assert vstore.build(source, store, exclude="bad.nc").scanned == 3
    assert_exact(store, sorted(source.glob("0*.nc")))


def test_workers_that_cannot_see_the_store_stop_the_build(client, source, store, monkeypatch):
    frames(source, range(3))
    # To a worker on another disk, the folder is not there.
    monkeypatch.setattr(Depot, "prepare", lambda depot: None)
    with pytest.raises(vstore.StoreError, match="must be able to write to the store"):
        vstore.build(source, store, scheduler=client.scheduler.address)
    assert not store.exists()


def test_workers_that_plan_in_another_way_stop_the_build(client, source, store, monkeypatch):
    frames(source, range(3))
    monkeypatch.setattr(planning, "outline_of", lambda plan, options: 1)
    with small_pages(), pytest.raises(vstore.VstoreError, match="same versions of vstore"):
        vstore.build(source, store, scheduler=client.scheduler.address)


def test_workers_write_to_a_bucket_and_send_no_secret(source, tmp_path, monkeypatch):
    frames(source, range(12))
    store, sent, results = "s3://bucket/store", [], parallel.results

    def noting(executor, calls, *arguments, **keywords):
        noted = (sent.append(call) or (key, call) for key, call in calls)
        for key, result in results(executor, noted, *arguments, **keywords):
            sent.append(result)
            yield key, result

    monkeypatch.setattr(parallel, "results", noting)
    with minio_server.serve(tmp_path / "minio") as endpoint:
        for name, value in minio_server.environment(endpoint).items():
            monkeypatch.setenv(name, value)
        with local_cluster(1) as cluster, small_pages(4), records_seen_here() as seen:
            vstore.build(source, store, scheduler=cluster.scheduler_address)
            frames(source, [12])
            vstore.build(source, store, scheduler=cluster.scheduler_address)
        everything = cloudpickle.dumps(sent)
        assert len(seen) == 4
        assert not minio_server.bucket(endpoint).list(f"store/{SCANS}").collect()
        same(vstore.Reader(store).read()["v"], truth(source, "v"))
        cli("verify", store, "--deep")
    assert any(isinstance(own, ForkSession) for own in sent)
    assert minio_server.SECRET.encode() not in everything


@pytest.mark.parametrize("seconds", [0.3, 2])
def test_a_scheduler_that_ends_between_two_steps_is_named(source, store, monkeypatch, seconds):
    """The client first tries to connect again, and then closes."""
    frames(source, range(3))
    monkeypatch.setattr(parallel, "CONNECT_SECONDS", 1)
    with local_cluster(0) as cluster:
        monkeypatch.setattr(Depot, "prepare", lambda _: (cluster.close(), time.sleep(seconds)))
        with pytest.raises(vstore.VstoreError, match="no longer answers"):
            vstore.build(source, store, scheduler=cluster.scheduler_address)


def test_stats_exports_and_both_ways_of_opening(client, source, built, tmp_path):
    expected, on_cluster = truth(source), ["--scheduler", client.scheduler.address]
    cli("stats", built, *on_cluster)
    assert vstore.Reader(built).stats()["RR"].count == expected.count()
    cli("export", built, tmp_path / "out", "--format", "zarr", *on_cluster)
    same(xr.open_zarr(tmp_path / "out", consolidated=False).RR.compute(), expected)
    for dataset in (
        xr.open_dataset(built, engine="vstore", chunks={}),
        xr.open_zarr(vstore.open_store(built)),
    ):
        same(client.compute(dataset.RR.data).result(), expected)


def test_no_scheduler_or_no_workers(source, store, monkeypatch):
    rain_file(source, 0)
    monkeypatch.setattr(parallel, "WORKER_WAIT_SECONDS", 1)
    monkeypatch.setattr(parallel, "CONNECT_SECONDS", 1)
    address = f"tcp://127.0.0.1:{free_port()}"
    assert (
        "No Dask scheduler" in cli("build", source, store, "--scheduler", address, status=1).stderr
    )
    with local_cluster(0) as cluster:
        done = cli("build", source, store, "--scheduler", cluster.scheduler_address, status=1)
    assert "no workers" in done.stderr
