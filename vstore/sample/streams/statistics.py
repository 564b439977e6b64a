"""The statistics of a stream's values, read in pieces that follow the chunks of the store."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from vstore.errors import UsageError
from vstore.processes.progress import tracked
from vstore.read.channels import Channel
from vstore.sample.sources.base import Query, Source
from vstore.sample.sources.forcing import Forcing, varies_in_time
from vstore.sample.sources.stored import Stored
from vstore.sample.streams.chain import Branch, Chain
from vstore.sample.streams.timing import Timing
from vstore.schema.values import Array
from vstore.stats.moments import Stats, joined, moments_of

_USUAL_CELLS = 1 << 22
_MOST_CELLS = 1 << 25
"""A piece holds whole chunks, so it may need more than the usual number."""


class _Frames(NamedTuple):
    anchors: Array
    times: Array
    members: Array
    """Indices of their dimension, or -1 if none is drawn."""

    def take(self, rows: Array) -> "_Frames":
        return _Frames(*(own[rows] for own in self))


class _Piece(NamedTuple):
    channels: Sequence[Channel]
    source: Source
    timing: Timing
    frames: _Frames
    box: Sequence[tuple[int, int]]
    """Start and size along each dimension of the grid."""


def stream_statistics(
    chain: Chain, period: Sequence[int], most: int | None
) -> dict[str, tuple[float, float]]:
    """Over the frames within a period of microseconds, or an even spread of at `most` so many."""
    pieces = [
        piece for own in _channel_groups(chain) for piece in _pieces(chain, own, period, most)
    ]
    moments: dict[Channel, list[Array]] = {channel: [] for channel in chain.selection.channels}
    for channels, source, timing, (anchors, times, members), box in tracked(
        pieces, len(pieces), "Reading"
    ):
        drawn = members if chain.selection.draws_member else None
        corners = np.tile(np.array([start for start, _ in box], np.int64), (len(times), 1))
        found = timing.frames(anchors, times[:, None], drawn)
        query = Query(times[:, None], found, drawn, corners, tuple(size for _, size in box))
        # Only a reduction comes back to a chunk, at the start of the next piece.
        keep = any(node.reduction for node in timing.timed)
        values = source.plan(query).run(chain.archive, source.shape(query), source.dtype, keep=keep)
        by_channel = joined(moments_of(values.reshape(len(times), len(channels), -1)))
        for channel, own in zip(channels, by_channel, strict=True):
            moments[channel].append(own)
    stats = {
        channel.name: Stats.from_moments(joined(np.stack(own))) for channel, own in moments.items()
    }
    return {name: (own.mean, own.std) for name, own in stats.items()}


def _stored(source: Source) -> list[Stored]:
    return [node for node in source.walk() if isinstance(node, Stored)]


def _chunk_sides(node: Stored) -> dict[str, int]:
    archive = node.archive
    layout = archive.snapshot.catalog.entries(archive.variables[node.name])[0].layout
    return dict(zip(layout.dims, layout.chunks, strict=True))


def _channel_groups(chain: Chain) -> Iterator[list[Channel]]:
    """Channels are read together where they share chunks, and only there."""
    for _, group in itertools.groupby(chain.branches, lambda branch: branch.channels[0].variable):
        branches = list(group)
        sides = {
            dim: side
            for node in _stored(branches[0].source)
            for dim, side in _chunk_sides(node).items()
        }
        by_chunk: dict[tuple[int, ...], list[Channel]] = {}
        for channel in (channel for branch in branches for channel in branch.channels):
            by_chunk.setdefault(tuple(at // sides[dim] for dim, at in channel.place), []).append(
                channel
            )
        yield from by_chunk.values()


def _pieces(
    chain: Chain, channels: Sequence[Channel], period: Sequence[int], most: int | None
) -> Iterator[_Piece]:
    branches = list(chain.branches_of(channels))
    source = chain.finished(branches, normalized=False)
    timing = Timing(chain.spec, chain.selection, source)
    frames = _every_frame(chain, source, timing, period)
    if not len(frames.times):
        raise UsageError(
            f"{channels[0].variable} has no whole frame in that period. Choose another."
        )
    if is_spread := most is not None and most < len(frames.times):
        frames = frames.take(
            np.linspace(0, len(frames.times) - 1, most or 1).round().astype(np.int64)
        )
    chunks = _chunk_numbers(chain, timing, frames)
    order = np.argsort(chunks, kind="stable")
    firsts = np.flatnonzero(np.diff(chunks[order], prepend=-1))
    terms = max(map(timing.fields_per_frame, timing.timed), default=1)
    # Frames that lie apart share none of the fields that they reduce.
    depth = len(channels) * (terms if is_spread else 1)
    longest = int(np.diff(firsts, append=len(order)).max())
    for box in _boxes(chain, branches[0], depth * (longest + terms - 1)):
        sizes = [size for _, size in box]
        cells = depth * max(
            math.prod(sizes), chain.source_cells(sizes) if branches[0].method else 1
        )
        length = max(1, (_MOST_CELLS if terms > 1 else _USUAL_CELLS) // cells)
        if branches[0].method and longest * cells > 8 * _MOST_CELLS:
            # A regridded field is not cut, so chunks of very many steps must be read repeatedly.
            length, firsts = max(1, 8 * _MOST_CELLS // cells), np.arange(len(order))
        cuts = firsts[np.flatnonzero(np.diff(firsts // length)) + 1]
        for rows in np.split(order, cuts):
            yield _Piece(channels, source, timing, frames.take(rows), box)


def _every_frame(chain: Chain, source: Source, timing: Timing, period: Sequence[int]) -> _Frames:
    """Each whole frame of the first variable once, for every member that may be drawn."""
    parts = [_Frames(*np.zeros((3, 0), np.int64))]
    for member, finders in timing.finders.items():
        if finders:
            anchors, times = finders[0].every_frame(*period)
            is_whole = np.all([finder.available(anchors, times) for finder in finders], axis=0)
            if timing.leads is not None and chain.spec.match != "exact":
                # Where a run lacks a lead, another would be taken for it, and count twice.
                is_whole &= finders[0].frames(anchors, times).times == times
            anchors, times = anchors[is_whole], times[is_whole]
        else:
            stamps = chain.timing.stamps.axis.in_microseconds.ticks
            varies = any(isinstance(n, Forcing) and varies_in_time(n.name) for n in source.walk())
            anchors = times = stamps[slice(*stamps.searchsorted(period))] if varies else stamps[:1]
        parts.append(_Frames(anchors, times, np.full(len(times), -1 if member is None else member)))
    return _Frames(*map(np.concatenate, zip(*parts, strict=True)))


def _chunk_numbers(chain: Chain, timing: Timing, frames: _Frames) -> Array:
    """Equal for frames whose last fields lie in the same chunks of the first variable."""
    if not timing.timed:
        return np.arange(len(frames.times))
    node, axis = timing.timed[0], chain.archive.axis.in_microseconds
    variable, sides = chain.archive.variables[node.name], _chunk_sides(node)
    finder = next(iter(timing.finders.values()))[0]
    stamps = finder.extents(frames.anchors, frames.times)[1]
    runs = stamps if timing.leads is None else frames.anchors - chain.spec.delay
    steps = np.minimum(axis.steps_before(runs), len(axis) - 1)
    starts = np.array([segment.start for segment in variable.segments])
    lengths = np.array(
        [e.layout.time_chunk for e in chain.archive.snapshot.catalog.entries(variable)]
    )
    segment = np.maximum(starts.searchsorted(steps, "right") - 1, 0)
    keys = [steps - (steps - starts[segment]) % lengths[segment]]
    if timing.leads is not None and node.lead_dim:
        keys.append(timing.leads.searchsorted(stamps - runs) // sides[node.lead_dim])
    if (member_dim := chain.selection.member_dim) in sides:
        keys.append(frames.members // sides[str(member_dim)])
    keys = [key - key.min() for key in keys]
    return np.asarray(np.ravel_multi_index(keys, [int(key.max()) + 1 for key in keys]))


def _boxes(chain: Chain, branch: Branch, depth: int) -> Iterator[tuple[tuple[int, int], ...]]:
    """The region, cut between chunks if `depth` fields of it would take too much memory."""
    grid, stored = chain.selection.grid, _stored(branch.source)
    lengths = chain.require_coarsenable(grid.lengths)
    sides = _chunk_sides(stored[0]) if stored and not branch.method else {}
    cells, along = depth * math.prod(lengths.values()), []
    for dim, (start, stop) in grid.region.items():
        cuts: Sequence[int] = ()
        if cells > _MOST_CELLS and dim in sides and not start % chain.factor:
            side = math.lcm(sides[dim], chain.factor)
            side *= max(1, _MOST_CELLS * lengths[dim] // cells // side)
            cuts = range(start - start % side + side, stop, side)
            cells = cells // lengths[dim] * min(side, lengths[dim])
        along.append([(a, b - a) for a, b in itertools.pairwise([start, *cuts, stop])])
    return itertools.product(*along)
