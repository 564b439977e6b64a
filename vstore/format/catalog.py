"""vstore's own records in a store. docs/format.md describes them."""

import math
from collections.abc import Iterator
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec import Struct

from vstore.errors import StoreError, UsageError, unknown_name
from vstore.format.codecs import array_document, decode_chunk, encode_chunk
from vstore.format.layout import STRING, Coding, Layout, nullable
from vstore.format.timeaxis import TimeAxis
from vstore.format.values import Attrs, Ints, Stamp, join_path

FORMAT_VERSION = 1
RECORDS_GROUP = "_vstore"
SEGMENTS_GROUP = "_segments"
INDEX = f"{RECORDS_GROUP}/index"
STATS = f"{RECORDS_GROUP}/stats"
ROOT_SLOT = 0

CHUNKS_PER_PAGE = 8192
MISSING, NATIVE = -1, -2
"""Stand in a page's file column for a chunk that does not exist, or that the store holds."""

type Role = Literal["data", "coordinate", "mapping"]


class Page(Struct, frozen=True):
    """Where the chunks of a run of rows are.

    `table` has one line a chunk: index into `files`, offset, length. The line of a native chunk
    has a signature of its content in place of the offset.
    """

    files: tuple[Stamp, ...]
    table: Ints


class PageEntry(Struct, frozen=True, array_like=True):
    signature: int
    slot: int
    virtual_bytes: int
    native_bytes: int


class ArrayEntry(Struct, frozen=True):
    """One Zarr array of the store. `shape` leaves time out, as `layout` does."""

    layout: Layout
    coding: Coding
    steps: int
    shape: tuple[int, ...]
    pages: tuple[PageEntry, ...] = ()
    document: int = 0
    """The signature of its `zarr.json`."""

    @property
    def grid(self) -> tuple[int, ...]:
        return self.layout.grid(self.shape)

    @property
    def rows(self) -> int:
        return self.layout.rows(self.steps)

    @property
    def rows_per_page(self) -> int:
        return max(1, CHUNKS_PER_PAGE // max(1, math.prod(self.grid)))

    def chunk_key(self, path: str, row: int, column: int) -> str:
        """The Zarr key of the `column`-th chunk of a row."""
        position = [int(index) for index in np.unravel_index(column, self.grid)]
        return "/".join([path, "c", *map(str, self.layout.with_time(row, position))])


class Segment(Struct, frozen=True, array_like=True):
    """An array that holds a variable's steps from `start` on."""

    path: str
    start: int


class Variable(Struct, frozen=True):
    """A list of segments along time; steps that none of them holds are missing."""

    role: Role
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    time_axis: int | None
    attrs: Attrs
    segments: tuple[Segment, ...]
    origins: Ints | None = None
    """Lines of start, count and a signature of the source data; statistics are filed under it."""
    is_side: bool = False
    """Static, or a small coordinate: its bytes count as neither referenced nor copied data."""
    misfit: str = ""
    """Why some of it is copied or kept in segments."""


class Axis(Struct, frozen=True):
    dim: str
    calendar: str
    tick_ns: int
    ticks: Ints

    def unpack(self) -> TimeAxis:
        return TimeAxis(self.ticks.unpack(), self.tick_ns, self.calendar)


class Group(Struct, frozen=True):
    attrs: Attrs
    axis: Axis | None
    variables: dict[str, Variable]


class Catalog(Struct, frozen=True):
    """The record in the index's root slot; everything else is reached from it."""

    groups: dict[str, Group] = {}
    arrays: dict[str, ArrayEntry] = {}
    group_documents: dict[str, int] = {}
    options: Attrs = {}
    file_count: int = 0
    source_bytes: int = 0
    scan_slots: tuple[int, ...] = ()
    comparisons: dict[int, bool] = {}
    slots: dict[int, int] = {}
    """The signature of the record in each used slot."""
    notes: tuple[str, ...] = ()

    def group_path(self, name: str | None) -> str:
        """The group that a user's name means. A build's `group` is the store's root."""
        path = (name or "").strip("/")
        taken = (self.options.get("group") or "").strip("/")
        if path not in self.groups and taken and f"{path}/".startswith(f"{taken}/"):
            path = path.removeprefix(taken).strip("/")
        if path not in self.groups:
            raise UsageError(unknown_name("group", name, [f"/{known}" for known in self.groups]))
        return path

    def variables(self) -> Iterator[tuple[str, Variable]]:
        for path, group in self.groups.items():
            for name, variable in group.variables.items():
                yield join_path(path, name), variable

    def entries(self, variable: Variable) -> list[ArrayEntry]:
        return [self.arrays[segment.path] for segment in variable.segments]

    def decoded_dtype(self, variable: Variable, steps: int) -> np.dtype[Any]:
        entries = self.entries(variable)
        dtype = np.result_type(*{e.coding.decoded_dtype(e.layout.dtype) for e in entries})
        has_holes = variable.time_axis is not None and sum(e.steps for e in entries) < steps
        return nullable(dtype) if has_holes else dtype

    def is_field(self, variable: Variable) -> bool:
        """Whether it holds numbers that a model can train on."""
        entry = self.arrays[variable.segments[0].path]
        numeric = np.dtype(entry.layout.dtype).kind in "iuf" and not entry.coding.time_units
        return numeric and variable.role == "data"


_RECORD_LAYOUT = Layout(STRING, (), (), 0, 1, ("zstd",))


def records_document(array: str, slots: int) -> bytes:
    """The `zarr.json` of a record array: one JSON text a slot."""
    dim = f"{array.rpartition('/')[2]}_slot"
    return array_document(_RECORD_LAYOUT, Coding(), [slots], [dim], {})


def slot_key(array: str, slot: int) -> str:
    return f"{array}/c/{slot}"


def encode_record(record: object) -> bytes:
    text = msgspec.json.encode(record).decode()
    return encode_chunk(_RECORD_LAYOUT, np.array([text], object))


def decode_record[T](data: bytes | None, kind: type[T]) -> T:
    try:
        if data is None:
            raise ValueError("it is absent")
        return msgspec.json.decode(decode_chunk(_RECORD_LAYOUT, data)[0], type=kind)
    except (ValueError, RuntimeError, msgspec.MsgspecError) as error:
        raise StoreError(
            f"A record of the store is damaged: {error}. Build a new store from the source files."
        ) from None
