"""Sorting a file's fields into variables, so that no two fields of one share a place.

That is all that one file can tell. The planner decides anew, over the whole archive, which
layers, periods and members are one variable.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

from vstore.builder.sources.grib import names
from vstore.builder.sources.grib.headers import Field
from vstore.builder.sources.grib.names import Identity

type Same = Callable[[Field, Field], bool]
"""Whether two fields hold the same values."""


def grouped[K: Hashable](
    fields: Iterable[Field], key: Callable[[Field], K]
) -> dict[K, list[Field]]:
    groups = defaultdict(list)
    for field in fields:
        groups[key(field)].append(field)
    return groups


def _moment(field: Field) -> Hashable:
    return field.identity, field.timing.run, field.timing.valid


def _spot(field: Field) -> Hashable:
    return _moment(field), *field.place.items()


def _with(field: Field, **aspects: str) -> Field:
    return replace(field, identity=field.identity._replace(**aspects))


def _layers_apart(alike: Sequence[Field]) -> Sequence[Field]:
    """A layer's level is its first side. Layers such as 0-1 km and 0-6 km need the other too."""
    sides = {(field.place.get(field.identity.level_type), field.bottom) for field in alike}
    if len(sides) == len({level for level, _ in sides}):
        return alike
    return [_with(field, layer=names.layer_word(field.bottom)) for field in alike]


def _singles_apart(alike: Sequence[Field]) -> Sequence[Field]:
    if len({"number" in field.place for field in alike}) == 1:
        return alike
    return [f if "number" in f.place else _with(f, single=names.SINGLE) for f in alike]


def _periods_apart(alike: Sequence[Field]) -> Iterator[Field]:
    """Of the periods that end at one time, the shortest keeps the plain name.

    GFS gives rain both in buckets and since the run's start, also while the two are the same.
    """
    shortest, taken = min(field.window for field in alike), set()
    for field in alike:
        place = tuple(field.place.items())
        is_total = field.timing.period == (field.timing.run, field.timing.valid)
        if field.window == shortest and not (is_total and field.window and place in taken):
            taken.add(place)
            yield field
        else:
            yield _with(field, period=names.TOTAL if is_total else names.period_word(field.window))


def _without_repeats(alike: Sequence[Field], same: Same) -> Field:
    first, *others = alike
    if first.refusal or all(same(first, other) for other in others):
        return first
    refusal = (
        f"the messages at bytes {first.frame.start:,} and {others[-1].frame.start:,} give other "
        "values for the same time, level and member"
    )
    return replace(first, refusal=refusal)


def into_variables(fields: Sequence[Field], same: Same) -> dict[Identity, list[Field]]:
    for apart in (_layers_apart, _singles_apart):
        fields = [
            f for alike in grouped(fields, lambda f: f.identity).values() for f in apart(alike)
        ]
    fields = [f for alike in grouped(fields, _moment).values() for f in _periods_apart(alike)]
    spots = grouped(fields, _spot).values()
    return grouped((_without_repeats(alike, same) for alike in spots), lambda f: f.identity)
