"""What a scan learns about one file. The store keeps these, so an update need not scan again."""

import numpy as np
from msgspec import Struct, field

from vstore.errors import Problem, VstoreError
from vstore.schema.catalog import Role
from vstore.schema.layout import Coding, Layout
from vstore.schema.values import Fingerprint, Ints, Member, signature

DISPLACED = "_in_file"
"""Ends the name of a variable that gives way to the time coordinate."""
SMALL_STATIC_BYTES = 1 << 20
EXCLUDE = "Repair or replace the files, or leave them out with --exclude."


class TimeRecord(Struct, frozen=True):
    name: str
    """The dimension's name in the store."""
    attrs: str
    calendar: str
    tick_ns: int
    ticks: Ints

    @property
    def steps(self) -> int:
        return self.ticks.shape[0]


class VariableRecord(Struct, frozen=True, omit_defaults=True):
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

    @property
    def is_text(self) -> bool:
        return np.dtype(self.dtype).kind in "SO"


class GroupRecord(Struct, frozen=True):
    attrs: str
    time_group: str
    """The group whose time this one follows."""
    variables: dict[str, VariableRecord]


class FileRecord(Struct, frozen=True, omit_defaults=True):
    fingerprint: Fingerprint = field(name="stamp")
    times: dict[str, TimeRecord]
    groups: dict[str, GroupRecord]
    targets: tuple[Fingerprint, ...] = ()
    """The files that a set of Kerchunk references points into."""
    notes: tuple[str, ...] = ()
    unchosen: tuple[str, ...] = ()
    """The variables of a file that holds none of those asked for."""
    member: Member | None = None
    """Where the file is inside the tar that `fingerprint` identifies."""
    scan_version: int = 0
    """Of the scanner that made the record; the first one left it out."""
    revision: int = 0
    """Set when a newer scanner reads the same bytes differently."""
    forecasts: bool = False
    """It was opened by run and lead, and must be opened so again."""

    @property
    def path(self) -> str:
        path = self.fingerprint.path
        return f"{path}/{self.member.name}" if self.member else path

    @property
    def files(self) -> tuple[Fingerprint, ...]:
        """What the file column of a variable's table counts through."""
        return self.targets or (self.fingerprint,)

    @property
    def content(self) -> int:
        """Changes when the values may have changed, but not when a file is touched or moved."""
        file = self.fingerprint
        digest = self.member.digest if self.member else file.digest
        # Without a digest the ETag identifies a file, but only among the versions of one key.
        content = signature(digest or (self.path, file.size, file.etag), self.targets)
        return signature(content, self.revision) if self.revision else content


class UnfitFileError(VstoreError):
    """Ends the scan of one file; the scan adds its name and reports a `Problem`."""

    def __init__(
        self, cause: str, found: str, way_out: str = EXCLUDE, variable: str | None = None
    ) -> None:
        super().__init__(cause, found, way_out, variable)

    def problem(self, file: str) -> Problem:
        cause, found, way_out, variable = self.args
        return Problem(cause=cause, file=file, variable=variable, found=found, way_out=way_out)

    def __str__(self) -> str:
        return f"{self.args[0]}: {self.args[1]}"


def unreadable(found: str, variable: str | None = None) -> UnfitFileError:
    return UnfitFileError("Files cannot be read as NetCDF", found, variable=variable)
