"""Carrying a plan out: only the pages that differ from what the store holds are written."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
from msgspec.structs import replace

from vstore.builder.plan.arrays import Plan
from vstore.builder.plan.pieces import Piece
from vstore.builder.sources.source import SLAB_BYTES
from vstore.builder.workers import Workers
from vstore.builder.write import values
from vstore.builder.write.pages import PagePlan, pages_of, referenced_bytes
from vstore.builder.write.values import CopyJob, shared_box
from vstore.processes.progress import tracked
from vstore.schema.catalog import (
    FORMAT_VERSION,
    INDEX,
    MISSING,
    NATIVE,
    ArrayEntry,
    Catalog,
    Page,
    PageEntry,
    decode_record,
)
from vstore.schema.codecs import group_document
from vstore.schema.records import FileRecord
from vstore.schema.values import Array, Fingerprint, Ints, boxes, join_path, signature
from vstore.storage.commits import Draft, RecordArray
from vstore.storage.location import Location
from vstore.storage.sessions import CATALOG_KEY, VERSION_KEY

_FILES_PER_RECORD = 64
_CHUNKS_PER_JOB = 1024
_JOBS_PER_BATCH = 256
_UNWRITTEN = PageEntry(0, 0, 0, 0)


@dataclass
class _OpenPage:
    """A page whose references are written and whose copies are still to come."""

    path: str
    number: int
    plan: PagePlan
    files: list[Fingerprint]
    table: Array
    twins: list["_OpenPage"] = field(default_factory=list)
    """Pages with the same chunks: every segment's group repeats the coordinates."""


def _form(entry: ArrayEntry) -> object:
    return entry.layout, entry.coding, entry.shape


def _is_unchanged(
    table: Array, files: Sequence[Fingerprint], before: Array, held_files: Sequence[Fingerprint]
) -> Array:
    """Where the store has a reference already, to the same bytes of the same file."""
    number_of = {file: number for number, file in enumerate(files)}
    # The last two serve for MISSING and NATIVE, which count from the end.
    renumbered = np.array([*(number_of.get(file, MISSING) for file in held_files), NATIVE, MISSING])
    same_bytes = (before[..., 1:] == table[..., 1:]).all(axis=-1)
    return np.asarray(same_bytes & (renumbered[before[..., 0]] == table[..., 0]))


def _meets(piece: Piece, entry: ArrayEntry, columns: Sequence[slice]) -> bool:
    """Whether the piece has values in a box of the chunk grid."""
    if not piece.spans:
        return True
    sides = zip(columns, entry.layout.chunks, strict=True)
    cells = [slice(part.start * side, part.stop * side) for part, side in sides]
    return all(
        s.start < s.stop for s in shared_box(piece.box(entry.layout.dims, entry.shape), cells)
    )


class Writer:
    def __init__(
        self, draft: Draft, root: Location, workers: Workers, edited: Collection[str]
    ) -> None:
        self._draft, self._root, self._workers, self._edited = draft, root, workers, edited
        stored = draft.get(CATALOG_KEY)
        held = decode_record(stored, Catalog) if stored else Catalog()
        self._arrays = dict(held.arrays)
        self._pages = {path: list(entry.pages) for path, entry in held.arrays.items()}
        self._groups = dict(held.group_documents)
        self._scan_slots = held.scan_slots
        self._index = RecordArray(draft, INDEX, held.slots)
        self._open: list[_OpenPage] = []
        self._jobs: list[tuple[_OpenPage, CopyJob]] = []
        self._statics: dict[tuple[int, int], _OpenPage] = {}

    def write(self, plan: Plan, records: Sequence[FileRecord], catalog: Catalog) -> Catalog:
        """Make the draft hold the plan, and return `catalog` completed with what was written."""
        self._write_nodes(plan)
        stale = [
            (path, number, page)
            for path, array in plan.arrays.items()
            for number, page in enumerate(pages_of(array))
            if self._pages[path][number].signature != page.signature
        ]
        for path, number, page in tracked(stale, len(stale), "Writing"):
            self._open_page(path, number, page)
            if len(self._jobs) >= _JOBS_PER_BATCH or self._draft.needs_checkpoint:
                self._close_pages()
            if self._draft.needs_checkpoint:
                self._save(Catalog())
                self._draft.checkpoint()
        self._close_pages()
        self._scan_slots = tuple(self._index.put(batch) for batch in _batches(records))
        return self._save(catalog)

    def _save(self, catalog: Catalog) -> Catalog:
        arrays = {p: replace(e, pages=tuple(self._pages[p])) for p, e in self._arrays.items()}
        used = [page.slot for pages in self._pages.values() for page in pages]
        catalog = replace(
            catalog,
            arrays=arrays,
            group_documents=self._groups,
            scan_slots=self._scan_slots,
            slots=self._index.keep_only([*used, *self._scan_slots]),
        )
        self._index.put_root(catalog)
        return catalog

    def _write_nodes(self, plan: Plan) -> None:
        for path, held in list(self._arrays.items()):
            wanted = plan.arrays[path].fit.entry if path in plan.arrays else None
            # An array that shrinks starts afresh, so that no chunk lingers past its end.
            fits = wanted and _form(wanted) == _form(held) and wanted.rows >= held.rows
            if not fits or path in self._edited:
                self._draft.remove(path)
                del self._arrays[path], self._pages[path]
        for path in sorted(self._groups.keys() - plan.group_attrs.keys(), reverse=True):
            self._draft.remove(path)
            del self._groups[path]
        documents: dict[str, bytes | None] = {}
        for path, attrs in sorted(plan.group_attrs.items()):
            document = group_document(attrs)
            if self._groups.get(path) != signature(document):
                documents[join_path(path, "zarr.json")] = document
                self._groups[path] = signature(document)
        documents[VERSION_KEY] = group_document({"format_version": FORMAT_VERSION})
        for path, array in plan.arrays.items():
            entry = array.fit.entry
            document = entry.zarr_document(array.time_dim, array.attrs)
            if path not in self._arrays or self._arrays[path].document != signature(document):
                documents[f"{path}/zarr.json"] = document
            self._arrays[path] = replace(entry, document=signature(document))
            pages = self._pages.setdefault(path, [])
            pages += [_UNWRITTEN] * (-(-entry.rows // entry.rows_per_page) - len(pages))
        self._draft.set(documents)

    def _open_page(self, path: str, number: int, plan: PagePlan) -> None:
        files, table = plan.table()
        page = _OpenPage(path, number, plan, files, table)
        self._open.append(page)
        before = np.full_like(table, MISSING)
        held_files: Sequence[Fingerprint] = ()
        if slot := self._pages[path][number].slot:
            held = self._index.get(slot, Page)
            before.reshape(-1, 3)[: held.table.shape[0]] = held.table.unpack()
            held_files = held.files
        entry = plan.array.fit.entry
        vacated = np.argwhere((table[..., 0] == MISSING) & (before[..., 0] != MISSING))
        self._draft.set(
            {
                entry.chunk_key(path, plan.rows[row], column): None
                for row, column in vacated.tolist()
            }
        )
        self._write_references(page, _is_unchanged(table, files, before, held_files))
        native = table[..., 0] == NATIVE
        kept = native & (before[..., :2] == table[..., :2]).all(axis=-1)
        table[..., 2][kept] = before[..., 2][kept]
        if plan.array.values is not None:
            self._write_values(page, plan.array.values, native & ~kept)
        elif (
            entry.layout.time_axis is None
            and not slot
            and (id(plan.array.fit), number) in self._statics
        ):
            self._statics[id(plan.array.fit), number].twins.append(page)
        else:
            if entry.layout.time_axis is None and not slot:
                self._statics[id(plan.array.fit), number] = page
            self._jobs += [(page, job) for job in self._copy_jobs(plan, native & ~kept)]

    def _write_references(self, page: _OpenPage, is_unchanged: Array) -> None:
        """File by file, and for each only the box of the grid that holds its chunks."""
        entry = page.plan.array.fit.entry
        layout = entry.layout
        table = page.table.reshape(len(page.table), *entry.grid, 3)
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
            corner = layout.with_time(page.plan.rows[low[0]], low[1:])
            self._draft.refer(page.path, page.files[number], corner, ranges, chosen)

    def _write_values(self, page: _OpenPage, given: Array, wanted: Array) -> None:
        entry = page.plan.array.fit.entry
        layout = entry.layout
        wanted = wanted.reshape(len(wanted), *entry.grid)
        sides = np.multiply(wanted.shape, (layout.time_chunk, *layout.chunks))
        block = np.full(sides, "" if given.dtype.kind == "O" else 0, given.dtype)
        values = given[page.plan.steps]
        block[tuple(slice(0, size) for size in values.shape)] = values
        box = [slice(page.plan.rows.start, page.plan.rows.stop), *(slice(0, n) for n in entry.grid)]
        self._store_chunks(page, list(entry.encode_box(box, block, wanted)))

    def _copy_jobs(self, plan: PagePlan, wanted: Array) -> Iterator[CopyJob]:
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
                yield CopyJob(self._root, entry, (rows, *box[1:]), run[box], pieces)

    def _store_chunks(self, page: _OpenPage, chunks: Sequence[tuple[int, int, bytes]]) -> None:
        entry = page.plan.array.fit.entry
        self._draft.set({entry.chunk_key(page.path, row, at): data for row, at, data in chunks})
        for row, column, data in chunks:
            page.table[row - page.plan.rows.start, column, 2] = len(data)

    def _close_pages(self) -> None:
        kept, remote = [], []
        for page, job in self._jobs:
            if unkept := next((p for p in job.pieces if not p.variable.values), None):
                remote.append((page, job, unkept.file))
            else:
                kept.append((page, job))
        for page, chunks in chain(
            ((page, values.copy_chunks(job)) for page, job in kept),
            self._workers.map_files(values.copy_chunks, remote) if remote else (),
        ):
            for target in (page, *page.twins):
                self._store_chunks(target, chunks)
        for page in self._open:
            slot = self._index.put(Page(tuple(page.files), Ints.pack(page.table.reshape(-1, 3))))
            virtual = referenced_bytes(page.table)
            native = int(page.table[..., 2].sum()) - virtual
            self._pages[page.path][page.number] = PageEntry(
                page.plan.signature, slot, virtual, native
            )
        self._open, self._jobs, self._statics = [], [], {}


def _batches(records: Sequence[FileRecord]) -> Iterator[list[FileRecord]]:
    """Cut where a path's hash says so: a new file then changes one batch, not all later ones."""
    batch: list[FileRecord] = []
    for record in records:
        batch.append(record)
        if signature(record.path) % _FILES_PER_RECORD == 0:
            yield batch
            batch = []
    if batch:
        yield batch


def estimate_catalog(plan: Plan, catalog: Catalog) -> Catalog:
    """The catalog of a dry run: references are counted, and copies estimated."""
    arrays = {}
    for path, array in plan.arrays.items():
        virtual = sum(referenced_bytes(page.table()[1]) for page in pages_of(array))
        arrays[path] = replace(
            array.fit.entry, pages=(PageEntry(0, 0, virtual, array.fit.copied_bytes),)
        )
    return replace(catalog, arrays=arrays)


def manifest_rules(plan: Plan) -> list[tuple[str, str, int]]:
    """Array name, time dimension and rows to a manifest, for each variable along time."""
    rules: dict[tuple[str, str], int] = {}
    for path, array in plan.arrays.items():
        if array.fit.entry.layout.time_axis is not None:
            key = path.rpartition("/")[2], array.time_dim
            rules.setdefault(key, array.fit.entry.rows_per_page)
    return [(*key, rows) for key, rows in sorted(rules.items())]
