"""Odd names of files and folders: they build, or are named as the cause."""

import os

import pytest
from support.files import cube
from support.oracle import open_plain, same
from support.processes import cli
from support.tars import values_of, write_tar

import vstore

USABLE = ["back\\slash", "quote\"'", "[a]*?", " spaced ", "%2F#&=+;", "日本\u2028", "-dash", "a..b"]
UNUSABLE = ["caf\udce9", "new\nline", "tab\t", "\x1b[2J"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("named")
    return [cube(folder / f"{hour:02}.nc", [hour]) for hour in range(len(USABLE))]


def place(file, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(file.read_bytes())


def assert_holds(store, files):
    same(vstore.Reader(store).read()["v"], values_of(files, "v"))
    same(open_plain(store).v, values_of(files, "v"))


def test_usable_names(files, source, store):
    for file, name in zip(files, USABLE, strict=True):
        place(file, source / name / f"{name}.nc")
    vstore.build(source, store)
    assert_holds(store, files)
    assert vstore.build(source, store, exclude="back\\slash.nc").changes == {"removed": 1}


@pytest.mark.parametrize("name", USABLE[:6])
def test_usable_names_of_the_source(name, files, tmp_path, store):
    place(files[0], tmp_path / name / "a.nc")
    vstore.build(tmp_path / name, store)
    assert not vstore.build(tmp_path / name, store).committed
    assert_holds(store, files[:1])


@pytest.mark.parametrize("name", UNUSABLE)
def test_unusable_names_are_the_cause(name, files, source, store):
    place(files[0], source / name / "a.nc")
    place(files[1], source / f"{name}.nc")
    for given in (source, source / name, source / f"{name}.nc", source / name / "*.nc"):
        for flags in ([], ["--dry-run"], ["--json"]):
            done = cli("build", given, store, *flags, status=1)
            said = done.stdout + done.stderr
            assert "control characters or bytes that are not UTF-8" in said
            assert "\x1b" not in said
            said.encode()
    os.symlink(source / name, source.parent / "link")
    vstore.build(source.parent / "link", store)
    assert_holds(store, files[:1])


def test_unusable_names_can_be_left_out_or_be_members(files, source, store):
    place(files[5], source / "caf\udce9.nc")
    (source / "notes\udce9\n.txt").write_text("text")
    write_tar(source / "a.tar", dict(zip(UNUSABLE, files, strict=False)))
    vstore.build(source, store, exclude="caf?.nc")
    assert_holds(store, files[:4])
