"""How long a request may take, and how many are made at once."""

import asyncio
import math
import os
import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future

from vstore.errors import UsageError

REQUESTS_AT_ONCE = 32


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


async def concurrently[T, R](request: Callable[[T], Awaitable[R]], items: Sequence[T]) -> list[R]:
    """The answers in order. The first error ends the wait."""
    answers: dict[int, R] = {}
    waiting = enumerate(items)

    async def work() -> None:
        for index, item in waiting:
            answers[index] = await request(item)

    await asyncio.gather(*(work() for _ in range(min(len(items), REQUESTS_AT_ONCE))))
    return [answers[index] for index in range(len(items))]


async def in_thread[T](request: Callable[[], T]) -> T:
    """A blocking request. Python would wait for a pool's threads at exit, also after Ctrl-C."""
    future = Future[T]()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(request())
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
