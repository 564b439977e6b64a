"""Placing the steps of all files on one axis, and settling which file owns each."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from vstore.errors import Problem, counted
from vstore.schema import dates
from vstore.schema.records import EXCLUDE, FileRecord
from vstore.schema.timeaxis import TimeAxis, fits_datetime64
from vstore.schema.values import Array

type Run = tuple[int, int, int]
"""First step in the file, first step on the axis, and their number."""

_REFORM = dates.from_parts("standard", 1582, 10, 15)


def commonest[T: Hashable](values: Iterable[T]) -> T:
    """Ties go to the first."""
    return Counter(values).most_common(1)[0][0]


def runs_of(steps: Array, positions: Array) -> list[Run]:
    """The stretches in which both count up by one."""
    breaks = np.flatnonzero((np.diff(steps) != 1) | (np.diff(positions) != 1)) + 1
    edges = [0, *breaks.tolist(), len(steps)]
    return [
        (int(steps[first]), int(positions[first]), stop - first)
        for first, stop in pairwise(edges)
        if stop > first
    ]


@dataclass(frozen=True)
class Clash:
    """Steps that `file` holds and `owner`, which takes precedence, holds too."""

    file: FileRecord
    owner: FileRecord
    steps: tuple[int, ...]
    owner_steps: tuple[int, ...]
    first_time: str

    def problem(self, variable: str | None = None) -> Problem:
        differing = " with other values" if variable else ""
        return Problem(
            cause="Files repeat time steps that other files hold",
            file=self.file.path,
            variable=variable,
            found=f"{counted(len(self.steps), 'step')} from {self.first_time}, "
            f"also{differing} in {self.owner.path}",
            way_out="Leave them out with --exclude, or choose with --on-overlap first|last.",
        )


class Timeline:
    """The time axis that the groups following one time variable share."""

    def __init__(
        self,
        files: Sequence[FileRecord],
        group: str,
        on_overlap: str,
        report: Callable[[Problem], None],
    ) -> None:
        self._last_wins = on_overlap == "last"
        self._runs: dict[tuple[str, ...], tuple[dict[str, list[Run]], list[Clash]]] = {}
        records = [file.times[group] for file in files]
        self.dim = commonest(record.name for record in records)
        self.attrs = [record.attrs for record in records]
        ticks = [record.ticks.unpack() for record in records]
        # The two Gregorian calendars agree from the day of the reform on.
        meanings = [
            "standard"
            if r.calendar in dates.GREGORIAN and int(t.min()) * r.tick_ns >= _REFORM
            else r.calendar
            for r, t in zip(records, ticks, strict=True)
        ]
        calendars = {record.calendar for record in records}
        calendar = commonest(meanings) if len(calendars) > 1 else records[0].calendar
        for file, record, meaning in zip(files, records, meanings, strict=True):
            if calendar not in (meaning, record.calendar):
                report(_other_calendar(file, record.name, record.calendar, calendar))
        fits = all(
            fits_datetime64(t, r.tick_ns, "standard") for r, t in zip(records, ticks, strict=True)
        )
        tick_ns = min(r.tick_ns for r in records) if fits else max(r.tick_ns for r in records)
        ticks = [
            t * (r.tick_ns // tick_ns) if r.tick_ns >= tick_ns else (t + tick_ns // 2) // tick_ns
            for r, t in zip(records, ticks, strict=True)
        ]
        everything = np.sort(np.concatenate(ticks))
        is_new = np.concatenate([[True], everything[1:] != everything[:-1]])
        self.axis = TimeAxis(everything[is_new], tick_ns, calendar)
        self._placed: dict[str, list[Run]] = {}
        for file, stamps in zip(files, ticks, strict=True):
            steps = self._distinct_steps(stamps)
            if len(steps) < len(stamps) and on_overlap == "error":
                report(self._repeated_within(file, stamps, steps))
            self._placed[file.path] = runs_of(
                steps, np.searchsorted(self.axis.ticks, stamps[steps])
            )

    def _distinct_steps(self, stamps: Array) -> Array:
        """The file's steps in time order, one for each stamp."""
        if (stamps[1:] > stamps[:-1]).all():
            return np.arange(len(stamps))
        if self._last_wins:
            return len(stamps) - 1 - np.unique(stamps[::-1], return_index=True)[1]
        return np.unique(stamps, return_index=True)[1]

    def _repeated_within(self, file: FileRecord, stamps: Array, steps: Array) -> Problem:
        repeated = np.delete(stamps, steps)
        return Problem(
            cause="Files repeat their own time steps",
            file=file.path,
            variable=self.dim,
            found=f"{counted(len(repeated), 'repeated step')} from {self.axis.format(repeated[0])}",
            way_out="Leave them out with --exclude, or choose with --on-overlap first|last.",
        )

    def share(self, files: Sequence[FileRecord]) -> tuple[dict[str, list[Run]], list[Clash]]:
        """The runs that each file owns among `files`, and where they compete."""
        key = tuple(file.path for file in files)
        if key not in self._runs:
            self._runs[key] = self._share(files[::-1] if self._last_wins else files)
        return self._runs[key]

    def _share(self, files: Sequence[FileRecord]) -> tuple[dict[str, list[Run]], list[Clash]]:
        owner = np.full(len(self.axis), -1, np.int32)
        owner_step = np.zeros(len(self.axis), np.int32)
        owned: dict[str, list[Run]] = {}
        clashes: list[Clash] = []
        for number, file in enumerate(files):
            runs = self._placed[file.path]
            steps = np.concatenate([np.arange(first, first + count) for first, _, count in runs])
            positions = np.concatenate([np.arange(at, at + count) for _, at, count in runs])
            free = owner[positions] < 0
            if not free.all():
                clashes += self._clashes(file, files, steps, positions, owner, owner_step)
                runs = runs_of(steps[free], positions[free])
            owner[positions[free]], owner_step[positions[free]] = number, steps[free]
            owned[file.path] = runs
        return owned, clashes

    def _clashes(
        self,
        file: FileRecord,
        files: Sequence[FileRecord],
        steps: Array,
        positions: Array,
        owner: Array,
        owner_step: Array,
    ) -> Iterator[Clash]:
        for rival in sorted(set(owner[positions].tolist()) - {-1}):
            shared = owner[positions] == rival
            yield Clash(
                file,
                files[rival],
                tuple(steps[shared].tolist()),
                tuple(owner_step[positions[shared]].tolist()),
                self.axis.format(self.axis.ticks[positions[shared][0]]),
            )


def _other_calendar(file: FileRecord, variable: str, found: str, expected: str) -> Problem:
    return Problem(
        cause="Calendars differ",
        file=file.path,
        variable=variable,
        found=f"calendar {found}",
        expected=expected,
        way_out=EXCLUDE,
    )
