"""Credentials go only to the provider itself, and to endpoints that this user gave."""

import pickle
from urllib.parse import quote

import icechunk
import pytest
import xarray as xr
from support.files import rain_file
from support.oracle import same, truth
from support.paged_bucket import serve_paged_bucket
from support.processes import cli, cli_json

import vstore
from vstore.storage.access import CONTAINER, access_code
from vstore.storage.location import Location
from vstore.storage.repository import source_of


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    """Someone's store, whose source is at an endpoint that the environment does not name."""
    folder = tmp_path_factory.mktemp("theirs")
    with serve_paged_bucket() as server:
        server.reset({"in/rain.nc": rain_file(folder / "source", 0).read_bytes()})
        url = f"s3://bucket/in?endpoint={server.endpoint}"
        vstore.build(url, folder / "store")
        assert server.signed
        yield server, url, folder / "store", truth(folder / "source")


@pytest.fixture
def server(theirs, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "hush")
    theirs[0].signed, theirs[0].wants_signature = 0, False
    return theirs[0]


def test_an_endpoint_that_only_the_store_names_is_read_anonymously(theirs, server, tmp_path):
    _, _, store, rain = theirs
    same(pickle.loads(pickle.dumps(vstore.Reader(store))).read()["RR"], rain)
    same(xr.open_zarr(vstore.open_store(store)).RR, rain)
    same(vstore.open_dataset(store).RR, rain)
    assert not vstore.build("s3://bucket/in", store).committed
    cli("verify", store, "--deep")
    cli("relocate", store, "s3://bucket/in")
    cli("export", store, tmp_path / "refs.json", "--format", "kerchunk")
    cli("stats", store)
    plain = {}
    exec(cli_json("info", store)["open_without_vstore"], plain)
    same(plain["ds"].RR, rain)
    assert not server.signed


def test_a_refusal_says_how_to_allow_it(theirs, server, tmp_path, monkeypatch):
    _, url, store, rain = theirs
    server.wants_signature = True
    with pytest.raises(vstore.OutageError, match="only the store names") as refusal:
        vstore.Reader(store).read()
    assert f"AWS_ENDPOINT_URL={server.endpoint}" in str(refusal.value)
    advised = str(refusal.value).partition("source_root=")[2].strip("'.")
    same(vstore.Reader(store, source_root=advised).read()["RR"], rain)
    assert not vstore.build(url, store).committed
    (tmp_path / "config").write_text(f"[default]\nendpoint_url = {server.endpoint}/\n")
    for name, value in (("AWS_ENDPOINT_URL", server.endpoint), ("AWS_CONFIG_FILE", "config")):
        with monkeypatch.context() as patch:
            patch.chdir(tmp_path)
            patch.setenv(name, value)
            same(vstore.Reader(store).read()["RR"], rain)
    with pytest.raises(vstore.OutageError):
        vstore.Reader(store).read()


def test_references_cannot_name_an_endpoint(theirs, server, store, tmp_path):
    references = tmp_path / "refs.json"
    cli("export", theirs[2], references, "--format", "kerchunk")
    bucket = f"s3://bucket?endpoint={quote(server.endpoint, safe='')}/"
    references.write_text(references.read_text().replace("s3://bucket/", bucket))
    with pytest.raises(vstore.BuildError, match="question mark"):
        vstore.build(references, store)
    assert not server.signed


def test_an_azure_key_stays_at_home_too(theirs, server, store, monkeypatch, own_workers):
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "aHVzaA==")
    vstore.build(f"az://bucket/in?account=lab&endpoint={server.endpoint}", store, jobs=1)
    assert server.signed
    server.signed = 0
    same(vstore.Reader(store).read()["RR"], theirs[3])
    assert not server.signed


@pytest.mark.parametrize(
    ("scheme", "settings", "signs"),
    [
        ("s3", {}, True),
        ("s3", {"endpoint": "https://s3.eu-central-1.amazonaws.com/"}, True),
        ("s3", {"endpoint": "https://stores.example"}, True),
        ("s3", {"endpoint": "http://stores.example"}, False),
        ("s3", {"endpoint": "http://s3.amazonaws.com"}, False),
        ("s3", {"endpoint": "https://s3.amazonaws.com.example"}, False),
        ("s3", {"endpoint": "https://s3-1.us-east-1.elb.amazonaws.com"}, False),
        ("s3", {"region": "example/"}, False),
        ("az", {"account": "lab"}, True),
        ("az", {"account": "lab", "endpoint": "https://stores.example"}, False),
        ("gs", {"endpoint": "https://storage.example"}, False),
    ],
)
def test_which_endpoints_are_trusted(scheme, settings, signs):
    """No request is made."""
    store = Location.parse("s3://mine/store?endpoint=https://stores.example")
    assert Location(scheme, "in", "bucket", **settings).as_named_by(store).signs == signs


@pytest.mark.parametrize("is_odd", [False, True])
def test_settings_that_vstore_does_not_save_get_no_credentials(is_odd, tmp_path):
    """No request is made."""
    elsewhere = "https://other.example" if is_odd else None
    aliased = {"account": "lab"} | ({"azure_storage_endpoint": elsewhere} if is_odd else {})
    for number, stores in enumerate(
        [
            {"az://bucket/in/": icechunk.ObjectStoreConfig.Azure(aliased)},
            {
                "s3://bucket/%25/": icechunk.s3_store(),
                "s3://bucket/%/": icechunk.s3_store(endpoint_url=elsewhere),
            },
        ]
    ):
        config, place = icechunk.RepositoryConfig(), Location.parse(tmp_path / str(number))
        for (prefix, store), name in zip(stores.items(), (CONTAINER, None), strict=False):
            container = icechunk.VirtualChunkContainer(prefix, store, name=name)
            config.set_virtual_chunk_container(container)
        repo = icechunk.Repository.create(icechunk.local_filesystem_storage(place.path), config)
        assert ("anonymous=True" in access_code(source_of(repo, place))) == is_odd
