"""`Samples`: streams from any number of stores, joined at common instants."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, overload

import numpy as np

from vstore.errors import UsageError, counted, printable, unknown_name
from vstore.sample.design import Design, Options
from vstore.sample.epochs import Footprint, Items, Plan, Workspace
from vstore.sample.streams.recipe import Frames, describe, naming
from vstore.sample.streams.stream import Stream
from vstore.schema import dates
from vstore.schema.values import Array

type Sample = dict[str, Any]


def samples(
    streams: Mapping[str, Stream],
    *,
    every: int | dates.Duration | None = None,
    start: dates.Instant | None = None,
    end: dates.Instant | None = None,
    crop: Mapping[str, int] | None = None,
    crops_per_window: int = 1,
    min_valid: float = 0.0,
    weight_by: str | None = None,
    seed: int = 0,
) -> "Samples":
    """Join streams, from any number of stores, into training samples.

    A sample has one instant, its anchor. A candidate for it is served if every stream has every
    frame that it asks for, variable by variable.

    Parameters
    ----------
    streams
        `Reader.stream`s, by the key that each gets in a sample. The first gives the candidates
        and the grid on which crops are drawn.
    every
        The candidates are `start + i * every`; by default, the first stream's stamps. An `int`
        takes every so many of its steps.
    start, end
        The anchors lie in [start, end). `start` defaults to the first stream's first stamp. To
        keep whole samples within periods, use `Samples.split`.
    crop
        Sizes by dimension, such as `{"y": 256, "x": 256}`. Streams on the first one's grid get the
        same cells. Others get their own crop, centred on the same place, or their whole region.
    crops_per_window
        The number of samples for each anchor.
    min_valid
        The least share of cells with a value, for each variable of each stream on the first one's
        grid. Needs `vstore stats`.
    weight_by
        Draw anchors and crops, with replacement, in proportion to this variable's positive values.
        Needs `vstore stats`.
    seed
        With the epoch and the index, it fixes crops, members and draws.

    Returns
    -------
    Samples
        Dictionaries with, for each stream, float32 `NAME` of (step, channel, *grid) and its stamps
        `NAME_times` in microseconds since 1970; and the `corner` of the crop.

    Examples
    --------
    >>> radar = vstore.Reader("radklim.icechunk")
    >>> samples = vstore.samples(
    ...     {
    ...         "past": radar.stream("RR", at=["-2h", "-1h", "0h"], transform="log1p", fill=0),
    ...         "total": radar.stream("RR", at="6h", over="6h", reduce="sum"),
    ...         "ground": radar.stream(["lat", "lon"], at=None),
    ...     },
    ...     every="3h",
    ...     crop={"y": 64, "x": 64},
    ... )
    >>> [samples[7][key].shape for key in ("past", "total", "ground", "past_times")]
    [(3, 1, 64, 64), (1, 1, 64, 64), (2, 64, 64), (3,)]
    """
    is_named = isinstance(streams, Mapping) and all(isinstance(name, str) for name in streams)
    if not is_named or not streams:
        raise UsageError("Give the streams by name, as in {'past': reader.stream('RR')}.")
    for name, stream in streams.items():
        if not isinstance(stream, Stream):
            raise UsageError(
                f"The stream {name!r} must be a reader.stream(...), not {type(stream).__name__}."
            )
    options = Options(
        every=every,
        start=start,
        end=end,
        crop=crop,
        crops_per_window=crops_per_window,
        min_valid=min_valid,
        weight_by=weight_by,
        seed=seed,
    )
    recipes = {name: stream.recipe for name, stream in streams.items()}
    return Samples(Design(recipes, options).require_samples())


class Samples(Items[Sample]):
    """A map-style dataset of dictionaries of arrays, as `vstore.samples` describes them.

    An index gives one sample, and a slice gives `Samples`. They pickle to a few kB.

    Examples
    --------
    >>> samples = vstore.Reader("radklim.icechunk").samples(4, 2)
    >>> len(samples), len(samples[:100]), samples[0]["target"].shape
    (235, 100, (2, 1, 220, 180))
    """

    def __init__(
        self,
        design: Design,
        functions: Sequence[Callable[[Any], Any]] = (),
        chosen: range | None = None,
    ) -> None:
        self._design, self._functions, self._chosen = design, tuple(functions), chosen

    @cached_property
    def _indices(self) -> range:
        return range(len(self._design)) if self._chosen is None else self._chosen

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: int) -> Sample: ...

    @overload
    def __getitem__(self, index: slice) -> "Samples": ...

    def __getitem__(self, index: int | slice) -> "Sample | Samples":
        if isinstance(index, slice):
            return Samples(self._design, self._functions, self._indices[index])
        return self.get(index)

    def _anchors(self) -> Array:
        indices = self._indices
        numbers = np.arange(indices.start, indices.stop, indices.step)
        return self._design.anchors_of(numbers)

    @property
    def times(self) -> Array:
        """The anchor of each sample. With `weight_by`, the anchors that are drawn from.

        Returns
        -------
        numpy.ndarray
            As long as the samples, and of the type of `Reader.times`.

        Examples
        --------
        >>> reader = vstore.Reader("radklim.icechunk")
        >>> samples = vstore.samples({"past": reader.stream(at=["-6h", "0h"])}, every="6h")
        >>> samples.times[:2].astype("M8[h]").astype(str).tolist()
        ['2010-01-01T06', '2010-01-01T12']
        """
        axis, anchors = self._design.axis, self._anchors()
        # Anchors are microseconds; one that is a stamp gets the stamp's nanoseconds back.
        steps = np.minimum(axis.in_microseconds.steps_before(anchors), len(axis) - 1)
        is_stamp = axis.in_microseconds.ticks[steps] == anchors
        return axis.to_dates(
            np.where(is_stamp, axis.ticks[steps], anchors * (1000 // axis.tick_ns))
        )

    @property
    def channels(self) -> dict[str, list[str]]:
        """The names of each stream's channels, in order.

        Returns
        -------
        dict

        Examples
        --------
        >>> vstore.Reader("radklim.icechunk").samples(2, 1, static=["lat", "lon"]).channels
        {'input': ['RR'], 'target': ['RR'], 'static': ['lat', 'lon']}
        """
        return {name: recipe.channels for name, recipe in self._design.recipes.items()}

    def _plan(self, index: int, epoch: int) -> Plan[Sample]:
        design, functions = self._design, self._functions
        anchor, cells, members = design.draw(self._indices[index], epoch)
        shares = {
            name: Frames(recipe, anchor, cells[name], members.get(name))
            for name, recipe in design.recipes.items()
        }
        first, recipe = next(iter(design.recipes.items()))
        starts = [cells[first][dim][0] % size for dim, size in recipe.selection.sizes.items()]

        def assemble(space: Workspace) -> Sample:
            space = space.detached() if functions else space
            item: Sample = {"corner": np.array(starts, np.int64)}
            targets, finishers = [], []
            for name, frames in shares.items():
                item[name], fills, finishes = frames.start(space, name)
                targets += fills
                finishers += finishes
                if design.recipes[name].has_steps:
                    item[f"{name}_times"] = frames.times.copy()
            space.fill(targets)
            for finish in finishers:
                finish()
            for function in functions:
                item = function(item)
            return item

        return Plan([read for frames in shares.values() for read in frames.reads], assemble)

    def _footprints(self) -> Sequence[Footprint]:
        return self._design.footprints(abs(self._indices.step))

    def _identity(self) -> object:
        return self._design.identity(), self._chosen

    def _basis(self) -> Design:
        """A slice goes on with the anchors that it has."""
        return self._design if self._chosen is None else self._design.among(self._anchors())

    def map(self, function: Callable[[Any], Any]) -> "Samples":
        """Serve each sample through a function, still shuffled, split, batched and resumed.

        Parameters
        ----------
        function
            Takes a sample, which is its own to change, and returns what is served. It may be
            called from several threads, and must pickle if workers are spawned.

        Returns
        -------
        Samples

        Examples
        --------
        >>> samples = vstore.Reader("radklim.icechunk").samples(2, 1)
        >>> wet = samples.map(lambda item: item | {"wet": item["target"] > 0.1})
        >>> wet[0]["wet"].dtype
        dtype('bool')
        """
        if not callable(function):
            raise UsageError(f"map takes a function of a sample, not {function!r}.")
        return Samples(self._design, [*self._functions, function], self._chosen)

    def replace(self, **options: Any) -> "Samples":
        """The same streams, period and functions, with other options.

        Parameters
        ----------
        **options
            Any keywords of `vstore.samples`.

        Returns
        -------
        Samples

        Examples
        --------
        >>> reader = vstore.Reader("radklim.icechunk")
        >>> drawn = reader.samples(2, 1, crop={"y": 64, "x": 64}, weight_by="RR")
        >>> training, validation = drawn.split("2010-01-09")
        >>> validation.replace(weight_by=None, crop=None)[0]["input"].shape
        (2, 1, 220, 180)
        """
        return Samples(self._basis().replace(options).require_samples(), self._functions)

    def split(self, *boundaries: dates.Instant) -> list["Samples"]:
        """Periods that share no frame. Each has those samples that lie wholly within it.

        Parameters
        ----------
        *boundaries
            Rising times, such as the starts of validation and of test.

        Returns
        -------
        list of Samples
            One more than there are boundaries.

        Examples
        --------
        >>> samples = vstore.Reader("radklim.icechunk").samples(2, 1, stride="6h", step="6h")
        >>> [len(part) for part in samples.split("2010-01-07", "2010-01-09")]
        [22, 6, 6]
        """
        return [Samples(part, self._functions) for part in self._basis().split(boundaries)]

    def denormalize(self, name: str, values: Any) -> Any:
        """Undo a stream's `normalize` and `transform`, channel by channel.

        Parameters
        ----------
        name
            The stream.
        values
            An array or a tensor that ends in (channel, *grid), batched or not. It is not changed.

        Returns
        -------
        numpy.ndarray or torch.Tensor
            Physical values, of the same shape. Gradients pass through.

        Examples
        --------
        >>> reader = vstore.Reader("radklim.icechunk")
        >>> rain = reader.stream("RR", transform="log1p", normalize={"RR": (0.1, 0.3)})
        >>> samples = vstore.samples({"rain": rain})
        >>> physical = samples.denormalize("rain", samples[0]["rain"])[:, 0]
        >>> np.allclose(physical, reader.windows(1)[0]["RR"], atol=1e-5, equal_nan=True)
        True
        """
        if name not in self._design.recipes:
            raise UsageError(unknown_name("stream", name, self._design.recipes))
        with naming(repr(name)):
            return self._design.recipes[name].denormalized(values)

    def __repr__(self) -> str:
        design, anchors = self._design, self._design.complete
        covered = ""
        if len(self):
            ends = design.anchors_of(np.array([self._indices[0], self._indices[-1]]))
            covered = ", {} to {}".format(*map(design.axis.in_microseconds.format, ends))
        candidates = counted(anchors.candidate_count, "candidate")
        lines = [f"<vstore Samples: {len(self):,}{covered}; {candidates}>"]
        for name, recipe in design.recipes.items():
            text = describe(recipe, design.placement.sizes(name))
            lines.append(f"  {name}: {text}; ruled out {anchors.ruled_out[name]:,}")
        if dropped := len(anchors.times) - len(design.served):
            lines.append(f"  min_valid and weight_by: ruled out {dropped:,}")
        return printable(*lines)
