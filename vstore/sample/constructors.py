"""`vstore.samples` and `vstore.concat`, which make `Samples`."""

from collections.abc import Iterable, Mapping

from vstore.errors import UsageError
from vstore.sample.samples import Samples
from vstore.sample.sets.concat import Concat, checked_weights
from vstore.sample.sets.join import Join
from vstore.sample.sets.spec import KEYWORDS, Spec, require_joinable
from vstore.sample.streams.stream import Stream
from vstore.schema import dates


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
) -> Samples:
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
        With the epoch and the anchor, it fixes crops, members and draws.

    Returns
    -------
    Samples
        Dictionaries with, for each stream, float32 `NAME` of (step, channel, *grid) and its stamps
        `NAME_times` in microseconds since 1970; and the `corner` of the crop. A stream that draws
        a member adds `NAME_member`, and one on forecasts `NAME_leads`.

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
    keywords = every, start, end, crop, crops_per_window, min_valid, weight_by, seed
    spec = Spec().with_keywords(streams, dict(zip(KEYWORDS, keywords, strict=True)))
    return Samples(Join(dict(streams), spec).require_samples())


def concat(parts: Iterable[Samples], weights: Iterable[float] | None = None) -> Samples:
    """Make one set of samples from several, such as two domains or several climate models.

    Parameters
    ----------
    parts
        Samples with equal keys, channels and shapes. Their stores, grids and calendars may differ.
    weights
        One for each part. An epoch then keeps its length, and draws from the parts in these
        proportions: as evenly as possible within each, and other items in each epoch.

    Returns
    -------
    Samples
        Each item gains `part`, the number of its part. `replace` changes every part, and also takes
        `weights`.

    Examples
    --------
    >>> reader, crop = vstore.Reader("radklim.icechunk"), {"y": 64, "x": 64}
    >>> halves = [{"y": slice(0, 110)}, {"y": slice(110, 220)}]
    >>> both = vstore.concat([reader.samples(2, 1, region=half, crop=crop) for half in halves])
    >>> len(both), int(both[-1]["part"])
    (476, 1)
    """
    given = list(parts) if isinstance(parts, Iterable) and not isinstance(parts, Samples) else []
    if not given or not all(isinstance(part, Samples) for part in given):
        raise UsageError("concat takes a list of Samples, as in vstore.concat([north, south]).")
    sets, functions = [part._set for part in given], [tuple(part._functions) for part in given]  # noqa: SLF001
    return Samples(Concat(sets, functions, checked_weights(weights, len(given))).require_alike())
