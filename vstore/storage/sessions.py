"""Read-only sessions, opened lazily and kept per process.

These functions take and return plain values, so a forked worker can have its helper run them.
"""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from vstore.errors import StoreError
from vstore.schema.catalog import FORMAT_VERSION, INDEX, RECORDS_GROUP, ROOT_SLOT, slot_key
from vstore.storage.credentials import Keys, keys_in_environment
from vstore.storage.folder import Folder
from vstore.storage.location import Location

if TYPE_CHECKING:
    import icechunk

VERSION_KEY = f"{RECORDS_GROUP}/zarr.json"
CATALOG_KEY = slot_key(INDEX, ROOT_SLOT)


class Address(Struct, frozen=True):
    """One state of one store. An exported copy is a plain Zarr folder and has no source."""

    store: Location
    snapshot_id: str
    source: Location | None


def is_copy(store: Location) -> bool:
    return store.is_local and os.path.isfile(store.child("zarr.json"))


def require_repository(store: Location) -> None:
    if is_copy(store):
        raise StoreError(f"{store} is a plain Zarr store. Run this on the store that it came from.")
    from vstore.storage import repository

    repository.require_existing(store)


def check_version(store: Location, document: bytes | None) -> None:
    if document is None:
        raise StoreError(f"{store} holds no finished build. Run `vstore build` to finish it.")
    version = json.loads(document).get("attributes", {}).get("format_version")
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise StoreError(
            f"{store} has store format version {version}, which is newer than version "
            f"{FORMAT_VERSION} that this vstore knows. Upgrade vstore."
        )


def find(store: Location, ref: str) -> tuple[Address, str, set[str]]:
    """The address of `ref`, the last snapshot by vstore, and the arrays edited since."""
    if is_copy(store):
        return _find_copy(store), "", set()
    from vstore.storage import edits, repository

    with repository.translate_errors(store):
        repo = repository.open_repository(store)
        source = repository.source_of(repo, store)
        snapshot_id = repository.resolve(repo, ref)
        session = repository.read_session(repo, snapshot_id)
        check_version(store, *repository.get_many(session, [VERSION_KEY]))
        return Address(store, snapshot_id, source), *edits.edited_elsewhere(
            repo, store, snapshot_id
        )


def _find_copy(store: Location) -> Address:
    document = _read_file(store, VERSION_KEY)
    if document is None:
        raise StoreError(
            f"{store} is a Zarr store that `vstore export --format zarr` did not write. "
            "Open it with xarray."
        )
    check_version(store, document)
    return Address(store, json.loads(document)["attributes"]["copy_id"], None)


def _read_file(store: Location, key: str) -> bytes | None:
    try:
        return Folder(store.path).get(key)
    except OSError as error:
        raise StoreError(f"Cannot read {store.child(key)}: {error.strerror}") from None


@lru_cache(maxsize=8)
def _session(store: Location, snapshot_id: str, _keys: Keys | None) -> "icechunk.Session":
    """A session holds the keys that the environment had, so new ones make a new session."""
    from vstore.storage import repository

    return repository.read_session(repository.open_repository(store), snapshot_id)


@contextmanager
def _reading(address: Address) -> Iterator["icechunk.Session"]:
    from vstore.storage import repository

    store, snapshot_id = address.store, address.snapshot_id
    try:
        with repository.translate_errors(store):
            yield _session(store, snapshot_id, keys_in_environment())
    except StoreError:
        with repository.translate_errors(store):
            if repository.has_snapshot(repository.open_repository(store), snapshot_id):
                raise
        raise StoreError(
            f"The snapshot {snapshot_id} that this reader opened is gone from {store}: it has "
            "expired, or the store was made anew. Open the store again. To keep a snapshot for a "
            "long job, give it a tag with `vstore build --tag`."
        ) from None


def get(address: Address, keys: Sequence[str]) -> list[bytes | None]:
    """Metadata, records and native chunks."""
    if address.source is None:
        values = [_read_file(address.store, key) for key in keys]
        if _find_copy(address.store) != address:
            raise StoreError(f"{address.store} was exported anew since it was opened. Reopen it.")
        return values
    from vstore.storage import repository

    with _reading(address) as session:
        return repository.get_many(session, keys)


def list_keys(address: Address, prefix: str, deep: bool) -> list[str]:
    if address.source is None:
        root = Path(address.store.path)
        if not deep:
            return [path.name for path in (root / prefix).glob("*")]
        return [str(p.relative_to(root)) for p in (root / prefix).rglob("*") if p.is_file()]
    from vstore.storage import repository

    with _reading(address) as session:
        return repository.list_keys(session, prefix, deep=deep)
