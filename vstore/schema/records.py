"""What a scan learns about one file. The store keeps these, so an update need not scan again."""

import json
from typing import Literal, Self

import numpy as np
from msgspec import Struct

from vstore.errors import Problem, VstoreError
from vstore.schema.catalog import Role
from vstore.schema.layout import Coding, Layout
from vstore.schema.periods import Periods
from vstore.schema.values import Array, Fingerprint, Ints, Member, signature

DISPLACED = "_in_file"
"""Ends the name of a variable that gives way to the time coordinate."""
SMALL_STATIC_BYTES = 1 << 20
EXCLUDE = "Repair or replace the files, or leave them out with --exclude."


class TimeRecord(Struct, frozen=True, omit_defaults=True, gc=False):
    name: str
    """The dimension's name in the store."""
    attrs: str
    calendar: str
    tick_ns: int
    ticks: Ints
    vacant: tuple[int, ...] = ()
    """The steps at which the file holds only fields that were not chosen."""

    @property
    def steps(self) -> int:
        return self.ticks.shape[0]


type Label = int | float | str
type AxisKind = Literal["lead", "member", "level", "named"]
"""Leads and what `stack` names are always a dimension of the store. Members are one if the store
has several, and levels for the variables that have several."""

type Placing = Literal["", "grid", "levels", "level"]
"""How a coordinate says where the data is: in the plane, as a dimension of levels or members, or
as the level of some variables. One that does not may differ between files."""

DURATION = "<m8[ns]"


class AxisRecord(Struct, frozen=True, omit_defaults=True, gc=False):
    """A coordinate along which files are joined besides time.

    It is the variable's dimension of that name or, if there is none, a scalar.
    """

    name: str
    kind: AxisKind
    labels: tuple[Label | None, ...]
    """Its values, with None for those that are missing."""
    dtype: str
    attrs: str
    by_step: bool = False
    """The labels differ from step to step, and are listed for one step after the other."""


class KeptValues(Struct, frozen=True, array_like=True, gc=False):
    """Stored values that are few enough to keep, so that their file need not be opened again."""

    shape: tuple[int, ...]
    bits: Ints

    @classmethod
    def pack(cls, values: Array) -> Self:
        if values.dtype.kind == "O":
            bits = np.frombuffer(json.dumps(values.ravel().tolist()).encode(), "u1")
        else:
            bits = values.ravel().view(f"{values.dtype.str[0]}i{values.itemsize}")
        return cls(values.shape, Ints.pack(bits.astype("i8")))

    def unpack(self, dtype: str) -> Array:
        bits = self.bits.unpack()
        if np.dtype(dtype).kind == "O":
            return np.array(json.loads(bits.astype("u1").tobytes()), object).reshape(self.shape)
        return bits.astype(f"{dtype[0]}i{dtype[2:]}").view(dtype).reshape(self.shape)


class GribRecord(Struct, frozen=True, omit_defaults=True, gc=False):
    """What tells a variable's fields from those of other files, besides its attributes."""

    keys: tuple[int, ...]
    """Signatures of the codes of its products, which no version of ecCodes changes."""
    alias: str
    """A name under which its file gives it with any version of ecCodes."""
    ages: Ints | None = None
    """Along valid time: the microseconds from its run's start to each step, unless all are 0."""
    bottoms: tuple[tuple[float, float], ...] = ()
    """For layers: each level with its other side."""
    places: tuple[float, ...] = ()
    """Latitude and longitude of a few cells of its grid."""
    edition: int = 2
    is_repeat: bool = False
    """It holds the second of two messages for one period, as GFS's first totals are."""


class VariableRecord(Struct, frozen=True, omit_defaults=True, gc=False):
    """One variable of one file. `dims` and `shape` leave time out; `attrs` is JSON."""

    source: str
    role: Role
    dtype: str
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    time_axis: int | None
    attrs: str
    coding: Coding
    step_bytes: float
    """The mean size of one step in the file."""
    units: str = ""
    spare: int | float | None = None
    """A value that is known not to occur, and so may serve as the fill value."""
    digest: str = ""
    """Of the values of a variable without time."""
    is_small: bool = False
    """Always copied: referencing it would only slow readers down."""
    follows_time: bool = False
    """It describes a time step, as time bounds do, so differing values are no other grid."""
    layout: Layout | None = None
    table: Ints | None = None
    """Lines as in a `Page`, row by row."""
    obstacle: str = ""
    """Why some or all chunks cannot be referenced."""
    obstructed_share: float = 0.0
    has_unwritten: bool = False
    is_contiguous: bool = False
    places: Placing = ""
    is_bounds: bool = False
    fixed_steps: int = 0
    """For a variable that the `static` option names: the steps that its file gives it."""
    axes: tuple[AxisRecord, ...] = ()
    values: KeptValues | None = None
    periods: Periods | None = None
    """By its file's steps and leads."""
    grib: GribRecord | None = None

    @property
    def is_fixed(self) -> bool:
        return self.fixed_steps > 0

    @property
    def is_text(self) -> bool:
        return np.dtype(self.dtype).kind in "SO"


class GroupRecord(Struct, frozen=True, gc=False):
    attrs: str
    time_group: str
    """The group whose time this one follows."""
    variables: dict[str, VariableRecord]


class ZarrPart(Struct, frozen=True, omit_defaults=True, gc=False):
    """The steps of a Zarr store from `start` to `stop` along `dim`; without `dim`, all of it."""

    dim: str = ""
    start: int = 0
    stop: int = 0
    referenced: tuple[str, ...] = ()
    """The arrays whose files are the record's `targets`."""
    copied: tuple[str, ...] = ()
    """The files of the other arrays. Every append may rewrite those, so they are no targets."""
    declared: int = 0
    """A signature of the arrays' metadata, and of the values that are copied."""
    context: int = 0
    """A signature of the attributes of all groups and arrays."""

    def length_of(self, dim: str, whole: int) -> int:
        return max(min(self.stop, whole) - self.start, 0) if dim and dim == self.dim else whole

    def path_in(self, store: str) -> str:
        return f"{store}/{self.dim}[{self.start}:]" if self.start else store


class FileRecord(Struct, frozen=True, omit_defaults=True, gc=False):
    fingerprint: Fingerprint
    times: dict[str, TimeRecord]
    groups: dict[str, GroupRecord]
    targets: tuple[Fingerprint, ...] = ()
    """The files that a set of Kerchunk references points into, or a Zarr store's chunks."""
    notes: tuple[str, ...] = ()
    unchosen: tuple[str, ...] = ()
    """The variables of a file that holds none of those asked for."""
    member: Member | None = None
    """Where the file is inside the tar that `fingerprint` identifies."""
    scan_version: int = 0
    """Of the scanner that made the record."""
    revision: int = 0
    """Set when a newer scanner reads the same bytes differently."""
    forecasts: bool = False
    """It was opened by run and lead, and must be opened so again."""
    replaced: tuple[str, ...] = ()
    """The variables that the store's own leads, members and levels stand for."""
    no_time: Problem | None = None
    """Of a file without time: what is wrong with it, unless it holds fixed fields for others."""
    assumption: str = ""
    """What the scanner took for granted, as a note for the report."""
    former_content: int = 0
    """Its `content` from when the same bytes were identified in another way, as by their ETag."""
    zarr: ZarrPart | None = None
    """With it, `fingerprint` names a folder, and its digest covers the stretch."""
    sidecars: int = 0
    """A signature of the files that lay beside a TIFF, and were found not to overrule it."""

    @property
    def path(self) -> str:
        path = self.fingerprint.path
        if self.zarr:
            return self.zarr.path_in(path)
        return f"{path}/{self.member.name}" if self.member else path

    @property
    def files(self) -> tuple[Fingerprint, ...]:
        """What the file column of a variable's table counts through."""
        return self.targets if self.targets or self.zarr else (self.fingerprint,)

    @property
    def is_references(self) -> bool:
        """Whether it stands for a set of Kerchunk references."""
        return bool(self.targets) and not self.zarr

    @property
    def zarr_files(self) -> list[str]:
        return [*(file.path for file in self.targets), *self.zarr.copied] if self.zarr else []

    @property
    def content(self) -> int:
        """Changes when the values may have changed, but not when a file is touched or moved."""
        if self.former_content:
            return self.former_content
        file = self.fingerprint
        digest = self.member.digest if self.member else file.digest
        # Without a digest the ETag identifies a file, but only among the versions of one key.
        targets = self.targets if self.is_references else ()
        content = signature(digest or (self.path, file.size, file.etag), targets)
        return signature(content, self.revision) if self.revision else content


class UnfitFileError(VstoreError):
    """Ends the scan of one file; the scan adds its name and reports a `Problem`."""

    def __init__(
        self, cause: str, found: str, way_out: str = EXCLUDE, variable: str | None = None
    ) -> None:
        super().__init__(cause, found, way_out, variable)

    def of_format(self, name: str) -> "UnfitFileError":
        cause, *details = self.args
        return UnfitFileError(cause.replace("as NetCDF", f"as {name}"), *details)

    def problem(self, file: str) -> Problem:
        cause, found, way_out, variable = self.args
        return Problem(cause=cause, file=file, variable=variable, found=found, way_out=way_out)

    def __str__(self) -> str:
        return f"{self.args[0]}: {self.args[1]}"


def unreadable(found: str, variable: str | None = None) -> UnfitFileError:
    return UnfitFileError("Files cannot be read as NetCDF", found, variable=variable)
