"""`vstore stats`: bring the statistics up to date, and show those of a period."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct

from vstore.errors import (
    AccessError,
    StoreError,
    UnwritableStoreError,
    UsageError,
    VstoreError,
    counted,
)
from vstore.read.archive import Archive
from vstore.read.channels import labels_of
from vstore.stats.channels import channel_statistics
from vstore.stats.compute import update_stats
from vstore.stats.ranges import range_note
from vstore.stats.stored import stats_between

_LISTED_LEVELS = 20


def _line(name: str, values: dict[str, Any]) -> str:
    numbers = (f"{key} {values[key]:.6g}" for key in ("mean", "std", "min", "max"))
    return f"{name}: {', '.join(numbers)}, count {values['count']:,}"


def _level_lines(names: list[str], levels: dict[str, Any]) -> list[str]:
    """Levels that only other variables have are passed over."""
    columns = {key: np.ravel(own) for key, own in levels.items() if key != "levels"}
    lines = [
        _line(f"  {name}", {key: own[index] for key, own in columns.items()})
        for index, name in enumerate(names)
        if columns["count"][index]
    ]
    if len(lines) > _LISTED_LEVELS:
        return [*lines[:_LISTED_LEVELS], "  ... --json lists them all"]
    return lines


def _level_names(archive: Archive, name: str) -> list[str]:
    labels = (labels_of(archive, name, dim) for dim in archive.dimensions(name).levels)
    return ["_".join([name, *place]) for place in itertools.product(*labels)]


class StatsReport(Struct, frozen=True):
    snapshot_id: str
    computed_steps: int
    variables: dict[str, dict[str, Any]]
    level_names: dict[str, list[str]]
    """For the variables that have `levels`, in the order of those values."""
    notes: list[str]
    unwritable: bool

    def lines(self) -> list[str]:
        lines = []
        for name, values in self.variables.items():
            lines.append(_line(name, values))
            if name in self.level_names:
                lines += _level_lines(self.level_names[name], values["levels"])
        lines += (f"Note: {note}" for note in self.notes)
        done = (
            f"Read {counted(self.computed_steps, 'step')}" if self.computed_steps else "Up to date"
        )
        if self.unwritable:
            done = "Nothing was added, because the store cannot be written"
        return [*lines, f"{done}; the statistics are in snapshot {self.snapshot_id}."]


def report_stats(
    store: str,
    variables: Sequence[str],
    group: str | None,
    period: tuple[str | None, str | None],
    weathergen: Path | None,
    jobs: int | None,
    scheduler: str | None,
    refresh: bool,
) -> StatsReport:
    """Update the statistics, and give those of one group for a period."""
    archive = Archive.open(store, group=group)
    names, steps = archive.choose(variables or None), archive.step_range(*period)
    computed, refusal = 0, None
    try:
        computed = update_stats(
            archive.snapshot.address.store, variables, jobs, scheduler, refresh=refresh
        )
    except (UnwritableStoreError, AccessError) as error:
        refusal = error
    archive = Archive.open(store, group=group)
    try:
        stats = {name: stats_between(archive, name, steps) for name in names}
    except VstoreError as error:
        if refusal is None or isinstance(error, UsageError):
            raise
        raise StoreError(f"Statistics are lacking, and cannot be added. {refusal}") from None
    if weathergen:
        try:
            weathergen.write_text(json.dumps(channel_statistics(archive, names, steps), indent=2))
        except OSError as error:
            raise VstoreError(f"Cannot write {weathergen}: {error.strerror}.") from None
    values = {name: asdict(own) for name, own in stats.items()}
    return StatsReport(
        snapshot_id=archive.snapshot.address.snapshot_id,
        computed_steps=computed,
        variables=json.loads(json.dumps(values, default=np.ndarray.tolist)),
        level_names={name: _level_names(archive, name) for name in names if stats[name].levels},
        notes=[note for name in names if (note := range_note(archive, name, stats[name]))],
        unwritable=refusal is not None,
    )
