"""Putting the plans of pages one after the other along time."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from msgspec.structs import replace

from vstore.builder.plan.arrays import ArrayPlan, Plan, dates_array
from vstore.builder.plan.fit import Fit
from vstore.builder.plan.periods import stepwise_periods
from vstore.schema.catalog import Group, Presence, Variable
from vstore.schema.coverage import held_steps
from vstore.schema.periods import Periods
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
            path: _joined_group([(group, _as_slice(whole.steps(path, period)))])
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


def _joined_group(runs: Sequence[_Run]) -> Group:
    model = runs[0][0]
    assert model.axis is not None
    ticks = np.concatenate([g.axis.ticks.unpack()[steps] for g, steps in runs if g.axis])
    variables = {
        name: _joined_variable([(group.variables[name], steps) for group, steps in runs])
        for name in model.variables
    }
    return replace(model, axis=replace(model.axis, ticks=Ints.pack(ticks)), variables=variables)


def _joined_variable(runs: Sequence[tuple[Variable, slice]]) -> Variable:
    joined = runs[0][0]
    if joined.time_axis is None:
        return joined
    if joined.origins:
        joined = replace(joined, origins=_joined_lines([(v.origins, s) for v, s in runs]))
    if joined.former_origins:
        former = _joined_lines([(v.former_origins, s) for v, s in runs])
        joined = replace(joined, former_origins=former)
    if joined.presence:
        held = np.concatenate([v.presence.unpack()[s] for v, s in runs if v.presence])
        joined = replace(joined, presence=Presence.pack(joined.presence.dims, held))
    if joined.periods:
        offsets = np.concatenate([v.periods.offsets()[s] for v, s in runs if v.periods])
        # A page in which the group has no step still needs the shape of a row.
        if len(offsets):
            joined = replace(joined, periods=Periods.pack(joined.periods.statistic, offsets))
    return joined


def _joined_lines(runs: Sequence[tuple[Ints | None, slice]]) -> Ints:
    """Of lines that begin with a step. None reaches from one page into the next."""
    parts, start = [], 0
    for packed, steps in runs:
        assert packed is not None
        lines = packed.unpack()
        lines = lines[slice(*lines[:, 0].searchsorted([steps.start, steps.stop]))]
        lines[:, 0] += start - steps.start
        parts.append(lines)
        start += steps.stop - steps.start
    return Ints.pack(np.concatenate(parts))


def timed_arrays(plan: Plan) -> Iterator[tuple[str, str, ArrayPlan]]:
    """Group, path and plan of each array along time, in a plan without segments."""
    for path, array in plan.arrays.items():
        if array.fit.entry.layout.time_axis is not None:
            yield path.rpartition("/")[0], path, array


def joined_plan(basis: Plan, parts: Sequence[tuple[Described, Period]]) -> Plan:
    """The plan of the whole store. Its arrays along time have no pieces: the pages have those."""
    groups, arrays = dict(basis.groups), dict(basis.arrays)
    for path, model in basis.groups.items():
        if model.axis is None:
            continue
        group = groups[path] = _joined_group(list(_runs(path, parts)))
        assert group.axis is not None
        for name, variable in group.variables.items():
            if join_path(path, name) in basis.stepwise:
                periods = stepwise_periods(group.axis.unpack(), held_steps(variable, group.steps))
                group.variables[name] = replace(variable, periods=periods)
    for home, path, array in timed_arrays(basis):
        group, entry = groups[home], array.fit.entry
        assert group.axis is not None
        if array.values is None:
            fit = Fit(replace(entry, steps=group.steps), ())
            arrays[path] = dataclasses.replace(array, fit=fit)
            continue
        axis = group.axis.unpack()
        ticks = axis.ticks
        if entry.shape:
            ticks = ticks[:, None] + np.array(group.leads) // axis.tick_ns
        arrays[path] = dates_array(axis, ticks, (array.time_dim, *entry.layout.dims), array.attrs)
    return dataclasses.replace(basis, groups=groups, arrays=arrays)
