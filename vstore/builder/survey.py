"""The source as it is now, set against what the store holds. Only what is new is scanned."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

from msgspec.structs import replace

from vstore.builder import discover, unpacking, zarr_stores
from vstore.builder.discover import Listing, Selection
from vstore.builder.globs import PathFilter
from vstore.builder.options import Options
from vstore.builder.record_pages import RecordPages
from vstore.builder.released import inherit_namings, released_records
from vstore.builder.scan import kerchunk
from vstore.builder.scan.depot import Depot
from vstore.builder.scan.entries import Entry, entry_of, with_record_as_entry
from vstore.builder.scan.job import ScanJob, Tar, Unchanged, needs_digest, scan
from vstore.builder.scan.journal import Journal
from vstore.builder.scan.sharing import RecordPool
from vstore.builder.scan.versions import SCAN_VERSION, has_same_bytes, succeeding
from vstore.builder.sidecars import Sidecars
from vstore.builder.sources import tiff
from vstore.builder.sources.kerchunk import is_references
from vstore.builder.spool import Shelf, Spool
from vstore.builder.state import StoreState
from vstore.builder.workers import Workers
from vstore.errors import Problem, SourceError, StoreError, counted
from vstore.processes.helper import HelperDiedError
from vstore.processes.progress import tracked
from vstore.schema.catalog import GribNaming
from vstore.schema.records import FileRecord, unreadable
from vstore.schema.values import Fingerprint, Member, signature
from vstore.storage.location import Location


@dataclass
class Survey:
    selection: Selection
    pages: RecordPages
    """With the records of the source as it is now."""
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    changes: Counter[str] = field(default_factory=Counter)
    scanned: int = 0
    passed_over: int = 0
    grib_namings: dict[int, GribNaming] = field(default_factory=dict)
    """Those that the records of an earlier release imply."""


def survey_source(
    source: Location,
    state: StoreState,
    options: Options,
    workers: Workers,
    journal: Journal | None,
    spool: Spool,
) -> Survey:
    if is_references(source):
        return _survey_references(source, state, options, spool)
    selection = _within_source(discover.select(source), state)
    survey = Survey(selection, state.pages(spool))
    scanner = _Scanner(survey, state, options, workers, journal, spool)
    listing = scanner.scan_source()
    survey.problems, survey.passed_over = listing.problems, listing.passed_over
    if survey.pages.is_empty and not survey.problems:
        survey.problems += discover.nothing_found(selection, listing)
    elif listing.packed:
        path, packing = next(iter(listing.packed.items()))
        survey.notes.append(
            f"Passed over {counted(len(listing.packed), 'packed file')}, such as {path} "
            f"({packing}); unpack any that belong to the archive, as with "
            f"`{unpacking.command_for(selection.root, path)}`."
        )
    survey.problems = unpacking.with_commands(survey.problems, selection.root)
    if listing.foreign:
        names = ", ".join(sorted(set(listing.foreign.values())))
        survey.notes.append(
            f"Passed over {counted(len(listing.foreign), 'file')} in a format that vstore does not "
            f"read ({names}), such as {next(iter(listing.foreign))}."
        )
    scanner.account_for_absent(listing)
    return survey


def rescan_outdated(
    root: Location,
    records: Sequence[FileRecord],
    state: StoreState,
    options: Options,
    workers: Workers,
    spool: Spool,
) -> Survey:
    """`records`, whose fingerprints are current, with those of an older scanner made anew."""
    survey = Survey(Selection(root, state.pattern), state.pages(spool, empty=True))
    scanner, jobs = _Scanner(survey, state, options, workers, None, spool), []
    for record in records:
        # The next build renews the records of Zarr stores.
        if record.scan_version == SCAN_VERSION or record.zarr:
            survey.pages.add(record)
        else:
            scanner.recall(state.records[record.path])
            jobs.append(ScanJob(root, record.fingerprint, options, record.member))
    survey.problems = scanner.run(jobs, len(jobs))
    scanner.note_rescans()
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


def _survey_references(
    source: Location, state: StoreState, options: Options, spool: Spool
) -> Survey:
    root, record = kerchunk.scan_references(
        source, options, state.source if state.is_built else None
    )
    if state.records.keys() - {record.path} and not options.prune:
        raise StoreError(
            f"{state.store} was built from other input than {source}. Use another store, or "
            "replace its content with --prune."
        )
    record = replace(record, scan_version=SCAN_VERSION)
    survey = Survey(Selection(root), state.pages(spool, empty=True))
    survey.notes.append(kerchunk.UNCHECKED)
    if before := state.records.get(record.path):
        record = succeeding(before, record)
        if before.scan_version != SCAN_VERSION:
            survey.notes.append(_rescan_note(1))
    survey.pages.add(record)
    if list(state.records.values()) != [record]:
        survey.changes["referenced"] = len(record.targets)
    return survey


class _Scanner:
    """Gives the survey a record for each file that the store does not hold as it is now."""

    def __init__(
        self,
        survey: Survey,
        state: StoreState,
        options: Options,
        workers: Workers,
        journal: Journal | None,
        spool: Spool,
    ) -> None:
        self._survey, self._state, self._root = survey, state, survey.selection.root
        self._options, self._workers, self._journal = options, workers, journal
        before = Options.checked(state.options)
        self._can_reuse = before.for_scanning() == options.for_scanning()
        # Other globs may select other members of a tar, and a new checksum needs digests.
        has_other_globs = (before.include, before.exclude) != (options.include, options.exclude)
        self._can_skip = (
            self._can_reuse
            and not (has_other_globs and any(p.has_members for p in state.catalog.record_pages))
            and before.checksum >= options.checksum
        )
        self._before: Shelf[FileRecord] = spool.shelf()
        """The store's records of the files that have changed or gone."""
        self._left: Shelf[FileRecord | Entry] = spool.shelf()
        """Those that a build has left which did not finish."""
        self._fingerprints: Shelf[Fingerprint] = spool.shelf()
        self._of_zarr: list[FileRecord] = []
        self._unknown: Shelf[Fingerprint] = spool.shelf()
        self._files: Shelf[Fingerprint] = spool.shelf()
        self._tars: Shelf[Tar] = spool.shelf()
        self._pool, self._sidecars = RecordPool(), Sidecars(spool)

    def scan_source(self) -> Listing[Fingerprint]:
        """Returns what was passed over, and all problems."""
        listing = discover.discover(
            self._survey.selection,
            self._options,
            self._state.store,
            self._fingerprints,
            self._sift,
            lambda file: self._files.put(file.path, file),
            self._sidecars if tiff.can_be_sources(self._options) else None,
        )
        problems = self.run(filter(None, map(self._file_job, self._files)), len(self._files))
        members = 0
        for tar in self._tars:
            listing.passed_over += tar.listing.passed_over
            listing.packed |= tar.listing.packed
            listing.foreign |= tar.listing.foreign
            problems += tar.listing.problems
            members += len(tar.listing.files)
        jobs = (self._member_job(t.fingerprint, m) for t in self._tars for m in t.listing.files)
        problems += self.run(filter(None, jobs), members)
        listing.problems += sorted(problems, key=lambda problem: problem.file)
        self._scan_zarr_stores(listing)
        self.note_rescans()
        return listing

    def _sift(self, files: Iterable[Fingerprint]) -> Iterable[Fingerprint]:
        """The files that are new or changed. Only the pages of the changed ones are opened."""
        pages, state = self._survey.pages, self._state
        if self._can_skip:
            files = pages.unknown_among(files, SCAN_VERSION, self._sidecars.of)
        for file in files:
            self._unknown.put(file.path, file)
        for record in chain(
            pages.open_changed(), released_records(state.catalog, state.read_slots)
        ):
            self.recall(record)
        place = self._root.endpoint, self._root.url_prefix
        scan = signature(SCAN_VERSION, place, self._options.for_scanning())
        for left in self._journal.resume(scan) if self._journal else ():
            self._left.put(left.path, left)
            self._fingerprints.put(left.fingerprint.path, left.fingerprint)
        return self._unknown

    def recall(self, record: FileRecord) -> None:
        self._before.put(record.path, record)
        self._fingerprints.put(record.fingerprint.path, record.fingerprint)
        if record.zarr:
            self._of_zarr.append(record)

    def _known(self, path: str) -> FileRecord | Entry | None:
        """The latest record of a file that this scanner made, with these options."""
        if record := self._left.get(path):
            return record
        record = self._before.get(path) if self._can_reuse else None
        return record if record and record.scan_version == SCAN_VERSION else None

    def _scan_zarr_stores(self, listing: Listing[Fingerprint]) -> None:
        records = chain(self._of_zarr, self._left) if listing.zarr_stores else ()
        paths = (
            record.path for record in records if isinstance(record, FileRecord) and record.zarr
        )
        reusable = {path: own for path in paths if isinstance(own := self._known(path), FileRecord)}
        for result in zarr_stores.scan_stores(
            self._root, listing.zarr_stores, self._options, self._workers, self._of_zarr, reusable
        ):
            if isinstance(result, Problem):
                listing.problems.append(result)
            elif isinstance(result, FileRecord):
                self._take(result)
            else:
                self._survey.scanned += 1
                self._keep(result)

    def _file_job(self, file: Fingerprint) -> ScanJob | None:
        """None if the file's record is known and lacks nothing; it is then taken."""
        record, sidecars = self._known(file.path), self._sidecars.of(file.path)
        record = record if record and record.sidecars == sidecars else None
        if (
            record
            and record.fingerprint.looks_like(file)
            and (record.fingerprint.digest or not needs_digest(self._root, file, self._options))
        ):
            self._take(record)
            return None
        earlier = self._fingerprints.get(file.path)
        if earlier and earlier.looks_like(file):
            file = earlier  # With its digest, which then costs no second read or download.
        digest = record.fingerprint.digest if record else ""
        return ScanJob(self._root, file, self._options, known_digest=digest, sidecars=sidecars)

    def _member_job(self, tar: Fingerprint, member: Member) -> ScanJob | None:
        record = self._known(f"{tar.path}/{member.name}")
        if not (record and record.member and replace(record.member, digest="") == member):
            return ScanJob(self._root, tar, self._options, member)
        if record.fingerprint == tar:
            self._take(record)
            return None
        return ScanJob(self._root, tar, self._options, member, record.member.digest)

    def run(self, jobs: Iterable[ScanJob], most: int) -> list[Problem]:
        """Keeps the records and the tars that the jobs give, of which there are up to `most`."""
        problems, then = [], None
        if most and self._journal and self._workers.cluster:
            self._journal.depot.prepare()
            then = partial(_deposit_new, self._journal.depot)
        sized = (((job.path, job.path not in self._before), job, job.size) for job in jobs)
        results = self._workers.map(partial(with_record_as_entry, scan), sized, then)
        for (path, _), result in tracked(results, most, "Scanning"):
            if isinstance(result, HelperDiedError):
                problems.append(unreadable(f"damaged: while reading it, {result}").problem(path))
            elif isinstance(result, Problem):
                problems.append(result)
            elif isinstance(result, Tar):
                self._tars.put(path, result)
            elif isinstance(result, Unchanged):
                known = self._known(path)
                assert known is not None
                self._keep(entry_of(replace(self._record(known), fingerprint=result.fingerprint)))
            else:
                self._survey.scanned += 1
                self._keep(result)
        return problems

    def _keep(self, entry: Entry) -> None:
        self._take(entry)
        if self._journal:
            self._journal.add(entry)

    def _record(self, own: FileRecord | Entry) -> FileRecord:
        if isinstance(own, FileRecord):
            return own
        (text,) = Depot(self._state.store).texts([(own.content, own.text)])
        return self._pool.from_json(text)

    def _take(self, own: FileRecord | Entry) -> None:
        """Give the survey a record, and count how it differs from the store's."""
        survey, before = self._survey, self._before.get(own.path)
        if before is None:
            survey.changes["added"] += 1
            survey.pages.add(own)
            return
        record = self._record(own)
        if before != record:
            record = succeeding(before, record)
            inherit_namings(survey.grib_namings, before, record)
            if not has_same_bytes(before, record):
                survey.changes["replaced"] += 1
            elif before.scan_version != record.scan_version:
                survey.changes["rescanned"] += 1
            elif _place(before) != _place(record):
                survey.changes["restamped"] += 1
        survey.pages.add(record)

    def note_rescans(self) -> None:
        if "rescanned" in self._survey.changes:
            self._survey.notes.append(_rescan_note(self._survey.changes["rescanned"]))

    def account_for_absent(self, listing: Listing[Fingerprint]) -> None:
        """The store's files that have no record now are removed, if that was asked for."""
        survey, paths = self._survey, PathFilter(self._options, self._root)
        refused = {problem.file for problem in survey.problems}
        vanished: dict[str, None] = {}
        for record in self._before:
            path, file = record.path, record.fingerprint.path
            if survey.pages.is_added(path) or path in refused or file in refused:
                continue
            # A Zarr store that is cut into other stretches has lost nothing.
            if self._options.prune or not paths.admits(path) or file in listing.zarr_stores:
                survey.changes["removed"] += 1
            else:
                # A tar that is gone is named once.
                vanished[path if file in self._files else file] = None
        survey.problems += map(_vanished, vanished)
        # The order in which helpers answer must not show in the report.
        survey.changes = Counter(dict(sorted(survey.changes.items())))


def _deposit_new(depot: Depot, keys: Sequence[tuple[str, bool]], results: list[Any]) -> list[Any]:
    """The record of a file that the store has already is sent, to be compared with the old one."""
    new = [at for at, result in enumerate(results) if keys[at][1] and isinstance(result, Entry)]
    left = depot.deposit([results[at] for at in new]) if new else []
    by_place = dict(zip(new, left, strict=True))
    return [by_place.get(at, result) for at, result in enumerate(results)]


def _place(record: FileRecord) -> object:
    return record.fingerprint, record.member, record.targets, record.zarr, record.sidecars


def _rescan_note(count: int) -> str:
    return f"Rescanned {counted(count, 'file')} that an older version of vstore had scanned."


def _vanished(path: str) -> Problem:
    return Problem(
        cause="Files that the store refers to are gone",
        file=path,
        found="missing from SOURCE",
        way_out="Restore them, or drop their steps with --prune.",
    )
