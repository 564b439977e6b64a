"""Transforming, normalising and filling values, and the way back to physical ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.introspect import opt_func_info
from numpy.typing import ArrayLike

from vstore.sample.sources.base import Plan, Query, Source, blocks
from vstore.schema.values import Array

TRANSFORMS = {"log1p": np.log1p, "log": np.log, "sqrt": np.sqrt}
_IS_LOG1P_SLOW = all(
    loop["current"].startswith("baseline")
    for loop in opt_func_info("^log1p$", "float32").get("log1p", {}).values()
)
"""NumPy has vector code for it only on some processors, and there a mask would slow it down."""

_FARTHEST_MEAN = 128
"""In standard deviations. Up to there, float32 errs by about 1e-5 of one at most."""


def suits_float32(transform: str | None, statistics: tuple[float, float] | None) -> bool:
    """Whether a channel loses nothing of note in float32, which halves the memory to go through."""
    mean, std = statistics or (0, 1)
    return transform != "log" and 1e-15 < std < 1e15 and abs(mean) <= _FARTHEST_MEAN * std


class Pointwise(Source):
    """Applies `transform`, `normalize` and `fill`, in that order."""

    def __init__(
        self,
        child: Source,
        transform: str | None,
        statistics: Sequence[tuple[float, float]],
        fill: float | None,
        dtype: np.dtype[Any],
    ) -> None:
        """`statistics` has the mean and the standard deviation of each channel, or is empty."""
        self.children, self.channel_count, self.dtype = [child], child.channel_count, dtype
        self._transform, self._fill = transform, fill
        self._statistics = np.array(statistics).T if statistics else None

    def plan(self, query: Query) -> Plan:
        (child,) = self.children
        return child.plan(query).then(self._apply, child.shape(query), self.dtype, in_place=True)

    def _apply(self, values: Array, out: Array) -> None:
        mean = std = None
        if self._statistics is not None:
            mean, std = self._statistics.reshape(2, -1, *[1] * (out.ndim - 3))
        normalize(values, mean, std, out, self._transform, self._fill)


def normalize(
    values: Array,
    mean: ArrayLike | None,
    std: ArrayLike | None,
    out: Array,
    transform: str | None = None,
    fill: float | None = None,
) -> None:
    """Write `(transform(values) - mean) / std` to `out`, with `fill` where that is no number.

    `values` may be `out` itself or have wider floats, and is overwritten.
    """
    scaling = [
        np.broadcast_to(np.asarray(part, values.dtype), values.shape)
        for part in (mean, std)
        if part is not None
    ]
    with np.errstate(divide="ignore", invalid="ignore"):
        for index in blocks(values.shape):
            block = values[index]
            if transform == "log1p" and _IS_LOG1P_SLOW:
                # It changes neither 0 nor NaN, of which rain mostly consists.
                np.log1p(block, out=block, where=np.abs(block) > 0)
            elif transform:
                TRANSFORMS[transform](block, out=block)
            if scaling:
                block -= scaling[0][index]
                block /= scaling[1][index]
            if fill is not None:
                # The logarithm of zero is of no more use to a model than NaN.
                lacking = ~np.isfinite(block) if transform else np.isnan(block)
                if np.count_nonzero(lacking):
                    np.copyto(block, fill, where=lacking)
            if values is not out:
                out[index] = block


def denormalize(values: Any, mean: ArrayLike, std: ArrayLike) -> Any:
    """A new array or tensor, in at least float32, since half precision cannot hold a pressure."""
    if hasattr(values, "new_tensor"):
        if not values.is_floating_point() or values.element_size() < 4:
            values = values.float()
        return values * values.new_tensor(np.array(std)) + values.new_tensor(np.array(mean))
    values = np.asanyarray(values)
    dtype = np.promote_types(values.dtype, "f4")
    return values * np.asarray(std, dtype) + np.asarray(mean, dtype)


def untransform(values: Any, transform: str) -> Any:
    """A new array or tensor."""
    is_tensor = hasattr(values, "new_tensor")
    # The gradient needs the argument, which the caller may overwrite.
    values = values.clone() if is_tensor else values
    if transform == "sqrt":
        # No square root is negative, and the square of such a prediction would pass for rain.
        return values.clip(min=0) ** 2
    inverse = {"log1p": "expm1", "log": "exp"}[transform]
    return getattr(values, inverse)() if is_tensor else getattr(np, inverse)(values)
