"""vstore's own records in a store. docs/format.md describes them."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import msgspec
import numpy as np
from imagecodecs import zstd_decode, zstd_encode
from msgspec import Struct, field

from vstore.errors import StoreError, UsageError, unknown_name
from vstore.schema.codecs import array_document, decode_chunk, encode_chunk
from vstore.schema.layout import STRING, Coding, Layout, insert_at, nullable
from vstore.schema.periods import Periods
from vstore.schema.timeaxis import TimeAxis
from vstore.schema.values import Array, Attrs, Fingerprint, Ints, join_path

FORMAT_VERSION = 3
"""The format that is written. Older ones open as they are, and change at their next build."""
RECORDS_GROUP = "_vstore"
SEGMENTS_GROUP = "_segments"
INDEX = f"{RECORDS_GROUP}/index"
STATS = f"{RECORDS_GROUP}/stats"
ROOT_SLOT = 0
LEAD_DIM, MEMBER_DIM, VALID_TIME = "step", "number", "valid_time"
"""A store of forecasts has cfgrib's names."""

CHUNKS_PER_PAGE = 8192
STEPS_PER_ORIGIN = 512
STEPS_PER_ORIGIN_PAGE = 4096
MISSING, NATIVE = -1, -2
"""Stand in a page's file column for a chunk that does not exist, or that the store holds."""

type Role = Literal["data", "coordinate", "mapping"]


class Page(Struct, frozen=True):
    """Where the chunks of a run of rows are.

    `table` has one line a chunk: index into `files`, offset, length. The line of a native chunk
    has a signature of its content in place of the offset.
    """

    files: tuple[Fingerprint, ...]
    table: Ints


class PageEntry(Struct, frozen=True, array_like=True):
    signature: int
    slot: int
    virtual_bytes: int
    native_bytes: int
    grid: tuple[int, ...] = ()
    """That of its table, if the array has gained leads, members or levels since."""

    def widened(self, table: Array, grid: tuple[int, ...]) -> Array:
        """Its table with a line for every chunk of the array's grid."""
        if not self.grid:
            return table
        own = table.reshape(-1, *self.grid, 3)
        lines = np.full((len(own), *grid, 3), (MISSING, 0, 0), np.int64)
        lines[tuple(slice(0, count) for count in own.shape)] = own
        return lines.reshape(-1, 3)


class ArrayEntry(Struct, frozen=True):
    """One Zarr array of the store. `shape` leaves time out, as `layout` does."""

    layout: Layout
    coding: Coding
    steps: int
    shape: tuple[int, ...]
    pages: tuple[PageEntry, ...] = ()
    document: int = 0
    """The signature of its `zarr.json`."""
    page_rows: int = 0
    """The rows of a page, if its pages were cut when it had fewer leads, members or levels."""

    @property
    def grid(self) -> tuple[int, ...]:
        return self.layout.grid(self.shape)

    @property
    def rows(self) -> int:
        return self.layout.rows(self.steps)

    @property
    def rows_per_page(self) -> int:
        return self.page_rows or max(1, CHUNKS_PER_PAGE // max(1, math.prod(self.grid)))

    def position(self, row: int, column: int) -> tuple[int, ...]:
        """The place in Zarr's chunk grid of the `column`-th chunk of a row."""
        others: list[int] = []
        for count in reversed(self.grid):
            column, index = divmod(column, count)
            others.insert(0, index)
        return self.layout.with_time(row, others)

    def column(self, place: Sequence[int]) -> int:
        return int(np.ravel_multi_index(place, self.grid)) if place else 0

    def chunk_key(self, path: str, row: int, column: int) -> str:
        return "/".join([path, "c", *map(str, self.position(row, column))])

    def zarr_document(self, time_dim: str, attrs: Attrs) -> bytes:
        shape = self.layout.with_time(self.steps, self.shape)
        dims = self.layout.with_time(time_dim, self.layout.dims)
        return array_document(self.layout, self.coding, shape, dims, attrs)

    def encode_box(
        self, box: Sequence[slice], block: Array, wanted: Array | None = None
    ) -> Iterator[tuple[int, int, bytes]]:
        """Row, column and bytes of the chunks in a box of the grid. Both have time first."""
        sides = (self.layout.time_chunk, *self.layout.chunks)
        for index in np.ndindex(*(part.stop - part.start for part in box)):
            if wanted is None or wanted[index]:
                cut = (
                    slice(i * side, (i + 1) * side) for i, side in zip(index, sides, strict=True)
                )
                row, *place = (i + part.start for i, part in zip(index, box, strict=True))
                chunk = self.layout.storage_order(block[tuple(cut)])
                yield row, self.column(place), encode_chunk(self.layout, chunk)


class Segment(Struct, frozen=True, array_like=True):
    """An array that holds a variable's steps from `start` on."""

    path: str
    start: int


class Presence(Struct, frozen=True, dict=True):
    """Which leads, members and levels the files hold, step by step, as compressed bits."""

    dims: tuple[str, ...]
    """The dimensions besides time along which files were joined."""
    shape: tuple[int, ...]
    """The steps of the whole time axis, then the lengths of `dims`."""
    bits: bytes

    @classmethod
    def pack(cls, dims: tuple[str, ...], held: Array) -> Self:
        return cls(dims, held.shape, bytes(zstd_encode(np.packbits(held).tobytes(), level=3)))

    def unpack(self) -> Array:
        bits = np.frombuffer(zstd_decode(self.bits), np.uint8)
        return np.unpackbits(bits, count=math.prod(self.shape)).view(bool).reshape(self.shape)

    @cached_property
    def ever(self) -> Array:
        """Which fields are held at any step."""
        return np.asarray(self.unpack().any(axis=0))


class Variable(Struct, frozen=True, omit_defaults=True):
    """A list of segments along time; steps that none of them holds are missing."""

    role: Role
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    time_axis: int | None
    attrs: Attrs
    segments: tuple[Segment, ...]
    held: Ints | None = field(default=None, name="origins")
    """Lines of start and count of the steps that files hold; None for a side variable.

    Where `Catalog.origins` has no pages for the variable, these lines are its origins.
    """
    is_side: bool = False
    """Static, or a small coordinate: its bytes count as neither referenced nor copied data."""
    misfit: str = ""
    """Why some of it is copied or kept in segments."""
    presence: Presence | None = None
    """For a variable along time whose files were joined along other dimensions too."""
    periods: Periods | None = None
    """For a sum, mean or extreme over time whose periods are known."""

    def with_time[T](self, time: T, others: Sequence[T]) -> tuple[T, ...]:
        return insert_at(self.time_axis, time, others)


class Axis(Struct, frozen=True):
    dim: str
    calendar: str
    tick_ns: int
    ticks: Ints

    def unpack(self) -> TimeAxis:
        return TimeAxis(self.ticks.unpack(), self.tick_ns, self.calendar)


class Group(Struct, frozen=True, omit_defaults=True):
    attrs: Attrs
    axis: Axis | None
    variables: dict[str, Variable]
    leads: tuple[int, ...] = ()
    """In a store of forecasts, the values of `LEAD_DIM` in nanoseconds, rising."""

    @property
    def steps(self) -> int:
        return self.axis.ticks.shape[0] if self.axis else 1


class GribNaming(NamedTuple):
    """What ecCodes called a product when the store first met it."""

    quantity: str
    level_type: str
    step_type: str
    parameter: str
    units: str


class Tally(Struct, frozen=True, array_like=True):
    """The files that a note of the report counts, and the first of them by path."""

    remark: str
    """What was left out of them; '' for steps that `on_overlap` dropped in `group`."""
    group: str
    files: int
    steps: int
    path: str
    when: str


class Share(Struct, frozen=True, array_like=True):
    """How much of a variable its files store in one way. Sizes are bytes in those files."""

    kind: int
    """A signature of that way."""
    fields: int
    size: int
    copied: int
    """What must be copied even into an array of this kind."""


class Weight(Struct, frozen=True, array_like=True):
    """What the choice of array rests on, for a variable that cannot be referenced as one."""

    variable: str
    shares: tuple[Share, ...]
    """In the order in which the kinds first occur."""
    copied_in_segments: int


class RecordPage(Struct, frozen=True, omit_defaults=True):
    """The scan records of one period. No file reaches into the periods of two pages."""

    period: tuple[int, int] | None
    """The first and the last stamp, in microseconds; None for files without time steps."""
    content: int
    """The signature of its records."""
    records: int
    size: int
    """Of its records as JSON."""
    file_count: int
    """Without the targets of references and the chunks of Zarr stores, which pages may share."""
    slot: int = 0
    ledger_slot: int = 0
    """Holds a line for each of its files: a signature of it, its size, and 1 for a target."""
    has_members: bool = False
    """Whether any of its records is of a member of a tar or zip."""
    is_basis: bool = False
    """The decisions that hold for the whole store follow from such pages alone."""
    tallies: tuple[Tally, ...] = ()
    weights: tuple[Weight, ...] = ()
    votes: tuple[tuple[int, int], ...] = ()
    """Where most files decide: a signature of a question and an answer, and how many give it."""


class Catalog(Struct, frozen=True):
    """The record in the index's root slot; everything else is reached from it."""

    groups: dict[str, Group] = {}
    arrays: dict[str, ArrayEntry] = {}
    origins: dict[str, tuple[int, ...]] = {}
    """By variable, a slot for every `STEPS_PER_ORIGIN_PAGE` steps; 0 if no line starts there.

    A line has start, count and a signature of the source data, under which statistics are filed.
    """
    group_documents: dict[str, int] = {}
    options: Attrs = {}
    file_count: int = 0
    source_bytes: int = 0
    scan_slots: tuple[int, ...] = ()
    """Where formats 1 and 2 have their scan records."""
    record_pages: tuple[RecordPage, ...] = ()
    outline: int = 0
    """The signature of the decisions that all pages share; 0 if they were planned together."""
    written: tuple[int, ...] = ()
    """For each record page that the arrays hold: a signature of it, its place and the outline."""
    comparisons: dict[int, bool] = {}
    slots: dict[int, int] = {}
    """The signature of the record in each used slot."""
    notes: tuple[str, ...] = ()
    grib_namings: dict[int, GribNaming] = {}
    """By the signature of a product's codes, so that another ecCodes changes no name."""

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
        return nullable(dtype) if self._has_holes(variable, steps) else dtype

    def stored_form(self, variable: Variable, steps: int) -> tuple[np.dtype[Any], Coding] | None:
        """The dtype and coding of its stored values, if its segments agree and leave no hole."""
        entries = self.entries(variable)
        forms = {(np.dtype(e.layout.dtype).newbyteorder("="), e.coding) for e in entries}
        return forms.pop() if len(forms) == 1 and not self._has_holes(variable, steps) else None

    def _has_holes(self, variable: Variable, steps: int) -> bool:
        held = sum(entry.steps for entry in self.entries(variable))
        return variable.time_axis is not None and held < steps

    def is_field(self, variable: Variable) -> bool:
        """Whether it holds numbers that a model can train on."""
        entry = self.arrays[variable.segments[0].path]
        numeric = np.dtype(entry.layout.dtype).kind in "iuf" and not entry.coding.time_units
        return numeric and variable.role == "data"


_RECORD_LAYOUT = Layout(STRING, (), (), 0, 1, ("zstd",))


def slot_dim(array: str) -> str:
    return f"{array.rpartition('/')[2]}_slot"


def records_document(array: str, slots: int) -> bytes:
    """The `zarr.json` of a record array: one JSON text a slot."""
    return array_document(_RECORD_LAYOUT, Coding(), [slots], [slot_dim(array)], {})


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
        raise damaged(error) from None


def damaged(error: Exception) -> StoreError:
    return StoreError(
        f"A record of the store is damaged: {error}. Build a new store from the source files."
    )
