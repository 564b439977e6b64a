"""Scanning one file. This is the part of a build that runs in parallel."""

from dataclasses import dataclass

from msgspec.structs import replace

from vstore.builder.options import Options
from vstore.builder.scan.describe import describe
from vstore.builder.sources import opening
from vstore.errors import Problem, SourceError
from vstore.schema.records import FileRecord, UnfitFileError, unreadable
from vstore.schema.values import Fingerprint
from vstore.storage.location import Location


@dataclass(frozen=True)
class ScanJob:
    root: Location
    fingerprint: Fingerprint
    options: Options
    known_digest: str = ""


def scan(job: ScanJob) -> FileRecord | Fingerprint | Problem:
    """The file's record; or just its new fingerprint, if it still has the content that is known."""
    try:
        if job.fingerprint.size < 0:
            raise unreadable("a link to a file that does not exist")
        fingerprint = replace(job.fingerprint, digest=opening.digest(job.root, job.fingerprint))
        if fingerprint.digest == job.known_digest:
            return fingerprint
        with opening.open_file(job.root, job.fingerprint) as source:
            source.chunks([])  # A short NetCDF3 file reads as zeros: find out before using any.
            return describe(source, fingerprint, job.options)
    except UnfitFileError as error:
        return error.problem(job.fingerprint.path)
    except SourceError as error:
        return unreadable(str(error)).problem(job.fingerprint.path)
    except Exception as error:
        # The libraries answer a damaged header with errors of every kind.
        return unreadable(f"damaged ({type(error).__name__}: {error})").problem(
            job.fingerprint.path
        )
