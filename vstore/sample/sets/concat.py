"""`Concat`: the samples of several sets, one after the other."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from vstore.errors import UsageError
from vstore.read.archive import Archive
from vstore.sample.locality import Footprint, Locality
from vstore.sample.samplers.base import as_array
from vstore.sample.samplers.draws import Draws
from vstore.sample.selection import (
    Criteria,
    Slice,
    Split,
    Step,
    Take,
    TimeFilters,
    last_count,
    mapped,
    taking,
)
from vstore.sample.sets.assembly import Function, Piece
from vstore.sample.sets.choices import distinct, is_among, is_several
from vstore.sample.sets.join import Join
from vstore.sample.sets.spec import format_time
from vstore.schema.values import Array, Ints

type SampleSet = Join | Concat


def checked_weights(weights: Any, count: int) -> tuple[float, ...] | None:
    if weights is None:
        return None
    try:
        numbers = tuple(float(weight) for weight in weights) if is_several(weights) else ()
    except (TypeError, ValueError):
        numbers = ()
    is_listed = len(numbers) == count and not isinstance(weights, Mapping)
    if not is_listed or not all(n >= 0 for n in numbers) or not 0 < sum(numbers) < np.inf:
        raise UsageError(
            f"weights takes a number for each of the {count} parts, none below zero and not all "
            f"zero, not {weights!r:.200}."
        )
    return numbers


def joins_of(samples: SampleSet) -> list[Join]:
    if isinstance(samples, Join):
        return [samples]
    return [join for part in samples.parts for join in joins_of(part)]


def selected_by_dates(
    samples: SampleSet, step_in: Callable[[str], Step], *, is_strict: bool = False
) -> SampleSet:
    """Each part reads a user's dates in its own calendar. If strict, times must be anchors."""
    joins = joins_of(samples)
    steps = {calendar: step_in(calendar) for calendar in {join.axis.calendar for join in joins}}
    if is_strict:
        _require_anchors(joins, steps)
    step = steps[joins[0].axis.calendar]
    return samples.filtered(steps) if isinstance(step, Split | Criteria) else samples.selected(step)


def _require_anchors(joins: Sequence[Join], steps: Mapping[str, Step]) -> None:
    """A time must be an anchor of at least one part."""
    lacking = []
    for calendar, step in steps.items():
        assert isinstance(step, Criteria)
        times = step.times.unpack() if step.times else np.zeros(0, np.int64)
        anchors = [join.anchors() for join in joins if join.axis.calendar == calendar]
        lacking.append(~is_among(times, distinct(np.concatenate(anchors))))
    if len(wrong := times[np.all(lacking, axis=0)]):
        others = f", nor are {len(wrong) - 1:,} more of the times" if len(wrong) > 1 else ""
        raise UsageError(
            f"{format_time(int(wrong[0]), calendar)} is no anchor of these samples{others}. "
            "samples.times has those that are, and print(samples) says what ruled others out."
        )


def denormalized(samples: SampleSet, name: str, values: Any, part: Any) -> Any:
    """`part` has the number of one, or a number for each row of the values."""
    streams = [join.streams[name] for join in joins_of(samples)]
    configs = (stream.spec.to_config() for stream in streams)
    ways = [(config.get("normalize"), config.get("transform")) for config in configs]
    if isinstance(samples, Join) or all(way == ways[0] for way in ways):
        return streams[0].denormalize(values)
    if part is None:
        raise UsageError('The parts are normalised differently. Give part=batch["part"].')
    numbers = np.asarray(part.tolist() if hasattr(part, "tolist") else part)
    is_known = numbers.dtype.kind in "iu" and np.isin(numbers, range(len(samples.parts))).all()
    if not is_known or numbers.shape != tuple(np.shape(values)[: numbers.ndim]):
        raise UsageError(f"part must be that of the item or of the batch, not {part!r:.200}.")
    first, *others = np.unique(numbers).tolist()
    physical = denormalized(samples.parts[first], name, values, None)
    for number in others:
        rows = np.flatnonzero(numbers == number).tolist()
        physical[rows] = denormalized(samples.parts[number], name, values[rows], None)
    return physical


def _layout(join: Join) -> dict[str, object]:
    """What must be equal in all parts, by the words for it."""
    layout: dict[str, object] = {"the streams": sorted(join.read)}
    layout["the number of dimensions of the first grid"] = len(join.placement.corners)
    for name, stream in join.read.items():
        has = {"member": bool(stream.member_labels), "leads": stream.timing.leads is not None}
        layout[f"the channels of {name!r}"] = stream.channels
        layout[f"the shape of {name!r}"] = join.shape(name)
        layout[f"the further keys of {name!r}"] = [f"{name}_{key}" for key in has if has[key]]
    return layout


def _with_part(number: int, item: Any) -> Any:
    return {**item, "part": np.int64(number)} if isinstance(item, Mapping) else item


@dataclass(frozen=True, eq=False)
class Concat:
    """A selection is handed on to the parts, so that each draws only within what is left of it."""

    parts: Sequence[SampleSet]
    functions: Sequence[tuple[Function, ...]]
    """Those that each part had from `map`."""
    weights: tuple[float, ...] | None = None
    order: Ints | None = None
    """Set where indices have mixed the parts: for each item, its place among all of theirs."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    def __len__(self) -> int:
        return int(self._starts[-1])

    @cached_property
    def _starts(self) -> Array:
        return np.cumsum([0, *map(len, self.parts)])

    @cached_property
    def _order(self) -> Array | None:
        return None if self.order is None else self.order.unpack()

    def _in_order(self, values: Sequence[Array]) -> Array:
        """From a value for each item of each part to one for each index."""
        joined = np.concatenate(values)
        return joined if self._order is None else joined[self._order]

    @property
    def has_functions(self) -> bool:
        inner = (part.has_functions for part in self.parts if isinstance(part, Concat))
        return any(self.functions) or any(inner)

    def require_alike(self) -> "Concat":
        first = _layout(joins_of(self)[0])
        for number, part in enumerate(self.parts):
            own = _layout(joins_of(part)[0])
            if "part" in joins_of(part)[0].read:
                raise UsageError("The stream 'part' has a key that concat uses. Rename it.")
            for what, value in first.items():
                if own[what] != value:
                    raise UsageError(
                        f"The parts differ in {what}: part 0 has {value}, and part {number} has "
                        f"{own[what]}. Give them the same names, channels, frames and crop."
                    )
        return self

    def require_samples(self) -> "Concat":
        if not len(self):
            self.parts[0].require_samples()
        return self.require_alike()

    def accepts(self, steps: TimeFilters) -> Array:
        return self._in_order([part.accepts(steps) for part in self.parts])

    def filtered(self, steps: TimeFilters) -> "Concat":
        parts = [part.filtered(steps) for part in self.parts]
        if self._order is None:
            return replace(self, parts=parts)
        return self._mixed(parts, np.argsort(np.argsort(self._order[self.accepts(steps)])))

    def selected(self, step: Step) -> "Concat":
        assert isinstance(step, Slice | Take)
        chosen = as_array(mapped(range(len(self)) if self._order is None else self._order, step))
        numbers = np.searchsorted(self._starts, chosen, "right") - 1
        parts = []
        for number, part in enumerate(self.parts):
            own = chosen[numbers == number] - self._starts[number]
            # The last items stay the last ones, so that their tiles are the newest.
            is_last = self.order is None and last_count([step]) and len(own)
            parts.append(part.selected(Slice(-len(own), None, None) if is_last else taking(own)))
        places = np.empty(len(chosen), np.int64)
        places[np.argsort(numbers, kind="stable")] = np.arange(len(chosen))
        return self._mixed(parts, places)

    def _mixed(self, parts: Sequence[SampleSet], places: Array) -> "Concat":
        is_mixed = (np.diff(places) != 1).any()
        return replace(self, parts=parts, order=Ints.pack(places) if is_mixed else None)

    def _changed(self, change: Callable[[SampleSet], SampleSet]) -> "Concat":
        """Mixed parts stay mixed as long as each keeps its number of items."""
        parts = [change(part) for part in self.parts]
        stays = self.order is not None and list(map(len, parts)) == list(map(len, self.parts))
        return replace(self, parts=parts, order=self.order if stays else None)

    def replace(self, keywords: Mapping[str, Any]) -> "Concat":
        others = {key: value for key, value in keywords.items() if key != "weights"}
        changed = self._changed(lambda part: part.replace(others)) if others else self
        weights = checked_weights(keywords.get("weights", self.weights), len(self.parts))
        return replace(changed, weights=weights)

    def tiles(self, overlap: int) -> "Concat":
        return Concat([part.tiles(overlap) for part in self.parts], self.functions)

    def without(self, names: Sequence[str]) -> "Concat":
        return self._changed(lambda part: part.without(names))

    def anchors(self) -> Array:
        return self._in_order([part.anchors() for part in self.parts])

    def times(self) -> Array:
        times = [part.times() for part in self.parts]
        if len({own.dtype for own in times}) > 1:
            # Among objects, a datetime64 of nanoseconds would turn into a plain number.
            times = [t.astype("M8[us]").astype(object) if t.dtype.kind == "M" else t for t in times]
        return self._in_order(times)

    @cached_property
    def shares(self) -> Array:
        """Where each part's indices start in an epoch. A part that is empty gets none."""
        if self.weights is None:
            return self._starts
        weights = np.where(np.diff(self._starts) > 0, self.weights, 0)
        if len(self) and not weights.any():
            raise UsageError(
                "Only parts with a weight of zero are left. Use replace(weights=None)."
            )
        shares = np.cumsum([0, *weights]) / (weights.sum() or 1)
        return np.asarray(np.rint(shares * len(self)), np.int64)

    def _drawn(self, number: int, slots: Array, epoch: int) -> tuple[Array, Array]:
        """A part's items for some of its indices, and how often each has come before.

        They lie evenly apart, from a random start. So none comes twice before all have come once,
        neighbours stay neighbours, and over the epochs all are equally likely.
        """
        count, wanted = len(self.parts[number]), int(np.diff(self.shares)[number])
        draws = Draws(joins_of(self.parts[number])[0].spec.seed, epoch, 1)
        draws.identify(np.array([number]))
        shift = draws.integers(count)
        items = (slots * count + shift) // wanted
        return items, slots - np.maximum(-((shift - items * wanted) // count), 0)

    def pieces(
        self, indices: Array, epoch: int, repeats: Array | None = None, *, unversioned: bool = False
    ) -> list[Piece]:
        places = indices if self._order is None else self._order[indices]
        numbers, pieces = np.searchsorted(self.shares, places, "right") - 1, []
        for number in np.unique(numbers).tolist():
            rows = np.flatnonzero(numbers == number)
            own, seen = (
                places[rows] - self.shares[number],
                None if repeats is None else repeats[rows],
            )
            if self.weights is not None:
                own, again = self._drawn(number, own, epoch)
                seen = again if seen is None else seen * len(self) + again
            for piece in self.parts[number].pieces(own, epoch, seen, unversioned=unversioned):
                functions = (*piece.functions, *self.functions[number])
                if functions:
                    inner = () if piece.part is None else (partial(_with_part, piece.part),)
                    functions = (*inner, *functions, partial(_with_part, number))
                pieces.append(
                    replace(piece, rows=rows[piece.rows], part=number, functions=functions)
                )
        return pieces

    def archives(self) -> list[Archive]:
        return list(dict.fromkeys(archive for part in self.parts for archive in part.archives()))

    def locality(self) -> Locality:
        footprints, windows, whole_windows, first = list[Footprint](), [], False, 0
        for number, (part, wanted) in enumerate(zip(self.parts, np.diff(self.shares), strict=True)):
            if wanted:
                own = part.locality()
                numbers = np.arange(len(part)) if own.windows is None else own.windows
                if self.weights is not None:
                    numbers = numbers[self._drawn(number, np.arange(wanted), 0)[0]]
                footprints += own.footprints
                windows.append(first + numbers)
                whole_windows |= own.whole_windows
                first += int(numbers.max()) + 1
        return Locality(footprints, self._in_order(windows), whole_windows)

    def identity(self) -> object:
        return [part.identity() for part in self.parts], self.weights, self.order
