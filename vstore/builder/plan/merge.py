"""The rules by which one variable of many files becomes one variable of the store."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from msgspec.structs import replace

from vstore.builder.plan import advice, agreement
from vstore.builder.plan.agreement import GRIDS_DIFFER, merged_attributes
from vstore.builder.plan.axes import Axes
from vstore.builder.plan.overlaps import Overlaps
from vstore.builder.plan.pieces import Form, Holder, Piece, whole_static
from vstore.builder.plan.placing import Clash, Placed, Placer
from vstore.builder.plan.timeline import Majority, Timeline, commonest
from vstore.builder.scan import rows
from vstore.builder.sources import cf
from vstore.errors import Problem
from vstore.schema.catalog import ArrayEntry, Presence, Role
from vstore.schema.periods import Periods
from vstore.schema.records import VariableRecord
from vstore.schema.values import Attrs, join_path, plain_attribute

_FEW_BYTES = 1 << 10
_MOST_REPEATED_BYTES = 1 << 26


class Comparer(Protocol):
    """Answers what records alone cannot; it is the planner's only way to the files.

    With `rounding`, values count as equal where float32 explains their difference.
    """

    def agree(self, pairs: Sequence[Clash], *, rounding: bool = False) -> bool:
        """Whether the pieces of every pair hold the same values."""

    def differences(self, pairs: Sequence[Clash], *, rounding: bool = False) -> list[str]:
        """For each pair, how the second's values differ from the first's; '' if they do not."""

    def collides(self, pieces: Sequence[Piece], entry: ArrayEntry) -> bool:
        """Whether a real value in one of the files equals a fill value of the array."""


@dataclass(frozen=True)
class Merged:
    """A variable with its files settled. Its pieces are in the order of time."""

    role: Role
    form: Form
    attrs: Attrs
    pieces: Sequence[Piece]
    presence: Presence | None = None
    periods: Periods | None = None

    @property
    def is_expendable(self) -> bool:
        return _is_expendable(piece.variable for piece in self.pieces)


def _is_expendable(variables: Iterable[VariableRecord]) -> bool:
    """A coordinate that does not say where the data is never stops a build."""
    return all(variable.role == "coordinate" and not variable.places for variable in variables)


def _without_repeats(holders: Sequence[Holder]) -> Sequence[Holder]:
    """One file can stand for all that repeat a variable without time, as they do their grid."""
    first = holders[0][1]
    if not first.digest or first.axes or first.time_axis is not None:
        return holders
    return holders[:1] if all(v is first or v == first for _, v in holders) else holders


def _distinct(holders: Sequence[Holder]) -> list[Holder]:
    """One holder for each digest, with the commonest first."""
    by_digest: dict[str, Holder] = {}
    for holder in holders:
        by_digest.setdefault(holder[1].digest, holder)
    if len(by_digest) == 1:
        return [holders[0]]
    model = by_digest.pop(commonest(variable.digest for _, variable in holders))
    return [model, *by_digest.values()]


def _against_first(holders: Sequence[Holder]) -> list[Clash]:
    model = whole_static(holders[0])
    return [(model, whole_static(holder)) for holder in holders[1:]]


@dataclass
class Merger:
    """Of one group."""

    group: str
    timeline: Timeline
    axes: Axes
    on_overlap: str
    comparer: Comparer
    majority: Majority
    report: Callable[[Problem], None]
    overlaps: Overlaps
    left_out: dict[str, str] = field(default_factory=dict)
    """The coordinates that no one array can hold, each with the reason."""
    own_values: dict[str, Attrs] = field(default_factory=lambda: defaultdict(dict))
    """By field, the value that its files give a scalar that is left out."""
    has_counted: bool = False
    """Something was settled by counting these files or their steps."""

    def merge(self, name: str, holders: Sequence[Holder]) -> Merged | None:
        """None for a variable that is left out, or that has only problems."""
        path = join_path(self.group, name)
        holders = self._that_count(_without_repeats(holders))
        are_alike = agreement.are_alike(holders)
        if not are_alike:
            holders = agreement.in_one_spelling(path, holders, self.majority)
        roles = {variable.role for _, variable in holders}
        role: Role = "mapping" if "mapping" in roles else min(roles)
        if role == "mapping":
            usual = self.majority(("mapping", path), [(file, v.attrs) for file, v in holders])
            self._report(agreement.mapping_problems(path, holders, usual))
            model = next((h for h in holders if h[1].time_axis is None), None)
            placed = _once(model) if model else self._along_time(name, holders, ())
            return self._merged(role, agreement.mapping_attributes(holders, usual), placed)
        is_expendable = _is_expendable(variable for _, variable in holders)
        holders, problems = (holders, []) if are_alike else agreement.of_one_kind(path, holders)
        if problems and is_expendable:
            self.has_counted = True
            self._leave_out(name, [], f"{problems[0].file} has {problems[0].found}")
            return None
        for problem in problems:
            is_joinable = holders[0][1].places == "levels" and problem.cause == GRIDS_DIFFER
            self.report(advice.with_stack_advice(problem, name) if is_joinable else problem)
        placed = self._place(name, holders, role)
        attrs = merged_attributes(variable.attrs for _, variable in holders)
        if not attrs.keys().isdisjoint(cf.RANGE_ATTRIBUTES):
            codings = {(v.coding.scale, v.coding.offset, v.coding.time_units) for _, v in holders}
            if len(codings) > 1:
                attrs = {k: value for k, value in attrs.items() if k not in cf.RANGE_ATTRIBUTES}
        return self._merged(role, attrs, placed)

    def _report(self, problems: Iterable[Problem]) -> None:
        for problem in problems:
            self.report(problem)

    def _merged(self, role: Role, attrs: Attrs, placed: Placed | None) -> Merged | None:
        if placed is None or not placed.pieces:
            return None
        form = commonest(piece.form for piece in placed.pieces)
        if placed.held is None or form.time_axis is None:
            return Merged(role, form, attrs, placed.pieces)
        return Merged(role, form, attrs, placed.pieces, Presence.pack(placed.dims, placed.held))

    def _that_count(self, holders: Sequence[Holder]) -> Sequence[Holder]:
        """A file of fixed fields gives way to the others, except in its fields and its grid."""
        timed = [holder for holder in holders if holder[0].times]
        if len(timed) in (0, len(holders)):
            return holders
        along_time = next((holder for holder in timed if not holder[1].digest), None)
        for file, variable in holders if along_time else ():
            if not file.times and variable.role == "data":
                self.report(advice.lacks_time(file, variable))
        is_needed = not along_time and any(v.role == "data" or v.places for _, v in holders)
        return holders if is_needed else timed

    def _place(self, name: str, holders: Sequence[Holder], role: Role) -> Placed | None:
        """The smallest array that holds the values of all files: with the fewest dimensions."""
        kinds = {(v.dims, tuple(a.name for a in v.axes)) if v.axes else None: v for _, v in holders}
        kept = {self.axes.kept_by(name, variable) for variable in kinds.values()}
        dims = next(iter(kept)) if len(kept) == 1 else None
        needed = {d for v in kinds.values() for d in self.axes.kept_by(name, v) if d in v.dims}
        fewest = tuple(dim for dim in self.axes.dims if dim in needed)
        if any(v.follows_time for v in kinds.values()) and dims is not None:
            fewest = tuple(d for d in dims if d in needed or d == self.axes.leads)
        is_field = role == "data" and not all(variable.digest for _, variable in holders)
        if (dims is None and is_field) or not all(needed <= set(own) for own in kept):
            return self._with_usual_axes(name, holders, role)
        if is_field:
            assert dims is not None
            return self._along_time(name, holders, dims)
        choices = list(dict.fromkeys(own for own in (fewest, dims) if own is not None))
        if all(variable.digest for _, variable in holders):
            if self._differs_only_by_field(name, holders):
                self._leave_out(name, holders, "it differs from variable to variable")
                return None
            # WRF repeats its grid at every lead.
            is_grid = all(variable.places == "grid" for variable in kinds.values())
            fewer = [()] if is_grid and fewest else []
            if placed := self._without_time(name, holders, role, [*fewer, *choices]):
                return placed
            if any(v.places or v.is_fixed or not file.times for file, v in holders):
                return self._refuse_differences(name, holders, choices[-1])
            if _is_expendable(kinds.values()) and not self._can_gain_time(name, holders[0][1]):
                self._leave_out(name, [], "it differs between files")
                return None
        if len(choices) > 1:
            placed = Placer(self.axes, fewest, self.timeline).place(holders, last_wins=False)
            if self.comparer.agree(placed.clashes):
                return placed
        return self._along_time(name, holders, choices[-1])

    def _can_gain_time(self, name: str, variable: VariableRecord) -> bool:
        """A side coordinate would be copied for every step, and a dimension's would cease to be."""
        copied = variable.step_bytes * len(self.timeline.axis) if variable.is_small else 0
        self.has_counted |= variable.is_small and variable.step_bytes > _FEW_BYTES
        is_cheap = variable.step_bytes <= _FEW_BYTES or copied <= _MOST_REPEATED_BYTES
        return is_cheap and name not in variable.dims

    def _with_usual_axes(self, name: str, holders: Sequence[Holder], role: Role) -> Placed | None:
        def describe(variable: VariableRecord) -> str:
            return f"along {', '.join(self.axes.kept_by(name, variable)) or 'time alone'}"

        cause = "Files differ in the coordinates along which they are joined"
        path = join_path(self.group, name)
        usual, problems = agreement.agreeing(path, holders, cause, describe, describe)
        self.has_counted = True
        if _is_expendable(variable for _, variable in holders):
            self._leave_out(name, [], f"{problems[0].file} has it {problems[0].found}")
            return None
        self._report(problems)
        return self._place(name, usual, role)

    def _without_time(
        self, name: str, holders: Sequence[Holder], role: Role, choices: Sequence[tuple[str, ...]]
    ) -> Placed | None:
        rounding = role == "coordinate" and not any(v.follows_time for _, v in holders)
        if not any(_is_cut(variable) for _, variable in holders):
            distinct = _distinct(holders)
            model = distinct[0][1]
            # Stored alike but for their values, they differ; else only the values can tell.
            must_differ = not rounding and any(
                (v.dtype[1:], v.dims, v.coding) == (model.dtype[1:], model.dims, model.coding)
                and not v.is_text
                for _, v in distinct[1:]
            )
            if not must_differ and self.comparer.agree(_against_first(distinct), rounding=rounding):
                # Only now, since values that differ with every file would each be an answer.
                digests = [(file, variable.digest) for file, variable in holders]
                usual = self.majority(("values", self.group, name), digests)
                distinct.sort(key=lambda holder: holder[1].digest != usual)
                if self.comparer.agree(_against_first(distinct), rounding=rounding):
                    return _once(distinct[0])
            choices = [dims for dims in choices if dims]
        for dims in choices:
            placed = self._place_static(holders, dims)
            if placed and self.comparer.agree(placed.clashes, rounding=rounding):
                return placed
        return None

    def _place_static(self, holders: Sequence[Holder], dims: tuple[str, ...]) -> Placed | None:
        distinct: dict[object, Holder] = {}
        for file, variable in holders:
            axes = [axis for axis in variable.axes if axis.name in (*dims, *variable.dims)]
            if variable.time_axis is None and any(axis.by_step for axis in axes):
                return None
            labels = tuple(axis.labels for axis in axes if axis.name in dims)
            distinct.setdefault((variable.digest, labels), (file, variable))
        return Placer(self.axes, dims, None).place(list(distinct.values()), last_wins=False)

    def _refuse_differences(
        self, name: str, holders: Sequence[Holder], dims: tuple[str, ...]
    ) -> Placed | None:
        """For a variable that may not gain time, although its files differ."""
        if any(_is_cut(variable) for _, variable in holders) or (dims and not _is_level(holders)):
            placed = self._place_static(holders, dims) or _once(holders[0])
            self._refuse(name, holders, placed.clashes)
            return placed
        for own in self._by_field(name, holders) if _is_level(holders) else [holders]:
            self._refuse(name, own, _against_first(_distinct(own)))
        return _once(_distinct(holders)[0])

    def _by_field(self, name: str, holders: Sequence[Holder]) -> Iterable[list[Holder]]:
        by_field: dict[str, list[Holder]] = defaultdict(list)
        for holder in holders:
            for field_name in _fields_at(holder, self.group, name):
                by_field[field_name].append(holder)
        return by_field.values()

    def _differs_only_by_field(self, name: str, holders: Sequence[Holder]) -> bool:
        """As the height of a temperature and that of a wind do."""

        def agree(own: Sequence[Holder]) -> bool:
            return self.comparer.agree(_against_first(_distinct(own)), rounding=True)

        if not _is_level(holders) or agree(holders):
            return False
        return all(map(agree, self._by_field(name, holders)))

    def _refuse(self, name: str, holders: Sequence[Holder], clashes: Sequence[Clash]) -> None:
        """Report every file whose values are those of a piece that differs."""
        rounding = all(variable.role == "coordinate" for _, variable in holders)
        differences = self.comparer.differences(clashes, rounding=rounding)
        found = {
            lost.variable.digest: (difference, kept.file)
            for (kept, lost), difference in zip(clashes, differences, strict=True)
            if difference
        }
        for file, variable in holders:
            if variable.digest in found:
                difference, model = found[variable.digest]
                expected = "the same at each step" if model is file else f"those of {model.path}"
                path = join_path(self.group, name)
                problem = agreement.problem(GRIDS_DIFFER, file.path, path, difference, expected)
                self.report(advice.reworded(problem, name, file, variable))

    def _along_time(
        self, name: str, holders: Sequence[Holder], dims: tuple[str, ...]
    ) -> Placed | None:
        holders = [holder for holder in holders if holder[0].times]
        placer = Placer(self.axes, dims, self.timeline)
        placed = placer.place(holders, last_wins=self.on_overlap == "last")
        if self.on_overlap != "error":
            self.overlaps.drop(c for c in placed.clashes if c[1].variable.role == "data")
        elif placed.clashes and _is_expendable(variable for _, variable in holders):
            if not self.comparer.agree(placed.clashes):
                self._leave_out(name, holders, "files of the same time differ in it")
                return None
        elif placed.clashes:
            self._check_repeats(name, placed.clashes)
        return Placed(self._with_tiny_steps_joined(placed.pieces), [], dims, placed.held)

    def _with_tiny_steps_joined(self, pieces: list[Piece]) -> list[Piece]:
        if not pieces or not all(p.variable.is_contiguous and not p.spans for p in pieces):
            return pieces
        variables = [piece.variable for piece in pieces]
        in_files = [number for piece in pieces for number in (piece.first, piece.count)]
        together = rows.tiny_steps_per_chunk(variables, [*in_files, *(p.start for p in pieces)])
        # Where a piece starts depends on all earlier steps.
        self.has_counted |= together != rows.tiny_steps_per_chunk(variables, in_files)
        if together == 1:
            return pieces
        pairs = zip(pieces, (rows.joined(v, together) for v in variables), strict=True)
        return [replace(piece, variable=v, layout=v.layout) for piece, v in pairs]

    def _check_repeats(self, name: str, clashes: Sequence[Clash]) -> None:
        """Files of different variables may each carry an equal side variable."""
        repeats: list[Clash] = []
        shared: list[Clash] = []
        for clash in clashes:
            (repeats if self.overlaps.is_repeat(clash) else shared).append(clash)
        self._report(self.overlaps.problems(repeats))
        differences = self.comparer.differences(shared)
        unequal = [clash for clash, found in zip(shared, differences, strict=True) if found]
        self._report(self.overlaps.problems(unequal, join_path(self.group, name)))

    def _leave_out(self, name: str, holders: Sequence[Holder], reason: str) -> None:
        """A scalar becomes an attribute of each field whose files agree on it."""
        self.left_out[name] = reason
        values: dict[str, set[object]] = defaultdict(set)
        for holder in holders:
            variable, value = holder[1], None
            if variable.values and variable.digest and not variable.dims:
                stored = variable.values.unpack(variable.dtype)
                if not variable.coding.time_units:
                    value = (stored if variable.is_text else variable.coding.decode(stored)).item()
            for field_name in _fields_at(holder, self.group, name):
                values[field_name].add(value)
        for field_name, own in values.items():
            if len(own) == 1 and None not in own:
                self.own_values[field_name][name] = plain_attribute(own.pop())


def _once(holder: Holder) -> Placed:
    return Placed([whole_static(holder)], [], ())


def _is_level(holders: Sequence[Holder]) -> bool:
    return all(variable.places == "level" and not _is_cut(variable) for _, variable in holders)


def _is_cut(variable: VariableRecord) -> bool:
    """Whether the store has other dimensions for it than the file may have, without time."""
    has_axis = bool(variable.axes) and any(axis.name in variable.dims for axis in variable.axes)
    return has_axis or variable.time_axis is not None


def _fields_at(holder: Holder, group: str, name: str) -> list[str]:
    """The fields of a file that name a coordinate or, if none does, all of them."""
    variables = holder[0].groups[group].variables
    fields = {own: variable for own, variable in variables.items() if variable.role == "data"}
    naming = [own for own, v in fields.items() if name in cf.coordinates_in(v.attrs)]
    return naming or list(fields)
