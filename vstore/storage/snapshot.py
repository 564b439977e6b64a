"""One pinned state of a store: its records, and the compressed bytes of its chunks."""

import math
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Buffer, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self
from weakref import WeakValueDictionary

import msgspec
import numpy as np
from msgspec.structs import replace

from vstore.errors import StoreError
from vstore.processes.forks import read_safely
from vstore.schema.catalog import (
    INDEX,
    NATIVE,
    ROOT_SLOT,
    ArrayEntry,
    Catalog,
    PageEntry,
    Variable,
    damaged,
    decode_record,
    slot_key,
)
from vstore.schema.timeaxis import TimeAxis
from vstore.schema.values import Array, Fingerprint, Ints, join_path, lineage, signature
from vstore.storage import sessions
from vstore.storage.files import ByteSource, Range, byte_source
from vstore.storage.location import Location, PathLike
from vstore.storage.sessions import Address

_CACHED_PAGE_BYTES = 1 << 26
_LEAST_PAGE_BYTES, _FINGERPRINT_BYTES = 1 << 14, 300
_WARMED_PAGES = 32


class Reference(NamedTuple):
    file: Fingerprint
    offset: int
    length: int


type Chunk = Reference | str | None
"""Bytes in a source file, the key of a chunk in the store, or a chunk that does not exist."""


class _PageText(msgspec.Struct):
    """A `Page` whose files are not decoded yet."""

    files: tuple[msgspec.Raw, ...]
    table: Ints


class _Files(dict[int, Fingerprint]):
    """Decoded as they are needed: a page may list thousands, of which an item reads a few."""

    def __init__(self, texts: Sequence[msgspec.Raw]) -> None:
        self._texts = texts

    def __missing__(self, number: int) -> Fingerprint:
        try:
            file = msgspec.json.decode(self._texts[number], type=Fingerprint)
        except msgspec.MsgspecError as error:
            raise damaged(error) from None
        require_inside_source(file.path)
        return self.setdefault(number, file)


class _LoadedPage(NamedTuple):
    files: _Files
    table: Array
    nbytes: int


@dataclass(frozen=True)
class Snapshot:
    """It keeps the records that it has read, but pickles as its address alone."""

    address: Address
    _axes: dict[str, TimeAxis] = field(default_factory=dict, compare=False, repr=False)
    _pages: OrderedDict[object, _LoadedPage] = field(
        default_factory=OrderedDict, compare=False, repr=False
    )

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
        return _unpickle, (self.address,)

    @cached_property
    def catalog(self) -> Catalog:
        return self.record(INDEX, ROOT_SLOT, Catalog)

    @cached_property
    def source(self) -> ByteSource | None:
        """An exported copy has none."""
        return None if self.address.source is None else byte_source(self.address.source)

    @cached_property
    def has_remote_source(self) -> bool:
        return self.source is not None and self.source.is_remote

    @cached_property
    def is_remote(self) -> bool:
        """Whether any of its chunks may have to come over a network."""
        return not self.address.store.is_local or self.has_remote_source

    def axis(self, group: str) -> TimeAxis:
        if group not in self._axes:
            axis = self.catalog.groups[group].axis
            assert axis is not None
            self._axes.setdefault(group, axis.unpack())
        return self._axes[group]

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

    def origins(self, group: str, name: str, *, former: bool = False) -> Array:
        """Lines of start, count and a signature of the source data of a variable's steps.

        With `former` they are signed as in formats 1 and 2, which is by their place in the array.
        """
        groups = self.catalog.groups
        group = next(path for path in lineage(group) if name in groups[path].variables)
        variable = groups[group].variables[name]
        slots = self.catalog.origins.get(join_path(group, name))
        if slots is None:
            assert variable.held is not None
            return variable.held.unpack()
        pages = self.get([slot_key(INDEX, slot) for slot in slots if slot])
        lines = np.concatenate([decode_record(page, Ints).unpack() for page in pages])
        if former and variable.presence:
            lines[:, 2] = lines[:, 3] ^ signature(variable.shape)
        return lines[:, :3]

    def _page(self, array: ArrayEntry, entry: PageEntry) -> _LoadedPage:
        """The dictionary is changed by single operations only, so that it needs no lock."""
        key = (entry.slot, entry.grid, array.grid) if entry.grid else entry.slot
        with suppress(KeyError):
            self._pages.move_to_end(key)
            return self._pages[key]
        record = self.record(INDEX, entry.slot, _PageText)
        table = entry.widened(record.table.unpack(), array.grid)
        nbytes = max(table.nbytes + _FINGERPRINT_BYTES * len(record.files), _LEAST_PAGE_BYTES)
        page = self._pages[key] = _LoadedPage(_Files(record.files), table, nbytes)
        # One item may need two pages of every variable, and those must not push each other out.
        least = 2 * sum(len(group.variables) for group in self.catalog.groups.values())
        if len(self._pages) > least:
            held = sum(other.nbytes for other in list(self._pages.values()))
            with suppress(KeyError):
                while held > _CACHED_PAGE_BYTES and len(self._pages) > least:
                    held -= self._pages.popitem(last=False)[1].nbytes
        return page

    def locate(self, path: str, row: int, columns: Sequence[int]) -> list[Chunk]:
        """Where some chunks of one row of an array are. The columns must rise."""
        first = row * math.prod(self.catalog.arrays[path].grid)
        return self.locate_numbers(path, [first + column for column in columns])

    def locate_numbers(self, path: str, numbers: Sequence[int]) -> list[Chunk]:
        """Where some chunks of an array are. They are counted row by row, and must rise."""
        entry = self.catalog.arrays[path]
        width = math.prod(entry.grid)
        if self.source is None:
            return [entry.chunk_key(path, *divmod(number, width)) for number in numbers]
        length = entry.rows_per_page * width
        found: list[Chunk] = []
        while len(found) < len(numbers):
            page = numbers[len(found)] // length
            files, table, _ = self._page(entry, entry.pages[page])
            own = numbers[len(found) : bisect_left(numbers, (page + 1) * length)]
            lines = table.take([number % length for number in own], axis=0).tolist()
            found += [
                Reference(files[file], offset, size)
                if file >= 0
                else (entry.chunk_key(path, *divmod(number, width)) if file == NATIVE else None)
                for number, (file, offset, size) in zip(own, lines, strict=True)
            ]
        return found

    def is_direct(self, chunks: Iterable[Chunk]) -> bool:
        """Whether fetching them takes plain local reads only, which gain nothing from batching."""
        return self.source is None or not (self.source.is_remote or str in map(type, chunks))

    def fetch(self, chunks: Sequence[Chunk]) -> list[Buffer | None]:
        """The bytes of each chunk. None stands only for a chunk that never existed."""
        found: list[Buffer | None] = [None] * len(chunks)
        keys: dict[int, str] = {}
        by_file: dict[Fingerprint, dict[int, Range]] = {}
        file, ranges = None, dict[int, Range]()
        for index, chunk in enumerate(chunks):
            if isinstance(chunk, Reference):
                # Hashing the fingerprint for each of many tiny chunks would show in a profile.
                if chunk.file is not file:
                    file, ranges = chunk.file, by_file.setdefault(chunk.file, {})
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
        if self.source and by_file:
            parts = self.source.read_ranges([(f, [*own.values()]) for f, own in by_file.items()])
            indices = (index for own in by_file.values() for index in own)
            for index, part in zip(indices, parts, strict=True):
                found[index] = part
        return found

    def warm(self, variables: Iterable[Variable]) -> None:
        """Load a small index now: forked workers inherit it, and then need no helper."""
        entries = (entry for variable in variables for entry in self.catalog.entries(variable))
        pages = [(entry, page) for entry in entries for page in entry.pages]
        if self.address.source and len(pages) <= _WARMED_PAGES:
            for entry, page in pages:
                self._page(entry, page)

    def describe(self, chunk: Chunk) -> str:
        if isinstance(chunk, Reference) and self.address.source:
            return (
                f"the chunk at byte {chunk.offset} of {self.address.source.show(chunk.file.path)}"
            )
        return f"the chunk {chunk} of {self.address.store}"


_unpickled: WeakValueDictionary[Address, Snapshot] = WeakValueDictionary()


def _unpickle(address: Address) -> Snapshot:
    """The tasks on a worker of Dask or Ray share one object while any of them is alive."""
    return _unpickled.setdefault(address, Snapshot(address))


def require_inside_source(path: str) -> None:
    if path.startswith("/") or ".." in path.split("/"):
        raise StoreError(f"The store refers to {path}, outside its source. It is not read.")
