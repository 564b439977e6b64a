"""`vstore verify` and `vstore relocate`: are the source files the ones that were indexed?"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from vstore.builder import discover, values
from vstore.builder import workers as worker_pool
from vstore.builder.opening import open_scanned
from vstore.builder.options import Options
from vstore.builder.state import StoreState, commit_plan, load_built, plan_store
from vstore.builder.values import Held
from vstore.errors import BuildError, Problem, SourceError, StoreError, VstoreError
from vstore.format.catalog import Segment, Variable
from vstore.format.values import Stamp, boxes
from vstore.parallel import core_count
from vstore.progress import tracked
from vstore.read.arrays import ArrayReader, Request
from vstore.storage import files, repository
from vstore.storage.location import Location
from vstore.storage.lock import exclusive
from vstore.storage.sessions import Address, require_repository
from vstore.storage.snapshot import Snapshot

_LISTED = 10


class Verdict(Struct, frozen=True):
    """`touched` files have their content, but a new time stamp, for which Icechunk rejects them."""

    ok: bool
    files: int
    missing: list[str]
    changed: list[str]
    touched: list[str]
    new: list[str]
    mismatches: list[str]
    deep: bool

    def __str__(self) -> str:
        lines = []
        for heading, paths in (
            ("Missing: restore them, or run `vstore build --prune`", self.missing),
            ("Changed: restore them, or run `vstore build` to index them anew", self.changed),
            ("Touched but identical: plain Icechunk needs a `vstore build`", self.touched),
            ("New: `vstore build` adds them", self.new),
            ("Values that do not match their file: build a new store", self.mismatches),
        ):
            if paths:
                lines += [f"{heading} ({len(paths):,})", *(f"  {p}" for p in paths[:_LISTED])]
                lines += ["  ... --json lists them all"] * (len(paths) > _LISTED)
        if self.ok:
            how = ", and every value matches a direct read" * self.deep
            lines.append(f"All indexed files ({self.files:,}) are unchanged{how}.")
        return "\n".join(lines)


@dataclass(frozen=True)
class _AuditJob:
    address: Address
    path: str
    held: Held
    first: int
    start: int
    count: int


def _audit(job: _AuditJob) -> str:
    """How some steps of an array, on the reader's own path, differ from their file; else ''."""
    assert job.address.source is not None
    snapshot, variable = Snapshot(job.address), job.held.variable
    entry, reader = snapshot.catalog.arrays[job.path], ArrayReader(snapshot, 1, 0)
    layout, is_dates = entry.layout, bool(entry.coding.time_units)
    whole = Variable(
        "data", layout.dims, entry.shape, layout.time_axis, {}, (Segment(job.path, 0),)
    )
    dtype = layout.dtype if is_dates else entry.coding.decoded_dtype(layout.dtype)
    try:
        with open_scanned(job.address.source, job.held.file) as source:
            for steps, *space in boxes((job.count, *entry.shape), values.slab_cells(variable)):
                in_file = slice(job.first + steps.start, job.first + steps.stop)
                stored = values.read_steps(source, variable, in_file, layout.dims, space)
                served = np.empty(stored.shape, dtype)
                in_store = range(job.start + steps.start, job.start + steps.stop)
                region = tuple((part.start, part.stop) for part in space)
                reader.read([Request(whole, in_store, region, served, decoded=not is_dates)])
                served = values.physical(served, entry.coding) if is_dates else served
                differs = values.unequal(served, values.physical(stored, variable.coding))
                if differs.any():
                    return f"other values from step {in_file.start} on"
    except VstoreError as error:
        return str(error)
    return ""


def _present(root: Location, indexed: Sequence[Stamp], rehash: bool) -> Iterator[Stamp | None]:
    """Each file as it is now, with a digest where the stamp cannot vouch for it; None if gone."""

    def look(stamp: Stamp) -> Stamp | None:
        try:
            now = files.stamp_of(root, stamp.path)
        except files.MissingFileError:
            return None
        if now.looks_like(stamp) and not (rehash and stamp.digest):
            return stamp
        comparable = now.size == stamp.size and stamp.digest
        return replace(now, digest=files.digest_of(root, now) if comparable else "other")

    with ThreadPoolExecutor(max(4, core_count())) as pool:
        yield from tracked(pool.map(look, indexed), len(indexed), "Checking files")


def verify(store: Location, ref: str, source_root: Location | None, deep: bool) -> Verdict:
    with repository.explained(store):
        state = load_built(store, ref)
    root = source_root or state.source
    assert root is not None
    indexed = [stamp for _, record in sorted(state.records.items()) for stamp in record.files]
    missing, changed, touched = [], [], []
    for stamp, now in zip(indexed, _present(root, indexed, deep), strict=True):
        if now is None:
            missing.append(stamp.path)
        elif now.digest != stamp.digest:
            changed.append(stamp.path)
        elif (now.mtime_ns, now.etag) != (stamp.mtime_ns, stamp.etag):
            touched.append(stamp.path)
    new = _new_files(state, root) if len(missing) < len(indexed) else []
    mismatches = _mismatches(state, root, {*missing, *changed}) if deep else []
    ok = not (missing or changed or mismatches)
    return Verdict(ok, len(indexed), missing, changed, touched, new, mismatches, deep)


def _new_files(state: StoreState, root: Location) -> list[str]:
    if any(record.targets for record in state.records.values()):
        return []
    selection, options = discover.Selection(root, state.pattern), Options.checked(state.options)
    listing = discover.discover(selection, options, state.store, state.records)
    return [stamp.path for stamp in listing.files if stamp.path not in state.records]


def _mismatches(state: StoreState, root: Location, unusable: set[str]) -> list[str]:
    assert state.snapshot_id is not None
    address = Address(state.store, state.snapshot_id, root)
    records = [record for _, record in sorted(state.records.items())]
    options = Options.checked(state.options)
    with worker_pool.start_workers(None, "") as workers:
        try:
            plan, _ = plan_store(state, root, records, options, state.pattern, workers)
        except SourceError as error:
            return [f"Values were not compared: {error}"]
        jobs = []
        for path, array in plan.arrays.items():
            for piece in array.fit.pieces:
                if unusable.isdisjoint(stamp.path for stamp in piece.file.files):
                    held = Held.of(piece.file, piece.variable)
                    job = _AuditJob(address, path, held, piece.first, piece.start, piece.count)
                    jobs.append((f"{piece.file.path}: {piece.variable.source}", job, piece.file))
        findings = tracked(workers.map_files(_audit, jobs), len(jobs), "Comparing values")
        return sorted(f"{subject}: {finding}" for subject, finding in findings if finding)


def relocate(store: Location, root: Location) -> tuple[str, int]:
    """Point the store at `root`. Returns the snapshot and the number of files checked."""
    with repository.explained(store):
        require_repository(store)
        with exclusive(store), worker_pool.start_workers(None, "") as workers:
            state = load_built(store)
            records = [record for _, record in sorted(state.records.items())]
            if any(record.targets for record in records):
                raise StoreError(
                    f"{store} was built from Kerchunk references, so it has no digests to check "
                    "the moved files by. Build a new store from references that point at them."
                )
            indexed = [record.stamp for record in records]
            found = list(_present(root, indexed, rehash=root != state.source))
            problems = [
                _not_the_same(root, stamp, now)
                for stamp, now in zip(indexed, found, strict=True)
                if now is None or now.digest != stamp.digest
            ]
            if problems:
                raise BuildError(problems)
            if (root, found) != (state.source, indexed):
                moved = [replace(r, stamp=now) for r, now in zip(records, found, strict=True)]
                options = Options.checked(state.options)
                plan, catalog = plan_store(state, root, moved, options, state.pattern, workers)
                if plan.problems:
                    raise BuildError(list(plan.problems))
                commit_plan(state, root, plan, catalog, moved, workers, f"Relocate to {root}")
    assert state.snapshot_id is not None
    return state.snapshot_id, len(records)


def _not_the_same(root: Location, indexed: Stamp, now: Stamp | None) -> Problem:
    return Problem(
        cause=f"Files {'differ' if now else 'are missing'} at the new place",
        file=indexed.path,
        found=f"other content in {root}" if now else f"not in {root}",
        way_out="Check NEW_SOURCE and copy these files again; update the store after relocating.",
    )
