"""A helper process that runs functions for its owner and never outlives it.

It serves forked workers, in which Icechunk would deadlock, and builds, which must survive a file
that crashes the HDF5 library. It is a plain subprocess, because DataLoader workers are daemons
and may not use `multiprocessing`, and because scripts then need no `__main__` guard.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from vstore.errors import VstoreError

_START_SECONDS = 120
_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[4:]; from vstore.processes.helper import serve; "
    "serve(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3].split())"
)


class HelperDiedError(VstoreError):
    """The helper crashed, was killed or ran out of time. The next call starts a new one."""

    timed_out = False


class Helper:
    """Runs one call at a time. `preload` names modules to import before any call's time counts."""

    def __init__(self, preload: Sequence[str] = ()) -> None:
        self._preload = " ".join(preload)
        self._lock = threading.Lock()
        self._retired = False
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._stop: Callable[[], object] = lambda: None

    def _start(self) -> "tuple[subprocess.Popen[bytes], Connection]":
        if self._retired:
            raise HelperDiedError("the helper process was stopped")
        if self._running is None:
            ours, theirs = socket.socketpair()
            ours.setblocking(True)
            theirs.setblocking(True)
            with theirs:
                arguments = [str(theirs.fileno()), str(os.getpid()), self._preload, *sys.path]
                process = subprocess.Popen(
                    [sys.executable, "-c", _BOOTSTRAP, *arguments],
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    # Ctrl-C is the owner's to handle.
                    process_group=0,
                    env={"OPENBLAS_NUM_THREADS": "1", **os.environ},
                )
            self._running = process, Connection(ours.detach())
            self._stop = weakref.finalize(self, _end, process, os.getpid())
        return self._running

    def call[T](self, function: Callable[..., T], *args: Any, seconds: int | None = None) -> T:
        with self._lock:
            process, pipe = self._start()
            try:
                pipe.send((function, args, seconds))
                if not pipe.poll(seconds and seconds + _START_SECONDS):
                    raise EOFError
                succeeded, value = pipe.recv()
            except (EOFError, OSError):
                with suppress(subprocess.TimeoutExpired):
                    process.wait(1)
                self._close()
                raise _death(process.returncode, seconds) from None
            except BaseException:
                # The answer is still on its way and would be taken for that of the next call.
                self._close()
                raise
        if not succeeded:
            raise value
        result: T = value
        return result

    def _close(self) -> None:
        self._running = None
        self._stop()

    def retire(self) -> None:
        """Close for good, also under a call that another thread is making."""
        self._retired = True
        self._close()


def _end(process: "subprocess.Popen[bytes]", owner: int) -> None:
    if os.getpid() == owner:
        process.kill()
        process.wait()


def _death(status: int, seconds: int | None) -> HelperDiedError:
    if status == -signal.SIGALRM:
        error = HelperDiedError(f"the helper process gave no answer within {seconds} s")
        error.timed_out = True
        return error
    ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return HelperDiedError(f"the helper process died ({ending})")


def _exit_with(owner: int) -> None:
    # The pipe does not close while a fork of the owner holds a copy of it.
    while os.getppid() == owner:
        time.sleep(0.1)
    os._exit(0)


def serve(descriptor: int, owner: int, preload: list[str]) -> None:
    """The helper's main loop."""
    threading.Thread(target=_exit_with, args=[owner], daemon=True).start()
    pipe = Connection(descriptor)
    for module in preload:
        __import__(module)
    with suppress(EOFError, OSError):
        while True:
            function, args, seconds = pipe.recv()
            # Unlike a thread, the alarm also ends a C loop that holds the interpreter's lock.
            signal.alarm(seconds or 0)
            try:
                answer = True, function(*args)
            except VstoreError as error:
                answer = False, error
            except Exception:
                answer = False, RuntimeError(f"In a helper process:\n{traceback.format_exc()}")
            signal.alarm(0)
            pipe.send(answer)
    os._exit(0)
