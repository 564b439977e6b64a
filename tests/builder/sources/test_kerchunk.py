"""Kerchunk references in forms that other tools write, and damaged ones."""

import json
import pickle
import zlib
from urllib.parse import quote

import numcodecs
import numpy as np
import pytest
from fsspec.implementations.reference import LazyReferenceMapper
from numpy.testing import assert_array_equal
from support.bucket import serve_bucket
from support.processes import cli

import vstore

VALUES = np.arange(12, dtype="<f4").reshape(4, 3)


def array(name, dims, shape, chunks, dtype, attrs=None, **more):
    metadata = {"zarr_format": 2, "order": "C", "fill_value": None, "compressor": None}
    metadata |= {"filters": None, "shape": shape, "chunks": chunks, "dtype": dtype} | more
    attrs = {"_ARRAY_DIMENSIONS": dims} | (attrs or {})
    return {f"{name}/.zarray": json.dumps(metadata), f"{name}/.zattrs": json.dumps(attrs)}


def steps(url, name="v", separator="."):
    return {f"{name}/{i}{separator}0": [url, 32 + 12 * i, 12] for i in range(4)}


def frame(url, **metadata):
    """The time and the metadata of `v`, for the file that `data` writes."""
    time = array("time", ["time"], [4], [4], "<i8", {"units": "days since 2000-01-01"})
    v = array("v", ["time", "x"], **{"shape": [4, 3], "chunks": [1, 3], "dtype": "<f4"} | metadata)
    return {".zgroup": '{"zarr_format": 2}', "time/0": [url, 0, 32]} | time | v


@pytest.fixture
def data(source):
    source.mkdir(exist_ok=True)
    (source / "a.bin").write_bytes(np.arange(4, dtype="<i8").tobytes() + VALUES.tobytes())
    return str(source / "a.bin")


def saved(folder, refs, **more):
    (folder / "refs.json").write_text(json.dumps({"version": 1, "refs": refs, **more}))
    return folder / "refs.json"


def values(store, name="v"):
    return vstore.Reader(store, [name]).read()[name]


def test_templates_and_gen_entries(data, source, store, tmp_path):
    rule = {"key": "v/{{i}}.0", "url": "{{file(n='a')}}", "offset": "{{32 + i * 12}}", "length": 12}
    rules = [rule | {"dimensions": {"i": i}} for i in ({"stop": 4, "step": 2}, [1, 3])]
    templates = {"u": data, "file": f"{source}/{{{{n}}}}.bin"}
    report = vstore.build(saved(tmp_path, frame("{{u}}"), gen=rules, templates=templates), store)
    assert not report.copied_bytes
    assert_array_equal(values(store), VALUES)


def test_the_chunks_come_from_virtualizarrs_parser(data, store, tmp_path, monkeypatch):
    def failing(*_):
        raise RuntimeError("a parser that always fails")

    monkeypatch.setattr("virtualizarr.parsers.KerchunkJSONParser.__call__", failing)
    with pytest.raises(vstore.BuildError, match="always fails"):
        vstore.build(saved(tmp_path, frame(data) | steps(data)), store)


def test_references_that_hold_all_their_values(store, tmp_path):
    with pytest.raises(vstore.BuildError, match="all its chunks are inline"):
        vstore.build(saved(tmp_path, frame("") | {"time/0": "\0" * 32}), store)


def test_forms_of_zarr_2(data, store, tmp_path):
    words = np.array(["a", "bc", "ä", ""], object)
    refs = frame(data, dimension_separator="/") | steps(data, separator="/")
    refs |= array("turned", ["time", "x"], [4, 3], [4, 3], "<f4", order="F")
    refs |= array("words", ["time"], [4], [4], "|O", filters=[{"id": "json2"}])
    refs |= array("big", ["time", "x"], [4, 3], [4, 3], ">f4", compressor={"id": "zlib"})
    refs |= {"turned/0.0": [data, 32, 48], "words/0": numcodecs.JSON().encode(words).decode()}
    refs["big/0.0"] = [str(whole := tmp_path / "whole.bin")]
    whole.write_bytes(zlib.compress(VALUES.astype(">f4").tobytes()))
    vstore.build(saved(tmp_path, refs), store)
    dataset = vstore.open_dataset(store)
    assert_array_equal(dataset.v, VALUES)
    assert_array_equal(dataset.big, VALUES)
    assert_array_equal(dataset.turned, VALUES.reshape(3, 4).T)
    assert dataset.words.values.tolist() == words.tolist()


@pytest.mark.parametrize(
    ("entry", "metadata", "words"),
    [
        ({"v/1.0": (-12, 12)}, {}, "offset -12"),
        ({"v/1.0": (32, -1)}, {}, "length -1"),
        ({"v/1.0": (32, 8)}, {}, "8 bytes, not 12"),
        ({"v/1.0": (72, 12)}, {}, "ends after its file"),
        ({"v/1": (32, 12)}, {}, "no chunk"),
        ({}, {"chunks": [0, 3]}, "chunks of"),
        ({}, {"shape": [4, -3]}, "chunks of"),
    ],
)
def test_impossible_references(entry, metadata, words, data, store, tmp_path):
    refs = frame(data, **metadata) | steps(data) | {k: [data, *v] for k, v in entry.items()}
    with pytest.raises(vstore.VstoreError, match=words):
        vstore.build(saved(tmp_path, refs), store)
    assert not store.exists()


def test_a_pickle_is_never_decoded(data, store, tmp_path, monkeypatch):
    (other := tmp_path / "p.bin").write_bytes(pickle.dumps(np.array(list("abcd"), object)))
    refs = frame(data) | steps(data) | {"p/0": [str(other)]}
    refs |= array("p", ["time"], [4], [4], "|O", filters=[{"id": "pickle"}])
    monkeypatch.setattr(numcodecs.Pickle, "decode", lambda *_: pytest.fail("it was decoded"))
    with pytest.raises(vstore.VstoreError, match="pickled"):
        vstore.build(saved(tmp_path, refs), store)
    vstore.build(tmp_path / "refs.json", store, variables=["v"])
    assert_array_equal(values(store), VALUES)


@pytest.mark.parametrize("harm", ["lost", "cut", "folder lost"])
def test_a_harmed_parquet_part_is_refused_by_name(harm, data, store, tmp_path):
    refs = frame(data) | array("w", ["time", "x"], [4, 3], [1, 3], "<f4")
    mapper = LazyReferenceMapper.create(str(out := tmp_path / "refs.parq"), record_size=2)
    for key, value in (refs | steps(data) | steps(data, "w")).items():
        if key != "time/0" and key != "v/3.0":
            mapper[key] = value
    mapper["time/0"] = refs["time/0"]
    mapper.flush()
    part = out / "w/refs.1.parq"
    if harm == "cut":
        part.write_bytes(part.read_bytes()[:-20])
    else:
        (part if harm == "lost" else part.parent).rename(tmp_path / "elsewhere")
    with pytest.raises(vstore.VstoreError, match=r"w/refs\.\d\.parq"):
        vstore.build(out, store)
    vstore.build(out, store, variables=["v"])
    assert_array_equal(values(store), [*VALUES[:3], [np.nan] * 3])


@pytest.mark.parametrize("url", ["source/a.bin", "../source/a.bin"])
def test_relative_paths_from_the_working_folder_or_the_references(
    url, data, store, tmp_path, monkeypatch
):
    (folder := tmp_path / "deep").mkdir()
    references = saved(folder, frame(url) | steps(url))
    monkeypatch.chdir(tmp_path)
    vstore.build(references, store)
    assert_array_equal(values(store), VALUES)
    monkeypatch.chdir("/")
    assert not vstore.build(references, store).committed
    cli("verify", store, "--deep")


def test_references_into_a_bucket_that_is_read_anonymously(data, store, tmp_path):
    url = "s3://bucket/source/a.bin"
    references = saved(tmp_path, frame(url) | steps(url))
    with serve_bucket(tmp_path) as bucket:
        bucket.set(key_ids=[""])
        with pytest.raises(vstore.VstoreError):
            vstore.build(references, store)
        vstore.build(f"{references}?anonymous=true&endpoint={quote(bucket.endpoint)}", store)
        assert not vstore.build(references, store).committed
        assert_array_equal(values(store), VALUES)
