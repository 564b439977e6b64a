"""A bucket of any keys, on loopback, that lists in pages as S3, Google and Azure do."""

import hashlib
import re
import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

from support.bucket import QuietHandler

DATE = "Mon, 03 Feb 2020 04:05:06 GMT"


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.reset({})

    def reset(self, objects):
        self.objects, self.page_size, self.region = objects, 5, None
        self.failing_pages, self.wants_signature = (), False
        self.pages, self.signed = [], 0


@contextmanager
def serve_paged_bucket():
    with _Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Handler(QuietHandler):
    def do_GET(self):  # noqa: N802
        server, url = self.server, urlsplit(self.path)
        query, signature = dict(parse_qsl(url.query)), self.headers.get("Authorization", "")
        server.signed += bool(signature or self.headers.get("x-amz-security-token"))
        if server.region and f"/{server.region}/" not in signature:
            moved = b"<Error><Code>PermanentRedirect</Code></Error>"
            return self.answer(301, moved, {"x-amz-bucket-region": server.region})
        if server.wants_signature and not signature:
            return self.answer(403, b"<Error><Code>AccessDenied</Code></Error>")
        if "list-type" in query or "comp" in query:
            server.pages.append(query)
            if len(server.pages) in server.failing_pages:
                return self.answer(503, b"<Error><Code>SlowDown</Code></Error>")
            page = self.azure_page(query) if "comp" in query else self.s3_page(query)
            return self.answer(200, page.encode())
        key = unquote(url.path).removeprefix("/bucket/")
        if key not in server.objects:
            return self.answer(404)
        data, headers = server.objects[key], {"ETag": f'"{self.etag(key)}"', "Last-Modified": DATE}
        if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            start, last = int(asked[1]), min(int(asked[2]), len(data) - 1)
            headers["Content-Range"] = f"bytes {start}-{last}/{len(data)}"
            data = data[start : last + 1]
        return self.answer(206 if asked else 200, data, headers)

    def do_HEAD(self):  # noqa: N802
        self.do_GET()

    def etag(self, key):
        return hashlib.md5(self.server.objects[key]).hexdigest()

    def page(self, query, after):
        """The keys and the folders of one page, and the name after which the next begins."""
        prefix, objects = query.get("prefix", ""), self.server.objects
        ends = "/" if "delimiter" in query else "\0"
        names = {
            (prefix + name + end, bool(end))
            for key in objects
            if key.startswith(prefix)
            for name, end, _ in [key.removeprefix(prefix).partition(ends)]
        }
        left = sorted(entry for entry in names if entry[0] > after)
        page = left[: self.server.page_size]
        keys, folders = ([n for n, is_folder in page if is_folder == kind] for kind in (0, 1))
        return keys, folders, escape(page[-1][0]) if len(left) > len(page) else ""

    def s3_page(self, query):
        after = query.get("continuation-token") or query.get("start-after", "")
        keys, folders, token = self.page(query, after)
        rows = [f"<NextContinuationToken>{token}</NextContinuationToken>"] if token else []
        rows += (
            f"<Contents><Key>{escape(key)}</Key><Size>{len(self.server.objects[key])}</Size><ETag>"
            f'"{self.etag(key)}"</ETag><LastModified>2020-02-03T04:05:06Z</LastModified></Contents>'
            for key in keys
        )
        rows += (f"<CommonPrefixes><Prefix>{escape(f)}</Prefix></CommonPrefixes>" for f in folders)
        return f"<ListBucketResult>{''.join(rows)}</ListBucketResult>"

    def azure_page(self, query):
        keys, folders, token = self.page(query, query.get("marker", ""))
        rows = [
            f"<Blob><Name>{escape(key)}</Name><Properties><Last-Modified>{DATE}</Last-Modified>"
            f"<Etag>{self.etag(key)}</Etag><Content-Type>text/plain</Content-Type><Content-Length>"
            f"{len(self.server.objects[key])}</Content-Length></Properties></Blob>"
            for key in keys
        ]
        rows += (f"<BlobPrefix><Name>{escape(folder)}</Name></BlobPrefix>" for folder in folders)
        more = f"<NextMarker>{token}</NextMarker>" if token else ""
        return f"<EnumerationResults><Blobs>{''.join(rows)}</Blobs>{more}</EnumerationResults>"
