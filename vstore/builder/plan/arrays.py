"""The plan: the Zarr arrays and groups of the store, and laying merged variables out in them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from vstore.builder.plan.agreement import merged_attributes
from vstore.builder.plan.axes import Axes
from vstore.builder.plan.fit import Fit
from vstore.builder.plan.merge import Merged
from vstore.builder.plan.pieces import Form, Piece
from vstore.builder.plan.timeline import Timeline
from vstore.errors import Problem
from vstore.schema.catalog import (
    SEGMENTS_GROUP,
    VALID_TIME,
    ArrayEntry,
    Axis,
    GribNaming,
    Group,
    Segment,
    Tally,
    Variable,
)
from vstore.schema.coverage import packed_steps
from vstore.schema.layout import Coding, native_layout
from vstore.schema.records import DISPLACED
from vstore.schema.timeaxis import TimeAxis
from vstore.schema.values import Array, Attrs, Ints, join_path

type Fits = dict[str, tuple[list[Fit], str]]
"""By variable: its arrays, and the reason for any copies or segments."""


@dataclass(frozen=True)
class ArrayPlan:
    """One Zarr array: pieces of files, or the `values` of a coordinate, with time first."""

    fit: Fit
    time_dim: str
    attrs: Attrs
    values: Array | None = None

    @property
    def is_in_stretches(self) -> bool:
        """Static and computed arrays are not: they are written whole."""
        return self.values is None and self.fit.entry.layout.time_axis is not None


@dataclass
class Plan:
    groups: dict[str, Group] = field(default_factory=dict)
    group_attrs: dict[str, Attrs] = field(default_factory=dict)
    """Of every Zarr group, those of segments included."""
    arrays: dict[str, ArrayPlan] = field(default_factory=dict)
    pieces: dict[str, Sequence[Piece]] = field(default_factory=dict)
    """Of each variable but the side ones, along its group's time axis."""
    problems: dict[Problem, None] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    grib_namings: dict[int, GribNaming] = field(default_factory=dict)
    tallies: list[Tally] = field(default_factory=list)
    """One for each remark and file. They become notes once all pages are planned."""
    premises: list[object] = field(default_factory=list)
    """What the plan rests on, where its arrays and groups do not show it."""
    stepwise: set[str] = field(default_factory=set)
    """The variables whose periods follow from their own stamps."""
    weighed: list[str] = field(default_factory=list)
    """The variables whose arrays depend on how much is stored in each way."""
    votes: list[tuple[str, int]] = field(default_factory=list)
    """Path and answer of each file, for the questions on which files differ."""
    time_chunks: dict[str, int] = field(default_factory=dict)
    """By group, the steps that hold whole time chunks of all its files."""
    is_provisional: bool = False
    """For want of totals, a question about values was not asked. Such a plan is never written."""
    needs_all: bool = False
    """A rule has counted files or steps, so it holds only if these were all the store's."""

    def report(self, problem: Problem) -> None:
        self.problems[problem] = None


@dataclass(frozen=True)
class MergedGroup:
    attrs: Attrs
    timeline: Timeline
    axes: Axes
    variables: dict[str, Merged]
    left_out: frozenset[str] = frozenset()

    @property
    def has_time(self) -> bool:
        return any(variable.form.time_axis is not None for variable in self.variables.values())


def is_side(variable: Merged) -> bool:
    return variable.form.time_axis is None or all(p.variable.is_small for p in variable.pieces)


def dates_array(axis: TimeAxis, ticks: Array, dims: tuple[str, ...], attrs: Attrs) -> ArrayPlan:
    """`dims` names the dimensions of `ticks`, of which time is the first."""
    values, units = TimeAxis(ticks, axis.tick_ns, axis.calendar).encoded()
    layout = native_layout(values.dtype, dims[1:], ticks.shape[1:], 0)
    coding = Coding(time_units=units, calendar=axis.calendar)
    return ArrayPlan(
        Fit(ArrayEntry(layout, coding, len(ticks), ticks.shape[1:]), ()), dims[0], attrs, values
    )


def _coordinates(group: MergedGroup, steps: slice, time_attrs: Attrs) -> dict[str, ArrayPlan]:
    """The coordinates that the store computes, for some of its steps."""
    axis, dim, axes = group.timeline.axis, group.timeline.dim, group.axes
    arrays = {}
    if group.has_time:
        arrays[dim] = dates_array(axis, axis.ticks[steps], (dim,), time_attrs)
    for name, labels in (axes.dims | axes.scalars).items():
        values, attrs = labels.encoded()
        dims, shape = ((name,), values.shape) if name in axes.dims else ((), ())
        entry = ArrayEntry(native_layout(values.dtype, dims, shape, None), Coding(), 1, shape)
        attrs = without_names(attrs, group.left_out)
        arrays[name] = ArrayPlan(Fit(entry, ()), dim, attrs, values.reshape(1, *shape))
    if axes.leads and group.has_time:
        leads = np.array(axes.dims[axes.leads].labels) // axis.tick_ns
        ticks, attrs = axis.ticks[steps, None] + leads, {"standard_name": "time"}
        arrays[VALID_TIME] = dates_array(axis, ticks, (dim, axes.leads), attrs)
    return arrays


def without_names(attrs: Attrs, absent: frozenset[str]) -> Attrs:
    """Attributes that do not name the variables that the store lacks."""
    kept = dict(attrs)
    for key in ("coordinates", "bounds", "climatology") if absent else ():
        names = str(attrs.get(key, "")).split()
        if not absent.isdisjoint(names):
            kept[key] = " ".join(name for name in names if name not in absent)
            if not kept[key]:
                del kept[key]
    return kept


def _held(pieces: Sequence[Piece], steps: int) -> Ints:
    is_held = np.zeros(steps, bool)
    for start, count in {(piece.start, piece.count) for piece in pieces}:
        is_held[start : start + count] = True
    return packed_steps(is_held)


def lay_out(path: str, group: MergedGroup, fits: Fits, plan: Plan) -> None:
    axis, dim = group.timeline.axis, group.timeline.dim
    time_attrs = without_names(merged_attributes(group.timeline.attrs), group.left_out)
    computed = _coordinates(group, slice(None), time_attrs)
    auxiliary = [name for name in (*group.axes.scalars, VALID_TIME) if name in computed]
    auxiliary += [name + DISPLACED for name in computed if name + DISPLACED in group.variables]
    attrs = without_names(group.attrs, group.left_out)
    if auxiliary:
        names = [*str(attrs.get("coordinates", "")).split(), *auxiliary]
        attrs["coordinates"] = " ".join(dict.fromkeys(names))
    plan.group_attrs[path] = attrs
    variables = {}
    for name, array in computed.items():
        plan.arrays[join_path(path, name)] = array
        entry, whole = array.fit.entry, (Segment(join_path(path, name), 0),)
        dims, time_axis = entry.layout.dims, entry.layout.time_axis
        variables[name] = Variable(
            "coordinate", dims, entry.shape, time_axis, array.attrs, whole, is_side=True
        )
    homes = _SegmentGroups(path, group, fits, plan)
    for name, variable in group.variables.items():
        arrays, misfit = fits[join_path(path, name)]
        form, entry = variable.form, arrays[0].entry
        is_whole = form.time_axis is None or entry.steps == len(axis)
        segments = []
        for fit in arrays:
            home = path if is_whole else homes.home_of(fit)
            plan.arrays[join_path(home, name)] = ArrayPlan(fit, dim, variable.attrs)
            segments.append(Segment(join_path(home, name), fit.origin))
        if is_whole:
            form = Form(entry.layout.dims, entry.shape, entry.layout.time_axis)
        held = None
        if not is_side(variable):
            plan.pieces[join_path(path, name)] = variable.pieces
            held = _held(variable.pieces, len(axis))
        variables[name] = Variable(
            role=variable.role,
            dims=form.dims,
            shape=form.shape,
            time_axis=form.time_axis,
            attrs=variable.attrs,
            segments=tuple(segments),
            held=held,
            is_side=held is None,
            misfit=misfit,
            presence=variable.presence,
            periods=variable.periods,
        )
    stored_axis = Axis(dim, axis.calendar, axis.tick_ns, Ints.pack(axis.ticks))
    leads = group.axes.dims[group.axes.leads].labels if group.axes.leads else ()
    plan.groups[path] = Group(
        attrs, stored_axis if group.has_time else None, variables, tuple(map(int, leads))
    )


class _SegmentGroups:
    """The groups for segments, shared by variables of the same steps, with their coordinates."""

    def __init__(self, path: str, group: MergedGroup, fits: Fits, plan: Plan) -> None:
        self._path, self._group, self._fits, self._plan = path, group, fits, plan
        self._homes: dict[tuple[int, int], str] = {}

    def home_of(self, fit: Fit) -> str:
        if (fit.origin, fit.entry.steps) not in self._homes:
            self._homes[fit.origin, fit.entry.steps] = self._new(fit)
        home = self._homes[fit.origin, fit.entry.steps]
        for name in fit.entry.layout.dims:
            coordinate = self._group.variables.get(name)
            if coordinate and coordinate.form.dims == (name,) and coordinate.form.time_axis is None:
                (shared,), _ = self._fits[join_path(self._path, name)]
                array = ArrayPlan(shared, self._group.timeline.dim, coordinate.attrs)
                self._plan.arrays[join_path(home, name)] = array
        return home

    def _new(self, fit: Fit) -> str:
        """It is named for its first time, so that it keeps its name when the store grows."""
        plan, parent = self._plan, join_path(self._path, SEGMENTS_GROUP)
        home = join_path(
            parent, re.sub(r"(?<=\d)[-:]", "", self._group.timeline.format(fit.origin))
        )
        while home in plan.group_attrs:
            home += "_"
        plan.group_attrs[parent] = plan.group_attrs[home] = {}
        steps = slice(fit.origin, fit.origin + fit.entry.steps)
        for name, array in _coordinates(self._group, steps, {}).items():
            if name == self._group.timeline.dim or name in self._group.axes.dims:
                plan.arrays[join_path(home, name)] = array
        return home
