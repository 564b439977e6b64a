"""The starts and leads of a file's forecast runs, from any two of start, lead and valid time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vstore.builder.options import Options
from vstore.builder.scan.axes import (
    FoundAxis,
    as_durations,
    as_instants,
    as_json,
    microseconds,
    read_numbers,
)
from vstore.builder.scan.time_choice import value_dims
from vstore.builder.scan.times import FoundTime, decode_variable, find_times
from vstore.builder.sources import cf
from vstore.builder.sources.source import FileVariable, Source
from vstore.schema import dates, time_units
from vstore.schema.catalog import LEAD_DIM, VALID_TIME
from vstore.schema.records import DURATION, AxisRecord, UnfitFileError
from vstore.schema.time_units import MICROSECOND
from vstore.schema.values import Array

START_ATTRIBUTES = {"standard_name": cf.START_NAMES[0], "long_name": "start of the forecast run"}

_LEAD_ATTRIBUTES = as_json(
    {"standard_name": cf.LEAD_NAMES[0], "long_name": "time since the start of the run"}
)
_SECOND = 10**6
_LONGEST_LEAD = (2**63 - 1) // MICROSECOND
_WAY_OUT = (
    "Name the start of the runs with --time, --time-from-name or --time-from-attr. Files that are "
    "no forecasts need a store without --forecasts; leave them out with --exclude."
)


@dataclass(frozen=True)
class Runs:
    """`starts` has no variable: the store's coordinates replace all of `variables`."""

    starts: FoundTime
    leads: FoundAxis
    variables: tuple[FileVariable, ...]


@dataclass(frozen=True)
class _Microseconds:
    """Values along named dimensions, masked where the file has none."""

    dims: tuple[str, ...]
    values: "np.ma.MaskedArray[tuple[int, ...], np.dtype[np.int64]]"

    def along(self, dims: Sequence[str | None]) -> Array:
        """The values with these dimensions, of which the ones that they lack have length one."""
        own = [self.dims.index(dim) for dim in dims if dim in self.dims]
        shape = [self.values.shape[self.dims.index(d)] if d in self.dims else 1 for d in dims]
        return self.values.transpose(own).reshape(shape)

    def minus(self, other: "_Microseconds") -> "_Microseconds":
        dims = tuple(dict.fromkeys(self.dims + other.dims))
        return _Microseconds(dims, np.ma.asarray(self.along(dims) - other.along(dims)))

    def without(self, dim: str) -> "_Microseconds":
        """The same without a dimension along which nothing changes; else unchanged."""
        if not self.values.size:
            return self
        axis = self.dims.index(dim)
        lowest, highest = (np.ma.asarray(f(self.values, axis)) for f in (np.ma.min, np.ma.max))
        if np.ma.filled(lowest != highest, False).any():
            return self
        return _Microseconds(self.dims[:axis] + self.dims[axis + 1 :], lowest)


def _no_runs(found: str, variable: FileVariable | None = None) -> UnfitFileError:
    path = variable.path if variable else None
    return UnfitFileError("No forecast runs were found", found, _WAY_OUT, path)


def _is_dated(variable: FileVariable) -> bool:
    if variable.is_number:
        return cf.has_time_units(variable) or time_units.is_absolute(variable.text("units"))
    return variable.name == "Times" or variable.text("standard_name") == cf.START_NAMES[0]


def _likeliest(candidates: Sequence[FileVariable], names: tuple[str, ...]) -> FileVariable | None:
    found = [v for v in candidates if cf.is_one_of(names, v.name, v.attrs)]
    return max(found, key=lambda v: v.text("standard_name") == names[0], default=None)


def _parts(
    source: Source, group: str, options: Options
) -> tuple[FileVariable | None, FileVariable | None, FileVariable | None]:
    """The variables of a group that hold the start, the lead and the valid time."""
    members = [v for v in source.variables.values() if v.group == group and v.dtype is not None]
    bounds = {p for v in members for p in cf.named_by(source.variables, v, "bounds", "climatology")}
    members = [v for v in members if v.path not in bounds and len(value_dims(v)) <= 2]
    durations = [v for v in members if v.is_number and cf.duration_unit(v.text("units"))]
    lead = _likeliest(durations, cf.LEAD_NAMES)
    dated = [v for v in members if _is_dated(v)]
    if options.time:
        start = next((v for v in members if options.time.strip("/") in (v.name, v.path)), None)
    else:
        start = _likeliest(dated, cf.START_NAMES)
    dated = [v for v in dated if v is not start]
    valid = next((v for v in dated if v.name == VALID_TIME), None)
    times = [v for v in dated if v is not valid and _is_called_time(v)]
    time = times[0] if times else dated[0] if len(dated) == 1 and not valid else None
    if start or not time or options.time:
        return start, lead, valid or time
    if valid:
        return time, lead, valid
    if lead is None or (time.dims and set(time.dims) >= set(lead.dims) and lead.dims):
        return None, lead, time
    if time.text("standard_name") != "time":
        return time, lead, None
    if lead.dims and not (options.time_from_name or options.time_from_attr):
        raise _no_runs("it may be the start or, as its standard name says, the valid time", time)
    return None, lead, time


def _is_called_time(variable: FileVariable) -> bool:
    names = (variable.name.lower(), variable.text("standard_name"))
    return "time" in names or "times" in names or variable.text("axis") == "T"


def _read(source: Source, variable: FileVariable, is_dated: bool) -> _Microseconds:
    dims = value_dims(variable)
    values = np.ma.masked_all(variable.shape[: len(dims)], "i8")
    flat = values.reshape(-1)
    try:
        if is_dated and not (variable.is_number and _is_dated(variable)):
            time = decode_variable(source, variable, is_named=True)
            flat[: len(time.ticks)] = microseconds(time.ticks, time.tick_ns)
        else:
            present, numbers = read_numbers(source, variable)
            flat[present.ravel()] = (as_instants if is_dated else as_durations)(numbers, variable)
    except ValueError as error:
        raise _no_runs(str(error), variable) from None
    return _Microseconds(dims, flat.reshape(values.shape))


def _start_from_outside(
    source: Source, path: str, calendar: str, options: Options
) -> _Microseconds:
    """A name or an attribute dates the run, however many leads the file holds."""
    clock = FileVariable("", "time", (), (), np.dtype("i8"), {"calendar": calendar})
    header = _Header(source.groups, {"time": clock})
    time = find_times(header, path, [""], {"time": "coordinate"}, options)[""]  # type: ignore[arg-type]
    return _Microseconds((), np.ma.asarray(time.ticks[0]))


@dataclass(frozen=True)
class _Header:
    groups: dict[str, dict[str, object]]
    variables: dict[str, FileVariable]
    record_dims: frozenset[str] = frozenset()


def _runs(source: Source, path: str, group: str, options: Options) -> Runs | None:
    start, lead, valid = _parts(source, group, options)
    is_outside = bool(options.time_from_name or options.time_from_attr)
    if is_outside and start and not valid and not lead:
        return None
    if sum(map(bool, (start or is_outside, lead, valid))) < 2 or (options.time and not start):
        return None
    dated = [variable for variable in (start, valid) if variable]
    if options.time_units and dated and dated[0].is_number and not options.time_from_attr:
        dated[0].attrs["units"] = options.time_units
    try:
        calendar = dates.calendar_name(dated[0].attrs.get("calendar") if dated else None)
    except ValueError as error:
        raise _no_runs(str(error), dated[0]) from None
    leads = _read(source, lead, is_dated=False) if lead else None
    valids = _read(source, valid, is_dated=True) if valid else None
    if is_outside:
        starts = _start_from_outside(source, path, calendar, options)
    elif start:
        starts = _read(source, start, is_dated=True)
    else:
        assert valids
        assert leads
        starts = valids.minus(leads)
    if valids:
        implied = valids.minus(starts)
        mismatch = implied.minus(leads) if leads else None
        if mismatch and np.ma.filled(abs(mismatch.values) > _SECOND, False).any():
            raise _no_runs("it is not the valid time minus the start of the run", lead)
        leads = implied.minus(mismatch) if mismatch else implied
    assert leads
    variables = tuple(variable for variable in (start, lead, valid) if variable)
    return Runs(*_arranged(source, starts, leads, calendar, variables), variables)


def _arranged(
    source: Source,
    starts: _Microseconds,
    leads: _Microseconds,
    calendar: str,
    variables: Sequence[FileVariable],
) -> tuple[FoundTime, FoundAxis]:
    """Starts along one dimension at most, and leads along that and one more."""
    own = {variable.path for variable in variables}
    used = {dim for path, v in source.variables.items() if path not in own for dim in v.dims}
    for dim, size in zip(starts.dims, starts.values.shape, strict=True):
        if size > 1 or dim not in used or len(starts.dims) > 1:
            starts = starts.without(dim)
    for dim, size in zip(leads.dims, leads.values.shape, strict=True):
        if size == 1 and dim not in used:
            leads = leads.without(dim)
    run_dim = starts.dims[0] if starts.dims else None
    lead_dims = [dim for dim in leads.dims if dim != run_dim]
    if len(starts.dims) > 1 or len(lead_dims) > 1:
        dims = " and ".join(starts.dims if len(starts.dims) > 1 else lead_dims)
        raise _no_runs(f"the runs or their leads vary along both {dims}", variables[0])
    ticks = starts.values.reshape(-1)
    written = int(ticks.count())
    if np.ma.getmaskarray(ticks)[:written].any() or not (written or run_dim):
        raise _no_runs("the start of a run is missing", variables[0])
    lead_dim = lead_dims[0] if lead_dims else None
    if run_dim in leads.dims and not np.ma.getmaskarray(leads.values).any():
        leads = leads.without(run_dim)
    table = np.ma.asarray(leads.along([run_dim, lead_dim]))
    if np.ma.filled(abs(table) > _LONGEST_LEAD, False).any():
        raise _no_runs("a lead is longer than 292 years", variables[-1])
    labels = tuple((table * MICROSECOND).ravel().tolist())
    record = AxisRecord(LEAD_DIM, "lead", labels, DURATION, _LEAD_ATTRIBUTES, len(table) > 1)
    if not table.count():
        written = 0
    time = FoundTime(np.ma.getdata(ticks)[:written], MICROSECOND, calendar, run_dim, None)
    return time, FoundAxis(record, lead_dim)


def find_runs(
    source: Source, path: str, groups: Sequence[str], options: Options
) -> dict[str, Runs]:
    """The runs of each of `groups` that has its own, parents first."""
    found = {group: _runs(source, path, group, options) for group in sorted(groups)}
    if not any(found.values()):
        names = [v.name for v in source.variables.values() if v.group in groups and _is_dated(v)]
        raise _no_runs(
            "two of start, lead and valid time are needed, such as forecast_reference_time and "
            f"forecast_period; its dates are in: {', '.join(names) or 'no variable'}"
        )
    return {group: runs for group, runs in found.items() if runs}
