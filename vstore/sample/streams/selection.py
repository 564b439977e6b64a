"""From the names that a stream is given to its grid, its member and its channels."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from vstore.errors import UsageError, unknown_name
from vstore.read.archive import Archive, Span
from vstore.read.channels import Channel, channels_of, labels_of
from vstore.sample.regions import spans_of
from vstore.sample.sources.forcing import FORCINGS
from vstore.sample.sources.formula import CONSTANTS, Formula
from vstore.sample.streams.errors import deriving
from vstore.sample.streams.grid import StreamGrid
from vstore.sample.streams.spec import StreamSpec
from vstore.schema.catalog import MEMBER_DIM

_DRAWN = ("random", "each")
_MOST_NESTED = 30
_MOST_OPERANDS = 1000
"""A formula is computed wherever it is used, so a few that use each other can need millions."""


@dataclass(frozen=True)
class DerivedChannel(Channel):
    """Its `variable` is the name of its formula."""

    operands: tuple[tuple[str, Channel], ...] = ()
    """The channel that each name of the formula stands for at this level."""


def is_timed(archive: Archive, name: str) -> bool:
    """Whether a name is that of a variable which is stored along time."""
    return name in archive.variables and archive.variables[name].time_axis is not None


def inputs_of(channel: Channel) -> Iterator[Channel]:
    """The stored channels and forcings that a channel is made from; mostly just itself."""
    if isinstance(channel, DerivedChannel):
        for _, operand in channel.operands:
            yield from inputs_of(operand)
    else:
        yield channel


def holder_of(channel: Channel) -> str:
    """A stored variable that has the dimensions of a channel's place."""
    return next(own.variable for own in inputs_of(channel) if set(channel.place) <= set(own.place))


class Selection:
    """What a stream takes from each step of its store."""

    def __init__(self, archive: Archive, spec: StreamSpec) -> None:
        assert spec.variables is not None
        self.archive, self._texts = archive, spec.derive or {}
        self.formulas: dict[str, Formula] = {}
        self._by_name: dict[tuple[str, bool], dict[str, list[Channel]]] = {}
        needed = (variable for name in spec.variables for variable in self._needed(name, ()))
        stored = [
            name
            for name in dict.fromkeys([*spec.beside, *needed])
            if name not in FORCINGS or name in archive.variables
        ]
        for name in stored:
            _require_numbers(archive, name)
        model, dims = _common_grid(archive, stored, spec.defaults)
        region, whole = spec.region or {}, StreamGrid.of(archive, model, dims)
        self.stored_grid, target = whole, spec.onto or whole
        if misplaced := [dim for dim in region if dim in dims and dim not in target.dims]:
            raise UsageError(
                f"With onto, the region is one of that grid ({', '.join(target.dims)}), and not "
                f"along {misplaced[0]}."
            )
        self.grid = target.within({dim: part for dim, part in region.items() if dim in target.dims})
        """The grid that is served."""
        own = {dim: part for dim, part in region.items() if not (spec.onto and dim in target.dims)}
        self.spans = spans_of(archive, [model, *stored, *spec.defaults], own)
        """In the store, with one member where one is chosen."""
        self.member_dim: str | None = None
        """The dimension of the members, unless they are channels."""
        self.member_holder = next((n for n in stored if archive.dimensions(n).member), None)
        if spec.member is not None and self.member_holder is not None:
            self.member_dim = dim = str(archive.dimensions(self.member_holder).member)
            if spec.member not in _DRAWN:
                self.spans[dim] = _member_span(archive, self.member_holder, dim, spec.member)
        elif spec.member is not None and not _is_only_member(archive, spec.member):
            raise UsageError(f"These variables have no member {spec.member!r}. Leave member out.")
        self.draws_member = self.member_dim is not None and spec.member in _DRAWN
        self.channels = [channel for name in spec.variables for channel in self._named(name, None)]
        seen = set[str]()
        for channel in self.channels:
            if channel.name in seen:
                raise UsageError(f"The channel {channel.name} comes twice. Name it once.")
            seen.add(channel.name)

    def _owner(self, name: str, formula: str | None) -> tuple[str, bool] | None:
        """The variable, forcing or formula behind a name, and whether it is a formula."""
        archive = self.archive
        is_stored = name in archive.variables or name in FORCINGS
        if name in self._texts and name != formula:
            if formula and is_stored:
                raise UsageError(
                    f"{name} is both stored and derived. Give the derived one another name."
                )
            return name, True
        if is_stored:
            return name, False
        for prefix in (name[:at] for at in reversed(range(len(name))) if name[at] == "_"):
            if prefix in self._texts and prefix != formula:
                return prefix, True
            variable = archive.variables.get(prefix)
            if variable and set(variable.dims) - set(archive.dimensions(prefix).grid):
                return prefix, False
        if formula and name in CONSTANTS:
            return None
        known = [*archive.variables, *(own for own in self._texts if own != formula), *FORCINGS]
        raise UsageError(unknown_name("variable, channel or forcing", name, known))

    def _needed(self, name: str, path: tuple[str, ...]) -> list[str]:
        """The variables and forcings behind a name, which the formulas of `path` lead to."""
        if (owner := self._owner(name, path[-1] if path else None)) is None:
            return []
        variable, is_derived = owner
        if not is_derived:
            return [variable]
        if variable in path:
            raise UsageError(f"{variable} is derived from itself.")
        if len(path) >= _MOST_NESTED:
            raise UsageError(f"Over {_MOST_NESTED} formulas lead one to the next. Join some.")
        with deriving(variable, self._texts[variable]):
            formula = self.formulas[variable] = Formula(self._texts[variable])
            needed = [
                own for name in formula.names for own in self._needed(name, (*path, variable))
            ]
            if not needed:
                raise UsageError("It uses no variable, channel or forcing.")
            if len(needed) > _MOST_OPERANDS:
                raise UsageError(
                    f"Written out, it reads over {_MOST_OPERANDS:,} operands. Compute it in `map`."
                )
        return needed

    def _named(self, name: str, formula: str | None) -> list[Channel]:
        if (owner := self._owner(name, formula)) is None:
            return []
        variable, is_derived = owner
        if owner not in self._by_name:
            found = defaultdict(list)
            for channel in self._derived(variable) if is_derived else self._stored(variable):
                for own in dict.fromkeys(self.names_for(channel)):
                    found[own].append(channel)
            self._by_name[owner] = dict(found)
        if name not in (by_name := self._by_name[owner]):
            raise UsageError(
                unknown_name("channel", name, [c.name for c in by_name.get(variable, ())])
            )
        return by_name[name]

    def _stored(self, name: str) -> list[Channel]:
        """Levels that only other variables have are left out."""
        if name not in self.archive.variables:
            return [Channel(name, name)]
        shared = {
            *self.stored_grid.dims,
            str(self.archive.dimensions(name).lead),
            str(self.member_dim),
        }
        return channels_of(self.archive, name, shared, self.spans)

    def _derived(self, variable: str) -> list[Channel]:
        """One channel for each level and member that all the operands have."""
        with deriving(variable, self._texts[variable]):
            named = {name: self._named(name, variable) for name in self.formulas[variable].names}
            operands = {name: self._by_place(name, own) for name, own in named.items() if own}
            dims = {name: tuple(dict(next(iter(own)))) for name, own in operands.items()}
            widest = max(dims, key=lambda name: len(dims[name]))
            channels: list[Channel] = []
            for place, model in operands[widest].items():
                at = dict(place)
                chosen = [
                    (name, own.get(tuple((dim, at.get(dim, -1)) for dim in dims[name])))
                    for name, own in operands.items()
                ]
                if len(found := tuple((n, c) for n, c in chosen if c is not None)) == len(chosen):
                    labels = (labels_of(self.archive, holder_of(model), d)[i] for d, i in place)
                    channels.append(
                        DerivedChannel("_".join([variable, *labels]), variable, place, found)
                    )
            if not channels:
                layered = " and ".join(name for name in dims if dims[name])
                raise UsageError(
                    f"{layered} share no level. Name single channels, such as "
                    f"{named[widest][0].name}."
                )
        return channels

    def _by_place(
        self, name: str, channels: Sequence[Channel]
    ) -> dict[tuple[tuple[str, int], ...], Channel]:
        """By their places along the dimensions that the name leaves open."""
        first = channels[0]
        if name == first.variable:
            return {channel.place: channel for channel in channels}
        member = None if name == first.name else self.archive.dimensions(holder_of(first)).member
        return {tuple(at for at in own.place if at[0] == member): own for own in channels}

    def names_for(self, channel: Channel) -> list[str]:
        """A channel's names, narrowest first: `t_3_850`, `t_850` for all members, and `t`."""
        if not channel.place:
            return [channel.name]
        holder = holder_of(channel)
        member = self.archive.dimensions(holder).member
        levels = (
            labels_of(self.archive, holder, dim)[at] for dim, at in channel.place if dim != member
        )
        return [channel.name, "_".join([channel.variable, *levels]), channel.variable]


def _require_numbers(archive: Archive, name: str) -> None:
    if name not in archive.variables:
        raise UsageError(unknown_name("variable", name, archive.variables))
    entry = archive.snapshot.catalog.entries(archive.variables[name])[0]
    if archive.dtype(name).kind not in "iufb" or entry.coding.time_units:
        raise UsageError(f"{name} holds dates or text, and channels must be numbers.")
    if archive.dimensions(name).lead and not is_timed(archive, name):
        raise UsageError(f"{name} lies along the leads alone. NAME_leads has them.")


def _common_grid(
    archive: Archive, names: Sequence[str], defaults: Sequence[str]
) -> tuple[str, tuple[str, ...]]:
    """A variable with the widest grid, and that grid. The others are broadcast over it."""
    timed = [name for name in names if is_timed(archive, name)]
    defaults = () if timed else defaults
    own = {name: archive.dimensions(name) for name in [*names, *defaults]}
    needed = {dim for name in names for dim in own[name].grid}
    readers = [name for name in defaults if needed <= set(own[name].grid)]
    model = max([*timed, *readers, *names], key=lambda name: len(own[name].grid))
    grid = own[model].grid
    if own[model].is_guessed:
        # With nothing to go by, (a, b) beside (b) has levels, as a profile beside a surface has.
        narrower = (name for name in timed if own[name].grid == grid[1:] != ())
        if (surface := next(narrower, None)) is not None:
            model, grid = surface, grid[1:]
    for name in names:
        has_levels = own[name].is_guessed and own[name].grid[1:] == grid != ()
        if not (set(own[name].grid) <= set(grid) or has_levels):
            raise UsageError(
                f"{name} lies on ({', '.join(own[name].grid)}) and {model} on ({', '.join(grid)}). "
                "The channels of a stream share one grid: give each grid a stream of its own."
            )
    return model, grid


def _member_span(archive: Archive, name: str, dim: str, member: Any) -> Span:
    labels = labels_of(archive, name, dim)
    if str(member) not in labels:
        raise UsageError(f"{unknown_name('member', member, labels)} Or give 'random' or 'each'.")
    return labels.index(str(member)), labels.index(str(member)) + 1


def _is_only_member(archive: Archive, member: Any) -> bool:
    """A store with a single member has it as a scalar."""
    number = archive.variables.get(MEMBER_DIM)
    if number is None or number.dims:
        return False
    return member in _DRAWN or bool(archive.read(MEMBER_DIM, [0])[0] == member)
