"""Files that are used in place, from the system's cache."""

import os

import pytest
from msgspec.structs import replace

from vstore.builder.sources.mapped import mapped_view
from vstore.storage import files
from vstore.storage.location import Location


@pytest.fixture
def file(tmp_path):
    (tmp_path / "a").write_bytes(b"0123456789")
    root = Location.parse(tmp_path)
    fingerprint = replace(files.fingerprint_of(root, "a"), ctime_ns=0)
    with mapped_view(root, fingerprint) as view:
        if view is None:
            pytest.skip("this file system does not say what it has in memory")
    return root, fingerprint


def test_it_gives_the_bytes_and_leaves_nothing_open(file):
    before = os.listdir("/proc/self/fd")
    with mapped_view(*file) as view:
        assert (view.size, view.read(8, 5)) == (10, b"89")
    assert os.listdir("/proc/self/fd") == before


def test_a_part_may_outlive_the_view(file):
    with mapped_view(*file) as view:
        part = view.buffer(2, 3)
    assert bytes(part) == b"234"


@pytest.mark.parametrize("change", [{"size": 11}, {"size": 0}, {"path": "b"}, {"ctime_ns": 2**62}])
def test_shorter_empty_vanished_and_new_files_are_left_to_plain_reads(change, file):
    root, fingerprint = file
    with mapped_view(root, replace(fingerprint, **change)) as view:
        assert view is None
