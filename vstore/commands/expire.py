"""`vstore expire`: drop old snapshots, and what only they use.

History is cut in one step, and only then are unused objects deleted. So a kill at any moment leaves
a sound store, and the next run deletes the rest.
"""

from contextlib import nullcontext, suppress
from datetime import UTC, datetime, timedelta

import icechunk
from msgspec import Struct

from vstore.builder.report import format_bytes
from vstore.errors import StoreError, UsageError, counted
from vstore.schema.dates import parse_duration
from vstore.storage import edits, repository, sessions
from vstore.storage.listing import StoredFile, delete_files, files_in
from vstore.storage.location import Location
from vstore.storage.lock import exclusive
from vstore.storage.repository import MAIN, UNFINISHED, ask

_BACKUPS = "overwritten"
"""Icechunk copies the list of all snapshots there at each change, and never deletes a copy."""
_LOGS = "transactions"


class Expiry(Struct, frozen=True):
    """A dry run cannot count the chunks that the store holds, so its `bytes_freed` is a floor."""

    dry_run: bool
    older_than: str
    expired: list[str]
    kept: int
    tags: list[str]
    bytes_freed: int

    def lines(self) -> list[str]:
        count, size = counted(len(self.expired), "snapshot"), format_bytes(self.bytes_freed)
        if self.dry_run:
            lines = [f"Would drop {count}, free at least {size} and keep {self.kept:,}."]
        else:
            lines = [f"Dropped {count}, freed {size} and kept {self.kept:,}."]
        if not self.expired and self.kept > 1 + len(self.tags):
            lines.append(f"None was replaced over {self.older_than} ago; see --older-than.")
        if self.tags:
            lines.append(f"Tags stay: {', '.join(self.tags)}.")
        return [*lines, "Dry run: nothing was changed."] if self.dry_run else lines


def _age(text: str) -> timedelta:
    try:
        age = timedelta(microseconds=parse_duration(text) // 1000)
    except (UsageError, OverflowError):
        age = None
    if age is None or not timedelta(0) <= age < timedelta(days=365_000):
        raise UsageError(f"Cannot read {text!r} in --older-than. Write it like 7d, 12h or 0s.")
    return age


def expire(store: Location, older_than: str, *, dry_run: bool) -> Expiry:
    age = _age(older_than)
    with repository.translate_errors(store):
        sessions.require_repository(store)
        with nullcontext() if dry_run else exclusive(store):
            repo = repository.open_repository(store)
            repository.source_of(repo, store)  # Another tool's repository is not vstore's to cut.
            cutoff = max(datetime.now(UTC) - age, datetime.fromtimestamp(0, UTC))
            head = ask(repo.lookup_snapshot_async, repository.resolve(repo, MAIN))
            tags = sorted(ask(repo.list_tags_async))
            abandoned = _abandoned_branches(repo, head.id)
            boundary = _boundary(repo, store, head.id, cutoff)
            expired, kept = _divide(repo, tags, abandoned, boundary)
            if dry_run:
                freed = _least_freed(repo, store, expired, kept, cutoff)
            else:
                for branch in abandoned:
                    with suppress(icechunk.RefNotFoundError):
                        ask(repo.delete_branch_async, branch)
                if expired:
                    ask(repo.expire_snapshots_async, boundary)
                # The lock does not reach other machines that write to a bucket. But a writer can
                # only succeed if it began after the head, so all that it has written is younger.
                before = cutoff if store.is_local else min(cutoff, head.written_at)
                freed = _collect(repo, before)
                freed += delete_files(store.below(_LOGS), _unused_logs(repo, store, kept, before))
                freed += delete_files(
                    store.below(_BACKUPS), _old_backups(store, datetime.now(UTC) - age)
                )
    return Expiry(dry_run, older_than, expired, len(kept), tags, freed)


def _abandoned_branches(repo: icechunk.Repository, head: str) -> set[str]:
    """Checkpoints of killed commands that cannot be resumed, because `main` has moved on."""
    return {
        branch
        for branch in ask(repo.list_branches_async)
        if branch.startswith(repository.DRAFT_PREFIX)
        and ask(repo.lookup_snapshot_async, repository.resolve(repo, branch)).metadata.get(
            UNFINISHED
        )
        != head
    }


def _boundary(repo: icechunk.Repository, store: Location, head: str, cutoff: datetime) -> datetime:
    """Snapshots that were written before this go.

    A snapshot's age counts from when the next one replaced it: a job that started yesterday may
    hold one that was written last year.
    """
    history = [s for s in repository.ancestry(repo, head) if UNFINISHED not in s.metadata]
    current_then = next((s for s in history if s.written_at <= cutoff), history[-1])
    boundary = cutoff if current_then.id == head else current_then.written_at
    last_own, edited = edits.edited_elsewhere(repo, store, head)
    if last_own and edited:
        # It is the last state that vstore can read.
        return min(boundary, ask(repo.lookup_snapshot_async, last_own).written_at)
    return boundary


def _divide(
    repo: icechunk.Repository, tags: list[str], abandoned: set[str], boundary: datetime
) -> tuple[list[str], list[str]]:
    """The snapshots that expire, oldest first, and those that stay."""
    tips = {ask(repo.lookup_tag_async, tag) for tag in tags}
    tips |= {
        ask(repo.lookup_branch_async, branch)
        for branch in ask(repo.list_branches_async) - abandoned
    }
    written: dict[str, datetime] = {}
    for tip in tips:
        if tip not in written:
            written |= {s.id: s.written_at for s in repository.ancestry(repo, tip) if s.parent_id}
    expired = [id_ for id_, when in written.items() if when < boundary and id_ not in tips]
    return sorted(expired, key=written.__getitem__), list(written.keys() - expired)


def _collect(repo: icechunk.Repository, before: datetime) -> int:
    summary = ask(repo.garbage_collect_async, before)
    if summary.objects_failed_to_delete:
        raise StoreError(
            f"{counted(summary.objects_failed_to_delete, 'unused object')} could not be deleted. "
            "The store is sound. Check the permission to delete, and run this again."
        )
    return summary.bytes_deleted


def _least_freed(
    repo: icechunk.Repository,
    store: Location,
    expired: list[str],
    kept: list[str],
    cutoff: datetime,
) -> int:
    """The size of the expiring snapshots, the manifests that only they use, and old backups."""

    def manifests(snapshots: list[str]) -> dict[str, int]:
        lists = (ask(repo.list_manifest_files_async, snapshot) for snapshot in snapshots)
        return {manifest.id: manifest.size_bytes for listed in lists for manifest in listed}

    needed = manifests(kept) if expired else {}
    sizes = [size for manifest, size in manifests(expired).items() if manifest not in needed]
    snapshots = {snapshot.name: snapshot.size for snapshot in files_in(store.below("snapshots"))}
    sizes += [snapshots.get(snapshot, 0) for snapshot in expired]
    return sum(sizes) + sum(backup.size for backup in _old_backups(store, cutoff))


def _old_backups(store: Location, cutoff: datetime) -> list[StoredFile]:
    backups = files_in(store.below(_BACKUPS))
    return [old for old in backups if old.name.startswith("repo.") and old.modified <= cutoff]


def _unused_logs(
    repo: icechunk.Repository, store: Location, kept: list[str], before: datetime
) -> list[StoredFile]:
    """Icechunk keeps the logs of expired commits, which would soon outweigh all else.

    It needs them only to rebase or to take a diff across the expired part of the history.
    """
    needed = {snapshot.name for snapshot in files_in(store.below("snapshots"))}
    for snapshot in kept:
        needed.update(edits.logs_in_use(repo, store, snapshot))
    return [
        log
        for log in files_in(store.below(_LOGS))
        if log.name not in needed and log.modified < before
    ]
