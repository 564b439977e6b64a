"""The one place that opens Icechunk repositories, and the calls that vstore makes on them."""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any
from urllib.parse import unquote, urlsplit

import icechunk
from msgspec.structs import replace
from zarr.buffer import default_buffer_prototype

from vstore.errors import AccessError, StoreError, UsageError, unknown_name
from vstore.processes.waiting import all_of, wait_for
from vstore.storage.access import (
    CONTAINER,
    ENDPOINT_KEYS,
    base_config,
    container_prefixes,
    has_own_authority,
    set_containers,
    source_credentials,
    storage_of,
    storage_settings,
    trusting_ca_bundle,
)
from vstore.storage.credentials import web_headers
from vstore.storage.location import Location
from vstore.storage.remote.retries import retrying, wait_for_server

MAIN = "main"
COMMIT_MARK = "vstore"
UNFINISHED = "vstore_unfinished"
DRAFT_PREFIX = "vstore-unfinished-"
_REFERENCES_CACHED_IN_A_BUILD = 20_000

_store_in_use: ContextVar[Location | None] = ContextVar("store_in_use", default=None)


@contextmanager
def translate_errors(store: Location) -> Iterator[None]:
    """Turn Icechunk's errors, which end in a trace of Rust calls, into short ones.

    Inside, `ask` knows which store it serves.
    """
    token = _store_in_use.set(store)
    try:
        yield
    except icechunk.ConflictError:
        raise StoreError(
            f"Another writer committed to {store} meanwhile. Its commit stands and this one was "
            "not made: run the command again."
        ) from None
    except icechunk.IcechunkError as error:
        text = re.sub(r"\x1b\[[0-9;]*m", "", str(error)).partition("context:")[0]
        cause = " ".join(re.sub(r"[|`├╰─▶│\u00d7]|->|^\s*x ", " ", text).split())
        raise StoreError(f"Cannot use the store {store}: {cause}") from None
    except OSError as error:
        raise StoreError(f"Cannot use the store {store}: {error.strerror or error}") from None
    finally:
        _store_in_use.reset(token)


def ask[**P, T](method: Callable[P, Awaitable[T]], *args: P.args, **keywords: P.kwargs) -> T:
    """Make one of Icechunk's asynchronous calls, and repeat it while the store's bucket is down.

    Every change of a repository is conditional, so a repeated one cannot be made twice.
    """

    async def attempt() -> T:
        return await method(*args, **keywords)

    store = _store_in_use.get()
    if store is None or store.is_local:
        return wait_for(attempt())
    return wait_for_server(retrying(attempt, store, f"use the store {store}"))


@contextmanager
def unless_made(is_made: Callable[[], bool]) -> Iterator[None]:
    """A change whose answer was lost in an outage is repeated, and then conflicts with itself."""
    try:
        yield
    except (icechunk.ConflictError, icechunk.AlreadyExistsError):
        if not is_made():
            raise


def exists(store: Location) -> bool:
    store.require_fit_for_urls()
    if store.is_web:
        raise UsageError(
            f"A store must be a folder or in a bucket, and {store} is on a web server. For a "
            "bucket, write s3://BUCKET/PATH?endpoint=URL."
        )
    if store.is_local and not os.path.isfile(store.child("repo")):
        return False
    with trusting_ca_bundle(store):
        return ask(icechunk.Repository.exists_async, storage_of(store), storage_settings())


def create(store: Location, source: Location) -> icechunk.Repository:
    config = base_config()
    set_containers(config, source)
    with unless_made(lambda: _is_blank(store, source)):
        ask(icechunk.Repository.create_async, storage_of(store), config, check_clean_root=False)
    return open_repository(store)


def _is_blank(store: Location, source: Location) -> bool:
    repo = open_repository(store)
    return (
        len(history_of(repo, MAIN)) == 1 and source_of(repo, store).url_prefix == source.url_prefix
    )


def require_existing(store: Location) -> None:
    if not exists(store):
        command = f"vstore build SOURCE {shlex.quote(str(store))}"
        raise StoreError(f"There is no store at {store}. Make one: {command}")


def open_repository(store: Location, *, for_pickle: bool = False) -> icechunk.Repository:
    """No container is authorised: vstore reads source files itself, with closer checks."""
    require_existing(store)
    return ask(icechunk.Repository.open_async, storage_of(store, for_pickle), base_config())


def open_for_build(store: Location) -> icechunk.Repository:
    """With a small cache, which would else fill with the manifests that the build is done with.

    Its config must not be saved, since plain Icechunk would then read with that cache.
    """
    config = base_config()
    config.caching = icechunk.CachingConfig(num_chunk_refs=_REFERENCES_CACHED_IN_A_BUILD)
    return ask(icechunk.Repository.open_async, storage_of(store), config)


def session_through_manifests(
    store: Location, snapshot_id: str, source: Location
) -> icechunk.Session:
    """A session in which Icechunk itself fetches from `source`, as it does without vstore."""
    config = open_repository(store).config
    if has_own_authority(source):
        # Any request will do to make Icechunk load the certificates now.
        with suppress(icechunk.IcechunkError, AccessError):
            exists(source)
    host = urlsplit(source.bucket_url).hostname or ""
    set_containers(config, source, web_headers(source.scheme, host) if source.is_web else None)
    access = dict.fromkeys(container_prefixes(source), source_credentials(source))
    repo = ask(
        icechunk.Repository.open_async,
        storage_of(store),
        config,
        authorize_virtual_chunk_access=icechunk.containers_credentials(access),
    )
    return read_session(repo, snapshot_id)


def source_of(repo: icechunk.Repository, store: Location) -> Location:
    """The source that the store names. It gets credentials only if this user trusts it."""
    containers = (repo.config.virtual_chunk_containers or {}).values()
    container = next((c for c in containers if c.name == CONTAINER), None)
    if container is None:
        raise StoreError(
            f"{store} is an Icechunk repository that vstore did not build. Use another path."
        )
    scheme, _, rest = container.url_prefix.partition("://")
    bucket, _, path = unquote(rest).partition("/")
    if scheme == "file":
        return Location(scheme, os.path.normpath(f"/{path}"))
    source = Location(scheme, path.strip("/"), bucket)
    if source.is_web:
        return source
    options = container.store[0]  # type: ignore[index]
    # Plain Icechunk, which the lines of `vstore info` give credentials, obeys all that is saved.
    prefixes = container_prefixes(source)
    is_odd = any(c.store != container.store for c in containers if c.url_prefix in prefixes)
    if scheme == "s3":
        source = replace(
            source,
            endpoint=options.endpoint_url,
            region=options.region,
            anonymous=options.anonymous,
        )
    else:
        options = options or {}
        is_odd |= bool(
            {*options} - {ENDPOINT_KEYS[scheme], "account", "allow_http", "skip_signature"}
        )
        source = replace(
            source,
            endpoint=options.get(ENDPOINT_KEYS[scheme]),
            account=options.get("account"),
            anonymous="skip_signature" in options,
        )
    return replace(source, is_untrusted=True) if is_odd else source.as_named_by(store)


def point_at(repo: icechunk.Repository, store: Location, source: Location) -> icechunk.Repository:
    """Save a config whose container names `source`."""
    # Reopening merges containers, so it would keep the old one.
    config = repo.config
    set_containers(config, source)
    moved = ask(icechunk.Repository.open_async, storage_of(store), config)
    ask(moved.save_config_async)
    return moved


def split_manifests(
    repo: icechunk.Repository, rules: Sequence[tuple[str, str, int]]
) -> icechunk.Repository:
    """Save the number of chunks along time that one manifest holds, by array name.

    Icechunk compiles every rule's pattern anew for each array. So arrays that are alike share a
    rule, and the commonest kind needs no pattern: the first rule that fits a dimension counts.
    """
    kinds = defaultdict(list)
    for name, dim, rows in rules:
        kinds[dim, rows].append(re.escape(name))
    sizes = {}
    for count, (dim, rows) in enumerate(sorted(kinds, key=lambda kind: len(kinds[kind])), 1):
        arrays: Any = icechunk.ManifestSplitCondition.AnyArray()
        if count < len(kinds):
            names = "|".join(kinds[dim, rows])
            arrays = icechunk.ManifestSplitCondition.name_matches(f"^(?:{names})$")
        sizes[arrays] = {
            icechunk.ManifestSplitDimCondition.DimensionName(f"^{re.escape(dim)}$"): rows
        }
    splitting = icechunk.ManifestSplittingConfig.from_dict(sizes)  # type: ignore[arg-type]
    config = repo.config
    if config.manifest is not None and config.manifest.splitting == splitting:
        return repo
    config.manifest = icechunk.ManifestConfig(splitting=splitting)
    repo = ask(repo.reopen_async, config)
    ask(repo.save_config_async)
    return repo


def resolve(repo: icechunk.Repository, ref: str) -> str:
    """The snapshot that a branch, tag or snapshot id names."""
    branches = ask(repo.list_branches_async)
    if ref in branches:
        return ask(repo.lookup_branch_async, ref)
    tags = ask(repo.list_tags_async)
    if ref in tags:
        return ask(repo.lookup_tag_async, ref)
    if has_snapshot(repo, ref):
        return ask(repo.lookup_snapshot_async, ref).id
    hint = (
        " A snapshot without a tag may have expired." if re.fullmatch(r"[0-9A-Z]{20}", ref) else ""
    )
    raise StoreError(unknown_name("branch, tag or snapshot", ref, branches | tags) + hint)


def has_snapshot(repo: icechunk.Repository, snapshot_id: str) -> bool:
    try:
        ask(repo.lookup_snapshot_async, snapshot_id)
    except (icechunk.NotFoundError, ValueError):
        return False
    return True


def read_session(repo: icechunk.Repository, snapshot_id: str) -> icechunk.Session:
    return ask(repo.readonly_session_async, snapshot_id=snapshot_id)


def ancestry(repo: icechunk.Repository, snapshot_id: str) -> list[icechunk.SnapshotInfo]:
    """The snapshot and those before it, newest first."""

    async def collect() -> list[icechunk.SnapshotInfo]:
        return [snapshot async for snapshot in repo.async_ancestry(snapshot_id=snapshot_id)]

    return ask(collect)


def history_of(repo: icechunk.Repository, branch: str) -> list[icechunk.SnapshotInfo]:
    """Empty if there is no such branch."""
    try:
        return ancestry(repo, ask(repo.lookup_branch_async, branch))
    except icechunk.RefNotFoundError:
        return []


def create_tag(repo: icechunk.Repository, tag: str, snapshot_id: str) -> None:
    """Nothing happens if the snapshot has that tag already."""
    with unless_made(lambda: resolve(repo, tag) == snapshot_id):
        ask(repo.create_tag_async, tag, snapshot_id)


def get_many(session: icechunk.Session, keys: Sequence[str]) -> list[bytes | None]:
    store, prototype = session.store, default_buffer_prototype()
    found = ask(lambda: all_of(store.get(key, prototype) for key in keys))
    return [None if buffer is None else buffer.to_bytes() for buffer in found]


def set_many(session: icechunk.Session, values: dict[str, bytes | None]) -> None:
    """Write keys; None deletes one."""

    async def put() -> None:
        store, buffer = session.store, default_buffer_prototype().buffer
        await all_of(
            store.delete(key) if value is None else store.set(key, buffer.from_bytes(value))
            for key, value in values.items()
        )

    if values:
        ask(put)


def list_keys(session: icechunk.Session, prefix: str, *, deep: bool) -> list[str]:
    async def collect() -> list[str]:
        store = session.store
        keys: AsyncIterator[str] = store.list_prefix(prefix) if deep else store.list_dir(prefix)
        return [key async for key in keys]

    return ask(collect)
