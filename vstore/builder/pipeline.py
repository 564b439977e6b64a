"""`vstore.build`: discover, scan, plan and write, under the store's lock."""

import os
import shutil
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from msgspec.structs import replace

from vstore.builder import discover
from vstore.builder import workers as worker_pool
from vstore.builder.discover import Selection
from vstore.builder.options import Options, read_config
from vstore.builder.report import BuildReport, summarize
from vstore.builder.scan import kerchunk
from vstore.builder.scan.job import ScanJob, scan
from vstore.builder.scan.journal import Journal
from vstore.builder.sources.kerchunk import is_references
from vstore.builder.state import StoreState, commit_plan, load_state, plan_store, require_room
from vstore.builder.workers import Workers
from vstore.builder.write.writer import estimate_catalog
from vstore.errors import BuildError, Problem, SourceError, StoreError, UsageError, counted
from vstore.processes.helper import HelperDiedError
from vstore.processes.progress import tracked
from vstore.schema.catalog import FORMAT_VERSION
from vstore.schema.records import FileRecord, unreadable
from vstore.schema.values import Fingerprint, signature
from vstore.storage import repository
from vstore.storage.location import Location, PathLike
from vstore.storage.lock import PENDING, exclusive


@dataclass
class _Survey:
    """The source as it is now, set against what the store holds."""

    selection: Selection
    records: list[FileRecord] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    changes: Counter[str] = field(default_factory=Counter)
    scanned: int = 0
    passed_over: int = 0


def build(
    source: PathLike | None,
    store: PathLike | None,
    config: PathLike | None,
    dry_run: bool,
    tag: str | None,
    keywords: dict[str, Any],
) -> BuildReport:
    options = Options.checked({key: value for key, value in keywords.items() if value is not None})
    if config is not None:
        from_file, places = read_config(config)
        options = options.over(from_file.model_dump(exclude_unset=True))
        source, store = source or places.get("source"), store or places.get("store")
    if not source or not store:
        raise UsageError("Give SOURCE and STORE, as arguments or as keys of the config file.")
    origin, location = Location.parse(source), Location.parse(store)
    with repository.translate_errors(location), ExitStack() as stack:
        require_room(location)
        pending = None if dry_run else stack.enter_context(exclusive(location))
        state = load_state(location)
        options = options.over(state.options)
        workers = stack.enter_context(worker_pool.start_workers(options.jobs, options.scheduler))
        was_absent = state.repo is None
        try:
            report = _build(origin, state, options, workers, pending, tag)
        except (BuildError, SourceError) as error:
            # A refusal leaves nothing behind; any other failure leaves work to resume.
            if pending and (isinstance(error, BuildError) or state.repo):
                pending.truncate(0)
                if was_absent and location.is_local:
                    _remove_unfinished(location)
            raise
        if pending:
            pending.truncate(0)
        return report


def _remove_unfinished(store: Location) -> None:
    """Undo a first build. The folder was empty before it, and the lock has been held since."""
    for entry in os.scandir(store.path):
        if entry.name != PENDING:
            shutil.rmtree(entry.path) if entry.is_dir() else os.unlink(entry.path)


def _build(
    source: Location,
    state: StoreState,
    options: Options,
    workers: Workers,
    pending: BinaryIO | None,
    tag: str | None,
) -> BuildReport:
    if is_references(source):
        survey = _survey_references(source, state, options)
    else:
        survey = _survey_files(source, state, options, workers, pending)
    root, pattern = survey.selection.root, survey.selection.pattern
    is_current = (
        state.is_built
        and not (survey.changes or survey.problems or state.edited)
        and (state.source, state.pattern, state.options) == (root, pattern, options.remembered())
    )
    if tag is not None:
        _require_free_tag(state, tag, is_current)
    catalog, problems = state.catalog, survey.problems
    if not is_current:
        plan, catalog = plan_store(state, root, survey.records, options, pattern, workers)
        problems = [*problems, *plan.problems]
        if pending is None:
            catalog = estimate_catalog(plan, catalog)
        elif problems:
            raise BuildError(problems)
        else:
            commit_plan(state, root, plan, catalog, survey.records, workers, _message(survey))
            catalog = state.catalog
    if tag and pending and state.repo and state.snapshot_id and tag not in state.repo.list_tags():
        state.repo.create_tag(tag, state.snapshot_id)
    summary = summarize(catalog, state.store, root, state.snapshot_id)
    summary["notes"] += survey.notes
    return BuildReport(
        **summary,
        dry_run=pending is None,
        committed=pending is not None and not is_current,
        changes=dict(survey.changes),
        scanned=survey.scanned,
        passed_over=survey.passed_over,
        problems=problems,
    )


def _message(survey: _Survey) -> str:
    changes = ", ".join(f"{counted(n, 'file')} {how}" for how, n in survey.changes.items())
    return f"Build: {changes or 'the same files'}"


def _require_free_tag(state: StoreState, tag: str, is_current: bool) -> None:
    if not tag.strip() or "/" in tag:
        raise UsageError(f"A tag needs a name without slashes, not {tag!r}.")
    if state.repo is None:
        taken = tag == repository.MAIN
    elif tag in state.repo.list_tags():
        taken = not is_current or state.repo.lookup_tag(tag) != state.snapshot_id
    else:
        taken = tag in state.repo.list_branches()
    if taken:
        raise StoreError(f"The name {tag!r} is taken, and tags never move. Choose another --tag.")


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


def _survey_references(source: Location, state: StoreState, options: Options) -> _Survey:
    root, record = kerchunk.scan_references(
        source, options, state.source if state.is_built else None
    )
    survey = _Survey(Selection(root), [record], notes=[kerchunk.UNCHECKED])
    if state.records.keys() - {record.path} and not options.prune:
        raise StoreError(
            f"{state.store} was built from other input than {source}. Use another store, or "
            "replace its content with --prune."
        )
    if list(state.records.values()) != [record]:
        survey.changes["referenced"] = len(record.targets)
    return survey


def _survey_files(
    source: Location,
    state: StoreState,
    options: Options,
    workers: Workers,
    pending: BinaryIO | None,
) -> _Survey:
    selection = _within_source(discover.select(source), state)
    root = selection.root
    listing = discover.discover(selection, options, state.store, state.records)
    survey = _Survey(selection, problems=listing.problems, passed_over=len(listing.passed_over))
    if not listing.files and not listing.problems:
        survey.problems.append(discover.nothing_found(selection, listing))
    elif listing.packed:
        survey.notes.append(
            f"Passed over {counted(len(listing.packed), 'packed file')}, such as "
            f"{listing.packed[0]}; unpack any that belong to the archive."
        )
    same_scan = Options.checked(state.options).for_scanning() == options.for_scanning()
    scan_id = signature(FORMAT_VERSION, root, options.for_scanning())
    journal = Journal(pending, scan_id) if pending else None
    known = (state.records if same_scan else {}) | (journal.records if journal else {})
    _scan(survey, listing.files, known, options, workers, journal)
    for record in survey.records:
        before = state.records.get(record.path)
        if before is None:
            survey.changes["added"] += 1
        elif before.fingerprint != record.fingerprint:
            same = before.fingerprint.digest == record.fingerprint.digest
            survey.changes["restamped" if same else "replaced"] += 1
    admits = discover.path_filter(options, root)
    for path in sorted(state.records.keys() - {fingerprint.path for fingerprint in listing.files}):
        if options.prune or not admits(path):
            survey.changes["removed"] += 1
        else:
            survey.problems.append(_vanished(path))
    return survey


def _scan(
    survey: _Survey,
    fingerprints: Sequence[Fingerprint],
    known: dict[str, FileRecord],
    options: Options,
    workers: Workers,
    journal: Journal | None,
) -> None:
    jobs = []
    for fingerprint in fingerprints:
        record = known.get(fingerprint.path)
        if record and record.fingerprint.looks_like(fingerprint):
            survey.records.append(record)
        else:
            job = ScanJob(
                survey.selection.root,
                fingerprint,
                options,
                record.fingerprint.digest if record else "",
            )
            jobs.append((fingerprint.path, job, fingerprint.size))
    failures = []
    for path, result in tracked(workers.map(scan, jobs), len(jobs), "Scanning"):
        if isinstance(result, HelperDiedError):
            failures.append(unreadable(f"damaged: while reading it, {result}").problem(path))
        elif isinstance(result, Problem):
            failures.append(result)
        else:
            survey.scanned += isinstance(result, FileRecord)
            record = (
                result
                if isinstance(result, FileRecord)
                else replace(known[path], fingerprint=result)
            )
            survey.records.append(record)
            if journal:
                journal.add(record)
    survey.records.sort(key=lambda record: record.path)
    survey.problems += sorted(failures, key=lambda problem: problem.file)


def _vanished(path: str) -> Problem:
    return Problem(
        cause="Files that the store refers to are gone",
        file=path,
        found="missing from SOURCE",
        way_out="Restore them, or drop their steps with --prune.",
    )
