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
_LONG_ROW = 1 << 13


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
    with np.errstate(invalid="ignore", over="ignore"):
        if rows.shape[1] > _LONG_ROW:
            cuts = range(0, rows.shape[1], _BAND_CELLS)
            wide = np.empty(min(rows.shape[1], _BAND_CELLS))
            bands = [[_of_band(row[at : at + _BAND_CELLS], wide) for row in rows] for at in cuts]
            moments = joined(np.concatenate(np.array(bands).transpose(0, 2, 1, 3)))
        else:
            height = _BAND_CELLS // rows.shape[1]
            cuts = range(0, len(rows), height)
            moments = np.concatenate([_of_short_rows(rows[at : at + height]) for at in cuts])
    return moments.reshape(*values.shape[:-1], 5)


def _of_band(values: Array, scratch: Array) -> list[tuple[float, ...]]:
    """The moments of some zeros and those of the other values. Zeros, as in rain, need no sums."""
    valid, zeros = np.isfinite(values), 0
    if not valid.all() or values[0] == 0:
        count = np.count_nonzero(valid)
        valid &= values != 0
        values = values[valid]
        zeros = int(count) - len(values)
    of_zeros = (zeros, 0.0, 0.0, 0.0, 0.0) if zeros else NO_VALUES
    if not len(values):
        return [of_zeros, NO_VALUES]
    least, greatest, wide = float(values.min()), float(values.max()), scratch[: len(values)]
    wide[...] = values
    mean = min(max(wide.sum() / len(wide), least), greatest)
    wide -= mean
    # BLAS is the quickest, and for short rows it starts no threads that would take the cores.
    rows, rest = np.split(wide, [len(wide) - len(wide) % _LONG_ROW])
    rows = rows.reshape(-1, _LONG_ROW)
    return [of_zeros, (len(wide), mean, np.vecdot(rows, rows).sum() + rest @ rest, least, greatest)]


def _of_short_rows(values: Array) -> Array:
    valid, wide = np.isfinite(values), values.astype("f8")
    missing = None if valid.all() else ~valid
    count = np.full(len(values), values.shape[1]) if missing is None else valid.sum(axis=1)

    def with_missing_as(number: float) -> Array:
        if missing is not None:
            np.copyto(wide, number, where=missing)
        return wide

    least, greatest = np.fmin.reduce(with_missing_as(np.nan), axis=1), np.fmax.reduce(wide, axis=1)
    mean = np.clip(with_missing_as(0).sum(axis=1) / count, least, greatest)
    wide -= mean[:, None]
    return np.stack([count, mean, np.vecdot(with_missing_as(0), wide), least, greatest], axis=1)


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
