"""Waiting for a bucket: trying again during an outage, and giving up when asked to.

Neither obstore nor Icechunk returns to Python while it waits. So their calls run in daemon threads,
and the caller waits in Python, where Ctrl-C reaches it.
"""

import logging
import math
import os
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from queue import Empty, SimpleQueue

from vstore.errors import OutageError, UsageError

_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 5.0
_POLL_SECONDS = 0.1
_QUIET_SECONDS = 1.0
_WARNING_INTERVAL = 30.0

log = logging.getLogger("vstore")

_give_up: ContextVar[threading.Event | None] = ContextVar("give_up", default=None)
_last_warning: dict[str, float] = {}


class TransientError(Exception):
    """A request failed in a way that may pass. Its message is the cause."""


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


def longest_wait() -> int:
    """Seconds after which one request has surely succeeded or failed."""
    return math.ceil(retry_seconds() + 2 * timeout_seconds())


@contextmanager
def giving_up_on(event: threading.Event) -> Iterator[None]:
    """Once `event` is set, this thread's waits for a bucket raise `CancelledError`."""
    token = _give_up.set(event)
    try:
        yield
    finally:
        _give_up.reset(token)


def _is_holding_up_exit() -> bool:
    """Python joins the threads of Dask and Zarr as it exits, and refuses new work meanwhile."""
    if threading.current_thread() is threading.main_thread():
        return False
    try:
        with ThreadPoolExecutor(1) as probe:
            probe.submit(int)
    except RuntimeError:
        return True
    return False


def _check_still_wanted() -> None:
    event = _give_up.get()
    if (event is not None and event.is_set()) or _is_holding_up_exit():
        raise CancelledError


def interruptibly[T](calls: Sequence[Callable[[], T]], threads: int = 1) -> list[T]:
    """The results of the calls, in order. The first failure, or an interrupt, abandons the rest."""
    pending = deque(enumerate(calls))
    answers: SimpleQueue[tuple[int, T] | BaseException] = SimpleQueue()
    abandoned = threading.Event()

    def work() -> None:
        with giving_up_on(abandoned):
            while not abandoned.is_set():
                try:
                    index, call = pending.popleft()
                except IndexError:
                    return
                try:
                    answers.put((index, call()))
                except BaseException as error:
                    answers.put(error)

    results: dict[int, T] = {}
    try:
        for _ in range(min(threads, len(calls))):
            threading.Thread(target=work, name="vstore-request", daemon=True).start()
        while len(results) < len(calls):
            try:
                answer = answers.get(timeout=_POLL_SECONDS)
            except Empty:
                _check_still_wanted()
                continue
            if isinstance(answer, BaseException):
                raise answer
            results[answer[0]] = answer[1]
    finally:
        abandoned.set()
    return [results[index] for index in range(len(calls))]


def retrying[T](attempt: Callable[[], T], *, bucket: str, action: str) -> T:
    """Repeat `attempt`, with growing pauses, while it raises `TransientError`."""
    start, pause, patience = time.monotonic(), _FIRST_PAUSE, retry_seconds()
    while True:
        try:
            return attempt()
        except TransientError as error:
            waited = time.monotonic() - start
            if waited >= patience:
                raise OutageError(
                    f"Cannot {action}: {error}. {bucket} was tried for {waited:.0f} s. No file is "
                    "at fault: check the network and the endpoint, and run this again. "
                    "VSTORE_RETRY_SECONDS sets how long to try."
                ) from None
            if waited >= _QUIET_SECONDS:
                _warn(bucket, str(error), patience - waited)
        # Random pauses keep many readers from coming back at the same instant.
        seconds = min(random.uniform(pause / 2, pause), patience - waited)
        if (_give_up.get() or threading.Event()).wait(seconds):
            raise CancelledError
        pause = min(2 * pause, _LONGEST_PAUSE)


def _warn(bucket: str, cause: str, remaining: float) -> None:
    """Many requests fail together; one of them speaks for all."""
    now = time.monotonic()
    if now - _last_warning.get(bucket, -math.inf) >= _WARNING_INTERVAL:
        _last_warning[bucket] = now
        log.warning("%s is not answering (%s). Retrying for %.0f s more.", bucket, cause, remaining)
