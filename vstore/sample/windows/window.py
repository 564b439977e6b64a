"""A window: some steps of some variables."""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from vstore.errors import UsageError, counted, printable, unknown_name
from vstore.read.archive import Archive, require_memory
from vstore.sample.items import BatchPlan, Columns, Workspace
from vstore.sample.regions import Spans, working_dtype
from vstore.sample.sources.pointwise import normalize
from vstore.sample.windows import labelled
from vstore.schema.layout import nullable
from vstore.schema.values import Array
from vstore.stats.stored import training_stats

if TYPE_CHECKING:
    import xarray as xr


class UnknownVariableError(UsageError, KeyError):
    __str__ = UsageError.__str__


class LevelStatistics(NamedTuple):
    """What normalises a variable. Both have its dimensions, of length 1 except for the levels."""

    mean: Array
    std: Array

    @classmethod
    def of(cls, archive: Archive, name: str, period: Any, spans: Spans) -> "LevelStatistics":
        """A constant level is not divided by zero, and one without values is left as it is."""
        stats, levels = training_stats(archive, name, period), archive.dimensions(name).levels
        stats, variable = stats.levels or stats, archive.variables[name]
        shape = [
            n if d in levels else 1 for d, n in zip(variable.dims, variable.shape, strict=True)
        ]
        cut = (*(slice(*spans[d]) if d in levels else slice(None) for d in variable.dims), ...)
        both = np.nan_to_num(stats.mean), np.where(stats.std > 0, stats.std, 1.0)
        return cls(*(np.reshape(numbers, shape)[cut] for numbers in both))


@dataclass(frozen=True, eq=False)
class Contents:
    """The variables and the region that each step of a window holds, and how to read them."""

    archive: Archive
    names: Sequence[str]
    spans: Spans
    statistics: Mapping[str, LevelStatistics]
    fills_gaps: bool = False

    def _number_dtype(self, name: str) -> np.dtype[Any]:
        dtype = self.archive.served_dtype(name)
        return nullable(dtype) if self.fills_gaps or name in self.statistics else dtype

    @cached_property
    def _decoded(self) -> dict[str, np.dtype[Any]]:
        """The variables that xarray decodes. Booleans are numbers where floats are called for."""
        found = {}
        for name in self.names:
            dtype = None if name in self.statistics else labelled.decoded_dtype(self.archive, name)
            if dtype is not None and (dtype.kind != "b" or self._number_dtype(name).kind != "f"):
                found[name] = dtype
        return found

    def dtype(self, name: str) -> np.dtype[Any]:
        return self._decoded[name] if name in self._decoded else self._number_dtype(name)

    def sizes(self, name: str) -> dict[str, int]:
        """Of one step. Text has lost the dimension of its characters."""
        dims = self.archive.variables[name].dims
        if name in self._decoded:
            kept = labelled.dataset_of(self.archive, name).variables[name].dims
            dims = tuple(dim for dim in dims if dim in kept)
        return {dim: self.spans[dim][1] - self.spans[dim][0] for dim in dims}

    @cached_property
    def step_bytes(self) -> int:
        return sum(prod(self.sizes(n).values()) * self.dtype(n).itemsize for n in self.names)

    def require_room(self, steps: int) -> None:
        require_memory(steps * self.step_bytes, f"A window of {counted(steps, 'step')}")

    def plan(self, groups: Sequence[Array]) -> BatchPlan:
        """Each group has steps of the store as (window, step), with -1 for one that is lacking."""
        archive, numbers = self.archive, [name for name in self.names if name not in self._decoded]
        requests = [archive.request(n, steps, self.spans) for steps in groups for n in numbers]
        chunks = {archive: archive.plan(requests)} if requests else {}

        def assemble(space: Workspace) -> Columns:
            found: dict[str, list[Array]] = {name: [] for name in self.names}
            reads, normalized = [], []
            for request in requests:
                name, shape, dtype = request.name, request.out_shape, self.dtype(request.name)
                out = (
                    space.scratch(shape, dtype) if groups[1:] else space.output(name, shape, dtype)
                )
                found[name].append(values := out)
                if name in self.statistics:
                    # Narrowing must wait until the mean is taken off.
                    if (wide := working_dtype(archive, name, dtype)) != dtype:
                        values = space.scratch(shape, wide)
                    normalized.append((values, self.statistics[name], out))
                reads.append(values)
            if chunks:
                space.read(archive, chunks[archive], reads)
            for values, (mean, std), out in normalized:
                normalize(values, mean, std, out)
            for name in self._decoded:
                found[name] = [labelled.read_decoded(archive, name, s, self.spans) for s in groups]
            if len(groups) == 1:
                return {name: arrays[0] for name, arrays in found.items()}
            return {name: [row for own in arrays for row in own] for name, arrays in found.items()}

        return BatchPlan(chunks, assemble)

    def read(self, steps: Array) -> dict[str, Array]:
        """The arrays of one window. A static variable has the one step 0."""
        self.require_room(len(steps))
        columns = self.plan([steps[None]]).assemble(Workspace())
        return {name: column[0] for name, column in columns.items()}


class Window(Mapping[str, Any]):
    """Arrays by variable name: time first, physical values, NaN where missing. They are yours.

    `Reader.read` and `Reader.windows` give windows. You can set and delete arrays. PyTorch batches
    windows into plain dictionaries, without times; the datasets of `vstore.torch` give those too.

    Examples
    --------
    >>> window = vstore.Reader("radklim.icechunk").read("2010-01-02", "2010-01-02T06:00")
    >>> window["RR"].shape
    (6, 220, 180)
    """

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(
        self, times: Array, arrays: dict[str, Any], contents: Contents, steps: Array
    ) -> None:
        self._times, self._arrays, self._contents, self._steps = times, arrays, contents, steps

    @property
    def times(self) -> Array:
        """The stamp of each step.

        Returns
        -------
        numpy.ndarray
            datetime64, or cftime dates where those cannot hold them.

        Examples
        --------
        >>> window = vstore.Reader("radklim.icechunk").windows("2h")[0]
        >>> window.times.astype("M8[h]").astype(str).tolist()
        ['2010-01-01T00', '2010-01-01T01']
        """
        return self._times

    def to_xarray(self) -> "xr.Dataset":
        """The same arrays, not copied, with their dimensions, coordinates and attributes.

        Returns
        -------
        xarray.Dataset
            Time comes first. Normalised variables have no attributes. An array that you have added
            gets the dimensions of a variable of its shape.

        Examples
        --------
        >>> window = vstore.Reader("radklim.icechunk").windows("12h")[0]
        >>> rain = window.to_xarray()["RR"]
        >>> rain.dims, rain.lat.shape, rain.units
        (('time', 'y', 'x'), (220, 180), 'kg m-2')
        """
        import xarray as xr

        contents, steps = self._contents, self._steps
        stored, time = labelled.dataset_of(contents.archive), labelled.time_dim(contents.archive)
        lengths: dict[Any, int] = {d: stop - start for d, (start, stop) in contents.spans.items()}
        lengths[time] = len(steps)
        dims = {
            name: (time, *(dim for dim in stored.variables[name].dims if dim != time))
            for name in contents.names
        }
        variables = {}
        for name, values in self._arrays.items():
            models = [name] if name in dims else dims
            fitting = (dims[m] for m in models if np.shape(values) == (*map(lengths.get, dims[m]),))
            if (own := next(fitting, None)) is None:
                raise UsageError(
                    f"{name} has the shape {np.shape(values)}, whose dimensions are not known."
                )
            is_as_stored = name in dims and name not in contents.statistics
            attrs = dict(stored.variables[name].attrs) if is_as_stored else {}
            variables[name] = xr.Variable(own, np.asarray(values), attrs)
        used = {dim for variable in variables.values() for dim in variable.dims}
        coords = {time: xr.Variable(time, self._times, stored.variables[time].attrs)}
        variables.pop(time, None)
        for name, coordinate in _coordinates(contents, steps):
            if set(coordinate.dims) <= used and name not in variables:
                coords.setdefault(name, coordinate)
        return xr.Dataset(variables, coords, dict(stored.attrs))

    def __getitem__(self, name: str) -> Any:
        if name not in self._arrays:
            raise UnknownVariableError(unknown_name("variable", name, self._arrays))
        return self._arrays[name]

    def __setitem__(self, name: str, values: Any) -> None:
        self._arrays[name] = values

    def __delitem__(self, name: str) -> None:
        del self._arrays[name]

    # PyTorch would batch a MutableMapping into a copy of the first window, with that one's times.
    update: Any = MutableMapping.update
    setdefault: Any = MutableMapping.setdefault

    def pop(self, name: str, *default: Any) -> Any:
        return self._arrays.pop(name, *default)

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __copy__(self) -> "Window":
        return Window(self._times, dict(self._arrays), self._contents, self._steps)

    def __repr__(self) -> str:
        arrays = ", ".join(f"{n} {a.dtype}{list(a.shape)}" for n, a in self._arrays.items())
        if not len(self._times):
            return printable(f"<vstore Window: {arrays}>")
        first, last = (str(time)[:19] for time in self._times[[0, -1]])
        return printable(f"<vstore Window {first} to {last}: {arrays}>")


def _coordinates(contents: Contents, steps: Array) -> Iterator[tuple[str, Any]]:
    """Lazy, and inherited ones too. Those along time are left out where a step is lacking."""
    archive, time = contents.archive, labelled.time_dim(contents.archive)
    for name, variable in archive.variables.items():
        dataset = labelled.dataset_of(archive, name)
        is_coordinate = name in dataset.coords or variable.role == "mapping"
        if is_coordinate and (variable.time_axis is None or (steps >= 0).all()):
            coordinate = dataset.variables[name]
            indexers = labelled.selection(coordinate, contents.spans) | {time: steps}
            yield name, coordinate.isel(indexers, missing_dims="ignore")
