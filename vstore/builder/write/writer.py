"""Carrying a plan out: only the chunks that differ from what the store holds are written."""

from collections import Counter
from collections.abc import Collection, Iterator
from itertools import batched

from msgspec.structs import replace

from vstore.builder.plan.arrays import ArrayPlan, Plan
from vstore.builder.plan.paged import StorePlan
from vstore.builder.record_pages import RecordPages
from vstore.builder.workers import Workers
from vstore.builder.write.chunks import ChunkWriter
from vstore.builder.write.pages import PagePlan, pages_of, referenced_bytes, rows_of_page
from vstore.builder.write.tables import UNWRITTEN, Table, chunks_from, page_count, repaged
from vstore.processes.progress import tracked
from vstore.schema.catalog import (
    FORMAT_VERSION,
    INDEX,
    ArrayEntry,
    Catalog,
    PageEntry,
    decode_record,
)
from vstore.schema.codecs import group_document
from vstore.schema.values import join_path, signature
from vstore.storage.commits import Draft, RecordArray
from vstore.storage.location import Location
from vstore.storage.sessions import CATALOG_KEY, VERSION_KEY

_DELETED_AT_ONCE = 8192

type _Part = tuple[str, ArrayPlan, range]
"""An array's path and plan, and the steps for which that plan has the pieces."""


def _is_from_files(array: ArrayPlan) -> bool:
    return array.values is None and array.fit.entry.layout.time_axis is not None


def _fixed_parts(plan: Plan) -> Iterator[_Part]:
    """The static and the computed arrays, which belong to no stretch."""
    for path, array in plan.arrays.items():
        if not _is_from_files(array):
            yield path, array, range(array.fit.entry.steps)


def _keeps_chunks(held: ArrayEntry, wanted: ArrayEntry) -> bool:
    """Whether each chunk keeps its key and its meaning."""
    return (held.layout, held.coding) == (wanted.layout, wanted.coding) and all(
        before <= now for before, now in zip(held.shape, wanted.shape, strict=True)
    )


class Writer:
    def __init__(
        self, draft: Draft, root: Location, workers: Workers, edited: Collection[str]
    ) -> None:
        self._draft, self._edited = draft, edited
        stored = draft.get(CATALOG_KEY)
        held = decode_record(stored, Catalog) if stored else Catalog()
        self._arrays = dict(held.arrays)
        self._pages = {path: list(entry.pages) for path, entry in held.arrays.items()}
        self._groups = dict(held.group_documents)
        self._written = set(held.written)
        # A build that is resumed starts from the records of `main`, so checkpoints keep those.
        self._unfinished = Catalog(scan_slots=held.scan_slots, record_pages=held.record_pages)
        self._index = RecordArray(draft, INDEX, held.slots)
        self._chunks = ChunkWriter(draft, root, workers)
        self._open: dict[tuple[str, int], Table] = {}
        self._passed: set[tuple[str, int]] = set()
        """The open pages whose last row has had its turn."""

    def write(self, planned: StorePlan, pages: RecordPages, catalog: Catalog) -> Catalog:
        """Make the draft hold the plan, and return `catalog` completed with what was written."""
        self._written &= {stretch.signature for stretch in planned.stretches}
        self._write_nodes(planned.plan)
        self._write_parts(_fixed_parts(planned.plan), is_tracked=False)
        stale = [own for own in planned.stretches if own.signature not in self._written]
        for stretch in tracked(stale, len(stale), "Writing"):
            self._write_parts(stretch.arrays(), is_tracked=len(stale) == 1)
            self._written |= {stretch.signature} - {0}
        self._close(self._open)
        stored = tuple(pages.stored(page, self._index.put) for page in planned.pages)
        return self._save(replace(catalog, record_pages=stored))

    def _write_parts(self, parts: Iterator[_Part], *, is_tracked: bool) -> None:
        stale = [
            (path, number, page, steps)
            for path, array, steps in parts
            for number, page in pages_of(array, steps)
            if not self._holds(path, number, page, steps)
        ]
        for path, number, page, steps in tracked(stale, len(stale) * is_tracked, "Writing"):
            if (path, number) not in self._open:
                slot, entry = self._pages[path][number].slot, self._arrays[path]
                self._open[path, number] = Table.load(self._index, entry, number, slot)
            table = self._open[path, number]
            table.signature = page.signature if _is_whole(number, page, steps) else 0
            self._chunks.write(path, table, page, steps)
            if page.rows.stop == table.rows.stop and page.steps.stop <= steps.stop:
                self._passed.add((path, number))
            if self._draft.needs_checkpoint:
                self._close(self._open)
                self._save(self._unfinished)
                self._draft.checkpoint()
            elif self._chunks.is_busy:
                self._close(self._passed)
        self._close(self._passed)

    def _holds(self, path: str, number: int, page: PagePlan, steps: range) -> bool:
        return (
            _is_whole(number, page, steps) and self._pages[path][number].signature == page.signature
        )

    def _close(self, which: Collection[tuple[str, int]]) -> None:
        self._chunks.finish_copies()
        for path, number in sorted(which):
            self._pages[path][number] = self._open.pop((path, number)).save(self._index)
        self._passed = set()

    def _save(self, catalog: Catalog) -> Catalog:
        arrays = {p: replace(e, pages=tuple(self._pages[p])) for p, e in self._arrays.items()}
        used = [page.slot for pages in self._pages.values() for page in pages]
        used += [slot for page in catalog.record_pages for slot in (page.slot, page.ledger_slot)]
        catalog = replace(
            catalog,
            arrays=arrays,
            group_documents=self._groups,
            written=tuple(sorted(self._written)),
            slots=self._index.keep_only([*used, *catalog.scan_slots]),
        )
        self._index.put_root(catalog)
        return catalog

    def _write_nodes(self, plan: Plan) -> None:
        for path, held in list(self._arrays.items()):
            wanted = plan.arrays[path].fit.entry if path in plan.arrays else None
            if not (wanted and _keeps_chunks(held, wanted)) or path in self._edited:
                self._draft.remove(path)
                del self._arrays[path], self._pages[path]
            elif wanted.shape != held.shape or wanted.rows < held.rows:
                self._resize(path, held, wanted)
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
            if path not in self._arrays and _is_from_files(array):
                self._written.clear()
            document = entry.zarr_document(array.time_dim, array.attrs)
            if path not in self._arrays or self._arrays[path].document != signature(document):
                documents[f"{path}/zarr.json"] = document
            self._arrays[path] = replace(entry, document=signature(document))
            pages = self._pages.setdefault(path, [])
            pages += [UNWRITTEN] * (page_count(entry) - len(pages))
        self._draft.set(documents)

    def _resize(self, path: str, held: ArrayEntry, wanted: ArrayEntry) -> None:
        """No chunk may linger past the array's end, where it would show again as that grows."""
        beyond = chunks_from(self._index, held, self._pages[path], wanted.rows)
        for places in batched(beyond, _DELETED_AT_ONCE):
            self._draft.set({held.chunk_key(path, *place): None for place in places})
        self._pages[path] = repaged(self._index, held, self._pages[path], wanted)


def _is_whole(number: int, page: PagePlan, steps: range) -> bool:
    """Whether the plan has the pieces for all the page's steps."""
    is_covered = steps.start <= page.steps.start and page.steps.stop <= steps.stop
    return is_covered and page.rows == rows_of_page(page.array.fit.entry, number)


def estimate_catalog(planned: StorePlan, catalog: Catalog) -> Catalog:
    """The catalog of a dry run: references are counted, and copies estimated."""
    virtual, copied = Counter[str](), Counter[str]()
    for parts in (_fixed_parts(planned.plan), *(own.arrays() for own in planned.stretches)):
        for path, array, steps in parts:
            pages = pages_of(array, steps)
            virtual[path] += sum(referenced_bytes(page.table()[1]) for _, page in pages)
            copied[path] += array.fit.copied_bytes
    arrays = {
        path: replace(array.fit.entry, pages=(PageEntry(0, 0, virtual[path], copied[path]),))
        for path, array in planned.plan.arrays.items()
    }
    return replace(catalog, arrays=arrays)


def manifest_rules(plan: Plan) -> list[tuple[str, str, int]]:
    """Array name, time dimension and rows to a manifest, for each variable along time."""
    rules: dict[tuple[str, str], int] = {}
    for path, array in plan.arrays.items():
        if array.fit.entry.layout.time_axis is not None:
            key = path.rpartition("/")[2], array.time_dim
            rules.setdefault(key, array.fit.entry.rows_per_page)
    return [(*key, rows) for key, rows in sorted(rules.items())]
