"""`Reader`: windows, streams and points of one snapshot, for training jobs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from vstore.errors import UsageError, printable, unknown_name
from vstore.read.archive import Archive, Region, Span, whole_number
from vstore.read.executor import DEFAULT_CACHE_BYTES
from vstore.read.geography import region_of
from vstore.sample.points import DropMissing, PointCloud, Points
from vstore.sample.regions import spans_of
from vstore.sample.schedule import Gaps
from vstore.sample.short_form import ShortForm
from vstore.sample.sources.pointwise import denormalize
from vstore.sample.stream_source import Names, Period
from vstore.sample.streams.spec import StreamSpec
from vstore.sample.windows.contents import Contents, LevelStatistics
from vstore.sample.windows.sliding import Windows, make_windows
from vstore.sample.windows.window import Window
from vstore.schema.dates import Duration, Instant
from vstore.schema.values import Array
from vstore.stats.moments import Stats
from vstore.stats.stored import stats_between
from vstore.storage.location import PathLike


class _Default(int):
    """A size that the user has not chosen, and that may therefore grow."""


_DEFAULT_CACHE_BYTES = _Default(DEFAULT_CACHE_BYTES)


class Reader(ShortForm):
    """Serves one snapshot of a store, to any thread and any worker process.

    Parameters
    ----------
    store
        The path or URL of a store, or of a copy that `vstore export --format zarr` wrote.
    variables
        The variables to read; by default, all numeric fields along time.
    ref
        A branch, tag or snapshot id. It is resolved now, once: every worker serves that snapshot.
    group
        The group to read; by default, the topmost one with a time axis.
    source_root
        Where the source files are, if not where the store says.
    threads
        Decoding threads per process; by default the cores, shared out among DataLoader workers.
    cache_bytes
        The most memory per process for cached chunks; 0 turns the cache off. The default of 800 MB
        grows to hold a row of chunks that span many steps, if memory allows.
    normalize
        The `(start, end)` of the training period. Values then come as `(value - mean) / std` by
        level, with that period's stored statistics. `True` takes the whole store.
    dtype
        The floats to unpack numbers to, such as `"float32"`; by default, the types that xarray
        gives. Samples and points are always float32.
    cache_dir, cache_dir_bytes
        A folder in which decoded tiles are kept for later epochs, other ranks and later jobs, and
        the most that it may hold; by default, half of the free space.

    Examples
    --------
    >>> reader = vstore.Reader("radklim.icechunk", normalize=("2010-01-01", "2010-01-08"))
    >>> reader.windows("12h", "1h")[0]["RR"].shape
    (12, 220, 180)
    """

    def __init__(
        self,
        store: PathLike,
        variables: Names | None = None,
        *,
        ref: str = "main",
        group: str | None = None,
        source_root: PathLike | None = None,
        threads: int | None = None,
        cache_bytes: int | None = _DEFAULT_CACHE_BYTES,
        normalize: Period | bool | None = None,
        dtype: DTypeLike | None = None,
        cache_dir: PathLike | None = None,
        cache_dir_bytes: int | None = None,
    ) -> None:
        threads = None if threads is None else whole_number(threads, "threads", 1)
        if isinstance(cache_bytes, float) and cache_bytes.is_integer():
            cache_bytes = int(cache_bytes)
        is_default = isinstance(cache_bytes, _Default | None)
        cache_bytes = None if is_default else whole_number(cache_bytes, "cache_bytes", 0)
        self._archive = Archive.open(
            store, ref, group, source_root, threads, cache_bytes, dtype, cache_dir, cache_dir_bytes
        )
        # A list of Hydra's would take its whole config along into every pickle.
        is_list = isinstance(normalize, Sequence) and not isinstance(normalize, str)
        period: Any = tuple(normalize) if is_list else normalize  # type: ignore[arg-type]
        self._names, self._normalize = self._archive.choose(variables), period or None
        self._clouds: dict[object, PointCloud] = {}
        self._archive.warm(self._names)
        self._contents(None)  # Statistics that are lacking are reported now, and not in a worker.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_clouds": {}}

    @property
    def snapshot_id(self) -> str:
        """The snapshot that is served.

        Returns
        -------
        str
            As `ref` takes it, to read the same data again.

        Examples
        --------
        >>> pinned = vstore.Reader("radklim.icechunk").snapshot_id
        >>> vstore.Reader("radklim.icechunk", ref=pinned).snapshot_id == pinned
        True
        """
        return self._archive.snapshot.address.snapshot_id

    @property
    def variables(self) -> list[str]:
        """The variables that are read.

        Returns
        -------
        list of str

        Examples
        --------
        >>> vstore.Reader("radklim.icechunk").variables
        ['RR']
        """
        return list(self._names)

    @property
    def times(self) -> Array:
        """All time stamps of the store.

        Returns
        -------
        numpy.ndarray
            datetime64, or cftime dates where those cannot hold them.

        Examples
        --------
        >>> times = vstore.Reader("radklim.icechunk").times
        >>> len(times), str(times[-1])[:16]
        (240, '2010-01-10T23:00')
        """
        return self._archive.axis.to_dates(self._archive.axis.ticks)

    def _spans(self, names: Sequence[str], region: Region | None) -> dict[str, Span]:
        """A config has no slices, so `[start, stop]` will do, as it does for streams."""
        return spans_of(self._archive, names, StreamSpec.parse(region=region).region)

    def _contents(self, region: Region | None, *, fills_gaps: bool = False) -> Contents:
        spans = self._spans(self._names, region)
        names = self._names if self._normalize else ()
        statistics = {
            n: LevelStatistics.of(self._archive, n, self._normalize, spans) for n in names
        }
        return Contents(self._archive, self._names, spans, statistics, fills_gaps)

    def read(
        self,
        start: Instant | None = None,
        end: Instant | None = None,
        *,
        region: Region | None = None,
    ) -> Window:
        """The stored steps of a period.

        Parameters
        ----------
        start, end
            The period is [start, end); by default, all of the store.
        region
            Slices of indices by dimension, such as `Reader.region` gives.

        Returns
        -------
        Window

        Examples
        --------
        >>> reader = vstore.Reader("radklim.icechunk")
        >>> reader.read("2010-01-02", "2010-01-03", region={"y": slice(0, 50)})["RR"].shape
        (24, 50, 180)
        """
        found = self._archive.step_range(start, end)
        steps = np.arange(found.start, found.stop)
        contents, axis = self._contents(region), self._archive.axis
        return Window(axis.to_dates(axis.ticks[steps]), contents.read(steps), contents, steps)

    def windows(
        self,
        length: int | Duration,
        step: int | Duration = 1,
        start: Instant | None = None,
        end: Instant | None = None,
        gaps: Gaps = "skip",
        *,
        region: Region | None = None,
    ) -> Windows:
        """All complete windows `[start + i*step, start + i*step + length)` that end by `end`.

        Parameters
        ----------
        length, step
            Durations such as `"12h"`. An `int` counts steps of the variables that are read.
        start, end
            By default, the first stamp of those variables, and the end of their last step.
        gaps
            A window in which a variable lacks a step, or a lead, member or level of it, is left out
            (`"skip"`), gets NaN there (`"fill"`), or gives the steps that any variable has
            (`"keep"`). With `"skip"`, variables of different cadences give the stamps they share,
            and the repr says how many windows were left out, and for lack of what.
        region
            Slices of indices by dimension.

        Returns
        -------
        Windows

        Examples
        --------
        >>> vstore.Reader("radklim.icechunk").windows("12h", "1h", end="2010-01-03")
        <vstore Windows: 37 of 12h every 1h, 2010-01-01T00:00 to 2010-01-03T00:00, gaps=skip; RR>
        """
        contents = self._contents(region, fills_gaps=gaps == "fill")
        return make_windows(contents, length, step, (start, end), gaps)

    def static(self, name: str, *, region: Region | None = None) -> Array:
        """A variable without time.

        Parameters
        ----------
        name
            Such as `"lat"`, or an orography.
        region
            Slices of indices by dimension.

        Returns
        -------
        numpy.ndarray

        Examples
        --------
        >>> vstore.Reader("radklim.icechunk").static("lat", region={"x": slice(0, 10)}).shape
        (220, 10)
        """
        self._archive.choose(name, static=True)
        spans = self._spans([*self._names, name], region)
        return Contents(self._archive, [name], spans, {}).read(np.zeros(1, np.int64))[name][0, ...]

    def region(self, *, lat: tuple[float, float], lon: tuple[float, float]) -> dict[str, slice]:
        """The smallest region that holds every cell of a box.

        Parameters
        ----------
        lat
            Two latitudes, in degrees.
        lon
            Two longitudes, from west to east. The box may lie across the seam of a global grid.

        Returns
        -------
        dict
            A slice for each dimension of the variables' grids. Across the seam, `slice(-2, 3)`
            stands for the last two cells and then the first three.

        Examples
        --------
        >>> vstore.Reader("radklim.icechunk").region(lat=(50, 52), lon=(8, 11))
        {'y': slice(...), 'x': slice(...)}
        """
        return region_of(self._archive, self._names, (lat, lon))

    def points(
        self,
        start: Instant | None = None,
        end: Instant | None = None,
        *,
        static: Names = (),
        region: Region | None = None,
        drop_missing: DropMissing = "any",
        thin: int = 1,
    ) -> Points:
        """A period as one row for each cell and step, with each level as a channel.

        Members and leads are channels too, and the times of forecasts are the starts of their runs.

        Parameters
        ----------
        start, end
            The period is [start, end).
        static
            Variables without time that go with each row.
        region
            Slices of indices by dimension.
        drop_missing
            Drop the rows in which `"any"` or `"all"` channels are missing, or `"none"`.
        thin
            Keep every so many cells along each dimension of the grid.

        Returns
        -------
        Points
            With `coords` (latitude and longitude in degrees), `data`, `datetimes`, `static` and
            the names of the `channels`.

        Examples
        --------
        >>> reader = vstore.Reader("radklim.icechunk")
        >>> points = reader.points("2010-01-01", "2010-01-01T02", drop_missing="none", thin=10)
        >>> points.coords.shape, points.data.shape
        ((792, 2), (792, 1))
        """
        archive, static = self._archive, self._archive.choose(static, static=True)
        spans = self._spans([*self._names, *static], region)
        key = tuple(static), tuple(spans.items()), whole_number(thin, "thin", 1)
        cloud = self._clouds.get(key) or PointCloud(
            archive, self._names, static, spans, thin=thin, normalize=self._normalize
        )
        self._clouds = {key: cloud}
        return cloud.rows(archive.step_range(start, end), cloud.channels, drop_missing)

    def stats(self, start: Instant | None = None, end: Instant | None = None) -> dict[str, Stats]:
        """Exact statistics of the physical values, without reading them. Needs `vstore stats`.

        Parameters
        ----------
        start, end
            The period is [start, end).

        Returns
        -------
        dict
            For each variable its `mean`, `std`, `min`, `max` and `count`, and the same by level in
            `levels`.

        Examples
        --------
        >>> rain = vstore.Reader("radklim.icechunk").stats(end="2010-01-08")["RR"]
        >>> rain.min, 0 < rain.mean < rain.max
        (0.0, True)
        """
        steps = self._archive.step_range(start, end)
        return {name: stats_between(self._archive, name, steps) for name in self._names}

    def denormalize(self, name: str, values: Any, *, region: Region | None = None) -> Any:
        """Undo `normalize` for one variable. For samples, use `Samples.denormalize`.

        Parameters
        ----------
        name
            The variable.
        values
            An array or a tensor that ends in the variable's dimensions.
        region
            The region that the values are of, if it cuts the levels.

        Returns
        -------
        numpy.ndarray or torch.Tensor

        Examples
        --------
        >>> reader = vstore.Reader("radklim.icechunk", normalize=True)
        >>> physical = reader.denormalize("RR", reader.windows(2)[0]["RR"])
        >>> bool(abs(np.nanmin(physical)) < 1e-6)
        True
        """
        names = self._names if self._normalize else []
        if name not in names:
            raise UsageError(unknown_name("normalised variable", name, names))
        spans = self._spans(self._names, region)
        mean, std = LevelStatistics.of(self._archive, name, self._normalize, spans)
        if mean.size == 1:
            mean, std = mean.reshape(()), std.reshape(())
        return denormalize(values, mean, std)

    def __repr__(self) -> str:
        head = f"<vstore Reader {self._archive.snapshot.address.store} at {self.snapshot_id}>"
        return printable(head, *(f"  {line}" for line in self._contents(None).describe()))
