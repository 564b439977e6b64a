"""The place of an export: it appears whole or not at all, and replaces only when told to."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vstore.errors import StoreError, UsageError
from vstore.storage.location import Location
from vstore.storage.lock import exclusive
from vstore.storage.sessions import Address

_EXPORT_MARKS = ("zarr.json", ".zgroup", ".zmetadata")


def _looks_exported(path: Path) -> bool:
    if path.is_dir():
        return not any(path.iterdir()) or any((path / mark).exists() for mark in _EXPORT_MARKS)
    with path.open("rb") as file:
        return file.read(64).lstrip()[:1] in (b"{", b"")


def _require_free(out: Location, origin: Address, overwrite: bool) -> None:
    if not out.is_local:
        raise UsageError(f"{out} is not a local path. Export to a folder and upload that.")
    if origin.store.holds(out) or any(out.holds(p) for p in (origin.store, origin.source) if p):
        raise StoreError(f"{out} overlaps the store or holds its source. Choose another path.")
    path = Path(out.path)
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    if not overwrite:
        raise StoreError(f"{out} exists. Choose another path, or replace it with --overwrite.")
    if not _looks_exported(path):
        raise StoreError(f"{out} is no export, so --overwrite leaves it. Choose another path.")


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def staged(out: Location, origin: Address, overwrite: bool) -> Iterator[Path]:
    """A path to write to, which is renamed to `out` when the block ends without an error."""
    try:
        _require_free(out, origin, overwrite)
        final = Path(out.path)
        workshop = final.with_name(f".{final.name}.unfinished")
        fresh, replaced = workshop / "new", workshop / "old"
        final.parent.mkdir(parents=True, exist_ok=True)
        with exclusive(Location("file", str(workshop))):
            try:
                _remove(fresh)
                yield fresh
                _require_free(out, origin, overwrite)
                _remove(replaced)
                if os.path.lexists(final):
                    final.rename(replaced)
                fresh.rename(final)
                _remove(replaced)
            finally:
                _remove(fresh)
        if workshop.exists() and not any(workshop.iterdir()):
            workshop.rmdir()
    except OSError as error:
        raise StoreError(f"Cannot write {out}: {error.strerror or error}.") from None
