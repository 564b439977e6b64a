"""A summary of an archive's GRIB fields that does not grow with the number of its files."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import product
from typing import Literal, NamedTuple

import numpy as np

from vstore.builder.sources.grib.names import CODEC, Identity
from vstore.schema.periods import UNKNOWN
from vstore.schema.records import AxisRecord, FileRecord, GribRecord, Label, VariableRecord
from vstore.schema.values import Array, signature

type StepRange = tuple[int, int]
"""Start and end, in microseconds from the start of the run."""
type Numbering = Literal["none", "control", "perturbed"]
"""Whether fields have a member's number, and whether 0 is among the numbers."""

_UNRECORDED = GribRecord(keys=(), alias="")


class Traits(NamedTuple):
    """All that one variable of one file adds to the decisions. Most files repeat a few."""

    identity: Identity
    units: str
    keys: tuple[int, ...]
    bottoms: tuple[tuple[float, float], ...]
    places: tuple[float, ...]
    edition: int
    is_repeat: bool
    has_members: bool
    periods: frozenset[StepRange]


@dataclass
class Census:
    traits: set[Traits] = field(default_factory=set)
    members: set[Label | None] = field(default_factory=set)
    combinations: Counter[frozenset[tuple[Identity, Numbering]]] = field(default_factory=Counter)
    """The sets of fields that occur at one time stamp, with the number of such stamps."""
    eras: dict[Traits, tuple[int, int]] = field(default_factory=dict)
    """For fields with periods along valid time: the first and last stamp of their files."""

    def variety(self) -> list[int]:
        """What the fields are, however files cut them. A part of a known run adds nothing."""
        # The numbers of members decide nothing, unless some are negative.
        has_signs = any(isinstance(label, int) and label < 0 for label in self.members)
        found: set[object] = {*self.members} if has_signs else set()
        for traits in self.traits:
            kind = signature(traits._replace(keys=(), bottoms=(), periods=frozenset()))
            found.update((kind, key) for key in traits.keys)
            found.update(product([kind], traits.bottoms or [None], traits.periods or [None]))
        return sorted(map(signature, found))

    def add_era(self, traits: Traits, first: int, last: int) -> None:
        known = self.eras.get(traits, (first, last))
        self.eras[traits] = min(known[0], first), max(known[1], last)


def grib_variables(record: FileRecord) -> dict[str, VariableRecord]:
    variables = record.groups[""].variables if "" in record.groups else {}
    return {
        name: variable
        for name, variable in variables.items()
        if variable.layout and (codec := variable.layout.field_codec) and codec.name == CODEC
    }


def axis_of(variable: VariableRecord, kind: str) -> AxisRecord | None:
    return next((axis for axis in variable.axes if axis.kind == kind), None)


def periods_in_run(variable: VariableRecord) -> Array:
    """By step and lead of its file, a `StepRange`, or `UNKNOWN` twice."""
    assert variable.periods is not None
    offsets, ages = variable.periods.offsets(), np.zeros((1, 1), np.int64)
    if leads := axis_of(variable, "lead"):
        ages = np.array(leads.labels, np.int64).reshape(-1, offsets.shape[1]) // 1000
    elif variable.grib and variable.grib.ages:
        ages = variable.grib.ages.unpack()[:, None]
    is_known = (offsets != UNKNOWN) & (ages != UNKNOWN)[..., None]
    return np.where(is_known, offsets + ages[..., None], UNKNOWN)


class TraitFinder:
    """Remembers its answers, as an archive may have millions of variables of a few kinds."""

    def __init__(self) -> None:
        self._known: dict[object, Traits] = {}

    def traits_of(self, variable: VariableRecord) -> Traits:
        grib, has_members = variable.grib or _UNRECORDED, bool(axis_of(variable, "member"))
        timing = variable.periods and (variable.periods, grib.ages, axis_of(variable, "lead"))
        own = grib.keys, grib.bottoms, grib.places, grib.edition, grib.is_repeat, has_members
        key = variable.attrs, own, timing
        if (traits := self._known.get(key)) is None:
            identity = Identity.from_attributes(json.loads(variable.attrs))
            periods: frozenset[StepRange] = frozenset()
            # MRMS's products have periods by their table, and each is a parameter of its own.
            if variable.periods and identity.step_type != "instant":
                pairs = periods_in_run(variable).reshape(-1, 2).tolist()
                periods = frozenset((start, end) for start, end in pairs if start != UNKNOWN)
            traits = self._known[key] = Traits(identity, variable.units, *own, periods)
        return traits


def take_census(records: Iterable[FileRecord], finder: TraitFinder) -> Census:
    census = Census()
    numbers: dict[frozenset[tuple[Identity, Numbering]], int] = {}
    by_stamp: dict[int, set[int]] = defaultdict(set)
    for record in records:
        if not (variables := grib_variables(record)):
            continue
        stamps = record.times[""].ticks.unpack().tolist() if record.times else [UNKNOWN]
        present: set[tuple[Identity, Numbering]] = set()
        for variable in variables.values():
            census.traits.add(traits := finder.traits_of(variable))
            if members := axis_of(variable, "member"):
                census.members.update(members.labels)
                present.add((traits.identity, "control" if 0 in members.labels else "perturbed"))
            else:
                present.add((traits.identity, "none"))
            if traits.periods and not record.forecasts:
                census.add_era(traits, stamps[0], stamps[-1])
        number = numbers.setdefault(frozenset(present), len(numbers))
        for stamp in stamps:
            by_stamp[stamp].add(number)
    parts = list(numbers)
    for files, count in Counter(map(frozenset, by_stamp.values())).items():
        census.combinations[frozenset().union(*(parts[number] for number in files))] += count
    return census
