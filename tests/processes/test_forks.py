"""Forked workers, in which Icechunk deadlocks, and the helper processes that serve them."""

import multiprocessing
import os
import signal
from contextlib import suppress

import numpy as np
import psutil
import pytest
import xarray as xr
from support.files import rain_file
from support.oracle import same, truth
from support.processes import python, wait_until

import vstore

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def in_fork(function):
    with multiprocessing.get_context("fork").Pool(1, _remember, [function]) as pool:
        return pool.apply_async(_call).get(120)


def _remember(function):
    _call.function = function


def _call():
    return _call.function()


def is_gone(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def test_reader_and_xarray_work_after_a_fork(source, built):
    reader, dataset = vstore.Reader(built), xr.open_zarr(vstore.open_store(built), chunks=None)
    reader.read(), dataset.RR[0].load()
    for values in in_fork(
        lambda: (reader.read()["RR"], dataset.RR.values, vstore.open_dataset(built).RR.values)
    ):
        same(values, truth(source))


def test_a_build_works_after_a_fork(source, built):
    rain_file(source, 3)
    assert in_fork(lambda: vstore.build(source, built)).changes == {"added": 1}
    same(vstore.Reader(built).read()["RR"], truth(source))


def test_vstore_may_be_imported_after_the_fork(source, built):
    code = """
        import os, sys, icechunk
        icechunk.Repository.open(icechunk.local_filesystem_storage(sys.argv[1]))
        if os.fork() == 0:
            import numpy, vstore
            print(numpy.nanmax(vstore.Reader(sys.argv[1]).read()["RR"]), flush=True)
            os._exit(0)
        os.wait()
    """
    assert np.float32(python(code, built).stdout) == truth(source).max()


def test_a_dead_helper_is_restarted_and_none_outlives_its_worker(source, built):
    def work():
        vstore.Reader(built)
        (first,) = psutil.Process().children()
        first.kill()
        values = vstore.Reader(built).static("height")
        (second,) = psutil.Process().children()
        return values, first.pid, second.pid

    values, first, second = in_fork(work)
    assert values.shape == (12, 10)
    assert first != second
    wait_until(lambda: is_gone(second), 10)


def test_a_helper_ends_when_its_worker_is_killed_and_a_fork_holds_its_pipe(built):
    reading, writing = os.pipe()
    if (worker := os.fork()) == 0:
        try:
            vstore.Reader(built)
            (helper,) = psutil.Process().children()
            if (holder := os.fork()) != 0:
                os.write(writing, f"{helper.pid} {holder}".encode())
            signal.pause()
        finally:
            os._exit(1)
    os.close(writing)
    helper, holder = map(int, os.read(reading, 100).split())
    try:
        os.kill(worker, signal.SIGKILL)
        os.waitpid(worker, 0)
        wait_until(lambda: is_gone(helper), 10)
    finally:
        os.kill(holder, signal.SIGKILL)
