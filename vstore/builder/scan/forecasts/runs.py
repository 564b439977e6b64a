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
from vstore.builder.scan.forecasts.choice import Timing, is_dated, no_runs, timings
from vstore.builder.scan.time_choice import value_dims
from vstore.builder.scan.times import FoundTime, decode_variable, instant_from_outside
from vstore.builder.sources import cf
from vstore.builder.sources.source import FileVariable, Source
from vstore.schema import dates
from vstore.schema.catalog import LEAD_DIM, Role
from vstore.schema.records import DURATION, AxisRecord, UnfitFileError
from vstore.schema.time_units import MICROSECOND
from vstore.schema.values import Array

RUN_AXIS_ATTRIBUTES = {"standard_name": cf.START_NAMES[0], "long_name": "start of the forecast run"}

_LEAD_ATTRIBUTES = as_json(
    {"standard_name": cf.LEAD_NAMES[0], "long_name": "time since the start of the run"}
)
_SECOND = 10**6
_LONGEST_LEAD = (2**63 - 1) // MICROSECOND
_WGRIB2_OF_ONE_RUN = (1, 3)
"""The values of `reference_time_type` with which `reference_time` holds for the whole file."""


@dataclass(frozen=True)
class Runs:
    """`starts` has no variable: the store's coordinates replace all of `variables`."""

    starts: FoundTime
    leads: tuple[FoundAxis, ...]
    """Each field lies on one of them."""
    variables: tuple[FileVariable, ...]
    assumption: str = ""
    """What was taken for the start although nothing in the file says so."""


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


def _read(source: Source, variable: FileVariable, *, as_dates: bool) -> _Microseconds:
    dims = value_dims(variable)
    values = np.ma.masked_all(variable.shape[: len(dims)], "i8")
    flat = values.reshape(-1)
    try:
        if as_dates and not (variable.is_number and is_dated(variable)):
            time = decode_variable(source, variable, is_named=True)
            flat[: len(time.ticks)] = microseconds(time.ticks, time.tick_ns)
        else:
            present, numbers = read_numbers(source, variable)
            flat[present.ravel()] = (as_instants if as_dates else as_durations)(numbers, variable)
    except ValueError as error:
        raise no_runs(str(error), variable) from None
    return _Microseconds(dims, flat.reshape(values.shape))


def _starts(
    source: Source, path: str, timing: Timing, calendar: str, options: Options
) -> _Microseconds | None:
    """The starts, where they are given and need not be worked out."""
    valid = timing.valid
    texts = (source.groups[""].get(name) for name in cf.START_ATTRIBUTES)
    declared = next((text for text in texts if isinstance(text, str)), None)
    if options.time_from_name or options.time_from_attr:
        instant = instant_from_outside(source, path, calendar, options) // MICROSECOND
    elif timing.start:
        return _read(source, timing.start, as_dates=True)
    elif valid and (reference := _wgrib2_reference(valid)) is not None:
        instant = as_instants(reference, valid)[0]
    elif declared and not (valid and timing.lead):
        instant = dates.parse_date(declared, calendar) // MICROSECOND
    else:
        return None
    return _Microseconds((), np.ma.asarray(instant))


def _wgrib2_reference(time: FileVariable) -> Array | None:
    kind, reference = (
        np.ravel(time.attrs.get(f"reference_time{end}", [])) for end in ("_type", "")
    )
    is_number = reference.size == 1 and reference.dtype.kind in "iuf" and time.is_number
    return reference if is_number and kind.size == 1 and kind[0] in _WGRIB2_OF_ONE_RUN else None


def _starts_and_leads(
    source: Source, path: str, timing: Timing, options: Options
) -> tuple[FoundTime, FoundAxis] | None:
    start, lead, valid = timing.start, timing.lead, timing.valid
    if not (lead or valid) or (options.time and not start):
        return None
    dated = start or valid
    if options.time_units and dated and dated.is_number and not options.time_from_attr:
        dated.attrs["units"] = options.time_units
    try:
        calendar = dates.calendar_name(dated.attrs.get("calendar") if dated else None)
        starts = _starts(source, path, timing, calendar, options)
    except ValueError as error:
        raise no_runs(str(error), dated) from None
    leads = _read(source, lead, as_dates=False) if lead else None
    valids = _read(source, valid, as_dates=True) if valid else None
    if starts is None:
        if not (valids and leads):
            return None
        starts = valids.minus(leads)
    if valids:
        implied = valids.minus(starts)
        mismatch = implied.minus(leads) if leads else None
        if mismatch and np.ma.filled(abs(mismatch.values) > _SECOND, False).any():
            raise no_runs("it is not the valid time minus the start of the run", lead)
        leads = implied.minus(mismatch) if mismatch else implied
    assert leads
    return _arranged(source, starts, leads, calendar, timing)


def _runs(
    source: Source, path: str, group: str, roles: dict[str, Role], options: Options
) -> Runs | None:
    found = [
        (timing, *parts)
        for timing in timings(source, group, roles, options)
        if (parts := _starts_and_leads(source, path, timing, options))
    ]
    if not found:
        return None
    main, starts, _ = found[0]
    for timing, own, _ in found:
        if own.dim != starts.dim or not np.array_equal(own.ticks, starts.ticks):
            raise UnfitFileError(
                "The fields of a file belong to different runs",
                f"its runs are not those of {main.variables[0].name}",
                "Choose fields of the same runs with --variables.",
                timing.variables[0].path,
            )
    variables = {v.path: v for timing, *_ in found for v in timing.variables}
    leads = {tuple(v.path for v in axis.variables): axis for *_, axis in found}
    return Runs(starts, tuple(leads.values()), tuple(variables.values()), _assumed(main, options))


def _assumed(timing: Timing, options: Options) -> str:
    start = timing.start
    is_told = options.time or options.time_from_name or options.time_from_attr
    if (
        is_told
        or timing.valid
        or not start
        or cf.is_one_of(cf.START_NAMES, start.name, start.attrs)
    ):
        return ""
    return f"{start.name} was taken for the start of the runs, and not for the valid time."


def _arranged(
    source: Source,
    starts: _Microseconds,
    leads: _Microseconds,
    calendar: str,
    timing: Timing,
) -> tuple[FoundTime, FoundAxis]:
    """Starts along one dimension at most, and leads along that and one more."""
    variables = timing.variables
    own = {variable.path for variable in variables}
    used = {dim for path, v in source.variables.items() if path not in own for dim in v.dims}
    for size, dim in sorted(zip(starts.values.shape, starts.dims, strict=True), reverse=True):
        if size > 1 or dim not in used or len(starts.dims) > 1:
            starts = starts.without(dim)
    for dim, size in zip(leads.dims, leads.values.shape, strict=True):
        if size == 1 and dim not in used:
            leads = leads.without(dim)
    run_dim = starts.dims[0] if starts.dims else None
    lead_dims = [dim for dim in leads.dims if dim != run_dim]
    if len(starts.dims) > 1 or len(lead_dims) > 1:
        dims = " and ".join(starts.dims if len(starts.dims) > 1 else lead_dims)
        raise no_runs(f"the runs or their leads vary along both {dims}", variables[0])
    ticks = starts.values.reshape(-1)
    written = int(ticks.count())
    if np.ma.getmaskarray(ticks)[:written].any() or not (written or run_dim):
        raise no_runs("the start of a run is missing", variables[0])
    lead_dim = lead_dims[0] if lead_dims else None
    if run_dim in leads.dims and not np.ma.getmaskarray(leads.values).any():
        leads = leads.without(run_dim)
    table = np.ma.asarray(leads.along([run_dim, lead_dim]))
    if np.ma.filled(abs(table) > _LONGEST_LEAD, False).any():
        raise no_runs("a lead is longer than 292 years", variables[-1])
    labels = tuple((table * MICROSECOND).ravel().tolist())
    record = AxisRecord(LEAD_DIM, "lead", labels, DURATION, _LEAD_ATTRIBUTES, len(table) > 1)
    if not table.count():
        written = 0
    time = FoundTime(np.ma.getdata(ticks)[:written], MICROSECOND, calendar, run_dim, None)
    return time, FoundAxis(record, lead_dim, tuple(v for v in variables if v is not timing.start))


def find_runs(
    source: Source, path: str, groups: Sequence[str], roles: dict[str, Role], options: Options
) -> dict[str, Runs]:
    """The runs of each of `groups` that has its own, parents first."""
    found = {group: _runs(source, path, group, roles, options) for group in sorted(groups)}
    if not any(found.values()):
        names = [v.name for v in source.variables.values() if v.group in groups and is_dated(v)]
        raise no_runs(
            "two of start, lead and valid time are needed, such as forecast_reference_time and "
            f"forecast_period; its dates are in: {', '.join(names) or 'no variable'}"
        )
    return {group: runs for group, runs in found.items() if runs}
