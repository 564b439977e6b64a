"""How Icechunk reaches a store and its source: storage, containers and credentials."""

import math
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from datetime import UTC, datetime
from functools import cache
from typing import Any
from urllib.parse import quote

import icechunk

from vstore.storage.credentials import ca_bundle, current_keys, keys_in_environment
from vstore.storage.location import Location
from vstore.storage.remote.limits import timeout_seconds

CONTAINER = "vstore-source"
_CACHED_REFERENCES = 200_000
_QUICK_TRIES = 3
ENDPOINT_KEYS = {"gs": "google_base_url", "az": "endpoint"}
_REQUEST_BYTES = 12 << 20

_changing_environment = threading.Lock()


@cache
def _quiet_logs() -> None:
    # Every local open warns about concurrent commits, which the lock rules out.
    if "ICECHUNK_LOG" not in os.environ:
        icechunk.set_logs_filter("error")


def _keys_for_one_request() -> icechunk.S3StaticCredentials:
    return icechunk.S3StaticCredentials(**asdict(current_keys()), expires_after=datetime.now(UTC))


def _s3_keywords(store: Location, for_pickle: bool) -> dict[str, Any]:
    keywords: dict[str, Any] = {"network_stream_timeout_seconds": math.ceil(timeout_seconds())}
    if not store.signs:
        return keywords | {"anonymous": True}
    # A session that is pickled takes static keys along.
    keys = None if for_pickle else keys_in_environment()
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
    options = {ENDPOINT_KEYS[location.scheme]: location.endpoint} if location.endpoint else {}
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


def storage_of(store: Location, for_pickle: bool = False) -> icechunk.Storage:
    _quiet_logs()
    function, keywords = storage_call(store)
    keywords |= (
        _s3_keywords(store, for_pickle) if store.scheme == "s3" else credential_keywords(store)
    )
    storage: icechunk.Storage = getattr(icechunk, function)(**keywords)
    return storage


def storage_settings() -> icechunk.StorageSettings:
    """A few quick tries of each request, so that one hiccup does not repeat a large commit."""
    timeout = math.ceil(1000 * timeout_seconds())
    return icechunk.StorageSettings(
        retries=icechunk.StorageRetriesSettings(max_tries=_QUICK_TRIES, max_backoff_ms=500),
        timeouts=icechunk.StorageTimeoutSettings(
            connect_timeout_ms=timeout, read_timeout_ms=timeout
        ),
    )


def base_config() -> icechunk.RepositoryConfig:
    return icechunk.RepositoryConfig(
        caching=icechunk.CachingConfig(num_chunk_refs=_CACHED_REFERENCES),
        storage=storage_settings(),
    )


def container_prefixes(source: Location) -> list[str]:
    """The prefix that references expand to, and the one that serves them if that is another.

    Icechunk parses an expanded reference as a URL, but looks its container up in decoded form.
    """
    escaped = re.sub(r"[%#?\\]", lambda match: quote(match[0]), source.url_prefix)
    return list(dict.fromkeys([escaped, source.url_prefix]))


def set_containers(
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
        settings = storage_settings()
        settings.concurrency = icechunk.StorageConcurrencySettings(
            ideal_concurrent_request_size=_REQUEST_BYTES
        )
        config.storage = settings
    config.clear_virtual_chunk_containers()
    for prefix, name in zip(container_prefixes(source), (CONTAINER, None), strict=False):
        config.set_virtual_chunk_container(icechunk.VirtualChunkContainer(prefix, store, name=name))


@contextmanager
def trusting_ca_bundle(place: Location) -> Iterator[None]:
    """Icechunk knows only `SSL_CERT_FILE`, which it reads at a process's first request to S3."""
    if not has_own_authority(place):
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


def has_own_authority(place: Location) -> bool:
    return place.scheme == "s3" and ca_bundle() not in (None, os.environ.get("SSL_CERT_FILE"))


def source_credentials(source: Location) -> Any:
    if source.is_local:
        return icechunk.credentials.LocalFileSystemAccess
    if source.is_web:
        return icechunk.credentials.HttpAccess
    if source.needs_keys:
        return icechunk.s3_refreshable_credentials(_keys_for_one_request)
    return getattr(icechunk, _credentials_function(source))(**credential_keywords(source))
