"""What all nodes share: the query that they answer, and the plan with which they answer it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from vstore.read.archive import Archive
from vstore.read.plan import Request
from vstore.schema.values import Array

type Allocate = Callable[[Sequence[int], np.dtype[Any]], Array]
type Tasks = list[Callable[[], None]]

_BLOCK_CELLS = 1 << 17
"""So many floats stay in a core's own cache from one operation to the next."""


class Frames(NamedTuple):
    """The stored fields that make each frame of a batch. Times are microseconds.

    A field is numbered by its step in the store or, in forecasts, by step * leads + lead.
    """

    times: Array
    """As (item, frame)."""
    run_starts: Array | int
    """What leads count from; 0 along valid time."""
    fields: Array
    """As (item, frame, term), padded with -1. Only a reduction has several terms."""
    weights: Array
    """The factor of each term, and 0 for the padding."""


@dataclass(frozen=True, eq=False)
class Query:
    """The items of a batch: when and where each one is."""

    times: Array
    """As (item, frame), in microseconds."""
    frames: Mapping["Source", Frames]
    """For each node that reads a variable along time."""
    members: Array | None
    """Each item's index in the dimension of members, if one is drawn."""
    corners: Array
    """As (item, grid dimension). A box may reach across the seam."""
    sizes: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Plan:
    """What a node reads, and how it then fills an array of (item, frame, channel, *grid)."""

    requests: Sequence[Request]
    start: Callable[[Array, Allocate], tuple[list[Array], Tasks]]
    """Takes that array. Returns one array for each request, and what to do once they are read."""

    def then(
        self,
        operation: Callable[[Array, Array], None],
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        *,
        in_place: bool = False,
    ) -> "Plan":
        """Let this plan fill `values` of `shape`, and then call `operation(values, out)`.

        The values have at least the precision of `dtype`. With `in_place`, they are `out` itself
        where that has their shape and type.
        """

        def start(out: Array, allocate: Allocate) -> tuple[list[Array], Tasks]:
            wide = np.promote_types(dtype, out.dtype)
            fits = in_place and (shape, wide) == (out.shape, out.dtype)
            values = out if fits else allocate(shape, wide)
            targets, tasks = self.start(values, allocate)
            return targets, [*tasks, partial(operation, values, out)]

        return Plan(self.requests, start)

    def run(
        self, archive: Archive, shape: Sequence[int], dtype: np.dtype[Any], *, keep: bool = True
    ) -> Array:
        """Read and compute at once, into a new array. `keep` lets the cache take the chunks."""
        allocate = archive.executor.buffers.empty
        out = allocate(shape, dtype)
        targets, tasks = self.start(out, allocate)
        if targets:
            archive.executor.run(archive.plan(self.requests), targets, keep=keep)
        for task in tasks:
            task()
        return out


class Source(ABC):
    """Gives some channels for the items of a query."""

    channel_count: int
    dtype: np.dtype[Any]
    """The floats that keep its precision while further operations follow."""
    children: Sequence["Source"] = ()

    @abstractmethod
    def plan(self, query: Query) -> Plan:
        """Reads no field, and may be called from any thread."""

    def shape(self, query: Query) -> tuple[int, ...]:
        return *query.times.shape, self.channel_count, *self.served_sizes(query.sizes)

    def served_sizes(self, sizes: tuple[int, ...]) -> tuple[int, ...]:
        """Those of the values for a box. They are smaller only above a coarsening."""
        return self.children[0].served_sizes(sizes) if self.children else sizes

    def walk(self) -> Iterator["Source"]:
        """This node and all below it, in the order of their channels."""
        yield self
        for child in self.children:
            yield from child.walk()


class Stack(Source):
    """The channels of several nodes, one after the other."""

    def __init__(self, children: Sequence[Source]) -> None:
        self.children = children
        self.channel_count = sum(child.channel_count for child in children)
        self.dtype = np.result_type(*{child.dtype for child in children})

    def plan(self, query: Query) -> Plan:
        plans = [child.plan(query) for child in self.children]

        def start(out: Array, allocate: Allocate) -> tuple[list[Array], Tasks]:
            targets, tasks, at = [], [], 0
            for child, plan in zip(self.children, plans, strict=True):
                own_targets, own_tasks = plan.start(
                    out[:, :, at : at + child.channel_count], allocate
                )
                targets += own_targets
                tasks += own_tasks
                at += child.channel_count
            return targets, tasks

        return Plan([request for plan in plans for request in plan.requests], start)


def stack(sources: Sequence[Source]) -> Source:
    return sources[0] if len(sources) == 1 else Stack(sources)


def blocks(shape: Sequence[int]) -> Iterator[tuple[Any, ...]]:
    """Indices that cut an array into cache-sized blocks: some integers, and then one slice."""
    if not shape:
        yield (...,)
        return
    axis = next(a for a in range(len(shape)) if math.prod(shape[a + 1 :]) <= _BLOCK_CELLS)
    length = _BLOCK_CELLS // max(1, math.prod(shape[axis + 1 :]))
    for index in np.ndindex(*shape[:axis]):
        for start in range(0, shape[axis], length):
            yield *index, slice(start, start + length)
