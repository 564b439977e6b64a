"""What a plan would write, for a dry run."""

from collections import Counter
from itertools import chain

from msgspec.structs import replace

from vstore.builder.plan.stretches import Contents, StorePlan, fixed_parts
from vstore.builder.write.pages import pages_of, referenced_bytes
from vstore.schema.catalog import Catalog, PageEntry


def _sizes(contents: Contents) -> list[tuple[str, int, int]]:
    """For each array, the bytes that it refers to, and about those that it copies."""
    return [
        (
            path,
            sum(referenced_bytes(page.table()[1]) for _, page in pages_of(array, steps)),
            array.fit.copied_bytes,
        )
        for path, array, steps in contents.arrays
    ]


def estimate_catalog(planned: StorePlan, catalog: Catalog) -> Catalog:
    """The catalog of a dry run: references are counted, and copies estimated."""
    virtual, copied = Counter[str](), Counter[str]()
    fixed = _sizes(Contents(fixed_parts(planned.plan), []))
    for sizes in chain([fixed], planned.map(_sizes, planned.stretches)):
        for path, own_virtual, own_copied in sizes:
            virtual[path] += own_virtual
            copied[path] += own_copied
    arrays = {
        path: replace(array.fit.entry, pages=(PageEntry(0, 0, virtual[path], copied[path]),))
        for path, array in planned.plan.arrays.items()
    }
    return replace(catalog, arrays=arrays)
