"""How much of each target cell the source cells cover."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from vstore.regrid import sphere
from vstore.regrid.cells import Cells
from vstore.regrid.rows import Rectilinear, Rows
from vstore.schema.values import Array

_SOURCES_AT_ONCE = 1 << 18
_PAIRS_AT_ONCE = 1 << 12
_BOXES_AT_ONCE = 1 << 10


def _radii(outlines: Array, centres: Array) -> Array:
    return np.asarray(sphere.length(outlines - centres[:, None]).max(axis=1))


def _signed_areas(polygons: Array) -> Array:
    x, y = polygons[..., 0], polygons[..., 1]
    return np.asarray((x * np.roll(y, -1, 1) - y * np.roll(x, -1, 1)).sum(axis=1) / 2)


def cell_areas(grid: Cells, cells: Array) -> Array:
    centres = grid.centres(cells)
    flat = sphere.flattened(grid.outlines(cells), centres, sphere.tangents(centres))
    return np.asarray(abs(_signed_areas(flat)))


def largest_radius(grid: Cells, cells: Array) -> float:
    return float(np.nanmax(_radii(grid.outlines(cells), grid.centres(cells)), initial=0))


def area_shares(source: Cells, target: Cells, cells: Array, reach: float) -> sparse.csr_array:
    """As (target cell, source cell). No source cell has a radius of more than `reach`."""
    if isinstance(source, Rectilinear) and isinstance(target, Rows):
        parts = np.array_split(cells, -(-len(cells) // _BOXES_AT_ONCE))
        return sparse.vstack([source.shares(*target.bounds(part)) for part in parts], "csr")
    outlines, centres = target.outlines(cells), target.centres(cells)
    whole = np.flatnonzero(np.isfinite(outlines).all(axis=(1, 2)))
    found = [(np.zeros(0), np.zeros(0, np.int64), np.zeros(0, np.int64))]
    for own, sources in _clusters(source, whole, centres, _radii(outlines, centres) + reach):
        for shares, rows, columns in _shares(source, sources, outlines[own], centres[own]):
            found.append((shares, own[rows], sources[columns]))
    shares, rows, columns = map(np.concatenate, zip(*found, strict=True))
    return sparse.csr_array((shares, (rows, columns)), (len(cells), math.prod(source.shape)))


def _clusters(
    source: Cells, own: Array, centres: Array, reach: Array
) -> Iterator[tuple[Array, Array]]:
    """Target cells that lie together, with the source cells near them, in bounded numbers."""
    if not len(own):
        return
    places = centres[own]
    middle = places[sphere.length(places - places.mean(axis=0)).argmin()]
    sources = source.near(middle, float((sphere.length(places - middle) + reach[own]).max()))
    if len(sources) > _SOURCES_AT_ONCE and len(own) > 1:
        order = places[:, np.ptp(places, axis=0).argmax()].argsort()
        for half in np.array_split(own[order], 2):
            yield from _clusters(source, half, centres, reach)
    elif len(sources):
        # Outlines cost more than this search, which drops the cells that only the cap held.
        limit = float(reach[own].max())
        distances, _ = KDTree(places).query(source.centres(sources), distance_upper_bound=limit)
        if (is_near := np.isfinite(distances)).any():
            yield own, sources[is_near]


def _pairs(centres: Array, radii: Array, others: Array, other_radii: Array) -> tuple[Array, Array]:
    """At least the pairs of circles that meet. Those of like size are searched together."""
    octaves = np.ceil(np.log2(np.where(other_radii > 0, other_radii, np.nan)))
    rows, columns = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
    for octave in np.unique(octaves[np.isfinite(octaves)]):
        own = np.flatnonzero(octaves == octave)
        tree = KDTree(others[own], 32, balanced_tree=False, compact_nodes=False)
        lists = tree.query_ball_point(centres, radii + other_radii[own].max(), return_sorted=False)
        rows.append(np.repeat(np.arange(len(centres)), [*map(len, lists)]))
        columns.append(own[np.fromiter(itertools.chain.from_iterable(lists), np.int64)])
    return np.concatenate(rows), np.concatenate(columns)


def _shares(
    source: Cells, sources: Array, outlines: Array, centres: Array
) -> Iterator[tuple[Array, Array, Array]]:
    """Shares with their rows and columns. Only cells that an edge cuts are clipped."""
    axes = sphere.tangents(centres)
    polygons = sphere.flattened(outlines, centres, axes)
    areas = _signed_areas(polygons)
    sides = np.roll(polygons, -1, axis=1) - polygons
    inward = sides[..., ::-1] * [-1, 1] * np.sign(areas)[:, None, None]
    lengths = sphere.length(inward)
    inward /= np.maximum(lengths, 1e-300)[..., None]
    has_length = lengths > 1e-12
    offsets = np.where(has_length, sphere.dot(inward, polygons), -np.inf)
    # A cell need not be convex, so some of it may lie beyond the line of one of its sides.
    limits = np.where(has_length, (inward @ polygons.swapaxes(1, 2)).min(axis=2), -np.inf)

    their_outlines, their_centres = source.outlines(sources), source.centres(sources)
    their_radii = _radii(their_outlines, their_centres)
    flat = sphere.flattened(their_outlines, their_centres, sphere.tangents(their_centres))
    their_areas = abs(_signed_areas(flat))
    all_rows, all_columns = _pairs(centres, _radii(outlines, centres), their_centres, their_radii)
    for at in range(0, len(all_rows), _PAIRS_AT_ONCE):
        rows, columns = all_rows[at : at + _PAIRS_AT_ONCE], all_columns[at : at + _PAIRS_AT_ONCE]
        middles = sphere.flattened(their_centres[columns, None], centres[rows], axes[rows])
        depths, radii = sphere.dot(inward[rows], middles), 1.1 * their_radii[columns, None]
        is_inside = (depths - offsets[rows] > radii).all(axis=1)
        cut = np.flatnonzero(~is_inside & (depths - limits[rows] > -radii).all(axis=1))
        shared = np.where(is_inside, their_areas[columns], 0)
        theirs = sphere.flattened(their_outlines[columns[cut]], centres[rows[cut]], axes[rows[cut]])
        shared[cut] = _shared_areas(polygons[rows[cut]], theirs)
        met = np.flatnonzero(shared > 1e-9 * abs(areas[rows]))
        yield shared[met] / abs(areas[rows[met]]), rows[met], columns[met]


def _shared_areas(first: Array, second: Array) -> Array:
    """The area that each pair of (n, corner, 2) polygons has in common.

    A polygon is the signed sum of the trapezoids below its sides. So the common area is a signed
    sum over pairs of sides, of which only the area between the two does not cancel. Unlike
    clipping, this has no special case for sides that coincide.
    """
    sides = []
    for polygon in (first, second):
        (x, y), (to_x, to_y) = polygon.T, np.roll(polygon, -1, axis=1).T
        slope = np.divide(to_y - y, to_x - x, out=np.zeros_like(x), where=to_x != x)
        sides.append(
            np.stack([np.minimum(x, to_x), np.maximum(x, to_x), x, y, slope, np.sign(to_x - x)])
        )
    total = np.zeros(len(first))
    their_low, their_high, their_x, their_y, their_slope, their_sign = sides[1]
    for low, high, x, y, slope, sign in sides[0].swapaxes(0, 1):
        left, right = np.maximum(low, their_low), np.minimum(high, their_high)
        start, end = (
            y + slope * (at - x) - their_y - their_slope * (at - their_x) for at in (left, right)
        )
        both = abs(start) + abs(end)
        # Where the sides cross, two triangles lie between them.
        between = both + 2 * np.minimum(start * end, 0) / np.maximum(both, 1e-300)
        total += sign * (their_sign * between * np.maximum(right - left, 0)).sum(axis=0)
    return np.asarray(abs(total) / 4)
