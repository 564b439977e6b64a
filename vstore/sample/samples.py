"""`Samples`: streams from any number of stores, joined at common instants."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from vstore.errors import UsageError, printable, unknown_name
from vstore.read.archive import Archive
from vstore.sample.assembly import Function, apply_part_functions, plan_batch
from vstore.sample.concat import Concat, SampleSet, joins_of
from vstore.sample.items import BatchPlan
from vstore.sample.join import Join, require_joinable
from vstore.sample.locality import Locality
from vstore.sample.selection import Selectable, Step
from vstore.sample.spec import Spec
from vstore.sample.streams.errors import naming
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
    require_joinable(streams)
    keywords = {"every": every, "start": start, "end": end, "crop": crop, "seed": seed}
    keywords |= {
        "crops_per_window": crops_per_window,
        "min_valid": min_valid,
        "weight_by": weight_by,
    }
    return Samples(Join(dict(streams), Spec().with_keywords(streams, keywords)).require_samples())


class Samples(Selectable[Sample]):
    """A map-style dataset of dictionaries of arrays, as `vstore.samples` describes them.

    An index gives one sample. A slice, a list of indices or a mask gives `Samples`, as in NumPy;
    with `weight_by`, those draw only from their own anchors. They pickle to a few kB.

    Examples
    --------
    >>> samples = vstore.Reader("radklim.icechunk").samples(4, 2)
    >>> len(samples), len(samples[:100]), samples[0]["target"].shape
    (235, 100, (2, 1, 220, 180))
    """

    def __init__(
        self, chosen: SampleSet, mapped: Sequence[Function] = (), *, is_unversioned: bool = False
    ) -> None:
        self._set, self._mapped, self._is_unversioned = chosen, tuple(mapped), is_unversioned
        self._has_part_functions = isinstance(chosen, Concat) and chosen.has_functions
        self._functions = (apply_part_functions,) * self._has_part_functions + self._mapped

    def __len__(self) -> int:
        return len(self._set)

    def _with(self, chosen: SampleSet) -> Self:
        return type(self)(chosen, self._mapped)

    def _selected(self, step: Step) -> Self:
        return self._with(self._set.selected(step))

    def _extent(self) -> tuple[int, int, str]:
        starts, ends = zip(*(join.extent() for join in joins_of(self._set)), strict=True)
        return min(starts), max(ends), joins_of(self._set)[0].axis.calendar

    def _plan(self, indices: Array, epoch: int) -> BatchPlan:
        pieces = self._set.pieces(indices, epoch, unversioned=self._is_unversioned)
        return plan_batch(pieces, with_functions=self._has_part_functions)

    def _with_unversioned_draws(self) -> Self:
        return type(self)(self._set, self._mapped, is_unversioned=True)

    def _archives(self) -> Sequence[Archive]:
        return self._set.archives()

    def _item_bytes(self) -> int:
        join = joins_of(self._set)[0]
        return 4 * sum(math.prod(join.shape(name)) for name in join.read)

    def _locality(self) -> Locality:
        return self._set.locality()

    def _identity(self) -> object:
        return self._set.identity()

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
        return self._set.times()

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
        return {name: list(s.channels) for name, s in joins_of(self._set)[0].streams.items()}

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
        return Samples(self._set, [*self._mapped, function])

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
        return self._with(self._set.replace(options).require_samples())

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
        streams = joins_of(self._set)[0].streams
        if name not in streams:
            raise UsageError(unknown_name("stream", name, streams))
        with naming(repr(name)):
            return streams[name].denormalize(values)

    def __repr__(self) -> str:
        head, *lines = self._set.describe()
        return printable(f"<vstore Samples: {head}>", *(f"  {line}" for line in lines))
