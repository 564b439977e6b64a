"""What `build` and `info` say about a store, as data and as text."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from msgspec import Struct

from vstore.errors import Problem, counted, describe_problems, printable
from vstore.schema.catalog import Axis, Catalog, Group, Variable
from vstore.schema.coverage import held_steps, lacking_fields
from vstore.schema.patterns import describe_pattern
from vstore.schema.periods import Periods
from vstore.schema.timeaxis import TimeAxis
from vstore.schema.values import join_path
from vstore.storage.location import Location

_LISTED_GAPS = 3
_LISTED_CADENCES = 6
_LISTED_VARIABLES = 40


class Gap(Struct, frozen=True):
    after: str
    before: str
    missing_steps: int


class Cadence(Struct, frozen=True):
    """A period in which the stamps follow one cadence, from its first stamp to its last."""

    cadence: str
    start: str
    end: str


class TimeSummary(Struct, frozen=True):
    group: str
    dimension: str
    calendar: str
    start: str
    end: str
    steps: int
    step: str
    gaps: list[Gap]
    cadences: list[Cadence]
    """Empty where the stamps are irregular."""

    def describe(self) -> str:
        return f"{self.start} to {self.end}, {counted(self.steps, 'step')} ({self.step})"


class VariableSummary(Struct, frozen=True):
    name: str
    dims: list[str]
    shape: list[int]
    chunks: list[int]
    dtype: str
    units: str
    is_side: bool
    segments: int
    virtual_bytes: int
    copied_bytes: int
    reason: str
    coverage: TimeSummary | None = None
    """Its own stamps, if it does not have all those of its store."""
    lacking_fields: int = 0
    """At its own steps: leads, members and levels that it has at other steps."""
    periods: str = ""
    """For a sum, mean or extreme: the pattern of the periods that its fields cover."""


class Summary(Struct, frozen=True, kw_only=True):
    """`virtual_bytes` and `copied_bytes` count data along time; `coordinate_bytes` the rest."""

    store: str
    source: str | None
    snapshot_id: str | None
    files: int
    source_bytes: int
    virtual_bytes: int
    copied_bytes: int
    coordinate_bytes: int
    times: list[TimeSummary]
    variables: list[VariableSummary]
    notes: list[str]

    def lines(self) -> list[str]:
        lines = [f"Store      {self.store}"]
        if self.source:
            size = f"{counted(self.files, 'file')}, {format_bytes(self.source_bytes)}"
            lines.append(f"Source     {self.source} ({size})")
        for time in self.times:
            group = f"/{time.group}: " if time.group else ""
            calendar = "" if time.calendar == "standard" else f", {time.calendar} calendar"
            lines.append(f"Time       {group}{time.describe()}{calendar}")
            lines += _cadence_lines(time.cadences, " " * 13)
            lines += _gap_lines(time.gaps)
        if self.source:
            lines.append(
                f"Data       {format_bytes(self.virtual_bytes)} referenced in place, "
                f"{format_bytes(self.copied_bytes)} copied"
            )
        return [*lines, *self._variable_lines(), *(f"Note       {note}" for note in self.notes)]

    def _variable_lines(self) -> list[str]:
        fields = [variable for variable in self.variables if not variable.is_side]
        fields.sort(key=lambda v: not (v.reason or v.coverage or v.lacking_fields or v.periods))
        lines = ["Variables"] if self.variables else []
        for v in fields[:_LISTED_VARIABLES]:
            sizes = ", ".join(f"{dim}={n}" for dim, n in zip(v.dims, v.shape, strict=True))
            chunks = " x ".join(map(str, v.chunks))
            units = f" [{v.units}]" if v.units else ""
            lines.append(f"  {v.name}({sizes}) {v.dtype}{units}, chunks {chunks}")
            lines += [f"      {v.periods}"] if v.periods else []
            lines += _coverage_lines(v)
            if v.reason:
                size = f"{format_bytes(v.copied_bytes)} " if v.reason.startswith("copied") else ""
                lines.append(f"      {size}{v.reason}")
        if len(fields) > _LISTED_VARIABLES:
            lines.append(f"  ... and {len(fields) - _LISTED_VARIABLES} more; --json lists them all")
        if sides := [variable.name for variable in self.variables if variable.is_side]:
            lines.append(f"  Coordinates and static: {', '.join(sides)}")
        return lines

    def __repr__(self) -> str:
        return printable(*self.lines())


class BuildReport(Summary, frozen=True, kw_only=True):
    """What a build did or, in a dry run, would do. Printed, it is what `vstore build` shows.

    Attributes
    ----------
    store, source, snapshot_id
        Where the store and its files are, and the snapshot that holds this build.
    files, source_bytes
        The number and the size of the files in the store.
    virtual_bytes, copied_bytes, coordinate_bytes
        Data along time that is referenced in place, and that is copied (in a dry run, an
        estimate); and all the rest.
    times
        For each time axis: its range, its `gaps`, and its `cadences` with their periods.
    variables
        For each: its layout, why any of it is copied, the pattern of its `periods`, and its
        `coverage` if that is not the store's.
    changes
        The number of files by what happened to them since the last build.
    scanned
        The number of files that this build scanned. The others were known already.
    passed_over
        The number of files of no format that vstore reads.
    notes, problems
        What is worth knowing, and why files were left out or would stop the build.
    dry_run, committed
        Whether writing was ruled out, and whether a snapshot was made.

    Examples
    --------
    >>> report = vstore.build("archive", "radklim.icechunk", dry_run=True)
    >>> report.files, report.scanned, report.times[0].step
    (10, 0, '1h')
    """

    dry_run: bool
    committed: bool
    changes: dict[str, int]
    scanned: int
    passed_over: int
    problems: list[Problem]

    def lines(self) -> list[str]:
        changes = [f"{n:,} {how}" for how, n in self.changes.items()] or ["none changed"]
        if self.passed_over:
            changes.append(f"{counted(self.passed_over, 'other file')} passed over")
        lines = [*super().lines(), f"Files      {', '.join(changes)}"]
        if self.problems:
            lines += ["", describe_problems(self.problems)]
        if self.dry_run:
            return [*lines, "Dry run: nothing was written."]
        outcome = "Committed" if self.committed else "Up to date at"
        return [*lines, f"{outcome} snapshot {self.snapshot_id}."]


def format_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 1000 or unit == "TB":
            break
        size /= 1000
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"


def _gap_lines(gaps: list[Gap]) -> list[str]:
    if not gaps:
        return ["Gaps       none"]
    lacking = counted(sum(gap.missing_steps for gap in gaps), "missing step")
    lines = [f"Gaps       {len(gaps):,}, with {lacking}"]
    for gap in gaps[:_LISTED_GAPS]:
        lines.append(f"             {gap.missing_steps:,} between {gap.after} and {gap.before}")
    if len(gaps) > _LISTED_GAPS:
        lines.append("             ... --json lists them all")
    return lines


def _cadence_lines(cadences: list[Cadence], indent: str) -> list[str]:
    if len(cadences) < 2:
        return []
    listed = cadences[:_LISTED_CADENCES]
    lines = [f"{indent}every {one.cadence} from {one.start} to {one.end}" for one in listed]
    if len(cadences) > len(listed):
        lines.append(f"{indent}... --json lists them all")
    return lines


def _coverage_lines(variable: VariableSummary) -> list[str]:
    lines = []
    if own := variable.coverage:
        lines.append(f"      covers only {own.describe()}")
        lines += _cadence_lines(own.cadences, " " * 8)
        if own.gaps:
            first, lacking = own.gaps[0], sum(gap.missing_steps for gap in own.gaps)
            lines.append(
                f"      {counted(len(own.gaps), 'gap')}, with {counted(lacking, 'missing step')}; "
                f"the first between {first.after} and {first.before}"
            )
    if variable.lacking_fields:
        fields = counted(variable.lacking_fields, "field")
        lines.append(f"      {fields} lacking (a lead, member or level at some step)")
    return lines


def _time_summary(path: str, dim: str, axis: TimeAxis) -> TimeSummary:
    gaps = [
        Gap(axis.format(axis.ticks[index]), axis.format(axis.ticks[index + 1]), lacking)
        for index, lacking in axis.gaps()
    ]
    start, end = axis.format(axis.ticks[0]), axis.format(axis.ticks[-1])
    cadences = [
        Cadence(
            period.describe(axis.tick_ns),
            *map(axis.format, axis.ticks[[period.first, period.last]]),
        )
        for period in axis.periods
        if axis.is_regular
    ]
    step = axis.describe_cadence()
    return TimeSummary(path, dim, axis.calendar, start, end, len(axis), step, gaps, cadences)


class _Coverages:
    """The summaries of a group's stamps; variables that hold the same steps share one."""

    def __init__(self, path: str, stored: Axis) -> None:
        self._path, self._dim, self._axis = path, stored.dim, stored.unpack()
        self._known: dict[bytes, TimeSummary] = {}
        self._patterns: dict[Periods, str] = {}
        self.whole = _time_summary(path, stored.dim, self._axis)

    def of(self, variable: Variable) -> TimeSummary | None:
        held, axis = held_steps(variable, len(self._axis)), self._axis
        if held.all() or not held.any():
            return None
        if (key := np.packbits(held).tobytes()) not in self._known:
            own = TimeAxis(axis.ticks[held], axis.tick_ns, axis.calendar)
            self._known[key] = _time_summary(self._path, self._dim, own)
        return self._known[key]

    def pattern_of(self, variable: Variable, group: Group) -> str:
        if (periods := variable.periods) and periods not in self._patterns:
            table = periods.table(self._axis, group.leads)
            self._patterns[periods] = describe_pattern(table, bool(group.leads))
        return self._patterns[periods] if periods else ""


def _referenced(catalog: Catalog, sizes: Iterable[int]) -> int:
    """The fields of a packed file overlap, so their sizes may add up to more than the source."""
    return min(sum(sizes), catalog.source_bytes)


def _variable_summary(
    catalog: Catalog, name: str, variable: Variable, group: Group, coverages: _Coverages | None
) -> VariableSummary:
    entries = catalog.entries(variable)
    return VariableSummary(
        name,
        list(variable.with_time(group.axis.dim if group.axis else "", variable.dims)),
        list(variable.with_time(group.steps, variable.shape)),
        list(entries[0].layout.chunk_shape),
        catalog.decoded_dtype(variable, group.steps).name,
        str(variable.attrs.get("units", "")),
        variable.is_side,
        len(entries),
        _referenced(catalog, (page.virtual_bytes for entry in entries for page in entry.pages)),
        sum(page.native_bytes for entry in entries for page in entry.pages),
        variable.misfit,
        coverage=coverages.of(variable) if coverages else None,
        lacking_fields=lacking_fields(variable),
        periods=coverages.pattern_of(variable, group) if coverages else "",
    )


def summarize(
    catalog: Catalog, store: Location, source: Location | None, snapshot_id: str | None
) -> dict[str, Any]:
    """The fields of a `Summary`."""
    coverages = {p: _Coverages(p, group.axis) for p, group in catalog.groups.items() if group.axis}
    variables = [
        _variable_summary(catalog, join_path(path, name), variable, group, coverages.get(path))
        for path, group in catalog.groups.items()
        for name, variable in group.variables.items()
    ]
    fields = [variable for variable in variables if not variable.is_side]
    return {
        "store": str(store),
        "source": source and str(source),
        "snapshot_id": snapshot_id,
        "files": catalog.file_count,
        "source_bytes": catalog.source_bytes,
        "virtual_bytes": _referenced(catalog, (variable.virtual_bytes for variable in fields)),
        "copied_bytes": sum(variable.copied_bytes for variable in fields),
        "coordinate_bytes": sum(v.copied_bytes for v in variables if v.is_side),
        "times": [group.whole for group in coverages.values()],
        "variables": variables,
        "notes": list(catalog.notes),
    }
