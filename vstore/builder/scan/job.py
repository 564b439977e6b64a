"""Scanning one file. This is the part of a build that runs in parallel."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import xxhash
from msgspec.structs import replace

from vstore.builder.discover import Listing, discover_members
from vstore.builder.options import Options
from vstore.builder.scan.describe import describe
from vstore.builder.scan.versions import SCAN_VERSION
from vstore.builder.sources import tiff
from vstore.builder.sources.containers.members import has_members
from vstore.builder.sources.opening import open_content, open_view
from vstore.builder.sources.view import View
from vstore.errors import MissingExtraError, OutageError, Problem, SourceError
from vstore.schema.records import FileRecord, UnfitFileError, unreadable
from vstore.schema.values import Fingerprint, Member, join_path
from vstore.storage.files import byte_source
from vstore.storage.location import Location

_KEPT_IN_MEMORY = 1 << 22
"""A file up to this size is read once, for both its digest and its header."""
_HASHED_AT_ONCE = 1 << 20


@dataclass(frozen=True, slots=True)
class ScanJob:
    """A file, or a `member` of it. A digest that either has is kept, and not computed again."""

    root: Location
    fingerprint: Fingerprint
    options: Options
    member: Member | None = None
    known_digest: str = ""
    """Of content that has a record already."""
    sidecars: int = 0

    @property
    def path(self) -> str:
        return join_path(self.fingerprint.path, self.member.name if self.member else "")

    @property
    def size(self) -> int:
        return (self.member or self.fingerprint).size


@dataclass(frozen=True)
class Unchanged:
    """The content is the known one, so its record needs only this fingerprint."""

    fingerprint: Fingerprint


@dataclass(frozen=True)
class Tar:
    """The file is a tar or a zip. Each of its members is a job of its own."""

    fingerprint: Fingerprint
    listing: Listing[Member]


def needs_digest(root: Location, fingerprint: Fingerprint, options: Options) -> bool:
    """In a bucket the ETag identifies a file, and hashing would mean downloading it."""
    return options.checksum or not fingerprint.etag


def scan(job: ScanJob) -> FileRecord | Unchanged | Tar | Problem:
    return or_problem(partial(_scan, job), job.root, job.path)


def _scan(job: ScanJob) -> FileRecord | Unchanged | Tar:
    if job.fingerprint.size < 0:
        raise unreadable("a link to a file that does not exist")
    with open_view(job.root, job.fingerprint) as view:
        if job.member:
            return _scan_member(job, job.member, view.part(job.member.offset, job.member.size))
        return _list_tar(job, view) if has_members(view) else _scan_file(job, view)


def or_problem[R](
    work: Callable[[], R], root: Location, path: str, kind: str = "NetCDF"
) -> R | Problem:
    """Raises only what is no fault of the file."""
    try:
        return work()
    except OutageError:
        raise
    except MissingExtraError as error:
        raise MissingExtraError(f"Cannot read {root.show(path)}. {error}") from None
    except UnfitFileError as error:
        refusal = error
    except SourceError as error:
        refusal = unreadable(str(error))
    except Exception as error:
        # The libraries answer a damaged header with errors of every kind.
        refusal = unreadable(f"damaged ({type(error).__name__}: {error})")
    return refusal.of_format(kind).problem(path)


def _lacks_digest(job: ScanJob) -> bool:
    digest = (job.member or job.fingerprint).digest
    return not digest and needs_digest(job.root, job.fingerprint, job.options)


def _list_tar(job: ScanJob, view: View) -> Tar:
    """A zip's CRCs are checked if it is hashed. Otherwise that would download it."""
    fingerprint = job.fingerprint
    is_hashed = needs_digest(job.root, fingerprint, job.options)
    listing = discover_members(view, fingerprint.path, job.root, job.options, check_crcs=is_hashed)
    if listing.files and _lacks_digest(job):
        fingerprint = replace(fingerprint, digest=byte_source(job.root).digest(fingerprint))
    return Tar(fingerprint, listing)


def _scan_file(job: ScanJob, view: View) -> FileRecord | Unchanged:
    if not _lacks_digest(job):
        return _record(view, job.fingerprint, None, job)
    files = byte_source(job.root)
    if view.size <= _KEPT_IN_MEMORY:
        content = bytearray()
        digest = files.digest(job.fingerprint, content.extend)
        view = View.of_bytes(content)
    else:
        digest = files.digest(job.fingerprint)
    fingerprint = replace(job.fingerprint, digest=digest)
    if digest == job.known_digest:
        return Unchanged(fingerprint)
    return _record(view, fingerprint, None, job)


def _scan_member(job: ScanJob, member: Member, view: View) -> FileRecord | Unchanged:
    if _lacks_digest(job):
        if view.size <= _KEPT_IN_MEMORY:
            view = View.of_bytes(view.read(0, view.size))
        digest = xxhash.xxh3_128()
        for offset in range(0, view.size, _HASHED_AT_ONCE):
            digest.update(view.read(offset, _HASHED_AT_ONCE))
        member = replace(member, digest=digest.hexdigest())
        if member.digest == job.known_digest:
            return Unchanged(job.fingerprint)
    return _record(view, job.fingerprint, member, job)


def _whole_file(root: Location, path: str) -> View | None:
    files = byte_source(root)
    return View.of_bytes(files.read(files.stat(path))) if files.is_file(path) else None


def _record(
    view: View, fingerprint: Fingerprint, member: Member | None, job: ScanJob
) -> FileRecord:
    if not member:
        tiff.check_sidecars(view, job.path, partial(_whole_file, job.root))
    forecasts = job.options.forecasts
    with open_content(view, member.offset if member else 0, forecasts=forecasts) as source:
        # A time may come from the name, which is the member's.
        record = describe(source, replace(fingerprint, path=job.path), job.options)
    return replace(
        record,
        fingerprint=fingerprint,
        member=member,
        scan_version=SCAN_VERSION,
        forecasts=forecasts,
        sidecars=job.sidecars,
    )
