"""Sparse weights for a box of the target, and applying them to values that may be missing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import sparse

from vstore.schema.values import Array

_NEGLIGIBLE = 1e-7
_LEAST_WEIGHT = 0.5 - 1e-5


@dataclass(frozen=True, eq=False)
class Block:
    """The weights of some target cells. Each row adds up to 1.

    The last column holds the weight of what lies beyond the source, which counts as missing.
    """

    matrix: sparse.csr_array
    sources: Array
    """The source cell of each other column."""

    @classmethod
    def of(cls, shares: sparse.csr_array) -> Self:
        """From the weights of all source cells, which fall short of 1 at the source's rim."""
        shares.data[shares.data < _NEGLIGIBLE] = 0
        shares.eliminate_zeros()
        sources, columns = np.unique(shares.indices, return_inverse=True)
        shape, totals = (shares.shape[0], len(sources)), shares.sum(axis=1)
        # Cells with curved sides do not fit together exactly.
        lacking = np.where(totals < 0.999, 1 - totals, 0)
        own = sparse.csr_array((shares.data, columns, shares.indptr), shape)
        joined = sparse.hstack([own, sparse.csr_array(lacking[:, None])], "csr")
        data = joined.data / np.repeat(totals + lacking, np.diff(joined.indptr))
        arrays = data.astype("f4"), joined.indices.astype("i4"), joined.indptr.astype("i4")
        return cls(sparse.csr_array(arrays, joined.shape), sources)

    @property
    def nbytes(self) -> int:
        return 8 * (self.matrix.nnz + len(self.sources)) + self.matrix.indptr.nbytes


@dataclass(frozen=True, eq=False)
class Piece:
    """The rows of a block that fill one part of a box."""

    place: tuple[Any, ...]
    """Indexes the output."""
    matrix: sparse.csr_array
    columns: Array
    """Those of its columns that have a weight and a source cell."""
    sources: Array
    is_covered: bool

    @classmethod
    def of(cls, block: Block, rows: Array, place: tuple[slice, ...]) -> Self:
        matrix = block.matrix if len(rows) == block.matrix.shape[0] else block.matrix[rows]
        is_used = np.ones(matrix.shape[0], "f4") @ matrix > 0
        columns = np.flatnonzero(is_used[:-1])
        return cls((..., *place), matrix, columns, block.sources[columns], not is_used[-1])

    def applied(self, values: Array) -> Array:
        """From (source, field) to (target, field)."""
        is_missing = np.isnan(values)
        cells = np.zeros((self.matrix.shape[1], values.shape[1]), values.dtype)
        if self.is_covered and not is_missing.any():
            cells[self.columns] = values
            return np.asarray(self.matrix @ cells)
        cells[self.columns] = np.where(is_missing, 0, values)
        if (is_missing == is_missing[:, :1]).all():
            is_missing = is_missing[:, :1]
        has_value = np.zeros((len(cells), is_missing.shape[1]), "f4")
        has_value[self.columns] = ~is_missing
        weight = self.matrix @ has_value
        return np.asarray(self.matrix @ cells / np.where(weight < _LEAST_WEIGHT, np.nan, weight))


class Weights:
    """Takes values to one box of the target.

    `starts` and `shape` are the smallest box of the source that it needs, which may wrap round.
    """

    def __init__(self, pieces: Sequence[Piece], source_shape: tuple[int, ...]) -> None:
        self._pieces, self._source_shape = pieces, source_shape
        sources = np.concatenate([piece.sources for piece in pieces])
        self._index = np.unravel_index(sources, source_shape) if source_shape else ()
        spans = [
            shortest_span(index, size)
            for index, size in zip(self._index, source_shape, strict=True)
        ]
        self.starts = tuple(start for start, _ in spans)
        self.shape = tuple(length for _, length in spans)

    def apply(self, values: Array, out: Array, starts: Sequence[int] | Array | None = None) -> None:
        """Fill `out` from `values`, which end in a box of the source that begins at `starts`.

        A cell is NaN where less than half of its weight has a value.
        """
        split = values.ndim - len(self._source_shape)
        leading, box = values.shape[:split], values.shape[split:]
        flat = np.zeros(sum(len(piece.sources) for piece in self._pieces), np.int64)
        corner = self.starts if starts is None else starts
        for index, start, size, length in zip(
            self._index, corner, self._source_shape, box, strict=True
        ):
            flat = flat * length + (index - start) % size
        cells, at = values.reshape(math.prod(leading), -1).take(flat, axis=1).T, 0
        for piece in self._pieces:
            part = out[piece.place]
            part[...] = piece.applied(cells[at : at + len(piece.sources)]).T.reshape(part.shape)
            at += len(piece.sources)


def shortest_span(indices: Array, size: int) -> tuple[int, int]:
    """The start and length of the shortest stretch, which may wrap round, that holds them all."""
    if not len(indices):
        return 0, 1
    low, high = int(indices.min()), int(indices.max())
    if 2 * (high - low) < size:
        return low, high - low + 1
    held = np.flatnonzero(np.bincount(indices))
    gaps = np.diff(held, prepend=high - size)
    return int(held[gaps.argmax()]), size - int(gaps.max()) + 1
