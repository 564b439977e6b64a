"""The one place that opens Icechunk: storage, the source container, credentials."""

import math
import os
import re
import shlex
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import asdict
from datetime import UTC, datetime
from functools import cache
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import icechunk
from msgspec.structs import replace
from zarr.buffer import default_buffer_prototype

from vstore.errors import AccessError, StoreError, UsageError, unknown_name
from vstore.processes.waiting import all_of, wait_for
from vstore.storage.credentials import ca_bundle, current_keys, keys_in_environment, web_headers
from vstore.storage.location import Location
from vstore.storage.remote.limits import timeout_seconds
from vstore.storage.remote.retries import retrying, wait_for_server

CONTAINER = "vstore-source"
MAIN = "main"
COMMIT_MARK = "vstore"
UNFINISHED = "vstore_unfinished"
DRAFT_PREFIX = "vstore-unfinished-"
_CACHED_REFERENCES = 200_000
_QUICK_TRIES = 3
_ENDPOINT_KEYS = {"gs": "google_base_url", "az": "endpoint"}
_REQUEST_BYTES = 12 << 20

_store_in_use: ContextVar[Location | None] = ContextVar("store_in_use", default=None)
_changing_environment = threading.Lock()


@cache
def _quiet_logs() -> None:
    # Every local open warns about concurrent commits, which the lock rules out.
    if "ICECHUNK_LOG" not in os.environ:
        icechunk.set_logs_filter("error")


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


def _keys_for_one_request() -> icechunk.S3StaticCredentials:
    return icechunk.S3StaticCredentials(**asdict(current_keys()), expires_after=datetime.now(UTC))


def _s3_keywords(store: Location) -> dict[str, Any]:
    keywords: dict[str, Any] = {"network_stream_timeout_seconds": math.ceil(timeout_seconds())}
    if not store.signs:
        return keywords | {"anonymous": True}
    keys = keys_in_environment()
    return keywords | (asdict(keys) if keys else {"get_credentials": _keys_for_one_request})


def storage_call(store: Location) -> tuple[str, dict[str, Any]]:
    """The Icechunk function and keywords, all but credentials, that reach a location."""
    if store.is_local:
        return "local_filesystem_storage", {"path": store.path}
    if store.scheme == "s3":
        return "s3_storage", {"bucket": store.bucket, "prefix": store.path, **_s3_options(store)}
    config = {"config": options} if (options := _endpoint_options(store)) else {}
    if store.scheme == "gs":
        return "gcs_storage", {"bucket": store.bucket, "prefix": store.path, **config}
    place = {"account": store.account or "", "container": store.bucket, "prefix": store.path}
    return "azure_storage", {**place, **config}


def _endpoint_options(location: Location) -> dict[str, str]:
    """For Google's and Azure's buckets, by the names of Rust's object_store."""
    options = {_ENDPOINT_KEYS[location.scheme]: location.endpoint} if location.endpoint else {}
    return options | ({"allow_http": "true"} if location.allows_http else {})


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
    return {} if location.is_local else {"from_env" if location.signs else "anonymous": True}


def access_code(source: Location) -> str:
    """Python code for what lets plain Icechunk read the source."""
    if source.is_local or source.is_web:
        grant = f"icechunk.credentials.{'HttpAccess' if source.is_web else 'LocalFileSystemAccess'}"
    else:
        grant = f"icechunk.{_credentials_function(source)}({min(credential_keywords(source))}=True)"
    grants = f"{{{', '.join(f'{prefix!r}: {grant}' for prefix in container_prefixes(source))}}}"
    return grants if source.is_local else f"icechunk.containers_credentials({grants})"


def _credentials_function(source: Location) -> str:
    return {"s3": "s3", "gs": "gcs", "az": "azure"}[source.scheme] + "_credentials"


def _storage(store: Location) -> icechunk.Storage:
    _quiet_logs()
    function, keywords = storage_call(store)
    keywords |= _s3_keywords(store) if store.scheme == "s3" else credential_keywords(store)
    storage: icechunk.Storage = getattr(icechunk, function)(**keywords)
    return storage


def _storage_settings() -> icechunk.StorageSettings:
    """A few quick tries of each request, so that one hiccup does not repeat a large commit."""
    timeout = math.ceil(1000 * timeout_seconds())
    return icechunk.StorageSettings(
        retries=icechunk.StorageRetriesSettings(max_tries=_QUICK_TRIES, max_backoff_ms=500),
        timeouts=icechunk.StorageTimeoutSettings(
            connect_timeout_ms=timeout, read_timeout_ms=timeout
        ),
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
    escaped = re.sub(r"[%#?\\]", lambda match: quote(match[0]), source.url_prefix)
    return list(dict.fromkeys([escaped, source.url_prefix]))


def _set_containers(
    config: icechunk.RepositoryConfig, source: Location, headers: dict[str, str] | None = None
) -> None:
    """A config that has `headers` must never be saved."""
    store: Any
    if source.is_local:
        store = icechunk.local_filesystem_store(source.path)
    elif source.scheme == "s3":
        store = icechunk.s3_store(anonymous=source.anonymous, **_s3_options(source))
    elif source.is_web:
        plain = {"allow_http": "true"} if source.scheme == "http" else None
        store = icechunk.http_store(plain, headers)
    else:
        options = _endpoint_options(source)
        options |= {"skip_signature": "true"} if source.anonymous else {}
        if source.scheme == "gs":
            store = icechunk.gcs_store(options)
        else:
            store = icechunk.ObjectStoreConfig.Azure({"account": source.account or "", **options})
    if not source.is_local:
        # A local store's default would have plain Icechunk split each chunk into many requests.
        settings = _storage_settings()
        settings.concurrency = icechunk.StorageConcurrencySettings(
            ideal_concurrent_request_size=_REQUEST_BYTES
        )
        config.storage = settings
    config.clear_virtual_chunk_containers()
    for prefix, name in zip(container_prefixes(source), (CONTAINER, None), strict=False):
        config.set_virtual_chunk_container(icechunk.VirtualChunkContainer(prefix, store, name=name))


@contextmanager
def _trusting_ca_bundle(place: Location) -> Iterator[None]:
    """Icechunk knows only `SSL_CERT_FILE`, which it reads at a process's first request to S3."""
    if not _has_own_authority(place):
        yield
        return
    with _changing_environment:
        before = os.environ.get("SSL_CERT_FILE")
        os.environ["SSL_CERT_FILE"] = ca_bundle() or ""
        try:
            yield
        finally:
            del os.environ["SSL_CERT_FILE"]
            if before is not None:
                os.environ["SSL_CERT_FILE"] = before


def _has_own_authority(place: Location) -> bool:
    return place.scheme == "s3" and ca_bundle() not in (None, os.environ.get("SSL_CERT_FILE"))


def exists(store: Location) -> bool:
    store.require_fit_for_urls()
    if store.is_web:
        raise UsageError(
            f"A store must be a folder or in a bucket, and {store} is on a web server. For a "
            "bucket, write s3://BUCKET/PATH?endpoint=URL."
        )
    if store.is_local and not os.path.isfile(store.child("repo")):
        return False
    with _trusting_ca_bundle(store):
        return ask(icechunk.Repository.exists_async, _storage(store), _storage_settings())


def create(store: Location, source: Location) -> icechunk.Repository:
    config = _base_config()
    _set_containers(config, source)
    with unless_made(lambda: _is_blank(store, source)):
        ask(icechunk.Repository.create_async, _storage(store), config, check_clean_root=False)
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


def open_repository(store: Location) -> icechunk.Repository:
    """No container is authorised: vstore reads source files itself, with closer checks."""
    require_existing(store)
    return ask(icechunk.Repository.open_async, _storage(store), _base_config())


def _source_credentials(source: Location) -> Any:
    if source.is_local:
        return icechunk.credentials.LocalFileSystemAccess
    if source.is_web:
        return icechunk.credentials.HttpAccess
    if source.needs_keys:
        return icechunk.s3_refreshable_credentials(_keys_for_one_request)
    return getattr(icechunk, _credentials_function(source))(**credential_keywords(source))


def session_through_manifests(
    store: Location, snapshot_id: str, source: Location
) -> icechunk.Session:
    """A session in which Icechunk itself fetches from `source`, as it does without vstore."""
    config = open_repository(store).config
    if _has_own_authority(source):
        # Any request will do to make Icechunk load the certificates now.
        with suppress(icechunk.IcechunkError, AccessError):
            exists(source)
    host = urlsplit(source.bucket_url).hostname or ""
    _set_containers(config, source, web_headers(source.scheme, host) if source.is_web else None)
    access = dict.fromkeys(container_prefixes(source), _source_credentials(source))
    repo = ask(
        icechunk.Repository.open_async,
        _storage(store),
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
    if scheme == "s3":
        source = replace(
            source,
            endpoint=options.endpoint_url,
            region=options.region,
            anonymous=options.anonymous,
        )
    else:
        options = options or {}
        source = replace(
            source,
            endpoint=options.get(_ENDPOINT_KEYS[scheme]),
            account=options.get("account"),
            anonymous="skip_signature" in options,
        )
    return source.as_named_by(store)


def point_at(repo: icechunk.Repository, store: Location, source: Location) -> icechunk.Repository:
    """Save a config whose container names `source`."""
    # Reopening merges containers, so it would keep the old one.
    config = repo.config
    _set_containers(config, source)
    moved = ask(icechunk.Repository.open_async, _storage(store), config)
    ask(moved.save_config_async)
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
