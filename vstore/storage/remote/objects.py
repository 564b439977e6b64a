"""Requests for the objects of a bucket, through obstore."""

from collections.abc import Awaitable, Buffer, Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from datetime import timedelta
from functools import lru_cache
from pathlib import Path
from typing import Any

from vstore.errors import AccessError, MissingFileError, SourceError, UsageError
from vstore.schema.values import Fingerprint
from vstore.storage.credentials import Keys, ca_bundle, current_keys
from vstore.storage.location import Location
from vstore.storage.remote.limits import retry_seconds, timeout_seconds
from vstore.storage.remote.retries import retrying, wait_for_server
from vstore.storage.remote.s3 import Page

_LISTED_AT_ONCE = 5000


@lru_cache(maxsize=16)
def _client(
    bucket: Location, keys: Keys | None, timeout: float, authority: str | None, patience: float
) -> Any:
    """With `patience`, obstore itself repeats a failed request for that many seconds."""
    from obstore import store

    options: dict[str, Any] = {
        "allow_http": bucket.allows_http,
        "connect_timeout": timedelta(seconds=timeout),
        "read_timeout": timedelta(seconds=timeout),
        "timeout": timedelta(minutes=30),
    }
    if authority:
        options["root_certificate"] = Path(authority).read_bytes()
    settings: dict[str, Any] = {
        "client_options": options,
        "retry_config": {
            "max_retries": 10_000 if patience else 0,
            "retry_timeout": timedelta(seconds=patience),
            "backoff": {"max_backoff": timedelta(seconds=5)},
        },
        "skip_signature": not bucket.signs,
    }
    kind: Any
    if bucket.scheme == "s3":
        kind = store.S3Store
        settings |= {"endpoint": bucket.endpoint, "region": bucket.region}
        settings |= asdict(keys) if keys else {}
    elif bucket.scheme == "gs":
        kind, settings["base_url"] = store.GCSStore, bucket.endpoint
    else:
        kind = store.AzureStore
        settings |= {"endpoint": bucket.endpoint, "account_name": bucket.account}
    return kind(bucket.bucket, **{key: value for key, value in settings.items() if value})


async def _request[T](
    root: Location,
    path: str,
    call: Callable[[Any], Awaitable[T]],
    verb: str = "read",
    patience: float = 0,
) -> T:
    """`call` on the bucket's client, with retries and vstore's errors."""
    from obstore.exceptions import BaseError, InvalidPathError

    async def attempt() -> T:
        keys = current_keys() if root.needs_keys else None
        authority = ca_bundle() if root.scheme == "s3" else None
        try:
            return await call(_client(root.top, keys, timeout_seconds(), authority, patience))
        except BaseError as error:
            if "status code: 416" in str(error):
                raise shrunken(root, path) from None
            raise

    try:
        return await retrying(attempt, root, f"{verb} {root.show(path)}")
    except FileNotFoundError:
        raise MissingFileError.of(root.show(path)) from None
    except UsageError:
        raise
    except (BaseError, ValueError) as error:
        kind = SourceError if isinstance(error, InvalidPathError | ValueError) else AccessError
        cause = str(error).partition("\n")[0]
        raise kind(f"Cannot {verb} {root.show(path)}: {cause}") from None


def shrunken(root: Location, path: str) -> SourceError:
    return SourceError(
        f"The source file {root.show(path)} has changed: it ends before its chunks do. "
        "Restore it, or run `vstore build` to index it anew."
    )


def _fingerprint(path: str, meta: Any) -> Fingerprint:
    if meta["e_tag"]:
        return Fingerprint(path, meta["size"], etag=meta["e_tag"])
    return Fingerprint(path, meta["size"], int(meta["last_modified"].timestamp()) * 10**9)


async def head(root: Location, path: str) -> Fingerprint:
    meta = await _request(root, path, lambda client: client.head_async(root.child(path)))
    return _fingerprint(path, meta)


async def get(root: Location, path: str, start: int, end: int) -> tuple[Fingerprint, Buffer]:
    """The object that answered, and its bytes from `start` to `end`."""

    async def call(client: Any) -> tuple[Fingerprint, Buffer]:
        answer = await client.get_async(root.child(path), options={"range": (start, end)})
        return _fingerprint(path, answer.meta), await answer.bytes_async()

    return await _request(root, path, call)


async def list_folder(root: Location, folder: str, *, deep: bool) -> Page:
    """obstore does not show its pages, so it must itself repeat the one that fails."""
    from obstore.exceptions import InvalidPathError

    cut, prefix = len(root.child("")), root.child(folder).rstrip("/") or None

    def fingerprints(found: Any) -> list[Fingerprint]:
        return [_fingerprint(meta["path"][cut:], meta) for meta in found]

    async def call(client: Any) -> Page:
        if deep:
            # One odd key fails the listing. Folder by folder, its folder can be left out.
            with suppress(InvalidPathError):
                parts = client.list(prefix, chunk_size=_LISTED_AT_ONCE)
                return Page([file async for part in parts for file in fingerprints(part)], [])
        try:
            found = await client.list_with_delimiter_async(prefix)
        except InvalidPathError as error:
            cause = str(error).partition("\n")[0]
            raise SourceError(
                f"Cannot list {root.show(folder)}, since no URL can name a key in it ({cause}). "
                "Rename that key or, if the folder holds no data, leave it out with --exclude."
            ) from None
        return Page(fingerprints(found["objects"]), [key[cut:] for key in found["common_prefixes"]])

    return await _request(root, folder, call, patience=retry_seconds())


def list_metadata(root: Location) -> list[Any]:
    request = _request(root, "", lambda client: client.list(root.path or None).collect_async())
    objects: list[Any] = wait_for_server(request)
    return objects


def put(root: Location, path: str, data: bytes) -> None:
    request = _request(root, path, lambda client: client.put_async(root.child(path), data), "write")
    wait_for_server(request)


def delete(root: Location, paths: Sequence[str]) -> None:
    keys = [root.child(path) for path in paths]
    wait_for_server(_request(root, "", lambda client: client.delete_async(keys), "delete in"))
