"""`Join`: streams that meet at common anchors, and the sampler that chooses among those."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

import msgspec
import numpy as np

from vstore.errors import UsageError, counted, log, unknown_name
from vstore.read.archive import Archive, require_memory
from vstore.sample.locality import Locality
from vstore.sample.samplers.base import Anchors, Indices, Sampler, as_array, pick
from vstore.sample.samplers.crops import RandomCrops, TiledCrops
from vstore.sample.samplers.draws import Draws
from vstore.sample.samplers.placement import Placement
from vstore.sample.samplers.unversioned import UnversionedDraws
from vstore.sample.samplers.weighted import CropWeights, Weighted
from vstore.sample.schedule import MOST_ITEMS
from vstore.sample.selection import (
    Criteria,
    Slice,
    Split,
    Step,
    TimeFilter,
    TimeFilters,
    closed,
    last_count,
    narrowed,
    taking,
    within_splits,
)
from vstore.sample.sets.anchors import Complete, accepted, draw_members
from vstore.sample.sets.assembly import Piece, footprints_of
from vstore.sample.sets.choices import distinct
from vstore.sample.sets.spec import Spec, format_range
from vstore.sample.streams.stream import Stream
from vstore.schema.timeaxis import TimeAxis
from vstore.schema.values import Array, Floats, Ints

_DEPENDS_ON = {
    "placement": ("crop", "without"),
    "complete": ("every", "start", "end", "lead_in", "frames_within", "without"),
}


def _is_filter(step: Step) -> bool:
    return isinstance(step, Split | Criteria)


def _identity(stream: Stream) -> object:
    """Stores may move, so they count by their snapshots."""
    config, archive = stream.spec.to_config(), stream.archive
    for key in ("store", "source_root"):
        config.get("onto", {}).pop(key, None)
    return archive.snapshot.address.snapshot_id, archive.group, config


@dataclass(frozen=True, eq=False)
class Join:
    """Everything is worked out from the streams and the spec when it is first needed.

    A pickle also holds the weights, which took a pass over the summaries. The filters with which
    a selection begins narrow the anchors, and its other steps map the sampler's indices.
    """

    streams: Mapping[str, Stream]
    spec: Spec

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k in ("streams", "spec", "_weights")}

    def __len__(self) -> int:
        return len(self._indices)

    @property
    def axis(self) -> TimeAxis:
        """That of the first stream's store."""
        return next(iter(self.streams.values())).archive.axis

    @cached_property
    def read(self) -> dict[str, Stream]:
        return {name: s for name, s in self.streams.items() if name not in self.spec.without}

    @cached_property
    def placement(self) -> Placement:
        placement = Placement(self.streams, self.spec.crop or {})
        placement.require_overlap()
        for name, stream in self.read.items():
            sizes = placement.sizes(name)
            what = f"One sample of the stream {name!r}, of the shape {stream.shape(sizes)},"
            require_memory(stream.nbytes(sizes), what)
        return placement

    def shape(self, name: str) -> tuple[int, ...]:
        return self.streams[name].shape(self.placement.sizes(name))

    @cached_property
    def complete(self) -> Complete:
        complete = Complete.find(self.streams, self.spec)
        if not len(complete.anchors):
            raise complete.nothing_left(self.streams)
        return complete

    @property
    def _leading_filters(self) -> tuple[Any, ...]:
        return tuple(takewhile(_is_filter, self.spec.selection))

    @cached_property
    def _anchors(self) -> Anchors:
        anchors = self.complete.anchors
        for step in self._leading_filters:
            anchors = anchors[accepted(self.read, anchors, step, self.axis.calendar)]
        return anchors

    @cached_property
    def _crop_weights(self) -> CropWeights | None:
        if not self.spec.is_weighted:
            return None
        return CropWeights(self.read, self.placement, self.spec.min_valid, self.spec.weight_by)

    @cached_property
    def _weights(self) -> Floats | None:
        """One for each of `_anchors`."""
        weights = self._crop_weights
        return None if weights is None else Floats.pack(weights.of_anchors(self._anchors))

    @cached_property
    def _whole(self) -> Sampler:
        """The sampler before any index is mapped."""
        spec, placement = self.spec, self.placement
        if spec.tile_overlap is not None:
            sampler = TiledCrops(self._anchors, placement.tiles(spec.tile_overlap))
            if len(sampler) > MOST_ITEMS:
                raise UsageError(
                    f"{counted(sampler.per_anchor, 'tile')} an anchor make over {MOST_ITEMS:,} "
                    "samples. Select fewer anchors first, or choose a larger crop."
                )
            return sampler
        if len(self._anchors) * spec.crops_per_window > MOST_ITEMS:
            raise UsageError(
                f"crops_per_window={spec.crops_per_window:,} makes over {MOST_ITEMS:,} samples. "
                "Choose fewer: each epoch draws other crops."
            )
        if self._crop_weights is None or self._weights is None:
            return RandomCrops(self._anchors, spec.crops_per_window, placement)
        weights = self._weights.unpack()
        served = self._anchors[weights > 0]
        return Weighted(served, spec.crops_per_window, self._crop_weights, weights[weights > 0])

    @cached_property
    def _indices(self) -> Indices:
        indices: Indices = range(len(self._whole))
        for step in self.spec.selection[len(self._leading_filters) :]:
            indices = narrowed(indices, step, self._accepts)
        return indices

    @cached_property
    def _sampler(self) -> Sampler:
        is_whole = isinstance(self._indices, range) and self._indices == range(len(self._whole))
        return self._whole if is_whole else self._whole.take(self._indices)

    def _accepts(self, step: TimeFilter, indices: Array) -> Array:
        rows, inverse = np.unique(indices // self._whole.per_anchor, return_inverse=True)
        anchors = self._whole.anchors[rows]
        return np.asarray(accepted(self.read, anchors, step, self.axis.calendar)[inverse])

    def accepts(self, steps: TimeFilters) -> Array:
        """Which items `filtered` keeps."""
        return self._accepts(steps[self.axis.calendar], as_array(self._indices))

    def filtered(self, steps: TimeFilters) -> "Join":
        return self.selected(steps[self.axis.calendar])

    def require_samples(self, *, may_be_empty: bool = False) -> "Join":
        self.placement  # noqa: B018 (It refuses crops that cannot be, before the search.)
        if len(self):
            return self
        if self._crop_weights is not None and len(self._anchors) and not len(self._whole):
            raise self._crop_weights.nothing_left()
        if may_be_empty:
            return self
        times = self.complete.anchors.times
        raise UsageError(
            f"No sample is left: the store has {len(times):,} from "
            f"{format_range(times, self.axis)}, but a split, a slice or a selection keeps none. "
            "Begin with the samples from before that, or drop `select` from the config."
        )

    def selected(self, step: Step) -> "Join":
        """It takes over what this one has worked out, and works out nothing new."""
        part = Join(self.streams, self.spec.changed(selection=(*self.spec.selection, step)))
        own, shared = vars(self), ["placement", "complete", "_crop_weights"]
        if part._leading_filters == self._leading_filters:
            shared += ["_anchors", "_weights", "_whole"]
            if "_indices" in own:
                vars(part)["_indices"] = narrowed(self._indices, step, self._accepts)
        elif isinstance(step, Split | Criteria) and own.keys() & {"_anchors", "_weights"}:
            chosen = accepted(self.read, self._anchors, step, self.axis.calendar)
            vars(part)["_anchors"] = self._anchors[chosen]
            if weights := own.get("_weights"):
                vars(part)["_weights"] = Floats.pack(weights.unpack()[chosen])
        vars(part).update({name: own[name] for name in shared if name in own})
        return part

    def _with_spec(self, spec: Spec) -> "Join":
        """It takes over the search for anchors and the placement, unless the spec changes them."""
        join = Join(self.streams, spec)
        for name, fields in _DEPENDS_ON.items():
            if name in vars(self) and all(
                getattr(spec, f) == getattr(self.spec, f) for f in fields
            ):
                vars(join)[name] = vars(self)[name]
        return join

    def _respecified(self, spec: Spec, *, keeps_crops: bool = False) -> "Join":
        """With another spec, indices mean other items. So a slice is kept as its anchors."""
        if self._leading_filters == self.spec.selection:
            return self._with_spec(spec)
        indices = as_array(self._indices)
        rows = indices // self._whole.per_anchor
        if not keeps_crops:
            rows = rows[np.sort(np.unique(rows, return_index=True)[1])]
        anchors = self._whole.anchors[rows]
        among = Criteria(times=Ints.pack(distinct(anchors.times)))
        filters = (step for step in spec.selection if isinstance(step, Split))
        join = self._with_spec(spec.changed(selection=(among, *filters)))
        whole = join._whole  # noqa: SLF001
        found, per_anchor = whole.anchors.find(anchors), whole.per_anchor
        if keeps_crops:
            indices = (found * per_anchor + indices % per_anchor)[found >= 0]
            is_whole = np.array_equal(indices, np.arange(len(whole)))
            return join if is_whole else join.selected(taking(indices))
        if np.array_equal(rows := found[found >= 0], np.arange(len(whole.anchors))):
            return join
        return join.selected(taking(np.add.outer(rows * per_anchor, np.arange(per_anchor)).ravel()))

    def replace(self, keywords: Mapping[str, Any]) -> "Join":
        spec = self.spec.with_keywords(self.streams, keywords)
        start, end = spec.frames_within
        within = None if "start" in keywords else start, None if "end" in keywords else end
        spec = spec.changed(frames_within=within)
        if spec.lead_in is not None and keywords.keys() & {"every", "start"}:
            first = next(iter(self.streams.values()))
            if first.timing.leads is None:
                spec = spec.changed(lead_in=None)
            elif "start" in keywords and spec.start is not None:
                # The inputs of a forecast stay the first leads of a run.
                spec = spec.changed(start=spec.start - first.spec.delay)
        if spec.crop != self.spec.crop:
            Join(self.streams, spec).placement.require_cover(self.placement)
        return self._respecified(spec)

    def tiles(self, overlap: int) -> "Join":
        """After `[-n:]`, they are of the newest anchors, whatever the weights made of those.

        A forecast would otherwise be one for the last time that it rained. The newest anchors
        are no earlier than those of the slice, so they do not reach into what `[:-n]` holds.
        """
        undrawn = {"weight_by": None, "min_valid": 0.0, "crops_per_window": 1}
        spec = self.spec.changed(tile_overlap=overlap, **undrawn)
        slices = self.spec.selection[len(self._leading_filters) :]
        count = last_count(slices)
        if count and self.spec.without:
            self._warn_if_stale()
        if not count or not self.spec.is_weighted:
            return self._respecified(spec)
        # One slice needs no weights, for which the newest steps may have no statistics yet.
        count = count if len(slices) == 1 else len(self)
        tiles = self._with_spec(spec.changed(selection=self._leading_filters))
        count = -(-count // self.spec.crops_per_window) * len(self.placement.tiles(overlap))
        return tiles.selected(Slice(-count, None, None) if count else Slice(0, 0, None))

    def _warn_if_stale(self) -> None:
        """The config of a training split still ends where training did, whatever its `ref`."""
        times, newest = self._anchors.times, self.complete.anchors.times[-1]
        if len(times) and times[-1] < newest:
            log.warning(
                "These tiles end at %s, since a split or a selection leaves out the anchors up to "
                "%s. For the newest, drop `select` from the config.",
                *map(self.axis.in_microseconds.format, (times[-1], newest)),
            )

    def without(self, names: Sequence[str]) -> "Join":
        for name in names:
            if not isinstance(name, str) or name not in self.streams:
                raise UsageError(unknown_name("stream", name, self.streams))
        left_out = tuple(sorted({*names, *self.spec.without}))
        if len(left_out) == len(self.streams):
            raise UsageError("That leaves out every stream. Keep at least one.")
        spec = self.spec.changed(without=left_out)
        weighed = (name for name in self.placement.sides if name not in left_out)
        if spec.weight_by not in {
            own.name for name in weighed for own in self.streams[name].inputs
        }:
            spec = spec.changed(weight_by=None)
        return self._respecified(spec, keeps_crops=True)

    def anchors(self) -> Array:
        """The anchor that each index stands for."""
        return self._whole.anchors_of(as_array(self._indices)).times

    def times(self) -> Array:
        """The anchors as dates. One that is a stamp gets the stamp's nanoseconds back."""
        axis, anchors = self.axis, self.anchors()
        steps = np.minimum(axis.in_microseconds.steps_before(anchors), len(axis) - 1)
        is_stamp = axis.in_microseconds.ticks[steps] == anchors
        ticks = np.where(is_stamp, axis.ticks[steps], anchors * (1000 // axis.tick_ns))
        return axis.to_dates(ticks)

    def extent(self) -> tuple[int, int, str]:
        axis, times = self.axis.in_microseconds, self.complete.anchors.times
        low, high = closed((self.spec.start, self.spec.end))
        first, end = min(int(times[0]), int(axis.ticks[0])), max(int(times[-1]) + 1, axis.span[1])
        return *within_splits((max(low, first), min(high, end)), self.spec.selection), axis.calendar

    @cached_property
    def _indices_before_slices(self) -> Indices:
        slices = list(takewhile(lambda step: isinstance(step, Slice), self.spec.selection[::-1]))
        before = self.spec.selection[: len(self.spec.selection) - len(slices)]
        is_plain = before == self._leading_filters
        count = len(
            self._whole if is_plain else Join(self.streams, self.spec.changed(selection=before))
        )
        indices: Indices = range(count)
        for step in reversed(slices):
            indices = narrowed(indices, step, self._accepts)
        return indices

    def pieces(
        self, indices: Array, epoch: int, repeats: Array | None = None, *, unversioned: bool = False
    ) -> list[Piece]:
        """Choose the anchors, crops and members of some items."""
        seed, is_drawn = self.spec.seed, self.spec.tile_overlap is None
        draws = Draws(seed, epoch, len(indices), repeats if is_drawn else None)
        if unversioned:
            draws = UnversionedDraws(seed, epoch, pick(self._indices_before_slices, indices))
        keys = self._sampler.keys(indices, draws)
        members = draw_members(self.read, keys.anchors, draws)
        boxes = {name: self.placement.boxes(name, keys.corners) for name in self.streams}
        rows = np.arange(len(indices))
        return [Piece(self.read, self.placement, keys.anchors.times, boxes, members, rows)]

    def archives(self) -> list[Archive]:
        return list(dict.fromkeys(stream.archive for stream in self.read.values()))

    def locality(self) -> Locality:
        whole, indices = self._whole, self._indices
        is_plain = whole.per_anchor == 1 and not whole.anchors.members
        is_plain = is_plain and isinstance(indices, range) and indices.step > 0
        anchors = self.anchors()
        times = anchors if is_plain else distinct(anchors)
        windows = None if is_plain else np.searchsorted(times, anchors)
        footprints = footprints_of(self.read, self.placement, times)
        return Locality(footprints, windows, self.spec.tile_overlap is not None)

    def identity(self) -> object:
        """The order of streams after the first, and of a crop's dimensions, changes nothing."""
        streams = {name: _identity(stream) for name, stream in self.streams.items()}
        plain = next(iter(streams)), streams, self.spec
        return msgspec.json.encode(plain, order="sorted")

    def left_out(self) -> dict[str, int]:
        """How many complete anchors are not served, by what leaves them out."""
        return {
            "split and select: left out": len(self.complete.anchors) - len(self._anchors),
            "min_valid and weight_by: ruled out": len(self._anchors) - len(self._whole.anchors),
        }

    def outer_anchors(self) -> Array:
        """Some of `anchors`, with the earliest and the latest. Tiles may have too many for all."""
        indices = self._indices
        if isinstance(indices, range):
            indices = np.array([indices[0], indices[-1]])
        return self._whole.anchors_of(indices).times
