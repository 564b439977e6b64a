"""Putting the plans of pages one after the other along time."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from msgspec.structs import replace

from vstore.builder.plan.arrays import ArrayPlan, Plan, dates_array
from vstore.builder.plan.fit import Fit, marks_missing
from vstore.builder.plan.periods import stepwise_periods
from vstore.schema.catalog import Group, Presence, Segment, Variable
from vstore.schema.coverage import held_steps, packed_steps
from vstore.schema.periods import UNKNOWN, Periods
from vstore.schema.values import Array, Ints, join_path

type Period = tuple[int, int] | None


@dataclass(frozen=True, eq=False)
class Described:
    """The groups of a plan or of a catalog, as the source of what some pages' steps hold."""

    groups: Mapping[str, Group]

    @cached_property
    def _stamps(self) -> dict[str, Array]:
        axes = {path: group.axis.unpack() for path, group in self.groups.items() if group.axis}
        return {path: axis.microseconds(axis.ticks) for path, axis in axes.items()}

    def steps(self, group: str, period: Period) -> range:
        if period is None:
            return range(0)
        return range(*self._stamps[group].searchsorted([period[0], period[1] + 1]).tolist())


type _Run = tuple[Group, slice]
"""Some steps of a group."""


def only(groups: Mapping[str, Group], period: Period) -> Described:
    """Of all steps, those in a period."""
    whole = Described(groups)
    return Described(
        {
            path: _joined_group(group, [(group, _as_slice(whole.steps(path, period)))])
            for path, group in groups.items()
            if group.axis
        }
    )


def _as_slice(steps: range) -> slice:
    return slice(steps.start, steps.stop)


def _runs(path: str, parts: Sequence[tuple[Described, Period]]) -> Iterator[_Run]:
    """Pages that follow each other in one source are taken from it together."""
    source, run = None, slice(0, 0)
    for described, period in parts:
        if not (steps := described.steps(path, period)):
            continue
        if described is source and steps.start == run.stop:
            run = slice(run.start, steps.stop)
            continue
        if source:
            yield source.groups[path], run
        source, run = described, _as_slice(steps)
    if source:
        yield source.groups[path], run


def _joined_group(model: Group, runs: Sequence[_Run]) -> Group:
    assert model.axis is not None
    ticks = np.concatenate([g.axis.ticks.unpack()[steps] for g, steps in runs if g.axis])
    variables = {name: _joined_variable(model, name, runs) for name in model.variables}
    return replace(model, axis=replace(model.axis, ticks=Ints.pack(ticks)), variables=variables)


def _joined_variable(model: Group, name: str, runs: Sequence[_Run]) -> Variable:
    joined, parts = model.variables[name], [(g.variables[name], g.steps, s) for g, s in runs]
    if joined.time_axis is None:
        return joined
    if joined.held:
        is_held = np.concatenate([held_steps(v, count)[s] for v, count, s in parts])
        joined = replace(joined, held=packed_steps(is_held))
    if joined.presence:
        fields = [v.presence.unpack()[s] for v, _, s in parts if v.presence]
        held = _stacked(fields, joined.presence.shape[1:], False)
        joined = replace(joined, presence=Presence.pack(joined.presence.dims, held))
    if joined.periods:
        periods = [v.periods.offsets()[s] for v, _, s in parts if v.periods]
        offsets = _stacked(periods, joined.periods.rows.shape[1:], UNKNOWN)
        # A page in which the group has no step still needs the shape of a row.
        if len(offsets):
            joined = replace(joined, periods=Periods.pack(joined.periods.statistic, offsets))
    return joined


def _stacked(parts: Sequence[Array], shape: Sequence[int], lacking: int) -> Array:
    """The catalog's steps lack the leads, members and levels that the store is gaining."""
    whole, start = np.full((sum(map(len, parts)), *shape), lacking), 0
    for part in parts:
        whole[start : start + len(part), *map(slice, part.shape[1:])] = part
        start += len(part)
    return whole


def timed_arrays(plan: Plan) -> Iterator[tuple[str, str, ArrayPlan]]:
    """Each array along time, with its path and the group whose time it follows."""
    for path, array in plan.arrays.items():
        if array.fit.entry.layout.time_axis is not None:
            home = path.rpartition("/")[0]
            yield home if home in plan.groups else "/".join(home.split("/")[:-2]), path, array


def _place_segments(path: str, group: Group, basis: Plan) -> dict[str, range] | None:
    """Move the segments to their steps in the joined `group`, and give those of their groups.

    The basis has the start of every segment, but not its end. None if the ends call for more
    segments than it has, or for other groups of them.
    """
    model, homes = basis.groups[path], dict[str, range]()
    assert model.axis is not None
    assert group.axis is not None
    for name, variable in group.variables.items():
        segments = variable.segments
        if segments[0].path == join_path(path, name):
            continue
        stamps = model.axis.ticks.unpack()[[segment.start for segment in segments]]
        starts = group.axis.ticks.unpack().searchsorted(stamps).tolist()
        held = np.flatnonzero(held_steps(variable, group.steps))
        for segment, own in zip(
            segments, np.split(held, held.searchsorted(starts[1:])), strict=True
        ):
            steps = range(int(own[0]), int(own[-1]) + 1)
            is_cut = len(own) < len(steps) and not marks_missing(
                basis.arrays[segment.path].fit.entry
            )
            if is_cut or homes.setdefault(segment.path.rpartition("/")[0], steps) != steps:
                return None
        moved = (Segment(own.path, start) for own, start in zip(segments, starts, strict=True))
        group.variables[name] = replace(variable, segments=tuple(moved))
    return homes if len(set(homes.values())) == len(homes) else None


def joined_plan(basis: Plan, parts: Sequence[tuple[Described, Period]]) -> Plan | None:
    """The plan of the whole store. Its arrays along time have no pieces: the pages have those."""
    groups, arrays, homes = dict(basis.groups), dict(basis.arrays), dict[str, range]()
    for path, model in basis.groups.items():
        if model.axis is None:
            continue
        group = groups[path] = _joined_group(model, list(_runs(path, parts)))
        assert group.axis is not None
        for name, variable in group.variables.items():
            if join_path(path, name) in basis.stepwise:
                periods = stepwise_periods(group.axis.unpack(), held_steps(variable, group.steps))
                group.variables[name] = replace(variable, periods=periods)
        if (of_segments := _place_segments(path, group, basis)) is None:
            return None
        homes |= {path: range(group.steps)} | of_segments
    for owner, path, array in timed_arrays(basis):
        group, entry, steps = groups[owner], array.fit.entry, homes[path.rpartition("/")[0]]
        assert group.axis is not None
        entry = replace(entry, steps=len(steps))
        if array.values is not None:
            axis = group.axis.unpack()
            ticks = axis.ticks[steps.start : steps.stop]
            if entry.shape:
                ticks = ticks[:, None] + np.array(group.leads) // axis.tick_ns
            array = dates_array(axis, ticks, (array.time_dim, *entry.layout.dims), array.attrs)
            entry = array.fit.entry
        arrays[path] = dataclasses.replace(array, fit=Fit(entry, (), steps.start))
    return dataclasses.replace(basis, groups=groups, arrays=arrays, pieces={})
