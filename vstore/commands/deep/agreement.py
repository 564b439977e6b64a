"""Whether what a store serves is what its file holds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vstore.builder.plan.planner import Plan
from vstore.builder.sources import cf
from vstore.commands.deep.direct import Truth, seconds_since_1970
from vstore.commands.deep.served import Served
from vstore.schema.catalog import Catalog
from vstore.schema.records import VariableRecord
from vstore.schema.values import Array

_DATES_AGREE_WITHIN = 1e-5
"""Seconds. A float64 holds a far date no closer."""
_CONVERSION_ERROR = 2.0**-22


class Fault(NamedTuple):
    step: int
    what: str


def of_arrays(plan: Plan, catalog: Catalog) -> str:
    """The plan says which file belongs where, so it must be the one that the store has."""
    for path, array in plan.arrays.items():
        entry, stored = array.fit.entry, catalog.arrays.get(path)
        if array.fit.pieces and (
            not stored or (stored.steps, stored.shape) != (entry.steps, entry.shape)
        ):
            return f"this version of vstore lays {path} out differently. Run `vstore build` first."
    return ""


def _in_units_of(variable: VariableRecord, served: Served) -> tuple[Array, bool]:
    """The served values as numbers like the file's, and whether that took arithmetic."""
    values, unit = served.values, cf.duration_unit(variable.units)
    if variable.coding.time_units and values.dtype.kind in "MO":
        return seconds_since_1970(values), False
    if unit and values.dtype.kind == "m":
        return values / np.timedelta64(unit, "ns"), True
    if unit and (own := cf.duration_unit(served.units)) and own != unit:
        return values.astype("f8") * own / unit, True
    return values, False


def _first_fault(found: Array, truth: Truth, tolerance: float) -> Fault | None:
    due = truth.values
    if due.dtype.kind not in "iuf":
        differs = found.astype(due.dtype) != due
    else:
        is_missing = np.isnan(found)
        differs = (found != due) & ~(is_missing & np.isnan(due))
        if tolerance and differs.any():
            with np.errstate(invalid="ignore"):
                differs &= ~(np.abs(found - due) <= tolerance)
        if truth.may_be_missing is not None:
            differs &= ~(is_missing & truth.may_be_missing)
    if not differs.any():
        return None
    at = np.unravel_index(int(differs.argmax()), differs.shape)
    return Fault(int(at[0]), f"{found[at]} for {due[at]}")


def of_values(served: Served, truth: Truth, variable: VariableRecord) -> Fault | None:
    found, is_converted = _in_units_of(variable, served)
    tolerance = truth.tolerance + (_DATES_AGREE_WITHIN if variable.coding.time_units else 0)
    if is_converted or (variable.coding.unpacked == "float32" and served.unpacks_in_float64):
        magnitudes = np.abs(truth.values[np.isfinite(truth.values)])
        largest = max(float(magnitudes.max(initial=0)), abs(variable.coding.offset or 0))
        tolerance += largest * _CONVERSION_ERROR
    return _first_fault(found, truth, tolerance)


def of_stamps(served: Served, choices: Sequence[Truth]) -> Fault | None:
    if served.stamps is None or not choices:
        return None
    found = seconds_since_1970(served.stamps)
    faults = []
    for choice in choices:
        due = np.where(np.isnan(choice.values), found, choice.values)
        fault = _first_fault(found, Truth(due), choice.tolerance + _DATES_AGREE_WITHIN)
        if fault is None:
            return None
        faults.append(fault)
    step = faults[0].step
    error = found[step] - choices[0].values[step]
    return Fault(step, f"the time {served.stamps[step]}, {error:+g} s from the file's")
