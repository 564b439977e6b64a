"""What becomes of files that do not fit one array: copies, or segments.

That depends on how much is stored in each way. Those amounts add up over pages, so a plan of a few
pages that is given the totals decides as the plan of all pages would.
"""

import math
from collections.abc import Mapping, Sequence

from vstore.builder.plan.arrays import Fits, MergedGroup, Plan, is_side
from vstore.builder.plan.fit import (
    Fit,
    bytes_to_copy,
    kinds_of,
    marks_missing,
    own_entry,
    shares_of,
)
from vstore.builder.plan.one_array import (
    MOST_CANDIDATES,
    Collides,
    as_one_array,
    is_unweighed,
    leaves_holes,
    without_time,
)
from vstore.builder.plan.pieces import Piece
from vstore.builder.plan.segments import as_segments
from vstore.builder.plan.totals import Totals
from vstore.errors import counted
from vstore.schema.catalog import ArrayEntry, Weight
from vstore.schema.values import Array, join_path

AUTO_COPY_BYTES = 256 << 20
AUTO_COPY_SHARE = 0.05

_MOST_PAGED_SEGMENTS = 12
"""The page in which a segment begins belongs to the basis, and that must stay small."""


def weigh(variable: str, pieces: Sequence[Piece], steps: int) -> Weight:
    in_segments = sum(segment.copied_bytes for segment in as_segments(pieces, None))
    return Weight(variable, shares_of(pieces, steps), in_segments)


def _is_ragged(piece: Piece, steps: int) -> bool:
    """Whether it begins or ends within a time chunk. Where it does depends on all earlier steps."""
    chunk = piece.layout.time_chunk if piece.layout else 1
    return bool(
        piece.first % chunk or piece.start % chunk or (piece.count % chunk and piece.stop < steps)
    )


class _Weighed:
    """A variable whose files are stored in several ways, or cannot all be referenced."""

    def __init__(self, weight: Weight, pieces: Sequence[Piece], ticks: Array, plan: Plan) -> None:
        self._weight, self._pieces, self._ticks, self._plan = weight, pieces, ticks, plan
        self._kinds = kinds_of(pieces)
        self._fit = self._as_one_array(None)

    @property
    def copied_bytes(self) -> int:
        return bytes_to_copy(self._fit.entry, self._kinds, self._weight.shares)

    def _as_one_array(self, collides: Collides | None) -> Fit:
        return as_one_array(self._pieces, len(self._ticks), collides, self._weight.shares)

    def _unasked(self, pieces: Sequence[Piece], entry: ArrayEntry) -> bool:
        """The answer may take reading all files, for an array that the totals then rule out."""
        self._plan.is_provisional = True
        return False

    def decide(self, budget: float, collides: Collides) -> tuple[list[Fit], str, bool]:
        """Its arrays, the reason for any misfit, and whether those are segments."""
        if not self._kinds.keys() <= {share.kind for share in self._weight.shares}:
            collides = self._unasked
        # Segments of dates would each count from their own epoch.
        must_join = bool(self._fit.entry.coding.time_units)
        if self._fit.misfits and (must_join or self.copied_bytes <= budget):
            self._fit = self._as_one_array(collides)
        is_segmented = False
        if self._fit.misfits and self.copied_bytes > budget and not must_join:
            is_segmented = self._weight.copied_in_segments < self.copied_bytes
            if not is_segmented:
                self._fit = self._as_one_array(collides)
        fits = as_segments(self._pieces, collides) if is_segmented else [self._fit]
        reason = self._fit.reason()
        self._note_premises(fits, reason)
        return fits, reason, is_segmented

    def _note_premises(self, fits: Sequence[Fit], reason: str) -> None:
        plan, kinds, steps = self._plan, self._kinds, len(self._ticks)
        starts = [int(self._ticks[fit.origin]) for fit in fits if fit.entry.steps < steps]
        # Holes come and go while a run arrives, and only a type that cannot mark them cares.
        minds_holes = not all(marks_missing(own_entry(piece, steps)) for piece in kinds.values())
        has_holes = minds_holes and leaves_holes(self._pieces, steps)
        plan.weighed.append(self._weight.variable)
        plan.premises.append((self._weight.variable, sorted(kinds), has_holes, reason, starts))
        # With several forms, the commonest becomes that of a text, or of a variable in segments.
        has_forms = len({piece.form for piece in kinds.values()}) > 1
        plan.needs_all |= (
            len(kinds) > MOST_CANDIDATES
            or len(fits) > _MOST_PAGED_SEGMENTS
            or (has_forms and (bool(starts) or self._pieces[0].variable.is_text))
            or any(_is_ragged(piece, steps) for piece in self._pieces)
        )


def fit_variables(
    groups: Mapping[str, MergedGroup], mode: str, totals: Totals, collides: Collides, plan: Plan
) -> Fits:
    fits: Fits = {}
    weighed: dict[str, _Weighed] = {}
    weights = {weight.variable: weight for weight in totals.weights}
    for path, group in groups.items():
        ticks, steps = group.timeline.axis.ticks, len(group.timeline.axis)
        for name, variable in group.variables.items():
            key, pieces = join_path(path, name), variable.pieces
            if variable.form.time_axis is None:
                fits[key] = [without_time(pieces, collides)], ""
                continue
            if is_side(variable):
                fits[key] = [fit := as_one_array(pieces, steps, collides)], ""
                plan.needs_all |= not is_unweighed(fit)
                continue
            kinds = kinds_of(pieces).values()
            chunks = (piece.layout.time_chunk for piece in kinds if piece.layout)
            plan.time_chunks[path] = math.lcm(plan.time_chunks.get(path, 1), *chunks)
            if len(kinds) == 1 and not (fit := as_one_array(pieces, steps, None)).misfits:
                fits[key] = [fit], ""
                continue
            if not totals.is_paged:
                weights[key] = weigh(key, pieces, steps)
            weighed[key] = _Weighed(weights.get(key, Weight(key, (), 0)), pieces, ticks, plan)
    limit = max(AUTO_COPY_BYTES, int(AUTO_COPY_SHARE * totals.source_bytes))
    budget = {"copy": math.inf, "segment": 0, "auto": limit}[mode]
    why = f"; copies would pass the limit of {limit >> 20:,} MiB" if mode == "auto" else ""
    for key in sorted(weighed, key=lambda key: weighed[key].copied_bytes):
        own, reason, is_segmented = weighed[key].decide(budget, collides)
        if is_segmented:
            fits[key] = own, f"{counted(len(own), 'segment')}: {reason}{why}"
        else:
            fits[key] = own, reason and f"copied: {reason}"
            budget -= weighed[key].copied_bytes
    return fits
