"""Every value and stamp of a store against its file, one job a file."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache

import numpy as np
from msgspec.structs import replace

from vstore.builder import workers as worker_pool
from vstore.builder.options import Options
from vstore.builder.plan.pieces import Piece
from vstore.builder.plan.planner import Plan
from vstore.builder.scan.versions import SCAN_VERSION
from vstore.builder.sources import formats
from vstore.builder.sources.opening import open_bytes, open_scanned
from vstore.builder.sources.source import SLAB_BYTES
from vstore.builder.state import StoreState, plan_as_stored
from vstore.commands.deep import agreement, served
from vstore.commands.deep.direct import DirectFile, ParsedFile, Truth, unzipped
from vstore.commands.deep.grib import GribFile, is_grib
from vstore.commands.deep.netcdf import open_netcdf
from vstore.commands.deep.radar import RadarFile, is_radar
from vstore.commands.deep.served import Place
from vstore.commands.deep.tiff import TiffFile
from vstore.errors import OutageError, SourceError, VstoreError
from vstore.processes.progress import tracked
from vstore.schema.layout import axis_order, insert_at
from vstore.schema.records import FileRecord
from vstore.schema.values import Array, boxes
from vstore.storage.location import Location
from vstore.storage.sessions import Address

_SLAB_CELLS = SLAB_BYTES // 8
_LARGEST_WHOLE_STEP = 1 << 25
_DECODER_ERRORS = (VstoreError, OSError, RuntimeError, ValueError, EOFError)


@dataclass(frozen=True)
class _Job:
    root: Location
    file: FileRecord
    parts: list[tuple[Place, Piece]]
    time_names: list[str]
    is_touched: bool
    """Icechunk rejects such a file, and `verify` lists it for that."""


@contextmanager
def _open_directly(job: _Job) -> Iterator[DirectFile]:
    file, variables = job.file, [piece.variable for _, piece in job.parts]
    with ExitStack() as stack:
        parsed = ParsedFile(cache(lambda: stack.enter_context(open_scanned(job.root, file))))
        if file.targets or file.zarr:
            yield parsed
            return
        view, offset = stack.enter_context(open_bytes(job.root, file))
        if any(map(is_grib, variables)):
            yield GribFile(view, offset, file.forecasts, parsed)
        elif any(map(is_radar, variables)):
            yield RadarFile(unzipped(view.read(0, view.size)), parsed)
        elif formats.recognise(view) is formats.GEOTIFF:
            yield TiffFile(view, parsed)
        else:
            path = job.root.child(file.path) if job.root.is_local and not file.member else None
            yield stack.enter_context(open_netcdf(view, path, job.time_names, parsed))


def _truth(
    direct: DirectFile, piece: Piece, dims: Sequence[str], space: Sequence[slice]
) -> Truth | None:
    """What the file has for a box with these dimensions, and time before them."""
    variable = piece.variable
    dims, parts = piece.take(dims, space) if piece.spans else (dims, space)
    box = [parts[axis] for axis in axis_order(dims, variable.dims)]
    steps = slice(piece.first, piece.first + piece.count)
    truth = direct.read(variable, insert_at(variable.time_axis, steps, box))

    def arranged(values: Array) -> Array:
        at = variable.time_axis
        values = values[None] if at is None else np.moveaxis(values, at, 0)
        values = values.transpose(0, *(axis + 1 for axis in axis_order(variable.dims, dims)))
        # Text may be shorter here than in other files.
        whole = np.zeros((piece.count, *(p.stop - p.start for p in parts)), values.dtype)
        whole[:, *(slice(size) for size in values.shape[1:])] = values
        return whole.reshape(piece.count, *(part.stop - part.start for part in space))

    return truth and truth.map(arranged)


def _compare(job: _Job, direct: DirectFile, place: Place, piece: Piece) -> str:
    readers = {"the Reader": served.from_reader, "plain Zarr": served.from_plain_zarr}
    if job.is_touched:
        del readers["plain Zarr"]
    variable, stored = piece.variable, place.variable
    extent = piece.box(stored.dims, stored.shape)
    lengths = [piece.count, *(part.stop - part.start for part in extent)]
    # A large field is often one chunk, which each of its slabs would decode again.
    slab_cells = max(_SLAB_CELLS, min(math.prod(lengths[1:]), _LARGEST_WHOLE_STEP))
    for own_steps, *slab in boxes(lengths, slab_cells):
        part = piece.part(piece.start + own_steps.start, piece.start + own_steps.stop)
        space = [
            slice(whole.start + own.start, whole.start + own.stop)
            for whole, own in zip(extent, slab, strict=True)
        ]
        truth = _truth(direct, part, stored.dims, space)
        is_first_slab = not any(own.start for own in slab)
        stamps = []
        if is_first_slab and variable.role == "data" and stored.time_axis is not None:
            stamps = direct.stamps(variable, slice(part.first, part.first + part.count))
        for reader, read in readers.items():
            found = read(place, slice(part.start, part.stop), space)
            fault = truth and agreement.of_values(found, truth, variable)
            if fault := fault or agreement.of_stamps(found, stamps):
                return f"at step {part.first + fault.step}, {reader} gives {fault.what}"
    return ""


def _audit(job: _Job) -> list[str]:
    findings: dict[str, str] = {}
    subject = job.file.path
    try:
        with _open_directly(job) as direct:
            for place, piece in job.parts:
                subject = f"{job.file.path}: {piece.variable.source}"
                if subject not in findings and (finding := _compare(job, direct, place, piece)):
                    findings[subject] = finding
    except OutageError:
        raise
    except _DECODER_ERRORS as error:
        findings[subject] = str(error)
    is_outdated = job.file.scan_version < SCAN_VERSION
    advice = " (an older vstore scanned it: run `vstore build` first)" if is_outdated else ""
    return [f"{subject}: {finding}{advice}" for subject, finding in findings.items()]


def _parts(plan: Plan, address: Address) -> Iterator[tuple[Place, Piece]]:
    for path, group in plan.groups.items():
        for name, variable in group.variables.items():
            for segment in variable.segments:
                place = Place(address, path, name, segment.path, segment.start)
                yield from ((place, piece) for piece in plan.arrays[segment.path].fit.pieces)


def _time_names(file: FileRecord, options: Options) -> list[str]:
    """The variables whose values are the file's stamps, unless an option overrules them."""
    if options.time_units or options.time_from_name or options.time_from_attr or options.forecasts:
        return []
    return [options.time] if options.time else [time.name for time in file.times.values()]


def _as_scanned(piece: Piece) -> Piece:
    """Light enough to send, and with the file's own units, which the plan may have converted."""
    source, light = piece.variable.source, piece.light()
    groups, name = piece.file.groups.values(), source.rpartition("/")[2]
    namesakes = (group.variables[name] for group in groups if name in group.variables)
    units = next((v for v in namesakes if v.source == source), piece.variable).units
    table = piece.variable.table if is_grib(piece.variable) else None
    return replace(light, variable=replace(light.variable, units=units, table=table))


def _jobs(
    parts: Iterable[tuple[Place, Piece]], root: Location, options: Options, touched: Set[str]
) -> Iterator[tuple[None, _Job, FileRecord]]:
    by_file = defaultdict(list)
    for place, piece in parts:
        by_file[piece.file.path].append((place, piece))
    for own in by_file.values():
        file = own[0][1].file
        light = [(place, _as_scanned(piece)) for place, piece in own]
        is_touched = any(fingerprint.path in touched for fingerprint in file.files)
        job = _Job(root, light[0][1].file, light, _time_names(file, options), is_touched)
        yield None, job, file


def find_mismatches(
    state: StoreState, root: Location, unusable: Set[str], touched: Set[str]
) -> list[str]:
    assert state.snapshot_id is not None
    options = Options.checked(state.options)
    with worker_pool.start_workers(None, "") as workers:
        try:
            plan = plan_as_stored(state, root, workers)
        except SourceError as error:
            return [f"Values were not compared: {error}"]
        if difference := agreement.of_arrays(plan, state.catalog):
            return [f"Values were not compared: {difference}"]
        parts = (
            (place, piece)
            for place, piece in _parts(plan, Address(state.store, state.snapshot_id, root))
            if unusable.isdisjoint(fingerprint.path for fingerprint in piece.file.files)
        )
        jobs = list(_jobs(parts, root, options, touched))
        findings = tracked(workers.map_files(_audit, jobs), len(jobs), "Comparing values")
        return sorted(finding for _, found in findings for finding in found)
