"""Writing to a store so that `main` moves once, whole, and a killed writer can be resumed."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from urllib.parse import quote
from uuid import uuid4

import icechunk
import msgspec
import numpy as np
import xxhash

from vstore.errors import StoreError
from vstore.schema.catalog import (
    ROOT_SLOT,
    decode_record,
    encode_record,
    records_document,
    slot_key,
)
from vstore.schema.values import Array, Fingerprint
from vstore.storage import repository
from vstore.storage.access import CONTAINER
from vstore.storage.folder import Folder
from vstore.storage.location import Location
from vstore.storage.repository import COMMIT_MARK, MAIN, UNFINISHED, ask

CHECKPOINT_CHUNKS = 25_000
CHECKPOINT_SECONDS = 30.0
AMENDED_CHUNKS = 25_000
_PAGES_PER_CHECKPOINT = 2500
_NONCE = "vstore_nonce"
"""By this a writer recognises its commit, if an outage has swallowed the answer."""
_MOVED = "Another writer has changed the store meanwhile. Run this again."


@contextmanager
def _on_own_branch() -> Iterator[None]:
    """No lock guards a bucket, so a writer on another machine may make or delete the branch."""
    try:
        yield
    except (icechunk.RefNotFoundError, icechunk.AlreadyExistsError):
        raise StoreError(_MOVED) from None


@dataclass(frozen=True)
class Forker:
    """Lets another process write chunks for a draft, which then takes only their addresses."""

    store: Location
    branch: str
    snapshot_id: str

    def written(self, values: Iterable[tuple[str, bytes]]) -> icechunk.session.ForkSession:
        with repository.translate_errors(self.store), _on_own_branch():
            repo = repository.open_repository(self.store, for_pickle=True)
            session = ask(repo.writable_session_async, self.branch)
            if session.snapshot_id != self.snapshot_id:
                raise StoreError(_MOVED)
            fork = session.fork()
            for key, value in values:
                repository.set_many(fork, {key: value})
            return fork


class Draft:
    """Changes on top of `main`.

    Checkpoints bound memory. They go to a branch of their own and amend each other, which leaves
    one commit in the history; but amending loads the list of all chunks that the amended commit
    touched, so a large one is left to stand. Every move of a branch is conditional.
    """

    @_on_own_branch()
    def __init__(self, repo: icechunk.Repository, base: str, task: str) -> None:
        self._repo, self._base, self._task = repo, base, task
        self._branch = repository.DRAFT_PREFIX + task
        containers = repo.config.virtual_chunk_containers or {}
        self._is_source_on_web = any(prefix.startswith("http") for prefix in containers)
        self._checkpoint: str | None = None
        self._checkpoint_chunks, self._spacing = 0, 1
        if self._branch in ask(repo.list_branches_async):
            tip = ask(repo.lookup_snapshot_async, ask(repo.lookup_branch_async, self._branch))
            if tip.metadata.get(UNFINISHED) == base:
                self._checkpoint, self._checkpoint_chunks = tip.id, int(tip.metadata["chunks"])
            else:
                ask(repo.delete_branch_async, self._branch)
        self._open()

    def _open(self) -> None:
        branch = self._branch if self._checkpoint else MAIN
        self._session = ask(self._repo.writable_session_async, branch)
        if self._session.snapshot_id != (self._checkpoint or self._base):
            raise StoreError(_MOVED)
        self._chunks, self._since = 0, time.monotonic()

    def get(self, key: str) -> bytes | None:
        return repository.get_many(self._session, [key])[0]

    def set(self, values: dict[str, bytes | None]) -> None:
        repository.set_many(self._session, values)
        self._chunks += len(values)

    def forker(self, store: Location) -> Forker:
        """For the state of the last checkpoint."""
        assert self._checkpoint is not None
        return Forker(store, self._branch, self._checkpoint)

    def merge(self, fork: icechunk.session.ForkSession) -> None:
        ask(self._session.merge_async, fork)

    def remove(self, path: str) -> None:
        """Delete an array, or a group with all that it holds."""
        ask(self._session.store.delete_dir, path)

    def refer(
        self, path: str, file: Fingerprint, corner: Sequence[int], ranges: Array, chosen: Array
    ) -> None:
        """Reference the `chosen` chunks of a box of the grid; `ranges` ends in offset, length."""
        location = f"vcc://{CONTAINER}/{quote(file.path)}"
        # Icechunk keeps whole seconds and rejects a later file, so round up.
        modified = datetime.fromtimestamp(max(0, -(-file.mtime_ns // 10**9)), UTC)
        checksum: str | datetime | None = file.etag or modified
        if self._is_source_on_web:
            # Icechunk strips an ETag's quotes, and a web server then refuses an unchanged file.
            checksum = modified if file.mtime_ns else None
        rejected = self._session.store.set_virtual_refs_arr(
            path,
            chosen.shape,
            [location if wanted else "" for wanted in chosen.ravel().tolist()],
            np.ascontiguousarray(ranges[..., 0].ravel(), np.uint64),
            np.ascontiguousarray(ranges[..., 1].ravel(), np.uint64),
            arr_offset=tuple(corner),
            checksum=checksum,
        )
        if rejected:
            raise StoreError(f"Icechunk rejected {len(rejected)} references to {file.path}.")
        self._chunks += chosen.size

    @property
    def needs_checkpoint(self) -> bool:
        overdue = time.monotonic() - self._since > CHECKPOINT_SECONDS * self._spacing
        return overdue or self._chunks >= CHECKPOINT_CHUNKS * self._spacing

    def expect_pages(self, count: int) -> None:
        """A checkpoint lists every page, so those of a huge store lie further apart."""
        self._spacing = max(1, count // _PAGES_PER_CHECKPOINT)

    @property
    def _amends(self) -> bool:
        return self._checkpoint is not None and self._checkpoint_chunks < AMENDED_CHUNKS

    def _commit(self, message: str, metadata: dict[str, object]) -> str:
        commit = self._session.amend_async if self._amends else self._session.commit_async
        metadata = {COMMIT_MARK: self._task, _NONCE: uuid4().hex, **metadata}
        try:
            return ask(commit, message, metadata=metadata, allow_empty=True)
        except icechunk.ConflictError:
            branch = self._branch if self._checkpoint else MAIN
            for snapshot in repository.history_of(self._repo, branch):
                if snapshot.metadata.get(_NONCE) == metadata[_NONCE]:
                    return snapshot.id
            raise

    def _has(self, branch: str, snapshot_id: str | None) -> bool:
        return any(one.id == snapshot_id for one in repository.history_of(self._repo, branch))

    @_on_own_branch()
    def checkpoint(self) -> None:
        chunks = self._chunks + (self._checkpoint_chunks if self._amends else 0)
        message, metadata = f"Unfinished {self._task}", {UNFINISHED: self._base, "chunks": chunks}
        if self._checkpoint:
            self._checkpoint = self._commit(message, metadata)
        else:
            marked = {COMMIT_MARK: self._task, **metadata}
            self._checkpoint = ask(self._session.flush_async, message, metadata=marked)
            with repository.unless_made(lambda: self._has(self._branch, self._checkpoint)):
                ask(self._repo.create_branch_async, self._branch, self._checkpoint)
        self._checkpoint_chunks = chunks
        self._open()

    @_on_own_branch()
    def publish(self, message: str) -> str:
        snapshot_id = self._commit(message, {})
        if not self._checkpoint:
            return snapshot_id
        with repository.unless_made(lambda: self._has(MAIN, snapshot_id)):
            ask(self._repo.reset_branch_async, MAIN, snapshot_id, from_snapshot_id=self._base)
        with suppress(icechunk.RefNotFoundError):
            ask(self._repo.delete_branch_async, self._branch)
        return snapshot_id


class RecordArray:
    """Records in the slots of one array. A record that is there already is not written again."""

    def __init__(self, draft: Draft | Folder, array: str, slots: dict[int, int]) -> None:
        self._draft, self._array = draft, array
        self._slot_of = {content: slot for slot, content in slots.items()}
        self._length = max(slots, default=ROOT_SLOT) + 1
        self._free = sorted(set(range(1, self._length)) - slots.keys(), reverse=True)
        self._unwritten: dict[str, bytes | None] = {}

    def get[T](self, slot: int, kind: type[T]) -> T:
        key = slot_key(self._array, slot)
        return decode_record(self._unwritten.get(key) or self._draft.get(key), kind)

    def put(self, record: object) -> int:
        content = xxhash.xxh3_64_intdigest(msgspec.msgpack.encode(record)) >> 1
        if slot := self.reserve(content):
            self.fill(slot, record)
        return self.slot_of(content)

    def fill(self, slot: int, record: object) -> None:
        self._unwritten[slot_key(self._array, slot)] = encode_record(record)
        if len(self._unwritten) >= 256:
            self._flush()

    def reserve(self, content: int) -> int | None:
        """A slot for the record with this signature to be written to; None if it has one."""
        if content in self._slot_of:
            return None
        self._lengthen(1)
        slot = self._slot_of[content] = self._free.pop()
        return slot

    def make_room(self, records: int) -> None:
        """Give the draft's array that many free slots."""
        self._lengthen(records)
        self._flush()

    def _lengthen(self, free_slots: int) -> None:
        lacking = max(free_slots - len(self._free), 0)
        self._free[:0] = reversed(range(self._length, self._length + lacking))
        self._length += lacking

    def slot_of(self, content: int) -> int:
        return self._slot_of[content]

    def keep_only(self, slots: Iterable[int]) -> dict[int, int]:
        """Delete all other records, and return the signature of each that stays."""
        kept = set(slots)
        for content, slot in list(self._slot_of.items()):
            if slot not in kept:
                del self._slot_of[content]
                self._unwritten[slot_key(self._array, slot)] = None
                self._free.append(slot)
        return {slot: content for content, slot in self._slot_of.items()}

    def put_root(self, record: object) -> None:
        self._unwritten[slot_key(self._array, ROOT_SLOT)] = encode_record(record)
        self._flush()

    def _flush(self) -> None:
        self._draft.set({f"{self._array}/zarr.json": records_document(self._array, self._length)})
        self._draft.set(self._unwritten)
        self._unwritten = {}
