"""The Loader's threads: reading ahead, errors, memory, and ending."""

import _thread
import gc
import itertools
import threading
import tracemalloc
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from support.bucket import serve_bucket
from support.files import rain_file
from support.loading import SMALL_CACHE, SPARSE_SHAPE, hourly_rain, own_threads, served, sparse_rain
from support.oracle import same, truth
from support.processes import python, wait_until

import vstore
from vstore.read.prefetch import Prefetch
from vstore.sample.loading import feed
from vstore.storage.snapshot import Snapshot

pytestmark = pytest.mark.timeout(120)

BATCH_BYTES = 4 * 3 * np.prod(SPARSE_SHAPE) * 4


@pytest.fixture(scope="module")
def rain(tmp_path_factory):
    return sparse_rain(tmp_path_factory.mktemp("rain"))


@pytest.fixture(scope="module")
def remote(tmp_path_factory):
    """A bucket, and a local store of the files in it."""
    folder = tmp_path_factory.mktemp("remote")
    for day in range(3):
        rain_file(folder / "bucket" / "rain", day)
    with serve_bucket(folder / "bucket") as bucket:
        vstore.build(f"{bucket.url}/rain", folder / "store")
        yield bucket, folder / "store", truth(folder / "bucket")


@pytest.fixture
def no_thread_is_left():
    before = own_threads()
    yield
    assert own_threads() <= before


def uncached(rain):
    return vstore.Reader(rain.store, cache_bytes=0, threads=2)


@contextmanager
def traced():
    """Without the collector of cycles, which would free memory only now and then."""
    gc.disable()
    tracemalloc.start()
    try:
        yield tracemalloc.get_traced_memory
    finally:
        tracemalloc.stop()
        gc.enable()


@pytest.mark.parametrize("prefetch", [0, 1, 3])
def test_it_decodes_prefetch_batches_ahead_unasked(rain, prefetch):
    done = []
    samples = uncached(rain).samples(1).map(lambda item: done.append(1) or item)
    batches = iter(vstore.Loader(samples, 4, prefetch=prefetch))
    next(batches)
    wait_until(lambda: len(done) >= 4 * (1 + prefetch))
    batches.close()
    assert len(done) == 4 * (1 + prefetch)


def test_a_batch_stays_the_callers_and_so_does_any_view_of_it(rain):
    loader = vstore.Loader(vstore.Reader(rain.store).windows(3), 4)
    kept = []
    for number, batch in enumerate(loader):
        if number % 3:
            batch["RR"][...] = -1
        else:
            kept.append((batch["index"][1:], batch["RR"][1:, 2]))
    for batch in loader:
        same(batch["RR"][:, 0], rain.values.values[batch["index"]])
    for indices, frames in kept:
        same(frames, rain.values.values[indices + 2])


@pytest.mark.usefixtures("no_thread_is_left")
@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_pass_holds_few_batches_and_a_broken_off_one_leaves_none(rain, prefetch):
    loader = vstore.Loader(uncached(rain).windows(3), 4, prefetch=prefetch)
    next(iter(loader))
    with traced() as memory:
        for number, batch in enumerate(loader):
            if number == 7:
                del batch
                break
        left, peak = memory()
    assert BATCH_BYTES < peak < (prefetch + 2.5) * BATCH_BYTES
    assert left < BATCH_BYTES / 10


def test_a_failed_pass_leaves_no_batch(tmp_path):
    rain = sparse_rain(tmp_path, steps=12)
    loader = vstore.Loader(vstore.Reader(rain.store).windows(3), 4)
    (rain.source / "rain.nc").write_bytes(b"gone")
    with traced() as memory:
        with suppress(vstore.SourceError):
            pytest.fail(f"served {served(loader)}")
        assert memory()[0] < BATCH_BYTES / 10


@pytest.mark.usefixtures("no_thread_is_left")
def test_the_threads_end_with_the_last_batch_although_nobody_asks_again(rain):
    loader, before = vstore.Loader(uncached(rain).windows(1)[:8], 4), own_threads()
    batches = iter(loader)
    next(batches)
    assert own_threads() - before
    next(batches)
    assert own_threads() <= before


@pytest.mark.usefixtures("no_thread_is_left")
def test_a_pass_in_a_cycle_ends_when_one_of_its_own_threads_collects_it(rain):
    before, dropped, calls = own_threads(), threading.Event(), itertools.count()

    def collect(item):
        if next(calls) == 2:
            dropped.wait()
            gc.collect()
        return item

    samples = vstore.Reader(rain.store, threads=1).samples(1)
    with traced():
        cycle = [iter(vstore.Loader(samples.map(collect), 1, prefetch=3))]
        cycle.append(cycle)
        next(cycle[0])
        del cycle
        dropped.set()
        wait_until(lambda: own_threads() <= before)


def test_two_passes_over_one_reader_run_side_by_side(rain):
    windows = vstore.Reader(rain.store, cache_bytes=2 * 10**6).windows(2)
    for pair in zip(vstore.Loader(windows, 4), vstore.Loader(windows, 4, seed=1), strict=True):
        for batch in pair:
            same(batch["RR"][:, 1], rain.values.values[batch["index"] + 1])


@pytest.mark.usefixtures("no_thread_is_left")
def test_a_missing_file_is_reported_when_its_batch_is_due_and_the_pass_can_be_resumed(tmp_path):
    rain = hourly_rain(tmp_path, days=2)
    loader = vstore.Loader(vstore.Reader(rain.store).windows(1), 5, shuffle=False, prefetch=9)
    (rain.source / "rain_001.nc").rename(tmp_path / "away")
    batches = iter(loader)
    assert served(next(batches) for _ in range(4)) == list(range(20))
    with pytest.raises(vstore.SourceError, match=r"rain_001\.nc"):
        next(batches)
    (tmp_path / "away").rename(rain.source / "rain_001.nc")
    loader.load_state_dict(loader.state_dict())
    assert served(loader) == list(range(20, 48))


@pytest.mark.usefixtures("no_thread_is_left")
@pytest.mark.parametrize(
    ("raised", "seen"), [(KeyError, KeyError), (StopIteration, RuntimeError), (SystemExit,) * 2]
)
def test_an_error_of_a_mapped_function_is_raised_when_it_is_due(rain, raised, seen):
    first_bad = rain.values.time.values[9].astype("M8[us]").astype(int)

    def check(item):
        if item["input_times"][0] >= first_bad:
            raise raised
        return item

    batches = iter(vstore.Loader(uncached(rain).samples(1).map(check), 4, shuffle=False))
    assert served([next(batches), next(batches)]) == list(range(8))
    with pytest.raises(seen):
        next(batches)


def test_a_pass_that_is_left_open_does_not_hold_up_the_exit(rain):
    code = """
        import sys, vstore
        batches = iter(vstore.Loader(vstore.Reader(sys.argv[1]).windows(3), 4))
        next(batches)
    """
    assert python(code, rain.store).stderr == ""


def test_from_a_bucket_many_requests_are_under_way_and_no_chunk_comes_twice(remote):
    bucket, store, values = remote
    bucket.reset()
    vstore.Reader(store).read()
    once = bucket.bytes_sent
    bucket.reset()
    bucket.set(latency=0.3)
    for batch in vstore.Loader(vstore.Reader(store).windows(2), 2, mixing="full", prefetch=1):
        same(batch["RR"], values.values[batch["index"][:, None] + np.arange(2)])
    assert bucket.most_in_flight > 8
    assert bucket.bytes_sent <= once


def test_decoding_never_waits_for_a_chunk_that_a_small_cache_dropped(remote, monkeypatch):
    bucket, store, values = remote
    bucket.reset()
    windows = vstore.Reader(store, cache_bytes=SMALL_CACHE, threads=1).windows(4)
    list(windows[:25])
    askers, fetch = set(), Snapshot.fetch

    def noting(snapshot, chunks):
        if chunks:
            askers.add(threading.current_thread().name)
        return fetch(snapshot, chunks)

    monkeypatch.setattr(Snapshot, "fetch", noting)
    for batch in vstore.Loader(windows, 2, mixing="full"):
        same(batch["RR"], values.values[batch["index"][:, None] + np.arange(4)])
    assert askers == {"vstore-fetch"}


def test_ctrl_c_ends_the_wait_for_a_silent_bucket(remote):
    bucket, store, _ = remote
    loader = vstore.Loader(vstore.Reader(store).windows(2), 2)
    bucket.reset()
    bucket.set(silent=10**6)
    before = own_threads()

    def interrupt():
        wait_until(lambda: bucket.log)
        _thread.interrupt_main()

    interrupter = threading.Thread(target=interrupt)
    interrupter.start()
    with pytest.raises(KeyboardInterrupt):
        next(iter(loader))
    interrupter.join()
    # Well before the requests would time out.
    wait_until(lambda: own_threads() <= before, seconds=15)
    assert loader.state_dict()["position"] == 0


def test_a_batch_that_has_failed_leaves_its_other_items(rain):
    calls = []

    def fail_once(item):
        calls.append(1)
        if item["input_times"][0] == first:
            raise KeyError("the first window")

    samples = vstore.Reader(rain.store, threads=2).samples(
        1, crop={"y": 2, "x": 2}, crops_per_window=200
    )
    first = samples[0]["input_times"][0]
    with pytest.raises(KeyError, match="the first window"):
        next(iter(vstore.Loader(samples.map(fail_once), len(samples), shuffle=False)))
    assert len(calls) < 100


def test_an_outage_is_reported_before_all_items_have_waited_it_out(remote, monkeypatch):
    bucket, store, _ = remote
    loader = vstore.Loader(vstore.Reader(store, cache_bytes=0).windows(1), 72)
    monkeypatch.setenv("VSTORE_RETRY_SECONDS", "0.3")
    asked, fetch = [], Prefetch.fetch
    monkeypatch.setattr(Prefetch, "fetch", lambda own: asked.append(1) or fetch(own))
    monkeypatch.setattr(feed, "_REMOTE_FETCHERS", 2)
    bucket.reset()
    bucket.set(busy=10**6)
    with pytest.raises(vstore.OutageError):
        next(iter(loader))
    assert len(asked) <= 3
