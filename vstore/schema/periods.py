"""The period that each field of a sum, mean or extreme covers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike

from vstore.schema.timeaxis import TimeAxis
from vstore.schema.values import Array, Attrs, Ints

UNKNOWN = -(2**62)
"""Stands for both ends of a period where there is no field, or its file names no period."""
PERIOD_MARK = "_period"
"""The attribute by which a parser gives periods to the scan. The store does not keep it."""

CF_METHODS = {"sum": "sum", "mean": "mean", "max": "maximum", "min": "minimum"}
"""The words of `cell_methods` for the statistics that can be reduced."""


class Periods(Struct, frozen=True):
    """The periods of one variable, in a file or in a store.

    Most steps repeat a few rows of periods, so each step only names its row.
    """

    statistic: str
    """A key of `CF_METHODS`, or another word of `cell_methods`, such as "variance"."""
    rows: Ints
    """By row and lead: start and end, in microseconds from the field's valid time."""
    row_of_step: Ints

    @classmethod
    def pack(cls, statistic: str, offsets: Array) -> Self:
        """`offsets` has the shape (steps, leads, 2), with one lead where there are none."""
        flat = offsets.reshape(len(offsets), -1)
        is_new = np.ones(len(flat), bool)
        is_new[1:] = (flat[1:] != flat[:-1]).any(axis=1)
        rows, index = flat[is_new], np.cumsum(is_new) - 1
        if len(rows) > 1:
            rows, distinct = np.unique(rows, axis=0, return_inverse=True)
            index = distinct.ravel()[index]
        return cls(statistic, Ints.pack(rows.reshape(-1, *offsets.shape[1:])), Ints.pack(index))

    def offsets(self) -> Array:
        """The inverse of `pack`."""
        return np.asarray(self.rows.unpack()[self.row_of_step.unpack()])

    def part(self, steps: slice, leads: slice) -> Self:
        return self.pack(self.statistic, self.offsets()[steps, leads])

    def table(self, axis: TimeAxis, leads: Sequence[int] = ()) -> "PeriodTable":
        """Unpacked for look-ups. `leads` are those of the variable's group, in nanoseconds."""
        rows = self.rows.unpack()
        own_leads = np.array(leads or [0], np.int64) // 1000
        stamps = axis.microseconds(axis.ticks)
        return PeriodTable(self.statistic, stamps, own_leads, rows, self.row_of_step.unpack())


@dataclass(frozen=True, eq=False)
class PeriodTable:
    """Times are in microseconds since 1970, in the store's calendar."""

    statistic: str
    stamps: Array
    leads: Array
    rows: Array
    row_of_step: Array

    def bounds(self, steps: ArrayLike, leads: ArrayLike = 0) -> tuple[Array, Array]:
        """Start and end of the fields at these indices of step and lead, which broadcast.

        Both are `UNKNOWN` where there is no period, and at the index -1 of a lacking step or lead.
        """
        steps, leads = np.asarray(steps), np.asarray(leads)
        offsets = self.rows[self.row_of_step[steps], leads]
        is_known = (offsets[..., 0] != UNKNOWN) & (steps >= 0) & (leads >= 0)
        valid = self.stamps[steps] + self.leads[leads]
        start, end = (np.where(is_known, valid + offsets[..., side], UNKNOWN) for side in (0, 1))
        return start, end

    def all_bounds(self) -> tuple[Array, Array]:
        """Start and end of every field, by step and lead."""
        return self.bounds(np.arange(len(self.stamps))[:, None], np.arange(len(self.leads)))


def period_attributes(statistic: str, start: ArrayLike, end: ArrayLike = 0) -> Attrs:
    """The attributes with which a parser declares the period of a variable's fields.

    `start` and `end` are whole seconds from the valid time, so the hour before it starts at -3600.
    Each is one number, or has the variable's dimensions of time and lead. `UNKNOWN` passes.
    """
    sides = np.stack(np.broadcast_arrays(start, end), axis=-1).astype(np.int64)
    method = CF_METHODS.get(statistic, statistic)
    return {"cell_methods": f"time: {method}", PERIOD_MARK: sides.tolist()}
