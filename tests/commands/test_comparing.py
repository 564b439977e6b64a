"""`verify` and `relocate` on a store that has no hashes of its files, and touched files."""

import hashlib
import multiprocessing
import re
import shutil

import pytest
from support.bucket import serve_bucket
from support.files import rain_file
from support.oracle import assert_exact, same, truth
from support.processes import cli, cli_json

import vstore
from vstore.commands import comparing
from vstore.schema.values import Fingerprint
from vstore.storage import files
from vstore.storage.remote import etags


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bucket")
    with serve_bucket(folder) as bucket:
        yield folder, bucket


@pytest.fixture
def indexed(served, store, tmp_path):
    """Builds from the bucket, and gives the folder behind the URL and a local copy of it."""
    folder, bucket = served

    def build(**behaviour):
        bucket.reset()
        bucket.set(**behaviour)
        for day in range(2):
            rain_file(folder / tmp_path.name, day)
        vstore.build(f"s3://bucket/{tmp_path.name}", store, tag="first")
        return folder / tmp_path.name, shutil.copytree(folder / tmp_path.name, tmp_path / "copy")

    return build


def damage(file):
    """Other content, with the same size and modification time."""
    content = bytearray(file.read_bytes())
    content[-1] ^= 1
    other = file.with_name("other")
    other.write_bytes(content)
    shutil.copystat(file, other)
    other.replace(file)


def test_etags_vouch_for_objects_without_a_download(indexed, served, store):
    original, _ = indexed()
    moved = shutil.copytree(original, original.with_name("moved"))
    served[1].reset()
    assert "Compared 2 files by size and ETag." in cli("verify", store).stdout
    assert served[1].bytes_sent == 0
    assert cli_json("relocate", store, "s3://bucket/moved")["compared"] == {comparing.BY_ETAG: 2}
    damage(moved / "rain_001.nc")
    assert cli_json("verify", store, status=1)["changed"] == ["rain_001.nc"]


def test_a_download_is_recognised_by_its_md5(indexed, store):
    original, copy = indexed()
    shutil.rmtree(original)
    same(vstore.Reader(store, source_root=copy).read()["RR"], truth(copy))
    damage(copy / "rain_000.nc")
    with pytest.raises(vstore.SourceError, match="rain_000"):
        vstore.Reader(store, source_root=copy).read()
    assert "rain_000.nc" in cli("relocate", store, copy, status=1).stderr
    damage(copy / "rain_000.nc")
    assert cli_json("relocate", store, copy)["compared"] == {comparing.BY_MD5: 2}
    assert_exact(store, copy)


def test_other_etags_need_the_originals(indexed, store, tmp_path):
    original, copy = indexed(opaque_etags=True)
    twin = shutil.copytree(original, original.with_name("twin"))
    damage(twin / "rain_001.nc")
    problems = cli_json("relocate", store, "s3://bucket/twin", status=1)["problems"]
    assert [(p["file"], p["cause"]) for p in problems] == [
        ("rain_001.nc", "Files differ at the new place")
    ]
    aside = original.rename(tmp_path / "aside")
    assert len(cli_json("verify", store, "--source-root", copy, status=1)["unproven"]) == 2
    assert "cannot be shown" in cli("relocate", store, copy, status=1).stderr
    aside.rename(original)
    done = cli_json("relocate", store, copy)
    assert done["compared"] == {comparing.BY_ORIGINAL: 2}
    assert_exact(store, copy)
    (origin,) = re.findall(r"tags \(first\).*source_root='(.*)'", done["notes"][0])
    same(vstore.Reader(store, ref="first", source_root=origin).read()["RR"], truth(copy))


@pytest.mark.parametrize("size", [16 << 20, (16 << 20) + 1])
def test_the_etag_of_an_upload_in_parts(size):
    data, part = (bytes(range(251)) * (size // 250))[:size], 8 << 20
    sums = [hashlib.md5(data[at : at + part]).digest() for at in range(0, size, part)]
    indexed = Fingerprint(
        "a", size, etag=f'"{hashlib.md5(b"".join(sums)).hexdigest()}-{len(sums)}"'
    )
    for content in (data, data[:-1] + b"\xff"):
        check = etags.Check(indexed)
        for at in range(0, size, 3_000_000):
            check.update(memoryview(content)[at : at + 3_000_000])
        assert check.matches() == (content is data)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_after_a_chmod_files_are_hashed_once_with_one_warning(source, built, monkeypatch, caplog):
    for file in source.iterdir():
        file.chmod(0o400)
    assert len(cli_json("verify", built)["touched"]) == 3
    reader = vstore.Reader(built, cache_bytes=0)
    reader.read(None, "2010-01-03")
    assert caplog.text.count("run `vstore build`") == 1
    worker = multiprocessing.get_context("fork").Process(target=reader.read)
    worker.start()
    worker.join(60)
    monkeypatch.setattr(files.ByteSource, "digest", None)
    same(reader.read()["RR"], truth(source))
    monkeypatch.undo()
    vstore.build(source, built)
    assert cli_json("verify", built)["touched"] == []
