"""What a store holds before a command changes it, and committing a plan on top of that."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from operator import attrgetter

import icechunk

from vstore.builder.options import Options
from vstore.builder.plan.paged import PagedPlanner
from vstore.builder.plan.planner import Plan, make_plan
from vstore.builder.plan.stretches import StorePlan
from vstore.builder.plan.totals import Totals
from vstore.builder.planning import PagePlanning
from vstore.builder.record_pages import ReadSlots, RecordPages, decoded_page
from vstore.builder.released import released_records
from vstore.builder.scan.depot import SCANS, Depot
from vstore.builder.scan.sharing import RecordPool
from vstore.builder.spool import Spool
from vstore.builder.workers import Workers
from vstore.builder.write.compare import FileComparer
from vstore.builder.write.writer import Writer, manifest_rules
from vstore.errors import StoreError
from vstore.processes.collector import collector_paused
from vstore.schema.catalog import INDEX, Catalog, GribNaming, decode_record, slot_key
from vstore.schema.records import FileRecord
from vstore.schema.values import Attrs
from vstore.storage import files, repository, sessions
from vstore.storage.commits import Draft
from vstore.storage.edits import edited_elsewhere
from vstore.storage.location import Location
from vstore.storage.lock import PENDING

PATTERN_KEY = "source_pattern"
"""Among a catalog's options: the glob that SOURCE ended in."""

# Unfinished work, and what Icechunk has made when it is killed before its first file is in place.
_UNBORN = {PENDING, SCANS, "snapshots", "transactions"}


def _no_slots(slots: Sequence[int]) -> list[bytes | None]:
    return [None] * len(slots)


def _read_slots(address: sessions.Address, slots: Sequence[int]) -> list[bytes | None]:
    return sessions.get(address, [slot_key(INDEX, slot) for slot in slots])


@dataclass
class StoreState:
    """`main` of a store; all but `store` is empty before the first build."""

    store: Location
    repo: icechunk.Repository | None = None
    source: Location | None = None
    snapshot_id: str | None = None
    catalog: Catalog = field(default_factory=Catalog)
    edited: set[str] = field(default_factory=set)
    read_slots: ReadSlots = _no_slots
    """Reads the index of the snapshot that was loaded, in any process."""

    def pages(self, spool: Spool, *, empty: bool = False) -> RecordPages:
        stored = () if empty else self.catalog.record_pages
        return RecordPages(stored, self.read_slots, Depot(self.store), spool)

    @cached_property
    @collector_paused()
    def records(self) -> dict[str, FileRecord]:
        """All of them, in path order, for the commands that look at every file."""
        records, pool = list(released_records(self.catalog, self.read_slots)), RecordPool()
        for page in self.catalog.record_pages:
            records += decoded_page(self.read_slots([page.slot])[0], pool)
        return {record.path: record for record in sorted(records, key=attrgetter("path"))}

    @property
    def is_built(self) -> bool:
        return bool(self.catalog.groups)

    @property
    def options(self) -> Attrs:
        return {key: value for key, value in self.catalog.options.items() if key != PATTERN_KEY}

    @property
    def pattern(self) -> str:
        return str(self.catalog.options.get(PATTERN_KEY, "**"))


def require_room(store: Location) -> None:
    """Refuse a place that holds something other than a store."""
    if repository.exists(store):
        return
    if store.is_local:
        if not os.path.lexists(store.path):
            return
        if os.path.isdir(store.path):
            names = set(os.listdir(store.path))
            is_ours = not names.isdisjoint({PENDING, SCANS})
            unborn = is_ours and all(n in _UNBORN or n.startswith("repo") for n in names)
            if not names or unborn or repository.exists(store):
                return
    elif all(
        fingerprint.path.partition("/")[0] in _UNBORN
        for fingerprint in files.byte_source(store).list()
    ):
        return
    raise StoreError(f"{store} is not empty and is not a vstore. Use another path for the store.")


def load_state(store: Location, ref: str = repository.MAIN) -> StoreState:
    if not repository.exists(store):
        return StoreState(store)
    repo = repository.open_repository(store)
    snapshot_id = repository.resolve(repo, ref)
    state = StoreState(store, repo, repository.source_of(repo, store), snapshot_id)
    address = sessions.Address(store, snapshot_id, state.source)
    state.read_slots = partial(_read_slots, address)
    version, catalog = sessions.get(address, [sessions.VERSION_KEY, sessions.CATALOG_KEY])
    if version is None:
        return state
    sessions.check_version(store, version)
    state.catalog = decode_record(catalog, Catalog)
    state.edited = edited_elsewhere(repo, store, snapshot_id)[1] & state.catalog.arrays.keys()
    return state


def load_built(store: Location, ref: str = repository.MAIN) -> StoreState:
    sessions.require_repository(store)
    state = load_state(store, ref)
    if not state.is_built:
        raise StoreError(f"{store} holds no finished build. Run `vstore build` to finish it.")
    return state


# Records and plans are many objects without cycles, which the collector would walk over and over.
@collector_paused()
def plan_as_stored(state: StoreState, root: Location, workers: Workers) -> Plan:
    """The plan of all the store's records in one piece, which owes nothing to its pages."""
    comparer = FileComparer(root, workers, dict(state.catalog.comparisons))
    records, options = list(state.records.values()), Options.checked(state.options)
    totals = Totals(state.catalog.source_bytes)
    return make_plan(records, options, comparer, state.catalog.grib_namings, totals)


@collector_paused()
def plan_store(
    state: StoreState,
    root: Location,
    pages: RecordPages,
    options: Options,
    pattern: str,
    workers: Workers,
    inherited: Mapping[int, GribNaming],
) -> tuple[StorePlan, Catalog]:
    """The plan, and the part of the catalog that does not depend on writing."""
    stored, arranged = state.catalog, pages.arrange()
    namings = stored.grib_namings or inherited
    planning = PagePlanning(pages.source_of, root, options, namings, stored.comparisons, workers)
    file_count, source_bytes = pages.totals(arranged)
    planned = PagedPlanner(arranged, source_bytes, planning, stored, options).plan()
    return planned, Catalog(
        groups=planned.plan.groups,
        options=options.remembered() | ({} if pattern == "**" else {PATTERN_KEY: pattern}),
        file_count=file_count,
        source_bytes=source_bytes,
        outline=planned.outline,
        comparisons=({} if planned.is_all_new else stored.comparisons) | planning.comparer.answers,
        notes=tuple(planned.plan.notes),
        grib_namings=planned.plan.grib_namings,
    )


def commit_plan(
    state: StoreState,
    root: Location,
    planned: StorePlan,
    catalog: Catalog,
    pages: RecordPages,
    workers: Workers,
    message: str,
) -> None:
    """Write the plan, and move `main` and `state` to it."""
    repo = state.repo or repository.create(state.store, root)
    if state.source not in (None, root):
        repo = repository.point_at(repo, state.store, root)
    state.repo = repo = repository.split_manifests(repo, manifest_rules(planned.plan))
    base = state.snapshot_id or repository.resolve(repo, repository.MAIN)
    draft = Draft(repository.open_for_build(state.store), base, "build")
    writer = Writer(draft, state.store, root, workers, state.edited)
    state.catalog = writer.write(planned, pages, catalog)
    state.snapshot_id = draft.publish(message)
