"""Why files do not join, and the way out. The advice must not lose a lead, member or level."""

import json
import math
from collections.abc import Iterable, Sequence
from functools import lru_cache

from msgspec.structs import replace

from vstore.builder.plan.agreement import GRIDS_DIFFER
from vstore.builder.sources import cf
from vstore.errors import Problem
from vstore.schema.records import FileRecord, VariableRecord

_CHOOSE = "Leave them out with --exclude, or choose with --on-overlap first|last."
_SAME_HEADERS = (
    "Their headers do not tell them apart. If they are different products, build a store for each "
    "with --include; if one replaces the other, choose with --on-overlap first|last."
)
_UNLESS_RUNS = " If they are forecast runs, --forecasts keeps them all."
_RUNS_OVERLAP = "Forecast runs overlap in their valid times"
_USE_FORECASTS = "Build with --forecasts, which keeps every run, lead and member."
_STATION_ATTRIBUTES = (
    *("station_id", "station", "station_name", "wmo_id"),
    *("site_id", "site", "site_code", "site_name", "platform_code"),
)
_TELLING_ATTRIBUTES = (
    *cf.MEMBER_ATTRIBUTES,
    *("source_id", "model_id", "driving_model_id", "experiment_id"),
)


@lru_cache(maxsize=1024)
def _attributes(text: str) -> dict[str, object]:
    return dict(json.loads(text))


def _is(names: tuple[str, ...], name: str, variable: VariableRecord) -> bool:
    return cf.is_one_of(names, name, _attributes(variable.attrs))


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


def _differing_attribute(a: str, b: str, names: Sequence[str]) -> str | None:
    mine, theirs = _attributes(a), _attributes(b)
    return next((n for n in names if n in mine and mine[n] != theirs.get(n, mine[n])), None)


def _are_runs(file: FileRecord, owner: FileRecord, group: str) -> bool:
    variables, times = file.groups[group].variables, file.groups[group].time_group
    mine, theirs = file.times[times].attrs, owner.times[times].attrs
    # The first mark is the GRIB parser's, and the second wgrib2's.
    is_marked = "GRIB_forecast" in _attributes(mine) | _attributes(theirs)
    if is_marked or _differing_attribute(mine, theirs, ["reference_time"]):
        return True
    if _differing_attribute(file.groups[""].attrs, owner.groups[""].attrs, cf.START_ATTRIBUTES):
        return True
    has_runs = any(_is(cf.START_NAMES, name, v) for name, v in variables.items())
    has_runs |= any(_is_lead(name, variable) for name, variable in variables.items())
    # In one file, runs can only differ from step to step.
    along_time = {name: v for name, v in variables.items() if v.time_axis is not None}
    telling = along_time if file is owner else _differing(file, owner, group)
    parts = [cf.START_NAMES, cf.LEAD_NAMES, *([cf.MEMBER_NAMES] if has_runs else [])]
    return any(_is(part, name, v) for name, v in telling.items() for part in parts)


def _is_scalar(variable: VariableRecord) -> bool:
    return math.prod(variable.shape[: -1 if variable.dtype == "|S1" else None]) == 1


def _station_name(file: FileRecord) -> str | None:
    """What names the file's one station: a variable, by CF's mark or its name, or an attribute."""
    labels = [
        ("cf_role" not in _attributes(variable.attrs), name)
        for group in file.groups.values()
        for name, variable in group.variables.items()
        if variable.digest and _is_scalar(variable) and not variable.units
        if "cf_role" in _attributes(variable.attrs) or name.lower().startswith(("station", "site"))
    ]
    if labels:
        return min(labels)[1]
    return next((n for n in _STATION_ATTRIBUTES if n in _attributes(file.groups[""].attrs)), None)


def _telling_name(file: FileRecord, owner: FileRecord, group: str) -> str | None:
    """The coordinate or global attribute by which the files differ."""
    differing = _differing(file, owner, group)
    station, attrs = _station_name(file), (file.groups[""].attrs, owner.groups[""].attrs)
    if station and (station in differing or _differing_attribute(*attrs, [station])):
        return station
    for name, variable in differing.items():
        is_label = _is_scalar(variable) and variable.role == "coordinate"
        is_label |= variable.places == "levels"
        is_label |= _is(cf.MEMBER_NAMES, name, variable)
        if variable.digest and is_label and not variable.follows_time and variable.places != "grid":
            return name
    return _differing_attribute(*attrs, _TELLING_ATTRIBUTES)


def diagnose_overlap(file: FileRecord, owner: FileRecord, group: str) -> tuple[str, str]:
    """The cause of an overlap, and the way out."""
    if not file.forecasts and _are_runs(file, owner, group):
        return _RUNS_OVERLAP, _USE_FORECASTS
    if any(variable.grib for variable in file.groups[group].variables.values()):
        return "Files give other values for the same field", _SAME_HEADERS
    if name := _telling_name(file, owner, group):
        cause = f"Files hold the same time steps for another {name}"
        return cause, f"Join them along it with --stack {name}."
    if file is owner:
        return "Files repeat their own time steps", _CHOOSE
    times = file.groups[group].time_group
    mine, theirs = (own.times[times].ticks.unpack() for own in (file, owner))
    is_staggered = mine[0] != theirs[0] and min(len(mine), len(theirs)) > 1
    unless = _UNLESS_RUNS if is_staggered and not file.forecasts else ""
    return "Files repeat time steps that other files hold", _CHOOSE + unless


def lacks_time(file: FileRecord, variable: VariableRecord) -> Problem:
    if file.no_time:
        return replace(file.no_time, file=file.path)
    return Problem(
        cause="Files differ in whether a variable has time",
        file=file.path,
        variable=variable.source,
        found="no time, which other files give it",
        way_out="Name it in --static too, or leave the files out with --exclude.",
    )


def reworded(problem: Problem, name: str, file: FileRecord, variable: VariableRecord) -> Problem:
    """Not every difference is another grid, and some have a better way out than leaving it."""
    if variable.role == "data" and file.no_time and not variable.is_fixed:
        return replace(file.no_time, file=file.path)
    if variable.is_fixed:
        way_out = "Take the variable out of --static, or leave the files out with --exclude."
        return replace(problem, cause="Fixed fields differ", way_out=way_out)
    if variable.role == "data":
        return replace(problem, cause="Fixed fields differ")
    if variable.places and _is_scalar(variable) and (station := _station_name(file)):
        way_out = f"If the files are of different stations, join them with --stack {station}."
        return replace(problem, way_out=f"{way_out} Or leave them out with --exclude.")
    if variable.places == "levels" or (variable.places == "level" and not variable.dims):
        return with_stack_advice(problem, name)
    return problem


def with_stack_advice(problem: Problem, name: str) -> Problem:
    way_out = f"Join the files along it with --stack {name}, or leave them out with --exclude."
    return replace(problem, cause=f"{GRIDS_DIFFER} in {name}", way_out=way_out)


def _is_lead(name: str, variable: VariableRecord) -> bool:
    return bool(cf.duration_unit(variable.units)) and _is(cf.LEAD_NAMES, name, variable)


def with_forecast_advice(problems: Iterable[Problem], file: FileRecord) -> list[Problem]:
    """The problems of a build without `forecasts`, of which `file` is a typical one."""
    problems = list(problems)
    if any(problem.cause == _RUNS_OVERLAP for problem in problems):
        # What else keeps runs apart, such as their members, goes away with that option.
        return [
            p for p in problems if "--on-overlap" not in p.way_out and "--stack" not in p.way_out
        ]
    variables = {name: v for group in file.groups.values() for name, v in group.variables.items()}
    others = [name for name, v in variables.items() if v.coding.time_units and name in v.dims]
    starts = [name for name, v in variables.items() if _is(cf.START_NAMES, name, v)]
    if set(others) - set(starts) and any(problem.cause == GRIDS_DIFFER for problem in problems):
        choose = "fields of one time dimension with --variables."
        problems.append(
            Problem(
                cause="Files have several time dimensions",
                file=file.path,
                variable=others[0],
                found="a time dimension of its own",
                way_out=f"{_USE_FORECASTS} Or choose {choose}" if starts else f"Choose {choose}",
            )
        )
    return problems


def notes_on_leads(file: FileRecord) -> list[str]:
    """For a build without `forecasts` whose time is the start of runs."""
    is_start = any(
        _attributes(time.attrs).get("standard_name") == cf.START_NAMES[0]
        for time in file.times.values()
    )

    def shows_leads(name: str, variable: VariableRecord) -> bool:
        if not _is_lead(name, variable):
            is_table = variable.time_axis is not None and variable.dims and not variable.is_bounds
            return bool(is_start and is_table and variable.coding.time_units)
        has_lead = variable.values is not None and variable.values.bits.unpack().any()
        return name in variable.dims or bool(is_start and has_lead)

    names = [n for g in file.groups.values() for n, v in g.variables.items() if shows_leads(n, v)]
    return [
        f"The time axis is not the valid time, as {name} shows. "
        "Build with --forecasts to take samples by valid time."
        for name in names[:1]
    ]
