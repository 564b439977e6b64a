"""The dimensions of the store along which files are joined besides time."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from vstore.builder.plan.agreement import attribute_premises, merged_attributes, same_units
from vstore.builder.plan.pieces import Holder
from vstore.errors import Problem
from vstore.schema import dates
from vstore.schema.catalog import LEAD_DIM, MEMBER_DIM, MISSING
from vstore.schema.records import DURATION, EXCLUDE, AxisRecord, FileRecord, Label, VariableRecord
from vstore.schema.values import Array, Attrs


@dataclass(frozen=True)
class StoreAxis:
    name: str
    labels: tuple[Label, ...]
    dtype: str
    attrs: Attrs

    @cached_property
    def index(self) -> dict[Label | None, int]:
        return {label: at for at, label in enumerate(self.labels)}

    def format(self, at: int) -> str:
        label = self.labels[at]
        text = dates.format_duration(int(label)) if self.dtype == DURATION and label else label
        return f"{self.name}={text}"

    def encoded(self) -> tuple[Array, Attrs]:
        """Values and attributes; durations in the coarsest unit, from hours on, that holds them."""
        if self.dtype != DURATION:
            return np.array(self.labels, self.dtype), self.attrs
        values = np.array(self.labels, "i8")
        unit = next(
            u for u, size in dates.UNITS.items() if u != "days" and not (values % size).any()
        )
        return values // dates.UNITS[unit], self.attrs | {"units": unit, "dtype": "timedelta64[ns]"}


@dataclass
class Axes:
    """Of one group."""

    dims: dict[str, StoreAxis] = field(default_factory=dict)
    """In the order that arrays give them."""
    scalars: dict[str, StoreAxis] = field(default_factory=dict)
    """Those with one label, which holds for every field that lies on them."""
    own_labels: dict[str, Attrs] = field(default_factory=lambda: defaultdict(dict))
    """By field: its one level, where others have another or several."""

    leads: str | None = None
    """The dimension of leads, in a store of forecasts."""
    premises: list[object] = field(default_factory=list)
    """What the order of the labels and their attributes rest on."""

    def kept_by(self, name: str, variable: VariableRecord) -> tuple[str, ...]:
        """The axes of a file's variable that are dimensions of the store's."""
        own = {
            axis.name for axis in variable.axes if not (variable.is_fixed and axis.kind == "lead")
        }
        own -= self.own_labels.get(name, {}).keys()
        return tuple(dim for dim in self.dims if dim in own)


def held_cells(variable: VariableRecord, names: Sequence[str]) -> Array | None:
    """Where the file holds a field, by step and along these dimensions; None if everywhere.

    A dimension that the variable lacks has length one, and so has time.
    """
    layout, table = variable.layout, variable.table
    if not (variable.has_unwritten and layout and table and (names or layout.field_codec)):
        return None
    held = (table.unpack()[:, 0] != MISSING).reshape(-1, *layout.grid(variable.shape))
    order = [1 + variable.dims.index(name) for name in names if name in variable.dims]
    held = np.moveaxis(held, order, range(1, 1 + len(order)))
    held = held.any(axis=tuple(range(1 + len(order), held.ndim))).repeat(layout.time_chunk, axis=0)
    for at, name in enumerate(names, 1):
        if name in variable.dims:
            own = variable.dims.index(name)
            held = held.take(np.arange(variable.shape[own]) // layout.chunks[own], at)
        else:
            held = np.expand_dims(held, at)
    return np.asarray(held)


def _held_labels(variable: VariableRecord, axis: AxisRecord) -> tuple[Label | None, ...]:
    """A file of messages lists the labels of all its variables for each of them."""
    is_sparse = variable.has_unwritten and variable.layout and variable.layout.field_codec
    held = held_cells(variable, [axis.name]) if is_sparse and not axis.by_step else None
    if held is None:
        return axis.labels
    return tuple(label for label, has in zip(axis.labels, held.any(axis=0), strict=True) if has)


def _all_fall(lists: Sequence[Sequence[Any]]) -> bool:
    pairs = [pair for own in lists for pair in pairwise(own) if None not in pair]
    return bool(pairs) and all(a > b for a, b in pairs)


def _in_order(lists: Sequence[Sequence[Any]], record: AxisRecord) -> tuple[Label, ...]:
    """Leads and members rise. Other labels keep the order of the files, as far as they have one."""
    labels: set[Any] = {label for own in lists for label in own} - {None}
    if record.kind in ("lead", "member"):
        return tuple(sorted(labels))
    if whole := next((own for own in lists if len(own) > 1 and labels <= set(own)), None):
        return tuple(label for label in dict.fromkeys(whole) if label is not None)
    direction = json.loads(record.attrs).get("stored_direction")
    return tuple(sorted(labels, reverse=_all_fall(lists) or direction == "decreasing"))


def _meaning(record: AxisRecord) -> tuple[str, str]:
    kind = {"|O": "text", DURATION: "durations"}.get(record.dtype, "numbers")
    return kind, str(json.loads(record.attrs).get("units", ""))


def _agree(users: Mapping[AxisRecord, FileRecord], report: Callable[[Problem], None]) -> bool:
    """Whether the labels of all files can be compared."""
    (model, model_file), *others = users.items()
    kind, units = _meaning(model)
    agree = True
    for record, file in others:
        if (record.dtype, record.attrs) == (model.dtype, model.attrs):
            continue
        own_kind, own_units = _meaning(record)
        if own_kind != kind or (units and own_units and not same_units(units, own_units)):
            agree = False
            report(
                Problem(
                    cause="Units differ",
                    file=file.path,
                    variable=record.name,
                    found=f"{own_kind} in {own_units!r}",
                    expected=f"{kind} in {units!r} as in {model_file.path}",
                    way_out=EXCLUDE,
                )
            )
    return agree


def _store_axis(records: Sequence[AxisRecord], lists: Sequence[Sequence[Any]]) -> StoreAxis:
    dtype = np.result_type(*{record.dtype for record in records}).str
    attrs = merged_attributes(record.attrs for record in records)
    return StoreAxis(records[0].name, _in_order(lists, records[0]), dtype, attrs)


def _uses(
    holders: Mapping[str, Sequence[Holder]],
) -> Iterator[tuple[str, FileRecord, VariableRecord, AxisRecord]]:
    """The axes of all fields. A fixed field adds no lead, and no member that others lack."""
    of_fixed, joined = [], set()
    for name, held in holders.items():
        for file, variable in held:
            for record in variable.axes if variable.role == "data" else ():
                if variable.is_fixed or not file.times:
                    of_fixed.append((name, file, variable, record))
                else:
                    joined.add(record.name)
                    yield name, file, variable, record
    for name, file, variable, record in of_fixed:
        is_own = record.kind == "level" or record.name in variable.dims
        if record.kind != "lead" and (is_own or record.name not in joined):
            yield name, file, variable, record


def gather_axes(
    holders: Mapping[str, Sequence[Holder]], report: Callable[[Problem], None]
) -> Axes | None:
    """The union of the labels that the fields have; None if files disagree on their meaning."""
    users: dict[str, dict[AxisRecord, FileRecord]] = defaultdict(dict)
    lists: dict[str, dict[str, dict[tuple[Label | None, ...], None]]] = defaultdict(dict)
    for name, file, variable, record in _uses(holders):
        users[record.name].setdefault(record, file)
        lists[record.name].setdefault(name, {})[_held_labels(variable, record)] = None
    verdicts = [_agree(records, report) for records in users.values()]
    if not all(verdicts):
        return None
    axes = Axes()
    rank = {LEAD_DIM: 0, MEMBER_DIM: 1}
    for dim in sorted(users, key=lambda dim: (rank.get(dim, math.inf), dim)):
        records, by_field = list(users[dim]), lists[dim]
        all_lists = [own for field in by_field.values() for own in field]
        axis = _store_axis(records, all_lists)
        axes.premises.append(_all_fall(all_lists))
        axes.premises.append(attribute_premises((f, own.attrs) for own, f in users[dim].items()))
        if records[0].kind in ("member", "level") and len(axis.labels) == 1:
            axes.scalars[dim] = axis
            continue
        if records[0].kind == "level":
            for name, own in list(by_field.items()):
                if len(labels := _in_order(list(own), records[0])) == 1:
                    axes.own_labels[name][dim] = labels[0]
                    del by_field[name]
            axis = _store_axis(records, [own for field in by_field.values() for own in field])
        if axis.labels:
            axes.dims[dim] = axis
            axes.leads = dim if records[0].kind == "lead" else axes.leads
    return axes
