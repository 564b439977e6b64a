"""Which instants make samples, and which members they may have. Times are microseconds."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from vstore.errors import UsageError, counted, printable
from vstore.sample.samplers.base import Anchors
from vstore.sample.samplers.draws import Draws
from vstore.sample.schedule import MOST_ITEMS, Extent, Schedule
from vstore.sample.selection import FOREVER, Split, TimeFilter, closed
from vstore.sample.sets import choices
from vstore.sample.sets.choices import Extents
from vstore.sample.sets.spec import Spec
from vstore.sample.streams import offsets
from vstore.sample.streams.errors import naming
from vstore.sample.streams.offsets import NEVER, Move, Offsets
from vstore.sample.streams.stream import Stream
from vstore.sample.streams.timing import Timing
from vstore.schema.values import Array

type Streams = Mapping[str, Stream]

_AT_ONCE = 1 << 15
_ALWAYS_ALLOWED, _MOST_A_STAMP = 5_000_000, 100
"""Beyond both, so many candidates come from a slip of the unit, and would take gigabytes."""
_ONE_STEP = Extent(1, in_steps=True)


def _blocks(count: int) -> Iterator[slice]:
    """Temporaries for millions of anchors would cost more than the arithmetic."""
    return (slice(at, at + _AT_ONCE) for at in range(0, count, _AT_ONCE))


def _between(times: Array, spec: Spec) -> Array:
    return times[slice(*np.searchsorted(times, closed((spec.start, spec.end))))]


def _evenly(every: int, phase: int, extent: tuple[int, int], spec: Spec, stamps: int) -> Array:
    """The times `phase + i * every` from the first to the last of `extent`."""
    low, high = closed((spec.start, spec.end))
    low = max(low, extent[0])
    times = range(low + (phase - low) % every, min(high, extent[1] + 1), every)
    if len(times) > min(MOST_ITEMS, max(_ALWAYS_ALLOWED, _MOST_A_STAMP * stamps)):
        raise UsageError(
            f"every={offsets.describe(every)} would make {len(times):,} samples of "
            f"{counted(stamps, 'stamp')}. Choose a longer one, or less time."
        )
    return np.arange(times.start, times.stop, times.step)


def _on_steps(first: Timing, start: int, every: Extent, lead_in: Extent | None) -> Array:
    axis = first.steps_axis
    schedule = Schedule(_ONE_STEP, every, start, axis.span[1])
    positions, _ = schedule.positions(axis, schedule.begins(axis))
    if not every.in_steps:
        positions = positions[np.diff(positions, prepend=-1) > 0]
    move = None
    if lead_in is not None:
        move = first.resolved(Offsets((Move((lead_in.amount,), lead_in.in_steps),)))
    for block in _blocks(len(positions)):
        times = axis.ticks_at(positions[block])
        positions[block] = times if move is None else move.apply(times, axis)[:, 0]
    return positions[: np.count_nonzero(positions > NEVER // 2)]


def _candidates(first: Timing, spec: Spec) -> Array:
    stamps, every = first.stamps.axis.in_microseconds.ticks, spec.every
    start = int(stamps[0]) if spec.start is None else spec.start
    if every is None:
        return _between(stamps, spec)
    if every.in_steps or spec.lead_in is not None:
        return _between(_on_steps(first, start, every, spec.lead_in), spec)
    earliest, latest = first.anchor_range
    return _evenly(every.amount, start, (max(start, earliest), latest), spec, len(stamps))


def _continued(candidates: Array, first: Timing, read: Timing, spec: Spec) -> Array:
    """A first stream that is not read keeps its cycle going where its own store has no stamps."""
    axis, every = first.stamps.axis.in_microseconds, spec.every or _ONE_STEP
    stamps = read.stamps.axis.in_microseconds.ticks
    phase = int(axis.ticks[0]) if spec.start is None else spec.start
    if not every.in_steps:
        more = _evenly(every.amount, phase, read.anchor_range, spec, len(stamps))
    elif cadence := offsets.steady_cadence(axis):
        phase += (int(axis.ticks[0]) - phase) % cadence
        more = _evenly(every.amount * cadence, phase, read.anchor_range, spec, len(stamps))
    else:
        more = _candidates(read, spec)
        if read.stamps is not first.stamps:
            more = more[(more < axis.span[0]) | (more > axis.ticks[-1] + axis.wobble)]
    return choices.distinct(np.concatenate([candidates, more]))


def ensembles_of(streams: Streams) -> list[list[str]]:
    """Streams whose members have the same labels get the same member in each sample."""
    by_labels: dict[tuple[str, ...], list[str]] = {}
    for name, stream in streams.items():
        if stream.member_labels:
            by_labels.setdefault(stream.member_labels, []).append(name)
    return list(by_labels.values())


def first_member(stream: Stream) -> Any:
    return stream.members[0]


def _available(streams: Streams, names: list[str], anchors: Array) -> Array:
    """The members that have all frames in every stream of an ensemble, as (anchor, member)."""
    times, inverse = np.unique(anchors, return_inverse=True)
    available: Array = np.all([streams[name].available(times) for name in names], axis=0)
    return np.asarray(available.T[inverse])


def draw_members(streams: Streams, anchors: Anchors, draws: Draws) -> dict[str, Array]:
    """For each stream with members, their places in `Stream.members`."""
    members = {name: own - first_member(streams[name]) for name, own in anchors.members.items()}
    ensembles = {min(names): names for names in ensembles_of(streams) if names[0] not in members}
    for key in draws.ordered(ensembles):
        counts = _available(streams, ensembles[key], anchors.times).cumsum(axis=1)
        drawn = (counts > draws.integers(counts[:, -1])[:, None]).argmax(axis=1)
        members |= dict.fromkeys(ensembles[key], drawn)
    return members


def _extents(streams: Streams, anchors: Anchors) -> Extents:
    """The first and the last time that each anchor may read; its own if no stream has time."""
    times, timed = anchors.times, {name: s for name, s in streams.items() if s.has_steps}
    if not timed:
        return times, times
    first, last = np.full(len(times), FOREVER), np.full(len(times), -FOREVER)
    for block in _blocks(len(times)):
        own = choices.distinct(times[block])
        is_plain = np.array_equal(own, times[block])
        rows = slice(None) if is_plain else np.searchsorted(own, times[block])
        for stream in timed.values():
            low, high = stream.extent(own)
            held = stream.available(own) if stream.member_labels else True
            low = low.min(axis=0, where=held, initial=FOREVER)
            high = high.max(axis=0, where=held, initial=-FOREVER)
            np.minimum(first[block], low[rows], out=first[block])
            np.maximum(last[block], high[rows], out=last[block])
    return first, last


def accepted(streams: Streams, anchors: Anchors, step: TimeFilter, calendar: str) -> Array:
    """Which anchors pass a filter. `streams` are those that are read."""
    times = anchors.times
    if isinstance(step, Split):
        start, end = closed((step.start, step.end))
        chosen = (times >= start) & (times < end)
        first, last = _extents(streams, anchors[chosen])
        chosen[chosen] = (first >= start) & (last < end)
        return np.asarray(chosen)
    chosen = choices.by_anchor(step, times)
    if (step.years, step.months, step.periods) != (None, None, None):
        left = anchors[chosen]

        def frame_extents(rows: Array) -> Extents:
            found = [s.frame_extents(left.times[rows]) for s in streams.values() if s.has_steps]
            first, last = (np.concatenate(ends, axis=1) for ends in zip(*found, strict=True))
            return first, last

        chosen[chosen] = choices.by_frames(step, _extents(streams, left), frame_extents, calendar)
    return chosen


@dataclass(frozen=True, eq=False)
class Complete:
    """The candidates for which every stream has all its frames, and what became of the others."""

    anchors: Anchors
    candidate_count: int
    ruled_out: dict[str, int]

    @classmethod
    def find(cls, streams: Streams, spec: Spec) -> "Complete":
        read = {name: stream for name, stream in streams.items() if name not in spec.without}
        timed = {name: stream for name, stream in read.items() if stream.has_steps}
        name, first = next(iter(streams.items()))
        with naming(repr(name)):
            candidates = _candidates(first.timing, spec)
            if name in spec.without and timed and spec.lead_in is None:
                stand_in = next(iter(timed.values())).timing
                candidates = _continued(candidates, first.timing, stand_in, spec)
        ruled_out, ensembles = dict.fromkeys(read, 0), ensembles_of(read)
        is_served = np.ones(len(candidates), bool)
        for block in _blocks(len(candidates)):
            available = {}
            for name, stream in timed.items():
                with naming(repr(name)):
                    available[name] = stream.available(candidates[block])
                has_frames = available[name].any(axis=0)
                ruled_out[name] += len(has_frames) - int(np.count_nonzero(has_frames))
                is_served[block] &= has_frames
            for names in ensembles:
                if shared := [available[name] for name in names if name in available]:
                    is_served[block] &= np.all(shared, axis=0).any(axis=0)
        anchors = Anchors(candidates[is_served], {})
        if spec.frames_within != (None, None):
            calendar = first.archive.axis.calendar
            anchors = anchors[accepted(read, anchors, Split(*spec.frames_within), calendar)]
        for names in sorted(ensembles, key=min):
            if len(anchors) and any(read[name].spec.member == "each" for name in names):
                rows, places = np.nonzero(_available(read, names, anchors.times))
                anchors = anchors[rows]
                anchors.members.update({n: places + first_member(read[n]) for n in sorted(names)})
        return cls(anchors, len(candidates), ruled_out)

    def nothing_left(self, streams: Streams) -> UsageError:
        name, first = next(iter(streams.items()))
        if not self.candidate_count:
            return UsageError(
                f"No sample is left: the stream {name!r}, which gives the candidates, covers "
                f"{first.timing.stamps.axis.describe_range()} and has none between start and end."
            )
        lines = [f"No sample is left of {counted(self.candidate_count, 'candidate')}."]
        for name, count in self.ruled_out.items():
            if count:
                stream = streams[name]
                asked = f"it asks for {stream.describe()}"
                lines.append(f"The stream {name!r} lacks a frame for {count:,}: {asked}.")
                lines += [
                    f"  {why}" for why in (stream.timing.holdings(), stream.why_lacking()) if why
                ]
        if any(self.ruled_out.values()):
            lines.append(
                "Ask for times that the variables have, or let match='previous' or 'nearest' take "
                "other stamps. With `every`, the candidates count from `start`."
            )
        else:
            lines.append("None has all its frames between start and end, and in the same member.")
        return UsageError(printable(*lines))
