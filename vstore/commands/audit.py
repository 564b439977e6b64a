"""`vstore verify --deep`: every value of the store against its file."""

from dataclasses import dataclass

import numpy as np

from vstore.builder import workers as worker_pool
from vstore.builder.options import Options
from vstore.builder.sources.opening import open_scanned
from vstore.builder.state import StoreState, plan_store
from vstore.builder.write import values
from vstore.builder.write.values import Held
from vstore.errors import SourceError, VstoreError
from vstore.processes.progress import tracked
from vstore.read.arrays import ArrayReader, Request
from vstore.schema.catalog import Segment, Variable
from vstore.schema.values import boxes
from vstore.storage.location import Location
from vstore.storage.sessions import Address
from vstore.storage.snapshot import Snapshot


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


def find_mismatches(state: StoreState, root: Location, unusable: set[str]) -> list[str]:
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
                if unusable.isdisjoint(fingerprint.path for fingerprint in piece.file.files):
                    held = Held.of(piece.file, piece.variable)
                    job = _AuditJob(address, path, held, piece.first, piece.start, piece.count)
                    jobs.append((f"{piece.file.path}: {piece.variable.source}", job, piece.file))
        findings = tracked(workers.map_files(_audit, jobs), len(jobs), "Comparing values")
        return sorted(f"{subject}: {finding}" for subject, finding in findings if finding)
