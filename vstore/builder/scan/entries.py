"""What a build must know of a record to give it a page, without holding the record."""

from collections.abc import Callable

import msgspec
import xxhash
from msgspec import Struct

from vstore.schema.records import FileRecord
from vstore.schema.values import Fingerprint, Member, signature

type Period = tuple[int, int] | None


class Deposit(Struct, frozen=True, array_like=True, gc=False):
    """The bytes of a record in a file of the depot."""

    name: str
    offset: int
    length: int


class Entry(Struct, frozen=True, array_like=True, gc=False):
    path: str
    fingerprint: Fingerprint
    member: Member | None
    sidecars: int
    period: Period
    ledger: list[tuple[int, int, bool]]
    size: int
    content: int
    """The size and the signature of its JSON."""
    text: bytes | Deposit
    """That JSON, or where a worker has left it."""


def ledger_key(file: Fingerprint, scan_version: int, sidecars: int) -> int:
    """Equal for a file that looks as it did when this version scanned it."""
    etag = file.etag.strip('"')
    text = f"{file.path}\0{file.size} {file.mtime_ns} {file.ctime_ns} {etag} {scan_version}"
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"), seed=sidecars) >> 1


def ledger_of(record: FileRecord) -> list[tuple[int, int, bool]]:
    """Key and size of each file, and whether it is a target of references or a chunk of Zarr.

    No listing matches the key of a target, so every build looks at such a record again.
    """
    is_target = bool(record.targets or record.zarr)
    version = -1 if is_target else record.scan_version
    lines = [
        (ledger_key(file, version, record.sidecars), file.size, is_target) for file in record.files
    ]
    return lines or [(0, 0, True)]


def _period(record: FileRecord) -> Period:
    ends = []
    for time in record.times.values():
        if time.steps:
            ticks, per_microsecond = time.ticks.unpack(), 1000 // time.tick_ns
            ends += [int(ticks.min()) // per_microsecond, -(-int(ticks.max()) // per_microsecond)]
    return (min(ends), max(ends)) if ends else None


def entry_of(record: FileRecord) -> Entry:
    text = msgspec.json.encode(record)
    file = record.path, record.fingerprint, record.member, record.sidecars
    return Entry(*file, _period(record), ledger_of(record), len(text), signature(text), text)


def with_record_as_entry[J, R](function: Callable[[J], FileRecord | R], job: J) -> Entry | R:
    """The record of a new file need not be decoded until its page is planned."""
    result = function(job)
    return entry_of(result) if isinstance(result, FileRecord) else result
