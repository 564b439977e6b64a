"""Waiting for Icechunk and obstore in a way that can be ended.

Their blocking calls do not return to Python until they are done. So vstore makes their asynchronous
calls, on a loop in the caller's own thread, where Ctrl-C reaches it.
"""

import asyncio
import threading
from collections.abc import Awaitable, Coroutine, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from itertools import count
from typing import Any

_POLL_SECONDS = 0.1
_POLLS_PER_EXIT_CHECK = 10

_stop_events: ContextVar[tuple[threading.Event, ...]] = ContextVar("stop_events", default=())


@contextmanager
def giving_up_on(event: threading.Event) -> Iterator[None]:
    """Once `event` is set, this thread's waits raise `CancelledError`."""
    token = _stop_events.set((*_stop_events.get(), event))
    try:
        yield
    finally:
        _stop_events.reset(token)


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


async def _cancel_when_unwanted(task: asyncio.Task[Any]) -> None:
    for poll in count(1):
        await asyncio.sleep(_POLL_SECONDS)
        is_exiting = poll % _POLLS_PER_EXIT_CHECK == 0 and _is_holding_up_exit()
        if is_exiting or any(event.is_set() for event in _stop_events.get()):
            task.cancel()


class _Loop(asyncio.SelectorEventLoop):
    """Closes only when Rust's threads have finished handing it results.

    A result can be used while its thread is still inside the hand-over. If the interpreter exits
    then, the process dies of a segmentation fault.
    """

    def __init__(self) -> None:
        self._handing_over = threading.RLock()
        super().__init__()

    def call_soon_threadsafe(self, *args: Any, **keywords: Any) -> Any:  # type: ignore[override]
        with self._handing_over:
            # The answer to a cancelled request may come late, and nobody wants it.
            return None if self.is_closed() else super().call_soon_threadsafe(*args, **keywords)

    def close(self) -> None:
        with self._handing_over:
            super().close()


def _run[T](work: Coroutine[Any, Any, T]) -> T:
    # Unlike asyncio.run, this leaves signal handlers and the thread's own loop alone.
    loop = _Loop()
    task = loop.create_task(work)
    loop.create_task(_cancel_when_unwanted(task))
    try:
        return loop.run_until_complete(task)
    except asyncio.CancelledError:
        raise CancelledError from None
    finally:
        try:
            unfinished = asyncio.all_tasks(loop)
            for other in unfinished:
                other.cancel()
            loop.run_until_complete(asyncio.gather(task, *unfinished, return_exceptions=True))
        finally:
            loop.close()


def wait_for[T](work: Coroutine[Any, Any, T]) -> T:
    """The result of `work`. Whatever it has left running is cancelled."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        # As in Jupyter: a thread can run only one loop.
        left = threading.Event()
        with giving_up_on(left), ThreadPoolExecutor(1) as pool:
            try:
                return pool.submit(copy_context().run, _run, work).result()
            finally:
                left.set()
    return _run(work)


async def all_of[T](calls: Iterable[Awaitable[T]]) -> list[T]:
    """Raise the first failure only once all calls have ended, so that none outlives its loop."""
    results = await asyncio.gather(*calls, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return [result for result in results if not isinstance(result, BaseException)]
