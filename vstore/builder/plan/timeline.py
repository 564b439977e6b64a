"""Placing the steps of all files on one axis."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np
from imagecodecs import zstd_decode

from vstore.builder.plan.pieces import Stretch
from vstore.errors import Problem
from vstore.schema import dates
from vstore.schema.records import EXCLUDE, FileRecord, TimeRecord
from vstore.schema.timeaxis import TimeAxis, fits_datetime64
from vstore.schema.values import Array, Ints

_REFORM = dates.from_parts("standard", 1582, 10, 15)

type Majority = Callable[[object, Sequence[tuple[FileRecord, str]]], str]
"""For a question and the answers of some files, the answer of most files of the whole store."""


def commonest[T: Hashable](values: Iterable[T]) -> T:
    """Ties go to the first."""
    return Counter(values).most_common(1)[0][0]


class Timeline:
    """The time axis that the groups following one time variable share.

    All files are handled in one array: there may be a hundred thousand, of one step each.
    """

    def __init__(
        self,
        files: Sequence[FileRecord],
        group: str,
        majority: Majority,
        report: Callable[[Problem], None],
    ) -> None:
        records = [file.times[group] for file in files]
        self.dim = majority(("time", group), [(file, file.times[group].name) for file in files])
        self.attrs = [record.attrs for record in records]
        counts = np.array([record.steps for record in records])
        offsets = np.cumsum(counts) - counts
        ticks = _unpack_all([record.ticks for record in records])
        meanings = _calendars(records, np.minimum.reduceat(ticks, offsets))
        calendar = majority(("calendar", group), list(zip(files, meanings, strict=True)))
        for file, record, meaning in zip(files, records, meanings, strict=True):
            if calendar not in (meaning, record.calendar):
                report(_other_calendar(file, record, calendar))
        ticks, tick_ns = _in_one_unit(ticks, np.array([r.tick_ns for r in records]), counts)
        is_used = np.ones(len(ticks), bool)
        for offset, record in zip(offsets.tolist(), records, strict=True):
            if record.vacant:
                is_used[np.add(offset, record.vacant)] = False
        stamps = np.sort(ticks[is_used])
        is_new = np.concatenate([[True], stamps[1:] != stamps[:-1]])
        self.axis = TimeAxis(stamps[is_new], tick_ns, calendar)
        positions = np.searchsorted(self.axis.ticks, ticks)
        begins = np.ones(len(ticks), bool)
        begins[1:] = (np.diff(positions) != 1) | ~is_used[1:] | ~is_used[:-1]
        begins[offsets] = True
        firsts = np.flatnonzero(begins)
        lengths = np.diff(firsts, append=len(ticks))
        firsts, lengths = firsts[is_used[firsts]], lengths[is_used[firsts]]
        owners = np.searchsorted(offsets, firsts, "right") - 1
        lines = np.stack([firsts - offsets[owners], positions[firsts], lengths], axis=1)
        self._stretches: dict[int, list[Stretch]] = {id(file): [] for file in files}
        for owner, (first, start, count) in zip(owners.tolist(), lines.tolist(), strict=True):
            self._stretches[id(files[owner])].append((first, start, count))

    def stretches(self, file: FileRecord) -> list[Stretch]:
        """Where the file's steps land, in the file's order. They may repeat each other."""
        return self._stretches[id(file)]

    def format(self, step: int) -> str:
        return self.axis.format(self.axis.ticks[step])


def _unpack_all(packed: Sequence[Ints]) -> Array:
    """The arrays one after the other, at a fraction of the cost of unpacking each."""
    counts = np.array([ints.shape[0] for ints in packed])
    # Zstandard frames one after the other are one stream.
    deltas = zstd_decode(b"".join(ints.data for ints in packed), out=8 * int(counts.sum()))
    sums = np.frombuffer(deltas, "<i8").cumsum()
    # Each array's differences start from zero. Sums that overflow come right again here.
    before = np.concatenate([[0], sums[np.cumsum(counts)[:-1] - 1]])
    sums -= np.repeat(before, counts)
    return sums


def _in_one_unit(ticks: Array, units: Array, counts: Array) -> tuple[Array, int]:
    """The ticks of all files in the finest of their units that holds them all."""
    finest, coarsest = int(units.min()), int(units.max())
    if finest == coarsest:
        return ticks, finest
    is_coarse, ratio = np.repeat(units == coarsest, counts), coarsest // finest
    if fits_datetime64(ticks[is_coarse], coarsest, "standard"):
        return ticks * np.where(is_coarse, ratio, 1), finest
    return np.where(is_coarse, ticks, (ticks + ratio // 2) // ratio), coarsest


def _calendars(records: Sequence[TimeRecord], earliest: Array) -> list[str]:
    """What each file's calendar amounts to. The two Gregorian ones agree from the reform on."""
    if len({record.calendar for record in records}) == 1:
        return [record.calendar for record in records]
    return [
        "standard" if r.calendar in dates.GREGORIAN and tick * r.tick_ns >= _REFORM else r.calendar
        for r, tick in zip(records, earliest.tolist(), strict=True)
    ]


def _other_calendar(file: FileRecord, record: TimeRecord, expected: str) -> Problem:
    return Problem(
        cause="Calendars differ",
        file=file.path,
        variable=record.name,
        found=f"calendar {record.calendar}",
        expected=expected,
        way_out=EXCLUDE,
    )
