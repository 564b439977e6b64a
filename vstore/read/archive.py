"""The variables of one group of a snapshot, read by step index and region."""

import operator
import os
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self, cast

import numpy as np
from numpy.typing import DTypeLike

from vstore.errors import UsageError, unknown_name
from vstore.read.executor import DEFAULT_CACHE_BYTES, Executor
from vstore.read.folder import DiskSettings
from vstore.read.index import ChunkIndex
from vstore.read.memory import machine_memory
from vstore.read.plan import ChunkPlan, Request, plan_requests
from vstore.schema import dates
from vstore.schema.catalog import Catalog, Variable
from vstore.schema.dimensions import Dimensions, dimensions_of
from vstore.schema.timeaxis import TimeAxis
from vstore.schema.values import Array, lineage
from vstore.storage.location import Location, PathLike
from vstore.storage.snapshot import Snapshot

type Region = Mapping[str, slice]
type Span = tuple[int, int]
"""The start and stop of some indices."""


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
    memory = machine_memory()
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


def _portable(given: PathLike) -> str:
    """A URL as it was typed, or a path that does not depend on the working directory."""
    location = Location.parse(given)
    return location.path if location.is_local else os.fspath(given)


def _disk_settings(folder: PathLike | None, limit: float | None) -> DiskSettings | None:
    if folder is None:
        if limit is not None:
            raise UsageError("cache_dir_bytes is the size of a disk cache, so give cache_dir too.")
        return None
    if not isinstance(folder, str | os.PathLike) or not folder or "://" in os.fspath(folder):
        raise UsageError(f"cache_dir must be the path of a local folder, not {folder!r}.")
    path = Location.parse(folder).path
    if os.path.isfile(path):
        raise UsageError(f"cache_dir must be a folder, but {path} is a file.")
    if limit is None:
        return DiskSettings(path, None, time.time())
    limit = int(limit) if isinstance(limit, float) and limit.is_integer() else limit
    return DiskSettings(path, whole_number(limit, "cache_dir_bytes", 0), time.time())


class Archive:
    """One group of one snapshot, and the owner of all that is cached about it.

    It pickles as an address and its settings. With `cache_bytes=None` the cache has the default
    size, and grows where chunks span many steps.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        group: str,
        threads: int | None,
        cache_bytes: int | None,
        dtype: DTypeLike | None = None,
        disk: DiskSettings | None = None,
    ) -> None:
        self._wanted_dtype = None if dtype is None else _float_dtype(dtype)
        self.snapshot, self.group = snapshot, group
        self._threads, self._cache_bytes, self._disk = threads, cache_bytes, disk
        self.keywords: dict[str, Any] = {}
        """Those of `open` that decide which samples it serves, as plain values."""
        self._cached: dict[Hashable, Any] = {}

    @classmethod
    def open(
        cls,
        store: PathLike,
        ref: str = "main",
        group: str | None = None,
        source_root: PathLike | None = None,
        threads: int | None = None,
        cache_bytes: int | None = 0,
        dtype: DTypeLike | None = None,
        cache_dir: PathLike | None = None,
        cache_dir_bytes: float | None = None,
    ) -> Self:
        disk = _disk_settings(cache_dir, cache_dir_bytes)
        snapshot = Snapshot.open(store, ref, source_root)
        path = _timed_group(snapshot.catalog, group)
        archive = cls(snapshot, path, threads, cache_bytes, dtype, disk)
        archive.keywords = {
            "store": _portable(store),
            "source_root": None if source_root is None else _portable(source_root),
            "cache_bytes": cache_bytes,
            "dtype": None if dtype is None else np.dtype(dtype).name,
        }
        return archive

    def __reduce__(self) -> tuple[Any, ...]:
        settings = self._threads, self._cache_bytes, self._wanted_dtype, self._disk
        return type(self), (self.snapshot, self.group, *settings), {"keywords": self.keywords}

    def cached[T](self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` gave when this key was first asked for. Forks inherit it; pickles do not.

        Threads that ask at the same time may each call `make`, but all get the same value.
        """
        if key not in self._cached:
            self._cached.setdefault(key, make())
        return cast(T, self._cached[key])

    @cached_property
    def index(self) -> ChunkIndex:
        return ChunkIndex(self.snapshot, self.variables)

    @property
    def executor(self) -> Executor:
        """Each process has its own, because threads do not survive a fork."""
        return self.cached(
            ("executor", os.getpid()),
            lambda: Executor(
                self.snapshot, self.index, self._threads, self._cache_bytes, self._disk
            ),
        )

    @property
    def is_remote(self) -> bool:
        return self.snapshot.is_remote

    @property
    def cache_bytes(self) -> int:
        """The size of the cache before it has grown."""
        return DEFAULT_CACHE_BYTES if self._cache_bytes is None else self._cache_bytes

    def cache_for(self, nbytes: int) -> int:
        """The size of cache that an order is to assume, if one item's chunks take `nbytes`.

        It does not depend on this machine's memory, since all ranks must find the same order.
        """
        wanted = self.executor.make_room(nbytes)
        return max(self.cache_bytes, wanted if self._cache_bytes is None else 0)

    def warm(self, names: Iterable[str]) -> None:
        """Load a small index now: forked workers inherit it, and then need no helper."""
        self.snapshot.warm(self.variables[name] for name in names)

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

    def dtype(self, name: str) -> np.dtype[Any]:
        catalog = self.snapshot.catalog
        return self.cached(
            ("dtype", name),
            lambda: catalog.decoded_dtype(self.variables[name], catalog.groups[self.group].steps),
        )

    def served_dtype(self, name: str) -> np.dtype[Any]:
        """The dtype that the caller asked for, unless the variable holds dates or text."""
        own = self.dtype(name)
        is_dates = self.snapshot.catalog.entries(self.variables[name])[0].coding.time_units
        if self._wanted_dtype is None or own.kind not in "iufb" or is_dates:
            return own
        return self._wanted_dtype

    def choose(self, names: str | Iterable[str] | None, *, static: bool = False) -> list[str]:
        """Checked names; without any, all numeric fields along time."""
        available = self.cached(
            ("available", static),
            lambda: {n: v for n, v in self.variables.items() if (v.time_axis is None) == static},
        )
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
            spans[dim] = checked_span(dim, part, sizes[dim])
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
        variable = self.variables[name]
        return self.cached(
            ("dimensions", *self.placement(name)),
            lambda: dimensions_of(self.snapshot.catalog, self.group, variable),
        )

    def placement(self, name: str) -> tuple[tuple[str, ...], str]:
        """Variables that agree in this have the same coordinates, which are then sought once."""
        variable = self.variables[name]
        return variable.dims, str(variable.attrs.get("coordinates", ""))

    def request(
        self, name: str, steps: Sequence[int] | Array, spans: Mapping[str, Span] | None = None
    ) -> Request:
        """The same box at each step; by default the whole field."""
        variable, steps = self.variables[name], np.asarray(steps, np.int64)
        if spans is None:
            return Request(name, steps, 0, variable.shape)
        starts = [spans[dim][0] for dim in variable.dims]
        return Request(name, steps, starts, self.shape(name, spans))

    def plan(self, requests: Sequence[Request]) -> ChunkPlan:
        return plan_requests(self.index, requests)

    def fill(
        self, requests: Sequence[Request], outs: Sequence[Array], *, decoded: bool = True
    ) -> None:
        """Fill an array for each request with physical values, or else with stored ones."""
        self.executor.run(self.plan(requests), outs, decoded=decoded)

    def read(
        self, name: str, steps: Sequence[int] | Array, spans: Mapping[str, Span] | None = None
    ) -> Array:
        """Physical values, time first; a static variable has the one step 0."""
        request = self.request(name, steps, spans)
        out = self.executor.buffers.empty(request.out_shape, self.dtype(name))
        self.fill([request], [out])
        return out


def checked_span(dim: str, part: slice, size: int) -> Span:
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
