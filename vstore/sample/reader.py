"""`Reader`: windows, streams and points of one snapshot, for training jobs."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from vstore.errors import UsageError, counted, printable, unknown_name
from vstore.read.geography import grid_of
from vstore.read.group import GroupReader, Region, names_of, whole_number
from vstore.sample.design import Design, Options
from vstore.sample.epochs import Workspace
from vstore.sample.points import DropMissing, PointCloud, Points
from vstore.sample.regions import spans_of
from vstore.sample.samples import Samples
from vstore.sample.schedule import Gaps
from vstore.sample.short_form import input_and_target
from vstore.sample.sliding import Windows, make_windows
from vstore.sample.streams import offsets
from vstore.sample.streams.matching import Match
from vstore.sample.streams.offsets import Offsets
from vstore.sample.streams.recipe import make_recipe, naming
from vstore.sample.streams.stream import Stream
from vstore.sample.window import Contents, Window
from vstore.schema.dates import Duration, Instant
from vstore.schema.values import Array
from vstore.stats.stored import Stats, StoredStats, stored_scaling
from vstore.storage.location import PathLike

DEFAULT_CACHE_BYTES = 800_000_000

type Names = str | Iterable[str]
type Period = tuple[Instant | None, Instant | None]
type ByName[T] = T | Mapping[str, T] | None


class Reader:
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
        The most memory per process for decoded chunks; 0 turns the cache off.
    normalize
        The `(start, end)` of the training period. Values then come as `(value - mean) / std` by
        level, with that period's stored statistics. `True` takes the whole store.
    dtype
        The floats to unpack numbers to, such as `"float32"`; by default, the types that xarray
        gives. Samples and points are always float32.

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
        cache_bytes: int = DEFAULT_CACHE_BYTES,
        normalize: Period | bool | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        threads = None if threads is None else whole_number(threads, "threads", 1)
        if isinstance(cache_bytes, float) and cache_bytes.is_integer():
            cache_bytes = int(cache_bytes)
        cache_bytes = whole_number(cache_bytes, "cache_bytes", 0)
        self._group = GroupReader.open(store, ref, group, source_root, threads, cache_bytes, dtype)
        self._names, self._normalize = self._group.choose(variables), normalize or None
        self._clouds: dict[object, PointCloud] = {}
        self._group.snapshot.warm(self._group.variables[name] for name in self._names)
        self._scalings = {
            name: stored_scaling(self._group, name, normalize) for name in self._names if normalize
        }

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
        return self._group.snapshot.address.snapshot_id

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
        return self._group.axis.to_dates(self._group.axis.ticks)

    def _contents(self, region: Region | None, *, fills_gaps: bool = False) -> Contents:
        spans = spans_of(self._group, self._names, region)
        return Contents(self._group, self._names, spans, self._scalings, fills_gaps)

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
        found = self._group.step_range(start, end)
        steps = np.arange(found.start, found.stop)
        plan = self._contents(region).plan(steps, self._group.axis.ticks[steps])
        return plan.assemble(Workspace())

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
            A window in which a variable lacks a step is left out (`"skip"`), gets NaN there
            (`"fill"`), or gives the steps that any variable has (`"keep"`).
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

    def stream(
        self,
        variables: Names | None = None,
        *,
        at: int | Duration | Iterable[int | Duration] | None = "0h",
        match: Match = "exact",
        tolerance: Duration | None = None,
        region: Region | None = None,
        crop: Mapping[str, int] | None = None,
        valid: ByName[tuple[float | None, float | None] | Literal["declared"]] = None,
        over: ByName[int | Duration] = None,
        reduce: ByName[Literal["sum", "mean", "max", "diff"]] = None,
        transform: ByName[Literal["log1p", "log", "sqrt"]] = None,
        normalize: ByName[Period | tuple[float, float] | bool] = None,
        fill: ByName[float] = None,
        delay: Duration = "0h",
        member: int | str | None = None,
    ) -> Stream:
        """Channels of this store at times around an anchor, for `vstore.samples`.

        `valid`, `reduce`, `transform`, `normalize` and `fill` are applied in that order. Each of
        them, and `over`, also takes a dictionary by variable or channel.

        Parameters
        ----------
        variables
            Variables, single channels such as `t_850`, static fields and forcings, in order; by
            default the reader's. The forcings are `cos_solar_zenith_angle`, and `sin_` and `cos_`
            of `local_time`, `julian_day`, `latitude` and `longitude`.
        at
            One or more signed durations from the anchor, or numbers of steps. `None` gives
            (channel, *grid), for static fields.
        match, tolerance
            `"previous"` or `"nearest"` take another stamp, at most `tolerance` away; by default,
            one step of the variable.
        region
            Slices of indices by dimension.
        crop
            Sizes by dimension, centred on the crop of `vstore.samples`.
        valid
            Values outside `(low, high)` become NaN; an end may be `None`. `"declared"` takes the
            files' `valid_range`, `valid_min` and `valid_max`.
        over, reduce
            The `"sum"`, `"mean"` or `"max"` of the frames in (t - over, t]. `"diff"` is the value
            at t minus that at t - over.
        transform
            `"log1p"`, `"log"` or `"sqrt"`.
        normalize
            A period, as for `Reader`, whose setting is the default; `{channel: (mean, std)}`, as
            `Stream.stats` gives it; or `False`. A period leaves static fields and forcings alone,
            and cannot serve values that are masked, reduced or transformed.
        fill
            The number that replaces NaN, and the infinity that a logarithm makes of zero.
        delay
            For forecasts: all frames come from the newest run that started at least this long
            before the anchor.
        member
            The number of an ensemble's member, or `"random"`. Without it, members are channels.

        Returns
        -------
        Stream

        Examples
        --------
        >>> reader = vstore.Reader("radklim.icechunk")
        >>> reader.stream("RR", at=["6h", "12h"], over="6h", reduce="sum", fill=0)
        <vstore Stream: 2 frames (6h, 12h) of RR on y=220, x=180>
        """
        names = self._names if variables is None else names_of(variables)
        with naming(f"of {', '.join(map(str, names))} in {self._group.snapshot.address.store}"):
            recipe = make_recipe(
                self._group,
                names,
                self._names,
                at=None if at is None else Offsets.parse(at),
                values={
                    "valid": valid,
                    "over": over,
                    "reduce": reduce,
                    "transform": transform,
                    "normalize": normalize,
                    "fill": fill,
                },
                default_normalize=self._normalize,
                match=match,
                tolerance=None if tolerance is None else offsets.duration(tolerance, "tolerance"),
                delay=offsets.duration(delay, "delay"),
                region=region,
                crop=crop,
                member=member,
            )
        return Stream(recipe)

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
        group = self._group
        wanted = self._names if target_variables is None else group.choose(target_variables)
        for name in [*wanted, weight_by or self._names[0]]:
            if name not in self._names:
                raise UsageError(unknown_name("variable of this reader", name, self._names))
        static = group.choose(static, static=True)
        group.period(start, end)
        recipe_of = partial(
            make_recipe,
            group,
            defaults=self._names,
            at=Offsets.parse("0h"),
            values={},
            default_normalize=self._normalize,
            region=region,
            beside=[*self._names, *static],
        )
        recipes, lead_in = input_and_target(
            recipe_of, (self._names, wanted), (inputs, targets), lead, stride
        )
        if static:
            recipes["static"] = recipe_of(static, at=None)
        offsets.extent(step, "step")
        options = Options(
            every=step,
            start=start,
            end=end,
            crop=crop,
            crops_per_window=crops_per_window,
            min_valid=min_valid,
            weight_by=weight_by,
            seed=seed,
        )
        return Samples(Design(recipes, options, lead_in).require_samples())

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
        self._group.choose(name, static=True)
        spans = spans_of(self._group, [*self._names, name], region)
        plan = Contents(self._group, [name], spans, {}).plan(np.zeros(1, np.int64), None)
        values: Array = plan.assemble(Workspace())[name][0, ...]
        return values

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
            A slice for each dimension of the grid. Across the seam, `slice(-2, 3)` stands for the
            last two cells and then the first three.

        Examples
        --------
        >>> vstore.Reader("radklim.icechunk").region(lat=(50, 52), lon=(8, 11))
        {'y': slice(...), 'x': slice(...)}
        """
        return grid_of(self._group, self._names[0]).region(lat, lon)

    def points(
        self,
        start: Instant | None = None,
        end: Instant | None = None,
        *,
        static: Names = (),
        region: Region | None = None,
        drop_missing: DropMissing = True,
        thin: int = 1,
    ) -> Points:
        """A period as one row for each cell and step, with each level as a channel.

        Parameters
        ----------
        start, end
            The period is [start, end).
        static
            Variables without time that go with each row.
        region
            Slices of indices by dimension.
        drop_missing
            Drop the rows in which `"any"` (or `True`) or `"all"` channels are missing, or `"none"`.
        thin
            Keep every so many cells along each dimension of the grid.

        Returns
        -------
        Points
            With `coords` (latitude and longitude in degrees), `data`, `datetimes` and `static`.

        Examples
        --------
        >>> reader = vstore.Reader("radklim.icechunk")
        >>> points = reader.points("2010-01-01", "2010-01-01T02", drop_missing="none", thin=10)
        >>> points.coords.shape, points.data.shape
        ((792, 2), (792, 1))
        """
        group, static = self._group, self._group.choose(static, static=True)
        spans = spans_of(group, [*self._names, *static], region)
        key = tuple(static), tuple(spans.items()), whole_number(thin, "thin", 1)
        cloud = self._clouds.get(key) or PointCloud(
            group, self._names, static, spans, thin=thin, scalings=self._scalings
        )
        self._clouds = {key: cloud}
        return cloud.rows(group.step_range(start, end), cloud.channels, drop_missing)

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
        steps = self._group.step_range(start, end)
        return {
            name: StoredStats(self._group, name).between(steps.start, steps.stop)
            for name in self._names
        }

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
        if name not in self._scalings:
            raise UsageError(unknown_name("normalised variable", name, self._scalings))
        return self._scalings[name].within(spans_of(self._group, self._names, region)).undo(values)

    def __repr__(self) -> str:
        group, axis = self._group, self._group.axis
        lines = [
            f"<vstore Reader {group.snapshot.address.store} at {self.snapshot_id}>",
            f"  {axis.describe_range()}, {counted(len(axis), 'step')} ({axis.describe_cadence()}), "
            f"{counted(len(axis.gaps()), 'gap')}",
        ]
        for name in self._names:
            variable = group.variables[name]
            sizes = "".join(
                f", {d}={n}" for d, n in zip(variable.dims, variable.shape, strict=True)
            )
            units = "normalised" if name in self._scalings else variable.attrs.get("units", "")
            lines.append(f"  {name}(time{sizes}) {group.served_dtype(name)} {units}".rstrip())
        return printable(*lines)
