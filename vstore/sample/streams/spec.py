"""`StreamSpec`: the keywords of `Reader.stream`, as plain values that need no store."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from vstore.errors import UsageError, unknown_name
from vstore.read.archive import whole_number
from vstore.sample.schedule import Extent, is_count
from vstore.sample.sources.pointwise import TRANSFORMS
from vstore.sample.streams import offsets
from vstore.sample.streams.grid import StreamGrid
from vstore.sample.streams.matching import Match
from vstore.sample.streams.offsets import Offsets

type ByChannel[T] = T | dict[str, T | None] | None
"""One choice for all channels, or a dictionary by variable or channel."""

_NUMBER_AS_TEXT = re.compile(r"[-+]?([\d.]+e[-+]?\d+|inf|nan)", re.IGNORECASE)
"""YAML reads 1e-3 as text, and JSON has no infinity."""


class Statistics(NamedTuple):
    """What normalises a channel."""

    mean: float
    std: float


@dataclass(frozen=True, kw_only=True)
class StreamSpec:
    """Durations are microseconds."""

    variables: tuple[str, ...] | None = None
    at: Offsets | None = field(default_factory=lambda: Offsets.parse("0h"))
    match: Match = "exact"
    tolerance: int | None = None
    delay: int = 0
    member: int | str | None = None
    region: dict[str, slice] | None = None
    crop: dict[str, int] | None = None
    valid: ByChannel[tuple[float, float] | str] = None
    over: ByChannel[Extent] = None
    reduce: ByChannel[str] = None
    derive: dict[str, str] | None = None
    onto: StreamGrid | None = None
    method: ByChannel[str] = None
    coarsen: int | None = None
    transform: ByChannel[str] = None
    normalize: ByChannel[Statistics | tuple[Any, Any] | bool] = None
    """A pair is a period."""
    fill: ByChannel[float] = None
    defaults: tuple[str, ...] = ()
    """The reader's variables, which give grid and stamps to a stream that has none along time."""
    beside: tuple[str, ...] = ()
    """Variables that it does not read, but that its grid and its steps must suit as well."""

    def __post_init__(self) -> None:
        if self.tolerance and self.match == "exact":
            raise UsageError("A tolerance needs match='previous' or match='nearest'.")
        if self.over is not None and self.reduce is None:
            raise UsageError("over needs reduce: 'sum', 'mean', 'max' or 'diff'.")
        if self.method is not None and self.onto is None:
            raise UsageError("method says how values get onto another grid, so it needs onto.")

    @classmethod
    def parse(cls, variables: Any = None, **keywords: Any) -> "StreamSpec":
        """From what a user types, or from `to_config`. Any sequence or mapping will do."""
        parsed: dict[str, Any] = {}
        for key, value in {"variables": variables, **keywords}.items():
            if key not in _PARSERS:
                raise UsageError(unknown_name("keyword of a stream", key, _PARSERS))
            if value is not None or key == "at":
                parsed[key] = None if value is None else _PARSERS[key](value)
        return cls(**parsed)

    def to_config(self) -> dict[str, Any]:
        """The keywords that differ from their defaults, as plain JSON."""
        default, config = StreamSpec(), {}
        for key in (own.name for own in fields(self)):
            if (value := getattr(self, key)) != getattr(default, key):
                config[key] = (
                    offsets.describe(value) if key in ("tolerance", "delay") else _plain(value)
                )
        return config


def _plain(value: Any) -> Any:
    match value:
        case Offsets() | StreamGrid():
            return value.to_config()
        case Extent(amount, in_steps):
            return amount if in_steps else offsets.describe(amount)
        case slice():
            return [_plain(value.start), _plain(value.stop)]
        case dict():
            return {key: _plain(own) for key, own in value.items()}
        case tuple():
            return [_plain(own) for own in value]
        case np.integer():
            return int(value)
        case float() if not math.isfinite(value):
            return str(value)
    return value if isinstance(value, str | int | float | None) else str(value)


def _number(value: Any) -> float | None:
    """None if it is no number."""
    if getattr(value, "ndim", None) == 0 and not isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str) and _NUMBER_AS_TEXT.fullmatch(value):
        return float(value)
    is_number = isinstance(value, Real) and not isinstance(value, bool | np.timedelta64)
    return float(value) if is_number else None


def _pair(value: Any) -> tuple[Any, Any] | None:
    is_sequence = isinstance(value, Sequence) or getattr(value, "ndim", 0) == 1
    if not is_sequence or isinstance(value, str | bytes) or len(value) != 2:
        return None
    first, second = value
    return first, second


def _names(given: Any) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not names or not all(isinstance(name, str) for name in names):
        raise UsageError("Give the names of at least one variable, channel or forcing.")
    return tuple(map(str, names))


def _mapping(given: Any, message: str) -> dict[Any, Any]:
    if not isinstance(given, Mapping):
        raise UsageError(f"{message}, not {given!r}.")
    return dict(given)


def _region(given: Any) -> dict[str, slice]:
    parts = _mapping(given, "A region maps dimensions to slices")
    return {dim: slice(*ends) if (ends := _pair(part)) else part for dim, part in parts.items()}


def _crop(given: Any) -> dict[str, int]:
    sizes = _mapping(given, "crop maps dimensions to sizes")
    return {dim: whole_number(size, f"The crop of {dim}", 1) for dim, size in sizes.items()}


def _derive(given: Any) -> dict[str, str]:
    formulas = _mapping(given, "derive maps new names to formulas, as in {'mm': '1000 * tp'}")
    return dict(zip(_names(formulas), formulas.values(), strict=True)) if formulas else {}


def _member(given: Any) -> int | str:
    if not is_count(given) and not isinstance(given, str):
        raise UsageError(f"member is the number of one, 'random' or 'each', not {given!r}.")
    return given if isinstance(given, str) else int(given)


def _valid(given: Any) -> tuple[float, float] | str:
    if isinstance(given, str) and given == "declared":
        return given
    if ends := _pair(given):
        low = -math.inf if ends[0] is None else _number(ends[0])
        high = math.inf if ends[1] is None else _number(ends[1])
        if low is not None and high is not None and low <= high:
            return low, high
    raise UsageError(f"valid takes (low, high), of which one may be None, not {given!r}.")


def _fill(given: Any) -> float:
    if (number := _number(given)) is None:
        raise UsageError(f"fill is the number that replaces NaN, not {given!r}.")
    return number


def _period(given: Any) -> tuple[Any, Any] | bool:
    if isinstance(given, bool):
        return given
    if (pair := _pair(given)) is None or isinstance(pair[0], float | np.floating):
        raise UsageError(
            "normalize takes the (start, end) of the training period, {channel: (mean, std)} or "
            f"False, not {given!r}."
        )
    return pair


def _statistics(name: str, given: Any) -> Statistics | tuple[Any, Any] | bool:
    mean, std = map(_number, _pair(given) or (None, None))
    if mean is None or std is None:
        return _period(given)
    if not (math.isfinite(mean) and math.isfinite(std) and std >= 0):
        raise UsageError(
            f"{name} cannot be normalised by a mean of {mean} and a std of {std}. "
            "Take the statistics of a period in which it has values."
        )
    return Statistics(mean, std or 1.0)


def _normalize(given: Any) -> Any:
    if not isinstance(given, Mapping):
        return _period(given)
    return {key: None if own is None else _statistics(key, own) for key, own in given.items()}


def _choice(option: str, choices: Collection[str]) -> Callable[[Any], str]:
    def parse(given: Any) -> str:
        if not isinstance(given, str) or given not in choices:
            raise UsageError(unknown_name(f"choice for {option}", given, choices))
        return given

    return parse


def _by_channel(parse: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def parse_each(given: Any) -> Any:
        if not isinstance(given, Mapping):
            return parse(given)
        return {key: None if own is None else parse(own) for key, own in given.items()}

    return parse_each


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "variables": _names,
    "at": Offsets.parse,
    "match": _choice("match", ["exact", "previous", "nearest"]),
    "tolerance": lambda given: offsets.duration(given, "tolerance"),
    "delay": lambda given: offsets.duration(given, "delay"),
    "member": _member,
    "region": _region,
    "crop": _crop,
    "valid": _by_channel(_valid),
    "over": _by_channel(lambda given: offsets.extent(given, "over")),
    "reduce": _by_channel(_choice("reduce", ["sum", "mean", "max", "diff"])),
    "derive": _derive,
    "onto": StreamGrid.parse,
    "method": _by_channel(_choice("method", ["nearest", "bilinear", "area"])),
    "coarsen": lambda given: whole_number(given, "coarsen", 1),
    "transform": _by_channel(_choice("transform", TRANSFORMS)),
    "normalize": _normalize,
    "fill": _by_channel(_fill),
    "defaults": tuple,
    "beside": tuple,
}
