"""The Zarr stores of a source as they are now, set against the records that a store has of them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from vstore.builder.options import Options
from vstore.builder.scan.entries import Entry, with_record_as_entry
from vstore.builder.scan.job import needs_digest
from vstore.builder.workers import Workers
from vstore.errors import Problem, counted
from vstore.processes.helper import HelperDiedError
from vstore.processes.progress import tracked
from vstore.schema.records import FileRecord, unreadable
from vstore.schema.values import Fingerprint
from vstore.storage.files import byte_source
from vstore.storage.location import Location

if TYPE_CHECKING:
    from vstore.builder.scan.zarr import PartJob

_COST_OF_A_FILE = 1 << 16
"""In bytes that could be read in the same time."""


def _crashed(path: str, error: HelperDiedError) -> Problem:
    return unreadable(f"damaged: while reading it, {error}").of_format("Zarr").problem(path)


def outlines(
    root: Location,
    paths: Sequence[str],
    options: Options,
    workers: Workers,
    earlier_cuts: Mapping[str, tuple[int, ...]] = {},
) -> Iterator[tuple[str, "list[PartJob] | Problem"]]:
    """Each store's stretches. Nothing short of listing all its chunks shows what has changed."""
    from vstore.builder.scan.zarr import StoreJob, outline

    jobs = ((path, StoreJob(root, path, options, earlier_cuts.get(path, ())), 0) for path in paths)
    for path, found in tracked(workers.map(outline, jobs), len(paths), "Listing chunks"):
        yield path, _crashed(path, found) if isinstance(found, HelperDiedError) else found


def scan_stores(
    root: Location,
    paths: Sequence[str],
    options: Options,
    workers: Workers,
    earlier: Sequence[FileRecord],
    reusable: Mapping[str, FileRecord],
) -> Iterator[FileRecord | Entry | Problem]:
    """A record for each stretch: one that is `reusable` and still right, or the entry of a new one.

    `earlier` are the records of Zarr stores that the last build has left.
    """
    if not paths:
        return
    from vstore.builder.scan.zarr import scan_part

    by_store: dict[str, list[FileRecord]] = {path: [] for path in paths}
    for record in earlier:
        by_store.get(record.fingerprint.path, []).append(record)
    jobs = []
    for path, found in outlines(root, paths, options, workers):
        if isinstance(found, Problem):
            yield found
        elif not options.prune and (lost := lost_chunks(root, by_store[path], found)):
            yield _lost(path, lost)
        else:
            hashed = {f.path: f for record in by_store[path] for f in record.targets if f.digest}
            for job in found:
                known = reusable.get(job.part.path_in(path))
                if known and _serves(known, job):
                    yield known
                else:
                    size = sum(file.size + _COST_OF_A_FILE for file in job.targets)
                    jobs.append((path, _with_digests(job, hashed), size))
    results, problems = workers.map(partial(with_record_as_entry, scan_part), jobs), {}
    for path, result in tracked(results, len(jobs), "Scanning"):
        if isinstance(result, Entry):
            yield result
        else:
            # The stretches of a store mostly share their fault.
            problems[path] = result if isinstance(result, Problem) else _crashed(path, result)
    yield from problems.values()


def _serves(record: FileRecord, job: "PartJob") -> bool:
    targets, store = job.targets, job.store
    return (
        record.zarr == job.part
        and len(record.targets) == len(targets)
        and all(
            before.path == now.path
            and before.looks_like(now)
            and (before.digest or not needs_digest(store.root, now, store.options))
            for before, now in zip(record.targets, targets, strict=True)
        )
    )


def _with_digests(job: "PartJob", hashed: Mapping[str, Fingerprint]) -> "PartJob":
    def known(file: Fingerprint) -> Fingerprint:
        before = hashed.get(file.path)
        return before if before and before.looks_like(file) else file

    files = {path: {at: known(f) for at, f in own.items()} for path, own in job.files.items()}
    return replace(job, files=files)


def lost_chunks(
    root: Location, earlier: Sequence[FileRecord], now: Sequence["PartJob"]
) -> list[str]:
    """Zarr would read them as if they had never been written."""
    paths = {path for record in earlier for path in record.zarr_files}
    for job in now:
        paths.difference_update(file.path for own in job.files.values() for file in own.values())
    # Those of a variable that is no longer chosen were not listed.
    absent = sorted(paths)
    found = byte_source(root).stat_each(absent) if absent else []
    return [path for path, file in zip(absent, found, strict=True) if file is None]


def _lost(path: str, chunks: Sequence[str]) -> Problem:
    return Problem(
        cause="Chunks that the store refers to are gone",
        file=path,
        found=f"it lacks {counted(len(chunks), 'file')}, such as {chunks[0]}",
        way_out="Restore them. If they were deleted on purpose, --prune takes the Zarr store as it "
        "is now, with the fill value in their place.",
    )
