"""The part of `Reader` that makes streams."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from vstore.read.archive import Archive, Region
from vstore.sample.streams.errors import listed, naming
from vstore.sample.streams.spec import StreamSpec
from vstore.sample.streams.stream import Stream
from vstore.schema.dates import Duration, Instant

type Names = str | Iterable[str]
type Period = tuple[Instant | None, Instant | None]
type ByName[T] = T | Mapping[str, T] | None


def _as_names(given: object) -> list[Any]:
    """Whether they are names is checked once the stream can be named."""
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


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
        <vstore Stream: 2 frames (6h, 12h) of RR on y=220, x=180, sum over 6h>
        """
        names = self._names if variables is None else _as_names(variables)
        with naming(f"of {listed(map(str, names))} in {self._archive.snapshot.address.store}"):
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
            )
            return Stream(self._archive, spec, self._normalize)
