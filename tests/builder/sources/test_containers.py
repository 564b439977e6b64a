"""Files inside plain tars, and compressed files of one field."""

import bz2
import gzip
import io
import os
import shutil
import tarfile
import zipfile
from datetime import timedelta

import h5py
import numpy as np
import pytest
from support.files import Var, cube, noise, rain_file, write
from support.oracle import assert_exact, open_plain, same
from support.processes import cli, cli_json
from support.radar import BYTE_CODES, NOON, knmi, odim, radolan
from support.tars import by_name, tar_bytes, values_of, write_tar

import vstore


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    folder = tmp_path_factory.mktemp("days")
    return [rain_file(folder, day, steps=3) for day in range(4)]


def problems(source, store, **options):
    with pytest.raises(vstore.BuildError) as refusal:
        vstore.build(source, store, **options)
    return {problem.file: problem.found for problem in refusal.value.problems}


def counts(hour):
    return np.random.default_rng(hour).integers(0, 4000, (6, 5)).astype("u2")


def composite(hour):
    return radolan(counts(hour), NOON + timedelta(hours=hour), exponent=0)


def assert_composites(store, hours):
    expected = np.stack([counts(hour) for hour in hours])
    np.testing.assert_array_equal(vstore.Reader(store).read()["RW"], expected)
    np.testing.assert_array_equal(open_plain(store).RW, expected)


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_netcdf_members_are_referenced_beside_plain_files(format, days, source, store):
    members = {
        f"./{'deep/' * 25}a": days[0],
        "inner.tar": tar_bytes({"b ä.nc": days[1]}),
        "README": b"text",
        "._c.nc": b"resource fork",
        "c.nc": days[2],
    }
    tar = write_tar(source / "no_suffix", members, format=format)
    shutil.copy(days[3], source)
    report = vstore.build(source, store)
    assert (report.files, report.passed_over, report.copied_bytes) == (4, 2, 0)
    assert report.source_bytes == tar.stat().st_size + days[3].stat().st_size
    assert_exact(store, days)


def test_netcdf3_a_large_grid_and_copies_from_members(source, store, tmp_path):
    large = {"lat": Var(("y", "x"), noise("lat", (400, 400), "f8"))}
    files = [
        cube(tmp_path / f"{n}.nc", [n], shape=(400, 400), extra=large, format=format)
        for n, format in enumerate(["NETCDF3_CLASSIC", "NETCDF3_64BIT_DATA", "NETCDF4"])
    ]
    write_tar(source / "all.tar", by_name(files))
    assert vstore.build(source / "all.tar", store, misfits="copy").copied_bytes
    assert_exact(store, files)
    assert cli_json("verify", store, "--deep")["new"] == []


def test_the_time_comes_from_the_members_name(source, store, tmp_path):
    field = write(tmp_path / "f.nc", {"v": Var(("y", "x"), noise(0, (4, 5)))}, unlimited=None)
    with tarfile.open(source / "19990101.tar", "w") as archive:
        archive.add(field, "v_20200101.nc")
        os.link(field, tmp_path / "link.nc")
        archive.add(field, "v_20200102.nc")
        archive.add(tmp_path / "link.nc", "v_20200103.nc")
        assert archive.getmember("v_20200103.nc").islnk()
    vstore.build(source, store, time_from_name="%Y%m%d")
    window = vstore.Reader(store).read()
    assert window.times.astype("M8[D]").astype(str).tolist() == [f"2020-01-0{n}" for n in (1, 2, 3)]
    same(window["v"], np.stack([noise(0, (4, 5))] * 3))


def test_a_repeated_name_means_its_last_member(days, source, store):
    write_tar(source / "a.tar", [("a.nc", days[0]), ("a.nc", days[1])])
    vstore.build(source, store)
    assert_exact(store, [days[1]])


def test_globs_reach_into_tars_also_in_an_update(days, source, store):
    write_tar(source / "2010/a.tar", {"old/a.nc": days[0], "b.nc": days[1], "c.h5": days[2]})
    (source / "2009").mkdir()
    (source / "2009/broken.tar").write_bytes(b"junk")
    vstore.build(source, store, include="2010/**/*.nc", exclude="old")
    assert_exact(store, [days[1]])
    report = vstore.build(source, store, include="2010/a.tar")
    assert (report.changes, report.scanned) == ({"added": 1}, 1)
    assert vstore.build(source, store, exclude="b.nc").changes == {"added": 1, "removed": 1}
    same(vstore.Reader(store).read()["RR"], values_of([days[0], days[2]], "RR"))


def test_a_replaced_tar_costs_only_the_members_that_changed(days, source, store, tmp_path):
    tar = write_tar(source / "a.tar", by_name(days[:2]))
    vstore.build(source, store)
    cli("stats", store)
    assert not vstore.build(source, store).committed
    other = rain_file(tmp_path, 1, steps=3, version=1)
    write_tar(tar, by_name([days[0], other, days[2]]))
    with pytest.raises(vstore.SourceError, match="changed"):
        vstore.Reader(store).read()
    report = vstore.build(source, store)
    assert (report.scanned, report.changes) == (2, {"restamped": 1, "replaced": 1, "added": 1})
    assert_exact(store, [days[0], other, days[2]])

    cli("stats", store)
    write_tar(tar, by_name([days[2], other]))
    assert problems(source, store) == {"a.tar/rain_000.nc": "missing from SOURCE"}
    vstore.build(source, store, prune=True)
    assert_exact(store, [other, days[2]])
    assert vstore.Reader(store).stats()["RR"].max == np.nanmax(values_of([other, days[2]], "RR"))


def test_a_tar_moves(days, source, store, tmp_path):
    write_tar(source / "a.tar", by_name(days))
    vstore.build(source, store)
    shutil.copytree(source, tmp_path / "moved")
    shutil.rmtree(source)
    cli("relocate", store, tmp_path / "moved")
    assert_exact(store, days)
    assert not vstore.build(tmp_path / "moved", store).committed


def test_problems_name_the_member_and_the_other_scans_are_kept(days, source, store):
    members = {"a.nc": days[0], "cut.nc": days[1].read_bytes()[:-200], "z.nc": days[2]}
    write_tar(source / "a.tar", members)
    assert list(problems(source, store)) == ["a.tar/cut.nc"]
    assert list(problems(source, store)) == ["a.tar/cut.nc"]
    assert vstore.build(source, store, exclude="cut.nc").scanned == 0
    assert_exact(store, [days[0], days[2]])


def second_header(content):
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        return archive.getmembers()[1].offset


DAMAGED_TARS = {
    "cut_in_a_member": lambda tar, at: tar[: at + 2000],
    "cut_in_a_header": lambda tar, at: tar[: at + 100],
    "cut_between_members": lambda tar, at: tar[:at],
    "altered_header": lambda tar, at: tar[:at] + b"junk" + tar[at + 4 :],
    "zeroed_header": lambda tar, at: tar[:at] + bytes(512) + tar[at + 512 :],
    "two_joined": lambda tar, at: tar + tar,
}


@pytest.mark.parametrize("damage", DAMAGED_TARS)
def test_a_damaged_tar_never_passes_for_a_shorter_one(damage, days, source, store):
    content = tar_bytes(by_name(days))
    (source / "a.tar").write_bytes(DAMAGED_TARS[damage](content, second_header(content)))
    assert "truncated or damaged" in problems(source, store)["a.tar"]


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress])
def test_compressed_fields_alone_and_in_a_tar(compress, source, store):
    (source / "0-bin").write_bytes(compress(composite(0)))
    (source / "notes.txt.gz").write_bytes(compress(b"text"))
    write_tar(source / "a.tar", {f"{hour}.gz": compress(composite(hour)) for hour in (1, 2)})
    report = vstore.build(source, store)
    assert (report.files, report.passed_over, report.copied_bytes) == (3, 1, 0)
    assert_composites(store, range(3))
    (source / "3-bin").write_bytes(composite(3))
    vstore.build(source, store)
    assert_composites(store, range(4))


def grib_field(path, hour):
    grib = pytest.importorskip("support.grib")
    path.write_bytes(grib.message(levels(hour).astype(float), run=hour))
    return levels(hour)


def levels(hour):
    return counts(hour).astype("u1") % 200 + 1


def radolan_field(path, hour):
    path.write_bytes(composite(hour))
    return counts(hour)


def odim_field(path, hour):
    layers = {"dataset1/data1": (levels(hour), BYTE_CODES | {"quantity": "DBZH"})}
    odim(path, layers, NOON + timedelta(hours=hour))
    return levels(hour) / 2 - 32


def knmi_field(path, hour):
    knmi(path, [("REFLECTIVITY_[DBZ]", levels(hour))], NOON + timedelta(hours=hour))
    return levels(hour) / 2 - 32


def gzipped(write_field):
    def gzipped_field(path, hour):
        values = write_field(path, hour)
        path.write_bytes(gzip.compress(path.read_bytes()))
        return values

    return gzipped_field


FIELDS = {
    "grib": grib_field,
    "radolan": radolan_field,
    "odim": odim_field,
    "knmi": knmi_field,
    "gzipped_grib": gzipped(grib_field),
    "gzipped_radolan": gzipped(radolan_field),
}


@pytest.mark.parametrize("kind", FIELDS)
def test_each_format_in_a_tar_is_updated_moved_and_verified(kind, source, store, tmp_path):
    files = [tmp_path / f"field_{hour}" for hour in range(3)]
    expected = np.stack([FIELDS[kind](file, hour) for hour, file in enumerate(files)])
    write_tar(source / "a.tar", by_name(files[1:2]))
    shutil.copy(files[2], source)
    vstore.build(source, store)
    write_tar(source / "a.tar", by_name(files[:2]))
    report = vstore.build(source, store)
    assert (report.changes, report.copied_bytes) == ({"added": 1, "restamped": 1}, 0)
    moved = source.rename(tmp_path / "moved")
    cli("relocate", store, moved)
    reader = vstore.Reader(store)
    name = reader.variables[0]
    same(reader.read()[name], expected)
    same(open_plain(store)[name], expected)
    assert cli_json("verify", store, "--deep")["ok"]
    write_tar(moved / "a.tar", by_name(files[1::-1]))
    assert cli_json("verify", store, status=1)["changed"] == ["a.tar"]


@pytest.mark.usefixtures("own_workers")
def test_a_missing_extra_names_the_member_and_the_command(source, store, tmp_path, monkeypatch):
    gzipped(grib_field)(tmp_path / "field", 0)
    write_tar(source / "a.tar", {"field": tmp_path / "field"})
    (tmp_path / "eccodes.py").write_text("raise ModuleNotFoundError(__name__)")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(vstore.MissingExtraError, match=r"a\.tar/field.*pip install '\.\[grib\]'"):
        vstore.build(source, store, jobs=1)
    assert not store.exists()


def test_damaged_compressed_files_are_named(source, store):
    whole = gzip.compress(composite(0))
    damaged = {
        "cut.gz": (whole[:-6], "truncated"),
        "head.gz": (whole[:9], "truncated"),
        "checksum.gz": (whole[:-8] + b"1234" + whole[-4:], "damaged"),
        "joined.gz": (whole + gzip.compress(composite(1)), "more after"),
        "two.gz": (gzip.compress(composite(0) + composite(1)), ""),
    }
    for name, (content, _) in damaged.items():
        (source / name).write_bytes(content)
    found = problems(source, store)
    assert found.keys() == damaged.keys()
    assert all(words in found[name] for name, (_, words) in damaged.items())


def test_gzipped_bulletins_in_a_tar(source, store):
    grib = pytest.importorskip("support.grib")
    first, second = (grib.message(grib.cells(n), lead=n) for n in range(2))
    bulletin = b"****0000012345****\nHTRA50 KWBC 010000\r\r\n"
    write_tar(source / "a.tar", {"0": gzip.compress(bulletin + first), "1": gzip.compress(second)})
    (source / "a.tar.idx").write_bytes(first)
    vstore.build(source, store)
    fields = grib.decoded(grib.write(store.parent / "plain", first, second))
    expected = [field.values for field in fields]
    same(vstore.Reader(store).read()["t"].reshape(2, -1), np.stack(expected))


def zipped(content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("data.nc", content)
    return buffer.getvalue()


PACKINGS = {
    "a zip archive": zipped,
    "gzipped NetCDF or HDF5": gzip.compress,
    "a gzipped tar": lambda content: gzip.compress(tar_bytes({"a.nc": content})),
    "a bzip2-packed tar": lambda content: bz2.compress(tar_bytes({"a.nc": content})),
}


@pytest.mark.parametrize("packing", PACKINGS)
def test_what_must_be_unpacked_is_named(packing, days, source, store):
    content = PACKINGS[packing](days[0].read_bytes())
    (source / "download").write_bytes(content)
    write_tar(source / "a.tar", {"month": content})
    assert problems(source, store) == {"download": packing, "a.tar/month": packing}
    (source / "a.nc").write_bytes(content)
    assert problems(source, store) == {"a.nc": packing}
    shutil.copy(days[0], source / "a.nc")
    assert any(f"download ({packing})" in note for note in vstore.build(source, store).notes)


def test_a_user_block_is_no_tar_and_is_found_without_a_suffix(source, store):
    with h5py.File(source / "member", "w", userblock_size=2048) as file:
        file["v"] = noise(0, (4, 5))
    write_tar(source / "a.tar", {"r_20200102": source / "member"})
    (source / "member").rename(source / "r_20200101")
    vstore.build(source, store, time_from_name="%Y%m%d")
    same(open_plain(store).v, np.stack([noise(0, (4, 5))] * 2))
