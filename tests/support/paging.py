"""Stores with small record pages, against a fresh build that plans all records together."""

import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import xarray as xr
from msgspec.structs import replace

import vstore
from support.oracle import open_plain
from vstore.builder import record_pages
from vstore.builder.state import load_state
from vstore.storage.location import Location
from vstore.storage.snapshot import Snapshot


def small_pages(records=1):
    return patch.object(record_pages, "RECORDS_PER_PAGE", records)


def catalog_of(store):
    return load_state(Location.parse(store)).catalog


@contextmanager
def opened_records():
    """Collects the paths of the records that a build takes out of the store's pages."""
    paths, load = set(), record_pages.PageSource.records

    def noting(self, pool):
        records = load(self, pool)
        paths.update(record.path for record in records if self.slot)
        return records

    with patch.object(record_pages.PageSource, "records", noting):
        yield paths


def _decisions(store):
    snapshot = Snapshot.open(store)
    catalog = snapshot.catalog
    origins = {
        key: snapshot.origins(*key.rpartition("/")[::2]).tolist()
        for key, variable in catalog.variables()
        if variable.held
    }
    arrays = {
        path: (
            replace(entry, pages=(), page_rows=0),
            sum(page.virtual_bytes for page in entry.pages),
        )
        for path, entry in catalog.arrays.items()
    }
    totals = catalog.file_count, catalog.source_bytes
    return catalog.groups, arrays, catalog.group_documents, catalog.notes, totals, origins


def assert_as_fresh(store, source):
    held = catalog_of(store)
    with tempfile.TemporaryDirectory() as folder, small_pages(10**9):
        fresh = Path(folder, "fresh")
        vstore.build(source, fresh, jobs=1, **held.options)
        assert not catalog_of(fresh).outline
        assert _decisions(store) == _decisions(fresh)
        for opened in (vstore.open_dataset, open_plain):
            xr.testing.assert_identical(opened(store).load(), opened(fresh).load())
