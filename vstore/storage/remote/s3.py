"""Pages of an S3 listing, through botocore.

obstore cannot ask for one page or for the beginning of a name, fails on a whole page for one key
with `//`, and hides the header that names a bucket's region.
"""

import os
import ssl
from contextlib import suppress
from datetime import datetime
from functools import lru_cache, partial
from typing import Any, NamedTuple

from vstore.errors import AccessError, UsageError
from vstore.schema.values import Fingerprint
from vstore.storage.credentials import Keys, ca_bundle, current_keys
from vstore.storage.location import Location
from vstore.storage.remote.limits import REQUESTS_AT_ONCE, in_thread, timeout_seconds

_GOOGLE = "https://storage.googleapis.com"


class Page(NamedTuple):
    """Paths are relative to the root, and `token` asks for the next page."""

    files: list[Fingerprint]
    folders: list[str]
    token: str = ""


def can_list(root: Location) -> bool:
    """Google's buckets answer the same request, but take other credentials."""
    return root.scheme == "s3" or (root.scheme == "gs" and not root.signs)


def _client_of(root: Location) -> Any:
    keys = current_keys() if root.needs_keys else None
    # Left to itself, botocore would trust its own list, and not the system's as obstore does.
    authority = (root.scheme == "s3" and ca_bundle()) or ssl.get_default_verify_paths().cafile
    return _client(root.top, keys, timeout_seconds(), authority, os.getpid())


@lru_cache(maxsize=4)
def _client(
    bucket: Location, keys: Keys | None, timeout: float, authority: str | None, _pid: int
) -> Any:
    """A fork must not share its parent's connections."""
    from botocore import UNSIGNED
    from botocore.config import Config
    from botocore.session import Session

    # The location and the keys hold all that counts of the profile.
    unread = {"profile": (None, None, None, None), "config_file": (None, None, os.devnull, None)}
    session = Session(session_vars=unread)
    # Parsing the dates, which an ETag makes needless, would take most of a listing's time.
    session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=str)
    if keys:
        session.set_credentials(keys.access_key_id, keys.secret_access_key, keys.session_token)
    endpoint = bucket.endpoint or (_GOOGLE if bucket.scheme == "gs" else None)
    config = Config(
        signature_version="s3v4" if keys else UNSIGNED,
        s3={"addressing_style": "path" if endpoint else "auto"},
        retries={"mode": "legacy", "total_max_attempts": 1},
        defaults_mode="legacy",
        connect_timeout=timeout,
        read_timeout=timeout,
        max_pool_connections=REQUESTS_AT_ONCE,
    )
    try:
        client = session.create_client(
            "s3", _region(bucket), endpoint_url=endpoint, verify=authority, config=config
        )
    except ValueError as error:
        raise UsageError(f"Cannot use {bucket}: {error}") from None
    client.meta.events.register_first("needs-retry.s3", partial(_refuse_other_region, bucket))
    return client


def _region(bucket: Location) -> str:
    return bucket.region or "us-east-1"


def _refuse_other_region(bucket: Location, response: Any, **_: Any) -> None:
    """botocore would go there by itself, but obstore and Icechunk would not."""
    if response is None or response[0].status_code not in (301, 307, 400):
        return
    answer, parsed = response
    region = answer.headers.get("x-amz-bucket-region") or parsed.get("Error", {}).get("Region")
    if region and region != _region(bucket):
        raise AccessError(
            f"The bucket {bucket.bucket_url} is in the region {region}, not in {_region(bucket)}. "
            f"Add ?region={region} to its URL."
        )


async def require_right_region(place: Location) -> None:
    from botocore.exceptions import BotoCoreError, ClientError

    with suppress(BotoCoreError, ClientError):
        await _list(place, Prefix=place.child(""), MaxKeys=1)


async def _list(root: Location, **query: object) -> Any:
    from botocore.exceptions import ParamValidationError

    given = {name: value for name, value in query.items() if value}
    try:
        return await in_thread(
            partial(_client_of(root).list_objects_v2, Bucket=root.bucket, **given)
        )
    except ParamValidationError:
        raise UsageError(f"{root.bucket!r} is no name of a bucket.") from None


async def list_page(root: Location, prefix: str, *, deep: bool, token: str, after: str) -> Page:
    """The paths that begin with `prefix`: all that are below, or only up to the next slash."""
    answer = await _list(
        root,
        Prefix=root.child(prefix),
        Delimiter="" if deep else "/",
        ContinuationToken=token,
        StartAfter=after and root.child(after),
    )
    cut = len(root.child(""))
    return Page(
        [_fingerprint(entry["Key"][cut:], entry) for entry in answer.get("Contents", ())],
        [entry["Prefix"][cut:-1] for entry in answer.get("CommonPrefixes", ())],
        answer.get("NextContinuationToken", ""),
    )


def _fingerprint(path: str, entry: Any) -> Fingerprint:
    if etag := entry.get("ETag"):
        return Fingerprint(path, entry["Size"], etag=etag)
    seconds = int(datetime.fromisoformat(entry["LastModified"]).timestamp())
    return Fingerprint(path, entry["Size"], seconds * 10**9)
