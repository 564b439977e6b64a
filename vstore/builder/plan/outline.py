"""The outline of a plan: all that it decides apart from the steps themselves."""

from collections.abc import Mapping, Sequence

import msgspec

from vstore.builder.options import Options
from vstore.builder.plan.arrays import ArrayPlan, Plan
from vstore.schema.catalog import Catalog
from vstore.schema.values import join_path, signature

type Lengths = Mapping[str, int]
"""Of dimensions besides time, by the path of their coordinate."""


def lengths_in(catalog: Catalog) -> Lengths:
    return {
        path: entry.shape[0]
        for path, entry in catalog.arrays.items()
        if entry.layout.dims == (path.rpartition("/")[2],)
    }


def _cut(group: str, dims: Sequence[str], shape: Sequence[int], lengths: Lengths) -> list[int]:
    return [
        min(size, lengths.get(join_path(group, dim), size))
        for dim, size in zip(dims, shape, strict=True)
    ]


def _of_array(path: str, array: ArrayPlan, lengths: Lengths) -> object:
    entry, layout = array.fit.entry, array.fit.entry.layout
    shape = _cut(path.rpartition("/")[0], layout.dims, entry.shape, lengths)
    if array.values is not None:
        # The chunks of computed values follow from their number, and the units of times from all.
        values = array.values[:, *map(slice, shape)].tolist() if layout.time_axis is None else None
        return path, layout.dtype, layout.dims, shape, array.attrs, values
    # A file's chunk may reach past the array's end, and no longer fits when the array grows.
    sides = zip(layout.chunks, shape, entry.shape, strict=True)
    shape = [cut if chunk == 1 else whole for chunk, cut, whole in sides]
    pieces = [
        (p.variable.digest or p.file.content, p.layout and p.file.files, p.first, p.spans)
        for p in (array.fit.pieces if layout.time_axis is None else ())
    ]
    return path, layout, entry.coding, shape, array.attrs, pieces


def outline_of(plan: Plan, options: Options, lengths: Lengths | None = None) -> int:
    """With `lengths`, it leaves out the leads, members and levels that come after those."""
    lengths = lengths or {}
    arrays = [_of_array(path, array, lengths) for path, array in plan.arrays.items()]
    groups = [
        (
            (path, group.axis and group.axis.tick_ns),
            [
                (name, v.role, v.is_side, v.dims, _cut(path, v.dims, v.shape, lengths), v.time_axis)
                for name, v in group.variables.items()
            ],
            [
                (v.presence and v.presence.dims, v.periods and v.periods.statistic)
                for v in group.variables.values()
            ],
        )
        for path, group in plan.groups.items()
    ]
    rest = plan.group_attrs, plan.notes, list(plan.problems), plan.grib_namings, plan.premises
    decided = [arrays, groups, rest, plan.is_provisional, options.for_planning()]
    return signature(msgspec.json.encode(decided))
