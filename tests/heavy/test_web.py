"""Sources on a real web server, and a bucket behind it, over TLS."""

import json
import multiprocessing
import os
import shutil
import uuid

import numcodecs
import numpy as np
import pytest
import xarray as xr
import zarr
from support import minio_server, nginx
from support.files import rain_file
from support.oracle import same, truth
from support.processes import VSTORE, cli, cli_json, python, run

import vstore

pytestmark = [pytest.mark.filterwarnings("ignore:.*fork"), pytest.mark.usefixtures("own_workers")]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with (
        minio_server.serve(tmp_path_factory.mktemp("minio")) as endpoint,
        nginx.serve(tmp_path_factory.mktemp("nginx"), endpoint) as server,
    ):
        server.endpoint = endpoint
        yield server


@pytest.fixture
def source(server, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", server.authority)
    monkeypatch.setenv("VSTORE_RETRY_SECONDS", "5")
    server.log.write_text("")
    folder = server.files / uuid.uuid4().hex
    rain_file(folder, 0)
    return folder


def requests(server):
    return [line.strip("\0").split() for line in server.log.read_text().splitlines()]


def test_the_life_of_a_store(server, source, store, tmp_path):
    url = f"{server.url}/{source.name}/"
    rain_file(source / f"a b#ü%20?{'and a name that the index shortens' * 2}", 2)
    rain_file(server.files / f"{source.name}-beside", 9)
    vstore.build(url, store, jobs=1)
    stale = vstore.Reader(store)
    rain_file(source, 1), rain_file(source, 0, version=1)
    with pytest.raises(vstore.SourceError, match=r"rain_000\.nc has changed"):
        stale.read()
    verdict = cli_json("verify", store, status=1)
    assert (verdict["changed"], verdict["new"]) == (["rain_000.nc"], ["rain_001.nc"])
    assert vstore.build(url, store, jobs=1).changes == {"added": 1, "replaced": 1}
    server.log.write_text("")
    assert not vstore.build(url.rstrip("/"), store).committed
    assert "206" not in [status for _, status, *_ in requests(server)]

    rain, reader = truth(source), vstore.Reader(store, cache_bytes=0)
    same(reader.read()["RR"], rain)
    fork = multiprocessing.get_context("fork").Process(
        target=lambda: same(reader.read()["RR"], rain)
    )
    fork.start(), fork.join(120)
    assert fork.exitcode == 0
    run([*VSTORE, "verify", store, "--deep"])
    cli("stats", store)
    cli("export", store, tmp_path / "copy.zarr", "--format", "zarr")
    same(xr.open_zarr(tmp_path / "copy.zarr", consolidated=False).RR, rain)
    cli("export", store, tmp_path / "refs.json", "--format", "kerchunk")
    assert "/a%20b%23%C3%BC%2520%3F" in json.dumps(json.loads((tmp_path / "refs.json").read_text()))
    lines = cli_json("info", store)["open_without_vstore"]
    python(f"{lines}\nds.RR.to_netcdf({str(tmp_path / 'plain.nc')!r})")
    same(xr.load_dataset(tmp_path / "plain.nc").RR, rain)

    shutil.copytree(source, tmp_path / "download")
    cli("relocate", store, tmp_path / "download")
    cli("relocate", store, f"{server.url}/untagged/{source.name}")
    same(vstore.Reader(store).read()["RR"], rain)


def test_a_glob_asks_only_for_what_it_matches(server, source, store):
    for year in (2019, 2020):
        rain_file(source / str(year), year - 2018)
    rain = truth(source / "2020")
    (source / "2020/notes.txt").write_text("text")
    vstore.build(f"{server.url}/{source.name}/202?/*.nc", store, jobs=1)
    same(vstore.Reader(store).read()["RR"], rain)
    assert not [path for _, _, path, _ in requests(server) if "2019/" in path or "notes" in path]


def test_one_file_needs_no_index(server, source, store):
    vstore.build(f"{server.url}/unlisted/{source.name}/rain_000.nc", store, jobs=1)
    same(vstore.Reader(store).read()["RR"], truth(source))
    (source / "rain_000.nc").unlink()
    with pytest.raises(vstore.SourceError, match="is missing"):
        vstore.Reader(store).read()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("place", "version"), [("unlisted/{}/rain", 2), ("{}", 3)])
def test_zarr_on_the_web(place, version, server, source, store, tmp_path):
    rain = truth(source).drop_encoding().to_dataset()
    rain.RR[4:8] = np.nan
    (source / "rain_000.nc").unlink()
    encoding = {"chunks": (2, 6, 5), "compressors": numcodecs.LZ4()}
    if version == 3:
        checked = [zarr.codecs.ZstdCodec(), zarr.codecs.Crc32cCodec()]
        encoding |= {"shards": (4, 12, 10), "compressors": checked}
    rain.to_zarr(source / "rain", zarr_format=version, encoding={"RR": encoding})
    url = f"{server.url}/{place.format(source.name)}"
    assert vstore.build(url, store, jobs=1).copied_bytes == 0
    assert not vstore.build(url, store, jobs=1).committed
    reader = vstore.Reader(store, cache_bytes=0)
    fork = multiprocessing.get_context("fork").Process(
        target=lambda: same(reader.read()["RR"], rain.RR)
    )
    fork.start(), fork.join(120)
    assert fork.exitcode == 0
    run([*VSTORE, "verify", store, "--deep"])
    for kind in ("zarr", "zarr2"):
        cli("export", store, tmp_path / kind, "--format", kind)
        same(xr.open_zarr(tmp_path / kind).RR, rain.RR)
    cli("export", store, tmp_path / "refs.json", "--format", "kerchunk")
    vstore.build(tmp_path / "refs.json", tmp_path / "again", jobs=1)
    same(vstore.Reader(tmp_path / "again").read()["RR"], rain.RR)


def test_refusals_name_their_cause(server, source, store, monkeypatch):
    def refusal(path):
        return cli("build", f"{server.url}/{path}", store, "--jobs", 1, status=1).stderr

    assert f"{server.url} does not serve byte ranges" in refusal(f"unranged/{source.name}")
    assert "403 Forbidden" in refusal(f"unlisted/{source.name}")
    assert "neither a file nor a folder" in refusal("nowhere")
    assert ".netrc" in refusal(f"private/{source.name}")
    monkeypatch.delenv("SSL_CERT_FILE")
    assert "SSL_CERT_FILE" in refusal(source.name)


def test_a_token_is_used_and_not_kept(server, source, store, tmp_path, monkeypatch):
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    (tmp_path / "netrc").write_text(f"machine 127.0.0.1 password {nginx.TOKEN}")
    vstore.build(f"{server.url}/private/{source.name}", store, jobs=1)
    run([*VSTORE, "verify", store, "--deep"])
    saved = python(
        "import icechunk as i, sys; print(i.Repository.fetch_config("
        "i.local_filesystem_storage(sys.argv[1])).virtual_chunk_containers)",
        store,
    ).stdout
    assert "private" in saved
    assert "authorization" not in saved.lower()
    (tmp_path / "netrc").write_text(f"default password {nginx.TOKEN}")
    with pytest.raises(vstore.OutageError, match="401"):
        vstore.Reader(store).read()


def test_a_private_authority_for_buckets(server, source):
    minio_server.upload(server.endpoint, source, source.name)
    settings = os.environ | minio_server.environment(server.proxy)
    del settings["SSL_CERT_FILE"]
    url = f"s3://bucket/{source.name}"
    stores = f"{url}.icechunk", source / "store"
    for store in stores:
        refusal = run([*VSTORE, "build", url, store], status=1, env=settings)
        assert "AWS_CA_BUNDLE" in refusal.stderr
    trusting = settings | {"SSL_CERT_FILE": server.authority, "AWS_PROFILE": "unused"}
    run([*VSTORE, "build", url, stores[0], "--dry-run"], env=trusting)
    settings["AWS_CA_BUNDLE"] = server.authority
    for store in stores:
        run([*VSTORE, "build", url, store, "--jobs", 1], env=settings)
        run([*VSTORE, "verify", store, "--deep"], env=settings)
