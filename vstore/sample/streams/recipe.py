"""A stream's options, checked and worked out against its store."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from vstore.errors import UsageError, counted, unknown_name
from vstore.read.archive import Archive, Read, Region, whole_number
from vstore.sample.epochs import Workspace
from vstore.sample.regions import Spans
from vstore.sample.streams import forcings, offsets
from vstore.sample.streams.matching import Matcher
from vstore.sample.streams.offsets import Offsets
from vstore.sample.streams.parts import ONLY_FIELD, Part, Reading, Targets, make_parts
from vstore.sample.streams.selection import Selection, is_timed, select
from vstore.sample.streams.timing import Timing
from vstore.sample.streams.treatment import Choices
from vstore.schema.values import Array

_NOW = Offsets.parse("0h")


@contextmanager
def naming(stream: str) -> Iterator[None]:
    """Errors say which stream they are about."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"In the stream {stream}: {error}") from None


@dataclass(frozen=True, eq=False)
class Recipe:
    """A stream's checked options."""

    selection: Selection
    parts: Sequence[Part]
    timing: Timing
    has_steps: bool
    crop: dict[str, int]
    objection: str | None
    """Why the reader's normalisation cannot serve it. Its statistics can still be taken."""

    @property
    def channels(self) -> list[str]:
        return [channel for part in self.parts for channel in part.channels]

    def shape(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        """(step, channel, *grid)"""
        channels = sum(len(part.channels) for part in self.parts)
        return len(self.timing.at), channels, *(sizes[dim] for dim in self.selection.grid)

    def denormalized(self, values: Any) -> Any:
        """For an array or a tensor that ends in (channel, *grid)."""
        grid, is_tensor = self.selection.grid, hasattr(values, "new_tensor")
        values = values if is_tensor else np.asarray(values)
        if values.ndim <= len(grid) or values.shape[-1 - len(grid)] != len(self.channels):
            raise UsageError(
                f"Its values end in ({', '.join(['channel', *grid])}) with "
                f"{counted(len(self.channels), 'channel')}, but these are {tuple(values.shape)}."
            )
        figures = [pair for p in self.parts for pair in p.figures or [(0, 1)] * len(p.channels)]
        mean, std = np.array(figures, "f8").T.reshape(2, -1, *[1] * len(grid))
        if is_tensor:
            # Half precision cannot hold a pressure, nor its figures.
            is_wide = values.is_floating_point() and values.element_size() > 2
            values = values if is_wide else values.float()
            values = values * values.new_tensor(std) + values.new_tensor(mean)
        else:
            dtype = np.promote_types(values.dtype, "f4")
            values = values * std.astype(dtype) + mean.astype(dtype)
        at = 0
        for part in self.parts:
            own = (..., slice(at, at := at + len(part.channels)), *[slice(None)] * len(grid))
            if part.treatment.transform:
                values[own] = part.treatment.untransformed(values[own])
        return values

    def identity(self) -> object:
        """Plain values that say which frames and cells it serves."""
        selection, timing = self.selection, self.timing
        store = selection.group.snapshot.address.snapshot_id, selection.group.group
        cells = sorted(selection.spans.items()), self.crop, selection.draws_member
        times = timing.at, timing.match, timing.tolerance, timing.delay, self.has_steps
        return store, cells, times, [(part.channels, part.treatment) for part in self.parts]


class Frames:
    """A stream's share of one item."""

    def __init__(self, recipe: Recipe, anchor: int, cells: Spans, member: int | None) -> None:
        timing, anchors, fields = recipe.timing, np.array([anchor]), {}
        self._recipe = recipe
        self._shape = recipe.shape({dim: stop - start for dim, (start, stop) in cells.items()})
        wanted = timing.wanted(anchors)
        self.times: Array = wanted[:, 0]
        found: dict[Matcher, Array] = {}
        for part, matcher in zip(timing.parts, timing.matchers[member], strict=True):
            if matcher not in found:
                frames = matcher.find(anchors, wanted)
                if not found:
                    self.times = matcher.times(frames, frames.last)[:, 0]
                found[matcher] = matcher.fields(frames)[..., 0]
            fields[part] = found[matcher]
        self._readings = [
            Reading(part, cells, member, fields.get(part, ONLY_FIELD), self.times)
            for part in recipe.parts
        ]

    @property
    def reads(self) -> list[Read]:
        return [read for reading in self._readings for read in reading.reads]

    def start(self, space: Workspace, key: str) -> tuple[Array, Targets, list[Callable[[], None]]]:
        """The item's array, what to fill for it, and what to call after that."""
        has_steps = self._recipe.has_steps
        out = space.output(key, self._shape if has_steps else self._shape[1:], "f4")
        targets, finishers, at = [], [], 0
        for part, reading in zip(self._recipe.parts, self._readings, strict=True):
            own = (out if has_steps else out[None])[:, at : at + len(part.channels)]
            fills, finish = reading.start(space, own)
            targets += fills
            finishers.append(finish)
            at += len(part.channels)
        return out, targets, finishers


def checked_crop(crop: Any, selection: Selection) -> dict[str, int]:
    if crop is not None and not isinstance(crop, Mapping):
        grid = ", ".join(selection.grid)
        raise UsageError(f"crop maps dimensions ({grid}) to sizes, not {crop!r}.")
    sizes = {}
    for dim, size in (crop or {}).items():
        if dim not in selection.grid:
            raise UsageError(unknown_name("dimension to crop", dim, selection.grid))
        room = selection.lengths[dim]
        sizes[dim] = whole_number(size, f"The crop of {dim}", 1)
        if sizes[dim] > room:
            raise UsageError(
                f"A crop of {dim}={size} is larger than the grid, which has {dim}={room}."
            )
    return sizes


def make_recipe(
    group: Archive,
    names: Sequence[str],
    defaults: Sequence[str],
    *,
    at: Offsets | None,
    values: Mapping[str, Any],
    default_normalize: Any,
    match: Any = "exact",
    tolerance: int | None = None,
    delay: int = 0,
    region: Region | None = None,
    crop: Any = None,
    member: Any = None,
    beside: Sequence[str] = (),
) -> Recipe:
    """`defaults` are the reader's variables. Grid and steps suit the variables of `beside` too."""
    if not names or not all(isinstance(name, str) for name in names):
        raise UsageError("Give the names of at least one variable, channel or forcing.")
    if match not in ("exact", "previous", "nearest"):
        raise UsageError(unknown_name("choice for match", match, ["exact", "previous", "nearest"]))
    if tolerance and match == "exact":
        raise UsageError("A tolerance needs match='previous' or match='nearest'.")
    if delay and not group.snapshot.catalog.groups[group.group].leads:
        raise UsageError("delay chooses among runs, so it needs a store built with --forecasts.")
    selection, by_name = select(group, names, defaults, region, member, beside=beside)
    choices = Choices(group, [channel for own in by_name for channel in own], values)
    parts, objection = list[Part](), None
    for channels in by_name:
        treatments = [choices.treatment(channel) for channel in channels]
        figures, are_stored = zip(
            *(choices.figures(c, default_normalize) for c in channels), strict=True
        )
        for channel, treatment, is_stored in zip(channels, treatments, are_stored, strict=True):
            if is_stored and treatment.changes_values:
                objection = (
                    f"The stored statistics of {channel.name} do not describe it once it is "
                    "masked, reduced or transformed. Take figures with stream.stats(start, end) "
                    "and give them as normalize, or give normalize=False."
                )
                if not choices.is_default(channel):
                    raise UsageError(objection)
        parts += make_parts(selection, channels, treatments, figures)
    for part in parts:
        varies = forcings.varies_in_time(part.name) if part.is_forcing else part.is_timed
        if at is None and varies:
            raise UsageError(f"{part.name} varies in time, so it needs `at`, such as '0h'.")
        if part.is_forcing and forcings.needs_place(part.name):
            selection.located()
    timed = [part for part in parts if part.is_timed]
    counted_in = [name for name in (*beside, *(p.name for p in timed)) if is_timed(group, name)]
    counted_in = list(dict.fromkeys(counted_in or defaults))
    timing = Timing(selection, timed, at or _NOW, match, tolerance, delay, counted_in)
    group.snapshot.warm(group.variables[part.name] for part in parts if not part.is_forcing)
    return Recipe(
        selection, parts, timing, at is not None, checked_crop(crop, selection), objection
    )


def listed(names: Iterable[str]) -> str:
    names = list(names)
    return (
        ", ".join(names) if len(names) < 7 else f"{', '.join(names[:4])} and {len(names) - 4} more"
    )


def describe(recipe: Recipe, sizes: Mapping[str, int] | None = None) -> str:
    timing, grid = recipe.timing, recipe.selection.grid
    text = listed(recipe.channels)
    if recipe.has_steps:
        text = f"{counted(len(timing.at), 'frame')} ({timing.at}) of {text}"
    if grid and sizes:
        text += f" on {', '.join(f'{dim}={sizes[dim]}' for dim in grid)}"
    for reduce, over in dict.fromkeys((p.treatment.reduce, p.treatment.over) for p in timing.parts):
        if over:
            length = (
                counted(over.amount, "step") if over.in_steps else offsets.describe(over.amount)
            )
            text += f", {reduce} over {length}"
    if timing.match != "exact":
        text += f", match={timing.match}"
    if timing.delay:
        text += f", delay={offsets.describe(timing.delay)}"
    return text
