"""Reading a source file without vstore's references, codecs and unpacking."""

import bz2
import gzip
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import cftime
import numpy as np
import xarray as xr

from vstore.builder.sources.source import Source
from vstore.schema.records import VariableRecord
from vstore.schema.values import Array, Attrs

_UNPACKING = ("_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned")


@dataclass(frozen=True)
class Truth:
    """Physical values in the file's order of dimensions. Dates are seconds since 1970."""

    values: Array
    tolerance: float = 0.0
    may_be_missing: Array | None = None
    """Where CF leaves it to the reader whether a value is a number."""

    def map(self, arrange: Callable[[Array], Array]) -> "Truth":
        mask = None if self.may_be_missing is None else arrange(self.may_be_missing)
        return Truth(arrange(self.values), self.tolerance, mask)


class DirectFile(Protocol):
    def read(self, variable: VariableRecord, box: Sequence[slice]) -> Truth | None:
        """None if the decoder cannot make sense of the variable."""

    def stamps(self, variable: VariableRecord, steps: slice) -> list[Truth]:
        """The file's ways to date these steps, one of which the store must have taken."""


def seconds_since_1970(dates: Array) -> Array:
    """Of datetime64 or cftime dates, each in its own calendar; NaN where one is missing."""
    if dates.dtype.kind == "M":
        return np.asarray((dates - np.datetime64(0, "s")) / np.timedelta64(1, "s"))
    present = np.array([isinstance(date, cftime.datetime) for date in dates.flat], bool)
    seconds = np.full(dates.size, np.nan)
    if present.any():
        found = dates.ravel()[present]
        seconds[present] = cftime.date2num(found, "seconds since 1970-01-01", found[0].calendar)
    return seconds.reshape(dates.shape)


def _through_xarray(stored: Array, attrs: Attrs) -> Array:
    dataset = xr.Dataset({"v": ("cell", stored.ravel(), attrs)})
    with warnings.catch_warnings(action="ignore"):
        return xr.decode_cf(dataset, decode_timedelta=False)["v"].values.reshape(stored.shape)


def as_dates(numbers: Array, units: str, calendar: str) -> Truth | None:
    present = ~np.isnan(numbers)
    attrs, seconds = {"units": units, "calendar": calendar}, np.full(numbers.shape, np.nan)
    try:
        seconds[present] = seconds_since_1970(_through_xarray(numbers[present], attrs))
        reference = seconds_since_1970(_through_xarray(np.zeros(1), attrs))
    except (ValueError, OverflowError):
        return None
    # vstore rounds a float to the time that it stands for.
    precision = np.finfo(numbers.dtype).eps if numbers.dtype.kind == "f" else 0
    farthest = float(np.abs(seconds[present] - reference).max(initial=0))
    return Truth(seconds, tolerance=farthest * float(precision))


def unpacked(stored: Array, attrs: Attrs) -> Array:
    """As xarray masks and scales them."""
    if stored.dtype.kind not in "iuf":
        return stored
    return _through_xarray(stored, {key: attrs[key] for key in _UNPACKING if key in attrs})


def decoded(stored: Array, attrs: Attrs, variable: VariableRecord) -> Truth | None:
    numbers, coding = unpacked(stored, attrs), variable.coding
    if numbers.dtype == "i8" and (coding.time_units or "dtype" in attrs):
        # As xarray writes NaT.
        is_missing = numbers == np.iinfo("i8").min
        numbers = np.where(is_missing, np.nan, numbers) if is_missing.any() else numbers
    if not coding.time_units:
        return Truth(numbers)
    # Bounds take their units from the time, and `time_units` may have corrected both.
    return as_dates(numbers, coding.time_units, coding.calendar or "standard")


def unzipped(data: bytes) -> bytes:
    if data.startswith(b"BZh"):
        return bz2.decompress(data)
    return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data


class ParsedFile:
    """For what no other library reads, such as computed coordinates: our parser, and xarray."""

    def __init__(self, source: Callable[[], Source]) -> None:
        self._source = source

    def read(self, variable: VariableRecord, box: Sequence[slice]) -> Truth | None:
        declared = self._source().variables[variable.source]
        stored = self._source().read(variable.source, within(box, declared.shape))
        return decoded(stored, declared.attrs, variable)

    def stamps(self, variable: VariableRecord, steps: slice) -> list[Truth]:
        return []


def within(box: Sequence[slice], shape: Sequence[int]) -> tuple[slice, ...]:
    """Text may be shorter in one file than in the store."""
    return tuple(
        slice(min(part.start, size), min(part.stop, size))
        for part, size in zip(box, shape, strict=True)
    )
