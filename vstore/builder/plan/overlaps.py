"""What to say when files hold the same place. The advice must not lose a lead, member or level."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from vstore.builder.plan.axes import Axes
from vstore.builder.plan.placing import Clash
from vstore.builder.plan.timeline import Timeline
from vstore.builder.sources import cf
from vstore.errors import Problem, counted
from vstore.schema.records import FileRecord, VariableRecord

_CHOOSE = "Leave them out with --exclude, or choose with --on-overlap first|last."
_FORECASTS = (
    "Forecast runs overlap in their valid times",
    "Build with --forecasts, which keeps every run, lead and member.",
)
_GRIB_FORECAST = "GRIB_forecast"


def _is(names: tuple[str, ...], name: str, variable: VariableRecord) -> bool:
    return cf.is_one_of(names, name, json.loads(variable.attrs))


def _differing(a: FileRecord, b: FileRecord, group: str) -> dict[str, VariableRecord]:
    """The small variables that may tell two files of the same times apart."""
    others = b.groups[group].variables
    return {
        name: variable
        for name, variable in a.groups[group].variables.items()
        if variable.values and name in others and not variable.is_bounds
        if (variable.values, variable.coding, variable.units)
        != (others[name].values, others[name].coding, others[name].units)
    }


def _diagnosis(file: FileRecord, owner: FileRecord, group: str) -> tuple[str, str]:
    """The cause of an overlap, and the way out."""
    variables = file.groups[group].variables
    differing = _differing(file, owner, group)
    if not file.forecasts:
        # In one file, runs can only differ from step to step.
        along_time = {name: v for name, v in variables.items() if v.time_axis is not None}
        telling = along_time if file is owner else differing
        has_runs = any(_is(cf.START_NAMES, name, v) for name, v in variables.items())
        parts = [cf.START_NAMES, cf.LEAD_NAMES, *([cf.MEMBER_NAMES] if has_runs else [])]
        is_marked = any(_GRIB_FORECAST in t.attrs for f in (file, owner) for t in f.times.values())
        if is_marked or any(_is(part, name, v) for name, v in telling.items() for part in parts):
            return _FORECASTS
    for name, variable in differing.items():
        is_member = _is(cf.MEMBER_NAMES, name, variable)
        is_scalar = variable.role == "coordinate" and len(variable.dims) <= (
            variable.dtype == "|S1"
        )
        is_label = is_member or is_scalar or variable.places == "levels"
        if variable.digest and is_label and not variable.follows_time:
            cause = f"Files hold the same time steps for another {name}"
            return cause, f"Join them along it with --stack {name}."
    if file is owner:
        return "Files repeat their own time steps", _CHOOSE
    return "Files repeat time steps that other files hold", _CHOOSE


def _by_files(clashes: Iterable[Clash]) -> Iterator[tuple[Clash, int]]:
    """For each pair of files, its earliest clash and the number of steps at which they clash."""
    pairs: dict[tuple[int, int], list[Clash]] = defaultdict(list)
    for kept, lost in clashes:
        pairs[id(kept.file), id(lost.file)].append((kept, lost))
    for own in pairs.values():
        steps = {step for _, lost in own for step in range(lost.first, lost.first + lost.count)}
        yield min(own, key=lambda clash: clash[1].start), len(steps)


class Overlaps:
    """Of one group."""

    def __init__(self, group: str, timeline: Timeline, axes: Axes) -> None:
        self._group, self._timeline, self._axes = group, timeline, axes
        self._fields: dict[int, set[tuple[str, str]]] = {}
        self._axis_names: dict[int, set[str]] = {}
        self._diagnoses: dict[tuple[int, int], tuple[str, str]] = {}
        self.dropped: dict[str, set[int]] = defaultdict(set)
        """By file, the steps of the axis at which `--on-overlap` chose another."""

    def is_repeat(self, clash: Clash) -> bool:
        """Whether the files cannot both stay, unlike two that share a side variable."""
        kept, lost = clash
        if lost.variable.role != "data" or lost.variable.digest:
            return False
        mine, theirs = self._fields_of(lost.file), self._fields_of(kept.file)
        has_all_axes = len(lost.variable.axes) == len(self._axis_names[id(lost.file)])
        return has_all_axes and (mine <= theirs or theirs <= mine)

    def _fields_of(self, file: FileRecord) -> set[tuple[str, str]]:
        if id(file) not in self._fields:
            fields = {
                (path, name): variable
                for path, group in file.groups.items()
                for name, variable in group.variables.items()
                if variable.role == "data" and not variable.digest
            }
            self._fields[id(file)] = set(fields)
            self._axis_names[id(file)] = {a.name for v in fields.values() for a in v.axes}
        return self._fields[id(file)]

    def problems(self, clashes: Sequence[Clash], variable: str | None = None) -> Iterator[Problem]:
        """With `variable`, the files could both stay if its values were equal."""
        for (kept, lost), steps in _by_files(clashes):
            pair = id(lost.file), id(kept.file)
            if pair not in self._diagnoses:
                self._diagnoses[pair] = _diagnosis(lost.file, kept.file, self._group)
            cause, way_out = self._diagnoses[pair]
            spans = [span for span in lost.spans if span.dim in lost.form.dims]
            labels = ", ".join(self._axes.dims[span.dim].format(span.start) for span in spans)
            where = self._timeline.format(lost.start) + (f" ({labels})" if labels else "")
            if kept.file is lost.file:
                found = f"{counted(steps, 'repeated step')} from {where}"
            else:
                also = "also with other values in" if variable else "also in"
                found = f"{counted(steps, 'step')} from {where}, {also} {kept.file.path}"
            name = variable or (self._timeline.dim if kept.file is lost.file else None)
            yield Problem(
                cause=cause, file=lost.file.path, variable=name, found=found, way_out=way_out
            )

    def drop(self, clashes: Iterable[Clash]) -> None:
        for _, lost in clashes:
            self.dropped[lost.file.path].update(range(lost.start, lost.stop))

    def note(self, on_overlap: str) -> str:
        path = min(self.dropped)
        steps = counted(sum(map(len, self.dropped.values())), "repeated step")
        first = self._timeline.format(min(self.dropped[path]))
        return (
            f"--on-overlap {on_overlap} dropped {steps} of {counted(len(self.dropped), 'file')}, "
            f"such as {first} in {path}."
        )
