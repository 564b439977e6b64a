"""What an item's values mean: their physical units, their times, members and cells."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from vstore.errors import UsageError, unknown_name
from vstore.read.archive import Span, whole_number
from vstore.read.geography import coordinate_of
from vstore.sample.forecast.fields import Fields, free_name, member_dim
from vstore.sample.sets.assembly import Piece
from vstore.sample.sets.concat import SampleSet, joins_of
from vstore.sample.sets.join import Join
from vstore.sample.streams.grid import Coordinate
from vstore.sample.streams.offsets import NEVER
from vstore.sample.streams.stream import Stream
from vstore.schema.timeaxis import TimeAxis
from vstore.schema.values import Array, Attrs

if TYPE_CHECKING:
    import xarray as xr

TIME_ATTRS: dict[str, Attrs] = {
    "time": {"standard_name": "forecast_reference_time", "long_name": "start of the forecast"},
    "step": {"standard_name": "forecast_period", "long_name": "time since the start"},
    "valid_time": {"standard_name": "time", "long_name": "time that the values are for"},
}


def require_stream(samples: SampleSet, name: str) -> None:
    if not isinstance(name, str) or name not in joins_of(samples)[0].streams:
        raise UsageError(unknown_name("stream", name, joins_of(samples)[0].streams))


def as_numpy(values: Any) -> Array:
    """A tensor may be on a GPU, carry gradients, or have floats that NumPy lacks."""
    if hasattr(values, "new_tensor"):
        values = values.detach().cpu()
        values = (values.float() if values.is_floating_point() else values).numpy()
    return np.ma.filled(values.astype("f4"), np.nan) if np.ma.isMA(values) else np.asarray(values)


def checked_values(join: Join, name: str, values: Any, count: int | None = None) -> Array:
    """Of one item, or of a batch of `count`. They come as ([item,] step, channel, *grid)."""
    stream, batch = join.streams[name], () if count is None else (count,)
    try:
        array = as_numpy(values)
    except (TypeError, ValueError, RuntimeError):
        array = np.array(None)
    if array.dtype.kind not in "iufb":
        raise UsageError(
            f"The values of {name!r} must be an array or a tensor of numbers, not "
            f"{type(values).__name__}."
        )
    if array.shape != (shape := (*batch, *join.shape(name))):
        dims = [*["item"] * len(batch), *["step"] * stream.has_steps, "channel", *stream.grid.dims]
        raise UsageError(
            f"The values of {name!r} must have the shape {shape}, which is ({', '.join(dims)}), "
            f"but these have {array.shape}."
        )
    return array if stream.has_steps else np.expand_dims(array, len(batch))


def valid_times(stream: Stream, anchors: Array) -> Array:
    """As (anchor, step), in microseconds. Steps that the store lacks yet continue its cycle."""
    times = stream.timing.wanted(anchors)
    if (times < NEVER // 2).any() and stream.spec.at and stream.timing.steps_axis.is_regular:
        axis = stream.timing.steps_axis
        count = sum(max(0, *move.amounts) for move in stream.spec.at.moves if move.in_steps)
        for _ in range(count + 1):
            axis = TimeAxis(np.append(axis.ticks, axis.span[1]), axis.tick_ns, axis.calendar)
        times = stream.spec.at.apply(anchors, axis)
    if (times < NEVER // 2).any():
        raise UsageError(
            "The stream counts steps beyond the ends of its store, whose times follow no cycle. "
            "Give its `at` as durations, such as '1h'."
        )
    return times


class Members(NamedTuple):
    """An ensemble of which each item has one member."""

    stream: str
    """A stream that is read, and whose member is the item's."""
    dim: str
    values: Array
    attrs: Attrs


def members_of(join: Join, name: str) -> list[Members]:
    """The stream's own ensemble, and those for whose every member there is an item."""
    ensembles: dict[tuple[str, ...], Members] = {}
    for key, stream in sorted(join.read.items(), key=lambda pair: pair[0] != name):
        labels = stream.member_labels
        if labels and (labels == join.streams[name].member_labels or stream.spec.member == "each"):
            ensembles.setdefault(labels, _members(key, stream))
    return list(ensembles.values())


def _members(key: str, stream: Stream) -> Members:
    archive, (dim, attrs) = stream.archive, member_dim(stream)
    is_named = dim in archive.variables and coordinate_of(archive, dim) is None
    values = np.array(stream.member_labels) if is_named else stream.member_numbers
    return Members(key, dim, values, attrs)


def box_of(join: Join, name: str, corner: Sequence[int]) -> dict[str, Span]:
    sizes, dims = join.placement.sizes(name), join.streams[name].grid.dims
    return {dim: (at, at + sizes[dim]) for dim, at in zip(dims, corner, strict=True)}


def locate(samples: SampleSet, indices: Array, epoch: int) -> tuple[Join, Piece]:
    """For one index: the part that it belongs to, and its anchor, crops and members."""
    (piece,) = samples.pieces(indices, whole_number(epoch, "epoch", 0))
    return next(join for join in joins_of(samples) if join.read is piece.streams), piece


def stamps_of(piece: Piece, join: Join, name: str) -> Array:
    """The times of the first item's frames: those that it is served, if the stream is read."""
    if name in piece.streams:
        return np.array(piece.plan(name).times[0])
    return np.array(valid_times(join.streams[name], piece.anchors)[0])


def reversed_dims(piece: Piece, join: Join, name: str) -> list[str]:
    """Those along which the first item's crop runs against the stream's grid."""
    flags, dims = piece.boxes[name].is_reversed, join.streams[name].grid.dims
    return [] if flags is None else [dim for dim, flag in zip(dims, flags[0], strict=True) if flag]


def to_xarray(join: Join, piece: Piece, name: str, values: Any) -> "xr.Dataset":
    import xarray as xr

    stream = join.streams[name]
    physical = stream.denormalize(checked_values(join, name, values))
    fields = Fields(stream, box_of(join, name, piece.boxes[name].corners[0].tolist()))
    coords, axis = dict(fields.coords), join.axis

    def as_dates(times: Array) -> Array:
        return axis.to_dates(times * (1000 // axis.tick_ns))

    coords["time"] = Coordinate((), as_dates(piece.anchors).reshape(()), TIME_ATTRS["time"])
    if stream.has_steps:
        leads = valid_times(stream, piece.anchors)[0] - piece.anchors[0]
        coords["step"] = Coordinate(("step",), (1000 * leads).astype("m8[ns]"), TIME_ATTRS["step"])
        stamps = as_dates(stamps_of(piece, join, name))
        coords["valid_time"] = Coordinate(("step",), stamps, TIME_ATTRS["valid_time"])
    for members in members_of(join, name):
        member = members.values[piece.members[members.stream][0]]
        dim = free_name(members.dim, {*fields.names, *coords})
        coords[dim] = Coordinate((), member, members.attrs)
    backwards = dict.fromkeys(reversed_dims(piece, join, name), slice(None, None, -1))
    labelled = xr.Dataset(coords=coords).isel(backwards, missing_dims="ignore").copy(deep=True)
    mapping = {"grid_mapping": fields.grid_mapping} if fields.grid_mapping else {}
    for key, field in fields.variables.items():
        dims = "step", *field.levels, *fields.grid_dims
        variable = xr.Variable(dims, field.pick(physical), field.attrs | mapping)
        labelled[key] = variable if stream.has_steps else variable[0]
    return labelled
