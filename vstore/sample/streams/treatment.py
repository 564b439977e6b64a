"""What is done to a channel's values: valid, reduce, transform, normalize and fill, in order."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from vstore.errors import UsageError, unknown_name
from vstore.read.archive import Archive
from vstore.read.channels import Channel
from vstore.sample.schedule import Extent
from vstore.sample.streams import offsets
from vstore.sample.streams.selection import is_timed, names_for
from vstore.schema.values import Array
from vstore.stats.ranges import declared_range
from vstore.stats.scaling import Scaling
from vstore.stats.stored import stored_scaling

type Figures = tuple[float, float]
"""Mean and standard deviation."""

_REDUCTIONS: dict[str, Any] = {"sum": np.sum, "mean": np.mean, "max": np.max}
_TRANSFORMS = {"log1p": np.log1p, "log": np.log, "sqrt": np.sqrt}
_INVERSES = {"log1p": "expm1", "log": "exp", "sqrt": "square"}
"""Under the names that both NumPy and PyTorch give them."""


@dataclass(frozen=True)
class Treatment:
    """All but normalising, whose figures differ from level to level."""

    valid: tuple[float, float] | None = None
    reduce: str | None = None
    over: Extent | None = None
    transform: str | None = None
    fill: float | None = None

    @property
    def changes_values(self) -> bool:
        return bool(self.valid or self.reduce or self.transform)

    def mask(self, values: Array) -> None:
        if self.valid:
            with np.errstate(over="ignore"):
                outside = (values < self.valid[0]) | (values > self.valid[1])
            np.copyto(values, np.nan, where=outside)

    def reduce_into(self, fields: Array, places: Array, out: Array) -> None:
        """Make each frame of `out` from the fields at `places`: (field, frame), padded with -1."""
        for frame, own in enumerate(places.T):
            if self.reduce == "diff":
                np.subtract(fields[own[1]], fields[own[0]], out=out[frame])
            else:
                stretch = fields[own[0] : own.max() + 1]
                _REDUCTIONS[str(self.reduce)](stretch, axis=0, out=out[frame])

    def apply_transform(self, values: Array) -> None:
        if self.transform:
            with np.errstate(divide="ignore", invalid="ignore"):
                _TRANSFORMS[self.transform](values, out=values)

    def untransformed(self, values: Any) -> Any:
        """A new array or tensor."""
        inverse = _INVERSES[str(self.transform)]
        if isinstance(values, np.ndarray):
            return getattr(np, inverse)(values)
        # The gradient needs the argument, which the caller is about to overwrite.
        return getattr(values.clone(), inverse)()

    def apply_fill(self, values: Array) -> None:
        if self.fill is not None:
            # The logarithm of zero is no more use to a model than NaN.
            lacking = ~np.isfinite(values) if self.transform else np.isnan(values)
            np.copyto(values, self.fill, where=lacking)


def _is_number(value: object) -> bool:
    if getattr(value, "ndim", None) == 0 and not isinstance(value, np.generic):
        value = value.item()  # type: ignore[attr-defined]
    return isinstance(value, Real) and not isinstance(value, bool | np.timedelta64)


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list | np.ndarray) and len(value) == 2


def _choice(option: str, value: Any, choices: Collection[str]) -> str | None:
    if value is not None and (not isinstance(value, str) or value not in choices):
        raise UsageError(unknown_name(f"choice for {option}", value, choices))
    return value


class Choices:
    """A stream's options for its values, each for all channels or in a dictionary."""

    def __init__(
        self, group: Archive, channels: Sequence[Channel], given: Mapping[str, Any]
    ) -> None:
        self._group, self._given = group, defaultdict(lambda: None, given)
        self._scalings: dict[tuple[str, str], Scaling] = {}
        self._names = {channel: names_for(group, channel) for channel in channels}
        names = {name for own in self._names.values() for name in own}
        for option, value in given.items():
            keys = list(value) if isinstance(value, Mapping) else []
            unknown = [key for key in keys if key not in names]
            # The figures of a larger stream serve a smaller one, if they leave none of it out.
            is_surplus = option == "normalize" and len(unknown) < len(keys)
            if unknown and (not is_surplus or any(map(self._is_unfigured, channels))):
                raise UsageError(unknown_name(f"channel in {option}", unknown[0], names))
        declared = {c.variable for c in channels if _is_declared(self._of("valid", c))}
        if declared and not any(self._declared(name) for name in declared):
            raise UsageError(
                f"The files declare no one valid range for {', '.join(sorted(declared))}. "
                "Give valid=(low, high)."
            )
        if self._given["reduce"] is not None and not any(self._is_timed(c) for c in channels):
            raise UsageError("reduce needs a variable along time.")
        if self._given["over"] is not None and self._given["reduce"] is None:
            raise UsageError("over needs reduce: 'sum', 'mean', 'max' or 'diff'.")

    def _of(self, option: str, channel: Channel) -> Any:
        value = self._given[option]
        if isinstance(value, Mapping):
            return next((value[name] for name in self._names[channel] if name in value), None)
        return value

    def _is_timed(self, channel: Channel) -> bool:
        return is_timed(self._group, channel.variable)

    def _is_unfigured(self, channel: Channel) -> bool:
        return self._is_timed(channel) and self._of("normalize", channel) is None

    def _declared(self, name: str) -> tuple[float, float] | None:
        return declared_range(self._group, name) if name in self._group.variables else None

    def _valid(self, channel: Channel) -> tuple[float, float] | None:
        given = self._of("valid", channel)
        if given is None or _is_declared(given):
            return given and self._declared(channel.variable)
        if _is_pair(given) and all(end is None or _is_number(end) for end in given):
            low = -math.inf if given[0] is None else float(given[0])
            high = math.inf if given[1] is None else float(given[1])
            if low <= high:
                return None if (low, high) == (-math.inf, math.inf) else (low, high)
        raise UsageError(f"valid takes (low, high), of which one may be None, not {given!r}.")

    def _reduction(self, channel: Channel) -> tuple[str | None, Extent | None]:
        reduce = _choice("reduce", self._of("reduce", channel), [*_REDUCTIONS, "diff"])
        over = self._of("over", channel)
        if reduce and not self._is_timed(channel):
            if isinstance(self._given["reduce"], Mapping):
                raise UsageError(f"{channel.name} is not stored along time, so it has no {reduce}.")
            return None, None
        if not reduce and over is not None and isinstance(self._given["over"], Mapping):
            raise UsageError(f"over names {channel.name}, so reduce must name it too.")
        if reduce and over is None:
            raise UsageError(f"The {reduce} of {channel.name} needs a duration, such as over='6h'.")
        return reduce, offsets.extent(over, "over") if reduce else None

    def treatment(self, channel: Channel) -> Treatment:
        fill = self._of("fill", channel)
        if fill is not None and not _is_number(fill):
            raise UsageError(f"fill is the number that replaces NaN, not {fill!r}.")
        reduce, over = self._reduction(channel)
        return Treatment(
            valid=self._valid(channel),
            reduce=reduce,
            over=over,
            transform=_choice("transform", self._of("transform", channel), _TRANSFORMS),
            fill=None if fill is None else float(fill),
        )

    def is_default(self, channel: Channel) -> bool:
        """Whether it is left to the reader how a channel is normalised."""
        return self._of("normalize", channel) is None

    def figures(self, channel: Channel, default: Any) -> tuple[Figures | None, bool]:
        """What normalises a channel, and whether that comes from the stored statistics."""
        given = default if self.is_default(channel) else self._of("normalize", channel)
        is_listed = isinstance(self._given["normalize"], Mapping) and not self.is_default(channel)
        if is_listed and _is_pair(given) and all(map(_is_number, given)):
            mean, std = map(float, given)
            if not (math.isfinite(mean) and math.isfinite(std) and std >= 0):
                raise UsageError(
                    f"{channel.name} cannot be normalised by a mean of {mean} and a std of {std}. "
                    "Take the figures of a period in which it has values."
                )
            return (mean, std or 1.0), False
        if given is None or given is False:
            return None, False
        if given is not True and (not _is_pair(given) or isinstance(given[0], float)):
            raise UsageError(
                "normalize takes the (start, end) of the training period, "
                f"{{channel: (mean, std)}} or False, not {given!r}."
            )
        if not self._is_timed(channel):
            return None, False
        if self.treatment(channel).changes_values:
            return None, True
        key = channel.variable, repr(given)
        if key not in self._scalings:
            self._scalings[key] = stored_scaling(self._group, channel.variable, given)
        return self._scalings[key].of_channel(channel), True


def _is_declared(given: object) -> bool:
    return isinstance(given, str) and given == "declared"
