"""A variable's periods in the store: those of its files, or those that `accumulated` declares."""

import json
from collections.abc import Sequence
from functools import cache

import numpy as np

from vstore.builder.plan.axes import Axes
from vstore.builder.plan.pieces import Piece
from vstore.builder.sources import cf
from vstore.schema import dates
from vstore.schema.periods import UNKNOWN, Periods
from vstore.schema.records import VariableRecord
from vstore.schema.time_units import MICROSECOND, decode_numbers
from vstore.schema.timeaxis import TimeAxis
from vstore.schema.values import Array

_DAY = dates.DAY // MICROSECOND


def _leads(axes: Axes) -> Array:
    labels = axes.dims[axes.leads].labels if axes.leads else [0]
    return np.array(labels, np.int64) // MICROSECOND


def _places(piece: Piece, lead_dim: str | None) -> tuple[tuple[slice, slice], tuple[slice, slice]]:
    """The steps and leads of a piece: in its file, and in the store."""
    span = next((span for span in piece.spans if span.dim == lead_dim), None)
    first, start, count = (span.first, span.start, span.count) if span else (0, 0, 1)
    own = slice(piece.first, piece.first + piece.count), slice(first, first + count)
    return own, (slice(piece.start, piece.stop), slice(start, start + count))


def stated_periods(pieces: Sequence[Piece], axis: TimeAxis, axes: Axes) -> Periods | None:
    """What the files say. Where members or levels contradict each other, nothing is known.

    Raises ValueError if the files name different statistics.
    """
    statistics = {p.variable.periods.statistic for p in pieces if p.variable.periods}
    if len(statistics) > 1:
        raise ValueError(f"its files call it a {' and a '.join(sorted(statistics))}")
    if not statistics:
        return None
    offsets = np.full((len(axis), len(_leads(axes)), 2), UNKNOWN)
    is_set, is_disputed = np.zeros((2, *offsets.shape[:2]), bool)
    unpacked = cache(Periods.offsets)
    has_layers = any(span.dim != axes.leads for span in pieces[0].spans)
    for piece in pieces:
        own, place = _places(piece, axes.leads)
        periods = piece.variable.periods
        stated = unpacked(periods)[own] if periods else UNKNOWN
        if has_layers:
            is_disputed[place] |= is_set[place] & (offsets[place] != stated).any(axis=-1)
            is_set[place] = True
        offsets[place] = stated
    offsets[is_disputed] = UNKNOWN
    # Writers that know no period give it a length of zero.
    has_length = (offsets[..., 1] > offsets[..., 0]).any()
    return Periods.pack(statistics.pop(), offsets) if has_length else None


def declared_periods(
    since: str, pieces: Sequence[Piece], group: str, axis: TimeAxis, axes: Axes
) -> tuple[Periods, object]:
    """Sums since "run", "step" or the last multiple of a duration, and what all steps share.

    Raises ValueError if that cannot be told.
    """
    leads = _leads(axes)
    is_held = np.zeros((len(axis), len(leads)), bool)
    for piece in pieces:
        is_held[_places(piece, axes.leads)[1]] = True
    if since != "step":
        ages = leads[None] if axes.leads else _ages(pieces, group, axis)[:, None]
        return _sums(is_held, _since_restart(since, ages, axis)), bool((ages > 0).any())
    if not axes.leads:
        return stepwise_periods(axis, is_held[:, 0]), None
    lengths = _lead_steps(leads, is_held.any(axis=0))
    return _sums(is_held, lengths), lengths.tolist()


def stepwise_periods(axis: TimeAxis, is_held: Array) -> Periods:
    """Sums since the step before, for a variable without leads that has the steps `is_held`."""
    return _sums(is_held[:, None], _steps(axis, is_held[:, None]))


def _sums(is_held: Array, lengths: Array) -> Periods:
    is_held = is_held & (lengths >= 0)
    offsets = np.full((*is_held.shape, 2), UNKNOWN)
    offsets[is_held] = 0
    offsets[is_held, 0] = -np.broadcast_to(lengths, is_held.shape)[is_held]
    return Periods.pack("sum", offsets)


def _since_restart(since: str, ages: Array, axis: TimeAxis) -> Array:
    """The lengths of periods, for fields that are `ages` into their runs."""
    has_runs = (ages > 0).any()
    if since == "run":
        if not has_runs:
            raise ValueError("its files name no run that began before their times")
        return ages
    interval = dates.parse_duration(since) // MICROSECOND
    if has_runs:
        return np.where(ages > 0, (ages - 1) % interval + 1, ages)
    if interval > _DAY:
        raise ValueError(f"its files name no run, and {since} cannot be counted from midnight")
    return np.asarray((axis.microseconds(axis.ticks)[:, None] - 1) % _DAY % interval + 1)


def _steps(axis: TimeAxis, is_held: Array) -> Array:
    """From the stamp that was due before each: a field after a gap does not cover the gap."""
    steps = np.flatnonzero(is_held)
    own = TimeAxis(axis.ticks[steps], axis.tick_ns, axis.calendar)
    lengths = np.full(is_held.shape, UNKNOWN)
    due = own.ticks_at(own.positions_of(np.arange(1, len(own))) - 1)
    lengths[steps[1:], 0] = own.microseconds(own.ticks[1:] - due)
    if own.is_regular:
        lengths[steps[0], 0] = own.microseconds(own.ticks[0] - own.span[0] + 1)
    return lengths


def _lead_steps(leads: Array, is_held: Array) -> Array:
    """From the lead before each. A distance that is wider than both its neighbours is a gap."""
    distances = np.diff(leads[is_held], prepend=0)
    before, after = np.append(0, distances[:-1]), np.append(distances[1:], distances[-1])
    lengths = np.full(len(leads), UNKNOWN)
    lengths[is_held] = np.minimum(distances, np.maximum(before, after))
    return lengths[None]


def _ages(pieces: Sequence[Piece], group: str, axis: TimeAxis) -> Array:
    """For each step, the time since the start of its run, as far as the files tell."""
    stamps, ages = axis.microseconds(axis.ticks), np.full(len(axis), UNKNOWN)
    for piece in pieces:
        steps = slice(piece.start, piece.stop)
        ages[steps] = _ages_in_file(piece, group, stamps[steps], axis.calendar)
    return ages


def _ages_in_file(piece: Piece, group: str, stamps: Array, calendar: str) -> Array | int:
    steps = slice(piece.first, piece.first + piece.count)
    if grib := piece.variable.grib:
        return grib.ages.unpack()[steps] if grib.ages else 0

    def numbers_of(variable: VariableRecord) -> Array:
        assert variable.values is not None
        stored = variable.values.unpack(variable.dtype).ravel()
        numbers = variable.coding.decode(stored) if variable.coding.unpacked else stored
        return numbers if variable.time_axis is None else numbers[steps]

    for name, variable in piece.file.groups[group].variables.items():
        if not variable.values or variable.is_text or any(size > 1 for size in variable.shape):
            continue
        attrs, units = json.loads(variable.attrs), variable.coding.time_units
        if units and cf.is_one_of(cf.START_NAMES, name, attrs):
            ticks, tick_ns = decode_numbers(numbers_of(variable), units, calendar)
            return np.asarray(stamps - ticks // (MICROSECOND // tick_ns))
        if (size := cf.duration_unit(variable.units)) and cf.is_one_of(cf.LEAD_NAMES, name, attrs):
            seconds = np.rint(numbers_of(variable).astype("f8") * (size / dates.SECOND))
            return np.asarray(seconds.astype(np.int64) * 10**6)
    attrs = json.loads(piece.file.groups[""].attrs)
    if text := next((attrs[name] for name in cf.START_ATTRIBUTES if name in attrs), None):
        return stamps - dates.parse_date(str(text), calendar) // MICROSECOND
    return UNKNOWN
