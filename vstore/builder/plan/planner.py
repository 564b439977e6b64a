"""From file records to the arrays of the store, or to every reason why they make none.

First builds, updates and dry runs all plan the whole store; writing then skips what is there.
"""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from dataclasses import replace as changed

import numpy as np

from vstore.builder.options import Options
from vstore.builder.plan import fit as fitting
from vstore.builder.plan.fit import Fit
from vstore.builder.plan.merge import Comparer, Holder, Merged, Merger, merged_attributes
from vstore.builder.plan.timeline import Timeline, commonest
from vstore.errors import Problem, counted, unknown_name
from vstore.schema.catalog import (
    SEGMENTS_GROUP,
    STEPS_PER_ORIGIN,
    ArrayEntry,
    Axis,
    Group,
    Segment,
    Variable,
)
from vstore.schema.layout import Coding, native_layout
from vstore.schema.records import DISPLACED, EXCLUDE, SMALL_STATIC_BYTES, FileRecord
from vstore.schema.timeaxis import TimeAxis
from vstore.schema.values import Array, Attrs, Ints, join_path, signature

AUTO_COPY_BYTES = 256 << 20
AUTO_COPY_SHARE = 0.05


@dataclass(frozen=True)
class ArrayPlan:
    """One Zarr array: pieces of files, or the `values` of a time coordinate."""

    fit: Fit
    time_dim: str
    attrs: Attrs
    values: Array | None = None


@dataclass
class Plan:
    groups: dict[str, Group] = field(default_factory=dict)
    group_attrs: dict[str, Attrs] = field(default_factory=dict)
    """Of every Zarr group, those of segments included."""
    arrays: dict[str, ArrayPlan] = field(default_factory=dict)
    problems: dict[Problem, None] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def report(self, problem: Problem) -> None:
        self.problems[problem] = None


@dataclass(frozen=True)
class _MergedGroup:
    attrs: Attrs
    timeline: Timeline
    variables: dict[str, Merged]


def make_plan(records: Sequence[FileRecord], options: Options, comparer: Comparer) -> Plan:
    """`records` are in path order."""
    plan = Plan()
    files = _usable(records, options, plan)
    groups = _merge_groups(files, options, comparer, plan)
    for path, group in groups.items():
        _check_dimensions(path, group, plan)
    if files and not any(
        v.time_axis is not None for g in groups.values() for v in g.variables.values()
    ):
        found = "no variable has the time dimension"
        way_out = "Name the right time with --time, or other variables with --variables."
        plan.report(
            Problem(
                cause="Nothing varies in time", file=files[0].path, found=found, way_out=way_out
            )
        )
    source_bytes = sum(file.size for file in {file for record in records for file in record.files})
    fits = _fit_variables(groups, options.misfits, source_bytes, comparer)
    for path, group in groups.items():
        _lay_out(path, group, fits, plan)
    return plan


def _usable(records: Sequence[FileRecord], options: Options, plan: Plan) -> list[FileRecord]:
    files = [r for r in records if any(time.steps for time in r.times.values())]
    remarks = defaultdict(list)
    for record in records:
        if not record.times:
            remarks["none of the chosen variables"].append(record.path)
        elif not any(time.steps for time in record.times.values()):
            remarks["no time steps"].append(record.path)
        for note in record.notes:
            remarks[re.sub(r"^[\d,]+ trailing records?", "trailing records", note)].append(
                record.path
            )
    for remark, paths in remarks.items():
        plan.notes.append(
            f"Left out: {remark} in {counted(len(paths), 'file')}, such as {paths[0]}."
        )
    known = {name for record in records for name in record.unchosen}
    for record in records if options.variables else ():
        known.update(time.name for time in record.times.values())
        for path, group in record.groups.items():
            for name, variable in group.variables.items():
                known.update((name, join_path(path, name), variable.source))
    for name in options.variables if records else ():
        if name not in known:
            plan.report(
                Problem(
                    cause="No file holds a chosen variable",
                    file=records[0].path,
                    variable=name,
                    found=unknown_name("variable", name, known),
                    way_out="Correct --variables.",
                )
            )
    if records and not files and not plan.problems:
        plan.report(
            Problem(
                cause="No file holds a time step",
                file=records[0].path,
                found="0 steps",
                way_out=EXCLUDE,
            )
        )
    return files


def _merge_groups(
    files: Sequence[FileRecord], options: Options, comparer: Comparer, plan: Plan
) -> dict[str, _MergedGroup]:
    def has_steps(file: FileRecord, time_group: str) -> bool:
        return time_group in file.times and file.times[time_group].steps > 0

    timelines: dict[str, Timeline] = {}
    groups = {}
    for path in sorted({path for file in files for path in file.groups}):
        having = [file for file in files if path in file.groups]
        time_group = commonest(file.groups[path].time_group for file in having)
        holders: dict[str, list[Holder]] = defaultdict(list)
        for file in having:
            group = file.groups[path]
            if group.time_group != time_group and group.variables:
                plan.report(_other_time_group(file, path, time_group))
            elif has_steps(file, time_group):
                for name, variable in group.variables.items():
                    holders[name].append((file, variable))
        timed = [file for file in files if has_steps(file, time_group)]
        if not timed:
            time_group = next(name for name in files[0].times if has_steps(files[0], name))
            timed = [file for file in files if has_steps(file, time_group)]
        if time_group not in timelines:
            timelines[time_group] = Timeline(timed, time_group, options.on_overlap, plan.report)
        timeline = timelines[time_group]
        if timeline.dim in holders:
            holders[timeline.dim + DISPLACED] += holders.pop(timeline.dim)
        merger = Merger(path, timeline, options.on_overlap, comparer, plan.report)
        variables = {name: merger.merge(name, held) for name, held in holders.items()}
        attrs = merged_attributes(file.groups[path].attrs for file in having)
        groups[path] = _MergedGroup(attrs, timeline, variables)
    return groups


def _other_time_group(file: FileRecord, path: str, expected: str) -> Problem:
    return Problem(
        cause="Files keep their time in different groups",
        file=file.path,
        variable=f"/{path}",
        found=f"time in /{file.groups[path].time_group}",
        expected=f"/{expected}",
        way_out=EXCLUDE,
    )


def _check_dimensions(path: str, group: _MergedGroup, plan: Plan) -> None:
    lengths: dict[str, tuple[int, str]] = {}
    if any(variable.time_axis is not None for variable in group.variables.values()):
        lengths[group.timeline.dim] = -1, "the time axis"
    for name, variable in group.variables.items():
        for dim, size in zip(variable.dims, variable.shape, strict=True):
            length, origin = lengths.setdefault(dim, (size, f"{name} of {variable.example}"))
            if length != size:
                plan.report(
                    Problem(
                        cause="One dimension name has two lengths",
                        file=variable.example,
                        variable=join_path(path, name),
                        found=f"{dim}={size}",
                        expected=origin if length < 0 else f"{dim}={length} as in {origin}",
                        way_out="Choose variables that agree with --variables, or use --exclude.",
                    )
                )


type _Fits = dict[str, tuple[list[Fit], str]]
"""By variable: its arrays, and the reason for any copies or segments."""


def _is_side(variable: Merged) -> bool:
    return variable.time_axis is None or all(p.variable.is_small for p in variable.pieces)


def _fit_variables(
    groups: dict[str, _MergedGroup], mode: str, source_bytes: int, comparer: Comparer
) -> _Fits:
    fits: _Fits = {}
    hopeful: dict[str, tuple[Fit, Merged]] = {}
    for path, group in groups.items():
        for name, variable in group.variables.items():
            key, piece = join_path(path, name), variable.pieces[0]
            if variable.time_axis is not None:
                steps = len(group.timeline.axis)
                hopeful[key] = fitting.as_one_array(variable.pieces, steps, None), variable
                continue
            size = math.prod(variable.shape) * np.dtype(piece.variable.dtype).itemsize
            piece = changed(piece, layout=None) if size <= SMALL_STATIC_BYTES else piece
            fits[key] = [fitting.static(piece)], ""
    limit = max(AUTO_COPY_BYTES, int(AUTO_COPY_SHARE * source_bytes))
    budget = {"copy": math.inf, "segment": 0, "auto": limit}[mode]
    for key, (fit, variable) in sorted(hopeful.items(), key=lambda item: item[1][0].copied_bytes):
        # Segments of dates would each count from their own epoch.
        must_join = _is_side(variable) or bool(fit.entry.coding.time_units)
        if fit.misfits and (must_join or fit.copied_bytes <= budget):
            fit = fitting.as_one_array(variable.pieces, fit.entry.steps, comparer.collides)
        if not fit.misfits or _is_side(variable):
            fits[key] = [fit], ""
            continue
        if fit.copied_bytes > budget and not must_join:
            segments = fitting.as_segments(variable.pieces)
            if sum(segment.copied_bytes for segment in segments) < fit.copied_bytes:
                why = f"; copies would pass the limit of {limit >> 20:,} MiB" * (mode == "auto")
                fits[key] = segments, f"{counted(len(segments), 'segment')}: {fit.reason()}{why}"
                continue
            fit = fitting.as_one_array(variable.pieces, fit.entry.steps, comparer.collides)
        budget -= fit.copied_bytes
        fits[key] = [fit], f"copied: {fit.reason()}"
    return fits


def _time_coordinate(axis: TimeAxis, dim: str, attrs: Attrs) -> ArrayPlan:
    values, units = axis.encoded()
    layout = native_layout(values.dtype, (), (), 0)
    entry = ArrayEntry(layout, Coding(time_units=units, calendar=axis.calendar), len(axis), ())
    return ArrayPlan(Fit(entry, ()), dim, attrs, values)


def _origins(variable: Merged) -> Ints:
    lines = []
    for piece in variable.pieces:
        origin = piece.file.content, piece.variable.source, variable.dims
        for skip in range(0, piece.count, STEPS_PER_ORIGIN):
            count = min(STEPS_PER_ORIGIN, piece.count - skip)
            lines.append((piece.start + skip, count, signature(origin, piece.first + skip, count)))
    return Ints.pack(np.array(lines, np.int64))


def _lay_out(path: str, group: _MergedGroup, fits: _Fits, plan: Plan) -> None:
    axis, dim = group.timeline.axis, group.timeline.dim
    attrs = dict(group.attrs)
    if dim + DISPLACED in group.variables:
        attrs["coordinates"] = f"{attrs.get('coordinates', '')} {dim}{DISPLACED}".strip()
    plan.group_attrs[path] = attrs
    variables = {}
    stored_axis = None
    if any(variable.time_axis is not None for variable in group.variables.values()):
        stored_axis = Axis(dim, axis.calendar, axis.tick_ns, Ints.pack(axis.ticks))
        time_attrs = merged_attributes(group.timeline.attrs)
        plan.arrays[join_path(path, dim)] = _time_coordinate(axis, dim, time_attrs)
        whole = (Segment(join_path(path, dim), 0),)
        variables[dim] = Variable("coordinate", (), (), 0, time_attrs, whole, is_side=True)
    segment_groups: dict[int, dict[int, str]] = defaultdict(dict)
    for name, variable in group.variables.items():
        arrays, misfit = fits[join_path(path, name)]
        is_whole = variable.time_axis is None or arrays[0].entry.steps == len(axis)
        segments = []
        for fit in arrays:
            home = (
                path if is_whole else _segment_group(path, group, fit, segment_groups, fits, plan)
            )
            plan.arrays[join_path(home, name)] = ArrayPlan(fit, dim, variable.attrs)
            segments.append(Segment(join_path(home, name), fit.origin))
        if is_whole:
            entry = arrays[0].entry
            variable = changed(
                variable,
                dims=entry.layout.dims,
                shape=entry.shape,
                time_axis=entry.layout.time_axis,
            )
        variables[name] = Variable(
            variable.role,
            variable.dims,
            variable.shape,
            variable.time_axis,
            variable.attrs,
            tuple(segments),
            None if _is_side(variable) else _origins(variable),
            _is_side(variable),
            misfit,
        )
    plan.groups[path] = Group(attrs, stored_axis, variables)


def _segment_group(
    path: str,
    group: _MergedGroup,
    fit: Fit,
    known: dict[int, dict[int, str]],
    fits: _Fits,
    plan: Plan,
) -> str:
    """The group for a segment, shared by variables of the same steps, with its coordinates.

    It is named for its first time, so that it keeps its name when the store grows.
    """
    axis, dim = group.timeline.axis, group.timeline.dim
    same_start = known[fit.origin]
    if fit.entry.steps not in same_start:
        ticks = axis.ticks[fit.origin : fit.origin + fit.entry.steps]
        name = re.sub(r"(?<=\d)[-:]", "", axis.format(ticks[0]))
        home = join_path(path, SEGMENTS_GROUP, name)
        while home in plan.group_attrs:
            home += "_"
        same_start[fit.entry.steps] = home
        plan.group_attrs[join_path(path, SEGMENTS_GROUP)] = plan.group_attrs[home] = {}
        own_axis = TimeAxis(ticks, axis.tick_ns, axis.calendar)
        plan.arrays[join_path(home, dim)] = _time_coordinate(own_axis, dim, {})
    home = same_start[fit.entry.steps]
    for name in fit.entry.layout.dims:
        coordinate = group.variables.get(name)
        if coordinate and coordinate.dims == (name,) and coordinate.time_axis is None:
            (shared,), _ = fits[join_path(path, name)]
            plan.arrays[join_path(home, name)] = ArrayPlan(shared, dim, coordinate.attrs)
    return home
