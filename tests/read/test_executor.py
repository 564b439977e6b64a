"""The executor's cache: when it fills and grows, and that Ctrl-C leaves it in order."""

# ruff: noqa: SLF001

import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
from support.files import Var, cube, deflated
from support.loading import built_in, count_decodes
from support.oracle import same

import vstore
from vstore.read import executor
from vstore.read.archive import Archive
from vstore.read.cache import ENTRY_OVERHEAD, ChunkCache
from vstore.storage import snapshot

ROW_BYTES = 8 * 128 * 128 * 4


@pytest.fixture(scope="module")
def long_chunks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    cube(folder / "source" / "a.nc", range(24), shape=(128, 128), create=deflated(8, 64, 64))
    return built_in(folder, "v")


def read_step_by_step(archive, data):
    for step in range(23):
        same(archive.read("v", [step, step + 1]), data.values.values[step : step + 2])


def test_the_default_cache_grows_to_hold_a_row_of_chunks(long_chunks, monkeypatch, caplog):
    monkeypatch.setattr(executor, "DEFAULT_CACHE_BYTES", ROW_BYTES // 2)
    decodes = count_decodes(monkeypatch)
    read_step_by_step(Archive.open(long_chunks.store, cache_bytes=None), long_chunks)
    assert list(decodes.values()) == [1] * 12
    assert not caplog.records


@pytest.mark.parametrize("cache_bytes", [None, ROW_BYTES // 2])
def test_a_cache_that_cannot_grow_says_once_what_it_needs(
    long_chunks, monkeypatch, caplog, cache_bytes
):
    monkeypatch.setattr(executor, "DEFAULT_CACHE_BYTES", ROW_BYTES // 2)
    monkeypatch.setattr(executor, "spare_memory", lambda: 10**9 if cache_bytes else ROW_BYTES // 2)
    archive = Archive.open(long_chunks.store, cache_bytes=cache_bytes)
    read_step_by_step(archive, long_chunks)
    (record,) = caplog.records
    assert "cache_bytes=2000000" in record.getMessage()
    assert archive.executor.cache.capacity == ROW_BYTES // 2


@pytest.mark.parametrize(("room_for", "threads"), [(1000, 32), (20, 10), (1, 4)])
def test_large_chunks_get_fewer_threads_unless_told(long_chunks, monkeypatch, room_for, threads):
    monkeypatch.setattr(executor, "core_count", lambda: 64)
    monkeypatch.setattr(executor, "_SCRATCH_BYTES", room_for * ROW_BYTES // 4)
    assert Archive.open(long_chunks.store).executor.threads == threads
    assert Archive.open(long_chunks.store, threads=48).executor.threads == 48


def test_the_order_assumes_the_same_cache_on_every_machine(long_chunks, monkeypatch):
    sizes = set()
    for memory in (0, 10**12):
        monkeypatch.setattr(executor, "spare_memory", lambda memory=memory: memory)
        sizes.add(Archive.open(long_chunks.store, cache_bytes=None).cache_for(10**9))
    assert len(sizes) == 1
    assert min(sizes) > 10**9


def test_a_cache_that_seldom_hits_is_not_filled_until_it_would_again(tmp_path, monkeypatch):
    cube(tmp_path / "source" / "a.nc", range(3000), shape=(4, 4), create=deflated(1, 4, 4))
    archive = Archive.open(built_in(tmp_path, "v").store, cache_bytes=20 * (64 + ENTRY_OVERHEAD))
    kept, put = [], ChunkCache.put
    monkeypatch.setattr(
        ChunkCache, "put", lambda self, new: (new := list(new), kept.extend(new), put(self, new))
    )
    for first in range(0, 2000, 4):
        archive.read("v", range(first, first + 4))
    assert len(kept) < 300
    decodes = count_decodes(monkeypatch)
    for first in range(2000, 2990):
        archive.read("v", range(first, first + 10))
    assert decodes.total() < 1600


def interrupt_at(count, call):
    """Raise KeyboardInterrupt at the `count`-th line of vstore that `call` runs, if it has one."""
    package, lines = str(Path(vstore.__file__).parent), iter(range(count, -1, -1))

    def trace(frame, event, _):
        if event == "line" and next(lines, None) == 0:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.startswith(package) else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


@pytest.mark.timeout(120)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_line_of_a_read_leaves_no_claim_and_no_wrong_value(long_chunks):
    archive = Archive.open(long_chunks.store, threads=2, cache_bytes=ROW_BYTES * 3 // 2)
    cache, values = archive.executor.cache, long_chunks.values.values
    archive.read("v", [16])
    for count in range(10**6):
        if not interrupt_at(count, lambda: archive.read("v", range(8))):
            break
        assert not cache._claims
        assert sum(entry.nbytes for entry in cache._entries.values()) < 2 * cache.capacity
        assert np.array_equal(archive.read("v", range(7, 16)), values[7:16], equal_nan=True)
    assert count > 200


def test_pages_of_many_variables_do_not_push_each_other_out(tmp_path, monkeypatch):
    extra = {f"v{n}": Var(("time", "y", "x"), np.ones((2, 2, 2), "f4")) for n in range(12)}
    cube(tmp_path / "source" / "a.nc", range(2), shape=(2, 2), extra=extra)
    archive = Archive.open(built_in(tmp_path, "v").store)
    monkeypatch.setattr(snapshot, "_CACHED_PAGE_BYTES", 0)
    reads, record = [], snapshot.Snapshot.record
    monkeypatch.setattr(snapshot.Snapshot, "record", lambda *a: reads.append(a) or record(*a))
    for step in range(2):
        for name in extra:
            archive.read(name, [step])
    assert len(reads) == len(extra)


def test_a_pickle_has_the_settings_but_nothing_cached(long_chunks):
    archive = Archive.open(long_chunks.store, cache_bytes=12345)
    archive.cached("large", lambda: np.ones(10**5))
    archive.read("v", [0])
    data = pickle.dumps(archive)
    assert len(data) < 2000
    first, second = pickle.loads(data), pickle.loads(data)
    assert (first.cache_bytes, first.cached("large", list)) == (12345, [])
    assert first.snapshot is second.snapshot
