"""The share of a process's CPU time for which the GIL is held.

At each tick of CPU time, the kernel interrupts the thread that is running, and a handler asks
Python whether that thread has the GIL. The handler is in C, since one in Python would take the GIL.
"""

import ctypes
import shutil
import signal
import subprocess
import sys
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path


class GilMeter:
    """Adds up the ticks of all stretches that run under `counting`."""

    def __init__(self, library: Path) -> None:
        handler = ctypes.CDLL(str(library))
        handler.install()
        self._ticks, self._held = (ctypes.c_long.in_dll(handler, n) for n in ("ticks", "held"))
        self._ticks.value = self._held.value = 0

    @contextmanager
    def counting(self) -> Iterator[None]:
        signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)

    @property
    def ticks(self) -> int:
        return self._ticks.value

    @property
    def share(self) -> float:
        return self._held.value / self.ticks


def compile_meter(folder: Path) -> Path | None:
    """Return a library for `GilMeter` that has passed a check, or None without a C compiler."""
    if not shutil.which("cc"):
        return None
    library, source = folder / "gil.so", Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    zeros = bytes(10**7)
    for work, expected in ((lambda: sum(range(10**6)), 1), (lambda: zlib.compress(zeros), 0)):
        meter = GilMeter(library)
        with ThreadPoolExecutor(1) as pool, meter.counting():
            while meter.ticks < 50:
                pool.submit(work).result()
        if abs(meter.share - expected) > 0.15:
            sys.exit(
                f"The GIL's meter shows {meter.share:.0%} where it should show {expected:.0%}."
            )
    return library
