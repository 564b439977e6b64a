"""The periods that a file gives its fields: by a parser's mark, or by CF bounds."""

import re
from contextlib import suppress

import numpy as np

from vstore.builder.scan.axes import (
    FoundAxis,
    as_durations,
    as_instants,
    microseconds,
    read_numbers,
)
from vstore.builder.scan.frames import Frame
from vstore.builder.scan.times import FoundTime
from vstore.builder.sources import cf
from vstore.builder.sources.source import FileVariable, Source
from vstore.schema.periods import CF_METHODS, PERIOD_MARK, UNKNOWN, Periods
from vstore.schema.records import UnfitFileError
from vstore.schema.values import Array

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
        times = frame.dated or self._agreeing_times(variable, frame.time)
        dated = leads.variables if leads else self._with_leads(variable, times)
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
            return Periods.pack(statistic, np.broadcast_to(offsets, (*shape, 2)))
        for parent in dated:
            if (key := (parent.path, statistic)) not in self._known:
                bounds = self._bounded(parent, dims, shape[0])
                self._known[key] = None if bounds is None else Periods.pack(statistic, bounds)
            if self._known[key]:
                return self._known[key]
        return None

    def _agreeing_times(self, variable: FileVariable, time: FoundTime) -> tuple[FileVariable, ...]:
        """A file that its name or an attribute dates has bounds too, if its own time agrees."""
        variables, stamps = self._source.variables, microseconds(time.ticks, time.tick_ns)
        linked = cf.named_by(variables, variable, "coordinates")
        agreeing = []
        for path in [*cf.find(variables, variable.group, variable.dims), *linked]:
            own = variables[path]
            if own.is_number and own.text("bounds") and " since " in own.text("units"):
                # An unreadable time is the usual reason to date a file by its name.
                with suppress(ValueError, UnfitFileError):
                    if np.array_equal(self._microseconds(own, own).ravel(), stamps):
                        agreeing.append(own)
        return tuple(agreeing)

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
        self, parent: FileVariable, dims: tuple[str | None, str | None], steps: int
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
        offsets = ends - values
        start, end = offsets[..., 0], offsets[..., 1]
        # Bounds far from their stamp are damaged, or are in other units.
        is_near = np.maximum(start, -end) <= end - start
        offsets[(values[..., 0] == UNKNOWN) | (ends[..., 0] == UNKNOWN) | ~is_near] = UNKNOWN
        order = [names.index(dim) for dim in dims if dim in names]
        shape = [sides[names.index(dim)] if dim in names else 1 for dim in dims]
        offsets = offsets.transpose(*order, -1).reshape(*shape, 2)[:steps]
        return np.broadcast_to(offsets, (steps, shape[1], 2))

    def _microseconds(self, variable: FileVariable, parent: FileVariable) -> Array:
        present, numbers = read_numbers(self._source, variable, _MOST_BOUNDS)
        described = variable if variable.text("units") else parent
        is_duration = cf.duration_unit(described.text("units"))
        values = np.full(present.shape, UNKNOWN)
        values[present] = (as_durations if is_duration else as_instants)(numbers, described)
        return values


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
