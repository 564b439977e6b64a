"""The part of `Reader` that makes streams."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal

from vstore.read.archive import Archive, Region
from vstore.sample.streams.errors import listed, naming
from vstore.sample.streams.grid import StreamGrid
from vstore.sample.streams.spec import StreamSpec
from vstore.sample.streams.stream import Stream
from vstore.schema.dates import Duration, Instant

type Names = str | Iterable[str]
type Period = tuple[Instant | None, Instant | None]
type ByName[T] = T | Mapping[str, T] | None


class StreamSource:
    """Makes streams of the variables and the normalisation that a `Reader` was opened with."""

    _archive: Archive
    _names: list[str]
    _normalize: Period | bool | None

    def stream(
        self,
        variables: Names | None = None,
        *,
        at: int | Duration | Iterable[int | Duration] | None = "0h",
        match: Literal["exact", "previous", "nearest"] = "exact",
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
        derive: Mapping[str, str] | None = None,
        onto: "StreamSource | Stream | Mapping[str, Any] | None" = None,
        method: ByName[Literal["nearest", "bilinear", "area"]] = None,
        coarsen: int | None = None,
    ) -> Stream:
        """Channels of this store at times around an anchor, for `vstore.samples`.

        The order is `valid`, `reduce`, `derive`, `onto`, `coarsen`, `transform`, `normalize` and
        `fill`. `valid`, `over` and `reduce` also take a dictionary by stored variable or channel,
        and `method`, `transform`, `normalize` and `fill` one by those that are served.

        Parameters
        ----------
        variables
            Variables, single channels such as `t_850`, static fields and forcings, in order; by
            default the reader's, and then those of `derive`. The forcings are
            `cos_solar_zenith_angle` or `insolation`, and `sin_` and `cos_` of
            `local_time`, `julian_day`, `latitude` and `longitude`.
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
            The `"sum"`, `"mean"` or `"max"` over (t - over, t], made from the periods that the
            fields cover, or else from the frames in it. `"diff"` is the value at t minus that at
            t - over, and of a running total the amount in between.
        transform
            `"log1p"`, `"log"` or `"sqrt"`.
        normalize
            A period, as for `Reader`, whose setting is the default; `{channel: (mean, std)}`, as
            `Stream.stats` gives it; or `False`. A period leaves static fields and forcings alone,
            and cannot serve values that are masked, reduced, derived or transformed.
        fill
            The number that replaces NaN, and the infinity that a logarithm makes of zero.
        delay
            For forecasts: all frames come from the newest run that started at least this long
            before the anchor.
        member
            The number of an ensemble's member, `"random"`, or `"each"` for a sample of every one.
            Without it, members are channels.
        derive
            New names for `variables`, as formulas of numbers, channels, arithmetic, comparisons
            and NumPy's elementwise functions, such as `{"wind": "hypot(u10, v10)"}`.
        onto
            A `Reader` or a `Stream` whose grid it takes, or `{"lat": values, "lon": values}`.
            `region` and `crop` are then on that grid.
        method
            `"nearest"`, `"bilinear"` or `"area"`. By default nearest for flags and classes, area
            where the new grid is coarser, and else bilinear.
        coarsen
            Serve plain means of so many by so many cells. `region` and `crop` count the fine ones.

        Returns
        -------
        Stream

        Examples
        --------
        >>> reader = vstore.Reader("radklim.icechunk")
        >>> reader.stream("RR", at=["6h", "12h"], over="6h", reduce="sum", fill=0)
        <vstore Stream: 2 frames (6h, 12h) of RR on y=220, x=180, sum over 6h>
        """
        if isinstance(variables, Iterable) and not isinstance(variables, str):
            names: list[str] | None = list(variables)
        else:
            names = None if variables is None else [variables]
        about = listed(map(str, self._names if names is None else names))
        with naming(f"of {about} in {self._archive.snapshot.address.store}"):
            spec = StreamSpec.parse(
                names,
                defaults=self._names,
                at=at,
                match=match,
                tolerance=tolerance,
                region=region,
                crop=crop,
                valid=valid,
                over=over,
                reduce=reduce,
                transform=transform,
                normalize=normalize,
                fill=fill,
                delay=delay,
                member=member,
                derive=derive,
                onto=self._grid_of(onto),
                method=method,
                coarsen=coarsen,
            )
            if isinstance(onto, Stream):
                spec = _with_cells_of(onto, spec)
            return Stream(self._archive, spec, self._normalize)

    @staticmethod
    def _grid_of(onto: object) -> object:
        if isinstance(onto, StreamSource):
            return StreamGrid.widest(onto._archive, onto._names)  # noqa: SLF001
        return onto.grid.whole() if isinstance(onto, Stream) else onto


def _with_cells_of(other: Stream, spec: StreamSpec) -> StreamSpec:
    """Onto a stream, its region and its coarsening are the defaults."""
    region = {dim: slice(*other.grid.region[dim]) for dim in other.grid.bounded} | (
        spec.region or {}
    )
    return replace(spec, region=region or None, coarsen=spec.coarsen or other.spec.coarsen)
