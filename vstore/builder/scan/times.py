"""A file's time stamps, from a variable, the file's name or an attribute."""

import calendar as month_names
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vstore.builder.name_patterns import name_pattern
from vstore.builder.options import Options
from vstore.builder.scan.time_choice import time_candidates, value_dims
from vstore.builder.sources import cf
from vstore.builder.sources.source import FileVariable, Source, read_whole
from vstore.schema import dates, time_units
from vstore.schema.catalog import Role
from vstore.schema.records import UnfitFileError
from vstore.schema.time_units import MICROSECOND, decode_numbers
from vstore.schema.values import Array, decode_text, lineage

MAX_STEPS = 20_000_000

_NO_TIME = "No usable time was found"
_TIME_OPTIONS = (
    "Name the variable with --time, its units with --time-units, or take the time of one-step "
    "files with --time-from-name or --time-from-attr; or leave the files out with --exclude."
)


@dataclass(frozen=True)
class FoundTime:
    """`dim` is the file's time dimension and `variable` its time, where it has them."""

    ticks: Array
    tick_ns: int
    calendar: str
    dim: str | None
    variable: FileVariable | None
    overruled: tuple[FileVariable, ...] = ()
    """The file's own times, where its name or an attribute dates it."""

    @property
    def name(self) -> str:
        return self.dim or (self.variable.name if self.variable else "time")


def _no_time(found: str, variable: FileVariable | None = None) -> UnfitFileError:
    return UnfitFileError(_NO_TIME, found, _TIME_OPTIONS, variable.path if variable else None)


def _no_cube(found: str, variable: FileVariable) -> UnfitFileError:
    return UnfitFileError(
        "Swaths and event lists are no cube along time",
        found,
        "vstore joins arrays that share one time dimension; put such data on a grid first.",
        variable.path,
    )


def decode_variable(source: Source, variable: FileVariable, *, is_named: bool = False) -> FoundTime:
    """The stamps that a variable holds. Only one that the user named may be plain integer dates."""
    if variable.nbytes // variable.itemsize > MAX_STEPS:
        raise _no_time(f"its header claims more than {MAX_STEPS:,} steps", variable)
    raw = read_whole(source, variable)
    dim = next(iter(value_dims(variable)), None)
    try:
        calendar = dates.calendar_name(variable.attrs.get("calendar"))
        if not variable.is_number:
            rows = raw.reshape(-1, raw.shape[-1]) if raw.dtype == "S1" else raw.ravel()
            texts = [row if isinstance(row, str) else decode_text(row.tobytes()) for row in rows]
            texts = [text.strip("\0 ") for text in texts]
            written = _written(np.array([not text for text in texts], bool))
            instants = [dates.parse_date(text, calendar) // MICROSECOND for text in texts[:written]]
            return FoundTime(np.array(instants, "i8"), MICROSECOND, calendar, dim, variable)
        coding = cf.declared_coding(variable)
        stored = raw.ravel().view(cf.stored_dtype(variable))
        missing = coding.missing(stored) | np.isnan(stored)
        if variable.itemsize > 1 and (default := cf.default_fill(variable)) is not None:
            missing |= stored == default
        stored = stored[: _written(missing)]
        numbers = coding.decode(stored) if coding.unpacked else stored
        units = _date_digits(variable, numbers, is_named) or variable.text("units")
        if not units:
            raise ValueError("it has no units")
        ticks, tick_ns = decode_numbers(numbers, units, calendar)
        _keep_units_with_bounds(source, variable, units, calendar)
    except ValueError as error:
        raise _no_time(str(error), variable) from None
    return FoundTime(ticks, tick_ns, calendar, dim, variable)


def _date_digits(variable: FileVariable, numbers: Array, is_named: bool) -> str:
    """The units of whole numbers that spell dates, such as 20200101; else ''."""
    units = variable.text("units")
    described = f"{units} {variable.text('long_name')}" if is_named else units
    if time_units.is_relative(units) or time_units.is_absolute(units) or (numbers % 1).any():
        return ""
    if spelled := re.search(r"\byyyy(mm(dd(hh(mm(ss)?)?)?)?)?\b", described, re.IGNORECASE):
        digits = len(spelled[0])
    elif not is_named or not len(numbers) or units.lower() not in ("", "1", "none", "date", "year"):
        return ""
    else:
        digits = len(str(int(numbers[0])))
        # Six digits may be YYYYMM or YYMMDD, and a count of seconds may look like a far date.
        years = numbers.astype("f8") // 10 ** max(digits - 4, 0)
        is_year = digits == 4 and "year" in (units.lower(), variable.name.lower())
        if not (is_year or digits in (8, 10, 12, 14)) or years.min() < 1800 or years.max() > 2300:
            return ""
    return f"date as {'%Y%m%d%H%M%S'[: digits - 2]}"


def _keep_units_with_bounds(
    source: Source, variable: FileVariable, units: str, calendar: str
) -> None:
    """Bounds in units that xarray does not read must not pass for those of the store's time."""
    try:
        time_units.units_for_xarray(units, calendar)
    except ValueError:
        for path in cf.named_by(source.variables, variable, "bounds", "climatology"):
            source.variables[path].attrs.setdefault("units", units)
        if not time_units.is_absolute(units):
            variable.attrs.pop("bounds", None)


def _written(missing: Array) -> int:
    """The number of steps before the trailing records that have no time yet."""
    count = int((~missing).sum())
    if missing[:count].any():
        raise ValueError(f"the time of step {int(missing.argmax())} is missing")
    return count


def _require_cube(source: Source, time: FoundTime, variable: FileVariable) -> None:
    if variable.dims == (variable.name,) or not variable.is_number or time.dim is None:
        return
    along = [v for v in source.variables.values() if time.dim in v.dims and cf.geographic_axis(v)]
    if any(len(v.dims) == 2 for v in along):
        raise _no_cube(f"a swath: {along[0].name} moves with each scan line", variable)
    is_point = str(source.groups[""].get("featureType", "")).lower() == "point"
    if is_point or ((along or time.dim not in source.record_dims) and _unsorted(time.ticks)):
        raise _no_cube(f"an event list: each entry of {time.dim} has its own time", variable)
    if along and time.dim.lower() != "time" and not _evenly_spaced(time.ticks):
        raise _no_cube(f"an event list: each entry of {time.dim} has its own place", variable)


def _unsorted(ticks: Array) -> bool:
    return bool((np.diff(ticks) <= 0).any())


def _evenly_spaced(ticks: Array) -> bool:
    distances = np.diff(ticks)
    return len(distances) < 2 or bool(np.median(distances) <= 1.1 * distances.min())


def _set_units(source: Source, variable: FileVariable, units: str) -> None:
    for path in cf.named_by(source.variables, variable, "bounds", "climatology"):
        if source.variables[path].text("units") == variable.text("units"):
            source.variables[path].attrs["units"] = units
    variable.attrs["units"] = units


def _from_variables(
    source: Source, candidates: Sequence[FileVariable], options: Options
) -> FoundTime:
    first = candidates[0]
    if len(value_dims(first)) > 1:
        raise _no_cube(f"a swath: its time varies along {' and '.join(first.dims)}", first)
    for variable in candidates:
        if options.time_units and variable.is_number:
            _set_units(source, variable, options.time_units)
    time, *rivals = (
        decode_variable(source, variable, is_named=bool(options.time)) for variable in candidates
    )
    if any(r.dim != time.dim or not np.array_equal(r.ticks, time.ticks) for r in rivals):
        raise _no_time(f"it could be any of {', '.join(v.name for v in candidates)}")
    _require_cube(source, time, first)
    return time


def _from_name(path: str, pattern: str, calendar: str) -> int:
    name = path if "/" in pattern else path.rpartition("/")[2]
    for match in name_pattern(pattern).finditer(name):
        parts = match.groupdict()
        short = int(parts.get("y", 0))
        year = int(parts.get("Y", short + (2000 if short < 69 else 1900)))
        try:
            spelled = (parts.get("b") or parts.get("B") or "Jan")[:3].title()
            month = int(parts.get("m", list(month_names.month_abbr).index(spelled)))
            clock = (int(parts.get(directive, 0)) for directive in "HMS")
            micro = int(parts.get("f", "").ljust(6, "0"))
            instant = dates.from_parts(calendar, year, month, int(parts.get("d", 1)), *clock, micro)
        except ValueError:
            continue
        return instant + (int(parts.get("j", 1)) - 1) * dates.DAY
    raise ValueError(f"its name holds no date of the form {pattern!r}")


def _from_attribute(source: Source, options: Options, calendar: str) -> int:
    name = options.time_from_attr
    attrs = source.groups[""] | source.groups[options.group]
    owner, _, own_name = name.rpartition(":")
    if name not in attrs and (paths := cf.find(source.variables, options.group, [owner])):
        attrs, name = source.variables[paths[0]].attrs, own_name
        if name not in attrs:
            raise ValueError(f"{owner} has no attribute {name!r}")
        if time_units.is_relative(str(attrs[name])):
            ticks, tick_ns = decode_numbers(np.zeros(1, "i8"), attrs[name], calendar)
            return int(ticks[0]) * tick_ns
    if name not in attrs:
        raise ValueError(f"it has no global attribute {name!r}, only {', '.join(attrs) or 'none'}")
    if options.time_units and not isinstance(attrs[name], str):
        ticks, tick_ns = decode_numbers(np.ravel(attrs[name]), options.time_units, calendar)
        return int(ticks[0]) * tick_ns
    return dates.parse_date(str(attrs[name]), calendar)


def instant_from_outside(source: Source, path: str, calendar: str, options: Options) -> int:
    """The time in the file's name or in an attribute, in nanoseconds since 1970."""
    if options.time_from_name:
        return _from_name(path, options.time_from_name, calendar)
    return _from_attribute(source, options, calendar)


def _from_outside(
    source: Source, path: str, own: Sequence[FileVariable], options: Options
) -> FoundTime:
    """The time of a one-step file from its name or an attribute. `own` is what it overrules."""
    sizes = {d: n for v in source.variables.values() for d, n in zip(v.dims, v.shape, strict=True)}
    named = [dim for dim in sizes if dim.lower() == "time"]
    single = sorted(dim for dim in source.record_dims if sizes.get(dim) == 1)
    dim = next(
        iter(
            [*(d for v in own for d in value_dims(v) if len(value_dims(v)) == 1), *named, *single]
        ),
        None,
    )
    try:
        if dim and sizes[dim] != 1:
            raise ValueError(f"it holds {sizes[dim]} steps, and a name or attribute gives one time")
        calendar = dates.calendar_name(own[0].attrs.get("calendar") if own else None)
        instant = instant_from_outside(source, path, calendar, options)
    except ValueError as error:
        raise _no_time(str(error)) from None
    ticks = np.array([instant // MICROSECOND], "i8")
    return FoundTime(ticks, MICROSECOND, calendar, dim, None, tuple(own))


def find_times(
    source: Source, path: str, groups: Sequence[str], roles: dict[str, Role], options: Options
) -> dict[str, FoundTime]:
    """The time of each of `groups` that has its own, parents first."""
    if options.time_from_name or options.time_from_attr:
        own = [v for group in groups for v in time_candidates(source, group, roles, options)]
        return {"": _from_outside(source, path, own, options)}
    found: dict[str, FoundTime] = {}
    for group in sorted(groups):
        inherited = next((found[above].dim for above in lineage(group) if above in found), None)
        candidates = time_candidates(source, group, roles, options)
        # A child's variable along its parent's time is data, not a time of its own.
        if inherited and not any(v.dims == (v.name,) for v in candidates):
            spanning = (v for v in source.variables.values() if v.group == group)
            if any(inherited in v.dims for v in spanning):
                continue
        if candidates:
            found[group] = _from_variables(source, candidates, options)
    if not found:
        names = ", ".join(list(source.variables)[:12]) or "none"
        wanted = (
            f"is called {options.time!r}" if options.time else "has units like 'days since ...'"
        )
        raise _no_time(f"no variable {wanted}; it has: {names}")
    return found
