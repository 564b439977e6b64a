"""The node that reads: neighbouring channels of one variable, as the store has them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from vstore.read.archive import Archive, Span
from vstore.read.channels import Channel
from vstore.read.plan import Request
from vstore.sample.regions import working_dtype
from vstore.sample.schedule import Extent
from vstore.sample.sources.base import Allocate, Plan, Query, Source, Tasks, blocks
from vstore.schema.values import Array


@dataclass(frozen=True)
class Reduction:
    method: str
    """One of "sum", "mean", "max" and "diff"."""
    over: Extent


class Stored(Source):
    """Reads a static field, a variable along valid time or the runs of a forecast."""

    def __init__(
        self,
        archive: Archive,
        channels: Sequence[Channel],
        spans: Mapping[str, Span],
        grid: tuple[str, ...],
        member_dim: str | None,
        valid: tuple[float, float] | None,
        reduction: Reduction | None,
    ) -> None:
        """`spans` is the box that the channels fill. `member_dim` is given if a member is drawn."""
        self.archive, self.channels, self.name = archive, channels, channels[0].variable
        self.valid, self.reduction = valid, reduction
        self.channel_count, self.dtype = (
            len(channels),
            working_dtype(archive, self.name, np.dtype("f4")),
        )
        variable = archive.variables[self.name]
        self.dims, self.is_timed = variable.dims, variable.time_axis is not None
        self.lead_dim = archive.dimensions(self.name).lead if self.is_timed else None
        self._sizes = dict(zip(variable.dims, variable.shape, strict=True))
        self._spans, self._grid = {dim: spans[dim] for dim in self.dims}, grid
        self._member_dim = member_dim if member_dim in self.dims else None

    def spans(self, member: int | None) -> dict[str, Span]:
        """The stream's region, narrowed to these channels and to a member that was drawn."""
        if member is None or self._member_dim is None:
            return self._spans
        return self._spans | {self._member_dim: (member, member + 1)}

    def steps_and_leads(self, fields: Array) -> tuple[Array, Array]:
        return np.divmod(fields, self._sizes[self.lead_dim] if self.lead_dim else 1)

    def plan(self, query: Query) -> Plan:
        if self.is_timed:
            fields = query.frames[self].fields[..., 0]
        else:
            fields = np.zeros((len(query.times), 1), np.int64)
        members = None if query.members is None else query.members[:, None]
        return self.plan_fields(fields, members, query.corners[:, None], query.sizes)

    def plan_fields(
        self, fields: Array, members: Array | None, corners: Array, sizes: Sequence[int]
    ) -> Plan:
        """For an output of (*fields.shape, channel, *grid). Members and corners broadcast."""
        request = self._request(fields, members, corners, sizes)
        lengths = dict(zip(self.dims, request.shape, strict=True))
        shape = (*fields.shape, self.channel_count, *(lengths.get(dim, 1) for dim in self._grid))
        order = [dim for dim in self.dims if dim not in self._grid]
        order += [dim for dim in self._grid if dim in lengths]
        axes = [*range(fields.ndim), *(fields.ndim + order.index(dim) for dim in self.dims)]

        def read_into(out: Array, _: Allocate) -> tuple[list[Array], Tasks]:
            view = out.reshape(*fields.shape, *map(lengths.__getitem__, order), copy=False)
            return [view.transpose(axes)], []

        def start(out: Array, allocate: Allocate) -> tuple[list[Array], Tasks]:
            if out.shape == shape and self.valid is None:
                return read_into(out, allocate)
            plan = Plan([request], read_into).then(self._finish, shape, self.dtype, in_place=True)
            return plan.start(out, allocate)

        return Plan([request], start)

    def _request(
        self, fields: Array, members: Array | None, corners: Array, sizes: Sequence[int]
    ) -> Request:
        starts = np.empty(
            (*(fields.shape if self.lead_dim else corners.shape[:-1]), len(self.dims)), np.int64
        )
        shape = []
        for axis, (dim, (start, stop)) in enumerate(self._spans.items()):
            if dim in self._grid:
                at = self._grid.index(dim)
                starts[..., axis], size = corners[..., at], sizes[at]
            elif dim == self.lead_dim:
                (fields, starts[..., axis]), size = self.steps_and_leads(fields), 1
            elif dim == self._member_dim and members is not None:
                starts[..., axis], size = members, 1
            else:
                starts[..., axis], size = start, stop - start
            shape.append(size)
        return Request(self.name, fields, starts, tuple(shape))

    def _finish(self, values: Array, out: Array) -> None:
        """Mask the values, and repeat them over the frames or dimensions that they lack."""
        low, high = self.valid or (-math.inf, math.inf)
        with np.errstate(over="ignore"):
            for block in map(values.__getitem__, blocks(values.shape) if self.valid else ()):
                np.copyto(block, np.nan, where=(block < low) | (block > high))
        if values is not out:
            out[...] = values
