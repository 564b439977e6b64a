"""The adapter from a VirtualiZarr parser, and the views that it reads."""

import zlib

import numpy as np
import pytest
import xarray as xr
from virtualizarr.manifests import ChunkManifest, ManifestArray, ManifestGroup
from virtualizarr.manifests.utils import create_v3_array_metadata
from virtualizarr.parsers import HDFParser

from vstore.builder.sources.manifests import ParsedStore, parse, view_at
from vstore.builder.sources.source import read_whole
from vstore.builder.sources.view import View
from vstore.errors import SourceError
from vstore.schema.records import UnfitFileError

RAIN = np.arange(6, dtype=">i2").reshape(2, 3)
X = np.array([0.5, 1.5, 2.5])
FILE = b"head" + zlib.compress(RAIN.tobytes())


def remote(size, fetch):
    return View.of_remote(size, lambda spans: [fetch(*span) for span in spans])


def toy_parser(url, registry):
    size = view_at(url, registry).size
    rain = ManifestArray(
        create_v3_array_metadata(
            RAIN.shape,
            RAIN.dtype,
            RAIN.shape,
            codecs=[{"name": "numcodecs.zlib", "configuration": {"level": 1}}],
            dimension_names=["y", "x"],
        ),
        ChunkManifest({"0.0": {"path": url, "offset": 4, "length": size - 4}}),
    )
    x = ManifestArray(
        create_v3_array_metadata(X.shape, X.dtype, X.shape, dimension_names=["x"]),
        ChunkManifest({"0": {"path": "", "offset": 0, "length": 24, "data": X.tobytes()}}),
    )
    root = ManifestGroup({"rain": rain, "x": x})
    return ParsedStore(root, registry=registry, refused={"vo": "a spectral field"})


def test_a_parser_gives_values_and_addresses_within_its_view():
    source = parse(toy_parser, View.of_bytes(b"before" + FILE + b"after").part(6, len(FILE)))
    rain = source.variables["rain"]
    assert rain.dtype == RAIN.dtype
    np.testing.assert_array_equal(read_whole(source, rain), RAIN)
    np.testing.assert_array_equal(read_whole(source, source.variables["x"]), X)
    chunks = source.chunks([rain])["rain"]
    assert (chunks.codecs, chunks.table.ravel().tolist()) == (("zlib",), [0, 4, len(FILE) - 4])
    with pytest.raises(UnfitFileError, match="a spectral field"):
        source.chunks([source.variables["vo"]])


def test_a_remote_view_gives_the_same_bytes_with_few_requests():
    data, requests = np.random.default_rng(0).bytes(100_000), []

    def fetch_each(spans):
        requests.append(spans)
        return [data[offset : offset + length] for offset, length in spans]

    view = View.of_remote(len(data), fetch_each)
    for offset, length in [(0, 8), (20, 50), (40_000, 9), (10, 60_000), (99_990, 50), (10**6, 1)]:
        assert view.read(offset, length) == data[offset : offset + length]
    assert len(requests) == 4


def test_expected_reads_give_the_same_bytes_however_they_overlap():
    rng = np.random.default_rng(0)
    data = rng.bytes(1 << 20)
    for _ in range(20):
        view = remote(len(data), lambda offset, length: data[offset : offset + length])
        spans = [
            (0, 3),
            (len(data) - 3, 3),
            *rng.integers(1, [len(data), 50_000], (30, 2)).tolist(),
        ]
        view.expect(spans[:20])
        view.expect(spans[10:])
        for (offset, length), shift in zip(spans, rng.integers(0, 130, 32).tolist(), strict=True):
            assert view.read(offset + shift, length) == data[offset + shift :][:length]


def test_an_outage_is_raised_although_a_library_swallowed_it():
    def fetch(offset, length):
        raise SourceError("the bucket is down")

    view = remote(10, fetch)
    with pytest.raises(SourceError, match="down"), view.failures_first():  # noqa: PT012
        with pytest.raises(SourceError):
            view.read(0, 4)
        raise ValueError("damaged")


def test_the_store_of_any_parser_is_taken(tmp_path):
    rain = xr.Dataset({"rain": (("y", "x"), RAIN.astype("i2"), {"units": "mm"})})
    tree = xr.DataTree.from_dict({"/": xr.Dataset({"x": X}, attrs={"title": "a"}), "radar": rain})
    tree.to_netcdf(
        tmp_path / "a.nc", encoding={"/radar": {"rain": {"zlib": True, "shuffle": True}}}
    )
    source = parse(HDFParser(), View.of_bytes((tmp_path / "a.nc").read_bytes()))
    rain = source.variables["radar/rain"]
    assert (rain.dims, rain.text("units"), source.groups[""]["title"]) == (("y", "x"), "mm", "a")
    assert source.chunks([rain])["radar/rain"].codecs == ("shuffle", "zlib")
    np.testing.assert_array_equal(read_whole(source, rain), RAIN)
