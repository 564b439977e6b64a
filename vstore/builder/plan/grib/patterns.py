"""Sorting the periods of one quantity into patterns, each of which is a variable."""

import math
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass
from itertools import pairwise

from vstore.builder.plan.grib.census import StepRange
from vstore.builder.sources.grib.names import TOTAL, period_word

_SECOND = 10**6
_DAY = 86_400 * _SECOND

type _Rule = Callable[[StepRange], bool]
type Eras = Mapping[StepRange, tuple[int, int]]
"""The first and last time stamp at which a period occurs, in a store along valid time."""


@dataclass
class Pattern:
    """`word` names it beside others. A run's first periods may belong to several patterns."""

    word: str
    periods: set[StepRange]


def split_patterns(periods: Set[StepRange], repeated: Set[StepRange], eras: Eras) -> list[Pattern]:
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


def _length(period: StepRange) -> int:
    """All months have one."""
    length = period[1] - period[0]
    return 30 * _DAY if 28 * _DAY <= length <= 31 * _DAY else length


def _word(periods: Set[StepRange]) -> str:
    return period_word(max(map(_length, periods)) // _SECOND)


def _overlap(periods: Set[StepRange]) -> bool:
    return any(a[1] > b[0] for a, b in pairwise(sorted(periods)))


def _rules(periods: Set[StepRange]) -> list[_Rule]:
    """Of one length, then restarting at an interval: all that some of these periods may follow."""
    starts = sorted({start for start, _ in periods if start > 0})
    intervals = {math.gcd(*starts), *starts[:1], *(b - a for a, b in pairwise(starts))} - {0}

    def of_length(length: int) -> _Rule:
        return lambda period: _length(period) == length

    def restarting(interval: int) -> _Rule:
        return lambda period: period[0] == (period[1] - 1) // interval * interval

    lengths = {_length(period) for period in periods if period[0]}
    return [*map(of_length, sorted(lengths)), *map(restarting, sorted(intervals))]


def _is_one_pattern(periods: Set[StepRange]) -> bool:
    return not _overlap(periods) or any(all(map(rule, periods)) for rule in _rules(periods))


def _several(later: set[StepRange], totals: set[StepRange], eras: Eras) -> list[Pattern]:
    """The rule that most periods follow makes a pattern, then the next for the rest, and so on."""
    parts: list[tuple[_Rule, set[StepRange]]] = []
    while later:
        rule = max(_rules(later), key=lambda rule: sum(map(rule, later)))
        own = set(filter(rule, later))
        start, end = min(own)
        # A sum that restarts would also have a field at each lead within its period.
        if len(own) == 1 and not any(start < lead < end for _, lead in totals):
            # One period follows several rules; the first ones of the run tell which is meant.
            fitting = (rule for rule in _rules(own) if all(map(rule, own)))
            rule = max(fitting, key=lambda rule: sum(map(rule, totals)))
        parts.append((rule, own))
        later -= own
    joined: list[tuple[set[StepRange], set[StepRange]]] = []
    for rule, own in sorted(parts, key=lambda part: min(part[1])):
        firsts = _first_periods(rule, own, totals)
        for earlier, earlier_firsts in joined:
            if _succeeds(own, earlier, eras):
                earlier_firsts |= firsts
            elif not _continues(own, earlier):
                continue
            earlier |= own
            break
        else:
            joined.append((own, firsts))
    found = [Pattern(_word(own), own | firsts) for own, firsts in joined]
    found.sort(key=lambda pattern: (max(map(_length, pattern.periods)), min(pattern.periods)))
    if totals.difference(*(firsts for _, firsts in joined)):
        found.append(Pattern(TOTAL, totals))
    return found


def _first_periods(rule: _Rule, own: Set[StepRange], totals: Set[StepRange]) -> set[StepRange]:
    """The periods since the start of the run with which a pattern begins."""
    firsts = set(filter(rule, totals)) or {total for total in totals if total[1] == min(own)[0]}
    if _overlap(own) and len(lengths := set(map(_length, own))) == 1:
        # A moving window is cut short by the start of the run.
        firsts |= {total for total in totals if total[1] < min(lengths)}
    return firsts


def _continues(periods: Set[StepRange], earlier: Set[StepRange]) -> bool:
    """Models give longer periods at later leads."""
    return not any(a < d and c < b for a, b in periods for c, d in earlier)


def _succeeds(periods: Set[StepRange], others: Set[StepRange], eras: Eras) -> bool:
    """Along valid time, amounts stay back to back when an archive changes their length."""
    if not eras:
        return False
    (first, last), (other_first, other_last) = (
        (min(eras[period][0] for period in own), max(eras[period][1] for period in own))
        for own in (periods, others)
    )
    return last < other_first or other_last < first
