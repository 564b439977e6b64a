"""`Reader.samples` as streams. The anchor is the last input."""

from collections.abc import Mapping

import numpy as np

from vstore.errors import UsageError, counted, unknown_name
from vstore.read.archive import Region, whole_number
from vstore.sample.samples import Samples
from vstore.sample.schedule import Extent
from vstore.sample.sets.join import Join
from vstore.sample.sets.spec import KEYWORDS, Spec, require_joinable
from vstore.sample.stream_source import Names, StreamSource
from vstore.sample.streams import offsets
from vstore.sample.streams.errors import listed
from vstore.sample.streams.offsets import MOST_FRAMES, Move, Offsets
from vstore.sample.streams.spec import StreamSpec
from vstore.sample.streams.stream import Stream
from vstore.schema.dates import Duration, Instant
from vstore.schema.timeaxis import TimeAxis


def _distance(given: int | Duration, name: str, axis: TimeAxis) -> Extent:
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


class ShortForm(StreamSource):
    """The part of `Reader` that spells common samples as streams and a spec."""

    def samples(
        self,
        inputs: int,
        targets: int = 0,
        *,
        lead: int | Duration | None = None,
        stride: int | Duration = 1,
        step: int | Duration = 1,
        start: Instant | None = None,
        end: Instant | None = None,
        target_variables: Names | None = None,
        static: Names = (),
        region: Region | None = None,
        crop: Mapping[str, int] | None = None,
        crops_per_window: int = 1,
        min_valid: float = 0.0,
        weight_by: str | None = None,
        seed: int = 0,
    ) -> Samples:
        """The short form of `vstore.samples`, with the streams `input`, `target` and `static`.

        The anchor is the last input. An `int` counts steps of the reader's variables.

        Parameters
        ----------
        inputs, targets
            The number of frames of each.
        lead
            From the last input to the first target; by default one `stride`.
        stride
            Between frames.
        step
            Between the first inputs of samples, counted from `start`.
        start, end
            All frames lie in [start, end).
        target_variables
            Those of the reader's variables that make the target; by default all.
        static
            Variables without time, which come as (channel, *grid).
        region
            Slices of indices by dimension.
        crop, crops_per_window, min_valid, weight_by, seed
            As for `vstore.samples`.

        Returns
        -------
        Samples

        Examples
        --------
        >>> reader = vstore.Reader("radklim.icechunk")
        >>> sample = reader.samples(4, 2, lead="3h", static="lat", crop={"y": 64, "x": 64})[0]
        >>> [sample[key].shape for key in ("input", "target", "static")]
        [(4, 1, 64, 64), (2, 1, 64, 64), (1, 64, 64)]
        """
        archive, names = self._archive, self._names
        wanted = names if target_variables is None else archive.choose(target_variables)
        if unknown := {*wanted, weight_by or names[0]}.difference(names):
            raise UsageError(unknown_name("variable of this reader", min(unknown, key=str), names))
        static = archive.choose(static, static=True)
        archive.period(start, end)

        def stream_of(variables: list[str], at: str | None = "0h") -> Stream:
            beside = [*names, *static]
            spec = StreamSpec.parse(variables, defaults=names, beside=beside, at=at, region=region)
            return Stream(archive, spec, self._normalize)

        inputs, targets = whole_number(inputs, "inputs", 1), whole_number(targets, "targets", 0)
        first = stream_of(names)
        axis = first.timing.steps_axis if first.timing.leads is None else first.timing.lead_axis
        if inputs + targets > min(len(axis), MOST_FRAMES):
            raise UsageError(
                f"The streams 'input' and 'target' ask for {inputs + targets:,} frames, but the "
                f"store has {counted(len(axis), 'step')} of {listed(names)}. Ask for fewer."
            )
        apart = _distance(stride, "stride", axis)
        ahead = apart if lead is None else _distance(lead, "lead", axis)
        if not apart.in_steps:
            offsets.signed_duration(f"{apart.amount * (inputs + targets)}us", "stride * frames")
        lead_in = Offsets((_move(apart, range(inputs - 1, inputs)),))
        at = Offsets((_move(apart, range(1 - inputs, 1)),))
        streams = {"input": _retimed(first, at, lead_in)}
        if targets:
            at = Offsets((_move(ahead, range(1, 2)), _move(apart, range(targets))))
            streams["target"] = _retimed(stream_of(wanted), at, lead_in)
        if static:
            streams["static"] = stream_of(static, None)
        require_joinable(streams)
        offsets.extent(step, "step")
        keywords = step, start, end, crop, crops_per_window, min_valid, weight_by, seed
        spec = Spec().with_keywords(streams, dict(zip(KEYWORDS, keywords, strict=True)))
        spec = spec.changed(
            lead_in=Extent(apart.amount * (inputs - 1), apart.in_steps),
            frames_within=(spec.start, spec.end),
        )
        return Samples(Join(streams, spec).require_samples())
