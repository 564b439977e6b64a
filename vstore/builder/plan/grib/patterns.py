"""Sorting the periods of one quantity into patterns, each of which is a variable."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass
from itertools import pairwise

from vstore.builder.plan.grib.census import Period
from vstore.builder.sources.grib.names import TOTAL, period_word

_SECOND = 10**6
_DAY = 86_400 * _SECOND

type _Rule = Callable[[Period], bool]
type Eras = Mapping[Period, tuple[int, int]]
"""The first and last time stamp at which a period occurs, in a store along valid time."""


@dataclass
class Pattern:
    """`word` names it beside others. A run's first periods may belong to several patterns."""

    word: str
    periods: set[Period]


def split_patterns(periods: Set[Period], repeated: Set[Period], eras: Eras) -> list[Pattern]:
    """With the shortest periods first, and the totals since the start last.

    `repeated` are those for which a file has two messages.
    """
    empty = {(start, end) for start, end in periods if start == end}
    totals = {(start, end) for start, end in periods if start == 0} - empty
    later = periods - totals - empty
    if not later:
        # GFS's buckets equal its totals for six hours, and it has a message for each.
        is_twice = bool(totals) and totals <= repeated
        found = [Pattern(_word(totals), set(totals))] if is_twice else []
        found.append(Pattern(TOTAL, totals))
    elif _is_one_pattern(later | totals):
        found = [Pattern(_word({*later, *totals}), {*later, *totals})]
    else:
        found = _several(set(later), totals, eras)
    words: set[str] = set()
    for pattern in found:
        pattern.periods |= empty
        while pattern.word in words:
            pattern.word += "_"
        words.add(pattern.word)
    return found


def _length(period: Period) -> int:
    """All months have one."""
    length = period[1] - period[0]
    return 30 * _DAY if 28 * _DAY <= length <= 31 * _DAY else length


def _word(periods: Set[Period]) -> str:
    return period_word(max(map(_length, periods)) // _SECOND)


def _overlap(periods: Set[Period]) -> bool:
    return any(a[1] > b[0] for a, b in pairwise(sorted(periods)))


def _rules(periods: Set[Period]) -> list[_Rule]:
    """Of one length, then restarting at an interval: all that some of these periods may follow."""
    starts = sorted({start for start, _ in periods if start > 0})
    intervals = {math.gcd(*starts), *starts[:1], *(b - a for a, b in pairwise(starts))} - {0}

    def of_length(length: int) -> _Rule:
        return lambda period: _length(period) == length

    def restarting(interval: int) -> _Rule:
        return lambda period: period[0] == (period[1] - 1) // interval * interval

    lengths = {_length(period) for period in periods if period[0]}
    return [*map(of_length, sorted(lengths)), *map(restarting, sorted(intervals))]


def _is_one_pattern(periods: Set[Period]) -> bool:
    return not _overlap(periods) or any(all(map(rule, periods)) for rule in _rules(periods))


def _several(later: set[Period], totals: set[Period], eras: Eras) -> list[Pattern]:
    """The rule that most periods follow makes a pattern, then the next for the rest, and so on."""
    parts: list[tuple[_Rule, set[Period]]] = []
    while later:
        rule = max(_rules(later), key=lambda rule: sum(map(rule, later)))
        if len(own := set(filter(rule, later))) == 1:
            # One period follows several rules; the first ones of the run tell which is meant.
            fitting = (rule for rule in _rules(own) if all(map(rule, own)))
            rule = max(fitting, key=lambda rule: sum(map(rule, totals)))
        parts.append((rule, own))
        later -= own
    joined: list[tuple[_Rule, set[Period]]] = []
    for rule, own in sorted(parts, key=lambda part: min(part[1])):
        for _, earlier in joined:
            if _continues(own, earlier):
                earlier |= own
                break
        else:
            joined.append((rule, own))
    by_era: dict[int, set[Period]] = defaultdict(set)
    firsts: dict[int, set[Period]] = defaultdict(set)
    for rule, own in joined:
        at = next((n for n, other in by_era.items() if _succeeds(own, other, eras)), len(by_era))
        by_era[at] |= own
        firsts[at] |= set(filter(rule, totals)) or {p for p in totals if p[1] == min(own)[0]}
        if _overlap(own) and len(lengths := set(map(_length, own))) == 1:
            # A moving window is cut short by the start of the run.
            firsts[at] |= {period for period in totals if period[1] < min(lengths)}
    found = [Pattern(_word(own), own | firsts[at]) for at, own in by_era.items()]
    found.sort(key=lambda pattern: (max(map(_length, pattern.periods)), min(pattern.periods)))
    if totals.difference(*firsts.values()):
        found.append(Pattern(TOTAL, totals))
    return found


def _continues(periods: Set[Period], earlier: Set[Period]) -> bool:
    """Models give longer periods at later leads."""
    return not any(a < d and c < b for a, b in periods for c, d in earlier)


def _succeeds(periods: Set[Period], others: Set[Period], eras: Eras) -> bool:
    """Along valid time, amounts stay back to back when an archive changes their length."""
    if not eras:
        return False
    (first, last), (other_first, other_last) = (
        (min(eras[period][0] for period in own), max(eras[period][1] for period in own))
        for own in (periods, others)
    )
    return last < other_first or other_last < first
