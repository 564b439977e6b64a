"""One pinned state of a store: its records, and the compressed bytes of its chunks."""

import math
from collections import defaultdict
from collections.abc import Buffer, Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Self

from msgspec.structs import replace

from vstore.errors import StoreError
from vstore.processes.forks import read_safely
from vstore.schema.catalog import (
    INDEX,
    NATIVE,
    ROOT_SLOT,
    Catalog,
    Page,
    Variable,
    decode_record,
    slot_key,
)
from vstore.schema.timeaxis import TimeAxis
from vstore.schema.values import Array, Fingerprint
from vstore.storage import files, sessions
from vstore.storage.location import Location, PathLike
from vstore.storage.sessions import Address

_CACHED_PAGES = 320
_WARMED_PAGES = 32


class Reference(NamedTuple):
    file: Fingerprint
    offset: int
    length: int


type Chunk = Reference | str | None
"""Bytes in a source file, the key of a chunk in the store, or a chunk that does not exist."""


@dataclass(frozen=True)
class Snapshot:
    """Holds only an address, so it pickles small and crosses forks; the rest is cached by it."""

    address: Address

    @classmethod
    def open(cls, store: PathLike, ref: str = "main", source_root: PathLike | None = None) -> Self:
        location = Location.parse(store)
        address, last_own, edited = read_safely(sessions.find, location, str(ref))
        if source_root is not None and address.source is not None:
            address = replace(address, source=Location.parse(source_root))
        snapshot = cls(address)
        if edited := edited & snapshot.catalog.arrays.keys():
            older = f"open the last state that vstore wrote with ref={last_own!r}, "
            raise StoreError(
                f"Another tool has changed {', '.join(sorted(edited))} in {location}, so vstore's "
                f"index no longer describes it. Read it with Icechunk, {older if last_own else ''}"
                "or run `vstore build` to reset it."
            )
        if not snapshot.catalog.groups:
            raise StoreError(f"{ref!r} of {location} is an unfinished build. Open 'main'.")
        return snapshot

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, (self.address,)

    @cached_property
    def catalog(self) -> Catalog:
        return _catalog(self)

    def axis(self, group: str) -> TimeAxis:
        return _axis(self, group)

    def _call[T](self, function: Callable[..., T], *args: Any) -> T:
        if self.address.source is None:
            return function(self.address, *args)
        return read_safely(function, self.address, *args)

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        return self._call(sessions.get, keys)

    def list_keys(self, prefix: str, *, deep: bool) -> list[str]:
        return self._call(sessions.list_keys, prefix, deep)

    def record[T](self, array: str, slot: int, kind: type[T]) -> T:
        return decode_record(self.get([slot_key(array, slot)])[0], kind)

    def page(self, slot: int) -> tuple[tuple[Fingerprint, ...], Array]:
        return _page(self, slot)

    def locate(self, path: str, row: int, columns: Sequence[int]) -> list[Chunk]:
        """Where some chunks of one row of an array are."""
        entry = self.catalog.arrays[path]
        if self.address.source is None:
            return [entry.chunk_key(path, row, column) for column in columns]
        number, row_in_page = divmod(row, entry.rows_per_page)
        fingerprints, table = self.page(entry.pages[number].slot)
        width = math.prod(entry.grid)
        lines = table[row_in_page * width : (row_in_page + 1) * width]
        lines = lines if len(columns) == width else lines[list(columns)]
        return [
            Reference(fingerprints[file], offset, length)
            if file >= 0
            else (entry.chunk_key(path, row, column) if file == NATIVE else None)
            for column, (file, offset, length) in zip(columns, lines.tolist(), strict=True)
        ]

    def is_direct(self, chunks: Sequence[Chunk]) -> bool:
        """Whether fetching them takes plain local reads only, which gain nothing from batching."""
        source = self.address.source
        return source is None or (source.is_local and str not in map(type, chunks))

    def fetch(self, chunks: Sequence[Chunk]) -> list[Buffer | None]:
        """The bytes of each chunk. None stands only for a chunk that never existed."""
        found: list[Buffer | None] = [None] * len(chunks)
        keys: dict[int, str] = {}
        by_file: dict[Fingerprint, dict[int, files.Range]] = defaultdict(dict)
        file, ranges = None, {}
        for index, chunk in enumerate(chunks):
            if isinstance(chunk, Reference):
                # Hashing the fingerprint for each of many tiny chunks would show in a profile.
                if chunk.file is not file:
                    file, ranges = chunk.file, by_file[chunk.file]
                ranges[index] = chunk[1:]
            elif chunk is not None:
                keys[index] = chunk
        if keys:
            for index, data in zip(keys, self.get(list(keys.values())), strict=True):
                if data is None:
                    raise StoreError(
                        f"The chunk {keys[index]} of {self.address.store} is missing. "
                        "Restore the store, or make it anew."
                    )
                found[index] = data
        source = self.address.source
        parts: list[Buffer] = []
        if source and source.is_local:
            for file, ranges in by_file.items():
                parts += files.read_local(source, file, list(ranges.values()))
        elif source and by_file:
            wanted = [(file, span) for file, ranges in by_file.items() for span in ranges.values()]
            parts += files.read_remote(source, wanted)
        indices = (index for ranges in by_file.values() for index in ranges)
        for index, part in zip(indices, parts, strict=True):
            found[index] = part
        return found

    def require_unchanged(self, file: Fingerprint) -> None:
        """Check a local file whose chunks are served from a cache."""
        source = self.address.source
        if source and source.is_local:
            files.require_unchanged(source, file)

    def warm(self, variables: Iterable[Variable]) -> None:
        """Load a small index now: forked workers inherit it, and then need no helper."""
        entries = (entry for variable in variables for entry in self.catalog.entries(variable))
        slots = [page.slot for entry in entries for page in entry.pages]
        if self.address.source and len(slots) <= _WARMED_PAGES:
            for slot in slots:
                self.page(slot)

    def describe(self, chunk: Chunk) -> str:
        if isinstance(chunk, Reference) and self.address.source:
            return (
                f"the chunk at byte {chunk.offset} of {self.address.source.show(chunk.file.path)}"
            )
        return f"the chunk {chunk} of {self.address.store}"


@lru_cache(maxsize=16)
def _catalog(snapshot: Snapshot) -> Catalog:
    return snapshot.record(INDEX, ROOT_SLOT, Catalog)


@lru_cache(maxsize=16)
def _axis(snapshot: Snapshot, group: str) -> TimeAxis:
    axis = snapshot.catalog.groups[group].axis
    assert axis is not None
    return axis.unpack()


@lru_cache(maxsize=_CACHED_PAGES)
def _page(snapshot: Snapshot, slot: int) -> tuple[tuple[Fingerprint, ...], Array]:
    page = snapshot.record(INDEX, slot, Page)
    for file in page.files:
        require_inside_source(file.path)
    return page.files, page.table.unpack()


def require_inside_source(path: str) -> None:
    if path.startswith("/") or ".." in path.split("/"):
        raise StoreError(f"The store refers to {path}, outside its source. It is not read.")
