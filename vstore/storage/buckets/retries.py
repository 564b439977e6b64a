"""Outlasting an outage of a bucket, for the requests of obstore and of Icechunk alike."""

import asyncio
import math
import os
import random
import re
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NamedTuple

from vstore.errors import AccessError, OutageError, UsageError, log
from vstore.processes.helper import off_the_clock
from vstore.processes.waiting import wait_for
from vstore.storage import credentials
from vstore.storage.location import Location

_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 5.0
_QUIET_SECONDS = 1.0
_WARNING_INTERVAL = 30.0
_RENEWALS = 2

_PASSING_STATUS = re.compile(r"408|429|5(?!01)\d\d")
_PASSING_CODES = ("InternalError", "RequestTimeout", "ServiceUnavailable", "SlowDown")
_BROKEN_CONNECTION = re.compile(r"HTTP error|dispatch failure|streaming error|timeout error")
_CAUSES = {
    "timed ?out": "timed out",
    "connection ?refused": "connection refused",
    "connection ?reset": "connection reset",
    "dns error": "its host name is not found",
}

_last_warning: dict[str, float] = {}


def _seconds(variable: str, default: float) -> float:
    text = os.environ.get(variable) or str(default)
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < 1e9:
        raise UsageError(f"{variable} must be a number of seconds, not {text!r}.")
    return seconds


def retry_seconds() -> float:
    """How long a failing request is tried again."""
    return _seconds("VSTORE_RETRY_SECONDS", 120)


def timeout_seconds() -> float:
    """How long a connection may stay silent."""
    return max(_seconds("VSTORE_TIMEOUT_SECONDS", 20), 0.01)


class _Failure(NamedTuple):
    cause: str
    may_pass: bool


def _diagnose(error: Exception) -> _Failure | None:
    """None if the bucket is not at fault. Both libraries give the cause only as text."""
    text = str(error).partition("\n\ncontext:")[0]
    if isinstance(error, credentials.RenewalError):
        return _Failure(text, may_pass=True)
    if not type(error).__module__.startswith(("obstore", "icechunk")):
        return None
    found = re.search(r'(?:<Code>|code: (?:Some\()?")(\w+)', text)
    code = found[1] if found else ""
    if status := re.search(r"status code: ((\d{3})[\w ]*)", text):
        may_pass = bool(_PASSING_STATUS.fullmatch(status[2])) or code in _PASSING_CODES
        return _Failure(f"{status[1]}, {code}" if code else status[1], may_pass)
    if "service error" in text or "throttl" in text.lower():
        # An answer without a code comes from a proxy or a load balancer.
        may_pass = not code or code.startswith(_PASSING_CODES) or code.startswith("XMinioServer")
        return _Failure(code or "an error from the server", may_pass)
    if "certificate" in text.lower():
        return _Failure("its TLS certificate is not trusted", may_pass=False)
    if _BROKEN_CONNECTION.search(text):
        causes = (cause for sign, cause in _CAUSES.items() if re.search(sign, text, re.I))
        return _Failure(next(causes, "the connection broke"), may_pass=True)
    return None


async def retrying[T](attempt: Callable[[], Awaitable[T]], place: Location, action: str) -> T:
    """Repeat `attempt`, with growing pauses, while the bucket fails in a way that may pass."""
    start, pause, renewals = time.monotonic(), _FIRST_PAUSE, 0
    while True:
        keys = None
        try:
            keys = credentials.current_keys() if place.needs_keys else None
            return await attempt()
        except Exception as error:
            failure = _diagnose(error)
            if failure is None:
                raise
        if not failure.may_pass:
            if keys is None or renewals == _RENEWALS or credentials.keys_in_environment():
                raise AccessError(
                    f"Cannot {action}: {failure.cause}. Check the bucket's name, the region and "
                    "the credentials; for a public bucket, add ?anonymous=true to its URL."
                )
            credentials.discard(keys)
            renewals += 1
            continue
        waited = time.monotonic() - start
        remaining = retry_seconds() - waited
        if remaining <= 0:
            raise OutageError(
                f"Cannot {action}: {failure.cause}. The bucket was tried for {waited:.0f} s. No "
                "file is at fault: check the network and the endpoint, and run this again. "
                "VSTORE_RETRY_SECONDS sets how long to try."
            )
        if waited >= _QUIET_SECONDS:
            _warn(place.bucket_url, failure.cause, remaining)
        # Random pauses keep many readers from coming back at the same instant.
        await asyncio.sleep(min(random.uniform(pause / 2, pause), remaining))
        pause = min(2 * pause, _LONGEST_PAUSE)


def _warn(bucket: str, cause: str, remaining: float) -> None:
    """Many requests fail together; one of them speaks for all."""
    now = time.monotonic()
    if now - _last_warning.get(bucket, -math.inf) >= _WARNING_INTERVAL:
        _last_warning[bucket] = now
        log.warning("%s is not answering (%s). Retrying for %.0f s more.", bucket, cause, remaining)


def wait_for_bucket[T](requests: Coroutine[Any, Any, T]) -> T:
    """The retries have their own limit, so a helper's time limit rests meanwhile."""
    with off_the_clock():
        return wait_for(requests)
