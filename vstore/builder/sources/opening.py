"""Opening a source file for its values. Runs in helper processes, which a bad file may crash."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from msgspec.structs import replace

from vstore.builder.sources.containers import packed
from vstore.builder.sources.containers.placed import PlacedSource
from vstore.builder.sources.formats import open_source
from vstore.builder.sources.source import Source
from vstore.builder.sources.view import Span, View
from vstore.errors import SourceError
from vstore.processes.collector import collector_paused
from vstore.schema.records import FileRecord, UnfitFileError
from vstore.schema.values import Fingerprint
from vstore.storage.files import byte_source
from vstore.storage.location import Location


@contextmanager
def open_view(root: Location, fingerprint: Fingerprint) -> Iterator[View]:
    """The file's bytes. It must be as `fingerprint` describes it from opening until closing."""
    source = byte_source(root)
    if source.is_remote:
        # With a digest, another ETag would have the whole object downloaded to compare it.
        by_etag = replace(fingerprint, digest="")

        def fetch_each(spans: Sequence[Span]) -> list[memoryview]:
            return source.read_ranges([(by_etag, spans)])

        view = View.of_remote(fingerprint.size, fetch_each)
        with view.failures_first():
            yield view
        return
    try:
        # Non-blocking, so that a pipe in the file's place cannot hang the open.
        descriptor = os.open(root.child(fingerprint.path), os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        raise SourceError(f"Cannot read {root.show(fingerprint.path)}: {error.strerror}") from None
    try:
        yield View.of_descriptor(descriptor)
    finally:
        os.close(descriptor)
    source.require_untouched(fingerprint)


@contextmanager
def open_content(view: View, offset: int, *, forecasts: bool) -> Iterator[Source]:
    """The variables in `view`, which starts at `offset` of its file, as their chunks then do."""
    if packing := packed.packing_of(view):
        raise packed.must_be_unpacked(packing)
    compression = packed.compression_of(view)
    if compression is None:
        # h5py holds its lock while it waits for a bucket. If the thread that brings the answer
        # began a collection, it would wait for that lock to free an h5py object: a deadlock.
        guard = collector_paused() if view.is_remote else nullcontext()
        with guard, open_source(view, forecasts=forecasts) as source:
            yield PlacedSource(source, offset, view.size, None) if offset else source
        return
    content = packed.inflated(view, compression)
    with open_source(content, forecasts=forecasts) as source:
        fields = None
        if packed.is_grib(content):
            fields = packed.grib_chunks(view, content, compression)
        else:
            packed.require_one_field(source, content, compression)
        yield PlacedSource(source, offset, view.size, compression.codec, fields)


@contextmanager
def open_bytes(root: Location, record: FileRecord) -> Iterator[tuple[View, int]]:
    """The bytes of a scanned file or member, if they are still the same, and their offset."""
    now, member = record.fingerprint, record.member
    if now.digest:
        now = byte_source(root).require_unchanged(now)
    with open_view(root, now) as whole:
        yield (whole.part(member.offset, member.size), member.offset) if member else (whole, 0)


@contextmanager
def open_scanned(root: Location, record: FileRecord) -> Iterator[Source]:
    """A file that was scanned before, if it is still the same."""
    try:
        if record.zarr:
            from vstore.builder.sources.zarr.source import open_part

            yield open_part(root, record)
            return
        if record.targets:
            from vstore.builder.sources.kerchunk import open_references

            yield open_references(record.fingerprint, root)
            return
        with (
            open_bytes(root, record) as (view, offset),
            open_content(view, offset, forecasts=record.forecasts) as source,
        ):
            yield source
    except (OSError, RuntimeError, ValueError, UnfitFileError) as error:
        name = record.path if record.is_references else root.show(record.path)
        raise SourceError(
            f"Cannot read {name}: {error}. Replace it, or leave it out with --exclude."
        ) from None
