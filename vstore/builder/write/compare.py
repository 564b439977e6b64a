"""The planner's questions about values: asked of the files once, then remembered by the store."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from vstore.builder.plan.pieces import Piece
from vstore.builder.plan.placing import Clash
from vstore.builder.workers import Workers
from vstore.builder.write import values
from vstore.builder.write.values import CollisionJob, ComparisonJob
from vstore.schema.catalog import ArrayEntry
from vstore.schema.records import FileRecord
from vstore.schema.values import signature
from vstore.storage.location import Location

type _Question = tuple[int, Any, FileRecord]
"""The key under which the answer is remembered, the job, and the file to blame."""


def _identity(piece: Piece) -> object:
    """Equal for pieces of equal values."""
    variable = piece.variable
    content = variable.digest or variable.values or (piece.file.content, variable.source)
    steps = variable.time_axis is not None and (variable.time_axis, piece.first, piece.count)
    parts = [
        (span.dim, span.first, span.count) for span in piece.spans if span.dim in variable.dims
    ]
    return content, variable.dtype, variable.dims, variable.coding, steps, parts


class FileComparer:
    """Values that records have kept are compared on the spot, and the rest by the workers."""

    def __init__(self, root: Location, workers: Workers, known: dict[int, bool]) -> None:
        self._root, self._workers, self.known = root, workers, known
        self.answers: dict[int, bool] = {}

    def learn(self, answers: Mapping[int, bool]) -> None:
        """Take over the answers that another process has found."""
        self.known.update(answers)
        self.answers.update(answers)

    def _findings(
        self, function: Callable[[Any], Any], questions: Sequence[_Question]
    ) -> dict[int, Any]:
        """What the jobs find. A finding that is remembered is asked again, for its words."""
        tasks = {key: (key, job, file) for key, job, file in questions if self.known.get(key, True)}
        findings = dict(self._workers.map_files(function, tasks.values())) if tasks else {}
        for key, _, _ in questions:
            self.answers[key] = self.known[key] = bool(findings.get(key))
        return findings

    def _any(self, function: Callable[[Any], Any], questions: Sequence[_Question]) -> bool:
        """Whether a job finds something. The first often does, and spares the others."""
        for key, _, _ in questions:
            if self.known.get(key):
                self.answers[key] = True
                return True
        return any(
            any(self._findings(function, some).values()) for some in (questions[:1], questions[1:])
        )

    def _sort_out(
        self, pairs: Sequence[Clash], rounding: bool
    ) -> tuple[dict[int, ComparisonJob], list[_Question], dict[int, int]]:
        """The jobs on kept values, and those on files; then the key of each pair that has a job."""
        kept, keys = {}, {}
        by_files: dict[tuple[int, int], list[int]] = defaultdict(list)
        for at, (model, other) in enumerate(pairs):
            identities = _identity(model), _identity(other)
            if identities[0] == identities[1]:
                continue
            if model.variable.values and other.variable.values:
                keys[at] = signature(identities)
                kept[keys[at]] = ComparisonJob(self._root, [(model, other)], rounding)
            else:
                by_files[id(model.variable), id(other.variable)].append(at)
        questions: list[_Question] = []
        for own in by_files.values():
            light = [(pairs[at][0].light(), pairs[at][1].light()) for at in own]
            key = signature([(_identity(a), _identity(b)) for a, b in light], rounding)
            questions.append((key, ComparisonJob(self._root, light, rounding), light[0][1].file))
            keys |= dict.fromkeys(own, key)
        return kept, questions, keys

    def agree(self, pairs: Sequence[Clash], *, rounding: bool = False) -> bool:
        kept, questions, _ = self._sort_out(pairs, rounding)
        if any(map(values.difference, kept.values())):
            return False
        return not self._any(values.difference, questions)

    def differences(self, pairs: Sequence[Clash], *, rounding: bool = False) -> list[str]:
        kept, questions, keys = self._sort_out(pairs, rounding)
        findings = {key: values.difference(job) for key, job in kept.items()}
        findings |= self._findings(values.difference, questions)
        return [findings.get(keys[at], "") if at in keys else "" for at in range(len(pairs))]

    def collides(self, pieces: Sequence[Piece], entry: ArrayEntry) -> bool:
        questions: list[_Question] = []
        for piece in pieces:
            job = CollisionJob(self._root, piece.light(), entry)
            if not piece.variable.values:
                key = signature(_identity(piece), entry.layout.dtype, entry.coding)
                questions.append((key, job, job.piece.file))
            elif values.has_collision(job):
                return True
        return self._any(values.has_collision, questions)
