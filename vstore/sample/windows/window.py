"""A window: some steps of some variables."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any

import numpy as np

from vstore.errors import UsageError, printable, unknown_name
from vstore.sample.windows import labelled
from vstore.sample.windows.contents import Contents
from vstore.schema.values import Array

if TYPE_CHECKING:
    import xarray as xr


class UnknownVariableError(UsageError, KeyError):
    __str__ = UsageError.__str__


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
    popitem: Any = MutableMapping.popitem
    clear: Any = MutableMapping.clear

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
