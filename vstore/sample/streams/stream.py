"""`Stream`: some channels of one store, at some times around a sample's anchor."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from vstore.errors import UsageError, printable
from vstore.processes.progress import tracked
from vstore.read.archive import whole_number
from vstore.sample.streams import forcings
from vstore.sample.streams.parts import ONLY_FIELD, Part, Reading
from vstore.sample.streams.recipe import Recipe, describe, listed, naming
from vstore.schema import dates, statistics
from vstore.schema.values import Array
from vstore.stats.stored import Stats

_BATCH_CELLS = 1 << 22


class Stream:
    """Some channels of one store, at some times around a sample's anchor.

    `Reader.stream` makes one, and `vstore.samples` joins streams into samples.

    Examples
    --------
    >>> vstore.Reader("radklim.icechunk").stream(["RR", "lat"], at=["-1h", "0h"])
    <vstore Stream: 2 frames (-1h, 0h) of RR, lat on y=220, x=180>
    """

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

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
        return self.recipe.channels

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
        >>> figures = reader.stream("RR", transform="log1p").stats(end="2010-01-08", frames=24)
        >>> list(figures)
        ['RR']
        >>> stream = reader.stream("RR", transform="log1p", normalize=figures)
        """
        selection = self.recipe.selection
        with naming(f"of {listed(self.channels)}"):
            frames = None if frames is None else whole_number(frames, "frames", 1)
            ticks = np.array(selection.group.period(start, end))
            period = selection.group.axis.microseconds(ticks).tolist()
            batches = [
                (part, batch)
                for part in self.recipe.parts
                for batch in self._batches(part, period, frames)
            ]
        moments = {part: np.empty((0, len(part.channels), 5)) for part in self.recipe.parts}
        for part, (member, fields, times) in tracked(batches, len(batches), "Reading"):
            values = Reading(part.unscaled(), {}, member, fields, times).values()
            found = statistics.moments_of(values.reshape(*values.shape[:2], -1))
            moments[part] = statistics.joined(np.concatenate([moments[part], found]))[None]
        return {
            channel: (stats.mean, stats.std)
            for part, (joined,) in moments.items()
            for channel, stats in zip(part.channels, map(Stats.of, joined), strict=True)
        }

    def _batches(
        self, part: Part, period: Sequence[int], frames: int | None
    ) -> Iterator[tuple[int | None, Array, Array]]:
        """Member, fields and times of a few frames at a time."""
        recipe, timing = self.recipe, self.recipe.timing
        cells = len(part.channels) * math.prod(recipe.selection.lengths.values())
        length = max(1, _BATCH_CELLS // cells)
        if not part.is_timed:
            stamps = timing.stamps.axis.in_microseconds.ticks
            times = stamps[:1]
            if part.is_forcing and forcings.varies_in_time(part.name):
                times = stamps[slice(*np.searchsorted(stamps, period))]
                times = times[_spread(len(times), frames, part)]
            yield from ((None, ONLY_FIELD, own) for own in _cut(times, length))
            return
        whole = []
        for member, matchers in timing.matchers.items():
            matcher = matchers[timing.parts.index(part)]
            anchors, wanted = matcher.every_frame(*period)
            found = matcher.find(anchors, wanted[None])
            is_own = found.is_there[0] & (matcher.times(found, found.last)[0] == wanted)
            whole.append((member, matcher, anchors[is_own], wanted[is_own]))
        chosen, passed = _spread(sum(len(own[2]) for own in whole), frames, part), 0
        for member, matcher, anchors, wanted in whole:
            own = chosen[(chosen >= passed) & (chosen < passed + len(anchors))] - passed
            passed += len(anchors)
            # Frames that lie apart share none of the fields that they reduce.
            for some in _cut(own, 1 if frames and part.treatment.reduce else length):
                found = matcher.find(anchors[some], wanted[None, some])
                yield member, matcher.fields(found)[:, 0], wanted[some]

    def __repr__(self) -> str:
        return printable(f"<vstore Stream: {describe(self.recipe, self.recipe.selection.lengths)}>")


def _spread(count: int, most: int | None, part: Part) -> Array:
    if not count:
        raise UsageError(f"{part.name} has no whole frame in that period. Choose another.")
    if most is None or most >= count:
        return np.arange(count)
    return np.linspace(0, count - 1, most).round().astype(np.int64)


def _cut(values: Array, length: int) -> Iterator[Array]:
    return (values[at : at + length] for at in range(0, len(values), length))
