"""The records that `vstore stats` writes, and the arithmetic that joins them."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from vstore.schema.catalog import Catalog, Variable
from vstore.schema.dimensions import dimensions_of, visible_variables
from vstore.schema.values import Array, Floats, signature

COUNT, MEAN, SQUARES, LEAST, GREATEST = range(5)
"""The last axis of an array of moments. `SQUARES` sums squared distances from the mean."""

_TILES_A_SIDE = 20
_CELLS_AT_ONCE = 1 << 17
"""Float64 copies of a whole large field would be slow, and several times its size."""
# The first summaries knew levels by these marks alone.
_FIRST_LEVEL_NAMES = {"level", "lev", "plev", "depth", "height", "pressure_level", "isobaricinhpa"}
_FIRST_PRESSURE_UNITS = {"Pa", "hPa", "mbar", "millibar", "millibars"}


class BlockStats(Struct, frozen=True):
    """For steps of the same source data: moments by step and level, and coarse tiles by step."""

    moments: Floats
    missing: Floats | None = None
    """The number of cells of a tile without a value."""
    amounts: Floats | None = None
    """The sum of a tile's positive values."""
    is_layered: bool = False
    """Whether tiles are (step, *dimensions off the grid, *grid), with a length of 1 where they are
    alike or, for amounts, averaged. If not, they are the mean over all but the last two."""


class BlockEntry(Struct, frozen=True, array_like=True):
    slot: int
    total: Floats


class StatsIndex(Struct, frozen=True):
    """Blocks are filed under the signature of their source data, so a stale one is never found."""

    blocks: dict[int, BlockEntry] = {}
    slots: dict[int, int] = {}


def _first_levels(catalog: Catalog, group: str, variable: Variable) -> tuple[str, ...]:
    known = visible_variables(catalog, group)

    def is_vertical(dim: str) -> bool:
        attrs = known[dim].attrs if dim in known else {}
        is_marked = attrs.get("axis") == "Z" or "positive" in attrs
        is_pressure = str(attrs.get("units")) in _FIRST_PRESSURE_UNITS
        return is_marked or is_pressure or dim.lower() in _FIRST_LEVEL_NAMES

    plane = [dim for dim in variable.dims if not is_vertical(dim)][-2:]
    return tuple(dim for dim in variable.dims if dim not in plane)


def filed_blocks(catalog: Catalog, group: str, variable: Variable) -> Array:
    """Lines of start, count and the key of those steps in `StatsIndex.blocks`.

    The key is the signature of their source data. Where the first summaries took other dimensions
    for the levels, it has the levels mixed in, so that those summaries are not found.
    """
    assert variable.origins is not None
    lines, levels = variable.origins.unpack(), dimensions_of(catalog, group, variable).levels
    if levels != _first_levels(catalog, group, variable):
        lines[:, 2] ^= signature(levels)
    return lines


def tile_size(grid: Sequence[int]) -> int:
    """The side of a tile: the least power of two that keeps the tiles few."""
    return 1 << (-(-max(grid, default=1) // _TILES_A_SIDE) - 1).bit_length()


def tiles_of(values: Array, rank: int) -> tuple[Array, Array]:
    """Missing cells and amounts by tile, for a grid that is the last `rank` dimensions."""
    first = values.ndim - rank
    size, valid = tile_size(values.shape[first:]), np.isfinite(values)

    def summed(cells: Array) -> Array:
        for axis in reversed(range(first, values.ndim)):
            cells = np.add.reduceat(cells, np.arange(0, cells.shape[axis], size), axis, dtype="f4")
        return cells.astype("f4", copy=False)

    return summed(~valid), summed(np.where(valid & (values > 0), values, 0))


def moments_of(values: Array) -> Array:
    """From (..., cell) to (..., moment), in float64."""
    if values.shape[-1] > _CELLS_AT_ONCE:
        cuts = range(_CELLS_AT_ONCE, values.shape[-1], _CELLS_AT_ONCE)
        return joined(np.stack([moments_of(part) for part in np.split(values, cuts, axis=-1)]))
    valid = np.isfinite(values)
    count = valid.sum(axis=-1)
    blanked = np.where(valid, values, np.nan).astype("f8", copy=False)
    least, greatest = np.fmin.reduce(blanked, axis=-1), np.fmax.reduce(blanked, axis=-1)
    with np.errstate(invalid="ignore"):
        mean = np.clip(blanked.sum(axis=-1, where=valid) / count, least, greatest)
    blanked -= mean[..., None]
    squares = np.square(blanked, out=blanked).sum(axis=-1, where=valid)
    return np.stack([count, mean, squares, least, greatest], axis=-1)


def joined(moments: Array) -> Array:
    """Join moments along the first axis, without the cancellation of a plain sum of squares."""
    counts = moments[..., COUNT]
    count = counts.sum(axis=0)
    means = np.where(counts > 0, moments[..., MEAN], 0)
    least = np.fmin.reduce(moments[..., LEAST], axis=0, initial=np.nan)
    greatest = np.fmax.reduce(moments[..., GREATEST], axis=0, initial=np.nan)
    with np.errstate(invalid="ignore", divide="ignore"):
        # Rounding must not give a constant field a spread.
        mean = np.clip((counts * means).sum(axis=0) / count, least, greatest)
    spread = np.where(counts > 0, moments[..., SQUARES] + counts * (means - mean) ** 2, 0)
    return np.stack([count, mean, spread.sum(axis=0), least, greatest], axis=-1)
