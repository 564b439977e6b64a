"""Giving space back, by `vstore expire` and by Icechunk itself."""

import os
import shutil
from datetime import UTC, datetime, timedelta

import icechunk
import numpy as np
import pytest
import zarr
from support.files import rain_file, tree
from support.oracle import assert_exact, same, truth
from support.processes import cli, cli_json

import vstore
from vstore.commands import expire
from vstore.storage import commits, lock, sessions
from vstore.storage.location import Location
from vstore.storage.snapshot import Snapshot


@pytest.fixture(scope="module")
def appended(tmp_path_factory):
    """Five builds, of which the second is tagged."""
    folder = tmp_path_factory.mktemp("appended")
    for day in range(5):
        rain_file(folder / "source", day)
        vstore.build(folder / "source", folder / "store", tag="paper" if day == 1 else None)
    return folder


@pytest.fixture
def source(appended):
    return appended / "source"


@pytest.fixture
def store(appended, tmp_path):
    return shutil.copytree(appended / "store", tmp_path / "store")


def repository(store):
    return icechunk.Repository.open(icechunk.local_filesystem_storage(str(store)))


def history(store):
    return list(repository(store).ancestry(branch="main"))[:-1][::-1]


def size(store):
    return sum(map(len, tree(store).values()))


def commit_by_another_tool(store, change):
    repo = repository(store)
    session = (repo.rearrange_session if change is move else repo.writable_session)("main")
    change(session)
    return session.commit(change.__name__)


def note(session):
    zarr.open_group(session.store).attrs["note"] = str(datetime.now(UTC))


def overwrite(session):
    zarr.open_array(session.store, path="RR")[0] = np.ones((12, 10))


def rescale(session):
    zarr.open_array(session.store, path="RR").attrs["scale_factor"] = 2


def delete(session):
    del zarr.open_group(session.store)["RR"]


def move(session):
    session.move("/RR", "/aside")
    session.move("/lat", "/RR")


def expire_by_icechunk(store):
    repo, now = repository(store), datetime.now(UTC)
    repo.expire_snapshots(now)
    repo.garbage_collect(now)


def expire_by_vstore(store):
    cli("expire", store, "--older-than", "0s")


def test_only_what_main_and_tags_use_is_left(source, store):
    ids, before = [snapshot.id for snapshot in history(store)], tree(store)
    foreseen = cli_json("expire", store, "--older-than", "0s", "--dry-run")
    assert tree(store) == before
    done = cli_json("expire", store, "--older-than", "0s")
    assert foreseen["expired"] == done["expired"] == [ids[0], *ids[2:4]]
    assert 0 < foreseen["bytes_freed"] <= done["bytes_freed"]
    assert set(os.listdir(store / "snapshots")) == set(os.listdir(store / "transactions"))
    assert len(os.listdir(store / "snapshots")) == 1 + done["kept"] == 3
    assert size(store) < sum(map(len, before.values())) / 2
    assert_exact(store, source)
    same(vstore.Reader(store, ref="paper").read()["RR"], truth(source)[:48])
    assert "Other tags paper" in cli("info", store).stdout
    assert "may have expired" in cli("info", store, "--ref", ids[0], status=1).stderr


def test_age_counts_from_when_a_snapshot_was_replaced(store, monkeypatch):
    assert cli_json("expire", store)["expired"] == []
    snapshots = history(store)

    class Later(datetime):
        @classmethod
        def now(cls, zone):
            return snapshots[3].written_at + timedelta(days=7, microseconds=1)

    monkeypatch.setattr(expire, "datetime", Later)
    assert cli_json("expire", store)["expired"] == [snapshots[0].id, snapshots[2].id]
    assert len(vstore.Reader(store, ref=snapshots[3].id).read()["RR"]) == 96


@pytest.mark.parametrize("keeps_session", [True, False])
def test_a_reader_whose_snapshot_is_gone_says_so(keeps_session, store):
    old = history(store)[0].id
    snapshot = Snapshot.open(store, old)
    expire_by_vstore(store)
    if not keeps_session:
        sessions._session.cache_clear()  # noqa: SLF001  As in a worker that starts now.
    with pytest.raises(vstore.StoreError, match=f"{old}.*expired.*tag"):
        snapshot.get([sessions.CATALOG_KEY])


@pytest.mark.parametrize("step", ["_collect", "_unused_logs", "_old_backups"])
def test_an_interrupted_expiry_is_finished_by_the_next(step, source, store, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(expire, step, interrupt)
        cli("expire", store, "--older-than", "0s", status=130)
    same(vstore.Reader(store).read()["RR"], truth(source))
    expire_by_vstore(store)
    assert [len(os.listdir(store / name)) for name in ("transactions", "overwritten")] == [3, 0]


def test_checkpoints_stay_while_they_can_be_resumed(store):
    repo = repository(store)
    commits.Draft(repo, repo.lookup_branch("main"), "stats").checkpoint()
    expire_by_vstore(store)
    assert repo.list_branches() == {"main", "vstore-unfinished-stats"}
    commit_by_another_tool(store, note)
    expire_by_vstore(store)
    assert repo.list_branches() == {"main"}


def test_refusals(store, tmp_path, monkeypatch):
    for age in ("soon", "-1d", "7", "1M", "99999999999d"):
        assert "like 7d" in cli("expire", store, f"--older-than={age}", status=2).stderr
    assert "no store" in cli("expire", tmp_path / "absent", status=1).stderr
    assert not (tmp_path / "absent").exists()
    icechunk.Repository.create(icechunk.local_filesystem_storage(str(tmp_path / "other")))
    assert "did not build" in cli("expire", tmp_path / "other", status=1).stderr
    monkeypatch.setattr(lock, "WAIT_SECONDS", 0.1)
    with lock.exclusive(Location.parse(store)):
        assert "Run this one again" in cli("expire", store, status=1).stderr


@pytest.mark.parametrize("first", [expire_by_icechunk, expire_by_vstore])
def test_harmless_commits_do_not_lock_an_expired_store(first, source, store):
    repository(store).create_tag("noted", commit_by_another_tool(store, note))
    for expiry in (first, expire_by_vstore, expire_by_icechunk):
        commit_by_another_tool(store, note)
        expiry(store)
        for ref in ("main", "noted"):
            same(vstore.Reader(store, ref=ref).read()["RR"], truth(source))
    assert not vstore.build(source, store).committed


@pytest.mark.parametrize(
    "changes", [[overwrite], [overwrite, note], [note, rescale], [delete, note], [move]]
)
def test_an_edit_is_noticed_after_expiry(changes, source, store):
    for change in changes:
        commit_by_another_tool(store, change)
    expire_by_icechunk(store)
    with pytest.raises(vstore.StoreError, match=r"has changed RR(, lat)? in") as caught:
        vstore.Reader(store)
    assert "ref=" not in str(caught.value)
    if changes == [overwrite]:
        vstore.build(source, store)
        assert_exact(store, source)


def test_the_last_state_before_an_edit_stays(source, store):
    own = history(store)[-1].id
    commit_by_another_tool(store, overwrite)
    expire_by_vstore(store)
    same(vstore.Reader(store, ref=own).read()["RR"], truth(source))


@pytest.mark.parametrize("expiry", [expire_by_icechunk, expire_by_vstore])
def test_a_tag_before_harmless_commits(expiry, source, store):
    repository(store).create_tag("own", history(store)[-1].id)
    for _ in range(2):
        commit_by_another_tool(store, note)
        commit_by_another_tool(store, note)
        expiry(store)
        same(vstore.Reader(store).read()["RR"], truth(source))
