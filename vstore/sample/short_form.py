"""`Reader.samples` as streams. The anchor is the last input."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from vstore.errors import UsageError, counted
from vstore.read.archive import whole_number
from vstore.sample.schedule import Extent
from vstore.sample.streams import offsets
from vstore.sample.streams.offsets import MOST_FRAMES, Move, Offsets
from vstore.sample.streams.recipe import Recipe, listed
from vstore.sample.streams.timing import Timing
from vstore.schema import dates
from vstore.schema.timeaxis import TimeAxis


def _distance(given: int | dates.Duration, name: str, axis: TimeAxis) -> Extent:
    extent = offsets.extent(given, name)
    cadences = [period.cadence for period in axis.periods if not period.months]
    if axis.is_regular and not extent.in_steps and all(extent.amount % c for c in cadences):
        raise UsageError(
            f"{name}={given!r} is no whole number of the data's steps ({axis.describe_cadence()}). "
            "Give a number of steps."
        )
    return extent


def _move(distance: Extent, multiples: range) -> Move:
    return Move(tuple(distance.amount * multiple for multiple in multiples), distance.in_steps)


def _retimed(recipe: Recipe, at: Offsets, lead_in: Offsets) -> Recipe:
    timing = replace(recipe.timing, at=at)
    if timing.leads is not None:
        # The run is the one that starts with the first input.
        delay = timing.resolved(lead_in).apply(np.zeros(1, np.int64), None).item()
        timing = replace(timing, delay=delay)
    elif wobble := timing.steps_axis.wobble:
        timing = replace(timing, match="nearest", tolerance=wobble)
    return replace(recipe, timing=timing)


def _frame_axis(timing: Timing) -> TimeAxis:
    return timing.steps_axis if timing.leads is None else timing.lead_axis


def input_and_target(
    recipe_of: Callable[[Sequence[str]], Recipe],
    variables: tuple[Sequence[str], Sequence[str]],
    counts: tuple[int, int],
    lead: int | dates.Duration | None,
    stride: int | dates.Duration,
) -> tuple[dict[str, Recipe], Offsets]:
    """The two streams, and the way from a sample's first frame to its anchor."""
    inputs, targets = whole_number(counts[0], "inputs", 1), whole_number(counts[1], "targets", 0)
    first = recipe_of(variables[0])
    axis = _frame_axis(first.timing)
    if inputs + targets > min(len(axis), MOST_FRAMES):
        raise UsageError(
            f"The streams 'input' and 'target' ask for {inputs + targets:,} frames, but the store "
            f"has {counted(len(axis), 'step')} of {listed(variables[0])}. Ask for fewer."
        )
    apart = _distance(stride, "stride", axis)
    ahead = apart if lead is None else _distance(lead, "lead", axis)
    if not apart.in_steps:
        offsets.signed_duration(f"{apart.amount * (inputs + targets)}us", "stride * frames")
    lead_in = Offsets((_move(apart, range(inputs - 1, inputs)),))
    recipes = {"input": _retimed(first, Offsets((_move(apart, range(1 - inputs, 1)),)), lead_in)}
    if targets:
        at = Offsets((_move(ahead, range(1, 2)), _move(apart, range(targets))))
        recipes["target"] = _retimed(recipe_of(variables[1]), at, lead_in)
    return recipes, lead_in
