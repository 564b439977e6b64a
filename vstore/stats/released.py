"""The summaries that releases wrote into stores of formats 1 and 2.

They follow the files, and have moments and coarse tiles but neither masks nor patches.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
from msgspec import Struct

from vstore.schema.catalog import STATS, Catalog, Variable
from vstore.schema.dimensions import dimensions_of, visible_variables
from vstore.schema.values import Array, Floats, signature
from vstore.stats.cache import Recent
from vstore.stats.fields import Fields
from vstore.stats.hashing import mixed
from vstore.stats.summaries import COMPLETE
from vstore.stats.tiling import TILES_A_SIDE, TileGrid, tile_size

# The first summaries knew levels by these marks alone.
_FIRST_LEVEL_NAMES = {"level", "lev", "plev", "depth", "height", "pressure_level", "isobaricinhpa"}
_FIRST_PRESSURE_UNITS = {"Pa", "hPa", "mbar", "millibar", "millibars"}
_CACHED_STEPS = 1 << 13


class _Record(Struct, frozen=True):
    """For steps of the same source data: moments by step and level, and coarse tiles by step."""

    moments: Floats
    missing: Floats | None = None
    amounts: Floats | None = None
    is_layered: bool = False
    """Whether tiles are (step, *dimensions off the grid, *grid), with a length of 1 where they are
    alike or, for amounts, averaged. If not, they are the mean over all but the last two."""


def _first_levels(catalog: Catalog, group: str, variable: Variable) -> tuple[str, ...]:
    known = visible_variables(catalog, group)

    def is_vertical(dim: str) -> bool:
        attrs = known[dim].attrs if dim in known else {}
        is_marked = attrs.get("axis") == "Z" or "positive" in attrs
        is_pressure = str(attrs.get("units")) in _FIRST_PRESSURE_UNITS
        return is_marked or is_pressure or dim.lower() in _FIRST_LEVEL_NAMES

    plane = [dim for dim in variable.dims if not is_vertical(dim)][-2:]
    return tuple(dim for dim in variable.dims if dim not in plane)


def _filed_lines(fields: Fields) -> Array:
    """Lines of start, count and the key of those steps in `StatsIndex.released`.

    The key is the signature of their source data. Where the first summaries took other dimensions
    for the levels, it has the levels mixed in, so that those summaries are not found.
    """
    snapshot, group, variable = fields.archive.snapshot, fields.archive.group, fields.variable
    catalog, lines = snapshot.catalog, snapshot.origins(group, fields.name, former=True)
    levels = dimensions_of(catalog, group, variable).levels
    if levels != _first_levels(catalog, group, variable):
        lines[:, 2] ^= signature(levels)
    return lines


class ReleasedSummaries:
    """Those of one variable that still describe its data."""

    def __init__(self, fields: Fields, entries: Mapping[int, tuple[int, Floats]]) -> None:
        self._fields, self._entries = fields, entries
        lines = np.zeros((0, 3), np.int64)
        if entries:
            lines = _filed_lines(fields)
            lines = lines[[key in entries for key in lines[:, 2].tolist()]]
        self._starts, self._counts, self.keys = lines.T
        shape = fields.shape_of(fields.grid)
        self.tiling = TileGrid(shape, tile_size(shape, TILES_A_SIDE))

    def _lines_of(self, steps: Array) -> Array:
        return np.searchsorted(self._starts, steps, "right") - 1

    def covers(self, steps: Array) -> Array:
        stops = np.append(self._starts + self._counts, 0)
        return np.asarray(steps < stops[self._lines_of(steps)])

    @cached_property
    def _cache(self) -> Recent[int, dict[str, Array]]:
        return Recent(_CACHED_STEPS // (int(self._counts.max()) * self._fields.layers))

    def _columns(self, line: int) -> dict[str, Array]:
        return self._cache.get([line], lambda _: [self._load(line)])[0]

    def _load(self, line: int) -> dict[str, Array]:
        """The tiles are left out if they are not those of single fields on the variable's grid."""
        fields, slot = self._fields, self._entries[int(self.keys[line])][0]
        record = fields.archive.snapshot.record(STATS, slot, _Record)
        columns, dims = {"moments": record.moments.unpack()}, fields.variable.dims
        is_plain = fields.layers == 1 and len(fields.grid) == 2 and dims[-2:] == fields.grid
        if record.missing and record.amounts and (record.is_layered or is_plain):
            off_grid = [dim for dim in dims if dim not in fields.grid]
            for name, packed in (("missing", record.missing), ("amounts", record.amounts)):
                tiles = packed.unpack()
                if not record.is_layered:
                    tiles = np.expand_dims(tiles, tuple(range(1, 1 + len(off_grid))))
                axes = [off_grid.index(dim) + 1 for dim in fields.layer_dims]
                tiles = np.moveaxis(tiles, axes, range(1, len(axes) + 1))
                shape = (len(tiles), *fields.layer_shape, *self.tiling.tiles)
                columns[name] = np.broadcast_to(tiles, shape)
        return columns

    def _by_line(self, steps: Array) -> Iterator[tuple[int, Array, Array]]:
        """Each line, the places in `steps` that it covers, and their offsets within it."""
        lines = self._lines_of(steps)
        order = np.argsort(lines, kind="stable")
        for places in np.split(order, np.flatnonzero(np.diff(lines[order])) + 1):
            if len(places):
                line = int(lines[places[0]])
                yield line, places, steps[places] - self._starts[line]

    def moments(self, steps: Array) -> Iterator[Array]:
        """Parts of (any, level, moment) that make up some distinct steps."""
        for line, _, offsets in self._by_line(steps):
            if len(offsets) == self._counts[line]:
                yield self._entries[int(self.keys[line])][1].unpack()[None]
            else:
                yield self._columns(line)["moments"][offsets]

    def fill(
        self, name: str, fields: Array, out: Array, is_usable: Callable[[Array], Array]
    ) -> Array:
        """Fill in `mask_ids`, `missing` or `amounts`, and say for which fields that was possible.

        `is_usable` tells by the moments of a field whether its summary may stand for it.
        """
        steps, layers = np.divmod(fields, self._fields.layers)
        is_known = np.zeros(len(fields), bool)
        for line, places, offsets in self._by_line(steps):
            columns, shape = self._columns(line), self._fields.layer_shape
            if "missing" not in columns:
                continue
            is_known[places] = is_usable(columns["moments"][offsets]).all(axis=1)
            index: Sequence[Array] = np.unravel_index(layers[places], shape) if shape else ()
            found = columns["amounts" if name == "amounts" else "missing"][offsets, *index]
            if name == "mask_ids":
                # Equal counts do not make equal masks, so each field has an id of its own.
                is_complete = ~found.reshape(len(found), -1).any(axis=1)
                found = np.where(is_complete, COMPLETE, mixed(fields[places].astype("u8") + 1))
            out[places] = found
        return is_known
