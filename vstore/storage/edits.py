"""Noticing arrays that another tool has changed, which vstore's index no longer describes."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import icechunk

from vstore.errors import MissingFileError
from vstore.schema.catalog import INDEX, ROOT_SLOT, STATS, Catalog, decode_record, slot_key
from vstore.storage import files, repository
from vstore.storage.location import Location
from vstore.storage.repository import COMMIT_MARK, ask


def edited_elsewhere(
    repo: icechunk.Repository, store: Location, snapshot_id: str
) -> tuple[str, set[str]]:
    """The last snapshot that vstore made, '' if expired, and the arrays changed by others since."""
    if COMMIT_MARK in ask(repo.lookup_snapshot_async, snapshot_id).metadata:
        return snapshot_id, set()
    history = repository.ancestry(repo, snapshot_id)
    own = next((snapshot.id for snapshot in history if COMMIT_MARK in snapshot.metadata), None)
    if own is None:
        return "", _edited_since_expired(repo, store, [snapshot.id for snapshot in history])
    diff = ask(repo.diff_async, from_snapshot_id=own, to_snapshot_id=snapshot_id)
    paths = {*diff.updated_chunks, *diff.updated_arrays, *diff.deleted_arrays}
    paths.update(old for old, _ in diff.moved_nodes)
    return own, {path.lstrip("/") for path in paths}


def _edited_since_expired(
    repo: icechunk.Repository, store: Location, history: Sequence[str]
) -> set[str]:
    """Icechunk keeps the logs of expired commits, and only vstore's commits write its records."""
    session = repository.read_session(repo, history[0])
    (catalog,) = repository.get_many(session, [slot_key(INDEX, ROOT_SLOT)])
    arrays = decode_record(catalog, Catalog).arrays
    paths, edited = {}, set()
    for path in (*arrays, INDEX, STATS):
        try:
            paths[ask(session.get_node_id_async, f"/{path}")] = path
        except icechunk.NotFoundError:
            edited.add(path)
    try:
        for log in _commit_logs(repo, store, history):
            nodes = [*log["new_arrays"], *log["updated_arrays"]]
            nodes += [change["node_id"] for change in (*log["updated_chunks"], *log["moved_nodes"])]
            touched = {paths[node] for node in nodes if node in paths}
            if touched & {INDEX, STATS}:
                return edited
            edited |= touched
    except (KeyError, MissingFileError):
        pass
    # Without all logs back to vstore's, no array is known to be as it was written.
    return set(arrays)


def _commit_logs(
    repo: icechunk.Repository, store: Location, history: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """What each commit has changed, newest first, the expired ones included."""
    for snapshot_id in history[:-1]:
        log = ask(repo.inspect_transaction_log_async, snapshot_id)
        if merged := log.get("synthetic_composite"):
            expired = reversed(merged["merged_pruned_ancestor_tx_logs"])
            yield from _single_logs(store, [snapshot_id, *expired])
        else:
            yield log


def _single_logs(store: Location, snapshot_ids: Sequence[str]) -> Iterator[dict[str, Any]]:
    """A repository merges a log with those of expired parents. An empty one reads it as it is."""
    with TemporaryDirectory() as folder:
        empty = icechunk.Repository.create(icechunk.local_filesystem_storage(folder))
        for snapshot_id in snapshot_ids:
            log = files.fingerprint_of(store, f"transactions/{snapshot_id}")
            Path(folder, log.path).write_bytes(files.first_bytes(store, log, log.size))
            yield empty.inspect_transaction_log(snapshot_id)
