"""Builds whose files are in a bucket."""

import gc
import threading

import numpy as np
import pytest
from support.files import Var, axes, cube, deflated, rain_file
from support.oracle import same, truth
from support.processes import cli
from support.tars import by_name, values_of, write_tar

import vstore
from vstore.builder import survey
from vstore.builder.scan.journal import Journal
from vstore.builder.sources.opening import open_scanned
from vstore.builder.state import load_state
from vstore.errors import OutageError
from vstore.storage.location import Location


@pytest.fixture
def folder(served, tmp_path):
    (served[0] / tmp_path.name).mkdir()
    return served[0] / tmp_path.name


@pytest.fixture
def url(folder):
    return f"s3://bucket/{folder.name}"


def large_file(folder, hour):
    shape = (500, 500)
    return cube(folder / f"{hour}.nc", [hour], shape=shape, create=deflated(1, *shape))


def size(files):
    return sum(file.stat().st_size for file in files)


def digests(store):
    return [
        record.fingerprint.digest for record in load_state(Location.parse(store)).records.values()
    ]


def test_data_is_downloaded_only_for_a_checksum(bucket, folder, url, store):
    files = [large_file(folder, hour) for hour in range(2)]
    vstore.build(url, store)
    assert bucket.bytes_sent < 0.15 * size(files)
    assert digests(store) == ["", ""]
    bucket.reset()
    vstore.build(url, store, checksum=True)
    assert size(files) <= bucket.bytes_sent < 1.15 * size(files)
    assert all(digests(store))
    same(vstore.Reader(store).read()["v"], values_of(files, "v"))


def test_a_store_with_digests_is_rescanned_and_updated_without_downloads(
    bucket, folder, url, store, monkeypatch
):
    files = [large_file(folder, hour) for hour in range(2)]
    vstore.build(url, store, checksum=True)
    before = digests(store)
    files[1].write_bytes(large_file(folder.parent / "other", 5).read_bytes())
    files.append(large_file(folder, 7))
    monkeypatch.setattr(survey, "SCAN_VERSION", -1)
    bucket.reset()
    assert vstore.build(url, store, checksum=False).scanned == 3
    assert bucket.bytes_sent < 0.15 * size(files)
    assert sorted(digests(store)) == ["", "", before[0]]
    same(vstore.Reader(store).read()["v"], values_of(files, "v"))


@pytest.mark.parametrize("how", ["checksum", "relocate"])
def test_statistics_stay_when_files_gain_digests(how, folder, url, store, tmp_path):
    write_tar(folder / "a.tar", by_name([rain_file(tmp_path, 0)]))
    plain = rain_file(folder, 1)
    vstore.build(url, store)
    cli("stats", store)
    before = vstore.Reader(store).stats()["RR"].mean
    if how == "checksum":
        assert vstore.build(url, store, checksum=True).changes == {"restamped": 2}
    else:
        cli("relocate", store, folder)
    source = url if how == "checksum" else folder
    assert all(digests(store))
    plain.write_bytes(plain.read_bytes())
    vstore.build(source, store)
    assert vstore.Reader(store).stats()["RR"].mean == before
    rain_file(folder, 1, version=1)
    vstore.build(source, store)
    with pytest.raises(vstore.VstoreError, match="vstore stats"):
        vstore.Reader(store).stats()


def test_a_tar_in_a_bucket(bucket, folder, url, store, tmp_path):
    files = [large_file(tmp_path, hour) for hour in range(3)]
    write_tar(folder / "a.tar", by_name(files[:2]))
    vstore.build(url, store)
    assert bucket.bytes_sent < 0.15 * size(files[:2])
    bucket.reset()
    assert not vstore.build(url, store).committed
    assert bucket.bytes_sent == 0
    write_tar(folder / "a.tar", by_name(files[::-1]))
    assert vstore.build(url, store).changes == {"replaced": 2, "added": 1}
    same(vstore.Reader(store).read()["v"], values_of(files, "v"))


def test_small_members_are_listed_with_few_requests(bucket, folder, url, store, tmp_path):
    notes = {f"{n}.txt": np.random.default_rng(n).bytes(20_000) for n in range(300)}
    write_tar(folder / "a.tar", notes | by_name([rain_file(tmp_path, 0)]))
    assert vstore.build(url, store).passed_over == 300
    assert len(bucket.log) < 40


@pytest.mark.usefixtures("own_workers")
def test_an_outage_is_blamed_on_no_file_and_loses_no_scan(bucket, folder, url, store, monkeypatch):
    for day in range(40):
        rain_file(folder, day, steps=1)
    monkeypatch.setenv("VSTORE_RETRY_SECONDS", "0")
    kept, add = [], Journal.add

    def add_and_fail(journal, record):
        add(journal, record)
        kept.append(record)
        if len(kept) == 3:
            bucket.go_down(60)

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "add", add_and_fail)
        with pytest.raises(OutageError) as failure:
            vstore.build(url, store, jobs=2)
    assert "exclude" not in str(failure.value)
    bucket.reset()
    assert vstore.build(url, store, jobs=2).scanned == 40 - len(kept) < 38
    same(vstore.Reader(store).read()["RR"], truth(folder))


def test_an_append_touches_the_new_file_alone_and_leaves_no_download(
    bucket, folder, url, store, tmp_path, monkeypatch, own_workers
):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    for day in (1, 2, 3, 0):
        hours = 24.0 * day + np.arange(24)
        bounds = {"time_bnds": Var(("time", "ends"), np.c_[hours, hours + 1])}
        new = cube(folder / f"{day}.nc", hours, extra=axes(hours, bounds="time_bnds") | bounds)
        bucket.reset()
        if day != 1:
            vstore.build(url, store, jobs=1)
        assert day in (1, 2) or bucket.keys_read == {f"{folder.name}/{new.name}"}
    assert not list((tmp_path / "tmp").iterdir())
    same(vstore.open_dataset(store).time_bnds, truth(folder, "time_bnds"))


def test_no_other_thread_collects_garbage_while_h5py_waits(bucket, folder, url, store):
    """It would need h5py's lock to free an object of h5py, and never deliver its answer."""
    file = large_file(folder, 0)
    vstore.build(url, store)
    state = load_state(Location.parse(store))
    collectors, thresholds = set(), gc.get_threshold()
    with open_scanned(state.source, state.records[file.name]) as source:
        gc.callbacks.append(lambda *_: collectors.add(threading.get_ident()))
        gc.set_threshold(1)
        try:
            values = source.read("v", [slice(0, size) for size in (1, 500, 500)])
        finally:
            gc.set_threshold(*thresholds)
            gc.callbacks.pop()
    assert collectors <= {threading.get_ident()}
    assert gc.isenabled()
    same(values, values_of([file], "v"))


def test_the_bare_url_keeps_anonymous_and_the_region(bucket, folder, url, store):
    bucket.set(key_ids=[""])
    rain_file(folder, 0)
    vstore.build(f"{url}/rain_00?.nc?anonymous=true&region=eu-west-3", store)
    rain_file(folder, 1)
    rain_file(folder, 10)
    assert vstore.build(f"{url}/rain_00?.nc", store).changes == {"added": 1}
    saved = load_state(Location.parse(store)).source
    assert (saved.anonymous, saved.region) == (True, "eu-west-3")
