"""Hashing arrays of integers, element by element."""

import numpy as np

from vstore.schema.values import Array

GOLDEN = 0x9E3779B97F4A7C15
"""The odd number by which SplitMix64 counts."""


def mixed(numbers: Array) -> Array:
    """The finaliser of SplitMix64, a bijection of uint64 in which every bit changes every other."""
    numbers = (numbers ^ (numbers >> 30)) * 0xBF58476D1CE4E5B9
    numbers = (numbers ^ (numbers >> 27)) * 0x94D049BB133111EB
    return np.asarray(numbers ^ (numbers >> 31))


def distinct_rows(rows: Array, known: dict[bytes, int]) -> Array:
    """A number for each row of a matrix, equal for equal rows. `known` gains the new rows."""
    rows = np.ascontiguousarray(rows)
    texts = rows.view(f"V{rows.shape[1] * rows.itemsize}")[:, 0].tolist()
    return np.array([known.setdefault(text, len(known)) for text in texts], np.int64)
