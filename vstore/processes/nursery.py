"""Helpers that start in milliseconds: forks of one process that has done their imports.

That process only imports and forks. It never starts Icechunk's or obstore's runtime, so its forks
may, and it never opens a source file, so no file can damage it.
"""

import os
import signal
import socket
import sys
import threading
import time
import traceback
import warnings
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from vstore.processes.helper import (
    Helper,
    HelperDiedError,
    Interpreter,
    Process,
    serve,
    socket_pair,
)

IDLE_SECONDS = 30.0
"""How long the forking process outlasts its last fork, for the builds that follow."""

_ANSWER_SECONDS = 60
# Elsewhere, system libraries do not survive a fork.
_CAN_FORK = sys.platform == "linux"


class Nursery:
    """`launch` makes the process of a `Helper`, with the modules in `preload` imported."""

    def __init__(self, preload: Sequence[str]) -> None:
        self._preload = preload
        self._lock = threading.Lock()
        self._parent: _Parent | None = None

    def warm_up(self) -> None:
        """Start the imports, and do not wait for them."""
        with self._lock:
            if _CAN_FORK and self._parent is None:
                self._parent = _Parent(self._preload, patience=IDLE_SECONDS)

    def launch(self) -> Process:
        if not _CAN_FORK:
            return Interpreter(self._preload)
        with self._lock:
            if self._parent is not None:
                try:
                    return _Fork(self._parent)
                except (HelperDiedError, ConnectionError):
                    pass  # It has left for want of work.
            self._parent = _Parent(self._preload)
            return _Fork(self._parent)


class _Parent:
    """The process that forks. A socket of its own carries the end of each fork's pipe to it."""

    def __init__(self, preload: Sequence[str], patience: float = 0) -> None:
        self._door, theirs = socket.socketpair()
        weakref.finalize(self, self._door.close)
        with theirs:
            theirs.setblocking(True)
            self._its_door = theirs.fileno()
            self._helper = Helper(partial(Interpreter, preload, [self._its_door], patience))
            self._helper.start()

    def fork(self, pipe: socket.socket) -> int:
        socket.send_fds(self._door, [b"."], [pipe.fileno()])
        return self.call(_fork, self._its_door, dict(os.environ), sys.path)

    def call[T](self, function: Callable[..., T], *args: Any) -> T:
        try:
            return self._helper.call(function, *args, seconds=_ANSWER_SECONDS)
        except BaseException:
            self._helper.retire()  # A successor would have neither the door nor the forks.
            raise


class _Fork:
    def __init__(self, parent: _Parent) -> None:
        self._parent = parent
        self._lock = threading.Lock()
        self._status: int | None = None
        self.pipe, theirs = socket_pair()
        with theirs:
            self._pid = parent.fork(theirs)

    def end(self, grace: float = 0) -> int:
        with self._lock:
            if self._status is None:
                try:
                    self._status = self._parent.call(_end_fork, self._pid, grace, IDLE_SECONDS)
                except HelperDiedError:
                    self._status = -signal.SIGKILL  # A fork exits with its parent.
            return self._status


def is_fresh_fork() -> bool:
    """Whether this process is a nursery's fork, and so may use Icechunk and obstore."""
    return _fresh_pid == os.getpid()


# What follows runs in the forking process.

_fresh_pid: int | None = None
_forks: set[int] = set()
_idle_timer: threading.Timer | None = None


def _fork(door: int, environment: dict[str, str], path: list[str]) -> int:
    global _fresh_pid
    if _idle_timer is not None:
        _idle_timer.cancel()
    with socket.socket(fileno=os.dup(door)) as channel:
        channel.setblocking(True)
        (pipe,) = socket.recv_fds(channel, 1, 1)[1]
    parent = os.getpid()
    # The other threads only sleep.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        pid = os.fork()
    if pid:
        os.close(pipe)
        _forks.add(pid)
        return pid
    try:
        os.close(door)
        os.environ.clear()
        os.environ.update(environment)
        sys.path[:] = path
        # Importing Icechunk starts its runtime, which no fork survives.
        _fresh_pid = None if "icechunk" in sys.modules else os.getpid()
        serve(pipe, parent)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _end_fork(pid: int, grace: float, idle_seconds: float) -> int:
    """A fork is reaped only here, so until then its number is no other process's."""
    global _idle_timer
    deadline = time.monotonic() + grace
    ended, status = os.waitpid(pid, os.WNOHANG)
    while not ended and time.monotonic() < deadline:
        time.sleep(0.005)
        ended, status = os.waitpid(pid, os.WNOHANG)
    if not ended:
        os.kill(pid, signal.SIGKILL)
        status = os.waitpid(pid, 0)[1]
    _forks.discard(pid)
    if not _forks:
        _idle_timer = threading.Timer(idle_seconds, os._exit, [0])
        _idle_timer.start()
    return os.waitstatus_to_exitcode(status)
