"""The variables of one group of a snapshot, read by step index and region."""

import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from vstore.errors import UsageError, unknown_name
from vstore.read.arrays import PerProcess, Request
from vstore.read.blocks import Job, Span, jobs_of
from vstore.schema import dates
from vstore.schema.catalog import Catalog, Variable
from vstore.schema.dimensions import Dimensions, dimensions_of
from vstore.schema.timeaxis import TimeAxis
from vstore.schema.values import Array, lineage
from vstore.storage.location import PathLike
from vstore.storage.snapshot import Snapshot

type Region = Mapping[str, slice]


def whole_number(value: Any, name: str, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = least - 1
    if number < least or isinstance(value, bool):
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return number


def require_memory(nbytes: int, what: str) -> None:
    """The system may grant such an array, and kill the process once it is half filled."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if nbytes > memory:
        raise UsageError(
            f"{what} would take {nbytes / 1e9:,.1f} GB, and this machine has {memory / 1e9:,.1f} "
            "GB. Read a shorter period, a region or fewer variables at a time."
        )


def names_of(given: str | Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(dict.fromkeys(given))


def _float_dtype(given: DTypeLike) -> np.dtype[Any]:
    """Only floats can hold NaN for what is missing."""
    try:
        dtype = np.dtype(given)
    except (TypeError, ValueError):
        dtype = np.dtype(object)
    if dtype not in (np.float16, np.float32, np.float64):
        raise UsageError(f"dtype must be 'float16', 'float32' or 'float64', not {given!r}.")
    return dtype


def _timed_group(catalog: Catalog, group: str | None) -> str:
    """The group to read from; without a name, the topmost one that has a time axis."""
    timed = [path for path, candidate in catalog.groups.items() if candidate.axis]
    path = catalog.group_path(group)
    if group is None and all(timed[0] in lineage(other) for other in timed):
        path = timed[0]
    if path not in timed:
        raise UsageError(
            f"The group /{path} has no time axis. Pass group= one of: {', '.join(timed)}."
        )
    return path


class Archive:
    """Pickles as an address and a few settings."""

    def __init__(
        self,
        snapshot: Snapshot,
        group: str,
        threads: int | None,
        cache_bytes: int,
        dtype: DTypeLike | None = None,
    ) -> None:
        self._wanted_dtype = None if dtype is None else _float_dtype(dtype)
        self.snapshot, self.group, self.cache_bytes = snapshot, group, cache_bytes
        self.arrays = PerProcess(snapshot, threads, cache_bytes)

    @classmethod
    def open(
        cls,
        store: PathLike,
        ref: str = "main",
        group: str | None = None,
        source_root: PathLike | None = None,
        threads: int | None = None,
        cache_bytes: int = 0,
        dtype: DTypeLike | None = None,
    ) -> Self:
        snapshot = Snapshot.open(store, ref, source_root)
        return cls(snapshot, _timed_group(snapshot.catalog, group), threads, cache_bytes, dtype)

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("variables", "_dtypes", "axis")}

    @cached_property
    def axis(self) -> TimeAxis:
        return self.snapshot.axis(self.group)

    @cached_property
    def variables(self) -> dict[str, Variable]:
        """The group's own, and the static ones that it inherits."""
        groups = self.snapshot.catalog.groups
        inherited = {
            name: variable
            for path in reversed(lineage(self.group)[1:])
            for name, variable in groups[path].variables.items()
            if variable.time_axis is None
        }
        return inherited | groups[self.group].variables

    @cached_property
    def _dtypes(self) -> dict[str, np.dtype[Any]]:
        return {}

    def dtype(self, name: str) -> np.dtype[Any]:
        if name not in self._dtypes:
            steps = self.snapshot.catalog.groups[self.group].steps
            self._dtypes[name] = self.snapshot.catalog.decoded_dtype(self.variables[name], steps)
        return self._dtypes[name]

    def served_dtype(self, name: str) -> np.dtype[Any]:
        """The dtype that the caller asked for, unless the variable holds dates or text."""
        own = self.dtype(name)
        is_dates = self.snapshot.catalog.entries(self.variables[name])[0].coding.time_units
        if self._wanted_dtype is None or own.kind not in "iufb" or is_dates:
            return own
        return self._wanted_dtype

    def choose(self, names: str | Iterable[str] | None, *, static: bool = False) -> list[str]:
        """Checked names; without any, all numeric fields along time."""
        available = [n for n, v in self.variables.items() if (v.time_axis is None) == static]
        if names is None:
            names = [n for n in available if self.snapshot.catalog.is_field(self.variables[n])]
        chosen = names_of(names)
        for name in chosen:
            if name not in available:
                kind = "static variable" if static else "variable along time"
                hint = ""
                if name in self.variables:
                    hint = f" {name} lies along time." if static else f" {name} is static."
                raise UsageError(unknown_name(kind, name, available) + hint)
        if not chosen and not static:
            raise UsageError(f"Name the variables to read. Available: {', '.join(available)}.")
        return chosen

    def spans(self, names: Iterable[str], region: Region | None) -> dict[str, Span]:
        """A checked region, with every dimension of the variables."""
        sizes: dict[str, int] = {}
        for variable in map(self.variables.__getitem__, names):
            sizes |= dict(zip(variable.dims, variable.shape, strict=True))
        spans = {dim: (0, size) for dim, size in sizes.items()}
        if region is not None and not isinstance(region, Mapping):
            raise UsageError(f"A region maps dimensions ({', '.join(sizes)}) to slices.")
        for dim, part in (region or {}).items():
            if dim not in sizes:
                raise UsageError(unknown_name("dimension", dim, sizes))
            spans[dim] = _span(dim, part, sizes[dim])
        return spans

    def period(self, start: dates.Instant | None, end: dates.Instant | None) -> tuple[int, int]:
        """The ticks of a [start, end) that meets the data; None stands for its ends."""
        first = int(self.axis.ticks[0]) if start is None else self.axis.tick_of(start)
        stop = self.axis.span[1] if end is None else self.axis.tick_of(end)
        if start is not None and end is not None and stop <= first:
            raise UsageError(f"The period from {start} to {end} is empty: it excludes its end.")
        if first > self.axis.ticks[-1] or stop <= self.axis.ticks[0]:
            raise UsageError(
                f"The period from {start or 'the start'} to {end or 'the end'} lies outside the "
                f"data, which covers {self.axis.describe_range()}."
            )
        return first, stop

    def step_range(self, start: dates.Instant | None, end: dates.Instant | None) -> range:
        return range(*np.searchsorted(self.axis.ticks, self.period(start, end)).tolist())

    def shape(self, name: str, spans: Mapping[str, Span]) -> tuple[int, ...]:
        return tuple(spans[dim][1] - spans[dim][0] for dim in self.variables[name].dims)

    def dimensions(self, name: str) -> Dimensions:
        return dimensions_of(self.snapshot.catalog, self.group, self.variables[name])

    def read(
        self, name: str, steps: Sequence[int] | Array, spans: Mapping[str, Span] | None = None
    ) -> Array:
        """Physical values, time first; a static variable has the one step 0."""
        read = Read(self, name, steps, self.spans([name], None) if spans is None else spans)
        reader = self.arrays.get()
        out = reader.buffers.empty(read.shape, self.dtype(name))
        reader.read([read.into(out)])
        return out


@dataclass(frozen=True, eq=False)
class Read:
    """Steps of one variable within `spans`; -1 is a lacking step, and a static field has [0]."""

    fields: Archive
    name: str
    steps: Sequence[int] | Array
    spans: Mapping[str, Span]

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.steps), *self.fields.shape(self.name, self.spans))

    @property
    def jobs(self) -> list[Job]:
        variable = self.fields.variables[self.name]
        return jobs_of(self.fields.snapshot.catalog, variable, self.steps, self._region)[0]

    @property
    def _region(self) -> tuple[Span, ...]:
        return tuple(self.spans[dim] for dim in self.fields.variables[self.name].dims)

    def into(self, out: Array) -> Request:
        return Request(self.fields.variables[self.name], self.steps, self._region, out)


def _span(dim: str, part: slice, size: int) -> Span:
    ends = (part.start, part.stop) if isinstance(part, slice) else (None,)
    if (
        len(ends) < 2
        or part.step not in (None, 1)
        or not all(e is None or isinstance(e, int | np.integer) for e in ends)
    ):
        raise UsageError(
            f"The region of {dim} must be a slice of indices without a step, not {part!r}."
        )
    start, stop, _ = part.indices(size)
    if start >= stop or any(abs(end or 0) > size for end in ends):
        raise UsageError(
            f"The region {dim}={part.start}:{part.stop} is empty or reaches outside the grid, "
            f"where {dim} runs from 0 to {size}."
        )
    return start, stop
