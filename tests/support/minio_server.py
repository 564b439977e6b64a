"""A MinIO server on loopback."""

import os
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from obstore.store import S3Store

USER, SECRET, REGION, BUCKET = "vstore-test-user", "vstore-test-secret", "us-east-1", "bucket"


def environment(endpoint: str) -> dict[str, str]:
    """With these, no client looks for credentials or a server anywhere else."""
    return {
        "AWS_ACCESS_KEY_ID": USER,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": REGION,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def bucket(endpoint: str) -> S3Store:
    return S3Store(
        BUCKET,
        endpoint=endpoint,
        region=REGION,
        access_key_id=USER,
        secret_access_key=SECRET,
        client_options={"allow_http": True},
    )


def upload(endpoint: str, folder: Path, prefix: str) -> None:
    store = bucket(endpoint)
    for path in folder.rglob("*"):
        if path.is_file():
            store.put(f"{prefix}/{path.relative_to(folder)}", path)


@contextmanager
def serve(folder: Path) -> Iterator[str]:
    """Yields the endpoint. `make` names the program in $MINIO."""
    (folder / "data" / BUCKET).mkdir(parents=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    quiet = dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off")
    settings = os.environ | quiet | {"MINIO_ROOT_USER": USER, "MINIO_ROOT_PASSWORD": SECRET}
    command = [os.environ.get("MINIO", "minio"), "server", "--quiet", "--address", address]
    command += ["--certs-dir", str(folder / "certs"), str(folder / "data")]
    with subprocess.Popen(command, env=settings, stdout=subprocess.DEVNULL) as server:
        try:
            _wait_until_ready(f"http://{address}")
            yield f"http://{address}"
        finally:
            server.kill()


def _wait_until_ready(endpoint: str) -> None:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(300):
        try:
            direct.open(f"{endpoint}/minio/health/cluster", timeout=2).close()
        except OSError:
            time.sleep(0.1)
        else:
            return
    raise TimeoutError("MinIO did not start")
