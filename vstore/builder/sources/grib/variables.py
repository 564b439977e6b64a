"""Sorting a file's fields into variables, so that no two fields of one share a place."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace

from vstore.builder.sources.grib.headers import Field
from vstore.builder.sources.grib.names import Identity, with_suffix

type Same = Callable[[Field, Field], bool]
"""Whether two fields hold the same values."""


def grouped[K: Hashable](
    fields: Iterable[Field], key: Callable[[Field], K]
) -> dict[K, list[Field]]:
    groups = defaultdict(list)
    for field in fields:
        groups[key(field)].append(field)
    return groups


def _spot(field: Field) -> Hashable:
    return field.identity, field.run, field.valid, *field.place.items()


def _as_variant(field: Field, word: str) -> Field:
    variant = with_suffix(field.identity.variant, word.replace("-", "m").replace(".", "p"))
    return replace(field, identity=field.identity._replace(variant=variant))


def _layers_apart(fields: Sequence[Field]) -> list[Field]:
    """A layer's level is its first side. Layers such as 0-1 km and 0-6 km need the other too."""
    shared = {
        alike[0].identity
        for alike in grouped(fields, _spot).values()
        if len({field.bottom for field in alike}) > 1
    }
    return [
        _as_variant(field, f"to{field.bottom:g}")
        if field.identity in shared and field.bottom is not None
        else field
        for field in fields
    ]


def _windows_apart(alike: Sequence[Field]) -> Iterable[Field]:
    """Of the periods that end at one time, the shortest keeps the plain name.

    GFS gives rain both in buckets and since the run's start, also while the two are the same.
    """
    shortest, *others = sorted(alike, key=lambda field: field.window)
    yield shortest
    for field in others:
        if field.window and field.window == field.lead:
            yield _as_variant(field, "total")
        elif field.window != shortest.window:
            hours, rest = divmod(field.window, 3600)
            yield _as_variant(field, f"{field.window}s" if rest else f"{hours}h")
        else:
            yield field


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
    spots = grouped(_layers_apart(fields), _spot).values()
    spots = grouped((field for alike in spots for field in _windows_apart(alike)), _spot).values()
    return grouped((_without_repeats(alike, same) for alike in spots), lambda f: f.identity)
