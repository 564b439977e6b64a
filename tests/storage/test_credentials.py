"""Profiles and tokens. Every source of credentials is a file or a server of the test's own."""

import json
import os
import shlex
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from support.bucket import serve_bucket
from support.files import rain_file
from support.oracle import same, truth
from support.processes import cli

import vstore
from vstore.errors import OutageError
from vstore.storage import credentials, sessions
from vstore.storage.location import Location
from vstore.storage.snapshot import Snapshot


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A bucket with a source, and with a store of it."""
    folder = tmp_path_factory.mktemp("bucket")
    rain_file(folder / "source", 0)
    with serve_bucket(folder) as bucket:
        vstore.build("s3://bucket/source", folder / "store")
        yield folder, bucket


@pytest.fixture
def bucket(served, tmp_path, monkeypatch):
    """No keys in the environment, an empty home, and no metadata service but on loopback."""
    assert os.environ["AWS_EC2_METADATA_DISABLED"] == "true"
    for name in ("AWS_EC2_METADATA_SERVICE_ENDPOINT", "AWS_METADATA_ENDPOINT"):
        monkeypatch.setenv(name, served[1].endpoint)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".aws").mkdir()
    served[1].reset()
    return served[1]


@pytest.fixture
def read(served):
    """Read from the store and from the source, both in the bucket, past every cache."""
    opened = []

    def read():
        opened[:] = opened or [Snapshot.open("s3://bucket/store")]
        assert opened[0].get([sessions.CATALOG_KEY])[0]
        same(vstore.Reader(served[0] / "store").read()["RR"], truth(served[0] / "source"))

    return read


def write_keys(home, key_id, profile="default"):
    (home / ".aws/credentials").write_text(
        f"[{profile}]\naws_access_key_id = {key_id}\naws_secret_access_key = hush\n"
    )


def token(key_id):
    expires = (datetime.now(UTC) + timedelta(hours=1)).isoformat()
    return {"AccessKeyId": key_id, "SecretAccessKey": "hush", "Expiration": expires}


def test_a_profile_gives_keys_region_and_endpoint(bucket, read, tmp_path, monkeypatch):
    write_keys(tmp_path, "lab-key", "lab")
    (tmp_path / ".aws/config").write_text(
        f"[profile lab]\nregion = eu-north-1\nendpoint_url = {bucket.endpoint}\n"
    )
    monkeypatch.setenv("AWS_PROFILE", "lab")
    monkeypatch.delenv("AWS_REGION")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert Location.parse(bucket.url).endpoint == bucket.endpoint
    read()
    assert {request["key_id"] for request in bucket.log} == {"lab-key"}
    assert {r["region"] for r in bucket.log if r["key"].startswith("store")} == {"eu-north-1"}
    monkeypatch.setenv("AWS_PROFILE", "lba")
    assert "lba" in cli("info", "s3://bucket/store", status=2).stderr


def test_a_file_that_another_program_renews(bucket, read, tmp_path):
    for key_id in ("monday", "tuesday"):
        write_keys(tmp_path, key_id)
        bucket.set(key_ids=[key_id])
        read()
    bucket.set(key_ids=["wednesday"])
    with pytest.raises(OutageError, match=r"AccessDenied.*credentials") as caught:
        read()
    assert "hush" not in str(caught.value)


def test_a_credential_process(bucket, read, tmp_path):
    command = shlex.join(["cat", str(tmp_path / "token")])
    (tmp_path / ".aws/config").write_text(f"[default]\ncredential_process = {command}\n")
    for key_id in ("first", "second"):
        (tmp_path / "token").write_text(json.dumps({"Version": 1, **token(key_id)}))
        bucket.set(key_ids=[key_id])
        read()


def test_tokens_from_an_endpoint_are_renewed_before_they_expire(bucket, read, monkeypatch):
    answers = [
        token("first") | {"Expiration": (datetime.now(UTC) + timedelta(minutes=5)).isoformat()}
    ]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(json.dumps({"Token": "t", **answers[-1]}).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", address)
        monkeypatch.setattr(credentials, "_REUSE_SECONDS", 0)
        try:
            read()
            assert {request["key_id"] for request in bucket.log} == {"first"}
            answers.append(token("second"))
            bucket.reset()
            read()
        finally:
            server.shutdown()
    assert {request["key_id"] for request in bucket.log} == {"second"}


def test_without_credentials_nothing_is_asked(bucket, tmp_path):
    for command in (["info", "s3://bucket/store"], ["build", "s3://bucket/source", tmp_path / "s"]):
        assert "No AWS credentials" in cli(*command, status=1).stderr
    assert not bucket.log


def test_a_rebuild_with_the_bare_url_stays_anonymous(bucket, served, tmp_path):
    bucket.set(key_ids=[""])
    first = vstore.build("s3://bucket/source?anonymous=true&region=eu-west-3", tmp_path / "s")
    again = vstore.build("s3://bucket/source", tmp_path / "s")
    assert (again.source, again.committed) == (first.source, False)
    same(vstore.Reader(tmp_path / "s").read()["RR"], truth(served[0] / "source"))


@pytest.mark.parametrize(
    ("url", "path", "region"),
    [
        ("s3://b/in/??1.nc", "in/??1.nc", "us-east-1"),
        ("s3://b/in/a?.nc?region=r", "in/a?.nc", "r"),
        ("s3://b/year=20??/month=01", "year=20??/month=01", "us-east-1"),
        ("s3://b/in/a?", "in/a?", "us-east-1"),
    ],
)
def test_a_question_mark_is_a_wildcard_unless_settings_follow(url, path, region):
    location = Location.parse(url)
    assert (location.path, location.region) == (path, region)
    assert Location.parse(str(location)) == location
