"""From a spec to its nodes: Stored or Forcing, Reduce, Derive, Regrid, Coarsen and Pointwise."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from vstore.errors import UsageError
from vstore.read.archive import Archive, Span
from vstore.read.channels import Channel
from vstore.read.geography import NotLocatedError, is_in_radians
from vstore.sample.regions import Spans
from vstore.sample.sources.base import Source, stack
from vstore.sample.sources.derive import Derive
from vstore.sample.sources.forcing import Forcing, needs_place, varies_in_time
from vstore.sample.sources.formula import Formula
from vstore.sample.sources.pointwise import Pointwise, suits_float32
from vstore.sample.sources.reduce import Reduce
from vstore.sample.sources.regrid import Coarsen, Regrid
from vstore.sample.sources.stored import Stored
from vstore.sample.streams.grid import StreamGrid
from vstore.sample.streams.intervals import holds_totals
from vstore.sample.streams.options import ChannelOptions
from vstore.sample.streams.selection import DerivedChannel, Selection, inputs_of, is_timed
from vstore.sample.streams.spec import StreamSpec
from vstore.sample.streams.timing import Timing
from vstore.schema.dimensions import is_geographic
from vstore.schema.values import Attrs

if TYPE_CHECKING:
    from vstore.regrid.regridder import Method, Regridder

_CLASS_TITLE = r"^type of |\b(type|category|class|classification|flags?)$"
_CLASS_ATTRIBUTES = {
    "units": r"code ?table|flag|categor|\bclass",
    "standard_name": r"_type$|_flag$|land_cover|^region$",
    "long_name": _CLASS_TITLE,
    "description": _CLASS_TITLE,
}
_DIRECTION_ATTRIBUTES = {"units": r"degrees?[ _]true", "standard_name": r"_(from|to)_direction$"}
_NOT_NEGATIVE = Formula("maximum(amount, 0)")


class Branch(NamedTuple):
    """Neighbouring channels of one variable, formula or forcing that are treated alike."""

    channels: Sequence[Channel]
    source: Source
    """Gives their values before they change the grid."""
    method: "Method | None"
    """How they get onto the stream's grid, unless they are on it."""


class Chain:
    """The checked meaning of a spec for one store."""

    def __init__(self, archive: Archive, spec: StreamSpec, default_normalize: Any) -> None:
        if spec.delay and not archive.snapshot.catalog.groups[archive.group].leads:
            raise UsageError(
                "delay chooses among runs, so it needs a store built with --forecasts."
            )
        spec = replace(spec, defaults=spec.defaults or tuple(archive.choose(None)))
        if spec.variables is None:
            spec = replace(
                spec, variables=tuple(dict.fromkeys([*spec.defaults, *(spec.derive or ())]))
            )
        self.archive, self.spec = archive, spec
        self.selection = selection = Selection(archive, spec)
        self.options = ChannelOptions(selection, spec, default_normalize)
        self.crop = selection.grid.checked_crop(spec.crop)
        if self.factor > 1 and len(selection.grid.dims) != 2:
            raise UsageError(
                f"coarsen needs rows and columns, not ({', '.join(selection.grid.dims)}). "
                "Use onto={'lat': values, 'lon': values}."
            )
        names = dict.fromkeys(c.variable for own in selection.channels for c in inputs_of(own))
        for name in names if spec.at is None else ():
            if is_timed(archive, name) if name in archive.variables else varies_in_time(name):
                raise UsageError(f"{name} varies in time, so it needs `at`, such as '0h'.")
        self.branches = list(self.branches_of(selection.channels))
        self.source = self.finished(self.branches)
        self.timing = Timing(spec, selection, self.source)
        archive.warm(name for name in names if name in archive.variables)

    @property
    def factor(self) -> int:
        return self.spec.coarsen or 1

    def require_coarsenable(self, sizes: Mapping[str, int]) -> Mapping[str, int]:
        for dim in self.selection.grid.dims:
            if rest := sizes[dim] % self.factor:
                raise UsageError(
                    f"coarsen={self.factor} does not divide its {sizes[dim]} cells of {dim}. "
                    f"Choose a crop or a region of {max(sizes[dim] - rest, self.factor)}."
                )
        return sizes

    def stored_cells(self, cells: Spans) -> Spans:
        """About the box of the store's grid that items within a box of the stream's need."""
        if not any(branch.method for branch in self.branches):
            return {} if self.spec.onto else cells
        return self._reach

    @cached_property
    def _reach(self) -> dict[str, Span]:
        grid, source = self.selection.grid, self.selection.stored_grid
        return dict(zip(source.dims, self._regridder.reach(*grid.box), strict=True))

    def source_cells(self, sizes: Sequence[int]) -> int:
        """About how many stored cells a box of these sizes needs."""
        if not any(branch.method for branch in self.branches):
            return math.prod(sizes)
        share = math.prod(sizes) / math.prod(self.selection.grid.lengths.values())
        return math.ceil(share * math.prod(stop - start for start, stop in self._reach.values()))

    @cached_property
    def resolved_spec(self) -> StreamSpec:
        """Gives the same stream with any reader of the store, and needs no stored statistics."""
        found = self.options.statistics.items()
        statistics: dict[str, Any] = {channel.name: own for channel, own in found if own}
        dims = {dim for node in self.timing.timed for dim in node.dims} | set(
            self.selection.grid.dims
        )
        needs_defaults = not self.timing.timed or not dims.issuperset(self.spec.region or ())
        defaults = self.spec.defaults if needs_defaults else ()
        return replace(self.spec, normalize=statistics or False, defaults=defaults)

    def branches_of(self, channels: Sequence[Channel]) -> Iterator[Branch]:
        def key(channel: Channel) -> tuple[Any, ...]:
            return channel.variable, self.options.of("method", channel), self._pointwise(channel)

        for (_, method, _), group in itertools.groupby(channels, key):
            alike = list(group)
            is_stored = any(c.variable in self.archive.variables for c in inputs_of(alike[0]))
            if self.spec.onto and is_stored:
                grid, method = self.selection.stored_grid, self._method(alike[0], method)
            else:
                grid, method = self.selection.grid, None
            yield from (Branch(own, source, method) for own, source in self._sources(alike, grid))

    def _sources(
        self, channels: Sequence[Channel], grid: StreamGrid
    ) -> Iterator[tuple[Sequence[Channel], Source]]:
        """For channels of one variable, formula or forcing."""
        first, options = channels[0], self.options
        if isinstance(first, DerivedChannel):
            operands = {}
            for at, (name, _) in enumerate(first.operands):
                own = [c.operands[at][1] for c in channels if isinstance(c, DerivedChannel)]
                own = own[:1] if len(set(own)) == 1 else own
                operands[name] = stack([source for _, source in self._sources(own, grid)])
            yield channels, Derive(self.selection.formulas[first.variable], operands)
        elif first.variable not in self.archive.variables:
            # Both refuse a dictionary that names a forcing.
            options.valid(first)
            options.reduction(first)
            places = grid.located if needs_place(first.name) else None
            yield channels, Forcing(first.name, self.archive.axis.calendar, places)
        else:
            selection = self.selection
            member_dim = selection.member_dim if selection.draws_member else None
            alike = itertools.groupby(channels, lambda c: (options.valid(c), options.reduction(c)))
            for (valid, reduction), group in alike:
                for boxed, box in _boxes(list(group)):
                    spans = selection.spans | box
                    stored = Stored(
                        self.archive, boxed, spans, grid.dims, member_dim, valid, reduction
                    )
                    yield boxed, Reduce(stored, reduction.method) if reduction else stored

    @cached_property
    def _regridder(self) -> "Regridder":
        from vstore.regrid import Regridder

        source, target = self.selection.stored_grid, self.selection.grid
        try:
            ours, theirs = source.located, target.located
        except NotLocatedError as error:
            raise UsageError(f"onto needs the places of both grids. {error}") from None
        regridder = self.archive.cached(
            ("regridder", source.key, target.key),
            lambda: Regridder(ours.lat, ours.lon, theirs.lat, theirs.lon),
        )
        if not regridder.overlaps(*target.box):
            raise UsageError(
                f"The grid of {source.describe()} does not overlap the grid of onto, "
                f"{target.describe()}. Choose another grid or region."
            )
        return regridder

    def _method(self, channel: Channel, given: "Method | None") -> "Method":
        is_class = not isinstance(channel, DerivedChannel) and _has_classes(
            self.archive, channel.variable
        )
        method = given or ("nearest" if is_class else self._regridder.default_method)
        # Forked workers inherit these weights, where they would make their own in every epoch.
        self._regridder.prepare(method, *self.selection.grid.box)
        return method

    def physical(self, branches: Sequence[Branch]) -> Source:
        """The values on the stream's grid, before they are coarsened."""
        shape, sources = tuple(self.selection.stored_grid.sizes.values()), []
        for (method, turn), group in itertools.groupby(
            branches, lambda branch: (branch.method, self._turn(branch))
        ):
            source = stack([branch.source for branch in group])
            sources.append(
                Regrid(source, shape, self._regridder, method, turn) if method else source
            )
        return stack(sources)

    def _turn(self, branch: Branch) -> float | None:
        """The full circle in the units of a stored longitude or direction."""
        channel = branch.channels[0]
        if isinstance(channel, DerivedChannel) or channel.variable not in self.archive.variables:
            return None
        attrs = self.archive.variables[channel.variable].attrs
        is_longitude = is_geographic(channel.variable, attrs, "longitude")
        if not (is_longitude or _mentions(attrs, _DIRECTION_ATTRIBUTES)):
            return None
        return math.tau if is_in_radians(attrs) else 360.0

    def _pointwise(self, channel: Channel) -> tuple[str | None, bool, float | None]:
        transform, fill = (self.options.of(option, channel) for option in ("transform", "fill"))
        return transform, self.options.statistics[channel] is not None, fill

    def finished(self, branches: Sequence[Branch], *, normalized: bool = True) -> Source:
        """The values as they are served, or else as they are before `normalize` and `fill`."""
        statistics, sources = self.options.statistics, []

        def key(branch: Branch) -> tuple[Any, ...]:
            transform, is_scaled, fill = self._pointwise(branch.channels[0])
            is_narrow = branch.source.dtype == "f4" or all(
                suits_float32(transform, statistics[channel]) for channel in branch.channels
            )
            # Packed totals are rounded, so a dry hour's amount may lie a little below zero.
            is_clipped = (
                transform in ("sqrt", "log")
                and isinstance(branch.source, Reduce)
                and holds_totals(self.archive, branch.channels[0].variable)
            )
            fill = fill if normalized else None
            turn = self._turn(branch) if self.factor > 1 else None
            return transform, is_scaled and normalized, fill, is_narrow, is_clipped, turn

        for treatment, group in itertools.groupby(branches, key):
            transform, is_scaled, fill, is_narrow, is_clipped, turn = treatment
            alike = list(group)
            source = self.physical(alike)
            if self.factor > 1:
                source = Coarsen(source, self.factor, turn)
            if is_clipped:
                source = Derive(_NOT_NEGATIVE, {"amount": source})
            if transform or is_scaled or fill is not None:
                pairs = [
                    pair for b in alike for c in b.channels if is_scaled and (pair := statistics[c])
                ]
                dtype = np.dtype("f4") if is_narrow and normalized else source.dtype
                source = Pointwise(source, transform, pairs, fill, dtype)
            sources.append(source)
        return stack(sources)


def _boxes(channels: Sequence[Channel]) -> Iterator[tuple[Sequence[Channel], dict[str, Span]]]:
    """All the channels of a variable at once if they fill a box in order, or else one by one."""
    ends = zip(channels[0].place, channels[-1].place, strict=True)
    box = {dim: (start, last + 1) for (dim, start), (_, last) in ends}
    filled = itertools.product(*([(dim, at) for at in range(*span)] for dim, span in box.items()))
    if list(filled) == [channel.place for channel in channels]:
        yield channels, box
    else:
        for channel in channels:
            yield from _boxes([channel])


def _has_classes(archive: Archive, name: str) -> bool:
    """Whether a mean of its numbers means nothing: flags, classes, and opposite directions."""
    attrs = archive.variables[name].attrs
    return bool(
        attrs.keys() & {"flag_values", "flag_masks", "flag_meanings"}
        or archive.dtype(name).kind == "b"
        or _mentions(attrs, _CLASS_ATTRIBUTES)
        or _mentions(attrs, _DIRECTION_ATTRIBUTES)
    )


def _mentions(attrs: Attrs, patterns: Mapping[str, str]) -> bool:
    return any(
        re.search(words, str(attrs.get(key)).strip(), re.IGNORECASE)
        for key, words in patterns.items()
    )
