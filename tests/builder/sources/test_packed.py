"""Packed GRIB of several fields, zips, and the commands that unpack the rest."""

import bz2
import gzip
import lzma
import re
import shutil
import subprocess
import tracemalloc
import zipfile
from functools import cache

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from support.files import rain_file
from support.oracle import assert_exact, open_plain
from support.processes import cli
from support.tars import tar_bytes, write_tar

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
def test_ragged_files_of_leads_members_and_variables(packing, source, store, tmp_path):
    u, v = (grib.cells(seed, (5, 3, *grib.SHAPE)) for seed in range(2))

    def pack(leads, members=(2, 0, 1)):
        winds = (
            grib.joined(
                grib.message(u[lead, n], "u", lead=lead, member=n),
                grib.message(v[lead, n], "v", lead=lead, member=n),
            )
            for n in members
            for lead in leads
        )
        return PACK[packing](b"".join(winds))

    (source / "first").write_bytes(pack([1, 0, 3]))
    write_tar(source / "second.tar", {"a": pack([2], [0]), "b": pack([2], [1, 2])})
    assert vstore.build(source, store, forecasts=True).copied_bytes == 0
    (source / "third").write_bytes(pack([4]))
    vstore.build(source, store)
    cli("export", store, tmp_path / "copy", "--format", "zarr")
    for dataset in (
        vstore.open_dataset(store),
        open_plain(store),
        xr.open_zarr(tmp_path / "copy", consolidated=False),
    ):
        np.testing.assert_array_equal(dataset.u.squeeze(), u)
        np.testing.assert_array_equal(dataset.v.squeeze(), v)
    cli("verify", store, "--deep")
    cli("stats", store)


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


def write_zip(path, members, compressed=()):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            info = zipfile.ZipInfo(name)
            info.compress_type = zipfile.ZIP_DEFLATED if name in compressed else zipfile.ZIP_STORED
            with archive.open(info, "w", force_zip64=len(name) % 2 == 1) as member:
                member.write(content)
    return path.read_bytes()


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


@pytest.mark.parametrize("suffix", [".nc.gz", ".nc.xz", ".tar.gz", ".zip", ""])
def test_the_advised_command_runs(suffix, source, store, tmp_path):
    day = rain_file(tmp_path, 0, steps=3)
    path, content = source / f"-it's a $day {{0}}{suffix}", day.read_bytes()
    if suffix == ".zip":
        write_zip(path, {"a.nc": content}, ["a.nc"])
    else:
        content = tar_bytes({"a.nc": content}) if ".tar" in suffix else content
        path.write_bytes((lzma if ".xz" in suffix else gzip).compress(content))
    (problem,) = vstore.build(source, store, dry_run=True).problems
    command = re.search("`(.*)`", problem.way_out)[1]
    if not shutil.which(command.split()[0]):
        pytest.skip(f"{command.split()[0]} is not installed")
    subprocess.run(command, shell=True, check=True, timeout=20)
    vstore.build(source, store)
    assert_exact(store, [day])
