"""Files on a web server, found by the links of its index pages."""

import time
from collections.abc import Buffer, Iterator, Sequence
from contextlib import suppress
from html.parser import HTMLParser
from itertools import batched
from urllib.parse import unquote, urljoin, urlsplit

from vstore.errors import MissingFileError, SourceError
from vstore.schema.values import Fingerprint
from vstore.storage.files.globs import EVERYTHING, Selector
from vstore.storage.files.remote import RemoteSource
from vstore.storage.location import Location
from vstore.storage.remote import web
from vstore.storage.remote.limits import REQUESTS_AT_ONCE, concurrently
from vstore.storage.remote.retries import wait_for_server

_DEEPEST = 32
"""A server may show a link to a folder above as endlessly many folders."""


class _Links(HTMLParser):
    """The targets of a page's links. Their texts are of no use, since servers shorten them."""

    def __init__(self, page: str) -> None:
        super().__init__()
        self.targets: list[str] = []
        self.feed(page)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (target := dict(attrs).get("href")):
            self.targets.append(target)


def paths_below(page: str, url: str) -> set[str]:
    """What the page at `url` links to below itself, decoded. Folders end in a slash."""
    own, found = urlsplit(url), set()
    folder = unquote(own.path, errors="surrogateescape").rpartition("/")[0] + "/"
    for target in _Links(page).targets:
        with suppress(ValueError):
            link = urlsplit(urljoin(url, target.strip()))
            path = unquote(link.path, errors="surrogateescape")
            # A query sorts the page, or asks for another view of a file.
            if link.netloc == own.netloc and not link.query and path.startswith(folder):
                below = path.removeprefix(folder)
                if {"", ".", ".."}.isdisjoint(below.removesuffix("/").split("/")):
                    found.add(below)
    return found


class WebSource(RemoteSource):
    async def _head(self, path: str) -> Fingerprint:
        return await web.head(self.root, path)

    async def _get(self, path: str, start: int, end: int) -> tuple[Fingerprint, Buffer]:
        return await web.get(self.root, path, start, end)

    def list(
        self, selector: Selector = EVERYTHING, without: Location | None = None
    ) -> Iterator[Fingerprint]:
        """An index shows neither seconds nor exact sizes, so each chosen file is asked for them."""
        folders, seen, newest = [""], set[str](), 0
        while folders:
            asked, folders = folders[-REQUESTS_AT_ONCE:], folders[:-REQUESTS_AT_ONCE]
            found = wait_for_server(concurrently(lambda f: self._entries(f, selector), asked))
            paths = sorted(set[str]().union(*found) - seen)
            seen.update(paths)
            folders += (p for p in paths if p.endswith("/") and selector.enters(p[:-1]))
            chosen = (p for p in paths if not p.endswith("/") and selector.admits(p))
            for batch in batched(chosen, 1000):
                for path, file in zip(batch, self.stat_each(batch), strict=True):
                    newest = max(newest, file.mtime_ns if file else 0)
                    yield file or Fingerprint(path, -1)
        # A write in the same second as the last one would leave date and ETag as they are.
        if 0 < (rest := newest / 1e9 + 1 - time.time()) <= 1:
            time.sleep(rest)

    async def _entries(self, folder: str, selector: Selector) -> Sequence[str]:
        if folder.count("/") > _DEEPEST:
            raise SourceError(
                f"{self.root.show(folder)} is over {_DEEPEST} folders deep: a link on the server "
                "seems to lead in a circle. Leave it out with --exclude."
            )
        starts = selector.starts(folder)
        if starts and all(start.is_whole for start in starts):
            # Files that are named in full need no index, which many servers do not give.
            with suppress(MissingFileError):
                return [(await self._head(folder + start.text)).path for start in starts]
        return [folder + path for path in paths_below(*await web.index_page(self.root, folder))]
