"""A real Dask cluster of worker processes on loopback."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import xarray as xr
from distributed import Client, LocalCluster
from support.files import rain_file
from support.oracle import assert_exact, same, truth
from support.processes import cli, free_port, wait_until

import vstore
from vstore.processes import parallel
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
