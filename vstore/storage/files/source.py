"""The interface of every kind of storage, and the proof that a file is the indexed one."""

import builtins
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar, Self

import xxhash
from msgspec.structs import replace

from vstore.errors import SourceError, log
from vstore.processes.forks import SharedSet
from vstore.schema.values import Fingerprint
from vstore.storage.files.globs import EVERYTHING, Selector
from vstore.storage.location import Location
from vstore.storage.remote import etags

type Range = tuple[int, int]
"""Offset and length."""
type Wanted = Iterable[tuple[Fingerprint, Sequence[Range]]]
"""Files as they were indexed, each with byte ranges. A file may occur more than once."""

_MERGE_GAP = 1 << 13
MERGED_BYTES = 1 << 23


@dataclass(frozen=True)
class ByteSource(ABC):
    """The files below one root. It can be pickled, and used in any thread or forked process."""

    root: Location
    is_remote: ClassVar[bool]
    """Whether a read waits for a network, so that it pays to ask early and for much at once."""

    @abstractmethod
    def read_ranges(self, wanted: Wanted) -> builtins.list[memoryview]:
        """The bytes of all ranges, in the order given. Neighbouring ranges are read together.

        Raises `SourceError` unless each file is still the indexed one.
        """

    @abstractmethod
    def stat(self, path: str) -> Fingerprint:
        """The file as the storage describes it now, without a digest."""

    @abstractmethod
    def stat_each(self, paths: Sequence[str]) -> builtins.list[Fingerprint | None]:
        """As `stat`, with None for each file that does not exist."""

    @abstractmethod
    def list(
        self, selector: Selector = EVERYTHING, without: Location | None = None
    ) -> Iterator[Fingerprint]:
        """The chosen files, but none in the folder `without`, in any order.

        A broken link has the size -1.
        """

    @abstractmethod
    def is_file(self, path: str) -> bool: ...

    @abstractmethod
    def blocks(self, file: Fingerprint) -> Iterator[memoryview]:
        """A whole file, which must keep its fingerprint. Each block is valid until the next."""

    def below(self, folder: str) -> Self:
        return type(self)(self.root.below(folder)) if folder else self

    def read(self, file: Fingerprint) -> bytes:
        """A whole small file."""
        return bytes(self.read_ranges([(file, [(0, file.size)])])[0])

    def digest(
        self, file: Fingerprint, sink: Callable[[memoryview], object] = lambda _: None
    ) -> str:
        """The hash of a whole file. `sink` gets its bytes."""
        digest = xxhash.xxh3_128()
        for block in self.blocks(file):
            digest.update(block)
            sink(block)
        return digest.hexdigest()

    def recognise(self, now: Fingerprint, indexed: Fingerprint) -> Fingerprint | None:
        """`now` with its digest, if hashing it proves that it has the indexed content.

        The proof is the indexed digest or, for an object that was not hashed, an ETag from MD5.
        """
        if now.size != indexed.size:
            return None
        if indexed.digest:
            is_same = self.digest(now) == indexed.digest
            return replace(now, digest=indexed.digest) if is_same else None
        if not etags.may_match(now, indexed):
            return None
        check = etags.Check(indexed)
        digest = self.digest(now, check.update)
        return replace(now, digest=digest) if check.matches() else None

    def require_untouched(self, file: Fingerprint, now: Fingerprint | None = None) -> None:
        """The file must have the very fingerprint that it had when reading began."""
        if not (now or self.stat(file.path)).looks_like(file):
            raise SourceError(
                f"{self.root.show(file.path)} changed while it was being read. "
                "Try again when it is whole."
            )

    def require_unchanged(
        self, indexed: Fingerprint, now: Fingerprint | None = None
    ) -> Fingerprint:
        """The file must still be the one that was indexed, however it was touched or copied."""
        now = now or self.stat(indexed.path)
        if now.looks_like(indexed) or _has_content_of(self, now, indexed):
            return now
        copy = ""
        if indexed.etag and not indexed.digest and now.size == indexed.size:
            copy = " If it is a copy: `vstore build --checksum` lets a store recognise any copy."
        raise SourceError(
            f"The source file {self.root.show(indexed.path)} has changed since it was indexed. "
            f"Restore it, or run `vstore build` to index it anew.{copy}"
        )

    def _ends_early(self, file: Fingerprint) -> SourceError:
        return SourceError(
            f"{self.root.show(file.path)} ends before its chunks do. Restore the file."
        )


# A DataLoader forks new workers in each epoch, which would hash and warn all over again.
_recognised, _warned_of = SharedSet(), SharedSet()


@lru_cache(maxsize=1 << 16)
def _has_content_of(source: ByteSource, now: Fingerprint, indexed: Fingerprint) -> bool:
    if (source, now, indexed) in _recognised:
        return True
    if not source.recognise(now, indexed):
        return False
    _recognised.add((source, now, indexed))
    if source not in _warned_of:
        _warned_of.add(source)
        log.warning(
            "%s is unchanged, but was touched, copied or given other permissions since it was "
            "indexed. Each such file is read whole before its first use, which is slow. To end "
            "that, run `vstore build` again, or `vstore relocate` if the archive has moved, and "
            "read the snapshot that it makes.",
            source.root.show(indexed.path),
        )
    return True


def merge_ranges(ranges: Sequence[Range]) -> list[tuple[int, int, list[int]]]:
    """Start, end and members of the few reads that cover many neighbouring ranges."""
    merged: list[tuple[int, int, list[int]]] = []
    members: list[int] = []
    start = end = 0
    for index in sorted(range(len(ranges)), key=ranges.__getitem__):
        offset, length = ranges[index]
        # The fields of a packed file overlap, and are one read however large it is.
        is_full = end - start > MERGED_BYTES and offset >= end
        if members and (offset - end > _MERGE_GAP or is_full):
            merged.append((start, end, members))
            members = []
        if not members:
            start = end = offset
        members.append(index)
        if offset + length > end:
            end = offset + length
    return [*merged, (start, end, members)] if members else merged
