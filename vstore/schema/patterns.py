"""Saying in a few words what periods a variable's fields cover."""

import numpy as np

from vstore.schema import dates
from vstore.schema.periods import CF_METHODS, UNKNOWN, PeriodTable
from vstore.schema.values import Array

_DAY = dates.DAY // 1000
_LISTED_LENGTHS = 4


def describe_pattern(table: PeriodTable, has_runs: bool) -> str:
    """Such as "sum over 1h, back to back" or "mean, restarting every 6h"."""
    if has_runs:
        offsets = table.rows
        start, end = (offsets[..., side] + table.leads for side in (0, 1))
    else:
        offsets = table.rows[table.row_of_step]
        start, end = table.all_bounds()
    has_length = (offsets[..., 0] != UNKNOWN) & (end > start)
    start, end, offsets = start[has_length], end[has_length], offsets[has_length]
    if has_runs:
        start, end = np.unique(np.stack([start, end], 1), axis=0).T
    words = CF_METHODS.get(table.statistic, table.statistic.replace("_", " "))
    if not len(start):
        return f"{words} over periods that are not known"
    pattern = _pattern(start, end, has_runs)
    if not offsets[:, 0].any():
        pattern += ", stamped at the start"
    elif offsets[:, 1].any():
        pattern += ", stamped before the end" if offsets[:, 1].max() > 0 else ", stamped later"
    return words + pattern


def _pattern(start: Array, end: Array, has_runs: bool) -> str:
    """The periods are distinct, and in the order of time."""
    restarts = np.unique(start)
    if has_runs and not restarts.any():
        return " since the start of the run"
    lengths = _lengths(end - start)
    if len(restarts) == len(start) or lengths == "1 month":
        distances = start[1:] - end[:-1]
        if (distances < 0).any() and len(restarts) == len(start):
            return f" over {lengths}, overlapping"
        if not len(distances):
            return f" over {lengths}"
        return f" over {lengths}, {'with time between' if distances.all() else 'back to back'}"
    if len(restarts) == 1:
        return " since one start"
    intervals, counts = np.unique(np.diff(restarts), return_counts=True)
    return f", restarting every {_lengths(intervals[[counts.argmax()]])}"


def _lengths(lengths: Array) -> str:
    distinct = np.unique(lengths).tolist()
    if 28 * _DAY <= distinct[0] <= distinct[-1] <= 31 * _DAY and distinct[-1] > 28 * _DAY:
        return "1 month" if distinct != [30 * _DAY] else "30d"
    names = [dates.format_duration(length * 1000) for length in distinct]
    return " or ".join(names) if len(names) <= _LISTED_LENGTHS else f"{names[0]} to {names[-1]}"
