"""Requests for the objects of a bucket, through obstore."""

import asyncio
from collections.abc import Awaitable, Buffer, Callable, Iterator, Sequence
from dataclasses import asdict
from datetime import timedelta
from functools import lru_cache, partial
from typing import Any

from vstore.errors import AccessError, MissingFileError, SourceError, UsageError
from vstore.schema.values import Fingerprint
from vstore.storage.buckets.retries import retrying, timeout_seconds, wait_for_bucket
from vstore.storage.credentials import Keys, current_keys
from vstore.storage.location import Location

_REQUESTS_PER_CALL = 32


@lru_cache(maxsize=16)
def _client(root: Location, keys: Keys | None, timeout: float) -> Any:
    from obstore import store

    settings: dict[str, Any] = {
        "client_options": {
            "allow_http": root.allows_http,
            "connect_timeout": timedelta(seconds=timeout),
            "read_timeout": timedelta(seconds=timeout),
            "timeout": timedelta(minutes=30),
        },
        "retry_config": {"max_retries": 0},
        "endpoint": root.endpoint,
        "region": root.region,
        "account_name": root.account,
        "skip_signature": root.anonymous,
        **(asdict(keys) if keys else {}),
    }
    kind = {"s3": store.S3Store, "gs": store.GCSStore, "az": store.AzureStore}[root.scheme]
    return kind(root.bucket, **{key: value for key, value in settings.items() if value})


async def _request[T](
    root: Location, path: str, call: Callable[[Any], Awaitable[T]], verb: str = "read"
) -> T:
    """`call` on the bucket's client, with retries and vstore's errors."""
    from obstore.exceptions import BaseError, InvalidPathError

    async def attempt() -> T:
        keys = current_keys() if root.needs_keys else None
        try:
            return await call(_client(root, keys, timeout_seconds()))
        except BaseError as error:
            if "status code: 416" in str(error):
                raise SourceError(
                    f"The source file {root.show(path)} has changed: it ends before its chunks "
                    "do. Restore it, or run `vstore build` to index it anew."
                ) from None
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


def _fingerprint(path: str, meta: Any) -> Fingerprint:
    if meta["e_tag"]:
        return Fingerprint(path, meta["size"], etag=meta["e_tag"])
    return Fingerprint(path, meta["size"], int(meta["last_modified"].timestamp()) * 10**9)


def head(root: Location, path: str) -> Fingerprint:
    request = _request(root, path, lambda client: client.head_async(root.child(path)))
    return _fingerprint(path, wait_for_bucket(request))


def list_metadata(root: Location) -> list[Any]:
    request = _request(root, "", lambda client: client.list(root.path or None).collect_async())
    objects: list[Any] = wait_for_bucket(request)
    return objects


def list_objects(root: Location) -> Iterator[Fingerprint]:
    prefix = root.child("")
    return (_fingerprint(meta["path"].removeprefix(prefix), meta) for meta in list_metadata(root))


def delete(root: Location, paths: Sequence[str]) -> None:
    keys = [root.child(path) for path in paths]
    wait_for_bucket(_request(root, "", lambda client: client.delete_async(keys), "delete in"))


def get_spans(
    root: Location, spans: Sequence[tuple[str, int, int]]
) -> list[tuple[Fingerprint, Buffer]]:
    """For each path, start and end, all asked at once: the object that answered, and its bytes."""
    room = asyncio.Semaphore(_REQUESTS_PER_CALL)

    async def get(path: str, start: int, end: int, client: Any) -> tuple[Fingerprint, Buffer]:
        answer = await client.get_async(root.child(path), options={"range": (start, end)})
        return _fingerprint(path, answer.meta), await answer.bytes_async()

    async def get_in_turn(span: tuple[str, int, int]) -> tuple[Fingerprint, Buffer]:
        async with room:
            return await _request(root, span[0], partial(get, *span))

    async def get_all() -> list[tuple[Fingerprint, Buffer]]:
        return await asyncio.gather(*map(get_in_turn, spans))

    return wait_for_bucket(get_all())
