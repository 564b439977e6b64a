"""The part of `Reader` that makes streams and samples."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Literal

from vstore.errors import UsageError, unknown_name
from vstore.read.archive import Archive, Region
from vstore.sample.design import Design, Options
from vstore.sample.samples import Samples
from vstore.sample.short_form import input_and_target
from vstore.sample.streams import offsets
from vstore.sample.streams.matching import Match
from vstore.sample.streams.offsets import Offsets
from vstore.sample.streams.recipe import listed, make_recipe, naming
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

    _group: Archive
    _names: list[str]
    _normalize: Period | bool | None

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
        <vstore Stream: 2 frames (6h, 12h) of RR on y=220, x=180, sum over 6h>
        """
        names = self._names if variables is None else _as_names(variables)
        with naming(f"of {listed(map(str, names))} in {self._group.snapshot.address.store}"):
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
