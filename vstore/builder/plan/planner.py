"""From file records to the arrays of the store, or to every reason why they make none.

The records are taken as a whole archive. `paged` applies this to a few pages at a time.
"""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace as changed
from functools import partial

from msgspec.structs import replace

from vstore.builder.options import Options
from vstore.builder.plan.advice import notes_on_leads, with_forecast_advice
from vstore.builder.plan.agreement import attribute_premises, merged_attributes
from vstore.builder.plan.arrays import MergedGroup, is_side, lay_out, without_names
from vstore.builder.plan.arrays import Plan as Plan
from vstore.builder.plan.axes import gather_axes
from vstore.builder.plan.grib.records import identify_fields
from vstore.builder.plan.merge import Comparer, Merged, Merger
from vstore.builder.plan.misfits import fit_variables
from vstore.builder.plan.overlaps import Overlaps
from vstore.builder.plan.periods import declared_periods, stated_periods
from vstore.builder.plan.pieces import Holder
from vstore.builder.plan.timeline import Majority, Timeline, commonest
from vstore.builder.plan.totals import Totals, majority
from vstore.errors import Problem, counted, unknown_name
from vstore.schema.catalog import SEGMENTS_GROUP, GribNaming, Tally
from vstore.schema.periods import Periods
from vstore.schema.records import DISPLACED, EXCLUDE, FileRecord
from vstore.schema.values import join_path

_LISTED_NAMES = 5


def make_plan(
    records: Sequence[FileRecord],
    options: Options,
    comparer: Comparer,
    namings: Mapping[int, GribNaming],
    totals: Totals,
) -> Plan:
    """`records` are in path order, and `namings` are those that the store remembers."""
    plan = Plan()
    records = identify_fields(records, namings, options.variables, plan)
    _check_names(records, options, plan)
    files = _usable(records, plan)
    groups = _merge_groups(files, options, comparer, partial(majority, totals, plan), plan)
    if files and not plan.problems and not any(group.has_time for group in groups.values()):
        found = "no variable has the time dimension"
        way_out = "Name the right time with --time, or other variables with --variables."
        cause = "Nothing varies in time"
        plan.report(Problem(cause=cause, file=files[0].path, found=found, way_out=way_out))
    _add_periods(groups, options.accumulated, plan)
    fits = fit_variables(groups, options.misfits, totals, comparer.collides, plan)
    for path, group in groups.items():
        lay_out(path, group, fits, plan)
    _note_segments(plan)
    plan.notes += sorted({file.assumption for file in files} - {""})
    if files and not options.forecasts:
        typical = next(file for file in files if file.times)
        plan.problems = dict.fromkeys(with_forecast_advice(plan.problems, typical))
        plan.notes += notes_on_leads(typical)
    return plan


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _LISTED_NAMES:,} more" if len(names) > _LISTED_NAMES else ""
    return ", ".join(names[:_LISTED_NAMES]) + more


def _check_names(records: Sequence[FileRecord], options: Options, plan: Plan) -> None:
    """Every name in an option must mean something in some file."""
    if not records or not (options.variables or options.static or options.stack):
        return
    known: set[str] = set()
    for record in records:
        known.update(name.rpartition("/")[2] for name in record.replaced)
        known.update(record.unchosen, record.replaced, (t.name for t in record.times.values()))
        for path, group in record.groups.items():
            for name, variable in group.variables.items():
                known.update((name, join_path(path, name), variable.source))
                known.update(axis.name for axis in variable.axes)
            if not known.issuperset(options.stack):
                known.update(json.loads(group.attrs).keys() & options.stack)
    for option in ("variables", "static", "stack"):
        for name in getattr(options, option):
            if name not in known:
                plan.report(
                    Problem(
                        cause=f"No file holds a variable that --{option} names",
                        file=records[0].path,
                        variable=name,
                        found=unknown_name("variable", name, known),
                        way_out=f"Correct --{option}.",
                    )
                )


def _usable(records: Sequence[FileRecord], plan: Plan) -> list[FileRecord]:
    """The files that hold time steps, and those of fixed fields that go with them."""
    files, fixed = [], []
    remarks = defaultdict(list)
    for record in records:
        if any(time.steps for time in record.times.values()):
            files.append(record)
        elif record.times:
            remarks["no time steps"].append(record.path)
        elif record.groups:
            files.append(record)
            fixed.append(record)
        else:
            remarks["none of the chosen variables"].append(record.path)
        for note in record.notes:
            remark = re.sub(r"^[\d,]+ trailing records?", "trailing records", note)
            remarks[remark].append(record.path)
    for remark, paths in remarks.items():
        plan.tallies += (Tally(remark, "", 1, 0, path, "") for path in dict.fromkeys(paths))
    if len(files) > len(fixed):
        if timeless := [record.path for record in fixed if record.no_time]:
            count = counted(len(timeless), "file")
            plan.notes.append(f"Fixed fields come from {count} without time: {_listed(timeless)}.")
        return files
    for record in fixed:
        if record.no_time:
            plan.report(replace(record.no_time, file=record.path))
    if records and not plan.problems:
        way_out = "Leave a variable out of --static." if fixed else EXCLUDE
        cause = "No file holds a time step"
        plan.report(Problem(cause=cause, file=records[0].path, found="0 steps", way_out=way_out))
    return []


def _merge_groups(
    files: Sequence[FileRecord], options: Options, comparer: Comparer, most: Majority, plan: Plan
) -> dict[str, MergedGroup]:
    timed: dict[str, list[FileRecord]] = defaultdict(list)
    for file in files:
        for time_group, time in file.times.items():
            if time.steps:
                timed[time_group].append(file)
    timelines: dict[str, Timeline] = {}
    groups: dict[str, MergedGroup] = {}
    for path in sorted({path for file in files for path in file.groups}):
        having = [file for file in files if path in file.groups]
        dated = [file for file in having if file.times]
        time_group = commonest(file.groups[path].time_group for file in dated or having)
        holders = _holders(having, path, time_group, plan)
        plan.needs_all |= any(f.groups[path].time_group != time_group for f in dated or having)
        if time_group not in timed:
            time_group = next(iter(timed))
        if time_group not in timelines:
            timelines[time_group] = Timeline(timed[time_group], time_group, most, plan.report)
        timeline = timelines[time_group]
        plan.premises.append((path, time_group, timeline.dim, timeline.axis.calendar))
        plan.premises.append(
            attribute_premises(zip(timed[time_group], timeline.attrs, strict=True))
        )
        plan.premises += _attribute_premises(path, dated or having, holders)
        axes = gather_axes(holders, plan.report)
        if axes is None:
            continue
        plan.premises.append(axes.premises)
        for name in sorted({timeline.dim, *axes.dims, *axes.scalars} & holders.keys()):
            holders[name + DISPLACED] += holders.pop(name)
        overlaps = Overlaps(path, timeline, axes)
        merger = Merger(
            path, timeline, axes, options.on_overlap, comparer, most, plan.report, overlaps
        )
        merged = {name: merger.merge(name, held) for name, held in holders.items()}
        variables = {name: variable for name, variable in merged.items() if variable}
        _check_dimensions(path, variables, merger, plan)
        replaced = {name.rpartition("/")[2] for file in having for name in file.replaced}
        absent = frozenset(
            {*merger.left_out, *replaced} - {timeline.dim, *axes.dims, *axes.scalars}
        )
        for name, variable in variables.items():
            own = axes.own_labels.get(name, {}) | merger.own_values.get(name, {})
            lacking = absent | axes.own_labels.get(name, {}).keys()
            variables[name] = changed(variable, attrs=without_names(variable.attrs, lacking) | own)
        attrs = merged_attributes(file.groups[path].attrs for file in dated or having)
        groups[path] = MergedGroup(attrs, timeline, axes, variables, absent)
        _note_losses(path, merger, plan)
        plan.needs_all |= merger.has_counted
    return groups


def _attribute_premises(
    path: str, files: Sequence[FileRecord], holders: Mapping[str, list[Holder]]
) -> list[object]:
    owners = [[(file, file.groups[path].attrs) for file in files]]
    owners += [[(file, v.attrs) for file, v in holders[name]] for name in sorted(holders)]
    return list(map(attribute_premises, owners))


def _holders(
    files: Sequence[FileRecord], path: str, time_group: str, plan: Plan
) -> dict[str, list[Holder]]:
    holders: dict[str, list[Holder]] = defaultdict(list)
    for file in files:
        group, time = file.groups[path], file.times.get(time_group)
        if file.times and group.time_group != time_group and group.variables:
            plan.report(_other_time_group(file, path, time_group))
        elif not file.times or (time and time.steps):
            for name, variable in group.variables.items():
                holders[name].append((file, variable))
    return holders


def _add_periods(groups: dict[str, MergedGroup], accumulated: dict[str, str], plan: Plan) -> None:
    timed = {}
    for path, group in groups.items():
        axis = group.timeline.axis
        for name, variable in group.variables.items():
            if variable.role != "data" or variable.form.time_axis is None:
                continue
            key, pieces = join_path(path, name), variable.pieces
            timed[name] = timed[key] = pieces[0].file.path
            since = accumulated.get(key) or accumulated.get(name)
            try:
                periods: Periods | None
                if since:
                    periods, shared = declared_periods(since, pieces, path, axis, group.axes)
                    plan.premises.append((key, shared))
                else:
                    periods = stated_periods(pieces, axis, group.axes)
                if since == "step" and not group.axes.leads:
                    plan.stepwise.add(key)
                    plan.needs_all |= is_side(variable)
                group.variables[name] = changed(variable, periods=periods)
            except ValueError as error:
                if since:
                    way_out = "Build forecast runs with --forecasts, or correct --accumulated."
                    plan.report(_undeclared(timed[key], key, str(error), way_out))
                else:
                    plan.notes.append(f"The periods of {key} are not known: {error}.")
    for name in sorted(accumulated.keys() - timed.keys()) if timed and not plan.problems else ():
        found = unknown_name("variable along time", name, timed)
        plan.report(_undeclared(min(timed.values()), name, found, "Correct --accumulated."))


def _undeclared(file: str, name: str, found: str, way_out: str) -> Problem:
    cause = "Periods cannot be told from --accumulated"
    return Problem(cause=cause, file=file, variable=name, found=found, way_out=way_out)


def _note_losses(path: str, merger: Merger, plan: Plan) -> None:
    for name, reason in merger.left_out.items():
        kept = any(name in own for own in merger.own_values.values())
        where = " Each variable has its own value as an attribute." if kept else ""
        plan.notes.append(f"Left out: {join_path(path, name)}, because {reason}.{where}")
    plan.tallies += merger.overlaps.tallies()


def _note_segments(plan: Plan) -> None:
    hidden = [
        join_path(path, name)
        for path, group in plan.groups.items()
        for name in group.variables
        if join_path(path, name) not in plan.arrays
    ]
    if hidden:
        plan.notes.append(
            f"Plain xr.open_zarr does not show {_listed(hidden)}, kept in segments under "
            f"{SEGMENTS_GROUP}/. Use vstore.open_dataset or a Reader, or build with --misfits copy."
        )


def _other_time_group(file: FileRecord, path: str, expected: str) -> Problem:
    return Problem(
        cause="Files keep their time in different groups",
        file=file.path,
        variable=f"/{path}",
        found=f"time in /{file.groups[path].time_group}",
        expected=f"/{expected}",
        way_out=EXCLUDE,
    )


def _check_dimensions(path: str, variables: dict[str, Merged], merger: Merger, plan: Plan) -> None:
    """Side coordinates come last, and give way."""
    lengths = {dim: (len(axis.labels), "the store") for dim, axis in merger.axes.dims.items()}
    if any(variable.form.time_axis is not None for variable in variables.values()):
        lengths[merger.timeline.dim] = -1, "the time axis"
    for name, variable in sorted(variables.items(), key=lambda item: item[1].is_expendable):
        example = variable.pieces[0].file.path
        for dim, size in zip(variable.form.dims, variable.form.shape, strict=True):
            length, origin = lengths.setdefault(dim, (size, f"{name} of {example}"))
            if length == size:
                continue
            expected = origin if length < 0 else f"{dim}={length} as in {origin}"
            if variable.is_expendable:
                merger.left_out[name] = f"it has {dim}={size}, and not {expected}"
                del variables[name]
                break
            plan.report(
                Problem(
                    cause="One dimension name has two lengths",
                    file=example,
                    variable=join_path(path, name),
                    found=f"{dim}={size}",
                    expected=expected,
                    way_out="Choose variables that agree with --variables, or use --exclude.",
                )
            )
