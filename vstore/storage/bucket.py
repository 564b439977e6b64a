"""Requests for the objects of a bucket, through obstore. They outlast a short outage."""

import re
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import cache, partial
from typing import Any

from vstore.errors import AccessError, MissingFileError, SourceError
from vstore.schema.values import Fingerprint
from vstore.storage import waiting
from vstore.storage.location import Location

_REQUESTS = 32
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_UNSATISFIABLE_RANGE = 416


@cache
def _client(root: Location, timeout: float) -> Any:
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
        "skip_signature": root.anonymous or None,
    }
    kind = {"s3": store.S3Store, "gs": store.GCSStore, "az": store.AzureStore}[root.scheme]
    return kind(root.bucket, **{key: value for key, value in settings.items() if value})


def _translate(error: Exception, root: Location, path: str) -> Exception:
    """obstore has one class for most failures, so the text has to tell them apart."""
    text = str(error)
    answer = re.search(r"status code: ((\d{3})[\w ]*)", text)
    if answer is None:
        failure = re.search(r"timed ?out|connection ?(refused|reset)|dns error", text, re.I)
        if "HTTP error" in text and "certificate" not in text.lower():
            return waiting.TransientError(failure[0] if failure else "the connection broke")
        cause = text.partition("\n")[0]
    else:
        code = re.search(r"<Code>(\w+)</Code>", text)
        cause = f"{answer[1]}, {code[1]}" if code else answer[1]
        if int(answer[2]) in _PASSING_STATUSES:
            return waiting.TransientError(cause)
        if int(answer[2]) == _UNSATISFIABLE_RANGE:
            return SourceError(f"{root.show(path)} ends before its chunks do. Restore the file.")
    return AccessError(f"Cannot read {root.show(path)}: {cause}. {AccessError.WAY_OUT}")


def _request[T](root: Location, path: str, call: Callable[[Any], T]) -> Callable[[], T]:
    """`call` on the bucket's client, with retries and vstore's errors."""
    from obstore.exceptions import BaseError

    def attempt() -> T:
        try:
            return call(_client(root, waiting.timeout_seconds()))
        except FileNotFoundError:
            raise MissingFileError.of(root.show(path)) from None
        except (BaseError, OSError) as error:
            raise _translate(error, root, path) from None

    return partial(
        waiting.retrying, attempt, bucket=root.bucket_url, action=f"read {root.show(path)}"
    )


def _fingerprint(path: str, meta: Any) -> Fingerprint:
    if meta["e_tag"]:
        return Fingerprint(path, meta["size"], etag=meta["e_tag"])
    return Fingerprint(path, meta["size"], int(meta["last_modified"].timestamp()) * 10**9)


def head(root: Location, path: str) -> Fingerprint:
    request = _request(root, path, lambda client: client.head(root.child(path)))
    return _fingerprint(path, *waiting.interruptibly([request]))


def list_objects(root: Location) -> Iterator[Fingerprint]:
    request = _request(root, "", lambda client: client.list(root.path or None).collect())
    (objects,) = waiting.interruptibly([request])
    return (_fingerprint(meta["path"].removeprefix(root.child("")), meta) for meta in objects)


def get_spans(
    root: Location, spans: Sequence[tuple[str, int, int]]
) -> list[tuple[Fingerprint, memoryview]]:
    """For each path, start and end, all asked at once: the object that answered, and its bytes."""

    def get(path: str, start: int, end: int, client: Any) -> tuple[Fingerprint, memoryview]:
        answer = client.get(root.child(path), options={"range": (start, end)})
        return _fingerprint(path, answer.meta), memoryview(answer.bytes())

    requests = [_request(root, span[0], partial(get, *span)) for span in spans]
    return waiting.interruptibly(requests, _REQUESTS)
