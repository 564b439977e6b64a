"""`Reader`: time windows of one snapshot, for training jobs."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from vstore.errors import UsageError, counted, unknown_name
from vstore.read import geography
from vstore.read.geography import PointCloud, Points
from vstore.read.group import GroupReader, Region, whole_number
from vstore.sample.samples import Recipe, Samples, in_steps, plane_of
from vstore.sample.sliding import Gaps, Windows, make_schedule
from vstore.sample.window import Window, decode_like_xarray, read_window
from vstore.schema.dates import Duration, Instant
from vstore.schema.values import Array
from vstore.stats.stored import Stats, StoredStats
from vstore.storage.location import PathLike

DEFAULT_CACHE_BYTES = 800_000_000

type Names = str | Iterable[str]


class Reader:
    """Serves time windows of one snapshot, to any thread and any worker process.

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
        normalize: tuple[Instant | None, Instant | None] | bool | None = None,
    ) -> None:
        threads = None if threads is None else whole_number(threads, "threads", 1)
        if isinstance(cache_bytes, float) and cache_bytes.is_integer():
            cache_bytes = int(cache_bytes)
        cache_bytes = whole_number(cache_bytes, "cache_bytes", 0)
        self._fields = GroupReader.open(store, ref, group, source_root, threads, cache_bytes)
        self._names = self._fields.choose(variables)
        self._clouds: dict[object, PointCloud] = {}
        self._fields.snapshot.warm(self._fields.variables[name] for name in self._names)
        if normalize:
            self._set_scalings((None, None) if normalize is True else normalize)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_clouds": {}}

    def _set_scalings(self, period: tuple[Instant | None, Instant | None]) -> None:
        if not isinstance(period, tuple | list) or len(period) != 2:
            raise UsageError(
                f"normalize takes the (start, end) of the training period, not {period!r}."
            )
        for name, stats in self.stats(*period).items():
            if not stats.count:
                raise UsageError(
                    f"{name} has no value from {period[0]} to {period[1]} to normalise by."
                )
            levels = StoredStats(self._fields, name).level_axes
            sizes = enumerate(self._fields.variables[name].shape)
            shape = [size if axis in levels else 1 for axis, size in sizes]
            mean, spread = stats.shift_and_scale()
            self._fields.scalings[name] = mean.reshape(shape), spread.reshape(shape)

    @property
    def snapshot_id(self) -> str:
        return self._fields.snapshot.address.snapshot_id

    @property
    def variables(self) -> list[str]:
        return list(self._names)

    @property
    def times(self) -> Array:
        """All time stamps: datetime64, or cftime dates where those cannot hold them."""
        return self._fields.axis.to_dates(self._fields.axis.ticks)

    def read(
        self,
        start: Instant | None = None,
        end: Instant | None = None,
        *,
        region: Region | None = None,
    ) -> Window:
        """The stored steps in [start, end). `region` maps dimensions to slices of indices."""
        found = self._fields.step_range(start, end)
        steps, spans = np.arange(found.start, found.stop), self._fields.spans(self._names, region)
        return read_window(self._fields, self._names, steps, self._fields.axis.ticks[steps], spans)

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

        An `int` counts steps. A window that lacks a step is left out (`gaps="skip"`), gets NaN
        there (`"fill"`), or gives the steps that it has (`"keep"`).
        """
        schedule = make_schedule(self._fields, length, step, (start, end), gaps)
        return Windows(self._fields, self._names, self._fields.spans(self._names, region), schedule)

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
        """Training samples, from the stretches of time that lack no step.

        Each is a dictionary: float32 `input` and `target` of (step, channel, *grid), `static` of
        (channel, *grid), `input_times` and `target_times` in microseconds since 1970, and the
        `corner` of the crop. Each level of a variable is a channel.

        Parameters
        ----------
        inputs, targets
            The number of frames of each.
        lead
            From the last input to the first target; by default one `stride`.
        stride
            Between frames.
        step
            Between samples.
        target_variables
            Those of the reader's variables that make the target; by default all.
        crop, crops_per_window, seed
            Sizes by dimension of random crops within `region`, which `seed`, epoch and index fix.
        min_valid
            The least share of a sample's cells that have a value. Needs `vstore stats`.
        weight_by
            Draw windows and crops, with replacement, in proportion to this variable's positive
            values. Needs `vstore stats`.
        """
        fields = self._fields
        apart = in_steps(fields, stride, "stride")
        input_offsets = range(0, whole_number(inputs, "inputs", 1) * apart, apart)
        first = input_offsets[-1] + (apart if lead is None else in_steps(fields, lead, "lead"))
        target_offsets = range(first, first + whole_number(targets, "targets", 0) * apart, apart)
        wanted = self._names if target_variables is None else fields.choose(target_variables)
        for name in [*wanted, weight_by or self._names[0]]:
            if name not in self._names:
                raise UsageError(unknown_name("variable of this reader", name, self._names))
        if not 0 <= min_valid <= 1:
            raise UsageError(f"min_valid is a share from 0 to 1, not {min_valid!r}.")
        static = fields.choose(static, static=True)
        spans = fields.spans([*self._names, *static], region)
        recipe = Recipe(
            self._names,
            wanted if target_offsets else [],
            static,
            input_offsets,
            target_offsets,
            spans,
            _checked_crop(crop or {}, plane_of(fields, [*self._names, *static]), spans),
            whole_number(crops_per_window, "crops_per_window", 1),
            min_valid,
            weight_by or self._names[0],
            weight_by is not None,
            whole_number(seed, "seed", 0),
        )
        length = max(recipe.offsets) + 1
        return Samples(fields, recipe, make_schedule(fields, length, step, (start, end), "skip"))

    def static(self, name: str, *, region: Region | None = None) -> Array:
        """A variable without time, such as `lat` or an orography."""
        self._fields.choose(name, static=True)
        spans = self._fields.spans([name, *self._names], region)
        return decode_like_xarray(self._fields, name, self._fields.read(name, [0], spans))[0, ...]

    def region(self, *, lat: tuple[float, float], lon: tuple[float, float]) -> dict[str, slice]:
        """The smallest region that holds every cell in a box; `lon` runs from west to east."""
        return geography.box_region(geography.grid_of(self._fields, self._names[0]), lat, lon)

    def points(
        self,
        start: Instant | None = None,
        end: Instant | None = None,
        *,
        static: Names = (),
        region: Region | None = None,
        drop_missing: bool = True,
    ) -> Points:
        """[start, end) as one row for each cell and step, with each level as a channel."""
        fields, static = self._fields, self._fields.choose(static, static=True)
        spans = fields.spans([*self._names, *static], region)
        key = tuple(static), tuple(spans.items())
        cloud = self._clouds.get(key) or PointCloud(fields, self._names, static, spans)
        self._clouds = {key: cloud}
        return cloud.rows(fields.step_range(start, end), cloud.channels, drop_missing)

    def stats(self, start: Instant | None = None, end: Instant | None = None) -> dict[str, Stats]:
        """Exact statistics of the physical values in [start, end). Needs `vstore stats`."""
        steps = self._fields.step_range(start, end)
        return {
            name: StoredStats(self._fields, name).between(steps.start, steps.stop)
            for name in self._names
        }

    def denormalize(self, name: str, values: Any, *, region: Region | None = None) -> Any:
        """Undo `normalize` on an array or tensor that ends in the dimensions of `name`."""
        if name not in self._fields.scalings:
            raise UsageError(unknown_name("normalised variable", name, self._fields.scalings))
        mean, spread = self._fields.scaling(name, self._fields.spans(self._names, region))
        if mean.size == 1:
            return values * spread.item() + mean.item()
        if hasattr(values, "new_tensor"):
            return values * values.new_tensor(spread) + values.new_tensor(mean)
        return values * spread.astype(values.dtype) + mean.astype(values.dtype)

    def __repr__(self) -> str:
        fields, axis = self._fields, self._fields.axis
        lines = [
            f"<vstore Reader {fields.snapshot.address.store} at {self.snapshot_id}>",
            f"  {axis.describe_range()}, {counted(len(axis), 'step')} ({axis.describe_cadence()}), "
            f"{counted(len(axis.gaps()), 'gap')}",
        ]
        for name in self._names:
            variable = fields.variables[name]
            sizes = "".join(
                f", {d}={n}" for d, n in zip(variable.dims, variable.shape, strict=True)
            )
            units = "normalised" if name in fields.scalings else variable.attrs.get("units", "")
            lines.append(f"  {name}(time{sizes}) {fields.dtype(name)} {units}".rstrip())
        return "\n".join(lines)


def _checked_crop(
    crop: Mapping[str, int], plane: tuple[str, ...], spans: Mapping[str, tuple[int, int]]
) -> dict[str, int]:
    if not isinstance(crop, Mapping):
        raise UsageError(f"crop maps dimensions ({', '.join(plane)}) to sizes, not {crop!r}.")
    for dim, size in crop.items():
        if dim not in plane:
            raise UsageError(unknown_name("dimension to crop", dim, plane))
        room = spans[dim][1] - spans[dim][0]
        if whole_number(size, f"The crop of {dim}", 1) > room:
            raise UsageError(
                f"A crop of {dim}={size} is larger than the grid, which has {dim}={room}."
            )
    return dict(crop)
