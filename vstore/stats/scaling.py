"""Normalising a variable level by level, and undoing it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from vstore.read.blocks import Span
from vstore.read.channels import Channel
from vstore.schema.values import Array


@dataclass(frozen=True, eq=False)
class Scaling:
    """Mean and spread over `dims`, with a length of 1 where they do not vary."""

    dims: tuple[str, ...]
    mean: Array
    spread: Array

    def within(self, spans: Mapping[str, Span]) -> "Scaling":
        sizes = zip(self.dims, self.mean.shape, strict=True)
        cut = (*(slice(*spans[dim]) if size > 1 else slice(None) for dim, size in sizes), ...)
        return Scaling(self.dims, self.mean[cut], self.spread[cut])

    def of_channel(self, channel: Channel) -> tuple[float, float]:
        place, sizes = dict(channel.place), zip(self.dims, self.mean.shape, strict=True)
        index = tuple(place[dim] if size > 1 else 0 for dim, size in sizes)
        return float(self.mean[index]), float(self.spread[index])

    def apply(self, values: Array, out: Array) -> None:
        """`values` may be `out` or of a wider type, and is spoilt."""
        values -= self.mean.astype(values.dtype)
        np.divide(values, self.spread.astype(values.dtype), out=out)

    def undo(self, values: Any) -> Any:
        """On an array or a tensor that ends in `dims`."""
        if self.mean.size == 1:
            return values * self.spread.item() + self.mean.item()
        if hasattr(values, "new_tensor"):
            return values * values.new_tensor(self.spread) + values.new_tensor(self.mean)
        return values * self.spread.astype(values.dtype) + self.mean.astype(values.dtype)
