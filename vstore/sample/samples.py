"""`Samples`: streams from any number of stores, joined at common instants."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

from vstore.errors import UsageError
from vstore.read.archive import Archive, whole_number
from vstore.sample.forecast.items import locate, require_stream, to_xarray
from vstore.sample.forecast.picture import plot_sample
from vstore.sample.forecast.writer import Writer
from vstore.sample.items import BatchPlan
from vstore.sample.locality import Locality
from vstore.sample.selection import Selectable, Step
from vstore.sample.sets import config
from vstore.sample.sets.assembly import PART_FUNCTIONS, Function, plan_batch
from vstore.sample.sets.choices import parse_choice
from vstore.sample.sets.concat import (
    Concat,
    SampleSet,
    denormalized,
    joins_of,
    selected_by_dates,
)
from vstore.sample.sets.display import html_of, text_of
from vstore.sample.streams.errors import naming
from vstore.schema import dates
from vstore.schema.values import Array
from vstore.storage.location import PathLike

if TYPE_CHECKING:
    import xarray as xr

type Sample = dict[str, Any]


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
        self, chosen: SampleSet, functions: Sequence[Function] = (), *, is_unversioned: bool = False
    ) -> None:
        self._set, self._functions, self._is_unversioned = chosen, tuple(functions), is_unversioned
        self._has_part_functions = isinstance(chosen, Concat) and chosen.has_functions

    def __len__(self) -> int:
        return len(self._set)

    def _with(self, chosen: SampleSet) -> Self:
        return type(self)(chosen, self._functions)

    def _selected(self, step_in: Callable[[str], Step], *, is_strict: bool = False) -> Self:
        return self._with(selected_by_dates(self._set, step_in, is_strict=is_strict))

    def _extents(self) -> Sequence[tuple[int, int, str]]:
        return [join.extent() for join in joins_of(self._set)]

    @property
    def _is_mapped(self) -> bool:
        return bool(self._functions) or self._has_part_functions

    def _item(self, index: int, row: dict[str, Any]) -> Sample:
        for function in row.pop(PART_FUNCTIONS, ()):
            row = function(row)
        return row

    def _plan(self, indices: Array, epoch: int) -> BatchPlan:
        return self._planner(indices, epoch)(0, len(indices))

    def _planner(self, indices: Array, epoch: int) -> Callable[[int, int], BatchPlan]:
        pieces = self._set.pieces(indices, epoch, unversioned=self._is_unversioned)

        def plan(start: int, stop: int) -> BatchPlan:
            cut = (piece.between(start, stop) for piece in pieces)
            own = [piece for piece in cut if len(piece.rows)]
            return plan_batch(own, with_functions=self._has_part_functions)

        return plan

    def _with_unversioned_draws(self) -> Self:
        return type(self)(self._set, self._functions, is_unversioned=True)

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
        return Samples(self._set, [*self._functions, function])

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

    def select(
        self,
        *,
        years: int | Iterable[int] | None = None,
        months: int | Iterable[int] | None = None,
        periods: Iterable[Sequence[dates.Instant | None]] | None = None,
        times: dates.Instant | Iterable[dates.Instant] | None = None,
        hours: int | Iterable[int] | None = None,
    ) -> "Samples":
        """The samples that meet all that is given, in the order that they have.

        Parameters
        ----------
        years, months, periods
            Every frame lies in them, so that disjoint choices share no frame. Months count from 1,
            and `periods` are pairs of a start and an end, which is excluded.
        times, hours
            The anchor is one of these times, or lies in one of these hours of the day. A time that
            is no anchor is an error.

        Returns
        -------
        Samples

        Examples
        --------
        >>> samples = vstore.Reader("radklim.icechunk").samples(2, 1)
        >>> len(samples.select(periods=[("2010-01-02", "2010-01-04")], hours=[6, 18]))
        4
        """
        given: tuple[Any, ...] = years, months, periods, hours, times
        # An iterator would be used up by the first part's calendar.
        given = tuple(list(one) if isinstance(one, Iterator) else one for one in given)
        return self._selected(lambda own: parse_choice(own, *given), is_strict=times is not None)

    def tiles(self, overlap: int = 0) -> "Samples":
        """For every anchor, crops that cover the region, or every station once, in a fixed order.

        It drops `weight_by`, `min_valid` and `crops_per_window`, so `[-1:].tiles()` are of the
        newest anchor. A Loader that does not shuffle gives all tiles of an anchor to one rank.

        Parameters
        ----------
        overlap
            The number of cells that neighbouring tiles share. The last tile of a row moves
            inwards, and so may share more.

        Returns
        -------
        Samples

        Examples
        --------
        >>> samples = vstore.Reader("radklim.icechunk").samples(2, crop={"y": 128, "x": 128})
        >>> [item["corner"].tolist() for item in samples[-1:].tiles(overlap=16)]
        [[0, 0], [0, 52], [92, 0], [92, 52]]
        """
        return self._with(self._set.tiles(whole_number(overlap, "overlap", 0)).require_samples())

    def without(self, *names: str) -> "Samples":
        """The same samples, but some streams are not read and rule no anchor out.

        `channels`, `denormalize`, `to_xarray` and `writer` still know those streams.

        Parameters
        ----------
        *names
            Streams, such as the targets of a forecast.

        Returns
        -------
        Samples

        Examples
        --------
        >>> newest = vstore.Reader("radklim.icechunk").samples(2, 6).without("target")[-1:]
        >>> str(newest.times[0])[:16], "target" in newest[0]
        ('2010-01-10T23:00', False)
        """
        return self._with(self._set.without(names))

    def to_config(self) -> dict[str, Any]:
        """Describe these samples as plain JSON, for a checkpoint and for `vstore.from_config`.

        Returns
        -------
        dict
            The `streams` with their stores, snapshots, keywords and statistics, the keywords of
            `vstore.samples`, and every selection. It holds no code and no secret.

        Examples
        --------
        >>> samples = vstore.Reader("radklim.icechunk").samples(2, 1)[:10]
        >>> config = samples.to_config()
        >>> list(config["streams"]), len(vstore.from_config(config))
        (['input', 'target'], 10)
        """
        if self._is_mapped:
            raise UsageError(
                "A config holds no code, so it cannot hold the function of a map. Take the config "
                "before map, and map what from_config gives; or use derive= for new channels."
            )
        return config.to_config(self._set)

    def denormalize(self, name: str, values: Any, *, part: Any = None) -> Any:
        """Undo a stream's `normalize` and `transform`, channel by channel.

        Parameters
        ----------
        name
            The stream.
        values
            An array or a tensor that ends in (channel, *grid), batched or not. It is not changed.
        part
            After `vstore.concat`, the `part` of the item or of the batch. It is needed only if the
            parts are normalised differently.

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
        require_stream(self._set, name)
        with naming(repr(name)):
            return denormalized(self._set, name, values, part)

    def to_xarray(self, name: str, values: Any, index: int, epoch: int = 0) -> "xr.Dataset":
        """One item's values, true or predicted, in physical units and with their coordinates.

        Parameters
        ----------
        name, values
            A stream, and an array or a tensor in its shape and normalisation.
        index, epoch
            The item. Random crops and members depend on the epoch.

        Returns
        -------
        xarray.Dataset
            Variables on (step, *levels, *grid), with the anchor as `time`, and `valid_time`.

        Examples
        --------
        >>> samples = vstore.Reader("radklim.icechunk").samples(2, 2)
        >>> samples.to_xarray("target", samples[5]["input"], 5)["RR"].dims
        ('step', 'y', 'x')
        """
        require_stream(self._set, name)
        return to_xarray(*locate(self._set, self._checked([index]), epoch), name, values)

    def writer(self, name: str, path: PathLike, *, overwrite: bool = False) -> Writer:
        """Write a stream's values for many batches to one CF file, with overlapping tiles blended.

        Variables lie on (time, step, *members, *levels, *grid), where `time` is the anchor. Memory
        holds the anchors under way, so do not shuffle. Each rank writes a file of its own.

        Parameters
        ----------
        name
            The stream that the values stand for. It may be one of `without`.
        path, overwrite
            A local `.nc` or `.zarr`, which appears whole or not at all, and whether it may exist.

        Returns
        -------
        Writer
            A context manager, whose `add(batch, values)` takes arrays and tensors.

        Examples
        --------
        >>> tiles = vstore.Reader("radklim.icechunk").samples(1, 1)[-2:].tiles()
        >>> with tiles.writer("target", "persistence.nc", overwrite=True) as writer:
        ...     for batch in vstore.Loader(tiles, 8, shuffle=False):
        ...         writer.add(batch, batch["input"])
        """
        require_stream(self._set, name)
        return Writer(self._set, name, path, overwrite)

    def plot(self, index: int, epoch: int = 0) -> Any:
        """Draw an item's streams in physical units, on shared latitudes and longitudes.

        Parameters
        ----------
        index, epoch
            The item, which is shown as it is before any `map`.

        Returns
        -------
        matplotlib.figure.Figure
            Up to six steps and four channels of each stream. It needs the `plot` extra.

        Examples
        --------
        >>> samples = vstore.Reader("radklim.icechunk").samples(2, 2)
        >>> samples.plot(30).savefig("sample.png")  # doctest: +SKIP
        """
        return plot_sample(*locate(self._set, self._checked([index]), epoch))

    def _repr_html_(self) -> str:
        return html_of(self._set)

    def __repr__(self) -> str:
        return text_of(self._set)
