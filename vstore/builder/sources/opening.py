"""Opening a source file for its values. Runs in helper processes, which a bad file may crash."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import IO

from vstore.builder.sources.source import Source
from vstore.errors import SourceError
from vstore.schema.records import FileRecord, UnfitFileError
from vstore.schema.values import Fingerprint
from vstore.storage import files
from vstore.storage.location import Location


@lru_cache(maxsize=2)
def _download(root: Location, fingerprint: Fingerprint) -> tuple[IO[bytes], str]:
    """netCDF-C needs a path, and the digest needs every byte anyway."""
    file = tempfile.NamedTemporaryFile(suffix=".nc")  # noqa: SIM115  Lives as long as it is cached.
    digest = files.digest_of(root, fingerprint, file.write)
    file.flush()
    return file, digest


def digest(root: Location, fingerprint: Fingerprint) -> str:
    return files.digest_of(root, fingerprint) if root.is_local else _download(root, fingerprint)[1]


@contextmanager
def open_file(root: Location, fingerprint: Fingerprint) -> Iterator[Source]:
    """The file, which must be as `fingerprint` describes it from before opening until closing."""
    from vstore.builder.sources.netcdf import open_netcdf

    path = root.child(fingerprint.path) if root.is_local else _download(root, fingerprint)[0].name
    with open_netcdf(path) as source:
        yield source
    if root.is_local:
        files.require_untouched(root, fingerprint)


@contextmanager
def open_scanned(root: Location, record: FileRecord) -> Iterator[Source]:
    """A file that was scanned before, if it is still the same."""
    try:
        if record.targets:
            from vstore.builder.sources.kerchunk import open_references

            yield open_references(record.fingerprint, root)
        else:
            with open_file(root, files.require_unchanged(root, record.fingerprint)) as source:
                yield source
    except (OSError, RuntimeError, ValueError, UnfitFileError) as error:
        name = record.path if record.targets else root.show(record.path)
        raise SourceError(
            f"Cannot read {name}: {error}. Replace it, or leave it out with --exclude."
        ) from None
