"""Outlasting an outage of a bucket or a web server, whichever library makes the request."""

import asyncio
import math
import random
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from vstore.errors import AccessError, OutageError, log
from vstore.processes.helper import off_the_clock
from vstore.processes.waiting import wait_for
from vstore.storage import credentials
from vstore.storage.location import Location
from vstore.storage.remote import s3
from vstore.storage.remote.failures import UNTRUSTED_CERTIFICATE, Failure, diagnose
from vstore.storage.remote.limits import retry_seconds

_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 5.0
_QUIET_SECONDS = 1.0
_WARNING_INTERVAL = 30.0
_RENEWALS = 2

_last_warning: dict[str, float] = {}


async def retrying[T](attempt: Callable[[], Awaitable[T]], place: Location, action: str) -> T:
    """Repeat `attempt`, with growing pauses, while the server fails in a way that may pass."""
    start, pause, renewals = time.monotonic(), _FIRST_PAUSE, 0
    is_region_in_doubt = place.scheme == "s3"
    while True:
        keys = None
        try:
            keys = credentials.current_keys() if place.needs_keys else None
            return await attempt()
        except Exception as error:
            failure = diagnose(error)
            if failure is None:
                raise
        if failure.suggests_region and is_region_in_doubt:
            await s3.require_right_region(place)
            is_region_in_doubt = False
        if not failure.may_pass:
            if keys is None or renewals == _RENEWALS or credentials.keys_in_environment():
                raise AccessError(f"Cannot {action}: {failure.cause}. {_way_out(place, failure)}")
            credentials.discard(keys)
            renewals += 1
            continue
        waited = time.monotonic() - start
        remaining = retry_seconds() - waited
        if remaining <= 0:
            raise OutageError(
                f"Cannot {action}: {failure.cause}. The {'server' if place.is_web else 'bucket'} "
                f"was tried for {waited:.0f} s. No file is at fault: check the network and the "
                "endpoint, and run this again. VSTORE_RETRY_SECONDS sets how long to try."
            )
        if waited >= _QUIET_SECONDS:
            _warn(place.bucket_url, failure.cause, remaining)
        # Random pauses keep many readers from coming back at the same instant.
        await asyncio.sleep(min(random.uniform(pause / 2, pause), remaining))
        pause = min(2 * pause, _LONGEST_PAUSE)


def _way_out(place: Location, failure: Failure) -> str:
    if failure.cause == UNTRUSTED_CERTIFICATE:
        setting = "AWS_CA_BUNDLE" if place.scheme == "s3" else "SSL_CERT_FILE"
        return f"If a private authority has issued it, set {setting} to that one's certificate."
    if place.is_web:
        return "Check the URL. If the server wants a password or a token, put it in ~/.netrc."
    if place.is_untrusted and not place.anonymous:
        variable = place.endpoint_variable
        setting = f"set {variable}={place.endpoint}, or " if variable and place.endpoint else ""
        return (
            "It was asked without credentials, because only the store names this endpoint. To send "
            f"it yours, {setting}give the source with its endpoint, as in "
            f"source_root={str(place)!r}."
        )
    return (
        "Check the bucket's name, the region and the credentials; for a public bucket, add "
        "?anonymous=true to its URL."
    )


def _warn(server: str, cause: str, remaining: float) -> None:
    """Many requests fail together; one of them speaks for all."""
    now = time.monotonic()
    if now - _last_warning.get(server, -math.inf) >= _WARNING_INTERVAL:
        _last_warning[server] = now
        log.warning("%s is not answering (%s). Retrying for %.0f s more.", server, cause, remaining)


def wait_for_server[T](requests: Coroutine[Any, Any, T]) -> T:
    """The retries have their own limit, so a helper's time limit rests meanwhile."""
    with off_the_clock():
        return wait_for(requests)
