"""Which sample an index means: its anchor, its crop and its members. Times are microseconds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from numbers import Real
from typing import Any, Self

import numpy as np

from vstore.errors import UsageError, unknown_name
from vstore.processes.progress import tracked
from vstore.read.archive import require_memory, whole_number
from vstore.sample.crops.judge import Judge
from vstore.sample.crops.placement import Cells, Placement
from vstore.sample.epochs import Footprint
from vstore.sample.regions import unwrapped
from vstore.sample.schedule import MOST_ITEMS, cut_points
from vstore.sample.streams import offsets
from vstore.sample.streams.anchors import Anchors, Cycle, require_one_calendar
from vstore.sample.streams.offsets import Offsets
from vstore.sample.streams.recipe import Recipe, checked_crop, naming
from vstore.sample.streams.timing import ALWAYS, Limits
from vstore.schema import dates
from vstore.schema.timeaxis import TimeAxis
from vstore.schema.values import Array, Floats, Ints, signature

_JUDGED_AT_ONCE = 1024


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `vstore.samples`, as they were given."""

    every: int | dates.Duration | None
    start: dates.Instant | None
    end: dates.Instant | None
    crop: Mapping[str, int] | None
    crops_per_window: int
    min_valid: float
    weight_by: str | None
    seed: int


def _require_room(name: str, recipe: Recipe, sizes: Mapping[str, int]) -> None:
    shape = recipe.shape(sizes)
    reduced = sum(len(part.channels) * recipe.timing.steps_reduced(part) for part in recipe.parts)
    cells = math.prod(shape) + reduced * math.prod(shape[2:])
    require_memory(4 * cells, f"One sample of the stream {name!r}, of the shape {shape},")


@dataclass(frozen=True, eq=False)
class Design:
    """Pickles as its fields and its weights, which took a pass over the summaries."""

    recipes: Mapping[str, Recipe]
    options: Options
    lead_in: Offsets | None = None
    limits: Limits = ALWAYS
    only: Ints | None = None
    """The anchors of a slice, to which all that is made from the slice keeps."""

    def __post_init__(self) -> None:
        options = self.options
        for name, recipe in self.recipes.items():
            if name in ("corner", "index", *(f"{other}_times" for other in self.recipes)):
                raise UsageError(f"The stream {name!r} has a key that samples use. Rename it.")
            if recipe.objection:
                raise UsageError(f"In the stream {name!r}: {recipe.objection}")
        require_one_calendar(self.recipes)
        whole_number(options.crops_per_window, "crops_per_window", 1)
        whole_number(options.seed, "seed", 0)
        if not isinstance(options.min_valid, Real) or not 0 <= float(options.min_valid) <= 1:
            raise UsageError(f"min_valid is a share from 0 to 1, not {options.min_valid!r}.")
        if options.weight_by is not None and not isinstance(options.weight_by, str):
            raise UsageError(f"weight_by is the name of a variable, not {options.weight_by!r}.")
        for name, recipe in self.recipes.items():
            _require_room(name, recipe, self.placement.sizes(name))

    def __getstate__(self) -> dict[str, Any]:
        kept = [field.name for field in fields(self)] + ["_weights"]
        return {name: value for name, value in vars(self).items() if name in kept}

    @property
    def axis(self) -> TimeAxis:
        """That of the first stream's store."""
        return next(iter(self.recipes.values())).selection.group.axis

    @cached_property
    def placement(self) -> Placement:
        name, first = next(iter(self.recipes.items()))
        with naming(repr(name)):
            crop = checked_crop(self.options.crop, first.selection)
        return Placement(self.recipes, crop)

    @cached_property
    def _cycle(self) -> Cycle:
        options, axis = self.options, self.axis.in_microseconds
        start, end = (None if t is None else axis.tick_of(t) for t in (options.start, options.end))
        if start is not None and end is not None and end <= start:
            raise UsageError(
                f"The period from {options.start} to {options.end} is empty: it excludes its end."
            )
        every = None if options.every is None else offsets.extent(options.every, "every")
        return Cycle(every, start, end, self.limits, self.lead_in)

    @cached_property
    def complete(self) -> Anchors:
        only = None if self.only is None else self.only.unpack()
        return Anchors(self.recipes, self._cycle, only)

    @cached_property
    def _judge(self) -> Judge | None:
        min_valid, weight_by = self.options.min_valid, self.options.weight_by
        if not min_valid and weight_by is None:
            return None
        return Judge(self.recipes, self.placement, min_valid, weight_by)

    @cached_property
    def _weights(self) -> Floats | None:
        """One for each complete anchor."""
        if self._judge is None:
            return None
        anchors, parts = self.complete.times, [np.zeros(0)]
        batches = range(0, len(anchors), _JUDGED_AT_ONCE)
        for at in tracked(batches, len(batches), "Judging"):
            parts.append(self._judge.weights(anchors[at : at + _JUDGED_AT_ONCE]).sum(axis=1))
        weights = np.concatenate(parts).astype("f4")
        return Floats.pack(weights > 0 if self.options.weight_by is None else weights)

    @cached_property
    def served(self) -> Array:
        """The anchors that make samples."""
        anchors = self.complete.times
        return anchors if self._weights is None else anchors[self._weights.unpack() > 0]

    @cached_property
    def _cumulative(self) -> Array:
        assert self._weights is not None
        weights = self._weights.unpack()
        return np.cumsum(weights[weights > 0], dtype="f8")

    def __len__(self) -> int:
        return len(self.served) * int(self.options.crops_per_window)

    def require_samples(self) -> Self:
        options = self.options
        self.placement.require_overlap()
        if not len(self.complete.times):
            raise self.complete.nothing_left()
        if len(self.complete.times) * int(options.crops_per_window) > MOST_ITEMS:
            raise UsageError(
                f"crops_per_window={options.crops_per_window:,} makes over {MOST_ITEMS:,} samples. "
                "Choose fewer: each epoch draws other crops."
            )
        if self._judge is not None and not len(self.served):
            needs = f" and any positive {options.weight_by}" if options.weight_by else ""
            lacking = ", ".join(self._judge.lacking)
            cause = f" Values are lacking in {lacking}." if lacking else ""
            raise UsageError(
                f"No sample has a crop with a valid share of {options.min_valid}{needs}."
                f"{cause} Lower min_valid, or choose a smaller crop."
            )
        return self

    def anchors_of(self, indices: Array) -> Array:
        return np.asarray(self.served[indices // self.options.crops_per_window])

    def draw(self, index: int, epoch: int) -> tuple[int, Cells, dict[str, int | None]]:
        """The anchor, each stream's cells, and the member of each stream that draws one."""
        options, placement = self.options, self.placement
        rng = np.random.default_rng([options.seed, epoch, index])
        number = index // options.crops_per_window
        if options.weight_by is not None:
            # Each index draws from its own stratum, so that neighbours stay neighbours in time.
            share = (index + rng.random()) / len(self) * self._cumulative[-1]
            number = min(int(self._cumulative.searchsorted(share, "right")), len(self.served) - 1)
        anchor = int(self.served[number])
        if placement.crop and self._judge is not None:
            cells = self._judge.draw(anchor, rng)
        else:
            cells = placement.draw(rng)
        return anchor, cells, self.complete.draw_members(anchor, rng)

    def replace(self, changes: Mapping[str, Any]) -> "Design":
        known = [field.name for field in fields(Options)]
        if unknown := changes.keys() - known:
            raise UsageError(unknown_name("option", min(unknown), known))
        return replace(self, options=replace(self.options, **changes))

    def among(self, anchors: Array) -> "Design":
        return self._within(only=Ints.pack(np.unique(anchors)))

    def split(self, boundaries: Sequence[dates.Instant]) -> list["Design"]:
        periods = cut_points(self.axis.in_microseconds, boundaries, *self._extent)
        inner = [start for start, _ in periods[1:]]
        edges = zip([self.limits[0], *inner], [*inner, self.limits[1]], strict=True)
        return [self._within(limits=limits) for limits in edges]

    @property
    def _extent(self) -> Limits:
        """Within which a boundary splits anything."""
        (low, high), axis = self._cycle.bounds, self.axis.in_microseconds
        first = int(self.complete.times.min(initial=axis.ticks[0]))
        last = int(self.complete.times.max(initial=axis.span[1] - 1))
        return max(low, first), min(high, last + 1)

    def _within(self, **narrower: Any) -> "Design":
        """A design with fewer of these anchors, which need not be judged again."""
        part = replace(self, **narrower)
        if self._weights is not None:
            own = np.searchsorted(self.complete.times, part.complete.times)
            vars(part)["_weights"] = Floats.pack(self._weights.unpack()[own])
        return part

    def footprints(self, indices_apart: int) -> list[Footprint]:
        """One for each box of a variable, however many streams read it."""
        ends, middle = self.served[[0, -1]], self.served[[len(self.served) // 2]]
        reaches: dict[Any, list[int]] = {}
        for name, recipe in self.recipes.items():
            group, timing = recipe.selection.group, recipe.timing
            # A run is one step, whichever of its leads are read.
            wanted = middle[None] if timing.leads is not None else timing.wanted(middle)
            steps = group.axis.in_microseconds.steps_before(wanted[:, 0] + 1)
            cells = self.placement.reach(name, self.placement.corners)
            for part in timing.parts:
                spans = part.spans(timing.members[0]) | cells
                key = group, part.name, tuple(unwrapped(group, [part.name], spans).items())
                reach = reaches.setdefault(key, [])
                reach += [int(steps.min()), int(steps.max())]
                if timing.leads is None:
                    reach.append(int(steps.min()) - max(0, timing.steps_reduced(part) - 1))
        footprints = []
        for (group, variable, box), reach in reaches.items():
            first, last = group.axis.in_microseconds.steps_before(ends).tolist()
            moves = max(1, len(self.served) - 1) * self.options.crops_per_window
            advance, length = (last - first) * indices_apart / moves, max(reach) - min(reach) + 1
            footprints.append(Footprint(group, [variable], dict(box), advance, length))
        return footprints

    def identity(self) -> object:
        streams = [(name, recipe.identity()) for name, recipe in self.recipes.items()]
        options, only = self.options, self.only and signature(self.only)
        draws = int(options.crops_per_window), float(options.min_valid), options.weight_by
        return streams, self._cycle, self.placement.crop, draws, int(options.seed), only
