"""`Stream`: some channels of one store, at some times around a sample's anchor."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from vstore.errors import UsageError, counted, printable
from vstore.read.archive import Archive, Span, whole_number
from vstore.read.channels import Channel, labels_of
from vstore.read.geography import coordinate_of
from vstore.read.plan import Request
from vstore.sample.regions import Spans, unwrapped
from vstore.sample.sources.base import Allocate, Plan, Query
from vstore.sample.sources.derive import Derive
from vstore.sample.sources.pointwise import denormalize, untransform
from vstore.sample.sources.stored import Stored
from vstore.sample.streams import offsets
from vstore.sample.streams.chain import Chain
from vstore.sample.streams.errors import listed, naming
from vstore.sample.streams.grid import Coordinate, StreamGrid
from vstore.sample.streams.selection import DerivedChannel, holder_of, inputs_of
from vstore.sample.streams.spec import StreamSpec
from vstore.sample.streams.statistics import stream_statistics
from vstore.sample.streams.timing import Timing
from vstore.schema import dates
from vstore.schema.values import Array, Attrs

_OF_STORED_VALUES = ("cell_methods", "valid_range", "valid_min", "valid_max", "actual_range")
"""Attributes that a reduction makes untrue."""


class Input(NamedTuple):
    """Neighbouring channels of one variable or formula."""

    name: str
    channels: slice
    stored: Stored | None
    """The node that reads them, unless they are derived or regridded."""
    nodes: tuple[Stored, ...]
    """All nodes that read for them."""
    follows_masks: bool
    """Whether the cells that they lack follow from those that the stored fields lack."""


@dataclass(frozen=True, eq=False)
class StreamPlan:
    """A stream's share of a batch. Times are microseconds, as (item, frame)."""

    plan: Plan
    has_steps: bool
    times: Array
    leads: Array | None

    @property
    def requests(self) -> list[Request]:
        return list(self.plan.requests)

    def start(
        self, out: Array, allocate: Allocate = np.empty
    ) -> tuple[list[Array], Callable[[], None]]:
        """The arrays to read the requests into, and what to call then to complete `out`."""
        targets, tasks = self.plan.start(out if self.has_steps else out[:, None], allocate)

        def finish() -> None:
            for task in tasks:
                task()

        return targets, finish


class Stream:
    """Some channels of one store, at some times around a sample's anchor.

    `Reader.stream` makes one, and `vstore.samples` joins streams into samples.

    Examples
    --------
    >>> vstore.Reader("radklim.icechunk").stream(["RR", "lat"], at=["-1h", "0h"])
    <vstore Stream: 2 frames (-1h, 0h) of RR, lat on y=220, x=180>
    """

    def __init__(self, archive: Archive, spec: StreamSpec, normalize: Any = None) -> None:
        """`normalize` is the reader's, for the channels of which the spec says nothing."""
        self._chain = chain = Chain(archive, spec, normalize)
        self.archive, self.spec, self._unscaled = (
            archive,
            chain.resolved_spec,
            chain.options.unscaled,
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("archive", "spec", "_unscaled")}

    @cached_property
    def _chain(self) -> Chain:
        """After unpickling, the nodes are built again from the spec."""
        return Chain(self.archive, self.spec, None)

    @property
    def channels(self) -> list[str]:
        """The name of each channel, in order.

        Returns
        -------
        list of str

        Examples
        --------
        >>> vstore.Reader("radklim.icechunk").stream(["RR", "cos_local_time"]).channels
        ['RR', 'cos_local_time']
        """
        return [channel.name for channel in self.channel_info]

    def stats(
        self,
        start: dates.Instant | None = None,
        end: dates.Instant | None = None,
        frames: int | None = None,
    ) -> dict[str, tuple[float, float]]:
        """Read the stream's values as they are before `normalize`, over its whole region.

        Each frame counts once, whatever `at` is. For forecasts, those are all leads of the runs
        that start in the period.

        Parameters
        ----------
        start, end
            The frames whose stamps lie in [start, end) are read; by default, all.
        frames
            Read at most this many frames of each variable, spread evenly.

        Returns
        -------
        dict
            The mean and the standard deviation of each channel's finite values, as `normalize`
            takes them.

        Examples
        --------
        >>> reader = vstore.Reader("radklim.icechunk")
        >>> statistics = reader.stream("RR", transform="log1p").stats(end="2010-01-08", frames=24)
        >>> list(statistics)
        ['RR']
        >>> stream = reader.stream("RR", transform="log1p", normalize=statistics)
        """
        with naming(f"of {listed(self.channels)}"):
            frames = None if frames is None else whole_number(frames, "frames", 1)
            period = self.archive.axis.microseconds(np.array(self.archive.period(start, end)))
            return stream_statistics(self._chain, period.tolist(), frames)

    def __repr__(self) -> str:
        return printable(f"<vstore Stream: {self.describe(self.grid.lengths)}>")

    # What follows serves `vstore.samples`, and is no part of the public interface.

    @property
    def grid(self) -> StreamGrid:
        return self._chain.selection.grid

    @property
    def timing(self) -> Timing:
        return self._chain.timing

    @property
    def crop(self) -> dict[str, int]:
        return self._chain.crop

    @property
    def has_steps(self) -> bool:
        return self.spec.at is not None

    def replace(self, **changes: Any) -> "Stream":
        stream = Stream(self.archive, replace(self.spec, **changes))
        stream._unscaled = self._unscaled
        return stream

    def require_statistics(self) -> None:
        """Refuse to serve values that were to be normalised, and cannot be."""
        if self._unscaled:
            raise UsageError(self._unscaled)

    def describe(self, sizes: Mapping[str, int] | None = None) -> str:
        spec, text = self.spec, listed(self.channels)
        if spec.at is not None:
            text = f"{counted(len(spec.at), 'frame')} ({spec.at}) of {text}"
        if self.grid.dims and sizes:
            text += f" on {', '.join(f'{dim}={sizes[dim]}' for dim in self.grid.dims)}"
        for reduction in filter(None, dict.fromkeys(node.reduction for node in self.timing.timed)):
            text += f", {reduction.method} over {offsets.describe_extent(reduction.over)}"
        if methods := list(filter(None, dict.fromkeys(b.method for b in self._chain.branches))):
            text += f", method={' and '.join(methods)}"
        if self._chain.factor > 1:
            text += f", coarsen={spec.coarsen}"
        if spec.match != "exact":
            text += f", match={spec.match}"
        if spec.delay:
            text += f", delay={offsets.describe(spec.delay)}"
        return text

    @property
    def channel_info(self) -> list[Channel]:
        return self._chain.selection.channels

    def attrs(self, channel: Channel) -> Attrs:
        """Those that are true of a channel's physical values."""
        if isinstance(channel, DerivedChannel):
            return {"long_name": (self.spec.derive or {})[channel.variable]}
        if channel.variable not in self.archive.variables:
            return {"units": "1"}
        attrs = self.archive.variables[channel.variable].attrs
        dropped = (
            "coordinates",
            "grid_mapping",
            *(_OF_STORED_VALUES if self._chain.options.reduction(channel) else ()),
        )
        return {key: value for key, value in attrs.items() if key not in dropped}

    def labels(self, channel: Channel) -> dict[str, Coordinate]:
        """A channel's level and member, as scalar coordinates by dimension."""
        labels = {}
        for dim, at in channel.place:
            values, variable = coordinate_of(self.archive, dim), self.archive.variables.get(dim)
            text = labels_of(self.archive, holder_of(channel), dim)[at]
            value = values[at] if values is not None else text if variable else at
            labels[dim] = Coordinate((), np.asarray(value), variable.attrs if variable else {})
        return labels

    def coordinates(self, cells: Spans) -> dict[str, Coordinate]:
        """Of the values that are served for a box of the grid."""
        return self.grid.coordinates(cells, self._chain.factor)

    @property
    def members(self) -> Sequence[int | None]:
        """The indices that may be drawn in the dimension of members."""
        return self.timing.members

    @cached_property
    def member_labels(self) -> tuple[str, ...]:
        """Streams with equal labels are of one ensemble. Empty if no member is drawn."""
        selection = self._chain.selection
        if not selection.draws_member:
            return ()
        holder, dim = str(selection.member_holder), str(selection.member_dim)
        return labels_of(self.archive, holder, dim)[slice(*selection.spans[dim])]

    @cached_property
    def member_numbers(self) -> Array:
        """Members that have names count by their indices."""
        try:
            return np.array([int(label) for label in self.member_labels], np.int64)
        except ValueError:
            return np.array(self.members, np.int64)

    def available(self, anchors: Array) -> Array:
        return self.timing.available(anchors)

    def extent(self, anchors: Array) -> tuple[Array, Array]:
        return self.timing.extent(anchors)

    def frame_extents(self, anchors: Array) -> tuple[Array, Array]:
        return self.timing.frame_extents(anchors)

    def why_lacking(self) -> str | None:
        return self.timing.why_lacking()

    @cached_property
    def inputs(self) -> list[Input]:
        """All channels but the forcings."""
        inputs, at = [], 0
        for channels, source, method in self._chain.branches:
            first, own = channels[0], slice(at, at := at + len(channels))
            if any(channel.variable in self.archive.variables for channel in inputs_of(first)):
                nodes = tuple(node for node in source.walk() if isinstance(node, Stored))
                follows = all(
                    n.formula.keeps_finite for n in source.walk() if isinstance(n, Derive)
                )
                is_computed = method or isinstance(first, DerivedChannel)
                inputs.append(
                    Input(first.variable, own, None if is_computed else nodes[0], nodes, follows)
                )
        return inputs

    def fields(self, stored: Stored, anchors: Array, member: int | None) -> tuple[Array, Array]:
        """The numbers and the weights of the fields that a node reads, as (anchor, frame, term)."""
        timing = self.timing
        if not stored.is_timed:
            return np.zeros((len(anchors), 1, 1), np.int64), np.ones((len(anchors), 1, 1))
        if member not in timing.finders:
            shape = len(anchors), len(timing.at), 1
            return np.zeros(shape, np.int64), np.ones(shape)
        finder = timing.finders[member][timing.timed.index(stored)]
        frames = finder.frames(anchors[:, None], timing.wanted(anchors))
        return frames.fields, frames.weights

    def footprints(self, anchor: int, cells: Spans) -> list[tuple[str, dict[str, Span], int, int]]:
        """For each variable along time: the box that it reads, and its first and last step."""
        timing, axis = self.timing, self.archive.axis.in_microseconds
        # A run is one step, whichever of its leads are read.
        times = (
            np.array([anchor]) if timing.leads is not None else timing.wanted(np.array([anchor]))
        )
        steps, footprints = axis.steps_before(times.ravel() + 1), []
        cells = self._chain.stored_cells(cells)
        for node in timing.timed:
            spans = unwrapped(self.archive, [node.name], {**node.spans(self.members[0]), **cells})
            earlier = timing.fields_per_frame(node) - 1 if timing.leads is None else 0
            footprints.append((node.name, spans, int(steps.min()) - earlier, int(steps.max())))
        return footprints

    def shape(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        """Of one item with a box of these sizes: (step, channel, *grid), or without the steps."""
        if self._chain.factor > 1:
            with naming(f"of {listed(self.channels)}"):
                self._chain.require_coarsenable(sizes)
        grid = (sizes[dim] // self._chain.factor for dim in self.grid.dims)
        return *([] if self.spec.at is None else [len(self.spec.at)]), len(self.channel_info), *grid

    def nbytes(self, sizes: Mapping[str, int]) -> int:
        """About the memory that one item takes while it is made."""
        chain, timing = self._chain, self.timing
        box = [sizes[dim] for dim in self.grid.dims]
        is_direct = not (self.spec.onto or self.spec.derive or chain.factor > 1)
        read = [node for node in timing.timed if node.reduction or not is_direct]
        fields = sum(node.channel_count * timing.fields_per_frame(node) for node in read)
        frames = len(timing.at) if not is_direct else 1
        served = len(timing.at) * len(self.channel_info) * math.prod(box)
        return 4 * (served + frames * fields * chain.source_cells(box))

    def _query(
        self, anchors: Array, corners: Array, sizes: Mapping[str, int], members: Array | None
    ) -> Query:
        timing, box = self.timing, tuple(sizes[dim] for dim in self.grid.dims)
        if members is not None and (first := self.members[0]) is not None:
            members = members + first
        else:
            members = None
        wanted = timing.wanted(anchors)
        frames = timing.frames(anchors, wanted, members)
        times = frames[timing.timed[0]].times if timing.timed else wanted
        return Query(times, frames, members, corners, box)

    def plan(
        self, anchors: Array, corners: Array, sizes: Mapping[str, int], members: Array | None = None
    ) -> StreamPlan:
        """`corners` are (item, grid dimension), and `members` are places in `self.members`."""
        query, timing = self._query(anchors, corners, sizes, members), self.timing
        leads = (
            None if timing.leads is None else query.times - query.frames[timing.timed[0]].run_starts
        )
        return StreamPlan(self._chain.source.plan(query), self.has_steps, query.times, leads)

    def read(
        self,
        anchors: Array,
        corners: Array,
        sizes: Mapping[str, int],
        members: Array | None = None,
        *,
        physical: bool = False,
    ) -> Array:
        """As (item, frame, channel, *grid). `physical` values are those before `coarsen`."""
        chain, query = self._chain, self._query(anchors, corners, sizes, members)
        source = chain.physical(chain.branches) if physical else chain.source
        return source.plan(query).run(self.archive, source.shape(query), np.dtype("f4"))

    def denormalize(self, values: Any) -> Any:
        """For an array or a tensor that ends in (channel, *grid)."""
        dims, options, channels = self.grid.dims, self._chain.options, self.channel_info
        values = values if hasattr(values, "new_tensor") else np.asanyarray(values)
        if values.ndim <= len(dims) or values.shape[-1 - len(dims)] != len(channels):
            raise UsageError(
                f"Its values end in ({', '.join(['channel', *dims])}) with "
                f"{counted(len(channels), 'channel')}, but these are {tuple(values.shape)}."
            )
        found = [options.statistics[channel] or (0, 1) for channel in channels]
        mean, std = np.array(found, "f8").T.reshape(2, -1, *[1] * len(dims))
        values, at = denormalize(values, mean, std), 0
        for transform, alike in itertools.groupby(channels, lambda c: options.of("transform", c)):
            own = (..., slice(at, at := at + len(list(alike))), *[slice(None)] * len(dims))
            if transform:
                values[own] = untransform(values[own], transform)
        return values
