"""Listing, identifying and reading source files, local or in a bucket. Nothing here writes."""

import os
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import batched, groupby

import xxhash
from msgspec.structs import replace

from vstore.errors import AccessError, MissingFileError, SourceError, log
from vstore.processes.forks import SharedSet, read_safely
from vstore.schema.values import Fingerprint
from vstore.storage.buckets import etags, objects
from vstore.storage.location import Location

type Range = tuple[int, int]
"""Offset and length."""

_BLOCK = 1 << 18
_MERGE_GAP = 1 << 13
_MERGED_BYTES = 1 << 23
_DOWNLOADS = 4


@contextmanager
def _reading(root: Location, path: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise MissingFileError.of(root.show(path)) from None
    except OSError as error:
        raise SourceError(f"Cannot read {root.show(path)}: {error.strerror or error}") from None


def _local_fingerprint(path: str, status: os.stat_result) -> Fingerprint:
    return Fingerprint(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def fingerprint_of(root: Location, path: str) -> Fingerprint:
    """The file as the storage describes it now, without a digest."""
    if not root.is_local:
        return objects.head(root, path)
    with _reading(root, path):
        return _local_fingerprint(path, os.stat(root.child(path)))


def is_file(location: Location) -> bool:
    if location.is_local:
        return os.path.isfile(location.path)
    try:
        return bool(location.path and fingerprint_of(replace(location, path=""), location.path))
    except (SourceError, AccessError):
        # A bucket may answer so for a key that is only a prefix. The listing decides.
        return False


def list_files(
    root: Location, enter: Callable[[str], bool] = lambda _: True
) -> Iterator[Fingerprint]:
    """Every regular file below `root`; a broken link has size -1. `enter` picks local folders."""
    return _walk(root, "", enter, frozenset()) if root.is_local else objects.list_objects(root)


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
    if not root.is_local:
        return bytes(read_ranges(root, fingerprint, [(0, count)])[0])
    with _reading(root, fingerprint.path), open(root.child(fingerprint.path), "rb") as file:
        return file.read(count)


def digest_of(
    root: Location, fingerprint: Fingerprint, sink: Callable[[memoryview], object] = lambda _: None
) -> str:
    """The hash of a whole file, which must keep its fingerprint. `sink` gets its bytes."""
    _outwait_clock(fingerprint)
    digest = xxhash.xxh3_128()
    with _reading(root, fingerprint.path):
        for block in _blocks(root, fingerprint):
            digest.update(block)
            sink(block)
    return digest.hexdigest()


def _blocks(root: Location, fingerprint: Fingerprint) -> Iterator[memoryview]:
    if root.is_local:
        buffer = memoryview(bytearray(_BLOCK))
        with open(root.child(fingerprint.path), "rb", buffering=0) as file:
            while count := file.readinto(buffer):
                yield buffer[:count]
        require_untouched(root, fingerprint)
        return
    # In parts, so that a broken connection costs one part and not the file.
    path, size = fingerprint.path, fingerprint.size
    spans = [(path, at, min(at + _MERGED_BYTES, size)) for at in range(0, size, _MERGED_BYTES)]
    for batch in batched(spans, _DOWNLOADS):
        for now, data in objects.get_spans(root, batch):
            require_untouched(root, fingerprint, now)
            yield memoryview(data)


def _outwait_clock(fingerprint: Fingerprint) -> None:
    """A write in the same tick of the file system's clock would leave the fingerprint as it is."""
    tick = 0.02 if fingerprint.ctime_ns % 10**9 else 2.0
    age = time.time() - fingerprint.ctime_ns / 1e9
    if 0 <= age < tick:
        time.sleep(tick - age)


def require_untouched(
    root: Location, fingerprint: Fingerprint, now: Fingerprint | None = None
) -> None:
    if not (now or fingerprint_of(root, fingerprint.path)).looks_like(fingerprint):
        raise SourceError(
            f"{root.show(fingerprint.path)} changed while it was being read. "
            "Try again when it is whole."
        )


def recognise(root: Location, now: Fingerprint, indexed: Fingerprint) -> Fingerprint | None:
    """`now` with its digest, if hashing it proves that it has the indexed content.

    The proof is the indexed digest or, for an object that was not hashed, an ETag made from MD5.
    """
    if now.size != indexed.size:
        return None
    if indexed.digest:
        is_same = digest_of(root, now) == indexed.digest
        return replace(now, digest=indexed.digest) if is_same else None
    if not etags.may_match(now, indexed):
        return None
    check = etags.Check(indexed)
    digest = digest_of(root, now, check.update)
    return replace(now, digest=digest) if check.matches() else None


# A DataLoader forks new workers in each epoch, which would hash and warn all over again.
_recognised, _warned_of = SharedSet(), SharedSet()


@lru_cache(maxsize=1 << 16)
def _has_content_of(root: Location, now: Fingerprint, indexed: Fingerprint) -> bool:
    if (root, now, indexed) in _recognised:
        return True
    compared = root, now, indexed
    if not (recognise(*compared) if root.is_local else read_safely(recognise, *compared)):
        return False
    _recognised.add((root, now, indexed))
    if root not in _warned_of:
        _warned_of.add(root)
        log.warning(
            "%s is unchanged, but was touched, copied or given other permissions since it was "
            "indexed. Each such file is read whole before its first use, which is slow. To end "
            "that, run `vstore build` again, or `vstore relocate` if the archive has moved, and "
            "read the snapshot that it makes.",
            root.show(indexed.path),
        )
    return True


def require_unchanged(
    root: Location, indexed: Fingerprint, now: Fingerprint | None = None
) -> Fingerprint:
    """The file must still be the one that was indexed, however it was touched or copied."""
    now = now or fingerprint_of(root, indexed.path)
    if now.looks_like(indexed) or _has_content_of(root, now, indexed):
        return now
    copy = ""
    if indexed.etag and not indexed.digest and now.size == indexed.size:
        copy = " If it is a copy: `vstore build --checksum` lets a store recognise any copy."
    raise SourceError(
        f"The source file {root.show(indexed.path)} has changed since it was indexed. "
        f"Restore it, or run `vstore build` to index it anew.{copy}"
    )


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


def read_remote(root: Location, wanted: Sequence[tuple[Fingerprint, Range]]) -> list[memoryview]:
    """Byte ranges of objects, fetched concurrently; each answer's ETag is checked."""
    requests = []
    filled = [index for index, (_, (_, length)) in enumerate(wanted) if length]
    filled.sort(key=lambda index: wanted[index][0].path)
    for fingerprint, group in groupby(filled, key=lambda index: wanted[index][0]):
        indices = list(group)
        for start, end, members in _merge([wanted[index][1] for index in indices]):
            requests.append((fingerprint, start, end, [indices[member] for member in members]))
    spans = [(file.path, start, end) for file, start, end, _ in requests]
    answers = read_safely(objects.get_spans, root, spans)
    parts = [memoryview(b"")] * len(wanted)
    for (indexed, start, end, members), (now, answer) in zip(requests, answers, strict=True):
        require_unchanged(root, indexed, now)
        data = memoryview(answer)
        if len(data) != end - start:
            raise _short_read(root, indexed)
        for index in members:
            offset, length = wanted[index][1]
            parts[index] = data[offset - start : offset - start + length]
    return parts


def read_ranges(root: Location, indexed: Fingerprint, ranges: Sequence[Range]) -> list[memoryview]:
    """Byte ranges of one file, local or in a bucket, which must be the indexed one."""
    if root.is_local:
        return read_local(root, indexed, ranges)
    return read_remote(root, [(indexed, span) for span in ranges])
