"""The summaries of single fields: from the store where it has them, and else from their values."""

from collections.abc import Callable
from functools import partial

import numpy as np
from imagecodecs import zstd_decode, zstd_encode

from vstore.read.plan import Request
from vstore.schema.values import Array
from vstore.stats.cache import Recent
from vstore.stats.fields import Fields
from vstore.stats.moments import GREATEST, LEAST
from vstore.stats.stored import RELEASED, is_summarised, stored_summaries
from vstore.stats.summaries import ColumnName, Summaries, weighted_sums
from vstore.stats.tiling import TileGrid

type ValidRange = tuple[float, float]

_READ_CELLS = 1 << 24
_MEASURED_FIELDS = 1 << 14
_COUNTED_MASKS = 1 << 11
_UNPACKED_CELLS = 1 << 26
_TYPES = {"mask_ids": "u8", "amounts": "f4", "wet": "u8", "missing": "i8", "masks": "u1"}


class FieldSummaries:
    """Summarises any fields by reading them. Fields are numbers, whose meaning is up to `read`.

    `read` gives (field, *grid), with NaN for what is missing. Each method takes a flat array of
    fields and gives a row for each.
    """

    has_masks = True
    """Whether masks come at no more cost than their ids."""

    def __init__(self, tiling: TileGrid, read: Callable[[Array], Array]) -> None:
        self.tiling, self._read = tiling, read
        self._measured = Recent[int, dict[str, bytes]](_MEASURED_FIELDS)
        self._missing = Recent[int, Array](_COUNTED_MASKS)
        self._masks = Recent[int, Array](min(_UNPACKED_CELLS // tiling.cells, _MEASURED_FIELDS))

    def mask_ids(self, fields: Array) -> Array:
        """Fields with equal ids lack the same cells."""
        return self._column("mask_ids", fields)

    def missing(self, fields: Array) -> Array:
        """The number of missing cells in each tile."""
        return self._column("missing", fields)

    def missing_by_mask(self, fields: Array, ids: Array) -> Array:
        """Like `missing`, for distinct `mask_ids`. Masks recur, so a few are kept."""
        if not 0 < len(ids) <= _COUNTED_MASKS // 4:
            return self.missing(fields)
        return np.stack(self._missing.get(ids.tolist(), lambda own: [*self.missing(fields[own])]))

    def amounts(self, fields: Array) -> Array:
        """The sum of the positive values in each tile."""
        return self._column("amounts", fields)

    def sums(self, fields: Array, weights: Array, *, is_rough: bool) -> Array:
        """Of the amounts times a weight for each tile. A rough sum is 0 only if the true one is."""
        return np.asarray(np.vecdot(self.amounts(fields).reshape(len(fields), -1), weights))

    def wet(self, fields: Array) -> Array:
        """For each tile, the bits of the patches that have positive values."""
        if self.tiling.tile == 1:
            return (self.amounts(fields) > 0).astype("u8")
        return self._column("wet", fields)

    def masks(self, fields: Array, ids: Array) -> list[Array]:
        """True for each missing cell. `ids` are the fields' `mask_ids`."""
        tiling = self.tiling
        if tiling.tile == 1:
            return list(self.missing(fields) > 0)

        def unpack(places: list[int]) -> list[Array]:
            rows = self._column("masks", fields[places])
            cells = (np.unpackbits(row, count=tiling.cells) for row in rows)
            return [own.view(bool).reshape(tiling.shape) for own in cells]

        return self._masks.get(ids.tolist(), unpack)

    def _empty(self, name: ColumnName, count: int) -> Array:
        shapes = {"mask_ids": (), "masks": (-(-self.tiling.cells // 8),)}
        return np.zeros((count, *shapes.get(name, self.tiling.tiles)), _TYPES[name])

    def _column(self, name: ColumnName, fields: Array) -> Array:
        out, length = self._empty(name, len(fields)), max(1, _READ_CELLS // self.tiling.cells)
        for at in range(0, len(fields), length):
            own = fields[at : at + length]
            rows = self._measured.get(own.tolist(), partial(self._measure, own))
            texts = (zstd_decode(row[name]) if name == "masks" else row[name] for row in rows)
            out[at : at + length].flat = np.frombuffer(b"".join(texts), out.dtype)
        return out

    def _measure(self, fields: Array, places: list[int]) -> list[dict[str, bytes]]:
        summaries = Summaries.of(self._read(fields[places]), self.tiling)
        masks = [bytes(zstd_encode(mask, level=1)) for mask in summaries.by_mask["masks"]]
        rows = [{"masks": masks[row]} for row in summaries.mask_rows.tolist()]
        for name in ("mask_ids", "amounts", "wet", "missing"):
            for row, own in zip(rows, summaries.column(name).astype(_TYPES[name]), strict=True):
                row[name] = own.tobytes()
        return rows


class _StoredFields(FieldSummaries):
    """Reads only the fields in which `valid` masks something, and what releases did not store."""

    def __init__(self, fields: Fields, valid: ValidRange | None) -> None:
        self._stored, self._valid = stored_summaries(fields.archive, fields.name), valid
        super().__init__(self._stored.tiling, partial(_read_fields, fields, valid))
        self.has_masks = not (self._stored.block_of == RELEASED).any()

    def _is_usable(self, moments: Array) -> Array:
        low, high = self._valid or (-np.inf, np.inf)
        return np.asarray(~((moments[..., LEAST] < low) | (moments[..., GREATEST] > high)))

    def _locate(self, fields: Array) -> tuple[Array, Array, Array]:
        """The block and the row of each field, and the places of those whose summaries count."""
        stored = self._stored
        blocks, rows = stored.locate(fields)
        stored.require(blocks)
        known = np.flatnonzero(blocks >= 0)
        if self._valid and len(known):
            known = known[self._is_usable(stored.column("moments", blocks[known], rows[known]))]
        return blocks, rows, known

    def sums(self, fields: Array, weights: Array, *, is_rough: bool) -> Array:
        blocks, rows, known = self._locate(fields)
        sums, is_left = np.zeros(len(fields)), np.ones(len(fields), bool)
        if is_rough and len(known):
            amounts = self._stored.column("rounded", blocks[known], rows[known])
            sums[known], is_left[known] = weighted_sums(amounts, weights), False
        if is_left.any():
            sums[is_left] = super().sums(fields[is_left], weights, is_rough=False)
        return sums

    def _column(self, name: ColumnName, fields: Array) -> Array:
        stored, (blocks, rows, known) = self._stored, self._locate(fields)
        if 0 < len(known) == len(fields):
            return stored.column(name, blocks, rows)
        out, is_left = self._empty(name, len(fields)), np.ones(len(fields), bool)
        if len(known):
            out[known], is_left[known] = stored.column(name, blocks[known], rows[known]), False
        if name not in ("masks", "wet") and len(old := np.flatnonzero(blocks == RELEASED)):
            found = self._empty(name, len(old))
            is_left[old] = ~stored.released.fill(name, fields[old], found, self._is_usable)
            out[old] = found
        out[is_left] = super()._column(name, fields[is_left])
        return out


def _read_fields(fields: Fields, valid: ValidRange | None, own: Array) -> Array:
    """As (field, *grid), with NaN for values outside `valid`."""
    archive, dims, grid = fields.archive, fields.variable.dims, fields.grid
    steps, layers = np.divmod(own, fields.layers)
    starts = np.zeros((len(own), len(dims)), np.int64)
    for dim in fields.layer_dims:
        starts[:, dims.index(dim)] = layers // fields.stride(dim) % fields.sizes[dim]
    shape = tuple(fields.sizes[dim] if dim in grid else 1 for dim in dims)
    values = np.empty((len(own), *shape), np.promote_types(archive.dtype(fields.name), "f4"))
    archive.fill([Request(fields.name, steps, starts, shape)], [values])
    if valid:
        with np.errstate(over="ignore"):
            values[(values < valid[0]) | (values > valid[1])] = np.nan
    return values.reshape(len(own), *fields.shape_of(grid))


def field_summaries(fields: Fields, valid: ValidRange | None) -> FieldSummaries:
    """Of a variable, by the numbers that `fields` gives."""
    archive, name = fields.archive, fields.name

    def make() -> FieldSummaries:
        if is_summarised(archive, name) and fields.grid == fields.dimensions.grid:
            return _StoredFields(fields, valid)
        tiling = TileGrid.of(fields.shape_of(fields.grid))
        return FieldSummaries(tiling, partial(_read_fields, fields, valid))

    return archive.cached(("field summaries", name, fields.grid, valid), make)
