"""The disk cache: whatever happens to it, values are right and the job goes on."""

# ruff: noqa: SLF001

import fcntl
import multiprocessing
import os
import resource
import shutil
import signal
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import zarr
from support.files import CUBE, Var, axes, deflated, noise, write
from support.loading import count_decodes
from support.oracle import same, truth
from support.processes import cli

import vstore
from vstore.read import disk, folder
from vstore.read.archive import Archive

pytestmark = [
    pytest.mark.timeout(120),
    pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning"),
]

STEPS, SHAPE = 6, (260, 300)
NAMES = ("rain", "air", "packed")


def write_source(source, seed=""):
    """Fields that compress, fields that do not, and small packed chunks."""
    air, fill = noise(f"air{seed}", (STEPS, *SHAPE)), {"_FillValue": 7}
    rain = np.where(air > 45, air, np.where(air < -49.9, 7, 0)).astype("f4")
    variables = {
        "rain": Var(CUBE, rain, fill, deflated(1, *SHAPE, shuffle=False, complevel=1)),
        "air": Var(CUBE, air, fill, deflated(2, *SHAPE, complevel=1)),
        "packed": Var(CUBE, rain.astype("i2"), fill | {"scale_factor": 0.5}, deflated(3, 90, 50)),
    }
    write(source / "a.nc", axes(np.arange(float(STEPS)), SHAPE) | variables)
    return {name: truth(source, name).values for name in NAMES}


@pytest.fixture(scope="module")
def data(served):
    values = write_source(served[0] / "source")
    vstore.build(served[0] / "source", served[0] / "store")
    return SimpleNamespace(store=served[0] / "store", values=values)


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def opened(store, cache, limit=None, cache_bytes=0):
    return Archive.open(store, cache_bytes=cache_bytes, cache_dir=cache, cache_dir_bytes=limit)


def check(archive, values, rows=(0, SHAPE[0]), columns=(0, SHAPE[1])):
    for name in NAMES:
        for step in range(STEPS):
            got = archive.read(name, [step], {"y": rows, "x": columns})
            same(got, values[name][step : step + 1, slice(*rows), slice(*columns)])


def entries(cache):
    return sorted(cache.glob("*/*/*"))


def used(cache):
    return sum(path.stat().st_size for path in cache.rglob("*") if path.is_file())


def forked(work):
    process = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    process.start()
    return process


@pytest.mark.parametrize("cache_bytes", [0, None])
@pytest.mark.parametrize("first", [(0, 300), (100, 140)])
def test_a_later_job_decodes_nothing(data, cache, monkeypatch, cache_bytes, first):
    check(opened(data.store, cache, cache_bytes=cache_bytes), data.values, columns=first)
    decodes = count_decodes(monkeypatch)
    for rows, columns in [((0, 260), first), ((250, 260), (101, 139)), ((3, 4), (127, 129))]:
        check(opened(data.store, cache, cache_bytes=cache_bytes), data.values, rows, columns)
    assert not decodes


def test_it_has_no_say_in_the_order_and_spares_a_later_epoch_the_bucket(data, bucket, tmp_path):
    vstore.build(f"{bucket.url}/source", tmp_path / "store")

    def epoch(**options):
        reader = vstore.Reader(tmp_path / "store", ["rain", "air"], cache_bytes=2e6, **options)
        batches = list(vstore.Loader(reader.windows(2), 2))
        for batch in batches:
            for index, rain, air in zip(batch["index"], batch["rain"], batch["air"], strict=True):
                same(rain, data.values["rain"][index : index + 2])
                same(air, data.values["air"][index : index + 2])
        return [batch["index"].tolist() for batch in batches]

    order = epoch()
    assert epoch(cache_dir=tmp_path / "cache") == order
    bucket.reset()
    assert epoch(cache_dir=tmp_path / "cache") == order
    assert bucket.bytes_sent == 0


def flip(path, at):
    content = bytearray(path.read_bytes())
    content[at % len(content)] ^= 4
    path.write_bytes(content)


DAMAGE = {
    "a bit of the header": lambda path, n: flip(path, n % 48),
    "a bit anywhere": lambda path, n: flip(path, 7919 * n + 100),
    "the last bit": lambda path, n: flip(path, -1),
    "cut short": lambda path, n: os.truncate(path, path.stat().st_size * (n % 3) // 3),
    "zeros": lambda path, n: path.write_bytes(bytes(path.stat().st_size)),
    "another entry": lambda path, n: path.write_bytes(entries(path.parents[2])[n - 1].read_bytes()),
    "a pipe": lambda path, n: (path.unlink(), os.mkfifo(path)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_entries_are_not_served_but_made_anew(data, cache, monkeypatch, damage):
    archive = opened(data.store, cache)
    check(archive, data.values)
    for number, path in enumerate(entries(cache)):
        DAMAGE[damage](path, number)
    flip(next(cache.glob("*/ledger")), 3)
    check(archive, data.values, (100, 130), (60, 70))
    check(archive, data.values)
    decodes = count_decodes(monkeypatch)
    check(archive, data.values)
    assert not decodes


@pytest.mark.parametrize("is_remote", [False, True])
def test_an_entry_does_not_outlive_its_source(served, tmp_path, cache, is_remote):
    source, store = served[0] / f"replaced{is_remote}", tmp_path / "store"
    address = f"{served[1].url}/{source.name}" if is_remote else source
    before = write_source(source)
    vstore.build(address, store)
    check(opened(store, cache), before)
    status = (source / "a.nc").stat()
    after = write_source(source, "again")
    if not is_remote:
        os.utime(source / "a.nc", ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(vstore.SourceError, match="has changed"):
        opened(store, cache).read("rain", [0])
    vstore.build(address, store)
    check(opened(store, cache), after)


def test_an_entry_does_not_outlive_a_write_to_an_exported_copy(data, tmp_path, cache):
    copy = tmp_path / "copy.zarr"
    cli("export", data.store, copy, "--format", "zarr")
    check(opened(copy, cache), data.values)
    zarr.open_array(copy / "air", mode="r+")[2] = 1
    corrected = data.values["air"].copy()
    corrected[2] = 1
    check(opened(copy, cache), data.values | {"air": corrected})


def test_a_link_to_a_folder_that_is_yet_to_be_made_is_followed(data, tmp_path, cache):
    (tmp_path / "scratch").symlink_to(cache)
    check(opened(data.store, tmp_path / "scratch"), data.values)
    assert entries(cache)


def test_two_stores_of_one_layout_share_a_folder(data, tmp_path, cache):
    other = write_source(tmp_path / "source", "other")
    vstore.build(tmp_path / "source", tmp_path / "store")
    for _ in range(2):
        check(opened(data.store, cache), data.values)
        check(opened(tmp_path / "store", cache), other)


def test_an_entry_does_not_outlive_its_decoder(data, cache, monkeypatch):
    opened(data.store, cache).read("rain", [0])
    sources, decodes = disk._sources, count_decodes(monkeypatch)
    monkeypatch.setattr(disk, "_sources", lambda path: [*sources(path), b"# A correction."])
    opened(data.store, cache).read("rain", [0])
    assert decodes.total() == 1


def test_old_entries_make_room_and_other_files_stay(data, cache, monkeypatch):
    cache.mkdir()
    (cache / "checkpoint").write_text("kept")
    opened(data.store, cache, 1.4e6).read("air", [0, 2])
    assert used(cache) > 1.2e6
    time.sleep(0.02)
    later = opened(data.store, cache, 1.4e6)
    later.read("rain", range(STEPS))
    assert used(cache) <= 1.4e6
    decodes = count_decodes(monkeypatch)
    same(later.read("rain", range(STEPS)), data.values["rain"])
    assert not decodes
    assert (cache / "checkpoint").read_text() == "kept"


@pytest.mark.parametrize("limit", [0, 1, 50_000, 700_000])
def test_it_keeps_to_its_bound(data, cache, limit):
    archive = opened(data.store, cache, limit)
    for _ in range(2):
        check(archive, data.values)
        assert sum(path.stat().st_size for path in entries(cache)) <= limit
    assert bool(entries(cache)) == (limit > 1)


def test_by_default_it_takes_half_of_the_free_space(data, cache, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2e6 - used(cache)))
    check(opened(data.store, cache), data.values)
    assert 0 < used(cache) <= 1e6


def test_it_may_be_deleted_at_any_time(data, cache, monkeypatch, caplog):
    archive, is_over = opened(data.store, cache), threading.Event()

    def delete():
        while not is_over.wait(0.003):
            shutil.rmtree(cache, ignore_errors=True)

    deleter = threading.Thread(target=delete)
    deleter.start()
    try:
        for _ in range(3):
            check(archive, data.values)
    finally:
        is_over.set()
        deleter.join()
    check(archive, data.values)
    decodes = count_decodes(monkeypatch)
    check(archive, data.values)
    assert not decodes
    assert not caplog.records


def test_a_full_disk_is_reported_once_and_ends_nothing(data, cache, caplog, monkeypatch):
    monkeypatch.setattr(folder, "_PAUSE_SECONDS", 0)
    archive, limits = opened(data.store, cache), resource.getrlimit(resource.RLIMIT_FSIZE)
    archive.warm(NAMES)

    def work():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        check(archive, data.values)
        assert ["Cannot write" in record.getMessage() for record in caplog.records] == [True]

    process = forked(work)
    process.join()
    assert process.exitcode == 0
    assert 0 < max(path.stat().st_size for path in entries(cache)) < 100_000
    check(archive, data.values)


def test_a_process_that_is_stopped_with_the_lock_stops_no_other(data, cache, caplog, monkeypatch):
    monkeypatch.setattr(folder, "_LOCK_SECONDS", 0.05)
    archive = opened(data.store, cache)
    archive.read("rain", [0])
    with next(cache.glob("*/ledger")).open() as ledger:
        fcntl.flock(ledger, fcntl.LOCK_EX)
        check(archive, data.values)
    assert "locked" in caplog.text


@pytest.mark.parametrize("limit", [None, 900_000])
def test_processes_share_it_while_some_are_killed(data, cache, monkeypatch, limit):
    archive = opened(data.store, cache, limit)
    archive.warm(NAMES)

    def work():
        check(archive, data.values, (0, 260), (30, 90))
        check(archive, data.values)

    def die_in_a_write(count):
        create, calls = folder.CacheFolder._create, iter(range(count, -1, -1))

        def dying(*arguments):
            file = create(*arguments)
            if not next(calls):
                os.kill(os.getpid(), signal.SIGKILL)
            return file

        folder.CacheFolder._create = dying
        work()

    def die_with_the_lock():
        with archive.executor._disk.folder._ledger():
            os.kill(os.getpid(), signal.SIGKILL)

    for dying in (lambda: die_in_a_write(0), lambda: die_in_a_write(2), die_with_the_lock):
        process = forked(dying)
        process.join()
        assert process.exitcode == -signal.SIGKILL
    killed, *others = [forked(work) for _ in range(4)]
    time.sleep(0.02)
    killed.kill()
    for process in (killed, *others):
        process.join()
    assert [process.exitcode for process in others] == [0, 0, 0]
    check(archive, data.values)
    if limit:
        assert used(cache) <= limit
    else:
        decodes = count_decodes(monkeypatch)
        check(archive, data.values)
        assert not decodes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache_dir_bytes": 10}, "give cache_dir too"),
        ({"cache_dir": "s3://bucket/cache"}, "local folder"),
        ({"cache_dir": True}, "local folder"),
        ({"cache_dir": __file__}, "is a file"),
        ({"cache_dir": "cache", "cache_dir_bytes": -1}, "at least 0"),
    ],
)
def test_settings_that_cannot_work_are_refused(data, options, message):
    with pytest.raises(vstore.UsageError, match=message):
        Archive.open(data.store, **options)
