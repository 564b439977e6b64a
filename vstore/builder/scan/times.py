"""Finding a file's time in whatever form its producer wrote it, and decoding it exactly."""

import calendar as month_names
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vstore.builder.name_patterns import name_pattern
from vstore.builder.options import Options
from vstore.builder.sources import cf
from vstore.builder.sources.source import FileVariable, Source, read_whole
from vstore.schema import dates
from vstore.schema.catalog import Role
from vstore.schema.records import UnfitFileError
from vstore.schema.timeaxis import fits_datetime64
from vstore.schema.values import Array, decode_text, lineage

MAX_STEPS = 20_000_000
MICROSECOND = 1000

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


def decode_numbers(numbers: Array, units: str, calendar: str) -> tuple[Array, int]:
    """Ticks and their length: microseconds, or nanoseconds where the values need them."""
    size, epoch = cf.parse_time_units(units, calendar)
    values = numbers.astype("f8")
    if not (np.abs(values * size + float(epoch)) < 8e21).all():
        raise ValueError(f"its values lie over 250,000 years from 1970 in {units!r}")
    if numbers.dtype.kind in "iu" and size >= MICROSECOND and not epoch % MICROSECOND:
        return numbers.astype("i8") * (size // MICROSECOND) + epoch // MICROSECOND, MICROSECOND
    # 1/24 of a day has no exact float: a whole second within the float's own error is meant.
    seconds = np.rint(values * (size / dates.SECOND))
    error = np.abs(values * (size / dates.SECOND) - seconds)
    whole = (error <= 2 * np.spacing(np.abs(seconds))) & (numbers.dtype.kind == "f")
    ticks = np.where(whole, seconds, 0).astype("i8") * 10**6
    integral = np.floor(values[~whole])
    if size >= MICROSECOND:
        fraction = np.rint((values[~whole] - integral) * (size // MICROSECOND)).astype("i8")
        ticks[~whole] = integral.astype("i8") * (size // MICROSECOND) + fraction
    else:
        ticks[~whole] = (numbers[~whole].astype("i8") + 500) // MICROSECOND
    ticks += epoch // MICROSECOND
    if whole.all() or not fits_datetime64(ticks, MICROSECOND, calendar):
        return ticks, MICROSECOND
    fine = ticks * MICROSECOND
    fine[~whole] = _nanoseconds(numbers[~whole], size, epoch, calendar, fine[~whole])
    return (fine, 1) if (fine % MICROSECOND).any() else (fine // MICROSECOND, MICROSECOND)


def _nanoseconds(numbers: Array, size: int, epoch: int, calendar: str, coarse: Array) -> Array:
    """Fractions of a second as xarray reads them, so that both agree to the last digit."""
    import xarray as xr

    unit = next(name for name, length in dates.UNITS.items() if length == size)
    units = f"{unit} since {dates.to_cftime(epoch, calendar).isoformat(' ')}"
    native = numbers.astype(numbers.dtype.newbyteorder("="))
    variable = xr.Variable("time", native, {"units": units, "calendar": calendar})
    with warnings.catch_warnings(action="ignore"):
        decoded = xr.coders.CFDatetimeCoder().decode(variable).to_numpy()
    return decoded.astype("M8[ns]").view("i8") if decoded.dtype.kind == "M" else coarse


def _is_date_text(variable: FileVariable) -> bool:
    if variable.dtype is None or variable.is_number:
        return False
    return len(_dims(variable)) <= 1


def _dims(variable: FileVariable) -> tuple[str, ...]:
    """Its dimensions, without the one that spells out text."""
    return variable.dims[:-1] if variable.dtype == "S1" else variable.dims


def _decode_variable(source: Source, variable: FileVariable) -> FoundTime:
    if variable.nbytes // variable.itemsize > MAX_STEPS:
        raise _no_time(f"its header claims more than {MAX_STEPS:,} steps", variable)
    raw = read_whole(source, variable)
    dim = next(iter(_dims(variable)), None)
    try:
        calendar = dates.calendar_name(variable.attrs.get("calendar"))
        if not variable.is_number:
            rows = raw.reshape(-1, raw.shape[-1]) if raw.dtype == "S1" else raw.ravel()
            texts = [row if isinstance(row, str) else decode_text(row.tobytes()) for row in rows]
            texts = [text.strip("\0 ") for text in texts]
            written = _written(np.array([not text for text in texts], bool))
            instants = [dates.parse_date(text, calendar) // MICROSECOND for text in texts[:written]]
            return FoundTime(np.array(instants, "i8"), MICROSECOND, calendar, dim, variable)
        if not variable.text("units"):
            raise ValueError("it has no units")
        coding = cf.declared_coding(variable)
        stored = raw.ravel().view(cf.stored_dtype(variable))
        missing = coding.missing(stored) | np.isnan(stored)
        if variable.itemsize > 1 and (default := cf.default_fill(variable)) is not None:
            missing |= stored == default
        stored = stored[: _written(missing)]
        numbers = coding.decode(stored) if coding.unpacked else stored
        ticks, tick_ns = decode_numbers(numbers, variable.text("units"), calendar)
    except ValueError as error:
        raise _no_time(str(error), variable) from None
    return FoundTime(ticks, tick_ns, calendar, dim, variable)


def _written(missing: Array) -> int:
    """The number of steps before the trailing records that have no time yet."""
    count = int((~missing).sum())
    if missing[:count].any():
        raise ValueError(f"the time of step {int(missing.argmax())} is missing")
    return count


def _rank(variable: FileVariable, used_dims: set[str], role: Role) -> tuple[bool, ...]:
    standard_name, dims = variable.text("standard_name"), _dims(variable)
    spans_data = bool(dims) and dims[0] in used_dims
    return (
        spans_data,
        spans_data and (dims == (variable.name,) or not variable.is_number),
        standard_name != "forecast_reference_time",
        standard_name == "time" or variable.text("axis") == "T",
        variable.name.lower() == "time",
        role == "coordinate",
        variable.name in ("valid_time", "time_centered"),
    )


def _candidates(
    source: Source, group: str, roles: dict[str, Role], options: Options
) -> list[FileVariable]:
    """The variables of a group that are likeliest to be its time; several if they tie."""
    members = [v for v in source.variables.values() if v.group == group and v.dtype is not None]
    if options.time:
        return [v for v in members if options.time.strip("/") in (v.name, v.path)]
    bounds = {p for v in members for p in cf.named_by(source.variables, v, "bounds", "climatology")}
    members = [v for v in members if v.path not in bounds]
    dated = [v for v in members if cf.has_time_units(v) or (v.name == "Times" and _is_date_text(v))]
    found = [v for v in dated if len(_dims(v)) <= 1]
    # A dimension that is called time is the time even if it lacks units: refuse, never guess.
    spanned = {_dims(v) for v in found}
    found += [
        v
        for v in members
        if (v.name.lower() == "time" or v.text("axis") == "T" or v.text("standard_name") == "time")
        and len(_dims(v)) <= 1
        and _dims(v) not in spanned
        and (_dims(v) == (v.name,) or not dated)
    ]
    if not found:
        return dated[:1]
    used_dims = {
        dim
        for path, v in source.variables.items()
        if roles[path] == "data" and group in lineage(v.group) and not cf.has_time_units(v)
        for dim in v.dims
    }
    ranks = {v.path: _rank(v, used_dims, roles[v.path]) for v in found}
    best = [v for v in found if ranks[v.path] == max(ranks.values())]
    by_pixel = [v for v in dated if v.name.lower() == "time" and len(v.dims) > 1]
    return by_pixel if by_pixel and not max(ranks.values())[0] else best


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
    if len(_dims(first)) > 1:
        raise _no_cube(f"a swath: its time varies along {' and '.join(first.dims)}", first)
    for variable in candidates:
        if options.time_units and variable.is_number:
            _set_units(source, variable, options.time_units)
    time, *rivals = (_decode_variable(source, variable) for variable in candidates)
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
    if name not in attrs:
        raise ValueError(f"it has no global attribute {name!r}, only {', '.join(attrs) or 'none'}")
    if options.time_units and not isinstance(attrs[name], str):
        ticks, tick_ns = decode_numbers(np.ravel(attrs[name]), options.time_units, calendar)
        return int(ticks[0]) * tick_ns
    return dates.parse_date(str(attrs[name]), calendar)


def _from_outside(
    source: Source, path: str, own: Sequence[FileVariable], options: Options
) -> FoundTime:
    """The time of a one-step file from its name or an attribute. `own` is what it overrules."""
    sizes = {d: n for v in source.variables.values() for d, n in zip(v.dims, v.shape, strict=True)}
    named = [dim for dim in sizes if dim.lower() == "time"]
    single = sorted(dim for dim in source.record_dims if sizes.get(dim) == 1)
    dim = next(
        iter([*(d for v in own for d in _dims(v) if len(_dims(v)) == 1), *named, *single]), None
    )
    try:
        if dim and sizes[dim] != 1:
            raise ValueError(f"it holds {sizes[dim]} steps, and a name or attribute gives one time")
        calendar = dates.calendar_name(own[0].attrs.get("calendar") if own else None)
        if options.time_from_name:
            instant = _from_name(path, options.time_from_name, calendar)
        else:
            instant = _from_attribute(source, options, calendar)
    except ValueError as error:
        raise _no_time(str(error)) from None
    return FoundTime(np.array([instant // MICROSECOND], "i8"), MICROSECOND, calendar, dim, None)


def find_times(
    source: Source, path: str, groups: Sequence[str], roles: dict[str, Role], options: Options
) -> dict[str, FoundTime]:
    """The time of each of `groups` that has its own, parents first."""
    if options.time_from_name or options.time_from_attr:
        own = [v for group in groups for v in _candidates(source, group, roles, options)]
        return {"": _from_outside(source, path, own, options)}
    found: dict[str, FoundTime] = {}
    for group in sorted(groups):
        inherited = next((found[above].dim for above in lineage(group) if above in found), None)
        candidates = _candidates(source, group, roles, options)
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
