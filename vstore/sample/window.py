"""A window: some steps of some variables."""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from vstore.errors import UsageError, unknown_name
from vstore.read.blocks import Span
from vstore.read.group import GroupReader
from vstore.schema.layout import nullable
from vstore.schema.values import Array


class UnknownVariableError(UsageError, KeyError):
    __str__ = UsageError.__str__


class Window(MutableMapping[str, Any]):
    """Arrays by variable name: time first, physical values, NaN where missing. They are yours.

    It is a mutable mapping because PyTorch then converts and batches it as it is.
    """

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(self, times: Array | None, arrays: dict[str, Any]) -> None:
        self._times, self._arrays = times, arrays

    @property
    def times(self) -> Array:
        if self._times is None:
            raise AttributeError(
                "A batch of windows has no times; the datasets of vstore.torch give them."
            )
        return self._times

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
        return Window(self._times, dict(self._arrays))

    def __repr__(self) -> str:
        arrays = ", ".join(f"{n} {a.dtype}{list(a.shape)}" for n, a in self._arrays.items())
        if self._times is None or not len(self._times):
            return f"<vstore Window: {arrays}>"
        first, last = (str(time)[:19] for time in self._times[[0, -1]])
        return f"<vstore Window {first} to {last}: {arrays}>"


def window_dtype(fields: GroupReader, name: str, *, fills_gaps: bool = False) -> np.dtype[Any]:
    needs_floats = fills_gaps or name in fields.scalings
    return nullable(fields.dtype(name)) if needs_floats else fields.dtype(name)


def read_window(
    fields: GroupReader,
    names: Sequence[str],
    steps: Array,
    ticks: Array,
    spans: Mapping[str, Span],
    *,
    fills_gaps: bool = False,
) -> Window:
    arrays = {
        name: fields.empty(
            name, len(steps), spans, window_dtype(fields, name, fills_gaps=fills_gaps)
        )
        for name in names
    }
    fields.fill([(name, steps, out) for name, out in arrays.items()], spans)
    for name, values in arrays.items():
        arrays[name] = decode_like_xarray(fields, name, values)
    return Window(fields.axis.to_dates(ticks), arrays)


def decode_like_xarray(fields: GroupReader, name: str, values: Array) -> Array:
    """Dates as dates and characters as strings, as xarray gives them."""
    coding = fields.snapshot.catalog.arrays[fields.variables[name].segments[0].path].coding
    if coding.time_units:
        import xarray as xr

        variable = xr.Variable("cell", values.ravel(), coding.time_attributes())
        return xr.coders.CFDatetimeCoder().decode(variable).to_numpy().reshape(values.shape)
    if values.dtype == "S1" and values.ndim > 1:
        return values.view(f"S{values.shape[-1]}")[..., 0]
    return values
