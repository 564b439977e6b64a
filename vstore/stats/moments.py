"""Count, mean, spread and range of values, in a form that can be joined."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from vstore.schema.values import Array

COUNT, MEAN, SQUARES, LEAST, GREATEST = range(5)
"""The last axis of an array of moments. `SQUARES` sums squared distances from the mean."""
NO_VALUES = (0.0, np.nan, 0.0, np.nan, np.nan)

_BAND_CELLS = 1 << 17
"""So many cells stay in the processor's cache as float64."""


@dataclass(frozen=True)
class Stats:
    """Statistics of all finite values of a variable in a period, as `Reader.stats` gives them.

    Attributes
    ----------
    mean, std, min, max
        `std` is the population's. With a `count` of 0, all four are NaN.
    count
        The number of values.
    levels
        The same statistics as arrays over the dimensions of levels, if there are any. Leads and
        members are no levels: the statistics are over all of them.

    Examples
    --------
    >>> rain = vstore.Reader("radklim.icechunk").stats()["RR"]
    >>> rain.min, rain.levels
    (0.0, None)
    """

    mean: Any
    std: Any
    min: Any
    max: Any
    count: Any
    levels: "Stats | None" = None

    @classmethod
    def from_moments(cls, moments: Array) -> "Stats":
        """From (*levels, moment)."""
        if moments.ndim == 1:
            return cls(*(part.item() for part in _attributes(moments)))
        mean, std, least, greatest, count = _attributes(joined(moments.reshape(-1, 5)))
        levels = cls(*_attributes(moments))
        return cls(mean.item(), std.item(), least.item(), greatest.item(), count.item(), levels)


def _attributes(moments: Array) -> list[Any]:
    count, mean, squares, least, greatest = np.moveaxis(moments, -1, 0)
    with np.errstate(invalid="ignore"):
        return [mean, np.sqrt(squares / count), least, greatest, count.astype(np.int64)]


def moments_of(values: Array) -> Array:
    """From (..., cell) to (..., moment), in float64."""
    rows = values.reshape(-1, values.shape[-1])
    height = max(1, _BAND_CELLS // rows.shape[1])
    cuts = range(0, rows.shape[1], _BAND_CELLS)
    bands = np.empty((len(cuts), len(rows), 5))
    for top in range(0, len(rows), height):
        for band, left in zip(bands, cuts, strict=True):
            _fill(rows[top : top + height, left : left + _BAND_CELLS], band[top : top + height].T)
    return (joined(bands) if len(cuts) > 1 else bands[0]).reshape(*values.shape[:-1], 5)


def _fill(values: Array, moments: Array) -> None:
    """Fill (moment, row) from (row, cell)."""
    valid = np.isfinite(values)
    missing, count = None, values.shape[1]
    if not valid.all():
        if len(values) == 1 and valid.any():
            values = values[valid][None]
            count = values.shape[1]
        else:
            missing, count = ~valid, np.count_nonzero(valid, axis=1)
            values = np.where(valid, values, np.nan)
    least, greatest = np.fmin.reduce(values, axis=1), np.fmax.reduce(values, axis=1)
    wide = values.astype("f8")
    if missing is not None:
        np.copyto(wide, 0, where=missing)
    with np.errstate(invalid="ignore", over="ignore"):
        mean = np.clip(wide.sum(axis=1) / count, least, greatest)
        wide -= mean[:, None]
    if missing is not None:
        np.copyto(wide, 0, where=missing)
    moments[COUNT], moments[MEAN], moments[LEAST], moments[GREATEST] = count, mean, least, greatest
    moments[SQUARES] = np.einsum("ij,ij->i", wide, wide)


def joined(moments: Array) -> Array:
    """Join moments along the first axis, without the cancellation of a plain sum of squares."""
    counts = moments[..., COUNT]
    count = counts.sum(axis=0)
    means = np.where(counts > 0, moments[..., MEAN], 0)
    least = np.fmin.reduce(moments[..., LEAST], axis=0, initial=np.nan)
    greatest = np.fmax.reduce(moments[..., GREATEST], axis=0, initial=np.nan)
    with np.errstate(invalid="ignore", divide="ignore"):
        # Rounding must not give a constant field a spread.
        mean = np.clip((counts * means).sum(axis=0) / count, least, greatest)
    spread = np.where(counts > 0, moments[..., SQUARES] + counts * (means - mean) ** 2, 0)
    return np.stack([count, mean, spread.sum(axis=0), least, greatest], axis=-1)
