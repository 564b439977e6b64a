"""Opening a source file for its values. Runs in helper processes, which a bad file may crash."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import IO

from vstore.builder.records import FileRecord, UnfitFileError
from vstore.builder.source import Source
from vstore.errors import SourceError
from vstore.format.values import Stamp
from vstore.storage import files
from vstore.storage.location import Location

HEAVY_MODULES = ("vstore.builder.netcdf", "vstore.builder.scan")


@lru_cache(maxsize=2)
def _download(root: Location, stamp: Stamp) -> tuple[IO[bytes], str]:
    """netCDF-C needs a path, and the digest needs every byte anyway."""
    file = tempfile.NamedTemporaryFile(suffix=".nc")  # noqa: SIM115  Lives as long as it is cached.
    digest = files.digest_of(root, stamp, file.write)
    file.flush()
    return file, digest


def digest(root: Location, stamp: Stamp) -> str:
    return files.digest_of(root, stamp) if root.is_local else _download(root, stamp)[1]


@contextmanager
def open_file(root: Location, stamp: Stamp) -> Iterator[Source]:
    """The file, which must be as `stamp` describes it from before opening until closing."""
    from vstore.builder.netcdf import open_netcdf

    path = root.child(stamp.path) if root.is_local else _download(root, stamp)[0].name
    with open_netcdf(path) as source:
        yield source
    if root.is_local:
        files.require_untouched(root, stamp)


@contextmanager
def open_scanned(root: Location, record: FileRecord) -> Iterator[Source]:
    """A file that was scanned before, if it is still the same."""
    try:
        if record.targets:
            from vstore.builder.kerchunk import open_references

            yield open_references(record.stamp, root)
        else:
            with open_file(root, files.require_unchanged(root, record.stamp)) as source:
                yield source
    except (OSError, RuntimeError, ValueError, UnfitFileError) as error:
        name = record.path if record.targets else root.show(record.path)
        raise SourceError(
            f"Cannot read {name}: {error}. Replace it, or leave it out with --exclude."
        ) from None
