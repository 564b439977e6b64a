"""The three ways with chunks that do not fit."""

import pickle

import numpy as np
import pytest
import xarray as xr
from icechunk import ChunkType
from support.files import cube, deflated
from support.oracle import assert_exact, open_plain, plain_session, same, truth

import vstore
from vstore.builder.plan import misfits


def packed_files(source, numbers):
    for n in numbers:
        attrs = {"scale_factor": 0.01 + n / 1000, "add_offset": 250.0 + n, "_FillValue": 9}
        cube(
            source / f"{n:04}.nc",
            np.arange(3) + 3 * n,
            dtype="i2",
            attrs=attrs,
            create=deflated(2, 2, 5),
        )


def test_copy_rewrites_only_the_chunks_that_do_not_fit(source, store):
    for n in range(3):
        cube(source / f"{n}.nc", [2 * n, 2 * n + 1], create=deflated(1, 4, 5, shuffle=n != 1))
    report = vstore.build(source, store, misfits="copy")
    kinds = [plain_session(store).chunk_type("/v", (row, 0, 0)) for row in range(6)]
    assert [kind == ChunkType.virtual for kind in kinds] == [True, True, False, False, True, True]
    assert "compression differs" in str(report)
    assert_exact(store, source)


def test_segments_copy_nothing_and_hide_from_plain_readers(source, store):
    packed_files(source, range(4))
    report = vstore.build(source, store, misfits="segment")
    assert report.copied_bytes == 0
    assert "4 segments: the packing differs" in str(report)
    assert "v" not in open_plain(store)
    assert set(open_plain(store, "_segments/20100101T0300").variables) == {"v", "time", "y", "x"}
    assert_exact(store, source)


def test_a_time_chunk_that_does_not_divide_needs_no_copy(source, store):
    for start, days in [(0, 31), (31, 28), (59, 31)]:
        cube(source / f"{start}.nc", np.arange(days) + start, create=deflated(10, 4, 5))
    assert vstore.build(source, store, misfits="segment").copied_bytes == 0
    expected = truth(source, "v")
    same(vstore.Reader(store).windows(12)[25]["v"], expected[25:37])
    lazy = vstore.open_dataset(store, chunks={}).v
    assert lazy.chunks[0] == (10, 10, 10, 1, 10, 10, 8, 10, 10, 10, 1)
    same(lazy, expected)


def test_auto_segments_past_its_limit_and_says_why(source, store, monkeypatch):
    packed_files(source, range(3))
    assert "copied: the packing differs" in str(vstore.build(source, store))
    monkeypatch.setattr(misfits, "AUTO_COPY_BYTES", 10)
    monkeypatch.setattr(misfits, "AUTO_COPY_SHARE", 0)
    packed_files(source, [3])
    assert "would pass the limit" in str(vstore.build(source, store))
    assert_exact(store, source)
    vstore.build(source, store, misfits="copy")
    assert "v" in open_plain(store)
    assert_exact(store, source)


def test_a_dry_run_foresees_the_build(source, store):
    packed_files(source, range(3))
    for mode in ("copy", "segment"):
        foreseen = vstore.build(source, store, misfits=mode, dry_run=True)
        done = vstore.build(source, store, misfits=mode)
        assert (foreseen.virtual_bytes, foreseen.times) == (done.virtual_bytes, done.times)
        assert bool(foreseen.copied_bytes) == bool(done.copied_bytes) == (mode == "copy")


def test_segments_have_no_raw_form(source, store):
    packed_files(source, range(2))
    vstore.build(source, store, misfits="segment")
    with pytest.raises(vstore.VstoreError, match="no one raw form"):
        xr.open_dataset(store, engine="vstore", mask_and_scale=False)


def test_many_segments_open_lazily_and_pickle_small(source, store):
    packed_files(source, range(60))
    vstore.build(source, store, misfits="segment")
    expected = truth(source, "v")[100:110]
    (source / "0000.nc").unlink()
    reader = vstore.Reader(store)
    assert len(pickle.dumps(reader)) < 2000
    same(reader.windows(10)[100]["v"], expected)
    same(vstore.open_dataset(store).v[100:110], expected)
