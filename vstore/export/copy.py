"""A real, rechunked copy of chosen variables, period and region."""

import math
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from dataclasses import replace as changed
from functools import partial

import numpy as np
from msgspec.structs import replace

from vstore.errors import UsageError, unknown_name
from vstore.export import zarr2
from vstore.processes import parallel
from vstore.processes.progress import tracked
from vstore.read.archive import Archive, Span
from vstore.read.plan import Request
from vstore.schema import codecs
from vstore.schema.catalog import (
    FORMAT_VERSION,
    INDEX,
    LEAD_DIM,
    ROOT_SLOT,
    STEPS_PER_ORIGIN,
    ArrayEntry,
    Catalog,
    Group,
    PageEntry,
    Presence,
    Segment,
    Variable,
    encode_record,
    records_document,
    slot_key,
)
from vstore.schema.layout import STRING, Coding, Layout, native_layout
from vstore.schema.values import Array, Ints, boxes, join_path, lineage, signature
from vstore.storage.folder import Folder
from vstore.storage.sessions import VERSION_KEY
from vstore.storage.snapshot import Snapshot

_TASK_BYTES = 1 << 27
_TASK_CHUNKS = 1024
_LARGEST_CHUNK = 1 << 30


@dataclass(frozen=True)
class Choice:
    """What to copy, and how to chunk it. `time` names the time dimension, whatever it is called."""

    variables: Sequence[str] = ()
    start: str | None = None
    end: str | None = None
    region: dict[str, slice] = field(default_factory=dict)
    chunks: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class _Array:
    """One array of the copy, and where in the store it comes from."""

    archive: Archive
    name: str
    first: int
    corner: tuple[int, ...]
    read_dtype: str
    decoded: bool
    entry: ArrayEntry


def _chosen(catalog: Catalog, wanted: Sequence[str]) -> dict[str, list[str]]:
    """By group, the variables asked for and the coordinates that go with them."""
    known = {name for path, _ in catalog.variables() for name in (path, path.rpartition("/")[2])}
    if unknown := set(wanted) - known:
        raise UsageError(unknown_name("variable", min(unknown), known))
    asked = {
        path: variable
        for path, variable in catalog.variables()
        if not wanted or path in wanted or path.rpartition("/")[2] in wanted
    }
    chosen = {}
    for path, group in catalog.groups.items():
        below = [v for key, v in asked.items() if path in lineage(key.rpartition("/")[0])]
        dims = {dim for variable in below for dim in variable.dims}
        names = [
            name
            for name, v in group.variables.items()
            if join_path(path, name) in asked or (v.role != "data" and set(v.dims) <= dims)
        ]
        linked = {str(group.variables[name].attrs.get("bounds")) for name in names}
        linked |= {str(variable.attrs.get("grid_mapping")) for variable in below}
        if below or not wanted:
            chosen[path] = [name for name in group.variables if name in names or name in linked]
    return chosen


def _layout(
    source: Layout,
    variable: Variable,
    entry: ArrayEntry,
    dtype: np.dtype[np.generic],
    chunks: dict[str, int],
) -> Layout:
    """The chunks asked for; in other dimensions, those of the store."""
    layout = native_layout(dtype, variable.dims, entry.shape, variable.time_axis)
    if not variable.is_side:
        own = dict(zip(source.dims, source.chunks, strict=True)) | chunks
        sides = (max(1, min(own[d], n)) for d, n in zip(variable.dims, entry.shape, strict=True))
        layout = replace(
            layout, chunks=tuple(sides), time_chunk=chunks.get("time", source.time_chunk)
        )
    layout = replace(layout, time_chunk=min(layout.time_chunk, entry.steps))
    if layout.chunk_bytes > _LARGEST_CHUNK:
        raise UsageError(
            f"Chunks of {layout.chunk_shape} would hold over 1 GiB. Give smaller --chunks."
        )
    return layout


def _plan_array(
    archive: Archive,
    name: str,
    steps: range,
    spans: dict[str, Span],
    chunks: dict[str, int],
    portable: bool,
) -> _Array:
    catalog, variable = archive.snapshot.catalog, archive.variables[name]
    stored = catalog.stored_form(variable, catalog.groups[archive.group].steps)
    read_dtype, coding = stored or (archive.dtype(name), Coding())
    steps = range(1) if variable.time_axis is None else steps
    dtype = read_dtype
    if portable and dtype == STRING:
        # NCZarr knows text of a fixed length only.
        texts = archive.read(name, steps, spans).ravel().tolist()
        dtype = np.dtype(f"S{max([2, *(len(text.encode()) for text in texts)])}")
    source = catalog.entries(variable)[0].layout
    entry = ArrayEntry(source, coding, len(steps), archive.shape(name, spans))
    entry = replace(entry, layout=_layout(source, variable, entry, dtype, chunks))
    corner = tuple(spans[dim][0] for dim in variable.dims)
    return _Array(archive, name, steps.start, corner, read_dtype.str, not stored, entry)


def _plan(
    snapshot: Snapshot, choice: Choice, portable: bool
) -> tuple[dict[str, Group], dict[str, _Array]]:
    catalog = snapshot.catalog
    chosen = _chosen(catalog, choice.variables)
    dims = {
        d for p, names in chosen.items() for n in names for d in catalog.groups[p].variables[n].dims
    }
    times = {"time", *(group.axis.dim for group in catalog.groups.values() if group.axis)}
    for given, known in ((choice.region.keys(), dims), (choice.chunks.keys(), dims | times)):
        if unknown := given - known:
            raise UsageError(unknown_name("dimension", min(unknown), known))
    chunks = {"time" if dim in times else dim: size for dim, size in choice.chunks.items()}
    groups, arrays = {}, {}
    for path, names in chosen.items():
        group, archive = catalog.groups[path], Archive(snapshot, path, threads=1, cache_bytes=0)
        steps, axis = range(1), group.axis
        if axis:
            steps = archive.step_range(choice.start, choice.end)
            if not steps:
                raise UsageError(
                    f"No step lies between {choice.start} and {choice.end}: that is a gap."
                )
            axis = replace(axis, ticks=Ints.pack(archive.axis.ticks[steps.start : steps.stop]))
        own = {dim for name in names for dim in group.variables[name].dims}
        spans = archive.spans(names, {d: part for d, part in choice.region.items() if d in own})
        kept_steps = slice(steps.start, steps.stop)
        kept_leads = slice(*spans.get(LEAD_DIM, (None,))) if group.leads else slice(None)
        variables = {}
        for name in names:
            key, variable = join_path(path, name), group.variables[name]
            arrays[key] = _plan_array(archive, name, steps, spans, chunks, portable)
            presence = _presence(variable, steps, spans)
            variables[name] = replace(
                variable,
                shape=arrays[key].entry.shape,
                segments=(Segment(key, 0),),
                held=_origins(key, variable, steps, presence),
                misfit="",
                presence=presence,
                periods=variable.periods and variable.periods.part(kept_steps, kept_leads),
            )
        leads = group.leads[slice(*spans[LEAD_DIM])] if LEAD_DIM in spans else ()
        groups[path] = Group(group.attrs, axis, variables, leads)
    return groups, arrays


def _presence(variable: Variable, steps: range, spans: dict[str, Span]) -> Presence | None:
    if variable.presence is None:
        return None
    dims = variable.presence.dims
    part = (slice(steps.start, steps.stop), *(slice(*spans[dim]) for dim in dims))
    return Presence.pack(dims, variable.presence.unpack()[part])


def _origins(path: str, variable: Variable, steps: range, presence: Presence | None) -> Ints | None:
    """They also tell samples which steps exist, so a gap in the store stays one in the copy."""
    if variable.held is None:
        return None
    held = np.zeros(len(steps), bool)
    for start, count, *_ in variable.held.unpack().tolist():
        held[max(start - steps.start, 0) : max(start + count - steps.start, 0)] = True
    if presence:
        held &= presence.unpack().reshape(len(steps), -1).any(axis=1)
    edges = np.flatnonzero(np.diff(held, prepend=False, append=False)).reshape(-1, 2)
    lines = [
        (at, min(STEPS_PER_ORIGIN, stop - at), signature(path, at))
        for start, stop in edges.tolist()
        for at in range(start, stop, STEPS_PER_ORIGIN)
    ]
    return Ints.pack(np.array(lines, np.int64).reshape(-1, 3))


def _read_box(array: _Array, box: tuple[slice, ...]) -> Array:
    """The values of a box of chunks, time first, padded to whole chunks."""
    entry, layout = array.entry, array.entry.layout
    sides = (layout.time_chunk, *layout.chunks)
    limits = zip(box, sides, (entry.steps, *entry.shape), (array.first, *array.corner), strict=True)
    steps, *region = (
        (at + part.start * side, at + min(part.stop * side, size))
        for part, side, size, at in limits
    )
    shape = [(part.stop - part.start) * side for part, side in zip(box, sides, strict=True)]
    block = np.full(shape, entry.coding.blank(array.read_dtype), array.read_dtype)
    inside = block[tuple(slice(0, stop - start) for start, stop in (steps, *region))]
    starts = [start for start, _ in region]
    request = Request(array.name, np.arange(*steps), starts, inside.shape[1:])
    array.archive.fill([request], [inside], decoded=array.decoded)
    if block.dtype == STRING and layout.dtype != STRING:
        return np.char.encode(block.astype(str))
    return block


def _write_box(array: _Array, box: tuple[slice, ...], folder: Folder, version: int) -> int:
    path, written = join_path(array.archive.group, array.name), 0
    for row, column, data in array.entry.encode_box(box, _read_box(array, box)):
        if version == 3:
            folder.set({array.entry.chunk_key(path, row, column): data})
        else:
            folder.set({zarr2.chunk_key(array.entry, path, row, column): data})
        written += len(data)
    return written


def _boxes(entry: ArrayEntry) -> Iterator[tuple[slice, ...]]:
    limit = min(_TASK_CHUNKS, max(1, _TASK_BYTES // entry.layout.chunk_bytes))
    return boxes((entry.rows, *entry.grid), limit) if math.prod(entry.shape) else iter(())


def _zarr3_documents(catalog: Catalog) -> dict[str, bytes | None]:
    """With vstore's records, so that a Reader serves the copy. The root's document is last."""
    identity = {"format_version": FORMAT_VERSION, "copy_id": f"copy-{uuid.uuid4().hex}"}
    documents: dict[str, bytes | None] = {
        slot_key(INDEX, ROOT_SLOT): encode_record(catalog),
        f"{INDEX}/zarr.json": records_document(INDEX, 1),
        VERSION_KEY: codecs.group_document(identity),
    }
    for path, group in reversed(catalog.groups.items()):
        for name, variable in group.variables.items():
            entry = catalog.arrays[join_path(path, name)]
            document = entry.zarr_document(group.axis.dim if group.axis else "", variable.attrs)
            documents[join_path(path, name, "zarr.json")] = document
        documents[join_path(path, "zarr.json")] = codecs.group_document(group.attrs)
    return documents


def write_copy(
    snapshot: Snapshot,
    folder: Folder,
    choice: Choice,
    *,
    version: int,
    compress: bool,
    jobs: int | None,
    scheduler: str | None,
) -> int:
    """Returns the bytes of the chunks. Metadata comes last, so a partial copy does not open."""
    groups, arrays = _plan(snapshot, choice, portable=version == 2)
    if version == 2 or not compress:
        names = ("zlib",) if compress else ()
        for path, array in arrays.items():
            entry = replace(array.entry, layout=replace(array.entry.layout, codecs=names))
            arrays[path] = changed(array, entry=entry)
    calls = [
        (path, partial(_write_box, array, box, folder, version))
        for path, array in arrays.items()
        for box in _boxes(array.entry)
    ]
    sizes = dict.fromkeys(arrays, 0)
    for path, size in tracked(parallel.on_dask(calls, jobs, scheduler), len(calls), "Copying"):
        sizes[path] += size
    entries = {
        p: replace(a.entry, pages=(PageEntry(0, 0, 0, sizes[p]),)) for p, a in arrays.items()
    }
    catalog = Catalog(groups, entries)
    if version == 3:
        folder.set(_zarr3_documents(catalog))
    else:
        folder.set({**zarr2.documents(catalog, is_copy=True)})
    return sum(sizes.values())
