"""Noticing arrays that another tool has changed, which vstore's index no longer describes."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import icechunk

from vstore.errors import MissingFileError
from vstore.schema.catalog import INDEX, ROOT_SLOT, STATS, Catalog, decode_record, slot_key
from vstore.storage import repository
from vstore.storage.files import byte_source
from vstore.storage.location import Location
from vstore.storage.repository import COMMIT_MARK, ask

type _Log = tuple[str, dict[str, Any]]


def edited_elsewhere(
    repo: icechunk.Repository, store: Location, snapshot_id: str
) -> tuple[str, set[str]]:
    """The last snapshot that vstore made, '' if expired, and the arrays changed by others since."""
    if COMMIT_MARK in ask(repo.lookup_snapshot_async, snapshot_id).metadata:
        return snapshot_id, set()
    history = repository.ancestry(repo, snapshot_id)
    own = next((snapshot.id for snapshot in history if COMMIT_MARK in snapshot.metadata), None)
    if own is None:
        return "", _since_expired(repo, store, history)[0]
    diff = ask(repo.diff_async, from_snapshot_id=own, to_snapshot_id=snapshot_id)
    paths = {*diff.updated_chunks, *diff.updated_arrays, *diff.deleted_arrays}
    paths.update(old for old, _ in diff.moved_nodes)
    return own, {path.lstrip("/") for path in paths}


def logs_in_use(repo: icechunk.Repository, store: Location, snapshot_id: str) -> list[str]:
    """The commits whose logs `edited_elsewhere` needs, even though they may have expired."""
    if COMMIT_MARK in ask(repo.lookup_snapshot_async, snapshot_id).metadata:
        return []
    history = repository.ancestry(repo, snapshot_id)
    if any(COMMIT_MARK in snapshot.metadata for snapshot in history):
        return []
    return _since_expired(repo, store, history)[1]


def _since_expired(
    repo: icechunk.Repository, store: Location, history: Sequence[icechunk.SnapshotInfo]
) -> tuple[set[str], list[str]]:
    """The arrays changed since vstore's last commit, which has expired, and the commits read.

    Icechunk keeps the logs of expired commits, and only vstore's commits write its records.
    """
    session = repository.read_session(repo, history[0].id)
    (catalog,) = repository.get_many(session, [slot_key(INDEX, ROOT_SLOT)])
    if catalog is None:
        return set(), []
    arrays = decode_record(catalog, Catalog).arrays
    paths, edited, commits = {}, set(), []
    for path in (*arrays, INDEX, STATS):
        try:
            paths[ask(session.get_node_id_async, f"/{path}")] = path
        except icechunk.NotFoundError:
            edited.add(path)
    try:
        for commit, log in _commit_logs(repo, store, history):
            commits.append(commit)
            nodes = [*log["new_arrays"], *log["updated_arrays"]]
            nodes += [change["node_id"] for change in log["updated_chunks"]]
            touched = {paths[node] for node in nodes if node in paths}
            touched.update(move["from"].lstrip("/") for move in log["moved_nodes"])
            if touched & {INDEX, STATS}:
                return edited, commits
            edited |= touched
    except (KeyError, MissingFileError):
        pass
    # Without all logs back to vstore's, no array is known to be as it was written.
    return set(arrays), commits


def _commit_logs(
    repo: icechunk.Repository, store: Location, history: Sequence[icechunk.SnapshotInfo]
) -> Iterator[_Log]:
    """What each commit has changed, newest first, the expired ones included."""
    for snapshot_id in (snapshot.id for snapshot in history if snapshot.parent_id):
        log = ask(repo.inspect_transaction_log_async, snapshot_id)
        if merged := log.get("synthetic_composite"):
            expired = reversed(merged["merged_pruned_ancestor_tx_logs"])
            yield from _single_logs(store, [snapshot_id, *expired])
        else:
            yield snapshot_id, log


def _single_logs(store: Location, snapshot_ids: Sequence[str]) -> Iterator[_Log]:
    """A repository merges a log with those of expired parents. An empty one reads it as it is."""
    with TemporaryDirectory() as folder:
        empty = icechunk.Repository.create(icechunk.local_filesystem_storage(folder))
        for snapshot_id in snapshot_ids:
            log = byte_source(store).stat(f"transactions/{snapshot_id}")
            Path(folder, log.path).write_bytes(byte_source(store).read(log))
            yield snapshot_id, empty.inspect_transaction_log(snapshot_id)
