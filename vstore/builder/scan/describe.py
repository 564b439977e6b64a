"""Turning one open source file into a small record."""

import math
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from vstore.builder.options import Options
from vstore.builder.scan.axes import FoundAxis, as_json, stations_among
from vstore.builder.scan.frames import Frame, find_frames
from vstore.builder.scan.periods import PeriodFinder
from vstore.builder.scan.rows import as_rows
from vstore.builder.scan.study import study
from vstore.builder.sources import cf
from vstore.builder.sources.grib.names import ADDRESS, with_any_period
from vstore.builder.sources.source import Chunks, FileVariable, Source, require_readable
from vstore.errors import counted, unknown_name
from vstore.schema.catalog import MISSING, NATIVE, RECORDS_GROUP, SEGMENTS_GROUP, Role
from vstore.schema.records import (
    DISPLACED,
    SMALL_STATIC_BYTES,
    FileRecord,
    GroupRecord,
    Placing,
    UnfitFileError,
    VariableRecord,
    unreadable,
)
from vstore.schema.values import Fingerprint, lineage

MAX_STEP_BYTES = 1 << 34

_SMALL_STEP_BYTES = 1 << 12


def _below(path: str, top: str) -> str:
    """A path as the store has it, whose root is `top`; what lies outside lands in the root."""
    return path.removeprefix(top).strip("/") if top in lineage(path) else ""


def _named(variables: Sequence[FileVariable], names: Sequence[str], top: str) -> set[str]:
    """The paths of the variables that an option means."""
    wanted = set(names)
    aliases = wanted | set(map(with_any_period, names))
    return {
        v.path
        for v in (variables if wanted else ())
        if not wanted.isdisjoint((v.name, v.path, _below(v.path, top)))
        or not aliases.isdisjoint(v.aliases)
    }


def _chosen(source: Source, options: Options) -> list[FileVariable]:
    """The variables that the options ask for, and those that they need."""
    if options.group not in source.groups:
        found = unknown_name("group", options.group, filter(None, source.groups))
        raise UnfitFileError("Files lack the group", found, "Correct --group, or use --exclude.")
    if not options.variables and not options.group:
        return list(source.variables.values())
    within = [v for v in source.variables.values() if options.group in lineage(v.group)]
    wanted = {variable.path for variable in within}
    if options.variables:
        wanted = _named(within, (*options.variables, *options.static), options.group)
    paths = cf.with_companions(source.variables, wanted)
    return [variable for path, variable in source.variables.items() if path in paths]


def _voters(source: Source, roles: dict[str, Role], chosen: set[str]) -> dict[str, Role]:
    """The roles for the choice of time, in which fields that were not chosen have no say."""
    others = [p for p, v in source.variables.items() if p not in chosen and len(v.dims) > 1]
    has_fields = any(roles[p] == "data" and len(source.variables[p].dims) > 1 for p in chosen)
    return roles | dict.fromkeys(others, "coordinate") if has_fields else roles


def describe(source: Source, fingerprint: Fingerprint, options: Options) -> FileRecord:
    chosen, top = _chosen(source, options), options.group
    if not chosen and options.variables:
        names = (name for path, v in source.variables.items() for name in (path, *v.aliases))
        unchosen = tuple(dict.fromkeys(name for name in names if not name.startswith(ADDRESS)))
        return FileRecord(fingerprint, {}, {}, unchosen=unchosen)
    require_readable(chosen)
    roles = cf.roles(source.variables, source.groups)
    fixed = _named(chosen, options.static, top)
    is_fixed = bool(fixed) and all(v.path in fixed or roles[v.path] != "data" for v in chosen)
    groups = sorted({above for v in chosen for above in lineage(v.group)} | {""})
    paths = {variable.path for variable in chosen}
    frames, no_time = find_frames(
        source, fingerprint.path, groups, _voters(source, roles, paths), options, is_fixed=is_fixed
    )
    paths |= {variable.path for frame in frames.values() for variable in frame.dated}
    chosen = [variable for path, variable in source.variables.items() if path in paths]
    scanner = _Scanner(source, chosen, roles, frames, fixed)
    # Fixed fields often come with a date of no meaning, which must not enter the time axis.
    is_timed = not no_time and scanner.has_fields_along_time()
    records = {
        _below(group, top): GroupRecord(as_json(source.groups[group]), _below(frame.owner, top), {})
        for group, frame in frames.items()
        if top in lineage(group)
    }
    if reserved := records.keys() & {RECORDS_GROUP, SEGMENTS_GROUP}:
        raise unreadable(f"the group name {min(reserved)} is reserved")
    for variable, record in scanner.records():
        is_displaced = frames[variable.group].is_taken(variable.name)
        name = variable.name + DISPLACED if is_displaced else variable.name
        if (
            is_timed
            or record.is_fixed
            or (record.digest and record.time_axis is None and not record.follows_time)
        ):
            records[_below(variable.group, top)].variables[name] = record
    # Sorted, so that a group's own time wins over that of a parent outside `top`.
    owners = sorted({frame.owner for frame in frames.values()}) if is_timed else []
    times = {}
    for owner in owners:
        followers = [r for r in records.values() if r.time_group == _below(owner, top)]
        times[_below(owner, top)] = frames[owner].time_record(vacant_steps(followers))
    return FileRecord(
        fingerprint,
        times,
        records,
        source.targets,
        _notes([frames[owner] for owner in owners]),
        forecasts=options.forecasts,
        replaced=tuple(sorted({p for f in frames.values() if f.axes for p in f.replaced})),
        no_time=no_time.problem("") if no_time else None,
        assumption=next((frame.assumption for frame in frames.values() if frame.assumption), ""),
    )


def _notes(frames: Sequence[Frame]) -> tuple[str, ...]:
    return tuple(
        f"{counted(time.variable.shape[0] - len(time.ticks), 'trailing record')} without a time"
        for frame in frames
        if (time := frame.time) and time.variable and time.dim
        if time.variable.shape[0] > len(time.ticks)
    )


def vacant_steps(groups: Sequence[GroupRecord]) -> tuple[int, ...]:
    """The steps that the file has only for the sake of fields that were not chosen."""
    fields = [v for g in groups for v in g.variables.values() if v.role == "data" and not v.digest]
    held = []
    for field in fields:
        if not (field.has_unwritten and field.layout and field.layout.field_codec and field.table):
            return ()
        chunks_a_step = math.prod(field.layout.grid(field.shape))
        held.append((field.table.unpack()[:, 0] != MISSING).reshape(-1, chunks_a_step).any(axis=1))
    return tuple(np.flatnonzero(~np.any(held, axis=0)).tolist()) if held else ()


class _Scanner:
    """Describes the chosen variables of one file."""

    def __init__(
        self,
        source: Source,
        chosen: Sequence[FileVariable],
        roles: dict[str, Role],
        frames: dict[str, Frame],
        fixed: set[str],
    ) -> None:
        self._source, self._roles, self._frames, self._fixed = source, roles, frames, fixed
        self._periods = PeriodFinder(source)
        replaced = {path for frame in frames.values() for path in frame.replaced}
        self._variables = [v for v in chosen if v.path not in replaced]
        self._time_bounds: set[str] = set()
        self._all_bounds: set[str] = set()
        self._duration_units: dict[str, str] = {}
        self._coordinates = {
            v.path: cf.named_by(source.variables, v, "coordinates") for v in self._variables
        }
        for variable in source.variables.values():
            if "bounds" in variable.attrs or "climatology" in variable.attrs:
                self._pass_units_to_bounds(variable)
        for frame in frames.values():
            for variable in frame.dated:
                roles[variable.path] = "coordinate"
                if not cf.duration_unit(variable.text("units")):
                    self._time_bounds.update(self._bounds(variable))
        for variable in self._variables:
            if frames[variable.group].is_taken(variable.name):
                roles[variable.path] = "coordinate"
        self._time_axes = {v.path: self._time_axis(v) for v in self._variables}
        self._data = [v for v in self._variables if roles[v.path] == "data"]
        self._data_dims = {dim for variable in self._data for dim in variable.dims}
        # The dimensions that only count the ends or corners of cells.
        self._ends = {d for path in self._all_bounds for d in source.variables[path].dims[-1:]}
        self._ends -= self._data_dims
        self._data_has_time = any(
            self._time_axes[v.path] is not None or self._has_leads(v) for v in self._data
        )
        self._named_coordinates = {p for v in self._data for p in self._coordinates[v.path]}

    def has_fields_along_time(self) -> bool:
        """False only for a file whose fields are all fixed."""
        return not self._fixed.intersection(v.path for v in self._data) or any(
            v.path not in self._fixed and not self._is_static(v) for v in self._data
        )

    def _bounds(self, variable: FileVariable) -> list[str]:
        return cf.named_by(self._source.variables, variable, "bounds", "climatology")

    def _pass_units_to_bounds(self, variable: FileVariable) -> None:
        """Bounds inherit their parent's units, which the store may not keep."""
        for bounds in map(self._source.variables.__getitem__, self._bounds(variable)):
            self._all_bounds.add(bounds.path)
            if cf.duration_unit(variable.text("units")):
                self._duration_units[bounds.path] = variable.text("units")
                if variable.path in self._frames.get(variable.group, Frame()).replaced:
                    bounds.attrs.setdefault("units", variable.attrs["units"])
            elif cf.has_time_units(variable):
                if not cf.has_time_units(bounds):
                    bounds.attrs["units"] = variable.attrs["units"]
                if "calendar" in variable.attrs:
                    bounds.attrs.setdefault("calendar", variable.attrs["calendar"])

    def _has_leads(self, variable: FileVariable) -> bool:
        return any(axis.dim in variable.dims for axis in self._frames[variable.group].leads)

    def _time_axis(self, variable: FileVariable) -> int | None:
        frame = self._frames[variable.group]
        time = frame.time
        if time is None or time.dim is None or time.dim not in variable.dims:
            return None
        axis = variable.dims.index(time.dim)
        length = next(
            (v.shape[v.dims.index(time.dim)] for v in frame.dated if time.dim in v.dims), 1
        )
        if variable.dims.count(time.dim) > 1 or variable.shape[axis] != length:
            raise UnfitFileError(
                "One dimension name has two lengths",
                f"its dimensions {variable.dims} do not hold the {length} steps of {time.dim} once",
                "Choose variables that agree with --variables.",
                variable.path,
            )
        return axis

    def _is_static(self, variable: FileVariable) -> bool:
        """Whether it is stored once if all files agree."""
        time = self._frames[variable.group].time
        if time is None or (variable.path in self._fixed and len(time.ticks)):
            return True
        if self._time_axes[variable.path] is not None or variable.path in self._time_bounds:
            return False
        gains_time = len(time.ticks) == 1 and (self._has_leads(variable) or not self._data_has_time)
        return not (self._roles[variable.path] == "data" and gains_time)

    def _step_bytes(self, variable: FileVariable) -> int:
        axis = self._time_axes[variable.path]
        sizes = [size for index, size in enumerate(variable.shape) if index != axis]
        return math.prod(sizes) * variable.itemsize

    def _is_small(self, variable: FileVariable) -> bool:
        if variable.dtype is None:
            raise UnfitFileError(
                "Variables have a type that Zarr cannot hold",
                "a compound, opaque or variable-length type",
                "Choose the other variables with --variables.",
                variable.path,
            )
        step_bytes = self._step_bytes(variable)
        if step_bytes > MAX_STEP_BYTES:
            raise unreadable(f"its header claims the shape {variable.shape}", variable.path)
        if not variable.is_number or 0 in variable.shape:
            return True
        if self._roles[variable.path] == "data":
            return False
        static = self._time_axes[variable.path] is None
        return step_bytes <= (SMALL_STATIC_BYTES if static else _SMALL_STEP_BYTES)

    def records(self) -> list[tuple[FileVariable, VariableRecord]]:
        large = [v for v in self._variables if not self._is_small(v)]
        chunks = self._source.chunks(large)
        chunks = {variable.path: chunks[variable.path] for variable in large}
        return [(v, self._record(v, chunks.get(v.path))) for v in self._variables]

    def _lies_on(self, variable: FileVariable, axis: FoundAxis, is_grid: bool) -> bool:
        """Whether the variable has the axis as a dimension, or its one value applies to it."""
        if axis.dim in variable.dims:
            return True
        record = axis.record
        is_single = record.by_step or len(record.labels) == 1
        if is_grid or not is_single or (axis.dim and record.by_step):
            return False
        if self._roles[variable.path] != "data":
            return True
        own = {coordinate.path for coordinate in axis.variables}
        if record.kind != "lead" and not own.isdisjoint(self._named_coordinates):
            return not own.isdisjoint(self._coordinates[variable.path])
        return axis.dim not in self._data_dims

    def _axes(self, variable: FileVariable, is_grid: bool) -> list[FoundAxis]:
        frame = self._frames[variable.group]
        axes = [axis for axis in frame.axes if self._lies_on(variable, axis, is_grid)]
        if is_grid and not variable.dims and self._roles[variable.path] == "coordinate":
            # The position of a file's one station.
            axes = stations_among(frame.axes)
        leads = [axis for axis in axes if axis.record.kind == "lead"]
        if len(leads) > 1:
            own = max(leads, key=lambda axis: self._claim(axis, variable))
            axes = [axis for axis in axes if axis is own or axis.record.kind != "lead"]
        return axes

    def _claim(self, leads: FoundAxis, variable: FileVariable) -> tuple[bool, bool]:
        """How surely these leads are the variable's, in a file that has several."""
        named = self._coordinates[variable.path]
        is_linked = any(
            v.path in named or variable.path in self._bounds(v) for v in leads.variables
        )
        return leads.dim in variable.dims, is_linked

    def _record(self, variable: FileVariable, chunks: Chunks | None) -> VariableRecord:
        frame, role = self._frames[variable.group], self._roles[variable.path]
        axis = self._time_axes[variable.path]
        steps = 1 if axis is None else max(variable.shape[axis], 1)
        found = study(
            self._source, variable, chunks, steps=None if self._is_static(variable) else steps
        )
        written = len(frame.time.ticks) if frame.time and axis is not None else 1
        renamed = {axis.dim: axis.record.name for axis in frame.axes}
        dims = tuple(renamed.get(dim, dim) for at, dim in enumerate(variable.dims) if at != axis)
        shape = tuple(size for at, size in enumerate(variable.shape) if at != axis)
        is_displaced = frame.is_taken(variable.name)
        follows_time = variable.path in self._time_bounds or (
            math.prod(shape) <= 2
            and (
                bool(found.coding.time_units)
                or is_displaced
                or variable.text("standard_name") == cf.LEAD_NAMES[0]
            )
        )
        places: Placing = ""
        if role == "coordinate" and not (follows_time or is_displaced):
            places = cf.placing(variable, variable.name in dims)
        is_grid = places in ("grid", "levels") or role == "mapping"
        if variable.path in self._all_bounds or variable.name in self._ends:
            places = ""
        units = variable.text("units") or self._duration_units.get(variable.path, "")
        axes, periods = self._axes(variable, is_grid), None
        if role == "data" and not found.digest:
            leads = next((axis for axis in axes if axis.record.kind == "lead"), None)
            periods = self._periods.periods_of(variable, frame, leads)
        record = VariableRecord(
            source=variable.path,
            role=role,
            dtype=cf.stored_dtype(variable).str,
            dims=dims,
            shape=shape,
            time_axis=axis,
            attrs=as_json(cf.descriptive_attributes(variable, found.coding)),
            coding=found.coding,
            step_bytes=(chunks.stored_bytes if chunks else variable.nbytes) / steps,
            units="" if cf.has_time_units(variable) else units,
            spare=found.spare,
            digest=found.digest,
            is_small=chunks is None,
            follows_time=follows_time,
            obstacle=chunks.obstacle if chunks else "",
            places=places,
            is_bounds=variable.path in self._all_bounds,
            fixed_steps=written if variable.path in self._fixed else 0,
            axes=tuple(axis.record for axis in axes),
            values=found.values,
            periods=periods,
            grib=variable.grib,
        )
        if chunks is None or chunks.table is None:
            return record
        if found.holes_are_numbers:
            chunks.table[..., 0][chunks.table[..., 0] == MISSING] = NATIVE
            record = replace(record, obstacle="its unwritten chunks read as numbers")
        stacked = [at for at, dim in enumerate(variable.dims) if dim in renamed]
        return as_rows(record, chunks, variable.shape, stacked)
