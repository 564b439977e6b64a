"""A window: some steps of some variables."""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from vstore.errors import UsageError, counted, printable, unknown_name
from vstore.read.archive import Archive, require_memory
from vstore.sample.epochs import Plan, Workspace
from vstore.sample.regions import RegionRead, Spans, fill_scaled
from vstore.sample.windows import labelled
from vstore.schema.layout import nullable
from vstore.schema.values import Array
from vstore.stats.scaling import Scaling

if TYPE_CHECKING:
    import xarray as xr


class UnknownVariableError(UsageError, KeyError):
    __str__ = UsageError.__str__


@dataclass(frozen=True, eq=False)
class Contents:
    """What windows hold, whatever their steps."""

    group: Archive
    names: Sequence[str]
    spans: Spans
    scalings: Mapping[str, Scaling]
    fills_gaps: bool = False

    def _number_dtype(self, name: str) -> np.dtype[Any]:
        dtype = self.group.served_dtype(name)
        return nullable(dtype) if self.fills_gaps or name in self.scalings else dtype

    @cached_property
    def _decoded(self) -> dict[str, np.dtype[Any]]:
        """The variables that xarray decodes. Booleans are numbers where floats are called for."""
        found = {}
        for name in self.names:
            dtype = None if name in self.scalings else labelled.decoded_dtype(self.group, name)
            if dtype is not None and (dtype.kind != "b" or self._number_dtype(name).kind != "f"):
                found[name] = dtype
        return found

    def dtype(self, name: str) -> np.dtype[Any]:
        return self._decoded[name] if name in self._decoded else self._number_dtype(name)

    def sizes(self, name: str) -> dict[str, int]:
        """Of one step. Text has lost the dimension of its characters."""
        dims = self.group.variables[name].dims
        if name in self._decoded:
            kept = labelled.dataset_of(self.group, name).variables[name].dims
            dims = tuple(dim for dim in dims if dim in kept)
        return {dim: self.spans[dim][1] - self.spans[dim][0] for dim in dims}

    @cached_property
    def step_bytes(self) -> int:
        return sum(prod(self.sizes(n).values()) * self.dtype(n).itemsize for n in self.names)

    def plan(self, steps: Array, ticks: Array | None) -> "Plan[Window]":
        """For steps of the store, with -1 for one that is lacking."""
        require_memory(len(steps) * self.step_bytes, f"A window of {counted(len(steps), 'step')}")
        numbers = [name for name in self.names if name not in self._decoded]
        regions = {name: RegionRead(self.group, name, steps, self.spans) for name in numbers}

        def assemble(space: Workspace) -> Window:
            arrays, outs = dict.fromkeys(self.names), []
            for name, region in regions.items():
                out = arrays[name] = space.output(name, region.shape, self._number_dtype(name))
                scaling = self.scalings[name].within(self.spans) if name in self.scalings else None
                outs.append((region, out, scaling))
            fill_scaled(space, outs, self.group)
            for name in self._decoded:
                arrays[name] = labelled.read_decoded(self.group, name, steps, self.spans)
            times = None if ticks is None else self.group.axis.to_dates(ticks)
            return Window(times, arrays, (self, steps))

        return Plan([read for region in regions.values() for read in region.reads], assemble)


class Window(MutableMapping[str, Any]):
    """Arrays by variable name: time first, physical values, NaN where missing. They are yours.

    `Reader.read` and `Reader.windows` give windows. They are mutable mappings because PyTorch then
    converts and batches them as they are.

    Examples
    --------
    >>> window = vstore.Reader("radklim.icechunk").read("2010-01-02", "2010-01-02T06:00")
    >>> window["RR"].shape
    (6, 220, 180)
    """

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(
        self,
        times: Array | None,
        arrays: dict[str, Any],
        source: tuple[Contents, Array] | None = None,
    ) -> None:
        self._times, self._arrays, self._source = times, arrays, source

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
        if self._times is None:
            raise AttributeError(
                "A batch of windows has no times; the datasets of vstore.torch give them."
            )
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

        if self._times is None or self._source is None:
            raise UsageError("Only a single window, as a Reader gave it, has coordinates.")
        contents, steps = self._source
        stored, time = labelled.dataset_of(contents.group), labelled.time_dim(contents.group)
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
            is_as_stored = name in dims and name not in contents.scalings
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
        # Batching stacks windows into a copy of the first, whose times would pass for all.
        if name in self._arrays and np.ndim(values) > np.ndim(self._arrays[name]):
            self._times = None
        self._arrays[name] = values

    def __delitem__(self, name: str) -> None:
        del self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __copy__(self) -> "Window":
        return Window(self._times, dict(self._arrays), self._source)

    def __repr__(self) -> str:
        arrays = ", ".join(f"{n} {a.dtype}{list(a.shape)}" for n, a in self._arrays.items())
        if self._times is None or not len(self._times):
            return printable(f"<vstore Window: {arrays}>")
        first, last = (str(time)[:19] for time in self._times[[0, -1]])
        return printable(f"<vstore Window {first} to {last}: {arrays}>")


def _coordinates(contents: Contents, steps: Array) -> Iterator[tuple[str, Any]]:
    """Lazy, and inherited ones too. Those along time are left out where a step is lacking."""
    group, time = contents.group, labelled.time_dim(contents.group)
    for name, variable in group.variables.items():
        dataset = labelled.dataset_of(group, name)
        is_coordinate = name in dataset.coords or variable.role == "mapping"
        if is_coordinate and (variable.time_axis is None or (steps >= 0).all()):
            coordinate = dataset.variables[name]
            indexers = labelled.selection(coordinate, contents.spans) | {time: steps}
            yield name, coordinate.isel(indexers, missing_dims="ignore")
