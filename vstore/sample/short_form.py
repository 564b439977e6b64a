"""`Reader.samples` as streams. The anchor is the last input."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vstore.errors import UsageError, counted
from vstore.read.archive import Archive, Region, whole_number
from vstore.sample.join import Join, require_joinable
from vstore.sample.schedule import Extent
from vstore.sample.spec import Spec
from vstore.sample.streams import offsets
from vstore.sample.streams.errors import listed
from vstore.sample.streams.offsets import MOST_FRAMES, Move, Offsets
from vstore.sample.streams.spec import StreamSpec
from vstore.sample.streams.stream import Stream
from vstore.schema import dates
from vstore.schema.timeaxis import TimeAxis

type Distance = int | dates.Duration


def _distance(given: Distance, name: str, axis: TimeAxis) -> Extent:
    extent = offsets.extent(given, name)
    cadences = [period.cadence for period in axis.periods if not period.months]
    if axis.is_regular and not extent.in_steps and all(extent.amount % c for c in cadences):
        raise UsageError(
            f"{name}={given!r} is no whole number of the data's steps ({axis.describe_cadence()}). "
            "Give a number of steps."
        )
    return extent


def _move(distance: Extent, multiples: range) -> Move:
    return Move(tuple(distance.amount * multiple for multiple in multiples), distance.in_steps)


def _retimed(stream: Stream, at: Offsets, lead_in: Offsets) -> Stream:
    timing = stream.timing
    if timing.leads is not None:
        # The run is the one that starts with the first input.
        delay = timing.resolved(lead_in).apply(np.zeros(1, np.int64), None).item()
        return stream.replace(at=at, delay=delay)
    if wobble := timing.steps_axis.wobble:
        return stream.replace(at=at, match="nearest", tolerance=wobble)
    return stream.replace(at=at)


def short_form(
    archive: Archive,
    normalize: Any,
    variables: Mapping[str, Sequence[str]],
    region: Region | None,
    frames: tuple[int, int, Distance | None, Distance],
    keywords: Mapping[str, Any],
) -> Join:
    """`variables` are by stream, and `frames` are the inputs, the targets, lead and stride."""

    def stream_of(name: str, at: str | None = "0h") -> Stream:
        names, beside = variables["input"], [*variables["input"], *variables["static"]]
        spec = StreamSpec.parse(
            variables[name], defaults=names, beside=beside, at=at, region=region
        )
        return Stream(archive, spec, normalize)

    inputs, targets = whole_number(frames[0], "inputs", 1), whole_number(frames[1], "targets", 0)
    first = stream_of("input")
    axis = first.timing.steps_axis if first.timing.leads is None else first.timing.lead_axis
    if inputs + targets > min(len(axis), MOST_FRAMES):
        raise UsageError(
            f"The streams 'input' and 'target' ask for {inputs + targets:,} frames, but the store "
            f"has {counted(len(axis), 'step')} of {listed(variables['input'])}. Ask for fewer."
        )
    apart = _distance(frames[3], "stride", axis)
    ahead = apart if frames[2] is None else _distance(frames[2], "lead", axis)
    if not apart.in_steps:
        offsets.signed_duration(f"{apart.amount * (inputs + targets)}us", "stride * frames")
    lead_in = Offsets((_move(apart, range(inputs - 1, inputs)),))
    streams = {"input": _retimed(first, Offsets((_move(apart, range(1 - inputs, 1)),)), lead_in)}
    if targets:
        at = Offsets((_move(ahead, range(1, 2)), _move(apart, range(targets))))
        streams["target"] = _retimed(stream_of("target"), at, lead_in)
    if variables["static"]:
        streams["static"] = stream_of("static", None)
    require_joinable(streams)
    offsets.extent(keywords["every"], "step")
    spec = Spec().with_keywords(streams, keywords)
    spec = spec.changed(
        lead_in=Extent(apart.amount * (inputs - 1), apart.in_steps),
        frames_within=(spec.start, spec.end),
    )
    return Join(streams, spec).require_samples()
