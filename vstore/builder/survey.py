"""The source as it is now, set against what the store holds. Only what is new is scanned."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

import msgspec
from msgspec.structs import replace

from vstore.builder import discover, zarr_stores
from vstore.builder.discover import Listing, Selection
from vstore.builder.globs import PathFilter
from vstore.builder.options import Options
from vstore.builder.scan import kerchunk
from vstore.builder.scan.job import ScanJob, Tar, Unchanged, needs_digest, scan, with_record_as_json
from vstore.builder.scan.journal import Journal
from vstore.builder.scan.sharing import RecordPool
from vstore.builder.scan.versions import SCAN_VERSION, has_same_bytes, succeeding
from vstore.builder.sources.kerchunk import is_references
from vstore.builder.state import StoreState
from vstore.builder.workers import Workers
from vstore.errors import Problem, SourceError, StoreError, counted
from vstore.processes.helper import HelperDiedError
from vstore.processes.progress import tracked
from vstore.schema.records import FileRecord, unreadable
from vstore.schema.values import Fingerprint, Member, signature
from vstore.storage.location import Location


@dataclass
class Survey:
    selection: Selection
    records: list[FileRecord] = field(default_factory=list)
    """In path order."""
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    changes: Counter[str] = field(default_factory=Counter)
    scanned: int = 0
    passed_over: int = 0


def survey_source(
    source: Location, state: StoreState, options: Options, workers: Workers, journal: Journal | None
) -> Survey:
    if is_references(source):
        return _survey_references(source, state, options)
    selection = _within_source(discover.select(source), state)
    root = selection.root
    scanner = _Scanner(root, state, options, workers, journal)
    listing = discover.discover(selection, options, state.store, scanner.fingerprints)
    scanner.scan_files(listing)
    scanner.scan_zarr_stores(listing, state)
    survey = Survey(
        selection,
        problems=listing.problems,
        scanned=scanner.scanned,
        passed_over=listing.passed_over,
    )
    _compare(survey, scanner.records, state)
    if not survey.records and not survey.problems:
        survey.problems += discover.nothing_found(selection, listing)
    elif listing.packed:
        path, packing = next(iter(listing.packed.items()))
        survey.notes.append(
            f"Passed over {counted(len(listing.packed), 'packed file')}, such as {path} "
            f"({packing}); unpack any that belong to the archive."
        )
    if listing.foreign:
        names = ", ".join(sorted(set(listing.foreign.values())))
        survey.notes.append(
            f"Passed over {counted(len(listing.foreign), 'file')} in a format that vstore does not "
            f"read ({names}), such as {next(iter(listing.foreign))}."
        )
    _account_for_absent(survey, listing, state, options)
    return survey


def rescan_outdated(
    root: Location,
    records: Sequence[FileRecord],
    state: StoreState,
    options: Options,
    workers: Workers,
) -> Survey:
    """`records`, whose fingerprints are current, with those of an older scanner made anew."""
    scanner = _Scanner(root, state, options, workers, None)
    # The next build renews the records of Zarr stores.
    scanner.records = [r for r in records if r.scan_version == SCAN_VERSION or r.zarr]
    problems = scanner.run(
        [
            ScanJob(root, record.fingerprint, options, record.member)
            for record in records
            if record.scan_version != SCAN_VERSION and not record.zarr
        ]
    )[1]
    survey = Survey(Selection(root, state.pattern), problems=problems, scanned=scanner.scanned)
    _compare(survey, scanner.records, state)
    return survey


def _within_source(selection: Selection, state: StoreState) -> Selection:
    """The selection relative to the store's own source, which must hold it."""
    known, root = state.source, selection.root
    if known is None or not state.is_built:
        return selection
    if not known.holds(root):
        raise SourceError(
            f"{state.store} was built from {known}, not from {root}. If the archive has moved, run "
            f"`vstore relocate {state.store} {root}`; for other files, use another store."
        )
    return discover.rebased(selection, known)


def _survey_references(source: Location, state: StoreState, options: Options) -> Survey:
    root, record = kerchunk.scan_references(
        source, options, state.source if state.is_built else None
    )
    if state.records.keys() - {record.path} and not options.prune:
        raise StoreError(
            f"{state.store} was built from other input than {source}. Use another store, or "
            "replace its content with --prune."
        )
    record = replace(record, scan_version=SCAN_VERSION)
    notes = [kerchunk.UNCHECKED]
    if before := state.records.get(record.path):
        record = succeeding(before, record)
        if before.scan_version != SCAN_VERSION:
            notes.append(_rescan_note(1))
    survey = Survey(Selection(root), [record], notes=notes)
    if list(state.records.values()) != [record]:
        survey.changes["referenced"] = len(record.targets)
    return survey


class _Scanner:
    """Gets a record for each file: the one that is known, or else a new one from a helper."""

    def __init__(
        self,
        root: Location,
        state: StoreState,
        options: Options,
        workers: Workers,
        journal: Journal | None,
    ) -> None:
        self._root, self._options, self._workers, self._journal = root, options, workers, journal
        before = Options.checked(state.options)
        self._known: dict[str, FileRecord] = {}
        if before.for_scanning() == options.for_scanning():
            self._known = {p: r for p, r in state.records.items() if r.scan_version == SCAN_VERSION}
        # Only a commit vouches that these are all the members of a tar that the globs select.
        self._members: dict[str, list[FileRecord]] = defaultdict(list)
        if (before.include, before.exclude) == (options.include, options.exclude):
            for record in state.records.values():
                if record.member:
                    self._members[record.fingerprint.path].append(record)
        left: dict[str, FileRecord] = {}
        if journal:
            place = root.endpoint, root.url_prefix
            left = journal.resume(signature(SCAN_VERSION, place, options.for_scanning()))
        self._known |= left
        self.fingerprints = {
            record.fingerprint.path: record.fingerprint
            for records in (state.records, left)
            for record in records.values()
        }
        self.records: list[FileRecord] = []
        self.scanned = 0
        self._pool = RecordPool()

    def scan_files(self, listing: Listing[Fingerprint]) -> None:
        """Also adds to `listing` what was passed over in tars, and all problems."""
        jobs = [job for file in listing.files if (job := self._file_job(file))]
        tars, problems = self.run(jobs)
        jobs = []
        for tar in sorted(tars, key=lambda tar: tar.fingerprint.path):
            listing.passed_over += tar.listing.passed_over
            listing.packed |= tar.listing.packed
            listing.foreign |= tar.listing.foreign
            problems += tar.listing.problems
            members = (self._member_job(tar.fingerprint, member) for member in tar.listing.files)
            jobs += filter(None, members)
        problems += self.run(jobs)[1]
        listing.problems += sorted(problems, key=lambda problem: problem.file)

    def scan_zarr_stores(self, listing: Listing[Fingerprint], state: StoreState) -> None:
        earlier = [record for record in state.records.values() if record.zarr]
        for result in zarr_stores.scan_stores(
            self._root, listing.zarr_stores, self._options, self._workers, earlier, self._known
        ):
            if isinstance(result, Problem):
                listing.problems.append(result)
            elif isinstance(result, FileRecord):
                self.records.append(result)
            else:
                self.scanned += 1
                self._keep(result)

    def _serves(self, record: FileRecord, file: Fingerprint) -> bool:
        """Whether the record is of the file as it is, and lacks nothing."""
        return record.fingerprint.looks_like(file) and bool(
            record.fingerprint.digest or not needs_digest(self._root, file, self._options)
        )

    def _file_job(self, file: Fingerprint) -> ScanJob | None:
        """None if the file's records are known; they are then taken."""
        record = self._known.get(file.path)
        if record and self._serves(record, file):
            self.records.append(record)
            return None
        members = self._members.get(file.path)
        if members and all(self._known.get(r.path) is r and self._serves(r, file) for r in members):
            self.records += members
            return None
        earlier = self.fingerprints.get(file.path)
        if earlier and earlier.looks_like(file):
            file = earlier  # With its digest, which then costs no second read or download.
        digest = record.fingerprint.digest if record else ""
        return ScanJob(self._root, file, self._options, known_digest=digest)

    def _member_job(self, tar: Fingerprint, member: Member) -> ScanJob | None:
        record = self._known.get(f"{tar.path}/{member.name}")
        if not (record and record.member and replace(record.member, digest="") == member):
            return ScanJob(self._root, tar, self._options, member)
        if record.fingerprint == tar:
            self.records.append(record)
            return None
        return ScanJob(self._root, tar, self._options, member, record.member.digest)

    def run(self, jobs: Sequence[ScanJob]) -> tuple[list[Tar], list[Problem]]:
        """Keeps the records that the jobs give, and returns their other results."""
        tars, problems = [], []
        sized = ((job.path, job, job.size) for job in jobs)
        results = self._workers.map(partial(with_record_as_json, scan), sized)
        for path, result in tracked(results, len(jobs), "Scanning"):
            if isinstance(result, HelperDiedError):
                problems.append(unreadable(f"damaged: while reading it, {result}").problem(path))
            elif isinstance(result, Problem):
                problems.append(result)
            elif isinstance(result, Tar):
                tars.append(result)
            elif isinstance(result, Unchanged):
                record = replace(self._known[path], fingerprint=result.fingerprint)
                self._keep(msgspec.json.encode(record))
            else:
                self.scanned += 1
                self._keep(result)
        return tars, problems

    def _keep(self, record_as_json: bytes) -> None:
        self.records.append(self._pool.from_json(record_as_json))
        if self._journal:
            self._journal.add(record_as_json)


def _compare(survey: Survey, records: Iterable[FileRecord], state: StoreState) -> None:
    """Give the survey its records, and count how they differ from the store's."""
    for record in sorted(records, key=lambda record: record.path):
        before = state.records.get(record.path)
        if before is None:
            survey.changes["added"] += 1
        elif before is not record:
            record = succeeding(before, record)
            if not has_same_bytes(before, record):
                survey.changes["replaced"] += 1
            elif before.scan_version != record.scan_version:
                survey.changes["rescanned"] += 1
            elif _place(before) != _place(record):
                survey.changes["restamped"] += 1
        survey.records.append(record)
    if "rescanned" in survey.changes:
        survey.notes.append(_rescan_note(survey.changes["rescanned"]))


def _place(record: FileRecord) -> object:
    return record.fingerprint, record.member, record.targets, record.zarr


def _rescan_note(count: int) -> str:
    return f"Rescanned {counted(count, 'file')} that an older version of vstore had scanned."


def _account_for_absent(
    survey: Survey, listing: Listing[Fingerprint], state: StoreState, options: Options
) -> None:
    """The store's files that have no record now are removed, if that was asked for."""
    paths = PathFilter(options, survey.selection.root)
    refused = {problem.file for problem in survey.problems}
    absent = state.records.keys() - {record.path for record in survey.records} - refused
    present = {file.path for file in listing.files} if absent else set()
    vanished: dict[str, None] = {}
    for path in sorted(absent):
        file = state.records[path].fingerprint.path
        if file in refused:
            continue
        # A Zarr store that is cut into other stretches has lost nothing.
        if options.prune or not paths.admits(path) or file in listing.zarr_stores:
            survey.changes["removed"] += 1
        else:
            # A tar that is gone is named once.
            vanished[path if file in present else file] = None
    survey.problems += map(_vanished, vanished)


def _vanished(path: str) -> Problem:
    return Problem(
        cause="Files that the store refers to are gone",
        file=path,
        found="missing from SOURCE",
        way_out="Restore them, or drop their steps with --prune.",
    )
