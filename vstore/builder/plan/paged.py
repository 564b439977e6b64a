"""Planning a store page by page, with the same result as planning all its records together.

The *outline* of a plan is all that it decides apart from the steps themselves: the arrays, their
codings, attributes and axes. Nearly every rule asks whether *some* or *all* files have a property.
So a few pages, the *basis*, give the outline of the whole store, if adding any other page to them
leaves the outline as it is. A page that changes it joins the basis.

The catalog remembers the basis and the outline. While an update finds the same outline, the pages
that it did not touch need no second look. The rules that count or weigh files get the totals of all
pages. Where those do not suffice, a rule says so with `needs_all`, and the store is planned in one
piece.
"""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
from msgspec.structs import replace

from vstore.builder.options import Options
from vstore.builder.plan.arrays import Plan
from vstore.builder.plan.joining import Described, joined_plan, only, timed_arrays
from vstore.builder.plan.misfits import weigh
from vstore.builder.plan.outline import lengths_in, outline_of
from vstore.builder.plan.stretches import (
    Place,
    Planned,
    Planning,
    StorePlan,
    Stretch,
    Task,
    pieces_within,
)
from vstore.builder.plan.tallies import added_up, as_notes
from vstore.builder.plan.totals import Totals
from vstore.errors import VstoreError
from vstore.processes.progress import tracked
from vstore.schema.catalog import Catalog, RecordPage, Tally
from vstore.schema.values import Array, signature

LARGEST_BASIS = 24
MOST_RECORDS_IN_A_REFUSAL = 100_000
"""Up to here, problems are sought in all records together, which names every file at fault."""

type Pages = frozenset[int]


@dataclass(frozen=True)
class _Finding:
    """What the plan of a page beside the basis says."""

    outline: int
    needs_all: bool
    steps: Described
    page: RecordPage
    """With its tallies, weights and votes."""


def _examine(page: RecordPage, planned: Planned) -> _Finding:
    plan, paths = planned.plan, planned.paths[page.content]
    groups, weights = {} if plan.problems else plan.groups, []
    described = Described(groups)
    for key in plan.weighed if groups else ():
        group = key.rpartition("/")[0]
        if pieces := pieces_within(plan.pieces[key], described.steps(group, page.period)):
            weights.append(weigh(key, pieces, groups[group].steps))
    tallies = added_up(tally for tally in plan.tallies if tally.path in paths)
    votes = Counter(key for path, key in plan.votes if path in paths)
    page = replace(page, tallies=tallies, weights=tuple(weights), votes=tuple(votes.items()))
    return _Finding(planned.outline, plan.needs_all, only(groups, page.period), page)


class PagedPlanner:
    """`pages` are in the order of time. Those that `catalog` holds already have their slot."""

    def __init__(
        self,
        pages: Sequence[RecordPage],
        source_bytes: int,
        planning: Planning,
        catalog: Catalog,
        options: Options,
    ) -> None:
        self._pages, self._planning, self._catalog = pages, planning, catalog
        self._options, self._source_bytes = options, source_bytes
        self._first = next((at for at, page in enumerate(pages) if page.period), 0)
        self._basis = frozenset(
            at for at, page in enumerate(pages) if page.is_basis or at == self._first
        )
        self._totals = Totals.of_pages(source_bytes, catalog.record_pages)
        self._stored = Described(catalog.groups)
        self._findings: dict[int, _Finding] = {}

    def plan(self) -> StorePlan:
        # The first round finds the totals. If they change the outline, a second one follows.
        for _ in range(2 if len(self._pages) > len(self._basis) else 0):
            if not self._settle():
                break
            before = self._planned(self._basis)
            pages = [page for page, _ in self._known(before)]
            self._totals = Totals.of_pages(self._source_bytes, pages)
            basis = self._planned(self._basis)
            if basis.outline != before.outline:
                continue
            is_sound = not (
                basis.plan.problems or basis.plan.is_provisional or basis.plan.needs_all
            )
            if is_sound and (paged := self._paged(basis)):
                return paged
            break
        records = sum(page.records for page in self._pages)
        if records > MOST_RECORDS_IN_A_REFUSAL and self._planned(self._basis).plan.problems:
            return self._in_one_piece(self._basis)
        return self._in_one_piece(frozenset(range(len(self._pages))))

    def _chosen(self, which: Pages) -> tuple[RecordPage, ...]:
        return tuple(self._pages[at] for at in sorted(which))

    def _planned(self, which: Pages) -> Planned:
        return self._planning.plan(self._chosen(which), self._totals)

    def _has_only_grown(self, basis: Planned) -> bool:
        """Whether its outline is the stored one, but for leads, members or levels at the end."""
        return (
            outline_of(basis.plan, self._options, lengths_in(self._catalog))
            == self._catalog.outline
        )

    def _still_valid(self, basis: Planned) -> set[int]:
        """The pages that the catalog describes rightly."""
        stored = {at: page.period for at, page in enumerate(self._pages) if page.slot}
        if basis.outline == self._catalog.outline:
            return set(stored)
        if not self._has_only_grown(basis):
            return set()
        # They all lack what is new. One page of each group shows whether its arrays can say so.
        return stored.keys() - {
            next((at for at, period in stored.items() if self._stored.steps(path, period)), -1)
            for path, group in self._catalog.groups.items()
            if group.axis
        }

    def _settle(self) -> bool:
        """Find a basis whose outline no page changes. False if all pages are needed."""
        # New pages come first: they may hold what a changed page of the basis has lost.
        order = sorted(range(len(self._pages)), key=lambda at: bool(self._pages[at].slot))
        examined = set[int]()
        while True:
            basis = self._planned(self._basis)
            if (basis.plan.needs_all and not basis.plan.problems) or len(
                self._basis
            ) > LARGEST_BASIS:
                return False
            done = self._still_valid(basis)
            done.update(at for at, own in self._findings.items() if own.outline == basis.outline)
            due = [at for at in order if at not in done]
            at = self._first_to_change(basis, due)
            if at is None:
                return not basis.plan.needs_all
            if at in self._basis:
                raise VstoreError(
                    "The cluster's workers plan the same files in another way than this process. "
                    "Install the same versions of vstore and its libraries on all of them."
                )
            self._basis |= {at}
            # Later rounds only add pages, so that they end.
            if at not in examined and not self._findings[at].needs_all:
                self._prune(at)
            examined.update(due[: due.index(at) + 1])
            after = order.index(at) + 1
            order = order[after:] + order[:after]

    def _first_to_change(self, basis: Planned, due: Sequence[int]) -> int | None:
        tasks = (
            Task(self._chosen(self._basis | {at}), self._totals, partial(_examine, self._pages[at]))
            for at in due
        )
        findings = tracked(self._planning.run(tasks), len(due), "Planning")
        for at, own in zip(due, findings, strict=True):
            self._findings[at] = own
            if own.outline != basis.outline or own.needs_all > basis.plan.needs_all:
                return at
        return None

    def _prune(self, newest: int) -> None:
        for at in sorted(self._basis - {self._first, newest}):
            if self._planned(self._basis - {at}).outline == self._findings[newest].outline:
                self._basis -= {at}

    def _known(self, basis: Planned) -> list[tuple[RecordPage, Described | None]]:
        """Each page of a settled basis, with its steps unless the catalog has those."""
        valid = self._still_valid(basis)
        return [
            (page, None) if at in valid else (self._findings[at].page, self._findings[at].steps)
            for at, page in enumerate(self._pages)
        ]

    def _paged(self, basis: Planned) -> StorePlan | None:
        """None if a page would begin within a chunk of its files, or segments do not join."""
        known = self._known(basis)
        pages = [replace(page, is_basis=at in self._basis) for at, (page, _) in enumerate(known)]
        sources = [(steps or self._stored, page.period) for page, steps in known]
        edges = {
            path: np.cumsum([0, *(len(own.steps(path, period)) for own, period in sources)])
            for path, group in basis.plan.groups.items()
            if group.axis
        }
        for path, chunk in basis.plan.time_chunks.items():
            if (edges[path][edges[path] < edges[path][-1]] % chunk).any():
                return None
        if not (joined := joined_plan(basis.plan, sources)):
            return None
        plan = self._finished(joined, [tally for page in pages for tally in page.tallies])
        stretches = self._stretches(plan, basis, edges)
        is_all_new = all(steps for _, steps in known)
        return StorePlan(
            plan, stretches, pages, basis.outline, is_all_new, self._planning, self._totals
        )

    def _stretches(self, plan: Plan, basis: Planned, edges: Mapping[str, Array]) -> list[Stretch]:
        homes = {p.rpartition("/")[0]: (group, array.fit) for group, p, array in timed_arrays(plan)}
        starts = {home: fit.origin for home, (_, fit) in homes.items()}
        entries = {path: array.fit.entry for _, path, array in timed_arrays(plan)}
        by_home = [
            pairwise((edges[group] - fit.origin).clip(0, fit.entry.steps).tolist())
            for group, fit in homes.values()
        ]
        has_only_grown, stretches = self._has_only_grown(basis), []
        for at, (page, *own) in enumerate(zip(self._pages, *by_home, strict=True)):
            ends = {home: (a, b) for home, (a, b) in zip(homes, own, strict=True) if a < b}
            if ends:
                steps = {home: range(*pair) for home, pair in ends.items()}
                former = self._catalog.outline if has_only_grown else basis.outline
                stretches.append(
                    Stretch(
                        signature(page.content, ends, basis.outline),
                        signature(page.content, ends, former),
                        self._chosen(self._basis | {at}),
                        Place(page.period, basis.outline, steps, starts, entries),
                    )
                )
        return stretches

    def _in_one_piece(self, which: Pages) -> StorePlan:
        totals = Totals(self._source_bytes)
        plan = self._planning.plan(self._chosen(which), totals).plan
        plan = self._finished(plan, plan.tallies)
        # The basis lets the next update see at once whether that is still needed.
        pages = [replace(p, is_basis=at in self._basis) for at, p in enumerate(self._pages)]
        return StorePlan(plan, [Stretch()], pages, 0, True, self._planning, totals)

    def _finished(self, plan: Plan, tallies: Sequence[Tally]) -> Plan:
        """With the notes that count files, and with the pages that grown arrays have so far."""
        arrays = dict(plan.arrays)
        for _, path, array in timed_arrays(plan):
            entry, held = array.fit.entry, self._catalog.arrays.get(path)
            # Pages that have come to hold twice their chunks are cut anew.
            if (
                held
                and held.layout == entry.layout
                and 1 < held.rows_per_page / entry.rows_per_page <= 2
            ):
                fit = dataclasses.replace(
                    array.fit, entry=replace(entry, page_rows=held.rows_per_page)
                )
                arrays[path] = dataclasses.replace(array, fit=fit)
        notes = [*as_notes(tallies, self._options.on_overlap), *plan.notes]
        return dataclasses.replace(plan, arrays=arrays, notes=notes)
