"""The records that `vstore stats` writes, and the arithmetic that joins them."""

import numpy as np
from msgspec import Struct

from vstore.schema.catalog import Catalog, Variable
from vstore.schema.values import Array, Floats, lineage

COUNT, MEAN, SQUARES, LEAST, GREATEST = range(5)
"""The last axis of an array of moments. `SQUARES` sums squared distances from the mean."""

_TILES_A_SIDE = 20
_LEVEL_NAMES = {"level", "lev", "plev", "depth", "height", "pressure_level", "isobaricinhpa"}
_PRESSURE_UNITS = {"Pa", "hPa", "mbar", "millibar", "millibars"}


class BlockStats(Struct, frozen=True):
    """For a run of steps from one file: moments by step and level, and coarse tiles by step."""

    moments: Floats
    missing: Floats | None = None
    """The number of cells of a tile without a value, averaged over levels."""
    amounts: Floats | None = None
    """The sum of a tile's positive values, averaged over levels."""


class BlockEntry(Struct, frozen=True, array_like=True):
    slot: int
    total: Floats


class StatsIndex(Struct, frozen=True):
    """Blocks are filed under the signature of their source data, so a stale one is never found."""

    blocks: dict[int, BlockEntry] = {}
    slots: dict[int, int] = {}


def level_axes(catalog: Catalog, group: str, variable: Variable) -> tuple[int, ...]:
    """The dimensions that count as levels: vertical ones, and any others ahead of the last two."""

    def is_vertical(dim: str) -> bool:
        known = (catalog.groups[path].variables for path in lineage(group))
        attrs = next((variables[dim].attrs for variables in known if dim in variables), {})
        marked = attrs.get("axis") == "Z" or "positive" in attrs
        return marked or dim.lower() in _LEVEL_NAMES or str(attrs.get("units")) in _PRESSURE_UNITS

    vertical = [axis for axis, dim in enumerate(variable.dims) if is_vertical(dim)]
    others = [axis for axis in range(len(variable.dims)) if axis not in vertical]
    return tuple(sorted(vertical + others[:-2]))


def tile_size(shape: tuple[int, ...]) -> int:
    """The side of a tile: the least power of two that keeps the tiles few."""
    return 1 << (-(-max(shape[-2:]) // _TILES_A_SIDE) - 1).bit_length()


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
