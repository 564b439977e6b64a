"""Files that hold the same place: which are problems, and what `--on-overlap` dropped."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from vstore.builder.plan.advice import diagnose_overlap
from vstore.builder.plan.axes import Axes
from vstore.builder.plan.pieces import Piece
from vstore.builder.plan.placing import Clash
from vstore.builder.plan.timeline import Timeline
from vstore.errors import Problem, counted
from vstore.schema.catalog import Tally
from vstore.schema.records import FileRecord


def _by_files(clashes: Iterable[Clash]) -> Iterator[tuple[Clash, int]]:
    """For each pair of files, its earliest clash and the number of steps at which they clash."""
    pairs: dict[tuple[int, int], list[Clash]] = defaultdict(list)
    for kept, lost in clashes:
        pairs[id(kept.file), id(lost.file)].append((kept, lost))
    for own in pairs.values():
        steps = {step for _, lost in own for step in range(lost.first, lost.first + lost.count)}
        yield min(own, key=lambda clash: clash[1].start), len(steps)


def _ages(piece: Piece) -> list[int]:
    """For GRIB along valid time, how far into its run each step is."""
    ages = piece.variable.grib and piece.variable.grib.ages
    steps = slice(piece.first, piece.first + piece.count)
    return list(ages.unpack()[steps].tolist()) if ages else [0] * piece.count


def _periods(piece: Piece) -> list[list[int]] | None:
    periods = piece.variable.periods
    if periods is None or piece.variable.grib or piece.spans:
        return None
    return list(periods.offsets()[piece.first].tolist())


def _may_be_analysis(piece: Piece) -> bool:
    """An analysis of rain, such as Stage IV, looks like a forecast of one total at one lead."""
    variables = piece.file.groups[""].variables.values()
    fields = [variable for variable in variables if variable.grib]
    return len(fields) == 1 and piece.variable.periods is not None and piece.count == 1


class Overlaps:
    """Of one group."""

    def __init__(self, group: str, timeline: Timeline, axes: Axes) -> None:
        self._group, self._timeline, self._axes = group, timeline, axes
        self._fields: dict[int, set[tuple[str, str]]] = {}
        self._axis_names: dict[int, set[str]] = {}
        self._diagnoses: dict[tuple[int, int], tuple[str, str]] = {}
        self.dropped: dict[str, set[int]] = defaultdict(set)
        """By file, the steps of the axis at which `--on-overlap` chose another."""

    def is_repeat(self, clash: Clash) -> bool:
        """Whether the files cannot both stay, unlike two that share a side variable."""
        kept, lost = clash
        if lost.variable.role != "data" or lost.variable.digest:
            return False
        if kept.variable.grib and lost.variable.grib:
            # Producers put one message into several files. Only other runs need no comparison.
            return _ages(kept) != _ages(lost)
        mine, theirs = self._fields_of(lost.file), self._fields_of(kept.file)
        has_all_axes = len(lost.variable.axes) == len(self._axis_names[id(lost.file)])
        return has_all_axes and (mine <= theirs or theirs <= mine)

    def _fields_of(self, file: FileRecord) -> set[tuple[str, str]]:
        if id(file) not in self._fields:
            fields = {
                (path, name): variable
                for path, group in file.groups.items()
                for name, variable in group.variables.items()
                if variable.role == "data" and not variable.digest
            }
            self._fields[id(file)] = set(fields)
            self._axis_names[id(file)] = {a.name for v in fields.values() for a in v.axes}
        return self._fields[id(file)]

    def problems(self, clashes: Sequence[Clash], variable: str | None = None) -> Iterator[Problem]:
        """With `variable`, the files could both stay if its values were equal."""
        for (kept, lost), steps in _by_files(clashes):
            pair = id(lost.file), id(kept.file)
            if pair not in self._diagnoses:
                self._diagnoses[pair] = diagnose_overlap(lost.file, kept.file, self._group)
            cause, way_out = self._diagnoses[pair]
            if (
                (own := _periods(lost))
                and _periods(kept) not in (None, own)
                and "--on-overlap" in way_out
            ):
                cause = "Files hold other periods that end at the same time"
                way_out = "Build a store for each length of period, with --include."
            elif _ages(kept) != _ages(lost) and _may_be_analysis(kept) and _may_be_analysis(lost):
                way_out += " If they are analyses, build a store for each period with --include."
            spans = [span for span in lost.spans if span.dim in lost.form.dims]
            labels = ", ".join(self._axes.dims[span.dim].format(span.start) for span in spans)
            where = self._timeline.format(lost.start) + (f" ({labels})" if labels else "")
            if kept.file is lost.file:
                found = f"{counted(steps, 'repeated step')} from {where}"
            else:
                also = "also with other values in" if variable else "also in"
                found = f"{counted(steps, 'step')} from {where}, {also} {kept.file.path}"
            name = variable or (self._timeline.dim if kept.file is lost.file else None)
            yield Problem(
                cause=cause, file=lost.file.path, variable=name, found=found, way_out=way_out
            )

    def drop(self, clashes: Iterable[Clash]) -> None:
        for _, lost in clashes:
            self.dropped[lost.file.path].update(range(lost.start, lost.stop))

    def tallies(self) -> Iterator[Tally]:
        for path, steps in self.dropped.items():
            yield Tally("", self._group, 1, len(steps), path, self._timeline.format(min(steps)))
