"""Which variables of a file hold the start, the lead and the valid time of its forecasts."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from vstore.builder.options import Options
from vstore.builder.scan.time_choice import value_dims
from vstore.builder.sources import cf
from vstore.builder.sources.source import FileVariable, Source
from vstore.schema import time_units
from vstore.schema.catalog import VALID_TIME, Role
from vstore.schema.records import UnfitFileError

_LEAD_NAMES = (*cf.LEAD_NAMES, "time")
_WAY_OUT = (
    "Name the start of the runs with --time, --time-from-name or --time-from-attr (time:units, if "
    "time counts from the start). Files that are no forecasts need a store without --forecasts; "
    "leave them out with --exclude."
)


@dataclass(frozen=True)
class Timing:
    start: FileVariable | None
    lead: FileVariable | None
    valid: FileVariable | None

    @property
    def variables(self) -> list[FileVariable]:
        return [variable for variable in (self.start, self.lead, self.valid) if variable]


def no_runs(found: str, variable: FileVariable | None = None) -> UnfitFileError:
    path = variable.path if variable else None
    return UnfitFileError("No forecast runs were found", found, _WAY_OUT, path)


def is_dated(variable: FileVariable) -> bool:
    if variable.is_number:
        return cf.has_time_units(variable) or time_units.is_absolute(variable.text("units"))
    return variable.name == "Times" or variable.text("standard_name") == cf.START_NAMES[0]


def _is_lead(variable: FileVariable) -> bool:
    is_duration = variable.is_number and cf.duration_unit(variable.text("units"))
    return bool(is_duration) and cf.is_one_of(_LEAD_NAMES, variable.name, variable.attrs)


def _is_start(variable: FileVariable) -> bool:
    return cf.is_one_of(cf.START_NAMES, variable.name, variable.attrs)


def _is_called_time(variable: FileVariable) -> bool:
    is_named = cf.is_one_of(("time", "times", VALID_TIME), variable.name, variable.attrs)
    return is_named or variable.text("axis") == "T"


def _likeliest(candidates: Sequence[FileVariable], names: tuple[str, ...]) -> FileVariable | None:
    found = [v for v in candidates if cf.is_one_of(names, v.name, v.attrs)]
    return max(found, key=lambda v: v.text("standard_name") == names[0], default=None)


def _timing(candidates: Sequence[FileVariable], options: Options) -> Timing:
    lead = _likeliest([v for v in candidates if _is_lead(v)], _LEAD_NAMES)
    dated = [v for v in candidates if is_dated(v)]
    if options.time:
        start = next((v for v in candidates if options.time.strip("/") in (v.name, v.path)), None)
    else:
        start = _likeliest(dated, cf.START_NAMES)
    dated = [v for v in dated if v is not start and not _is_start(v)]
    valid = next((v for v in dated if v.name == VALID_TIME), None)
    times = [v for v in dated if v is not valid and _is_called_time(v)]
    if not (times or valid or (start and lead)) and len(dated) == 1:
        times = dated
    time = times[0] if times else None
    if start or not time or options.time:
        return Timing(start, lead, valid or time)
    if valid:
        return Timing(time, lead, valid)
    if lead is None or (lead.dims and set(time.dims) >= set(lead.dims)):
        return Timing(None, lead, time)
    if time.text("standard_name") != "time" and "valid" not in time.text("long_name").lower():
        return Timing(time, lead, None)
    if lead.dims and not (options.time_from_name or options.time_from_attr):
        raise no_runs("it may be the start or, as its attributes say, the valid time", time)
    return Timing(None, lead, time)


def _by_field(
    source: Source, candidates: Sequence[FileVariable], fields: Sequence[FileVariable]
) -> list[list[FileVariable]]:
    """The sets of candidates that apply to some field; that of the most fields first."""
    named = {v.path: set(cf.named_by(source.variables, v, "coordinates")) for v in fields}
    claimed = set().union(*named.values())
    used_dims = {dim for field in fields for dim in field.dims}

    def applies(candidate: FileVariable, field: FileVariable) -> bool:
        dims = value_dims(candidate)
        if math.prod(candidate.shape[: len(dims)]) == 1 and used_dims.isdisjoint(dims):
            return candidate.path in named[field.path] or candidate.path not in claimed
        return set(dims) <= set(field.dims)

    counts: dict[tuple[int, ...], int] = defaultdict(int)
    for field in fields:
        counts[tuple(at for at, own in enumerate(candidates) if applies(own, field))] += 1
    return [[candidates[at] for at in own] for own in sorted(counts, key=lambda own: -counts[own])]


def timings(source: Source, group: str, roles: dict[str, Role], options: Options) -> list[Timing]:
    """One for a group, unless its fields differ in their leads, as accumulations often do."""
    members = [v for v in source.variables.values() if v.group == group and v.dtype is not None]
    bounds = {p for v in members for p in cf.named_by(source.variables, v, "bounds", "climatology")}
    members = [v for v in members if v.path not in bounds]
    candidates = [
        v
        for v in members
        if len(value_dims(v)) <= 2
        and (is_dated(v) or _is_lead(v) or options.time.strip("/") in (v.name, v.path))
    ]
    times = [v for v in candidates if _is_called_time(v) and not _is_start(v)]
    if max(sum(map(_is_start, candidates)), len(times), sum(map(_is_lead, candidates))) < 2:
        return [_timing(candidates, options)]
    paths = {candidate.path for candidate in candidates}
    fields = [v for v in members if roles[v.path] == "data" and v.path not in paths]
    return [_timing(own, options) for own in _by_field(source, candidates, fields) or [candidates]]
