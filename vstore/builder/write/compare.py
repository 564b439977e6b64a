"""The planner's questions about values: asked of the files once, then remembered by the store."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vstore.builder.plan.fit import Piece
from vstore.builder.plan.merge import Holder
from vstore.builder.plan.timeline import Clash, runs_of
from vstore.builder.workers import Workers
from vstore.builder.write import values
from vstore.builder.write.values import CollisionJob, ComparisonJob, Held
from vstore.schema.catalog import ArrayEntry
from vstore.schema.values import signature
from vstore.storage.location import Location


def _identity(held: Held) -> object:
    variable = held.variable
    return variable.digest or (held.file.content, variable.source, variable.coding)


class FileComparer:
    """Only findings of "no difference" are remembered: any other is asked again, for its words."""

    def __init__(self, root: Location, workers: Workers, known: dict[int, bool]) -> None:
        self._root, self._workers, self._known = root, workers, known
        self.answers: dict[int, bool] = {}

    def _ask(
        self, function: Callable[[Any], Any], jobs: Sequence[tuple[int, Any, Held]]
    ) -> list[Any]:
        findings: dict[int, Any] = {}
        open_jobs = {key: (job, held) for key, job, held in jobs if self._known.get(key, True)}
        tasks = ((key, job, held.file) for key, (job, held) in open_jobs.items())
        for key, finding in self._workers.map_files(function, tasks):
            findings[key] = finding
        for key, _, _ in jobs:
            self.answers[key] = self._known[key] = bool(findings.get(key))
        return [findings.get(key, "") for key, _, _ in jobs]

    def _differences(self, jobs: Sequence[ComparisonJob]) -> list[str]:
        keyed = [
            (
                signature(_identity(job.model), _identity(job.other), job.runs, job.rounding),
                job,
                job.other,
            )
            for job in jobs
        ]
        return self._ask(values.difference, keyed)

    def differences(self, model: Holder, others: Sequence[Holder], rounding: bool) -> list[str]:
        held = Held.of(*model)
        return self._differences(
            [ComparisonJob(self._root, held, Held.of(*o), [(0, 0, 1)], rounding) for o in others]
        )

    def repeats_agree(self, clashes: Sequence[Clash], group: str, name: str) -> list[bool]:
        jobs = [
            ComparisonJob(
                self._root,
                Held.of(clash.owner, clash.owner.groups[group].variables[name]),
                Held.of(clash.file, clash.file.groups[group].variables[name]),
                runs_of(np.array(clash.owner_steps), np.array(clash.steps)),
            )
            for clash in clashes
        ]
        return [not found for found in self._differences(jobs)]

    def collides(self, pieces: Sequence[Piece], entry: ArrayEntry) -> bool:
        jobs = []
        for piece in pieces:
            held = Held.of(piece.file, piece.variable)
            key = signature(
                _identity(held), piece.first, piece.count, entry.layout.dtype, entry.coding
            )
            steps = slice(piece.first, piece.first + piece.count)
            jobs.append((key, CollisionJob(self._root, held, steps, entry), held))
        return any(self._ask(values.has_collision, jobs))
