"""The rules by which one variable of many files becomes one variable of the store."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from msgspec.structs import replace

from vstore.builder.plan.fit import Piece
from vstore.builder.plan.timeline import Clash, Timeline, commonest
from vstore.builder.scan import rows
from vstore.builder.sources import cf
from vstore.errors import Problem
from vstore.schema import dates
from vstore.schema.catalog import ArrayEntry, Role
from vstore.schema.records import EXCLUDE, FileRecord, VariableRecord
from vstore.schema.values import Attrs, join_path

type Holder = tuple[FileRecord, VariableRecord]

_GRIDS_DIFFER = "Grids differ"
_NAMING_ATTRIBUTES = {
    *("long_name", "standard_name", "units", "axis", "positive"),
    *("coordinates", "grid_mapping", "bounds", "climatology", "_Encoding"),
}
_PROSE_ATTRIBUTES = {"long_name", "comment", "history", "description", "units"}


class Comparer(Protocol):
    """Answers what records alone cannot; it is the planner's only way to the files."""

    def differences(self, model: Holder, others: Sequence[Holder], rounding: bool) -> list[str]:
        """For each of `others`, how its values differ from the model's; '' if they do not."""

    def repeats_agree(self, clashes: Sequence[Clash], group: str, name: str) -> list[bool]:
        """For each clash, whether both files hold the same values in its steps."""

    def collides(self, pieces: Sequence[Piece], entry: ArrayEntry) -> bool:
        """Whether a real value in one of the files equals a fill value of the array."""


def merged_attributes(texts: Iterable[str]) -> Attrs:
    """The attributes on which files agree; of names and links, the first file's."""
    merged: Attrs = {}
    disputed = set()
    for text in dict.fromkeys(texts):
        for name, value in json.loads(text).items():
            if merged.setdefault(name, value) != value and name not in _NAMING_ATTRIBUTES:
                disputed.add(name)
    return {name: value for name, value in merged.items() if name not in disputed}


@dataclass(frozen=True)
class Merged:
    """A variable with its files settled. A static one has one piece."""

    role: Role
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    time_axis: int | None
    attrs: Attrs
    pieces: Sequence[Piece]
    example: str


def _describe_grid(variable: VariableRecord) -> str:
    sizes = ", ".join(f"{d}={n}" for d, n in zip(variable.dims, variable.shape, strict=True))
    return f"({sizes})"


def _kind(variable: VariableRecord) -> str:
    if variable.coding.calendar:
        calendar = variable.coding.calendar
        return f"dates in the {'standard' if calendar in dates.GREGORIAN else calendar} calendar"
    return "text" if variable.is_text else "numbers"


def _with_one_text_length(holders: Sequence[Holder]) -> Sequence[Holder]:
    """Writers size and name the last dimension of text for each file's longest string."""
    if not all(v.dtype == "|S1" and v.dims for _, v in holders):
        return holders
    widest = max((v for _, v in holders), key=lambda v: v.shape[-1])
    return [
        (
            file,
            replace(
                v, dims=(*v.dims[:-1], widest.dims[-1]), shape=(*v.shape[:-1], widest.shape[-1])
            ),
        )
        for file, v in holders
    ]


def _mapping_differences(a: Attrs, b: Attrs) -> list[str]:
    def same(x: object, y: object) -> bool:
        if isinstance(x, list) and isinstance(y, list):
            return len(x) == len(y) and all(map(same, x, y))
        if isinstance(x, int | float) and isinstance(y, int | float):
            return math.isclose(x, y, rel_tol=2**-23)
        return x == y

    names = (a.keys() & b.keys()) - _PROSE_ATTRIBUTES
    return sorted(name for name in names if not same(a[name], b[name]))


@dataclass(frozen=True)
class Merger:
    group: str
    timeline: Timeline
    on_overlap: str
    comparer: Comparer
    report: Callable[[Problem], None]

    def merge(self, name: str, holders: Sequence[Holder]) -> Merged:
        holders = _with_one_text_length(holders)
        roles = {variable.role for _, variable in holders}
        role: Role = "mapping" if "mapping" in roles else min(roles)
        if role == "mapping":
            self._check_mappings(name, holders)
        else:
            holders = self._agreeing(name, holders)
        dims, shape, axis = commonest((v.dims, v.shape, v.time_axis) for _, v in holders)
        attrs = merged_attributes(variable.attrs for _, variable in holders)
        if len({(v.coding.scale, v.coding.offset, v.coding.time_units) for _, v in holders}) > 1:
            attrs = {k: value for k, value in attrs.items() if k not in cf.RANGE_ATTRIBUTES}
        example = holders[0][0].path
        if model := self._static_model(name, holders, role):
            file, variable = model
            piece = Piece(file, variable, 0, 0, 1, variable.layout)
            return Merged(role, variable.dims, variable.shape, None, attrs, [piece], example)
        return Merged(role, dims, shape, axis or 0, attrs, self._pieces(name, holders), example)

    def _problem(self, cause: str, file: FileRecord, name: str, found: str, expected: str) -> None:
        variable = join_path(self.group, name)
        self.report(
            Problem(
                cause=cause,
                file=file.path,
                variable=variable,
                found=found,
                expected=expected,
                way_out=EXCLUDE,
            )
        )

    def _agreeing(self, name: str, holders: Sequence[Holder]) -> Sequence[Holder]:
        """The holders whose grid, kind and units are those of most; the rest are reported."""
        aspects: list[
            tuple[str, Callable[[VariableRecord], object], Callable[[VariableRecord], str]]
        ] = [
            (_GRIDS_DIFFER, lambda v: frozenset(zip(v.dims, v.shape, strict=True)), _describe_grid),
            ("Variables hold different kinds of values", _kind, _kind),
            (
                "Units differ",
                lambda v: v.units and cf.unit_meaning(v.units),
                lambda v: f"units {v.units!r}",
            ),
        ]
        for cause, meaning, describe in aspects:
            meanings = [meaning(variable) for _, variable in holders]
            # A file that states no units contradicts none.
            if len(set(meanings) - {""}) < 2:
                continue
            usual = commonest(m for m in meanings if m != "")
            model_file, model = holders[meanings.index(usual)]
            for (file, variable), found in zip(holders, meanings, strict=True):
                if found not in (usual, ""):
                    expected = f"{describe(model)} as in {model_file.path}"
                    self._problem(cause, file, name, describe(variable), expected)
            holders = [h for h, m in zip(holders, meanings, strict=True) if m in (usual, "")]
        return holders

    def _check_mappings(self, name: str, holders: Sequence[Holder]) -> None:
        """A grid mapping is its attributes; its value is often junk."""
        usual = commonest(variable.attrs for _, variable in holders)
        model = json.loads(usual)
        for file, variable in holders:
            attrs = model if variable.attrs == usual else json.loads(variable.attrs)
            for key in _mapping_differences(attrs, model)[:1] if attrs is not model else ():
                self._problem(_GRIDS_DIFFER, file, name, f"{key}={attrs[key]!r}", repr(model[key]))

    def _static_model(self, name: str, holders: Sequence[Holder], role: Role) -> Holder | None:
        """The holder to store once, or None if the variable is, or gets to be, along time."""
        if role == "mapping":
            return next((h for h in holders if h[1].time_axis is None), None)
        if not all(variable.digest for _, variable in holders):
            return None
        by_digest: dict[str, Holder] = {}
        for holder in holders:
            by_digest.setdefault(holder[1].digest, holder)
        model = by_digest.pop(commonest(variable.digest for _, variable in holders))
        is_grid = role == "coordinate" and not any(v.follows_time for _, v in holders)
        others = list(by_digest.values())
        if not is_grid:
            # Stored alike but for their values, they differ; else only the values can tell.
            def form(v: VariableRecord) -> object:
                return v.dtype[1:], v.dims, v.coding

            if any(form(v) == form(model[1]) and not v.is_text for _, v in others):
                return None
            return None if any(self.comparer.differences(model, others, False)) else model
        found = dict(zip(by_digest, self.comparer.differences(model, others, True), strict=True))
        for file, variable in holders:
            if difference := found.get(variable.digest):
                self._problem(_GRIDS_DIFFER, file, name, difference, f"those of {model[0].path}")
        return model

    def _pieces(self, name: str, holders: Sequence[Holder]) -> list[Piece]:
        runs, clashes = self.timeline.share([file for file, _ in holders])
        if self.on_overlap == "error":
            self._check_repeats(name, clashes)
        boundaries = [number for own in runs.values() for run in own for number in run]
        together = rows.tiny_steps_per_chunk([variable for _, variable in holders], boundaries)
        pieces = []
        for file, record in holders:
            variable = rows.joined(record, together) if together > 1 else record
            layout = variable.layout
            if layout and layout.time_axis is None:
                layout = replace(layout, time_axis=0)
            pieces += [Piece(file, variable, *run, layout) for run in runs[file.path]]
        return sorted(pieces, key=lambda piece: piece.start)

    def _check_repeats(self, name: str, clashes: Sequence[Clash]) -> None:
        """Files of different variables may each carry an equal side variable."""

        def fields(file: FileRecord) -> set[tuple[str, str]]:
            return {
                (path, field)
                for path, group in file.groups.items()
                for field, variable in group.variables.items()
                if variable.role == "data" and not variable.digest
            }

        shared = []
        for clash in clashes:
            mine, theirs = fields(clash.file), fields(clash.owner)
            if mine <= theirs or theirs <= mine:
                self.report(clash.problem())
            else:
                shared.append(clash)
        agree = self.comparer.repeats_agree(shared, self.group, name)
        for clash, same in zip(shared, agree, strict=True):
            if not same:
                self.report(clash.problem(join_path(self.group, name)))
