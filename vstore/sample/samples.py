"""Training samples: input and target frames as channels, static fields, and crops."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from vstore.errors import UsageError, counted
from vstore.read.blocks import Span
from vstore.read.channels import channels_of
from vstore.read.group import GroupReader
from vstore.sample.crops import CropJudge
from vstore.sample.epochs import Items, Locality
from vstore.sample.sliding import Extent, Schedule
from vstore.schema import dates
from vstore.schema.values import Array
from vstore.stats.stored import StoredStats

type Sample = dict[str, Array]

_JUDGED_AT_ONCE = 256


@dataclass(frozen=True)
class Recipe:
    """What a sample is made of. Offsets count steps from the window's first."""

    inputs: Sequence[str]
    targets: Sequence[str]
    static: Sequence[str]
    input_offsets: range
    target_offsets: range
    spans: dict[str, Span]
    crop: dict[str, int]
    crops_per_window: int
    min_valid: float
    judged_by: str
    is_weighted: bool
    seed: int

    @property
    def offsets(self) -> list[int]:
        return [*self.input_offsets, *self.target_offsets]


def in_steps(fields: GroupReader, given: int | dates.Duration, name: str) -> int:
    axis = fields.axis
    extent = Extent.parse(given, name, axis)
    if extent.in_steps:
        return extent.amount
    if not axis.is_regular or axis.months_per_step or extent.amount % axis.cadence:
        raise UsageError(
            f"{name}={given!r} is no whole number of the data's steps ({axis.describe_cadence()}). "
            "Give a number of steps."
        )
    return extent.amount // axis.cadence


def plane_of(fields: GroupReader, names: Sequence[str]) -> tuple[str, ...]:
    """The last dimensions, which all channels share; any ahead of them are levels."""
    dims = {name: fields.variables[name].dims for name in names}
    plane = min(dims.values(), key=len)[-2:]
    numeric = all(fields.dtype(name).kind in "iuf" for name in names)
    if not numeric or any(own[len(own) - len(plane) :] != plane for own in dims.values()):
        listed = ", ".join(f"{name}({', '.join(own)})" for name, own in dims.items())
        raise UsageError(f"Channels must be numbers that end in the same dimensions: {listed}.")
    return plane


class Samples(Items[Sample]):
    """A map-style dataset of dictionaries of arrays; `Reader.samples` describes them."""

    def __init__(self, fields: GroupReader, recipe: Recipe, schedule: Schedule) -> None:
        self._fields, self._recipe, self._schedule = fields, recipe, schedule
        self._plane = plane_of(fields, [*recipe.inputs, *recipe.targets, *recipe.static])
        self._weights: Array | None = None
        if recipe.min_valid or recipe.is_weighted:
            self._weights = self._weigh()

    def __getstate__(self) -> dict[str, Any]:
        """The weights travel, since they took a pass over the summaries; the rest is derived."""
        derived = ("_all_firsts", "_firsts", "_judge", "_cumulative")
        return {name: value for name, value in vars(self).items() if name not in derived}

    @cached_property
    def _all_firsts(self) -> Array:
        axis = self._fields.axis
        return axis.stamps_before(self._schedule.slots(axis, self._schedule.begins(axis))[0])

    @cached_property
    def _firsts(self) -> Array:
        """The first step of each window that may be served."""
        return self._all_firsts if self._weights is None else self._all_firsts[self._weights > 0]

    @cached_property
    def _cumulative(self) -> Array:
        assert self._weights is not None
        return np.cumsum(self._weights[self._weights > 0], dtype="f8")

    @cached_property
    def _judge(self) -> CropJudge:
        recipe, name = self._recipe, self._recipe.judged_by
        if len(self._plane) != 2:
            raise UsageError(f"min_valid and weight_by need a 2-D grid, which {name} lacks.")
        down, across = (recipe.spans[dim] for dim in self._plane)
        height, width = (
            recipe.crop.get(d, recipe.spans[d][1] - recipe.spans[d][0]) for d in self._plane
        )
        shape = self._fields.variables[name].shape
        return CropJudge(StoredStats(self._fields, name), shape, (down, across), (height, width))

    def _crop_weights(self, firsts: Array) -> Array:
        recipe = self._recipe
        steps = firsts[:, None] + recipe.offsets
        return self._judge.weights(steps, recipe.min_valid, recipe.is_weighted)

    def _weigh(self) -> Array:
        batches = range(0, len(self._all_firsts), _JUDGED_AT_ONCE)
        parts = [
            self._crop_weights(self._all_firsts[at : at + _JUDGED_AT_ONCE]).sum(1) for at in batches
        ]
        weights = np.concatenate([[], *parts]).astype("f4")
        if len(weights) and not weights.any():
            needs = " and any positive value" if self._recipe.is_weighted else ""
            raise UsageError(
                f"No window has a crop with a valid share of {self._recipe.min_valid}{needs} in "
                f"{self._recipe.judged_by}. Lower min_valid, or choose a smaller crop."
            )
        return weights

    def __len__(self) -> int:
        return len(self._firsts) * self._recipe.crops_per_window

    def _first_step(self, index: int, rng: np.random.Generator) -> int:
        window = index // self._recipe.crops_per_window
        if self._recipe.is_weighted:
            # Each index draws from its own stratum, so that neighbours stay neighbours in time.
            share = (index + rng.random()) / len(self) * self._cumulative[-1]
            window = min(
                int(np.searchsorted(self._cumulative, share, "right")), len(self._firsts) - 1
            )
        return int(self._firsts[window])

    def _cropped(self, first: int, rng: np.random.Generator) -> dict[str, Span]:
        spans, crop = self._recipe.spans, self._recipe.crop
        corner = {
            dim: int(rng.integers(spans[dim][0], spans[dim][1] - size + 1))
            for dim, size in crop.items()
        }
        if self._weights is not None and crop:
            weights = self._crop_weights(np.array([first]))[0]
            corner |= dict(zip(self._plane, self._judge.draw(weights, rng), strict=True))
        return spans | {dim: (corner[dim], corner[dim] + size) for dim, size in crop.items()}

    def _stack(
        self, names: Sequence[str], steps: Array, spans: dict[str, Span]
    ) -> tuple[Array, list[tuple[str, Array, Array]]]:
        """An array of (step, channel, *plane), and each variable's view of it."""
        shapes = [self._fields.shape(name, spans) for name in names]
        levels = [math.prod(shape[: len(shape) - len(self._plane)]) for shape in shapes]
        plane = [spans[dim][1] - spans[dim][0] for dim in self._plane]
        buffers = self._fields.arrays.get().buffers
        stack = buffers.empty((len(steps), sum(levels), *plane), np.dtype("f4"))
        parts = np.split(stack, np.cumsum(levels)[:-1], axis=1)
        return stack, [
            (name, steps, part.reshape(len(steps), *shape, copy=False))
            for name, part, shape in zip(names, parts, shapes, strict=True)
        ]

    def _item(self, index: int, epoch: int) -> Sample:
        recipe, axis = self._recipe, self._fields.axis
        rng = np.random.default_rng([recipe.seed, epoch, index])
        first = self._first_step(index, rng)
        spans = self._cropped(first, rng)
        sample = {"corner": np.array([spans[dim][0] for dim in self._plane], np.int64)}
        views = []
        for key, names, offsets in (
            ("input", recipe.inputs, recipe.input_offsets),
            ("target", recipe.targets, recipe.target_offsets),
        ):
            if offsets:
                steps = first + np.array(offsets)
                sample[key], parts = self._stack(names, steps, spans)
                sample[f"{key}_times"] = axis.microseconds(axis.ticks[steps])
                views += parts
        if recipe.static:
            stack, parts = self._stack(recipe.static, np.zeros(1, int), spans)
            sample["static"] = stack[0]
            views += parts
        self._fields.fill(views, spans)
        return sample

    @property
    def channels(self) -> dict[str, list[str]]:
        """The name of each channel of `input`, `target` and `static`."""
        recipe, rank = self._recipe, len(self._plane)
        parts = {"input": recipe.inputs, "target": recipe.targets, "static": recipe.static}
        return {
            key: [c.name for c in channels_of(self._fields, names, rank, recipe.spans)]
            for key, names in parts.items()
            if names
        }

    def _locality(self) -> Locality:
        recipe, firsts = self._recipe, self._firsts
        advance = float(np.median(np.diff(firsts))) if len(firsts) > 1 else 1
        names = list(dict.fromkeys([*recipe.inputs, *recipe.targets]))
        length = max(recipe.offsets) + 1
        return Locality.of(
            self._fields, names, recipe.spans, advance / recipe.crops_per_window, length
        )

    def split(self, *boundaries: dates.Instant) -> list["Samples"]:
        """Periods that share no step, such as train, validation and test for two boundaries."""
        schedules = self._schedule.split(self._fields.axis, boundaries)
        return [Samples(self._fields, self._recipe, part) for part in schedules]

    def __repr__(self) -> str:
        recipe = self._recipe
        frames = f"{counted(len(recipe.input_offsets), 'step')} of {', '.join(recipe.inputs)}"
        if recipe.target_offsets:
            frames += f" -> {len(recipe.target_offsets)} of {', '.join(recipe.targets)}"
        crop = f", crops of {' x '.join(map(str, recipe.crop.values()))}" if recipe.crop else ""
        return f"<vstore Samples: {len(self):,} of {frames}{crop}>"
