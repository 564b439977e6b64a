"""Listing, identifying and reading source files, local or in a bucket. Nothing here writes."""

import os
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from functools import cache, lru_cache
from itertools import groupby
from typing import Any

import xxhash
from msgspec.structs import replace

from vstore.errors import SourceError
from vstore.schema.values import Fingerprint
from vstore.storage.location import Location

type Range = tuple[int, int]
"""Offset and length."""

_BLOCK = 1 << 18
_MERGE_GAP = 1 << 13
_MERGED_BYTES = 1 << 23
_REQUESTS = 16
_TRIES = 5


class MissingFileError(SourceError):
    """A source file does not exist."""


@cache
def _bucket(root: Location) -> Any:
    from obstore import store

    settings: dict[str, Any] = {
        "client_options": {"allow_http": root.allows_http, "timeout": timedelta(minutes=30)},
        "retry_config": {"max_retries": _TRIES - 1, "retry_timeout": timedelta(seconds=60)},
        "endpoint": root.endpoint,
        "region": root.region,
        "account_name": root.account,
        "skip_signature": root.anonymous or None,
    }
    kind = {"s3": store.S3Store, "gs": store.GCSStore, "az": store.AzureStore}[root.scheme]
    return kind(root.bucket, **{key: value for key, value in settings.items() if value})


@contextmanager
def _reading(root: Location, path: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise MissingFileError(
            f"The source file {root.show(path)} is missing. Restore it; if the archive has moved, "
            "run `vstore relocate` or pass source_root=."
        ) from None
    except Exception as error:
        if not isinstance(error, OSError) and "obstore" not in type(error).__module__:
            raise
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise SourceError(f"Cannot read {root.show(path)}: {cause}") from None


def _local_fingerprint(path: str, status: os.stat_result) -> Fingerprint:
    return Fingerprint(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _remote_fingerprint(path: str, meta: Any) -> Fingerprint:
    return Fingerprint(path, meta["size"], etag=meta["e_tag"] or "")


def fingerprint_of(root: Location, path: str) -> Fingerprint:
    """The file as the storage describes it now, without a digest."""
    with _reading(root, path):
        if root.is_local:
            return _local_fingerprint(path, os.stat(root.child(path)))
        return _remote_fingerprint(path, _bucket(root).head(root.child(path)))


def is_file(location: Location) -> bool:
    if location.is_local:
        return os.path.isfile(location.path)
    try:
        return bool(location.path and fingerprint_of(replace(location, path=""), location.path))
    except SourceError:
        return False


def list_files(
    root: Location, enter: Callable[[str], bool] = lambda _: True
) -> Iterator[Fingerprint]:
    """Every regular file below `root`; a broken link has size -1. `enter` picks local folders."""
    if root.is_local:
        yield from _walk(root, "", enter, frozenset())
        return
    with _reading(root, ""):
        for batch in _bucket(root).list(root.path or None):
            for meta in batch:
                yield _remote_fingerprint(meta["path"].removeprefix(root.child("")), meta)


def _walk(
    root: Location, folder: str, enter: Callable[[str], bool], above: frozenset[str]
) -> Iterator[Fingerprint]:
    real = os.path.realpath(root.child(folder))
    if real in above:
        return
    with _reading(root, folder):
        names = sorted(os.listdir(real))
    for name in names:
        path = folder + name
        try:
            status = os.stat(root.child(path))
        except OSError:
            yield Fingerprint(path, -1)
            continue
        if stat.S_ISREG(status.st_mode):
            yield _local_fingerprint(path, status)
        elif stat.S_ISDIR(status.st_mode) and enter(path):
            yield from _walk(root, f"{path}/", enter, above | {real})


def first_bytes(root: Location, fingerprint: Fingerprint, count: int) -> bytes:
    count = min(count, fingerprint.size)
    with _reading(root, fingerprint.path):
        if root.is_local:
            with open(root.child(fingerprint.path), "rb") as file:
                return file.read(count)
        if not count:
            return b""
        return bytes(_bucket(root).get_range(root.child(fingerprint.path), start=0, length=count))


def digest_of(
    root: Location, fingerprint: Fingerprint, sink: Callable[[memoryview], object] = lambda _: None
) -> str:
    """The hash of a whole file, which must keep its fingerprint. `sink` gets its bytes."""
    _outwait_clock(fingerprint)
    digest = xxhash.xxh3_128()
    with _reading(root, fingerprint.path):
        for block in _blocks(root, fingerprint.path):
            digest.update(block)
            sink(block)
    require_untouched(root, fingerprint)
    return digest.hexdigest()


def _blocks(root: Location, path: str) -> Iterator[memoryview]:
    if not root.is_local:
        yield from (memoryview(part) for part in _bucket(root).get(root.child(path)).stream())
        return
    buffer = memoryview(bytearray(_BLOCK))
    with open(root.child(path), "rb", buffering=0) as file:
        while count := file.readinto(buffer):
            yield buffer[:count]


def _outwait_clock(fingerprint: Fingerprint) -> None:
    """A write in the same tick of the file system's clock would leave the fingerprint as it is."""
    tick = 0.02 if fingerprint.ctime_ns % 10**9 else 2.0
    age = time.time() - fingerprint.ctime_ns / 1e9
    if 0 <= age < tick:
        time.sleep(tick - age)


def require_untouched(root: Location, fingerprint: Fingerprint) -> None:
    if not fingerprint_of(root, fingerprint.path).looks_like(fingerprint):
        raise SourceError(
            f"{root.show(fingerprint.path)} changed while it was being read. "
            "Try again when it is whole."
        )


def has_content_of(root: Location, now: Fingerprint, indexed: Fingerprint) -> bool:
    """Whether the file is still the one that was indexed, however it was touched or copied."""
    if now.looks_like(indexed):
        return True
    comparable = now.size == indexed.size and bool(indexed.digest)
    return comparable and _remembered_digest(root, now) == indexed.digest


_remembered_digest = lru_cache(maxsize=1 << 16)(digest_of)


def require_unchanged(
    root: Location, indexed: Fingerprint, now: Fingerprint | None = None
) -> Fingerprint:
    now = now or fingerprint_of(root, indexed.path)
    if not has_content_of(root, now, indexed):
        raise SourceError(
            f"The source file {root.show(indexed.path)} has changed since it was indexed. "
            "Restore it, or run `vstore build` to index it anew."
        )
    return now


def _merge(ranges: Sequence[Range]) -> list[tuple[int, int, list[int]]]:
    """Start, end and members of the few reads that cover many neighbouring ranges."""
    merged: list[tuple[int, int, list[int]]] = []
    members: list[int] = []
    start = end = 0
    for index in sorted(range(len(ranges)), key=ranges.__getitem__):
        offset, length = ranges[index]
        if members and (offset - end > _MERGE_GAP or end - start > _MERGED_BYTES):
            merged.append((start, end, members))
            members = []
        if not members:
            start = end = offset
        members.append(index)
        if offset + length > end:
            end = offset + length
    return [*merged, (start, end, members)] if members else merged


def _short_read(root: Location, fingerprint: Fingerprint) -> SourceError:
    return SourceError(
        f"{root.show(fingerprint.path)} ends before its chunks do. Restore the file."
    )


def read_local(root: Location, indexed: Fingerprint, ranges: Sequence[Range]) -> list[memoryview]:
    """Byte ranges of a local file, which is proven to be the indexed one after they are read."""
    parts = [memoryview(b"")] * len(ranges)
    complete = True
    with _reading(root, indexed.path):
        # Non-blocking, so that a pipe in the file's place cannot hang the open.
        descriptor = os.open(root.child(indexed.path), os.O_RDONLY | os.O_NONBLOCK)
        try:
            before = _local_fingerprint(indexed.path, os.fstat(descriptor))
            require_unchanged(root, indexed, before)
            for start, end, members in _merge(ranges):
                data = memoryview(os.pread(descriptor, end - start, start))
                complete &= len(data) == end - start
                for index in members:
                    offset, length = ranges[index]
                    parts[index] = data[offset - start : offset - start + length]
            require_unchanged(root, indexed, _local_fingerprint(indexed.path, os.fstat(descriptor)))
        finally:
            os.close(descriptor)
    if not complete:
        raise _short_read(root, indexed)
    return parts


def read_remote(root: Location, wanted: Sequence[tuple[Fingerprint, Range]]) -> list[bytes]:
    """Byte ranges of objects, fetched concurrently; each answer's ETag is checked."""
    parts = [b""] * len(wanted)

    def fetch(indexed: Fingerprint, start: int, end: int, members: list[int]) -> None:
        with _reading(root, indexed.path):
            answer = _bucket(root).get(root.child(indexed.path), options={"range": (start, end)})
            require_unchanged(root, indexed, _remote_fingerprint(indexed.path, answer.meta))
            data = memoryview(answer.bytes())
        if len(data) != end - start:
            raise _short_read(root, indexed)
        for index in members:
            offset, length = wanted[index][1]
            parts[index] = bytes(data[offset - start : offset - start + length])

    requests = []
    order = sorted(range(len(wanted)), key=lambda index: wanted[index][0].path)
    for fingerprint, group in groupby(order, key=lambda index: wanted[index][0]):
        indices = list(group)
        for start, end, members in _merge([wanted[index][1] for index in indices]):
            requests.append((fingerprint, start, end, [indices[member] for member in members]))
    if len(requests) == 1:
        fetch(*requests[0])
    else:
        with ThreadPoolExecutor(_REQUESTS) as pool:
            list(pool.map(lambda request: fetch(*request), requests))
    return parts
