"""Real waits for a bucket that is down or silent, and ending them."""

import gc
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import xarray as xr
from support.bucket import serve_bucket
from support.files import rain_file
from support.oracle import same, truth
from support.processes import running, wait_until
from torch.utils.data import DataLoader

import vstore

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

# A background job inherits an ignored SIGINT, which a terminal's does not.
PRELUDE = "from signal import *; signal(SIGINT, default_int_handler); import asyncio, sys, vstore\n"
WAITS = {
    "reader": "vstore.Reader(sys.argv[1]).read()",
    "dask": "vstore.open_dataset(sys.argv[1], chunks={}).RR.sum().compute()",
    "notebook": "async def cell(): vstore.Reader(sys.argv[1]).read()\n"
    "asyncio.new_event_loop().run_until_complete(cell())",
    "loader": "list(vstore.Loader(vstore.Reader(sys.argv[1]).windows(2), 2))",
    "xarray": "import xarray\nxarray.open_zarr(vstore.open_store(sys.argv[1]), chunks=None).load()",
    "workers": "from torch.utils.data import DataLoader\n"
    "windows = vstore.Reader(sys.argv[1]).windows(2)\n"
    "list(DataLoader(windows, num_workers=1, multiprocessing_context='fork'))",
    "build": "vstore.build('s3://bucket/source', sys.argv[1] + '-new')",
    "store": "vstore.Reader('s3://bucket/store')",
    "verify": "sys.argv[1:1] = ['verify']; import vstore.__main__",
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bucket")
    for day in range(3):
        rain_file(folder / "source", day)
    with serve_bucket(folder) as bucket:
        vstore.build("s3://bucket/source", folder / "store")
        yield folder, bucket


@pytest.fixture
def bucket(served):
    served[1].reset()
    return served[1]


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_a_wait(wait, served, bucket):
    bucket.set(silent=10_000)
    command = [sys.executable, "-c", PRELUDE + WAITS[wait], served[0] / "store"]
    with running(command, stderr=subprocess.PIPE, process_group=0) as process:
        wait_until(lambda: bucket.log)
        os.killpg(process.pid, signal.SIGINT)  # As a terminal does.
        # The pipe closes only when workers and helpers have ended too.
        message = process.communicate(timeout=15)[1]
    assert process.returncode in (130, -signal.SIGINT), message


def test_a_store_in_a_bucket_outlasts_an_outage(served, bucket, caplog, monkeypatch):
    monkeypatch.setattr("vstore.storage.remote.retries._last_warning", {})
    bucket.go_down(4)
    same(vstore.Reader("s3://bucket/store").read()["RR"], truth(served[0] / "source"))
    assert caplog.text.count("not answering") == 1


@pytest.mark.parametrize("fault", ["silent", "cut", "busy"])
def test_a_store_in_a_bucket_outlasts_other_faults(fault, bucket, monkeypatch):
    monkeypatch.setenv("VSTORE_TIMEOUT_SECONDS", "0.3")
    bucket.set(**{fault: 8})
    assert len(vstore.Reader("s3://bucket/store").times) == 72


def test_forked_workers_outlast_an_outage_or_name_it(served, bucket, monkeypatch, capfd):
    windows = vstore.Reader("s3://bucket/store").windows(24, 24)
    loader = DataLoader(windows, num_workers=1, multiprocessing_context="fork", timeout=120)
    bucket.set(busy=8)
    same(
        [batch["RR"][0] for batch in loader],
        truth(served[0] / "source").values.reshape(3, 24, 12, 10),
    )
    assert "not answering" in capfd.readouterr().err
    monkeypatch.setenv("VSTORE_RETRY_SECONDS", "0")
    bucket.go_down(60)
    with pytest.raises(vstore.errors.OutageError, match="No file is at fault"):
        list(loader)
    # Ending a failed DataLoader takes seconds, which would outlast the next test's outage.
    gc.collect()


def through_the_loader(store):
    loader = vstore.Loader(vstore.Reader(store).windows(6, 6), 2, shuffle=False)
    return np.concatenate([batch["RR"] for batch in loader]).reshape(72, 12, 10)


def through_xarray(store):
    return xr.open_zarr(vstore.open_store(store), chunks=None).RR.values


@pytest.mark.parametrize("read", [through_the_loader, through_xarray])
def test_other_readers_outlast_an_outage_or_name_it(read, served, bucket, monkeypatch, caplog):
    monkeypatch.setattr("vstore.storage.remote.retries._last_warning", {})
    bucket.go_down(2.5, after=1)
    same(read(served[0] / "store"), truth(served[0] / "source"))
    assert caplog.text.count("not answering") == 1
    monkeypatch.setenv("VSTORE_RETRY_SECONDS", "0.2")
    bucket.go_down(60, after=1)
    with pytest.raises(vstore.OutageError, match="No file is at fault"):
        read(served[0] / "store")


def test_objects_uploaded_anew_are_hashed_in_one_epoch_only(served, bucket, tmp_path):
    bucket.set(opaque_etags=True)
    file = rain_file(served[0] / "again", 0)
    vstore.build("s3://bucket/again", tmp_path / "store", checksum=True)
    file.touch()
    windows = vstore.Reader(tmp_path / "store").windows(24)
    whole_reads = []
    for _ in range(2):
        (batch,) = DataLoader(windows, num_workers=1, multiprocessing_context="fork", timeout=120)
        same(batch["RR"][0], truth(file.parent))
        whole_reads.append(sum(request["bytes"] == file.stat().st_size for request in bucket.log))
        bucket.reset()
        bucket.set(opaque_etags=True)
    assert whole_reads[0] > whole_reads[1] == 0
