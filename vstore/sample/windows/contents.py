"""Which variables and cells the steps of a window hold, and how they are read."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np

from vstore.errors import counted
from vstore.read.archive import Archive, require_memory
from vstore.sample.items import BatchPlan, Columns, Workspace
from vstore.sample.regions import Spans, working_dtype
from vstore.sample.sources.pointwise import normalize
from vstore.sample.stamps import stamps_of_any
from vstore.sample.windows import labelled
from vstore.schema.layout import nullable
from vstore.schema.timeaxis import TimeAxis
from vstore.schema.values import Array
from vstore.stats.stored import training_stats


class LevelStatistics(NamedTuple):
    """What normalises a variable. Both have its dimensions, of length 1 except for the levels."""

    mean: Array
    std: Array

    @classmethod
    def of(cls, archive: Archive, name: str, period: Any, spans: Spans) -> "LevelStatistics":
        """A constant level is not divided by zero, and one without values is left as it is."""
        stats, levels = training_stats(archive, name, period), archive.dimensions(name).levels
        stats, variable = stats.levels or stats, archive.variables[name]
        shape = [
            n if d in levels else 1 for d, n in zip(variable.dims, variable.shape, strict=True)
        ]
        cut = (*(slice(*spans[d]) if d in levels else slice(None) for d in variable.dims), ...)
        both = np.nan_to_num(stats.mean), np.where(stats.std > 0, stats.std, 1.0)
        return cls(*(np.reshape(numbers, shape)[cut] for numbers in both))


def _describe(axis: TimeAxis) -> str:
    steps, gaps = counted(len(axis), "step"), counted(len(axis.gaps()), "gap")
    return f"{axis.describe_range()}, {steps} ({axis.describe_cadence()}), {gaps}"


@dataclass(frozen=True, eq=False)
class Contents:
    """The variables and the region that each step of a window holds, and how to read them."""

    archive: Archive
    names: Sequence[str]
    spans: Spans
    statistics: Mapping[str, LevelStatistics]
    fills_gaps: bool = False

    def _number_dtype(self, name: str) -> np.dtype[Any]:
        dtype = self.archive.served_dtype(name)
        return nullable(dtype) if self.fills_gaps or name in self.statistics else dtype

    @cached_property
    def _decoded(self) -> dict[str, np.dtype[Any]]:
        """The variables that xarray decodes. Booleans are numbers where floats are called for."""
        found = {}
        for name in self.names:
            dtype = None if name in self.statistics else labelled.decoded_dtype(self.archive, name)
            if dtype is not None and (dtype.kind != "b" or self._number_dtype(name).kind != "f"):
                found[name] = dtype
        return found

    @cached_property
    def dtypes(self) -> dict[str, np.dtype[Any]]:
        return {name: self._number_dtype(name) for name in self.names} | self._decoded

    def sizes(self, name: str) -> dict[str, int]:
        """Of one step. Text has lost the dimension of its characters."""
        dims = self.archive.variables[name].dims
        if name in self._decoded:
            kept = labelled.dataset_of(self.archive, name).variables[name].dims
            dims = tuple(dim for dim in dims if dim in kept)
        return {dim: self.spans[dim][1] - self.spans[dim][0] for dim in dims}

    @cached_property
    def step_bytes(self) -> int:
        return sum(prod(self.sizes(n).values()) * self.dtypes[n].itemsize for n in self.names)

    def describe(self) -> Iterator[str]:
        """A line for the time axis, and one or two for each variable."""
        archive, time = self.archive, labelled.time_dim(self.archive)
        yield _describe(archive.axis)
        for name, dtype in self.dtypes.items():
            sizes = "".join(f", {dim}={size}" for dim, size in self.sizes(name).items())
            units = archive.variables[name].attrs.get("units", "") if dtype.kind in "iuf" else ""
            units = "normalised" if self.statistics else units
            yield f"{name}({time}{sizes}) {dtype} {units}".rstrip()
            if (own := stamps_of_any(archive, [name])).steps is not None:
                yield f"    only {_describe(own.axis)}"

    def require_room(self, steps: int) -> None:
        require_memory(steps * self.step_bytes, f"A window of {counted(steps, 'step')}")

    def plan(self, groups: Sequence[Array]) -> BatchPlan:
        """Each group has steps of the store as (window, step), with -1 for one that is lacking."""
        archive, numbers = self.archive, [name for name in self.names if name not in self._decoded]
        requests = [archive.request(n, steps, self.spans) for steps in groups for n in numbers]
        chunks = {archive: archive.plan(requests)} if requests else {}

        def assemble(space: Workspace) -> Columns:
            found: dict[str, list[Array]] = {name: [] for name in self.names}
            reads, normalized = [], []
            for request in requests:
                name, shape, dtype = request.name, request.out_shape, self.dtypes[request.name]
                out = (
                    space.scratch(shape, dtype) if groups[1:] else space.output(name, shape, dtype)
                )
                found[name].append(values := out)
                if name in self.statistics:
                    # Narrowing must wait until the mean is taken off.
                    if (wide := working_dtype(archive, name, dtype)) != dtype:
                        values = space.scratch(shape, wide)
                    normalized.append((values, self.statistics[name], out))
                reads.append(values)
            if chunks:
                space.read(archive, chunks[archive], reads)
            for values, (mean, std), out in normalized:
                normalize(values, mean, std, out)
            for name in self._decoded:
                found[name] = [labelled.read_decoded(archive, name, s, self.spans) for s in groups]
            if len(groups) == 1:
                return {name: arrays[0] for name, arrays in found.items()}
            return {name: [row for own in arrays for row in own] for name, arrays in found.items()}

        return BatchPlan(chunks, assemble)

    def read(self, steps: Array) -> dict[str, Array]:
        """The arrays of one window. A static variable has the one step 0."""
        self.require_room(len(steps))
        columns = self.plan([steps[None]]).assemble(Workspace())
        return {name: column[0] for name, column in columns.items()}
