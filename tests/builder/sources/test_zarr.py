"""Zarr stores as sources. xarray's reading of the store itself is the truth."""

import json
import shutil

import numcodecs
import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from support.files import noise
from support.oracle import open_plain, same
from support.processes import cli, cli_json

import vstore
from vstore.builder.options import Options
from vstore.builder.scan import zarr as scanning
from vstore.builder.sources.zarr.metadata import load_metadata
from vstore.builder.sources.zarr.source import ZarrSource, list_files
from vstore.errors import Problem
from vstore.schema.codecs import decode_chunk
from vstore.schema.layout import Layout
from vstore.storage.files import byte_source
from vstore.storage.location import Location

pytestmark = pytest.mark.filterwarnings("ignore")


def weather(hours, dtype="f4"):
    hours = np.arange(hours) if isinstance(hours, int) else np.asarray(hours)
    values = np.stack([50 + 10 * noise(int(hour), (6, 8)) for hour in hours]).astype(dtype)
    return xr.Dataset(
        {"t": (("time", "lat", "lon"), values, {"units": "K"})},
        {
            "time": np.datetime64("2020-01-01", "ns") + hours.astype("m8[h]"),
            "lat": ("lat", np.linspace(55, 50, 6), {"units": "degrees_north"}),
            "lon": ("lon", np.linspace(5, 12, 8), {"units": "degrees_east"}),
        },
    )


def write(path, data, version=2, **encoding):
    encoding = {"t": {"chunks": (2, 6, 4)} | encoding}
    data.to_zarr(path, zarr_format=version, encoding=encoding, mode="w")
    return path


def assert_serves(store, path, names=("t",)):
    expected, found = xr.open_zarr(path, consolidated=False), vstore.open_dataset(store)
    for name in (*names, "time"):
        same(found[name], expected[name], name)


@st.composite
def arrays(draw):
    """Keywords of `zarr.create_array`."""
    shape = draw(st.lists(st.integers(1, 7), max_size=3))
    chunks = [draw(st.integers(1, 4)) for _ in shape]
    dtype = np.dtype(draw(st.sampled_from(["<f4", ">f8", ">i2", "u1"])))
    keywords = {"shape": shape, "chunks": chunks, "dtype": dtype, "fill_value": 3}
    dims, separator = [f"d{axis}" for axis in range(len(shape))], draw(st.sampled_from("./"))
    if draw(st.booleans()):
        compressors = [None, numcodecs.Blosc(), numcodecs.LZ4(), numcodecs.Zlib()]
        return keywords | {
            "zarr_format": 2,
            "order": draw(st.sampled_from("CF")),
            "attributes": {"_ARRAY_DIMENSIONS": dims},
            "chunk_key_encoding": {"name": "v2", "separator": separator},
            "filters": draw(st.sampled_from([None, [numcodecs.Shuffle(dtype.itemsize)]])),
            "compressors": draw(st.sampled_from(compressors)),
        }
    if shape and draw(st.booleans()):
        keywords["shards"] = {
            "shape": [side * draw(st.integers(1, 3)) for side in chunks],
            "index_location": draw(st.sampled_from(["start", "end"])),
        }
    codecs = zarr.codecs
    compressors = [None, codecs.ZstdCodec(), [codecs.GzipCodec(), codecs.Crc32cCodec()]]
    names = st.sampled_from(["default", "v2"])
    if shape and draw(st.booleans()):
        keywords["filters"] = [codecs.TransposeCodec(order=range(len(shape))[::-1])]
    return keywords | {
        "dtype": dtype.newbyteorder("="),
        "dimension_names": dims,
        "chunk_key_encoding": {"name": draw(names), "separator": separator},
        "serializer": codecs.BytesCodec(endian=draw(st.sampled_from(["little", "big"]))),
        "compressors": draw(st.sampled_from(compressors)),
    }


@settings(max_examples=60)
@given(arrays(), st.data())
def test_references_give_what_was_written(tmp_path_factory, keywords, data):
    folder = tmp_path_factory.mktemp("drawn")
    zarr.create_group(folder, zarr_format=keywords.get("zarr_format", 3))
    array = zarr.create_array(folder, name="v", **keywords)
    written = tuple(slice(data.draw(st.integers(0, size - 1)), size) for size in array.shape)
    expected = np.full(array.shape, 3, array.dtype)
    expected[written] = np.arange(expected.size).reshape(array.shape)[written] % 200
    array[written] = expected[written]

    files = byte_source(Location.parse(folder))
    metadata = load_metadata(files)
    source = ZarrSource(files, "", metadata, {"v": list_files(files, "", metadata.arrays["v"])})
    variable = source.variables["v"]
    chunks = source.chunks([variable])["v"]
    assert not chunks.obstacle
    layout = Layout(variable.dtype.str, variable.dims, chunks.shape, None, 1, chunks.codecs)
    found = np.full([size + 4 for size in array.shape], 3, variable.dtype)
    for position in np.ndindex(chunks.table.shape[:-1]):
        number, offset, length = chunks.table[position]
        if number >= 0:
            stored = (folder / source.targets[number].path).read_bytes()[offset : offset + length]
            box = (slice(at * n, at * n + n) for at, n in zip(position, chunks.shape, strict=True))
            found[tuple(box)] = decode_chunk(layout, stored)
    same(found[tuple(map(slice, array.shape))], expected)
    same(source.read("v", [slice(0, size) for size in array.shape]), expected)


@pytest.mark.parametrize(
    ("version", "encoding"),
    [
        (2, {"_FillValue": -9999.0, "filters": [numcodecs.BitRound(8)]}),
        (2, {"dtype": "i2", "scale_factor": 0.01, "_FillValue": -1}),
        (3, {"_FillValue": -9999.0, "fill_value": -9999.0, "shards": (4, 6, 8)}),
    ],
)
def test_nothing_is_copied_and_holes_are_missing(version, encoding, tmp_path, store):
    data = weather(7)
    data.t[2:4] = data.t[0, 0, 0] = np.nan
    path = write(tmp_path / "era5", data, version, **encoding)
    assert vstore.build(path, store).copied_bytes == 0
    assert_serves(store, path)
    assert np.isnan(open_plain(store).t[2:4]).all()
    assert cli_json("verify", store, "--deep")["ok"]


def test_types_and_encodings_that_netcdf_lacks(tmp_path, store):
    data = weather(4)
    data["wet"], data["half"] = data.t > 50, data.t.astype("f2")
    data["rain"] = (data.t * (data.time.dt.hour < 2)).astype("i2")
    data["stepped"] = data.rain
    data.coords["place"] = "lat", list("abcdeü")
    encoding = {
        "rain": {"chunks": (1, 6, 8), "write_empty_chunks": False},
        "stepped": {"filters": [numcodecs.Delta("i2")]},
    }
    path = tmp_path / "odd.zarr"
    data.drop_vars("time").to_zarr(path, zarr_format=2, encoding=encoding)
    attributes = {"_ARRAY_DIMENSIONS": ["time"]}
    stamps = data.time.values.astype("M8[s]")
    zarr.create_array(path, name="time", data=stamps, zarr_format=2, attributes=attributes)
    attributes = {"_ARRAY_DIMENSIONS": list(data.t.dims)}
    turned = {"data": data.t.values, "order": "F", "attributes": attributes}
    zarr.create_array(path, name="turned", zarr_format=2, **turned)
    vstore.build(path, store, misfits="copy")
    assert_serves(store, path, [*data.data_vars, "place", "turned"])


@pytest.mark.parametrize(
    ("keywords", "is_copied"),
    [
        ({"zarr_format": 2, "order": "F", "filters": [numcodecs.Shuffle(4)]}, False),
        ({"filters": [zarr.codecs.TransposeCodec(order=(1, 2, 0))]}, True),
    ],
)
def test_chunks_in_fortran_order_are_referenced(keywords, is_copied, tmp_path, store):
    data, path, version = weather(7), tmp_path / "turned.zarr", keywords.get("zarr_format", 3)
    data.t[2:4] = 0
    data.drop_vars("t").to_zarr(path, zarr_format=version, consolidated=False)
    dims = list(data.t.dims)
    names = {"dimension_names": dims} if version == 3 else {}
    names |= {"attributes": {"_ARRAY_DIMENSIONS": dims}, "fill_value": np.nan}
    zarr.create_array(path, name="t", data=data.t.values, chunks=(2, 3, 8), **names, **keywords)
    assert bool(vstore.build(path, store).copied_bytes) == is_copied
    same(vstore.Reader(store).read()["t"], data.t)
    same(open_plain(store).t, data.t)
    cli("export", store, tmp_path / "refs.json", "--format", "kerchunk")
    same(xr.open_dataset(str(tmp_path / "refs.json"), engine="kerchunk").t, data.t)
    # The chunk of the last old step and the first new one is written anew.
    source = tmp_path / "source"
    shutil.copytree(path, source / "old.zarr")
    weather([7]).to_netcdf(source / "new.nc")
    vstore.build(source, tmp_path / "joined")
    same(open_plain(tmp_path / "joined").t, xr.concat([data.t, weather([7]).t], "time"))


def test_the_zero_of_an_axis_is_no_fill_value(tmp_path, store):
    data = weather(3).assign_coords(lon=np.arange(8.0))
    zeros = {name: {"_FillValue": 0} for name in ("time", "lon")}
    data.to_zarr(tmp_path / "plain.zarr", zarr_format=2, encoding=zeros)
    vstore.build(tmp_path / "plain.zarr", store)
    for name in zeros:
        same(vstore.open_dataset(store)[name], data[name])


def test_a_dataset_of_anemoi_keeps_its_dates_and_places(tmp_path, store):
    group = zarr.create_group(tmp_path / "anemoi.zarr", zarr_format=2)
    dates = np.datetime64("2020-01-01", "s") + np.arange(4) * np.timedelta64(6, "h")
    places = np.stack([np.linspace(-50, 50, 11), np.linspace(0, 300, 11)], axis=1)
    arrays = {
        "data": (noise(0, (4, 3, 1, 11)), ["time", "variable", "ensemble", "cell"]),
        "dates": (dates, ["time"]),
        "latitudes": (places[:, 0], ["cell"]),
        "longitudes": (places[:, 1], ["cell"]),
    }
    for name, (values, dims) in arrays.items():
        attributes = {"_ARRAY_DIMENSIONS": dims}
        group.create_array(name, data=values, fill_value=None, attributes=attributes)
    vstore.build(tmp_path / "anemoi.zarr", store, variables=["data"])
    found = vstore.open_dataset(store)
    same(found.time, dates.astype("M8[ns]"))
    same(found["data"], arrays["data"][0])
    same(np.stack([found.latitudes, found.longitudes], axis=1), places)


def test_a_store_grows_and_moves(source, store, tmp_path):
    path = write(source / "old/era5.zarr", weather(5), 3, shards=(4, 6, 8))
    weather(range(20, 24)).to_netcdf(source / "recent.nc")
    write(source / "left out.zarr", weather(5))
    vstore.build(source, store, exclude="left*")
    assert not vstore.build(source, store).committed
    weather(range(5, 20)).to_zarr(path, append_dim="time")
    assert "old/era5.zarr/t/c/4/0/0" in cli_json("verify", store, status=1)["new"]
    assert vstore.build(source, store).changes == {"replaced": 1}
    cli("stats", store)
    shutil.move(shutil.copytree(source, tmp_path / "copy"), tmp_path / "moved")
    cli("relocate", store, tmp_path / "moved")
    shutil.rmtree(source)
    assert not vstore.build(tmp_path / "moved", store).committed
    same(vstore.Reader(store).read()["t"], weather(24).t)


def test_an_append_leaves_earlier_stretches_as_they_are(tmp_path, monkeypatch):
    monkeypatch.setattr(scanning, "CHUNKS_PER_PART", 4)
    path = write(tmp_path / "era5.zarr", weather(9))

    def records():
        jobs = scanning.outline(scanning.StoreJob(Location.parse(path), ".", Options()))
        return list(map(scanning.scan_part, jobs))

    before = records()
    assert [(record.zarr.start, record.zarr.stop) for record in before] == [(0, 4), (4, 9)]
    weather(range(9, 14)).to_zarr(path, append_dim="time")
    after = records()
    assert [record.zarr.stop for record in after] == [4, 8, 12, 14]
    assert after[0] == before[0]
    zarr.open_array(path / "lat")[0] = 56
    assert records()[0].content != before[0].content


def test_a_chunk_that_is_changed_or_lost_is_an_error(tmp_path, store):
    path = write(tmp_path / "era5.zarr", weather(4))
    vstore.build(path, store)
    zarr.open_array(path / "t")[0] = 1
    with pytest.raises(vstore.SourceError, match=r"t/0\.0\.\d has changed"):
        vstore.Reader(store).read()
    vstore.build(path, store)
    assert_serves(store, path)
    for lost in ("t/1.0.1", "lon/0"):
        (path / lost).rename(tmp_path / "aside")
        assert cli_json("verify", store, status=1)["missing"] == [lost]
        with pytest.raises(vstore.BuildError, match=f"lacks 1 file, such as {lost}"):
            vstore.build(path, store)
        (tmp_path / "aside").rename(path / lost)
    (path / "t/1.0.1").unlink()
    with pytest.raises(vstore.SourceError, match=r"t/1\.0\.1 is missing"):
        vstore.Reader(store).read()
    vstore.build(path, store, prune=True)
    assert_serves(store, path)


def test_verify_sees_other_coordinates_in_a_store_that_has_grown(tmp_path, store):
    path = write(tmp_path / "era5.zarr", weather(4))
    vstore.build(path, store)
    weather(range(4, 7)).to_zarr(path, append_dim="time")
    assert cli_json("verify", store)["new"]
    zarr.open_array(path / "lat")[0] = 56
    assert "its coordinates" in cli_json("verify", store, status=1)["changed"][0]


def edit(document, **changes):
    document.write_text(json.dumps(json.loads(document.read_text()) | changes))


def flip_last_byte(file):
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


FAULTS = {
    "pickled": (2, lambda path: edit(path / "t/.zarray", filters=[{"id": "pickle"}])),
    "_ARRAY_DIMENSIONS": (2, lambda path: (path / "t/.zattrs").unlink()),
    "zarr cannot read it": (2, lambda path: edit(path / "t/.zarray", compressor={"id": "new"})),
    "t/.zarray is no JSON": (2, lambda path: (path / "t/.zarray").write_text("{")),
    "t/0.0.0 has 0 bytes": (2, lambda path: (path / "t/0.0.0").write_bytes(b"")),
    "two lengths": (2, lambda path: zarr.open_array(path / "t").resize((9, 6, 8))),
    "shard t/c/0/0/0 is damaged": (3, lambda path: flip_last_byte(path / "t/c/0/0/0")),
}


@pytest.mark.parametrize("message", FAULTS)
def test_faults_are_named(message, tmp_path):
    version, spoil = FAULTS[message]
    path = tmp_path / "era5.zarr"
    spoil(write(path, weather(4), version, **({"shards": (4, 6, 8)} if version == 3 else {})))
    found = scanning.outline(scanning.StoreJob(Location.parse(path), ".", Options()))
    problem = found if isinstance(found, Problem) else scanning.scan_part(found[0])
    assert message in f"{problem.cause} {problem.found}"
    assert "NetCDF" not in problem.cause


def test_in_a_bucket_only_the_chosen_arrays_are_fetched(served, bucket, store, own_workers):
    data = weather(4).assign(other=lambda data: data.t + 1)
    write(served[0] / "in/first.zarr", data)
    write(served[0] / "in/second", weather(range(4, 8)), 3, shards=(4, 6, 8))
    vstore.build("s3://bucket/in", store, variables=["t"], jobs=1)
    assert not [key for key in bucket.keys_read if "/other/0" in key or "/t/0" in key]
    same(vstore.Reader(store).read()["t"], weather(8).t)


@pytest.mark.filterwarnings("ignore")
def test_references_to_checksummed_chunks_can_be_exported(tmp_path):
    values = np.arange(6.0).reshape(2, 3)
    times = np.array(["2010-01-01", "2010-01-02"], "M8[ns]")
    rain = xr.Dataset({"rain": (("time", "x"), values)}, {"time": times})
    checked = [zarr.codecs.ZstdCodec(), zarr.codecs.Crc32cCodec()]
    rain.to_zarr(tmp_path / "in.zarr", encoding={"rain": {"compressors": checked}})
    vstore.build(tmp_path / "in.zarr", tmp_path / "store", jobs=1)
    cli("export", tmp_path / "store", tmp_path / "refs.json", "--format", "kerchunk")
    vstore.build(tmp_path / "refs.json", tmp_path / "again", jobs=1)
    np.testing.assert_array_equal(vstore.Reader(tmp_path / "again").read()["rain"], values)
