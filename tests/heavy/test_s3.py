"""Sources and stores on a real MinIO on loopback."""

import http.client
import pickle
import subprocess
import threading
import time
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import xarray as xr
from support import minio_server
from support.files import cube, deflated, rain_file, tree
from support.oracle import open_file, same, truth
from support.processes import VSTORE, cli, cli_json, free_port, python, run
from torch.utils.data import DataLoader

import vstore
from vstore.storage import access, commits

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    with minio_server.serve(tmp_path_factory.mktemp("minio")) as address:
        yield address


@pytest.fixture
def s3(endpoint, monkeypatch):
    """A prefix of its own, with the usual variables set."""
    for name, value in minio_server.environment(endpoint).items():
        monkeypatch.setenv(name, value)
    return f"s3://bucket/{uuid.uuid4().hex}"


def upload(endpoint, folder, url):
    minio_server.upload(endpoint, folder, url.removeprefix("s3://bucket/"))
    return url


def assert_plain_lines_work(store, source, tmp_path):
    lines = cli_json("info", store)["open_without_vstore"]
    python(f"{lines}\nds.RR.to_netcdf({str(tmp_path / 'out.nc')!r})")
    same(open_file(tmp_path / "out.nc").RR, truth(source))


@pytest.mark.parametrize(
    ("remote_source", "remote_store"), [(True, True), (True, False), (False, True)]
)
def test_build_update_verify_and_forked_reads(
    remote_source, remote_store, endpoint, s3, source, store, tmp_path
):
    def publish():
        return upload(endpoint, source, f"{s3}/in put") if remote_source else source

    store = f"{s3}/store" if remote_store else store
    rain_file(source / "a b#ü%20", 0), rain_file(source, 2)
    vstore.build(publish(), store)
    stale = vstore.Reader(store)
    rain_file(source, 1), rain_file(source, 2, version=1)
    origin = publish()
    with pytest.raises(vstore.VstoreError, match=r"rain_002\.nc has changed"):
        stale.read()
    verdict = cli_json("verify", store, status=1)
    assert (verdict["changed"], verdict["new"]) == (["rain_002.nc"], ["rain_001.nc"])
    assert vstore.build(origin, store).changes == {"added": 1, "replaced": 1}
    assert not vstore.build(origin, store).committed
    cli("verify", store, "--deep")
    cli("stats", store)
    reader, expected = vstore.Reader(store), truth(source)
    same(reader.read()["RR"], expected)
    same(xr.open_zarr(vstore.open_store(store)).RR, expected)
    loader = DataLoader(
        reader.windows(12, 12), 1, num_workers=2, multiprocessing_context="fork", timeout=120
    )
    same([batch["RR"][0] for batch in loader], expected.values.reshape(6, 12, 12, 10))
    assert_plain_lines_work(store, source, tmp_path)


def test_expire_in_a_bucket(endpoint, s3, source):
    def size():
        objects = minio_server.bucket(endpoint).list(s3.removeprefix("s3://bucket/")).collect()
        return sum(meta["size"] for meta in objects)

    for day in range(8):
        rain_file(source, day)
        vstore.build(source, s3, tag="paper" if day == 1 else None)
    before = size()
    foreseen = cli_json("expire", s3, "--older-than", "0s", "--dry-run")
    done = cli_json("expire", s3, "--older-than", "0s")
    assert foreseen["expired"] == done["expired"]
    assert size() < before / 2
    rain_file(source, 8)
    vstore.build(source, s3)
    same(vstore.Reader(s3).read()["RR"], truth(source))
    same(vstore.Reader(s3, ref="paper").read()["RR"], truth(source)[:48])


def test_an_upload_in_parts_is_recognised_after_a_download(endpoint, s3, source, store):
    cube(source / "a.nc", [0, 1], shape=(1000, 1000))
    upload(endpoint, source, s3)
    key = f"{s3.removeprefix('s3://bucket/')}/a.nc"
    assert minio_server.bucket(endpoint).head(key)["e_tag"].endswith('-2"')
    vstore.build(s3, store)
    minio_server.bucket(endpoint).delete(key)
    assert "MD5" in cli("relocate", store, source).stdout
    same(vstore.Reader(store).read()["v"], truth(source, "v"))


def test_a_profile_serves_builds_and_forked_workers(endpoint, s3, source, tmp_path, monkeypatch):
    rain_file(source, 0)
    upload(endpoint, source, f"{s3}/in")
    (tmp_path / "credentials").write_text(
        f"[lab]\naws_access_key_id={minio_server.USER}\naws_secret_access_key={minio_server.SECRET}"
    )
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", endpoint)
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", endpoint)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert not run([*VSTORE, "build", f"{s3}/in", f"{s3}/store"]).stderr
    windows = vstore.Reader(f"{s3}/store").windows(24)
    (batch,) = DataLoader(windows, num_workers=1, multiprocessing_context="fork", timeout=120)
    same(batch["RR"][0], truth(source))
    (tmp_path / "credentials").write_text("[lab]\naws_access_key_id=a\naws_secret_access_key=b")
    assert "InvalidAccessKeyId" in run([*VSTORE, "info", f"{s3}/store"], 1).stderr


def test_misfits_are_copied_from_a_bucket(endpoint, s3, source, store):
    for n in range(2):
        cube(source / f"{n}.nc", [n], create=deflated(1, 4, 5 - n))
    assert vstore.build(upload(endpoint, source, s3) + "/*.nc", store).copied_bytes
    same(vstore.Reader(store).read()["v"], truth(source, "v"))


def test_relocate_to_a_bucket(endpoint, s3, source, built, tmp_path):
    upload(endpoint, source, s3)
    moved = source.rename(tmp_path / "gone")
    same(vstore.Reader(built, source_root=s3).read()["RR"], truth(moved))
    cli("relocate", built, s3)
    same(vstore.Reader(built).read()["RR"], truth(moved))
    assert_plain_lines_work(built, moved, tmp_path)
    minio_server.bucket(endpoint).delete(f"{s3.removeprefix('s3://bucket/')}/rain_001.nc")
    with pytest.raises(vstore.VstoreError, match=r"rain_001\.nc is missing"):
        vstore.Reader(built).read()


def test_a_listing_of_over_1000_objects(endpoint, s3, source, store):
    for n in range(1100):
        (source / f"a{n}.txt").touch()
    rain_file(source, 0)
    report = vstore.build(upload(endpoint, source, s3), store)
    assert (report.files, report.passed_over) == (1, 1100)


def test_no_secret_in_a_store_a_pickle_or_a_message(endpoint, s3, source, store):
    rain_file(source, 0)
    vstore.build(upload(endpoint, source, f"{s3}/in"), store)
    vstore.build(f"{s3}/in", f"{s3}/store")
    texts = [*tree(store).values(), cli("info", f"{s3}/store").stdout.encode()]
    for place in (store, f"{s3}/store"):
        objects = vstore.Reader(place), vstore.open_store(place), vstore.open_dataset(place)
        objects[0].read()
        texts.append(pickle.dumps(objects))
    assert not any(minio_server.SECRET.encode() in text for text in texts)
    assert "hunter2" not in cli("info", "s3://me:hunter2@bucket/x", status=2).stderr


def test_anonymous_access_uses_no_credentials(endpoint, s3, source, store):
    rain_file(source, 0)
    upload(endpoint, source, s3)
    with proxy(endpoint) as (address, server):
        message = cli("build", f"{s3}?endpoint={address}&anonymous=true", store, status=1).stderr
    assert "Cannot read" in message
    assert server.signed == {False}


def test_concurrent_builds_lose_no_commit(endpoint, s3, source, tmp_path):
    for day in range(3):
        rain_file(source, day)
    vstore.build(source, s3)
    # With a cache folder each, they share no lock, as on different machines.
    builds = [
        subprocess.Popen(
            [
                "env",
                f"XDG_CACHE_HOME={tmp_path}/{n}",
                *VSTORE,
                "build",
                source,
                s3,
                f"--exclude=*{n}.nc",
                "-j1",
            ],
            stderr=subprocess.PIPE,
            text=True,
        )
        for n in range(3)
    ]
    messages = [build.communicate(timeout=200)[1] for build in builds]
    assert all("again" in text for text in messages if text), messages
    assert len(cli_json("info", s3)["history"]) == 1 + messages.count("") > 1


@contextmanager
def proxy(endpoint):
    """Passes requests on to MinIO, but answers 503 while `server.fails()` says so.

    The answer to a request for which `server.loses(method, path)` holds is never sent.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.server.signed.add("Authorization" in self.headers)
            self.server.requests += 1
            if self.server.fails():
                return self.send_error(503)
            upstream = http.client.HTTPConnection(endpoint.removeprefix("http://"), timeout=30)
            upstream.request(self.command, self.path, body, dict(self.headers))
            answer = upstream.getresponse()
            if answer.status == 200 and self.server.loses(
                self.command, self.path.partition("?")[0]
            ):
                return upstream.close()
            self.send_response_only(answer.status)
            for name, value in answer.getheaders():
                if name.lower() != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(answer.read())
            return upstream.close()

        do_HEAD = do_PUT = do_GET  # noqa: N815

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.signed, server.requests, server.fails = set(), 0, lambda: False
        server.loses = lambda *_: False
        server.handle_error = lambda *_: None  # Clients hang up on a 503.
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", server
        server.shutdown()


def test_transient_errors_are_retried_for_a_bounded_time(endpoint, s3, source, store, monkeypatch):
    rain_file(source, 0)
    upload(endpoint, source, s3)
    with proxy(endpoint) as (address, server):
        server.fails = lambda: server.requests % 3 != 0
        vstore.build(f"{s3}?endpoint={address}", store)
        monkeypatch.setenv("AWS_ENDPOINT_URL", address)
        same(vstore.Reader(store).read()["RR"], truth(source))
        server.requests, server.fails = 0, lambda: True
        monkeypatch.setenv("VSTORE_RETRY_SECONDS", "2")
        with pytest.raises(vstore.VstoreError, match=r"Cannot read .*rain_000\.nc"):
            vstore.Reader(store).read()
        assert 5 <= server.requests <= 8


def test_a_build_outlasts_outages_of_the_stores_bucket(endpoint, s3, source):
    for day in range(2):
        rain_file(source, day)
        with proxy(endpoint) as (address, server):
            # Runs of failures that are longer than Icechunk's own tries.
            server.fails = lambda server=server: server.requests % 40 >= 30
            assert vstore.build(source, f"{s3}?endpoint={address}").committed
            assert server.requests > 40 or day
    same(vstore.Reader(s3).read()["RR"], truth(source))
    assert len(cli_json("info", s3)["history"]) == 2


@pytest.mark.parametrize(("checkpoints", "spared"), [(False, 0), (True, 0), (True, 1)])
def test_an_outage_right_after_a_change_of_the_store(
    checkpoints, spared, endpoint, s3, source, monkeypatch
):
    """Of three changes two are made but not answered, so they are repeated."""
    monkeypatch.setattr(commits, "CHECKPOINT_CHUNKS", 1 if checkpoints else 10**6)
    monkeypatch.setattr(access, "_QUICK_TRIES", 1)
    monkeypatch.setenv("VSTORE_RETRY_SECONDS", "10")
    rain_file(source, 0)
    changes = []

    def loses(method, path):
        if is_change := method == "PUT" and path.endswith("/repo"):
            changes.append(time.monotonic())
        return is_change and len(changes) % 3 != spared

    with proxy(endpoint) as (address, server):
        server.loses = loses
        server.fails = lambda: bool(changes) and time.monotonic() < changes[-1] + 0.2
        report = vstore.build(source, f"{s3}?endpoint={address}", tag="first")
    (commit,) = cli_json("info", s3)["history"]
    assert (commit["snapshot_id"], commit["tags"]) == (report.snapshot_id, ["first"])
    same(vstore.Reader(s3).read()["RR"], truth(source))


def test_a_server_that_is_down_or_refuses(s3, monkeypatch):
    monkeypatch.setenv("VSTORE_RETRY_SECONDS", "0")
    down = f"{s3}?endpoint=http://127.0.0.1:{free_port()}"
    assert "Cannot use the store" in cli("info", down, status=1).stderr
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    assert "not-the-secret" not in cli("info", s3, status=1).stderr
