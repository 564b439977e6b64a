"""`vstore relocate`: point a store at a moved archive."""

from msgspec import Struct
from msgspec.structs import replace

from vstore.builder import pipeline
from vstore.builder import workers as worker_pool
from vstore.builder.state import StoreState, load_built
from vstore.commands.comparing import (
    BY_ORIGINAL,
    Finding,
    compare_files,
    count_evidence,
    describe_evidence,
)
from vstore.errors import BuildError, Problem, StoreError
from vstore.schema.records import FileRecord
from vstore.schema.values import Fingerprint
from vstore.storage import repository
from vstore.storage.location import Location
from vstore.storage.lock import exclusive
from vstore.storage.sessions import require_repository


class Relocation(Struct, frozen=True):
    """`compared` counts the files by what shows that they are the indexed ones."""

    source: str
    files: int
    snapshot_id: str
    compared: dict[str, int]
    notes: list[str]

    def lines(self) -> list[str]:
        return [
            describe_evidence(self.compared),
            *self.notes,
            f"The source is now {self.source}, at snapshot {self.snapshot_id}.",
        ]


def relocate(store: Location, new_source: str) -> Relocation:
    with repository.translate_errors(store):
        require_repository(store)
        with exclusive(store), worker_pool.start_workers(None, "") as workers:
            state = load_built(store)
            origin, root = state.source, Location.parse(new_source, state.source)
            root.require_fit_for_urls()
            records = [record for _, record in sorted(state.records.items())]
            if any(record.is_references for record in records):
                raise StoreError(
                    f"{store} was built from Kerchunk references, so it has no digests to check "
                    "the moved files by. Build a new store from references that point at them."
                )
            findings = compare_files(state, root, rehash=root != state.source)
            if problems := [_problem(root, f) for f in findings if f.outcome != "same"]:
                raise BuildError(problems)
            found = {finding.indexed: finding.now for finding in findings if finding.now}
            moved = [_moved(record, found) for record in records]
            is_current = (root, moved) == (state.source, records)
            notes = [] if is_current else pipeline.move(state, root, moved, workers)
            notes += _stranded_tags(state, origin, findings)
    assert state.snapshot_id is not None
    return Relocation(str(root), len(findings), state.snapshot_id, count_evidence(findings), notes)


def _moved(record: FileRecord, found: dict[Fingerprint, Fingerprint]) -> FileRecord:
    if record.zarr:
        return replace(record, targets=tuple(found[file] for file in record.targets))
    return replace(record, fingerprint=found[record.fingerprint])


def _stranded_tags(
    state: StoreState, origin: Location | None, findings: list[Finding]
) -> list[str]:
    """Older snapshots know such files only by ETags, which say nothing about the copies."""
    if state.repo is None or all(finding.evidence != BY_ORIGINAL for finding in findings):
        return []
    tags = ", ".join(sorted(repository.ask(state.repo.list_tags_async)))
    advice = f"To read them, keep the originals and pass source_root={str(origin)!r}."
    return [f"Earlier tags ({tags}) cannot recognise the moved files. {advice}"] if tags else []


def _problem(root: Location, finding: Finding) -> Problem:
    if finding.outcome == "unproven":
        return Problem(
            cause="Files cannot be shown to be the same",
            file=finding.indexed.path,
            found=f"the right size in {root}, but no match with its ETag, and no original",
            way_out="The store was built without --checksum. Relocate while the originals can be "
            "read, or build a new store from the new place.",
        )
    is_missing = finding.outcome == "missing"
    return Problem(
        cause=f"Files {'are missing' if is_missing else 'differ'} at the new place",
        file=finding.indexed.path,
        found=f"not in {root}" if is_missing else f"other content in {root}",
        way_out="Check NEW_SOURCE, and copy these files again. If the archive is meant to differ, "
        "update the store at the old place first, or build a new store.",
    )
