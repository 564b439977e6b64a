"""The coordinates along which files are joined besides time: members, levels and `stack`."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from vstore.builder.options import Options
from vstore.builder.scan.time_choice import value_dims
from vstore.builder.sources import cf
from vstore.builder.sources.source import FileVariable, Source, read_whole
from vstore.schema import dates
from vstore.schema.catalog import MEMBER_DIM
from vstore.schema.records import DURATION, AxisKind, AxisRecord, Label, UnfitFileError
from vstore.schema.time_units import MICROSECOND, decode_numbers
from vstore.schema.values import Array, Attrs, decode_text, plain_attribute

STACK_MARK = "_stack"
"""The attribute by which a parser asks for files to be joined along a coordinate."""

_MOST_LABELS = 1_000_000
_OUTDATED = {*cf.CODING_ATTRIBUTES, *cf.RANGE_ATTRIBUTES, "coordinates", "_Encoding", STACK_MARK}


@dataclass(frozen=True)
class FoundAxis:
    """`dim` is the file's dimension for it, where it has one; `variables` gave its labels."""

    record: AxisRecord
    dim: str | None
    variables: tuple[FileVariable, ...] = ()


def as_json(attrs: Attrs) -> str:
    return json.dumps(plain_attribute(attrs), default=str)


def _unfit(found: str, variable: FileVariable) -> UnfitFileError:
    way_out = "Correct --stack, or leave the files out with --exclude."
    return UnfitFileError(
        "Files cannot be joined along a coordinate", found, way_out, variable.path
    )


def read_numbers(
    source: Source, variable: FileVariable, most: int = _MOST_LABELS
) -> tuple[Array, Array]:
    """Where a variable has values, and those values, unpacked."""
    if math.prod(variable.shape) > most:
        raise ValueError(f"it has over {most:,} values")
    coding = cf.declared_coding(variable)
    stored = read_whole(source, variable).view(cf.stored_dtype(variable))
    missing = coding.missing(stored) | ~np.isfinite(stored)
    if variable.itemsize > 1 and (default := cf.default_fill(variable)) is not None:
        missing |= stored == default
    if stored.dtype.str[1:] == "i8":
        missing |= stored == np.iinfo("i8").min  # As xarray writes NaT.
    numbers = stored[~missing]
    return np.asarray(~missing), coding.decode(numbers) if coding.unpacked else numbers


def as_instants(numbers: Array, variable: FileVariable) -> Array:
    """Microseconds since 1970."""
    calendar = dates.calendar_name(variable.attrs.get("calendar"))
    return microseconds(*decode_numbers(numbers, variable.text("units"), calendar))


def as_durations(numbers: Array, variable: FileVariable) -> Array:
    """Microseconds. Counting them from an instant rounds them as times are rounded."""
    size = cf.duration_unit(variable.text("units"))
    unit = next(name for name, length in dates.UNITS.items() if length == size)
    return microseconds(*decode_numbers(numbers, f"{unit} since 1970-01-01", "standard"))


def microseconds(ticks: Array, tick_ns: int) -> Array:
    ticks_in_one = MICROSECOND // tick_ns
    return np.asarray((ticks + ticks_in_one // 2) // ticks_in_one)


def _texts(source: Source, variable: FileVariable) -> list[Label | None]:
    raw = read_whole(source, variable)
    rows = raw.reshape(-1, raw.shape[-1]) if raw.dtype == "S1" and raw.ndim else raw.ravel()
    texts = (row if isinstance(row, str) else decode_text(row.tobytes()) for row in rows)
    return [text.strip("\0 ") or None for text in texts]


def _labels(source: Source, variable: FileVariable) -> tuple[list[Label | None], str, Attrs]:
    """The values in a form that does not depend on the file, with their dtype and attributes."""
    attrs = {name: value for name, value in variable.attrs.items() if name not in _OUTDATED}
    if not variable.is_number:
        return _texts(source, variable), "|O", attrs
    present, numbers = read_numbers(source, variable)
    dtype = numbers.dtype.newbyteorder("<").str
    if cf.has_time_units(variable):
        numbers, dtype = as_instants(numbers, variable), "<i8"
        attrs["units"] = "microseconds since 1970-01-01"
    elif cf.duration_unit(variable.text("units")):
        numbers, dtype = as_durations(numbers, variable) * MICROSECOND, DURATION
        del attrs["units"]
    elif dtype == "<f4":
        # 0.1 in float32 and in float64 is one level.
        numbers = numbers.astype(str).astype("f8")
    labels = np.full(present.size, None)
    labels[present.ravel()] = numbers.tolist()
    return labels.tolist(), dtype, attrs


def _kind(variable: FileVariable, options: Options) -> AxisKind | None:
    dims = value_dims(variable)
    is_member = len(dims) <= 1 and cf.is_one_of(cf.MEMBER_NAMES, variable.name, variable.attrs)
    is_label = dims in ((), (variable.name,)) or "standard_name" in variable.attrs
    if not {variable.name, variable.path}.isdisjoint(options.stack):
        return "member" if is_member and options.forecasts else "named"
    if is_member and is_label and (options.forecasts or STACK_MARK in variable.attrs):
        return "member"
    return "level" if STACK_MARK in variable.attrs else None


def find_axes(
    source: Source,
    candidates: Sequence[FileVariable],
    options: Options,
    time_dim: str | None,
    lead_dims: Sequence[str | None],
) -> list[FoundAxis]:
    """The axes among the variables that one group sees, with the nearest group's first."""
    found: dict[str, FoundAxis] = {}
    for variable in candidates:
        if variable.dtype is None or not (kind := _kind(variable, options)):
            continue
        name = MEMBER_DIM if kind == "member" else variable.name
        dims = value_dims(variable)
        if len(dims) > 1:
            raise _unfit(f"it has the {len(dims)} dimensions {', '.join(dims)}", variable)
        dim = dims[0] if dims else None
        shares_dim = dim and dim in (*lead_dims, *(axis.dim for axis in found.values()))
        if name in found or (shares_dim and kind != "named"):
            continue
        if shares_dim:
            raise _unfit(f"files are joined along its dimension {dim} already", variable)
        try:
            labels, dtype, attrs = _labels(source, variable)
        except ValueError as error:
            raise _unfit(str(error), variable) from None
        if labels and all(label is None for label in labels):
            raise _unfit("it has no value", variable)
        if kind == "member":
            attrs["standard_name"] = cf.MEMBER_NAMES[0]
        by_step = dim is not None and dim == time_dim
        record = AxisRecord(name, kind, tuple(labels), dtype, as_json(attrs), by_step)
        found[name] = FoundAxis(record, None if by_step else dim, (variable,))
    return list(found.values())


def stations_among(axes: Sequence[FoundAxis]) -> list[FoundAxis]:
    """The axes of one label that may name a place, unlike those of members and levels."""
    named = [
        axis
        for axis in axes
        if axis.record.kind == "named" and len(axis.record.labels) == 1 and not axis.record.by_step
        if not cf.is_one_of(cf.MEMBER_NAMES, axis.record.name, json.loads(axis.record.attrs))
        if not any(cf.placing(variable, False) == "level" for variable in axis.variables)
    ]
    return [axis for axis in named if any("cf_role" in v.attrs for v in axis.variables)] or named


def axes_in_attributes(attrs: Attrs, names: Sequence[str], options: Options) -> list[FoundAxis]:
    """Those of `names` that are global attributes of one value, as CMIP's `variant_label` is."""
    axes = []
    for name in names:
        values = np.ravel(plain_attribute(attrs.get(name, [])))
        if values.size != 1:
            continue
        dtype = {"i": "<i8", "f": "<f8"}.get(values.dtype.kind, "|O")
        is_member = options.forecasts and cf.is_one_of(cf.MEMBER_NAMES, name, {})
        marks = {"standard_name": cf.MEMBER_NAMES[0]} if name in cf.MEMBER_ATTRIBUTES else {}
        record = AxisRecord(name, "named", (values.item(),), dtype, as_json(marks))
        if is_member:
            record = replace(record, name=MEMBER_DIM, kind="member")
        axes.append(FoundAxis(record, None))
    return axes
