"""What a stream's options mean for each of its channels."""

import math
from typing import Any

from vstore.errors import UsageError, unknown_name
from vstore.read.channels import Channel
from vstore.sample.sources.stored import Reduction
from vstore.sample.streams.errors import listed
from vstore.sample.streams.selection import DerivedChannel, Selection, inputs_of, is_timed
from vstore.sample.streams.spec import Statistics, StreamSpec
from vstore.stats.channels import mean_and_std
from vstore.stats.ranges import declared_range
from vstore.stats.stored import training_stats

_BEFORE_DERIVE = ("valid", "over", "reduce")
_AFTER_DERIVE = ("method", "transform", "normalize", "fill")


class ChannelOptions:
    """Each option holds for all channels, or is a dictionary in which the narrowest name wins."""

    def __init__(self, selection: Selection, spec: StreamSpec, default_normalize: Any) -> None:
        self._archive, self._spec, self._default = selection.archive, spec, default_normalize
        served = selection.channels
        inputs = [own for channel in served for own in inputs_of(channel)]
        self._names = {channel: selection.names_for(channel) for channel in (*served, *inputs)}
        for options, channels in ((_BEFORE_DERIVE, inputs), (_AFTER_DERIVE, served)):
            for option in options:
                self._require_known_keys(option, channels)
        declared = {c.variable for c in inputs if self.of("valid", c) == "declared"}
        if declared and not any(map(self._declared, declared)):
            raise UsageError(
                f"The files declare no one valid range for {', '.join(sorted(declared))}. "
                "Give valid=(low, high)."
            )
        if spec.reduce is not None and not any(map(self._is_timed, inputs)):
            raise UsageError("reduce needs a variable along time.")
        self.unscaled: str | None = None
        """Why the reader's normalisation cannot serve the stream. Its statistics can be taken."""
        self.statistics = {channel: self._statistics(channel) for channel in served}

    def _require_known_keys(self, option: str, channels: list[Channel]) -> None:
        given = getattr(self._spec, option)
        if not isinstance(given, dict):
            return
        names = {name for channel in channels for name in self._names[channel]}
        unknown = [key for key in given if key not in names]
        if option == "normalize" and len(unknown) < len(given):
            # The statistics of a larger stream serve a smaller one, if they leave none of it out.
            timed = filter(self._is_timed, channels)
            unknown = unknown if any(self.of(option, channel) is None for channel in timed) else []
        if unknown and option in _BEFORE_DERIVE and unknown[0] in (self._spec.derive or ()):
            raise UsageError(
                f"{option} comes before derive, so it cannot name {unknown[0]}. Name what that is "
                f"derived from, among {listed(dict.fromkeys(c.variable for c in channels))}."
            )
        if unknown:
            raise UsageError(unknown_name(f"channel in {option}", unknown[0], names))

    def of(self, option: str, channel: Channel) -> Any:
        given = getattr(self._spec, option)
        if isinstance(given, dict):
            return next((given[name] for name in self._names[channel] if name in given), None)
        return given

    def _is_timed(self, channel: Channel) -> bool:
        return any(is_timed(self._archive, own.variable) for own in inputs_of(channel))

    def _declared(self, name: str) -> tuple[float, float] | None:
        return declared_range(self._archive, name) if name in self._archive.variables else None

    def valid(self, channel: Channel) -> tuple[float, float] | None:
        given = self.of("valid", channel)
        if (
            given
            and isinstance(self._spec.valid, dict)
            and channel.variable not in self._archive.variables
        ):
            raise UsageError(f"{channel.name} is computed, so valid cannot name it.")
        ends = self._declared(channel.variable) if given == "declared" else given
        return None if ends == (-math.inf, math.inf) else ends

    def reduction(self, channel: Channel) -> Reduction | None:
        method, over = self.of("reduce", channel), self.of("over", channel)
        if method and not self._is_timed(channel):
            if isinstance(self._spec.reduce, dict):
                raise UsageError(f"{channel.name} is not stored along time, so it has no {method}.")
            return None
        if not method and over is not None and isinstance(self._spec.over, dict):
            raise UsageError(f"over names {channel.name}, so reduce must name it too.")
        if method and over is None:
            raise UsageError(f"The {method} of {channel.name} needs a duration, such as over='6h'.")
        return Reduction(method, over) if method else None

    def _statistics(self, channel: Channel) -> Statistics | None:
        own = self.of("normalize", channel)
        given = self._default if own is None else own
        if isinstance(given, Statistics):
            return given
        if given is None or given is False or not self._is_timed(channel):
            return None
        is_changed = isinstance(channel, DerivedChannel) or self.of("transform", channel)
        if is_changed or self.valid(channel) or self.reduction(channel):
            self.unscaled = (
                f"The stored statistics of {channel.name} do not describe it once it is masked, "
                "reduced, derived or transformed. Take its own with stream.stats(start, end) and "
                "give them as normalize, or give normalize=False."
            )
            if own is not None:
                raise UsageError(self.unscaled)
            return None
        stats = training_stats(self._archive, channel.variable, given)
        return Statistics(*mean_and_std(self._archive, stats, channel))
