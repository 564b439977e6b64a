"""Carrying a plan out: only the chunks that differ from what the store holds are written."""

from collections.abc import Collection, Iterable, Sequence
from functools import partial
from itertools import batched, chain

from msgspec.structs import replace

from vstore.builder.plan.arrays import Plan
from vstore.builder.plan.stretches import Contents, Part, StorePlan, fixed_parts
from vstore.builder.record_pages import RecordPages
from vstore.builder.workers import Workers
from vstore.builder.write.chunks import ChunkWriter, ReadyPage
from vstore.builder.write.origins import OriginPages
from vstore.builder.write.pages import PagePlan, pages_of, rows_of_page
from vstore.builder.write.records import with_slots, write_on_cluster
from vstore.builder.write.tables import UNWRITTEN, Table, chunks_from, page_count, repaged
from vstore.processes.progress import tracked
from vstore.schema.catalog import (
    FORMAT_VERSION,
    INDEX,
    ArrayEntry,
    Catalog,
    decode_record,
    slot_dim,
)
from vstore.schema.codecs import group_document
from vstore.schema.values import Array, join_path, signature
from vstore.storage.commits import Draft, RecordArray
from vstore.storage.location import Location
from vstore.storage.sessions import CATALOG_KEY, VERSION_KEY

_DELETED_AT_ONCE = 8192
_SLOTS_PER_MANIFEST = 1024

type _Page = tuple[str, int, PagePlan, range]
"""A `Part`, cut down to the page with this number."""
type _Origins = list[tuple[str, Array, range]]


def _keeps_chunks(held: ArrayEntry, wanted: ArrayEntry) -> bool:
    """Whether each chunk keeps its key and its bytes. Only those of copies depend on the coding."""
    has_copies = any(page.native_bytes for page in held.pages)
    return (
        held.layout == wanted.layout
        and (held.coding == wanted.coding or not has_copies)
        and all(before <= now for before, now in zip(held.shape, wanted.shape, strict=True))
    )


def _paging(entry: ArrayEntry) -> object:
    return entry.shape, entry.coding, entry.rows_per_page


def _pages_of(parts: Iterable[Part]) -> list[_Page]:
    return [
        (path, number, page, steps)
        for path, array, steps in parts
        for number, page in pages_of(array, steps)
    ]


def _prepared(root: Location | None, contents: Contents) -> tuple[list[_Page], _Origins]:
    """With `root`, the pages are made ready here, so that they can be sent without the records."""
    pages = _pages_of(contents.arrays)
    if root:
        pages = [(path, at, ReadyPage.of(page, root), steps) for path, at, page, steps in pages]
    return pages, contents.origins


class Writer:
    def __init__(
        self,
        draft: Draft,
        store: Location,
        root: Location,
        workers: Workers,
        edited: Collection[str],
    ) -> None:
        self._draft, self._store, self._root = draft, store, root
        self._cluster, self._edited = workers.cluster, edited
        stored = draft.get(CATALOG_KEY)
        held = decode_record(stored, Catalog) if stored else Catalog()
        self._arrays = dict(held.arrays)
        self._pages = {path: list(entry.pages) for path, entry in held.arrays.items()}
        self._groups = dict(held.group_documents)
        self._written = set(held.written)
        # A build that is resumed starts from the records of `main`, so checkpoints keep those.
        self._unfinished = Catalog(scan_slots=held.scan_slots, record_pages=held.record_pages)
        self._index = RecordArray(draft, INDEX, held.slots)
        self._origins = OriginPages(self._index, held.origins)
        self._chunks = ChunkWriter(draft, root, workers)
        self._open: dict[tuple[str, int], Table] = {}
        self._passed: set[tuple[str, int]] = set()
        """The open pages whose last row has had its turn."""

    def write(self, planned: StorePlan, pages: RecordPages, catalog: Catalog) -> Catalog:
        """Make the draft hold the plan, and return `catalog` completed with what was written."""
        self._written = {
            own.signature
            for own in planned.stretches
            if not self._written.isdisjoint((own.signature, own.former_signature))
        }
        self._write_nodes(planned.plan)
        self._draft.expect_pages(sum(map(len, self._pages.values())))
        self._origins.fit(_steps_with_origins(planned.plan))
        self._write_pages(_pages_of(fixed_parts(planned.plan)), is_tracked=False)
        stale = [own for own in planned.stretches if own.signature not in self._written]
        prepare = partial(_prepared, self._root if self._cluster and planned.outline else None)
        prepared = tracked(planned.map(prepare, stale), len(stale), "Writing")
        for stretch, (own_pages, origins) in zip(stale, prepared, strict=True):
            self._write_pages(own_pages, is_tracked=len(stale) == 1)
            for key, lines, steps in origins:
                self._origins.write(key, lines, steps)
            self._written |= {stretch.signature} - {0}
        self._close(self._open)
        new = [page for page in planned.pages if not page.slot]
        if self._cluster and new:
            # The workers write into an array that must have its length by then.
            self._checkpoint(free_slots=len(new))
            write_on_cluster(new, pages, self._index, self._draft, self._store, self._cluster)
        stored = tuple(with_slots(page, pages, self._index) for page in planned.pages)
        return self._save(replace(catalog, record_pages=stored))

    def _checkpoint(self, free_slots: int = 0) -> None:
        self._close(self._open)
        self._save(self._unfinished)
        self._index.make_room(free_slots)
        self._draft.checkpoint()

    def _write_pages(self, pages: Sequence[_Page], *, is_tracked: bool) -> None:
        stale = [own for own in pages if not self._holds(*own)]
        for path, number, page, steps in tracked(stale, len(stale) * is_tracked, "Writing"):
            if (path, number) not in self._open:
                held, entry = self._pages[path][number], self._arrays[path]
                self._open[path, number] = Table.load(self._index, entry, number, held)
            table = self._open[path, number]
            table.signature = page.signature if _is_whole(number, page, steps) else 0
            self._chunks.write(path, table, page, steps)
            if page.rows.stop == table.rows.stop and page.steps.stop <= steps.stop:
                self._passed.add((path, number))
            if self._draft.needs_checkpoint:
                self._checkpoint()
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
        origins = self._origins.save()
        used += chain.from_iterable(origins.values())
        catalog = replace(
            catalog,
            arrays=arrays,
            origins=origins,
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
            elif _paging(wanted) != _paging(held) or wanted.rows < held.rows:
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
            if path not in self._arrays and array.is_in_stretches:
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


def _steps_with_origins(plan: Plan) -> dict[str, int]:
    return {
        join_path(path, name): group.steps
        for path, group in plan.groups.items()
        for name, variable in group.variables.items()
        if variable.held
    }


def manifest_rules(plan: Plan) -> list[tuple[str, str, int]]:
    """Array name, dimension and rows to a manifest, for the index and each array along time."""
    rules = {(INDEX.rpartition("/")[2], slot_dim(INDEX)): _SLOTS_PER_MANIFEST}
    for path, array in plan.arrays.items():
        if array.fit.entry.layout.time_axis is not None:
            key = path.rpartition("/")[2], array.time_dim
            rules.setdefault(key, array.fit.entry.rows_per_page)
    return [(*key, rows) for key, rows in sorted(rules.items())]
