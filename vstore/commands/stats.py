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
from vstore.stats.stored import StoredStats

_LISTED_LEVELS = 20


def _line(name: str, figures: dict[str, Any]) -> str:
    numbers = (f"{key} {figures[key]:.6g}" for key in ("mean", "std", "min", "max"))
    return f"{name}: {', '.join(numbers)}, count {figures['count']:,}"


def _level_lines(names: list[str], levels: dict[str, Any]) -> list[str]:
    """Levels that only other variables have are passed over."""
    columns = {key: np.ravel(values) for key, values in levels.items() if key != "levels"}
    lines = [
        _line(f"  {name}", {key: values[index] for key, values in columns.items()})
        for index, name in enumerate(names)
        if columns["count"][index]
    ]
    if len(lines) > _LISTED_LEVELS:
        return [*lines[:_LISTED_LEVELS], "  ... --json lists them all"]
    return lines


def _level_names(group: Archive, name: str) -> list[str]:
    labels = (labels_of(group, name, dim) for dim in group.dimensions(name).levels)
    return ["_".join([name, *place]) for place in itertools.product(*labels)]


class StatsReport(Struct, frozen=True):
    snapshot_id: str
    computed_steps: int
    variables: dict[str, dict[str, Any]]
    level_names: dict[str, list[str]]
    """For the variables that have `levels`, in the order of those figures."""
    notes: list[str]
    unwritable: bool

    def lines(self) -> list[str]:
        lines = []
        for name, figures in self.variables.items():
            lines.append(_line(name, figures))
            if name in self.level_names:
                lines += _level_lines(self.level_names[name], figures["levels"])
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
) -> StatsReport:
    """Update the statistics, and give those of one group for a period."""
    fields = Archive.open(store, group=group)
    names, steps = fields.choose(variables or None), fields.step_range(*period)
    computed, refusal = 0, None
    try:
        computed = update_stats(fields.snapshot.address.store, variables, jobs, scheduler)
    except (UnwritableStoreError, AccessError) as error:
        refusal = error
    fields = Archive.open(store, group=group)
    try:
        stats = {name: StoredStats(fields, name).between(steps.start, steps.stop) for name in names}
    except VstoreError as error:
        if refusal is None or isinstance(error, UsageError):
            raise
        raise StoreError(f"Statistics are lacking, and cannot be added. {refusal}") from None
    if weathergen:
        try:
            weathergen.write_text(json.dumps(channel_statistics(fields, names, steps), indent=2))
        except OSError as error:
            raise VstoreError(f"Cannot write {weathergen}: {error.strerror}.") from None
    figures = {name: asdict(own) for name, own in stats.items()}
    return StatsReport(
        snapshot_id=fields.snapshot.address.snapshot_id,
        computed_steps=computed,
        variables=json.loads(json.dumps(figures, default=np.ndarray.tolist)),
        level_names={name: _level_names(fields, name) for name in names if stats[name].levels},
        notes=[note for name in names if (note := range_note(fields, name, stats[name]))],
        unwritable=refusal is not None,
    )
