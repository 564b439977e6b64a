"""A file's record as the archive has it: with the store's variables, names and grids."""

import dataclasses
import json
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from vstore.builder.plan.arrays import Plan
from vstore.builder.plan.grib.census import (
    TraitFinder,
    Traits,
    axis_of,
    grib_variables,
    periods_in_run,
    take_census,
)
from vstore.builder.plan.grib.identities import Identities, Share, decide
from vstore.builder.scan.axes import as_json
from vstore.builder.scan.describe import vacant_steps
from vstore.builder.sources.grib.names import (
    ABOVE_THE_SURFACE,
    COORDINATES,
    GRID_NAMES,
    TOTAL,
    level_attributes,
    with_suffix,
)
from vstore.schema.catalog import MEMBER_DIM, MISSING, GribNaming
from vstore.schema.periods import UNKNOWN
from vstore.schema.records import AxisRecord, FileRecord, VariableRecord
from vstore.schema.values import Array, Ints

_CONTROL = AxisRecord(MEMBER_DIM, "member", (0,), "<i8", as_json(COORDINATES[MEMBER_DIM]))


def identify_fields(
    records: Sequence[FileRecord],
    remembered: Mapping[int, GribNaming],
    asked: Collection[str],
    plan: Plan,
) -> list[FileRecord]:
    """The records with the variables that hold in the whole archive."""
    finder = TraitFinder()
    census = take_census(records, finder)
    identities = decide(census, remembered, asked)
    plan.grib_namings = identities.namings
    plan.premises.append(census.variety())
    if census.eras:
        # One kind of period that follows another may turn out to overlap it in any other file.
        timeless = decide(dataclasses.replace(census, eras={}), remembered, asked)
        plan.needs_all |= timeless.shares != identities.shares
    rewriter = Rewriter(identities, finder)
    return [own for record in records for own in rewriter.rewritten(record)]


class Rewriter:
    def __init__(self, identities: Identities, finder: TraitFinder) -> None:
        self._identities, self._finder = identities, finder
        self._attrs: dict[object, str] = {}
        self._masks: dict[object, Array | None] = {}

    def rewritten(self, record: FileRecord) -> list[FileRecord]:
        """Several records for a file in which several variables are one of the store's."""
        if not (fields := grib_variables(record)):
            return [record]
        group, decided = record.groups[""], self._identities
        parts: list[dict[str, VariableRecord]] = []
        is_whole = True
        for variable, traits, share, taken in self._shares(fields.values()):
            is_whole &= taken is variable
            if taken is None:
                continue
            own_suffix = variable.dims[-1].partition("_")[2]
            suffix = decided.suffixes.get(share.identity.grid, own_suffix)
            grid = {with_suffix(n, own_suffix): with_suffix(n, suffix) for n in GRID_NAMES}
            renamed = grid if suffix != own_suffix else {}
            own = {decided.names[share.identity]: self._field(taken, traits, share, renamed)}
            if traits.identity.grid not in decided.respelled:
                for name in filter(group.variables.__contains__, grid):
                    own[grid[name]] = _with_names(group.variables[name], renamed)
            fitting = (p for p in parts if all(p.get(name, v) == v for name, v in own.items()))
            if (part := next(fitting, None)) is None:
                parts.append(own)
            else:
                part |= own
        if not parts:
            chosen_from = (self._finder.traits_of(variable) for variable in fields.values())
            names = (decided.names[s.identity] for t in chosen_from for s in decided.shares[t])
            return [replace(record, times={}, groups={}, unchosen=tuple(names), no_time=None)]
        parts[0] |= {
            name: variable
            for name, variable in group.variables.items()
            if name not in fields and name.partition("_")[0] not in GRID_NAMES
        }
        found = []
        for part in parts:
            own_group, times = replace(group, variables=part), record.times
            if times and (len(parts) > 1 or not is_whole):
                times = {"": replace(times[""], vacant=vacant_steps([own_group]))}
            found.append(replace(record, groups={"": own_group}, times=times))
        return found

    def _shares(
        self, fields: Collection[VariableRecord]
    ) -> Iterator[tuple[VariableRecord, Traits, Share, VariableRecord | None]]:
        """Each share of each variable, with only its own fields; None if it has none."""
        described = [(variable, self._finder.traits_of(variable)) for variable in fields]
        has_repeats = any(traits.is_repeat for _, traits in described)
        for variable, traits in described:
            for share in self._identities.shares[traits]:
                mask = self._mask(variable, share)
                if has_repeats and share.periods and traits.is_repeat != _is_total(share):
                    # Of two messages for one period, the second is the total.
                    for other, own in described:
                        if (
                            own.is_repeat != traits.is_repeat
                            and share in self._identities.shares[own]
                        ):
                            mask = _without(mask, variable, other, self._mask(other, share))
                is_chosen = share.identity in self._identities.chosen or variable.is_fixed
                yield variable, traits, share, _masked(variable, mask) if is_chosen else None

    def _mask(self, variable: VariableRecord, share: Share) -> Array | None:
        """Where the share's fields are, by step and along the variable's dimensions."""
        if share.levels is None and share.periods is None:
            return None
        ages = variable.grib and variable.grib.ages
        key = share, variable.periods, ages, variable.axes, variable.dims
        if key not in self._masks:
            mask = np.ones((1,) * (1 + len(variable.dims)), bool)
            if share.periods is not None and variable.periods:
                periods = periods_in_run(variable)
                taken = [
                    share.takes_unknown if start == UNKNOWN else (start, end) in share.periods
                    for start, end in periods.reshape(-1, 2).tolist()
                ]
                # The leads, if there are any, follow time.
                mask = np.reshape(taken, (*periods.shape[:2], *mask.shape[2:]))
            for axis in variable.axes if share.levels is not None else ():
                if axis.name == self._finder.traits_of(variable).identity.level_type:
                    sides = [-1 if dim == axis.name else 1 for dim in variable.dims]
                    taken = [label in (share.levels or ()) for label in axis.labels]
                    mask = mask & np.reshape(taken, (1, *sides))
            self._masks[key] = None if mask.all() else mask
        return self._masks[key]

    def _field(
        self, variable: VariableRecord, traits: Traits, share: Share, names: dict[str, str]
    ) -> VariableRecord:
        identity, units = share.identity, self._identities.units[traits]
        if identity.level_type != traits.identity.level_type:
            names = names | {traits.identity.level_type: identity.level_type}
        key = variable.attrs, identity, units, *names.items()
        if key not in self._attrs:
            attrs = _attributes_with_names(variable.attrs, names) | identity.attributes()
            self._attrs[key] = json.dumps(attrs | ({"units": units} if units else {}))
        axes = (*variable.axes, _CONTROL) if share.is_control else variable.axes
        level_type, level = ABOVE_THE_SURFACE.get(identity.parameter, ("", 0))
        if (traits.identity.level_type, identity.level_type) == ("surface", level_type):
            described = as_json(level_attributes(level_type))
            lifted = AxisRecord(level_type, "level", (level,), "<f8", described)
            axes = tuple(lifted if axis.name == "surface" else axis for axis in axes)
        members = axis_of(variable, "member")
        numbers = [int(label or 0) for label in members.labels] if members else [0]
        if members and not self._identities.keeps_signs and min(numbers) < 0:
            positive = replace(members, labels=tuple(map(abs, numbers)))
            axes = tuple(positive if axis is members else axis for axis in axes)
        if (self._attrs[key], axes, units) != (variable.attrs, variable.axes, variable.units):
            variable = replace(variable, axes=axes, units=units)
            return replace(_with_names(variable, names), attrs=self._attrs[key])
        return _with_names(variable, names)


def _is_total(share: Share) -> bool:
    return share.identity.period == TOTAL


def _lines(variable: VariableRecord) -> Array:
    """Its table by step and along its dimensions."""
    assert variable.table is not None
    assert variable.layout is not None
    return variable.table.unpack().reshape(-1, *variable.layout.grid(variable.shape), 3)


def _without(
    mask: Array | None, variable: VariableRecord, other: VariableRecord, others: Array | None
) -> Array | None:
    """The mask without the places at which another variable of the file has a field in `others`."""
    if other.dims != variable.dims:
        return mask
    is_free = ~((_lines(other)[..., 0] != MISSING) & (True if others is None else others))
    return np.asarray(is_free if mask is None else mask & is_free)


def _masked(variable: VariableRecord, mask: Array | None) -> VariableRecord | None:
    if mask is None:
        return variable
    lines = _lines(variable)
    lines[~np.broadcast_to(mask, lines.shape[:-1])] = MISSING, 0, 0
    if (is_missing := lines[..., 0] == MISSING).all():
        return None
    table = Ints.pack(lines.reshape(-1, 3))
    return replace(variable, table=table, has_unwritten=bool(is_missing.any()))


def _attributes_with_names(text: str, names: Mapping[str, str]) -> dict[str, object]:
    attrs: dict[str, object] = json.loads(text)
    if "coordinates" in attrs:
        attrs["coordinates"] = " ".join(names.get(n, n) for n in str(attrs["coordinates"]).split())
    return attrs


def _with_names(variable: VariableRecord, names: Mapping[str, str]) -> VariableRecord:
    """With other names for its dimensions and axes."""
    if not names:
        return variable
    dims = tuple(names.get(dim, dim) for dim in variable.dims)
    axes = tuple(replace(axis, name=names.get(axis.name, axis.name)) for axis in variable.axes)
    layout = variable.layout and replace(variable.layout, dims=dims)
    return replace(variable, dims=dims, axes=axes, layout=layout)
