"""Variables of dates in which some may be missing.

xarray has no missing date where it needs cftime: it fails, or gives the start of the units' epoch.
So it is handed only the dates that exist.
"""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing  # The module that xarray's guide to backends prescribes.

from vstore.errors import UsageError
from vstore.schema.layout import Coding
from vstore.schema.values import Array


class LazyDates(BackendArray):
    """A missing date is NaT, or NaN among cftime's objects."""

    def __init__(self, name: str, stored: Any, coding: Coding, options: Mapping[str, Any]) -> None:
        """`options` are the `decode_times` and `use_cftime` of `xr.decode_cf`."""
        self._name, self._stored, self._coding, self._options = name, stored, coding, options
        self.shape = stored.shape
        # As in xarray, the first and the last value decide the type.
        ends = np.array([stored[(at,) * stored.ndim].to_numpy() for at in (0, -1)])
        known = ends[~self._is_missing(ends)]
        self.dtype = self._decode(known if known.size else np.zeros(1, ends.dtype)).dtype
        if self.dtype.hasobject:
            self._options = {"decode_times": xr.coders.CFDatetimeCoder(use_cftime=True)}

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Array:
        support = indexing.IndexingSupport.OUTER
        return np.asarray(indexing.explicit_indexing_adapter(key, self.shape, support, self._read))

    def _is_missing(self, numbers: Array) -> Array:
        return np.asarray(self._coding.missing(numbers) | np.isnan(numbers))

    def _decode(self, numbers: Array) -> Array:
        coding = self._coding
        if coding.scale is not None or coding.offset is not None:
            numbers = coding.decode(numbers)
        raw = xr.Dataset({self._name: (f"{self._name}_index", numbers, coding.time_attributes())})
        try:
            with warnings.catch_warnings(action="ignore", category=xr.SerializationWarning):
                return xr.decode_cf(raw, **self._options)[self._name].to_numpy()
        except (ValueError, OverflowError):
            raise self._out_of_range(numbers) from None

    def _out_of_range(self, numbers: Array) -> UsageError:
        return UsageError(
            f"{self._name} has values from {numbers.min()} to {numbers.max()} "
            f"{self._coding.time_units}, which do not all fit into its type of date. Open it with "
            "vstore.open_dataset and decode_times=xr.coders.CFDatetimeCoder(use_cftime=True), or "
            "decode_times=False to get the numbers."
        )

    def _read(self, key: tuple[int | slice | Array, ...]) -> Array:
        numbers = np.asarray(self._stored[key].to_numpy())
        is_known = ~self._is_missing(numbers)
        values = np.full(numbers.shape, np.nan if self.dtype.hasobject else "NaT", self.dtype)
        if is_known.any():
            # Rising, so that the first and the last, by which xarray goes, are the extremes.
            known, places = np.unique(numbers[is_known], return_inverse=True)
            dates = self._decode(known)
            if dates.dtype.kind != self.dtype.kind:
                raise self._out_of_range(known)
            values[is_known] = dates[places]
        return values


def with_missing_dates(name: str, stored: Any, coding: Coding, options: Mapping[str, Any]) -> Any:
    """The decoded form of a variable that holds the stored numbers."""
    coded = {*coding.time_attributes(), *coding.packing_attributes(stored.dtype.str)}
    attrs = {key: value for key, value in stored.attrs.items() if key not in coded}
    encoding = stored.encoding | {key: stored.attrs[key] for key in coded} | {"dtype": stored.dtype}
    lazy = indexing.LazilyIndexedArray(LazyDates(name, stored, coding, options))
    return xr.Variable(stored.dims, lazy, attrs, encoding)
