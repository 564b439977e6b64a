"""An S3 bucket over a folder, on loopback, that counts what it serves and can misbehave.

It runs in a process of its own, so it does not compete for the interpreter with what is measured.
"""

import hashlib
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import contextmanager
from email.utils import formatdate
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import patch
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

BEHAVIOUR = {
    "latency": 0.0,  # seconds before each answer
    "spared": 0,  # requests that are served well before the next four apply
    "down_until": 0.0,  # a time.time() until which connections are dropped
    "silent": 0,  # requests that get no answer
    "cut": 0,  # answers that end halfway
    "busy": 0,  # requests that get 503
    "key_ids": None,  # the access key ids that are let in, "" being no signature; None for all
    "opaque_etags": False,  # ETags that are not the MD5, as after a multipart upload
}


class Bucket:
    """The test's handle on the server."""

    url = "s3://bucket"

    def __init__(self, endpoint):
        self.endpoint = endpoint

    def _ask(self, change):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"{self.endpoint}/control", json.dumps(change).encode(), 30) as answer:
            return json.load(answer)

    def set(self, **behaviour):
        assert behaviour.keys() <= BEHAVIOUR.keys()
        self._ask(behaviour)

    def go_down(self, seconds, *, after=0):
        self.set(down_until=time.time() + seconds, spared=after)

    def reset(self):
        """Behave well again, and count from nothing."""
        self._ask({**BEHAVIOUR, "log": [], "most_in_flight": 0})

    @property
    def log(self):
        """A dictionary for each request: method, key, key_id, region and bytes of the object."""
        return self._ask({})["log"]

    @property
    def bytes_sent(self):
        return sum(request["bytes"] for request in self.log)

    @property
    def keys_read(self):
        return {request["key"] for request in self.log if request["bytes"]}

    @property
    def most_in_flight(self):
        return self._ask({})["most_in_flight"]


@contextmanager
def serve_bucket(folder):
    """Serve `folder` as s3://bucket/, with the environment pointing at it."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    with socket.create_server(("127.0.0.1", 0), backlog=512) as listener:
        endpoint = f"http://127.0.0.1:{listener.getsockname()[1]}"
        command = [sys.executable, "-I", __file__, str(folder), str(listener.fileno())]
        server = subprocess.Popen(command, pass_fds=[listener.fileno()], stdin=subprocess.PIPE)
    settings = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": "vstore-test-user",
        "AWS_SECRET_ACCESS_KEY": "vstore-test-secret",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with server, patch.dict(os.environ, settings):
        try:
            yield Bucket(endpoint)
        finally:
            server.kill()


@cache
def _md5(path, *_version):
    return hashlib.md5(path.read_bytes()).hexdigest()


class QuietHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


class _Handler(QuietHandler):
    def refuse(self, status, code):
        self.answer(status, f"<Error><Code>{code}</Code></Error>".encode())

    def etag(self, path):
        status = path.stat()
        if self.server.state["opaque_etags"]:
            return f'"{status.st_mtime_ns:x}-2"'
        return f'"{_md5(path, status.st_ctime_ns, status.st_size)}"'

    def draw_fault(self):
        state = self.server.state
        if state["spared"]:
            state["spared"] -= 1
            return None
        if time.time() < state["down_until"]:
            return "down"
        for fault in ("silent", "cut", "busy"):
            if state[fault]:
                state[fault] -= 1
                return fault
        return None

    def do_POST(self):
        change = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.lock:
            self.server.state.update(change)
            body = json.dumps(self.server.state).encode()
        self.answer(200, body)

    def do_GET(self):
        server, state, url = self.server, self.server.state, urlsplit(self.path)
        signed = re.search(r"Credential=([^/]+)/\d+/([^/]+)", self.headers.get("Authorization", ""))
        key_id, region = signed.groups() if signed else ("", "")
        key = unquote(url.path).removeprefix("/bucket").lstrip("/")
        entry = {"method": self.command, "key": key, "key_id": key_id, "region": region, "bytes": 0}
        with server.lock:
            fault = self.draw_fault()
            state["log"].append(entry)
            server.in_flight += 1
            state["most_in_flight"] = max(state["most_in_flight"], server.in_flight)
        time.sleep(600 if fault == "silent" else state["latency"])
        with server.lock:
            server.in_flight -= 1
        self.close_connection = fault is not None
        if fault in ("down", "silent"):
            return
        if fault == "busy":
            self.refuse(503, "SlowDown")
        elif state["key_ids"] is not None and key_id not in state["key_ids"]:
            self.refuse(403, "AccessDenied")
        elif "list-type" in url.query:
            self.send_listing(parse_qs(url.query).get("prefix", [""])[0])
        elif (server.folder / key).is_file():
            self.send_object(server.folder / key, entry, cut=fault == "cut")
        else:
            self.refuse(404, "NoSuchKey")

    def do_HEAD(self):
        self.do_GET()

    def send_listing(self, prefix):
        folder, rows = self.server.folder, []
        for path in sorted(folder.rglob("*")):
            key = str(path.relative_to(folder))
            if key.startswith(prefix) and path.is_file():
                modified = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(path.stat().st_mtime))
                rows.append(
                    f"<Contents><Key>{escape(key)}</Key><Size>{path.stat().st_size}</Size><ETag>"
                    f"{self.etag(path)}</ETag><LastModified>{modified}</LastModified></Contents>"
                )
        body = f"<IsTruncated>false</IsTruncated>{''.join(rows)}"
        self.answer(200, f"<ListBucketResult>{body}</ListBucketResult>".encode())

    def send_object(self, path, entry, *, cut):
        size, modified = path.stat().st_size, formatdate(path.stat().st_mtime, usegmt=True)
        headers = {"ETag": self.etag(path), "Last-Modified": modified}
        start, end = 0, size
        if asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, end = int(asked[1]), min(size, int(asked[2] or size) + 1)
            if start >= size:
                return self.refuse(416, "InvalidRange")
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        headers["Content-Length"] = end - start
        if self.command == "GET":
            entry["bytes"] = (end - start) // 2 if cut else end - start
        with path.open("rb") as file:
            body = os.pread(file.fileno(), entry["bytes"], start)
        return self.answer(206 if asked else 200, body, headers)


def _main(folder, descriptor):
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler, bind_and_activate=False)
    server.socket = socket.socket(fileno=int(descriptor))
    server.folder, server.lock, server.in_flight = Path(folder), threading.Lock(), 0
    server.state = {**BEHAVIOUR, "log": [], "most_in_flight": 0}
    server.handle_error = lambda *_: None  # Clients hang up when they give up.
    threading.Thread(target=server.serve_forever, daemon=True).start()
    sys.stdin.read()  # Ends with the test's process, however that ends.


if __name__ == "__main__":
    _main(*sys.argv[1:])
