"""Regions, which may reach across the seam of a global grid, and the floats to compute in."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from vstore.read.archive import Archive, Region, Span
from vstore.read.geography import located_grid

type Spans = Mapping[str, Span]


def spans_of(archive: Archive, names: Sequence[str], region: Region | None) -> dict[str, Span]:
    """A checked region. Along the seam's dimension, `slice(-2, 3)` is two cells and then three."""
    if not isinstance(region, Mapping):
        return archive.spans(names, region)
    crossing = {
        dim: (int(part.start), int(part.stop))
        for dim, part in region.items()
        if _crosses_seam(archive, names, dim, part)
    }
    return (
        archive.spans(names, {d: part for d, part in region.items() if d not in crossing})
        | crossing
    )


def _crosses_seam(archive: Archive, names: Sequence[str], dim: str, part: object) -> bool:
    if not isinstance(part, slice) or part.step not in (None, 1):
        return False
    if not all(isinstance(end, int | np.integer) for end in (part.start, part.stop)):
        return False
    name = next((name for name in names if dim in archive.variables[name].dims), None)
    if name is None or not part.start < 0 < part.stop:
        return False
    grid = located_grid(archive, name)
    return grid is not None and grid.seam == dim and part.stop - part.start < grid.sizes[dim]


def unwrapped(archive: Archive, names: Iterable[str], spans: Spans) -> dict[str, Span]:
    """Plain spans of the same lengths, for estimating costs."""
    whole = archive.spans(names, None)
    return {d: spans[d] if spans[d][0] >= 0 else (0, spans[d][1] - spans[d][0]) for d in whole}


def working_dtype(archive: Archive, name: str, served: np.dtype[Any]) -> np.dtype[Any]:
    """The floats to compute in before a variable is served."""
    entries = archive.snapshot.catalog.entries(archive.variables[name])
    is_short = all(np.dtype(entry.layout.dtype).itemsize <= 2 for entry in entries)
    # Short integers lose nothing in the float32 that the reader was told to unpack to.
    own = archive.served_dtype(name) if is_short else archive.dtype(name)
    return np.result_type(own, served, "f4")
