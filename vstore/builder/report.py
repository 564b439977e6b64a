"""What `build` and `info` say about a store, as data and as text."""

from typing import Any

from msgspec import Struct

from vstore.errors import Problem, counted, describe_problems
from vstore.schema.catalog import Catalog, Group, Variable
from vstore.schema.values import join_path
from vstore.storage.location import Location

_LISTED_GAPS = 3
_LISTED_VARIABLES = 40


class Gap(Struct, frozen=True):
    after: str
    before: str
    missing_steps: int


class TimeSummary(Struct, frozen=True):
    group: str
    dimension: str
    calendar: str
    start: str
    end: str
    steps: int
    step: str
    gaps: list[Gap]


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
            steps = f"{counted(time.steps, 'step')} ({time.step})"
            lines.append(f"Time       {group}{time.start} to {time.end}, {steps}{calendar}")
            lines += _gap_lines(time.gaps)
        if self.source:
            lines.append(
                f"Data       {format_bytes(self.virtual_bytes)} referenced in place, "
                f"{format_bytes(self.copied_bytes)} copied"
            )
        return [*lines, *self._variable_lines(), *(f"Note       {note}" for note in self.notes)]

    def _variable_lines(self) -> list[str]:
        fields = [variable for variable in self.variables if not variable.is_side]
        fields.sort(key=lambda variable: not variable.reason)
        lines = ["Variables"] if self.variables else []
        for v in fields[:_LISTED_VARIABLES]:
            sizes = ", ".join(f"{dim}={n}" for dim, n in zip(v.dims, v.shape, strict=True))
            chunks = " x ".join(map(str, v.chunks))
            units = f" [{v.units}]" if v.units else ""
            lines.append(f"  {v.name}({sizes}) {v.dtype}{units}, chunks {chunks}")
            if v.reason:
                size = f"{format_bytes(v.copied_bytes)} " if v.reason.startswith("copied") else ""
                lines.append(f"      {size}{v.reason}")
        if len(fields) > _LISTED_VARIABLES:
            lines.append(f"  ... and {len(fields) - _LISTED_VARIABLES} more; --json lists them all")
        if sides := [variable.name for variable in self.variables if variable.is_side]:
            lines.append(f"  Coordinates and static: {', '.join(sides)}")
        return lines

    def __repr__(self) -> str:
        return "\n".join(self.lines())


class BuildReport(Summary, frozen=True, kw_only=True):
    """What a build did or, in a dry run, would do. A dry run estimates `copied_bytes`."""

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
    return lines + ["             ... --json lists them all"] * (len(gaps) > _LISTED_GAPS)


def _time_summary(path: str, group: Group) -> TimeSummary:
    assert group.axis is not None
    axis = group.axis.unpack()
    gaps = [
        Gap(axis.format(axis.ticks[index]), axis.format(axis.ticks[index + 1]), lacking)
        for index, lacking in axis.gaps()
    ]
    start, end = axis.format(axis.ticks[0]), axis.format(axis.ticks[-1])
    step = axis.describe_cadence()
    return TimeSummary(path, group.axis.dim, axis.calendar, start, end, len(axis), step, gaps)


def _variable_summary(
    catalog: Catalog, name: str, variable: Variable, group: Group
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
        sum(page.virtual_bytes for entry in entries for page in entry.pages),
        sum(page.native_bytes for entry in entries for page in entry.pages),
        variable.misfit,
    )


def summarize(
    catalog: Catalog, store: Location, source: Location | None, snapshot_id: str | None
) -> dict[str, Any]:
    """The fields of a `Summary`."""
    variables = [
        _variable_summary(catalog, join_path(path, name), variable, group)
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
        "virtual_bytes": sum(variable.virtual_bytes for variable in fields),
        "copied_bytes": sum(variable.copied_bytes for variable in fields),
        "coordinate_bytes": sum(v.copied_bytes for v in variables if v.is_side),
        "times": [_time_summary(p, group) for p, group in catalog.groups.items() if group.axis],
        "variables": variables,
        "notes": list(catalog.notes),
    }
