"""The periods that a file gives its fields: by a parser's mark, or by CF bounds."""

import math
import re
from contextlib import suppress
from dataclasses import replace

import numpy as np

from vstore.builder.scan.axes import FoundAxis, as_durations, as_instants, read_numbers
from vstore.builder.scan.frames import Frame
from vstore.builder.scan.times import FoundTime
from vstore.builder.sources import cf
from vstore.builder.sources.source import FileVariable, Source
from vstore.schema.periods import CF_METHODS, PERIOD_MARK, UNKNOWN, Periods
from vstore.schema.records import UnfitFileError
from vstore.schema.values import Array, lineage

_CELL_METHOD = re.compile(r"((?:[^\s:]+\s*:\s*)+)(\w+)")
_REMARK = re.compile(r"\(.*?\)")
_STATISTICS = {word: name for name, word in CF_METHODS.items()} | {
    "accumulation": "sum",
    "accumulated": "sum",
    "average": "mean",
}
_AMOUNTS = ("precipitation_amount", "rainfall_amount", "snowfall_amount")
_MOST_BOUNDS = 1 << 26
_MICROSECONDS = 10**6
_DAY = 86_400 * _MICROSECONDS


class PeriodFinder:
    """Of one file, whose variables mostly share their bounds."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._known: dict[tuple[str, str], Periods | None] = {}

    def periods_of(
        self, variable: FileVariable, frame: Frame, leads: FoundAxis | None
    ) -> Periods | None:
        """`leads` are those on which the variable lies, in a store of forecasts."""
        if frame.time is None or not len(frame.time.ticks):
            return None
        overruled, shift = self._overruled(variable, frame.time)
        dated = leads.variables if leads else self._with_leads(variable, frame.dated or overruled)
        statistic = _statistic(variable, dated)
        if statistic is None:
            return None
        dims = frame.time.dim, leads.dim if leads else None
        sizes = dict(zip(variable.dims, variable.shape, strict=True))
        shape = len(frame.time.ticks), sizes.get(str(dims[1]), 1)
        if PERIOD_MARK in variable.attrs:
            seconds = np.array(variable.attrs[PERIOD_MARK], np.int64)
            offsets = np.where(seconds == UNKNOWN, UNKNOWN, seconds * _MICROSECONDS)
            if offsets.ndim > 1:
                # A parser's `time` may count the leads of one run.
                offsets = offsets.reshape(*shape, 2)
            return Periods.pack(statistic, np.broadcast_to(_restamped(offsets, shift), (*shape, 2)))
        for parent in dated:
            if (key := (parent.path, statistic)) not in self._known:
                bounds = self._bounded(parent, dims, shape[0], shift)
                self._known[key] = None if bounds is None else Periods.pack(statistic, bounds)
            if self._known[key]:
                return self._known[key]
        return None

    def _overruled(
        self, variable: FileVariable, time: FoundTime
    ) -> tuple[tuple[FileVariable, ...], int]:
        """The time that a name or an attribute overrules, and how much later that puts it."""
        for group in lineage(variable.group):
            for own in (own for own in time.overruled if own.group == group):
                shift = 0
                with suppress(ValueError, UnfitFileError):
                    if own.is_number and math.prod(own.shape) == 1:
                        shift = int(time.ticks[0]) - self._microseconds(own, own).item()
                # Beside the start of a run, a name tells the valid time.
                if not (shift and cf.is_one_of(cf.START_NAMES, own.name, own.attrs)):
                    return (own,), shift
        return (), 0

    def _with_leads(
        self, variable: FileVariable, dated: tuple[FileVariable, ...]
    ) -> tuple[FileVariable, ...]:
        """Along valid time, the bounds of a lead tell the period where time has none."""
        if any(cf.is_one_of(cf.START_NAMES, own.name, own.attrs) for own in dated):
            return dated
        variables = self._source.variables
        linked = map(variables.__getitem__, cf.named_by(variables, variable, "coordinates"))
        return *dated, *(own for own in linked if cf.is_one_of(cf.LEAD_NAMES, own.name, own.attrs))

    def _bounded(
        self, parent: FileVariable, dims: tuple[str | None, str | None], steps: int, shift: int
    ) -> Array | None:
        """The bounds of a time or lead as offsets from it, by step and lead."""
        paths = cf.named_by(self._source.variables, parent, "bounds")
        bounds = self._source.variables[paths[0]] if paths else None
        if bounds is None or not (bounds.is_number and parent.is_number):
            return None
        names = [dim for dim, size in zip(parent.dims, parent.shape, strict=True) if size > 1]
        sides = [size for size in parent.shape if size > 1]
        # CF puts the two ends last, but not every writer does.
        pairs = [at for at, dim in enumerate(bounds.dims) if dim not in parent.dims]
        axes = sorted(range(len(bounds.dims)), key=pairs.__contains__)
        sizes = [bounds.shape[at] for at in axes if bounds.shape[at] > 1]
        if sizes != [*sides, 2] or set(names) - set(dims):
            return None
        try:
            values = self._microseconds(parent, parent).reshape(*sides, 1)
            ends = np.sort(self._microseconds(bounds, parent).transpose(axes).reshape(*sides, 2))
        except ValueError:
            return None
        offsets = _restamped(ends - values, shift)
        start, end = offsets[..., 0], offsets[..., 1]
        # Bounds far from their stamp are damaged, or are in other units.
        is_near = np.maximum(start, -end) <= end - start
        offsets[(ends[..., 0] == UNKNOWN) | ~is_near] = UNKNOWN
        order = [names.index(dim) for dim in dims if dim in names]
        shape = [sides[names.index(dim)] if dim in names else 1 for dim in dims]
        offsets = offsets.transpose(*order, -1).reshape(*shape, 2)[:steps]
        return np.broadcast_to(offsets, (steps, shape[1], 2))

    def _microseconds(self, variable: FileVariable, parent: FileVariable) -> Array:
        present, numbers = read_numbers(self._source, variable, _MOST_BOUNDS)
        described = variable if variable.text("units") else parent
        values = np.full(present.shape, UNKNOWN)
        try:
            values[present] = as_instants(numbers, described)
        except ValueError:
            # Of a time in "hours since start", the bounds still tell how long before it they lie.
            unit = described.text("units").partition(" since ")[0]
            if not cf.duration_unit(unit):
                raise
            values[present] = as_durations(numbers, replace(described, attrs={"units": unit}))
        return values


def _restamped(offsets: Array, shift: int) -> Array:
    """The ends of periods from a stamp that is `shift` later than the file's own.

    A stamp within a period, or on the day when a long one starts, only labels it in another way.
    Any other says that the file's clock is wrong, so the period moves along with the stamp.
    """
    start, end = np.moveaxis(offsets - shift, -1, 0)
    is_label = (end >= 0) & ((start <= 0) | ((start < _DAY) & (end - start >= _DAY)))
    return np.where(is_label[..., None], offsets - shift, offsets)


def _statistic(variable: FileVariable, dated: tuple[FileVariable, ...]) -> str | None:
    """The last of its `cell_methods` over time, which is the one that the bounds belong to."""
    names = {"time", *(name for own in dated for name in (own.name, *own.dims))}
    methods = [
        method.lower()
        for over, method in _CELL_METHOD.findall(_REMARK.sub("", variable.text("cell_methods")))
        if not names.isdisjoint(over.replace(":", " ").split())
    ]
    if not methods:
        # CF takes a sum for granted in what falls over a period, unlike what lies on the ground.
        return "sum" if variable.text("standard_name").endswith(_AMOUNTS) else None
    return None if methods[-1] == "point" else _STATISTICS.get(methods[-1], methods[-1])
