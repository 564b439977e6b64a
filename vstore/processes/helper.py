"""A helper process that runs functions for its owner and never outlives it.

It serves forked workers, in which Icechunk would deadlock, and builds, which must survive a file
that crashes the HDF5 library. It is a plain subprocess, because DataLoader workers are daemons
and may not use `multiprocessing`, and because scripts then need no `__main__` guard.
"""

import gc
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any, NoReturn, Protocol

from vstore.errors import VstoreError
from vstore.processes.collector import collector_paused

type Call = tuple[tuple[Any, ...], int | None]
"""A function's arguments, and the seconds that it may take."""

_START_SECONDS = 120
_HEARTBEAT_SECONDS = 10
_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[5:]; from vstore.processes.helper import serve; "
    "serve(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3].split(), float(sys.argv[4]))"
)


class HelperDiedError(VstoreError):
    """The helper crashed, was killed or ran out of time. The next call starts a new one."""

    timed_out = False


class Process(Protocol):
    pipe: Connection

    def end(self, grace: float = 0) -> int:
        """Kill it unless it ends within `grace` seconds. Returns its status, as `Popen` does."""


def socket_pair() -> tuple[Connection, socket.socket]:
    """The owner's end of a pipe, and the helper's."""
    ours, theirs = socket.socketpair()
    ours.setblocking(True)
    theirs.setblocking(True)
    return Connection(ours.detach()), theirs


class Interpreter:
    """A new Python process. It imports `preload` before any time counts, and keeps `inherited`.

    With `patience`, it exits if that many seconds pass before its first call.
    """

    def __init__(
        self, preload: Sequence[str] = (), inherited: Sequence[int] = (), patience: float = 0
    ) -> None:
        self.pipe, theirs = socket_pair()
        with theirs:
            arguments = theirs.fileno(), os.getpid(), " ".join(preload), patience, *sys.path
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, *map(str, arguments)],
                pass_fds=[theirs.fileno(), *inherited],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                # Ctrl-C is the owner's to handle.
                process_group=0,
                env={"OPENBLAS_NUM_THREADS": "1", **os.environ},
            )

    def end(self, grace: float = 0) -> int:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(grace)
        self._process.kill()
        return self._process.wait()


class Helper:
    """Runs one call at a time, in a process that `launch` makes when there is none."""

    def __init__(self, launch: Callable[[], Process] = Interpreter) -> None:
        self._launch = launch
        self._lock = threading.Lock()
        self._retired = False
        self._running: Process | None = None
        self._stop: Callable[[], object] = lambda: None

    def start(self) -> Process:
        if self._running is None and not self._retired:
            self._running = self._launch()
            self._stop = weakref.finalize(self, _end, self._running, os.getpid())
        running = self._running
        if running is None or self._retired:
            self._close()
            raise HelperDiedError("the helper process was stopped")
        return running

    def call[T](self, function: Callable[..., T], *args: Any, seconds: int | None = None) -> T:
        (result,) = self.call_each(function, [(args, seconds)])
        return result

    def call_each[T](self, function: Callable[..., T], calls: Sequence[Call]) -> Generator[T]:
        """The results in order, for one round trip. The first error ends the calls."""
        with self._lock:
            process, seconds, succeeded = self.start(), None, True
            try:
                process.pipe.send((function, calls))
                for _, seconds in calls:
                    succeeded, value = _answer(process.pipe, seconds)
                    if not succeeded:
                        break
                    yield value
            except (EOFError, OSError):
                status = process.end(grace=1)
                self._close()
                raise _death(status, seconds) from None
            except BaseException:
                # The answer is still on its way and would be taken for that of the next call.
                self._close()
                raise
        if not succeeded:
            raise value

    def _close(self) -> None:
        self._running = None
        self._stop()

    def retire(self) -> None:
        """Close for good, also under a call that another thread is making."""
        self._retired = True
        self._close()


def _answer(pipe: Connection, seconds: int | None) -> tuple[bool, Any]:
    """The helper enforces `seconds` itself; this limit is for one that was suspended."""
    while pipe.poll(seconds and seconds + _START_SECONDS):
        answer: tuple[bool, Any] | None = pipe.recv()
        if answer is not None:
            return answer
    raise EOFError


def _end(process: Process, owner: int) -> None:
    if os.getpid() == owner:
        process.end()


def _death(status: int, seconds: int | None) -> HelperDiedError:
    if status == -signal.SIGALRM:
        error = HelperDiedError(f"the helper process gave no answer within {seconds} s")
        error.timed_out = True
        return error
    ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return HelperDiedError(f"the helper process died ({ending})")


class _Server:
    """The helper's side of the pipe, and the clock of the call that it is running."""

    def __init__(self, descriptor: int) -> None:
        self.pipe = Connection(descriptor)
        self._lock = threading.Lock()
        self._waits = 0
        self._seconds_left = 0.0
        self._has_waited = False

    def run(self, function: Callable[..., Any], args: tuple[Any, ...], seconds: int | None) -> bool:
        self._set_clock(seconds or 0)
        try:
            answer = True, function(*args)
        except VstoreError as error:
            answer = False, error
        except Exception:
            answer = False, RuntimeError(f"In a helper process:\n{traceback.format_exc()}")
        self._set_clock(0)
        with self._lock:
            self.pipe.send(answer)
            self._has_waited = False
        return answer[0]

    def _set_clock(self, seconds: int) -> None:
        with self._lock:
            self._seconds_left = seconds
            if not self._waits:
                # Unlike a thread, the alarm also ends a C loop that holds the interpreter's lock.
                signal.setitimer(signal.ITIMER_REAL, seconds)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        with self._lock:
            if not self._waits:
                self._seconds_left = signal.setitimer(signal.ITIMER_REAL, 0)[0]
            self._waits += 1
            self._has_waited = True
        try:
            yield
        finally:
            with self._lock:
                self._waits -= 1
                if not self._waits:
                    signal.setitimer(signal.ITIMER_REAL, self._seconds_left)

    def watch(self, parent: int) -> None:
        """Exit with the parent: the pipe does not close while a fork holds a copy of it."""
        last_beat = time.monotonic()
        while os.getppid() == parent:
            time.sleep(0.1)
            if time.monotonic() - last_beat > _HEARTBEAT_SECONDS and self._beat():
                last_beat = time.monotonic()
        os._exit(0)

    def _beat(self) -> bool:
        """Tell the owner that a call which takes long has spent its time waiting."""
        if not (self._has_waited and self._lock.acquire(blocking=False)):
            return False
        with suppress(OSError):
            self.pipe.send(None)
        self._lock.release()
        return True


_server: _Server | None = None


@contextmanager
def off_the_clock() -> Iterator[None]:
    """In a helper, stop the call's time limit during a wait that has a limit of its own."""
    if _server is None:
        yield
    else:
        with _server.waiting():
            yield


def serve(
    descriptor: int, parent: int, preload: Sequence[str] = (), patience: float = 0
) -> NoReturn:
    """The helper's main loop."""
    global _server
    if _server is not None:
        _server.pipe.close()  # That of the helper which this one is a fork of.
    _server = server = _Server(descriptor)
    # An owner that ignores or blocks the alarm would pass that on.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    threading.Thread(target=server.watch, args=[parent], daemon=True).start()
    with collector_paused():
        for module in preload:
            __import__(module)
        # The collector would otherwise walk all that was imported, and in a fork so copy it.
        gc.freeze()
    with suppress(EOFError, OSError):
        is_wanted = server.pipe.poll(patience or None)
        while is_wanted:
            function, calls = server.pipe.recv()
            for args, seconds in calls:
                if not server.run(function, args, seconds):
                    break
    os._exit(0)
