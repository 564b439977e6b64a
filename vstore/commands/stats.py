"""`vstore stats`: bring the statistics up to date, and show those of a period."""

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
from vstore.read.group import GroupReader
from vstore.stats.channels import channel_statistics
from vstore.stats.compute import update_stats
from vstore.stats.stored import StoredStats


class StatsReport(Struct, frozen=True):
    snapshot_id: str
    computed_steps: int
    variables: dict[str, dict[str, Any]]
    unwritable: bool

    def lines(self) -> list[str]:
        lines = [
            f"{name}: "
            + ", ".join(f"{key} {figures[key]:.6g}" for key in ("mean", "std", "min", "max"))
            + f", count {figures['count']:,}"
            for name, figures in self.variables.items()
        ]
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
    fields = GroupReader.open(store, group=group)
    names, steps = fields.choose(variables or None), fields.step_range(*period)
    computed, refusal = 0, None
    try:
        computed = update_stats(fields.snapshot.address.store, variables, jobs, scheduler)
    except (UnwritableStoreError, AccessError) as error:
        refusal = error
    fields = GroupReader.open(store, group=group)
    try:
        figures = {
            name: asdict(StoredStats(fields, name).between(steps.start, steps.stop))
            for name in names
        }
    except VstoreError as error:
        if refusal is None or isinstance(error, UsageError):
            raise
        raise StoreError(f"Statistics are lacking, and cannot be added. {refusal}") from None
    if weathergen:
        try:
            weathergen.write_text(json.dumps(channel_statistics(fields, names, steps), indent=2))
        except OSError as error:
            raise VstoreError(f"Cannot write {weathergen}: {error.strerror}.") from None
    listed = json.loads(json.dumps(figures, default=np.ndarray.tolist))
    return StatsReport(fields.snapshot.address.snapshot_id, computed, listed, bool(refusal))
