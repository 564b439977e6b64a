"""Writing new pages of scan records into the index."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import batched

from icechunk.session import ForkSession
from msgspec import Raw
from msgspec.structs import replace

from vstore.builder.record_pages import PageSource, RecordPages
from vstore.processes.parallel import Cluster
from vstore.schema.catalog import INDEX, RecordPage, encode_record, slot_key
from vstore.storage.commits import Draft, Forker, RecordArray
from vstore.storage.location import Location

_PAGES_PER_JOB = 8


def _written(forker: Forker, pages: Iterable[tuple[int, PageSource]]) -> ForkSession:
    return forker.written(
        (slot_key(INDEX, slot), encode_record(Raw(source.text()))) for slot, source in pages
    )


def write_on_cluster(
    new: Sequence[RecordPage],
    pages: RecordPages,
    index: RecordArray,
    draft: Draft,
    store: Location,
    cluster: Cluster,
) -> None:
    """The draft's last checkpoint must have free slots for them."""
    slots = [(slot, page) for page in new if (slot := index.reserve(page.content))]
    write = partial(_written, draft.forker(store))
    calls = (
        (None, partial(write, [(slot, pages.source_of(page)) for slot, page in batch]))
        for batch in batched(slots, _PAGES_PER_JOB)
    )
    for _, fork in cluster.results(calls):
        draft.merge(fork)


def with_slots(page: RecordPage, pages: RecordPages, index: RecordArray) -> RecordPage:
    """What the index lacks of the page is written."""
    if page.slot:
        return page
    if slot := index.reserve(page.content):
        index.fill(slot, Raw(pages.source_of(page).text()))
    return replace(
        page, slot=index.slot_of(page.content), ledger_slot=index.put(pages.ledger(page))
    )
