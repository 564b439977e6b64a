"""Writing the references and the copies in which some rows of an array differ from their plan."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Self

import numpy as np

from vstore.builder.plan.fit import Fit
from vstore.builder.plan.pieces import Piece
from vstore.builder.sources.source import SLAB_BYTES
from vstore.builder.workers import Workers
from vstore.builder.write import values
from vstore.builder.write.pages import PagePlan
from vstore.builder.write.tables import Table
from vstore.builder.write.values import CopyJob, shared_box
from vstore.schema.catalog import MISSING, NATIVE, ArrayEntry
from vstore.schema.codecs import decode_chunk, encode_chunk
from vstore.schema.values import Array, Fingerprint, boxes, signature
from vstore.storage.commits import Draft
from vstore.storage.location import Location

_CHUNKS_PER_JOB = 1024
_JOBS_PER_BATCH = 256


@dataclass
class _Rows:
    """Rows whose copies are still to come."""

    path: str
    plan: PagePlan
    lines: Array
    """A view of their page's."""
    steps: range
    """Those that the plan speaks for."""
    shared: set[tuple[int, int]]
    """Row and column of the copies that the store holds already, with steps of other plans."""
    twins: list["_Rows"] = field(default_factory=list)
    """Rows with the same chunks: every segment's group repeats the coordinates."""


def _meets(piece: Piece, entry: ArrayEntry, columns: Sequence[slice]) -> bool:
    """Whether the piece has values in a box of the chunk grid."""
    if not piece.spans:
        return True
    sides = zip(columns, entry.layout.chunks, strict=True)
    cells = [slice(part.start * side, part.stop * side) for part, side in sides]
    return all(
        s.start < s.stop for s in shared_box(piece.box(entry.layout.dims, entry.shape), cells)
    )


def _is_shared(plan: PagePlan, steps: range) -> Array:
    """For each row, whether it also has steps of the array that are not among `steps`."""
    entry = plan.array.fit.entry
    starts = np.array(plan.rows) * entry.layout.time_chunk
    stops = np.minimum(starts + entry.layout.time_chunk, entry.steps)
    return np.asarray((starts < steps.start) | (stops > steps.stop))


def _copy_jobs(root: Location, plan: PagePlan, wanted: Array) -> Iterator[CopyJob]:
    fit = plan.array.fit
    entry = fit.entry
    chunk = entry.layout.time_chunk
    limit = min(_CHUNKS_PER_JOB, max(1, SLAB_BYTES // entry.layout.chunk_bytes))
    edges = np.flatnonzero(np.diff(wanted.any(axis=1), prepend=False, append=False)).tolist()
    for first, stop in zip(edges[::2], edges[1::2], strict=True):
        run = wanted[first:stop].reshape(-1, *entry.grid)
        for box in boxes(run.shape, limit):
            if not run[box].any():
                continue
            rows = slice(plan.rows[first] + box[0].start, plan.rows[first] + box[0].stop)
            steps = slice(rows.start * chunk, rows.stop * chunk)
            pieces = [
                p.part(steps.start, steps.stop).light()
                for p in fit.within(steps)
                if _meets(p, entry, box[1:])
            ]
            yield CopyJob(root, entry, (rows, *box[1:]), run[box], pieces)


@dataclass(frozen=True)
class ReadyPage(PagePlan):
    """A page as a cluster's worker sends it, with pieces only for what must be read from files."""

    own_signature: int
    own_table: tuple[list[Fingerprint], Array]
    chunks: Sequence[tuple[int, int, bytes]]
    """Row, column and bytes of the copies whose values the records have kept."""

    @classmethod
    def of(cls, plan: PagePlan, root: Location) -> Self:
        fit, (files, lines) = plan.array.fit, plan.table()
        jobs = list(_copy_jobs(root, plan, lines[..., 0] == NATIVE))
        chunks, pieces = [], []
        if all(piece.variable.values for job in jobs for piece in job.pieces):
            chunks = [chunk for job in jobs for chunk in values.copy_chunks(job)]
        else:
            size = fit.entry.layout.time_chunk
            is_copied = (lines[..., 0] == NATIVE).any(axis=1).repeat(size)
            parts = (p.part(plan.steps.start, plan.steps.stop) for p in plan.pieces)
            first = plan.steps.start
            pieces = [p.light() for p in parts if is_copied[p.start - first : p.stop - first].any()]
        array = replace(plan.array, fit=Fit(fit.entry, pieces))
        return cls(array, plan.rows, pieces, plan.signature, (files, lines), chunks)

    @cached_property
    def signature(self) -> int:
        return self.own_signature

    def table(self) -> tuple[list[Fingerprint], Array]:
        return self.own_table


class ChunkWriter:
    def __init__(self, draft: Draft, root: Location, workers: Workers) -> None:
        self._draft, self._root, self._workers = draft, root, workers
        self._jobs: list[tuple[_Rows, CopyJob]] = []
        self._statics: dict[tuple[int, int], _Rows] = {}

    @property
    def is_busy(self) -> bool:
        return len(self._jobs) >= _JOBS_PER_BATCH

    def write(self, path: str, table: Table, plan: PagePlan, steps: range) -> None:
        """The table has the lengths of new copies only after `finish_copies`."""
        entry, lines = plan.array.fit.entry, table.part(plan.rows)
        files, planned = plan.table()
        before, wanted = lines.copy(), table.adopted(files, planned)
        # Only copies have rows that reach over several record pages.
        is_shared = _is_shared(plan, steps)[:, None] & (before[..., 0] == NATIVE)
        wanted[..., 0][is_shared] = NATIVE
        native = wanted[..., 0] == NATIVE
        kept = native & ~is_shared & (before[..., :2] == wanted[..., :2]).all(axis=-1)
        wanted[..., 2][kept] = before[..., 2][kept]
        lines[...] = wanted
        vacated = np.argwhere((wanted[..., 0] == MISSING) & (before[..., 0] != MISSING)).tolist()
        self._draft.set({entry.chunk_key(path, plan.rows[row], at): None for row, at in vacated})
        self._refer(path, plan, files, planned, (before == wanted).all(axis=-1))
        shared = {(plan.rows[row], at) for row, at in np.argwhere(is_shared).tolist()}
        rows = _Rows(path, plan, lines, steps, shared)
        is_due = native & ~kept
        if plan.array.values is not None:
            self._write_values(rows, plan.array.values, is_due)
            return
        if isinstance(plan, ReadyPage) and plan.chunks:
            self._store(rows, [own for own in plan.chunks if is_due[own[0] - plan.rows[0], own[1]]])
            # What remains are shared chunks, in which its steps must become blank.
            is_due &= planned[..., 0] != NATIVE
        if entry.layout.time_axis is None and (before[..., 0] == MISSING).all():
            first = self._statics.setdefault((id(plan.array.fit), plan.rows.start), rows)
            if first is not rows:
                first.twins.append(rows)
                return
        self._jobs += [(rows, job) for job in _copy_jobs(self._root, plan, is_due)]

    def _refer(
        self,
        path: str,
        plan: PagePlan,
        files: Sequence[Fingerprint],
        lines: Array,
        is_unchanged: Array,
    ) -> None:
        """File by file, and for each only the box of the grid that holds its chunks."""
        entry = plan.array.fit.entry
        layout = entry.layout
        table = lines.reshape(len(lines), *entry.grid, 3)
        numbers = np.where(is_unchanged.reshape(table.shape[:-1]), MISSING, table[..., 0])
        places = np.argwhere(numbers >= 0)
        if not len(places):
            return
        owners = numbers[numbers >= 0]
        order = np.argsort(owners, kind="stable")
        owners, firsts = np.unique(owners[order], return_index=True)
        lows = np.minimum.reduceat(places[order], firsts).tolist()
        highs = (np.maximum.reduceat(places[order], firsts) + 1).tolist()
        for number, low, high in zip(owners.tolist(), lows, highs, strict=True):
            box = tuple(map(slice, low, high))
            ranges = layout.storage_order(table[box][..., 1:])
            chosen = layout.storage_order(numbers[box] == number)
            corner = layout.with_time(plan.rows[low[0]], low[1:])
            self._draft.refer(path, files[number], corner, ranges, chosen)

    def _write_values(self, rows: _Rows, given: Array, wanted: Array) -> None:
        entry = rows.plan.array.fit.entry
        layout = entry.layout
        wanted = wanted.reshape(len(wanted), *entry.grid)
        sides = np.multiply(wanted.shape, (layout.time_chunk, *layout.chunks))
        block = np.full(sides, "" if given.dtype.kind == "O" else 0, given.dtype)
        values = given[rows.plan.steps]
        block[tuple(slice(0, size) for size in values.shape)] = values
        box = [slice(rows.plan.rows.start, rows.plan.rows.stop), *(slice(0, n) for n in entry.grid)]
        self._store(rows, list(entry.encode_box(box, block, wanted)))

    def _store(self, rows: _Rows, chunks: Sequence[tuple[int, int, bytes]]) -> None:
        entry, changed = rows.plan.array.fit.entry, dict[str, bytes | None]()
        for row, column, planned in chunks:
            key, line = entry.chunk_key(rows.path, row, column), rows.lines[row - rows.plan.rows[0]]
            data, held = planned, self._draft.get(key) if (row, column) in rows.shared else None
            if held is not None:
                data = _patched(entry, held, planned, row, rows.steps)
                line[column, 1] = signature(data)
            if data != held:
                changed[key] = data
            line[column, 2] = len(data)
        self._draft.set(changed)

    def finish_copies(self) -> None:
        kept, remote = [], []
        for rows, job in self._jobs:
            if unkept := next((p for p in job.pieces if not p.variable.values), None):
                remote.append((rows, job, unkept.file))
            else:
                kept.append((rows, job))
        for rows, chunks in chain(
            ((rows, values.copy_chunks(job)) for rows, job in kept),
            self._workers.map_files(values.copy_chunks, remote) if remote else (),
        ):
            for target in (rows, *rows.twins):
                self._store(target, chunks)
        self._jobs, self._statics = [], {}


def _patched(entry: ArrayEntry, held: bytes, planned: bytes, row: int, steps: range) -> bytes:
    """The chunk that the store holds, with these steps from the planned one."""
    layout = entry.layout
    start = row * layout.time_chunk
    # What lies past the array's end belongs to its last steps, and is blank.
    own = slice(
        max(steps.start - start, 0), steps.stop - start if steps.stop < entry.steps else None
    )
    chunk = decode_chunk(layout, held).copy()
    layout.time_first(chunk)[own] = layout.time_first(decode_chunk(layout, planned))[own]
    return encode_chunk(layout, chunk)
