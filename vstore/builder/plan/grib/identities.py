"""From a census to the variables of the store, and their names."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from vstore.builder.plan.grib.census import Census, Numbering, StepRange, Traits
from vstore.builder.plan.grib.patterns import split_patterns
from vstore.builder.sources.grib import names
from vstore.builder.sources.grib.names import Identity
from vstore.schema.catalog import GribNaming

_DEGREES_IN_ONE_EDITION = 2e-5
_DEGREES_BETWEEN_EDITIONS = 1.1e-3
"""Edition 1 has thousandths of a degree."""


class Share(NamedTuple):
    """The fields of a file's variable that go to one of the store's. None takes all."""

    identity: Identity
    levels: frozenset[float] | None
    periods: frozenset[StepRange] | None
    takes_unknown: bool
    """It also takes the fields whose period is not known."""
    is_control: bool
    """The fields have no number, and become member 0."""


@dataclass
class Identities:
    shares: dict[Traits, list[Share]] = field(default_factory=lambda: defaultdict(list))
    names: dict[Identity, str] = field(default_factory=dict)
    chosen: set[Identity] = field(default_factory=set)
    """Those that the option `variables` means."""
    units: dict[Traits, str] = field(default_factory=dict)
    suffixes: dict[str, str] = field(default_factory=dict)
    """By grid, for the names of its dimensions and coordinates."""
    respelled: set[str] = field(default_factory=set)
    """The grids whose coordinates come from another spelling of them."""
    keeps_signs: bool = False
    """Members that were perturbed down share numbers with others, and so stay negative."""
    namings: dict[int, GribNaming] = field(default_factory=dict)
    """For the store to remember."""


def decide(
    census: Census, remembered: Mapping[int, GribNaming], asked: Collection[str]
) -> Identities:
    """`asked` are the names in the option `variables`."""
    found = Identities()
    numbers = {label for label in census.members if isinstance(label, int)}
    found.keeps_signs = any(number < 0 and -number in numbers for number in numbers)
    namings = _namings(census.traits, remembered)
    found.namings = _unambiguous(namings)
    found.units = {traits: naming.units for traits, naming in namings.items()}
    spellings = _spellings(census.traits)
    identities = {
        traits: traits.identity._replace(
            quantity=naming.quantity,
            level_type=naming.level_type,
            step_type=naming.step_type,
            parameter=naming.parameter,
            grid=spellings[traits.identity.grid][0],
        )
        for traits, naming in namings.items()
    }
    identities = _on_usual_grids(_on_true_levels(identities, census), census)
    alike: dict[Identity, list[Traits]] = defaultdict(list)
    for traits, identity in identities.items():
        alike[identity].append(traits)
    doubled = _with_two_controls(identities, census)
    fullest: dict[Identity, Identity] = {}
    for identity, own in alike.items():
        fullest |= _share_out(identity, own, identity in doubled, census, found)
    _name(fullest, asked, found)
    used = {
        traits.identity.grid
        for traits, shares in found.shares.items()
        if any(share.identity in found.chosen for share in shares)
    }
    found.respelled = {
        label for label in used if label != next(own for own in spellings[label] if own in used)
    }
    found.suffixes = names.grid_suffixes(identity.grid for identity in found.chosen)
    return found


def _namings(
    everything: Iterable[Traits], remembered: Mapping[int, GribNaming]
) -> dict[Traits, GribNaming]:
    """What the store has called these codes, or else others that ecCodes now calls the same."""
    stated, known = {}, {}
    votes: dict[GribNaming, Counter[GribNaming]] = defaultdict(Counter)
    for traits in everything:
        own = traits.identity
        stated[traits] = GribNaming(*own[:3], own.parameter, traits.units)
        if naming := next((remembered[key] for key in traits.keys if key in remembered), None):
            known[traits] = naming if naming.units else naming._replace(units=traits.units)
            votes[stated[traits]][known[traits]] += 1
    # A new name that took the place of several cannot tell which of them new codes would have had.
    usual = {new: next(iter(old)) for new, old in votes.items() if len(old) == 1}
    namings = {t: known.get(t) or usual.get(naming, naming) for t, naming in stated.items()}
    # Files from before ecCodes knew a parameter's units get them too.
    units = {naming[:-1]: naming.units for naming in sorted(namings.values()) if naming.units}
    return {t: n._replace(units=n.units or units.get(n[:-1], "")) for t, n in namings.items()}


def _unambiguous(namings: Mapping[Traits, GribNaming]) -> dict[int, GribNaming]:
    """Where ecCodes tells fields of equal codes apart, it knows something that the codes lack."""
    by_key = defaultdict(set)
    for traits, naming in namings.items():
        for key in traits.keys:
            by_key[key].add(naming)
    return {key: own.pop() for key, own in sorted(by_key.items()) if len(own) == 1}


def _spellings(everything: Iterable[Traits]) -> dict[str, list[str]]:
    """By grid, all that have the same cells, with the most precise first."""
    grids = sorted({(-t.edition, t.identity.grid, t.places) for t in everything})
    families: list[tuple[int, str, tuple[float, ...], list[str]]] = []
    spellings: dict[str, list[str]] = {}
    for edition, label, places in grids:
        if label in spellings:
            continue
        shape = label.partition("_")[0]
        for own_edition, own_shape, own_places, family in families:
            limit = _DEGREES_IN_ONE_EDITION if edition == own_edition else _DEGREES_BETWEEN_EDITIONS
            if shape == own_shape and places and own_places:
                distances = (np.subtract(places, own_places) + 180) % 360 - 180
                if np.abs(distances).max() <= limit:
                    spellings[label] = family
                    break
        else:
            families.append((edition, shape, places, spellings.setdefault(label, [])))
        spellings[label].append(label)
    return spellings


def _combinations(
    identities: Mapping[Traits, Identity], census: Census
) -> Iterable[tuple[set[tuple[Identity, Numbering]], int]]:
    """The census's, with the identities that fields have now."""
    now = defaultdict(set)
    for traits, identity in identities.items():
        now[traits.identity].add(identity)
    for combination, stamps in census.combinations.items():
        yield {(identity, how) for stated, how in combination for identity in now[stated]}, stamps


def _on_true_levels(identities: dict[Traits, Identity], census: Census) -> dict[Traits, Identity]:
    """Where an archive changes its edition, a field such as `t2m` stays one variable."""
    known = set(identities.values())
    lifted = {}
    for own in known:
        if own.level_type == "surface" and own.parameter in names.ABOVE_THE_SURFACE:
            other = own._replace(level_type=names.ABOVE_THE_SURFACE[own.parameter][0])
            if other in known:
                lifted[own] = other
    for combination, _ in _combinations(identities, census) if lifted else ():
        present = {identity for identity, _ in combination}
        lifted = {own: other for own, other in lifted.items() if not {own, other} <= present}
    return {traits: lifted.get(own, own) for traits, own in identities.items()}


def _on_usual_grids(identities: dict[Traits, Identity], census: Census) -> dict[Traits, Identity]:
    """A variable that is never on two grids at one time has changed its grid.

    It stays one variable, which the planner then refuses.
    """
    stamps_by_grid: dict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
    on_several = set()
    for combination, stamps in _combinations(identities, census):
        present = {identity for identity, _ in combination}
        on_several |= {kind for kind, n in Counter(i[:-1] for i in present).items() if n > 1}
        for identity in present:
            stamps_by_grid[identity[:-1]][identity.grid] += stamps
    usual = {kind: max(sorted(own), key=own.__getitem__) for kind, own in stamps_by_grid.items()}
    return {
        traits: own if own[:-1] in on_several else own._replace(grid=usual[own[:-1]])
        for traits, own in identities.items()
    }


def _with_two_controls(identities: Mapping[Traits, Identity], census: Census) -> set[Identity]:
    """Those with a member 0 and fields without a number at one time, which so are two runs."""
    return {
        identity
        for combination, _ in _combinations(identities, census)
        for identity, numbering in combination
        if numbering == "none" and (identity, "control") in combination
    }


def _share_out(
    identity: Identity, alike: list[Traits], has_single: bool, census: Census, found: Identities
) -> dict[Identity, Identity]:
    """Split one quantity by layer, number and period.

    Returns each part with a word for all of these, also where it needs none.
    """
    sides = {side for traits in alike for side in traits.bottoms}
    by_layer = len(sides) > len({level for level, _ in sides})
    has_members = any(traits.has_members for traits in alike)
    parts: dict[Identity, list[tuple[Traits, frozenset[float] | None]]] = defaultdict(list)
    for traits in alike:
        own = identity._replace(
            single=names.SINGLE if has_single and not traits.has_members else ""
        )
        bottoms = {bottom for _, bottom in traits.bottoms} if by_layer else set()
        if not bottoms:
            parts[own].append((traits, None))
        for bottom in sorted(bottoms):
            tops = frozenset(level for level, other in traits.bottoms if other == bottom)
            part = own._replace(layer=names.layer_word(bottom))
            parts[part].append((traits, tops if len(bottoms) > 1 else None))
    only_bottom = {bottom for _, bottom in sides}
    only_layer = names.layer_word(only_bottom.pop()) if len(only_bottom) == 1 else ""
    fullest = {}
    for part, holders in parts.items():
        periods = {period for traits, _ in holders for period in traits.periods}
        repeated = {period for t, _ in holders if t.is_repeat for period in t.periods}
        patterns = split_patterns(periods, repeated, _eras([t for t, _ in holders], census))
        for at, pattern in enumerate(patterns):
            own = part._replace(period=pattern.word if at else "")
            fullest[own] = own._replace(
                layer=own.layer or only_layer,
                single=own.single if has_members else names.SINGLE,
                period=pattern.word if periods else "",
            )
            taken = frozenset(pattern.periods) if len(patterns) > 1 else None
            for traits, levels in holders:
                if not at or not pattern.periods.isdisjoint(traits.periods):
                    is_control = has_members and not (has_single or traits.has_members)
                    found.shares[traits].append(Share(own, levels, taken, not at, is_control))
    return fullest


def _eras(alike: Iterable[Traits], census: Census) -> dict[StepRange, tuple[int, int]]:
    eras: dict[StepRange, tuple[int, int]] = {}
    for traits in filter(census.eras.__contains__, alike):
        first, last = census.eras[traits]
        for period in traits.periods:
            known = eras.get(period, (first, last))
            eras[period] = min(known[0], first), max(known[1], last)
    return eras


def _name(fullest: Mapping[Identity, Identity], asked: Collection[str], found: Identities) -> None:
    """A longer name that is asked for is kept, so that it stays when other fields arrive."""
    found.names = names.shortest_names(fullest)
    for name in sorted(asked):
        meant = [identity for identity, own in found.names.items() if own == name]
        meant = meant or [own for own, full in fullest.items() if name in full.longer_names()]
        if len(meant) == 1 and meant[0] not in found.chosen:
            found.names[meant[0]] = name
        found.chosen.update(meant or (own for own in fullest if own.quantity == name))
    # A store of an earlier release was chosen file by file, and has no codes.
    found.chosen.update(
        share.identity
        for traits, shares in found.shares.items()
        for share in shares
        if not (asked and traits.keys)
    )
