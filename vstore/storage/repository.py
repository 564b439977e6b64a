"""The one place that opens Icechunk: storage, the source container, credentials."""

import asyncio
import os
import re
import threading
from collections.abc import AsyncIterator, Coroutine, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any
from urllib.parse import quote, unquote

import icechunk
from msgspec.structs import replace
from zarr.buffer import default_buffer_prototype

from vstore.errors import StoreError, unknown_name
from vstore.storage.location import Location

CONTAINER = "vstore-source"
MAIN = "main"
COMMIT_MARK = "vstore"
UNFINISHED = "vstore_unfinished"
_CACHED_REFERENCES = 200_000


@cache
def _quiet_logs() -> None:
    # Every local open warns about concurrent commits, which the lock rules out.
    if "ICECHUNK_LOG" not in os.environ:
        icechunk.set_logs_filter("error")


@contextmanager
def translate_errors(store: Location) -> Iterator[None]:
    """Turn Icechunk's errors, which end in a trace of Rust calls, into short ones."""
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


def _s3_credentials(location: Location) -> dict[str, Any]:
    if location.anonymous:
        return {"anonymous": True}
    names = ("access_key_id", "secret_access_key", "session_token")
    static = {name: os.environ.get(f"AWS_{name.upper()}") or None for name in names}
    return static if static["access_key_id"] else {"from_env": True}


def storage_call(store: Location) -> tuple[str, dict[str, Any]]:
    """The Icechunk function and keywords, all but credentials, that reach a location."""
    if store.is_local:
        return "local_filesystem_storage", {"path": store.path}
    if store.scheme == "s3":
        return "s3_storage", {"bucket": store.bucket, "prefix": store.path, **_s3_options(store)}
    if store.scheme == "gs":
        return "gcs_storage", {"bucket": store.bucket, "prefix": store.path}
    place = {"account": store.account or "", "container": store.bucket, "prefix": store.path}
    return "azure_storage", place


def _s3_options(location: Location) -> dict[str, Any]:
    options = {
        "region": location.region or "us-east-1",
        "endpoint_url": location.endpoint,
        "allow_http": location.allows_http,
        "force_path_style": bool(location.endpoint),
    }
    return {name: value for name, value in options.items() if value}


def credential_keywords(location: Location) -> dict[str, Any]:
    """How credentials are found, without naming any."""
    return {} if location.is_local else {"anonymous" if location.anonymous else "from_env": True}


def _storage(store: Location) -> icechunk.Storage:
    _quiet_logs()
    function, keywords = storage_call(store)
    credentials = _s3_credentials(store) if store.scheme == "s3" else credential_keywords(store)
    storage: icechunk.Storage = getattr(icechunk, function)(**keywords, **credentials)
    return storage


def _storage_settings() -> icechunk.StorageSettings:
    return icechunk.StorageSettings(
        retries=icechunk.StorageRetriesSettings(max_tries=5, max_backoff_ms=2000),
        timeouts=icechunk.StorageTimeoutSettings(connect_timeout_ms=10_000, read_timeout_ms=30_000),
    )


def _base_config() -> icechunk.RepositoryConfig:
    return icechunk.RepositoryConfig(
        caching=icechunk.CachingConfig(num_chunk_refs=_CACHED_REFERENCES),
        storage=_storage_settings(),
    )


def container_prefixes(source: Location) -> list[str]:
    """The prefix that references expand to, and the one that serves them if that is another.

    Icechunk parses an expanded reference as a URL, but looks its container up in decoded form.
    """
    escaped = re.sub(r"[%#?]", lambda match: quote(match[0]), source.url_prefix)
    return list(dict.fromkeys([escaped, source.url_prefix]))


def _set_containers(config: icechunk.RepositoryConfig, source: Location) -> None:
    store: Any
    if source.is_local:
        store = icechunk.local_filesystem_store(source.path)
    elif source.scheme == "s3":
        store = icechunk.s3_store(anonymous=source.anonymous, **_s3_options(source))
    elif source.scheme == "gs":
        store = icechunk.gcs_store({"skip_signature": "true"} if source.anonymous else None)
    else:
        store = icechunk.ObjectStoreConfig.Azure({"account": source.account or ""})
    config.clear_virtual_chunk_containers()
    for prefix, name in zip(container_prefixes(source), (CONTAINER, None), strict=False):
        config.set_virtual_chunk_container(icechunk.VirtualChunkContainer(prefix, store, name=name))


def exists(store: Location) -> bool:
    if store.is_local and not os.path.isfile(store.child("repo")):
        return False
    return icechunk.Repository.exists(_storage(store), _storage_settings())


def create(store: Location, source: Location) -> icechunk.Repository:
    config = _base_config()
    _set_containers(config, source)
    return icechunk.Repository.create(_storage(store), config, check_clean_root=False)


def require_existing(store: Location) -> None:
    if not exists(store):
        raise StoreError(f"There is no store at {store}. Make one: vstore build SOURCE {store}")


def open_repository(store: Location) -> icechunk.Repository:
    """No container is authorised: vstore reads source files itself, with closer checks."""
    require_existing(store)
    return icechunk.Repository.open(_storage(store), _base_config())


def source_of(repo: icechunk.Repository, store: Location) -> Location:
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
    options = container.store[0]  # type: ignore[index]
    if scheme == "s3":
        return replace(
            source,
            endpoint=options.endpoint_url,
            region=options.region,
            anonymous=options.anonymous,
        )
    options = options or {}
    return replace(source, account=options.get("account"), anonymous="skip_signature" in options)


def point_at(repo: icechunk.Repository, store: Location, source: Location) -> icechunk.Repository:
    """Save a config whose container names `source`."""
    # Reopening merges containers, so it would keep the old one.
    config = repo.config
    _set_containers(config, source)
    moved = icechunk.Repository.open(_storage(store), config)
    moved.save_config()
    return moved


def split_manifests(
    repo: icechunk.Repository, rules: Sequence[tuple[str, str, int]]
) -> icechunk.Repository:
    """Save the number of chunks along time that one manifest holds, by array name."""
    sizes = {
        icechunk.ManifestSplitCondition.name_matches(f"^{re.escape(name)}$"): {
            icechunk.ManifestSplitDimCondition.DimensionName(f"^{re.escape(dim)}$"): rows
        }
        for name, dim, rows in rules
    }
    splitting = icechunk.ManifestSplittingConfig.from_dict(sizes)  # type: ignore[arg-type]
    config = repo.config
    if config.manifest is not None and config.manifest.splitting == splitting:
        return repo
    config.manifest = icechunk.ManifestConfig(splitting=splitting)
    repo = repo.reopen(config)
    repo.save_config()
    return repo


def resolve(repo: icechunk.Repository, ref: str) -> str:
    """The snapshot that a branch, tag or snapshot id names."""
    branches, tags = repo.list_branches(), repo.list_tags()
    if ref in branches:
        return repo.lookup_branch(ref)
    if ref in tags:
        return repo.lookup_tag(ref)
    try:
        return repo.lookup_snapshot(ref).id
    except (icechunk.IcechunkError, ValueError, TypeError):
        raise StoreError(unknown_name("branch, tag or snapshot", ref, branches | tags)) from None


def edited_elsewhere(repo: icechunk.Repository, snapshot_id: str) -> tuple[str, set[str]]:
    """The last snapshot that vstore made, and the arrays that other tools have changed since."""
    for snapshot in repo.ancestry(snapshot_id=snapshot_id):
        if COMMIT_MARK in snapshot.metadata:
            break
    if snapshot.id == snapshot_id:
        return snapshot_id, set()
    diff = repo.diff(from_snapshot_id=snapshot.id, to_snapshot_id=snapshot_id)
    paths = {*diff.updated_chunks, *diff.updated_arrays, *diff.deleted_arrays}
    paths.update(old for old, _ in diff.moved_nodes)
    return snapshot.id, {path.lstrip("/") for path in paths}


class _Loop(asyncio.SelectorEventLoop):
    """Closes only when Icechunk's threads have finished handing it results.

    A result can be used while its thread is still inside the hand-over. If the interpreter exits
    then, the process dies of a segmentation fault.
    """

    def __init__(self) -> None:
        self._handing_over = threading.RLock()
        super().__init__()

    def call_soon_threadsafe(self, *args: Any, **keywords: Any) -> asyncio.Handle:  # type: ignore[override]
        with self._handing_over:
            return super().call_soon_threadsafe(*args, **keywords)

    def close(self) -> None:
        with self._handing_over:
            super().close()


def wait_for[T](work: Coroutine[Any, Any, T]) -> T:
    """Run Icechunk's asynchronous calls, also from a thread with a running loop, as in Jupyter."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(lambda: wait_for(work)).result()
    # Unlike asyncio.run, this leaves signal handlers and the thread's own loop alone.
    loop = _Loop()
    try:
        return loop.run_until_complete(work)
    finally:
        loop.close()


def get_many(session: icechunk.Session, keys: Sequence[str]) -> list[bytes | None]:
    async def get() -> list[bytes | None]:
        store, prototype = session.store, default_buffer_prototype()
        found = await asyncio.gather(
            *(store.get(key, prototype) for key in keys), return_exceptions=True
        )
        return [None if buffer is None else buffer.to_bytes() for buffer in _raising(found)]

    return wait_for(get())


def set_many(session: icechunk.Session, values: dict[str, bytes | None]) -> None:
    """Write keys; None deletes one."""

    async def put() -> None:
        store, buffer = session.store, default_buffer_prototype().buffer
        writes = (
            store.delete(key) if value is None else store.set(key, buffer.from_bytes(value))
            for key, value in values.items()
        )
        _raising(await asyncio.gather(*writes, return_exceptions=True))

    if values:
        wait_for(put())


def _raising[T](results: Sequence[T | BaseException]) -> list[T]:
    """Raise the first failure only once all calls have ended, so none outlives its loop."""
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return [result for result in results if not isinstance(result, BaseException)]


def list_keys(session: icechunk.Session, prefix: str, *, deep: bool) -> list[str]:
    async def collect() -> list[str]:
        store = session.store
        keys: AsyncIterator[str] = store.list_prefix(prefix) if deep else store.list_dir(prefix)
        return [key async for key in keys]

    return wait_for(collect())
