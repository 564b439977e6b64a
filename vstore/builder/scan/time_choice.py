"""Which variable of a file is its time."""

import math

from vstore.builder.options import Options
from vstore.builder.sources import cf
from vstore.builder.sources.source import FileVariable, Source
from vstore.schema import time_units
from vstore.schema.catalog import Role
from vstore.schema.values import lineage


def _is_date_text(variable: FileVariable) -> bool:
    if variable.dtype is None or variable.is_number:
        return False
    return len(value_dims(variable)) <= 1


def value_dims(variable: FileVariable) -> tuple[str, ...]:
    """Its dimensions, without the one that spells out text."""
    return variable.dims[:-1] if variable.dtype == "S1" else variable.dims


def _holds_dates(variable: FileVariable) -> bool:
    units = variable.text("units")
    if variable.is_number:
        return time_units.is_relative(units) or time_units.is_absolute(units)
    return variable.name == "Times" and _is_date_text(variable)


def _is_marked_as_time(variable: FileVariable) -> bool:
    marks = (variable.name.lower(), variable.text("standard_name"))
    return "time" in marks or variable.text("axis") == "T"


def _is_spatial(variable: FileVariable) -> bool:
    projected = variable.text("standard_name").startswith("projection_")
    return projected or variable.text("axis") in ("X", "Y") or cf.geographic_axis(variable)


def _of_main_fields(
    source: Source, candidates: list[FileVariable], fields: list[FileVariable]
) -> list[FileVariable]:
    """The candidates that the fields on the largest grid depend on, or name as a coordinate."""
    time_dims = {dim for candidate in candidates for dim in value_dims(candidate)}
    single = [v for v in candidates if math.prod(v.shape[: len(value_dims(v))]) == 1]
    implied = [v for v in single if _is_marked_as_time(v)]
    if any(v.dims == (v.name,) and v.name.lower() == "time" for v in candidates):
        implied = []
    cells = dict.fromkeys((candidate.path for candidate in candidates), 0)
    for field in fields:
        named = cf.named_by(source.variables, field, "coordinates")
        own = [v for v in candidates if not set(value_dims(v)).isdisjoint(field.dims)]
        own += [v for v in single if v.path in named]
        sizes = zip(field.dims, field.shape, strict=True)
        # Levels do not count: a field with many is no more the main one than a field without.
        grid = [size for dim, size in sizes if dim not in time_dims][-2:]
        for candidate in own or implied:
            cells[candidate.path] = max(cells[candidate.path], math.prod(grid))
    # Staggered grids differ by a row or a column.
    return [v for v in candidates if 2 * cells[v.path] >= max(cells.values())]


def _rank(variable: FileVariable, used_dims: set[str], role: Role) -> tuple[bool, ...]:
    standard_name, dims = variable.text("standard_name"), value_dims(variable)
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


def time_candidates(
    source: Source, group: str, roles: dict[str, Role], options: Options
) -> list[FileVariable]:
    """The variables of a group that are likeliest to be its time; several if they tie."""
    members = [v for v in source.variables.values() if v.group == group and v.dtype is not None]
    if options.time:
        return [v for v in members if options.time.strip("/") in (v.name, v.path)]
    bounds = {p for v in members for p in cf.named_by(source.variables, v, "bounds", "climatology")}
    members = [v for v in members if v.path not in bounds]
    dated = [v for v in members if _holds_dates(v)]
    found = [v for v in dated if len(value_dims(v)) <= 1]
    # A dimension that is called time is the time even if it lacks units: refuse, never guess.
    spanned = {value_dims(v) for v in found}
    found += [
        v
        for v in members
        if _is_marked_as_time(v)
        and len(value_dims(v)) <= 1
        and value_dims(v) not in spanned
        and (value_dims(v) == (v.name,) or not dated)
    ]
    if not found:
        return dated[:1]
    fields = [
        v
        for path, v in source.variables.items()
        if roles[path] == "data" and group in lineage(v.group) and not _holds_dates(v)
    ]
    # The times of an image's scan lines are not the image's time.
    grid_dims = {v.name for v in members if v.dims == (v.name,) and _is_spatial(v)}
    found = [v for v in found if grid_dims.isdisjoint(v.dims)] or found
    if len(found) > 1:
        found = _of_main_fields(source, found, fields)
    used_dims = {dim for field in fields for dim in field.dims}
    ranks = {v.path: _rank(v, used_dims, roles[v.path]) for v in found}
    best = [v for v in found if ranks[v.path] == max(ranks.values())]
    by_pixel = [v for v in dated if v.name.lower() == "time" and len(v.dims) > 1]
    return by_pixel if by_pixel and not max(ranks.values())[0] else best
