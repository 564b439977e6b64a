"""Turning one open source file into a small record."""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash
from msgspec.structs import replace

from vstore.builder.options import Options
from vstore.builder.scan.rows import as_rows
from vstore.builder.scan.times import FoundTime, find_times
from vstore.builder.sources import cf
from vstore.builder.sources.source import Chunks, FileVariable, Source, require_readable, slabs
from vstore.errors import counted, unknown_name
from vstore.schema.catalog import MISSING, NATIVE, RECORDS_GROUP, SEGMENTS_GROUP, Role
from vstore.schema.layout import Coding
from vstore.schema.records import (
    DISPLACED,
    SMALL_STATIC_BYTES,
    FileRecord,
    GroupRecord,
    TimeRecord,
    UnfitFileError,
    VariableRecord,
    unreadable,
)
from vstore.schema.values import Array, Attrs, Fingerprint, Ints, lineage, plain_attribute

MAX_STEP_BYTES = 1 << 34

_SMALL_STEP_BYTES = 1 << 12
_REMEMBERED_STATICS = 1000

type _Findings = tuple[Coding, Any, str]

_studied: dict[object, _Findings] = {}


def _json(attrs: Attrs) -> str:
    return json.dumps(plain_attribute(attrs), default=str)


def _chosen(source: Source, options: Options) -> list[FileVariable]:
    """The variables that the options ask for, and those that they need."""
    if options.group not in source.groups:
        found = unknown_name("group", options.group, filter(None, source.groups))
        raise UnfitFileError("Files lack the group", found, "Correct --group, or use --exclude.")
    within = [v for v in source.variables.values() if options.group in lineage(v.group)]
    if not options.variables and not options.group:
        return within
    wanted = set(options.variables)
    pending = [
        v.path
        for v in within
        if not wanted or wanted & {v.name, v.path, _below(v.path, options.group)}
    ]
    paths: set[str] = set()
    while pending:
        if (path := pending.pop()) not in paths:
            paths.add(path)
            pending += cf.companions(source.variables, source.variables[path])
    return [variable for path, variable in source.variables.items() if path in paths]


def _below(path: str, top: str) -> str:
    """A path as the store has it, whose root is `top`; what lies outside lands in the root."""
    return path.removeprefix(top).strip("/") if top in lineage(path) else ""


def describe(source: Source, fingerprint: Fingerprint, options: Options) -> FileRecord:
    chosen = _chosen(source, options)
    if not chosen and options.variables:
        return FileRecord(fingerprint, {}, {}, unchosen=tuple(source.variables))
    require_readable(chosen)
    roles = cf.roles(source.variables, source.groups)
    groups = {above for variable in chosen for above in lineage(variable.group)} | {""}
    times = find_times(source, fingerprint.path, sorted(groups), roles, options)
    owners = {g: next((a for a in lineage(g) if a in times), next(iter(times))) for g in groups}
    for time in times.values():
        if time.variable and time.variable not in chosen:
            chosen.append(time.variable)
    scanner = _Scanner(source, chosen, roles, {g: times[owner] for g, owner in owners.items()})
    top = options.group
    stored_owner = {owner: _below(owner, top) for owner in owners.values()}
    records = {
        _below(group, top): GroupRecord(
            _json(source.groups[group]), stored_owner[owners[group]], {}
        )
        for group in sorted(groups | {top})
        if top in lineage(group) and group in owners
    }
    if reserved := records.keys() & {RECORDS_GROUP, SEGMENTS_GROUP}:
        raise unreadable(f"the group name {min(reserved)} is reserved")
    for variable, record in scanner.records():
        is_displaced = variable.name == times[owners[variable.group]].name
        name = variable.name + DISPLACED if is_displaced else variable.name
        records[_below(variable.group, top)].variables[name] = record
    # Sorted, so that a group's own time wins over that of a parent outside `top`.
    time_records = {stored_owner[o]: _time_record(times[o]) for o in sorted(stored_owner)}
    return FileRecord(
        fingerprint,
        time_records,
        records,
        source.targets,
        _notes(times),
        forecasts=options.forecasts,
    )


def _notes(times: dict[str, FoundTime]) -> tuple[str, ...]:
    return tuple(
        f"{counted(time.variable.shape[0] - len(time.ticks), 'trailing record')} without a time"
        for time in times.values()
        if time.variable and time.dim and time.variable.shape[0] > len(time.ticks)
    )


def _is_axis(variable: FileVariable, time: FoundTime) -> bool:
    """Whether the store's time coordinate takes this variable's place."""
    return variable is time.variable and variable.name == time.name


def _time_record(time: FoundTime) -> TimeRecord:
    attrs: Attrs = {"standard_name": "time"}
    if time.variable and _is_axis(time.variable, time):
        outdated = {*cf.CODING_ATTRIBUTES, *cf.RANGE_ATTRIBUTES, "units", "calendar", "_Encoding"}
        attrs = {k: v for k, v in time.variable.attrs.items() if k not in outdated}
    return TimeRecord(time.name, _json(attrs), time.calendar, time.tick_ns, Ints.pack(time.ticks))


class _Scanner:
    """Describes the chosen variables of one file."""

    def __init__(
        self,
        source: Source,
        chosen: Sequence[FileVariable],
        roles: dict[str, Role],
        times: dict[str, FoundTime],
    ) -> None:
        self._source, self._roles, self._times = source, roles, times
        self._variables = [v for v in chosen if not _is_axis(v, times[v.group])]
        self._time_bounds: set[str] = set()
        for variable in source.variables.values():
            self._pass_units_to_bounds(variable)
        for time in times.values():
            if time.variable:
                roles[time.variable.path] = "coordinate"
                self._time_bounds.update(self._bounds(time.variable))
        for variable in self._variables:
            if variable.name == times[variable.group].name:
                roles[variable.path] = "coordinate"
        self._data_has_time = any(
            roles[v.path] == "data" and self._time_axis(v) is not None for v in self._variables
        )

    def _bounds(self, variable: FileVariable) -> list[str]:
        return cf.named_by(self._source.variables, variable, "bounds", "climatology")

    def _pass_units_to_bounds(self, variable: FileVariable) -> None:
        """Bounds inherit their parent's units, which the store's time coordinate does not keep."""
        if cf.has_time_units(variable):
            for bounds in map(self._source.variables.__getitem__, self._bounds(variable)):
                if not cf.has_time_units(bounds):
                    bounds.attrs["units"] = variable.attrs["units"]
                if "calendar" in variable.attrs:
                    bounds.attrs.setdefault("calendar", variable.attrs["calendar"])

    def _time_axis(self, variable: FileVariable) -> int | None:
        time = self._times[variable.group]
        if time.dim not in variable.dims:
            return None
        axis = variable.dims.index(str(time.dim))
        length = time.variable.shape[0] if time.variable else 1
        if variable.dims.count(str(time.dim)) > 1 or variable.shape[axis] != length:
            raise UnfitFileError(
                "One dimension name has two lengths",
                f"its dimensions {variable.dims} do not hold the {length} steps of {time.dim} once",
                "Choose variables that agree with --variables.",
                variable.path,
            )
        return axis

    def _step_bytes(self, variable: FileVariable) -> int:
        axis = self._time_axis(variable)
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
        if self._step_bytes(variable) > MAX_STEP_BYTES:
            raise unreadable(f"its header claims the shape {variable.shape}", variable.path)
        if not variable.is_number or 0 in variable.shape:
            return True
        if self._roles[variable.path] == "data":
            return False
        static = self._time_axis(variable) is None
        return self._step_bytes(variable) <= (SMALL_STATIC_BYTES if static else _SMALL_STEP_BYTES)

    def records(self) -> list[tuple[FileVariable, VariableRecord]]:
        large = [v for v in self._variables if not self._is_small(v)]
        chunks = self._source.chunks(large)
        chunks = {variable.path: chunks[variable.path] for variable in large}
        return [(v, self._record(v, chunks.get(v.path))) for v in self._variables]

    def _record(self, variable: FileVariable, chunks: Chunks | None) -> VariableRecord:
        axis, role = self._time_axis(variable), self._roles[variable.path]
        time = self._times[variable.group]
        gains_time = role == "data" and len(time.ticks) == 1 and not self._data_has_time
        is_static = axis is None and not gains_time
        hole = self._unwritten_value(variable, chunks)
        if is_static and chunks:
            coding, spare, digest = self._study_large_static(variable, chunks, hole)
        else:
            coding, spare, digest = self._study(variable, is_static, chunks is None, hole)
        dims = tuple(dim for index, dim in enumerate(variable.dims) if index != axis)
        shape = tuple(size for index, size in enumerate(variable.shape) if index != axis)
        describes_step = math.prod(shape) <= 2 and (
            bool(coding.time_units)
            or variable.name == time.name
            or variable.text("standard_name") == "forecast_period"
        )
        stored_bytes = chunks.stored_bytes if chunks else variable.nbytes
        record = VariableRecord(
            source=variable.path,
            role=role,
            dtype=cf.stored_dtype(variable).str,
            dims=dims,
            shape=shape,
            time_axis=axis,
            attrs=_json(cf.descriptive_attributes(variable, coding)),
            coding=coding,
            step_bytes=stored_bytes / (1 if axis is None else max(variable.shape[axis], 1)),
            units="" if cf.has_time_units(variable) else variable.text("units"),
            spare=spare,
            digest="" if variable.path in self._time_bounds else digest,
            is_small=chunks is None,
            follows_time=describes_step or variable.path in self._time_bounds,
            obstacle=chunks.obstacle if chunks else "",
        )
        if chunks is None or chunks.table is None:
            return record
        if hole is not None and not (coding.missing(hole) | np.isnan(hole)).all():
            chunks.table[..., 0][chunks.table[..., 0] == MISSING] = NATIVE
            record = replace(record, obstacle="its unwritten chunks read as numbers")
        return as_rows(record, chunks, variable.shape)

    def _unwritten_value(self, variable: FileVariable, chunks: Chunks | None) -> Array | None:
        """What the file gives for a chunk that was never written, if it has one."""
        if chunks is None or chunks.table is None:
            return None
        holes = chunks.table[..., 0] == MISSING
        if not holes.any():
            return None
        position = np.unravel_index(int(holes.argmax()), holes.shape)
        corner = [int(index) * size for index, size in zip(position, chunks.shape, strict=True)]
        value = self._source.read(variable.path, [slice(at, at + 1) for at in corner])
        return value.view(cf.stored_dtype(variable))

    def _study_large_static(
        self, variable: FileVariable, chunks: Chunks, hole: Array | None
    ) -> _Findings:
        """Every file repeats its grid, and bytes that were seen before need no decoding."""
        stored = None if chunks.table is None else self._source.stored_digest(chunks.table)
        key = stored, repr(variable), cf.declared_coding(variable), chunks.shape, chunks.codecs
        if stored is None or key not in _studied:
            if len(_studied) > _REMEMBERED_STATICS:
                _studied.clear()
            _studied[key] = self._study(variable, True, False, hole)
        return _studied[key]

    def _study(
        self, variable: FileVariable, is_static: bool, is_small: bool, hole: Array | None
    ) -> _Findings:
        """The coding with NetCDF's default fill settled, a spare value, and a static's digest."""
        coding = cf.declared_coding(variable)
        default = cf.default_fill(variable) if variable.is_number else None
        # In bytes, and in integers that are meant unsigned, the default is an ordinary number.
        ordinary = variable.itemsize == 1 or cf.stored_dtype(variable) != variable.dtype
        in_hole = default is not None and hole is not None and bool((hole == default).all())
        if default in coding.fills or (ordinary and not in_hole):
            default = None
        # Declaring a fill turns integers into floats, and a second one makes xarray warn, so
        # these get it only if it occurs.
        is_free = not coding.fills and (coding.unpacked or np.dtype(variable.dtype).kind == "f")
        occurs = in_hole or bool(is_free and not is_static and not is_small)
        digest = xxhash.xxh3_128()
        if is_static or (default is not None and not occurs):
            for slab in slabs(self._source, variable):
                if is_static:
                    digest.update(_comparable(slab))
                if default is not None and not occurs:
                    occurs = bool((slab.view(cf.stored_dtype(variable)) == default).any())
                if occurs and not is_static:
                    break
        if default is not None and occurs:
            coding, default = replace(coding, fills=(*coding.fills, default)), None
        digest.update(_form(variable, coding))
        return coding, default, digest.hexdigest() if is_static else ""


def _form(variable: FileVariable, coding: Coding) -> bytes:
    """What gives stored values their meaning. Fields are named, so a new one changes no digest."""
    packing = coding.fills, coding.scale, coding.offset, coding.unpacked
    dates = coding.time_units, coding.calendar
    dtype = cf.stored_dtype(variable).str[1:]
    return json.dumps([dtype, variable.dims, variable.shape, packing, dates]).encode()


def _comparable(values: Array) -> Any:
    if values.dtype.kind == "O":
        return json.dumps(values.ravel().tolist()).encode()
    return np.ascontiguousarray(values, values.dtype.newbyteorder("<")).view("u1")
