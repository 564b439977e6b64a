"""Requests to a plain web server, through urllib3.

obstore reads no answer without a length, as index pages are, and hides status and redirects.
"""

import os
import re
import ssl
from collections.abc import Callable
from email.utils import mktime_tz, parsedate_tz
from functools import lru_cache
from typing import Any
from urllib.parse import urljoin
from urllib.request import getproxies, proxy_bypass

import urllib3

from vstore.errors import AccessError, MissingFileError, SourceError
from vstore.schema.values import Fingerprint
from vstore.storage.credentials import ca_bundle, web_headers
from vstore.storage.location import Location
from vstore.storage.remote.failures import StatusError
from vstore.storage.remote.limits import REQUESTS_AT_ONCE, in_thread, timeout_seconds
from vstore.storage.remote.objects import shrunken
from vstore.storage.remote.retries import retrying

_REDIRECTS = 10
_NO_HEAD = (405, 501)
_LARGEST_INDEX = 1 << 28

type _Answer = urllib3.BaseHTTPResponse


@lru_cache(maxsize=16)
def _connections(
    scheme: str, host: str, authority: str | None, _pid: int, _system_authority: str | None
) -> urllib3.PoolManager:
    """A fork must not share its parent's connections."""
    options: dict[str, Any] = {"maxsize": REQUESTS_AT_ONCE}
    if scheme == "https":
        options["ssl_context"] = context = ssl.create_default_context()
        if authority:
            context.load_verify_locations(authority)
    proxy = getproxies().get(scheme)
    if not proxy or proxy_bypass(host):
        return urllib3.PoolManager(**options)
    login = urllib3.util.parse_url(proxy).auth
    headers = urllib3.make_headers(proxy_basic_auth=login)
    return urllib3.ProxyManager(proxy, proxy_headers=headers, **options)


def _send[T](
    method: str, url: str, headers: dict[str, str], take: Callable[[_Answer, str], T]
) -> T:
    """`take` gets the answer and its URL. Each host on the way gets only its own password."""
    for _ in range(_REDIRECTS):
        parts = urllib3.util.parse_url(url)
        scheme, host = parts.scheme or "", parts.host or ""
        authority = ca_bundle() if scheme == "https" else None
        pool = _connections(scheme, host, authority, os.getpid(), os.environ.get("SSL_CERT_FILE"))
        answer = pool.request(
            method,
            url,
            headers={"User-Agent": "vstore", **headers, **web_headers(scheme, host)},
            timeout=timeout_seconds(),
            retries=False,
            redirect=False,
            preload_content=False,
            decode_content=False,
        )
        try:
            if method == "HEAD":
                answer.drain_conn()
            if not (target := answer.get_redirect_location()):
                return take(answer, url)
            url = urljoin(url, target)
            if not url.startswith(("https://", f"{scheme}://")):
                break
        finally:
            # A connection whose answer was read to its end is back in the pool, and stays open.
            answer.close()
    raise StatusError(answer.status)


async def _request[T](
    root: Location,
    path: str,
    method: str,
    take: Callable[[_Answer, str], T],
    headers: dict[str, str] | None = None,
    passed: tuple[int, ...] = (),
) -> T:
    """`take` gets a successful answer, or one whose status is among those `passed`."""
    url = root.show(path)

    def checked(answer: _Answer, final_url: str) -> T:
        if answer.status in (404, 410):
            raise MissingFileError.of(url)
        if answer.status == 416:
            raise shrunken(root, path)
        if answer.status not in (200, 206, *passed):
            raise StatusError(answer.status)
        return take(answer, final_url)

    def send() -> T:
        return _send(method, url, headers or {}, checked)

    return await retrying(lambda: in_thread(send), root, f"read {url}")


def _fingerprint(root: Location, path: str, answer: _Answer) -> Fingerprint:
    """Where there is no ETag, the date takes its place."""
    headers = answer.headers
    date = parsedate_tz(headers.get("Last-Modified", ""))
    seconds = mktime_tz(date) if date else 0
    etag = headers.get("ETag") or (f"date-{seconds}" if seconds else "")
    size = headers.get("Content-Length", "")
    if answer.status == 206:
        size = headers.get("Content-Range", "").rpartition("/")[2]
    return Fingerprint(path, int(size) if size.isdecimal() else 0, seconds * 10**9, etag=etag)


def _is_page(answer: _Answer) -> bool:
    return answer.headers.get("Content-Type", "").startswith(("text/html", "application/xhtml"))


async def head(root: Location, path: str) -> Fingerprint:
    """A folder, which a server shows as a page, is a missing file."""

    def take(answer: _Answer, url: str) -> Fingerprint | None:
        if answer.status in _NO_HEAD:
            return None
        file = _fingerprint(root, path, answer)
        if url.endswith("/") or (_is_page(answer) and not file.etag):
            raise MissingFileError.of(root.show(path))
        return file if answer.status == 206 or "Content-Length" in answer.headers else None

    file = await _request(root, path, "HEAD", take, passed=_NO_HEAD)
    file = file or await _request(root, path, "GET", take, {"Range": "bytes=0-0"})
    if file is None:
        raise _without_ranges(root, path)
    return file


def _without_ranges(root: Location, path: str) -> AccessError:
    return AccessError(
        f"The server {root.bucket_url} does not serve byte ranges (HTTP Range requests), so "
        f"{root.show(path)} cannot be read in place. Download the files, and build from their "
        "folder."
    )


async def get(root: Location, path: str, start: int, end: int) -> tuple[Fingerprint, bytes]:
    """The file that answered, and its bytes from `start` to `end`.

    The request has no condition, since many servers ignore those: the caller compares.
    """

    def take(answer: _Answer, _: str) -> tuple[Fingerprint, bytes]:
        file = _fingerprint(root, path, answer)
        server = f"The server {root.bucket_url}"
        if _is_page(answer) and answer.status == 200 and not file.etag:
            raise SourceError(
                f"{server} answers with a web page in place of {root.show(path)}. If it wants a "
                "password or a token, put that in ~/.netrc."
            )
        served = re.match(r"bytes (\d+)-", answer.headers.get("Content-Range", ""))
        # A small file is scanned whole, so the server must say that it could send parts later.
        has_ranges = answer.headers.get("Accept-Ranges") == "bytes"
        is_whole = has_ranges and answer.status == 200 and not start and 0 < file.size <= end
        if not is_whole and not (answer.status == 206 and served and int(served[1]) == start):
            raise _without_ranges(root, path)
        if not file.etag:
            raise AccessError(
                f"{server} gives neither an ETag nor a date for {root.show(path)}, so a change of "
                "it would go unnoticed. Download the files, and build from their folder."
            )
        return file, answer.read(decode_content=False)

    return await _request(root, path, "GET", take, {"Range": f"bytes={start}-{end - 1}"})


async def index_page(root: Location, folder: str) -> tuple[str, str]:
    """The text of a folder's page, and the URL that its links start from."""

    def take(answer: _Answer, url: str) -> tuple[str, str]:
        page = answer.read(_LARGEST_INDEX) if _is_page(answer) else None
        # A read with a limit does not notice that the connection broke. The next one does.
        if page is None or answer.read(1):
            raise MissingFileError.of(url)
        return page.decode(errors="surrogateescape"), url

    try:
        return await _request(root, folder, "GET", take)
    except MissingFileError:
        raise SourceError(
            f"{root.show(folder)} is neither a file nor a folder with an index page. Check the "
            "URL, or leave the folder out with --exclude."
        ) from None
