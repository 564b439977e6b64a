"""`vstore.build`: survey, plan and write, under the store's lock."""

import os
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from msgspec.structs import replace

from vstore.builder import workers as worker_pool
from vstore.builder.options import Options, overriding, read_config
from vstore.builder.plan.stretches import StaleOutlineError
from vstore.builder.report import BuildReport, summarize
from vstore.builder.scan.depot import SCANS
from vstore.builder.scan.journal import Journal
from vstore.builder.scan.versions import with_content_of
from vstore.builder.spool import Spool, open_spool
from vstore.builder.state import StoreState, commit_plan, load_state, plan_store, require_room
from vstore.builder.survey import Survey, rescan_outdated, survey_source
from vstore.builder.workers import Workers
from vstore.builder.write.estimate import estimate_catalog
from vstore.errors import BuildError, Problem, SourceError, StoreError, UsageError, counted
from vstore.schema.catalog import Catalog
from vstore.schema.records import FileRecord
from vstore.storage import repository
from vstore.storage.location import Location, PathLike
from vstore.storage.lock import PENDING, exclusive
from vstore.storage.repository import ask

_JOBS_FOR_A_BUCKET = 8
"""They mostly wait, so there may be more of them than cores."""


def build(
    source: PathLike | None,
    store: PathLike | None,
    config: PathLike | None,
    dry_run: bool,
    tag: str | None,
    keywords: dict[str, Any],
) -> BuildReport:
    given = {key: value for key, value in keywords.items() if value is not None}
    Options.checked(given)
    if config is not None:
        from_file, places = read_config(config)
        given = overriding(given, from_file)
        source, store = source or places.get("source"), store or places.get("store")
    if not source or not store:
        raise UsageError("Give SOURCE and STORE, as arguments or as keys of the config file.")
    location = Location.parse(store)
    Location.parse(source)  # A mistake in it shows before any wait.
    with repository.translate_errors(location), ExitStack() as stack:
        require_room(location)
        journal = None if dry_run else Journal(stack.enter_context(exclusive(location)), location)
        state = load_state(location)
        archive = Location.parse(source, saved=state.source)
        options = Options.checked(overriding(given, state.options))
        jobs = options.jobs or (None if archive.is_local else _JOBS_FOR_A_BUCKET)
        workers = stack.enter_context(worker_pool.start_workers(jobs, options.scheduler))
        spool = stack.enter_context(open_spool())
        was_absent = state.repo is None
        try:
            report = _build(archive, state, options, workers, journal, spool, tag)
        except (BuildError, SourceError) as error:
            # A refusal leaves nothing in the store; any other failure leaves work to resume.
            if journal and (isinstance(error, BuildError) or state.repo):
                journal.set_aside()
                if was_absent and location.is_local:
                    _remove_unfinished(location)
            raise
        if journal:
            journal.discard(has_committed=report.committed)
        return report


def move(
    state: StoreState, root: Location, records: Sequence[FileRecord], workers: Workers
) -> list[str]:
    """Commit `records`, the store's own with their fingerprints at `root`. Returns notes.

    Records of an older scanner are renewed on the way. If that raises objections they stay, and
    the next build names the objections: only a build has the options that get past them.
    """
    options = Options.checked(state.options)
    records = [with_content_of(state.records[record.path], record) for record in records]
    with open_spool() as spool:
        renewed = rescan_outdated(root, records, state, options, workers, spool)
        choices = [renewed]
        if renewed.scanned or renewed.problems:
            kept = Survey(renewed.selection, state.pages(spool, empty=True))
            for record in records:
                kept.pages.add(record)
            choices = [kept] if renewed.problems else [renewed, kept]
        for survey in choices:
            pages, namings = survey.pages, survey.grib_namings
            planned, catalog = plan_store(
                state, root, pages, options, state.pattern, workers, namings
            )
            if not planned.plan.problems:
                commit_plan(state, root, planned, catalog, pages, workers, f"Relocate to {root}")
                return survey.notes
    raise BuildError(list(planned.plan.problems))


def _remove_unfinished(store: Location) -> None:
    """Undo a first build. The folder was empty before it, and the lock has been held since."""
    for entry in os.scandir(store.path):
        if entry.name not in (PENDING, SCANS):
            shutil.rmtree(entry.path) if entry.is_dir() else os.unlink(entry.path)


def _build(
    source: Location,
    state: StoreState,
    options: Options,
    workers: Workers,
    journal: Journal | None,
    spool: Spool,
    tag: str | None,
) -> BuildReport:
    """Without a journal it is a dry run."""
    survey = survey_source(source, state, options, workers, journal, spool)
    root, pattern = survey.selection.root, survey.selection.pattern
    is_current = (
        state.is_built
        and not (survey.changes or survey.problems or state.edited)
        and str(state.source) == str(root)
        and (state.pattern, state.options) == (pattern, options.remembered())
    )
    if tag is not None:
        _require_free_tag(state, tag, is_current)
    catalog, problems = state.catalog, survey.problems
    if not is_current:
        update = partial(_update, state, survey, options, workers, dry_run=journal is None)
        try:
            catalog, problems = update()
        except StaleOutlineError:
            # Without the remembered outline, every page is planned before any is written.
            state.catalog = replace(state.catalog, outline=0)
            catalog, problems = update()
    if tag and journal and state.repo and state.snapshot_id:
        repository.create_tag(state.repo, tag, state.snapshot_id)
    summary = summarize(catalog, state.store, root, state.snapshot_id)
    summary["notes"] += survey.notes
    return BuildReport(
        **summary,
        dry_run=journal is None,
        committed=journal is not None and not is_current,
        changes=dict(survey.changes),
        scanned=survey.scanned,
        passed_over=survey.passed_over,
        problems=problems,
    )


def _update(
    state: StoreState, survey: Survey, options: Options, workers: Workers, *, dry_run: bool
) -> tuple[Catalog, list[Problem]]:
    """Plan and commit. Only a dry run returns problems, with a catalog that is an estimate."""
    root, pattern, pages = survey.selection.root, survey.selection.pattern, survey.pages
    namings = survey.grib_namings
    planned, catalog = plan_store(state, root, pages, options, pattern, workers, namings)
    problems = [*survey.problems, *planned.plan.problems]
    if dry_run:
        return estimate_catalog(planned, catalog), problems
    if problems:
        raise BuildError(problems)
    commit_plan(state, root, planned, catalog, pages, workers, _message(survey))
    return state.catalog, []


def _message(survey: Survey) -> str:
    changes = ", ".join(f"{counted(n, 'file')} {how}" for how, n in survey.changes.items())
    return f"Build: {changes or 'the same files'}"


def _require_free_tag(state: StoreState, tag: str, is_current: bool) -> None:
    if not tag.strip() or "/" in tag:
        raise UsageError(f"A tag needs a name without slashes, not {tag!r}.")
    if state.repo is None:
        taken = tag == repository.MAIN
    elif tag in ask(state.repo.list_tags_async):
        taken = not is_current or ask(state.repo.lookup_tag_async, tag) != state.snapshot_id
    else:
        taken = tag in ask(state.repo.list_branches_async)
    if taken:
        raise StoreError(f"The name {tag!r} is taken, and tags never move. Choose another --tag.")
