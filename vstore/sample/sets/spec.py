"""`Spec`: the plain description of which samples some streams make. Times are microseconds."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, Self

from msgspec import Struct, structs

from vstore.errors import UsageError, unknown_name
from vstore.read.archive import whole_number
from vstore.sample.schedule import Extent
from vstore.sample.selection import Step, TimeRange
from vstore.sample.sets.choices import parse_interval
from vstore.sample.streams import offsets
from vstore.sample.streams.errors import naming
from vstore.sample.streams.stream import Stream
from vstore.schema import dates
from vstore.schema.timeaxis import TimeAxis
from vstore.schema.values import Array

KEYWORDS = (
    *("every", "start", "end", "crop"),
    *("crops_per_window", "min_valid", "weight_by", "seed"),
)
"""Those of `vstore.samples`."""


class Spec(Struct, frozen=True, kw_only=True):
    """With the streams' own specs, it is the config, and its hash identifies a resume."""

    every: Extent | None = None
    start: int | None = None
    end: int | None = None
    crop: dict[str, int] | None = None
    crops_per_window: int = 1
    min_valid: float = 0.0
    weight_by: str | None = None
    seed: int = 0
    lead_in: Extent | None = None
    """If set, `start` and `every` count stamps that lie this long before the anchors."""
    frames_within: TimeRange = (None, None)
    without: tuple[str, ...] = ()
    tile_overlap: int | None = None
    """If set, tiles take the place of random crops."""
    selection: tuple[Step, ...] = ()

    @property
    def is_weighted(self) -> bool:
        return bool(self.min_valid) or self.weight_by is not None

    def changed(self, **fields: Any) -> Self:
        return structs.replace(self, **fields)

    def with_keywords(self, streams: Mapping[str, Stream], keywords: Mapping[str, Any]) -> Self:
        """Check keywords of `vstore.samples` as users give them."""
        if unknown := keywords.keys() - KEYWORDS:
            raise UsageError(unknown_name("option", min(unknown, key=str), KEYWORDS))
        (name, first), given = next(iter(streams.items())), dict(keywords)
        calendar = first.archive.axis.calendar
        if given.get("every") is not None:
            given["every"] = offsets.extent(given["every"], "every")
        if given.keys() & {"start", "end"}:
            kept = (None if t is None else format_time(t, calendar) for t in (self.start, self.end))
            period = [given.get(key, own) for key, own in zip(("start", "end"), kept, strict=True)]
            given["start"], given["end"] = parse_interval(period, calendar)
        if "crop" in given:
            with naming(repr(name)):
                given["crop"] = first.grid.checked_crop(given["crop"]) or None
        for key, least in (("crops_per_window", 1), ("seed", 0)):
            if key in given:
                given[key] = whole_number(given[key], key, least)
        if "min_valid" in given:
            if not isinstance(share := given["min_valid"], Real) or not 0 <= float(share) <= 1:
                raise UsageError(f"min_valid is a share from 0 to 1, not {share!r:.200}.")
            given["min_valid"] = float(share)
        if not isinstance(given.get("weight_by"), str | None):
            raise UsageError(f"weight_by is the name of a variable, not {given['weight_by']!r}.")
        spec = self.changed(**given)
        if spec.tile_overlap is not None and (spec.is_weighted or spec.crops_per_window > 1):
            raise UsageError(
                "Tiles are not drawn, so they take no weight_by, min_valid or crops_per_window."
            )
        return spec


def format_time(microseconds: int, calendar: str) -> str:
    return dates.format_instant(microseconds * 1000, calendar)


def format_range(times: Array, axis: TimeAxis) -> str:
    return " to ".join(map(axis.in_microseconds.format, (times.min(), times.max())))


def require_joinable(streams: Any) -> None:
    """The first stream gives the anchors, so its calendar counts even if it has no time."""
    is_named = isinstance(streams, Mapping) and all(isinstance(name, str) for name in streams)
    if not is_named or not streams:
        raise UsageError("Give the streams by name, as in {'past': reader.stream('RR')}.")
    for name, stream in streams.items():
        if not isinstance(stream, Stream):
            raise UsageError(
                f"The stream {name!r} must be a reader.stream(...), not {type(stream).__name__}."
            )
    taken = {"corner", "index", *(f"{name}_times" for name in streams)}
    taken |= {f"{name}_member" for name, stream in streams.items() if stream.member_labels}
    taken |= {f"{name}_leads" for name, s in streams.items() if s.timing.leads is not None}
    first = next(iter(streams))
    calendar = streams[first].archive.axis.calendar
    for name, stream in streams.items():
        if name in taken:
            raise UsageError(f"The stream {name!r} has a key that samples use. Rename it.")
        try:
            stream.require_statistics()
        except UsageError as error:
            raise UsageError(f"In the stream {name!r}: {error}") from None
        other = stream.archive.axis.calendar
        if stream.has_steps and not _dates_agree(other, calendar):
            raise UsageError(
                f"The stream {name!r} has the {other} calendar, and {first!r} has the {calendar} "
                "calendar, so their dates do not mean the same instants. Use stores of one "
                "calendar; only static fields (at=None) may come from another."
            )


def _dates_agree(calendar: str, other: str) -> bool:
    return calendar == other or {calendar, other} <= set(dates.GREGORIAN)
