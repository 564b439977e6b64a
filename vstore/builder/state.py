"""What a store holds before a command changes it, and committing a plan on top of that."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import icechunk
import msgspec

from vstore.builder.options import Options
from vstore.builder.plan.planner import Plan, make_plan
from vstore.builder.released import inherited_namings
from vstore.builder.scan.sharing import EncodedRecord, RecordPool
from vstore.builder.workers import Workers
from vstore.builder.write.compare import FileComparer
from vstore.builder.write.writer import Writer, manifest_rules
from vstore.errors import StoreError
from vstore.processes.collector import collector_paused
from vstore.schema.catalog import INDEX, Catalog, decode_record, slot_key
from vstore.schema.records import FileRecord
from vstore.schema.values import Attrs
from vstore.storage import files, repository, sessions
from vstore.storage.commits import Draft
from vstore.storage.edits import edited_elsewhere
from vstore.storage.location import Location
from vstore.storage.lock import PENDING
from vstore.storage.snapshot import require_inside_source

PATTERN_KEY = "source_pattern"
"""Among a catalog's options: the glob that SOURCE ended in."""

# What Icechunk has made when it is killed before its first file is in place.
_UNBORN = {PENDING, "snapshots", "transactions"}


@dataclass
class StoreState:
    """`main` of a store; all but `store` is empty before the first build."""

    store: Location
    repo: icechunk.Repository | None = None
    source: Location | None = None
    snapshot_id: str | None = None
    catalog: Catalog = field(default_factory=Catalog)
    records: dict[str, FileRecord] = field(default_factory=dict)
    edited: set[str] = field(default_factory=set)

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
            unborn = PENDING in names and all(n in _UNBORN or n.startswith("repo") for n in names)
            if not names or unborn or repository.exists(store):
                return
    elif all(
        fingerprint.path.partition("/")[0] in _UNBORN
        for fingerprint in files.byte_source(store).list()
    ):
        return
    raise StoreError(f"{store} is not empty and is not a vstore. Use another path for the store.")


# Records and plans are many objects without cycles, which the collector would walk over and over.
@collector_paused()
def load_state(store: Location, ref: str = repository.MAIN) -> StoreState:
    if not repository.exists(store):
        return StoreState(store)
    repo = repository.open_repository(store)
    snapshot_id = repository.resolve(repo, ref)
    state = StoreState(store, repo, repository.source_of(repo, store), snapshot_id)
    session = repository.read_session(repo, snapshot_id)
    version, catalog = repository.get_many(session, [sessions.VERSION_KEY, sessions.CATALOG_KEY])
    if version is None:
        return state
    sessions.check_version(store, version)
    state.catalog = decode_record(catalog, Catalog)
    state.edited = edited_elsewhere(repo, store, snapshot_id)[1] & state.catalog.arrays.keys()
    for record in _stored_records(session, state.catalog):
        state.records[record.path] = record
        for file in record.files:
            require_inside_source(file.path)
    return state


def _stored_records(session: icechunk.Session, catalog: Catalog) -> Iterator[FileRecord]:
    pool = RecordPool()
    keys = [slot_key(INDEX, slot) for slot in catalog.scan_slots]
    for data in repository.get_many(session, keys):
        try:
            yield from map(pool.decoded, decode_record(data, list[EncodedRecord]))
        except msgspec.MsgspecError:
            decode_record(data, list[FileRecord])  # Says that the store is damaged.
            raise


def load_built(store: Location, ref: str = repository.MAIN) -> StoreState:
    sessions.require_repository(store)
    state = load_state(store, ref)
    if not state.is_built:
        raise StoreError(f"{store} holds no finished build. Run `vstore build` to finish it.")
    return state


@collector_paused()
def plan_store(
    state: StoreState,
    root: Location,
    records: Sequence[FileRecord],
    options: Options,
    pattern: str,
    workers: Workers,
) -> tuple[Plan, Catalog]:
    """The plan, and the part of the catalog that does not depend on writing."""
    comparer = FileComparer(root, workers, dict(state.catalog.comparisons))
    namings = state.catalog.grib_namings or inherited_namings(state.records, records)
    plan = make_plan(records, options, comparer, namings)
    sizes = {file.path: file.size for record in records for file in record.files}
    return plan, Catalog(
        groups=plan.groups,
        options=options.remembered() | ({} if pattern == "**" else {PATTERN_KEY: pattern}),
        file_count=sum(len(record.files) for record in records),
        source_bytes=sum(sizes.values()),
        comparisons=comparer.answers,
        notes=tuple(plan.notes),
        grib_namings=plan.grib_namings,
    )


def commit_plan(
    state: StoreState,
    root: Location,
    plan: Plan,
    catalog: Catalog,
    records: Sequence[FileRecord],
    workers: Workers,
    message: str,
) -> None:
    """Write the plan, and move `main` and `state` to it."""
    repo = state.repo or repository.create(state.store, root)
    if state.source not in (None, root):
        repo = repository.point_at(repo, state.store, root)
    state.repo = repo = repository.split_manifests(repo, manifest_rules(plan))
    base = state.snapshot_id or repository.resolve(repo, repository.MAIN)
    draft = Draft(repo, base, "build")
    state.catalog = Writer(draft, root, workers, state.edited).write(plan, records, catalog)
    state.snapshot_id = draft.publish(message)
