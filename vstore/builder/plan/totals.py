"""What a plan of some pages must be told of all others, for the rules that count or weigh files."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from vstore.builder.plan.arrays import Plan
from vstore.schema.catalog import RecordPage, Share, Weight
from vstore.schema.records import FileRecord
from vstore.schema.values import signature

_MOST_PAGED_ANSWERS = 6
"""The first file that gives an answer belongs to the basis, and that must stay small."""


@dataclass(frozen=True)
class Totals:
    """Of a whole store."""

    source_bytes: int
    is_paged: bool = False
    """If not, the records that are planned are all that the store has, and tell the rest."""
    weights: tuple[Weight, ...] = ()
    votes: tuple[tuple[int, int], ...] = ()

    @classmethod
    def of_pages(cls, source_bytes: int, pages: Sequence[RecordPage]) -> Self:
        votes = Counter[int]()
        for page in pages:
            votes.update(dict(page.votes))
        weights = _summed(weight for page in pages for weight in page.weights)
        return cls(source_bytes, True, weights, tuple(votes.items()))


def _summed(weights: Iterable[Weight]) -> tuple[Weight, ...]:
    """One for each variable, from those of pages in the order of time."""
    shares: dict[str, dict[int, Share]] = defaultdict(dict)
    in_segments = Counter[str]()
    for weight in weights:
        in_segments[weight.variable] += weight.copied_in_segments
        own = shares[weight.variable]
        for new in weight.shares:
            old = own.get(new.kind, Share(new.kind, 0, 0, 0))
            own[new.kind] = Share(
                new.kind, old.fields + new.fields, old.size + new.size, old.copied + new.copied
            )
    return tuple(Weight(key, (*own.values(),), in_segments[key]) for key, own in shares.items())


def majority[T: Hashable](
    totals: Totals, plan: Plan, question: object, answers: Sequence[tuple[FileRecord, T]]
) -> T:
    """The answer that most of the store's files give. Ties go to the first."""
    first_paths: dict[T, str] = {}
    for file, answer in answers:
        first_paths.setdefault(answer, file.path)
    if len(first_paths) == 1:
        return answers[0][1]
    keys = {answer: signature(question, answer) for answer in first_paths}
    votes = [(file.path, keys[answer]) for file, answer in answers]
    plan.votes += votes
    plan.premises.append([(keys[answer], path) for answer, path in first_paths.items()])
    plan.needs_all |= len(keys) > _MOST_PAGED_ANSWERS
    counts = Counter(dict(totals.votes) if totals.is_paged else (key for _, key in votes))
    return max(keys, key=lambda answer: counts[keys[answer]])
