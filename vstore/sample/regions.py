"""Regions, which may reach across the seam of a global grid, and reading them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from vstore.read.archive import Archive, Read, Region
from vstore.read.blocks import Span
from vstore.read.geography import located_grid
from vstore.sample.epochs import Workspace
from vstore.schema.values import Array
from vstore.stats.scaling import Scaling

type Spans = Mapping[str, Span]


def spans_of(group: Archive, names: Sequence[str], region: Region | None) -> dict[str, Span]:
    """A checked region. Along the seam's dimension, `slice(-2, 3)` is two cells and then three."""
    if not isinstance(region, Mapping):
        return group.spans(names, region)
    crossing = {
        dim: (int(part.start), int(part.stop))
        for dim, part in region.items()
        if _crosses_seam(group, names, dim, part)
    }
    return (
        group.spans(names, {d: part for d, part in region.items() if d not in crossing}) | crossing
    )


def _crosses_seam(group: Archive, names: Sequence[str], dim: str, part: object) -> bool:
    if not isinstance(part, slice) or part.step not in (None, 1):
        return False
    if not all(isinstance(end, int | np.integer) for end in (part.start, part.stop)):
        return False
    name = next((name for name in names if dim in group.variables[name].dims), None)
    if name is None or not part.start < 0 < part.stop:
        return False
    grid = located_grid(group, name)
    return grid is not None and grid.seam == dim and part.stop - part.start < grid.sizes[dim]


def unwrapped(group: Archive, names: Iterable[str], spans: Spans) -> dict[str, Span]:
    """Plain spans of the same lengths, for estimating costs."""
    whole = group.spans(names, None)
    return {d: spans[d] if spans[d][0] >= 0 else (0, spans[d][1] - spans[d][0]) for d in whole}


class RegionRead:
    """Steps of one variable: one plain read, or one on each side of the seam."""

    def __init__(
        self, group: Archive, name: str, steps: Sequence[int] | Array, spans: Spans
    ) -> None:
        variable = group.variables[name]
        self.shape = (len(steps), *group.shape(name, spans))
        self._parts: list[tuple[Read, Any]] = [(Read(group, name, steps, spans), ...)]
        for axis, (dim, size) in enumerate(zip(variable.dims, variable.shape, strict=True), 1):
            start, stop = spans[dim]
            if start < 0 or stop > size:
                first = start % size
                ahead = min(size - first, stop - start)
                sides = [(first, first + ahead, 0), (0, stop - start - ahead, ahead)]
                self._parts = [
                    (
                        Read(group, name, steps, {**spans, dim: (low, high)}),
                        (*[slice(None)] * axis, slice(at, at + high - low)),
                    )
                    for low, high, at in sides
                    if high > low
                ]

    @property
    def reads(self) -> list[Read]:
        return [read for read, _ in self._parts]

    def into(self, out: Array) -> list[tuple[Read, Array]]:
        """What `Workspace.fill` takes, for an array of `shape`."""
        return [(read, out[place]) for read, place in self._parts]


def fill_scaled(
    space: Workspace, outs: Iterable[tuple[RegionRead, Array, Scaling | None]], group: Archive
) -> None:
    """Read into arrays, and normalise those that have a scaling."""
    targets, scaled = [], []
    for region, out, scaling in outs:
        values = out
        if scaling is not None:
            # Narrowing must wait until the mean is taken off.
            dtype = working_dtype(group, region.reads[0].name, out.dtype)
            values = out if dtype == out.dtype else space.scratch(out.shape, dtype)
            scaled.append((scaling, values, out))
        targets += region.into(values)
    space.fill(targets)
    for scaling, values, out in scaled:
        scaling.apply(values, out)


def working_dtype(group: Archive, name: str, served: np.dtype[Any]) -> np.dtype[Any]:
    """The floats to compute in before a variable is served."""
    entries = group.snapshot.catalog.entries(group.variables[name])
    is_short = all(np.dtype(entry.layout.dtype).itemsize <= 2 for entry in entries)
    # Short integers lose nothing in the float32 that the reader was told to unpack to.
    own = group.served_dtype(name) if is_short else group.dtype(name)
    return np.result_type(own, served, "f4")
