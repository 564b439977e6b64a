"""From the names that a stream is given to its grid, its member and its channels."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from vstore.errors import UsageError, unknown_name
from vstore.read.archive import Archive, Region
from vstore.read.blocks import Span
from vstore.read.channels import Channel, channels_of, labels_of
from vstore.read.geography import Grid, NotLocatedError, grid_of, spread
from vstore.sample.regions import spans_of
from vstore.sample.schedule import is_count
from vstore.sample.streams import forcings
from vstore.schema.catalog import MEMBER_DIM


def is_timed(group: Archive, name: str) -> bool:
    """Whether a name is that of a variable which is stored along time."""
    return name in group.variables and group.variables[name].time_axis is not None


@dataclass(frozen=True, eq=False)
class Selection:
    """What a stream takes from each step of its store."""

    group: Archive
    model: str
    """A variable that spans the grid, and so has its coordinates."""
    grid: tuple[str, ...]
    spans: dict[str, Span]
    """The region. It has one member where one is chosen or drawn."""
    bounded: tuple[str, ...]
    """The dimensions for which the user gave the region."""
    member_dim: str | None = None
    """The dimension of the members, unless they are channels."""
    draws_member: bool = False

    @property
    def sizes(self) -> dict[str, int]:
        whole = self.group.spans([self.model], None)
        return {dim: whole[dim][1] for dim in self.grid}

    @property
    def lengths(self) -> dict[str, int]:
        """Of the region."""
        return {dim: self.spans[dim][1] - self.spans[dim][0] for dim in self.grid}

    def located(self) -> Grid:
        """Latitudes and longitudes, in the order of this grid's dimensions."""
        grid, shape = grid_of(self.group, self.model), list(self.sizes.values())
        lat, lon = (spread(part, grid.dims, self.grid, shape) for part in (grid.lat, grid.lon))
        return Grid(self.grid, lat, lon)

    def located_if_possible(self) -> Grid | None:
        try:
            return self.located()
        except NotLocatedError:
            return None

    def channels(self, name: str) -> list[Channel]:
        """Those of a variable, leaving out levels that only other variables have."""
        if name not in self.group.variables:
            return [Channel(name, name)]
        shared = {*self.grid, str(self.group.dimensions(name).lead), str(self.member_dim)}
        return channels_of(self.group, name, shared, self.spans)


def _variable_of(group: Archive, name: str) -> str:
    """The variable or forcing that a name means, or that the channel of this name is part of."""
    if name in group.variables or name in forcings.FORCINGS:
        return name
    owners = [v for v in group.variables if name.startswith(f"{v}_")]
    for owner in sorted(owners, key=len, reverse=True):
        if set(group.variables[owner].dims) - set(group.dimensions(owner).grid):
            return owner
    known = [*group.variables, *forcings.FORCINGS]
    raise UsageError(unknown_name("variable, channel or forcing", name, known))


def names_for(group: Archive, channel: Channel) -> list[str]:
    """What a user may call a channel, narrowest first: `t_3_850`, `t_850` for all members, `t`."""
    name, member = channel.variable, channel.place and group.dimensions(channel.variable).member
    levels = (labels_of(group, name, dim)[at] for dim, at in channel.place if dim != member)
    return [channel.name, "_".join([name, *levels]), name]


def _common_grid(
    group: Archive, names: Sequence[str], defaults: Sequence[str]
) -> tuple[str, tuple[str, ...]]:
    """A variable with the widest grid, and that grid. The others are broadcast over it."""
    timed = [name for name in names if is_timed(group, name)]
    own = {name: group.dimensions(name) for name in [*timed, *names, *defaults]}
    needed = {dim for name in names for dim in own[name].grid}
    readers = [name for name in defaults if not timed and needed <= set(own[name].grid)]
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


def _member_span(group: Archive, name: str, dim: str, member: Any) -> Span:
    labels = labels_of(group, name, dim)
    if str(member) not in labels:
        raise UsageError(f"{unknown_name('member', member, labels)} Or give 'random'.")
    return labels.index(str(member)), labels.index(str(member)) + 1


def _is_only_member(group: Archive, member: Any) -> bool:
    """A store with a single member has it as a scalar."""
    number = group.variables.get(MEMBER_DIM)
    if number is None or number.dims:
        return False
    return member == "random" or bool(group.read(MEMBER_DIM, [0])[0] == member)


def select(
    group: Archive,
    names: Sequence[str],
    defaults: Sequence[str],
    region: Region | None,
    member: Any,
    *,
    beside: Iterable[str] = (),
) -> tuple[Selection, list[list[Channel]]]:
    """The channels come name by name. The grid suits the variables of `beside` too."""
    variables = {name: _variable_of(group, name) for name in names}
    stored = [v for v in dict.fromkeys([*beside, *variables.values()]) if v in group.variables]
    for name in stored:
        entry = group.snapshot.catalog.entries(group.variables[name])[0]
        if group.dtype(name).kind not in "iufb" or entry.coding.time_units:
            raise UsageError(f"{name} holds dates or text, and channels must be numbers.")
        if group.dimensions(name).lead and not is_timed(group, name):
            raise UsageError(f"{name} lies along the leads alone. NAME_times has the valid times.")
    model, grid = _common_grid(group, stored, defaults)
    spans = spans_of(group, [model, *stored, *defaults], region)
    member_dim, draws = None, isinstance(member, str) and member == "random"
    if member is not None:
        if not is_count(member) and not isinstance(member, str):
            raise UsageError(f"member is the number of one, or 'random', not {member!r}.")
        holder = next((name for name in stored if group.dimensions(name).member), None)
        if holder is not None:
            member_dim = str(group.dimensions(holder).member)
            if not draws:
                spans[member_dim] = _member_span(group, holder, member_dim, member)
        elif not _is_only_member(group, member):
            raise UsageError(f"These variables have no member {member!r}. Leave member out.")
    selection = Selection(
        group, model, grid, spans, tuple(region or ()), member_dim, draws and bool(member_dim)
    )
    channels = {variable: selection.channels(variable) for variable in variables.values()}
    by_name: dict[str, list[Channel]] = defaultdict(list)
    for channel in itertools.chain(*channels.values()):
        for name in set(names_for(group, channel)):
            by_name[name].append(channel)
    chosen, seen = [], set[str]()
    for name, variable in variables.items():
        own = [channel for channel in by_name[name] if channel.variable == variable]
        if not own:
            raise UsageError(unknown_name("channel", name, [c.name for c in channels[variable]]))
        if repeated := [channel.name for channel in own if channel.name in seen]:
            raise UsageError(f"The channel {repeated[0]} comes twice. Name it once.")
        seen.update(channel.name for channel in own)
        chosen.append(own)
    return selection, chosen
