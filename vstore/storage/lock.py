"""One writer at a time. Icechunk's local storage loses one of two concurrent commits."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from vstore.errors import StoreError, UnwritableStoreError, log
from vstore.schema.values import signature
from vstore.storage.location import Location

PENDING = "vstore.pending"
WAIT_SECONDS = 120.0


def _pending_path(store: Location) -> Path:
    if store.is_local:
        return Path(store.path, PENDING)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "vstore" / f"{signature(str(store)):x}.pending"


@contextmanager
def exclusive(store: Location) -> Iterator[BinaryIO]:
    """Hold the store's `flock`, which the kernel frees when its holder dies.

    The locked file is the holder's to keep unfinished work in. It is removed if left empty, as
    are the folders that were made for it.
    """
    path = _pending_path(store)
    made = [folder for folder in path.parents if not folder.exists()]
    try:
        file = _acquire(path, store)
    except OSError as error:
        raise UnwritableStoreError(
            f"Cannot lock {store} for writing: {error.strerror}. A store must be writable and, "
            "if local, on a file system that supports flock."
        ) from None
    with file:
        try:
            yield file
        finally:
            with suppress(OSError):
                if not os.fstat(file.fileno()).st_size:
                    path.unlink()
                    for folder in made:
                        folder.rmdir()
            # Closing is not enough if the process has forked meanwhile.
            fcntl.flock(file, fcntl.LOCK_UN)


def _acquire(path: Path, store: Location) -> BinaryIO:
    deadline = time.monotonic() + WAIT_SECONDS
    announced = False
    while time.monotonic() < deadline:
        path.parent.mkdir(parents=True, exist_ok=True)
        # The previous holder removes the file, and maybe its folder, as it leaves.
        with suppress(FileNotFoundError):
            file = path.open("a+b", buffering=0)
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    return file
            except BlockingIOError:
                if not announced:
                    log.info("Waiting for another vstore command that is writing to %s", store)
                announced = True
            except OSError:
                file.close()
                raise
            file.close()
        time.sleep(0.05)
    raise StoreError(
        f"Another vstore command has been writing to {store} for over {WAIT_SECONDS:.0f} s. "
        "Run this one again when it has finished. Nothing was written."
    )
