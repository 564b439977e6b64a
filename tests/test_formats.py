"""Stores of released formats must keep opening. The folders under formats/ are never rewritten."""

import shutil
from pathlib import Path

import pytest
from support.oracle import assert_exact, assert_matches, netcdf_files, same, truth
from support.processes import cli

import vstore

FORMATS = sorted((Path(__file__).parent / "formats").glob("v*"))


@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_a_released_store_opens_whole_and_can_be_updated(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "copy")
    source, store = tmp_path / "copy" / "source", tmp_path / "copy" / "store"
    files = netcdf_files(source)
    assert_matches(vstore.open_dataset(store, "first", source).load(), files)
    reader = vstore.Reader(store, source_root=source)
    same(reader.read()["packed"], truth(source, "packed"))
    assert reader.stats()["v"].max == truth(source, "v").max()
    cli("relocate", store, source)
    assert_exact(store, source)
    files[-1].unlink()
    assert vstore.build(source, store, prune=True).scanned == 0
    assert_exact(store, source)
