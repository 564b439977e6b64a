"""Whether the files in some place are the indexed ones, and what shows it."""

import threading
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from typing import Literal, NamedTuple

from msgspec.structs import replace

from vstore.builder.state import StoreState
from vstore.errors import MissingFileError, OutageError, SourceError, counted
from vstore.processes.parallel import core_count
from vstore.processes.progress import tracked
from vstore.processes.waiting import giving_up_on
from vstore.schema.values import Fingerprint
from vstore.storage.files import byte_source
from vstore.storage.location import Location
from vstore.storage.remote import etags

BY_TIMES = "size and times"
BY_ETAG = "size and ETag"
BY_HASH = "hash of the content"
BY_MD5 = "MD5 of the content against the ETag"
BY_ORIGINAL = "hash of the content against the original"

_REQUESTS = 16
_QUEUED = 4096


class Finding(NamedTuple):
    """`unproven` is a file of the right size, with nothing to compare its content with."""

    indexed: Fingerprint
    outcome: Literal["same", "missing", "changed", "unproven"]
    now: Fingerprint | None = None
    evidence: str = ""


class _Originals:
    """The files at the store's own source. One outage is enough to stop asking for them."""

    def __init__(self, source: Location) -> None:
        self.source, self._is_down = source, False

    def digest(self, indexed: Fingerprint) -> str:
        """'' if the file is no longer there as it was indexed."""
        try:
            return "" if self._is_down else byte_source(self.source).digest(indexed)
        except SourceError:
            return ""
        except OutageError:
            self._is_down = True
            return ""


def _compare(indexed: Fingerprint, root: Location, originals: _Originals, rehash: bool) -> Finding:
    files = byte_source(root)
    try:
        now = files.stat(indexed.path)
    except MissingFileError:
        return Finding(indexed, "missing")
    if now.size != indexed.size:
        return Finding(indexed, "changed")
    source = originals.source
    in_place = (root.url_prefix, root.endpoint) == (source.url_prefix, source.endpoint)
    # Elsewhere, equal times prove nothing, nor do the ETags that some servers make from them.
    vouches = in_place or etags.is_hash(now.etag)
    if now.looks_like(indexed) and vouches and not (rehash and indexed.digest):
        return Finding(indexed, "same", indexed, BY_ETAG if indexed.etag else BY_TIMES)
    if recognised := files.recognise(now, indexed):
        return Finding(indexed, "same", recognised, BY_HASH if indexed.digest else BY_MD5)
    if indexed.digest or in_place:
        return Finding(indexed, "changed")
    if not (original := originals.digest(indexed)):
        return Finding(indexed, "unproven")
    if recognised := files.recognise(now, replace(indexed, digest=original)):
        return Finding(indexed, "same", recognised, BY_ORIGINAL)
    return Finding(indexed, "changed")


def compare_files(state: StoreState, root: Location, *, rehash: bool) -> list[Finding]:
    """A finding for each file, however many members of it the store refers to.

    `rehash` trusts no file that has a digest without hashing it.
    """
    assert state.source is not None
    originals, left = _Originals(state.source), threading.Event()
    records = (record for _, record in sorted(state.records.items()))
    indexed = list(dict.fromkeys(file for record in records for file in record.files))

    def compare(file: Fingerprint) -> Finding:
        with giving_up_on(left):
            return _compare(file, root, originals, rehash)

    pool = ThreadPoolExecutor(_REQUESTS if byte_source(root).is_remote else max(4, core_count()))
    try:
        findings = (
            found for some in batched(indexed, _QUEUED) for found in pool.map(compare, some)
        )
        return list(tracked(findings, len(indexed), "Checking files"))
    finally:
        left.set()
        pool.shutdown(wait=False, cancel_futures=True)


def count_evidence(findings: Iterable[Finding]) -> dict[str, int]:
    return dict(Counter(finding.evidence for finding in findings if finding.outcome == "same"))


def describe_evidence(counts: dict[str, int]) -> str:
    ways = (f"{counted(count, 'file')} by {evidence}" for evidence, count in counts.items())
    return f"Compared {'; '.join(ways)}."
