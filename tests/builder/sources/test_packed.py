"""Packed GRIB of several fields, and zips."""

import bz2
import gzip
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.files import rain_file
from support.oracle import assert_exact
from support.processes import cli
from support.tars import write_zip

import vstore
from vstore.builder.sources.containers import packed as containers
from vstore.builder.sources.containers import zip as zip_file
from vstore.builder.sources.view import View
from vstore.codecs.grib import packed
from vstore.schema.records import UnfitFileError

grib = pytest.importorskip("support.grib")
PACK = {"gzip": gzip.compress, "bz2": lambda data: bz2.compress(data, 1)}


@cache
def field(seed, rows=4):
    return grib.message(grib.cells(seed, (rows, 100)), lead=seed)


def chunks(packing, data):
    view = View.of_bytes(data)
    compression = containers.compression_of(view)
    assert compression.codec == packing
    spans = containers.grib_chunks(view, containers.inflated(view, compression), compression)
    return [data[offset : offset + length] for offset, length in spans.values()]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    packing=st.sampled_from(list(PACK)),
    fields=st.lists(
        st.tuples(st.integers(0, 3), st.sampled_from([2, 90])), min_size=1, max_size=30
    ),
    between=st.sampled_from([b"", b"\0" * 7, b"YTPA98 KWBC\r\r\n"]),
    cut=st.sampled_from([0, 0.4]),
    order=st.randoms(use_true_random=False),
)
def test_each_chunk_gives_its_own_field_in_any_order(packing, fields, between, cut, order):
    messages = [field(*own) for own in fields]
    content = b"".join(between + message for message in messages) + between
    at = int(len(content) * cut)
    data = b"".join(PACK[packing](part) for part in (content[:at], content[at:]) if part)
    pairs = list(zip(chunks(packing, data), messages, strict=True))
    order.shuffle(pairs)
    assert all(packed.unpack_field(packing, chunk)[1] == message for chunk, message in pairs)


@pytest.mark.parametrize(("count", "rows"), [(99, 2), (250, 20)])
@pytest.mark.parametrize("step", [1, -1])
def test_many_fields_are_unpacked_once(count, rows, step, monkeypatch):
    plain = field(step + 1, rows)
    messages = [plain[:-6] + n.to_bytes(2) + plain[-4:] for n in range(count)]
    found, made, new = chunks("bz2", PACK["bz2"](b"".join(messages))), [], bz2.BZ2Decompressor
    monkeypatch.setattr(bz2, "BZ2Decompressor", lambda: made.append(1) or new())
    assert [packed.unpack_field("bz2", chunk)[1] for chunk in found[::step]] == messages[::step]
    assert len(made) == 1


def test_too_many_fields_in_the_last_bzip2_block_are_refused():
    with pytest.raises(UnfitFileError, match="too many small fields"):
        chunks("bz2", bz2.compress(field(0) * 100))


@pytest.mark.parametrize("packing", PACK)
def test_a_chunk_that_ends_within_a_field_is_no_other_field(packing):
    second = chunks(packing, PACK[packing](field(0) + field(1) + field(2)))[1]
    with pytest.raises(ValueError, match=r"no GRIB field|cut short"):
        packed.unpack_field(packing, second[:-40])
    assert packed.unpack_field(packing, second)[1] == field(1)


@pytest.mark.parametrize("packing", PACK)
def test_threads_keep_apart_files_that_begin_alike(packing):
    parts, pairs = [field(0) + field(1), field(2), field(3)], []
    for own in (parts[:1], parts[:2], parts[::2], parts):
        content = b"".join(own)
        found = chunks(packing, b"".join(map(PACK[packing], own)))
        size = len(field(0))
        pairs += [(chunk, content[n * size :][:size]) for n, chunk in enumerate(found)]
    with ThreadPoolExecutor(4) as pool:
        for seed in range(20):
            packed._recent.reset()  # noqa: SLF001
            given, wanted = zip(*random.Random(seed).sample(pairs, len(pairs)), strict=True)
            found = pool.map(lambda chunk: packed.unpack_field(packing, chunk)[1], given)
            assert tuple(found) == wanted


@pytest.mark.parametrize("packing", PACK)
def test_files_of_one_field_are_not_kept(packing):
    files = [PACK[packing](field(seed, 90)) for seed in range(4)]
    packed._recent.reset()  # noqa: SLF001
    tracemalloc.start()
    try:
        for data in files:
            packed.unpack_field(packing, data)
        assert tracemalloc.get_traced_memory()[0] < len(field(0, 90))
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("packing", PACK)
def test_damage_in_a_later_stream_is_told_from_padding(packing):
    data = PACK[packing](field(0)) + PACK[packing](field(1))
    with pytest.raises(UnfitFileError, match="damaged"):
        chunks(packing, data[:-6] + bytes([data[-6] ^ 1]) + data[-5:])
    with pytest.raises(UnfitFileError, match="more after"):
        chunks(packing, data + bytes(512))


def test_a_huge_content_is_refused_without_being_kept(monkeypatch):
    monkeypatch.setattr(containers, "LARGEST_CONTENT", 1 << 26)
    monkeypatch.setattr(containers, "_KEPT_UNMEASURED", 1 << 20)
    zeros = gzip.compress(bytes(1 << 23), 1)
    small, huge = (View.of_bytes(gzip.compress(field(0)) + zeros * n) for n in (1, 9))
    compression = containers.compression_of(small)
    assert containers.inflated(small, compression).read(0, 1 << 24) == field(0) + bytes(1 << 23)
    tracemalloc.start()
    try:
        with pytest.raises(UnfitFileError, match="more than"):
            containers.inflated(huge, compression)
        assert tracemalloc.get_traced_memory()[1] < 1 << 25
    finally:
        tracemalloc.stop()


def test_stored_members_of_a_zip_are_read_in_place(source, store, tmp_path):
    days = [rain_file(tmp_path, day, steps=3) for day in range(2)]
    members = {"a/0.nc": days[0].read_bytes(), "a/one.nc": days[1].read_bytes(), "README": b"Hello"}
    whole = write_zip(source / "order.zip", members, ["README"])
    assert vstore.build(source, store).copied_bytes == 0
    assert_exact(store, days)
    cli("verify", store, "--deep")
    write_zip(source / "order.zip", members, ["a/one.nc"])
    with pytest.raises(vstore.BuildError, match=r"(?s)one\.nc +a compressed member.*unzip"):
        vstore.build(source, tmp_path / "other")
    (source / "order.zip").write_bytes(whole[:-100])
    with pytest.raises(vstore.BuildError, match="truncated"):
        vstore.build(source, tmp_path / "other")


def test_a_member_that_fails_its_crc_is_refused(source, store):
    members = {"a.grib2": field(0), "b.grib2": field(1)}
    data = bytearray(write_zip(source / "order.zip", members))
    data[data.index(field(1)) + len(field(1)) - 10] ^= 1
    (source / "order.zip").write_bytes(data)
    with pytest.raises(vstore.BuildError, match=r"order\.zip/b\.grib2 .*CRC"):
        vstore.build(source, store)
    vstore.build(source, store, exclude="**/b.grib2")
    with pytest.raises(vstore.BuildError, match="CRC"):
        vstore.build(source, store, exclude="**/other")


@settings(max_examples=150, deadline=None, derandomize=True)
@given(at=st.integers(0, 240), byte=st.integers(0, 255))
def test_a_damaged_zip_is_refused_or_stays_within_itself(tmp_path_factory, at, byte):
    data = bytearray(
        write_zip(tmp_path_factory.getbasetemp() / "z", {"a": b"x" * 20, "bc": b"y" * 20})
    )
    data[at % len(data)] = byte
    try:
        entries = list(zip_file.entries(View.of_bytes(data)))
    except UnfitFileError:
        return
    assert all(0 < entry.offset <= len(data) - entry.size for entry in entries)
