"""Finding the files that references point into."""

import os
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from vstore.builder.sources.kerchunk.keys import unusable
from vstore.storage.location import Location


def common_root(
    urls: Sequence[str], folder: str, known: Location | None, settings: str
) -> tuple[Location, list[str]]:
    """The deepest folder above all files, or the store's `known` one, and their paths in it.

    `folder` holds the references, and `settings` is a URL's query for the files' bucket.
    """
    schemes = [url.partition("://")[0] if "://" in url else "file" for url in urls]
    names = [url.removeprefix(f"{scheme}://") for url, scheme in zip(urls, schemes, strict=True)]
    if set(schemes) <= {"file", "local"}:
        top, paths = Location("file", ""), _local_paths(names, folder, known)
    else:
        buckets = {(s, name.partition("/")[0]) for s, name in zip(schemes, names, strict=True)}
        if len(buckets) > 1:
            raise unusable("its files are in more than one bucket, server or file system")
        url = "://".join(buckets.pop())
        # It would be read as settings, and could send this user's credentials to any endpoint.
        if "?" in url:
            raise unusable("the name of its files' bucket or server has a question mark")
        top = Location.parse(f"{url}?{settings}" if settings else url, saved=known)
        paths = [name.partition("/")[2] for name in names]
        if top.is_web:
            paths = [Location.parse(url).path for url in urls]
    root = replace(top, path=posixpath.commonpath([posixpath.dirname(path) for path in paths]))
    if known and root.show("").startswith(known.show("")):
        root = replace(root, path=known.path)
    return root, [path.removeprefix(root.child("")) for path in paths]


def _local_paths(names: Sequence[str], folder: str, known: Location | None) -> list[str]:
    """Relative names count from the working folder, as in fsspec, or else from `folder`.

    Once a store is built, they mean its files, wherever a later command is run.
    """
    names = [os.path.expanduser(name) for name in names]

    def below(base: str | Path, relative: Sequence[str] = names) -> list[str]:
        return [os.path.abspath(os.path.join(base, name)) for name in relative]

    readings = [below(os.getcwd()), below(folder)]
    if known and known.is_local:
        descending = [re.sub(r"^(\.\./)+", "", os.path.normpath(name)) for name in names]
        bases = [Path(known.path), *Path(known.path).parents]
        in_store = [*readings, *(below(base, descending) for base in bases)]
        prefix = known.child("")
        readings[:0] = [paths for paths in in_store if all(p.startswith(prefix) for p in paths)]
    for paths in readings:
        if all(map(os.path.isfile, paths)):
            return paths
    return max(readings, key=lambda paths: sum(map(os.path.isfile, paths)))
