"""Places as unit vectors, which have no seam and no poles. Distances are chords."""

import numpy as np

from vstore.schema.values import Array

SAME_DEGREES = 5e-5
"""A float32 coordinate may lie this far from the number that it stands for."""
SAME_DISTANCE = float(np.radians(SAME_DEGREES))


def dot(first: Array, second: Array) -> Array:
    return np.asarray(np.einsum("...i,...i->...", first, second))


def length(vectors: Array) -> Array:
    return np.asarray(np.sqrt(dot(vectors, vectors)))


def normalized(vectors: Array) -> Array:
    return np.asarray(vectors / length(vectors)[..., None])


def tangents(centres: Array) -> Array:
    """Two directions along the sphere at each of (n, 3) places, as (n, 3, 2)."""
    first = normalized(np.cross(np.eye(3)[np.abs(centres).argmin(axis=1)], centres))
    return np.stack([first, np.cross(centres, first)], axis=-1)


def flattened(places: Array, centres: Array, axes: Array) -> Array:
    """Project (n, k, 3) places to the planes at n centres so that areas stay true (Lambert)."""
    scale = np.sqrt(2 / np.maximum(1 + dot(places, centres[:, None]), 1e-12))
    return np.asarray(places @ axes * scale[..., None])
