"""Planning a store page by page, with the same result as planning all its records together.

The *outline* of a plan is all that it decides apart from the steps themselves: the arrays, their
codings, attributes and axes. Nearly every rule asks whether *some* or *all* files have a property.
So a few pages, the *basis*, give the outline of the whole store, if adding any other page to them
leaves the outline as it is. A page that changes it joins the basis.

The catalog remembers the basis and the outline. While an update finds the same outline, the pages
that it did not touch need no second look. The few rules that count files or steps, such as which
of two compressions is copied, say so with `needs_all`; such a store is planned in one piece.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain, pairwise
from operator import attrgetter

import msgspec
import numpy as np
from msgspec.structs import replace

from vstore.builder.options import Options
from vstore.builder.plan.arrays import ArrayPlan, Plan
from vstore.builder.plan.fit import Fit
from vstore.builder.plan.joining import Described, joined_plan, only, timed_arrays
from vstore.builder.plan.merge import Comparer
from vstore.builder.plan.planner import make_plan
from vstore.builder.plan.tallies import added_up, as_notes
from vstore.errors import StoreError
from vstore.processes.progress import tracked
from vstore.schema.catalog import Catalog, GribNaming, RecordPage, Tally
from vstore.schema.records import FileRecord
from vstore.schema.values import signature

LARGEST_BASIS = 24
MOST_RECORDS_IN_A_REFUSAL = 100_000
"""Up to here, problems are sought in all records together, which names every file at fault."""

type Pages = frozenset[int]


class StaleOutlineError(StoreError):
    """A page that suited the former basis changes the outline of the present one."""


@dataclass(frozen=True)
class Stretch:
    """The steps of one record page in the arrays along time."""

    signature: int
    """Equal where the same chunks belong at the same place; 0 where that is not known."""
    arrays: Callable[[], Iterator[tuple[str, ArrayPlan, range]]]
    """Each array with the pieces for these steps, and the steps."""


@dataclass(frozen=True)
class StorePlan:
    """`plan` has the values of the computed arrays and the pieces of the static ones."""

    plan: Plan
    stretches: list[Stretch]
    pages: list[RecordPage]
    outline: int
    is_all_new: bool
    """Whether every page was planned, and none was taken over from the catalog."""


def _outline(plan: Plan, options: Options) -> int:
    arrays: list[object] = []
    for path, array in plan.arrays.items():
        entry, content = array.fit.entry, None
        if entry.layout.time_axis is None:
            values = None if array.values is None else array.values.tolist()
            pieces = [
                (p.variable.digest or p.file.content, p.layout and p.file.files, p.first, p.spans)
                for p in array.fit.pieces
            ]
            content = values, pieces
        # The units of computed times follow from all stamps.
        coding = entry.coding if array.values is None else None
        arrays.append((path, entry.layout, coding, entry.shape, array.attrs, content))
    groups = [
        (
            (path, group.leads, group.axis and group.axis.tick_ns),
            [
                (name, v.role, v.is_side, v.misfit, v.dims, v.shape, v.time_axis)
                for name, v in group.variables.items()
            ],
            [
                (v.presence and v.presence.dims, v.periods and v.periods.statistic)
                for v in group.variables.values()
            ],
        )
        for path, group in plan.groups.items()
    ]
    rest = plan.group_attrs, plan.notes, list(plan.problems), plan.grib_namings, plan.premises
    return signature(msgspec.json.encode([arrays, groups, rest, options.remembered()]))


def _with_pieces(plan: Plan) -> Iterator[tuple[str, ArrayPlan, range]]:
    for _, path, array in timed_arrays(plan):
        if array.values is None:
            yield path, array, range(array.fit.entry.steps)


class PagedPlanner:
    """`pages` are in the order of time. Those that `catalog` holds already have their slot."""

    def __init__(
        self,
        pages: Sequence[RecordPage],
        load: Callable[[RecordPage], Sequence[FileRecord]],
        catalog: Catalog,
        options: Options,
        comparer: Comparer,
        namings: Mapping[int, GribNaming],
    ) -> None:
        self._pages, self._load, self._catalog, self._options = pages, load, catalog, options
        self._make = partial(make_plan, options=options, comparer=comparer, namings=namings)
        self._loaded: dict[int, Sequence[FileRecord]] = {}
        self._first = next((at for at, page in enumerate(pages) if page.period), 0)
        self._basis = frozenset(
            at for at, page in enumerate(pages) if page.is_basis or at == self._first
        )
        # An update usually needs two plans: of the basis, and of the basis with the last page.
        self._planned = lru_cache(maxsize=2)(self._plan_of)
        self._stored = Described(catalog.groups)
        self._parts: dict[int, tuple[int, Described, tuple[Tally, ...]]] = {}
        """For each page that was planned: with which outline, its steps, and its tallies."""

    def plan(self) -> StorePlan:
        if len(self._pages) > len(self._basis) and self._settle():
            basis, outline = self._planned(self._basis)
            if not basis.problems and (paged := self._paged(basis, outline)):
                return paged
        records = sum(page.records for page in self._pages)
        if records > MOST_RECORDS_IN_A_REFUSAL and self._planned(self._basis)[0].problems:
            return self._in_one_piece(self._basis)
        return self._in_one_piece(frozenset(range(len(self._pages))))

    def _plan_of(self, pages: Pages) -> tuple[Plan, int]:
        self._loaded = {at: own for at, own in self._loaded.items() if at in pages | self._basis}
        for at in sorted(pages - self._loaded.keys()):
            self._loaded[at] = self._load(self._pages[at])
        records = chain.from_iterable(self._loaded[at] for at in pages)
        plan = self._make(sorted(records, key=attrgetter("path")))
        return plan, _outline(plan, self._options)

    def _is_stored(self, at: int, outline: int) -> bool:
        return bool(self._pages[at].slot) and outline == self._catalog.outline

    def _settle(self) -> bool:
        """Find a basis whose outline no page changes. False if all pages are needed."""
        # New pages come first: they may hold what a changed page of the basis has lost.
        order = sorted(range(len(self._pages)), key=lambda at: bool(self._pages[at].slot))
        plan, outline = self._planned(self._basis)
        is_first_round, is_settled = True, False
        while not is_settled:
            is_settled = True
            for at in tracked(order, len(order), "Planning"):
                if (plan.needs_all and not plan.problems) or len(self._basis) > LARGEST_BASIS:
                    return False
                if self._is_stored(at, outline) or self._parts.get(at, [0])[0] == outline:
                    continue
                own, own_outline = self._planned(self._basis | {at})
                self._parts[at] = own_outline, *self._part_of(own, at)
                if own_outline != outline or own.needs_all > plan.needs_all:
                    self._basis, outline, is_settled = self._basis | {at}, own_outline, False
                    plan = own
                    # Later rounds only add pages, so that they end.
                    if is_first_round and not plan.needs_all:
                        self._prune(outline, at)
            is_first_round = False
        return not plan.needs_all

    def _prune(self, outline: int, newest: int) -> None:
        for at in sorted(self._basis - {self._first, newest}):
            if self._planned(self._basis - {at})[1] == outline:
                self._basis -= {at}

    def _part_of(self, plan: Plan, at: int) -> tuple[Described, tuple[Tally, ...]]:
        if at not in self._loaded:
            self._loaded[at] = self._load(self._pages[at])
        paths = {record.path for record in self._loaded[at]}
        tallies = added_up(tally for tally in plan.tallies if tally.path in paths)
        return only({} if plan.problems else plan.groups, self._pages[at].period), tallies

    def _paged(self, basis: Plan, outline: int) -> StorePlan | None:
        """None if a page would begin within a chunk of its files."""
        sources, pages = [], []
        for at, page in enumerate(self._pages):
            is_stored = self._is_stored(at, outline)
            source, tallies = (self._stored, page.tallies) if is_stored else self._parts[at][1:]
            sources.append((source, page.period))
            pages.append(replace(page, is_basis=at in self._basis, tallies=tallies))
        edges = {
            path: np.cumsum([0, *(len(own.steps(path, period)) for own, period in sources)])
            for path, group in basis.groups.items()
            if group.axis
        }
        for home, _, array in timed_arrays(basis):
            starts = edges[home][edges[home] < edges[home][-1]]
            is_referenced = array.fit.pieces and array.fit.pieces[0].layout
            if is_referenced and (starts % array.fit.entry.layout.time_chunk).any():
                return None
        plan = self._with_tallies(
            joined_plan(basis, sources), [t for p in pages for t in p.tallies]
        )
        stretches = []
        by_page = zip(*(pairwise(own.tolist()) for own in edges.values()), strict=True)
        for at, (page, own) in enumerate(zip(pages, by_page, strict=True)):
            steps = {path: range(*ends) for path, ends in zip(edges, own, strict=True)}
            if any(steps.values()):
                arrays = partial(self._arrays_of, at, plan, outline, steps)
                stretches.append(Stretch(signature(page.content, own, outline), arrays))
        is_all_new = all(source is not self._stored for source, _ in sources)
        return StorePlan(plan, stretches, pages, outline, is_all_new)

    def _arrays_of(
        self, at: int, whole: Plan, outline: int, steps: Mapping[str, range]
    ) -> Iterator[tuple[str, ArrayPlan, range]]:
        plan, own_outline = self._planned(self._basis | {at})
        if own_outline != outline:
            # Its chunks might not suit the arrays, and a wrong store is worse than none.
            raise StaleOutlineError("The plan does not hold for all files. Build a new store.")
        described = Described(plan.groups)
        for home, path, array in timed_arrays(plan):
            if array.values is None and (own := described.steps(home, self._pages[at].period)):
                shift = steps[home].start - own.start
                pieces = array.fit.within(slice(own.start, own.stop))
                moved = [replace(piece, start=piece.start + shift) for piece in pieces]
                fit = Fit(whole.arrays[path].fit.entry, moved)
                yield path, dataclasses.replace(array, fit=fit), steps[home]

    def _in_one_piece(self, which: Pages) -> StorePlan:
        plan = self._planned(which)[0]
        plan = self._with_tallies(plan, plan.tallies)
        # The basis lets the next update see at once whether that is still needed.
        pages = [replace(p, is_basis=at in self._basis) for at, p in enumerate(self._pages)]
        return StorePlan(plan, [Stretch(0, partial(_with_pieces, plan))], pages, 0, True)

    def _with_tallies(self, plan: Plan, tallies: Sequence[Tally]) -> Plan:
        notes = [*as_notes(tallies, self._options.on_overlap), *plan.notes]
        return dataclasses.replace(plan, notes=notes)
