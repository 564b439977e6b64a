"""Objects in a bucket."""

from collections.abc import Buffer, Callable, Iterator, Sequence
from typing import Any, NamedTuple

from vstore.processes.forks import read_safely
from vstore.schema.values import Fingerprint
from vstore.storage.files.globs import EVERYTHING, Selector, folders_above
from vstore.storage.files.remote import RemoteSource
from vstore.storage.location import Location
from vstore.storage.remote import objects, s3
from vstore.storage.remote.limits import REQUESTS_AT_ONCE, concurrently
from vstore.storage.remote.retries import retrying, wait_for_server

_LAST_CHARACTER = "\U0010ffff"


class _Query(NamedTuple):
    """One page of the paths that begin with `prefix`, at any depth or up to the next slash."""

    prefix: str
    deep: bool
    token: str = ""
    after: str = ""


def _queries(folder: str, selector: Selector) -> list[_Query]:
    starts = selector.starts(folder)
    if starts is None:
        return [_Query(folder, deep=True)]
    return [_Query(folder + start.text, deep=False) for start in starts]


class BucketSource(RemoteSource):
    async def _head(self, path: str) -> Fingerprint:
        return await objects.head(self.root, path)

    async def _get(self, path: str, start: int, end: int) -> tuple[Fingerprint, Buffer]:
        return await objects.get(self.root, path, start, end)

    def _call[T](self, method: Callable[..., T], *args: Any) -> T:
        return read_safely(method, *args)

    def list(
        self, selector: Selector = EVERYTHING, without: Location | None = None
    ) -> Iterator[Fingerprint]:
        """Folder by folder as far as the selector narrows the names, and all at once below."""
        skipped = None
        if without and self.root.holds(without):
            skipped = without.child("").removeprefix(self.root.child(""))[:-1]

        def enters(folder: str) -> bool:
            return folder != skipped and selector.enters(folder)

        queries = _queries("", selector)
        while queries:
            asked, queries = queries[-REQUESTS_AT_ONCE:], queries[:-REQUESTS_AT_ONCE]
            for query, page in zip(asked, self._call(self._pages, asked), strict=True):
                folder, closed = "", None
                for file in page.files:
                    parent, _, name = file.path.rpartition("/")
                    if parent != folder:
                        above = folders_above(file.path)
                        folder, closed = parent, next((f for f in above if not enters(f)), None)
                    # A key without a name stands for an empty folder.
                    if name and closed is None and selector.admits(file.path):
                        yield file
                # The selector may have learned from this page's files.
                closed = next((f for f in folders_above(f"{folder}/") if f and not enters(f)), None)
                for folder in page.folders:
                    if all(map(enters, folders_above(f"{folder}/"))):
                        queries += _queries(f"{folder}/", selector)
                if page.token and closed is None:
                    queries.append(query._replace(token=page.token, after=""))
                elif page.token and len(closed or "") >= len(query.prefix):
                    queries.append(query._replace(token="", after=f"{closed}/{_LAST_CHARACTER}"))

    def _pages(self, queries: Sequence[_Query]) -> Sequence[s3.Page]:
        return wait_for_server(concurrently(self._page, queries))

    async def _page(self, query: _Query) -> s3.Page:
        root, (prefix, deep, token, after) = self.root, query
        if s3.can_list(root):
            return await retrying(
                lambda: s3.list_page(root, prefix, deep=deep, token=token, after=after),
                root,
                f"read {root.show(prefix)}",
            )
        page = await objects.list_folder(root, prefix.rpartition("/")[0], deep=deep)
        return s3.Page(
            [file for file in page.files if file.path.startswith(prefix)],
            [folder for folder in page.folders if folder.startswith(prefix)],
        )
